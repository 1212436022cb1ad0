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
    """An argument of a minipallas function has a value or type that it cannot have."""

    template = "{function}: {argument} {problem}"


class BlockSpecError(MinipallasError, ValueError, TypeError):
    """A `BlockSpec` does not fit its array or the grid: its rank, or its index map's arity."""

    template = "the BlockSpec of {operand} {problem}"


class KernelSignatureError(MinipallasError, ValueError, TypeError):
    """A kernel does not take one ref per input, output and scratch buffer, or returns a value.

    Or it writes only its inputs, which the caller never sees.
    """

    template = "the kernel {kernel} {problem}"


class IndexingError(MinipallasError, ValueError, IndexError, TypeError):
    """A ref is indexed with something that is not an index, such as a float."""

    template = "cannot index {ref}: {problem}"


class OutOfBoundsError(MinipallasError, ValueError, IndexError):
    """An index or a block lies outside its array.

    Static indices and index maps are checked while tracing; checked mode finds the rest.
    """

    template = "{access} is out of bounds for {ref}: {detail}"


class NestingError(MinipallasError, ValueError):
    """Control flow and calls inside a kernel nest more deeply than minipallas follows."""

    template = "the kernel nests loops, branches and calls more than {limit} deep"
    default_remedy = "Turn the recursion into a loop, or merge nested conditions."


class TransformationError(MinipallasError, NotImplementedError, ValueError):
    """A JAX transformation cannot be applied to a kernel call."""

    template = "cannot apply {transformation} to the kernel {kernel}: {reason}"


class OutOfScopeError(MinipallasError, NotImplementedError):
    """A part of upstream Pallas that minipallas lacks, such as `pltpu.matmul_pop`."""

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
    """The target lacks a dtype, or lacks it for this op, and no rule gets round that."""

    template = "{target} has no {dtype} ({op})"


class UnsupportedOpError(MinipallasError, NotImplementedError, ValueError):
    """No rule lowers this op, with these shapes and parameters, for the target."""

    template = "{target} cannot lower {op}: {reason}"


class UnsupportedKernelError(MinipallasError, NotImplementedError, ValueError):
    """The target cannot express the call as a whole: its grid, memory spaces or parameters."""

    template = "{target} cannot run the kernel {kernel}: {reason}"


class TilingError(MinipallasError, ValueError):
    """A block's last two dimensions are neither multiples of the TPU's tile nor the array's."""

    template = "{target} cannot tile {operand}: {problem}"


class MemoryLimitError(MinipallasError, ValueError):
    """Blocks, scratch or a value certainly do not fit in the target's fast memory.

    Or an output, a buffer or a value has 1 TiB or more, which no target has room for.
    """

    template = "{target} has {limit} of {memory}, but the kernel needs {needed} ({detail})"


class MemorySpaceError(MinipallasError, NotImplementedError, ValueError):
    """An op touches a ref in a memory space that it cannot reach."""

    template = "{target} cannot {access} {ref}, which is in {memory_space}"


class HazardError(MinipallasError, ValueError):
    """The kernel is right on the CPU's sequential grid but would be silently wrong on the chip."""

    template = "on {target}, {operand} would get a wrong value: {reason}"


# Faults in lowering rules


class RuleCycleError(MinipallasError, NotImplementedError):
    """Lowering rules expand an op into itself."""

    template = "the rules for {op} on {target} form a cycle:\n{chain}"
    default_remedy = "Write one of these rules with other ops, or restrict its dtypes."


class RuleDepthError(MinipallasError, NotImplementedError):
    """A chain of expansions passed the depth limit without reaching native ops."""

    template = "lowering {op} on {target} took more than {limit} nested rules:\n{chain}"
    default_remedy = "Make the chain end in native ops, or raise override(depth_limit=...)."


class RuleResultError(MinipallasError, TypeError):
    """A lowering rule failed, or returned other shapes or dtypes than its op has."""

    template = "the rule {rule} for {op} on {target} {problem}"


class InternalError(MinipallasError, RuntimeError):
    """A bug in minipallas. The exception behind it is its `__cause__`.

    With a release of JAX that is not tested, it says so too.
    """

    template = "minipallas has a bug: lowering {subject} for {target} {problem}"
    default_remedy = "Please report it with this kernel. Another spelling of the line may avoid it."

    def __init__(self, **arguments: Any):
        super().__init__(**arguments)
        if not releases.is_tested():
            self.remedy += f"\nThe cause may be jax {jax.__version__}: {releases.advice()}"


# Faults found while running, by a simulator or in checked mode


class UndefinedBehaviorError(MinipallasError, JaxRuntimeError):
    """A simulated kernel used a value, or made an access, that the chip leaves undefined."""

    template = "undefined behaviour in the {target} simulator: {problem}"


class SimulatorGapError(MinipallasError, NotImplementedError):
    """The emitted IR holds an op that the simulator does not model."""

    template = "the {target} simulator does not model {op}"
    default_remedy = "Check values with interpret=True, or give its meaning to lowering.simulate."


class UninitializedReadError(MinipallasError, JaxRuntimeError):
    """A value read from memory that was never written reaches an output."""

    template = "{ref} is read before it is written, and the value reaches {output}: {detail}"
    default_remedy = "Write the ref first, or mask the value with jnp.where."


class PaddingReadError(UninitializedReadError):
    """A value from the part of a block that hangs over the edge of its array reaches an output."""

    template = "the padding of {ref} is read, and the value reaches {output}: {detail}"
    default_remedy = "Replace what is past the edge with jnp.where, before it meets real elements."


class RaceError(MinipallasError, JaxRuntimeError):
    """Two programs that may run in parallel write one element, or a DMA's buffer is used early."""

    template = "race on {ref}: {detail}"


class SemaphoreError(MinipallasError, JaxRuntimeError):
    """A semaphore wait can never end, or a semaphore is not zero when its scope ends."""

    template = "the semaphore {semaphore} {problem}"
    default_remedy = "Pair every signal, and every DMA start, with exactly one wait."


class FailedCheckError(MinipallasError, JaxRuntimeError):
    """A `debug_check` or a `multiple_of` promise is false."""

    template = "{check} is false: {detail}"


class NonFiniteError(MinipallasError, FloatingPointError):
    """Under `jax.debug_nans` or `jax.debug_infs`, a kernel's result holds a NaN or an infinity.

    The error names the op, the read or the input from which that value came.
    """

    template = "{value} in the kernel {kernel}: {origin}"


# Tools


class CompilerError(MinipallasError, RuntimeError):
    """A vendor compiler refused a kernel, crashed, ran out of time or is not installed."""

    template = "the compiler for {target} {outcome}"


class ToolError(MinipallasError, RuntimeError):
    """A command could not do its job with the file or the installation that it was given."""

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
