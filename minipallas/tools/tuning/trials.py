"""Runs the candidates of a search on copies of the caller's data, to compare and to time them."""

from __future__ import annotations

import functools
import statistics
import time
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from ...core import compat
from ...core.errors import MinipallasError, ToolError
from .agreement import Results, agree, has_an_array_of_nans, has_numbers, is_finite
from .samples import Sample, type_of

_FEWEST_RUNS, _MOST_RUNS, _ENOUGH_SECONDS = 3, 50, 0.2


class Trial:
    """A function of some arrays, traced where the caller stands, which can then run anywhere.

    The tracers and refs that it closes over become operands too, so a run changes nothing.
    """

    def __init__(
        self, fn: Callable[..., Sequence[Any]], arrays: Sequence[Any], refs: Sequence[Any]
    ) -> None:
        types = [jax.typeof(x) if isinstance(x, compat.Tracer) else type_of(x) for x in arrays]
        self._jaxpr, constants = compat.open_jaxpr(jax.make_jaxpr(fn)(*types))
        self.sources = [*constants, *arrays]
        repeats = (sum(x is array for x in arrays[:n]) for n, array in enumerate(arrays))
        self._repeats = [*(0 for _ in constants), *repeats]
        self._arguments = set(map(id, [*arrays, *refs]))
        variables = [*self._jaxpr.constvars, *self._jaxpr.invars]
        self._is_ref = [isinstance(x.aval, compat.AbstractRef) for x in variables]
        self._shardings = [getattr(x.aval, "sharding", None) for x in variables]
        self._mesh = jax.sharding.get_abstract_mesh()
        self._run: Any = None

    def results(self, sample: Sample) -> Results:
        returned, held = jax.block_until_ready(self._bound(sample)())
        refs = (source for source, is_ref in zip(self.sources, self._is_ref) if is_ref)
        found: dict[Hashable, Any] = dict(enumerate(returned))
        return found | {("ref", id(ref)): contents for ref, contents in zip(refs, held)}

    def seconds(self, sample: Sample) -> float:
        return median_seconds(self._bound(sample))

    def _bound(self, sample: Sample) -> Callable[[], Any]:
        values = [
            sample.value_of(x, id(x) in self._arguments, repeats)
            for x, repeats in zip(self.sources, self._repeats)
        ]
        self._run = self._run or jax.jit(self._on_its_mesh())
        return functools.partial(self._run, *jax.device_put(values))

    def _evaluate(self, *values: Any) -> tuple[list[Any], list[Any]]:
        arrays = map(_sharded, values, self._shardings)
        given = [jax.new_ref(x) if is_ref else x for x, is_ref in zip(arrays, self._is_ref)]
        count = len(self._jaxpr.constvars)
        returned = compat.eval_jaxpr(self._jaxpr, given[:count], *given[count:])
        return returned, [x[...] for x, is_ref in zip(given, self._is_ref) if is_ref]

    def _on_its_mesh(self) -> Callable[..., Any]:
        """What was traced in a `shard_map` runs in one again, with the same data on each device."""
        mesh = self._mesh
        if not mesh.manual_axes:
            return self._evaluate
        devices = jax.devices(getattr(jax.config.jax_default_device, "platform", None))
        if len(devices) < mesh.size:
            raise ValueError(f"its mesh has {mesh.size} devices, and there are {len(devices)} here")
        real = jax.sharding.Mesh(np.reshape(devices[: mesh.size], mesh.axis_sizes), mesh.axis_names)
        return jax.shard_map(
            self._evaluate,
            mesh=real,
            in_specs=jax.P(),
            out_specs=jax.P(),
            axis_names=set(mesh.manual_axes),
            check_vma=False,
        )


def _sharded(array: Any, sharding: Any) -> Any:
    """Made-up data has to be given the explicit sharding that the function was traced with."""
    return jax.sharding.reshard(array, sharding) if sharding and any(sharding.spec) else array


def median_seconds(run: Callable[[], Any]) -> float:
    jax.block_until_ready(run())
    times: list[float] = []
    while len(times) < _FEWEST_RUNS or (len(times) < _MOST_RUNS and sum(times) < _ENOUGH_SECONDS):
        start = time.perf_counter()
        jax.block_until_ready(run())
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def reason_of(failure: Exception) -> str:
    text = failure.summary if isinstance(failure, MinipallasError) else str(failure)
    return f"{type(failure).__name__}: {(text.strip().splitlines() or [''])[0][:300]}"


class Comparison:
    """Runs trials, which go by their keywords' text, and insists that they give one result.

    Args:
        subject: the function's name, for errors.
        reference: if there is one, a trial that differs from it is passed over instead.
        is_rough: as for `agree`.
        announce: is called with the name of each trial that is about to run.
        gaps: how the grids of some trials miss part of an array. Such a trial is passed over if
            its results are not finite, which shows that nothing else fills that part.

    Attributes:
        passed_over: the reason for each trial that has failed, or differs from the reference.
    """

    def __init__(
        self,
        subject: str,
        reference: Trial | None,
        is_rough: bool,
        announce: Callable[[str], None],
        gaps: Mapping[str, str],
    ) -> None:
        self._subject, self._reference, self._is_rough = subject, reference, is_rough
        self._announce, self._gaps = announce, gaps
        self.passed_over: dict[str, str] = {}

    def run(self, trials: Mapping[str, Trial], samples: Sequence[Sample]) -> Sample:
        """Goes on to another sample until one has told all. Returns the first that told most."""
        telling: list[Sample] = []
        partly: list[Sample] = []
        for sample in samples:
            if (results := self._on(trials, sample)) is None:
                return sample
            if has_numbers(results):
                (partly if has_an_array_of_nans(results) else telling).append(sample)
            is_done = telling and is_finite(results) and not sample.has_made_up_integers
            if is_done or not sample.is_made_up:
                break
        telling += partly
        if not telling and (self._reference or len(trials) - len(self.passed_over) > 1):
            raise cannot_compare(self._subject, "their results are just zeros or NaNs")
        return [*telling, *samples][0]

    def _on(self, trials: Mapping[str, Trial], sample: Sample) -> Results | None:
        """The results that all trials give, or None if none is left."""
        groups: list[tuple[Results, list[str]]] = []
        if self._reference is not None:
            groups.append((self._reference.results(sample), []))
        for name, trial in trials.items():
            if name in self.passed_over:
                continue
            self._announce(name)
            try:
                results = trial.results(sample)
            except Exception as failure:
                self.passed_over[name] = reason_of(failure)
                continue
            if name in self._gaps and not is_finite(results):
                self.passed_over[name] = self._gaps[name]
                continue
            same = next((x for first, x in groups if agree(first, results, self._is_rough)), None)
            if same is not None:
                same.append(name)
            elif self._reference is not None:
                self.passed_over[name] = "its results differ from the reference's"
            else:
                groups.append((results, [name]))
        if len(groups) > 1:
            lines = "".join(f"\n  {'; '.join(names)}" for _, names in groups)
            data = "made-up data" if sample.is_made_up else "these arguments"
            raise ToolError(
                subject=self._subject,
                problem=f"its candidates disagree on {data}. Those of one line agree:{lines}",
                remedy="Leave out the wrong ones, or give autotune a reference= to judge them by.",
            )
        return groups[0][0] if groups and groups[0][1] else None


def cannot_compare(subject: str, why: str) -> ToolError:
    return ToolError(
        subject=subject,
        problem=f"autotune cannot tell whether its candidates agree, as {why}",
        remedy="Call .search first with real arrays that give varied results. Later calls with "
        "their types use its winner.",
    )
