"""Gemma 2 and 3, with norms on both sides of each sublayer and sliding windows in most layers."""

from dataclasses import replace

from engine.models.config import DecoderConfig, HFConfig
from engine.models.families.common import FULL, SLIDING, read_common, sliding_layers, with_windows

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


def read_v2(config: HFConfig) -> DecoderConfig:
    config = config.with_defaults(
        **DEFAULTS,
        vocab_size=256_000,
        max_position_embeddings=8192,
        attn_logit_softcapping=50.0,
        final_logit_softcapping=30.0,
    )
    model = _read(config, "Gemma2ForCausalLM")
    sliding = sliding_layers(config, model.num_layers, lambda layer: layer % 2 == 0)
    softcap = _softcap(config, "attn_logit_softcapping")
    return replace(with_windows(model, config, sliding), attention_softcap=softcap)


def read_v3(config: HFConfig) -> DecoderConfig:
    """Read Gemma 3, whose sliding-window layers have a RoPE of their own."""
    config = config.with_defaults(**DEFAULTS, vocab_size=262_208, max_position_embeddings=131_072)
    config.require(attn_logit_softcapping=None)
    by_type = config.section("rope_parameters")
    full = {**by_type.section(FULL).values, **config.section("rope_scaling").values}

    def with_rope(rope: object, theta: object) -> DecoderConfig:
        changed = config.with_values(rope_parameters=rope, rope_scaling=None, rope_theta=theta)
        return _read(changed, "Gemma3ForCausalLM")

    model = with_rope(full, config.get("rope_theta", 1e6))
    local = with_rope(by_type.section(SLIDING).values, config.get("rope_local_base_freq", 1e4))
    period = config.get_int("sliding_window_pattern", 6)
    sliding = sliding_layers(config, model.num_layers, lambda i: (i + 1) % period > 0)
    layers = tuple((local if slides else model).layers[0] for slides in sliding)
    return with_windows(replace(model, layers=layers, qk_norm=True), config, sliding)


def read_multimodal(config: HFConfig) -> DecoderConfig:
    """Read the language model of a multimodal Gemma 3. The vision tower is not loaded."""
    config.require(architectures=["Gemma3ForConditionalGeneration"])
    text = {**config.section("text_config").values, "model_type": "gemma3_text"}
    text |= {"architectures": None, "tie_word_embeddings": config.get("tie_word_embeddings", True)}
    model = read_v3(HFConfig(text, config.path))
    return replace(model, names=NAMES | {"model": "model.language_model"})


def _read(config: HFConfig, architecture: str) -> DecoderConfig:
    activation = config.get("hidden_activation", "gelu_pytorch_tanh")
    model = read_common(config.with_values(hidden_act=activation), architecture)
    return replace(
        model,
        norm="rms plus one",
        output_norms=True,
        overflows_fp16=True,
        qkv_bias=config.get_bool("attention_bias"),
        output_bias=config.get_bool("attention_bias"),
        attention_scale=config.get_float("query_pre_attn_scalar") ** -0.5,
        logit_softcap=_softcap(config, "final_logit_softcapping"),
        embedding_scale=model.hidden_size**0.5,
        names=NAMES,
    )


def _softcap(config: HFConfig, key: str) -> float:
    return config.get_float(key) if config.get(key) else 0.0
