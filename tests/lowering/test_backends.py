"""A backend that is defined here gets `interpret=`, `check` and `profile` by describing itself."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import minipallas as pl
from minipallas import lowering
from minipallas.core import settings
from minipallas.lowering import backends
from minipallas.lowering.table import TABLE
from minipallas.lowering.vendor import DeviceModel, PeakRates, Toolchain
from tests.helpers import elementwise, ramp

X = ramp(8, 128)
EMITTERS = {
    "constant": lambda memory, op: op.params["value"],
    "load": lambda memory, op, ref: memory[ref],
    "store": lambda memory, op, ref, value: memory.update({ref: value}),
    "add": lambda memory, op, x, y: x + y,
    "mul": lambda memory, op, x, y: x * y,
}


class ToyCompiler(Toolchain):
    def is_installed(self):
        return True

    def missing(self, failures):
        return failures.missing("toy")

    def compile(self, job, count):
        return job.module.text.count("stablehlo.multiply") if count else None


@dataclasses.dataclass(frozen=True, eq=False)
class Toy(lowering.Target):
    """Runs kernels with no grid, which load and store whole refs."""

    compiler: Toolchain | None = None
    launched: list = dataclasses.field(default_factory=list)

    def device(self):
        return jax.sharding.AbstractDevice("Toy One", num_cores=1, platform="toy")

    def toolchain(self):
        return self.compiler

    def rates(self, kernel):
        return PeakRates({"bfloat16": 1e12}, vector=1e12, bandwidth=1e6)

    def launch(self, kernel, arrays, simulate):
        self.launched.append(kernel.name)
        memory, values = {x.ref: array for x, array in zip(kernel.operands, arrays)}, {}
        for op in kernel.body.ops:
            result = op.rule.action.emit(memory, op, *(values.get(x, x) for x in op.operands))
            values.update(zip(op.results, [result]))
        return [memory[output.ref] for output in kernel.outputs]


@pytest.fixture
def toy(monkeypatch):
    target = Toy("toy", "the toy", lowering.CapabilityMatrix(None, {}), ToyCompiler())

    def claim(launch, platform):
        return target if launch.mode == "toy" else None

    backend = backends.Backend(
        ("toy",),
        (),
        claim,
        lambda: {"toy": target},
        modes=("toy",),
        default="toy",
        canonical_name=lambda name: name.removeprefix("my-"),
        models={"toy9": DeviceModel("toys", "toys", "Toy 9", core_count=9)},
    )
    monkeypatch.setattr(TABLE, "_rules", dict(TABLE._rules))
    backends.register(backend)
    TABLE.add(*(lowering.native(op, emit, "toy") for op, emit in EMITTERS.items()))
    yield target
    backends.BACKENDS.remove(backend)
    settings.SIMULATORS.remove("toy")


@pytest.fixture(scope="module", autouse=True)
def other_backends():
    """Their rules are loaded before the table is copied, so that they outlast a test."""
    pl.get_target("cpu")


def square_and_add(x):
    return x * x + x


def test_its_mode_runs_a_kernel(toy):
    call = elementwise(square_and_add, interpret="toy")
    np.testing.assert_array_equal(call(X), square_and_add(X))
    assert len(toy.launched) == 1


def test_its_mode_can_be_forced_and_is_offered(toy):
    with pl.force_interpret("toy"):
        np.testing.assert_array_equal(elementwise(jnp.square)(X), X * X)  # By a shared expansion.
    assert toy.launched and "toy" in settings.mode_words()
    with pytest.raises(pl.ArgumentError, match='"ptx", "toy" or'):
        elementwise(jnp.square, interpret="top")(X)


def test_its_own_spelling_names_its_target(toy):
    assert pl.get_target("my-toy") is toy


def test_the_cpu_can_pose_as_one_of_its_models(toy):
    with pl.as_chip("toy9"):
        device = jax.devices("toys")[0]
        assert (device.device_kind, device.core_count) == ("Toy 9", 9)


def test_its_mode_is_unknown_until_it_is_registered():
    with pytest.raises(pl.ArgumentError, match="no interpret mode"):
        elementwise(jnp.square, interpret="toy")(X)


def test_check_asks_it_by_default(toy):
    report = pl.check(elementwise(square_and_add), X)
    assert report.ok
    assert [result.target for result in report.results] == ["cpu", "tpu", "triton", "toy"]
    [problem] = pl.check(elementwise(jnp.maximum), X, X).problems
    assert isinstance(problem, pl.UnsupportedOpError) and problem.target == "the toy"


def test_code_sees_its_device_under_check(toy):
    kinds = []

    def function(x):
        kinds.append(jax.devices()[0].device_kind)
        return elementwise(square_and_add)(x)

    pl.check(function, X, targets="toy")
    assert kinds == ["Toy One"]


def test_profile_uses_its_rates(toy):
    [profile] = pl.profile(elementwise(square_and_add), X, target="toy")
    assert (profile.chip, profile.flops, profile.bound) == ("the toy", 2 * X.size, "memory")
    assert profile.seconds == pytest.approx(2 * X.nbytes / 1e6)


def test_the_tools_run_its_compiler(toy):
    call = elementwise(lambda x: x * x * x)
    assert pl.check(call, X, targets="toy", compile=True).results[0].compiled
    [profile] = pl.profile(call, X, target="toy", compile=True)
    assert profile.compiled == {"instructions": 2}
    assert toy.launched


def test_compiling_with_no_compiler_is_an_error(toy):
    bare = dataclasses.replace(toy, compiler=None)
    [problem] = pl.check(elementwise(square_and_add), X, targets=bare, compile=True).problems
    assert isinstance(problem, pl.CompilerError) and "not known to its backend" in str(problem)
