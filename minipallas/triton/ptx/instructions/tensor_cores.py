"""Matrices that are spread over the registers of a warp: their loads, stores and products.

A warp holds a matrix in tiles of 8 rows. Lane `4 * row + quarter` has that quarter of a tile's row.
"""

from __future__ import annotations

import re

import numpy as np

from ..block import Block, undefined
from ..decoding import Instruction, Step, decodes
from ..memory import SHARED, WINDOW_BITS, Kind
from ..races import TENSOR_CORES, WARP
from ..syntax import members
from ..types import PRED, U32, U64, Type

_ROW_BYTES = 16  # Of a tile.
_WARP_GROUP = 4 * WARP


def _in_lanes(op: Instruction, tiles: np.ndarray, transposes: object) -> np.ndarray:
    """Turns tiles of the shape (warp, tile, 8, 8) into a row of registers for each thread."""
    tiles = tiles.swapaxes(2, 3) if transposes else tiles
    by_lane = np.ascontiguousarray(tiles).view(np.uint32).reshape(*tiles.shape[:2], WARP)
    return by_lane.swapaxes(1, 2).reshape(op.threads, -1)


def _in_tiles(registers: np.ndarray, transposes: object) -> np.ndarray:
    """The inverse of `_in_lanes`."""
    by_tile = registers.reshape(-1, WARP, registers.shape[1]).swapaxes(1, 2)
    tiles = np.ascontiguousarray(by_tile).view(np.uint16).reshape(*by_tile.shape[:2], 8, 8)
    return tiles.swapaxes(2, 3) if transposes else tiles


@decodes("ldmatrix.sync.aligned", "stmatrix.sync.aligned", company="warp")
def _move_tiles(op: Instruction) -> Step:
    """The first lanes of each warp give the address of one row each."""
    count, transposes = int(op.need("x1", "x2", "x4")[1:]), op.take("trans")
    op.need("m8n8"), op.need("b16")
    loads = op.opcode.startswith("ld")
    vector, place = op.operands if loads else reversed(op.operands)
    address = op.address(place, op.take("shared", "shared::cta"))
    givers = np.flatnonzero(np.arange(op.threads) % WARP < 8 * count)
    read, write = op.rows(vector, U32), op.row_destination(vector, U32) if loads else None

    def step(block: Block) -> None:
        chosen = slice(None) if block.mask is None else block.mask[givers]
        threads = givers[chosen]
        if write is None:
            rows = _in_tiles(read(block), transposes).reshape(-1, 8)[chosen]
            rows = np.ascontiguousarray(rows).view(np.uint8)
            block.store(op.statement, address(block)[threads], rows, threads)
            return
        rows = np.zeros((givers.size, _ROW_BYTES), np.uint8)
        rows[chosen] = block.load(op.statement, address(block)[threads], _ROW_BYTES, threads)
        write(block, _in_lanes(op, rows.view(np.uint16).reshape(-1, count, 8, 8), transposes))

    return step


@decodes("movmatrix.sync.aligned.m8n8.trans.b16", company="warp")
def _transpose_tile(op: Instruction) -> Step:
    return op.computing(lambda x: _in_lanes(op, _in_tiles(x[:, None], True), False)[:, 0], U32, U32)


