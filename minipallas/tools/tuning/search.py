"""One search: which candidates work and agree, how fast each is, and what is kept of that."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import itertools
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax

from ...core import compat
from ...core.errors import ToolError
from ...core.location import kernel_name
from ...lowering.calls import Call
from ...lowering.target import Target
from ..check.shortfall import shortfall
from ..check.targets import attached_target
from ..check.verdicts import Signature, tracing_for
from . import store
from .acceptance import with_a_usable_winner
from .profile import calls_in, profile
from .ranking import Candidate, Ranking, keywords_text, steady_repr
from .samples import (
    Draw,
    Sample,
    has_narrow_floats,
    has_no_value,
    is_integer,
    is_narrow_float,
    steering_operands,
    type_of,
)
from .trials import Comparison, Trial, cannot_compare, reason_of

Keywords = dict[str, Any]


class Task(NamedTuple):
    fn: Callable[..., Any]
    space: Mapping[str, Sequence[Any]]
    target: Target | None
    reference: Callable[..., Any] | None
    path: Path | None
    progress: bool


class Search:
    """A task with the arguments of one call.

    Attributes:
        identity: equal for arguments that are tuned alike. Floats are, whatever their values.
        makes_up: whether some array has only a type.
    """

    def __init__(self, task: Task, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        self._task, self._signature, self._name = (
            task,
            Signature(args, kwargs),
            kernel_name(task.fn),
        )
        self._for_reference = Signature(
            args, {k: x for k, x in kwargs.items() if k not in task.space}
        )
        self._space = {name: values for name, values in task.space.items() if name not in kwargs}
        target = task.target
        self._absent = None if target is None or target.label == attached_target().label else target
        self._target = self._absent or attached_target()
        self._device = self._absent.label if self._absent else jax.devices()[0].device_kind
        self._parts = ["float" if isinstance(x, float) else x for x in self._signature.parts()]
        self.identity = self._device, *map(_hashable, self._parts)
        self._arrays = self._signature.arrays
        self.makes_up = any(map(has_no_value, [*self._arrays, *self._signature.refs]))
        self._known = [type_of(x) if has_no_value(x) else x for x in self._arrays]

    def run(self, known: Ranking | None = None) -> Ranking:
        """Ranks the candidates. Those that have a time in `known` keep it."""
        choices = dict(enumerate(self._choices()))
        found_gaps = self._shortfalls(choices)
        gaps = {n: gap for n, gap in found_gaps.items() if gap}
        # If all grids fall short, the function may fill in the rest. Its results will tell.
        reasons = {} if gaps == found_gaps else dict(gaps)
        times = {keywords_text(x.keywords): x.seconds for x in known or ()}
        seconds = {n: times.get(keywords_text(x)) for n, x in choices.items()}
        if self._absent:
            self._try_each(
                choices, reasons, lambda n: seconds.update({n: self._estimate(choices[n])})
            )
        trials: dict[int, Trial] = {}
        self._try_each(choices, reasons, lambda n: trials.update({n: self._trial(choices[n])}))
        sample = self._compare(choices, trials, reasons, gaps)
        if not self._absent:
            with self._running():
                self._try_each(
                    choices,
                    reasons,
                    lambda n: seconds.update({n: seconds.get(n) or trials[n].seconds(sample)}),
                )
        found = [Candidate(x, seconds[n]) for n, x in choices.items() if n not in reasons]
        found.sort(key=lambda candidate: candidate.seconds or 0)
        if self._target.is_chip:
            found = with_a_usable_winner(
                found, self._build, self._known, self._target, bool(self._absent)
            )
        found += (Candidate(choices[n], reason=reason) for n, reason in reasons.items())
        ranking = Ranking.of(found, self._device, not self._absent, self.makes_up)
        if ranking[0].seconds is None:
            remedy = "Mend those faults, or try other values."
            raise ToolError(
                subject=self._name, problem=f"no candidate works. {ranking}", remedy=remedy
            )
        self._say(f"best is {keywords_text(ranking.best)}")
        self._keep(ranking)
        return ranking

    def _choices(self) -> list[Keywords]:
        return [dict(zip(self._space, x)) for x in itertools.product(*self._space.values())]

    def _build(self, keywords: Keywords) -> Callable[..., Any]:
        return self._signature.of_arrays(functools.partial(self._task.fn, **keywords))

    def _calls(self, keywords: Keywords, arrays: Sequence[Any] | None = None) -> list[Call]:
        with tracing_for(self._target):
            arrays = arrays or list(map(type_of, self._arrays))
            return calls_in(self._build(keywords), arrays, {}, self._target)

    def _try_each(
        self,
        choices: Mapping[int, Keywords],
        reasons: dict[int, str],
        attempt: Callable[[int], None],
    ) -> None:
        """Calls `attempt` for each choice that is left, and passes over one if that raises."""
        for number in [number for number in choices if number not in reasons]:
            try:
                attempt(number)
            except Exception as failure:
                reasons[number] = reason_of(failure)

    def _shortfalls(self, choices: Mapping[int, Keywords]) -> dict[int, str | None]:
        """How the grid of each choice that can be traced fails to cover its arrays, if it does."""
        reasons = {}
        for number, keywords in choices.items():
            with contextlib.suppress(Exception):  # Its trial will say why.
                gaps = (shortfall(call.launch) for call in self._calls(keywords))
                reasons[number] = next(filter(None, gaps), None)
        return reasons

    def _estimate(self, keywords: Keywords) -> float:
        profiles = profile(self._build(keywords), *self._known, target=self._target)
        if any(each.seconds is None for each in profiles):
            raise ValueError(f"there is no model of {self._target.label}")
        return sum(each.calls * (each.seconds or 0) for each in profiles)

    def _say(self, text: str) -> None:
        if self._task.progress:
            how = f"estimating for {self._device}" if self._absent else "timing"
            print(f"autotune {self._name}, {how}: {text}", file=sys.stderr)

    # Values

    def _trial(self, keywords: Keywords) -> Trial:
        with tracing_for(self._target):
            return Trial(self._build(keywords), self._arrays, self._signature.refs)

    @contextlib.contextmanager
    def _running(self) -> Iterator[None]:
        """The scope of the trials: outside the caller's trace, and on the CPU if need be."""
        host = (
            jax.devices(compat.HOST_PLATFORM)[0] if self._absent else jax.config.jax_default_device
        )
        with compat.outside_any_trace(), jax.default_device(host), _outside_shard_map():
            yield

    def _compare(
        self,
        choices: Mapping[int, Keywords],
        trials: Mapping[int, Trial],
        reasons: dict[int, str],
        gaps: Mapping[int, str],
    ) -> Sample:
        """Raises unless the trials agree. Returns the data on which to time them."""
        names = {f"[{n + 1}/{len(choices)}] {keywords_text(choices[n])}": n for n in trials}
        sources = [source for trial in trials.values() for source in trial.sources]
        reference = None
        if self._task.reference is not None:
            own = self._for_reference
            reference = Trial(own.of_arrays(self._task.reference), own.arrays, own.refs)
        short = {name: gaps[n] for name, n in names.items() if n in gaps}
        is_needed = len(trials) + bool(reference) > 1 or bool(short)
        calls = self._calls(choices[min(trials)], self._known) if trials else []
        steering = [(call, steering_operands(call)) for call in calls]
        is_blind = any(not positions <= call.arrays.keys() for call, positions in steering)
        if is_needed and is_blind and any(has_no_value(x) and is_integer(x) for x in sources):
            raise cannot_compare(self._name, "integers that have no values yet decide their work")
        longest = max((size for source in sources for size in jax.numpy.shape(source)), default=1)
        is_steered = any(positions for _, positions in steering)
        samples = [Sample(draw, longest, is_steered) for draw in Draw]
        if not is_needed:
            return samples[-1]
        # A chip's dots round float32 to fewer bits.
        is_rough = not self._absent and self._target.is_chip
        is_rough |= any(map(is_narrow_float, sources)) or any(map(has_narrow_floats, calls))
        comparison = Comparison(self._name, reference, is_rough, self._say, short)
        with self._running():
            sample = comparison.run({name: trials[n] for name, n in names.items()}, samples)
        reasons.update((names[name], why) for name, why in comparison.passed_over.items())
        return sample

    # The file

    @property
    def _key(self) -> str:
        function = f"{getattr(self._task.fn, '__module__', '')}.{self._name}"
        how = "estimated for" if self._absent else "timed on"
        arguments = steady_repr(self._parts)
        return f"{function}{arguments} over {keywords_text(self._space)}, {how} {self._device}"

    def _digest(self, keywords: Keywords) -> str:
        """A hash of the code that `keywords` give, so that a result does not outlive an edit."""
        with tracing_for(self._target):
            types = map(type_of, self._signature.arrays)
            code: list[Any] = [jax.make_jaxpr(self._build(keywords))(*types)]
            for launch in (call.launch for call in self._calls(keywords)):
                blocks = [(x.block, x.index_map) for x in (*launch.inputs, *launch.outputs)]
                code += [blocks, launch.aliases, launch.compiler_params]
        return _hashed(code)

    def _keep(self, ranking: Ranking) -> None:
        if (path := self._task.path) is None:
            return
        numbers = {tuple(map(id, x.values())): number for number, x in enumerate(self._choices())}
        rows = [
            {**vars(x), "keywords": keywords_text(x.keywords)}
            | {"number": numbers[tuple(map(id, x.keywords.values()))]}
            for x in ranking
        ]
        entry = {"code": self._digest(ranking.best), "made_up": ranking.made_up, "candidates": rows}
        entry["compared"] = self._comparison
        try:
            store.write(path, self._key, entry)
        except OSError as error:
            text = f"autotune cannot keep its result in {path} ({error.strerror})"
            warnings.warn(text, RuntimeWarning, stacklevel=4)

    def kept(self) -> Ranking | None:
        """The result in the file, if it is for today's code."""
        entry = store.read(self._task.path).get(self._key) if self._task.path else None
        if entry is None:
            return None
        choices = self._choices()
        try:
            rows = [
                Candidate(choices[x["number"]], x["seconds"], x["reason"])
                for x in entry["candidates"]
            ]
            ranking = Ranking.of(rows, self._device, not self._absent, entry["made_up"])
            if entry["code"] != self._digest(ranking.best):
                return None
        except Exception:  # The entry was edited, or the function no longer takes those keywords.
            return None
        if entry.get("compared") != self._comparison:
            return self.run(ranking)
        if self._absent is not None:
            try:  # A derived chip has the name of the one that it came from.
                self._estimate(ranking.best)
            except Exception:
                return None
        return ranking

    @property
    def _comparison(self) -> str:
        """What the results were held against. An entry that does not say was won by a vote."""
        reference = self._task.reference
        if reference is None:
            return "each other"
        own = self._for_reference
        code = jax.make_jaxpr(own.of_arrays(reference))(*map(type_of, own.arrays))
        return f"the reference {kernel_name(reference)}, whose code is {_hashed(code)}"


def _hashable(part: Any) -> Any:
    try:
        hash(part)
    except TypeError:
        return repr(part)
    return type(part), part


def _hashed(code: Any) -> str:
    return hashlib.sha256(steady_repr(code).encode()).hexdigest()[:16]


def _outside_shard_map() -> contextlib.AbstractContextManager[Any]:
    if not jax.sharding.get_abstract_mesh().manual_axes:
        return contextlib.nullcontext()
    return jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ()))
