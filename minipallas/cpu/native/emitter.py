"""Emits a kernel's ops in order, and decides which arrays are stored rather than fused."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np

from ...core.errors import MinipallasError
from ...core.language.helpers import align_to
from ...lowering.analysis.forms import Forms
from ...lowering.analysis.integers import bounds_of
from ...lowering.analysis.linear import Linear
from ...lowering.emission import emit_op
from ...lowering.ir import Bounds, DotOp, Kernel, Op, Region, Value
from ..faults import FAULT_DETAILS, Fault
from ..instrument import INT32
from .access import SPARE_BYTES, Accessor
from .arrays import Array, Point, filled, stored
from .assembly import Code, Reg, integer
from .copies import copy
from .elements import literal
from .links import HOST_WORDS, Caller, Service, array_at
from .positions import Positions
from .prefetch import COSTLY, Upcoming, fetching
from .usage import Usage
from .windows import Memory, Window

LABEL = "the CPU's native code"
_ALIGNMENT = 64
# An array that costs no more is computed again in each loop that needs it.
_CHEAP = 3
# A longer chain is stored, which bounds the recursion of recipes.
_DEEPEST = 64


class Emitter:
    """The `context` of the native rules. An operand is an `Array`, or a `Window` for a ref.

    Attributes:
        point, sizes: the index along each axis of the grid, and its size.
        device: this device's position in its mesh.
        ticket: names the `Caller` that runs `services` for the code. It is None unless the kernel
            talks to other devices.
        upcoming: what the step has yet to prefetch.
        peak: the bytes of workspace that each thread needs.
    """

    def __init__(self, code: Code, kernel: Kernel, workspace: Reg, record: Reg) -> None:
        self.code, self.positions = code, Positions(code)
        self.accessor = Accessor(self.positions, workspace)
        self.usage = Usage(*(buffer.index_map for buffer in kernel.buffers), kernel.body)
        self.forms = Forms(kernel)
        self.values: dict[Value, Array | Window] = {}
        self.point: list[Reg] = []
        self.sizes: list[Reg] = []
        self.device = integer(0, "i32")
        self.ticket: Reg | None = None
        self.services: list[Service] = []
        self.faults: list[Fault] = []
        self.upcoming: list[Upcoming] = []
        self.peak = SPARE_BYTES
        self._workspace, self._record = workspace, record
        # What each op in progress has allocated, and the values of each open region.
        self._allocated: list[list[Memory]] = [[]]
        self._own: list[dict[Value, None]] = []
        self._cached: set[Memory] = set()
        self._lent: set[Memory] = set()

    def run(self, region: Region, args: Sequence[Array] = (), borrows: bool = False) -> list[Array]:
        """Emits a region. Its results stay valid only until memory is next written.

        Unless it only `borrows` its arguments, the region may overwrite them.
        """
        self._own.append({})
        lent, self._lent = self._lent, self._lent.union(*(x.memories for x in args if borrows))
        for value, array in zip(region.args, args):
            if value in self.usage.last:
                self._define(value, array)
        for op in region.ops:
            self._run_op(op)
        results = [self.array(value) for value in region.results]
        self._allocated[-1] += {memory for result in results for memory in result.memories}
        for value in self._own.pop():
            del self.values[value]
        self._lent = lent
        return results

    def array(self, value: Value) -> Array:
        array = self.values[value]
        assert isinstance(array, Array)
        return array

    def _run_op(self, op: Op) -> None:
        self._allocated.append([])
        self._rescue_readers(op)
        operands = [self.values[x] for x in op.operands]
        results = emit_op(self, op, operands, LABEL, lambda value: value.type)
        for value, result in zip(op.results, results, strict=True):
            self._define(value, self._settled(value, result))
        self._allocated.pop()
        for value in self.usage.ended_by[op]:
            if value in self._own[-1]:
                del self.values[value], self._own[-1][value]

    def _define(self, value: Value, result: Array | Window) -> None:
        self.values[value], self._own[-1][value] = result, None

    def _settled(self, value: Value, result: Array | Window) -> Array | Window:
        if isinstance(result, Window):
            return result
        if result.size == 1:
            return filled(result.shape, result.dtype, self.scalar(result))
        users = self.usage.users[value]
        if result.fast_axis is not None and all(isinstance(user, DotOp) for user in users):
            return result  # A dot reads either way round.
        is_costly = result.cost > _CHEAP and self.usage.is_shared(value)
        is_awkward = result.depth > _DEEPEST or result.fast_axis is not None
        return self.store(result) if is_costly or is_awkward else result

    def _rescue_readers(self, op: Op) -> None:
        """Stores the arrays that are still needed, and that read memory which `op` writes.

        The arrays of outer regions were stored before the op that holds this one.
        """
        if not op.effectful:
            return
        roots = {view.root for view in op.writes}.union(*map(Region.refs_written, op.regions))
        windows = (self.values.get(root) for root in roots)
        written = {window.memory for window in windows if isinstance(window, Window)}
        for value in self._own[-1] if written else ():
            array, outlives = self.values[value], op.regions or self.usage.last[value] is not op
            if isinstance(array, Array) and outlives and not written.isdisjoint(array.memories):
                self.values[value] = self.store(array)

    # Scalars

    def scalar(self, array: Array) -> Reg:
        return array.at(Point((Linear(0),) * len(array.shape)))

    def index(
        self, value: Value, array: Array, useful: Bounds, point: Point | None = None
    ) -> Linear:
        """A scalar, or an element at `point`, moved to the nearest number in `useful`."""
        register = array.at(point) if point else self.scalar(array)
        return self.positions.held(register, value.dtype, bounds_of(value), useful)

    # Memory

    def temporary(self, shape: Sequence[int], dtype: np.dtype, is_ref: bool = False) -> Window:
        """Workspace that lasts while the present op runs, and while any value reads it."""
        size, start = align_to(math.prod(shape) * dtype.itemsize, _ALIGNMENT), SPARE_BYTES
        taken = {memory for memories in self._allocated for memory in memories}
        for each in self.values.values():
            taken |= each.memories if isinstance(each, Array) else {each.memory}
        for span in sorted((x.span for x in taken if x.span), key=lambda span: span.start):
            if span.start - start >= size:
                break
            start = max(start, span.stop)
        self.peak = max(self.peak, start + size)
        base = self.code.advance(self._workspace, integer(start))
        self._allocated[-1].append(Memory(base, range(start, start + size), is_ref))
        return Window.whole(self._allocated[-1][-1], shape, dtype)

    def load(self, window: Window) -> Array:
        return stored(self.accessor, window)

    def store(self, array: Array) -> Array:
        """The same elements, in new memory and in row-major order."""
        window = self.temporary(array.shape, array.dtype)
        copy(self.accessor, window, self.prefetching(array))
        return self.load(window)

    def prefetching(self, array: Array) -> Array:
        """`array`, which also prefetches if its loop is the step's first to leave memory idle."""
        if len(self._own) > 1 or not array.size or array.fast_axis is not None:
            return array
        is_cached, self._cached = self._cached >= array.memories, self._cached | array.memories
        if array.cost >= COSTLY or (is_cached and array.reads):
            array, self.upcoming = fetching(self.accessor, array, self.upcoming), []
        return array

    def apart_from(self, memory: Memory, array: Array, target: Window | None = None) -> Array:
        """`array`, safe to read while `memory` is written, element by element through `target`."""
        clashes = any(read is memory and (not how or how != target) for read, how in array.reads)
        return self.store(array) if clashes else array

    def assign(self, target: Window, source: Array, mask: Array | None = None) -> None:
        if source.window != target:
            source = self.apart_from(target.memory, source, target)
            copy(
                self.accessor, target, source, mask and self.apart_from(target.memory, mask, target)
            )

    def clear(self, window: Window) -> None:
        self.assign(window, filled(window.shape, window.dtype, literal(0, window.dtype)))

    def may_overwrite(self, value: Value, op: Op) -> bool:
        """Whether `value` lies in workspace that nothing needs after `op`."""
        window = self.array(value).window
        if window is None or window.memory.is_ref or not window.is_whole:
            return False
        others = (x for key, x in self.values.items() if key is not value and isinstance(x, Array))
        if window.memory in self._lent:
            return False
        is_shared = any(window.memory in other.memories for other in others)
        return value in self._own[-1] and self.usage.last[value] is op and not is_shared

    # Leaving the code

    def host(self, service: Service, *words: Reg) -> None:
        """Calls `service` with integers or addresses. If it raises, the call ends."""
        code = self.code
        assert self.ticket is not None
        self.services.append(service)
        given = [
            code.cast("ptrtoint" if word.kind == "ptr" else "sext", word, "i64")
            for word in (self.ticket, integer(len(self.services) - 1), *words)
        ]
        arguments = ", ".join(map(str, [*given, *[integer(0)] * (HOST_WORDS - len(words))]))
        result = code.impure(f"call i64 @call_host({arguments})", "i64")
        with code.when(code.binary("icmp ne", result, 0)):
            code.leave("ret i1 true")

    def fail(
        self, op: Op, wrong: Reg, error: Callable[..., MinipallasError], *details: Reg
    ) -> None:
        """Ends the call if `wrong` holds. Details are int32."""
        self.faults.append(fault := Fault(error, op.location))
        unused = [integer(0, "i32")] * (FAULT_DETAILS - len(details))
        words = [integer(len(self.faults), "i32"), *details, *unused, *self.point]
        shape = (len(words),)

        def tell_the_others(caller: Caller, record: int, _: int) -> None:
            raise fault.problem(array_at(record, shape, INT32), caller.link)

        with self.code.when(wrong):
            self.code.line(f"call void @note_fault({', '.join(map(str, [self._record, *words]))})")
            if self.ticket is not None:
                self.host(tell_the_others, self._record)
            self.code.leave("ret i1 true")
