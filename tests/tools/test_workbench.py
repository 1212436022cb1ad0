"""The commands `explain`, `lower`, `diff` and `verify`."""

import collections
import itertools
import json
import os
import pty
import subprocess
import sys

import jax
import jax.numpy as jnp
import pytest

from minipallas.core.calls.launch import equations_in
from minipallas.lowering.ir import DEFINITIONS
from minipallas.tools.workbench import probes
from minipallas.tools.workbench.probe_sources import SOURCES
from tests.helpers import ROOT, require_compilers

SCRIPT = """
    import jax, jax.numpy as jnp
    import minipallas as pl

    def kernel(x_ref, o_ref):
        x = jnp.tanh(x_ref[...])
        o_ref[...] = jnp.cumsum(x, 1)

    def smooth(x_ref, o_ref):
        o_ref[...] = jnp.tanh(x_ref[...])

    x = jnp.linspace(-2, 2, 1024).reshape(8, 128)
    for each in (kernel, smooth):
        jax.jit(pl.pallas_call(each, x))(x)
"""
RULES = """
    import jax.numpy as jnp
    from minipallas.lowering import expand

    def tanh_by_exp(x):
        return 1 - 2 / (jnp.exp(2 * x) + 1)

    rule = expand("tanh", tanh_by_exp, dtypes="float32")
"""


@pytest.fixture
def files(write):
    return write("script.py", SCRIPT), "--rules", write("rules.py", RULES)


@pytest.mark.quick
def test_explain_shows_the_rules_of_each_line(command, files):
    status, out, _ = command("explain", *files, "--target", "tpu")
    assert status == 0 and "\033" not in out
    assert "script.py:5  x = jnp.tanh(x_ref[...])" in out
    assert "tanh float32: expand tanh_by_exp (rules.py:4)" in out
    first, second = json.loads(command("explain", *files, "-t", "tpu", "--json")[1])[0]["lines"]
    assert first["native_ops"]["exp"] == 1 and "tanh" not in first["native_ops"]
    assert [op["action"] for op in second["ops"]] == ["expand", "native"]


def test_colour_and_progress_only_on_a_terminal(files):
    reader, terminal = pty.openpty()
    words = [sys.executable, "-m", "minipallas", "verify", *files[1:], "--atol", "1e-6"]
    environment = {**os.environ, "PYTHONPATH": str(ROOT), "TERM": "xterm", "NO_COLOR": ""}
    with subprocess.Popen(words, stdout=terminal, stderr=terminal, env=environment):
        os.close(terminal)
        shown = b""
        with pytest.raises(OSError):  # That is how a terminal ends.
            while True:
                shown += os.read(reader, 4096)
    os.close(reader)
    assert b"tanh_by_exp [#" in shown and b"\033[32mpass" in shown


def test_lower_prints_every_stage(command, files):
    def listing(stage, target):
        words = "script.py:smooth", *files[1:], "-t", target, "--stage", stage, "--json"
        return json.loads(command("lower", *words)[1])[0]

    stages = listing("jaxpr", "tpu")["stages"]
    for stage in stages:
        is_early = stages.index(stage) < stages.index("legalise")
        assert ("tanh" in listing(stage, "tpu")["text"]) == is_early
    for target, own in [
        ("tpu", ""),
        ("triton", "barriers"),
        ("cpu", "views slices snapshots axes rows flatten legalise-2"),
    ]:
        wanted = f"jaxpr import narrow simplify legalise ir mlir {own}".split()
        assert set(listing("jaxpr", target)["stages"]).issuperset(wanted)
    assert listing("legalize", "tpu")["stage"] == "legalise"
    assert "tt.store" in listing("mlir", "triton")["text"]
    assert "stablehlo.exponential" in listing("mlir", "cpu")["text"]
    status, _, err = command("lower", "script.py", "--stage", "parse")
    assert status == 2 and "Its stages are jaxpr, import" in err


@pytest.mark.parametrize("rule", ['expand("tahn", abs)', 'reject("tahn")'])
def test_verify_reports_a_mistyped_op(command, write, rule):
    other = "expand('square', lambda x: x * x, dtypes='int32')"
    source = f"from minipallas.lowering import *\nRULES = [{rule}, {other}]"
    status, out, _ = command("verify", "--rules", write("typo.py", source))
    mistyped, sound = out.splitlines()
    assert status == 1 and "'tahn', which is the name of no op" in mistyped
    assert "Did you mean" in mistyped and sound.startswith("pass")


