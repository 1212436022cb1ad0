"""Chooses the axes of a grid that the devices share, and finds the calls that they then make.

Each sharded dimension proposes to spread the axes that tile it. Of the sets of proposals that can
be met together, the one that keeps most devices busy wins, and then the one that moves least data.
"""

from __future__ import annotations

import dataclasses
import math
import weakref
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import Any

import jax

from ...core import compat
from ...core.calls.launch import Gather, Launch
from ...core.language.grid import named_axes
from ...lowering.failures import reporting_failures
from .cuts import Cut
from .cutting import ObstacleError, cut
from .shares import Shares, Spread
from .specs import Names, Sizes, Spec, devices, in_sub_axes, in_whole_axes, prime_factors, size_of
from .tilings import Dimension, tilings_of


@dataclasses.dataclass(frozen=True)
class Plan:
    """How a call runs: as each device's share of it, or else as the calls of a `cut`."""

    shares: Shares
    cut: Cut | None = None
    parts: Plan | None = None
    finish: Plan | None = None

    def bytes_reduced(self) -> int:
        """The size of the sums that each device adds to those of the others."""
        if self.cut is None or self.parts is None:
            return 0
        call, inner = self.cut.parts, filter(None, (self.parts, self.finish))
        positions = enumerate(call.outputs, len(call.inputs))
        own = sum(_shard_bytes(self.parts.shares, n) for n, x in positions if x in self.cut.summed)
        return own + sum(plan.bytes_reduced() for plan in inner)

    def unreduced(self, position: int) -> Names:
        """The axes of the mesh along which an output is a sum that needs nothing more."""
        if self.cut is None or position not in self.cut.summed:
            return ()
        if self.cut.finish is not None and position in self.cut.finish.inputs:
            return ()
        return self.shares.spread[self.cut.axis]


def _plan(launch: Launch, spread: Spread, sizes: Sizes, done: frozenset[int] = frozenset()) -> Plan:
    """Raises `ObstacleError`. The axes that are `done` have been cut, so they need no more."""
    spread = {axis: names for axis, names in spread.items() if launch.grid[axis].size != 1}
    shares = Shares(launch, spread, sizes)
    for axis in spread:
        if (found := _cut(shares, axis)) is None:
            continue
        if axis in done:
            raise ObstacleError("its steps may depend on each other")
        parts = _plan(found.parts.launch, spread, sizes, done | {axis})
        finish = found.finish and _plan(found.finish.launch, spread, sizes, done)
        return Plan(shares, found, parts, finish)
    return Plan(shares)


# For each launch, what came of each attempt: a cut, None, or an obstacle's reason.
_cuts: weakref.WeakKeyDictionary[Launch, dict[Hashable, Cut | str | None]]
_cuts = weakref.WeakKeyDictionary()


def _cut(shares: Shares, axis: int) -> Cut | None:
    launch, dependences = shares.launch, tilings_of(shares.launch).dependences
    if dependences is None:
        raise ObstacleError("the kernel cannot be analysed")
    if launch.grid[axis].batched:
        return None
    dims = dict(shares.divided(axis))
    for source, result in ((a, len(launch.inputs) + b) for a, b in launch.aliases):
        if dims.get(source) != dims.get(result) or shares.specs[source] != shares.specs[result]:
            dims = {n: dim for n, dim in dims.items() if n not in (source, result)}
    known, key = _cuts.setdefault(launch, {}), (axis, shares.count(axis), frozenset(dims))
    if key not in known:
        with (
            reporting_failures(launch, "several devices"),
            compat.lowering_scope(False, named_axes(launch.grid)),
        ):
            known[key] = _attempt(launch, dependences, *key)
    if isinstance(found := known[key], str):
        raise ObstacleError(found)
    return found


def _attempt(*arguments: Any) -> Cut | str | None:
    try:
        return cut(*arguments)
    except ObstacleError as obstacle:
        return str(obstacle)


def shareable_axes(launch: Launch) -> set[int]:
    """The axes that tile a dimension, and that some small number of devices can share."""
    counts: dict[int, set[int]] = {}
    for axis, pieces in (x for each in tilings_of(launch).tiled.values() for x in each):
        counts.setdefault(axis, set()).update(prime_factors(pieces))

    def can_share(axis: int, count: int) -> bool:
        try:
            _cut(_Alone(launch, {axis: ("",)}, {"": count}), axis)
        except ObstacleError:
            return False
        return True

    return {axis for axis in counts if any(can_share(axis, n) for n in sorted(counts[axis]))}


