"""Follows the cotangents of one backward pass through the stages of a plan."""

from __future__ import annotations

from collections.abc import Collection

from ....lowering.analysis.footprints import Footprints
from ..calls import Pullback
from ..flow import Flow
from .plans import Plan, made_by, read_by


class Route:
    """From the cotangents of the `seeded` results to those of the `varied` operands.

    Attributes:
        stages: the pullback of each stage that a cotangent reaches, from the last stage on.
    """

    def __init__(self, plan: Plan, varied: Collection[int], seeded: Collection[int]) -> None:
        self.plan, self.seeded = plan, seeded
        *earlier, last = plan.stages
        varied = {*varied, *(self._varied_between_stages(varied) if earlier else ())}
        self.stages = {last: Pullback(last, varied, {n: last.outputs[n].ref.dtype for n in seeded})}
        for stage in reversed(earlier):
            reached = set[int]().union(*(x.whole.gradients for x in self.stages.values()))
            positions = enumerate(made_by(stage))
            if seeds := {n: last.operands[x].array.dtype for n, x in positions if x in reached}:
                self.stages[stage] = Pullback(stage, varied, seeds)

    def _varied_between_stages(self, varied: Collection[int]) -> list[int]:
        kernel, earlier = self.plan.prepared.kernel, self.plan.stages[:-1]
        sources = [kernel.operands[n].ref for n in varied]
        results = [kernel.outputs[n].ref for n in self.seeded]
        active = Flow(Footprints(kernel)).active(sources, results)
        return [n for x in earlier for n, y in zip(made_by(x), x.outputs) if y.ref in active]

    def needed(self, at_hand: Collection[int]) -> set[int]:
        """The arrays that it reads, and those from which any that are not `at_hand` are made."""
        needed = set[int]().union(*(x.whole.operands_read for x in self.stages.values()))
        repeats = self.plan.repeats
        for maker in reversed(self.plan.makers):
            needed = {repeats.get(number, number) for number in needed}
            if needed.intersection(made_by(maker)).difference(at_hand):
                needed.update(read_by(maker))
        return needed
