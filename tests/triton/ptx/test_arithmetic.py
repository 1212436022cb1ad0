"""Single instructions, against Python's exact integers and fractions."""

import dataclasses
import itertools
import math
import operator
import random
from fractions import Fraction

import pytest

from tests.triton.ptx.programs import apply

COUNT = 256


def columns(edges, draw, count):
    """Operands that begin with every pair of edge cases, and go on at random."""
    rows = [[*pair, draw(), draw()] for pair in itertools.product(edges, repeat=2)]
    rows += [[draw() for _ in range(4)] for _ in range(COUNT - len(rows))]
    return list(zip(*rows))[:count]


def integers(bits, count):
    source, top = random.Random(bits), 1 << (bits - 1)
    edges = [0, 1, 2, bits - 1, bits, top - 1, top, top + 1, 2 * top - 1]
    return columns(edges, lambda: source.getrandbits(source.choice([5, bits])), count)


def number(pattern, kind, bits):
    return pattern - (1 << bits) if kind == "s" and pattern >> (bits - 1) else pattern


def quotient(a, b):
    return math.trunc(Fraction(a, b)) if b else None


INTEGER = {
    "add": lambda n, a, b: a + b,
    "sub": lambda n, a, b: a - b,
    "min": lambda n, a, b: min(a, b),
    "max": lambda n, a, b: max(a, b),
    "mul.lo": lambda n, a, b: a * b,
    "mul.hi": lambda n, a, b: a * b >> n,
    "mad.lo": lambda n, a, b, c: a * b + c,
    "mad.hi": lambda n, a, b, c: (a * b >> n) + c,
    "div": lambda n, a, b: quotient(a, b),
    "rem": lambda n, a, b: a - b * quotient(a, b) if b else None,
    "sad": lambda n, a, b, c: abs(a - b) + c,
}
TYPES = pytest.mark.parametrize("kind, bits", list(itertools.product("su", (16, 32, 64))))


def assert_bits(opcode, bits, operands, reference):
    """`reference` takes bit patterns, and gives None where any result will do."""
    rows = zip(*(values for _, values in operands))
    for row, actual in zip(rows, apply(opcode, bits, *operands), strict=True):
        expected = reference(*row)
        assert expected is None or actual == expected % (1 << bits), (opcode, list(map(hex, row)))


@TYPES
def test_integer_arithmetic(kind, bits):
    for name, function in INTEGER.items():
        operands = [(bits, x) for x in integers(bits, function.__code__.co_argcount - 1)]
        reference = lambda *row: function(bits, *(number(x, kind, bits) for x in row))
        assert_bits(f"{name}.{kind}{bits}", bits, operands, reference)


@TYPES
def test_shifts_stop_at_the_width(kind, bits):
    operands = [(bits, integers(bits, 1)[0]), (32, integers(32, 2)[1])]
    assert_bits(f"shl.b{bits}", bits, operands, lambda x, n: x << min(n, 99))
    assert_bits(f"shr.{kind}{bits}", bits, operands, lambda x, n: number(x, kind, bits) >> n)


@TYPES
def test_integer_conversions(kind, bits):
    operands, value = [(bits, integers(bits, 1)[0])], lambda x: number(x, kind, bits)
    assert_bits(f"cvt.s64.{kind}{bits}", 64, operands, value)
    assert_bits(f"cvt.sat.u16.{kind}{bits}", 16, operands, lambda x: min(max(value(x), 0), 65535))


def field(x, start, length, is_signed):
    start, length = start % 256, length % 256
    sign = x >> min(start + length - 1, 31) & 1 if is_signed and length else 0
    picked = [x >> (start + n) & 1 if n < length and start + n < 32 else sign for n in range(32)]
    return sum(bit << n for n, bit in enumerate(picked))


def inserted(part, x, start, length):
    mask = ((1 << length % 256) - 1) << start % 256
    return x & ~mask | part << start % 256 & mask


def permuted(low, high, selector):
    pool, result = (high << 32 | low).to_bytes(8, "little"), []
    for choice in (selector >> shift & 15 for shift in (0, 4, 8, 12)):
        result.append(pool[choice] if choice < 8 else 255 * (pool[choice - 8] > 127))
    return int.from_bytes(bytes(result), "little")


def dot_of_bytes(a, b, c):
    pairs = zip(a.to_bytes(4, "little"), b.to_bytes(4, "little"))
    return c + sum(number(x, "s", 8) * y for x, y in pairs)


