"""Launches that copy LoRA factors into the padding of their base weights; see `ops.fused_lora`."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import chain
from typing import NamedTuple

from engine.backends import geometry
from engine.backends.cuda.launches import (
    MAX_PARTS,
    KernelLaunch,
    Work,
    aligned_width,
    arguments,
    kernel_file,
    program,
    words,
)
from engine.graph.array import Array

MAX_COPIES, THREADS = 22, 256  # copies in a launch; threads in a block
MAX_BLOCKS = 1024


class LoraCopy(NamedTuple):
    """A pending copy of LoRA factors into the padding of one weight, with zeros around them."""

    target: Array
    factors: Sequence[Array]
    origins: Sequence[tuple[int, int]]  # each factor's first row and column

    @property
    def vec_width(self) -> int:
        return aligned_width([self.target, *self.factors])

    @property
    def source(self) -> str:
        return program(kernel_file("copy_lora.cu"), self.vec_width, self.target.dtype)

    @property
    def fields(self) -> list[int]:
        pairs = zip(self.factors, self.origins, strict=True)
        factors = chain(*((*geometry.as_rows(x), *origin) for x, origin in pairs))
        absent = [0] * 6 * (MAX_PARTS - len(self.factors))
        return [*geometry.as_rows(self.target), *factors, *absent]


def copy_launch(*copies: LoraCopy) -> KernelLaunch:
    """Return one launch for all these copies, which must have the same kernel source."""
    fields = [copy.fields for copy in copies]
    fields += fields[:1] * (MAX_COPIES - len(copies))
    vectors = max(x.target.size // x.vec_width for x in copies)
    blocks = min(-(-vectors // THREADS), MAX_BLOCKS // len(copies))
    values = words([*chain(*fields)]), *arguments(blocks)
    return KernelLaunch(copies[0].source, "copy_lora", blocks * len(copies), THREADS, values)


def lora_copies_first(work: Sequence[Work | LoraCopy]) -> list[Work]:
    """Batch the LoRA copies into a few launches at the start. Each is valid throughout `work`."""
    by_source: dict[str, dict[int, LoraCopy]] = defaultdict(dict)
    for copy in (item for item in work if isinstance(item, LoraCopy)):
        by_source[copy.source][copy.target.address] = copy
    groups = [list(copies.values()) for copies in by_source.values()]
    first = [
        copy_launch(*x[i : i + MAX_COPIES]) for x in groups for i in range(0, len(x), MAX_COPIES)
    ]
    return [*first, *(item for item in work if not isinstance(item, LoraCopy))]
