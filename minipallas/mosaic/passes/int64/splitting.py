"""The pass that replaces 64-bit values and buffers with their low and high words."""

from __future__ import annotations

import dataclasses
import string
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ....lowering.importer.prints import escaped
from ....lowering.ir import ArrayType, Buffer, ConstantOp, ForOp, Kernel, Op, PrintOp, Region, Value
from ....lowering.rewriter import Rewriter
from ...capabilities import INTEGERS_64
from . import words
from .rules import ON_PAIRS, WORD_BY_WORD, has_wide_values
from .words import WORD, Wide


class _Pair(NamedTuple):
    low: Value
    high: Value


@dataclasses.dataclass(frozen=True, eq=False)
class _WordBuffer(Buffer):
    """One half of a buffer of `whole`. The low half comes just before the high one."""

    whole: Any = None


def _is_wide(value: Any) -> bool:
    return value.dtype in INTEGERS_64


def _flat(values: Iterable[Any]) -> list[Value]:
    return [word for value in values for word in (value if isinstance(value, _Pair) else [value])]


def _word_like(value: Value) -> Value:
    return Value(dataclasses.replace(value.type, dtype=WORD), name=value.name)


def _stand_in(value: Value) -> Any:
    """A new value, or a pair of them, to stand for `value`."""
    if _is_wide(value):
        return _Pair(_word_like(value), _word_like(value))
    return Value(value.type, None, value.facts, value.name)


def _on_pairs(*flat: Any, name: str, dtypes: tuple[Any, ...], params: Any) -> Any:
    remaining = iter(flat)
    operands = [
        Wide(next(remaining), next(remaining), dtype.kind == "i")
        if dtype in INTEGERS_64
        else next(remaining)
        for dtype in dtypes
    ]
    result = ON_PAIRS[name](*operands, **dict(params))
    return (result.low, result.high) if isinstance(result, Wide) else result


def _widen(x: Any) -> Any:
    result = words.from_narrow(x, True)
    return result.low, result.high


def _saturated(low: Any, high: Any) -> Any:
    """A loop bound as an int32. No kernel could run a loop that needs more."""
    x = Wide(low, high, True)
    x = words.select(words.less(x, x.constant(-(2**31))), x.constant(-(2**31)), x)
    return words.select(words.less(x.constant(2**31 - 1), x), x.constant(2**31 - 1), x).low.astype(
        np.int32
    )


def split_words(kernel: Kernel) -> Kernel:
    return _Splitter(kernel).run()


