"""JAX Pallas kernels that compute the right value or get a direct error."""

from . import _platforms, lowering  # noqa: F401
from .core import access as _access
from .core import autodiff as _autodiff  # noqa: F401
from .core import batching as _batching  # noqa: F401
from .core.access import load, store, swap
from .core.call import pallas_call
from .core.compat import Slice, broadcast_to, dslice, run_state
from .core.compat import dslice as ds
from .core.control import loop, run_scoped, when, with_scoped
from .core.errors import *
from .core.grid import num_programs, program_id
from .core.helpers import *
from .core.hints import debug_check, debug_print, delay, multiple_of
from .core.memory import HOST, MemoryRef, MemorySpace, semaphore
from .core.refs import pad_ref
from .core.settings import force_interpret
from .core.specs import *
from .core.sync import DeviceIdType, semaphore_read, semaphore_signal, semaphore_wait

ANY = MemorySpace.ANY
