"""What the scripts that print tables share."""

import statistics
import time

import jax


def milliseconds(fn, *args, rounds=41, pick=statistics.median):
    times = []
    deadline = time.perf_counter() + 2
    while len(times) < rounds and (len(times) < 3 or time.perf_counter() < deadline):
        start = time.perf_counter()
        jax.block_until_ready(fn(*args))
        times.append(1000 * (time.perf_counter() - start))
    return pick(times)


def text(number):
    return "" if number is None else f"{float(f'{number:.2g}'):,g}"
