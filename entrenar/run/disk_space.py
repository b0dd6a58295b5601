"""The check, before a run's first step, that the disk has room for what it will write."""

import math
import shutil
from collections.abc import Iterable

from engine.errors import RunError
from engine.events import warn
from engine.formats.huggingface import TOKENIZER_FILES
from engine.formats.weights import TensorInfo
from engine.train.planner import Planner
from entrenar.job.job import Job
from entrenar.run.folder import RunFolder
from entrenar.text import counted, size

SMALL_FILES = 1 << 16  # bytes for a folder's configuration and card, or for the report and state


def require_room(job: Job, planner: Planner, folder: RunFolder, done: int) -> None:
    """Refuse a run whose checkpoints and results cannot fit on the disk. `done` is its step."""
    training = job.recipe.training
    tokenizer = (job.setup.tokenizer.folder / name for name in TOKENIZER_FILES)
    besides = SMALL_FILES + sum(file.stat().st_size for file in tokenizer if file.exists())
    trained = 4 * sum(math.prod(slot.shape) for slot in planner.step.weights.slots.values())
    result = trained + besides
    checkpoint = result + trained * (len(planner.step.state) - (not job.recipe.lora))
    kinds = [x.type for x in job.recipe.export if not folder.is_result(x.type)]
    base = job.setup.base_weights().infos.values() if kinds else ()
    rest = result + SMALL_FILES + sum(_least_bytes(base, kind) + besides for kind in kinds)
    here = len(folder.checkpoints.all()) if done else 0  # those of a run that is replaced all stay

    def needed(saves: int) -> int:
        """Return the peak bytes. A new checkpoint is complete before the oldest is removed."""
        peak, final = (min(saves, most - here) for most in (training.keep + 1, training.keep))
        return max(checkpoint * peak, checkpoint * final + rest)

    left = job.schedule.steps - done
    every = None if training.patience else job.save_every  # or it is not known how many
    least = needed(math.ceil(left / every) if every else min(left, 1))
    existing = next(path for path in (folder.path, *folder.path.parents) if path.exists())
    if (free := shutil.disk_usage(existing).free) < least:
        need = f"the checkpoints and the results need at least {size(least)}"
        raise RunError(f"the disk has {size(free)} free, and {need}", folder.path)
    if not every and free < (most := needed(left)):
        kept = counted(training.keep, "checkpoint")
        warn(f"the disk has {size(free)} free; keeping {kept} may take {size(most)}")


def _least_bytes(base: Iterable[TensorInfo], kind: str) -> int:
    """Return a lower bound on an export's size. A quantized type has its bits in its name."""
    if kind == "merged":
        return sum(info.nbytes for info in base)
    bits = int(kind[1]) if kind[0] == "q" else 4 if kind == "nf4" else 16
    return sum(info.size for info in base) * bits // 8
