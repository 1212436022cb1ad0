"""The error catalogue.

Each class has one template, whose placeholders are its fields, and a docstring that is its
section in the manual. It also derives from the built-in exceptions that upstream Pallas raises
in the same situation, so that existing `except` clauses keep working.
"""

from __future__ import annotations

import contextlib
import string
from collections.abc import Callable, Iterator
from typing import Any, ClassVar

import jax
from jax.errors import JaxRuntimeError

from . import releases
from .location import Location, caller

_LONGEST_SOURCE_LINE = 160


class MinipallasError(Exception):
    """The base of every error that minipallas raises on purpose.

    The template's fields are attributes, beside `location` (the user's line) and `remedy`.
    """

    __module__ = "minipallas"
    template: ClassVar[str] = ""
    default_remedy: ClassVar[str] = ""

    def __init_subclass__(cls) -> None:
        if cls.__module__ == __name__:
            cls.__module__ = "minipallas"

    def __init__(self, *, remedy: str = "", location: Location | None = None, **fields: Any):
        if set(fields) != set(self.field_names()):
            raise TypeError(f"{type(self).__name__} takes the fields {self.field_names()}")
        super().__init__()
        self.fields = fields
        self.remedy = remedy or self.default_remedy
        self.location = location or caller()

    @classmethod
    def field_names(cls) -> tuple[str, ...]:
        names = (name for _, name, _, _ in string.Formatter().parse(cls.template) if name)
        return tuple(dict.fromkeys(names))

    @property
    def summary(self) -> str:
        """The message without the location and the remedy."""
        return self.template.format(**self.fields)

    def __getattr__(self, name: str) -> Any:
        try:
            return self.__dict__["fields"][name]
        except KeyError:
            raise AttributeError(name) from None

    def __str__(self) -> str:
        lines = [self.summary]
        if self.location:
            lines.append(f"  {self.location}")
            if text := self.location.text:
                lines.append(f"    {text[:_LONGEST_SOURCE_LINE]}")
        return "\n".join([*lines, self.remedy] if self.remedy else lines)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.summary!r})"

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self).__new__, (type(self),), self.__dict__


def catalogue(base: type[MinipallasError] = MinipallasError) -> Iterator[type[MinipallasError]]:
    """Every error class that has been imported, in order of definition."""
    for subclass in base.__subclasses__():
        yield subclass
        yield from catalogue(subclass)


# Bad input, found while tracing


class ArgumentError(MinipallasError, ValueError, TypeError):
    """A minipallas function was given an argument of the wrong type, or with an invalid value."""

    template = "{function}: {argument} {problem}"


class BlockSpecError(MinipallasError, ValueError, TypeError):
    """A `BlockSpec` does not fit its array or the grid.

    The block needs one size for each dimension of the array. The index map takes one argument for
    each axis of the grid, then one for each prefetched table, and returns one index for each
    dimension.
    """

    template = "the BlockSpec of {operand} {problem}"


class KernelSignatureError(MinipallasError, ValueError, TypeError):
    """A kernel's arguments do not match the call, or the kernel does not store its result.

    A kernel takes a ref for each input, then each output, then each scratch buffer, and returns
    nothing. Writing only to an input is refused too, since the caller would never see that write.
    """

    template = "the kernel {kernel} {problem}"


class IndexingError(MinipallasError, ValueError, IndexError, TypeError):
    """A ref is indexed with something that is not an index, such as a float."""

    template = "cannot index {ref}: {problem}"


class OutOfBoundsError(MinipallasError, ValueError, IndexError):
    """An index or a block lies outside its array.

    Constant indices and index maps are checked while the kernel is traced. To check indices that
    are computed as it runs, use `interpret="checked"`.
    """

    template = "{access} is out of bounds for {ref}: {detail}"


class NestingError(MinipallasError, ValueError):
    """Loops, branches and function calls in a kernel are nested too deeply."""

    template = "the kernel nests loops, branches and calls more than {limit} deep"
    default_remedy = "Turn the recursion into a loop, or merge nested conditions."


