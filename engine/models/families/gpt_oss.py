"""gpt-oss: experts with biases and a clamped SwiGLU, and attention with sinks."""

from dataclasses import replace

from engine.models.config import ModelConfig
from engine.models.families import common
from engine.models.hf_config import HFConfig
from engine.models.rotary import ORIGINAL_CONTEXT

DEFAULTS = {
    **{"head_dim": 64, "num_key_value_heads": 8, "max_position_embeddings": 131_072},
    **{"rms_norm_eps": 1e-5, "rope_theta": 150_000, "sliding_window": 128, "attention_bias": True},
}
ROPE = {"rope_type": "yarn", "factor": 32.0, "truncate": False, ORIGINAL_CONTEXT: 4096}


def read(config: HFConfig) -> ModelConfig:
    config = config.with_defaults(**DEFAULTS)
    config = config.with_values(rope_parameters=config.get("rope_parameters", ROPE))
    model = common.read_common(config).with_attention(sinks=True, **common.attention_biases(config))
    sliding = common.sliding_layers(config, lambda layer: layer % 2 == 0)
    swiglu = config.get_float("swiglu_alpha", 1.702), config.get_float("swiglu_limit", 7)
    moe = common.read_moe(config, model.mlp, default_top_k=4, width_key=None)
    moe = replace(moe, bias=True, clamped_swiglu=swiglu, transposed=True)
    # Its published coefficient is 0.9, at which that loss would outweigh the task's. So it counts
    # only where transformers too would add it.
    is_balanced = config.get_bool("output_router_logits")
    coefficient = common.router_aux_loss_coef(config) if is_balanced else 0.0
    model = common.with_windows(model, config, sliding).with_moe(moe)
    return replace(model, router_aux_loss_coef=coefficient, names={"gate": "router"})
