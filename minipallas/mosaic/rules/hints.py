"""Promises, checks, prints and the hardware's random numbers."""

from __future__ import annotations

import string
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from ...core.dtypes import is_float
from ...lowering.expansions.numerics import Array
from ...lowering.guards import when
from ...lowering.importer import ir_op
from ...lowering.importer.prints import escaped
from ...lowering.ir import Op, RefType
from ..bindings import arith, cf, ir, memref, tpu, vector
from ..capabilities import INTEGERS_32, WORDS
from ..emitter import Emitter
from .registry import emits, expands

# The libtpu of JAX 0.10 needs placeholders for integers, has none for floats, and shows unsigned
# integers as signed.
_TYPED_PLACEHOLDERS = jax.__version_info__ >= (0, 11)


@emits("multiple_of", cell=None, dtypes=INTEGERS_32, guard=when(lambda op: not op.result.ndim))
def assume_multiple(context: Emitter, op: Op, x: ir.Value) -> ir.Value:
    for multiple in op.params["values"]:
        x = tpu.assume_multiple(x, multiple)
    return x


@emits("debug_check", cell=None, guard=when(lambda op: op.params["enabled"]))
def check(context: Emitter, op: Op, condition: ir.Value) -> None:
    cf.assert_(condition, op.params["message"])


@emits("delay", cell=None)
def delay(context: Emitter, op: Op, nanoseconds: ir.Value) -> None:
    tpu.delay(nanoseconds)


@emits("trace_value", cell=None)
def trace_value(context: Emitter, op: Op, value: ir.Value) -> None:
    tpu.trace_value(value, op.params["label"])


def _texts(fmt: str) -> list[str]:
    """The text before each placeholder, and after the last."""
    texts = [""]
    for text, field, _, _ in string.Formatter().parse(fmt):
        texts[-1] += text
        if field is not None:
            texts.append("")
    return texts


def _prints_words(op: Op) -> bool:
    return all(x.dtype in WORDS for x in op.operands)


def _fit_one_line(values: Sequence[Any]) -> bool:
    are_floats = {x.dtype == np.float32 for x in values}
    return not any(x.ndim for x in values) and (_TYPED_PLACEHOLDERS or len(are_floats) < 2)


@emits(
    "debug_print",
    cell=None,
    guard=when(lambda op: _prints_words(op) and _fit_one_line(op.operands)),
)
def print_scalars(context: Emitter, op: Op, *values: ir.Value) -> None:
    first, *rest = _texts(op.params["fmt"])
    letters = [{"i": "s"}.get(x.dtype.kind, x.dtype.kind) for x in op.operands]
    if not values or ("f" in letters and not _TYPED_PLACEHOLDERS):
        tpu.log(values, "{}".join([first, *rest]), formatted=False)
        return
    if not rest:
        first, rest = f"{first} ", [*[" "] * (len(values) - 1), ""]
    fields = (f"${x}{i}" if _TYPED_PLACEHOLDERS else f"${i}" for i, x in enumerate(letters))
    tpu.log(values, first + "".join(map(str.__add__, fields, rest)), formatted=True)


def _prints_one_array(op: Op) -> bool:
    texts = _texts(op.params["fmt"])
    return _prints_words(op) and len(op.operands) == 1 and texts[1:] in ([], [""])


@emits("debug_print", cell=None, guard=when(_prints_one_array))
def print_array(context: Emitter, op: Op, value: ir.Value) -> None:
    """The chip prints an array from memory."""
    array, region = op.operand, tpu.RegionOp([])
    with ir.InsertionPoint(region.body):
        buffer = memref.alloca(context.memref_type(RefType((), array.dtype), array.shape), [], [])
        tpu.vector_store(value, buffer, [arith.constant(ir.IndexType.get(), 0)] * array.ndim)
        tpu.log_buffer(buffer, list(array.shape), _texts(op.params["fmt"])[0])
        tpu.yield_([])


def _as_word(x: Array) -> Array:
    if x.dtype in WORDS:
        return x
    return x.astype(np.float32 if is_float(x.dtype) else np.int32)


def _print(fmt: str, *values: Array) -> None:
    ir_op("debug_print", values, fmt=fmt)


@expands("debug_print", guard=when(lambda op: all(x.dtype.itemsize <= 4 for x in op.operands)))
def print_piece_by_piece(*values: Array, fmt: str) -> None:
    """The chip prints 32-bit scalars together, or one array on its own."""
    words = [_as_word(value) for value in values]
    if _fit_one_line(words):
        return _print(fmt, *words)
    texts = [escaped(text) for text in _texts(fmt)]
    texts += [""] * (len(words) + 1 - len(texts))
    for text, word in zip(texts, words):
        _print(text + "{}", word)
    if texts[-1]:
        _print(texts[-1])
    return None


_SEED_WORDS = 2


@emits(
    "prng_seed",
    cell=None,
    guard=when(lambda op: 0 < len(op.operands) <= _SEED_WORDS, "it has no seed"),
)
def seed(context: Emitter, op: Op, *words: ir.Value) -> None:
    tpu.prng_set_seed_32(words)


@expands("prng_seed", guard=when(lambda op: len(op.operands) > _SEED_WORDS))
def mix_seeds(first: Array, second: Array, *others: Array) -> None:
    """The generator takes two words, so the others are hashed into those."""
    for word in others:
        first, second = second * np.int32(0x2C1B3C6D) + word, first ^ (second >> 15)
    ir_op("prng_seed", [first, second])


@emits("prng_random_bits", cell=None)
def random_bits(context: Emitter, op: Op) -> ir.Value:
    """The generator fills whole registers, so it needs two dimensions."""
    shape = op.result.shape
    words = tpu.prng_random_bits(context.type((1, 1, *shape)[-max(len(shape), 2) :], np.int32))
    return context.reshape(words, shape) if shape else vector.extract(words, [], [0, 0])
