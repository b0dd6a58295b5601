"""This machine's peak for float32 matmuls: all cores, on multiply-adds that touch no memory.

python -m tests.benchmarks.matmul_peak
"""

import ctypes
import timeit
from concurrent.futures import ThreadPoolExecutor

from llvmlite import binding

from engine.backends.cpu.instruction_sets import instruction_set
from engine.backends.cpu.machine_code import target_machine
from engine.backends.cpu.microkernels.builder import FLOAT, POINTER, Builder, Variable, vector
from engine.host.resources import worker_count

STEPS = 2_000_000


def peak_flops():
    isa, code, workers = instruction_set(), Builder("peak", 1), worker_count()
    address, count = code.arguments[0].convert("inttoptr", POINTER), isa.registers * 3 // 4
    factor = address.load(FLOAT, isa.lanes)
    sums = [Variable(code.value(float(i), vector(FLOAT, isa.lanes))) for i in range(count)]
    for _ in code.range(0, STEPS):
        for total in sums:
            total.value = code.multiply_add(factor, factor, total.value)
    address.store(sum((total.value for total in sums), factor))
    module, machine = binding.parse_assembly(code.finish()), target_machine(isa.features)
    builder = binding.create_pass_builder(machine, binding.create_pipeline_tuning_options(1))
    builder.getModulePassManager().run(module, builder)
    linker = binding.create_mcjit_compiler(module, machine)
    linker.finalize_object()
    function = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(linker.get_function_address("peak"))

    def best_seconds(_):
        return min(
            timeit.repeat(lambda: function((ctypes.c_float * isa.lanes)()), number=1, repeat=200)
        )

    with ThreadPoolExecutor(workers) as threads:
        return sum(
            2 * isa.lanes * count * STEPS / x for x in threads.map(best_seconds, range(workers))
        )


if __name__ == "__main__":
    print(f"{peak_flops() / 1e9:.0f} GFLOP/s")
