"""Compiles LLVM IR with llvmlite, and loads the result into this process."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

from .machines import Machine

_library_numbers = itertools.count()


@functools.cache
def _llvm() -> Any:
    from llvmlite import binding

    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    return binding


@functools.cache
def _linker() -> Any:
    return _llvm().create_lljit_compiler(use_jit_link=True, suppress_errors=True)


@functools.cache
def _code_generator(machine: Machine, level: int) -> Any:
    target = _llvm().Target.from_triple(machine.triple)
    return target.create_target_machine(machine.cpu, machine.features, level, "pic", "small")


def compile_ir(text: str, machine: Machine, optimise: bool = True) -> bytes:
    """An object file. The IR is vectorised and hoisted already, so few passes are run."""
    llvm, generator = _llvm(), _code_generator(machine, 2 if optimise else 0)
    with llvm.create_context() as context, llvm.parse_assembly(text, context) as module:
        module.triple, module.data_layout = machine.triple, str(generator.target_data)
        module.verify()
        if optimise:
            options = llvm.create_pipeline_tuning_options()
            with llvm.create_new_module_pass_manager() as passes:
                passes.add_sroa_pass()
                passes.add_instruction_combine_pass()
                passes.add_simplify_cfg_pass()
                with llvm.create_pass_builder(generator, options) as builder:
                    passes.run(module, builder)
        return generator.emit_object(module)


def link(image: bytes, exports: Sequence[str], imports: Mapping[str, int] | None = None) -> Any:
    """Gives the address of each export by its name. The code is freed with the result."""
    library = _llvm().JITLibraryBuilder().add_object_img(image).add_current_process()
    for name in exports:
        library.export_symbol(name)
    for name, address in (imports or {}).items():
        library.import_symbol(name, address)
    return library.link(_linker(), f"minipallas{next(_library_numbers)}")
