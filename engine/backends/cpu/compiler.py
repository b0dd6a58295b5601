"""The compiler from Python functions to object code that runs without Numba."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

import numba
from llvmlite import binding

from engine.backends.cpu.machine_code import target_machine

Function = TypeVar("Function", bound=Callable[..., Any])

# Sums may be reordered, so that they vectorize. NaN and infinity keep their meaning.
OPTIONS = {"fastmath": {"reassoc", "contract", "nsz"}, "error_model": "numpy"}


def kernel(function: Function) -> Function:
    """Mark a function as the body of a `native.NativeKernel`."""
    return cast(Function, numba.njit(inline="always")(function))


def helper(function: Function) -> Function:
    """Mark a function as callable from kernels."""
    compiler = numba.njit(
        no_cpython_wrapper=True, no_cfunc_wrapper=True, forceinline=True, **OPTIONS
    )
    return cast(Function, compiler(function))


def subroutine(function: Function) -> Function:
    """Mark a function as callable from kernels, and compiled once however often it is called."""
    compiler = numba.njit(no_cpython_wrapper=True, no_cfunc_wrapper=True, **OPTIONS)
    return cast(Function, compiler(function))


def object_code(name: str, imports: str, statements: Sequence[str], ordered_sums: bool) -> bytes:
    """Compile a kernel with these statements to an object file whose only symbol is `name`."""
    body = "".join(f"    {line}\n" for line in ["words = int64_at(arguments, 0)", *statements])
    namespace: dict[str, Any] = {"__name__": __name__}
    exec(
        f"from engine.backends.cpu.intrinsics import *\n{imports}\n"
        f"def entry(arguments, start, stop, worker):\n{body}",
        namespace,
    )
    signature = "void(int64, int64, int64, int64)"
    options = OPTIONS | ({"fastmath": {"contract"}} if ordered_sums else {})
    function = numba.cfunc(signature, forceinline=True, **options)(namespace["entry"])
    module, machine = binding.parse_assembly(function.inspect_llvm()), target_machine()
    for value in (*module.functions, *module.global_variables):
        if value.name == function.native_name:
            value.name = name
        elif not value.is_declaration:
            value.linkage = "internal"
    builder = binding.create_pass_builder(machine, binding.create_pipeline_tuning_options())
    passes = binding.create_new_module_pass_manager()
    passes.add_global_dead_code_eliminate_pass()
    passes.run(module, builder)
    if needed := [x.name for x in module.functions if x.name.startswith(("numba_", "NRT_"))]:
        raise TypeError(f"a kernel may not raise or allocate, and this one calls {needed[0]}")
    return bytes(machine.emit_object(module))
