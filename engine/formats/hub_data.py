"""The files of a data set on the Hub, assigned to splits by the rules of `datasets`.

Its loading script, if it has one, is never run.
"""

import posixpath
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase
from typing import Any, NamedTuple, Self

from engine.errors import InputError, described, placed
from engine.formats.hub import HubRepo

Splits = dict[str, list[str]]

CARD, SETTINGS = "README.md", ".huggingface.yaml"
READABLE = {  # extensions, each with its format
    "parquet": "parquet",
    **dict.fromkeys(("jsonl", "json", "ndjson"), "json"),
    **dict.fromkeys(("csv", "tsv"), "csv"),
    "txt": "text",
}
MEDIA = ("png", "jpg", "jpeg", "webp", "wav", "mp3", "mp4")
UNREADABLE = ("arrow", "zip", "tar", "xml", "pdf", *MEDIA)
PRIORITY = {"parquet": 5, "arrow": 4, "jsonl": 3, "json": 2, "csv": 1}  # breaks ties in frequency
IGNORED = ("config.json", "dataset_info.json", "dataset_infos.json", "dataset_dict.json")
# `datasets` would take these for data, if they were the most frequent or were named as a split.
NEVER_DATA = re.compile(
    r"(requirements|LICEN[CS]E|README).*\.txt|dummy_data\.zip|.*\.(md|py|sh|ipynb)"
)
METADATA = ("metadata.csv", "metadata.jsonl", "metadata.parquet")  # in image and audio data sets

SHARD = re.compile(r"data/([^/]+)-[0-9]{5}-of-[0-9]{5}[^/]*\.[^/]*")
KEYWORDS = {
    "train": ("train", "training"),
    "validation": ("validation", "valid", "dev", "val"),
    "test": ("test", "testing", "eval", "evaluation"),
}
SEP = "[-._ 0-9]"
IN_FOLDER_NAME = ("**/{}/**", f"**/{{}}{SEP}*/**", f"**/*{SEP}{{}}/**", f"**/*{SEP}{{}}{SEP}*/**")
IN_FILE_NAME = (f"**/{{}}{SEP}*", f"**/*{SEP}{{}}{SEP}*")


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

    def select(self, subset: str | None, split: str, data_files: Sequence[str] = ()) -> list[str]:
        """Return the files of one split, or those that `data_files` match, in reading order."""
        with placed(self.name):
            if absent := [x for x in data_files if not matching(self.repo.sizes, x)]:
                raise InputError(f"none of its files matches '{absent[0]}'")
            if data_files:
                return _declared_splits(list(self.repo.sizes), data_files)["train"]
            splits = {name: x for name, x in self._splits(subset).items() if x}
            if not splits:
                problem = "it has no JSON, CSV, Parquet or text files"
                raise InputError(f"{problem}, and loading scripts are never run")
            if split not in splits:
                raise InputError(f"it has no split '{split}'; expected one of: {', '.join(splits)}")
            for file in splits[split]:
                if not READABLE.keys() & extensions(file):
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
            globs = config.get("data_files")
            splits = _declared_splits(files, globs) if globs else inferred_splits(files)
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
            text = self.repo.fetch(file).read_text(encoding="utf-8", errors="replace")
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
        return of_one_format(matching(files, glob))
    return [posixpath.normpath(glob)]


def _require_every_shard(files: list[str]) -> None:
    """Raise InputError if the names of the cached shards show that some are missing."""
    names = filter(None, (re.fullmatch(r"(.*)-[0-9]{5}-of-([0-9]{5}).*", x) for x in files))
    for (stem, total), count in Counter((x[1], int(x[2])) for x in names).items():
        if count < total:
            problem = f"only {count} of the {total} shards of {stem} are cached"
            raise InputError(f"{problem}; download the rest in one run without HF_HUB_OFFLINE")


def inferred_splits(files: Sequence[str]) -> Splits:
    """Infer splits from the names of shards, else of folders, else of files; else all is train."""
    files = matching(files, "**")
    splits: Splits = {}
    for shard in filter(None, map(SHARD.fullmatch, files)):
        splits.setdefault(shard[1], []).append(shard[0])
    splits = splits or _by_keyword(files, IN_FOLDER_NAME) or _by_keyword(files, IN_FILE_NAME)
    return {name: of_one_format(x) for name, x in (splits or {"train": list(files)}).items()}


def _by_keyword(files: Sequence[str], patterns: Sequence[str]) -> Splits:
    splits: Splits = {}
    for split, words in KEYWORDS.items():
        for word in words:
            candidates = [file for file in files if word in file]
            for pattern in patterns:
                splits.setdefault(split, []).extend(matching(candidates, pattern.format(word)))
    return {split: found for split, found in splits.items() if found}


def matching(files: Iterable[str], glob: str) -> list[str]:
    """Return the files that a glob matches, sorted. Hidden and ignored ones must be named in it."""
    pattern = posixpath.normpath(glob).split("/")
    pattern += ["*"] * (pattern[-1] == "**")

    def is_allowed(path: list[str]) -> bool:
        is_ignored = path[-1] in IGNORED or NEVER_DATA.fullmatch(path[-1])
        is_visible = _count_hidden(path) == _count_hidden(pattern)
        return is_visible and (path[-1] == pattern[-1] or not is_ignored)

    return sorted(x for x in files if _matches(path := x.split("/"), pattern) and is_allowed(path))


def _matches(path: Sequence[str], pattern: Sequence[str]) -> bool:
    """Match a path to a glob, part by part: `*` stays within one part, and `**` spans any."""
    reached = [0]
    for word in pattern:
        if word == "**":
            reached = list(range(reached[0], len(path) + 1))
        else:
            reached = [i + 1 for i in reached if i < len(path) and fnmatchcase(path[i], word)]
        if not reached:
            return False
    return len(path) in reached


def _count_hidden(path: Sequence[str]) -> tuple[int, int]:
    """Count a path's hidden parts, and its folders such as __MACOSX."""
    return sum(x.startswith(".") for x in path), sum(x.startswith("__") for x in path[:-1])


def extensions(file: str) -> list[str]:
    """Return a file's extensions that name a data format: `jsonl` for train.v2.jsonl.zst."""
    return [x for x in posixpath.basename(file).split(".")[1:] if x in READABLE or x in UNREADABLE]


def of_one_format(files: Sequence[str]) -> list[str]:
    """Keep the files of the most frequent format. The rest are copies of the rows, or not data."""
    kinds = ((posixpath.basename(x) not in METADATA, y) for x in files for y in extensions(x))
    counts = Counter(kinds)

    def rank(key: tuple[bool, str]) -> tuple[bool, int, int, str]:
        is_data, extension = key
        return is_data, counts[key], PRIORITY.get(extension, 0), extension

    _, best = max(counts, key=rank, default=(False, ""))
    same_format = {x for x, kind in READABLE.items() if kind == READABLE.get(best)} or {best}
    return [x for x in dict.fromkeys(files) if same_format & set(extensions(x))]
