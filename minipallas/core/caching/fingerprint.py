"""Decides whether two traced calls compile to the same program.

A fingerprint is a flat tuple of tokens. Each value gives its type, then its length if it has parts,
then those parts, so that no two structures give the same tokens.
"""

from __future__ import annotations

import dataclasses
import enum
import struct
import types
from collections.abc import Hashable, Iterable, Mapping
from typing import Any

import jax
import numpy as np

from .. import compat, settings
from ..calls.launch import Launch
from ..dtypes import is_key
from ..location import is_user_file

# A compiled program holds its constants, so this also bounds what reuse keeps alive.
CONSTANT_BYTES_LIMIT = 128 * 1024

_LIBRARIES = ("jax.", __name__.removesuffix("core.caching.fingerprint"))
# Immutable things whose own equality, within one type, is exact.
_ATOMS = (
    *(type(None), str, bytes, type, enum.Enum, np.dtype),
    *(jax.sharding.Sharding, jax.sharding.Mesh, jax.sharding.AbstractMesh, jax.P),
    *compat.INTERNAL_ATOMS,
)


class _IncomparableError(Exception):
    """A call holds something that may change, or that a cache must not keep alive."""


def fingerprint(jaxpr: Any, *trees: Any) -> Hashable | None:
    """Equal only for jaxprs that compile alike under the present settings; None if unknown.

    `trees` are those of its arguments and results. The rules of `custom_jvp` and `custom_vjp`
    functions are left out, as compiling never reads them, so this says nothing about derivatives.
    """
    writer = _Writer()
    try:
        writer.write((jaxpr, *trees))
    except (_IncomparableError, RecursionError):
        return None
    return compat.jit_settings(), *writer.tokens


class _Writer:
    def __init__(self) -> None:
        self.tokens: list[Any] = []
        self._jaxprs: dict[int, int] = {}
        self._constant_bytes = 0
        self._in_kernel = False

    def write(self, value: Any) -> None:
        self.tokens.append(type(value))
        if type(value) in (int, bool) or isinstance(value, _ATOMS):
            self.tokens.append(value)
        elif isinstance(value, tuple | list):
            self._write_all(value)
        elif isinstance(value, np.ndarray | np.generic | jax.Array):
            self._write_array(value)
        elif isinstance(value, int | float | complex):
            bits = value if isinstance(value, int) else struct.pack("dd", value.real, value.imag)
            self.tokens += [getattr(value, "dtype", None), bits]
        elif isinstance(value, compat.JAXPR_TYPES):
            self._write_jaxpr(value)
        elif isinstance(value, compat.AbstractRef):
            self._write_all([value.inner_aval, value.memory_space, value.kind])
        elif isinstance(value, jax.tree_util.PyTreeDef):
            self._write_all([value.node_data(), *value.children()])
        elif isinstance(value, Mapping):
            self._write_all(value.items())
        elif isinstance(value, set | frozenset):
            self._write_all(sorted(value, key=repr))
        elif value is settings.rule_overlay.value:
            pass  # It is among jit's settings.
        elif _is_library_function(value):
            self.tokens.append(value)
        else:
            self._write_record(value)

    def _write_all(self, values: Iterable[Any]) -> None:
        parts = list(values)
        self.tokens.append(len(parts))
        for part in parts:
            self.write(part)

    def _write_record(self, value: Any) -> None:
        if dataclasses.is_dataclass(value) and type(value).__module__.startswith(_LIBRARIES):
            outside = self._in_kernel
            self._in_kernel |= isinstance(value, Launch)
            self._write_all(getattr(value, field.name) for field in dataclasses.fields(value))
            self._in_kernel = outside
        elif compat.is_flat_tree(value):
            self.write(vars(value))
        else:
            raise _IncomparableError

    def _write_array(self, array: Any) -> None:
        if isinstance(array, compat.Tracer | jax.Ref):
            raise _IncomparableError
        data = compat.key_data(array) if is_key(array.dtype) else array
        self._constant_bytes += data.nbytes
        if self._constant_bytes > CONSTANT_BYTES_LIMIT or data.dtype == object:
            raise _IncomparableError
        weak_type = getattr(array, "weak_type", False)
        self.tokens += [array.dtype, array.shape, weak_type, np.asarray(data).tobytes()]

    def _write_jaxpr(self, closed: Any) -> None:
        # A jaxpr that is used many times, as that of a jitted helper is, is written once.
        self.tokens.append(self._jaxprs.get(id(closed)))
        if id(closed) in self._jaxprs:
            return
        self._jaxprs[id(closed)] = len(self._jaxprs)
        jaxpr, constants = compat.open_jaxpr(closed)
        numbers: dict[Any, int] = {}

        def write_atoms(atoms: list[Any]) -> None:
            self.tokens.append(len(atoms))
            for atom in atoms:
                if isinstance(atom, compat.Literal):
                    self._write_all([atom.aval, atom.val])
                elif atom in numbers:
                    self.tokens.append(("variable", numbers[atom]))
                else:
                    numbers[atom] = len(numbers)
                    self.write(atom.aval)

        self._write_all(constants)
        write_atoms([*jaxpr.constvars, *jaxpr.invars])
        self.tokens += [compat.is_user_function(jaxpr), len(jaxpr.eqns)]
        for eqn in jaxpr.eqns:
            # No error names the line that runs a call, so it may be run from anywhere.
            location = compat.user_location(eqn) if self._in_kernel else None
            self.tokens += [eqn.primitive, eqn.ctx, location, str(eqn.source_info.name_stack)]
            rules = compat.derivative_rules(eqn)
            self.write({name: x for name, x in eqn.params.items() if name not in rules})
            write_atoms(eqn.invars)
            write_atoms(eqn.outvars)
        write_atoms(jaxpr.outvars)


def _is_library_function(value: Any) -> bool:
    """Whether `value` is a function such as `lax.add`, which sees nothing of the user's."""
    return (
        isinstance(value, types.FunctionType)
        and "<locals>" not in value.__code__.co_qualname
        and not is_user_file(value.__code__.co_filename)
    )
