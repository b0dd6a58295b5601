"""Writing a Hugging Face model folder."""

import hashlib
import json
import shutil
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from engine.data.labels import Problem
from engine.data.tokenization.example_tokenizer import ExampleTokenizer
from engine.data.tokenization.tokenizer import with_pad_token
from engine.errors import InputError
from engine.formats import bitsandbytes, huggingface
from engine.formats.files import atomic_write, read_json, write_json
from engine.formats.huggingface import CONFIG, GENERATION_CONFIG, ModelFiles
from engine.formats.lineage import CONFIG_KEY, Lineage
from engine.formats.model_card import Base
from engine.formats.safetensors import TensorFiles, TensorWriter
from engine.formats.sentence_transformers import (
    ACTIVATIONS,
    MODULE_FOLDER,
    PROJECTIONS,
    ModulesWriter,
)
from engine.formats.template_files import OTHERS
from engine.formats.tokenizer import TokenizerFolder
from engine.formats.weights import TensorInfo, Weights
from engine.graph.dtypes import DType, HostArray
from engine.models.config import ModelConfig
from engine.models.families import family_of, parse_config, read_config
from engine.models.hf_config import HFConfig
from engine.models.loading import (
    expert_layout,
    expert_stacks,
    stored_name,
    stored_shapes,
    stored_weights,
    unused_names,
    with_stored_modules,
)
from engine.nn.linear import HEAD_MODULES

SHARD_BYTES = 5 * 10**9


def is_model_file(path: Path) -> bool:
    """Return whether `model_writer` writes files of this name, and so may replace this one."""
    names = (*huggingface.DESCRIPTIONS, *huggingface.TOKENIZER_FILES, *huggingface.PROCESSOR_FILES)
    if path.name == OTHERS and path.is_dir():
        return all(x.suffix == ".jinja" for x in path.iterdir())
    if MODULE_FOLDER.fullmatch(path.name) and path.is_dir():
        return all(map(is_model_file, path.iterdir()))
    is_named = path.name in (*names, *huggingface.SENTENCE_FILES)
    return path.is_file() and (path.match("model*.safetensors") or is_named)


@contextmanager
def model_writer(
    output: Path,
    infos: Mapping[str, TensorInfo],
    config: ModelConfig,
    like: ModelFiles,
    tokenizer: TokenizerFolder,
    lineage: Lineage,
) -> Iterator[Callable[[str, Iterable[HostArray]], None]]:
    """Yield a function that writes each weight of `infos`. The folder appears once all are done.

    The model is laid out `like` another, and keeps that one's unused tensors as they are.
    """
    original, files = read_config(like), like.weights(quantized=True)
    stored, dtype = stored_weights(original, like), infos[config.embeddings].dtype
    modules = {name: info for name, info in infos.items() if name.startswith(PROJECTIONS)}
    names = {x: _saved_name(x, config, original, stored) for x in infos if x not in modules}
    kept = {
        k: x for k, x in _kept_names(config, original, stored).items() if k not in names.values()
    }
    unused = {
        name: stored.infos[x]._replace(shape=()) if x in files.scalars else stored.infos[x]
        for name, x in kept.items()
    }
    layout = expert_layout(replace(original, saved_in_mxfp4=config.saved_in_mxfp4), stored)
    stacks = {name: x._replace(name=names[name]) for name, x in expert_stacks(config).items()}

    def tensors_of(name: str, info: TensorInfo) -> dict[str, TensorInfo]:
        return layout.tensors(stacks[name], info.dtype) if name in stacks else {names[name]: info}

    infos = {k: x for name in names for k, x in tensors_of(name, infos[name]).items()} | unused
    shards = _split_shards(infos, _shard_bytes(files, dtype))
    with atomic_write(output) as staging:
        staging.mkdir()
        tokenizer = with_pad_token(tokenizer) if config.labels and not config.encoder else tokenizer
        described = _config_json(like, config, dtype, tokenizer)
        described.pop(CONFIG_KEY, None)
        write_json(staging / CONFIG, described | lineage.as_config())
        tokenizer.copy_to(staging)
        if config.has_lm_head:
            _write_generation_config(staging, tokenizer.model_folder, config)
        if config.sentence:
            sentence = config.sentence.within(config.max_position_embeddings)
            modules_writer = ModulesWriter(staging, sentence, config.hidden_size, modules)
        for file in filter(Path.exists, (like.folder / x for x in huggingface.PROCESSOR_FILES)):
            shutil.copyfile(file, staging / file.name)
        if len(shards) > 1:
            weight_map = {name: file for file, part in shards.items() for name in part}
            total_size = sum(info.nbytes for info in infos.values())
            index = {"metadata": {"total_size": total_size}, "weight_map": weight_map}
            write_json(staging / huggingface.WEIGHTS_INDEX, index)
        writer = TensorWriter({staging / file: part for file, part in shards.items()})
        for name, info in unused.items():
            writer.write(name, (chunk.astype(info.dtype) for chunk in stored.chunks(kept[name])))

        def write(name: str, chunks: Iterable[HostArray]) -> None:
            if name in stacks:
                layout.write(stacks[name], chunks, writer)
            else:
                (modules_writer if name in modules else writer).write(names.get(name, name), chunks)

        yield write


