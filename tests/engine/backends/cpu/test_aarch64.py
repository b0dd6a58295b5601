"""The CPU's kernels, cross-compiled for ARM Linux and for Apple silicon."""

import json
import re
import subprocess
import sys

import pytest

from tests.support.checkout import ROOT

pytestmark = pytest.mark.slow

# LLVM's triple and CPU, how an object file for it starts, and the name of a C function `kernel`.
TARGETS = {
    "linux": ("aarch64-unknown-linux-gnu", "neoverse-n1", "7f454c46.{28}b700", "kernel"),
    "macos": ("arm64-apple-darwin23.0.0", "apple-m1", "cffaedfe0c000001", "_kernel"),
}


@pytest.fixture(scope="module", params=TARGETS)
def target(request):
    return TARGETS[request.param]


@pytest.fixture(scope="module")
def kernels(target):
    command = [sys.executable, "-m", "tests.support.cross_compiling", *target[:2]]
    return json.loads(subprocess.check_output(command, cwd=ROOT))


def assembly(kernels, *words):
    (found,) = (x for source, x in kernels.items() if all(word in source for word in words))
    return found["assembly"]


def count(instruction, text):
    """Of an instruction on four 32-bit lanes, in GNU's syntax or in Apple's."""
    return len(re.findall(rf"\t{instruction}(\.4s\t|\tv\d+\.4s)", text))


def test_kernels_are_aarch64_objects_with_one_symbol(kernels, target):
    """An x86 intrinsic would have failed to compile, or be left as a call."""
    *_, header, symbol = target
    assert len(kernels) == 9
    for kernel in kernels.values():
        assert re.match(header, kernel["object"])
        assert re.findall(r"\.globl\t(\S+)", kernel["assembly"]) == [symbol]
        assert "llvm." not in kernel["assembly"]


@pytest.mark.parametrize("dtype", ["'float32'", "bfloat16", "'float16'"])
def test_the_gemm_keeps_24_fused_sums_in_neon_registers(kernels, dtype):
    blocks = re.split(r"(?m)^\.?LBB\w+:", assembly(kernels, "gemm.kernel", dtype))
    main_loop = max(blocks, key=lambda block: count("fmla", block))
    assert (count("fmla", main_loop), count("fmul", main_loop)) == (24, 0)
    assert not re.search(r"\tst[rp]\t", main_loop)  # which would be a spill


def test_int8_products_are_vectors(kernels):
    assert count("mla", assembly(kernels, "gemm.kernel", "uint8")) > 64


def test_numbas_loops_are_vectors_and_convert_fp16_in_hardware(kernels):
    text = assembly(kernels, "rms_norm")
    assert count("fmla", text)
    assert ("fcvtl" in text, "hfsf2" in text) == (True, False)


def test_a_waiting_worker_pauses_and_its_atomics_are_ordered(kernels):
    instructions = set(re.findall(r"(?m)^\t(\w+)", assembly(kernels, "worker_loop")))
    assert instructions >= {"isb", "casal", "ldaddal"}
