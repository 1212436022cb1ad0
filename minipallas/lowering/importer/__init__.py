"""From jaxprs to the IR. No other part of lowering knows what a jaxpr looks like."""

from . import control, keys, memory, prints, values  # noqa: F401  (they register their handlers)
from .kernel import import_kernel
from .walker import Importer, Traced, access_op, ir_op, trace

__all__ = ["Importer", "Traced", "access_op", "import_kernel", "ir_op", "trace"]
