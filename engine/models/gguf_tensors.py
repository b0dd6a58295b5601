"""The correspondence between a model's or an adapter's weights and a GGUF file's tensors."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import replace

from engine.formats.weights import Counterpart, Translated, Weights
from engine.models.config import DecoderConfig
from engine.models.gguf_config import architecture
from engine.models.loading import meta_model
from engine.nn.adapters import weight_names
from engine.nn.layer import ParamSlice
from engine.nn.lora import A_SUFFIX, B_SUFFIX, EMBEDDING_A, EMBEDDING_B

MODULES = {
    "embed_tokens": "token_embd",
    "embed_positions": "position_embd",
    "norm": "output_norm",
    "lm_head": "output",
    "input_layernorm": "attn_norm",
    "q_proj": "attn_q",
    "k_proj": "attn_k",
    "v_proj": "attn_v",
    "qkv_proj": "attn_qkv",
    "q_norm": "attn_q_norm",
    "k_norm": "attn_k_norm",
    "o_proj": "attn_output",
    "attention_output_norm": "post_attention_norm",
    "post_attention_layernorm": "ffn_norm",
    "gate_proj": "ffn_gate",
    "up_proj": "ffn_up",
    "gate_up_proj": "ffn_up",
    "down_proj": "ffn_down",
    "mlp_output_norm": "post_ffw_norm",
}
SUFFIXES = {
    **dict.fromkeys((A_SUFFIX, EMBEDDING_A), ".weight.lora_a"),
    **dict.fromkeys((B_SUFFIX, EMBEDDING_B), ".weight.lora_b"),
    **{".weight": ".weight", ".bias": ".bias"},
}


class GgufLayout:
    """The GGUF name, orientation and row order of each of a model's weights."""

    def __init__(self, config: DecoderConfig):
        self.config, self.module_names = config, dict[str, str]()
        for name in weight_names(meta_model(replace(config, names={}))):
            module = name.rpartition(".")[0]
            block = "".join(f"blk.{number}." for number in re.findall(r"\.(\d+)\.", name))
            self.module_names[config.hf_name(module)] = block + MODULES[module.rpartition(".")[2]]
        self.transposed = {x for x, param in meta_model(config).slots().items() if param.transposed}

    def name(self, hf_name: str) -> str:
        suffix = next(filter(hf_name.endswith, SUFFIXES))
        return self.module_names[hf_name.removesuffix(suffix)] + SUFFIXES[suffix]

    def to_gguf(self, weights: Weights, names: Iterable[str]) -> Translated:
        return Translated({self.name(x): self._counterpart(weights, x) for x in names})

    def from_gguf(self, file: Weights, names: Iterable[str]) -> Translated:
        def inverse(name: str) -> Counterpart:
            _, _, transposed, shuffle, offset = self._counterpart(file, name)
            unshuffle = shuffle and shuffle[::-1]
            return Counterpart(file, self.name(name), transposed, unshuffle, -offset)

        return Translated({name: inverse(name) for name in names})

    def shapes(self, params: Mapping[str, ParamSlice]) -> dict[str, tuple[int, ...]]:
        """Return the shapes of the GGUF tensors that these parameters become, by GGUF name."""
        return {
            self.name(name): param.stored_shape[:: -1 if self._is_transposed(name) else 1]
            for name, param in params.items()
        }

    def _is_transposed(self, name: str) -> bool:
        return name in self.transposed or name.endswith(EMBEDDING_A)

    def _counterpart(self, weights: Weights, name: str) -> Counterpart:
        config, gguf_name = self.config, self.name(name)
        # For these, llama.cpp's RoPE pairs adjacent values, and transformers' a head's halves.
        is_qk = re.search(r"attn_[qk]\.(weight|bias|weight\.lora_b)$", gguf_name)
        is_permuted = is_qk and architecture(config) in ("llama", "smollm3")
        adds_one = config.norm == "rms plus one" and gguf_name.endswith("norm.weight")
        shuffle = (2, config.head_dim // 2) if is_permuted else None
        return Counterpart(weights, name, self._is_transposed(name), shuffle, float(adds_one))
