"""The oracle's values: integer arrays that know which of their elements are undefined.

`jnp` and `lax` here stand in for the parts of JAX that programs call, in NumPy alone.
"""

import functools
import operator
from types import SimpleNamespace

import numpy as np


class UndefinedProgram(Exception):
    """The program has no value, so no target can be judged by it."""


def elementwise(fn):
    """An element is undefined if any operand's is. Python numbers take the others' dtype."""

    def apply(*operands):
        dtypes = {x.dtype for x in operands if not isinstance(x, int)}
        (dtype,) = dtypes  # Programs cast explicitly, so JAX's rules of promotion never matter.
        operands = [lift(x, dtype) for x in operands]
        with np.errstate(all="ignore"):
            data = fn(*(x.data for x in operands))
        return Array(data, functools.reduce(operator.or_, (x.undefined for x in operands)))

    return apply


def both_ways(fn):
    return elementwise(fn), elementwise(lambda x, y: fn(y, x))


def moving(fn):
    """An op that only moves elements, and their definedness with them."""
    return lambda x, *args, **kwargs: Array(
        fn(x.data, *args, **kwargs), fn(x.undefined, *args, **kwargs)
    )


def reducing(fn):
    def apply(x, axis=None, keepdims=False, **options):
        where = dict(axis=axis, keepdims=keepdims)
        return Array(fn(x.data, **where, **options), x.undefined.any(**where))

    return apply


def truncated_remainder(x, y):
    return np.where(y == 0, x, np.fmod(x, np.where((y == 0) | (y == -1), np.ones_like(y), y)))


