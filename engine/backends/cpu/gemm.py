"""Launches of our own GEMM kernel, and the split of its output into tasks."""

import math
from collections.abc import Sequence
from functools import lru_cache

from engine.backends.cpu.gemm_variants import Variant, width_for
from engine.backends.cpu.machine_code import generated_address
from engine.backends.cpu.native import Launch, as_words
from engine.backends.cpu.products import Product
from engine.backends.protocol import round_up
from engine.graph import dtypes
from engine.host.resources import worker_count
from engine.ops.packed import PANEL, panels

IN_PLACE_ROWS = 32  # up to which each tile upcasts a 16-bit panel itself, with no buffer
MAX_TASK_ROWS = 768  # whose part of a stays in the last cache while all panels pass
MIN_TASK_SIZE = 1 << 17  # multiplications
MIN_SPLIT_SIZE = 1 << 20  # multiplications in a panel, below which its rows are one task
PACKING_ROWS = 12  # whose products take as long as packing the panel that they read
ROW_MULTIPLE = 12  # of a task's rows, so that few are left for the lower tiles


def function_address(variant: Variant) -> int:
    """Return the address of a variant as a function, for other kernels to call."""
    return generated_address("gemm.function", variant)


def launches(product: Product) -> list[Launch]:
    """Return launches that run together. A task is a panel of b, times a block of a's rows."""
    a, b, c, accumulate, lora, scales = product
    operands = as_words(a.matrix, b.matrix, c, b.panel_stride, accumulate)
    operands += as_words(*scales[:2] if scales else ())
    operands += as_words(*(lora.activation, lora.factor.matrix) if lora else ())
    entry, workers = generated_address("gemm.kernel", _variant(product)), worker_count()
    return [
        Launch(
            entry,
            as_words(first, count, height, chunk * workers) + operands,
            items,
            chunk,
            overlaps=first > 0,
        )
        for first, count, height, items, chunk in _split(*product.sizes, workers)
    ]


@lru_cache(1024)
def _split(rows: int, columns: int, depth: int, workers: int) -> Sequence[tuple[int, ...]]:
    """Return each launch's first panel, panels, rows in a work item, work items and chunk.

    The panels that the workers cannot share evenly come last, in lower blocks of rows.
    """
    size, found = rows * min(columns, PANEL) * max(depth, 1), []
    rest = panels(columns) % workers if size >= MIN_SPLIT_SIZE else 0
    even = panels(columns) - rest
    for first, count, blocks in ((0, even, 1), (even, rest, _blocks(rows, rest, workers))):
        height = round_up(
            math.ceil(rows / max(blocks, math.ceil(rows / MAX_TASK_ROWS))), ROW_MULTIPLE
        )
        if items := count * math.ceil(rows / height):
            found.append((first, count, height, items, math.ceil(MIN_TASK_SIZE / size)))
    return found


def _blocks(rows: int, count: int, workers: int) -> int:
    """Return into how many blocks of rows to split `count` panels, for workers to end soonest."""

    def time(blocks: int) -> float:
        return -(-count * blocks // workers) * (max(rows / blocks, ROW_MULTIPLE) + PACKING_ROWS)

    return min(range(1, workers + 1), key=time)


def _variant(product: Product) -> Variant:
    (a, b, _, _, lora, _), (rows, columns, _) = product, product.sizes
    needs_no_buffer = rows <= IN_PLACE_ROWS or b.matrix.dtype not in dtypes.HALVES
    in_place = b.is_packed and not b.transposed and needs_no_buffer
    factor = lora.factor.transposed if lora else None
    width = PANEL if b.is_packed else width_for(columns)
    prefetches = width == PANEL and b.is_packed != b.transposed
    return Variant(width, a.transposed, b.transposed, b.matrix.dtype, in_place, factor, prefetches)