def write_labelled_base(parent: Path, base: Base, config: ModelConfig) -> Path:
    """Write a classifier's config.json beside links to its base's weights, and return the folder.

    transformers and PEFT build a classifier by the config of the base that its adapter names, and
    would otherwise give it two outputs and no label names. The folder is named by a digest, so that
    the adapter of an earlier run in the same place does not get other labels or weights.
    """
    files, identity = base.files, json.dumps([base.fingerprint, base.labels], sort_keys=True)
    folder = parent / hashlib.sha256(identity.encode()).hexdigest()[:12]
    config = replace(read_config(files), labels=config.labels, sentence=None)
    values = read_json(files.folder / CONFIG)
    _describe_head(values, files, config, base.tokenizer)
    with atomic_write(parent) as staging:
        (staged := staging / folder.name).mkdir(parents=True)
        write_json(staged / CONFIG, values)
        for name in (*files.shards(), huggingface.WEIGHTS_INDEX):
            if (file := files.folder / name).exists():
                (staged / name).symlink_to(file)
        base.tokenizer.copy_to(staged)
    return folder


def _saved_name(name: str, config: ModelConfig, original: ModelConfig, stored: Weights) -> str:
    """Return a weight's name in a saved model. One without a head has no prefix."""
    if not config.encoder:
        embeds = config.sentence or original.sentence
        name = with_stored_modules(name, stored) if embeds else stored_name(name, config, stored)
    return name.removeprefix(config.base_prefix) if config.sentence else name


def _kept_names(config: ModelConfig, original: ModelConfig, stored: Weights) -> dict[str, str]:
    """Return the stored tensors that a saved model keeps without using them, by their new names."""
    names = sorted(unused_names(original, stored))
    if not config.sentence:
        return dict(zip(names, names, strict=True))
    # transformers expects a pooler in BERT without a head.
    names += [x for x in stored.infos if x.removeprefix(config.base_prefix).startswith("pooler.")]
    return {name.removeprefix(config.base_prefix): name for name in names}


