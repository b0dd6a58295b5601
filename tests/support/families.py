"""Tiny random models of each family, saved by transformers."""

import json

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
}
VISION = {
    "hidden_size": 8,
    "intermediate_size": 8,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
    "image_size": 8,
    "patch_size": 4,
}


def save(folder, name, dtype=torch.float32, **changes):
    kind, options = json.loads(json.dumps(FAMILIES[name]))  # transformers alters what it is given
    options = SIZES | options | changes
    if kind == "gemma3":
        options = {"text_config": options, "vision_config": VISION, "mm_tokens_per_image": 4}
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **options)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for weight in model.parameters():
        if weight.ndim == 1:
            weight.data += 0.3 * torch.randn_like(weight)
        elif kind == "gemma3":  # whose outer config sets the spread
            weight.data.normal_(0, 0.15)
    model.to(dtype).save_pretrained(folder)
    models.save_tokenizer(folder)
    return folder


def as_in_transformers_4(folder):
    """Rewrites config.json with rope_theta and rope_scaling, and without layer_types."""
    values = json.loads((folder / "config.json").read_text())
    text = values.get("text_config", values)
    rope = text.pop("rope_parameters", {})
    if "full_attention" in rope:
        text["rope_local_base_freq"] = rope["sliding_attention"]["rope_theta"]
        rope = rope["full_attention"]
    text |= {key: rope.pop(key) for key in ("rope_theta", "partial_rotary_factor") if key in rope}
    kind = rope.pop("rope_type", "default")
    text["rope_scaling"] = (
        None if kind == "default" else {"type" if kind == "longrope" else "rope_type": kind, **rope}
    )
    for key in ("layer_types", "no_rope_layers"):
        text.pop(key, None)
    (folder / "config.json").write_text(json.dumps(values))