def _assembled(elements: np.ndarray, rows: int, run: int) -> np.ndarray:
    """Each warp's matrix, from tiles that go down and then across, `run` elements to a lane."""
    tiles = elements.reshape(elements.shape[0] // WARP, 8, 4, -1, rows // 8, run)
    return tiles.transpose(0, 4, 1, 3, 2, 5).reshape(tiles.shape[0], rows, -1)


def _spread(matrices: np.ndarray) -> np.ndarray:
    """The inverse of `_assembled`, for accumulators."""
    warps, rows, _ = matrices.shape
    tiles = matrices.reshape(warps, rows // 8, 8, -1, 4, 2)
    return tiles.transpose(0, 2, 4, 3, 1, 5).reshape(warps * WARP, -1)


def _as_factor(x: np.ndarray, type_: Type) -> np.ndarray:
    """float64 holds every product exactly. TF32 ignores the low bits of a float32."""
    if type_.name == "tf32":
        x = (x.view(np.uint32) & 0xFFFFE000).view(np.float32)
    return x.astype(np.float64)


def _register_type(type_: Type) -> Type:
    return Type(type_.name, type_.dtype, max(32 // type_.bits, 1))


def _accumulated(total: np.ndarray, type_: Type, saturates: object) -> np.ndarray:
    if type_.is_float:
        return total.astype(type_.dtype)
    whole = np.clip(total, -(2**31), 2**31 - 1) if saturates else total
    return whole.astype(np.int64).astype(np.int32)


def _shape(op: Instruction) -> tuple[int, ...]:
    [shape] = op.take_like(r"m\d+n\d+k\d+")
    return tuple(map(int, re.findall(r"\d+", shape)))


@decodes("mma.sync.aligned", company="warp")
def _warp_product(op: Instruction) -> Step:
    (m, n, _), saturates = _shape(op), op.take("satfinite")
    op.need("row"), op.need("col")
    types = [_register_type(op.take_type()) for _ in range(4)]
    if m == 8 and types[1].name == "f16":
        raise op.gap()  # Each quarter of a warp has a product of its own.
    write = op.row_destination(op.operands[0], types[0])
    left, right, addend = map(op.rows, op.operands[1:], types[1:])

    def step(block: Block) -> None:
        a = _assembled(_as_factor(left(block), types[1]), m, types[1].count)
        b = _assembled(_as_factor(right(block), types[2]), n, types[2].count)
        total = _spread(a @ b.swapaxes(1, 2)) + addend(block).astype(np.float64)
        write(block, _accumulated(total, types[0], saturates))

    return step


def _row_addresses(descriptor: int, rows: int, depth: int, size: int, is_major: bool) -> np.ndarray:
    """Where each 16 bytes of a matrix are in shared memory, as its descriptor says.

    They run along its `depth`; or with `is_major`, along its `rows`. An element has `size` bytes.
    """
    start, leading, stride = (((descriptor >> shift) & 0x3FFF) << 4 for shift in (0, 16, 32))
    width = (_ROW_BYTES, 128, 64, 32)[descriptor >> 62]
    if width == _ROW_BYTES and is_major:
        leading, stride = stride, leading
    lines, length = (depth, rows) if is_major else (rows, depth)
    line, byte = np.ogrid[:lines, : length * size : _ROW_BYTES]
    plain = start + line // 8 * stride + line % 8 * width + byte // width * leading + byte % width
    return plain ^ ((plain >> 3) & (width - _ROW_BYTES))


def _shared_factor(
    op: Instruction,
    block: Block,
    descriptors: np.ndarray,
    shape: tuple[int, int],
    type_: Type,
    is_major: bool,
) -> np.ndarray:
    """The (rows, depth) matrix of each warp group, which it reads until its wait."""
    matrices = np.zeros((block.size // _WARP_GROUP, *shape))
    for group in np.unique(block.active // _WARP_GROUP):
        own = descriptors[group * _WARP_GROUP :][:_WARP_GROUP]
        if (own != own[0]).any():
            problem = f"the threads of a warp group give {op.statement} different matrices"
            raise undefined(problem, "Please report this kernel.", op.statement.location)
        if (int(own[0]) >> 49) & 7:
            raise op.gap("with a base offset")
        places = _row_addresses(int(own[0]), *shape, type_.dtype.itemsize, is_major)
        addresses = places.ravel() + (SHARED << WINDOW_BITS)
        by = np.full(addresses.size, TENSOR_CORES)
        [(access, _)] = block.accesses(op.statement, Kind.READ, addresses, _ROW_BYTES, by)
        block.record(access)
        block.products.start(access, np.full(by.size, group * _WARP_GROUP))
        lines = _as_factor(access.read().view(type_.dtype), type_).reshape(len(places), -1)
        matrices[group] = lines.T if is_major else lines
    return matrices


@decodes("wgmma.mma_async.sync.aligned", company="warpgroup")
def _warp_group_product(op: Instruction) -> Step:
    """Four warps have 16 rows each. The left factor is in registers or in shared memory."""
    (m, n, k), saturates = _shape(op), op.take("satfinite")
    result, left, right = (_register_type(op.take_type()) for _ in range(3))
    total, a, b, keeps, *rest = op.operands
    in_registers = len(members(a)) > 1
    numbers = [op.number(x) for x in rest]
    sign = -1 if numbers and numbers[0] != numbers[1] else 1
    is_major = [False, False, *map(bool, numbers[2:])][-2:]
    read_a = op.rows(a, left) if in_registers else op.source(a, U64)
    read_b, read_keeps = op.source(b, U64), op.source(keeps, PRED)
    read, write = op.rows(total, result), op.row_destination(total, result)

    def step(block: Block) -> None:
        if in_registers:
            x = _assembled(_as_factor(read_a(block), left), m // 4, left.count).reshape(-1, m, k)
        else:
            x = _shared_factor(op, block, read_a(block), (m, k), left, is_major[0])
        y = _shared_factor(op, block, read_b(block), (n, k), right, is_major[1])
        product = _spread((sign * x @ y.swapaxes(1, 2)).reshape(-1, m // 4, n))
        addend = np.where(read_keeps(block)[:, None], read(block).astype(np.float64), 0)
        write(block, _accumulated(product + addend, result, saturates))

    return step


@decodes("wgmma.fence.sync.aligned", company="warpgroup")
def _register_fence(op: Instruction) -> Step:
    return lambda block: None


@decodes("wgmma.commit_group.sync.aligned", company="warpgroup")
def _commit_products(op: Instruction) -> Step:
    return lambda block: block.products.commit()


@decodes("wgmma.wait_group.sync.aligned", company="warpgroup")
def _wait_for_products(op: Instruction) -> Step:
    newest = op.number(op.operands[0])
    return lambda block: block.products.wait(newest)
