"""The files of a sentence-transformers folder, which say how hidden states become one vector.

Both the old and the new form are read. The old one is written, as every version loads it.
"""

import json
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self, TypeAlias

from engine.errors import InputError, placed, suggestion
from engine.formats.files import read_json, write_json
from engine.formats.huggingface import SENTENCE_FILES, WEIGHTS, ModelFiles
from engine.formats.safetensors import TensorFiles, TensorWriter
from engine.formats.text import read_text
from engine.formats.weights import Counterpart, TensorInfo, Translated, Weights
from engine.graph.dtypes import HostArray

Pooling: TypeAlias = Literal[
    "cls", "mean", "max", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"
]

MODULES, TRANSFORMER_CONFIG, MODEL_CONFIG = SENTENCE_FILES
MODULE_FOLDER = re.compile(r"\d+_(Pooling|Dense|Normalize)")
PROJECTIONS = "projections."  # the prefix of our names for the Dense modules' weights
POOLING_FLAGS: dict[Pooling, str] = {
    "cls": "pooling_mode_cls_token",
    "mean": "pooling_mode_mean_tokens",
    "max": "pooling_mode_max_tokens",
    "mean_sqrt_len_tokens": "pooling_mode_mean_sqrt_len_tokens",
    "weightedmean": "pooling_mode_weightedmean_tokens",
    "lasttoken": "pooling_mode_lasttoken",
}
ACTIVATIONS = {
    "identity": "torch.nn.modules.linear.Identity",
    "tanh": "torch.nn.modules.activation.Tanh",
    "relu": "torch.nn.modules.activation.ReLU",
    "gelu_exact": "torch.nn.modules.activation.GELU",
}
ROLES = ("query", "document")
DOCUMENT_PROMPTS = ("document", "passage", "corpus")  # in the order that encode_document tries


class DenseConfig(NamedTuple):
    """The settings of a Dense module: a linear layer and an activation, after the pooling."""

    out_features: int
    bias: bool
    activation: str
    folder: str  # that it was read from


@dataclass(frozen=True)
class SentenceConfig:
    """How an embedding model reads a text, and turns its hidden states into one vector."""

    pooling: Pooling = "mean"
    dense: tuple[DenseConfig, ...] = ()
    normalize: bool = False
    prompts: tuple[tuple[str, str], ...] = ()  # each with its name
    default_prompt_name: str | None = None
    max_seq_length: int | None = None  # by default the model's context
    do_lower_case: bool = False
    truncate_dim: int | None = None  # the values that a vector is cut to, when it is used
    similarity_fn_name: str = "cosine"

    @property
    def has_prompts(self) -> bool:
        return any(text for _, text in self.prompts)

    def prompt(self, name: str | None) -> str:
        """Return a prompt. Any model has "query" and "document", if only as its default one."""
        prompts = dict(self.prompts)
        if name not in (None, *ROLES, *prompts):
            known = dict.fromkeys([*ROLES, *prompts])
            raise InputError(f"this model has no prompt '{name}'; {suggestion(str(name), known)}")
        names = DOCUMENT_PROMPTS if name == "document" else (name,)
        found = (prompts[x] for x in (*names, self.default_prompt_name) if x in prompts)
        return next(found, "")

    def within(self, context: int) -> Self:
        """Return the settings with a `max_seq_length` that a model of this context can take."""
        return replace(self, max_seq_length=min(self.max_seq_length or context, context))

    def dimensions(self, hidden_size: int) -> int:
        return self.dense[-1].out_features if self.dense else hidden_size


def read_sentence_config(files: ModelFiles) -> SentenceConfig | None:
    """Return the settings in a folder, or None if it has no modules that pool."""
    if not (path := files.folder / MODULES).exists():
        return None
    try:
        with placed(path):
            return _read(files, json.loads(read_text(path)))
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        message = f"its sentence-transformers modules are not readable: {error!r}"
        raise InputError(message, files.folder) from None


def _read(files: ModelFiles, modules: list[dict[str, Any]]) -> SentenceConfig | None:
    kinds = [module["type"].rpartition(".")[2] for module in modules]
    if "Pooling" not in kinds:
        return None
    if not re.fullmatch("Transformer Pooling( Dense)*( Normalize)?", " ".join(kinds)):
        expected = "Transformer, Pooling, any Dense and perhaps Normalize"
        raise InputError(f"its modules are {', '.join(kinds)}; expected {expected}")
    folders = [module["path"] for module in modules]
    if folders[0] or not all(map(MODULE_FOLDER.fullmatch, folders[1:])):
        raise InputError("expected the model at the top, and modules in folders such as 1_Pooling")
    pooling, *dense = (
        read_json(files.fetch(f"{folder}/config.json"))
        for kind, folder in zip(kinds, folders, strict=True)
        if kind in ("Pooling", "Dense")
    )
    transformer, model = (
        read_json(path) if (path := files.folder / name).exists() else {}
        for name in (TRANSFORMER_CONFIG, MODEL_CONFIG)
    )
    prompts = tuple((str(name), x or "") for name, x in (model.get("prompts") or {}).items())
    if not pooling.get("include_prompt", True):
        raise InputError("include_prompt: false is not supported, as every token is pooled")
    # The new form leaves the length to the tokenizer.
    tokenizer = files.folder / "tokenizer_config.json"
    length = read_json(tokenizer).get("model_max_length") if tokenizer.exists() else None
    length = transformer.get("max_seq_length") or length
    return SentenceConfig(
        _pooling_mode(pooling),
        tuple(map(_dense_config, dense, folders[2:])),
        "Normalize" in kinds,
        prompts,
        model.get("default_prompt_name"),
        length and int(length),
        bool(transformer.get("do_lower_case")),
        int(model["truncate_dim"]) if model.get("truncate_dim") else None,
        model.get("similarity_fn_name") or "cosine",
    )


