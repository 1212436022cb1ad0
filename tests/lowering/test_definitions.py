"""The definitions of ops, held against the parameters that this version of JAX binds."""

import ast
import collections
import functools
import sys
from pathlib import Path

import pytest

from minipallas.core.compat import Primitive
from minipallas.lowering.importer.walker import _HANDLERS
from minipallas.lowering.ir import DEFINITIONS
from minipallas.lowering.ir.ops import SHARDING_PARAMS

pytestmark = pytest.mark.quick

# For each primitive that has a handler in the importer: the parameters that the handler reads
# (itself, or in the result's type), and those that cannot change a value in a kernel.
HANDLED = {
    "get swap addupdate": ("tree", ""),
    "axis_index": ("axis_name", ""),
    "broadcast_in_dim": ("shape broadcast_dimensions", ""),
    "broadcast_to": ("shape", ""),
    "squeeze": ("dimensions", ""),
    "dynamic_slice": ("slice_sizes", ""),
    "empty empty2": ("shape dtype", "memory_space"),
    "cond": ("branches branches_platforms", ""),
    "while": ("cond_jaxpr cond_nconsts body_jaxpr body_nconsts", ""),
    "scan": ("jaxpr length reverse unroll num_consts num_carry ft_in", "ft_out"),
    "jit": (
        "jaxpr",
        """name inline keep_unused donated_invars compiler_options_kvs ctx_mesh in_layouts
        out_layouts in_shardings out_shardings""",
    ),
    "closed_call eval_jaxpr xla_metadata_call": (
        "jaxpr call_jaxpr",
        "subfuns xla_metadata ad_metadata",
    ),
    "remat2": ("jaxpr", "differentiated policy prevent_cse"),
    "custom_jvp_call custom_vjp_call": ("call_jaxpr", "subfuns symbolic_zeros out_trees"),
    "custom_vmap_call": ("call", "rule in_tree out_tree"),
    "custom_linear_solve": ("const_lengths jaxprs", ""),
    "new_ref empty_ref": ("ty memory_space kind", "pin"),
    "run_state": ("jaxpr is_initialized", "which_linear"),
    "debug_print": (
        "fmt in_tree static_args",
        "has_placeholders logging_record np_printoptions ordered partitioned",
    ),
    "check": ("err_tree", "debug"),
    "random_seed random_wrap": ("impl", ""),
    "random_split random_bits raw_bits": ("shape bit_width num_streams order", ""),
    "name": ("", "name"),
    "device_put": ("", "devices srcs copy_semantics"),
    "pvary": ("", "axes"),
    "reshard": ("", "dst_sharding concrete_mesh reduction_order"),
    "sharding_constraint": ("", "layout context_mesh unconstrained_dims"),
    "with_memory_space_constraint": ("", "memory_space"),
    "xla_metadata_value": ("", "xla_metadata_kvs"),
}


@functools.cache
def bound_parameters():
    """For each of our names, the keywords in JAX's calls of that primitive's `bind`."""
    found = collections.defaultdict(set)
    for name, module in list(sys.modules.items()):
        if (
            name.startswith("jax._src.")
            and "pallas" not in name
            and str(module.__file__).endswith(".py")
        ):
            for primitive, keywords in binds_in(module):
                if primitive.name in DEFINITIONS or primitive.name in _HANDLERS:
                    found[primitive.name] |= keywords
    return found


def binds_in(module):
    source = Path(module.__file__).read_text(encoding="utf-8")
    tree = ast.parse(source if ".bind(" in source else "")
    functions = {node.name: node for node in tree.body if isinstance(node, ast.FunctionDef)}
    for statement in tree.body:
        for call in ast.walk(statement):
            if isinstance(call, ast.Call) and getattr(call.func, "attr", "") == "bind":
                primitive = resolved(call.func.value, module)
                if isinstance(primitive, Primitive):
                    yield primitive, set(keywords_of(call, statement, functions))


def resolved(node, module):
    if isinstance(node, ast.Attribute):
        return getattr(resolved(node.value, module), node.attr, None)
    return vars(module).get(getattr(node, "id", None))


def keywords_of(call, statement, functions):
    """An optional one is passed with `**`, in a dict that is made nearby or by a helper."""
    for keyword in call.keywords:
        if keyword.arg:
            yield keyword.arg
            continue
        helper = getattr(getattr(keyword.value, "func", None), "id", None)
        for node in ast.walk(functions.get(helper, statement)):
            if isinstance(node, ast.Dict):
                yield from (key.value for key in node.keys if isinstance(key, ast.Constant))


def known_parameters(name):
    if name in _HANDLERS:
        lists = [" ".join(both) for names, both in HANDLED.items() if name in names.split()]
        return {*" ".join(lists).split(), *SHARDING_PARAMS}
    definition = DEFINITIONS[name]
    return {*definition.params, *definition.notes, *definition.fixed}


def test_every_parameter_of_jaxs_is_accounted_for():
    bound = bound_parameters()
    assert len(bound) > 120 and "precision" in bound["dot_general"]
    unknown = {name: found - known_parameters(name) for name, found in bound.items()}
    assert not {name: found for name, found in unknown.items() if found}


def test_jax_gives_every_parameter_that_a_rule_must_honour():
    for name, found in bound_parameters().items():
        if name not in _HANDLERS:
            assert DEFINITIONS[name].params <= found, name


def test_a_parameter_is_of_one_kind():
    for name, op in DEFINITIONS.items():
        kinds = [*op.params, *op.notes, *op.fixed]
        assert len(kinds) == len(set(kinds)), name