def _config_json(
    like: ModelFiles, config: ModelConfig, dtype: DType, tokenizer: TokenizerFolder
) -> dict[str, Any]:
    """Return another model's config.json, updated to describe `config`."""
    values = read_json(path := like.folder / CONFIG)
    original, text = parse_config(HFConfig(values, path)), values.get("text_config", values)
    for section in (values, text):
        section |= dict.fromkeys(["dtype", *section.keys() & {"torch_dtype"}], dtype.name)
        tied = ["tie_word_embeddings", *section.keys() & {"tie_embedding"}]
        section |= dict.fromkeys(() if config.encoder else tied, config.tie_embeddings)
        if not config.saved_in_mxfp4:
            section.pop("quantization_config", None)
    text["vocab_size"] = config.vocab_size
    text[config.hf_name("num_hidden_layers")] = config.num_layers
    if config.layers != original.layers:
        if "layer_types" in text or len({x.layer_type for x, _ in original.layers}) > 1:
            text["layer_types"] = [mixer.layer_type for mixer, _ in config.layers]
        if config.family == "smollm3":
            text["no_rope_layers"] = [int(bool(x.rotary)) for x in config.attentions]
        _require_same_layers(config, HFConfig(values, path))
    _describe_head(values, like, config, tokenizer)
    if config.nf4_group:
        heads = ["score" if config.labels else "lm_head"]
        heads = [*HEAD_MODULES, "pooler", "head"] if config.encoder else heads
        # transformers matches these from a module's start, and has moved the vision tower.
        towers = [prefix + name for prefix in ("", "model.") for name in huggingface.OTHER_TOWERS]
        values["quantization_config"] = bitsandbytes.settings(dtype, [*heads, *towers])
    return values


def _describe_head(
    values: dict[str, Any], like: ModelFiles, config: ModelConfig, tokenizer: TokenizerFolder
) -> None:
    """Name the class of a classifier or an embedding model in a config.json, with any labels."""
    if config.sentence:
        values["architectures"] = [family_of(like).base_model]
    if not config.labels:
        return
    values |= {"architectures": [family_of(like).classifier], **config.labels.as_config()}
    if config.labels.problem is Problem.VALUE:  # or CrossEncoder would take the value's sigmoid
        values.setdefault("sentence_transformers", {"activation_fn": ACTIVATIONS["identity"]})
    if not config.encoder and tokenizer.pad_id is not None:
        for section in (values, values.get("text_config", values)):
            section["pad_token_id"] = tokenizer.pad_id


def _require_same_layers(config: ModelConfig, written: HFConfig) -> None:
    """Raise InputError unless a config.json describes the layers of a model that restacks them."""
    with suppress(InputError):
        parsed = replace(parse_config(written), labels=config.labels, sentence=config.sentence)
        types = [[mixer.layer_type for mixer, _ in x.layers] for x in (config, parsed)]
        if types[0] == types[1] and stored_shapes(config) == stored_shapes(parsed):
            return
    raise InputError(f"the config.json of {config.family} cannot describe layers in this order")


def _write_generation_config(folder: Path, source: Path, config: ModelConfig) -> None:
    """Write generation_config.json, adding the template's stop token: transformers needs it."""
    path = source / GENERATION_CONFIG
    settings = read_json(path) if path.exists() else {}
    if (saved := TokenizerFolder(folder, source)).file.exists():
        tokenizer = ExampleTokenizer(saved, config.vocab_size, config.max_position_embeddings)
        stops = tokenizer.stop_ids()
        settings |= {"eos_token_id": stops[0] if len(stops) == 1 else stops} if stops else {}
    if settings:
        write_json(folder / GENERATION_CONFIG, settings)


def _shard_bytes(weights: TensorFiles, dtype: DType) -> int:
    """Return the largest shard size. A model that came in smaller shards keeps their size."""
    sizes = Counter[Path]()
    for name, place in weights.places.items():
        sizes[place.file] += weights.infos[name].size * dtype.itemsize
    return min(SHARD_BYTES, max(sizes.values())) if len(sizes) > 1 else SHARD_BYTES


def _split_shards(infos: Mapping[str, TensorInfo], limit: int) -> dict[str, dict[str, TensorInfo]]:
    parts: list[dict[str, TensorInfo]] = [{}]
    filled = 0
    for name, info in infos.items():
        # The scales of a quantized weight follow it, and stay in its file.
        if filled and filled + info.nbytes > limit and name.endswith(".weight"):
            parts, filled = [*parts, {}], 0
        parts[-1][name] = info
        filled += info.nbytes
    if len(parts) == 1:
        return {huggingface.WEIGHTS: parts[0]}
    return {f"model-{i:05}-of-{len(parts):05}.safetensors": x for i, x in enumerate(parts, 1)}
