"""What a target declares: the checks and passes that take a kernel to its native ops."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable
from typing import Any

from ..core.errors import MinipallasError
from .ir import Kernel


def always(kernel: Kernel) -> bool:
    return True


@dataclasses.dataclass(frozen=True)
class Check:
    """`find(kernel, target)` gives every reason for which the target refuses the kernel."""

    find: Callable[[Kernel, Any], Iterable[MinipallasError]]
    when: Callable[[Kernel], Any] = always


@dataclasses.dataclass(frozen=True)
class Pass:
    """`rewrite` returns a new kernel, and leaves its argument as it is.

    The target can do without an optimisation, which therefore yields to a user's emitter.
    """

    name: str
    rewrite: Callable[[Kernel], Kernel]
    when: Callable[[Kernel], Any] = always
    is_optimisation: bool = False


@dataclasses.dataclass(frozen=True)
class Legalise:
    """Lowers every op through the table, for the target itself unless another is given.

    With `only_new`, ops that have a rule keep it, and the rest ignore the user's rules.
    """

    target: Any = None
    only_new: bool = False
    when: Callable[[Kernel], Any] = always


@dataclasses.dataclass(frozen=True)
class Consult:
    """Asks the table ahead of the passes that remove ops before the first `Legalise`.

    It applies the user's rules, and marks the ops that the table defers to the pass `for_pass`.
    Other ops stay as they are. Guards see the target itself, unless another is given.
    """

    target: Any = None
    for_pass: str = ""
    when: Callable[[Kernel], Any] = always


Stage = Check | Pass | Legalise | Consult


@dataclasses.dataclass(frozen=True, eq=False)
class Attempt:
    """What came of some stages, for a target that has several ways to lower a kernel.

    Attributes:
        kernel: the last one. Unless there are `problems`, all its ops are native.
        stages, rules_used: what the pipeline will have recorded, if it accepts this attempt.
    """

    kernel: Kernel
    problems: list[MinipallasError]
    stages: dict[str, Kernel]
    rules_used: set[Any]
