"""The variants of the GEMM kernel, each of which is generated and compiled when first used."""

from typing import NamedTuple

from engine.backends.cpu.instruction_sets import InstructionSet
from engine.graph import dtypes
from engine.graph.dtypes import DType
from engine.ops.packed import PANEL

MAX_DEPTH = 768  # rows of b in a block, which must fit the L2 cache
WIDTH_STEP = 16


class Variant(NamedTuple):
    """All that the code of a GEMM kernel depends on. Sizes and strides are its arguments."""

    width: int = PANEL  # of b's panels: less than PANEL only if b is no wider
    a_transposed: bool = False
    b_transposed: bool = False
    b_dtype: DType = dtypes.float32  # uint8 for int8 codes
    reads_in_place: bool = False  # b is packed already, and is not upcast into a buffer
    lora_transposed: bool | None = None  # whether LoRA's factor is; None if there is no adapter
    prefetches: bool = False  # b is a weight, each of whose panels is contiguous

    @property
    def is_int8(self) -> bool:
        return self.b_dtype == dtypes.uint8

    @property
    def max_depth(self) -> int:
        """The most rows of b in a block. int8 takes them all, as its sums must stay integers."""
        return 1 << 30 if self.is_int8 else MAX_DEPTH

    def tile_shapes(self, isa: InstructionSet) -> list[tuple[int, int]]:
        """Return the rows and the vectors of the main tile, and of those for the last rows."""
        across = self.width // isa.lanes
        needs_temporaries = self.is_int8 and isa.byte_product != "vpdpbusd"
        sums = isa.registers * (5 if needs_temporaries else 6) // 8
        tallest = min(sums // min(across, isa.registers // 8), 16 if self.a_transposed else 8)
        heights = [tallest, *(x for x in (4, 2, 1) if x < tallest)]
        fitting = [n for n in range(1, across + 1) if across % n == 0]
        return [(height, max(n for n in fitting if n * height <= sums)) for height in heights]


def width_for(columns: int) -> int:
    """Return the narrowest width of a variant that suits a matrix with this many columns."""
    return min(columns + -columns % WIDTH_STEP, PANEL)