def test_a_primitive_that_takes_a_name_of_jaxs(command, write):
    source = """
        import jax, jax.numpy as jnp
        import minipallas as pl
        from jax.interpreters import mlir
        from minipallas.lowering import expand

        own = type(jax.lax.sin_p)("sin")
        own.def_abstract_eval(lambda x: x)
        mlir.register_lowering(own, mlir.lower_fun(lambda x: x + x, multiple_results=False))
        rule = expand(own, lambda x: x * {factor}, dtypes="float32")

        def kernel(x_ref, o_ref):
            o_ref[...] = own.bind(x_ref[...])

        if __name__ == "__main__":
            x = jnp.ones((8, 128))
            pl.pallas_call(kernel, x)(x)
    """
    right, wrong = (write(f"times{n}.py", source.format(factor=n)) for n in (2, 3))
    assert command("verify", "--rules", right)[0] == 0
    status, out, _ = command("verify", "--rules", wrong)
    assert status == 1 and "sin(x)" in out and "plain JAX gives" in out
    (line,) = json.loads(command("explain", right, "-t", "cpu", "--json")[1])[0]["lines"]
    assert line["native_ops"]["sin (not JAX's)"] == 1 and "sin" not in line["native_ops"]


@pytest.mark.parametrize("target", ["tpu", "triton"])
def test_diff_with_and_without_rules(command, files, target):
    words = "script.py:smooth", *files[1:], "-t", target, "--no-compile"
    status, out, _ = command("diff", *words, "--json")
    (comparison,) = json.loads(out)
    before, after = comparison["sides"]
    assert status == 0 and before["accepted"] and after["accepted"]
    assert before["ulps_from_cpu"] <= 4 < comparison["ulps"]
    assert after["op_count"] > before["op_count"]
    assert "largest error between the simulated values" in command("diff", *words)[1]


def test_diff_fails_if_the_rules_lose_a_kernel(command, files, write):
    rules = write(
        "no.py", "from minipallas.lowering import reject\nr = reject('tanh', target='tpu')"
    )
    status, out, _ = command(
        "diff", "script.py:smooth", "--rules", rules, "-t", "tpu", "--no-compile"
    )
    assert status == 1 and "accepted        refused" in out


@pytest.mark.compilers
def test_diff_with_upstream(command, files):
    require_compilers("tpu")
    status, out, _ = command("diff", "script.py", "-t", "tpu", "--json")
    cumulative, smooth = json.loads(out)
    assert status == 0
    assert [side["accepted"] for side in cumulative["sides"]] == [False, True]
    assert "cumsum" in cumulative["sides"][0]["refusal"]
    assert smooth["ulps"] == 0 and all(side["device_code"] > 0 for side in smooth["sides"])


@pytest.mark.compilers
@pytest.mark.upstream_triton
def test_diff_with_upstream_on_a_gpu(command, files):
    require_compilers("triton")
    status, out, _ = command("diff", "script.py:smooth", "-t", "triton", "--json")
    [smooth] = json.loads(out)
    assert status == 0
    assert smooth["ulps"] == 0 and all(side["device_code"] > 0 for side in smooth["sides"])


def test_diff_says_when_upstream_has_no_triton_backend(command, files, monkeypatch):
    monkeypatch.setitem(sys.modules, "jaxlib.triton", None)
    status, _, said = command("diff", "script.py:smooth", "-t", "tpu,triton", "--no-compile")
    assert status == 2 and "has no Triton backend to compare with" in said
    status, out, said = command("diff", "script.py:smooth", "--no-compile")
    assert status == 0 and "on TPU v5e" in out and "Triton" not in out
    assert "Nothing was compared for Triton on sm_90" in said and "no Triton backend" in said


