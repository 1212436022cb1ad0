"""`minipallas stage`: the patch, its proof, and the reasons for refusing a rule."""

import ast
import dataclasses
import functools
import math
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.scipy.special import ndtr

import minipallas as pl
from minipallas import lowering
from minipallas.lowering.expansions import numerics
from minipallas.lowering.table import TABLE
from minipallas.tools import cli, staging
from minipallas.tools.check.targets import get_target
from minipallas.tools.staging import layout
from minipallas.tools.staging.backends import BACKENDS
from minipallas.tools.staging.files import SourceFile
from minipallas.tools.staging.porting import NotPortable, port
from minipallas.tools.workbench.rules_file import RulesFile
from tests.helpers import python, require_compilers

INSTALLED = Path(jax.__file__).parent.parent


def stage(name, target, *rules, **options):
    return staging.stage(name, get_target(target), RulesFile(rules), compile=False, **options)


def added_lines(diff):
    return [line[1:] for line in diff.splitlines() if line[0] == "+" and line[:3] != "+++"]


def git_apply(diff, folder):
    command = ["git", "apply", "--whitespace=error", "-"]
    subprocess.run(command, input=diff.encode(), cwd=folder, check=True)


# From end to end


@pytest.mark.compilers
@pytest.mark.parametrize(
    ("op", "target"),
    [
        ("cumsum", "tpu"),
        pytest.param("erf", "triton", marks=[pytest.mark.exhaustive, pytest.mark.upstream_triton]),
        pytest.param("round", "triton", marks=[pytest.mark.quick, pytest.mark.upstream_triton]),
    ],
)
def test_a_gap_of_upstream_is_filled(op, target, tmp_path, capsys):
    require_compilers(target)
    path, patch = BACKENDS[get_target(target).name].path, tmp_path / "fix.patch"
    original = (INSTALLED / path).read_bytes()

    assert cli.main(["stage", op, "--target", target, "-o", str(patch)]) == 0

    report = capsys.readouterr().out
    failures = report.count("before: fails: NotImplementedError: Unimplemented primitive")
    assert failures == report.count("after:  compiles, and the simulator") >= 2
    assert (INSTALLED / path).read_bytes() == original
    assert max(map(len, added_lines(patch.read_text()))) <= 80

    (tmp_path / path).parent.mkdir(parents=True)
    (tmp_path / path).write_bytes(original)
    git_apply(patch.read_text(), tmp_path)
    added = (tmp_path / path).read_text()
    assert (f'"__nv_{op}f"' if target == "triton" else f"(lax.{op}_p)\ndef _{op}_") in added
    regression_test = tmp_path / f"tests/pallas/{target}_{op}_lowering_test.py"
    compile(regression_test.read_text(), regression_test, "exec")


@pytest.mark.upstream_triton
def test_a_users_rule_replaces_upstreams_in_its_own_dtypes(tmp_path, capsys):
    checkout, rules = tmp_path / "checkout", tmp_path / "clamping.py"
    shutil.copytree(INSTALLED / "jax", checkout / "jax")
    rules.write_text(
        "import jax.lax as L\nfrom minipallas.lowering import expand\n"
        "mine = expand(L.max_p, lambda a, b: L.select(a < b, b, a), dtypes='int32')\n"
    )
    arguments = ["stage", "mine", "-t", "sm80", "--rules", str(rules), "--jax", str(checkout)]

    assert cli.main([*arguments, "--no-compile"]) == 0

    diff, report = capsys.readouterr()
    assert "The patch replaces a rule that works" in report
    assert "return _max_native_lowering_rule(ctx, *args)" in diff and "broadcast_to" in diff
    git_apply(diff, checkout)
    pytest.importorskip("absl", reason="JAX's own tests need absl-py")
    assert (
        "OK"
        in python("tests/pallas/triton_max_lowering_test.py", cwd=checkout, path=checkout).stderr
    )


