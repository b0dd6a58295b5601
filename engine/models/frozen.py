"""A model that a run only reads, such as a teacher, beside the one that it trains."""

import hashlib
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from typing import Literal, NamedTuple

from engine.backends.protocol import Backend
from engine.data.tokenization.example_tokenizer import ExampleTokenizer
from engine.errors import InputError
from engine.formats.digests import tensors_digest, weights_digest
from engine.formats.files import sha256
from engine.graph import dtypes
from engine.graph.dtypes import DType
from engine.models.config import ModelConfig
from engine.models.language_model import LanguageModel
from engine.models.loading import build_model, fill_model, in_nf4
from engine.models.pretrained import PretrainedModel
from engine.models.runnable import Runnable
from engine.nn.embedding import table_layers
from engine.nn.linear import linears

Quantization = Literal["none", "nf4", "int8"]


class DeviceModel(NamedTuple):
    """A model that is laid out for a device, and the function that loads its weights there."""

    network: LanguageModel
    load: Callable[[], None]


@dataclass
class FrozenModel:
    """A model's files, and the format that its weights are to have."""

    name: str
    source: Runnable
    quantize: Quantization = "none"

    @property
    def config(self) -> ModelConfig:
        return in_nf4(self.source.config) if self.quantize == "nf4" else self.source.config

    def tokenizer(self) -> ExampleTokenizer:
        return self.source.example_tokenizer()

    @property
    def is_downloaded(self) -> bool:
        return not isinstance(self.source, PretrainedModel) or self.source.base.has_weights

    def download(self) -> None:
        """Fetch the weights, whose dtypes decide how they are stored, if they are on the Hub."""
        if isinstance(source := self.source, PretrainedModel):
            source.base.fetch_all(source.base.shards())
            self.source = source.resolved()

    def fingerprint(self) -> str:
        """Return a digest of its weights."""
        if isinstance(source := self.source, PretrainedModel):
            parts = [weights_digest(source.base)]
        else:
            parts = [sha256(source.file.path)]
        parts += [tensors_digest(source.adapter.tensors)] if source.adapter else []
        return hashlib.sha256(" ".join(parts).encode()).hexdigest()

    def build(
        self,
        backend: Backend,
        dtype: DType,
        other: LanguageModel | None = None,
        same_weights: Collection[str] = (),
    ) -> DeviceModel:
        """Lay the model out. It uses those of another's frozen weights that are `same_weights`."""
        if self.quantize == "int8" and not backend.int8_levels:
            raise InputError(f"int8 runs only on a CPU, not on {backend.name}", self.name)
        if dtype == dtypes.float16 and self.config.overflows_fp16:
            raise InputError("this model overflows fp16; set precision to bf16 or fp32", self.name)
        source, int8 = self.source, self.quantize == "int8"
        layout = build_model(
            self.config, source.adapter, backend, dtype, source.stored_dtypes(), int8
        )
        shared = set(_share(layout.model, other, same_weights)) if other else set()

        def load() -> None:
            fill_model(layout, source.base_weights(), source.adapter, backend, shared)

        return DeviceModel(layout.model, load)


def _share(model: LanguageModel, other: LanguageModel, names: Collection[str]) -> Iterator[str]:
    """Give a model another's frozen matrices of these names, and yield the ones that it took."""
    for (path, ours), (_, theirs) in (
        zip(linears(model), linears(other), strict=True) if names else ()
    ):
        own = [f"{path}{part}.weight" for part in ours.parts]
        if all(name in names for name in own) and not theirs.weight.requires_grad:
            ours.dense, ours.formats = theirs.dense, theirs.formats
            yield from own
    their_tables = table_layers(other)
    for path, layer in table_layers(model).items():
        if layer.own_slots() and (name := f"{path}.weight") in names:
            mine, weight = layer.table.weight, their_tables[path].table.weight
            if mine.spec == weight.spec and not (mine.requires_grad or weight.requires_grad):
                layer.table.weight = weight
                yield name
