"""A Hugging Face model's files, in a folder or on the Hub."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from engine.errors import InputError
from engine.formats.files import read_json
from engine.formats.hub import HubRepo
from engine.formats.safetensors import TensorFiles
from engine.formats.template_files import OTHERS, PROCESSOR_TEMPLATE, TEMPLATE, TOKENIZER_CONFIG

CONFIG, GENERATION_CONFIG = "config.json", "generation_config.json"
WEIGHTS, WEIGHTS_INDEX = "model.safetensors", "model.safetensors.index.json"
DESCRIPTIONS = (CONFIG, GENERATION_CONFIG, WEIGHTS_INDEX)
SENTENCE_FILES = ("modules.json", "sentence_bert_config.json", "config_sentence_transformers.json")
VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json", "merges.txt", "vocab.txt")
TOKEN_FILES = (TOKENIZER_CONFIG, "special_tokens_map.json", "added_tokens.json")
TEMPLATE_FILES = (TEMPLATE, PROCESSOR_TEMPLATE, OTHERS)  # the last is a folder
TOKENIZER_FILES = (*VOCABULARY_FILES, *TOKEN_FILES, *TEMPLATE_FILES)
PROCESSOR_FILES = tuple(f"{x}processor_config.json" for x in ("pre", "", "video_pre"))
STALE_MODEL = ".stale-model"  # marks a run whose model/ is left from the run that it replaced
CANDIDATE = "candidate"  # holds the model/ of a full fine-tune until it has passed its gates
# The modules of a checkpoint that text never passes through: for images, audio and speculation.
OTHER_TOWERS = (
    *("vision_tower", "multi_modal_projector", "visual", "vision_embedder", "embed_vision"),
    *("audio_tower", "embed_audio", "mtp"),
)
# Tensors that are recomputed from the config.
BUFFERS = (".inv_freq", ".attn.bias", ".attn.masked_bias", ".position_ids", ".token_type_ids")


def in_other_tower(weight: str) -> bool:
    return weight.removeprefix("model.").startswith(OTHER_TOWERS)


def locate(name: str, base: Path) -> str:
    """Resolve `name` to an absolute path, relative to `base`, or return it if it is a Hub id."""
    path = base / os.path.expanduser(name)
    is_hub_id = re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name) and not path.exists()
    return name if is_hub_id and path.suffix != ".gguf" else str(path.resolve())


def is_gguf(path: Path) -> bool:
    """Detect a GGUF file by its suffix (so a damaged one is reported as GGUF) or its magic."""
    if path.suffix == ".gguf" or not path.is_file():
        return path.suffix == ".gguf" and not path.is_dir()
    with path.open("rb") as file:
        return file.read(4) == b"GGUF"


@dataclass(frozen=True)
class ModelFiles:
    """The files of a model, an adapter or a run, in a local folder or on the Hub."""

    name: str  # an absolute path or a Hub id
    folder: Path  # a Hub model's weights are downloaded into it on demand
    repo: HubRepo | None = None

    @classmethod
    def open(cls, name: str, revision: str | None = None) -> Self:
        folder = Path(name)
        if not folder.is_absolute():
            repo = HubRepo.open(name, "model", revision)
            repo.download(filter(_is_metadata, repo.sizes))
            return cls(name, repo.folder, repo)
        if is_gguf(folder):
            message = "only eval, generate and inspect take a GGUF file; name what it was made from"
            raise InputError(message, folder)
        if not folder.is_dir():
            message = "expected a folder" if folder.exists() else "there is no such folder"
            raise InputError(message, folder)
        return cls(str(folder), folder)

    @property
    def revision(self) -> str | None:
        """The commit's hash, for a model on the Hub."""
        return self.repo.revision if self.repo else None

    @property
    def subfolder(self) -> str:
        """The prefix of these files' paths in a Hub repository: `model/` for a run's model."""
        return f"{self.folder.name}/" if self.repo and self.folder != self.repo.folder else ""

    def within(self, subfolder: str) -> Self:
        """Return the files in a subfolder."""
        folder = self.folder / subfolder
        return replace(self, folder=folder) if self.repo else self.open(str(folder))

    def whole_model(self) -> Self:
        """Return the files of the full model that this run holds, if any, or else these files."""
        if (self.folder / CONFIG).exists():
            return self
        if (self.folder / CANDIDATE / "model" / CONFIG).exists():
            return self.within(f"{CANDIDATE}/model")
        if (self.folder / "model" / CONFIG).exists():
            if (self.folder / STALE_MODEL).exists():
                problem = "its model folder is left from an earlier run, which this one replaced"
                advice = "merge this run there with ‹overwrite›, or name that folder itself"
                raise InputError(f"{problem}; {advice}", self.folder)
            return self.within("model")
        return self

    def size(self, file: str) -> int | None:
        """Return the size of a file, downloaded or not, or None if there is no such file."""
        if (path := self.folder / file).exists():
            return path.stat().st_size
        return self.repo.sizes.get(self.subfolder + file) if self.repo else None

    def require(self, file: str) -> int:
        """Return the size of a file, or raise InputError if it is missing."""
        if (size := self.size(file)) is not None:
            return size
        if self.repo and not self.repo.is_listed:
            return self.repo.fetch(self.subfolder + file).stat().st_size
        if file == CONFIG and (self.folder / "weights.safetensors").exists():
            advice = "it can only be resumed or, if it is an adapter's, named in lora.init_from"
            raise InputError(f"this checkpoint is of format 1, so {advice}", self.folder)
        if file == CONFIG and (self.folder / "metrics.jsonl").exists():
            diverged = (self.folder / "last-good").exists()
            hint = "; its last-good folder holds one" if diverged else "; train ‹resume› continues"
            raise InputError(f"this run has no result, as it did not finish{hint}", self.folder)
        reason = "; weights are only read from safetensors, never from pickles"
        problem = f"it has no {file}{reason if file.endswith('.safetensors') else ''}"
        raise InputError(problem, self.name if self.repo else self.folder)

    def fetch(self, file: str) -> Path:
        """Return the local path of a file, downloading it if necessary."""
        return self.fetch_all([file])[0]

    def fetch_all(self, files: Sequence[str]) -> list[Path]:
        """Return the local paths of files. Nothing is downloaded unless all of them exist."""
        for file in files:
            self.require(file)
        if self.repo:
            self.repo.download(self.subfolder + file for file in files)
        return [self.folder / file for file in files]

    def weights(self, quantized: bool = False) -> TensorFiles:
        return TensorFiles(self.fetch_all(self.shards()), quantized, skip=BUFFERS)

    @property
    def has_weights(self) -> bool:
        """Whether all of the weight files are on this machine."""
        return all((self.folder / shard).exists() for shard in self.shards())

    def require_weights(self) -> None:
        """Raise InputError if a weight file is known to be missing. Nothing is downloaded."""
        for shard in self.shards() if not self.repo or self.repo.is_listed else ():
            self.require(shard)

    def shards(self) -> list[str]:
        """Return the names of the weight files."""
        index = self.folder / WEIGHTS_INDEX
        if not index.exists() or self.size(WEIGHTS) is not None:
            return [WEIGHTS]
        shards = read_json(index).get("weight_map")
        if not isinstance(shards, dict):
            raise InputError("it has no weight_map", index)
        for shard in shards.values():
            if not isinstance(shard, str) or Path(shard).name != shard or shard in ("", ".."):
                raise InputError(f"the shard {shard!r} is not a file in this folder", index)
        return sorted(set(shards.values()))


def _is_metadata(path: str) -> bool:
    """Return whether a Hub file is a small config or tokenizer file, to be downloaded up front."""
    name = re.sub(r"^((adapter|model)/)?(\d+_\w+/(?=config.json$))?", "", path).partition("/")[0]
    others = ("adapter_config.json", "entrenar.json", "summary.json", *SENTENCE_FILES)
    return name in (*DESCRIPTIONS, *TOKENIZER_FILES, *PROCESSOR_FILES, *others)
