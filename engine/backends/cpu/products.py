"""A matmul as the CPU's kernels take it: operands as they are stored, and what is added to it."""

from typing import NamedTuple

from engine.backends import geometry
from engine.graph import dtypes
from engine.graph.array import Array
from engine.ops.packed import PANEL


class Operand(NamedTuple):
    """A factor as it is stored. Its columns lie in panels, which in a dense matrix are adjacent."""

    matrix: Array
    transposed: bool
    panel_stride: int = PANEL  # in elements
    is_packed: bool = False

    @staticmethod
    def dense(matrix: Array) -> "Operand":
        transposed, stride = geometry.blas_layout(matrix)
        shape = matrix.shape[::-1] if transposed else matrix.shape
        return Operand(
            Array(matrix.memory, matrix.offset, shape, (stride, 1), matrix.dtype), transposed
        )

    @staticmethod
    def packed(panels: Array, columns: int, transposed: bool) -> "Operand":
        """Return W', or else W, for a weight W of `columns` rows in `ops.packed` or `ops.int8`."""
        shape = (panels.strides[0] // PANEL, columns)
        matrix = Array(panels.memory, panels.offset, shape, (PANEL, 1), panels.dtype)
        return Operand(matrix, transposed, panels.strides[0], is_packed=True)


class Int8Scales(NamedTuple):
    """What turns the sums of a product of int8 codes into its values."""

    rows: Array  # for each row of a: its scale, and by how much b's zero point raises its sums
    columns: Array
    zero_point: int  # of b


class Lora(NamedTuple):
    """The operands of LoRA's second matmul: a low-rank activation, and B' or A."""

    activation: Array
    factor: Operand


class Product(NamedTuple):
    """The operands of c = a b or c += a b, with any LoRA matmul that is added too."""

    a: Operand
    b: Operand
    c: Array
    accumulate: bool
    lora: Lora | None = None
    scales: Int8Scales | None = None  # if a and b are int8 codes

    @staticmethod
    def of(gemm: geometry.GemmArgs) -> "Product":
        a, b, c = map(Operand.dense, gemm[:3])
        return Product(a, b, c.matrix, gemm.accumulate)

    @property
    def sizes(self) -> tuple[int, int, int]:
        """The rows and the columns of c, and the depth of its sums."""
        return self.c.shape[0], self.c.shape[1], self.a.matrix.shape[0 if self.a.transposed else 1]

    @property
    def computes_in_halves(self) -> bool:
        return self.a.matrix.dtype in dtypes.HALVES or self.c.dtype in dtypes.HALVES
