"""`check`: every problem that each target has with a function's kernels, with no hardware."""

from __future__ import annotations

import contextlib
import dataclasses
import hashlib
import textwrap
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Sharding

from ...core import compat
from ...core.calls.foreign import UpstreamKernel, is_upstreams_call, upstream_kernel_of
from ...core.calls.launch import OBSERVERS, Launch, Observer
from ...core.dtypes import is_key
from ...core.errors import MinipallasError, ToolError
from ...core.location import Location, definition, kernel_name
from ...lowering.calls import branches_for, launch_of
from ...lowering.failures import reporting_failures
from ...lowering.ir import Kernel
from ...lowering.overrides import override
from ...lowering.pipeline import Pipeline
from ...lowering.target import Target
from ...transforms.sharding.partitioning import gather_refusal
from ..running.disguise import as_chip
from ..text import table
from .shortfall import unwritten_part
from .targets import chosen_targets, default_names, device_scope, named_targets, platform_of

Targets = str | Target | Iterable[str | Target] | None


@dataclasses.dataclass(frozen=True)
class Result:
    """What one target makes of one kernel.

    Attributes:
        target: the target's name as it was asked for; `chip` is what errors call it.
        schedule: on the CPU, which grid axes run together, and why the others are not. On a GPU,
            which axes run in order, and why, if any do.
        compiled: whether a compiler built the kernel; None if none was run.
        path: on the CPU, whether the kernel becomes native code or goes through XLA, and why.
        warning: that the grid leaves a part of a result unwritten; or on a GPU, that few programs
            remain, so the kernel will be slow.
        unchecked: why some code was not seen as this target, or that upstream Pallas lowers the
            kernel. Such a result is not `ok`.
    """

    kernel: str
    location: Location | None
    target: str
    chip: str
    problems: tuple[MinipallasError, ...] = ()
    schedule: str | None = None
    compiled: bool | None = None
    path: str | None = None
    warning: str | None = None
    unchecked: str | None = None

    @property
    def ok(self) -> bool:
        return not self.problems and self.unchecked is None

    def to_json(self) -> dict[str, Any]:
        return {
            "kernel": self.kernel,
            **place_json(self.location),
            "target": self.target,
            "chip": self.chip,
            "ok": self.ok,
            "compiled": self.compiled,
            "schedule": self.schedule,
            "path": self.path,
            "warning": self.warning,
            "unchecked": self.unchecked,
            "problems": [problem_json(problem) for problem in self.problems],
        }


@dataclasses.dataclass(frozen=True)
class Report:
    """A `Result` for each kernel and target. It is true if all are ok, and prints well."""

    results: tuple[Result, ...]

    @property
    def problems(self) -> list[MinipallasError]:
        """An error for each fault."""
        found: dict[str, MinipallasError] = {}
        for problem in (x for result in self.results for x in result.problems):
            found.setdefault(_fault(problem), problem)
        return list(found.values())

    @property
    def ok(self) -> bool:
        return all(result.ok for result in self.results)

    def __bool__(self) -> bool:
        return self.ok

    def __getitem__(self, target: str) -> Report:
        """The part of the report that is about one target."""
        results = tuple(result for result in self.results if result.target == target)
        if not results:
            raise KeyError(target)
        return Report(results)

    def to_json(self) -> dict[str, Any]:
        return {"ok": self.ok, "results": [result.to_json() for result in self.results]}

    def __str__(self) -> str:
        problems = self.problems
        numbers = {_fault(problem): number for number, problem in enumerate(problems, 1)}
        rows = []
        for result in self.results:
            verdict = "compiled" if result.compiled else "ok"
            if result.problems:
                verdict = "refused: " + ", ".join(
                    {f"[{numbers[_fault(x)]}]": 0 for x in result.problems}
                )
            elif result.unchecked:
                verdict = f"not checked: {result.unchecked}"
            elif result.schedule:
                verdict += f" ({'; '.join(filter(None, [result.schedule, result.path]))})"
            place = result.location and result.location.file_and_line
            rows.append([result.kernel, place or "", result.chip.removeprefix("the "), verdict])
        details = [
            f"[{number}] {type(x).__name__}: {textwrap.indent(str(x), '    ').lstrip()}"
            for number, x in enumerate(problems, 1)
        ]
        details += [
            f"Warning: {x.kernel} on {x.chip}: {x.warning}" for x in self.results if x.warning
        ]
        return "\n\n".join([table(["kernel", "called at", "target", "result"], rows), *details])

    __repr__ = __str__


