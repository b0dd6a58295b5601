"""The shapes of some published models, with random weights or none.

135m is SmolLM2's, and 1b and 8b are Llama 3's.
"""

import json
import math

import numpy as np

from engine.formats.experts import Fused, InMxfp4
from engine.formats.huggingface import ModelFiles
from engine.formats.safetensors import TensorWriter
from engine.formats.weights import CHUNK_SIZE, TensorInfo, chunk_bounds
from engine.graph.dtypes import bfloat16
from engine.models.families import FAMILIES, read_config
from engine.models.language_model import LanguageModel
from engine.models.loading import expert_stacks

KEYS = (
    *("hidden_size", "intermediate_size", "num_hidden_layers"),
    *("num_attention_heads", "num_key_value_heads", "vocab_size", "tie_word_embeddings"),
)
SHAPES = {
    "tiny": (64, 128, 2, 4, 2, 512, True),
    "135m": (576, 1536, 30, 9, 3, 49152, True),
    "1b": (2048, 8192, 16, 32, 8, 128256, True),
    "8b": (4096, 14336, 32, 32, 8, 128256, False),
}
COMMON = {"model_type": "llama", "max_position_embeddings": 8192}
QWEN3_5 = {"model_type": "qwen3_5_text", "head_dim": 256, "linear_num_key_heads": 16}
GEMMA4 = {"model_type": "gemma4_text", "hidden_size_per_layer_input": 0, "sliding_window": 1024}
GEMMA4 |= {"attention_k_eq_v": True, "num_global_key_value_heads": 4}
LFM2 = {"model_type": "lfm2", "full_attn_idxs": [2, 5, 8, 10, 12, 14]}
QWEN3_MOE = {"model_type": "qwen3_moe", "head_dim": 128, "norm_topk_prob": True}
QWEN3_MOE |= {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}
GPT_OSS = {"model_type": "gpt_oss", "num_local_experts": 32, "dtype": "bfloat16"}
GPT_OSS |= {"quantization_config": {"quant_method": "mxfp4"}}
OTHER_FAMILIES = {
    "qwen3.5-0.8b": (
        (1024, 3584, 24, 8, 2, 248320, True),
        QWEN3_5 | {"linear_num_value_heads": 16},
    ),
    "qwen3.5-27b": (
        (5120, 17408, 64, 24, 4, 248320, False),
        QWEN3_5 | {"linear_num_value_heads": 48},
    ),
    "gemma4-31b": ((5376, 21504, 60, 32, 16, 262144, True), GEMMA4),
    "lfm2-350m": ((1024, 6656, 16, 16, 8, 65536, True), LFM2),
    "qwen3-30b-a3b": ((2048, 6144, 48, 32, 4, 151936, False), QWEN3_MOE),
    "gpt-oss-20b": ((2880, 2880, 24, 64, 8, 201088, False), GPT_OSS),
}


def sizes(shape):
    return dict(zip(KEYS, SHAPES[shape], strict=True))


def save_config(folder, shape, layers=None):
    folder.mkdir()
    numbers, options = OTHER_FAMILIES.get(shape) or (SHAPES[shape], {})
    config = COMMON | dict(zip(KEYS, numbers, strict=True)) | options
    config |= {"num_hidden_layers": layers} if layers else {}
    config["architectures"] = [FAMILIES[config["model_type"]].architecture]
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def save_model(folder, shape, layers=None):
    return save_weights(save_config(folder, shape, layers))


def save_weights(folder):
    """They are windows on one pool, as drawing eight billion would take minutes."""
    config = read_config(ModelFiles.open(str(folder)))
    forms = {
        x: TensorInfo(y.shape, bfloat16) for x, y in LanguageModel(config, bfloat16).slots().items()
    }
    layout, stacks = InMxfp4() if config.saved_in_mxfp4 else Fused(), expert_stacks(config)
    stored = {name: form for name, form in forms.items() if name not in stacks}
    stored |= {
        k: x for stack in stacks.values() for k, x in layout.tensors(stack, bfloat16).items()
    }
    writer, random = TensorWriter({folder / "model.safetensors": stored}), np.random.default_rng(0)
    pool = (0.02 * random.standard_normal(17 * CHUNK_SIZE, "f")).astype(bfloat16)
    for name, form in forms.items():
        shapes = [(stop - start, *form.shape[1:]) for start, stop in chunk_bounds(form.shape)]
        windows = (
            pool[random.integers(16 * CHUNK_SIZE) :][: math.prod(x)].reshape(x) for x in shapes
        )
        if name in stacks:
            layout.write(stacks[name], windows, writer)
        else:
            writer.write(name, [np.ones(form.shape, bfloat16)] if "norm" in name else windows)
    return folder