class _Splitter(Rewriter):
    def run(self) -> Kernel:
        kernel = self.kernel
        for buffer in kernel.buffers:
            if _is_wide(buffer.ref):
                self.mapping[buffer.ref] = _stand_in(buffer.ref)
        counts = [1 + _is_wide(buffer.ref) for buffer in kernel.operands]
        buffers = [half for buffer in kernel.buffers for half in self._halves(buffer, counts)]
        return kernel.replace(buffers=tuple(buffers), body=self.rewrite_region(kernel.body))

    def _halves(self, buffer: Buffer, counts: Sequence[int]) -> list[Buffer]:
        alias = None if buffer.alias is None else sum(counts[: buffer.alias])
        if not _is_wide(buffer.ref):
            return [dataclasses.replace(self.rewrite_buffer(buffer), alias=alias)]
        halves: list[Buffer] = []
        for number, ref in enumerate(self.mapping[buffer.ref]):
            half = _WordBuffer(**vars(self.rewrite_buffer(buffer)), whole=buffer.array.dtype)
            array = ArrayType(buffer.array.shape, WORD)
            own = None if alias is None else alias + number
            halves.append(dataclasses.replace(half, ref=ref, array=array, alias=own))
        return halves

    def rewrite_region(self, region: Region, args: Sequence[Value] | None = None) -> Region:
        stand_ins = [_stand_in(arg) for arg in region.args]
        self.mapping.update(zip(region.args, stand_ins))
        new = super().rewrite_region(region, _flat(stand_ins))
        new.results = tuple(_flat(new.results))
        return new

    def rewrite_op(self, op: Op, operands: list[Any]) -> Sequence[Any]:
        if isinstance(op, ForOp) and _is_wide(op.lower):
            return self._count_in_int32(op, operands)
        if op.regions:
            return self._copy_flat(op, operands)
        if not has_wide_values(op):
            return self.copy(op, operands)
        if isinstance(op, ConstantOp):
            number = int(op.value) % 2**64
            return [_Pair(*(self.constant(word, WORD) for word in divmod(number, 2**32)[::-1]))]
        if isinstance(op, PrintOp):
            return self._print(op, operands)
        if op.name in WORD_BY_WORD:
            halves = [self._on_word(op, operands, number) for number in (0, 1)]
            return [_Pair(*pair) for pair in zip(*halves)]
        dtypes = tuple(operand.dtype for operand in op.operands)
        wanted = {key: op.params[key] for key in ("axes", "new_dtype") if key in op.params}
        results = self.call(
            _on_pairs, *_flat(operands), name=op.name, dtypes=dtypes, params=tuple(wanted.items())
        )
        return [_Pair(*results)] if _is_wide(op.result) else results

    def _on_word(self, op: Op, operands: list[Any], number: int) -> Sequence[Value]:
        chosen = [x[number] if isinstance(x, _Pair) else x for x in operands]
        return self.copy(op, chosen, results=tuple(map(_word_like, op.results)))

    def _copy_flat(self, op: Op, operands: list[Any], **changes: Any) -> list[Any]:
        stand_ins = [_stand_in(result) for result in op.results]
        self.copy(op, _flat(operands), results=tuple(_flat(stand_ins)), **changes)
        return stand_ins

    def _count_in_int32(self, op: ForOp, operands: list[Any]) -> list[Any]:
        old = op.body
        lower, upper, *initial = operands
        bounds = [self.apply(_saturated, *bound) for bound in (lower, upper)]
        counter, carry = Value(bounds[0].type), [_stand_in(arg) for arg in op.carried]
        with self.region([counter, *_flat(carry)]) as body:
            self.mapping.update(zip(old.args, [_Pair(*self.call(_widen, counter)), *carry]))
            self.rewrite_ops(old.ops)
            body.results = tuple(_flat(self.lookup(old.results)))
        return self._copy_flat(op, [*bounds, *initial], regions=(body,))

    def _print(self, op: Op, operands: list[Any]) -> Sequence[Any]:
        """A 64-bit number is shown as its two words."""
        pairs = iter(isinstance(operand, _Pair) for operand in operands)
        parts = list(string.Formatter().parse(op.params["fmt"]))
        if all(field is None for _, field, _, _ in parts):
            parts += [(" ", "", "", None) for _ in operands]
        fmt = ""
        for text, field, _, _ in parts:
            fmt += escaped(text)
            if field is not None:
                fmt += "({} + 2**32 * {})" if next(pairs) else "{}"
        return self.copy(op, _flat(operands), params={**op.params, "fmt": fmt})


def split_arrays(kernel: Kernel, arrays: Sequence[Any]) -> list[Any]:
    """XLA takes no 64-bit operand at the custom call, so each goes as two arrays of words."""
    count = kernel.num_dynamic_bounds
    split = list(arrays[:count])
    for array in arrays[count:]:
        split += [array.astype(WORD), (array >> 32).astype(WORD)] if _is_wide(array) else [array]
    return split


def join_results(kernel: Kernel, results: Sequence[Any]) -> list[Any]:
    pairs, joined = zip(kernel.outputs, results), []
    for buffer, low in pairs:
        if isinstance(buffer, _WordBuffer):
            _, high = next(pairs)
            low = low.astype(buffer.whole) | (high.astype(buffer.whole) << 32)
        joined.append(low)
    return joined