def _fault(problem: MinipallasError) -> str:
    """A key for a problem, under which a block that is wrong for several operands is one fault."""
    fields = {name: x for name, x in problem.fields.items() if name != "operand"}
    return repr((type(problem), fields, problem.remedy, problem.location))


def place_json(location: Location | None) -> dict[str, Any]:
    return {"file": location and location.file, "line": location and location.line}


def problem_json(problem: MinipallasError) -> dict[str, Any]:
    return {
        "error": type(problem).__name__,
        "message": problem.summary,
        **place_json(problem.location),
        "remedy": problem.remedy,
        "fields": {name: str(value) for name, value in problem.fields.items()},
    }


def check(
    fn: Callable[..., Any],
    *args: Any,
    targets: Targets = None,
    compile: bool = False,
    timeout: float = 120.0,
    **kwargs: Any,
) -> Report:
    """Reports every problem with the kernels that `fn(*args, **kwargs)` calls. Nothing runs.

    Args:
        fn: a function that calls kernels, such as the result of `pallas_call`.
        args: arrays, or `jax.ShapeDtypeStruct`s. Anything else is passed as it is.
        targets: names such as "cpu", "tpu", "triton", "v6e" and "sm80". By default the CPU and
            each backend that a kernel's `compiler_params` allow.
        compile: also run the vendors' compilers, each in a subprocess.
        timeout: the seconds that one of those may take.
    """
    results: list[Result] = []
    has_kernels = False
    for name, target in chosen_targets(targets or default_names()).items():
        try:
            with tracing_for(target):
                traced, arrays = trace_function(fn, args, kwargs)
                launches = launches_in(traced, arrays, platform_of(target))
        except ToolError:
            raise
        except MinipallasError as problem:
            results.append(Result(kernel_name(fn), definition(fn), name, target.label, (problem,)))
            continue
        has_kernels |= bool(launches)
        results += [
            check_launch(launch, name, target, timeout if compile else None)
            for launch in launches
            if targets or name in default_names(launch)
        ]
        upstreams = upstream_kernels(traced, platform_of(target))
        results += (upstreams_result(kernel, name, target) for kernel in upstreams)
    if not results and not has_kernels:
        raise no_kernels(kernel_name(fn))
    return Report(tuple(results))


@contextlib.contextmanager
def tracing_for(target: Target) -> Iterator[None]:
    """The scope in which code sees `target` as its chip."""
    is_derived = target.is_chip and not any(target is x for x in named_targets().values())
    # `device_scope` would hide the mesh of a `jax.set_mesh`, so where it can the CPU poses.
    posing = (
        as_chip(target) if jax.default_backend() == compat.HOST_PLATFORM else device_scope(target)
    )
    with posing, override(target) if is_derived else contextlib.nullcontext():
        yield


def check_launch(launch: Launch, name: str, target: Target, timeout: float | None) -> Result:
    """What `target` makes of one launch. With a `timeout`, the launch is also compiled."""
    if upstreams := handed_over(launch, target):
        return upstreams_result(upstreams, name, target)
    pipeline = Pipeline(launch, target, collect=True)
    kernel = pipeline.run()
    problems, compiled = list(pipeline.problems), None
    if (unshared := gather_refusal(launch, target)) is not None:
        problems.append(unshared)
    if kernel is not None and _has_the_users_code(pipeline):
        try:
            _emit(pipeline, kernel)
        except MinipallasError as problem:
            problems.append(problem)
    if kernel is not None and not problems and timeout is not None and target.is_chip:
        from .compilers import compile_module
        from .modules import Module

        try:
            module = Module.of(launch, target)
            compile_module(
                module, target, mesh=launch.mesh, timeout=timeout, location=launch.location
            )
        except MinipallasError as problem:
            pipeline.improve_remedy(problem)
            problems.append(problem)
        compiled = not problems
    return Result(
        launch.name,
        launch.location,
        name,
        pipeline.chip,
        tuple(problems),
        None if kernel is None else pipeline.target.schedule(kernel),
        compiled,
        None if kernel is None else pipeline.target.path,
        None if kernel is None else _warning(pipeline, kernel),
    )