@pytest.mark.parametrize("target", ["cpu", "tpu", "triton"])
def test_verify_finds_the_smallest_failing_input(command, write, target):
    rules = """
        import jax.numpy as jnp
        from jax import lax
        from minipallas.lowering import expand

        def negate(x):
            return ~x + 1

        def careless_max(x, y):
            return jnp.where(x > y, x, y)

        RULES = [expand("neg", negate, None, "int32"), expand("max", careless_max, None, "float32")]
    """
    status, out, _ = command("verify", "--rules", write("r.py", rules), "-t", target, "--json")
    good, bad = json.loads(out)
    assert status == 1 and good["ok"] and good["cases"] > 50
    assert not bad["ok"] and all(x.startswith("float32[1] ") for x in bad["failure"]["inputs"])


NAIVE = """
    import jax.numpy as jnp
    from minipallas.lowering import expand

    rule = expand("{}", lambda x: {}, "tpu", "float32")
"""


@pytest.mark.parametrize(
    ("op", "body", "remedy"),
    [
        ("expm1", "jnp.exp(x) - 1", ["--atol", "1e-6"]),
        ("cosh", "(jnp.exp(x) + jnp.exp(-x)) / 2", ["--range", "-8.8e1", "88"]),
        ("cos", "jnp.sin(x + jnp.pi / 2)", ["--range", "-1", "1"]),
    ],
    ids=["small results", "overflow", "zeros"],
)
def test_verify_counts_true_ulps(command, write, op, body, remedy):
    words = "verify", "--rules", write("r.py", NAIVE.format(op, body)), "--json"
    (status, out, _), (excused, said, _) = command(*words), command(*words, *remedy)
    assert status == 1 and float(json.loads(out)[0]["largest_errors"][0]["ulps"]) > 1000
    [error] = json.loads(said)[0]["largest_errors"]
    assert excused == 0 and error["ulps"] <= 32 and len(error["inputs"]) == 1


def test_verify_sees_integers_signs_and_cancellation(command, write):
    rules = """
        import jax.numpy as jnp
        from minipallas.lowering import expand, rewrite

        bit_13_ignored = lambda x: sum(x >> i & 1 for i in range(32) if i != 13) + (x >> 14 & 1)
        late_error = lambda x: -jnp.ceil(-x) + jnp.where(abs(x) > 2**22, 1.0, -0.0)
        x, s = jnp.ones((8, 8)), jnp.float32(1)
        RULES = [
            expand("population_count", bit_13_ignored, dtypes="uint32"),
            expand("neg", lambda x: 0 - x, dtypes="float32"),
            expand("floor", late_error, dtypes="float32"),
            rewrite(lambda a: jnp.exp(a) - 1, lambda a: jnp.expm1(a), dtypes="float32"),
            rewrite(lambda a: jnp.log1p(a), lambda a: jnp.log(1 + a), dtypes="float32"),
            rewrite(lambda a, s: (a * s).sum(), lambda a, s: a.sum() * s, like=[x, s]),
        ]
    """
    verdicts = json.loads(command("verify", "--rules", write("r.py", rules), "--json")[1])
    assert [x["ok"] for x in verdicts] == [False, False, False, True, False, True]
    assert all(x["cases"] for x in verdicts)


def test_rewrites_and_passes_are_verified_explained_and_compared(command, write):
    rules = """
        import jax.numpy as jnp
        from jax import lax
        from minipallas.lowering import ir_pass, rewrite

        def by_rsqrt(a, b):
            return a * lax.rsqrt(b)

        def drop_sines(graph):
            for op in graph.ops:
                if op.name == "sin":
                    graph.replace(op, lambda x: x, *op.operands)

        RULES = [
            rewrite(lambda a, b: a / jnp.sqrt(b), by_rsqrt, dtypes="float32"),
            ir_pass(drop_sines, examples=[lambda x: jnp.sin(x)]),
        ]
    """
    script = """
        import jax.numpy as jnp, minipallas as pl
        x = jnp.full((8, 128), 3.0)
        pl.pallas_call(lambda x, o: o.set(x[...] / jnp.sqrt(x[...] + 1)), x)(x)
    """
    words = "--rules", write("r.py", rules), "-t", "tpu"
    good, bad = json.loads(command("verify", *words, "--json")[1])
    assert good["ok"] and good["largest_errors"][0]["ulps"] < 2 and not bad["ok"]
    assert (
        "div float32: rewrite by_rsqrt (r.py:5)"
        in command("explain", write("k.py", script), *words)[1]
    )
    assert "rsqrt" in command("diff", "k.py", *words, "--no-compile")[1]


