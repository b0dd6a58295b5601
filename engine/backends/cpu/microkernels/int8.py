"""Products of 8-bit integers, and the kernel that rotates and quantizes rows for them."""

from collections.abc import Callable
from itertools import islice

from engine.backends.cpu.instruction_sets import InstructionSet
from engine.backends.cpu.microkernels.builder import (
    BYTE,
    FLOAT,
    INTEGER,
    SHORT,
    Builder,
    Matrix,
    Value,
    Variable,
    vector,
)
from engine.ops.int8 import BLOCK, MIN_MAGNITUDE


def multiply_add(isa: InstructionSet) -> Callable[[Value, Value, Value], Value]:
    """Return what adds, to each 32-bit lane, the dot product of 4 signed and 4 unsigned bytes."""
    bits = 32 * isa.lanes

    def in_one_instruction(signed: Value, unsigned: Value, total: Value) -> Value:
        name = f"llvm.x86.avx512.vpdpbusd.{bits}"
        return total.code.call(name, total.type, total, unsigned, signed)

    def in_pairs(signed: Value, unsigned: Value, total: Value) -> Value:
        code, shorts = total.code, vector(SHORT, 2 * isa.lanes)
        of_bytes, of_shorts = {
            256: ("llvm.x86.avx2.pmadd.ub.sw", "llvm.x86.avx2.pmadd.wd"),
            512: ("llvm.x86.avx512.pmaddubs.w.512", "llvm.x86.avx512.pmaddw.d.512"),
        }[bits]
        operands = (x.view(vector(BYTE, 4 * isa.lanes)) for x in (unsigned, signed))
        pairs = code.call(of_bytes, shorts, *operands)
        return total + code.call(of_shorts, total.type, pairs, code.value(1, shorts))

    def byte_by_byte(signed: Value, unsigned: Value, total: Value) -> Value:
        for shift in range(0, 32, 8):
            total += (signed << 24 - shift >> 24) * (unsigned >> shift & 255)
        return total

    ways = {"vpdpbusd": in_one_instruction, "vpmaddubsw": in_pairs, None: byte_by_byte}
    return ways[isa.byte_product]


def quantize(name: str, isa: InstructionSet) -> str:
    """Return a kernel that quantizes rows as `ops.int8.QuantizeRows` does. A work item is a row.

    With a zero point of 0, the codes are signed. Beside each row's scale it writes the sum of its
    codes times `weight_zero_point`, by which a product with a weight's codes is too large.
    """
    code = Builder(name, 4)
    arguments, start, stop, worker = code.arguments
    words = code.words_at(arguments)
    x, codes, scales, buffers = (Matrix.taken_from(words) for _ in range(4))
    levels, zero_point, weight_zero_point = (x.convert("trunc", INTEGER) for x in islice(words, 3))
    rotated, integers = buffers.address + worker * buffers.stride * 4, vector(INTEGER, BLOCK)
    for r in code.range(start, stop):
        magnitude = _rotate(x.address + r * x.stride * 4, x.columns, rotated).max(MIN_MAGNITUDE)
        factor = levels.convert("sitofp", FLOAT) / magnitude
        total = Variable(code.value(0, integers))
        for i in code.range(0, codes.columns, BLOCK):
            scaled = (rotated + i * 4).load(FLOAT, BLOCK) * factor
            # The sum's last bits are the nearest integer, in two's complement.
            rounded = (scaled + 1.5 * 2**23).view(integers) - 0x4B400000
            total.value += rounded
            (codes.address + r * codes.stride + i).store(
                (rounded + zero_point).convert("trunc", BYTE)
            )
        row_sum = code.call(f"llvm.vector.reduce.add.v{BLOCK}i32", INTEGER, total.value)
        target = scales.address + r * scales.stride * 4
        target.store(magnitude / (levels.convert("sitofp", FLOAT) * BLOCK**0.5))
        with code.when(weight_zero_point > 0):
            (target + 4).store(row_sum * weight_zero_point)
    return code.finish()


def _rotate(row: Value, length: Value, target: Value) -> Value:
    """Write a row's Hadamard transform, not normalized, and return its largest magnitude."""
    code, integers = row.code, vector(INTEGER, BLOCK)
    largest = Variable(code.value(0, integers))  # as bits, among which a NaN is the largest
    padded = code.allocate(FLOAT, BLOCK)
    for i in code.range(0, length, BLOCK):
        is_partial = length - i < BLOCK
        with code.when(is_partial):
            padded.store(code.value(0, vector(FLOAT, BLOCK)))
            for j in code.range(0, length - i):
                (padded + j * 4).store((row + (i + j) * 4).load(FLOAT))
        values = code.select(is_partial, padded, row + i * 4).load(FLOAT, BLOCK)
        for bit in (1 << n for n in range(BLOCK.bit_length() - 1)):
            signs = code.value([-1.0 if j & bit else 1.0 for j in range(BLOCK)], values.type)
            values = code.multiply_add(
                values, signs, values.shuffle([j ^ bit for j in range(BLOCK)])
            )
        (target + i * 4).store(values)
        largest.value = largest.value.max(values.view(integers) & 0x7FFFFFFF)
    return code.call(f"llvm.vector.reduce.smax.v{BLOCK}i32", INTEGER, largest.value).view(FLOAT)
