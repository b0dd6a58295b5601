"""The shapes of Llama 3.2 1B and Llama 3.1 8B, as model folders with random weights or none."""

import json

import numpy as np

from engine.formats.huggingface import ModelFiles
from engine.formats.safetensors import TensorWriter
from engine.formats.weights import Form
from engine.graph.dtypes import bfloat16
from engine.models.decoder import LanguageModel
from engine.models.families import read_config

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
    forms = {x: Form(y.shape, bfloat16) for x, y in LanguageModel(config, bfloat16).slots().items()}
    writer, random = TensorWriter({folder / "model.safetensors": forms}), np.random.default_rng(0)
    for name, (size, _) in forms.items():
        values = np.ones(size) if "norm" in name else 0.02 * random.standard_normal(size, "f")
        writer.write(name, [values])
    return folder