def test_verify_does_not_pass_a_rule_that_it_never_reached(command, write):
    rules = "from minipallas.lowering import expand\nr = expand('fft', abs)"
    status, out, _ = command("verify", "--rules", write("r.py", rules))
    assert status == 1 and "unverified" in out


@pytest.mark.parametrize("source", ["x = 1", "import nothing_of_the_kind", "def f(:"])
def test_a_bad_rules_file(command, write, source):
    status, _, err = command("matrix", "--rules", write("r.py", source))
    assert status == 2 and "ToolError: r.py" in err


@pytest.mark.parametrize(
    "rule",
    [
        'expand("integer_pow", lambda x, y: x * x * x if y else x * 0 + 1, dtypes="int8")',
        'expand("reduce_sum", lambda x, axes: wide(x, axes), dtypes="int8")',
    ],
    ids=["a parameter", "a long axis"],
)
def test_verify_fails_a_rule_that_is_wrong_only_for(command, write, rule):
    source = f"""
        import jax.numpy as jnp
        from minipallas.lowering import expand

        def wide(x, axes):
            kept = x[tuple(slice(4096 if axis in axes else None) for axis in range(x.ndim))]
            return kept.astype(jnp.int32).sum(axes).astype(x.dtype)

        RULES = [{rule}]
    """
    status, out, _ = command("verify", "--rules", write("r.py", source))
    assert status == 1 and "The smallest failing input" in out


SUBTLE_FAULTS = """
    import jax.numpy as jnp, numpy as np
    from jax import lax
    from minipallas.lowering import expand

    def top_k(x, *, k, axis):  # It gives no indices.
        values = lax.slice_in_dim(jnp.flip(jnp.sort(x, axis), axis), 0, k, axis=axis)
        return values, jnp.zeros(values.shape, jnp.int32)

    def scatter_add(x, indices, updates, *, dimension_numbers, mode):  # It loses repeats.
        return x + lax.scatter(jnp.zeros_like(x), indices, updates, dimension_numbers, mode=mode)

    def transpose(x, *, permutation):  # It stops at rank 3.
        order = np.arange(x.size).reshape(x.shape).transpose(permutation)
        return x.ravel()[order] if x.ndim < 4 else x.reshape(order.shape)

    def integer_pow(x, *, y):  # It stops at the eighth power.
        return jnp.stack([x * 0 + 1, *[x] * min(y, 8)]).prod(0)
"""


@pytest.mark.quick
@pytest.mark.parametrize("op", ["top_k", "scatter-add", "transpose", "integer_pow"])
def test_the_last_probe_of_an_op_finds_a_subtle_fault(command, write, monkeypatch, op):
    monkeypatch.setitem(SOURCES, op, SOURCES[op][-1:])
    monkeypatch.setattr(probes, "SHAPES", [(4, 3, 5)])
    monkeypatch.setattr("minipallas.tools.workbench.verify._simpler", lambda _: [])
    rules = f"    RULES = [expand({op!r}, {op.replace('-', '_')}, 'cpu', 'int32')]"
    status, out, _ = command("verify", "--rules", write("r.py", SUBTLE_FAULTS + rules))
    assert status == 1 and "the rule gives" in out


@pytest.mark.parametrize("op", SOURCES)
def test_the_probes_of_an_op_give_each_parameter_several_values(op):
    seen = collections.defaultdict(set)
    for probe, dtype in itertools.product(
        probes.probes_of(op), map(jnp.dtype, ["int8", "float32"])
    ):
        if probes.uses(probe, op, dtype, (4, 4, 4)):
            traced = jax.make_jaxpr(probe.fn)(*[jnp.zeros((4, 4, 4), dtype)] * probe.arity)
            for eqn in (x for x in equations_in(traced.jaxpr) if x.primitive.name == op):
                for name in DEFINITIONS[op].params & eqn.params.keys():
                    seen[name].add(repr(eqn.params[name]))
    # A precision only allows an error, and the other two follow from the op's name.
    fixed = {name for name, values in seen.items() if len(values) < 2}
    assert fixed <= {"precision", "update_jaxpr", "update_consts"}
