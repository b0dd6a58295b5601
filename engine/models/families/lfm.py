"""LFM2, 2.5 and 3, most of whose layers are short convolutions in place of attention."""

from dataclasses import replace

from engine.models.config import FULL, SLIDING, MixerConfig, ModelConfig, ShortConvConfig
from engine.models.families import common
from engine.models.hf_config import HFConfig

CONV = ShortConvConfig.layer_type
NAMES = {
    **{"norm": "embedding_norm", "input_layernorm": "operator_norm"},
    **{"post_attention_layernorm": "ffn_norm", "mlp": "feed_forward"},
    **{"gate_proj": "w1", "up_proj": "w3", "down_proj": "w2"},
    **{"attention_output_norm": "post_operator_norm", "mlp_output_norm": "post_ffn_norm"},
}
NAMES_2 = NAMES | {"o_proj": "out_proj", "q_norm": "q_layernorm", "k_norm": "k_layernorm"}
DEFAULTS_MOE = {"num_experts": 32, "moe_intermediate_size": 1792}
DEFAULTS_MOE |= {"use_expert_bias": True, "norm_topk_prob": True}
ROPES_3 = {
    SLIDING: {"rope_theta": 1e4},
    FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.5, "rope_theta": 1e6},
}


def read_v2(config: HFConfig) -> ModelConfig:
    config = config.with_defaults(num_key_value_heads=8, pad_token_id=0, block_ffn_dim_multiplier=1)
    tied = config.get("tie_embedding", config.get("tie_word_embeddings"))
    model = _read(config.with_values(intermediate_size=_width(config), tie_word_embeddings=tied))
    full = config.get("full_attn_idxs", list(range(model.num_layers)))
    if not isinstance(full, list):
        raise config.error("full_attn_idxs must be a list of layers")
    types = common.layer_types(config, (CONV, FULL), lambda layer: FULL if layer in full else CONV)
    model = model.with_mixers(_conv(config, 3) if x == CONV else model.attention for x in types)
    return replace(model.with_attention(qk_norm="each head"), names=NAMES_2)


def read_v2_moe(config: HFConfig) -> ModelConfig:
    """Read LFM2-MoE, whose first layers are dense and whose routers score by a sigmoid."""
    config = config.with_defaults(**DEFAULTS_MOE)
    model = read_v2(config.with_values(block_auto_adjust_ff_dim=False, block_ff_dim=None))
    moe = replace(
        common.read_moe(config, model.mlp, default_top_k=4),
        scoring="sigmoid",
        normalize=config.get_bool("norm_topk_prob"),
        scale=config.get_float("routed_scaling_factor", 1),
        choice_bias=config.get_bool("use_expert_bias"),
    )
    return model.with_moe(moe, lambda layer: layer >= config.get_count("num_dense_layers", 2))


def read_v3(config: HFConfig) -> ModelConfig:
    """Read LFM3, which adds sliding windows, a gate for each head, and norms after sublayers."""
    config = config.with_defaults(num_key_value_heads=4, head_dim=128, pad_token_id=124_893)
    config = config.with_defaults(use_sandwich_norm=True, use_attention_gate=True)
    configs = common.by_layer_type(config, ROPES_3)
    model, window = _read(configs[FULL]), config.get_int("sliding_window", 256)
    mixers: dict[str, MixerConfig] = {CONV: _conv(config, 7), FULL: model.attention}
    mixers[SLIDING] = replace(common.read_attention(configs[SLIDING]), window=window)
    pattern = (SLIDING, CONV, FULL, CONV)
    types = common.layer_types(config, mixers, lambda layer: pattern[layer % 4] if layer else CONV)
    model = model.with_mixers(mixers[x] for x in types).with_attention(
        qk_norm="each head",
        output_gate="g_proj" if config.get_bool("use_attention_gate") else None,
        **common.attention_biases(config),
    )
    return replace(model, output_norms=config.get_bool("use_sandwich_norm"), names=NAMES)


def _read(config: HFConfig) -> ModelConfig:
    return common.read_common(
        config.with_defaults(max_position_embeddings=128_000, rope_theta=1e6).with_values(
            rms_norm_eps=config.get_float("norm_eps", 1e-5),
            tie_word_embeddings=config.get("tie_word_embeddings", True),
        )
    )


def _conv(config: HFConfig, kernel_size: int) -> ShortConvConfig:
    kernel_size = common.conv_kernel_size(config, "conv_L_cache", kernel_size)
    return ShortConvConfig(kernel_size, config.get_bool("conv_bias"))


def _width(config: HFConfig) -> int:
    """Return the MLP's width, which by default is not the one that the config states."""
    width = config.get_int("block_ff_dim" if config.get("block_ff_dim") else "intermediate_size")
    if not config.get("block_auto_adjust_ff_dim", True):
        return width
    if config.get("block_ffn_dim_multiplier") is None:
        return 2 * width // 3
    width = int(config.get_float("block_ffn_dim_multiplier") * (2 * width // 3))
    return width + -width % config.get_int("block_multiple_of", 256)
