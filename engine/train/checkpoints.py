"""The checkpoints of a run: folders of tensors and state, with a checksum for each file."""

import math
import re
import shutil
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from engine.errors import InputError
from engine.events import warn
from engine.formats import files
from engine.formats.safetensors import TensorFiles, TensorWriter
from engine.formats.weights import Weights
from engine.graph.dtypes import HostArray
from engine.models.pretrained import PretrainedModel

FORMAT_VERSION = 2
STATE, SUMS, OBJECTIVE_STATE = "state.json", "SHA256SUMS", "objective.npz"


class Checkpoint:
    """A step-N folder, with the weights and the state from which a run resumes."""

    def __init__(self, folder: Path):
        self.folder = folder
        self.step = int(folder.name.removeprefix("step-"))

    def tensors(self, name: str) -> Weights:
        path = self.folder / f"{name}.safetensors"
        if name == "weights" and not path.exists():  # a whole model's are not saved twice
            return PretrainedModel.open(str(self.folder)).base_weights()
        return TensorFiles([path])

    def objective_state(self) -> dict[str, HostArray]:
        if not (path := self.folder / OBJECTIVE_STATE).exists():
            return {}
        with np.load(path) as arrays:
            return dict(arrays)

    def damage(self) -> str | None:
        """Describe what is wrong with the folder, if anything. A newer format is an error."""
        try:
            state = files.read_json(self.folder / STATE)
            lines = (self.folder / SUMS).read_text("ascii").splitlines()
        except (InputError, OSError, ValueError):
            return f"its {STATE} or {SUMS} cannot be read"
        files.require_format(state, FORMAT_VERSION, self.folder / STATE)
        listed = {name: digest for digest, _, name in (line.partition("  ") for line in lines)}
        if list(listed)[-1:] != [STATE]:
            return f"its {SUMS} is cut short"
        for name, digest in listed.items():
            if not (self.folder / name).is_file() or files.sha256(self.folder / name) != digest:
                return f"{name} is missing or does not match its checksum"
        return None


class Checkpoints:
    """A run's folder of checkpoints."""

    def __init__(self, folder: Path):
        self.folder = folder

    def all(self) -> list[Checkpoint]:
        """Return the checkpoints, the newest first."""
        found = (x for x in self.folder.glob("step-*") if re.fullmatch(r"step-[0-9]+", x.name))
        return sorted(map(Checkpoint, found), key=lambda checkpoint: -checkpoint.step)

    def newest_whole(self, until: float = math.inf) -> Checkpoint | None:
        for checkpoint in (x for x in self.all() if x.step <= until):
            if (damage := checkpoint.damage()) is None:
                return checkpoint
            warn(f"{checkpoint.folder} is damaged, and is skipped: {damage}")
        return None

    def save(
        self,
        step: int,
        state: Mapping[str, Any],
        tensors: Mapping[str, Weights],
        objective_state: Mapping[str, Any],
        copies: Iterable[Path],
        write_result: Callable[[Path], None],
        keep: int,
    ) -> None:
        """Save a checkpoint, and only then remove the older ones beyond `keep`.

        `write_result` adds the adapter or model that makes the folder usable as a finished run is.
        """
        with files.atomic_write(self.folder / f"step-{step}") as staged:
            staged.mkdir()
            for name, weights in tensors.items():
                writer = TensorWriter({staged / f"{name}.safetensors": weights.infos})
                for key in weights.infos:
                    writer.write(key, weights.chunks(key))
            if objective_state:
                np.savez(staged / OBJECTIVE_STATE, **objective_state)
            for file in copies:
                shutil.copyfile(file, staged / file.name)
            write_result(staged)
            written = (x.relative_to(staged) for x in staged.rglob("*") if x.is_file())
            names = [*sorted(written), Path(STATE)]  # last, so that a cut list shows
            files.write_json(staged / STATE, {"format_version": FORMAT_VERSION, **state})
            sums = (f"{files.sha256(staged / name)}  {name}\n" for name in names)
            (staged / SUMS).write_text("".join(sums))
        for old in self.all()[keep:]:
            if all(map(is_checkpoint_file, files.contents(old.folder))):
                files.discard(old.folder)


def is_checkpoint_file(path: Path) -> bool:
    tensors = ("weights", "mean", "square", "velocity", "best")
    others = (STATE, SUMS, OBJECTIVE_STATE, "metrics.jsonl", "adapter", "model")
    return path.name in (*others, *(f"{x}.safetensors" for x in tensors))
