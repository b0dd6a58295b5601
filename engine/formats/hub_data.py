"""The files of a data set on the Hub. Its loading script, if it has one, is never run."""

import posixpath
import re
from collections import Counter
from pathlib import Path
from typing import Any, NamedTuple, Self

from engine.errors import InputError, described, placed
from engine.formats import data_files
from engine.formats.data_files import Splits
from engine.formats.hub import HubRepo

CARD, SETTINGS = "README.md", ".huggingface.yaml"


class HubData(NamedTuple):
    """A data set on the Hub, whose subsets and splits are those that `datasets` finds."""

    repo: HubRepo

    @classmethod
    def open(cls, name: str, revision: str) -> Self:
        return cls(HubRepo.open(name, "dataset", revision))

    @property
    def name(self) -> str:
        return self.repo.name

    @property
    def revision(self) -> str:
        """The commit's hash."""
        return self.repo.revision

    def fetch(self, file: str) -> Path:
        return self.repo.fetch(file)

    def select(self, subset: str | None, split: str) -> list[str]:
        """Return the files of one split, in reading order."""
        with placed(self.name):
            splits = {name: x for name, x in self._splits(subset).items() if x}
            if not splits:
                problem = "it has no JSON, CSV, Parquet or text files"
                raise InputError(f"{problem}, and loading scripts are never run")
            if split not in splits:
                raise InputError(f"it has no split '{split}'; expected one of: {', '.join(splits)}")
            for file in splits[split]:
                if not data_files.READABLE.keys() & data_files.extensions(file):
                    problem = f"its data is in files such as {file}, which are not read"
                    raise InputError(f"{problem}; save it as Parquet or JSON Lines")
            if not self.repo.is_listed:
                _require_every_shard(splits[split])
        return splits[split]

    def _splits(self, subset: str | None) -> Splits:
        try:
            config = self._config(subset)
            folder = posixpath.normpath(config.get("data_dir") or ".").strip("/") + "/"
            folder = folder.removeprefix("./")
            files = [x.removeprefix(folder) for x in self.repo.sizes if x.startswith(folder)]
            if globs := config.get("data_files"):
                splits = _declared_splits(files, globs)
            else:
                splits = data_files.inferred_splits(files)
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise InputError(f"the configs in its {CARD} are damaged: {described(error)}") from None
        return {name: [folder + x for x in found] for name, found in splits.items()}

    def _config(self, subset: str | None) -> dict[str, Any]:
        """Return a subset's entry in the card's `configs`, or else treat top folders as subsets."""
        configs = {str(x["config_name"]): x for x in self._metadata().get("configs") or []}
        if not configs:
            folders = sorted(x.partition("/")[0] for x in self.repo.sizes if "/" in x)
            configs = {"default": {}} | {x: {"data_dir": x} for x in folders if x != "default"}
        defaults = [x for name, x in configs.items() if name == "default" or x.get("default")]
        defaults = defaults or list(configs.values())
        if subset in configs:
            return dict(configs[subset])
        if subset in (None, "default") and len(defaults) == 1:
            return dict(defaults[0])
        raise InputError(f"set subset to one of: {', '.join(configs)}")

    def _metadata(self) -> dict[str, Any]:
        """Return the data set card's front matter, overridden by .huggingface.yaml."""
        from huggingface_hub import RepoCard

        metadata: dict[str, Any] = {}
        for file in filter(self.repo.sizes.__contains__, (CARD, SETTINGS)):
            text = self.fetch(file).read_text(encoding="utf-8", errors="replace")
            text = text if file == CARD else f"---\n{text.removeprefix('---')}\n---\n"
            if not text.lstrip().startswith("---"):
                continue
            try:
                metadata |= RepoCard(text).data.to_dict()  # type: ignore[no-untyped-call]
            except Exception as error:  # including YAML's errors
                raise InputError(f"its {file} is damaged: {described(error)}") from None
        return metadata


def _declared_splits(files: list[str], entries: Any) -> Splits:
    """Resolve a card's `data_files`, which is a glob, a list of globs, or a list of splits."""
    if isinstance(entries, str) or isinstance(entries[0], str):
        entries = [{"split": "train", "path": entries}]
    splits = {}
    for entry in entries:
        globs = [entry["path"]] if isinstance(entry["path"], str) else entry["path"]
        found = (file for glob in globs for file in _declared_files(files, glob))
        splits[str(entry["split"])] = list(dict.fromkeys(found))
    return splits


def _declared_files(files: list[str], glob: str) -> list[str]:
    """Expand a glob. A literal name is kept even if the file is missing, so that fetching fails."""
    if set(glob) & set("*?["):
        return data_files.of_one_format(data_files.matching(files, glob))
    return [posixpath.normpath(glob)]


def _require_every_shard(files: list[str]) -> None:
    """Raise InputError if the names of the cached shards show that some are missing."""
    names = filter(None, (re.fullmatch(r"(.*)-[0-9]{5}-of-([0-9]{5}).*", x) for x in files))
    for (stem, total), count in Counter((x[1], int(x[2])) for x in names).items():
        if count < total:
            problem = f"only {count} of the {total} shards of {stem} are cached"
            raise InputError(f"{problem}; download the rest in one run without HF_HUB_OFFLINE")