class TransformationError(MinipallasError, NotImplementedError, ValueError):
    """A JAX transformation, such as `jax.grad` or `jax.vmap`, cannot be applied to this kernel.

    If it is a gradient, you can write that yourself, with a `jax.custom_vjp` around the call.
    """

    template = "cannot apply {transformation} to the kernel {kernel}: {reason}"


class OutOfScopeError(MinipallasError, NotImplementedError):
    """The code uses a part of upstream Pallas that minipallas lacks, such as `pltpu.matmul_pop`."""

    template = "minipallas does not implement {feature}"
    default_remedy = "Use upstream Pallas for this kernel; both can live in one process."
    # While `install()` is in force, it sees each error, and may add to the remedy.
    on_creation: ClassVar[Callable[[OutOfScopeError], None] | None] = None

    def __init__(self, **arguments: Any):
        super().__init__(**arguments)
        if OutOfScopeError.on_creation is not None:
            OutOfScopeError.on_creation(self)


# Refusals by a target, found while lowering or by `check`


class UnsupportedDtypeError(MinipallasError, NotImplementedError, ValueError, TypeError):
    """The target cannot compute in this dtype, either at all or for this op.

    For example, a TPU has no float64. Convert the value to a dtype that the target has.
    """

    template = "{target} has no {dtype} ({op})"


class UnsupportedOpError(MinipallasError, NotImplementedError, ValueError):
    """The target cannot run this op with these shapes and parameters.

    Write the line with other ops, compute it outside the kernel, or give the op a lowering rule.
    """

    template = "{target} cannot lower {op}: {reason}"


class UnsupportedKernelError(MinipallasError, NotImplementedError, ValueError):
    """The target cannot run a call with this grid, these memory spaces or these parameters."""

    template = "{target} cannot run the kernel {kernel}: {reason}"


class TilingError(MinipallasError, ValueError):
    """A block or a copy does not line up with the tiles in which a TPU stores its arrays.

    A block lines up if its last two sizes are multiples of 8 and 128, or are those of the array.
    minipallas adapts most other blocks, and raises this error for the rest.
    """

    template = "{target} cannot tile {operand}: {problem}"


class MemoryLimitError(MinipallasError, ValueError):
    """A kernel's blocks, scratch or values do not fit in the target's memory.

    The usual remedy is smaller blocks. Every target also refuses an output, a buffer or a value of
    1 TiB or more.
    """

    template = "{target} has {limit} of {memory}, but the kernel needs {needed} ({detail})"


class MemorySpaceError(MinipallasError, NotImplementedError, ValueError):
    """A load, a store or a copy uses a ref in a memory that it cannot reach.

    For example, a TPU cannot load from a ref in `pl.ANY`. Copy that data to scratch first.
    """

    template = "{target} cannot {access} {ref}, which is in {memory_space}"


class HazardError(MinipallasError, ValueError):
    """The chip would give this kernel a wrong value, because of how it moves blocks.

    The usual cause is a grid that leaves a block of an output and later comes back to it. A TPU
    does not read such a block in again. Order the grid so that those steps follow each other.
    """

    template = "on {target}, {operand} would get a wrong value: {reason}"


# Faults in lowering rules


class RuleCycleError(MinipallasError, NotImplementedError):
    """Lowering rules expand an op into ops that lead back to it, so lowering would never end."""

    template = "the rules for {op} on {target} form a cycle:\n{chain}"
    default_remedy = "Write one of these rules with other ops, or restrict its dtypes."


class RuleDepthError(MinipallasError, NotImplementedError):
    """Lowering rules kept expanding an op into others, and reached none that the target has."""

    template = "lowering {op} on {target} took more than {limit} nested rules:\n{chain}"
    default_remedy = "Make the chain end in native ops, or raise override(depth_limit=...)."


class RuleResultError(MinipallasError, TypeError):
    """A lowering rule raised an error, or its results do not have the op's shapes and dtypes."""

    template = "the rule {rule} for {op} on {target} {problem}"


