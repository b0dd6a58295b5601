"""Writing a model, or an adapter alone, as a GGUF file."""

import math
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import gguf
import numpy as np

from engine.backends.cpu.quantization import Rows, encode
from engine.errors import InputError
from engine.formats.gguf.container import FLOATS, Stored, write_gguf
from engine.formats.weights import InMemory, Weights, chunk_bounds, joined
from engine.graph.dtypes import HALVES, DType, HostArray, float32
from engine.models.gguf.architectures import architecture_name
from engine.models.gguf.config import ROPE_TENSORS, describe
from engine.models.gguf.experts import num_matrices
from engine.models.gguf.model import ALPHA, BASE, REVISION
from engine.models.gguf.tensors import GgufLayout
from engine.models.loading import expert_stacks, meta_model
from engine.models.patched_weights import frozen_embeddings
from engine.models.pretrained import PretrainedModel
from engine.models.rounding import Noise, grid_type, rounding_seed
from engine.nn.adapters import last_names, saved_weights
from engine.nn.lora import A_SUFFIX, B_SUFFIX, EMBEDDING_A, EMBEDDING_B, stacked_b
from engine.quantize.gguf_metadata import GgufMetadata
from engine.quantize.gguf_mxfp4 import dithered, types_from_mxfp4
from engine.quantize.gguf_types import tensor_types
from engine.quantize.report import Written, relative_error, require_finite
from engine.runtime.device_runner import DeviceRunner

# By weight name, the importance of each input column, for each expert.
Imatrix = Mapping[str, HostArray]

IGNORED = ("per_layer_model_projection", "embed_tokens_per_layer")  # in an adapter, silently


def write_model(
    path: Path,
    model: PretrainedModel,
    described: GgufMetadata,
    file_type: str,
    imatrix: Imatrix,
    on_device: DeviceRunner,
    advance: Callable[[int], None],
) -> list[Written]:
    (sizes, derived), layout = describe(model.config), GgufLayout(model.config)
    merged, shapes = model.merged_weights(on_device), model.shapes()
    weights = joined(InMemory(derived), layout.to_gguf(merged, shapes))
    metadata = {"general.type": "model", **sizes, **described.metadata}
    metadata |= model.lineage.quantized().as_gguf()
    imatrix = {
        x.name: columns if x.columns is None else columns[:, x.columns]
        for name, columns in imatrix.items()
        for x in layout.conversions(name)
    }
    # The noise is permuted as the weights are, so that each is rounded as `merge` rounds it.
    seed = rounding_seed([model])
    noise = None if seed is None else layout.to_gguf(Noise(shapes, seed), shapes)
    grid = grid_type(model) if noise else float32
    return _write(path, model, metadata, weights, noise, grid, file_type, imatrix, advance)


def lora_factors(model: PretrainedModel) -> Weights:
    """Return an adapter's tensors for llama.cpp, which scales each layer's B A by alpha / rank.

    Each layer's real scale is folded into its B, so that alpha can be the default rank.
    """
    assert model.adapter is not None
    settings, tensors, config = model.adapter.settings, model.adapter.tensors, model.config
    base, adapted = model.base_config, last_names(settings.targets)
    for feature, is_used in {
        "a classifier's or regressor's head": config.labels,
        "an embedding model's pooling": config.sentence,
        "DoRA": settings.dora,
        "modules_to_save": saved_weights(meta_model(config), settings),
        "new tokens": settings.token_rows or config.vocab_size != base.vocab_size,
        "an adapter on tied embeddings": config.tie_embeddings != base.tie_embeddings,
        **{f"{x} among its target_modules, as llama.cpp ignores it": x in adapted for x in IGNORED},
    }.items():
        if is_used:
            message = f"a GGUF LoRA cannot hold {feature}; leave out ‹adapter_only›"
            raise InputError(message, model.name)
    factors = {}
    for name in tensors.infos.keys() - frozen_embeddings(model.adapter, config):
        layer = name.removesuffix(B_SUFFIX).removesuffix(EMBEDDING_B)
        factors[name] = tensors.read(name).astype(np.float32)
        if layer != name:
            factors[name] *= settings.scale_of(layer) * settings.rank_of(layer) / settings.rank
            if stack := expert_stacks(config).get(f"{layer}.weight"):
                factors[name] = stacked_b(factors[name], stack.experts)
    return InMemory(dict(sorted(factors.items())))


