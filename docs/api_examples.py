"""The examples of the API reference. `generate.py` puts each cell under the entry that it names.

A cell may use only what "setup" defines. The tests run the cells as blocks of api.md.
"""

# %% setup
import jax
import jax.numpy as jnp

import minipallas as pl
from minipallas import tpu as pltpu
from minipallas import triton as plt

x = jnp.ones((32, 128))


def double_kernel(x_ref, o_ref):
    o_ref[...] = 2 * x_ref[...]


def double(x, rows=8):
    spec = pl.BlockSpec((rows, 128), lambda i: (i, 0))
    grid = (pl.cdiv(len(x), rows),)
    return pl.pallas_call(double_kernel, x, grid=grid, in_specs=[spec], out_specs=spec)(x)


# %% pl.as_chip
with pl.as_chip("v6e"):
    assert jax.default_backend() == "tpu"

# %% pl.autotune
tuned = pl.autotune(double, {"rows": [8, 32]}, "v5e", file=False)
assert tuned.search(x).best == {"rows": 32}
assert (tuned(x) == 2).all()

# %% pl.BlockSpec
backwards = pl.BlockSpec((8, 128), lambda i: (3 - i, 0))  # Step 0 reads rows 24 to 31.
forwards = pl.BlockSpec((8, 128), lambda i: (i, 0))
call = pl.pallas_call(double_kernel, x, grid=(4,), in_specs=[backwards], out_specs=forwards)
assert call(x.at[24].set(5))[0, 0] == 10

# %% pl.cdiv
assert pl.cdiv(20, 8) == 3

# %% pl.check
report = pl.check(double, x, targets=["v6e", "sm90"])
assert report, report  # A report is true if it has no problem, and prints as a table.


# %% pl.debug_print
def show(x_ref, o_ref):
    pl.debug_print("the sum is {}", x_ref[...].sum())
    o_ref[...] = x_ref[...]


pl.pallas_call(show, x)(x)

# %% pl.draw
picture = pl.draw(double, jnp.ones((20, 128)))
picture.save("double.svg")
assert "overhang" in str(picture)


# %% pl.Eager
def look(o_ref):
    print(int(pl.program_id(0)))  # This prints 2, once.
    o_ref[...] = jnp.zeros_like(o_ref)


pl.pallas_call(look, x, grid=(4,), interpret=pl.Eager(at=(2,)))()

# %% pl.force_interpret
with pl.force_interpret("checked"):
    assert (double(x) == 2).all()

# %% pl.install
pl.install()
from jax.experimental import pallas  # noqa: E402

assert pallas is pl
pl.uninstall()


# %% pl.loop
def add_four_times(x_ref, o_ref):
    o_ref[...] = jnp.zeros_like(o_ref)

    @pl.loop(0, 4)
    def _(i):
        o_ref[...] += x_ref[...]


assert (pl.pallas_call(add_four_times, x)(x) == 4).all()

# %% pl.pallas_call
rows = pl.BlockSpec((8, 128), lambda i: (i, 0))
call = pl.pallas_call(
    double_kernel,
    out_shape=jax.ShapeDtypeStruct((32, 128), jnp.float32),
    grid=(4,),
    in_specs=[rows],
    out_specs=rows,
)
assert (call(x) == 2).all()

# %% pl.profile
(profile,) = pl.profile(double, x, target="v6e")
assert profile.bytes_moved == 2 * x.nbytes


# %% pl.program_id
def number_blocks(o_ref):
    o_ref[...] = jnp.full(o_ref.shape, pl.program_id(0), o_ref.dtype)


rows = pl.BlockSpec((8, 128), lambda i: (i, 0))
assert pl.pallas_call(number_blocks, x, grid=(4,), out_specs=rows)()[31, 0] == 3


# %% pl.run_scoped
def through_scratch(x_ref, o_ref):
    def body(scratch_ref):
        scratch_ref[...] = x_ref[...] + 1
        o_ref[...] = scratch_ref[...]

    pl.run_scoped(body, pltpu.VMEM(x_ref.shape, x_ref.dtype))


assert (pl.pallas_call(through_scratch, x)(x) == 2).all()


# %% pl.when
def count_steps(o_ref):
    @pl.when(pl.program_id(0) == 0)
    def _():
        o_ref[...] = jnp.zeros_like(o_ref)

    o_ref[...] += 1


assert (pl.pallas_call(count_steps, x, grid=(3,))() == 3).all()

# %% pl.with_backward
layer = pl.with_backward(double, rows=8)  # The backward pass takes 8 rows at a time.
assert (jax.grad(lambda x: layer(x, rows=32).sum())(x) == 2).all()


# %% pltpu.emit_pipeline
def pipelined(x_ref, o_ref):
    rows = pl.BlockSpec((8, 128), lambda i: (i, 0))
    pltpu.emit_pipeline(double_kernel, grid=(4,), in_specs=[rows], out_specs=[rows])(x_ref, o_ref)


in_hbm = pl.BlockSpec(memory_space=pl.ANY)
assert (pl.pallas_call(pipelined, x, in_specs=[in_hbm], out_specs=in_hbm)(x) == 2).all()


# %% pltpu.make_async_copy
def fetch_rows(x_ref, o_ref, arrived):
    copy = pltpu.make_async_copy(x_ref.at[8:16], o_ref, arrived)
    copy.start()
    copy.wait()


in_hbm = pl.BlockSpec(memory_space=pl.ANY)
call = pl.pallas_call(
    fetch_rows, x[:8], in_specs=[in_hbm], scratch_shapes=[pltpu.SemaphoreType.DMA]
)
assert (call(x) == x[8:16]).all()

# %% pltpu.PrefetchScalarGridSpec
spec = pltpu.PrefetchScalarGridSpec(
    num_scalar_prefetch=1,
    grid=(2,),
    in_specs=[pl.BlockSpec((8, 128), lambda i, table: (table[i], 0))],
    out_specs=pl.BlockSpec((8, 128), lambda i, table: (i, 0)),
)
call = pl.pallas_call(lambda table, *refs: double_kernel(*refs), x[:16], grid_spec=spec)
assert call(jnp.array([3, 0]), x.at[24].set(5))[0, 0] == 10


# %% plt.atomic_add
def count(_, total_ref):
    plt.atomic_add(total_ref, (0,), 1)


zero = jnp.zeros(1, jnp.int32)
assert pl.pallas_call(count, zero, grid=(5,), input_output_aliases={0: 0})(zero) == 5


# %% plt.load
def first_three(x_ref, o_ref):
    o_ref[...] = plt.load(x_ref, mask=jnp.arange(128) < 3, other=0.0)


assert pl.pallas_call(first_three, x[0])(x[0]).sum() == 3
