"""Phi-3 and Phi-4, whose checkpoints fuse Q, K and V, and gate and up."""

from dataclasses import replace

from engine.models.config import ModelConfig
from engine.models.families.common import read_common, with_windows
from engine.models.hf_config import HFConfig
from engine.models.rotary import rope_section


def read(config: HFConfig) -> ModelConfig:
    config = config.with_defaults(
        max_position_embeddings=4096,
        original_max_position_embeddings=4096,
        rms_norm_eps=1e-5,
        pad_token_id=32_000,
    )
    rope = rope_section(config)
    if rope.get("rope_type") in ("su", "yarn"):  # the first releases' names for LongRoPE
        config = config.with_values(rope_scaling={**rope.values, "rope_type": "longrope"})
    model = read_common(config, partial_rope=True)
    model = with_windows(model, config, [True] * model.num_layers)
    outputs = config.get_probability("resid_pdrop")
    dropout = model.dropout._replace(attention_output=outputs, mlp_output=outputs)
    return replace(model, dropout=dropout).with_attention(fused=True).with_mlp(fused=True)
