"""The shapes of SmolLM2-135M, Llama 3.2 1B and Llama 3.1 8B, with random weights or none."""

import json

import numpy as np

from engine.formats.huggingface import ModelFiles
from engine.formats.safetensors import TensorWriter
from engine.formats.weights import CHUNK_SIZE, TensorInfo
from engine.graph.dtypes import bfloat16
from engine.models.decoder import LanguageModel
from engine.models.families import read_config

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


def sizes(shape):
    return dict(zip(KEYS, SHAPES[shape], strict=True))


def save_config(folder, shape):
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(COMMON | sizes(shape)))
    return folder


def save_model(folder, shape):
    return save_weights(save_config(folder, shape))


def save_weights(folder):
    """They are windows on one pool, as drawing eight billion would take minutes."""
    config = read_config(ModelFiles.open(str(folder)))
    forms = {
        x: TensorInfo(y.shape, bfloat16) for x, y in LanguageModel(config, bfloat16).slots().items()
    }
    writer, random = TensorWriter({folder / "model.safetensors": forms}), np.random.default_rng(0)
    pool = (0.02 * random.standard_normal(17 * CHUNK_SIZE, "f")).astype(bfloat16)
    for name, form in forms.items():
        lengths = [min(CHUNK_SIZE, form.size - start) for start in range(0, form.size, CHUNK_SIZE)]
        windows = (pool[random.integers(16 * CHUNK_SIZE) :][:length] for length in lengths)
        writer.write(name, [np.ones(form.shape, bfloat16)] if "norm" in name else windows)
    return folder
