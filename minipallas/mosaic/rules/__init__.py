"""The Mosaic target's rules, by op family. Importing a family adds it to the table.

Within an op, rules are tried in the order in which they are imported and written.
"""

# isort: off
from ..passes.int64 import rules as _int64  # noqa: F401
from . import elementwise, casts, movement, reductions, dots  # noqa: F401
from . import control, memory, sparing_stores, partial_access, copy_limits, sync, hints  # noqa: F401
from . import atomics, widening  # noqa: F401
