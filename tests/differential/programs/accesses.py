"""The values, loads and stores of a random kernel, as source text.

A value is an int32 scalar or an (8, 128) tile. Each scope ends by mixing all the values that it
made, so a wrong one shows in a result.
"""

import contextlib
import dataclasses
import itertools

from tests.differential.programs.expressions import Arithmetic


@dataclasses.dataclass(frozen=True)
class Buffer:
    """A ref of 128 columns whose elements are all defined, apart from rows of padding.

    `slots` is the size of a leading axis, or else the text of the one slot that is defined.
    """

    name: str
    rows: int = 8
    padding: int = 0
    slots: int | str | None = None


@dataclasses.dataclass
class Scope:
    """What is in sight. `counters` maps some of the scalars to the range that they stay in."""

    scalars: list = dataclasses.field(default_factory=list)
    tiles: list = dataclasses.field(default_factory=list)
    counters: dict = dataclasses.field(default_factory=dict)
    readable: list = dataclasses.field(default_factory=list)
    writable: list = dataclasses.field(default_factory=list)
    made: list = dataclasses.field(default_factory=list)
    depth: int = 0

    def inner(self):
        lists = {n: getattr(self, n).copy() for n in ("scalars", "tiles", "readable", "writable")}
        return Scope(**lists, counters=self.counters.copy(), depth=self.depth + 1)


