"""Times one kernel by itself, on the CPU."""

from __future__ import annotations

import dataclasses
import functools

import jax
import numpy as np

from ...core import compat
from ...core.calls.launch import call_p
from ...lowering.calls import Call
from ...lowering.cost import effort_of
from ...lowering.target import Target
from ..check.targets import needs_x64, retarget
from .samples import Draw, Sample, steering_operands
from .trials import median_seconds

# A kernel of more `effort_of` than this would take too long.
_MOST_EFFORT = 1e10


def measured_seconds(call: Call, target: Target) -> float | None:
    """None for a kernel that is very large, spans devices, or is steered by unknown integers."""
    launch = call.launch
    if launch.mesh or launch.symbolic_operand:
        return None
    if effort_of(launch) > _MOST_EFFORT or not steering_operands(call) <= call.arrays.keys():
        return None
    bounds = [jax.ShapeDtypeStruct((), np.int32)] * launch.num_dynamic_bounds
    types = [
        *bounds,
        *(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in map(launch.array_aval, launch.inputs)),
    ]
    sample = Sample(Draw.GENTLE, longest=2, keeps_integers=True)
    silent = dataclasses.replace(retarget(launch, target), order=launch.order + 1)
    host = jax.devices(compat.HOST_PLATFORM)[0]
    with compat.outside_any_trace(), jax.enable_x64(needs_x64(types)), jax.default_device(host):
        arrays = [
            call.arrays[n] if n in call.arrays else sample.value_of(x, True)
            for n, x in enumerate(types)
        ]
        run = jax.jit(functools.partial(call_p.bind, launch=silent))
        return median_seconds(functools.partial(run, *jax.device_put(arrays)))
