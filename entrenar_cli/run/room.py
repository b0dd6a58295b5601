"""Whether the disk has room for a run, as far as that is known before its first step."""

import math
import shutil

from engine.errors import RunError
from entrenar_cli.fitting import Fitting
from entrenar_cli.run.folder import RunFolder
from entrenar_cli.terminal import Terminal, counted, size


def require_room(fitting: Fitting, folder: RunFolder, terminal: Terminal) -> None:
    recipe = fitting.job.recipe
    trained = 4 * sum(math.prod(slot.shape) for slot in fitting.slots.values())
    checkpoint = trained * len(fitting.planner.step.state)
    weights = sum(math.prod(slot.shape) for slot in fitting.model.slots().values())
    exports = [x.type for x in recipe.export if folder.export_paths(x.type) != [folder.result]]
    rest = trained + sum(weights * _least_bits(kind) // 8 for kind in exports)

    existing = next(path for path in (folder.path, *folder.path.parents) if path.exists())
    free, here = shutil.disk_usage(existing).free, len(folder.checkpoints.all())
    # A new checkpoint is whole before the oldest goes.
    least, most = (
        rest + checkpoint * (not here),
        rest + checkpoint * (recipe.training.keep + 1 - here),
    )
    if free < (least := max(least, checkpoint)):
        need = f"a checkpoint and the results need at least {size(least)}"
        raise RunError(f"the disk has {size(free)} free, and {need}", folder.path)
    if free < most:
        kept = counted(recipe.training.keep, "checkpoint")
        terminal.warn(f"the disk has {size(free)} free; keeping {kept} may take {size(most)}")


def _least_bits(kind: str) -> int:
    """For each weight. A quantized type has them in its name."""
    return int(kind[1]) if kind[0] == "q" else 4 if kind == "nf4" else 16
