"""Random grids, index maps and the arrays that they run over, as source text."""

import dataclasses
import math

from tests.differential.programs.expressions import Arithmetic


def spread(parts, filler):
    """Gives `parts` the two axes that every array has at least."""
    return (*parts, filler, filler)[: max(2, len(parts))]


@dataclasses.dataclass(frozen=True)
class Map:
    """Block indices in terms of i, j and k, and how many blocks there are along each.

    `first` is true in the steps that are the first to reach their block.
    """

    indices: tuple
    counts: tuple
    first: str | None = None


@dataclasses.dataclass(frozen=True)
class Layout:
    """An array of blocks of 128 columns. The last block of rows overhangs by `padding`."""

    map: Map
    rows: int = 8
    padding: int = 0

    @property
    def shape(self):
        *leading, down, across = spread(self.map.counts, 1)
        return (*leading, down * self.rows - self.padding, across * 128)

    def spec(self, parameters):
        if not self.map.indices:
            return "pl.BlockSpec()"
        indices = spread(self.map.indices, "0")
        block = (None,) * (len(indices) - 2) + (self.rows, 128)
        return f"pl.BlockSpec({block}, lambda {', '.join(parameters)}: ({', '.join(indices)}))"


class Grid:
    """A grid, with the maps over it. `table` collects what the maps look up."""

    def __init__(self, rng, features, least_rank):
        self.rng, self.features, self.table = rng, features, []
        rank = max(least_rank, rng.choice([0, 1, 1, 1, 2, 2, 3]))
        sizes = [[], [2, 3, 4, 4, 6], [1, 2, 2, 3, 3], [1, 2, 2, 2]][rank]
        self.sizes = tuple(max(rng.choice(sizes), least_rank + 1) for _ in range(rank))
        self.ids = tuple("ijk"[:rank])
        self.steps = math.prod(self.sizes)
        self.flat = self.ids[0] if rank else None
        for name, size in zip(self.ids[1:], self.sizes[1:]):
            self.flat = f"({self.flat} * {size} + {name})"
        features.add(f"grid of rank {rank}")

    def one_of(self, *kinds):
        kind = self.rng.choice(kinds)
        self.features.add(f"map: {kind}")
        return kind

    def look_up(self, entries):
        offset = len(self.table)
        self.table += entries
        return f"table_ref[{self.flat}{f' + {offset}' * bool(offset)}]"

    def distinct(self, tables=True):
        """Every step has a block of its own, and every block a step."""
        if not self.ids:
            return Map((), ())
        flat, steps = self.flat, self.steps
        kinds = ["regular"] * 3 + ["reversed", "wrapped", "transposed", "flat", "taken apart"]
        kind = self.one_of(*kinds, *["permuted by a table"] * tables)
        if kind == "flat":
            return Map((flat,), (steps,))
        if kind == "taken apart":
            n = self.rng.choice([n for n in range(2, steps) if steps % n == 0] or [steps])
            order = self.rng.choice([1, -1])
            return Map((f"{flat} // {n}", f"{flat} % {n}")[::order], (steps // n, n)[::order])
        if kind == "permuted by a table":
            return Map((self.look_up(self.rng.sample(range(steps), steps)),), (steps,))
        indices, axis = list(self.ids), self.rng.randrange(len(self.ids))
        if kind == "reversed":
            indices[axis] = f"{self.sizes[axis] - 1} - {indices[axis]}"
        elif kind == "wrapped":
            indices[axis] = f"({indices[axis]} {self.rng.choice('+-')} 1) % {self.sizes[axis]}"
        order = -1 if kind == "transposed" else 1
        return Map(tuple(indices)[::order], self.sizes[::order])

    def keeping(self):
        """Consecutive steps share a block, and none comes back to one."""
        flat, steps = self.flat, self.steps
        kind = self.one_of(*["ignores the inner axis"] * 2, "halved", "clamped", "sorted table")
        if kind == "ignores the inner axis":
            return Map(self.ids[:-1], self.sizes[:-1], f"{self.ids[-1]} == 0")
        if kind == "clamped":
            last = self.rng.randrange(steps - 1)
            return Map((f"jnp.minimum({flat}, {last})",), (last + 1,), f"{flat} <= {last}")
        index = f"{flat} // 2" if kind == "halved" else self.look_up([n // 2 for n in range(steps)])
        return Map((index,), ((steps + 1) // 2,), f"{flat} % 2 == 0")

    def returning(self):
        """Steps leave a block and come back to it."""
        if len(self.ids) > 1 and self.one_of("ignores the outer axis", "cyclic") != "cyclic":
            return Map(self.ids[1:], self.sizes[1:], "i == 0")
        return Map((f"{self.flat} % 2",), (2,), f"{self.flat} < 2")

    def arbitrary(self):
        """Any map, for an input that is only read."""
        if self.steps < 2 or self.rng.random() < 0.5:
            return self.distinct()
        kind = self.one_of("keeping", "returning", "hashed", "hashed", "any table", "whole")
        if kind == "hashed":
            index = Arithmetic(self.rng, lambda: self.rng.choice(self.ids)).below(3, depth=2)
            return Map((index,), (3,))
        if kind == "any table":
            return Map((self.look_up([self.rng.randrange(3) for _ in range(self.steps)]),), (3,))
        if kind == "whole":
            return Map((), ())
        return self.keeping() if kind == "keeping" else self.returning()

    def shifted(self, backwards):
        """Maps for an input and its alias, of which the input's is a block ahead or behind."""
        pair = [Map((self.flat + shift,), (self.steps + 1,)) for shift in (" + 1", "")]
        return pair[::-1] if backwards else pair

    def layout(self, index_map):
        rows = self.rng.choice([8, 8, 8, 16])
        if spread(index_map.counts, 1)[-2] > 1 and self.rng.random() < 0.15:
            self.features.add("overhang")
            return Layout(index_map, rows, self.rng.randint(1, 6))
        return Layout(index_map, rows)
