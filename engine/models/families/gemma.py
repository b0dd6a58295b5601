"""Gemma 2 and 3, with norms on both sides of each sublayer and sliding windows in most layers."""

from dataclasses import replace

from engine.models.config import FULL, SLIDING, ModelConfig
from engine.models.families import common
from engine.models.families.common import read_attention, sliding_layers, with_windows
from engine.models.hf_config import HFConfig

NAMES = {
    "attention_output_norm": "post_attention_layernorm",
    "post_attention_layernorm": "pre_feedforward_layernorm",
    "mlp_output_norm": "post_feedforward_layernorm",
}
# A multimodal checkpoint lists only the values that differ from these.
DEFAULTS = {
    **{"hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 26, "head_dim": 256},
    **{"num_attention_heads": 8, "num_key_value_heads": 4, "query_pre_attn_scalar": 256},
    **{"sliding_window": 4096, "tie_word_embeddings": True, "pad_token_id": 0},
}


def read_v2(config: HFConfig) -> ModelConfig:
    config = config.with_defaults(
        **DEFAULTS,
        vocab_size=256_000,
        max_position_embeddings=8192,
        attn_logit_softcapping=50.0,
        final_logit_softcapping=30.0,
    )
    softcap = _softcap(config, "attn_logit_softcapping")
    model = _with_scale_and_biases(read_base(config), config).with_attention(softcap=softcap)
    return with_windows(model, config, sliding_layers(config, lambda layer: layer % 2 == 0))


def read_v3(config: HFConfig) -> ModelConfig:
    """Read Gemma 3, whose sliding-window layers have a RoPE of their own, or EmbeddingGemma."""
    config = config.with_defaults(**DEFAULTS, vocab_size=262_208, max_position_embeddings=131_072)
    if config.get_bool("use_bidirectional_attention"):
        window = config.get_int("sliding_window") // 2 + 1
        causal = config.with_values(use_bidirectional_attention=False, sliding_window=window)
        return read_v3(causal).with_attention(is_causal=False)
    config.require(attn_logit_softcapping=None)
    configs = common.by_layer_type(config)
    model = read_base(configs[FULL].with_values(rope_theta=config.get("rope_theta", 1e6)))
    theta = config.get("rope_local_base_freq", 1e4)
    local = read_attention(configs[SLIDING].with_values(rope_theta=theta))
    period = config.get_int("sliding_window_pattern", 6)
    sliding = sliding_layers(config, lambda layer: (layer + 1) % period > 0)
    model = model.with_mixers(local if slides else model.attention for slides in sliding)
    model = _with_scale_and_biases(model, config).with_attention(qk_norm="each head")
    return with_windows(model, config, sliding)


def read_base(config: HFConfig) -> ModelConfig:
    """Read what every Gemma has, apart from its attention."""
    activation = config.get("hidden_activation", "gelu_pytorch_tanh")
    model = common.read_common(config.with_values(hidden_act=activation))
    return replace(
        model,
        norm="rms plus one",
        output_norms=True,
        overflows_fp16=True,
        logit_softcap=_softcap(config, "final_logit_softcapping"),
        embedding_scale=model.hidden_size**0.5,
        names=NAMES,
    )


def _with_scale_and_biases(model: ModelConfig, config: HFConfig) -> ModelConfig:
    scale = config.get_float("query_pre_attn_scalar") ** -0.5
    return model.with_attention(scale=scale, **common.attention_biases(config))


def _softcap(config: HFConfig, key: str) -> float:
    return config.get_float(key) if config.get(key) else 0.0