@pytest.mark.parametrize(
    ("rule", "words"),
    [
        pytest.param(
            lowering.expand("round", lambda x: jnp.floor(x + 0.5), dtypes="float32"),
            "verify` fails it(?s:.*)the rule gives",
            marks=pytest.mark.exhaustive,
        ),
        (
            lowering.expand("expm1", lambda x: jnp.exp(x) - 1, dtypes="float32"),
            "verify` fails it(?s:.*) ULPs",
        ),
        (
            lowering.expand("floor", lambda x: lax.round(x) - (lax.round(x) > x), dtypes="float32"),
            "with the patch, .* fails: .*Unimplemented primitive .* round",
        ),
    ],
)
@pytest.mark.upstream_triton
def test_a_rule_that_fails_its_proof_gives_no_patch(rule, words):
    with pytest.raises(pl.ToolError, match=f"cannot be proved: .*{words}"):
        stage(rule.op, "triton", rule)


@pytest.mark.upstream_triton
def test_a_checkout_gets_the_test_among_its_op_tests(tmp_path):
    shutil.copytree(INSTALLED / "jax", tmp_path / "jax")
    (tests := tmp_path / "tests/pallas/ops_test.py").parent.mkdir(parents=True)
    tests.write_text("class OpsTest(Base):\n  def test_a(self):\n    pass\n\n\nx = 1\n")
    git_apply(stage("erfc", "triton", checkout=tmp_path).diff, tmp_path)
    methods = ast.parse(tests.read_text()).body[0].body
    assert [method.name for method in methods] == ["test_a", "test_erfc_on_triton"]
    assert "lax.erfc_p: erfc_dispatch_table," in (tmp_path / BACKENDS["triton"].path).read_text()


@pytest.mark.upstream_triton
def test_an_op_that_upstream_has_needs_no_patch():
    with pytest.raises(pl.ToolError, match="works in this JAX already"):
        stage("tanh", "triton")


OWN_PRIMITIVE = type(lax.sin_p)("sin")
_calls = 0


def counting(x):
    global _calls
    _calls += 1
    return x


@pytest.mark.parametrize(
    ("name", "target", "rule", "words"),
    [
        pytest.param(
            "rev",
            "triton",
            None,
            "needs the primitive take_along",
            marks=pytest.mark.upstream_triton,
        ),
        pytest.param("transpose", "triton", None, "an emitter", marks=pytest.mark.upstream_triton),
        ("neg", "tpu", lowering.expand("neg", abs, guard=lambda *_: None), "has a guard"),
        ("sin", "tpu", lowering.widen("sin"), "only changes a dtype"),
        ("sin", "tpu", lowering.expand(OWN_PRIMITIVE, abs), "jax.lax has no primitive sin"),
        ("sin", "tpu", lowering.expand("sin", lambda x: pytest.approx(x)), "uses pytest, on which"),
        ("sin", "tpu", lowering.expand("sin", eval("lambda x: x")), "source of <lambda> cannot"),
        ("sin", "tpu", lowering.expand("sin", counting), "global variable _calls"),
        ("sin", "tpu", lowering.expand("sin", abs, "triton"), "is a rule for triton, not"),
        ("sin", "tpu", lowering.expand("sin", abs, dtypes="int8"), "knows no kernel"),
        ("scan_by_doubling", "tpu", None, "is a rule for cumlogsumexp, cummax"),
        ("cumsun", "tpu", None, "Did you mean cumsum"),
        ("cumsum", "cpu", None, "Use tpu or triton"),
    ],
)
def test_reasons(name, target, rule, words):
    with pytest.raises(pl.ToolError, match=words):
        stage(name, target, *filter(None, [rule]))


def test_a_jax_without_the_backend_is_said_to_have_none(monkeypatch):
    monkeypatch.setitem(sys.modules, "jaxlib.triton", None)
    with pytest.raises(pl.ToolError, match=f"jax {jax.__version__}.*has no Triton backend"):
        stage("erf", "triton")


def test_without_ruff_the_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "ruff", None)
    with pytest.raises(pl.ToolError, match=r"pip install .*\[stage\]"):
        stage("cumsum", "tpu")


def test_a_file_that_is_no_patch_is_not_written_over(tmp_path, capsys):
    (rules := tmp_path / "rules.py").write_text(source := "RULES = []\n")
    assert cli.main(["stage", "erf", "-t", "tpu", "-o", str(rules)]) == 2
    assert rules.read_text() == source and "is no patch" in capsys.readouterr().err


