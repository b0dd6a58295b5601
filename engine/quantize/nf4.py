"""Writing a model as transformers saves one that bitsandbytes has quantized to NF4."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path

import numpy as np

from engine.formats import bitsandbytes
from engine.formats.safetensors import CODES
from engine.formats.weights import Form, Weights, reoriented
from engine.graph.dtypes import HostArray
from engine.graph.tensor import Tensor
from engine.models.checkpoint import Checkpoint
from engine.models.loading import in_nf4, quantized_matrices, skeleton
from engine.models.narrowing import narrowed, rounding_seed
from engine.models.quantizing import in_blocks, magnitudes, paired_codes, steps_up
from engine.models.saving import saving
from engine.ops.elementwise import where
from engine.quantize.report import Written, relative_error, require_finite
from engine.runtime.offload import Offload

TRIED = np.linspace(1.05, 0.8, 6, dtype=np.float32)  # scales, as shares of a block's largest value


def _levels(steps: list[Tensor]) -> Tensor:
    lowest, *others = bitsandbytes.LEVELS.tolist()
    levels = where(steps[0], others[0], lowest)
    for step, level in zip(steps[1:], others[1:], strict=True):
        levels = where(step, level, levels)
    return levels


def _largest(blocks: Tensor) -> list[Tensor]:
    return [magnitudes(blocks)]


def _rounded(blocks: Tensor, scales: Tensor, weights: Tensor) -> list[Tensor]:
    """The codes, and for each block the sums from which its error at any scale follows."""
    steps = steps_up(blocks, scales)
    levels = _levels(steps)
    pairs = ((blocks, blocks), (blocks, levels), (levels, levels))
    return [paired_codes(steps), *((weights * a * b).sum(-1) for a, b in pairs)]


def _best_scales(
    blocks: HostArray, largest: HostArray, weights: HostArray, offload: Offload
) -> HostArray:
    """Each scale that is tried gives codes, for which the best scale is then solved."""
    best, most = largest.ravel(), np.zeros(len(blocks))
    for share in TRIED:
        _, _, cross, square = offload(_rounded, blocks, share * largest, weights)
        scales = cross / np.maximum(square, np.finfo(np.float32).tiny)
        better = scales * cross > most  # what it takes off the error
        best, most = np.where(better, scales, best), np.where(better, scales * cross, most)
    return best[:, None]


def _write_matrix(
    name: str,
    weights: Weights,
    importance: HostArray | None,
    write: Callable[[str, Iterable[HostArray]], None],
    offload: Offload,
) -> Written:
    form, sums = weights.forms[name], []

    def codes() -> Iterator[HostArray]:
        for piece in weights.pieces(name):
            blocks = in_blocks(piece)
            (scales,) = offload(_largest, blocks)
            if importance is not None:
                tiled = in_blocks(np.broadcast_to(importance, piece.shape))
                scales = _best_scales(blocks, scales, tiled, offload)
            pairs, *parts = offload(_rounded, blocks, scales, np.ones(1, np.float32))
            sums.append(np.array([scales.ravel(), *parts]))
            yield pairs.ravel()[: -(-piece.size // 2)]

    write(name, codes())
    scales, length, cross, square = np.concatenate(sums, axis=1)
    parts, stored = bitsandbytes.saved_parts(form, scales)
    for suffix, values in parts.items():
        write(name + suffix, [values])
    errors = length - stored * (2 * cross - stored * square)
    squares = [x.sum(dtype=np.float64) for x in (errors, length)]
    require_finite(name, "NF4", *squares)
    nbytes = sum(x.nbytes for x in bitsandbytes.saved_forms(form).values())
    return Written(name, "NF4", form.size, nbytes, relative_error(*squares))


def write_model(
    output: Path,
    model: Checkpoint,
    importance: Mapping[str, HostArray],
    offload: Offload,
    advance: Callable[[int], None],
) -> list[Written]:
    target = skeleton(in_nf4(model.config))
    weights, quantized = (
        reoriented(model.merged(offload), target.slots()),
        quantized_matrices(target),
    )
    forms: dict[str, Form] = {}
    for name in model.shapes():
        parts = bitsandbytes.saved_forms(weights.forms[name]) if name in quantized else {}
        forms |= {name + x: part for x, part in parts.items()} or {name: weights.forms[name]}
    written, seed = [], rounding_seed([model])
    with (
        saving(output, forms, target.config, model.base, model.tokenizer) as write,
        np.errstate(invalid="ignore"),
    ):
        for name in model.shapes():
            if name in quantized:
                written.append(_write_matrix(name, weights, importance.get(name), write, offload))
            else:
                write(*next(narrowed([(name, weights.pieces(name))], forms, seed)))
                form = forms[name]
                written.append(Written(name, CODES[form.dtype], form.size, form.nbytes, 0.0))
            advance(written[-1].size)
    return written
