"""What each TPU generation is made of, and which one a kernel is being built for."""

from __future__ import annotations

import dataclasses
import enum
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from ..core.compat import HOST_PLATFORM
from ..core.errors import ArgumentError, OutOfScopeError, UnsupportedKernelError
from ..core.settings import overriding_targets

LANES = 128
SUBLANES = 8
KIB = 1 << 10
MIB = 1 << 20


class ChipVersion(enum.Enum):
    """A model of TPU."""

    TPU_V2 = "v2"
    TPU_V3 = "v3"
    TPU_V4I = "v4i"
    TPU_V4 = "v4"
    TPU_V5E = "v5e"
    TPU_V5P = "v5p"
    TPU_V6E = "v6e"
    TPU_7 = "7"
    TPU_7X = "7x"
    TPU_8I = "8i"
    TPU_8T = "8t"

    def __str__(self) -> str:
        return self.value

    @property
    def num_physical_tensor_cores_per_chip(self) -> int:
        return _DATASHEETS[self.value].cores

    @property
    def supports_megacore(self) -> bool:
        """Whether the chip's two cores can act as one device."""
        return self.value in ("v4", "v5p")

    @property
    def is_lite(self) -> bool:
        return self.value in ("v4i", "v5e", "v6e")


DEFAULT_CHIP = ChipVersion.TPU_V5E


@dataclasses.dataclass(frozen=True, kw_only=True)
class SparseCoreInfo:
    """The SparseCores of a chip."""

    num_cores: int
    num_subcores: int
    num_lanes: int
    vmem_capacity_bytes: int
    dma_granule_size_bytes: int


