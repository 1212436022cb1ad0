"""The subprocess of `xla.py`: `python -m ... DESCRIPTOR`."""

from __future__ import annotations

import contextlib
import re
import resource
import sys
import tempfile
from multiprocessing.connection import Connection
from pathlib import Path

import jax

from ..payload import CustomCall
from .interface import Compiled
from .offline import COMPILER_OPTIONS, offline_gpu
from .xla import bind

# These also override what the user's XLA_FLAGS say about dumps.
_DUMPS = {"xla_dump_emitter_re": "ptx", "xla_dump_hlo_module_re": "", "xla_dump_hlo_as_text": True}


def compile_call(call: CustomCall, capability: int) -> Compiled:
    sharding = jax.sharding.SingleDeviceSharding(offline_gpu(capability))
    arguments = [jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding) for x in call.operands]
    lowered = jax.jit(lambda *arrays: bind(call, arrays), out_shardings=sharding).lower(*arguments)
    with tempfile.TemporaryDirectory() as folder:
        lowered.compile({**COMPILER_OPTIONS, **_DUMPS, "xla_dump_to": folder})
        modules, thunks = (
            [path.read_text(errors="replace") for path in Path(folder).glob(pattern)]
            for pattern in ("*.ptx", "*thunk_sequence.txt")
        )
    # XLA may add kernels of its own, to copy or pack operands.
    name = re.escape(call.payload.name)
    own = [text for text in modules if re.search(rf"\.entry {name}\(", text)]
    if not own and all(0 in result.shape for result in call.results):
        return Compiled("", 0, 0)
    launch = rf"[ =]{name}[ ,].*threads\D+(\d+).*(?:shared_memory: |shmem_bytes=)(\d+)"
    launches = re.findall(launch, "".join(thunks))
    if len(own) != 1 or len(launches) != 1:
        raise LookupError(f"it dumped {len(own)} kernels and {len(launches)} launches of that name")
    [ptx], [(threads, shared_bytes)] = own, launches
    return Compiled(ptx, int(threads), int(shared_bytes))


def serve(connection: Connection) -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    jax.config.update("jax_enable_x64", True)
    jax.config.update("jax_enable_compilation_cache", False)  # A hit would dump nothing.
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            request = connection.recv()
            try:
                answer: Compiled | str = compile_call(*request)
            except Exception as error:
                answer = str(error).strip() or type(error).__name__
            connection.send(answer)


if __name__ == "__main__":
    serve(Connection(int(sys.argv[1])))
