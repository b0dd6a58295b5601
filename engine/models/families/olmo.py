"""OLMo 3, with a norm after each sublayer instead of before it, and norms over all of Q and K."""

from dataclasses import replace

from engine.models.config import FULL, SLIDING, ModelConfig
from engine.models.families import common, gemma
from engine.models.hf_config import HFConfig


def read(config: HFConfig) -> ModelConfig:
    config = config.with_defaults(
        max_position_embeddings=2048,
        rms_norm_eps=1e-5,
        rope_theta=5e5,
        sliding_window=4096,
        pad_token_id=1,
    )
    configs = common.by_layer_type(config)
    model, local = common.read_common(configs[FULL]), common.read_attention(configs[SLIDING])
    sliding = common.sliding_layers(config, lambda layer: (layer + 1) % 4 > 0)
    model = model.with_mixers(local if slides else model.attention for slides in sliding)
    model = model.with_attention(qk_norm="all heads", **common.attention_biases(config))
    model = replace(model, input_norms=False, output_norms=True, names=gemma.NAMES)
    return common.with_windows(model, config, sliding)