def test_bad_paths(tmp_path, capsys):
    assert cli.main(["stage", "erf", "-t", "tpu", "--jax", str(tmp_path)]) == 2
    assert cli.main(["stage", "erf", "-t", "tpu", "-o", str(tmp_path / "no" / "patch")]) == 2
    first, second = capsys.readouterr().err.split("minipallas.ToolError")[1:]
    assert "has no jax/_src/pallas/mosaic/lowering.py" in first and "can be written" in second


# Porting

HOST = '''\
"""A file whose names are in the way."""
import cmath as math
from jax import lax

zip = _scale = _helper = None
'''
scale, TABLES = 3, {"signs": (1, -math.inf), "dtype": np.dtype("float32"), "row": np.ones(4)}


@dataclasses.dataclass
class Affine:
    slope: float

    def __call__(self, x):
        return x * self.slope + 0xFF


@jax.jit
def helper(x: jax.Array, offset=scale, *, method=lax.RoundingMethod.TO_NEAREST_EVEN) -> jax.Array:
    # A comment survives.
    return lax.round(x + offset, method)


def using_everything(x):
    parts = [scale * sign for scale, sign in zip((1, 2, 3), TABLES["signs"])]
    total = ndtr(x) + helper(x) * scale + math.sqrt(parts[0]) + numerics.choose(x > 0, x, 1)
    return Affine(2)(total + TABLES["row"]).astype(TABLES["dtype"])


def shifted_by(amount):
    return lambda x: x + amount


@pytest.mark.quick
@pytest.mark.parametrize(
    "fn",
    [
        using_everything,
        jnp.tanh,
        shifted_by(np.float32(2)),
        functools.partial(helper, offset=0.25),
        (lambda x: x + 1, lambda y: y * 2 if y.ndim else y)[1],
        (lambda n: lambda x: x * n)(5),
    ],
)
def test_a_ported_function_computes_the_same_alone(fn, tmp_path):
    (tmp_path / "host.py").write_text(HOST)
    file = SourceFile("host.py", tmp_path)
    name = port(fn, "_helper", file)
    git_apply(file.diff(), tmp_path)
    assert "minipallas" not in file.text
    assert ("# A comment survives." in file.text) == ("lax.round" in file.text)
    x = jnp.linspace(-2, 2, 4)
    np.testing.assert_array_equal(runpy.run_path(tmp_path / "host.py")[name](x), fn(x))


@pytest.mark.parametrize("text", ["import os\r\nx = 1\r\n", "import os\nx = 1"])
def test_unusual_line_ends(text, tmp_path):
    (tmp_path / "host.py").write_bytes(text.encode())
    file = SourceFile("host.py", tmp_path)
    port(jnp.tanh, "_helper", file)
    subprocess.run(["git", "apply", "-"], input=file.diff().encode(), cwd=tmp_path, check=True)
    assert (tmp_path / "host.py").read_bytes() == file.contents.encode()


@pytest.mark.exhaustive
def test_every_shared_expansion_is_ported_or_has_a_reason():
    functions = {x.action.fn for x in TABLE if x.kind == "expand" and x.target is None}
    ported = 0
    for fn in functions:
        file = SourceFile("host.py")
        try:
            name = port(fn, "_helper", file)
        except NotPortable:
            continue
        namespace = {}
        exec(file.text, namespace)
        assert callable(namespace[name]) and max(map(len, file.text.splitlines())) <= 80
        ported += 1
    assert ported > len(functions) / 2


@pytest.mark.parametrize("module", [numerics, cli, layout])
def test_layout_keeps_the_meaning(module):
    def meaning(source):
        tree = ast.parse(source)
        for node in ast.walk(tree):
            if isinstance(node, ast.FunctionDef | ast.ClassDef) and ast.get_docstring(node):
                del node.body[0]
        return ast.dump(tree)

    source = Path(module.__file__).read_text()
    assert meaning(layout.lay_out(source)) == meaning(source)
