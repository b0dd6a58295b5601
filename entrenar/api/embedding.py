"""Embedding texts with a loaded model, in memory or into a .npy file."""

import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from engine.backends.protocol import Backend
from engine.data.examples import Example
from engine.data.tokenization.example_tokenizer import ExampleTokenizer
from engine.errors import InputError
from engine.events import progress, warn
from engine.formats.files import atomic_write
from engine.formats.sentence_transformers import SentenceConfig
from engine.graph.dtypes import HostArray
from engine.models.language_model import LanguageModel
from engine.train import predicting, retrieval
from entrenar.api.arguments import require_integers
from entrenar.results import Result
from entrenar.text import counted

SUFFIX = ".npy"


def kept_dimensions(requested: int | None, sentence: SentenceConfig, whole: int) -> int:
    """Return how many of a vector's `whole` values are kept."""
    require_integers(1, dimensions=requested)
    if requested and requested > whole:
        raise InputError(f"‹dimensions› can be at most {whole:,} with this model")
    return requested or min(sentence.truncate_dim or whole, whole)


def tokenized(
    texts: Sequence[str], tokenizer: ExampleTokenizer, prompt_name: str | None, limit: int
) -> list[Example]:
    """Tokenize texts to embed. As in sentence-transformers, one that is too long is cut."""
    examples = [tokenizer.to_embed(text, prompt_name) for text in texts]
    if long := [number for number, example in enumerate(examples) if len(example) > limit]:
        warn(f"truncated {counted(len(long), 'text')} longer than {limit:,} tokens")
    for number in long:
        examples[number] = tokenizer.to_embed(texts[number], prompt_name, limit)
    return examples


def embed_all(
    model: LanguageModel,
    backend: Backend,
    texts: Sequence[Example],
    dimensions: int,
    normalize: bool,
) -> tuple[HostArray, float]:
    """Return the first `dimensions` values of each text's vector, and the tokens read a second."""
    started, vectors = time.perf_counter(), np.empty((len(texts), dimensions), np.float32)
    with progress("row", len(texts)) as advance:
        for number, vector in enumerate(predicting.embed(model, backend, texts) if texts else ()):
            vectors[number] = vector[:dimensions]
            advance(1)
    rate = sum(map(len, texts)) / (time.perf_counter() - started)
    return retrieval.unit_length(vectors) if normalize else vectors, rate


def check_suffix(output: Path) -> None:
    if output.suffix != SUFFIX:
        raise InputError(f"vectors are written as a NumPy array, to a name in {SUFFIX}", output)


def write_vectors(output: Path, vectors: HostArray, rate: float) -> Result:
    with atomic_write(output) as staged, staged.open("wb") as file:
        np.save(file, vectors)
    rows, dimensions = vectors.shape
    fields = {"rows": rows, "dimensions": dimensions, "output": str(output)}
    text = f"Embedded {counted(rows, 'row')} into {output}, with {dimensions:,} values each"
    return Result(fields | {"tokens_per_second": rate}, text)
