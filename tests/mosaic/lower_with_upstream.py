"""Writes the custom call that upstream Pallas gives each shared kernel. Run as a subprocess."""

import pickle
import sys
import warnings

from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from tests.mosaic import kernels
from tests.mosaic.custom_calls import custom_call_of


def lower_all():
    for name in kernels.ALL_CASES:
        case = kernels.ALL_CASES[name](pl, pltpu)
        aliases = case.options.get("input_output_aliases", {})
        yield name, (custom_call_of(name, pl, pltpu), case.operands, case.expected, aliases)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    with open(sys.argv[1], "wb") as file:
        pickle.dump(dict(lower_all()), file)
