"""The compiler from a generated kernel to object code for an instruction set."""

from importlib import import_module

from llvmlite import binding

from engine.backends.cpu.instruction_sets import InstructionSet
from engine.backends.cpu.machine_code import target_machine


def object_code(name: str, generator: str, isa: InstructionSet, *settings: object) -> bytes:
    """Compile what `generator`, a `module.function` here, returns for the name and the settings."""
    source, _, function = generator.partition(".")
    text = getattr(import_module(f"{__package__}.{source}"), function)(name, isa, *settings)
    module, machine = binding.parse_assembly(text), target_machine(isa.features)
    module.verify()
    options = binding.create_pipeline_tuning_options(speed_level=1)
    options.loop_unrolling = options.loop_vectorization = options.slp_vectorization = False
    builder = binding.create_pass_builder(machine, options)
    builder.getModulePassManager().run(module, builder)
    return bytes(machine.emit_object(module))
