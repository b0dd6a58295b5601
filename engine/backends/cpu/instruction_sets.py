"""The instruction sets that the matmul micro-kernels are generated for, and the choice of one."""

import os
from functools import cache
from typing import Literal, NamedTuple

from llvmlite import binding

from engine.errors import InputError, suggestion

CAPABILITY = "ENTRENAR_CPU_CAPABILITY"


class InstructionSet(NamedTuple):
    """The vector registers of a kind of CPU, and its instruction for products of bytes."""

    name: str
    features: tuple[str, ...]  # that it needs, by LLVM's names
    lanes: int  # float32 values in a register
    registers: int
    byte_product: Literal["vpdpbusd", "vpmaddubsw"] | None = None

    @property
    def int8_levels(self) -> int:
        """The largest magnitude of an int8 weight. vpmaddubsw's sums saturate beyond 7 bits."""
        return 63 if self.byte_product == "vpmaddubsw" else 127


_AVX2 = ("avx2", "fma", "f16c")
_AVX512 = (*_AVX2, "avx512f", "avx512bw", "avx512dq", "avx512vl")
IS_X86 = binding.get_process_triple().startswith("x86")

INSTRUCTION_SETS = (  # the fastest first
    InstructionSet("avx512_vnni", (*_AVX512, "avx512vnni"), 16, 32, "vpdpbusd"),
    InstructionSet("avx512", _AVX512, 16, 32, "vpmaddubsw"),
    InstructionSet("avx2_vnni", (*_AVX2, "avxvnni"), 8, 16, "vpdpbusd"),
    InstructionSet("avx2", _AVX2, 8, 16, "vpmaddubsw"),
    InstructionSet("default", (), 4, 16 if IS_X86 else 32),
)


def supported() -> dict[str, InstructionSet]:
    """Return the instruction sets that this CPU can run, the fastest first."""
    features = binding.get_host_cpu_features()
    return {x.name: x for x in INSTRUCTION_SETS if all(map(features.get, x.features))}


@cache
def instruction_set() -> InstructionSet:
    """Return the instruction set that ENTRENAR_CPU_CAPABILITY names, or else the fastest."""
    available = supported()
    name = os.environ.get(CAPABILITY, "").lower() or next(iter(available))
    if name not in available:
        raise InputError(f"this CPU has no '{name}'; {suggestion(name, available)}", CAPABILITY)
    return available[name]
