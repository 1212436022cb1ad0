"""Small kernels that use the primitive: the proof runs them, and the regression test holds them."""

from __future__ import annotations

import ast
import dataclasses
from collections.abc import Sequence
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

from ...core.dtypes import COMMON_DTYPES, is_float
from ...lowering.ir import is_64_bit
from ...lowering.table import Rule
from ...lowering.target import Target
from ..check.targets import platform_of
from ..workbench import probes
from ..workbench.accuracy import Tolerance
from ..workbench.probes import Probe
from .backends import BACKENDS
from .files import SourceFile
from .layout import lay_out

SHAPE = (16, 128)
_USUAL_DTYPES = tuple(map(jnp.dtype, ("float32", "int32", "bfloat16")))


@dataclasses.dataclass(frozen=True)
class Case:
    op: str
    probe: Probe
    dtype: np.dtype
    allowed: Tolerance

    def __str__(self) -> str:
        return f"{self.probe.source} on {self.dtype}"

    @property
    def tolerance(self) -> float:
        """What the regression test allows, relative to the result or to 1."""
        with jax.enable_x64(is_64_bit(self.dtype)):
            args = [jax.ShapeDtypeStruct(SHAPE, self.dtype)] * self.probe.arity
            dtype = jax.tree.leaves(jax.eval_shape(self.probe.fn, *args))[0].dtype
        if not is_float(dtype):
            return 0
        relative = self.allowed.ulps_for(self.op, dtype) * float(jnp.finfo(dtype).eps)
        return float(f"{max(relative, self.allowed.atol):.1e}")


def cases_for(rule: Rule, target: Target, allowed: Tolerance) -> list[Case]:
    dtypes = (
        _USUAL_DTYPES if rule.dtypes is None else [x for x in COMMON_DTYPES if x in rule.dtypes]
    )
    cases = []
    for dtype in filter(target.matrix.holds, dtypes):
        with jax.enable_x64(is_64_bit(dtype)):
            uses = (x for x in probes.probes_of(rule.op) if probes.uses(x, rule.op, dtype, SHAPE))
            cases += [Case(rule.op, probe, dtype, allowed) for probe in uses]
    return cases


_IMPORTS = """\
import jax
from jax import lax
{test_imports}from jax.experimental import pallas as pl
from jax.experimental.pallas import {public_module} as backend
import jax.numpy as jnp
"""
_KERNELS = """
CASES = [{cases}]
SHAPE = {shape}

def in_a_kernel(fn, *args):
  def kernel(*refs):
    results = jax.tree.leaves(fn(*(ref[...] for ref in refs[:len(args)])))
    for ref, result in zip(refs[len(args):], results):
      ref[...] = result
  out_shape = jax.tree.leaves(jax.eval_shape(fn, *args))
  return pl.pallas_call(kernel, out_shape, compiler_params=backend.CompilerParams())(*args)

def lower(fn, arity, dtype):
  '''Lowers for {label}, which need not be attached.'''
  device = jax.sharding.AbstractDevice({device})
  mesh = jax.sharding.AbstractMesh((), (), abstract_device=device)
  x64 = dtype.endswith('64')
  with jax.enable_x64(x64), jax.sharding.use_abstract_mesh(mesh):
    args = [jax.ShapeDtypeStruct(SHAPE, jnp.dtype(dtype))] * arity
    call = jax.jit(lambda *args: in_a_kernel(fn, *args), keep_unused=True)
    return call.trace(*args).lower(lowering_platforms=({platform!r},))
"""
_TESTS = """
jax.config.parse_flags_with_absl()

class {title}LoweringTest(jtu.JaxTestCase):
  def setUp(self):
    super().setUp()
    self.enter_context(jtu.ignore_warning(category=DeprecationWarning))

  @parameterized.named_parameters(CASES)
  def test_lowers(self, fn, arity, dtype, tolerance):
    del tolerance
    self.assertIn('custom_call', lower(fn, arity, dtype).as_text())

  @parameterized.named_parameters(CASES)
  @jtu.run_on_devices({platform!r})
  def test_values(self, fn, arity, dtype, tolerance):
    with jax.enable_x64(dtype.endswith('64')):
      args = self.rng().uniform({low}, {high}, (arity, *SHAPE))
      args = [jnp.asarray(x).astype(dtype) for x in args]
      expected = jax.tree.leaves(fn(*args))
      self.assertAllClose(list(in_a_kernel(fn, *args)), expected, atol=tolerance, rtol=tolerance)

if __name__ == '__main__':
  absltest.main(testLoader=jtu.JaxTestLoader())
"""


