"""Writing a model, or an adapter alone, as a GGUF file."""

import math
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import gguf
import numpy as np

from engine.backends.cpu.encoding import Rows, encode
from engine.formats import ollama
from engine.formats.gguf.container import Stored, write_gguf
from engine.formats.gguf.vocabulary import PREFIX, Vocabulary
from engine.formats.weights import InMemory, Weights
from engine.graph.dtypes import HostArray
from engine.models.checkpoint import Checkpoint
from engine.models.gguf_checkpoint import ALPHA, BASE, REVISION
from engine.models.gguf_layout import ROPE_DIVISORS, config_to_gguf, gguf_name, to_gguf
from engine.nn.lora import B_SUFFIX
from engine.quantize.mixing import tensor_type
from engine.quantize.report import Written, relative_error, require_finite
from engine.runtime.offload import Offload

Importance = Mapping[str, HostArray]  # for some weights, how much each input column matters


class Speech:
    """What llama.cpp and Ollama need to talk with a model, and where they will do so otherwise."""

    def __init__(self, model: Checkpoint):
        encoder = model.encoder()
        tokenizer, stop_ids = encoder.tokenizer, encoder.stop_ids()
        vocabulary = Vocabulary(encoder.saved, encoder.vocabulary, tokenizer.opening_ids, stop_ids)
        self.metadata, self.doubts = vocabulary.metadata, vocabulary.doubts
        tokens = self.metadata[PREFIX + "tokens"]
        self.stops, self.template = [tokens[token] for token in stop_ids], None
        if not (jinja := tokenizer.template):
            return
        bos = "".join(tokens[token] for token in tokenizer.opening_ids)  # which Ollama adds itself
        self.template = ollama.go_template(
            lambda messages: jinja.render(messages, open_answer=True).removeprefix(bos)
        )
        if self.template is None:
            self.doubts.append("the chat template is too intricate to restate in the Modelfile")
        elif encoder.saved.template and "strftime_now" in encoder.saved.template.source:
            self.doubts.append("the chat template prints the date, and the Modelfile keeps today's")
        if not jinja.render([{"role": "user", "content": "Hello"}]).startswith(bos):
            self.doubts.append(f"llama.cpp starts a chat with {bos}, and this template does not")

    def modelfile(self, gguf_file: Path) -> str:
        return ollama.modelfile(gguf_file.name, self.template, self.stops)


def write_model(
    path: Path,
    model: Checkpoint,
    speech: Speech,
    file_type: str,
    importance: Importance,
    offload: Offload,
    advance: Callable[[int], None],
) -> list[Written]:
    sizes, derived = config_to_gguf(model.config)
    weights = to_gguf(model.merged(offload), model.shapes(), model.config)
    sources = dict.fromkeys(derived, InMemory(derived)) | dict.fromkeys(weights.forms, weights)
    metadata = {"general.type": "model", **sizes, **speech.metadata}
    importance = {gguf_name(name): columns for name, columns in importance.items()}
    return _write(path, model, metadata, sources, file_type, importance, advance)


def write_adapter(
    path: Path, model: Checkpoint, file_type: str, advance: Callable[[int], None]
) -> list[Written]:
    """llama.cpp multiplies by alpha / rank. That is made 1, as rsLoRA's multiplier is another."""
    assert model.adapter is not None
    settings, factors = model.adapter.settings, model.factors()
    scaled = {x: settings.scale * m if x.endswith(B_SUFFIX) else m for x, m in factors.items()}
    weights = to_gguf(InMemory(scaled), scaled, model.config)
    metadata = {"general.type": "adapter", "adapter.type": "lora", ALPHA: float(settings.rank)}
    metadata |= {"general.base_model.count": 1, BASE: model.base.name}
    metadata |= {REVISION: model.base.revision} if model.base.revision else {}
    return _write(
        path, model, metadata, dict.fromkeys(weights.forms, weights), file_type, {}, advance
    )


def _write(
    path: Path,
    model: Checkpoint,
    metadata: Mapping[str, Any],
    sources: Mapping[str, Weights],
    file_type: str,
    importance: Importance,
    advance: Callable[[int], None],
) -> list[Written]:
    shapes = {name: source.forms[name].shape for name, source in sources.items()}
    tensors = {
        name: Stored(shape, tensor_type(file_type, name, shape, model.config, bool(importance)))
        for name, shape in shapes.items()
    }
    sums = {name: np.zeros(2) for name in tensors}  # of squared errors, and of squared values
    owners: deque[str] = deque()  # of the pieces that are being encoded

    def pieces() -> Iterator[Rows]:
        for name, tensor in tensors.items():
            for piece in sources[name].pieces(name):
                owners.append(name)
                yield Rows(
                    np.atleast_2d(piece), tensor.kind, tensor.row_bytes, importance.get(name)
                )

    def encoded() -> Iterator[HostArray]:
        for data, *squares in encode(pieces()):
            name = owners.popleft()
            require_finite(name, tensors[name].kind, *squares)
            sums[name] += squares
            advance(len(data) * shapes[name][-1] * (name != ROPE_DIVISORS))
            yield data

    general = {
        "general.architecture": model.config.family,
        "general.name": Path(model.name).resolve().name or "model",
        "general.file_type": gguf.LlamaFileType[f"MOSTLY_{file_type.upper()}"].value,
        "general.quantization_version": gguf.GGML_QUANT_VERSION,
    }
    write_gguf(path, general | dict(metadata), tensors, encoded())
    return [
        Written(name, x.kind, math.prod(x.shape), x.nbytes, relative_error(*sums[name]))
        for name, x in tensors.items()
    ]
