"""Wraps a few lines of PTX into a kernel, and runs it on arrays."""

import numpy as np

from minipallas.triton.ptx import launch
from minipallas.triton.ptx.block import Dimensions
from minipallas.triton.ptx.memory import Memory

_KERNEL = """
.version 8.0
.target sm_90a
.address_size 64
.extern .shared .align 16 .b8 tile[];
{functions}
.visible .entry kernel(.param .u64 first, .param .u64 second)
{{
.reg .pred %p<4>; .reg .b16 %h<8>; .reg .b32 %r<40>; .reg .b64 %d<8>;
.reg .b32 %t, %block, %tile, %slot; .reg .b64 %inputs, %outputs, %in, %out;
mov.u32 %t, %tid.x; mov.u32 %block, %ctaid.x;
ld.param.u64 %inputs, [first]; mad.wide.u32 %in, %t, {in_bytes}, %inputs;
ld.param.u64 %outputs, [second]; mad.wide.u32 %out, %t, {out_bytes}, %outputs;
mov.u32 %tile, tile; mad.lo.u32 %slot, %t, 4, %tile;
{body}
ret;
}}
.file 1 "kernels.py"
"""


def run(body, x=None, out=None, *, threads=64, blocks=1, shared_bytes=1024, functions=""):
    """Returns `out` as the kernel leaves it. Each array has a row for each thread.

    `%t` is the thread's number and `%block` the block's. `%inputs` and `%outputs` point to the
    arrays, and `%in` and `%out` to the thread's rows. `%tile` points to shared memory, and `%slot`
    to the thread's word of it.
    """
    x = np.arange(threads, dtype=np.int32) if x is None else np.ascontiguousarray(x)
    out = np.zeros(len(x), np.int32) if out is None else out.copy()
    sizes = dict(in_bytes=x.nbytes // len(x), out_bytes=out.nbytes // len(x))
    memories = [
        Memory(name, array.reshape(-1).view(np.uint8), array is out, array.itemsize)
        for name, array in (("x", x), ("out", out))
    ]
    ptx = _KERNEL.format(body=body, functions=functions, **sizes)
    launch.run(ptx, Dimensions((blocks, 1, 1), len(x), shared_bytes), memories)
    return out


def apply(opcode, result_bits, *operands):
    """Runs one instruction on operands that are each a width and a list of bit patterns."""
    families = {16: "%h", 32: "%r", 64: "%d"}
    names = [f"{families[bits]}{n}" for n, (bits, _) in enumerate(operands, 1)]
    loads = [f"ld.global.b{operands[n][0]} {name}, [%in+{8 * n}];" for n, name in enumerate(names)]
    result = f"{families[result_bits]}0"
    body = f"""{" ".join(loads)}
        {opcode} {result}, {", ".join(names)};
        st.global.b{result_bits} [%out], {result};"""
    x = np.array([values for _, values in operands], np.uint64).T
    return run(body, x, np.zeros(len(x), np.uint64)).tolist()
