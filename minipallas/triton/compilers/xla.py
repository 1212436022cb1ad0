"""XLA's own Triton call, which carries the IR. XLA compiles it with the rest of the program."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

import jax

from ...core import compat, subprocesses
from ...core.errors import CompilerError
from ...core.subprocesses import Failures
from ...lowering.custom_calls import aliases_of, array_types, custom_calls
from ..bindings import ir
from ..dialect import attribute
from ..hardware import Gpu
from ..payload import CustomCall, Payload
from .interface import Compiled, Compiler, Request
from .server import Server

_OLDEST_CAPABILITY = 80
# XLA's code or its complaint, for each recent call and compute capability.
_ANSWERS: dict[tuple[CustomCall, int], Compiled | str] = {}
_MOST_ANSWERS = 64
SERVER = Server(["-m", f"{__package__}.xla_server"])


def has_cuda_plugin() -> bool:
    return subprocesses.has_compiler("jax_cuda13_plugin", "jax_cuda12_plugin")


class XlaCall(Compiler):
    label = "XLA"
    call_target = "__gpu$xla.gpu.triton"
    rounds_to_tf32 = True

    @property
    def takes_one_cache_policy(self) -> bool:
        return jax.__version_info__ >= (0, 12)

    def serves(self, gpu: Gpu) -> bool:
        return gpu.is_rocm or gpu.capability >= _OLDEST_CAPABILITY

    def is_installed(self, gpu: Gpu) -> bool:
        return not gpu.is_rocm and has_cuda_plugin()

    def missing(self, gpu: Gpu, failures: Failures) -> CompilerError:
        if not gpu.is_rocm:
            return failures.missing("gpu-compiler")
        remedy = "Set MINIPALLAS_GPU_COMPILER=triton, for a compiler that needs none."
        return failures.other("is XLA's, which cannot run without the GPU", remedy)

    def compile(self, request: Request) -> Compiled:
        failures = request.failures
        if not self.is_installed(request.gpu):
            raise self.missing(request.gpu, failures)
        question = request.call, request.gpu.capability
        if (answer := _ANSWERS.get(question)) is None:
            if len(_ANSWERS) >= _MOST_ANSWERS:
                _ANSWERS.clear()
            answer = _ANSWERS[question] = SERVER.ask(question, failures, request.timeout)[0]
        if isinstance(answer, Compiled):
            return answer
        if sizes := re.search(r"Shared memory.*requested (\d+), available: (\d+)", answer):
            raise request.lacks_shared_memory(*map(int, sizes.groups()))
        raise request.refused(answer)

    def launch(self, request: Request, arrays: Sequence[Any]) -> list[Any]:
        return bind(request.call, arrays)


def bind(call: CustomCall, arrays: Sequence[Any]) -> list[Any]:
    payload = call.payload
    config: dict[str, Any] = {"name": payload.name, "ir": payload.text, "debug": False}
    config |= {f"grid_{axis}": size for axis, size in zip("xyz", payload.grid, strict=True)}
    config |= {"num_warps": payload.num_warps, "num_stages": payload.num_stages}
    if call.metadata is not None:
        config["serialized_metadata"] = call.metadata_text
    return call.bind(
        arrays, XlaCall.call_target, lambda: {key: attribute(x) for key, x in config.items()}
    )


def calls_in(text: str) -> list[CustomCall]:
    """The calls of Triton kernels in a StableHLO module."""
    with compat.new_mlir_context():
        module = ir.Module.parse(text)
        return [read_call(op) for name, op in custom_calls(module) if "triton" in name]


def read_call(op: Any) -> CustomCall:
    """Reads back the custom call that `bind` has made."""
    key = "mhlo.backend_config" if "mhlo.backend_config" in op.attributes else "backend_config"
    payload = payload_in(ir.DictAttr(op.attributes[key]))
    types = array_types(op.operands), array_types(op.results)
    has_effect = "has_side_effect" in op.attributes and op.attributes["has_side_effect"].value
    return CustomCall(payload, *types, tuple(aliases_of(op).items()), has_effect)


def payload_in(config: ir.DictAttr) -> Payload:

    def number(key: str) -> int:
        return ir.IntegerAttr(config[key]).value

    return Payload(
        name=ir.StringAttr(config["name"]).value,
        text=ir.StringAttr(config["ir"]).value,
        grid=tuple(number(f"grid_{axis}") for axis in "xyz"),
        num_warps=number("num_warps"),
        num_stages=number("num_stages"),
    )