WORDS = {
    "popc.b32": lambda x: x.bit_count(),
    "clz.b32": lambda x: 32 - x.bit_length(),
    "brev.b32": lambda x: int(f"{x:032b}"[::-1], 2),
    "bfind.u32": lambda x: x.bit_length() - 1,
    "bfe.u32": lambda x, start, length: field(x, start, length, False),
    "bfe.s32": lambda x, start, length: field(x, start, length, True),
    "bfi.b32": inserted,
    "prmt.b32": permuted,
    "shf.l.wrap.b32": lambda low, high, n: (high << 32 | low) << n % 32 >> 32,
    "shf.r.clamp.b32": lambda low, high, n: (high << 32 | low) >> min(n, 32),
    "dp4a.s32.u32": dot_of_bytes,
    "set.lt.u32.s32": lambda a, b: -(number(a, "s", 32) < number(b, "s", 32)),
    "set.hs.u32.u32": lambda a, b: -(a >= b),
}


@pytest.mark.parametrize("opcode", WORDS)
def test_words(opcode):
    operands = [(32, x) for x in integers(32, WORDS[opcode].__code__.co_argcount)]
    assert_bits(opcode, 32, operands, WORDS[opcode])


@dataclasses.dataclass(frozen=True)
class Format:
    """Its finite magnitudes rise with their bit patterns, up to `largest`."""

    bits: int
    fraction: int
    largest: int

    def value(self, pattern):
        exponents = 1 << (self.bits - 1 - self.fraction)
        rest, digits = divmod(pattern, 1 << self.fraction)
        sign, exponent = divmod(rest, exponents)
        unit = Fraction(2) ** (max(exponent, 1) - (exponents // 2 - 1) - self.fraction)
        return (-1) ** sign * (digits + (bool(exponent) << self.fraction)) * unit

    def rounded(self, exact, mode):
        """Found by bisection. It is None for an exact zero, whose sign has rules of its own."""
        if exact == 0:
            return None
        below, size = 0, abs(exact)
        for step in (1 << n for n in reversed(range(self.bits))):
            if below + step <= self.largest and self.value(below + step) <= size:
                below += step
        under, over = size - self.value(below), self.value(below + 1) - size
        grows = {
            "rn": under > over or (under == over and below % 2),
            "rz": False,
            "rp": under and exact > 0,
            "rm": under and exact < 0,
        }[mode]
        return below + bool(grows) | (exact < 0) << (self.bits - 1)

    def samples(self, count):
        """Half of them are near 1, so that sums round and cancel."""
        source, sign = random.Random(self.largest), 1 << (self.bits - 1)
        one = self.rounded(Fraction(1), "rn")

        def draw():
            near = one + source.randrange(-2 << self.fraction, 2 << self.fraction)
            return source.choice([near, source.randint(0, self.largest)]) | source.choice([0, sign])

        edges = [0, 1, 1 << self.fraction, one, one + 1 | sign, self.largest]
        return [(max(self.bits, 16), x) for x in columns(edges, draw, count)]


FORMATS = {
    "e4m3": Format(8, 3, 0x7E),
    "e5m2": Format(8, 2, 0x7B),
    "f16": Format(16, 10, 0x7BFF),
    "bf16": Format(16, 7, 0x7F7F),
    "f32": Format(32, 23, 0x7F7FFFFF),
    "f64": Format(64, 52, 0x7FEFFFFFFFFFFFFF),
}
MODES = ["rn", "rz", "rm", "rp"]
FLOAT = {"add": operator.add, "mul": operator.mul, "fma": lambda a, b, c: a * b + c}


@pytest.mark.parametrize(
    "type_, mode", [("f16", "rn"), ("bf16", "rn"), *itertools.product(["f32", "f64"], MODES)]
)
def test_floats_are_rounded_once(type_, mode):
    form = FORMATS[type_]
    for name, function in FLOAT.items():
        reference = lambda *row: form.rounded(function(*map(form.value, row)), mode)
        operands = form.samples(3 if name == "fma" else 2)
        assert_bits(f"{name}.{mode}.{type_}", form.bits, operands, reference)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("narrow", ["f16", "bf16"])
def test_mixed_precision(narrow, mode):
    """Every operand but the last is narrow, and the result is a float32."""
    half, full = FORMATS[narrow], FORMATS["f32"]
    for name, function in {"add": operator.add, "sub": operator.sub, "fma": FLOAT["fma"]}.items():
        operands = [*half.samples(2 if name == "fma" else 1), full.samples(3)[2]]

        def reference(*row):
            return full.rounded(function(*map(half.value, row[:-1]), full.value(row[-1])), mode)

        assert_bits(f"{name}.{mode}.f32.{narrow}", 32, operands, reference)


@pytest.mark.parametrize("name", FLOAT)
def test_two_floats_at_once(name):
    form, count = FORMATS["f32"], 3 if name == "fma" else 2
    operands = [(64, [a << 32 | b for a, b in zip(x, reversed(x))]) for _, x in form.samples(count)]

    def reference(*row):
        halves = ([form.value(x >> shift & 0xFFFFFFFF) for x in row] for shift in (32, 0))
        high, low = (form.rounded(FLOAT[name](*half), "rn") for half in halves)
        return None if None in (high, low) else high << 32 | low

    assert_bits(f"{name}.rn.f32x2", 64, operands, reference)


@pytest.mark.parametrize(("suffix", "size"), [("", lambda x: x), (".abs", abs)])
@pytest.mark.parametrize("choose", [min, max])
def test_the_extreme_of_three(choose, suffix, size):
    form = FORMATS["f32"]
    reference = lambda *row: form.rounded(choose(size(form.value(x)) for x in row), "rn")
    assert_bits(f"{choose.__name__}{suffix}.f32", 32, form.samples(3), reference)


@pytest.mark.parametrize("mode", MODES)
def test_division(mode):
    form = FORMATS["f32"]
    reference = lambda a, b: form.rounded(form.value(b) and form.value(a) / form.value(b), mode)
    assert_bits(f"div.{mode}.f32", 32, form.samples(2), reference)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("narrow, wide", [("f16", "f32"), ("bf16", "f32"), ("f32", "f64")])
def test_narrowing(narrow, wide, mode):
    result, source = FORMATS[narrow], FORMATS[wide]
    reference = lambda x: result.rounded(source.value(x), mode)
    assert_bits(f"cvt.{mode}.{narrow}.{wide}", result.bits, source.samples(1), reference)


@pytest.mark.parametrize(
    "mode, whole", [("rn", round), ("rz", math.trunc), ("rm", math.floor), ("rp", math.ceil)]
)
def test_between_floats_and_integers(mode, whole):
    form = FORMATS["f32"]
    clamped = lambda x: min(max(whole(form.value(x)), -(2**31)), 2**31 - 1)
    assert_bits(f"cvt.{mode}i.s32.f32", 32, form.samples(1), clamped)
    nearest = lambda x: form.rounded(Fraction(number(x, "s", 64)), mode)
    assert_bits(f"cvt.{mode}.f32.s64", 32, [(64, integers(64, 2)[1])], nearest)


@pytest.mark.parametrize("name", ["e4m3", "e5m2"])
def test_a_pair_of_float8_saturates_and_has_its_first_operand_on_top(name):
    narrow, wide = FORMATS[name], FORMATS["f32"]

    def byte(x):
        most = narrow.value(narrow.largest)
        return narrow.rounded(min(max(wide.value(x), -most), most), "rn") or 0

    opcode = f"cvt.rn.satfinite.{name}x2.f32"
    assert_bits(opcode, 16, wide.samples(2), lambda a, b: byte(a) << 8 | byte(b))


NAN, INFINITY, ONE, MINUS_ZERO = 0x7FFFFFFF, 0x7F800000, 0x3F800000, 0x80000000


@pytest.mark.parametrize(
    "opcode, operands, expected",
    [
        ("min.f32", (NAN, ONE), ONE),
        ("min.NaN.f32", (ONE, NAN), NAN),
        ("min.f32", (0, MINUS_ZERO), MINUS_ZERO),
        ("sub.f32", (INFINITY, INFINITY), NAN),
        ("sub.rn.f32", (ONE, ONE), 0),
        ("sub.rm.f32", (ONE, ONE), MINUS_ZERO),
        ("add.ftz.f32", (1, 1), 0),
        ("add.sat.f32", (ONE, ONE), ONE),
        ("cvt.rzi.s32.f32", (NAN,), 0),
        ("set.ne.f32.f32", (NAN, ONE), 0),
        ("set.neu.f32.f32", (NAN, ONE), ONE),
        ("add.f16x2", (0x3C004000, 0x3C004000), 0x40004400),
    ],
)
def test_special_values(opcode, operands, expected):
    assert apply(opcode, 32, *((32, [x] * 32) for x in operands)) == [expected] * 32
