"""The base of the passes that add state, host calls and fault reports to a kernel."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from ..core.errors import MinipallasError
from ..core.language.helpers import cdiv
from ..lowering.importer.indexers import positions
from ..lowering.importer.kernel import whole_buffer
from ..lowering.ir import ArrayType, Buffer, Kernel, RefBitcastOp, RefType, Region, Type, Value
from ..lowering.ir.indexing import Access, Index
from ..lowering.rewriter import Rewriter
from .devices.mailbox import Link
from .faults import place_text
from .options import ZEROED, Options

INT32, INT64 = np.dtype(np.int32), np.dtype(np.int64)
SCALAR = ArrayType((), INT32)


class Instrumenter(Rewriter):
    """A pass that may add code around each step, and keep a twin beside any ref.

    A twin is memory of the ref's shape, in which the pass records something about each element.
    """

    def __init__(self, kernel: Kernel, options: Options) -> None:
        super().__init__(kernel)
        self.options = options
        self.added: list[Buffer] = []
        self._buffers = {buffer.ref: buffer for buffer in kernel.buffers}
        self._twins: dict[tuple[str, Value], Value] = {}
        self._steps: Value | None = None

    @classmethod
    def as_pass(cls, options: Options | None = None) -> Callable[[Kernel], Kernel]:
        return lambda kernel: cls(kernel, options or Options()).run()

    def run(self) -> Kernel:
        with self.region() as body:
            self.before_step()
            self.rewrite_ops(self.kernel.body.ops)
            self.location, self.origin = self.kernel.location, None
            self.after_step()
            if self._steps is not None:
                counter = Access.whole(self._steps)
                self.store(counter, self.apply(lax.add, self.load(counter), 1))
        return self.kernel.replace(buffers=(*self.kernel.buffers, *self.added), body=body)

    def before_step(self) -> None:
        pass

    def after_step(self) -> None:
        pass

    # Memory

    def state(self, name: str, shape: tuple[int, ...], dtype: Any, space: str = ZEROED) -> Value:
        """A new scratch buffer, which starts as zeros unless it is put in another space."""
        self.added.append(whole_buffer("scratch", RefType(shape, np.dtype(dtype), space), name, ""))
        return self.added[-1].ref

    def twin(
        self, kind: str, access: Access, dtype: np.dtype, follows_aliases: bool = False
    ) -> Access | None:
        """The same access to the ref's twin, which starts as zeros; None through a repacking.

        With `follows_aliases`, the twins of an aliased pair are one array too.
        """
        views = access.ref.views
        if any(isinstance(v, RefBitcastOp) and v.result.shape != v.parent.shape for v in views):
            return None
        twin = self._twin_of_root(kind, access.ref.root, dtype, follows_aliases)
        for view in reversed(views):
            if not isinstance(view, RefBitcastOp):
                result = Value(RefType(view.result.shape, dtype, ZEROED))
                (twin,) = self.copy(view, [twin, *view.operands[1:]], results=(result,))
        return Access(twin, access.index, mask=access.mask)

    def _twin_of_root(self, kind: str, root: Value, dtype: np.dtype, follows: bool) -> Value:
        if (kind, root) not in self._twins:
            name = f"{kind} of {root.name}"
            if root in self._buffers:
                buffer = self._buffers[root]
                twin = Value(RefType(root.shape, dtype, ZEROED), name=name)
                array = ArrayType(buffer.array.shape, dtype)
                changes: Any = {"role": "scratch", "ref": twin, "array": array, "alias": None}
                if follows and buffer.alias is not None:
                    source = self.kernel.buffers[buffer.alias].ref
                    changes["alias"] = self._position_of(
                        self._twin_of_root(kind, source, dtype, True)
                    )
                self.added.append(dataclasses.replace(buffer, **changes))
            else:
                twin = self.state(name, root.shape, dtype)
            self._twins[kind, root] = twin
        return self._twins[kind, root]

    def whole_twin(self, kind: str, buffer: Buffer) -> Value | None:
        """A buffer's twin as one array, if the kernel has used that twin."""
        twin = self._twins.get((kind, buffer.ref))
        if twin is None:
            return None
        ref = self.state(twin.name, buffer.array.shape, twin.dtype)
        self.added[-1] = dataclasses.replace(self.added[-1], alias=self._position_of(twin))
        return ref

    def _position_of(self, ref: Value) -> int:
        return [buffer.ref for buffer in (*self.kernel.buffers, *self.added)].index(ref)

    # Control flow

    @contextlib.contextmanager
    def when(self, condition: Value) -> Iterator[None]:
        with self.region() as taken:
            yield
        if condition.constant is None or condition.constant:
            self.add("cond", [condition], (), regions=[Region((), [], ()), taken])

    def grid_point(self) -> list[Value]:
        return [self.grid_query("program_id", axis) for axis in range(len(self.grid))]

    def grid_sizes(self) -> list[Value]:
        return [self.grid_query("num_programs", axis) for axis in range(len(self.grid))]

    def linear(self, digits: Sequence[Value | int], sizes: Sequence[Value | int]) -> Value:
        """The row-major position of `digits`."""
        position = self.constant(0, INT32)
        for digit, size in zip(digits, sizes):
            position = self.apply(lax.add, self.apply(lax.mul, position, size), digit)
        return position

    def program_number(self, axes: Sequence[int]) -> Value:
        """A number from 1, which steps share if they have the same index along all of `axes`."""
        point, sizes = self.grid_point(), self.grid_sizes()
        number = self.linear([point[axis] for axis in axes], [sizes[axis] for axis in axes])
        return self.apply(lax.add, number, 1)

    def step_number(self) -> Value:
        """How many steps have run. The grid may run in a shuffled order."""
        self._steps = self._steps or self.state("steps", (), INT32)
        return self.load(Access.whole(self._steps))

    def is_last_step(self) -> Value:
        sizes = self.grid_sizes()
        ends = [self.apply(lax.sub, size, 1) for size in sizes]
        return self.apply(lax.eq, self.step_number(), self.linear(ends, sizes))

    def steps_per_core(self) -> Value:
        """The cores share out the points of the parallel axes that the grid starts with."""
        parallel = self.kernel.parallel_axes
        shared = next(axis for axis in itertools.count() if axis not in parallel)
        sizes = [self.constant(1, INT32), *self.grid_sizes()]
        return self.apply(_steps_per_core, *sizes, shared=1 + shared, cores=self.options.cores)

    def core(self) -> Value:
        return self.apply(lax.div, self.step_number(), self.steps_per_core())

    # The host

    def host(
        self, fn: Callable[..., Any], operands: Sequence[Value], types: Sequence[Type] = ()
    ) -> tuple[Value, ...]:
        """Calls `fn(link, *arrays)`. `link` is None unless the kernel talks to other devices."""
        return self.add("host", operands, types, {"fn": fn})

    def report(
        self,
        wrong: Value,
        error: Callable[..., MinipallasError],
        details: Callable[[], Sequence[Value]] = tuple,
        warn: bool = False,
    ) -> None:
        """If any of `wrong` is true, raises `error(place, *details())` on the host.

        `place` is words such as "at grid point (0, 1)". Details are computed only after a fault.
        """
        location, rank = self.location, len(self.grid)

        def fail(link: Link | None, *values: np.ndarray) -> None:
            problem = error(place_text(values[:rank], link), *values[rank:])
            problem.location = problem.location or location
            if warn:
                warnings.warn(str(problem), RuntimeWarning, stacklevel=1)
                return
            if link is not None:
                link.leave(problem)
            raise problem

        with self.when(self.apply(jnp.any, wrong)):
            self.host(fail, [*self.grid_point(), *details()])

    def first_position(self, wrong: Value, index: Index) -> list[Value]:
        """The position in the ref of the first element of `index` for which `wrong` is true."""
        static, operands = index.flatten()
        return self.call(_first_position, wrong, *operands, index=static)


def _steps_per_core(*sizes: Any, shared: int, cores: int) -> Any:
    return cdiv(math.prod(sizes[:shared]), cores) * math.prod(sizes[shared:])


def is_foreign(previous: Any, own: Any) -> Any:
    """Whether a twin holds another's number. 0 is nobody's."""
    return (previous != 0) & (previous != own)


def first_where(wrong: Any, values: Any) -> Any:
    return values.ravel()[jnp.argmax(wrong.ravel())]


def _first_position(wrong: Any, *operands: Any, index: Index) -> list[Any]:
    return [first_where(wrong, each) for each in positions(index.fill(iter(operands)))]


def index_text(position: Sequence[Any]) -> str:
    return f"index [{', '.join(str(int(each)) for each in position)}]"
