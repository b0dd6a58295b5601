"""How a model's configuration and weights correspond to a GGUF file's metadata and tensors."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from engine.formats.gguf.container import GgufFile
from engine.formats.weights import Weights
from engine.graph.dtypes import HostArray
from engine.models.config import ConfigFile, DecoderConfig
from engine.models.frequencies import unscaled_frequencies
from engine.models.loading import decoder_config
from engine.nn.lora import A_SUFFIX, B_SUFFIX

MODULES = {
    "embed_tokens": "token_embd",
    "norm": "output_norm",
    "lm_head": "output",
    "input_layernorm": "attn_norm",
    "q_proj": "attn_q",
    "k_proj": "attn_k",
    "v_proj": "attn_v",
    "o_proj": "attn_output",
    "post_attention_layernorm": "ffn_norm",
    "gate_proj": "ffn_gate",
    "up_proj": "ffn_up",
    "down_proj": "ffn_down",
}
ENDINGS = {A_SUFFIX: ".weight.lora_a", B_SUFFIX: ".weight.lora_b", ".weight": ".weight"}
# Each key, with its field of DecoderConfig and its name in config.json.
SIZES = {
    "vocab_size": ("vocabulary", "vocab_size"),
    "block_count": ("layers", "num_hidden_layers"),
    "context_length": ("context", "max_position_embeddings"),
    "embedding_length": ("width", "hidden_size"),
    "feed_forward_length": ("mlp_width", "intermediate_size"),
    "attention.head_count": ("heads", "num_attention_heads"),
    "attention.head_count_kv": ("kv_heads", "num_key_value_heads"),
    "attention.key_length": ("head_size", "head_dim"),
    "attention.value_length": ("head_size", "head_dim"),
    "rope.dimension_count": ("head_size", "head_dim"),
    "attention.layer_norm_rms_epsilon": ("norm_eps", "rms_norm_eps"),
    "rope.freq_base": ("rope_theta", "rope_theta"),
}
ROPE_DIVISORS = "rope_freqs.weight"


def gguf_name(name: str) -> str:
    """Of one of a model's weights, or of an adapter's."""
    ending = next(filter(name.endswith, ENDINGS))
    layer, module = re.search(r"\.(\d+)\.", name), name.removesuffix(ending).rpartition(".")[2]
    return (f"blk.{layer[1]}." if layer else "") + MODULES[module] + ENDINGS[ending]


class Counterpart(NamedTuple):
    name: str
    shuffle: tuple[int, int] | None  # each run of rows, seen as a matrix like this, is transposed


def _shuffle(name: str, config: DecoderConfig) -> tuple[int, int] | None:
    """llama.cpp rotates neighbouring values of a head, where transformers pairs its two halves."""
    rotated = re.search(r"\.[qk]_proj\.", name) and not name.endswith(A_SUFFIX)
    return (2, config.head_size // 2) if rotated else None


class Translated(Weights):
    """Tensors under the other format's names, and with their rows in its order."""

    def __init__(self, source: Weights, counterparts: Mapping[str, Counterpart]):
        self.source, self.counterparts = source, counterparts
        self.forms = {name: source.forms[x.name] for name, x in counterparts.items()}

    def rows(self, name: str, start: int, stop: int) -> HostArray:
        original, shuffle = self.counterparts[name]
        if shuffle is None:
            return self.source.rows(original, start, stop)
        run = shuffle[0] * shuffle[1]
        first = start - start % run
        values = self.source.rows(original, first, stop + -stop % run)
        shuffled = values.reshape(-1, *shuffle, *values.shape[1:]).swapaxes(1, 2)
        return shuffled.reshape(values.shape)[start - first : stop - first]


def to_gguf(weights: Weights, names: Iterable[str], config: DecoderConfig) -> Translated:
    return Translated(weights, {gguf_name(x): Counterpart(x, _shuffle(x, config)) for x in names})


def from_gguf(file: GgufFile, names: Iterable[str], config: DecoderConfig) -> Translated:
    shuffles = {name: _shuffle(name, config) for name in names}
    return Translated(
        file, {x: Counterpart(gguf_name(x), s and s[::-1]) for x, s in shuffles.items()}
    )


def config_to_gguf(config: DecoderConfig) -> tuple[dict[str, Any], dict[str, HostArray]]:
    """The metadata, and the tensors that stand for the rest."""
    fields = {key: getattr(config, field) for key, (field, _) in SIZES.items()}
    divisors = unscaled_frequencies(config.rope_theta, config.head_size) / config.rope_frequencies
    tensors = {}
    if not np.allclose(divisors, divisors[0], rtol=1e-9):
        tensors[ROPE_DIVISORS] = divisors.astype(np.float32)
    elif divisors[0] != 1:
        fields |= {"rope.scaling.type": "linear", "rope.scaling.factor": float(divisors[0])}
    return {f"{config.family}.{key}": value for key, value in fields.items()}, tensors


def config_from_gguf(file: GgufFile) -> DecoderConfig:
    family = file.metadata.get("general.architecture")
    fields = {key.removeprefix(f"{family}."): value for key, value in file.metadata.items()}
    values = {"model_type": family, "tie_word_embeddings": "output.weight" not in file.tensors}
    if "token_embd.weight" in file.tensors:
        values["vocab_size"] = file.tensors["token_embd.weight"].shape[0]
    values |= {name: fields[key] for key, (_, name) in SIZES.items() if key in fields}
    if (scaling := fields.get("rope.scaling.type", "none")) != "none":
        values["rope_scaling"] = {"rope_type": scaling, "factor": fields.get("rope.scaling.factor")}
    config = decoder_config(ConfigFile(values, file.path))
    if file.shapes.get(ROPE_DIVISORS) != (config.head_size // 2,):
        return config
    frequencies = np.divide(config.rope_frequencies, file.read(ROPE_DIVISORS))
    return replace(config, rope_frequencies=tuple(frequencies.tolist()))
