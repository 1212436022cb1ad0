"""The statements and the control flow of a random kernel, as source text."""

from tests.differential.programs.accesses import Accesses, Buffer
from tests.differential.programs.expressions import TOP

STATIC_RANGES = [(0, 2), (0, 3), (0, 4), (1, 4), (-3, 2), (-5, -2), (2, 2), (3, 1), (0, -2)]
STATIC_RANGES += [(TOP - 3, TOP), (-TOP - 1, -TOP + 2)]
COUNTER_STARTS = [0, 0, 1, -2, TOP - 2, TOP - 1, -TOP]
# The start, the test and the next value of a counter. The last three end by wrapping around.
WHILE_COUNTERS = [
    (0, "{n} < 3", "{n} + 1"),
    (-4, "{n} <= 1", "{n} + 2"),
    (5, "{n} > 0", "{n} - 2"),
    (3, "{n} < 3", "{n} + 1"),
    (TOP - 2, "{n} > 0", "{n} + 1"),
    (TOP - 1, f"{{n}} != {-TOP}", "{n} + 1"),
    (1, "{n} != 0", "{n} << 11"),
]


class Body(Accesses):
    def statements(self, count):
        for _ in range(count):
            kinds = [self.scalar_statement, self.tile_statement]
            kinds += [self.store] * (3 * bool(self.scope.writable))
            if self.scope.depth == 0 or (self.scope.depth == 1 and self.rng.random() < 0.4):
                kinds += [self.fori_loop, self.fori_loop, self.while_loop, self.scan]
                kinds += [self.switch, self.run_scoped, self.odd_op]
                kinds += [self.branch] * (2 * bool(self.scope.writable))
            self.rng.choice(kinds)()

    def scalar_statement(self):
        self.made(self.let("s", self.scalars.value(self.rng.randint(1, 3))), self.scope.scalars)

    def tile_statement(self):
        self.made(self.let("v", self.tile()), self.scope.tiles)

    def odd_op(self):
        x = self.let("v", self.tile())
        kind = self.one_of("broadcast", "reshape", "dynamic slice", "dynamic update", "reduction")
        if kind == "broadcast":
            shape, dimensions, taken = self.rng.choice(
                [((2, 128, 8), (2, 1), "[1]"), ((128, 2, 8), (2, 0), "[:, 1]")]
            )
            text = f"lax.broadcast_in_dim({x}, {shape}, {dimensions}){taken}.T"
        elif kind == "reshape":
            text = f"lax.reshape({x}, (8, 128), dimensions=(1, 0))"
        elif kind == "reduction":
            op = self.rng.choice(["sum", "max", "min"])
            option = "dtype=jnp.int32" if op == "sum" else f"initial={self.scalars.constant()}"
            empty = [f"{x}[3:3]", f"{x}[:0], axis=0", "jnp.arange(0, dtype=jnp.int32)"]
            operand = self.rng.choice([*empty, x, f"{x}, axis=1, keepdims=True"])
            text = f"{x} + jnp.{op}({operand}, {option})"
        else:
            dtype = self.rng.choice(["int32", "uint32", "uint8", "int8"])
            start = self.rng.choice([self.scalars.value(1), f"({self.scalars.below(24)} - 12)"])
            starts = f"({start}.astype(jnp.{dtype}), np.{dtype}({self.rng.choice([0, 0, 9])}))"
            text = f"lax.dynamic_update_slice({x}, ~{x}[:2], {starts})"
            if kind == "dynamic slice":
                text = f"jnp.tile(lax.dynamic_slice({x}, {starts}, (2, 128)), (4, 1))"
        self.made(self.let("v", text), self.scope.tiles)

    def branch(self):
        paired = self.one_of("when", "complementary whens") != "when"
        for condition in self.complementary() if paired else [self.scalars.condition()]:
            with self.when(condition):
                self.statements(self.rng.randint(0, 1))
                self.store(value=self.mix(self.tile()))

    def iteration(self, counter, total, span=None):
        """The inside of a loop. Returns the next value of the tile that the loop carries."""
        self.scope.scalars.append(counter)
        self.scope.tiles.append(total)
        self.scope.counters[counter] = span or range(0)
        self.statements(self.rng.randint(0, 1))
        return self.mix(total, self.scalars.value(self.rng.randint(1, 2)))

    def fori_loop(self):
        span, unroll = None, ""
        kind = self.one_of("static range", "unrolled range", "computed range", "range from a hash")
        if kind == "computed range":
            lower = self.rng.choice(["0", "-2", f"{self.scalars.below(4)} - 2"])
            upper = f"{self.scalars.below(7)} - 1"
        elif kind == "range from a hash":
            lower = self.let("s", self.scalars.value(1))
            upper = f"{lower} + {self.index(4)}"  # If this wraps around, the range is empty.
        else:
            span = range(*self.rng.choice(STATIC_RANGES))
            lower, upper = span.start, span.stop
            if kind == "unrolled range":
                unroll = f", unroll={self.rng.choice([2, 3, True])}"
        step, n, total = map(self.fresh, ("step", "n", "total"))
        with self.loop_body(step, n, total):
            self.emit(f"return {self.iteration(n, total, span)}")
        loop = f"lax.fori_loop({lower}, {upper}, {step}, {self.tile_leaf()}{unroll})"
        self.made(self.let("v", loop), self.scope.tiles)

    def while_loop(self):
        start, test, following = self.rng.choice(WHILE_COUNTERS)
        start = f"np.int32({start})"
        kind = self.one_of("while", "while", "while to a computed limit", "while from a hash")
        if kind == "while to a computed limit":
            limit = self.let("s", self.scalars.below(5))
            start, test, following = "np.int32(0)", f"{{n}} < {limit}", "{n} + 1"
        elif kind == "while from a hash":
            start, test, following = self.scalars.value(1), "{n} != 0", "{n} << 9"
        step, n, total = map(self.fresh, ("step", "n", "total"))
        with self.function(step, "carry"):
            self.emit(f"{n}, {total} = carry")
            self.emit(f"return {following.format(n=n)}, {self.iteration(n, total)}")
        test = f"lambda carry: {test.format(n='carry[0]')}"
        self.carried(f"lax.while_loop({test}, {step}, ({start}, {self.tile_leaf()}))")

    def carried(self, loop, pattern="{}, {}"):
        count, total = self.fresh("s"), self.fresh("v")
        self.emit(f"{pattern.format(count, total)} = {loop}")
        self.made(count, self.scope.scalars)
        self.made(total, self.scope.tiles)

    def scan(self):
        over_rows = self.one_of("scan over rows", "scan of a length") == "scan over rows"
        start = f"np.int32({self.rng.choice(COUNTER_STARTS)})"
        start = start if self.rng.random() < 0.8 else self.scalars.value(1)
        step, n, total, stacked = map(self.fresh, ("step", "n", "total", "v"))
        with self.function(step, "carry, row"):
            self.emit(f"{n}, {total} = carry")
            following = f"{n} + {self.rng.choice([1, 1, 1, 2, -1, 2**30])}"
            carry = f"({following}, {self.iteration(n, total)})"
            self.emit(f"return {carry}, {f'row * {n}' if over_rows else None}")
        options = self.tile_leaf() if over_rows else f"None, length={self.rng.randint(0, 5)}"
        if self.rng.random() < 0.4:
            self.features.add("reversed scan")
            options += ", reverse=True"
        if self.rng.random() < 0.35:
            self.features.add("unrolled scan")
            options += f", unroll={self.rng.choice([2, 3])}"
        loop = f"lax.scan({step}, ({start}, {self.tile_leaf()}), {options})"
        self.carried(loop, f"({{}}, {{}}), {stacked if over_rows else '_'}")
        if over_rows:
            self.made(stacked, self.scope.tiles)

    def switch(self):
        self.features.add("switch")
        names = [self.fresh("branch") for _ in range(self.rng.randint(2, 3))]
        for name in names:
            with self.function(name):
                self.statements(int(self.rng.random() < 0.4))
                self.emit(f"return {self.mix(self.tile())}")
        index = self.rng.choice([self.scalars.value(1), f"{self.scalars.below(5)} - 1"])
        self.made(self.let("v", f"lax.switch({index}, [{', '.join(names)}])"), self.scope.tiles)

    def run_scoped(self):
        self.features.add("run_scoped")
        name, ref, slots = self.fresh("scoped"), self.fresh("local_ref"), self.rng.randint(2, 3)
        with self.function(name, ref):
            buffer = self.private_slots(ref, slots)
            self.statements(1)
            self.emit(f"return {self.mix(self.load_tile(buffer))}")
        call = f"pl.run_scoped({name}, jax.ShapeDtypeStruct(({slots}, 8, 128), jnp.int32))"
        self.made(self.let("v", call), self.scope.tiles)

    def private_slots(self, name, slots):
        """Defines slots that owe nothing to earlier steps, and brings them into sight."""
        kind = self.one_of("static slots", "one computed slot", "slots filled by a loop")
        buffer = Buffer(name, slots=slots)
        if kind == "static slots":
            value = self.let("v", self.tile())
            for slot in range(slots):
                self.emit(f"{name}[{slot}] = {value} + {slot}")
        elif kind == "one computed slot":
            buffer = Buffer(name, slots=self.let("slot", self.scalars.below(slots, depth=0)))
            self.emit(f"{name}[{buffer.slots}] = {self.tile()}")
        else:
            step, n = self.fresh("fill"), self.fresh("n")
            with self.loop_body(step, n):
                slot = self.rng.choice([n, n, f"{slots - 1} - {n}"])
                self.emit(f"{name}[{slot}] = {self.tile()} + {n}")
            self.emit(f"lax.fori_loop(0, {slots}, {step}, None)")
        self.expose(buffer)
        return buffer

    def expose(self, buffer):
        self.scope.readable.append(buffer)
        self.scope.writable.append(buffer)
