"""`entrenar inspect`: describing a model, an adapter, a run or a GGUF file."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import gguf

from engine.data.tokenization.example_tokenizer import ExampleTokenizer
from engine.errors import InputError
from engine.formats import peft
from engine.formats.files import read_json
from engine.formats.gguf.container import GgufFile
from engine.formats.huggingface import CONFIG, ModelFiles, is_gguf, locate
from engine.formats.safetensors import read_header
from engine.models.config import ModelConfig
from engine.models.families import read_config
from engine.models.gguf.model import ALPHA, BASE, REVISION, GgufModel, is_adapter
from engine.models.pretrained import PretrainedModel
from entrenar.results import Result
from entrenar.run.folder import RunFolder
from entrenar.tasks import VALIDATION_METRICS
from entrenar.text import figure, one_line, size

Fields = dict[str, Any]

FILE_TYPES = {str(x.value): x.name.partition("_")[2].lower() for x in gguf.LlamaFileType}
MOST_SHOWN = 20  # of a list
FROM_SUMMARY = ("status", "task", "steps", "loss", *VALIDATION_METRICS)
FROM_SUMMARY += ("tokens_per_second", "device", "gates")


def inspect(name: str) -> Result:
    """Describe a model, an adapter, a run or a GGUF file, without reading its weights."""
    if is_gguf(Path(name)):
        fields = _gguf(GgufFile(Path(name)))
    else:
        fields = _folder(ModelFiles.open(locate(name, Path.cwd())))
    return Result(fields, "\n".join(map(one_line, _lines(fields))))


def _folder(files: ModelFiles) -> Fields:
    if (files.folder / peft.CONFIG).exists():
        return _adapter(files)
    run = RunFolder(files.folder)
    if (files.folder / CONFIG).exists() or not (run.metrics.exists() or run.adapter.exists()):
        return _model(files.whole_model())
    summary = read_json(run.summary) if run.summary.exists() else {"status": "unfinished"}
    fields = {"kind": "run", **{key: summary[key] for key in FROM_SUMMARY if key in summary}}
    fields["checkpoints"] = [x.folder.name for x in run.checkpoints.all()]
    fields["exports"] = sorted(path.name for path in files.folder.glob("model*"))
    if run.adapter.exists():
        fields["adapter"] = _adapter(files.within(run.adapter.name))
    return fields


def _model(files: ModelFiles) -> Fields:
    family = read_json(files.fetch(CONFIG)).get("model_type")
    fields = {"kind": "model", "format": "safetensors", "architecture": family}
    fields |= {"revision": files.revision} if files.revision else {}
    # A model on the Hub is not downloaded just to be described.
    here = files.has_weights or not files.repo
    fields |= _safetensors([files.fetch(shard) for shard in files.shards()]) if here else {}
    with _noting_refusal(fields):
        model = PretrainedModel(files.name, files, read_config(files), None)
        fields["parameters"] = sum(map(math.prod, model.shapes().values()))
        fields |= {"type": "nf4"} if model.config.saved_in_nf4 else {}
        fields |= {"type": "fp8"} if model.config.saved_in_fp8 else {}
        fields |= _sizes(model.config) | _predictions(model)
        if here:  # which may correct the configuration, or not fit it
            fields |= _sizes(PretrainedModel.from_files(files.name, files).config)
    return _with_bits(fields)


def _adapter(files: ModelFiles) -> Fields:
    config = read_json(files.fetch(peft.CONFIG))
    fields = {
        "kind": "adapter",
        "format": "safetensors",
        "base": config.get("base_model_name_or_path"),
        "revision": config.get("revision"),
        "rank": config.get("r"),
        "alpha": config.get("lora_alpha"),
        "rslora": bool(config.get("use_rslora")),
        "dora": bool(config.get("use_dora")),
        "modules_to_save": config.get("modules_to_save"),
        "trainable_token_indices": config.get("trainable_token_indices"),
        "target_modules": config.get("target_modules"),
        **{x: config[x] for x in ("target_parameters", "rank_pattern") if config.get(x)},
        **_safetensors([files.fetch(peft.WEIGHTS)]),
    }
    with _noting_refusal(fields):
        adapter = peft.SavedAdapter.find(files)
        fields |= {"base": adapter.base, "revision": adapter.revision} if adapter else {}
        fields["trained_on_nf4"] = adapter and adapter.trained_on_nf4
        fields["trained_on_int8"] = adapter and adapter.notes.get("quantize") == "int8"
        fields |= _predictions(PretrainedModel.peek(files.name))
    return _with_bits(fields)


def _gguf(file: GgufFile) -> Fields:
    metadata, tensors = file.metadata, file.tensors.values()
    fields = {
        "kind": "adapter" if is_adapter(file) else "model",
        "format": "gguf",
        "architecture": metadata.get("general.architecture"),
        "type": FILE_TYPES.get(str(metadata.get("general.file_type"))),
        "parameters": sum(math.prod(tensor.shape) for tensor in tensors),
        "bytes": file.path.stat().st_size,
        "tensor_bytes": sum(tensor.nbytes for tensor in tensors),
        "tensor_types": dict(Counter(tensor.kind for tensor in tensors).most_common()),
    }
    if is_adapter(file):
        ranks = [x.shape[0] for name, x in file.tensors.items() if name.endswith(".lora_a")]
        fields |= {"base": metadata.get(BASE), "revision": metadata.get(REVISION)}
        fields |= {"rank": max(ranks, default=None), "alpha": metadata.get(ALPHA)}
    else:
        with _noting_refusal(fields):
            model = GgufModel.of(file)
            fields |= _sizes(model.config) | _chat_fields(model.example_tokenizer())
    return _with_bits(fields)


@contextmanager
def _noting_refusal(fields: Fields) -> Iterator[None]:
    """Record an error in the fields, since what cannot be run can still be described."""
    try:
        yield
    except InputError as error:
        fields["unsupported"] = error.message


def _safetensors(paths: list[Path]) -> Fields:
    tensors = [tensor for path in paths for tensor in read_header(path)[0].values()]
    return {
        "parameters": sum(math.prod(tensor["shape"]) for tensor in tensors),
        "bytes": sum(path.stat().st_size for path in paths),
        "tensor_bytes": sum(end - start for start, end in (x["data_offsets"] for x in tensors)),
        "tensor_types": dict(Counter(tensor["dtype"] for tensor in tensors).most_common()),
    }


def _with_bits(fields: Fields) -> Fields:
    nbytes = fields.pop("tensor_bytes", 0)
    return fields | ({"bits_per_weight": 8 * nbytes / fields["parameters"]} if nbytes else {})


def _sizes(config: ModelConfig) -> Fields:
    moe = config.moe
    return {
        "layers": config.num_layers,
        **({"experts": moe.num_experts, "experts_per_token": moe.top_k} if moe else {}),
        "hidden_size": config.hidden_size,
        "heads": config.attention.num_heads,
        "kv_heads": config.attention.num_kv_heads,
        "vocab_size": config.vocab_size,
        "context": config.max_position_embeddings,
        "tied_embeddings": config.tie_embeddings,
    }


def _predictions(model: PretrainedModel) -> Fields:
    if sentence := model.config.sentence:
        fields: Fields = {"pooling": sentence.pooling, "normalized": sentence.normalize}
        fields |= {"dimensions": sentence.dimensions(model.config.hidden_size)}
        return fields | {"prompts": {name: text for name, text in sentence.prompts if text}}
    if (labels := model.config.labels) is None:
        return _chat_fields(model.example_tokenizer())
    return {"problem_type": labels.problem.value, "labels": list(labels.names)}


def _chat_fields(tokenizer: ExampleTokenizer) -> Fields:
    if not tokenizer.has_tokenizer:
        return {}
    stops = [tokenizer.raw.decode([token], markers=True) for token in tokenizer.stop_ids()]
    return {"chat_template": tokenizer.raw.template is not None, "stop_tokens": stops}


def _lines(fields: Mapping[str, Any], indent: str = "") -> Iterator[str]:
    for key, value in fields.items():
        if isinstance(value, dict) and value and key != "tensor_types":
            yield indent + key
            yield from _lines(value, indent + "  ")
        elif value not in (None, {}, []):
            yield f"{indent + key:<20} {size(value) if key == 'bytes' else _shown(value)}"


def _shown(value: Any) -> str:
    match value:
        case bool():
            return "yes" if value else "no"
        case int() | float():
            return figure(value)
        case list():
            rest = f" and {len(value) - MOST_SHOWN:,} more" * (len(value) > MOST_SHOWN)
            return ", ".join(map(_shown, value[:MOST_SHOWN])) + rest
        case dict():
            return ", ".join(f"{count} {kind}" for kind, count in value.items())
    return str(value)
