"""Random kernels whose threads pass data to each other: scratch, aliases, loops and dots.

A program is Python source. With NumPy's arrays for refs, it is its own reference. Its numbers are
small and whole, so that every product is exact. To print one: `python -m` this module and a number.
"""

import dataclasses
import random
import sys
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import minipallas as pl
from minipallas import triton as plt

SLOTS = 3


@dataclasses.dataclass(frozen=True)
class Program:
    """`alias` says whether the output starts as the input, and if so how the input reads."""

    source: str
    size: int
    dtype: str
    steps: int
    alias: str | None
    params: plt.CompilerParams

    @property
    def argument(self):
        shape = (self.steps, SLOTS * self.size, self.size)
        return np.random.default_rng(len(self.source)).integers(-2, 3, shape).astype(self.dtype)

    def _kernel(self, **names):
        exec(compile(self.source, "<program>", "exec"), names)
        return names["kernel"]

    def expected(self):
        def swap(ref, index, value):
            old, ref[index] = ref[index].copy(), value
            return old

        kernel = self._kernel(
            xp=np,
            ds=lambda start, size: slice(start, start + size),
            dot=lambda a, b: a.astype(np.int64) @ b.astype(np.int64),
            swap=swap,
            add=lambda ref, index, value: ref.__setitem__(index, ref[index] + value),
            when=lambda condition: lambda body: condition and body(),
            repeat=lambda count: lambda body: [body(n) for n in range(count)],
            repeat_while=lambda count: lambda body: [body(n) for n in range(count)],
        )
        inputs = self.argument
        outputs = inputs if self.alias == "same memory" else inputs.copy()
        for step, (x, out) in enumerate(zip(inputs, outputs)):
            kernel(step, x, out, np.empty_like(x))
        return outputs

    def run(self, interpret):
        kernel = self._kernel(
            xp=jnp,
            ds=pl.ds,
            dot=plt.dot,
            swap=jax.ref.swap,
            add=jax.ref.addupdate,
            when=pl.when,
            repeat=lambda count: pl.loop(0, count),
            repeat_while=lambda count: (
                lambda body: lax.while_loop(lambda n: n != count, lambda n: body(n) or n + 1, 0)
            ),
        )
        x = self.argument
        block = pl.BlockSpec((None, *x.shape[1:]), lambda step: (step, 0, 0))

        def step(x_ref, o_ref, s_ref):
            x_ref = x_ref.at[pl.program_id(0)] if self.alias == "same memory" else x_ref
            kernel(pl.program_id(0), x_ref, o_ref, s_ref)

        return pl.pallas_call(
            step,
            x,
            grid=(self.steps,),
            in_specs=[pl.BlockSpec(memory_space=pl.ANY) if self.alias == "same memory" else block],
            out_specs=block,
            scratch_shapes=[jax.ShapeDtypeStruct(x.shape[1:], x.dtype)],
            input_output_aliases={0: 0} if self.alias else {},
            compiler_params=self.params,
            interpret=interpret,
        )(x)


def program(number):
    rng = random.Random(number)
    size, alias = rng.choice([16, 32, 32, 64]), rng.choice([None, "kept", "same memory"])
    dtype = rng.choice(["float16", "bfloat16", "float32", "float32", "int8"])
    state = SimpleNamespace(lines=[], counters=["step"])
    writable = ["o", "s", "s", *["x"] * (alias != "kept")]

    def emit(line, depth):
        state.lines.append("    " * depth + line)

    def rows():
        counter = rng.choice(state.counters)
        start = rng.choice(
            [
                str(rng.randrange(SLOTS) * size),
                str(rng.randrange((SLOTS - 1) * size)),
                f"({counter} + {rng.randrange(SLOTS)}) % {SLOTS} * {size}",
                f"{counter} * {rng.randint(1, 5)}",
            ]
        )
        return f"ds({start}, {size})"

    def load():
        tile = f"{rng.choice('xoss')}[{rows()}]"
        return tile + rng.choice(["", "", "", "", ".T", "[::-1]"])

    def value():
        text = rng.choice(
            [
                lambda: f"dot({load()}, {load()})",
                lambda: f"dot({load()}, {load()})",
                lambda: f"{load()} - {load()}",
                lambda: f"{load()} + {load()}.max(axis={rng.randrange(2)}, keepdims=True)",
                lambda: f"xp.roll({load()}, {rng.randrange(size)}, axis={rng.randrange(2)})",
            ]
        )()
        return f"(({text}).astype('int32') % 5 - 2).astype(x.dtype)"

    def statements(count, depth):
        for _ in range(count):
            kind = rng.choice(
                ["store"] * 4 + ["swap", "add"] + ["loop", "loop", "when"] * (depth < 3)
            )
            ref = rng.choice(writable)
            if kind == "store":
                emit(f"{ref}[{rows()}] = {value()}", depth)
            elif kind == "swap":
                emit(f"o[{rows()}] = swap({ref}, {rows()}, {value()})", depth)
            elif kind == "add":
                place = rows()
                emit(f"add({ref}, {place}, {value()})", depth)
                emit(f"{ref}[{place}] = xp.clip({ref}[{place}], -2, 2).astype(x.dtype)", depth)
            elif kind == "when":
                emit(f"@when({rng.choice(state.counters)} % 2 == {rng.randrange(2)})", depth)
                emit("def _():", depth)
                statements(1, depth + 1)
            else:
                emit(
                    f"@{rng.choice(['repeat', 'repeat', 'repeat_while'])}({rng.randint(2, 4)})",
                    depth,
                )
                emit(f"def _(n{depth}):", depth)
                state.counters.append(f"n{depth}")
                statements(rng.randint(1, 2) if depth == 1 else 1, depth + 1)
                state.counters.pop()

    emit("def kernel(step, x, o, s):", 0)
    emit("s[...] = -x[...]", 1)
    if not alias:
        emit("o[...] = x[...]", 1)
    statements(rng.randint(1, 3), 1)
    emit("o[...] = o[...] + 5 * s[...]", 1)
    params = plt.CompilerParams(rng.choice([1, 2, 4, 4, 4, 8]), rng.choice([None, None, 2, 4]))
    return Program("\n".join(state.lines), size, dtype, rng.randint(1, 2), alias, params)


if __name__ == "__main__":
    chosen = program(int(sys.argv[1]))
    print(chosen.source, dataclasses.replace(chosen, source="..."), sep="\n")
