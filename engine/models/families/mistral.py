"""Mistral, with a window in every layer; Mixtral; and Ministral 3, which scales far queries up."""

from dataclasses import replace

from engine.models.config import ModelConfig
from engine.models.families.common import (
    read_common,
    read_moe,
    router_aux_loss_coef,
    sliding_layers,
    with_windows,
)
from engine.models.hf_config import HFConfig
from engine.models.rotary import ORIGINAL_CONTEXT, rope_section

BETA = "llama_4_scaling_beta"
MINISTRAL_ROPE = {
    **{"rope_type": "yarn", "rope_theta": 1e6, "factor": 16.0, ORIGINAL_CONTEXT: 16_384},
    **{"mscale": 1.0, "mscale_all_dim": 1.0, BETA: 0.1},
}


def read(config: HFConfig) -> ModelConfig:
    config = config.with_defaults(
        num_key_value_heads=8, max_position_embeddings=131_072, sliding_window=4096
    )
    return with_windows(read_common(config), config, sliding_layers(config, lambda layer: True))


def read_mixtral(config: HFConfig) -> ModelConfig:
    config = config.with_defaults(sliding_window=None, rms_norm_eps=1e-5, rope_theta=1e6)
    model = read(config := config.with_defaults(num_experts=8))
    model = model.with_moe(read_moe(config, model.mlp, default_top_k=2, width_key=None))
    return replace(model, router_aux_loss_coef=router_aux_loss_coef(config))


def read_ministral3(config: HFConfig) -> ModelConfig:
    config = config.with_defaults(
        num_key_value_heads=8,
        head_dim=128,
        max_position_embeddings=262_144,
        rms_norm_eps=1e-5,
        pad_token_id=11,
        rope_parameters=MINISTRAL_ROPE,
    )
    model, rope = read_common(config), rope_section(config)
    if rope.get(BETA):
        scaling = rope.get_float(BETA), rope.get_int(ORIGINAL_CONTEXT)
        model = model.with_attention(query_scaling=scaling)
    return with_windows(model, config, [True] * model.num_layers)