def write_adapter(
    path: Path, model: PretrainedModel, file_type: str, advance: Callable[[int], None]
) -> list[Written]:
    assert model.adapter is not None
    alpha = float(model.adapter.settings.rank)
    metadata = {"general.type": "adapter", "adapter.type": "lora", ALPHA: alpha}
    metadata |= {"general.base_model.count": 1, BASE: model.base.name}
    metadata |= {REVISION: model.base.revision} if model.base.revision else {}
    factors = _balanced(lora_factors(model)) if file_type == "q8_0" else lora_factors(model)
    layout = GgufLayout(model.config)
    tensors, noise = (layout.to_gguf(x, factors.infos) for x in (factors, Noise(factors.shapes, 0)))
    return _write(path, model, metadata, tensors, noise, float32, file_type, {}, advance)


def _balanced(factors: Weights) -> Weights:
    """Rescale each A and B by powers of two to about equal magnitudes, keeping their product.

    Q8_0's scales are fp16, in which those of a briefly trained B would be zero.
    """
    balanced: dict[str, HostArray] = {}
    for name in (x for x in factors.infos if x.endswith((A_SUFFIX, EMBEDDING_A))):
        other = name.replace(A_SUFFIX, B_SUFFIX).replace(EMBEDDING_A, EMBEDDING_B)
        a, b = factors.read(name), factors.read(other)
        shift = (math.frexp(abs(a).max())[1] - math.frexp(abs(b).max())[1]) // 2
        balanced |= {name: np.ldexp(a, -shift), other: np.ldexp(b, shift)}
    return InMemory(balanced)


def _write(
    path: Path,
    model: PretrainedModel,
    metadata: Mapping[str, Any],
    weights: Weights,
    noise: Weights | None,
    grid: DType,
    file_type: str,
    imatrix: Imatrix,
    advance: Callable[[int], None],
) -> list[Written]:
    """Quantize `weights` into a GGUF file, and report each tensor's type and error.

    `noise` stochastically rounds 16-bit tensors, and rounds the others to `grid` before they are
    quantized. Many weights of a 16-bit base lie exactly between two levels of Q8_0, Q5_0 or Q4_0:
    the least update would decide each of those ties, and so be stored several times too large.
    """
    shapes = weights.shapes
    types = tensor_types(file_type, shapes, model.config, bool(imatrix))
    from_mxfp4 = types_from_mxfp4(model, types, file_type)
    counts = {name: num_matrices(name, model.config) for name in shapes}
    tensors = {
        name: Stored(
            (counts[name], height // counts[name], *row) if counts[name] > 1 else (height, *row),
            from_mxfp4.get(name, types[name]),
        )
        for name, (height, *row) in shapes.items()
    }
    sums = {name: np.zeros(2) for name in tensors}  # of squared errors, and of squared values
    pending: deque[str] = deque()  # the tensor of each chunk that is being quantized

    def rows(name: str, matrix: int, start: int, stop: int) -> Rows:
        tensor, values = tensors[name], np.atleast_2d(weights.rows(name, start, stop))
        target = FLOATS.get(tensor.kind, float32 if name in from_mxfp4 else grid)
        draws = (
            noise.rows(name, start, stop)
            if noise and (target in HALVES or name in from_mxfp4)
            else None
        )
        if name in from_mxfp4 and tensor.kind != "MXFP4" and draws is not None:
            values, draws = dithered(values, draws), None
        importance = imatrix[name][matrix] if name in imatrix else None
        return Rows(values, tensor.kind, tensor.row_bytes, importance, target, draws)

    def chunks() -> Iterator[Rows]:
        for name, (height, *row) in shapes.items():
            each = height // counts[name]
            for matrix, top in enumerate(range(0, height, each)):
                for start, stop in chunk_bounds((each, *row)):
                    pending.append(name)
                    yield rows(name, matrix, top + start, top + stop)

    def encoded() -> Iterator[HostArray]:
        for data, *squares in encode(chunks()):
            name = pending.popleft()
            require_finite(name, tensors[name].kind, *squares)
            sums[name] += squares
            advance(len(data) * shapes[name][-1] * (name not in ROPE_TENSORS))
            yield data

    general = {
        "general.architecture": architecture_name(model.config),
        "general.name": Path(model.name).resolve().name or "model",
        "general.file_type": gguf.LlamaFileType[f"MOSTLY_{file_type.upper()}"].value,
        "general.quantization_version": gguf.GGML_QUANT_VERSION,
    }
    write_gguf(path, general | dict(metadata), tensors, encoded())
    return [
        Written(name, x.kind, math.prod(x.shape), x.nbytes, relative_error(*sums[name]))
        for name, x in tensors.items()
    ]
