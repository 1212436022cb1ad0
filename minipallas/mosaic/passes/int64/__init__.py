"""int64 and uint64 as pairs of 32-bit words, for `CompilerParams(emulate_int64=True)`.

A first legalisation brings a kernel down to the 64-bit ops in `rules`. `split_words` replaces
those with 32-bit ones, and each 64-bit buffer with two, and a second legalisation follows.
"""

from .rules import widened_matrix
from .splitting import join_results, split_arrays, split_words

__all__ = ["join_results", "split_arrays", "split_words", "widened_matrix"]
