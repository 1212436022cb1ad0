"""The options that a kernel passes to the TPU compiler."""

from __future__ import annotations

import dataclasses
import enum
import operator
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar, NoReturn

from ...core.errors import ArgumentError


class GridDimensionSemantics(enum.Enum):
    """Whether the steps along a grid axis may run in any order, and so on several cores."""

    ARBITRARY = "arbitrary"
    PARALLEL = "parallel"
    CORE_PARALLEL = "core_parallel"
    SUBCORE_PARALLEL = "subcore_parallel"


class SideEffectType(enum.Enum):
    """What XLA may do to a call: merge and drop it, only drop it, or neither."""

    PURE = "pure"
    DATAFLOW_SIDE_EFFECTING = "dataflow_side_effecting"
    SIDE_EFFECTING = "side_effecting"


class _Flags(Mapping[str, Any]):
    """An immutable mapping, so that the parameters can be part of `jit`'s cache key."""

    def __init__(self, flags: Mapping[str, Any]) -> None:
        self._flags = dict(flags)

    def __getitem__(self, name: str) -> Any:
        return self._flags[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._flags)

    def __len__(self) -> int:
        return len(self._flags)

    def __hash__(self) -> int:
        return hash(frozenset(self._flags.items()))

    def __repr__(self) -> str:
        return repr(self._flags)


@dataclasses.dataclass(frozen=True)
class CompilerParams:
    """Options for a TPU kernel.

    Attributes:
      dimension_semantics: "parallel" or "arbitrary" (the default) for each grid axis.
      allow_input_fusion: for each operand, whether XLA may fuse its producer into the call.
      vmem_limit_bytes: the VMEM that the kernel may use, in place of XLA's default.
      collective_id: names the barrier semaphore that `get_barrier_semaphore` returns.
      has_side_effects: keeps XLA from merging or dropping the call.
      flags: libtpu flags for this kernel; each value is a bool, an int or a float.
      internal_scratch_in_bytes: VMEM set aside for the compiler's own temporaries.
      emulate_int64: lowers int64 and uint64, exactly, as pairs of 32-bit words.
      disable_bounds_checks, disable_semaphore_checks, skip_device_barrier: drop checks and waits.
      allow_collective_id_without_custom_barrier: takes a `collective_id` with no barrier semaphore.
      shape_invariant_numerics, needs_layout_passes, fuse_transposed_lhs_in_matmul: for libtpu.
      serialization_format: must be 1.
      use_compiler_pipeline_emitter: accepted, with no effect. `emit_pipeline` always makes a loop.

    Only SparseCore kernels may set `use_tc_tiling_on_sc` and `opt_level`.
    """

    backend: ClassVar[str] = "mosaic"

    dimension_semantics: Sequence[str | GridDimensionSemantics] | None = None
    allow_input_fusion: Sequence[bool] | None = None
    vmem_limit_bytes: int | None = None
    collective_id: int | None = None
    has_side_effects: bool | SideEffectType = False
    flags: Mapping[str, Any] | None = None
    internal_scratch_in_bytes: int | None = None
    serialization_format: int = 1
    # Run-time checks and barriers.
    disable_bounds_checks: bool = False
    disable_semaphore_checks: bool = False
    skip_device_barrier: bool = False
    allow_collective_id_without_custom_barrier: bool = False
    # Code generation.
    shape_invariant_numerics: bool = True
    use_tc_tiling_on_sc: bool | None = None
    needs_layout_passes: bool = True
    fuse_transposed_lhs_in_matmul: bool = False
    opt_level: Any = None
    emulate_int64: bool = False
    use_compiler_pipeline_emitter: bool = False

    def __post_init__(self) -> None:
        normalisers = {
            "dimension_semantics": _semantics,
            "allow_input_fusion": _sequence,
            "flags": _flags,
            "vmem_limit_bytes": _count,
            "collective_id": _count,
            "internal_scratch_in_bytes": _count,
        }
        for name, normalise in normalisers.items():
            if (value := getattr(self, name)) is not None:
                object.__setattr__(self, name, normalise(name, value))
        if not isinstance(self.has_side_effects, bool | SideEffectType):
            _refuse("has_side_effects", "a bool or a SideEffectType", self.has_side_effects)

    def _parallel_axes(self, count: int) -> list[int]:
        kinds = (str(getattr(kind, "value", kind)) for kind in self.dimension_semantics or ())
        return [axis for axis, kind in zip(range(count), kinds) if kind.endswith("parallel")]

    def _derived(self, parallel: Sequence[bool]) -> CompilerParams:
        kinds = ["parallel" if each else "arbitrary" for each in parallel]
        return self.replace(dimension_semantics=kinds, allow_input_fusion=None, collective_id=None)

    def replace(self, **changes: Any) -> CompilerParams:
        """A copy with some fields changed."""
        return dataclasses.replace(self, **changes)


def _refuse(name: str, expected: str, value: Any) -> NoReturn:
    problem = f"must be {expected}, not {value!r}"
    raise ArgumentError(function="pltpu.CompilerParams", argument=name, problem=problem)


def _sequence(name: str, value: Any) -> tuple[Any, ...]:
    if isinstance(value, str) or not hasattr(value, "__iter__"):
        _refuse(name, "a sequence", value)
    return tuple(value)


def _semantics(name: str, value: Any) -> tuple[Any, ...]:
    entries = _sequence(name, value)
    known = [None, *GridDimensionSemantics, *(kind.value for kind in GridDimensionSemantics)]
    if any(entry not in known for entry in entries):
        _refuse(name, '"parallel" or "arbitrary" for each grid axis', value)
    return entries


def _flags(name: str, value: Any) -> _Flags:
    if not isinstance(value, Mapping) or not all(
        isinstance(flag, str) and isinstance(setting, bool | int | float)
        for flag, setting in value.items()
    ):
        _refuse(name, "a mapping from names to bools, ints or floats", value)
    return _Flags(value)


def _count(name: str, value: Any) -> int:
    if not hasattr(value, "__index__") or value < 0:
        _refuse(name, "a non-negative int", value)
    return operator.index(value)
