"""The result of a search, as it is printed and as it is kept."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Mapping, Sequence
from typing import Any

from ..text import duration, table


def steady_repr(value: Any) -> str:
    """`repr(value)`, without the addresses that differ from run to run."""
    return re.sub(r" at 0x[0-9a-f]+", "", repr(value))


def keywords_text(keywords: Mapping[str, Any]) -> str:
    return ", ".join(f"{name}={steady_repr(value)}" for name, value in keywords.items())


@dataclasses.dataclass(frozen=True)
class Candidate:
    """One choice of keywords. It has `seconds`, or the `reason` why it was passed over."""

    keywords: dict[str, Any]
    seconds: float | None = None
    reason: str | None = None


@dataclasses.dataclass(frozen=True)
class Ranking(Sequence[Candidate]):
    """The candidates, the fastest first, and then those that were passed over.

    Attributes:
        best: the keywords of the fastest.
        device: what they were ranked for.
        measured: whether they were timed there. If not, the times are `profile`'s estimates.
        made_up: whether some arguments had only a type, so that their values were made up.
    """

    candidates: tuple[Candidate, ...]
    device: str
    measured: bool
    made_up: bool

    @classmethod
    def of(
        cls, candidates: Sequence[Candidate], device: str, measured: bool, made_up: bool
    ) -> Ranking:
        ordered = sorted(candidates, key=lambda x: (x.seconds is None, x.seconds or 0))
        return cls(tuple(ordered), device, measured, made_up)

    @property
    def best(self) -> dict[str, Any]:
        """The keywords of the fastest."""
        return dict(self.candidates[0].keywords)

    def __len__(self) -> int:
        return len(self.candidates)

    def __getitem__(self, position: Any) -> Any:
        return self.candidates[position]

    def __str__(self) -> str:
        title = f"Timed on {self.device}" + (", with made-up arguments" if self.made_up else "")
        if not self.measured:
            title = f"Estimated for {self.device}, which is not attached"
        rows = [
            [keywords_text(x.keywords), duration(x.seconds) if x.seconds is not None else x.reason]
            for x in self.candidates
        ]
        return f"{title}:\n{table(['keywords', 'time' if self.measured else 'estimate'], rows)}"

    __repr__ = __str__
