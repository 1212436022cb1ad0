"""Whole programs by number. To print one: `python -m tests.differential.programs.cases 17`.

A program is Python source, which runs as it is on minipallas and on the oracle. It is defined by
construction, and the oracle raises `UndefinedProgram` if it is not.
"""

import dataclasses
import random
import sys

from tests.differential.programs.accesses import Buffer
from tests.differential.programs.layouts import Grid
from tests.differential.programs.statements import Body

IMPORTS = """\
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import minipallas as pl
from minipallas import tpu as pltpu
from minipallas import triton as plt
"""
# The ways in which a step may depend on an earlier one. A program has at most one, and most have
# none, because a chip may refuse them.
INDEPENDENT_WEIGHT = 40
DEPENDENCES = [
    "scratch carried through the grid",
    "scratch reset on the inner axis",
    "scratch left by the step before",
    "output kept",
    "output that comes back",
    "alias kept",
    "alias that comes back",
    "alias that reads an earlier block",
    "written input kept",
    "written input that comes back",
]


@dataclasses.dataclass(frozen=True)
class Program:
    """`source` defines `args` and `call(*args, interpret)`, once it has `IMPORTS`."""

    number: int
    source: str
    x64: bool
    written_inputs: frozenset
    features: frozenset

    def __str__(self):
        run = f"with jax.enable_x64({self.x64}):\n    print(call(*args, interpret=True))\n"
        return f"# Program {self.number}\n{IMPORTS}\n\n{self.source}\n{run}"


