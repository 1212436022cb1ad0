"""The picture of a call, read back from its SVG."""

import re
from xml.etree import ElementTree

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import minipallas as pl
from minipallas import tpu as pltpu
from minipallas import triton as plt
from minipallas.tools import cli


def floats(*shape):
    return jax.ShapeDtypeStruct(shape, jnp.float32)


def copy(*refs):
    refs[-1][...] = refs[-2][...]


def cells(picture):
    """The tooltip and the fill of each cell of the arrays."""
    boxes = ElementTree.fromstring(picture.svg).iterfind(".//{*}rect[{*}title]")
    return [(box[0].text, box.get("fill")) for box in boxes if box[0].text.startswith("[")]


@pytest.mark.quick
def test_steps_overhangs_revisits_and_unwritten_parts():
    def kernel(x_ref, o_ref):
        pl.when(pl.program_id(1) == 1)(lambda: copy(x_ref, o_ref))

    specs = [pl.BlockSpec((8, 4), f) for f in (lambda i, j: (j, 0), lambda i, j: (i, 0))]
    call = pl.pallas_call(
        kernel, floats(20, 8), grid=(3, 2), in_specs=specs[:1], out_specs=specs[1]
    )
    picture = pl.draw(call, floats(16, 4))
    found = dict(cells(picture))
    assert "[8:16, 0:4]\nread by steps 1,3,5; first at grid point (0, 1)" in found
    assert "[16:20, 0:4]\nwritten by step 5; first at grid point (2, 1)" in found
    assert "overhang" in found["[20:24, 0:4] is padding"]
    assert "unwritten" in found["[0:8, 4:8] is not touched"]
    assert str(picture).splitlines()[1:] == [
        "  x_ref (args[0]): An element is fetched up to 3 times.",
        "  o_ref (outputs): 80 of 160 elements are never written.",
        "  o_ref (outputs): Blocks overhang dimension 0 by 4 elements.",
    ]
    assert picture._repr_svg_() == picture.svg


@pytest.mark.parametrize("seed", range(8))
def test_what_is_never_written_is_what_a_run_leaves(seed):
    rng = np.random.default_rng(seed)
    shape, block = rng.integers(5, 12, 2).tolist(), rng.integers(2, 5, 2).tolist()
    table = rng.integers(0, pl.cdiv(shape[0], block[0]), 4).astype(np.int32)

    def kernel(table_ref, o_ref):
        @pl.loop(0, (pl.program_id(0) + seed) % (block[0] + 1))
        def _(row):
            o_ref[row, seed % 2 :] = 1.0

    spec = pl.BlockSpec(block, lambda i, j, table: (table[i], (i + j) % 2))
    grid_spec = pltpu.PrefetchScalarGridSpec(1, grid=(4, 1 + seed % 2), in_specs=[], out_specs=spec)
    call = pl.pallas_call(kernel, floats(*shape), grid_spec=grid_spec)
    picture, drawn = pl.draw(call, table), np.zeros(shape, bool)
    for tip, fill in cells(picture):
        if "unwritten" in fill:
            spans = re.findall(r"(\d+)(?::(\d+))?", tip)
            drawn[tuple(slice(int(a), int(b or int(a) + 1)) for a, b in spans)] = True
    np.testing.assert_array_equal(drawn, np.isnan(call(table)))
    assert f" {drawn.sum()} of {drawn.size} elements are never written" in str(picture)


def test_nothing_is_called_unwritten_that_data_may_write():
    def kernel(x_ref, o_ref):
        pl.when(x_ref[0] > 0)(lambda: o_ref.at[:2].set(x_ref[:2] * 2))
        pl.when(x_ref[0] <= 0)(lambda: o_ref.at[2:4].set(x_ref[:2]))
        stop = jnp.minimum(x_ref[1].astype(int), 7)
        jax.lax.fori_loop(4, stop, lambda i, _: o_ref.set(jnp.float32(0), i), None)
        lanes = jnp.arange(4) + 10
        plt.store(o_ref.at[lanes], x_ref[:4], mask=lanes < 12)

    text = str(pl.draw(pl.pallas_call(kernel, floats(12)), floats(12)))
    assert "3 of 12 elements are never written" in text
    assert "all that may be touched" in text


def test_a_table_is_followed_if_it_is_given():
    spec = pl.BlockSpec((4,), lambda i, table: table[i])
    grid_spec = pltpu.PrefetchScalarGridSpec(1, grid=3, in_specs=[spec], out_specs=spec)
    call = pl.pallas_call(copy, floats(12), grid_spec=grid_spec)
    text = str(pl.draw(call, np.array([0, 2, 0], np.int32), floats(12)))
    assert "comes back: up to 2 visits" in text
    assert "4 of 12" in text
    text = str(pl.draw(call, jax.ShapeDtypeStruct((3,), np.int32), floats(12)))
    assert "never" not in text
    assert "all that may be touched" in text


def test_a_large_call_shows_its_ends_and_a_huge_one_is_refused():
    def call(x):
        spec = pl.BlockSpec((None, 8, 8), lambda b, i, j: (b, i, j))
        grid = x.shape[0], pl.cdiv(x.shape[1], 8), x.shape[2] // 8
        return pl.pallas_call(copy, x, grid=grid, in_specs=[spec], out_specs=spec)(x)

    picture = pl.draw(call, floats(9, 250, 250))
    assert "[8, 250:256, 240:248] is padding" in dict(cells(picture))
    assert "4,500 of 562,500" in str(picture)
    assert len(picture.svg) < 1 << 20
    with pytest.raises(pl.ToolError, match="has 1,048,576 steps"):
        pl.draw(call, floats(1, 8192, 8192))


def test_every_call_is_drawn_also_derived_and_odd_ones():
    def f(x):
        square = pl.pallas_call(
            lambda x_ref, o_ref: o_ref.set(x_ref[...] ** 2), floats(), name="square"
        )
        empty = pl.pallas_call(copy, x, grid=0, name="empty", interpret="eager")
        return jax.value_and_grad(lambda x: jax.vmap(square)(x).sum())(x), empty(x)

    titles = re.findall(r"(?m)^(\w+) .*grid (.*)", str(pl.draw(f, floats(3))))
    assert titles == [("square", "(3,)"), ("square_backward", "(3,)"), ("empty", "(0,)")]


def test_names_stay_text():
    name = "</text><script>&\x01"
    call = pl.pallas_call(lambda refs, o_ref: o_ref.set(refs[name][...]), floats(4))
    image = ElementTree.fromstring(pl.draw(call, {name: floats(4)}).svg)
    assert any("</text><script>&" in text for text in image.itertext())


def test_the_command(tmp_path, capsys):
    script, image = tmp_path / "script.py", tmp_path / "call.svg"
    script.write_text(
        "import numpy as np, minipallas as pl\n"
        "x, spec = np.ones(10, np.float32), pl.BlockSpec((4,), lambda i: i)\n"
        "def copy(x_ref, o_ref): o_ref[...] = x_ref[...]\n"
        "pl.pallas_call(copy, x, grid=2, in_specs=[spec], out_specs=spec)(x)\n"
    )
    assert cli.main(["draw", str(script), "-o", str(image)]) == 0
    assert "2 of 10 elements are never written" in capsys.readouterr().out
    assert ElementTree.parse(image).getroot().tag.endswith("svg")
    assert cli.main(["draw", str(script), "-o", str(script)]) == 2
    assert cli.main(["draw", str(script), "-o", str(tmp_path / "missing" / "call.svg")]) == 2
    assert "cannot be written" in capsys.readouterr().err
