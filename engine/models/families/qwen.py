"""Qwen2, with biases on Q, K and V; Qwen3, with norms on Q and K; and Qwen3.5, a hybrid.

The last two also come as mixtures of experts.
"""

from dataclasses import replace

from engine.models.config import FULL, DeltaNetConfig, MLPConfig, ModelConfig
from engine.models.families import common
from engine.models.families.common import attention_biases, layer_types, read_common
from engine.models.hf_config import HFConfig

LINEAR = DeltaNetConfig.layer_type
DEFAULTS_3_5 = {
    **{"vocab_size": 248_320, "hidden_size": 4096, "intermediate_size": 12_288, "head_dim": 256},
    **{"num_hidden_layers": 32, "num_attention_heads": 16, "num_key_value_heads": 4},
    **{"max_position_embeddings": 32_768, "partial_rotary_factor": 0.25},
}
DEFAULTS_3_MOE = {
    **{"num_key_value_heads": 4, "max_position_embeddings": 32_768, "sliding_window": 4096},
    **{"intermediate_size": 6144, "moe_intermediate_size": 768, "num_experts": 128},
}
DEFAULTS_3_5_MOE = {
    **{"hidden_size": 2048, "num_hidden_layers": 40, "num_key_value_heads": 2},
    **{"moe_intermediate_size": 512, "num_experts": 256},
}


def read_v2(config: HFConfig) -> ModelConfig:
    return _read(config).with_attention(qkv_bias=True)


def read_v3(config: HFConfig) -> ModelConfig:
    model = _read(config.with_defaults(head_dim=128))
    return model.with_attention(qk_norm="each head", **attention_biases(config))


def read_v3_5(config: HFConfig) -> ModelConfig:
    """Read Qwen3.5, most of whose layers are Gated DeltaNets. On text, its M-RoPE is plain RoPE."""
    config = config.with_defaults(**DEFAULTS_3_5)
    config.require(hidden_act="silu", attn_output_gate=True)
    model = replace(read_common(config, partial_rope=True), norm="rms plus one").with_attention(
        qk_norm="each head", output_gate="q_proj", **attention_biases(config)
    )
    linear = DeltaNetConfig(
        config.get_int("linear_num_key_heads", 16),
        config.get_int("linear_num_value_heads", 32),
        config.get_int("linear_key_head_dim", 128),
        config.get_int("linear_value_head_dim", 128),
        common.conv_kernel_size(config, "linear_conv_kernel_dim", 4),
    )
    if linear.num_value_heads % linear.num_key_heads:
        raise config.error("linear_num_value_heads must be a multiple of linear_num_key_heads")
    period = config.get_int("full_attention_interval", 4)
    types = layer_types(config, (LINEAR, FULL), lambda i: LINEAR if (i + 1) % period else FULL)
    return model.with_mixers(linear if x == LINEAR else model.attention for x in types)


def read_v3_moe(config: HFConfig) -> ModelConfig:
    config = config.with_defaults(**DEFAULTS_3_MOE)
    model = read_common(config).with_attention(qk_norm="each head", **attention_biases(config))
    model = common.with_windows(
        model, config, [config.get_bool("use_sliding_window")] * model.num_layers
    )
    step, dense = config.get_int("decoder_sparse_step", 1), config.get("mlp_only_layers", [])
    if not isinstance(dense, list):
        raise config.error("mlp_only_layers must be a list of layers")
    moe = common.read_moe(config, model.mlp, default_top_k=8)
    moe = replace(moe, normalize=config.get_bool("norm_topk_prob"))
    model = model.with_moe(moe, lambda layer: layer not in dense and (layer + 1) % step == 0)
    return replace(model, router_aux_loss_coef=common.router_aux_loss_coef(config))


def read_v3_5_moe(config: HFConfig) -> ModelConfig:
    config = config.with_defaults(**DEFAULTS_3_5_MOE)
    model, shared = read_v3_5(config), config.get_int("shared_expert_intermediate_size", 512)
    moe = replace(
        common.read_moe(config, model.mlp, default_top_k=8), shared_expert=MLPConfig(shared)
    )
    return replace(model.with_moe(moe), router_aux_loss_coef=common.router_aux_loss_coef(config))


def _read(config: HFConfig) -> ModelConfig:
    config = config.with_defaults(
        num_key_value_heads=32, max_position_embeddings=32_768, sliding_window=4096
    )
    model = read_common(config)
    if not config.get_bool("use_sliding_window"):
        return model
    first = config.get_count("max_window_layers", 28)
    return common.with_windows(model, config, common.sliding_layers(config, lambda i: i >= first))
