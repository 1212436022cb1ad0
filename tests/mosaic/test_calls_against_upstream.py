"""For the shared kernels, our custom call equals upstream's but for the differences listed here."""

import json
import re

import pytest

import minipallas as pl
from minipallas import tpu as pltpu
from minipallas.mosaic import payload
from minipallas.mosaic.bindings import ir, new_context
from tests.mosaic import kernels
from tests.mosaic.custom_calls import custom_call_of

# Fields that may differ for any kernel.
EVERYWHERE = {
    "module.sym_name": "The function is `main`, which no index map's name can clash with. The "
    "module and the call carry the kernel's name.",
    "config.debug_locations": "Upstream moves locations into a table. Ours stay on their ops.",
}
# Kernels, the fields that do differ for each of them, and why.
DIFFERENCES = [
    (
        "operand_held_in_hbm result_held_in_hbm local_copy_on_each_device",
        "kernel_name",
        "A function without a name is `lambda` here, and `_lambda_` there.",
    ),
    (
        "shift_after_a_barrier ring_all_gather",
        "has_side_effect",
        "If XLA dropped the call on one device, its peers would wait for ever.",
    ),
    (
        "element_windows",
        "operand_types module.windows.0.window_kind",
        "libtpu lacks low padding, so the array itself is padded.",
    ),
    (
        "overhanging_element_windows",
        "module.windows.0.window_kind module.windows.1.window_kind",
        "Without high padding, libtpu does not cut the last window off at the array's end.",
    ),
    (
        "written_input_in_hbm",
        "output_operand_aliases result_types result_layouts module.arguments.2",
        "An alias to a spare output keeps the write away from the caller's array.",
    ),
    (
        "written_input_in_vmem",
        "config.input_memory_space_colors",
        "If XLA put the array in VMEM, the block would be the caller's array.",
    ),
]


def flattened(value, path=""):
    if not isinstance(value, dict):
        return {path: value}
    parts = (flattened(inner, f"{path}.{key}".lstrip(".")) for key, inner in value.items())
    return {key: leaf for part in parts for key, leaf in part.items()}


def module_fields(config):
    """The signature and attributes of the kernel's function, and the precision of its dots."""
    with new_context(), ir.Location.unknown():
        module = payload.decode(config)
        [main] = [op for op in module.body if "tpu.core_type" in op.attributes]
        fields = {name: str(main.attributes[name]) for name in main.attributes}
        del fields["function_type"]
        fields["arguments"] = dict(
            enumerate(str(x.type) for x in main.regions[0].blocks[0].arguments)
        )
        if fields.pop("window_params", None):
            windows = enumerate(main.attributes["window_params"])
            fields["windows"] = {i: {x.name: str(x.attr) for x in window} for i, window in windows}
        return fields | {"precisions": re.findall(r"contract_precision<(\w+)>", str(module))}


def fields_of(call):
    call = dict(call)
    text = call.pop("backend_config")
    config = json.loads(text)
    own = config.pop("custom_call_config")
    del own["body"]
    frontend = dict(call.pop("mhlo.frontend_attributes", {}))
    metadata = json.loads(frontend.pop("kernel_metadata", "{}"))
    parts = {"config": config | own, "module": module_fields(text), "metadata": metadata}
    return flattened(call | frontend | parts)


@pytest.mark.parametrize("name", kernels.ALL_CASES)
def test_every_difference_has_a_reason(name, upstream_calls):
    ours, theirs = fields_of(custom_call_of(name, pl, pltpu)), fields_of(upstream_calls[name][0])
    differing = {x for x in ours | theirs if ours.get(x) != theirs.get(x)} - EVERYWHERE.keys()
    listed = [fields for names, fields, _ in DIFFERENCES if name in names.split()]
    values = {field: (ours.get(field), theirs.get(field)) for field in differing}
    assert differing == set(" ".join(listed).split()), values