def _pooling_mode(config: Mapping[str, Any]) -> Pooling:
    modes = config.get("pooling_mode") or [k for k, x in POOLING_FLAGS.items() if config.get(x)]
    modes = [modes] if isinstance(modes, str) else modes or ["mean"]
    if not (mode := next((x for x in POOLING_FLAGS if modes == [x]), None)):
        expected = f"expected one of {', '.join(POOLING_FLAGS)}"
        raise InputError(f"pooling by {' and '.join(modes)} is not supported; {expected}")
    return mode


def _dense_config(config: Mapping[str, Any], folder: str) -> DenseConfig:
    function = config.get("activation_function", ACTIVATIONS["tanh"])
    if not (activation := next((k for k, x in ACTIVATIONS.items() if x == function), None)):
        raise InputError(f"{folder} has the activation {function}, which is not supported")
    if config.get("use_residual"):
        raise InputError(f"{folder} has use_residual, which is not supported")
    return DenseConfig(int(config["out_features"]), config.get("bias", True), activation, folder)


def dense_weights(files: ModelFiles, config: SentenceConfig | None) -> Weights:
    """Return the weights of a folder's Dense modules, under our names."""
    tensors = {}
    for number, dense in enumerate(config.dense if config else ()):
        file = TensorFiles([files.fetch(f"{dense.folder}/{WEIGHTS}")])
        for name in file.infos:
            tensors[f"{PROJECTIONS}{number}{name.removeprefix('linear')}"] = Counterpart(file, name)
    return Translated(tensors)


class ModulesWriter:
    """A writer of a folder's modules. It writes their settings at once, and then takes weights."""

    def __init__(
        self,
        folder: Path,
        config: SentenceConfig,
        hidden_size: int,
        infos: Mapping[str, TensorInfo],
    ):
        modules = [("Transformer", ""), *_write_modules(folder, config, hidden_size)]
        _list_modules(folder, modules)
        reading = {"max_seq_length": config.max_seq_length, "do_lower_case": config.do_lower_case}
        write_json(folder / TRANSFORMER_CONFIG, reading)
        roles = {name: config.prompt(name) for name in ROLES}  # as they were trained
        usage = {
            "prompts": dict(config.prompts) | roles,
            "default_prompt_name": config.default_prompt_name,
            "similarity_fn_name": config.similarity_fn_name,
            **({"truncate_dim": config.truncate_dim} if config.truncate_dim else {}),
        }
        write_json(folder / MODEL_CONFIG, usage)
        self._writers = []
        for number, (_, path) in enumerate(modules[2 : 2 + len(config.dense)]):
            own = (name for name in infos if name.startswith(f"{PROJECTIONS}{number}."))
            stored = {_stored_name(name): infos[name] for name in own}
            self._writers.append(TensorWriter({folder / path / WEIGHTS: stored}))

    def write(self, name: str, chunks: Iterable[HostArray]) -> None:
        self._writers[int(name.split(".")[1])].write(_stored_name(name), chunks)


def write_cross_encoder(folder: Path) -> None:
    """Write the files without which CrossEncoder does not load a classifier's adapter."""
    _list_modules(folder, [("Transformer", "")])
    text = {"method": "forward", "method_output_name": "logits"}
    outputs = {"modality_config": {"text": text}, "module_output_name": "scores"}
    write_json(
        folder / TRANSFORMER_CONFIG, {"transformer_task": "sequence-classification", **outputs}
    )
    kind = {"model_type": "CrossEncoder", "activation_fn": ACTIVATIONS["identity"]}
    write_json(folder / MODEL_CONFIG, kind)


def _list_modules(folder: Path, modules: Iterable[tuple[str, str]]) -> None:
    listed = [
        {"idx": i, "name": str(i), "path": path, "type": f"sentence_transformers.models.{kind}"}
        for i, (kind, path) in enumerate(modules)
    ]
    (folder / MODULES).write_text(json.dumps(listed, indent=2) + "\n", encoding="utf-8")


def _stored_name(weight: str) -> str:
    return f"linear.{weight.rpartition('.')[2]}"


def _write_modules(folder: Path, config: SentenceConfig, width: int) -> Iterator[tuple[str, str]]:
    """Write the settings of each module after the transformer, and yield its kind and folder."""
    flags = {flag: mode == config.pooling for mode, flag in POOLING_FLAGS.items()}
    modules: list[tuple[str, Any]] = [("Pooling", {"word_embedding_dimension": width, **flags})]
    for out_features, bias, activation, _ in config.dense:
        sizes, width = {"in_features": width, "out_features": out_features}, out_features
        options = {"bias": bias, "activation_function": ACTIVATIONS[activation]}
        modules.append(("Dense", sizes | options))
    for number, (kind, settings) in enumerate(modules, 1):
        (folder / f"{number}_{kind}").mkdir()
        write_json(folder / f"{number}_{kind}" / "config.json", settings)
        yield kind, f"{number}_{kind}"
    if config.normalize:
        yield "Normalize", f"{len(modules) + 1}_Normalize"
