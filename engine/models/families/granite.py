"""Granite: Llama with multipliers on its embeddings, attention scores, sublayers and logits."""

from dataclasses import replace

from engine.models.config import FULL, ModelConfig
from engine.models.families import common, llama
from engine.models.hf_config import HFConfig

MAMBA = "linear_attention"  # as transformers names a Mamba layer's type
HYBRID_NAMES = {"mlp": "shared_mlp", "gate_up_proj": "input_linear", "down_proj": "output_linear"}
MOE_NAMES = {"mlp": "block_sparse_moe", "gate": "router"}


def read(config: HFConfig) -> ModelConfig:
    return replace(
        llama.read(config).with_attention(scale=config.get_float("attention_multiplier", 1)),
        embedding_scale=config.get_float("embedding_multiplier", 1),
        residual_multiplier=config.get_float("residual_multiplier", 1),
        logit_scale=1 / config.get_float("logits_scaling", 1),
    )


def read_moe(config: HFConfig) -> ModelConfig:
    model = read(config := config.with_defaults(num_experts=8))
    model = model.with_moe(common.read_moe(config, model.mlp, default_top_k=2, width_key=None))
    return replace(model, router_aux_loss_coef=common.router_aux_loss_coef(config), names=MOE_NAMES)


def read_hybrid(config: HFConfig) -> ModelConfig:
    """Read a dense Granite 4.0, which has the layout of the hybrids and of those with experts."""
    if MAMBA in common.layer_types(config, (MAMBA, FULL), lambda layer: MAMBA):
        raise common.lacking(config, "Mamba-2 layers")
    if config.get("num_local_experts", 8):
        raise common.lacking(config, "Granite's shared expert")
    width = config.get_int("shared_intermediate_size", 1024)
    model = read(config.with_values(intermediate_size=width, mlp_bias=False)).with_mlp(fused=True)
    if config.get("position_embedding_type") != "rope":
        model = model.with_attention(rotary=None)
    return replace(model, names=HYBRID_NAMES)