class InternalError(MinipallasError, RuntimeError):
    """You have found a bug in minipallas. The original exception is this one's `__cause__`.

    If minipallas has not been tested with your release of JAX, the message says that too.
    """

    template = "minipallas has a bug: lowering {subject} for {target} {problem}"
    default_remedy = "Please report it with this kernel. Another spelling of the line may avoid it."

    def __init__(self, **arguments: Any):
        super().__init__(**arguments)
        if not releases.is_tested():
            self.remedy += f"\nThe cause may be jax {jax.__version__}: {releases.advice()}"


# Faults found while running, by a simulator or in checked mode


class UndefinedBehaviorError(MinipallasError, JaxRuntimeError):
    """A simulator found that the kernel's result on a chip could be anything.

    The kernel made an access out of bounds, or used a value such as padding or unwritten memory.
    """

    template = "undefined behaviour in the {target} simulator: {problem}"


class SimulatorGapError(MinipallasError, NotImplementedError):
    """The lowered kernel has an op that the simulator cannot run. The kernel may well be right."""

    template = "the {target} simulator does not model {op}"
    default_remedy = "Check values with interpret=True, or define the op with lowering.simulate."


class UninitializedReadError(MinipallasError, JaxRuntimeError):
    """The kernel uses memory that nothing has written.

    Outputs and scratch do not start as zeros. Before you add to one, set it at the first step,
    under `pl.when`.
    """

    template = "{ref} is read before it is written, and the value reaches {output}: {detail}"
    default_remedy = "Write the ref first, or mask the value with jnp.where."


class PaddingReadError(UninitializedReadError):
    """A value from the part of a block that hangs over the edge of its array reaches an output."""

    template = "the padding of {ref} is read, and the value reaches {output}: {detail}"
    default_remedy = "Replace what is past the edge with jnp.where, before it meets real elements."


class RaceError(MinipallasError, JaxRuntimeError):
    """Two accesses to the same memory may happen in either order, and one of them is a write.

    Either they are in steps, threads or cores that run in parallel, or one belongs to a DMA that
    has not been waited for.
    """

    template = "race on {ref}: {detail}"


class SemaphoreError(MinipallasError, JaxRuntimeError):
    """A semaphore wait can never end, or a semaphore is not zero when its scope ends."""

    template = "the semaphore {semaphore} {problem}"
    default_remedy = "Pair every signal, and every DMA start, with exactly one wait."


class FailedCheckError(MinipallasError, JaxRuntimeError):
    """A check or a promise turned out to be false as the kernel ran.

    It may be yours, such as `pl.debug_check` or `pl.multiple_of`. Or it is one that minipallas
    adds, to stop a kernel that comes back to a block whose writes are lost.
    """

    template = "{check} is false: {detail}"


class NonFiniteError(MinipallasError, FloatingPointError):
    """Under `jax.debug_nans` or `jax.debug_infs`, a kernel's result holds a NaN or an infinity.

    The error names the op, the read or the input from which that value came.
    """

    template = "{value} in the kernel {kernel}: {origin}"


# Tools


class CompilerError(MinipallasError, RuntimeError):
    """libtpu or a GPU compiler refused a kernel, crashed, ran out of time or is not installed."""

    template = "the compiler for {target} {outcome}"


class ToolError(MinipallasError, RuntimeError):
    """A command, or a tool such as `pl.autotune`, could not do its job with what it was given."""

    template = "{subject}: {problem}"


# The installation


class JaxVersionError(MinipallasError, ImportError):
    """The installed JAX lacks something that minipallas needs, most likely as it is too new.

    Usually `import minipallas` raises it, so catch it as `ImportError`.
    """

    template = "minipallas does not work with the installed jax {version}: {problem}"


@contextlib.contextmanager
def importing_from_jax() -> Iterator[None]:
    """Turns a failure to find JAX as the imports in this block expect it into a direct error."""
    try:
        yield
    except MinipallasError:
        raise
    except Exception as failure:
        if releases.is_tested() and not isinstance(failure, ImportError | AttributeError):
            raise
        problem = f"{type(failure).__name__}: {failure}"
        raise JaxVersionError(
            version=jax.__version__, problem=problem, remedy=releases.advice()
        ) from None


def size_text(size: int) -> str:
    """A number of bytes, as messages give it."""
    return f"{size / 2**20:.4g} MiB" if size >= 2**20 else f"{size / 2**10:.4g} KiB"