class Accesses:
    """Writes the lines of a kernel, and notes in `features` what it has used."""

    def __init__(self, rng, x64, features):
        self.rng, self.x64, self.features = rng, x64, features
        self.lines, self.scope, self.numbers = [], Scope(), itertools.count()
        self.scalars = Arithmetic(rng, self.scalar_leaf, x64)
        self.mixed = Arithmetic(rng, self.tile_leaf, x64)

    def one_of(self, *features):
        feature = self.rng.choice(features)
        self.features.add(feature)
        return feature

    def emit(self, line):
        self.lines.append("    " * (self.scope.depth + 1) + line)

    def fresh(self, prefix):
        return f"{prefix}{next(self.numbers)}"

    def let(self, prefix, text):
        name = self.fresh(prefix)
        self.emit(f"{name} = {text}")
        return name

    def made(self, name, kind):
        kind.append(name)
        self.scope.made.append(name)

    @contextlib.contextmanager
    def function(self, name, parameters=""):
        self.emit(f"def {name}({parameters}):")
        outer, self.scope = self.scope, self.scope.inner()
        yield self.scope
        self.scope = outer

    def when(self, condition):
        self.emit(f"@pl.when({condition})")
        return self.function("_")

    @contextlib.contextmanager
    def loop_body(self, name, counter, carry="_"):
        with self.function(name, f"{counter}, {carry}"):
            if self.x64:  # JAX counts through a static range in int64.
                self.emit(f"{counter} = {counter}.astype(jnp.int32)")
            yield

    # Values

    def scalar_leaf(self):
        scalars = self.scope.scalars
        if scalars and self.rng.random() < 0.85:
            return self.rng.choice(scalars + list(self.scope.counters)[-1:] * 3)
        buffer = self.rng.choice(self.scope.readable)
        row, column = self.rng.randrange(buffer.rows - buffer.padding), self.rng.randrange(128)
        return f"{buffer.name}[{self.slot(buffer, static=True)}{row}, {column}]"

    def tile_leaf(self):
        if self.scope.tiles and self.rng.random() < 0.4:
            return self.rng.choice(self.scope.tiles)
        return self.load(self.rng.choice(self.scope.readable))

    def tile(self):
        x = self.mixed.value(self.rng.choice([0, 0, 0, 1]))
        if self.rng.random() < 0.5:
            return x
        return f"({x} {self.rng.choice('++-^')} {self.scalars.value(self.rng.randint(0, 2))})"

    def mix(self, first, *more):
        for name in (*self.scope.made, *more):
            first = f"({first} * 3 + {name})"
        return first

    def index(self, n):
        """From 0 to n - 1: a number, a bare counter, or arithmetic brought into range."""
        fitting = [(c, span) for c, span in self.scope.counters.items() if 0 < len(span) <= n]
        form = self.rng.random()
        if form < 0.3 or n == 1:
            return str(self.rng.randrange(n))
        if form < 0.6 and fitting:
            counter, span = self.rng.choice(fitting)
            return f"({counter} - {span.start})" if span.start else counter
        return self.scalars.below(n)

    def mask(self):
        axis = f"lax.broadcasted_iota(jnp.int32, (8, 128), {self.rng.randint(0, 1)})"
        if self.rng.random() < 0.3:
            return self.let("mask", self.mixed.condition(0))
        return self.let("mask", f"{axis} % 5 <= {self.index(4)}")

    # Memory

    def slot(self, buffer, static=False):
        if not isinstance(buffer.slots, int):
            return f"{buffer.slots}, " if buffer.slots else ""
        return f"{self.rng.randrange(buffer.slots) if static else self.index(buffer.slots)}, "

    def window(self, buffer, storing):
        """The text of an index, and the shape that it selects. A load stays out of the padding."""
        rows = buffer.rows - (0 if storing else buffer.padding)
        slot = self.slot(buffer)
        kinds = ["slice", "slice", "stride", "point", "index array", "stride across lanes"]
        kind = self.one_of(*kinds[: 5 if rows < 8 else 6])
        size = self.rng.choice([n for n in (1, 2, 4, 8) if n <= rows])
        if kind == "point":
            row = self.index(rows)
            row += f" - {buffer.rows}" * (self.rng.random() < 0.4)
            return f"{slot}{row}, :", (128,)
        if kind == "index array":
            step = self.rng.choice([1, rows - 1] if storing else [0, 1, 2, 3, 5])
            positions = f"jnp.arange({size}, dtype=jnp.int32) * {step} + {self.index(rows)}"
            return f"{slot}({positions}) % {rows}, :", (size, 128)
        stride = 1 if kind == "slice" else self.rng.choice([2, 3] if storing else [0, 0, 2, 3])
        self.features.add(f"stride {stride}")
        if kind == "stride across lanes":
            return f"{slot}:8, pl.ds({self.rng.randrange(32)}, 32, {stride})", (8, 32)
        while (size - 1) * stride >= rows:
            size //= 2
        start = self.index(rows - (size - 1) * stride)
        return f"{slot}pl.ds({start}, {size}{f', {stride}' * (stride != 1)}), :", (size, 128)

    def gathered_view(self, buffer, storing):
        """A view of the shape (2, 1, 128), of rows that an array picks. A load's may repeat."""
        self.features.add("view of a gather")
        rows = buffer.rows - (0 if storing else buffer.padding)
        step = 1 if storing else self.rng.choice([0, 1, 3])
        positions = f"(jnp.arange(2, dtype=jnp.int32) * {step} + {self.index(rows)}) % {rows}"
        return f"{buffer.name}.at[{self.slot(buffer)}{positions}, :].reshape(2, 1, 128)"

    def tile_of(self, buffer, start=None):
        """An index of eight whole rows."""
        slot = self.slot(buffer)
        if buffer.rows == 8:
            return slot[:-2] or "..."
        start = 8 * self.rng.randrange(buffer.rows // 8) if start is None else start
        return f"{slot}{start}:{start + 8}"

    def masked_view(self, buffer):
        """A view of one tile, and a mask that turns off what is padding or outside the ref."""
        rows = "lax.broadcasted_iota(jnp.int32, (8, 128), 0)"
        if buffer.padding or self.rng.random() < 0.3:
            self.features.add("mask that keeps an access in bounds")
            start = self.let("start", self.scalars.below(buffer.rows))
            mask = self.let("mask", f"{rows} + {start} < {buffer.rows - buffer.padding}")
            return f"{buffer.name}.at[{self.slot(buffer)}pl.ds({start}, 8), :]", mask
        return f"{buffer.name}.at[{self.tile_of(buffer)}]", self.mask()

    def load_tile(self, buffer, start=0):
        x = f"{buffer.name}[{self.tile_of(buffer, start)}]"
        defined = buffer.rows - buffer.padding - start
        if defined >= 8:
            return x
        return f"jnp.where(lax.broadcasted_iota(jnp.int32, (8, 128), 0) < {defined}, {x}, 0)"

    def load(self, buffer):
        form = self.rng.random()
        if form < 0.65:
            return self.load_tile(buffer, 8 * self.rng.randrange(buffer.rows // 8))
        if form < 0.73:
            view, mask = self.masked_view(buffer)
            if self.one_of("masked load", "masked load with other") == "masked load":
                return f"jnp.where({mask}, plt.load({view}, mask={mask}), 5)"
            return f"plt.load({view}, mask={mask}, other=np.int32(-5))"
        if form < 0.76:
            return f"jnp.tile({self.gathered_view(buffer, storing=False)}[{self.index(2)}], (8, 1))"
        index, shape = self.window(buffer, storing=False)
        rows, columns = (1, *shape)[-2:]
        x = f"{buffer.name}[{index}]"
        return x if shape == (8, 128) else f"jnp.tile({x}, ({8 // rows}, {128 // columns}))"

    def store(self, buffer=None, value=None):
        """Writes some of a buffer."""
        buffer = buffer or self.rng.choice(self.scope.writable)
        value, form = value or self.tile(), self.rng.random()
        op = "+=" if buffer in self.scope.readable and self.rng.random() < 0.4 else "="
        if form < 0.5:
            self.emit(f"{buffer.name}[{self.tile_of(buffer)}] {op} {value}")
        elif form < 0.65:
            self.features.add("masked store")
            view, mask = self.masked_view(buffer)
            self.emit(f"plt.store({view}, {value}, mask={mask})")
        elif form < 0.68:
            self.emit(
                f"{self.gathered_view(buffer, storing=True)}[{self.index(2)}] {op} {value}[:1]"
            )
        else:
            index, shape = self.window(buffer, storing=True)
            part = "[0]" if len(shape) == 1 else f"[:{shape[0]}, :{shape[1]}]"
            self.emit(f"{buffer.name}[{index}] {op} {value}{part * (shape != (8, 128))}")

    def fill(self, buffer, value):
        """Writes all of a block."""
        name, tiles = buffer.name, buffer.rows // 8
        value = self.let("v", value)
        whole = value if tiles == 1 else f"jnp.concatenate([{value}, ~{value}])"
        form = self.one_of(*["plain fill"] * 5, "complementary fill", "fill by a loop", "in parts")
        if form == "complementary fill":
            for condition, change in zip(self.complementary(), ("", " + 1")):
                with self.when(condition):
                    self.emit(f"{name}[...] = {whole}{change}")
        elif form == "fill by a loop":
            step, n = self.fresh("fill"), self.fresh("n")
            with self.loop_body(step, n):
                self.emit(f"{name}[pl.ds({n} * 4, 4), :] = {value}[:4] + {value}[4:] * {n}")
            self.emit(f"lax.fori_loop(0, {2 * tiles}, {step}, None)")
        elif form == "in parts":
            for first in (0, 1):
                part = f"{value}[{4 * first}:{4 * first + 4}]" if tiles == 1 else value
                self.emit(f"{name}[pl.ds({first}, {4 * tiles}, 2), :] = {part}")
        else:
            self.emit(f"{name}[...] = {whole}")

    def complementary(self):
        x, limit = self.let("c", self.scalars.value(self.rng.randint(0, 2))), self.rng.randint(0, 2)
        pairs = [(f"{x} < {limit}", f"{x} >= {limit}"), (f"{x} == {limit}", f"{x} != {limit}")]
        pairs += [(f"{x} % 2 == 0", f"{x} % 2 == 1"), (f"{x} > {limit}", f"~({x} > {limit})")]
        return self.rng.choice(pairs)
