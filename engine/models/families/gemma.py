"""Gemma 2 and Gemma 3: norms on both sides of each sublayer, and windows in most layers."""

from dataclasses import replace

from engine.models.config import ConfigFile, DecoderConfig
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


def read_2(config: ConfigFile) -> DecoderConfig:
    config = config.with_defaults(
        **DEFAULTS,
        vocab_size=256_000,
        max_position_embeddings=8192,
        attn_logit_softcapping=50.0,
        final_logit_softcapping=30.0,
    )
    model = _read(config, "Gemma2ForCausalLM")
    sliding = sliding_layers(config, model.layers, lambda layer: layer % 2 == 0)
    attention_cap = _cap(config, "attn_logit_softcapping")
    return replace(with_windows(model, config, sliding), attention_cap=attention_cap)


def read_3(config: ConfigFile) -> DecoderConfig:
    """Layers with a window have a RoPE of their own."""
    config = config.with_defaults(**DEFAULTS, vocab_size=262_208, max_position_embeddings=131_072)
    config.require(attn_logit_softcapping=None)
    by_kind = config.section("rope_parameters")
    full = {**by_kind.section(FULL).values, **config.section("rope_scaling").values}
    far, near = (
        _read(_with_rope(config, rope, theta), "Gemma3ForCausalLM")
        for rope, theta in (
            (full, config.get("rope_theta", 1e6)),
            (by_kind.section(SLIDING).values, config.get("rope_local_base_freq", 1e4)),
        )
    )
    period = config.count("sliding_window_pattern", 6)
    sliding = sliding_layers(config, far.layers, lambda layer: (layer + 1) % period > 0)
    blocks = tuple((near if slides else far).blocks[0] for slides in sliding)
    return with_windows(replace(far, blocks=blocks, qk_norm=True), config, sliding)


def read_multimodal(config: ConfigFile) -> DecoderConfig:
    """Its language model. The vision tower is not loaded."""
    config.require(architectures=["Gemma3ForConditionalGeneration"])
    text = {**config.section("text_config").values, "model_type": "gemma3_text"}
    text |= {"architectures": None, "tie_word_embeddings": config.get("tie_word_embeddings", True)}
    model = read_3(ConfigFile(text, config.path))
    return replace(model, names=NAMES | {"model": "model.language_model"})


def _read(config: ConfigFile, architecture: str) -> DecoderConfig:
    activation = config.get("hidden_activation", "gelu_pytorch_tanh")
    config = ConfigFile({**config.values, "hidden_act": activation}, config.path)
    model = read_common(config, architecture)
    return replace(
        model,
        norm="rms plus one",
        output_norms=True,
        overflows_fp16=True,
        qkv_bias=config.flag("attention_bias"),
        output_bias=config.flag("attention_bias"),
        attention_scale=config.number("query_pre_attn_scalar") ** -0.5,
        logit_cap=_cap(config, "final_logit_softcapping"),
        embedding_scale=model.width**0.5,
        names=NAMES,
    )


def _with_rope(config: ConfigFile, rope: object, theta: object) -> ConfigFile:
    changes = {"rope_parameters": rope, "rope_scaling": None, "rope_theta": theta}
    return ConfigFile({**config.values, **changes}, config.path)


def _cap(config: ConfigFile, key: str) -> float:
    return config.number(key) if config.get(key) else 0.0