def truncated_quotient(x, y):
    """Every bit is set in a quotient by zero."""
    return np.where(y == 0, ~np.zeros_like(x), (x - truncated_remainder(x, y)) // y)


def floored_quotient(x, y):
    """A signed quotient by zero is -1, which JAX then rounds down unless x is 0."""
    by_zero = ~(x != 0).astype(x.dtype) if x.dtype.kind == "i" else ~np.zeros_like(x)
    return np.where(y == 0, by_zero, x // y)


def unsigned(x):
    return x.astype(f"u{x.dtype.itemsize}")


def shift_left(x, count):
    return np.where(unsigned(count) < 8 * x.dtype.itemsize, x << count, np.zeros_like(x))


def shift_right_logical(x, count):
    shifted = (unsigned(x) >> unsigned(count)).astype(x.dtype)
    return np.where(unsigned(count) < 8 * x.dtype.itemsize, shifted, np.zeros_like(x))


def shift_right(x, count):
    if x.dtype.kind == "u":
        return shift_right_logical(x, count)
    return x >> np.minimum(unsigned(count), 8 * x.dtype.itemsize - 1).astype(x.dtype)


class Array:
    __array_ufunc__ = None  # A NumPy scalar on the left defers to the methods here.

    def __init__(self, data, undefined=False):
        self.data = np.asarray(data)
        self.undefined = np.broadcast_to(undefined, self.data.shape)
        self.shape, self.dtype = self.data.shape, self.data.dtype

    def astype(self, dtype):
        return Array(self.data.astype(dtype), self.undefined)

    __add__, __radd__ = both_ways(np.add)
    __sub__, __rsub__ = both_ways(np.subtract)
    __mul__, __rmul__ = both_ways(np.multiply)
    __floordiv__, __rfloordiv__ = both_ways(floored_quotient)
    __mod__, __rmod__ = both_ways(np.remainder)  # By zero it is 0, in NumPy as in JAX.
    __and__, __rand__ = both_ways(np.bitwise_and)
    __or__, __ror__ = both_ways(np.bitwise_or)
    __xor__, __rxor__ = both_ways(np.bitwise_xor)
    __lshift__, __rlshift__ = both_ways(shift_left)
    __rshift__, __rrshift__ = both_ways(shift_right)
    __lt__, __gt__ = both_ways(np.less)
    __le__, __ge__ = both_ways(np.less_equal)
    __eq__, __ne__ = elementwise(np.equal), elementwise(np.not_equal)
    __neg__, __invert__ = elementwise(np.negative), elementwise(np.invert)
    __getitem__ = moving(operator.getitem)
    T = property(moving(np.transpose))


def lift(x, dtype=np.int32):
    if isinstance(x, Array):
        return x
    return Array(np.array(x, dtype) if type(x) is int else x)


def decided(x):
    """The data of something that decides an index, a mask or a branch."""
    x = lift(x)
    if x.undefined.any():
        raise UndefinedProgram("an undefined value decides an index, a mask or a branch")
    return x.data


def where(condition, x, y):
    x, y = lift(x), lift(y)
    chosen = np.where(condition.data, x.undefined, y.undefined)
    return Array(np.where(condition.data, x.data, y.data), condition.undefined | chosen)


def joining(fn):
    return lambda xs: Array(fn([x.data for x in xs]), fn([x.undefined for x in xs]))


def broadcasted_iota(dtype, shape, axis):
    return Array(np.indices(shape, dtype)[axis])


def broadcast_in_dim(x, shape, dimensions):
    """Axis n of x becomes axis dimensions[n] of the result."""
    positions = np.indices(shape)
    return x[tuple(positions[axis] for axis in dimensions)]


def clamped_window(shape, starts, sizes):
    """A negative start counts from the end, and then the window is pushed inside the array."""
    window = []
    for extent, start, size in zip(shape, starts, sizes, strict=True):
        start = int(decided(start))
        start = min(max(start + extent if start < 0 else start, 0), extent - size)
        window.append(slice(start, start + size))
    return tuple(window)


def dynamic_update_slice(x, update, starts):
    window = clamped_window(x.shape, starts, update.shape)
    data, undefined = x.data.copy(), x.undefined.copy()
    data[window], undefined[window] = update.data, update.undefined
    return Array(data, undefined)


def lift_all(carry):
    return tuple(map(lift, carry)) if isinstance(carry, tuple) else carry


def fori_loop(lower, upper, body, carry, unroll=None):
    for counter in range(int(decided(lower)), int(decided(upper))):
        carry = body(lift(counter), carry)
    return carry


def while_loop(goes_on, body, carry):
    carry = lift_all(carry)
    while decided(goes_on(carry)):
        carry = body(carry)
    return carry


def scan(body, carry, xs, length=None, reverse=False, unroll=1):
    carry = lift_all(carry)
    ys = [None] * (length if xs is None else xs.shape[0])
    for n in range(len(ys))[:: -1 if reverse else 1]:
        carry, ys[n] = body(carry, None if xs is None else xs[n])
    return carry, None if xs is None else joining(np.stack)(ys)


def switch(index, branches):
    return branches[min(max(int(decided(index)), 0), len(branches) - 1)]()


jnp = SimpleNamespace(
    full=lambda shape, value, dtype: Array(np.full(shape, value, dtype)),
    **{name: getattr(np, name) for name in ("int8", "uint8", "int32", "uint32", "int64")},
    abs=elementwise(np.abs),
    sign=elementwise(np.sign),
    minimum=elementwise(np.minimum),
    maximum=elementwise(np.maximum),
    clip=elementwise(lambda x, low, high: np.minimum(np.maximum(x, low), high)),
    where=where,
    arange=lambda size, dtype: Array(np.arange(size, dtype=dtype)),
    broadcast_to=moving(np.broadcast_to),
    tile=moving(np.tile),
    concatenate=joining(np.concatenate),
    sum=reducing(np.sum),
    max=reducing(np.max),
    min=reducing(np.min),
)
lax = SimpleNamespace(
    div=elementwise(truncated_quotient),
    rem=elementwise(truncated_remainder),
    shift_right_logical=elementwise(shift_right_logical),
    broadcasted_iota=broadcasted_iota,
    broadcast_in_dim=broadcast_in_dim,
    reshape=moving(lambda x, shape, dimensions: x.transpose(dimensions).reshape(shape)),
    dynamic_slice=lambda x, starts, sizes: x[clamped_window(x.shape, starts, sizes)],
    dynamic_update_slice=dynamic_update_slice,
    fori_loop=fori_loop,
    while_loop=while_loop,
    scan=scan,
    switch=switch,
)
