"""Saving a model in NF4, in the format of transformers and bitsandbytes."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path

import numpy as np

from engine.errors import InputError
from engine.formats import bitsandbytes
from engine.formats.safetensors import CODES
from engine.formats.weights import TensorInfo, Weights, reoriented
from engine.graph.dtypes import HostArray
from engine.graph.tensor import Tensor
from engine.models.config import ModelConfig
from engine.models.loading import in_nf4, meta_model, weights_in_nf4
from engine.models.pretrained import PretrainedModel
from engine.models.rounding import rounded_weights, rounding_seed
from engine.models.saving import model_writer
from engine.models.weight_formats.nf4 import in_blocks, magnitudes, paired_codes, steps_up
from engine.ops.elementwise import where
from engine.quantize.report import Written, relative_error, require_finite
from engine.runtime.device_runner import DeviceRunner

SCALE_CANDIDATES = np.linspace(1.05, 0.8, 6, dtype=np.float32)  # relative to a block's absmax


def _levels(steps: list[Tensor]) -> Tensor:
    lowest, *others = bitsandbytes.LEVELS.tolist()
    levels = where(steps[0], others[0], lowest)
    for step, level in zip(steps[1:], others[1:], strict=True):
        levels = where(step, level, levels)
    return levels


def _absmax(blocks: Tensor) -> list[Tensor]:
    return [magnitudes(blocks)]


def _quantize(blocks: Tensor, scales: Tensor, weights: Tensor) -> list[Tensor]:
    """Return the NF4 codes, and per-block sums from which the error at any scale follows."""
    steps = steps_up(blocks, scales)
    levels = _levels(steps)
    pairs = ((blocks, blocks), (blocks, levels), (levels, levels))
    return [paired_codes(steps), *((weights * a * b).sum(-1) for a, b in pairs)]


def _best_scales(
    blocks: HostArray, absmax: HostArray, weights: HostArray, on_device: DeviceRunner
) -> HostArray:
    """Search for each block's scale: quantize with each candidate, then refit by least squares."""
    best, gain = absmax.ravel(), np.zeros(len(blocks))
    for ratio in SCALE_CANDIDATES:
        _, _, cross, square = on_device(_quantize, blocks, ratio * absmax, weights)
        scales = cross / np.maximum(square, np.finfo(np.float32).tiny)
        better = scales * cross > gain  # the reduction in squared error
        best, gain = np.where(better, scales, best), np.where(better, scales * cross, gain)
    return best[:, None]


def _write_matrix(
    name: str,
    weights: Weights,
    imatrix: HostArray | None,
    write: Callable[[str, Iterable[HostArray]], None],
    on_device: DeviceRunner,
) -> Written:
    info, sums = weights.infos[name], []

    def codes() -> Iterator[HostArray]:
        for chunk in weights.chunks(name):
            blocks = in_blocks(chunk)
            (scales,) = on_device(_absmax, blocks)
            if imatrix is not None:
                tiled = in_blocks(np.broadcast_to(imatrix, chunk.shape))
                scales = _best_scales(blocks, scales, tiled, on_device)
            pairs, *parts = on_device(_quantize, blocks, scales, np.ones(1, np.float32))
            sums.append(np.array([scales.ravel(), *parts]))
            yield pairs.ravel()[: -(-chunk.size // 2)]

    write(name, codes())
    scales, norm2, cross, square = np.concatenate(sums, axis=1)
    parts, stored = bitsandbytes.saved_parts(info, scales)
    for suffix, values in parts.items():
        write(name + suffix, [values])
    errors = norm2 - stored * (2 * cross - stored * square)
    squares = [x.sum(dtype=np.float64) for x in (errors, norm2)]
    require_finite(name, "NF4", *squares)
    nbytes = sum(x.nbytes for x in bitsandbytes.saved_infos(info).values())
    return Written(name, "NF4", info.size, nbytes, relative_error(*squares))


def require_no_experts(config: ModelConfig) -> None:
    if config.moe:
        advice = "choose a GGUF type, such as q4_k_m"
        raise InputError(f"transformers cannot load a model whose experts are in NF4; {advice}")


def write_model(
    output: Path,
    model: PretrainedModel,
    imatrix: Mapping[str, HostArray],
    on_device: DeviceRunner,
    advance: Callable[[int], None],
) -> list[Written]:
    target = meta_model(in_nf4(model.config))
    weights = reoriented(model.merged_weights(on_device), target.slots())
    quantized = weights_in_nf4(target)
    infos: dict[str, TensorInfo] = {}
    for name in model.shapes():
        parts = bitsandbytes.saved_infos(weights.infos[name]) if name in quantized else {}
        infos |= {name + x: part for x, part in parts.items()} or {name: weights.infos[name]}
    reports, seed = [], rounding_seed([model])
    lineage = model.lineage.quantized()
    writer = model_writer(output, infos, target.config, model.base, model.tokenizer, lineage)
    with writer as write, np.errstate(invalid="ignore"):
        for name in model.shapes():
            if name in quantized:
                reports.append(_write_matrix(name, weights, imatrix.get(name), write, on_device))
            else:
                write(*next(rounded_weights([(name, weights.chunks(name))], infos, seed)))
                info = infos[name]
                reports.append(Written(name, CODES[info.dtype], info.size, info.nbytes, 0.0))
            advance(reports[-1].size)
    return reports
