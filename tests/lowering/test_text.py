"""The printer and the parser: what is printed can be read back, and a fault names its line."""

import jax
import numpy as np
import pytest
from jax import lax

import minipallas as pl
from minipallas.lowering.ir.text import ParseError, kernel_text, parse_kernel
from minipallas.lowering.ir.verifier import verify
from minipallas.lowering.pipeline import Pipeline
from minipallas.tools.check.verdicts import launches_of
from minipallas.tools.workbench import probes
from tests.differential.programs import cases, tpu_style
from tests.helpers import f32, ramp, sampled, stages_of


def assert_reads_back(kernel):
    text = kernel_text(kernel, in_full=True)
    parsed = parse_kernel(text)
    assert kernel_text(parsed, in_full=True) == text
    verify(parsed, strict=False)
    for old, new in zip(kernel.body.walk(), parsed.body.walk(), strict=True):
        assert (type(new), new.effectful) == (type(old), old.effectful)
        for name in old.definition.params - {"fn", "jaxpr", "update_jaxpr"}:
            a, b = old.params[name], new.params[name]
            if isinstance(a, np.ndarray):
                assert (a.dtype, a.shape, a.tobytes()) == (b.dtype, b.shape, b.tobytes())
            else:
                assert a == b, f"{name} of {old.name}"


PROGRAMS = [(kind, number) for kind in ("any", "for a TPU") for number in range(60)]


@pytest.mark.parametrize(("kind", "number"), sampled(PROGRAMS, 5))
def test_every_stage_of_a_generated_program(kind, number):
    case, names = (cases if kind == "any" else tpu_style).program(number), {}
    exec(cases.IMPORTS + case.source, names)
    for target, mode in [("tpu", False), ("triton", False), ("native", False), ("cpu", "checked")]:
        with jax.enable_x64(case.x64):
            for launch in launches_of(lambda *x: names["call"](*x, interpret=mode), names["args"]):
                pipeline = Pipeline(launch, pl.get_target(target), collect=True)
                pipeline.run()
                assert pipeline.stages
                for kernel in pipeline.stages.values():
                    assert_reads_back(kernel)


@pytest.mark.parametrize(
    "source",
    [
        "jnp.dot(x, x.T, precision='highest'), jnp.dot(x, x.T, precision='BF16_BF16_F32_X3')",
        "jnp.round(x), jnp.sort(x), lax.top_k(x, 2), x.argmax(0), lax.cumsum(x, 0, reverse=True)",
        "x[x[:, 0].astype(int)], x.at[x[:, 0].astype(int)].add(1), x.at[::2].set(0)",
        "lax.pad(x, 0.0, ((1, -1, 2), (0, 0, 0))), jnp.split(x, [1]), x[::-1], jnp.tile(x, 2)",
        "lax.conv(x[None, None], x[None, None], (1, 1), 'SAME'), lax.reduce(x, 1.0, lax.sub, [0])",
        "lax.while_loop(lambda x: x.sum() < 9, jnp.exp, x), jnp.fft.fft(x) * (1 - 2j)",
        "jnp.where(x > 0, -jnp.inf, jnp.nan), x * -0.0, x.astype(jnp.bfloat16) * 0.1, x + 1e-30",
    ],
)
def test_parameters(source):
    call = probes.as_kernel(probes.Probe.of(f"({source})").fn)
    assert_reads_back(stages_of(call, f32(4, 8), target="cpu")["import"])


def test_awkward_names_strings_indices_and_constants():
    def kernel(refs, o_ref):
        rows = lax.iota(np.int32, 2)
        pl.debug_print("it's  (%x, y=[\n{}", refs["a, b"][0, 0, 0])
        o_ref[...] = refs["a, b"][:, rows, rows] * ramp(8, 2) / 7

    call = pl.pallas_call(kernel, f32(8, 2))
    imported = stages_of(call, {"a, b": f32(8, 2, 2)}, target="cpu")["import"]
    assert_reads_back(imported)
    with pytest.raises(ParseError, match="value is abridged"):
        parse_kernel(kernel_text(imported))


SOUND = """\
kernel k grid(2)
  output %o: ref<default, float32[8]>
  body
    %i: int32[] = program_id() axis=0
    scope()
      region()
        %x: float32[8] = iota() dtype=float32 shape=(8,) dimension=0
    %y: float32[8] = load(%o) index=[0:+8]
    store(%o, %y) index=[0:+8]"""


@pytest.mark.parametrize(
    ("old", "new", "line", "words"),
    [
        ("grid(2)", "grid(two)", 1, "expected an axis's size"),
        ("output", "result", 2, "expected a buffer or `body`"),
        ("int32[]", "int33[]", 4, "int33"),
        ("axis=0", "axes=0", 4, "program_id has no parameter axes"),
        ("region()", "block()", 6, r"expected `region\(...\)`"),
        ("shape=(8,)", "shape=(8,", 7, "cannot read the value"),
        ("shape=(8,)", "shape=print('run')", 7, "cannot read the value"),
        ("%y: float32[8]", "%i: float32[8]", 8, "%i is defined already"),
        ("%y: float32[8]", "%y: float32[4]", 8, r"float32\[4\]\) instead of"),
        ("load(%o)", "load %o", 8, "expected an op"),
        ("load(%o) index=[0:+8]", "load(%o) index=[0:8]", 8, "expected an index"),
        ("%o, %y", "%o, %x", 9, "%x is not defined here"),
        ("    store", "store", 9, "outside the body"),
        (SOUND, "", 1, "found nothing"),
    ],
)
def test_a_fault_names_its_line(old, new, line, words, capsys):
    assert kernel_text(parse_kernel(SOUND)) == SOUND
    with pytest.raises(ParseError, match=f"^line {line}: .*{words}"):
        parse_kernel(SOUND.replace(old, new))
    assert not capsys.readouterr().out
