"""The self-check's model: a few of a run's layers, at their real sizes, with random weights."""

import math
import zlib
from collections.abc import Mapping
from dataclasses import replace
from functools import cache

import numpy as np

from engine.formats import bitsandbytes
from engine.formats.weights import TensorInfo, Weights
from engine.graph import dtypes
from engine.graph.dtypes import DType, HostArray
from engine.models.config import (
    AttentionConfig,
    FeedForwardConfig,
    LayerConfig,
    MixerConfig,
    ModelConfig,
    MoEConfig,
)
from engine.models.language_model import LanguageModel
from engine.nn import adapters
from engine.nn.layer import ParamSlice
from engine.nn.lora import B_SUFFIX, EMBEDDING_B, MAGNITUDE, LoraConfig

MIN_LAYERS, MAX_LAYERS = 2, 4
VOCAB_SIZE, ALIGNMENT = 8192, 256  # a larger vocabulary is cut to this, plus its remainder
WINDOW = 48  # so that a sliding window is shorter than the check's sequences
NUM_EXPERTS, TOP_K = 4, 2
GAIN = 0.75  # the mean of a norm's weight
SLOW_DECAY = -3.0  # the mean of A_log, with which a state outlasts a chunk
POOL = 262_139  # random values, which all weights share; a prime, so that no two rows are equal


def reduced_model(
    config: ModelConfig,
    lora: LoraConfig | None,
    dtype: DType,
    context: int,
    is_trained: bool = True,
) -> tuple[LanguageModel, dict[str, ParamSlice]]:
    """Return a model with one of each kind of layer in `config`, and its trainable weights."""
    vocab_size = min(config.vocab_size, VOCAB_SIZE + config.vocab_size % ALIGNMENT)
    per_layer = config.per_layer_embeddings
    config = replace(
        config,
        layers=tuple(
            LayerConfig(_with_short_window(x), _with_few_experts(y)) for x, y in config.layers
        ),
        vocab_size=vocab_size,
        pad_token_id=config.pad_token_id and config.pad_token_id % vocab_size,
        max_position_embeddings=max(config.max_position_embeddings, context),
        per_layer_embeddings=per_layer and per_layer._replace(vocab_size=vocab_size),
        nf4_group=config.nf4_group and bitsandbytes.GROUP,
        transposed=False,
        saved_in_nf4=False,
    )
    model = LanguageModel(config, dtype)
    if lora:
        rows = {k: tuple(range(min(len(ids), vocab_size))) for k, ids in lora.token_rows.items()}
        slots = adapters.attach(model, replace(lora, token_rows=rows))
    else:
        slots = adapters.train_all(model) if is_trained else {}
    dropped = _drop_repeated_layers(model, slots)
    return model, {name: slot for name, slot in slots.items() if not name.startswith(dropped)}


def _with_short_window(mixer: MixerConfig) -> MixerConfig:
    if isinstance(mixer, AttentionConfig) and mixer.window:
        return replace(mixer, window=min(mixer.window, WINDOW))
    return mixer


def _with_few_experts(mlp: FeedForwardConfig) -> FeedForwardConfig:
    """Also route by a hash, since a choice that rounding flips would look like a wrong kernel."""
    if not isinstance(mlp, MoEConfig):
        return mlp
    count, top_k = min(mlp.num_experts, NUM_EXPERTS), min(mlp.top_k, TOP_K)
    return replace(mlp, num_experts=count, top_k=top_k, hash_routing=True)


def _drop_repeated_layers(model: LanguageModel, slots: Mapping[str, ParamSlice]) -> tuple[str, ...]:
    """Keep one of each set of identically configured layers, and return the dropped ones' paths."""
    layers, prefixes = model.model.layers, {module: path for path, module in model.modules()}
    paths = [prefixes[layer] for layer in layers]

    def kind(number: int) -> object:
        path = paths[number]
        own = [(k.removeprefix(path), x.shape) for k, x in slots.items() if k.startswith(path)]
        return model.config.layers[number], *own

    kept = sorted({kind(number): number for number in range(len(layers))}.values())[-MAX_LAYERS:]
    # Among these are the layers whose keys and values others share.
    kept = sorted({*kept, *{x: number for number, x in enumerate(model.config.layers)}.values()})
    others = [number for number in range(len(layers)) if number not in kept]
    kept += others[: max(MIN_LAYERS - len(kept), 0)]
    for number in sorted({*range(len(layers))} - {*kept}, reverse=True):
        del layers[number]
    return tuple(path for number, path in enumerate(paths) if number not in kept)


class RandomWeights(Weights):
    """Random values for some parameters, scaled so that each layer keeps its input's magnitude."""

    def __init__(
        self,
        slots: Mapping[str, ParamSlice],
        config: ModelConfig,
        lora: LoraConfig | None,
        seed: int,
    ):
        self.infos = {name: TensorInfo(slot.shape, dtypes.float32) for name, slot in slots.items()}
        self._lora, self._seed = lora, seed
        self._norm_weight = GAIN - (config.norm == "rms plus one")

    def rows(self, name: str, start: int, stop: int) -> HostArray:
        _, *row = self.infos[name].shape
        offset = zlib.crc32(name.encode(), self._seed) + start * math.prod(row)
        values = np.resize(np.roll(_pool(), -offset % POOL), (stop - start, *row))
        if not row:
            return np.asarray(values / 8 + self._mean_of_vector(name))
        std = row[-1] ** -0.5
        if self._lora and name.endswith((B_SUFFIX, EMBEDDING_B)):
            path = name.removesuffix(B_SUFFIX).removesuffix(EMBEDDING_B)
            std /= 2 * self._lora.scale_of(path)
        values *= 2.0 ** round(math.log2(std))  # which keeps them exact in 16 bits
        return values

    def _mean_of_vector(self, name: str) -> float:
        if name.endswith(("bias", "A_log")):
            return 0 if name.endswith("bias") else SLOW_DECAY
        return GAIN if name.endswith(MAGNITUDE) else self._norm_weight


@cache
def _pool() -> HostArray:
    values = np.random.default_rng(0).standard_normal(POOL, np.float32)
    return values.astype(dtypes.bfloat16).astype(np.float32)