class _Alone(Shares):
    """Takes it that the axes before the shared one, in any dimension, can be shared too."""

    def divided(self, axis: int) -> frozenset[Dimension]:
        tiled = tilings_of(self.launch).tiled.items()
        count = self.count(axis)
        return frozenset(x for x, each in tiled if dict(each).get(axis, 1) % count == 0)


def _shard_bytes(shares: Shares, position: int, spec: Spec | None = None) -> int:
    launch = shares.launch
    aval = launch.array_aval((*launch.inputs, *launch.outputs)[position])
    names = sum(spec or shares.specs[position], ())
    size = math.prod(x for x in aval.shape if not jax.export.is_symbolic_dim(x))
    return size * aval.dtype.itemsize // devices(names, shares.sizes)


class Choice:
    """The plan for one call.

    Args:
        given: how each input is sharded, and then how each output is wanted, where that is known.
        sizes: those of the axes of the mesh that the call may use.
        names: those axes, or else their digits.
    """

    def __init__(
        self, launch: Launch, given: Sequence[Spec | None], sizes: Sizes, names: Iterable[Hashable]
    ) -> None:
        self._names = frozenset(names)
        self._launch, self.sizes, self._tilings = launch, sizes, tilings_of(launch)
        self._given = [spec and self._without_single_devices(spec) for spec in given]
        self._obstacles: dict[int, str] = {}
        asked = self._sharded(self._given)
        order = sorted(asked, key=lambda x: (x[0] >= len(launch.inputs), -len(asked[x])))
        found = (self._proposal(dimension, asked[dimension]) for dimension in order)
        proposals = list({tuple(x.items()): x for x in found if x}.values())
        plans = [self._with_all([first, *proposals]) for first in proposals]
        self.plan = max(plans, key=self.merit, default=Plan(Shares(launch, {}, sizes)))

    def _without_single_devices(self, spec: Spec) -> Spec:
        return tuple(tuple(x for x in names if self._count(x) != 1) for names in spec)

    @staticmethod
    def _sharded(specs: Sequence[Spec | None]) -> dict[Dimension, Names]:
        every = ((n, dim, x) for n, spec in enumerate(specs) for dim, x in enumerate(spec or ()))
        return {(position, dim): names for position, dim, names in every if names}

    def _proposal(self, dimension: Dimension, names: Names) -> Spread:
        """Gives the axes that tile a dimension as many of its `names` as they can take in turn."""
        spread: dict[int, Names] = {}
        if jax.export.is_symbolic_dim(self._size(dimension)):
            return spread
        for axis, pieces in self._tilings.tiled.get(dimension, ()):
            while names and names[0] in self._names and pieces % self._count(names[0]) == 0:
                spread[axis] = (*spread.get(axis, ()), names[0])
                pieces, names = pieces // self._count(names[0]), names[1:]
            if pieces > 1:
                break
        return spread

    def _count(self, name: Hashable) -> int:
        return size_of(name, self.sizes)

    def _with_all(self, proposals: Sequence[Spread]) -> Plan:
        """Takes on each proposal in turn, as far as it goes with what has been taken."""
        plan = Plan(Shares(self._launch, {}, self.sizes))
        for axis, names in (each for proposal in proposals for each in proposal.items()):
            for count in range(len(names), 0, -1):
                if (spread := _extended(plan.shares.spread, axis, names[:count])) is not None:
                    try:
                        plan = _plan(self._launch, spread, self.sizes)
                    except ObstacleError as obstacle:
                        self._obstacles.setdefault(axis, str(obstacle))
        return plan

    def merit(self, plan: Plan) -> tuple[int, int]:
        """Greater is better. To reduce an array is about twice the traffic of gathering it."""
        shares, moved = plan.shares, 2 * plan.bytes_reduced()
        for position, given in enumerate(self._given):
            own = shares.specs[position]
            has, needs = (given, own) if position < len(self._launch.inputs) else (own, given)
            if has and needs and any(_lacking(has, needs)):
                moved += _shard_bytes(shares, position, needs)
        return math.prod(map(shares.count, shares.spread)), -moved

    def gather(self, other_uses: Sequence[Sequence[Spec | None]] = ()) -> Gather | None:
        """The first input of which a device needs more than it holds.

        `other_uses` are as `given`, for the other places at which the same lowered call is made.
        """
        for specs in (self._given, *other_uses):
            for position, operand in enumerate(self._launch.inputs):
                given = self._without_single_devices(specs[position] or ())
                for dim, is_lacking in enumerate(_lacking(given, self.plan.shares.specs[position])):
                    if not is_lacking:
                        continue
                    names = self._text(given[dim])
                    fact = f"dimension {dim} of {operand.label} is sharded over {names}"
                    if specs is not self._given:
                        return Gather(f"{fact}, but {_USED_TWICE}", _CALL_FOR_EACH)
                    why = self._objection((position, dim), given[dim])
                    return Gather(f"{fact}, but {why}", self._remedy())
        return None

    def _objection(self, dimension: Dimension, names: Names) -> str:
        """Why the grid is not shared as a dimension that is sharded over `names` asks."""
        if self._tilings.uses_the_mesh:
            return "the kernel tells devices apart"
        if not self._names.issuperset(names):
            return "that is not a whole axis of the call's mesh"
        if jax.export.is_symbolic_dim(self._size(dimension)):
            return "its size is symbolic"
        if dimension not in self._tilings.tiled:
            return "no axis of the grid takes its blocks one by one, with none overhanging"
        taken = self.plan.shares.spread
        for axis, wanted in self._proposal(dimension, names).items():
            if taken.get(axis, ())[: len(wanted)] == wanted:
                continue
            for other, its in taken.items():
                if its != wanted[: len(its)] if other == axis else not set(its).isdisjoint(wanted):
                    return (
                        f"another operand has spread {self._describe(other)} over {self._text(its)}"
                    )
            why = self._obstacles.get(axis, "another axis is shared instead")
            return f"{self._describe(axis)} cannot be shared: {why}"
        pieces = " by ".join(str(x.pieces) for x in self._tilings.tiled[dimension])
        return f"{devices(names, self.sizes)} devices cannot share its {pieces} blocks"

    def _remedy(self) -> str:
        inputs = self._given[: len(self._launch.inputs)]
        specs = ", ".join(f"P({', '.join(map(self._text, spec or ()))})" for spec in inputs)
        return (
            "If that is meant, replicate that dimension first. Or give the call the shapes of one "
            f"shard, and write jax.shard_map(call, mesh=mesh, in_specs=({specs},), out_specs=..., "
            "check_vma=False), with lax.psum where shards add up."
        )

    def _text(self, names: Names) -> str:
        whole = in_whole_axes(names, self.sizes)
        if devices(whole, self.sizes) == devices(names, self.sizes):
            names = whole
        return repr(names[0] if len(names) == 1 else names or None)

    def _size(self, dimension: Dimension) -> Any:
        position, dim = dimension
        operand = (*self._launch.inputs, *self._launch.outputs)[position]
        return self._launch.array_aval(operand).shape[dim]

    def _describe(self, axis: int) -> str:
        own = axis - sum(each.batched for each in self._launch.grid)
        return f"axis {own} of the grid" if own >= 0 else "the axis of vmap"


