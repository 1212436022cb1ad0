"""Whole programs in the manner of a TPU's kernels, by number.

They set up at a first step, may skip steps, carry totals in scratch and in outputs, move data by
DMA and finish at a last step. To print one: `python -m tests.differential.programs.tpu_style 17`.
"""

import random
import sys

from tests.differential.programs.accesses import Buffer
from tests.differential.programs.cases import DEPENDENCES, Builder
from tests.differential.programs.layouts import Grid, Layout, Map
from tests.differential.programs.statements import Body

FAR = Layout(Map(("0",), (4,)))  # 32 rows in HBM.


class TpuBuilder(Builder):
    def __init__(self, rng):
        super().__init__(rng)
        self.features.clear()
        self.x64, self.body = False, Body(rng, False, self.features)
        self.grid = Grid(rng, self.features, least_rank=rng.choice([1, 1, 2]))
        through_operands = [x for x in DEPENDENCES if not x.startswith("scratch")]
        self.dependence = rng.choice([""] * 9 + ["output kept"] * 3 + through_operands)
        self.features |= {self.dependence} - {""}
        # Whether a step may depend on one that differs along an axis other than the last.
        self.crosses_runs = bool(self.dependence)
        # Whether nothing acts outside its three branches: to set up, for a step, and to finish.
        self.is_tidy = not self.dependence and rng.random() < 0.7
        self.updates = []  # Functions that emit what the steps do, unless they are skipped.

    def allocate(self, name, shape, space="VMEM"):
        self.scratch[name] = f"pltpu.{space}({shape}, jnp.int32)"

    def at_first_step(self):
        """A condition that holds at the first step of each run, or of the grid."""
        ids = self.grid.ids
        kind = self.body.one_of(*["reset in each run"] * 4, "reset by each index", "reset by a sum")
        self.crosses_runs |= kind != "reset in each run"
        if kind == "reset in each run":
            return self.rng.choice(["{} == 0", "{} < 1"]).format(ids[-1])
        if kind == "reset by each index":
            return " & ".join(f"({name} == 0)" for name in ids)
        return f"{self.grid.flat} == 0"

    def total(self):
        body, slots = self.body, self.rng.choice([None, None, 2, 3])
        shape = (slots, 8, 128) if slots else (8, 128)
        self.allocate("total_ref", shape)
        buffer, first = Buffer("total_ref", slots=slots), self.at_first_step()
        kinds = ["reset to a number", "reset to tiles", "reset by where"]
        kind = body.one_of(*(kinds[:2] if self.is_tidy else kinds))
        if kind == "reset by where":
            body.emit(f"total_ref[...] = jnp.where({first}, 1, total_ref[...])")
        else:
            with body.when(first):
                if kind == "reset to a number":
                    body.emit(f"total_ref[...] = jnp.full({shape}, 2, jnp.int32)")
                else:
                    for slot in range(slots) if slots else ["..."]:
                        body.emit(f"total_ref[{slot}] = {body.tile()}")
        cells = [Buffer("total_ref", slots=str(n)) for n in range(slots)] if slots else [buffer]
        self.shown += cells
        if self.rng.random() < 0.3:
            self.features.add("totals accessed in any way")
            body.expose(buffer)
        self.updates += [lambda cell=cell: self.update_total(cell) for cell in cells]

    def update_total(self, cell):
        body, place = self.body, f"total_ref[{cell.slots or '...'}]"
        kind = body.one_of("plain total", "total in a branch", "total in a loop", "masked total")
        if kind == "total in a branch":
            with body.when(body.scalars.condition()):
                body.emit(f"{place} = {place} * 3 + {body.tile()}")
        elif kind == "total in a loop":
            step, n, is_while = body.fresh("step"), body.fresh("n"), self.rng.random() < 0.5
            with body.loop_body(step, n):
                body.emit(f"{place} = {place} * 3 + {n}")
                body.emit(f"return {n} + 1" if is_while else "pass")
            count = body.scalars.below(3)
            if is_while:
                test = f"lambda n: n < {count}"
                body.emit(f"lax.while_loop({test}, lambda n: {step}(n, None), np.int32(0))")
            else:
                body.emit(f"lax.fori_loop(0, {count}, {step}, None)")
        elif kind == "masked total":
            view = f"total_ref.at[{cell.slots or '...'}]"
            body.emit(f"plt.store({view}, {place} + {body.tile()}, mask={body.mask()})")
        else:
            body.emit(f"{place} = {place} * 3 + {body.tile()}")

    def statistic(self):
        """One number for each row, in all its lanes. Some programs spoil that."""
        body, rows = self.body, "lax.broadcasted_iota(jnp.int32, (8, 128), {})".format
        self.allocate("peak_ref", (8, 128))
        with body.when(self.at_first_step()):
            body.emit(f"peak_ref[...] = {self.rng.choice([rows(0)] * 5 + [rows(1)])}")

        def update():
            new = f"jnp.max({body.tile()}, axis=1, keepdims=True, initial=0)"
            old = self.rng.choice(["peak_ref[...]", "jnp.tile(peak_ref[:, 32:96], (1, 2))"])
            value = body.let("v", f"jnp.maximum({old}, {new}) + peak_ref[...][:, 5:6]")
            kind = body.one_of(*["even lanes"] * 3, "even mask", "uneven mask", "uneven lanes")
            if kind.endswith("mask"):
                mask = f"{rows(int(kind == 'uneven mask'))} > {body.index(6)}"
                body.emit(f"plt.store(peak_ref, {value}, mask={mask})")
            else:
                body.emit(f"peak_ref[...] = {value}{f' + {rows(1)}' * (kind == 'uneven lanes')}")

        self.updates.append(update)
        self.shown.append(Buffer("peak_ref"))

    def counter(self):
        body = self.body
        self.features.add("scalar in SMEM")
        self.allocate("count_ref", (2,), "SMEM")
        with body.when(self.at_first_step()):
            body.emit("count_ref[1] = jnp.sum(jnp.arange(3, dtype=jnp.int32), dtype=jnp.int32)")
        body.scope.scalars.append(body.let("s", "count_ref[1]"))
        self.updates.append(lambda: body.emit(f"count_ref[1] += {body.scalars.value(1)}"))

    def far_input(self):
        name = self.add(self.inputs, "x", FAR).name
        self.in_any.add(name)
        return name

    def copies_in(self):
        body, far, flat = self.body, self.far_input(), self.grid.flat
        self.allocate("slots_ref", (2, 8, 128))
        self.scratch["in_sems"] = "pltpu.SemaphoreType.DMA((2,))"

        def copy(row, slot, size=8):
            ends = f"{far}.at[pl.ds({row}, {size})], slots_ref.at[{slot}, pl.ds(0, {size})]"
            return f"pltpu.make_async_copy({ends}, in_sems.at[{slot}])"

        if body.one_of("copy at once", "copy a step ahead") == "copy a step ahead":
            self.crosses_runs = True
            slot = body.let("slot", f"{flat} % 2")
            with body.when(f"{flat} == 0"):
                body.emit(f"{copy(0, 0)}.start()")
            with body.when(f"{flat} + 1 < {self.grid.steps}"):
                body.emit(f"{copy(f'({flat} + 1) % 25', f'1 - {slot}')}.start()")
            body.emit(f"{copy(f'{flat} % 25', slot)}.wait()")
        else:
            slot, sizes = self.rng.choice(["0", "1", body.let("slot", body.scalars.below(2))]), [8]
            if self.rng.random() < 0.5:
                self.features.add("copy of a computed size")
                sizes.append(body.let("size", body.scalars.below(9)))
            for size in sizes:
                name = body.let("copy", copy(body.index(25), slot, size))
                body.emit(f"{name}.start()")
                body.emit(f"{name}.wait()")
        body.scope.tiles.append(tile := body.let("v", f"slots_ref[{slot}]"))
        body.scope.made.append(tile)

    def copies_out(self):
        """Steps overwrite each other's rows in HBM."""
        body, source, target = self.body, self.far_input(), self.add(self.outputs, "o", FAR).name
        self.features.add("copy to an output")
        self.crosses_runs, self.aliases[source] = True, target
        self.in_any.add(target)
        self.allocate("stage_ref", (8, 128))
        self.scratch["out_sem"] = "pltpu.SemaphoreType.DMA(())"

        def ending(value):
            body.emit(f"stage_ref[...] = {value}")
            ends = f"stage_ref, {target}.at[pl.ds({body.index(25)}, 8)]"
            name = body.let("copy", f"pltpu.make_async_copy({ends}, out_sem)")
            body.emit(f"{name}.start()")
            body.emit(f"{name}.wait()")

        self.endings.append(ending)

    def is_not_skipped(self):
        *outer, inner = self.grid.ids
        limit = self.rng.choice([*outer, "1", self.body.let("s", self.body.scalars.below(4))])
        kinds = {
            "skips the last steps": f"{inner} * 2 <= {limit} * 3",
            "skips the first steps": f"{inner} >= {limit}",
            "skips at both ends": f"({inner} > {limit} - 2) & ({inner} <= {limit})",
            "skips in the middle": f"({inner} < {limit}) | ({inner} > {limit})",
            "skips every other step": f"{inner} % 2 == 0",
            "skips by data": self.body.scalars.condition(),
        }
        return kinds[self.body.one_of(*kinds)]

    def kernel(self):
        rng, body, grid, dependence = self.rng, self.body, self.grid, self.dependence
        self.name_the_indices()
        self.plain_input()
        self.total()
        for part, chance in (
            (self.statistic, 0.4),
            (self.counter, 0.2),
            (self.copies_in, 0.0 if self.is_tidy else 0.4),
        ):
            if rng.random() < chance:
                part()
        if dependence.startswith("output"):
            self.plain_output(self.map_for("output"))
        elif dependence.startswith("alias"):
            self.aliased_output()
        elif dependence:
            self.written_input()
        if rng.random() < 0.12:
            self.copies_out()
        result = self.add(self.outputs, "o", Layout(Map(grid.ids[:-1], grid.sizes[:-1])))

        def step():
            body.statements(rng.randint(0, 1))
            for update in self.updates:
                update()
            for ending in self.endings:
                ending(body.mix(body.tile_leaf()))

        def finish():
            body.fill(result, body.mix(*map(body.load_tile, self.shown)))

        if not self.is_tidy and rng.random() < 0.6:
            step()
        else:
            with body.when(self.is_not_skipped()):
                step()
        if not self.is_tidy and rng.random() < 0.5:
            self.features.add("result stored at each step")
            finish()
        else:
            with body.when(f"{grid.ids[-1]} == pl.num_programs({len(grid.ids) - 1}) - 1"):
                finish()

    def grid_sizes(self):
        sizes = list(map(str, self.grid.sizes))
        if self.rng.random() > 0.2:
            return sizes, None
        axis = self.rng.randrange(len(sizes))
        sizes[axis] = "size"
        self.features.add("dynamic grid")
        return sizes, self.rng.choice([self.grid.sizes[axis]] * 6 + [0])

    def compiler_params(self):
        if self.rng.random() < 0.3:
            return None
        outer = "arbitrary" if self.crosses_runs else "parallel"
        self.features.add(f"outer axes declared {outer}")
        return f"pltpu.CompilerParams({[outer] * (len(self.grid.ids) - 1) + ['arbitrary']})"


def program(number):
    return TpuBuilder(random.Random(number)).program(number)


if __name__ == "__main__":
    print(program(int(sys.argv[1])), end="")
