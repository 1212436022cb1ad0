"""Random integer arithmetic, as source text. Every expression is an int32, never a constant."""

import re

TOP = 2**31 - 1
SMALL = [0, 1, -1, 2, 2, 3, 3, -3, 4, 5, 7, -7, 8, 100, 1000]
LARGE = [1103515245, -1640531535, 1664525, 65537, 2**30, 10**9, TOP, TOP - 1, -TOP, -TOP - 1]
SHIFTS = [0, 1, 3, 7, 16, 29, 30, 31, 32, 33, -1]
MASKS = [1, 3, 7, 0xFF, 0xFFFF, TOP, -2, -256]
COMPARISONS = ["<", "<", "<=", ">", ">=", ">=", "==", "!="]
CONSTANTS_OF = {
    "int8": [0, -1, 3, 7, 8, 100, 127, -128],
    "uint8": [0, 1, 3, 7, 8, 200, 255],
    "uint32": [0, 1, 3, 31, 32, 1000, 2654435761, 2**31, 2**32 - 1],
    "int64": [0, -1, 3, 33, 64, 10**9, 2**32 + 1, 6364136223846793005],
}
CONSTANT = re.compile(r"-?\d+|np\.\w+\(-?\d+\)")


def not_zero(dividend):
    """JAX has no one value for `x // x` at 0: it is -1, unless XLA folds the quotient to 1."""
    return f"({dividend} | 64)"


class Arithmetic:
    """Builds expressions over the operands that `leaf()` returns."""

    def __init__(self, rng, leaf, x64=False):
        self.rng, self.leaf, self.x64 = rng, leaf, x64

    def constant(self):
        return self.rng.choice(SMALL if self.rng.random() < 0.6 else LARGE)

    def value(self, depth=2):
        if depth <= 0:
            return self.leaf()
        forms = [self.hash, self.hash, self.ring, self.division, self.division, self.bits]
        forms += [self.order, self.choice, self.cast] + [self.wide] * (4 * self.x64)
        return self.rng.choice(forms)(self.value(depth - self.rng.choice([1, 1, 2])), depth - 1)

    def operand(self, depth, constants=None, typed=False):
        """A second operand, which may be a constant. `lax` needs a constant to be `typed`."""
        if self.rng.random() < 0.35:
            return self.value(depth - 1)
        constant = self.rng.choice(constants) if constants else self.constant()
        return f"np.int32({constant})" if typed else str(constant)

    def hash(self, x, depth):
        product = f"({x} * {self.rng.choice(LARGE)} + {self.constant()})"
        ending = self.rng.choice(["", " % 1000", " % 7", " // 3", " // 65536", " >> 16", " & 255"])
        return f"({product}{ending})" if ending else product

    def ring(self, x, depth):
        if self.rng.random() < 0.25:
            return self.rng.choice([f"(-{x})", f"(~{x})", f"({self.constant()} - {x})"])
        return f"({x} {self.rng.choice('++-*')} {self.operand(depth)})"

    def division(self, x, depth):
        op = self.rng.choice(["//", "%", "lax.div", "lax.rem"])
        pair = [x, self.operand(depth, typed=op.startswith("lax"))]
        x, y = pair[:: -1 if self.rng.random() < 0.2 else 1]
        if op in ("//", "lax.div") and not any(map(CONSTANT.fullmatch, pair)):
            x = not_zero(x)
        return f"{op}({x}, {y})" if op.startswith("lax") else f"({x} {op} {y})"

    def bits(self, x, depth):
        op = self.rng.choice(["<<", "<<", ">>", "logical", "&", "&", "|", "^"])
        if op == "logical":
            return f"lax.shift_right_logical({x}, {self.operand(depth, SHIFTS, typed=True)})"
        return f"({x} {op} {self.operand(depth, SHIFTS if op in ('<<', '>>') else MASKS)})"

    def order(self, x, depth):
        op = self.rng.choice(["minimum", "maximum", "clip", "sign", "abs"])
        if op == "clip":
            return f"jnp.clip({x}, {self.constant()}, {self.constant()})"
        return (
            f"jnp.{op}({x})" if op in ("sign", "abs") else f"jnp.{op}({x}, {self.operand(depth)})"
        )

    def choice(self, x, depth):
        if self.rng.random() < 0.3:
            return f"{self.compare(x, depth)}.astype(jnp.int32)"
        return f"jnp.where({self.condition(depth)}, {x}, {self.operand(depth)})"

    def cast(self, x, depth, dtype=None):
        dtype = dtype or self.rng.choice(["int8", "uint8", "uint32"])
        x = f"{x}.astype(jnp.{dtype})"
        for _ in range(self.rng.randint(0, 2)):
            y = f"np.{dtype}({self.rng.choice(CONSTANTS_OF[dtype])})"
            y = y if self.rng.random() < 0.75 else f"{self.leaf()}.astype(jnp.{dtype})"
            op = self.rng.choice(["+", "-", "*", "*", "//", "%", "<<", ">>", ">>"])
            x = f"({not_zero(x) if op == '//' and not CONSTANT.fullmatch(y) else x} {op} {y})"
        if self.rng.random() < 0.15:
            x = f"({x} < np.{dtype}({self.rng.choice(CONSTANTS_OF[dtype])}))"
        return f"{x}.astype(jnp.int32)"

    def wide(self, x, depth):
        """Brings the high half of a 64-bit product down to where the result shows it."""
        if self.rng.random() < 0.3:
            return self.cast(x, depth, "int64")
        product = f"{x}.astype(jnp.int64) * np.int64({self.rng.choice(CONSTANTS_OF['int64'][-3:])})"
        ending = self.rng.choice([">> 32", ">> 20", "// 1000003", "% 1000003", "> 2**31 - 1"])
        return f"({product} {ending}).astype(jnp.int32)"

    def compare(self, x, depth):
        return f"({x} {self.rng.choice(COMPARISONS)} {self.operand(depth, [0, 0, 0, 1, 2, 500])})"

    def condition(self, depth=1):
        x = self.value(depth)
        form = self.rng.random()
        if form < 0.3:
            return f"({x} % {self.rng.randint(2, 3)} == {self.rng.randint(0, 1)})"
        if form < 0.45:
            return f"({self.compare(x, 0)} {self.rng.choice('&|')} {self.condition(0)})"
        return self.compare(x, depth)

    def below(self, n, depth=1):
        """A value from 0 to n - 1, whatever the operands are."""
        x = self.value(depth)
        forms = [
            f"({x} % {n})",
            f"({x} % {n})",
            f"jnp.clip({x}, 0, {n - 1})",
            f"jnp.abs(lax.rem({x}, np.int32({n})))",
            f"({x}.astype(jnp.uint32) % {n}).astype(jnp.int32)",
            f"jnp.minimum({x} & 255, {n - 1})",
            f"({x} & {n - 1})",
        ]
        return self.rng.choice(forms)
