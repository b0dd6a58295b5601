"""Opening a pretrained model or an adapter, from a local folder or the Hugging Face Hub."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from engine.backends.protocol import Backend
from engine.data.tokenization.example_tokenizer import ExampleTokenizer
from engine.errors import InputError
from engine.formats.huggingface import DESCRIPTIONS, TOKENIZER_FILES, ModelFiles, locate
from engine.formats.lineage import Lineage
from engine.formats.peft import ADAPTER_FILES, SavedAdapter
from engine.formats.stamps import Stamp, require_unchanged
from engine.formats.tokenizer import TokenizerFolder
from engine.formats.weights import Weights
from engine.graph.dtypes import DType, float32
from engine.models import loading
from engine.models.adapter_merging import merge_adapter
from engine.models.config import HEAD, ModelConfig
from engine.models.families import declared_dtype, read_config
from engine.models.fingerprint import change_since
from engine.models.language_model import LanguageModel
from engine.models.patched_weights import config_with_adapter, with_saved_embeddings
from engine.nn.adapters import linear_layers
from engine.runtime.device_runner import DeviceRunner


@dataclass(frozen=True, eq=False)
class PretrainedModel:
    """A base model's files and config, perhaps with an adapter. Weights are read on demand."""

    name: str  # as the user gave it
    base: ModelFiles
    base_config: ModelConfig
    adapter: SavedAdapter | None
    stamps: tuple[Stamp, ...] = ()  # of a local base's files, taken when it was opened
    is_checked: bool = False  # whether the config has been checked against the weights

    @staticmethod
    def from_files(name: str, files: ModelFiles) -> PretrainedModel:
        """Open a full model, and check its config against any weights that are on disk."""
        patterns = () if files.revision else (*DESCRIPTIONS, *TOKENIZER_FILES, "*.safetensors")
        stamps = tuple(Stamp.of(path) for x in patterns for path in files.folder.glob(x))
        config = read_config(files)
        if files.has_weights:
            config = loading.stored_config(config, files)
            return PretrainedModel(name, files, config, None, stamps, is_checked=True)
        loading.require_enough_bytes(config, files)
        return PretrainedModel(name, files, config, None, stamps)

    @staticmethod
    def open(name: str, base: str | None = None, revision: str | None = None) -> PretrainedModel:
        """Open a model in order to read its weights. `base` overrides an adapter's own."""
        return PretrainedModel.peek(name, base, revision).resolved()

    @staticmethod
    def peek(name: str, base: str | None = None, revision: str | None = None) -> PretrainedModel:
        """Open a model without downloading its weights."""
        files = ModelFiles.open(locate(name, Path.cwd()), revision)
        if adapter := SavedAdapter.find(files):
            model = open_base(adapter.path, adapter.base, adapter.revision, base)
            model = replace(model.with_adapter(adapter), name=name)
            if base is None and (change := model.change_of_base()):
                message = f"{change}; name the original, or this one, with ‹base›"
                raise InputError(message, adapter.path)
            return model
        return PretrainedModel.from_files(name, files.whole_model())

    def with_adapter(self, adapter: SavedAdapter | None) -> PretrainedModel:
        return replace(self, adapter=adapter and adapter.named_for(self.base_config.base_prefix))

    def resolved(self) -> PretrainedModel:
        """Return this model, after downloading its weights if they could correct its config."""
        config = self.base_config
        if self.is_checked or not (config.tie_embeddings or config.saved_in_nf4):
            return self
        return replace(self, base_config=loading.stored_config(config, self.base), is_checked=True)

    def change_of_base(self) -> str | None:
        """Describe how the base differs from the one the adapter was trained on, if it does."""
        recorded = self.adapter and self.adapter.base_fingerprint
        part = change_since(recorded, self.base, self.base_config)
        return part and f"its base model {self.base.name} has changed since it was trained ({part})"

    @cached_property
    def config(self) -> ModelConfig:
        return config_with_adapter(self.adapter, self.base_config)

    @cached_property
    def tokenizer(self) -> TokenizerFolder:
        """The adapter's tokenizer, which has the template it was trained with, or the base's."""
        if self.adapter and any((self.adapter.path / x).exists() for x in TOKENIZER_FILES):
            return TokenizerFolder(self.adapter.path, self.base.folder)
        return TokenizerFolder(self.base.folder, self.base.folder)

    @property
    def lineage(self) -> Lineage:
        """The models on the Hub that its weights come from, with any adapter merged in."""
        return Lineage.merged([Lineage.of(self.base)]) if self.adapter else Lineage.of(self.base)

    def is_same(self, other: PretrainedModel) -> bool:
        paths = [x.adapter and x.adapter.path for x in (self, other)]
        return self.base == other.base and paths[0] == paths[1]

    def example_tokenizer(self) -> ExampleTokenizer:
        sizes = self.config.vocab_size, self.config.max_position_embeddings
        return ExampleTokenizer(self.tokenizer, *sizes, sentence=self.config.sentence)

    def files(self) -> list[Path]:
        """Return the model's folders, and the model, adapter and run files in them."""
        folders = [self.base.folder, *([self.adapter.path] if self.adapter else [])]
        patterns = (*DESCRIPTIONS, *ADAPTER_FILES, "*.safetensors")
        records = [Path(self.name, x) for x in ("recipe.yaml", "metrics.jsonl", "summary.json")]
        found = [path for folder in folders for x in patterns for path in folder.glob(x)]
        return [*folders, *found, *filter(Path.exists, records)]

    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Return the stored shape of each weight, in the model's order."""
        return dict(loading.stored_shapes(self.config))

    def adapted_stacks(self) -> set[str]:
        """Return the names of the experts' weights that the adapter changes."""
        adapted = {f"{x}.weight" for x in self.adapter.settings.targets} if self.adapter else set()
        return adapted & loading.expert_stacks(self.config).keys()

    @property
    def has_unchanged_mxfp4(self) -> bool:
        """Whether the experts are saved in MXFP4, and no adapter changes any of them."""
        return self.config.saved_in_mxfp4 and not self.adapted_stacks()

    def base_weights(self) -> Weights:
        """Return the weights that the adapter applies to, with any embeddings that it replaces."""
        config, weights = self.config, loading.checked_weights(self.base_config, self.base)
        assert self.resolved().base_config == self.base_config
        return with_saved_embeddings(self.adapter, weights, config) if self.adapter else weights

    def stored_dtypes(self) -> dict[str, DType]:
        """Return the dtypes of the base's weights, but for the tables that the adapter changes.

        Until the weights are downloaded, that is the dtype which config.json declares.
        """
        config, adapter = self.base_config, self.adapter
        if self.base.has_weights:
            infos = loading.checked_weights(config, self.base).infos
            found = {name: info.dtype for name, info in infos.items()}
        else:
            found = dict.fromkeys(loading.stored_shapes(config), declared_dtype(self.base))
        if config.saved_in_fp8:  # a product with a scale is exact only in float32
            linear = {f"{path}.weight" for path in linear_layers(loading.meta_model(config))}
            found |= dict.fromkeys(linear, float32)
        tables = {config.embeddings, HEAD}
        if adapter and (adapter.settings.token_rows or tables & adapter.tensors.infos.keys()):
            return {name: dtype for name, dtype in found.items() if name not in tables}
        return found

    def merged_weights(self, run: DeviceRunner) -> Weights:
        """Return the weights with the adapter merged in, unquantized even if QLoRA trained it."""
        if self.config.saved_in_nf4:
            advice = "name its original with ‹base›" if self.adapter else "use its original"
            raise InputError(f"this model is quantized already; {advice}", self.base.name)
        weights = self.base_weights()
        require_unchanged(self.stamps)  # from here on, each read checks its own file
        return merge_adapter(weights, self.adapter, self.config, run) if self.adapter else weights

    def load(self, backend: Backend, dtype: DType, as_trained: bool = True) -> LanguageModel:
        """Load the model onto a device. With `as_trained`, a QLoRA adapter gets an NF4 base."""
        quantize = as_trained and self.adapter and self.adapter.trained_on_nf4
        config = loading.in_nf4(self.config) if quantize else self.config
        weights, stored = self.base_weights(), self.stored_dtypes()
        return loading.load_model(config, weights, self.adapter, backend, dtype, stored)


def open_base(
    adapter: Path, base: str | None, revision: str | None, override: str | None
) -> PretrainedModel:
    """Open the `base` that an adapter names, or `override` if there is one."""
    if override:
        files = ModelFiles.open(locate(override, Path.cwd()))
    elif not base:
        raise InputError("the adapter does not name its base model; pass ‹base›", adapter)
    else:
        try:
            files = ModelFiles.open(locate(base, Path.cwd()), revision)
        except InputError as error:
            message = f"its base model cannot be opened ({error}); if it has moved, pass ‹base›"
            raise InputError(message, adapter) from None
    if SavedAdapter.find(files := files.whole_model()):
        raise InputError("a base must be a whole model, and this is an adapter", files.name)
    return PretrainedModel.from_files(files.name, files)