class Builder:
    def __init__(self, rng):
        self.rng, self.features = rng, set()
        self.x64 = rng.random() < 0.12
        self.dependence = rng.choice([""] * INDEPENDENT_WEIGHT + DEPENDENCES)
        self.features |= {self.dependence, "x64" * self.x64} - {""}
        self.grid = Grid(rng, self.features, least_rank=int(bool(self.dependence)))
        self.body = Body(rng, self.x64, self.features)
        self.inputs, self.outputs, self.scratch = {}, {}, {}
        self.aliases, self.written, self.in_any = {}, set(), set()
        self.shown = []  # Buffers whose last contents go into the first output.
        self.endings = []  # For each output, a function that stores a value at the kernel's end.

    def map_for(self, role):
        """The map of an operand that is written. It shares blocks if it has the dependence."""
        if self.dependence == f"{role} kept":
            return self.grid.keeping()
        if self.dependence == f"{role} that comes back":
            return self.grid.returning()
        return self.grid.distinct()

    @staticmethod
    def add(operands, prefix, layout):
        name = f"{prefix}{len(operands)}_ref"
        operands[name] = layout
        return Buffer(name, layout.rows, layout.padding)

    def plain_input(self):
        layout = self.grid.layout(self.grid.arbitrary())
        self.body.scope.readable.append(self.add(self.inputs, "x", layout))

    def written_input(self):
        self.features.add("written input")
        buffer = self.add(self.inputs, "x", self.grid.layout(self.map_for("written input")))
        self.write_input(buffer)
        self.shown.append(buffer)

    def write_input(self, buffer):
        """One write is unconditional, so there is no doubt that the kernel writes this input."""
        self.written.add(buffer.name)
        self.body.expose(buffer)
        self.body.store(buffer, f"({self.body.load_tile(buffer)} + {self.body.tile()})")

    def plain_output(self, index_map):
        body, layout = self.body, self.grid.layout(index_map)
        buffer = self.add(self.outputs, "o", layout)
        if index_map.first or self.rng.random() < 0.35:
            if index_map.first:
                with body.when(index_map.first):
                    body.fill(buffer, body.tile())
            else:
                body.fill(buffer, body.tile())
            body.expose(buffer)
            self.endings.append(lambda value: self.update(buffer, value))
        elif layout.padding and layout.rows == 8:
            self.features.add("padding copied to padding")
            twin = self.add(self.inputs, "x", layout)
            copy = f"{buffer.name}[...] = {twin.name}[...] + "
            self.endings.append(lambda value: body.emit(copy + value))
        else:
            self.endings.append(lambda value: body.fill(buffer, value))

    def update(self, buffer, value):
        self.body.emit(f"{buffer.name}[{self.body.tile_of(buffer)}] += {value}")

    def aliased_output(self):
        body, scope = self.body, self.body.scope
        kinds = ["alias", "alias", "alias written through its input", "alias in pl.ANY"]
        if self.dependence == "alias that reads an earlier block":
            kind = self.dependence
        else:
            ahead = self.grid.ids and not self.dependence.startswith("alias")
            kind = body.one_of(*kinds, *["alias that reads a later block"] * bool(ahead))
        if kind in kinds:
            reading = writing = self.map_for("alias")
        elif kind == self.dependence and self.rng.random() < 0.5:
            writing = self.grid.distinct(tables=False)
            mirrored = (f"{n - 1} - ({i})" for i, n in zip(writing.indices, writing.counts))
            reading = dataclasses.replace(writing, indices=tuple(mirrored))
        else:
            reading, writing = self.grid.shifted(backwards=kind == self.dependence)
        layout = self.grid.layout(writing)
        source = self.add(self.inputs, "x", dataclasses.replace(layout, map=reading))
        target = self.add(self.outputs, "o", layout)
        self.aliases[source.name] = target.name
        scope.writable.append(target)
        if self.rng.random() < 0.6:
            scope.readable.append(target)
        if kind == "alias in pl.ANY":
            self.in_any.add(source.name)
        elif kind == "alias written through its input":
            self.write_input(source)
            self.shown.append(self.rng.choice([source, target]))
        else:
            scope.readable.append(source)
            self.shown.append(source)
        if self.rng.random() < 0.5:
            self.features.add("alias written early")
            body.store(target)
        ending = self.rng.choice([self.update, body.store, body.fill])
        self.endings.append(lambda value: ending(target, value))

    def scratch_buffer(self):
        body, ids, slots = self.body, self.grid.ids, self.rng.randint(2, 3)
        name = "scratch_ref"
        self.scratch[name] = f"jax.ShapeDtypeStruct({(slots, 8, 128)}, jnp.int32)"
        if not self.dependence.startswith("scratch"):
            self.shown.append(body.private_slots(name, slots))
            return
        flat = self.grid.flat
        with body.when(f"{ids[-1] if 'reset' in self.dependence else flat} == 0"):
            value = body.let("v", body.tile())
            for slot in range(slots):
                body.emit(f"{name}[{slot}] = {value} + {slot}")
        if self.dependence == "scratch left by the step before":
            body.emit(f"{name}[{flat} % {slots}] = {body.tile()}")
            before = body.let("v", f"{name}[({flat} - 1) % {slots}]")
            body.made(before, body.scope.tiles)
            return
        body.emit(f"{name}[0] = {body.tile()}")
        body.emit(f"{name}[{body.index(slots - 1)} + 1] += {name}[0]")
        body.expose(Buffer(name, slots=slots))
        self.shown += [Buffer(name, slots=str(slot)) for slot in range(1, slots)]

    def name_the_indices(self):
        for axis, (name, size) in enumerate(zip(self.grid.ids, self.grid.sizes)):
            self.body.emit(f"{name} = pl.program_id({axis})")
            self.body.scope.scalars.append(name)
            self.body.scope.counters[name] = range(size)

    def kernel(self):
        rng, body, grid, dependence = self.rng, self.body, self.grid, self.dependence
        self.name_the_indices()
        if grid.ids and rng.random() < 0.2:
            size = body.let("s", f"pl.num_programs({rng.randrange(len(grid.ids))})")
            body.made(f"({grid.ids[0]} + {size})", body.scope.scalars)
        self.plain_input()
        if dependence.startswith("written input") or rng.random() < 0.08:
            self.written_input()
        if dependence.startswith("scratch") or rng.random() < 0.2:
            self.scratch_buffer()
        aliased = dependence.startswith("alias") or rng.random() < 0.25
        if aliased:
            self.aliased_output()
        if not aliased or dependence.startswith("output") or rng.random() < 0.6:
            self.plain_output(self.map_for("output"))
        if len(self.outputs) == 1 and rng.random() < 0.1:
            self.plain_output(grid.distinct())
        body.statements(rng.randint(1, 2))
        for ending in self.endings:
            ending(body.mix(body.tile_leaf(), *map(body.load_tile, self.shown)))

    def grid_sizes(self):
        """The text of each size, and the value of `size` if one is dynamic."""
        sizes = list(map(str, self.grid.sizes))
        if not sizes or self.rng.random() > 0.2:
            return sizes, None
        axis = self.rng.randrange(len(sizes))
        planned = self.grid.sizes[axis]
        size = self.rng.choice([planned] * 8 + [planned - 1, 0, -1])
        self.features.add("dynamic grid" if size > 0 else "grid without steps")
        if size == 0 and self.rng.random() < 0.5:
            sizes[axis] = "0"
            return sizes, None
        sizes[axis] = "size"
        return sizes, size

    def compiler_params(self):
        params = 'pltpu.CompilerParams(emulate_int64=True) if interpret == "mosaic" else None'
        return params if self.x64 else None

    def arguments(self):
        rng, values = self.rng, {}
        if self.grid.table:
            values["table"] = f"np.array({self.grid.table}, np.int32)"
        for name, layout in self.inputs.items():
            span = rng.choice(["-9, 10", "-1000, 1000", "-(2**31), 2**31"])
            draw = f"np.random.RandomState({rng.randrange(1000)}).randint"
            values[name.removesuffix("_ref")] = f"{draw}({span}, {layout.shape}, np.int32)"
        return values

    def program(self, number):
        self.kernel()
        tables = ["table_ref"] * bool(self.grid.table)
        operands = [*tables, *self.inputs]
        sizes, size = self.grid_sizes()
        values = self.arguments()
        passed = ", ".join(values)
        if size is not None:
            values["size"] = f"np.int32({size})"

        def listed(texts):
            return "[" + "".join(f"\n            {text}," for text in texts) + "\n        ]"

        def specs(layouts):
            return listed(
                "pl.BlockSpec(memory_space=pl.ANY)"
                if name in self.in_any
                else layout.spec([*self.grid.ids, *tables])
                for name, layout in layouts.items()
            )

        def shapes(all_shapes):
            return listed(f"jax.ShapeDtypeStruct({shape}, jnp.int32)" for shape in all_shapes)

        options = [
            f"grid=({', '.join(sizes)}{',' * (len(sizes) == 1)})",
            f"in_specs={specs(self.inputs)}",
            f"out_specs={specs(self.outputs)}",
            *[f"scratch_shapes={listed(self.scratch.values())}"] * bool(self.scratch),
        ]
        if tables:
            inside = "".join(
                f"\n        {option}," for option in ["num_scalar_prefetch=1", *options]
            )
            inside = inside.replace("\n", "\n    ")
            options = [f"grid_spec=pltpu.PrefetchScalarGridSpec({inside}\n        )"]
        if self.aliases:
            pairs = {operands.index(x): [*self.outputs].index(o) for x, o in self.aliases.items()}
            options.append(f"input_output_aliases={pairs}")
        if params := self.compiler_params():
            options.append(f"compiler_params={params}")
        out_shape = shapes(layout.shape for layout in self.outputs.values())
        lines = [
            f"def kernel({', '.join([*operands, *self.outputs, *self.scratch])}):",
            *self.body.lines,
            "\n",
            f"def call({', '.join(values)}, interpret):",
            "    return pl.pallas_call(",
            *(f"        {x}," for x in ["kernel", out_shape, *options, "interpret=interpret"]),
            f"    )({passed})",
            "\n",
            "args = [",
            *(f"    {value}," for value in values.values()),
            "]",
        ]
        written = frozenset(map(operands.index, self.written))
        return Program(number, "\n".join(lines), self.x64, written, frozenset(self.features))


def program(number):
    return Builder(random.Random(number)).program(number)


if __name__ == "__main__":
    print(program(int(sys.argv[1])), end="")