@dataclasses.dataclass(frozen=True, kw_only=True)
class TpuInfo:
    """The sizes and speeds of one TensorCore. A rate of 0 means that the dtype is emulated.

    Attributes:
        chip_version, generation, num_cores: the chip, and how many of its cores are this device.
        num_lanes, num_sublanes: the columns and rows of a vector register.
        mxu_column_size, num_mxus, num_accumulators: the matrix units.
        vmem_capacity_bytes, smem_capacity_bytes, cmem_capacity_bytes, hbm_capacity_bytes: memories.
        mem_bw_bytes_per_second: that of HBM.
        bf16_ops_per_second, fp8_ops_per_second, int8_ops_per_second, int4_ops_per_second: peaks.
        sparse_core: its SparseCores, if it has any.
    """

    chip_version: ChipVersion
    generation: int
    num_cores: int
    # Vector registers and matrix units.
    num_lanes: int
    num_sublanes: int
    mxu_column_size: int
    num_mxus: int = 0
    num_accumulators: int = 0
    # Memories.
    vmem_capacity_bytes: int
    smem_capacity_bytes: int
    cmem_capacity_bytes: int
    hbm_capacity_bytes: int
    mem_bw_bytes_per_second: int
    # Peak matrix rates.
    bf16_ops_per_second: int
    fp8_ops_per_second: int
    int8_ops_per_second: int
    int4_ops_per_second: int
    sparse_core: SparseCoreInfo | None = None

    @property
    def is_lite(self) -> bool:
        return self.chip_version.is_lite

    @property
    def is_megacore(self) -> bool:
        """Whether two cores act as this one device."""
        return self.num_cores > 1

    @property
    def is_split_chip(self) -> bool:
        """Whether this device is one of several cores on its chip."""
        return self.num_cores < self.chip_version.num_physical_tensor_cores_per_chip

    def is_matmul_supported(self, lhs_dtype: DTypeLike, rhs_dtype: DTypeLike) -> bool:
        """Whether the matrix unit multiplies these dtypes without a cast."""
        lhs, rhs = jnp.dtype(lhs_dtype).name, jnp.dtype(rhs_dtype).name
        pairs = _DATASHEETS[self.chip_version.value].matmuls
        return any(lhs in left and rhs in right for left, right in pairs)

    def get_sublane_tiling(self, dtype: DTypeLike) -> int:
        """The rows in a tile of a large array of `dtype`, under XLA's default flags."""
        bits = jax.dtypes.itemsize_bits(dtype)
        if bits == 16 and self.generation < 7:
            return self.num_sublanes
        return self.num_sublanes * (32 // bits)


_Names = tuple[str, ...]
_WIDE: _Names = ("float32", "bfloat16")
_FP8_V5: _Names = ("float8_e5m2", "float8_e4m3b11fnuz")
_FP8: _Names = ("float8_e5m2", "float8_e4m3fn")
_INT8: _Names = ("int8", "uint8")
_INT4: _Names = ("int4", "uint4")
_MATMULS_V2 = ((("float32",), ("float32",)),)
_MATMULS_V4 = ((_WIDE, (*_WIDE, "int8")),)
_MATMULS_V5 = ((_WIDE + _FP8_V5, _WIDE + _FP8_V5), (_INT8, _INT8), (_INT4, _INT4))
_MATMULS_V7 = ((_WIDE, _WIDE), (_WIDE + _FP8, _FP8))
_MATMULS_8I = (*_MATMULS_V7, (_WIDE + _FP8, _INT4))
_MATMULS_8T = (*_MATMULS_V7, (_WIDE + _FP8, ("int4",)))


@dataclasses.dataclass(frozen=True)
class _Datasheet:
    """A chip's figures. VMEM and matrix units are per core; HBM, CMEM and rates per chip."""

    device_kinds: _Names
    cores: int
    mxus: int
    vmem_mib: int
    hbm: float
    bandwidth: float
    bf16: float
    matmuls: tuple[tuple[_Names, _Names], ...]
    int8: float = 0
    fp8: float = 0
    int4: float = 0
    cmem: float = 0
    accumulators: int = 0
    sublanes: int = SUBLANES
    # Cores, subcores, lanes, KiB of VMEM and bytes in a DMA granule.
    sparse: tuple[int, int, int, int, int] | None = None


# fmt: off
_GENERATION_7 = _Datasheet(
    ("TPU7",), 2, 2, 64, 206e9, 7.4e12, 2.31e15, _MATMULS_V7,
    fp8=4.6e15, accumulators=128, sparse=(2, 16, 16, 512, 32))
_DATASHEETS = {
    "v2": _Datasheet(("TPU v2",), 2, 1, 16, 16e9, 716e9, 46e12, _MATMULS_V2),
    "v3": _Datasheet(("TPU v3",), 2, 2, 16, 34.4e9, 825e9, 140e12, _MATMULS_V2),
    "v4i": _Datasheet(("TPU v4 lite",), 1, 4, 16, 8.59e9, 614e9, 137e12, _MATMULS_V4, cmem=134e6),
    "v4": _Datasheet(("TPU v4",), 2, 4, 16, 34.4e9, 1.23e12, 275e12, _MATMULS_V4, cmem=134e6),
    "v5e": _Datasheet(
        ("TPU v5 lite", "TPU v5e"), 1, 4, 128, 17.2e9, 820e9, 197e12, _MATMULS_V5,
        int8=394e12, int4=788e12),
    "v5p": _Datasheet(
        ("TPU v5", "TPU v5p"), 2, 4, 64, 103e9, 2.46e12, 459e12, _MATMULS_V5,
        int8=918e12, int4=1.84e15, sparse=(4, 16, 8, 512, 32)),
    "v6e": _Datasheet(
        ("TPU v6 lite", "TPU v6e"), 1, 2, 128, 34.4e9, 1.64e12, 920e12, _MATMULS_V5,
        int8=1.84e15, fp8=920e12, int4=3.68e15, sparse=(2, 16, 8, 256, 32)),
    "7": _GENERATION_7,
    "7x": dataclasses.replace(_GENERATION_7, device_kinds=("TPU7x",)),
    "8i": _Datasheet(
        ("TPU8i",), 2, 2, 192, 309e9, 8.6e12, 1.101e15, _MATMULS_8I,
        fp8=8.808e15, accumulators=256, sparse=(1, 4, 16, 512, 64)),
    "8t": _Datasheet(
        ("TPU8t",), 1, 2, 128, 231e9, 6.4e12, 0.9961e15, _MATMULS_8T,
        int8=0.9961e15, fp8=5.9769e15, int4=11.9538e15, accumulators=256, sublanes=16,
        sparse=(2, 16, 16, 256, 64)),
}
# fmt: on


def chip_of(device_kind: str) -> ChipVersion | None:
    """The chip that JAX calls `device_kind`, or None for any other device."""
    for name, sheet in _DATASHEETS.items():
        if device_kind in sheet.device_kinds:
            return ChipVersion(name)
    return None


def abstract_device(chip: ChipVersion) -> jax.sharding.AbstractDevice:
    """A device that, in an abstract mesh, makes kernels trace and lower for `chip`."""
    return jax.sharding.AbstractDevice(
        device_kind=_DATASHEETS[chip.value].device_kinds[0],
        num_cores=2 if chip.supports_megacore else 1,
        platform="tpu",
    )


def _current_device() -> Any:
    """The device of the abstract mesh in force, or else JAX's default device."""
    device = jax.sharding.get_abstract_mesh().abstract_device or jax.config.jax_default_device
    if device is None or isinstance(device, str):
        return jax.local_devices(backend=device)[0]
    return device


def is_tpu_device() -> bool:
    """Whether the abstract mesh in force, or else the default device, is a TPU."""
    return _is_tpu(_current_device())


def _is_tpu(device: Any) -> bool:
    return getattr(device, "platform", None) == "tpu" or device.device_kind.startswith("TPU")


def get_tpu_info() -> TpuInfo:
    """Describes the TPU being compiled for, or a v5e when there is none. It refuses unknown TPUs.

    To describe another chip with none attached, enter `jax.sharding.use_abstract_mesh` with a
    mesh whose abstract device names it. A target in `lowering.override` describes its own chip.
    """
    device = _current_device()
    chip = chip_of(device.device_kind)
    for target in overriding_targets("mosaic"):
        if chip in (None, target.chip):
            return target.info
    if chip is None and _is_tpu(device):
        kinds = ", ".join(f'"{x}"' for sheet in _DATASHEETS.values() for x in sheet.device_kinds)
        raise OutOfScopeError(
            feature=f'the TPU "{device.device_kind}", whose memories and units it does not know',
            remedy=f"The known device kinds are {kinds}. To treat this chip as one of those, "
            'enter `with pl.lowering.override(pl.get_target("v6e"))`, with that chip\'s name.',
        )
    if chip is None:
        return _describe(DEFAULT_CHIP, 1)
    return _describe(chip, getattr(device, "num_cores", None) or 1)


def get_sparse_core_info() -> SparseCoreInfo:
    """Describes the SparseCores of the TPU being compiled for. A plain CPU has those of a 7x."""
    info, device = get_tpu_info(), _current_device()
    if info.sparse_core is None and device.platform == HOST_PLATFORM:
        info = get_tpu_info_for_chip(ChipVersion("7x"), 1)
    if info.sparse_core is None:
        raise UnsupportedKernelError(
            target=device.device_kind,
            kernel="that asks for its SparseCores",
            reason="it has none",
            remedy="Use a TPU v5p, v6e or 7x.",
        )
    return info.sparse_core


def get_tpu_info_for_chip(
    chip_version: ChipVersion, num_tensor_cores_per_logical_device: int
) -> TpuInfo:
    """Describes a TensorCore of `chip_version`. Only megacore chips may have two per device.

    Args:
        chip_version: a `ChipVersion`.
        num_tensor_cores_per_logical_device: 1 or 2.
    """
    function = "get_tpu_info_for_chip"
    if not isinstance(chip_version, ChipVersion):
        problem = f"must be a pltpu.ChipVersion, not {chip_version!r}"
        raise ArgumentError(function=function, argument="chip_version", problem=problem)
    cores = num_tensor_cores_per_logical_device
    if cores != 1 and not (cores == 2 and chip_version.supports_megacore):
        allowed = "1 or 2" if chip_version.supports_megacore else "1"
        raise ArgumentError(
            function=function,
            argument="num_tensor_cores_per_logical_device",
            problem=f"must be {allowed} on TPU {chip_version}, not {cores!r}",
        )
    return _describe(chip_version, cores)


def _describe(chip: ChipVersion, num_cores: int) -> TpuInfo:
    sheet = _DATASHEETS[chip.value]
    generation = int(chip.value.removeprefix("v")[0])

    def per_core(amount: float) -> int:
        return int(amount // sheet.cores)

    return TpuInfo(
        chip_version=chip,
        generation=generation,
        num_cores=num_cores,
        num_lanes=LANES,
        num_sublanes=sheet.sublanes,
        mxu_column_size=256 if generation >= 6 else 128,
        num_mxus=sheet.mxus,
        num_accumulators=sheet.accumulators,
        vmem_capacity_bytes=sheet.vmem_mib * MIB,
        smem_capacity_bytes=MIB if generation >= 4 else 16 * KIB,
        cmem_capacity_bytes=per_core(sheet.cmem),
        hbm_capacity_bytes=per_core(sheet.hbm),
        mem_bw_bytes_per_second=per_core(sheet.bandwidth),
        bf16_ops_per_second=per_core(sheet.bf16),
        fp8_ops_per_second=per_core(sheet.fp8),
        int8_ops_per_second=per_core(sheet.int8),
        int4_ops_per_second=per_core(sheet.int4),
        sparse_core=_describe_sparse_core(*sheet.sparse) if sheet.sparse else None,
    )


def _describe_sparse_core(
    cores: int, subcores: int, lanes: int, vmem_kib: int, granule: int
) -> SparseCoreInfo:
    return SparseCoreInfo(
        num_cores=cores,
        num_subcores=subcores,
        num_lanes=lanes,
        vmem_capacity_bytes=vmem_kib * KIB,
        dma_granule_size_bytes=granule,
    )
