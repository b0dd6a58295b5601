"""Gemma 4: larger heads in its full layers, shared keys and values, and per-layer embeddings."""

from dataclasses import replace

from engine.models.config import (
    FULL,
    SLIDING,
    AttentionConfig,
    LayerConfig,
    MLPConfig,
    ModelConfig,
    PerLayerEmbeddingConfig,
)
from engine.models.families import common, gemma
from engine.models.hf_config import HFConfig

DEFAULTS = gemma.DEFAULTS | {"num_hidden_layers": 30, "vocab_size": 262_144}
ROPES = {
    SLIDING: {"rope_theta": 1e4},
    FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
}
PER_LAYER_KEYS = {"head_dim", "num_key_value_heads"}


def read(config: HFConfig) -> ModelConfig:
    config = config.with_defaults(sliding_window=512, max_position_embeddings=131_072)
    model = read_unified(config)
    if config.get_bool("enable_moe_block"):
        model = replace(model, layers=tuple(_with_experts(x, config) for x in model.layers))
    if not (size := config.get_count("hidden_size_per_layer_input", 256)):
        return model
    table = PerLayerEmbeddingConfig(config.get_int("vocab_size_per_layer_input", 262_144), size)
    if table.vocab_size < model.vocab_size:
        raise config.error("vocab_size_per_layer_input must be at least vocab_size")
    return replace(model, per_layer_embeddings=table)


def read_unified(config: HFConfig) -> ModelConfig:
    """Read Gemma 4 without per-layer embeddings, as the 12B model is."""
    config = config.with_defaults(sliding_window=1024, max_position_embeddings=262_144)
    config = config.with_defaults(**DEFAULTS)
    if config.get("use_bidirectional_attention") == "vision":  # text is causal all the same
        config = config.with_values(use_bidirectional_attention=None)
    configs = common.by_layer_type(config, ROPES)
    model = replace(gemma.read_base(configs[SLIDING]), norm="rms", layer_scalars=True)
    # transformers makes the last layer a full one, whatever the config says.
    sliding = [*common.sliding_layers(config, lambda layer: (layer + 1) % 6 > 0)[:-1], False]
    first_shared = model.num_layers - config.get_count("num_kv_shared_layers")
    width = model.mlp.intermediate_size * (1 + config.get_bool("use_double_wide_mlp"))
    layers, sources = [], dict[bool, AttentionConfig]()
    for number, slides in enumerate(sliding):
        attention = _attention(configs[SLIDING if slides else FULL], number, slides)
        if number < first_shared:
            layers.append(LayerConfig(sources.setdefault(slides, attention), model.mlp))
        elif slides in sources:
            wider = replace(model.mlp, intermediate_size=width)
            layers.append(LayerConfig(replace(attention, shares_kv=True), wider))
        else:
            raise config.error(f"layer {number} shares keys, and no earlier one is of its type")
        if sources[slides] != attention:
            raise config.error("the layers of one type must have the same heads")
    return replace(model, layers=tuple(layers))


def _with_experts(layer: LayerConfig, config: HFConfig) -> LayerConfig:
    assert isinstance(layer.mlp, MLPConfig)
    moe = common.read_moe(config, layer.mlp, None, top_k_key="top_k_experts")
    return layer._replace(mlp=replace(moe, parallel_mlp=layer.mlp))


def _attention(config: HFConfig, number: int, slides: bool) -> AttentionConfig:
    k_is_v = config.get_bool("attention_k_eq_v") and not slides
    if config.get("per_layer_config") is not None:
        config = config.with_values(**_overrides(config.section("per_layer_config"), number))
    elif not slides:
        config = config.with_values(head_dim=config.get_int("global_head_dim", 512))
        if k_is_v and config.get("num_global_key_value_heads"):
            kv_heads = config.get_int("num_global_key_value_heads")
            config = config.with_values(num_key_value_heads=kv_heads)
    return replace(
        common.read_attention(config),
        window=config.get_int("sliding_window") if slides else None,
        scale=1.0,
        qk_norm="each head",
        v_norm=True,
        k_is_v=k_is_v,
        **common.attention_biases(config),
    )


def _overrides(per_layer: HFConfig, number: int) -> dict[str, object]:
    """Return a layer's entry in per_layer_config, whose keys may be padded with zeros."""
    keys = (key for key in per_layer.values if key.isdecimal() and int(key) == number)
    values = dict(per_layer.section(next(keys, "")).values)
    if unknown := values.keys() - PER_LAYER_KEYS:
        raise per_layer.error(f"the option {min(unknown)} is not supported in per_layer_config")
    return values
