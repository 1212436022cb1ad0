"""Three of the CPU kernels as a user would write them in Numba, with threads on the outer loop."""

import numba
import numpy as np

parallel = numba.njit(parallel=True, fastmath=True)


@parallel
def stencil(x):
    out = np.empty((x.shape[0] - 2, x.shape[1] - 2), np.float32)
    for i in numba.prange(out.shape[0]):
        above, row, below = x[i], x[i + 1], x[i + 2]
        for j in range(out.shape[1]):
            out[i, j] = (
                above[j + 1] + below[j + 1] + row[j] + row[j + 2] - np.float32(4) * row[j + 1]
            )
    return out


@parallel
def recurrence(x):
    out = np.empty_like(x)
    for series in numba.prange(len(x)):
        state = np.zeros(x.shape[2], np.float32)
        for t in range(x.shape[1]):
            for j in range(len(state)):
                state[j] = np.float32(0.9) * state[j] + np.float32(0.1) * x[series, t, j]
                out[series, t, j] = state[j]
    return out


@parallel
def embedding_bag(ids, table):
    out = np.zeros((len(ids), table.shape[1]), np.float32)
    for bag in numba.prange(len(ids)):
        for row in ids[bag]:
            for j in range(table.shape[1]):
                out[bag, j] += table[row, j]
    return out
