"""Tiny random models of each family, saved by transformers."""

import json
import re
import warnings

import torch
import transformers

from tests.support import models

SIZES = {
    **{"vocab_size": 328, "hidden_size": 32, "intermediate_size": 56, "num_hidden_layers": 2},
    **{"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 256},
    **{"initializer_range": 0.15, "bos_token_id": 0, "eos_token_id": 2, "pad_token_id": 2},
}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
GEMMA = {"head_dim": 16, "query_pre_attn_scalar": 16, "sliding_window": 5}
GEMMA3 = GEMMA | {
    "num_hidden_layers": 6,
    "rope_parameters": {
        "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 500.0},
        "sliding_attention": {"rope_type": "default", "rope_theta": 50.0},
    },
}
LONGROPE = {
    "rope_type": "longrope",
    "partial_rotary_factor": 0.75,
    "short_factor": [1.0, 1.5, 2.0],
    "long_factor": [2.0, 5.0, 9.0],
}
# Unequal key and value heads show their order in GGUF, which needs them to be of one size.
QWEN3_5 = {
    **{"num_hidden_layers": 3, "full_attention_interval": 2, "head_dim": 16},
    **{"linear_num_key_heads": 2, "linear_num_value_heads": 6},
    **{"linear_key_head_dim": 8, "linear_value_head_dim": 8},
}
SLIDING, FULL = "sliding_attention", "full_attention"
GEMMA4 = {"head_dim": 8, "global_head_dim": 16, "sliding_window": 5, "final_logit_softcapping": 2.0}
GEMMA4_E = GEMMA4 | {
    **{"num_hidden_layers": 4, "layer_types": [SLIDING, FULL] * 2, "num_kv_shared_layers": 2},
    **{"hidden_size_per_layer_input": 6, "vocab_size_per_layer_input": 328},
    "use_double_wide_mlp": True,
}
GEMMA4_K_IS_V = GEMMA4 | {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
LFM2 = {"num_hidden_layers": 3, "full_attn_idxs": [1], "block_multiple_of": 8}
MINISTRAL_ROPE = {"mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.5}
MINISTRAL_ROPE |= YARN | {"original_max_position_embeddings": 8, "rope_theta": 100.0}
MINISTRAL = {"head_dim": 16, "rope_parameters": MINISTRAL_ROPE}
OLMO3_ROPES = {
    FULL: YARN | {"rope_theta": 5e5},
    SLIDING: {"rope_type": "default", "rope_theta": 5e5},
}
GRANITE = {
    **{"embedding_multiplier": 3.0, "attention_multiplier": 0.2},
    **{"residual_multiplier": 0.4, "logits_scaling": 1.5},
}
GRANITE4 = GRANITE | {
    **{"layer_types": ["attention"] * 2, "num_local_experts": 0, "mamba_n_heads": 4},
    **{"shared_intermediate_size": 40, "position_embedding_type": "rope"},
}
MOE = {"num_experts_per_tok": 2, "moe_intermediate_size": 24, "router_aux_loss_coef": 0.0}
QWEN3_MOE = MOE | {"num_experts": 6, "head_dim": 16, "norm_topk_prob": True}
QWEN3_5_MOE = QWEN3_5 | MOE | {"num_experts": 5, "shared_expert_intermediate_size": 20}
GEMMA4_MOE = GEMMA4_K_IS_V | {
    **{"enable_moe_block": True, "num_experts": 5, "top_k_experts": 3},
    **{"moe_intermediate_size": 24, "hidden_size_per_layer_input": 0},
}
# An intermediate size of 32 makes whole panels of gate and up, and whole blocks of MXFP4.
FEW_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2, "router_aux_loss_coef": 0.0}
GPT_OSS = FEW_EXPERTS | {"intermediate_size": 32, "head_dim": 16, "sliding_window": 5}
LFM2_MOE = MOE | {
    **{"num_hidden_layers": 3, "layer_types": ["conv", FULL, "conv"], "num_dense_layers": 1},
    **{"num_experts": 5},
}
# Each has the kind of config and its options. llama.cpp can run those in RUN_BY_LLAMA_CPP.
RUN_BY_LLAMA_CPP = {
    "llama, with biases": ("llama", {"attention_bias": True, "mlp_bias": True}),
    "mistral": ("mistral", {"sliding_window": None, "head_dim": 16}),
    "qwen2": ("qwen2", {"tie_word_embeddings": True, "rope_parameters": YARN}),
    "qwen3": ("qwen3", {"head_dim": 16}),
    "gemma2": ("gemma2", GEMMA | {"attn_logit_softcapping": 1.5, "final_logit_softcapping": 2.0}),
    "gemma3": ("gemma3_text", GEMMA3),
    "gemma3, multimodal": ("gemma3", GEMMA3),
    "phi3": ("phi3", {}),
    "phi4": ("phi3", {"rope_parameters": LONGROPE, "original_max_position_embeddings": 8}),
    "smollm3": ("smollm3", {"num_hidden_layers": 4}),
    "gpt2": ("gpt2", {"n_inner": 56}),
    "qwen3.5, multimodal": ("qwen3_5", QWEN3_5),
    "gemma4, multimodal": ("gemma4", GEMMA4_E),
    "gemma4, unified": ("gemma4_unified", GEMMA4_K_IS_V),
    "lfm2": ("lfm2", LFM2),
    "ministral3, multimodal": ("mistral3", MINISTRAL | {"model_type": "ministral3"}),
    "olmo3": (
        "olmo3",
        {"num_hidden_layers": 4, "sliding_window": 5, "rope_parameters": OLMO3_ROPES},
    ),
    "granite4": ("granitemoehybrid", GRANITE4),
    "qwen3-moe": ("qwen3_moe", QWEN3_MOE),
    "qwen3.5-moe, multimodal": ("qwen3_5_moe", QWEN3_5_MOE),
    "mixtral": ("mixtral", FEW_EXPERTS),
    "gemma4-moe": ("gemma4_text", GEMMA4_MOE),
    "gpt-oss": ("gpt_oss", GPT_OSS),
    "lfm2-moe": ("lfm2_moe", LFM2_MOE),
    "granite-moe": ("granitemoe", GRANITE | FEW_EXPERTS),
}
FAMILIES = RUN_BY_LLAMA_CPP | {
    "mistral, with a window": ("mistral", {"sliding_window": 4}),
    "qwen2, with windows": (
        "qwen2",
        {"use_sliding_window": True, "sliding_window": 3, "max_window_layers": 1},
    ),
    "qwen3, with biases and its own YaRN": (
        "qwen3",
        {
            "head_dim": 8,
            "attention_bias": True,
            "rope_parameters": YARN | {"beta_fast": 4.0, "attention_factor": 1.3},
        },
    ),
    "gemma2, scaled otherwise": ("gemma2", GEMMA | {"query_pre_attn_scalar": 5}),
    "qwen3.5, with wider values": (
        "qwen3_5_text",
        QWEN3_5
        | {"linear_value_head_dim": 12, "linear_conv_kernel_dim": 3, "attention_bias": True},
    ),
    "lfm2, with biases": ("lfm2", LFM2 | {"conv_bias": True}),
    "lfm3": (
        "lfm3",
        {"num_hidden_layers": 3, "layer_types": ["conv", SLIDING, FULL], "sliding_window": 5}
        | {"head_dim": 8},
    ),
    "granite": ("granite", GRANITE | {"mlp_bias": True}),
    "qwen3-moe, with dense layers": (
        "qwen3_moe",
        QWEN3_MOE
        | {"num_hidden_layers": 4, "decoder_sparse_step": 2, "mlp_only_layers": [3]}
        | {"norm_topk_prob": False, "num_experts_per_tok": 1},
    ),
    "lfm2-moe, scaled": (
        "lfm2_moe",
        LFM2_MOE
        | {"routed_scaling_factor": 1.5, "use_expert_bias": False, "norm_topk_prob": False},
    ),
    "qwen3.5-moe": ("qwen3_5_moe_text", QWEN3_5_MOE),
    "gpt-oss, clamped": ("gpt_oss", GPT_OSS | {"swiglu_limit": 0.5, "swiglu_alpha": 1.2}),
}
TOWER = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
IMAGES = TOWER | {"image_size": 8, "patch_size": 4}
GEMMA4_AUDIO = {"subsampling_conv_channels": [4, 4], "output_proj_dims": 8}
GEMMA4_VISION = {"num_key_value_heads": 1, "head_dim": 8, "position_embedding_size": 4}
# The other parts of a multimodal model, by the kind of its config.
WRAPPERS = {
    "gemma3": {"vision_config": IMAGES, "mm_tokens_per_image": 4},
    "qwen3_5": {"vision_config": IMAGES | {"depth": 1, "num_heads": 1, "out_hidden_size": 32}},
    "gemma4": {"vision_config": IMAGES | GEMMA4_VISION, "audio_config": TOWER | GEMMA4_AUDIO},
    "gemma4_unified": {
        "vision_config": {"patch_size": 2, "mm_embed_dim": 8, "output_proj_dims": 8},
        "audio_config": {"audio_embed_dim": 8},
    },
    "mistral3": {"vision_config": IMAGES, "image_token_index": 327},
}
WRAPPERS["qwen3_5_moe"] = WRAPPERS["qwen3_5"]


def save(folder, name, dtype=torch.float32, **changes):
    kind, options = json.loads(json.dumps(FAMILIES[name]))  # transformers alters what it is given
    options = SIZES | options | changes
    spread = options["initializer_range"]
    if kind in WRAPPERS:
        options = {"text_config": options, **json.loads(json.dumps(WRAPPERS[kind]))}
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **options)
    model = models.auto_class(config).from_config(config)
    for key, weight in model.state_dict().items():
        if key.endswith("A_log"):  # transformers' own would let no state last for a chunk
            weight.uniform_(-5, 1)
        elif weight.ndim == 1 or key.endswith("_proj_bias"):
            weight += 0.3 * torch.randn_like(weight)
        elif kind in WRAPPERS and weight.ndim:  # whose outer config sets the spread
            weight.normal_(0, spread)
    model.to(dtype).save_pretrained(folder)
    models.save_tokenizer(folder)
    return folder


EXPERTS = ["experts.gate_up_proj", "experts.down_proj"]


def has_experts(model):
    config = transformers.AutoConfig.from_pretrained(model).get_text_config()
    return any(getattr(config, key, None) for key in ("num_experts", "num_local_experts"))


def save_adapter(folder, model, **options):
    """On the language model's linear layers, and on its experts."""
    names = r"\w+_proj|c_attn|c_fc|in_proj_\w+|w[123]|\w+put_linear|per_layer_\w*(gate|projection)"
    targets = rf"(?!.*(vis|audio)).*\.({names})"
    if has_experts(model):
        text = "(?!.*(vis|audio|router)).*"
        modules = models.load(model).named_modules()
        linear = (name for name, x in modules if isinstance(x, torch.nn.Linear))
        targets = [x for x in linear if re.fullmatch(rf"{text}\.({names})", x)]
        options = {"target_parameters": EXPERTS} | options
    with warnings.catch_warnings(action="ignore"):  # of GPT-2's fan_in_fan_out
        models.save_adapter(folder, model, target_modules=targets, **options)
    if isinstance(targets, list):  # PEFT shortens them, and on loading takes those for experts' too
        path = folder / "adapter_config.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | {"target_modules": targets}))
    return folder


def as_in_transformers_4(folder):
    """Rewrites config.json with rope_theta and rope_scaling, and without layer_types."""
    values = json.loads((folder / "config.json").read_text())
    text = values.get("text_config", values)
    if text["model_type"].startswith(("qwen3_5", "gemma4", "lfm3")):  # which came with version 5
        return
    rope = text.pop("rope_parameters", {})
    if "full_attention" in rope:
        text["rope_local_base_freq"] = rope["sliding_attention"]["rope_theta"]
        rope = rope["full_attention"]
    text |= {key: rope.pop(key) for key in ("rope_theta", "partial_rotary_factor") if key in rope}
    kind = rope.pop("rope_type", "default")
    text["rope_scaling"] = (
        None if kind == "default" else {"type" if kind == "longrope" else "rope_type": kind, **rope}
    )
    if text["model_type"] not in ("granitemoehybrid", "lfm2_moe"):  # which have no other rule
        text.pop("layer_types", None)
    text.pop("no_rope_layers", None)
    (folder / "config.json").write_text(json.dumps(values))