_OP_TESTS = "tests/pallas/ops_test.py"
_OP_TEST = """
class _:
  @parameterized.named_parameters({cases})
  def {name}(self, fn, arity, dtype, tolerance):
    if not jtu.test_device_matches([{platform!r}]):
      self.skipTest('Only the {title} lowering is tested')
    {skip}
    if dtype.endswith('64') and not jax.config.x64_enabled:
      self.skipTest('64-bit types require x64_enabled')

    def kernel(*refs):
      results = jax.tree.leaves(fn(*(ref[...] for ref in refs[:arity])))
      for ref, result in zip(refs[arity:], results):
        ref[...] = result

    args = self.rng().uniform({low}, {high}, (arity, *{shape}))
    args = [jnp.asarray(x).astype(dtype) for x in args]
    out_shape = jax.tree.leaves(jax.eval_shape(fn, *args))
    actual = self.pallas_call(kernel, out_shape=out_shape)(*args)
    self.assertAllClose(list(actual), jax.tree.leaves(fn(*args)), atol=tolerance, rtol=tolerance)
"""


def _rows(cases: Sequence[Case]) -> str:
    return "".join(
        f"('{case.dtype}_{number}', lambda {', '.join('xyz'[: case.probe.arity])}: "
        f"{case.probe.source}, {case.probe.arity}, '{case.dtype}', {case.tolerance}),"
        for number, case in enumerate(cases)
    )


def _limits(cases: Sequence[Case]) -> dict[str, float]:
    low, high = cases[0].allowed.limits or (0, 4)
    return {"low": max(low, min(high, 0) - 1000), "high": min(high, max(low, 0) + 1000)}


def _kernels(cases: Sequence[Case], target: Target) -> str:
    device, platform = target.device(), platform_of(target)
    assert device is not None
    return _KERNELS.format(
        shape=SHAPE,
        cases=_rows(cases),
        label=target.label,
        device=f"{device.device_kind!r}, {device.num_cores}, {platform!r}",
        platform=platform,
    )


def script(cases: Sequence[Case], target: Target) -> str:
    """A module with `CASES` and `lower`, which needs nothing but JAX."""
    imports = _IMPORTS.format(public_module=BACKENDS[target.name].public_module, test_imports="")
    return imports + _kernels(cases, target)


def op_test(stem: str, cases: Sequence[Case], target: Target, root: Path) -> SourceFile | None:
    """Upstream's op tests, with one more. None if they are not under `root`, as in a wheel."""
    if not (root / _OP_TESTS).is_file():
        return None
    file = SourceFile(_OP_TESTS, root)
    classes = (x for x in ast.parse(file.text).body if isinstance(x, ast.ClassDef))
    if (tests := next((x for x in classes if x.name == "OpsTest"), None)) is None:
        return None
    backend = BACKENDS[target.name]
    skips = backend.skip_method and f"def {backend.skip_method}" in file.text
    file.names.update(getattr(member, "name", "") for member in tests.body)
    source = _OP_TEST.format(
        cases=_rows(cases),
        name=file.claim(f"test_{stem}_on_{backend.public_module}"),
        platform=backend.device,
        title=backend.title,
        skip=f"self.{backend.skip_method}()" if skips else "",
        shape=SHAPE,
        **_limits(cases),
    )
    file.insert(tests.end_lineno or 0, "\n" + lay_out(source).partition("\n")[2])
    return file


def regression_test(stem: str, cases: Sequence[Case], target: Target, licence: str) -> SourceFile:
    """A new test file, which lowers and runs the cases of one primitive."""
    backend = BACKENDS[target.name]
    imports = _IMPORTS.format(
        public_module=backend.public_module, test_imports="from jax._src import test_util as jtu\n"
    )
    tests = _TESTS.format(
        title=stem.title().replace("_", ""), platform=platform_of(target), **_limits(cases)
    )
    file = SourceFile(f"tests/pallas/{backend.public_module}_{stem}_lowering_test.py")
    file.append(
        f'{licence}\n"""Tests the {backend.title} lowering of lax.{stem}_p."""\n\n'
        f"from absl.testing import absltest\nfrom absl.testing import parameterized\n{imports}"
    )
    file.append(lay_out(_kernels(cases, target) + tests))
    return file
