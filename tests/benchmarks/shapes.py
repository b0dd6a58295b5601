"""The shapes of Llama 3.2 1B and Llama 3.1 8B, as model folders with random weights or none."""

import json

import numpy as np

from engine.formats.huggingface import ModelFiles
from engine.formats.safetensors import write_tensors
from engine.graph.dtypes import bfloat16
from engine.models.decoder import LanguageModel
from engine.models.loading import read_config

KEYS = ("hidden_size", "intermediate_size", "num_hidden_layers", "tie_word_embeddings")
SHAPES = {"1b": (2048, 8192, 16, True), "8b": (4096, 14336, 32, False)}
COMMON = {
    "model_type": "llama",
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "max_position_embeddings": 8192,
}


def save_config(folder, shape):
    folder.mkdir()
    config = COMMON | dict(zip(KEYS, SHAPES[shape], strict=True))
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def save_model(folder, shape):
    config = read_config(ModelFiles.open(str(save_config(folder, shape))))
    layout = {
        name: (x.shape, bfloat16) for name, x in LanguageModel(config, bfloat16).slots().items()
    }
    random = np.random.default_rng(0)

    def values(name):
        size = layout[name][0]
        return np.ones(size) if "norm" in name else 0.02 * random.standard_normal(size, np.float32)

    write_tensors(folder / "model.safetensors", layout, values)
    return folder
