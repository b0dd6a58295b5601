"""Compiles the CPU kernels of a few programs for another machine, and prints them as JSON.

The arguments are LLVM's triple and CPU. It must be a process of its own, as LLVM is made to report
that machine as this one. Nothing is linked or run.
"""

import json
import sys
from functools import cache
from importlib import import_module

import numpy as np
from llvmlite import binding


def pretend(triple, processor):
    """Returns a dict that gets the source, the assembly and the object file of each kernel."""
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    binding.get_process_triple = lambda: triple
    binding.get_host_cpu_name = lambda: processor
    binding.get_host_cpu_features = binding.FeatureMap
    binding.ExecutionEngine.finalize_object = lambda engine: None  # Numba links what it compiles
    binding.ExecutionEngine.get_function_address = lambda engine, name: 1
    from engine.backends.cpu import machine_code, pool

    kernels, emit, listings = {}, binding.TargetMachine.emit_object, []

    def emit_both(machine, module):
        listings.append(machine.emit_assembly(module.clone()))
        return emit(machine, module)

    @cache
    def compiled(compiler, *source):
        code = import_module(f"engine.backends.cpu.{compiler}").object_code("kernel", *source)
        kernels[repr(source)] = {"assembly": listings[-1], "object": code.hex()}
        return 1

    binding.TargetMachine.emit_object, machine_code._linked = emit_both, compiled
    pool.CommandList.__call__ = lambda commands: pool._worker_pool()
    return kernels


def compile_programs():
    from engine import ops
    from engine.backends.cpu import machine_code
    from engine.backends.cpu.backend import CpuBackend
    from engine.backends.cpu.gemm_variants import Variant
    from engine.graph import dtypes
    from tests.support.programs import run

    for dtype in (dtypes.float32, dtypes.bfloat16, dtypes.float16, dtypes.uint8):
        variant = Variant(b_dtype=dtype, reads_in_place=dtype == dtypes.uint8)
        machine_code.generated_address("gemm.kernel", variant)
    machine_code.generated_address("int8.quantize")
    halves = np.ones((8, 64), np.float16)
    run(CpuBackend(), lambda x, weight: [ops.rms_norm(x, [64], weight)], halves, halves[0])


if __name__ == "__main__":
    found = pretend(*sys.argv[1:])
    compile_programs()
    print(json.dumps(found))
