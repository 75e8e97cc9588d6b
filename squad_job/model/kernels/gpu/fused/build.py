"""Translates the kernels' source to Triton's IR, which names no device, and writes it to `ir.json.gz`.

`make gpu-kernels` runs it. XLA has a Triton compiler of its own, which takes the IR from there.
"""

import gzip
import inspect
import json
from typing import Any

from triton._C.libtriton import ir, passes
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend

from squad_job.model.kernels.gpu.fused.source import attention, norm
from squad_job.model.kernels.gpu.fused.variants import IR_FILE, Variant, all_variants

_TARGET = GPUTarget("cuda", 80, 32)
_TYPES = {"Floats": "*fp32", "Words": "*u32", "Int": "i32", "Word": "u32", "Float": "fp32", "tl.constexpr": "constexpr"}


def source_of(variant: Variant) -> Any:
    return (vars(attention) | vars(norm))[variant.kernel]


def argument_types(variant: Variant) -> dict[str, str]:
    """Returns Triton's name for the type of each of the kernel's arguments."""
    types = _TYPES | {"Activations": f"*{variant.precision}", "Residual": f"*{variant.residual}"}
    return {name: types[each.annotation] for name, each in inspect.signature(source_of(variant).fn).parameters.items()}


def translated(variant: Variant) -> str:
    types = argument_types(variant)
    sizes = dict(zip(list(types)[-2:], (variant.rows, variant.columns), strict=True))
    backend, context = make_backend(_TARGET), ir.context()
    options = backend.parse_options({"sanitize_overflow": False})
    ir.load_dialects(context)
    backend.load_dialects(context)
    module = ASTSource(source_of(variant), types, sizes).make_ir(
        _TARGET, options, backend.get_codegen_implementation(options), backend.get_module_map(), context
    )
    manager = ir.pass_manager(context)
    for add in (passes.common.add_inliner, passes.common.add_canonicalizer, passes.common.add_cse):
        add(manager)
    passes.common.add_symbol_dce(manager)
    manager.run(module, "translating")
    return module.str_nodebug()


def translated_all() -> dict[str, str]:
    return {variant.name: translated(variant) for variant in all_variants()}


if __name__ == "__main__":
    IR_FILE.write_bytes(gzip.compress(json.dumps(translated_all(), indent=0).encode(), mtime=0))