_USED_TWICE = "the same callable is also given arrays of this shape that are sharded in another way"
_CALL_FOR_EACH = "Make a pallas_call, and any jit around it, for each way of sharding."


def _lacking(has: Spec, needs: Spec) -> Iterator[bool]:
    """For each dimension, whether a device's shard by `needs` reaches outside that by `has`."""
    return (wanted[: len(held)] != held for held, wanted in zip(has, needs))


def _extended(spread: Spread, axis: int, names: Names) -> Spread | None:
    """None if the axis has those names already, or has others, or another axis has one of them."""
    before = spread.get(axis, ())
    others = {name for other, each in spread.items() if other != axis for name in each}
    if len(names) <= len(before) or names[: len(before)] != before or not others.isdisjoint(names):
        return None
    return {**spread, axis: names}


def choose(
    launch: Launch, uses: Sequence[Sequence[Spec | None]], sizes: Sizes
) -> tuple[Plan, Gather | None]:
    """The plan for the first of a call's `uses`, each of which is as `Choice` takes it.

    If that does better, the plan is over the `SubAxis`s of the mesh.
    """

    def split(spec: Spec | None) -> Spec | None:
        return spec and tuple(sum((in_sub_axes(x, sizes) for x in names), ()) for names in spec)

    whole = Choice(launch, uses[0], sizes, sizes)
    first, *others = ([*map(split, specs)] for specs in uses)
    if whole.gather() is not None:
        finer = Choice(launch, first, sizes, (x for y in sizes for x in in_sub_axes(y, sizes)))
        if finer.gather() is None or finer.merit(finer.plan) > whole.merit(whole.plan):
            return finer.plan, finer.gather(others)
    return whole.plan, whole.gather(uses[1:])
