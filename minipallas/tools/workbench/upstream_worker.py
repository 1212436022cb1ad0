"""The subprocess of `upstream.Upstream.run`: `python upstream_worker.py JOB`, with JOB in JSON.

It exists to compare with upstream Pallas, and is the one file that imports it. It runs a script
with `minipallas` meaning upstream, and appends a line of JSON for each call and device.
"""

from __future__ import annotations

import contextlib
import copy
import importlib
import importlib.util
import inspect
import json
import os
import runpy
import sys
import types
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp

text_of = runpy.run_path(str(Path(__file__).with_name("upstream_ir.py")))["text_of"]


def _types(arrays: Any) -> list[Any]:
    return [[list(x.shape), str(x.dtype)] for x in jax.tree.leaves(arrays)]


class _Absent(types.ModuleType):
    """Stands for a backend that this JAX has dropped, so that a script can still import it."""

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"jax {jax.__version__} has no {self.__name__}, and so no {name}")


class Recorder:
    """Stands in for `pallas_call`."""

    def __init__(self, job: dict[str, Any]) -> None:
        self._job = job
        self._pl, self._plt = sys.modules["minipallas"], sys.modules["minipallas.triton"]
        self._original = self._pl.pallas_call
        self._seen: set[str] = set()

    def __call__(self, kernel: Any, out_shape: Any, **options: Any) -> Callable[..., Any]:
        frame = sys._getframe(1)
        place = [os.path.realpath(frame.f_code.co_filename), frame.f_lineno]
        name = options.get("name") or getattr(getattr(kernel, "func", kernel), "__name__", "")
        options = {**options, "interpret": False, "debug": False}

        def call(*args: Any) -> Any:
            for label, device in self._job["devices"].items():
                entry = self._lower(kernel, out_shape, options, args, device)
                self._write({"place": place, "name": name, "target": label, **entry})
            try:
                return self._original(kernel, out_shape, **{**options, "interpret": True})(*args)
            except Exception:  # The script goes on with zeros, to show its later kernels.
                return jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), out_shape)

        return call

    def _write(self, entry: dict[str, Any]) -> None:
        line = json.dumps(entry)
        if line not in self._seen:
            self._seen.add(line)
            with open(self._job["answer"], "a", encoding="utf-8") as answer:
                answer.write(line + "\n")

    def _lower(
        self, kernel: Any, out_shape: Any, options: dict[str, Any], args: Any, device: Any
    ) -> dict[str, Any]:
        """Lowers a call to a module that takes the grid's dynamic bounds and then the arrays."""
        spec = options.get("grid_spec")
        grid = options.get("grid", ()) if spec is None else spec.grid
        sizes, grid_tree = jax.tree.flatten(grid)
        dynamic = [isinstance(size, jax.core.Tracer) for size in sizes]
        arrays, tree = jax.tree.flatten(args)
        inputs = [jax.ShapeDtypeStruct((), jnp.int32)] * sum(dynamic)
        inputs += [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in map(jax.typeof, arrays)]
        if device["platform"] != "tpu" and options.get("compiler_params") is None:
            options = {**options, "compiler_params": self._plt.CompilerParams()}

        def flat(*values: Any) -> list[Any]:
            given = iter(values)
            own = grid_tree.unflatten([next(given) if d else s for s, d in zip(sizes, dynamic)])
            changes = {"grid": own} if spec is None else {"grid_spec": copy.copy(spec)}
            if spec is not None:
                changes["grid_spec"].grid = own
            call = self._original(kernel, out_shape, **{**options, **changes})
            return jax.tree.leaves(call(*tree.unflatten(given)))

        try:
            with _device_scope(device):
                traced = jax.jit(flat, keep_unused=True).trace(*inputs)
                text = text_of(traced.lower(lowering_platforms=(device["platform"],)))
        except Exception as error:
            return {"inputs": _types(inputs), "refusal": f"{type(error).__name__}: {error}"}
        return {"inputs": _types(inputs), "outputs": _types(traced.out_info), "text": text}


@contextlib.contextmanager
def _device_scope(device: dict[str, Any]) -> Iterator[None]:
    chip = jax.sharding.AbstractDevice(device["kind"], device["cores"], device["platform"])
    outer = jax.sharding.get_abstract_mesh()
    mesh = jax.sharding.AbstractMesh(
        outer.axis_sizes, outer.axis_names, outer.axis_types, abstract_device=chip
    )
    with jax.sharding.use_abstract_mesh(mesh):
        yield


def main(job: dict[str, Any]) -> None:
    for suffix in ("", ".tpu", ".triton"):
        name = f"jax.experimental.pallas{suffix}"
        module = importlib.import_module(name) if importlib.util.find_spec(name) else _Absent(name)
        sys.modules[f"minipallas{suffix}"] = sys.modules[name] = module
    sys.modules["minipallas"].pallas_call = Recorder(job)  # type: ignore[attr-defined]
    sys.argv = [job["path"], *job["arguments"]]
    sys.path.insert(0, os.path.dirname(os.path.realpath(job["path"])))
    if job["function"]:
        function = runpy.run_path(job["path"])[job["function"]]
        with contextlib.suppress(TypeError):
            inspect.signature(function).bind()
            function()
            return
    runpy.run_path(job["path"], run_name="__main__")


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
