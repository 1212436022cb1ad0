"""Removes the 64-bit types that x64 mode gives to counters, indices and literals.

Each 64-bit value gets, where it can, a 32-bit proxy. An integer's proxy is its low word, which is
all that an index needs, and is the value itself if its bounds fit. Uses that can do so switch to
the proxy, and dead-code removal does the rest.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ..analysis.integers import fits
from ..ir import (
    ArrayType,
    ConstantOp,
    ConvertOp,
    CustomReductionOp,
    ForOp,
    HintOp,
    IotaOp,
    Kernel,
    Op,
    Trait,
    Value,
    WindowOp,
    is_64_bit,
)
from ..rewriter import Rewriter

_INT32, _FLOAT32 = np.dtype(np.int32), np.dtype(np.float32)
_PROXY_DTYPES = {np.dtype(np.int64): _INT32, np.dtype(np.float64): _FLOAT32}


def narrow(kernel: Kernel, floats: bool) -> Kernel:
    """With `floats`, arithmetic on Python floats is done in float32, as it is with x64 off."""
    if not any(is_64_bit(value.dtype) for op in kernel.walk() for value in op.results):
        return kernel
    return _Narrower(kernel, floats).run()


def _is_weak(value: Value) -> bool:
    return isinstance(value.type, ArrayType) and value.type.weak


def _is_small(value: Value) -> bool:
    return fits(value, _INT32)


class _Narrower(Rewriter):
    def __init__(self, kernel: Kernel, floats: bool) -> None:
        super().__init__(kernel)
        self._dtypes = {a: b for a, b in _PROXY_DTYPES.items() if floats or a.kind == "i"}
        self._proxies: dict[Value, Value] = {}

    def rewrite_op(self, op: Op, operands: list[Value]) -> Sequence[Value]:
        proxies = [self._proxies.get(x) if x.dtype in self._dtypes else x for x in operands]
        known = [proxy for proxy in proxies if proxy is not None]
        if isinstance(op, ForOp) and operands[0].dtype == np.int64:
            return self._loop(op, operands)
        if isinstance(op, WindowOp):
            return self.copy(op, self._with_narrow_starts(op, operands))
        if len(known) < len(proxies) or len(op.results) != 1 or op.regions or op.effectful:
            return self.copy(op, operands)
        if op.result.dtype in self._dtypes:
            (result,) = self.copy(op, operands)
            if (proxy := self._proxy(op, known)) is not None:
                self._proxies[result] = proxy
            return [result]
        if known != operands and self._can_use_proxies(op):
            if isinstance(op, ConvertOp):
                return [self.convert(known[0], op.result.dtype)]
            return self.copy(op, known)
        return self.copy(op, operands)

    def _can_use_proxies(self, op: Op) -> bool:
        """Whether an op whose result is not 64-bit gives the same from its operands' proxies."""
        wide = [x for x in op.operands if x.dtype in self._dtypes]
        if not isinstance(op, ConvertOp):
            exact = all(_is_small(x) if x.dtype.kind == "i" else _is_weak(x) for x in wide)
            return op.has(Trait.EXACT) and exact
        if wide[0].dtype.kind == "f":
            return _is_weak(wide[0]) or op.result.dtype == _FLOAT32
        truncates = op.result.dtype.kind in "iu" and op.result.dtype.itemsize <= 4
        return truncates or _is_small(wide[0])

    def _proxy(self, op: Op, proxies: list[Value]) -> Value | None:
        dtype = self._dtypes[op.result.dtype]
        if isinstance(op, ConstantOp):
            return self.constant(op.value, dtype)
        if isinstance(op, ConvertOp):
            source = op.operand
            if dtype == _INT32 and source.dtype.kind not in "biu":
                return None
            if source.dtype == np.int64 and not _is_small(source):
                return None
            return self.convert(proxies[0], dtype)
        if not self._computes_in_32_bits(op):
            return None
        params = {
            key: dtype
            if key.endswith(("dtype", "element_type")) and value == op.result.dtype
            else value
            for key, value in op.params.items()
        }
        proxy = Value(ArrayType(op.result.shape, dtype))
        self.copy(op, proxies, params=params, results=(proxy,))
        self.infer_facts(self.ops[-1])
        if dtype == _INT32 and _is_small(op.result):
            proxy.facts = op.result.facts
        return proxy

    def _computes_in_32_bits(self, op: Op) -> bool:
        integers = [x for x in (*op.operands, op.result) if x.dtype == np.int64]
        indices = [x for x in op.definition.selectors(op.operands) if x.dtype == np.int64]
        if op.has(Trait.MOVES) or isinstance(op, HintOp | IotaOp):
            return all(map(_is_small, indices)) and "fill_value" not in op.params
        if isinstance(op, CustomReductionOp):  # Its function is traced for 64 bits.
            return False
        if op.result.dtype.kind == "f":
            return _is_weak(op.result) and all(map(_is_small, integers))
        if any(x.dtype == np.float64 for x in op.operands):
            return False
        return op.has(Trait.MODULAR) or (op.has(Trait.EXACT) and all(map(_is_small, integers)))

    def _exact_proxy(self, value: Value) -> Value | None:
        return self._proxies.get(value) if value.dtype == np.int64 and _is_small(value) else None

    def _with_narrow_starts(self, op: Op, operands: list[Value]) -> list[Value]:
        first = len(op.data)
        proxies = [proxy for start in operands[first:] if (proxy := self._exact_proxy(start))]
        return [*operands[:first], *proxies] if len(proxies) == len(operands[first:]) else operands

    def _loop(self, op: ForOp, operands: list[Value]) -> Sequence[Value]:
        lower, upper = map(self._exact_proxy, operands[:2])
        if lower is None or upper is None:
            return self.copy(op, operands)
        old = op.body
        counter = Value(ArrayType((), _INT32), facts=old.args[0].facts)
        carry = [Value(arg.type) for arg in old.args[1:]]
        with self.region([counter, *carry]) as body:
            wide = self.convert(counter, np.int64)
            self._proxies[wide] = counter
            self.mapping.update(zip(old.args, [wide, *carry]))
            self.rewrite_ops(old.ops)
            body.results = tuple(self.lookup(old.results))
        return self.copy(op, [lower, upper, *operands[2:]], regions=(body,))
