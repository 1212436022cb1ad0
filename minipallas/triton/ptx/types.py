"""PTX's types, and literals of them."""

from __future__ import annotations

import dataclasses
import re
from typing import Any

import jax.numpy as jnp
import numpy as np


@dataclasses.dataclass(frozen=True)
class Type:
    """A value of a packed type is an array with `count` neighbouring elements for each thread."""

    name: str
    dtype: np.dtype
    count: int = 1

    @property
    def bits(self) -> int:
        return 8 * self.dtype.itemsize * self.count

    @property
    def raw(self) -> np.dtype:
        """The dtype of a register that holds it."""
        return self.dtype if self.name == "pred" else np.dtype(f"u{self.bits // 8}")

    @property
    def is_float(self) -> bool:
        return self.dtype.kind not in "biu"

    @property
    def is_signed(self) -> bool:
        return self.dtype.kind == "i"

    @property
    def widened(self) -> Type:
        return TYPES[f"{self.name[0]}{2 * self.bits}"]


_DTYPES: dict[str, Any] = {
    "pred": np.bool_,
    **{f"{kind}{8 * size}": f"u{size}" for kind in "bu" for size in (1, 2, 4, 8)},
    **{f"s{8 * size}": f"i{size}" for size in (1, 2, 4, 8)},
    **{f"f{8 * size}": f"f{size}" for size in (2, 4, 8)},
    "bf16": jnp.bfloat16,
    "tf32": np.float32,
    "e4m3": jnp.float8_e4m3fn,
    "e5m2": jnp.float8_e5m2,
}
TYPES = {name: Type(name, np.dtype(dtype)) for name, dtype in _DTYPES.items()}
TYPES |= {
    f"{name}x2": Type(name, TYPES[name].dtype, 2)
    for name in ("f16", "bf16", "f32", "e4m3", "e5m2", "s16", "u16")
}
PRED, U32, S32, U64, F32, F64 = (TYPES[x] for x in ("pred", "u32", "s32", "u64", "f32", "f64"))


def literal(text: str, type_: Type) -> int | None:
    """The bits of a number; None if `text` is not one."""
    if found := re.fullmatch(r"0[fF]([0-9a-fA-F]{8})|0[dD]([0-9a-fA-F]{16})", text):
        written, bits = F32 if found[1] else F64, int(found[1] or found[2], 16)
        if written.bits == type_.bits:
            return bits
        number = float(np.array(bits, written.raw).view(written.dtype))
    elif found := re.fullmatch(r"(-?(?:0[xX][0-9a-fA-F]+|0[bB][01]+|0|[1-9]\d*))U?", text):
        value = int(found[1], 0)
        return int(value != 0) if type_ is PRED else value % (1 << type_.bits)
    elif re.fullmatch(r"-?\d+\.\d*([eE][-+]?\d+)?", text):
        number = float(text)
    else:
        return None
    return int(np.array(number, type_.dtype).view(type_.raw)) if type_.is_float else None