def handed_over(launch: Launch, target: Target) -> UpstreamKernel | None:
    """The kernel of a launch that `target` leaves to upstream Pallas."""
    if launch.upstream_backend and launch.compiler_params.backend == target.name:
        return UpstreamKernel(launch.name, launch.location, launch.upstream_backend)
    return None


def upstream_kernels(traced: Any, platform: str | None) -> list[UpstreamKernel]:
    """The calls of upstream Pallas that a traced function makes on a platform."""

    def within(jaxpr: Any, outer: Location | None) -> Iterator[UpstreamKernel]:
        for eqn in jaxpr.eqns:
            if is_upstreams_call(eqn):
                yield upstream_kernel_of(eqn, compat.user_location(eqn) or outer)
            for inner in _inner_jaxprs(eqn, platform):
                yield from within(inner, compat.user_location(eqn) or outer)

    return list(dict.fromkeys(within(compat.open_jaxpr(traced.jaxpr)[0], None)))


def upstreams_result(kernel: UpstreamKernel, name: str, target: Target) -> Result:
    return Result(kernel.name, kernel.location, name, target.label, unchecked=kernel.why_unseen)


def _warning(pipeline: Pipeline, kernel: Kernel) -> str | None:
    # A derivative's outputs are not the user's.
    gap = None if pipeline.launch.order else unwritten_part(pipeline.stages["import"])
    found = [gap and f"{gap}, so that part is undefined", pipeline.target.warning(kernel)]
    if (gather := pipeline.launch.gather) is not None:
        found.append(f"it gathers an operand, as {gather.reason}")
    return "; and ".join(filter(None, found)) or None


def _emit(pipeline: Pipeline, kernel: Kernel) -> None:
    from .modules import Module

    with reporting_failures(pipeline.launch, pipeline.chip), compat.lowering_scope(True):
        if not pipeline.target.is_plain_jax:
            pipeline.target.emit(kernel)
        elif not pipeline.launch.mesh:
            Module.of(pipeline.launch, pipeline.target)


def _has_the_users_code(pipeline: Pipeline) -> bool:
    """Whether emitting may fail although the passes did not: for their emitters, or their cells."""
    rules = pipeline.rules_used.intersection(pipeline.overlay.rules)
    return not pipeline.target.matrix.compiled or any(x and x.kind == "native" for x in rules)


class Signature:
    """The arguments of a call, split into its arrays and all the rest, among which are its refs."""

    def __init__(self, args: Sequence[Any], kwargs: Any = None) -> None:
        self._leaves, self._tree = jax.tree.flatten((tuple(args), dict(kwargs or {})))
        self.arrays = list(filter(_is_array, self._leaves))
        self.refs = [leaf for leaf in self._leaves if isinstance(leaf, jax.Ref)]

    def _with(self, arrays: Iterable[Any]) -> Any:
        given = iter(arrays)
        return self._tree.unflatten([next(given) if _is_array(x) else x for x in self._leaves])

    def parts(self) -> list[Any]:
        """The arguments' structure and then their leaves, with each array as its type's text."""
        return [self._tree, *map(_part, self._leaves)]

    def of_arrays(self, fn: Callable[..., Any]) -> Callable[..., list[Any]]:
        """`fn` as a function from the arrays alone to those of its result."""

        def flat(*arrays: Any) -> list[Any]:
            args, kwargs = self._with(arrays)
            return [x for x in jax.tree.leaves(fn(*args, **kwargs)) if isinstance(x, jax.Array)]

        return flat


def _part(leaf: Any) -> Any:
    if isinstance(leaf, jax.Ref):
        return f"a ref of {leaf.dtype}{list(leaf.shape)}"
    return f"{leaf.dtype}{list(leaf.shape)}" if _is_array(leaf) else leaf


def _is_array(value: Any) -> bool:
    kinds = jax.Array, np.ndarray, np.generic, jax.ShapeDtypeStruct
    return isinstance(value, kinds) and not isinstance(value, jax.Ref)


def trace_function(
    fn: Callable[..., Any], args: Sequence[Any], kwargs: Any
) -> tuple[Any, list[Any]]:
    """JAX's trace of a call, and the arrays that it takes."""
    signature = Signature(args, kwargs)
    return jax.jit(signature.of_arrays(fn)).trace(*signature.arrays), signature.arrays


