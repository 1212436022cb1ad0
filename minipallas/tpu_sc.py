"""The SparseCore's part of the language, usually imported as `plsc`.

Its kernels run on the CPU. For a TPU they need `install()`, which hands them to upstream Pallas.
"""

from .core.language.deprecation import Unimplemented
from .core.language.refs import Indices
from .mosaic.chips import get_sparse_core_info
from .mosaic.language.sparse_core.accesses import (
    addupdate,
    addupdate_compressed,
    addupdate_scatter,
    load_expanded,
    load_gather,
    store_compressed,
    store_scatter,
)
from .mosaic.language.sparse_core.meshes import (
    ScalarSubcoreMesh,
    SparseCorePushStreamWarning,
    VectorSubcoreMesh,
    subcore_barrier,
)
from .mosaic.language.sparse_core.vectors import (
    PackFormat,
    all_reduce_ffs,
    all_reduce_population_count,
    bitcast,
    cummax,
    cumsum,
    pack,
    parallel_loop,
    scan_count,
    sort_key_val,
    unpack,
)

__all__ = [
    "Indices",
    "PackFormat",
    "ScalarSubcoreMesh",
    "SparseCorePushStreamWarning",
    "VectorSubcoreMesh",
    "addupdate",
    "addupdate_compressed",
    "addupdate_scatter",
    "all_reduce_ffs",
    "all_reduce_population_count",
    "bitcast",
    "cummax",
    "cumsum",
    "get_sparse_core_info",
    "load_expanded",
    "load_gather",
    "pack",
    "parallel_loop",
    "scan_count",
    "sort_key_val",
    "store_compressed",
    "store_scatter",
    "subcore_barrier",
    "unpack",
]

_USE_SHARED = "Exchange values through pltpu.VMEM_SHARED, or run the kernel on a TPU."
fetch_and_add = Unimplemented("plsc.fetch_and_add on the CPU", _USE_SHARED)
slice_subcore_vmem_from_shared = Unimplemented(
    "plsc.slice_subcore_vmem_from_shared on the CPU", _USE_SHARED
)
