"""Kernels as object files, cached on disk and linked into this process.

Numba has a cache of its own, but starting Numba to read it takes a second.
"""

import hashlib
import threading
from collections.abc import Hashable, Sequence
from contextlib import suppress
from functools import cache
from importlib import import_module
from importlib.metadata import version
from pathlib import Path
from typing import Any
from uuid import uuid4

import llvmlite
from llvmlite import binding

from engine.backends.cpu.instruction_sets import instruction_set
from engine.host.cache import cache_folder

DIGEST = 20  # characters
_LINK_LOCK = threading.Lock()


def entry_address(imports: str, statements: tuple[str, ...], ordered_sums: bool = False) -> int:
    """Return the address of a kernel with these statements, where `words` points at the arguments.

    Unless `ordered_sums`, sums may be reassociated, without which a reduction does not vectorize.
    """
    with _LINK_LOCK:  # or a thread could run a kernel that another is linking a second time
        return _linked("compiler", imports, statements, ordered_sums)


def generated_address(generator: str, *settings: Hashable) -> int:
    """Return the address of what a `module.function` of `microkernels` generates for this CPU."""
    with _LINK_LOCK:
        return _linked("microkernels.compiler", generator, instruction_set(), *settings)


@cache
def _linked(compiler: str, *source: Hashable) -> int:
    """Link a kernel. The compiler's module is imported only if the cache does not have it."""
    name, saved = "kernel_" + _digest(repr(source).encode()), b""
    with suppress(OSError):
        saved = (kernel_folder() / name).read_bytes()
    code = saved[DIGEST:]
    if saved[:DIGEST] != _digest(code).encode():
        code = import_module(f"{__package__}.{compiler}").object_code(name, *source)
        with suppress(OSError):  # it is then compiled again in the next run
            temporary = kernel_folder() / f"{name}.{uuid4().hex}"
            temporary.write_bytes(_digest(code).encode() + code)
            temporary.replace(temporary.with_name(name))
    _linker().add_object_file(binding.ObjectFileRef.from_data(code))
    _linker().finalize_object()
    return int(_linker().get_function_address(name))


def kernel_folder() -> Path:
    """Return the cache's folder for this CPU, and this version of the kernels and compilers."""
    return cache_folder("cpu", _toolchain_key())


def converts_float16() -> bool:
    """Return whether the CPU converts fp16. Without F16C, LLVM would call a missing library."""
    return bool(binding.get_host_cpu_features().get("f16c", True))


def _processor() -> tuple[str, str]:
    return binding.get_host_cpu_name(), binding.get_host_cpu_features().flatten()


def target_machine(features: Sequence[str] = ()) -> Any:
    """Return LLVM's target for this CPU, or for an x86 one that has only these features."""
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    target = binding.Target.from_triple(binding.get_process_triple())
    processor = ("x86-64", ",".join(f"+{x}" for x in features)) if features else _processor()
    return target.create_target_machine(*processor, opt=3, jit=True)


@cache
def _linker() -> Any:
    return binding.create_mcjit_compiler(binding.parse_assembly(""), target_machine())


@cache
def _toolchain_key() -> str:
    # A kernel's name does not cover the functions that it calls, so any change counts.
    sources = [path.read_bytes() for path in sorted(Path(__file__).parent.rglob("*.py"))]
    toolchain = " ".join([version("numba"), llvmlite.__version__, *_processor()]).encode()
    return _digest(b"".join([toolchain, *sources]))


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:DIGEST]