def no_kernels(function: str) -> ToolError:
    return ToolError(
        subject=function,
        problem="it calls no kernel of minipallas",
        remedy="Pass a function that calls pallas_call. For upstream's imports, use install().",
    )


def launches_of(fn: Callable[..., Any], args: Sequence[Any], kwargs: Any = None) -> list[Launch]:
    """The calls in `fn`, after any transformations that it applies to them."""
    if not (launches := launches_in(*trace_function(fn, args, kwargs), None)):
        raise no_kernels(kernel_name(fn))
    return launches


def launches_in(traced: Any, arrays: Sequence[Any], platform: str | None) -> list[Launch]:
    """With a `platform`, what `lax.platform_dependent` has for other platforms is left out."""
    jaxpr, constants = compat.open_jaxpr(traced.jaxpr)
    params = [x for eqn in _equations(jaxpr) for x in eqn.params.values()]
    launches = list(filter(None, map(launch_of, _equations(jaxpr, platform))))
    # A constant's devices are the program's only under `jax.set_mesh`.
    held = () if jax.sharding.get_abstract_mesh().empty else constants
    if any(map(_spans_devices, [*arrays, *held, *params])):
        elsewhere = {id(x.jaxpr) for x in map(launch_of, _equations(jaxpr)) if x}
        elsewhere -= {id(x.jaxpr) for x in launches}
        shares = [x for x in _shares_in(traced) if id(x.cut_from or x.jaxpr) not in elsewhere]
        # Lowering skips dead calls, and those in another platform's branch.
        lowered = {id(x.cut_from or x.jaxpr) for x in shares}
        launches = [*shares, *(x for x in launches if id(x.jaxpr) not in lowered)]
    return distinct(launches)


def _spans_devices(value: Any) -> bool:
    """Whether `value` is a sharding over several devices, or an array or tuple with one."""
    if isinstance(value, tuple):
        return any(map(_spans_devices, value))
    sharding = value if isinstance(value, Sharding) else getattr(value, "sharding", None)
    if isinstance(sharding, jax.NamedSharding) and sharding.mesh.are_all_axes_manual:
        return False
    return isinstance(sharding, Sharding) and sharding.num_devices > 1


def _shares_in(traced: Any) -> list[Launch]:
    """What each device runs of each call, which is decided only when the program is lowered."""
    launches = []

    class Collector(Observer):
        def lowering(self, launch: Launch, refusal: MinipallasError | None) -> bool:
            launches.append(launch)
            return True

    OBSERVERS.append(collector := Collector())
    try:
        with warnings.catch_warnings(action="ignore"):
            traced.lower(lowering_platforms=(compat.HOST_PLATFORM,))
    finally:
        OBSERVERS.remove(collector)
    return launches


def _equations(jaxpr: Any, platform: str | None = None) -> Iterable[Any]:
    for eqn in jaxpr.eqns:
        yield eqn
        for each in _inner_jaxprs(eqn, platform):
            yield from _equations(each, platform)


def _inner_jaxprs(eqn: Any, platform: str | None) -> Iterable[Any]:
    if is_upstreams_call(eqn):
        return ()
    chosen = None if platform is None else branches_for(platform, eqn)
    return compat.jaxprs_in_params(eqn.params) if chosen is None else chosen


def distinct(launches: Iterable[Launch]) -> list[Launch]:
    """The launches, without the repeats of a call that a loop or a second trace gives."""
    return list({identity(launch): launch for launch in launches}.values())


def identity(launch: Launch) -> Any:
    """Equal for two calls only if they are at one line, and differ in nothing but their names."""

    def fields(record: Any, *but: str) -> dict[str, Any]:
        return {
            x.name: getattr(record, x.name) for x in dataclasses.fields(record) if x.name not in but
        }

    operands = [fields(x, "name", "origin", "location") for x in (*launch.inputs, *launch.outputs)]
    inner = (x for eqn in launch.equations() for x in eqn.params.values())
    held = [x for each in inner for x in getattr(each, "consts", None) or ()]
    constants = [_digest(x) if _is_array(x) else x for x in (*launch.constants, *held)]
    rest = fields(
        launch, "inputs", "outputs", "constants", "location", "mode", "debug", "backend_settings"
    )
    return launch.location, repr((operands, constants, rest))


def _digest(array: Any) -> bytes:
    data = compat.key_data(array) if is_key(array.dtype) else array
    return hashlib.sha256(np.asarray(data).tobytes()).digest()
