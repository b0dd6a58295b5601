"""Telling whether training has ruined the weights, and finding the last good ones if it has.

Every rank calls these functions alike, but only the leader has `checkpoints`.
"""

import math
from statistics import fmean

import numpy as np

from engine.errors import RunError
from engine.formats.weights import Weights
from engine.nn.layers import SCORE
from engine.train.loop import DivergedError
from engine.train.snapshots import Snapshots
from entrenar_cli.run.learning import Learning

LARGEST_RMS = 5.0  # of the trained matrices together; those of real models are below 0.5
LARGEST_GRADIENT_RMS = 1e9  # of a result that is only meant to show a gradient
SMALL_RATE = 5e-4  # one update at a lower rate is not suspected of ruining the weights
COMPARED_ROWS = 32


def require_trained(learning: Learning, checkpoints: Snapshots | None) -> None:
    """Stop if the finished training has changed nothing, or has ruined the weights."""
    done = learning.state.progress
    if not done.updates:
        advice = "lower precision.initial_scale, or use bf16"
        raise RunError(f"every step overflowed, so nothing was learnt; {advice}")
    if done.idle == done.updates and "reward_std" in done.scores:
        cause = "at every step, all answers to a prompt earned the same reward"
        raise RunError(f"{cause}, so nothing was learnt; see task.rewards and task.max_new_tokens")
    if done.idle == done.updates:
        raise RunError("the gradient was zero at every step, so nothing was learnt; see data.train")
    rms = _rms(learning)
    if _only_reads_a_gradient(learning) and rms < LARGEST_GRADIENT_RMS:
        return
    if not rms < LARGEST_RMS:
        raise DivergedError(f"the training has blown the weights up, to an RMS of {rms:.3g}")
    if _is_suspect(learning):
        before, after = _losses_before_and_after(learning, checkpoints)
        if not after <= _tolerated(before, learning):
            raise DivergedError(
                f"the training has raised the loss from {before:.4g} to {after:.4g}"
            )


def return_to_last_good(learning: Learning, checkpoints: Snapshots | None) -> int | None:
    """Load the best weights, or else the last whose loss was finite, and return their step.

    No copy of the weights is kept during training, so earlier ones are computed again.
    Returns None if there are no trained weights to return to.
    """
    done = learning.state.progress
    if done.best:
        learning.return_to_best()
        return done.best.step
    if not done.updates:
        return None
    is_measurable = _can_measure_loss(learning) and _rms(learning) < LARGEST_RMS
    if is_measurable and math.isfinite(learning.loss_on_rows_of(done.step)):
        return done.step
    try:
        learning.replay(done.step - 1, checkpoints)
    except DivergedError:  # sooner than before, on a device whose sums are not repeatable
        return None
    return done.step - 1


def _only_reads_a_gradient(learning: Learning) -> bool:
    """Whether the run is one SGD step with no export, whose update is read as a gradient."""
    recipe, steps = learning.job.recipe, learning.state.progress.step
    return steps == 1 and recipe.optimizer.name == "sgd" and not recipe.export


def _can_measure_loss(learning: Learning) -> bool:
    """Whether the loss on an earlier step's rows can be computed for the weights that are kept.

    An online objective's state follows the latest weights, and does not fit the best ones.
    """
    objective = learning.job.objective
    return not objective.is_on_policy and not (objective.is_online and learning.state.progress.best)


def _tolerated(starting_loss: float, learning: Learning) -> float:
    return starting_loss + max(learning.job.objective.loss_unit, abs(starting_loss) / 2)


def _is_suspect(learning: Learning) -> bool:
    """Whether the final loss is far above the first. Its rows may only be harder."""
    done, job = learning.state.progress, learning.job
    if done.first_loss is None or done.loss is None or not _can_measure_loss(learning):
        return False
    is_settled = job.schedule.rate(done.step) < SMALL_RATE
    loss = done.loss if is_settled else learning.loss_on_rows_of(done.step)
    return not loss <= _tolerated(done.first_loss, learning)


def _losses_before_and_after(
    learning: Learning, checkpoints: Snapshots | None
) -> tuple[float, float]:
    """The mean loss of the starting and the final weights, on rows from all through the run."""
    last = learning.state.progress.step
    count = min(last, math.ceil(COMPARED_ROWS / learning.job.recipe.training.batch_size))
    steps = [last - number * last // count for number in range(count)]
    after = fmean(map(learning.loss_on_rows_of, steps))
    learning.trainer.load(learning.first_values())
    learning.job.objective.memory = learning.job.objective.starting_memory()
    before = fmean(map(learning.loss_on_rows_of, steps))
    if not learning.state.progress.best:
        learning.replay(last, checkpoints)  # which takes no step, as the last has a checkpoint
    learning.return_to_best()
    return before, after


def _rms(learning: Learning) -> float:
    trainer = learning.trainer
    return trainer.team.told(lambda: _rms_of_matrices(trainer.state()["weights"]))


def _rms_of_matrices(weights: Weights) -> float:
    """Without norms and biases, which may be in the hundreds, or a head in its labels' unit."""
    sizes = {
        x: form.size for x, form in weights.forms.items() if len(form.shape) > 1 and x != SCORE
    }
    pieces = (x.ravel() for name in sizes for x in weights.pieces(name))
    squares = sum(np.einsum("i,i", x, x, dtype=np.float64) for x in pieces)
    return math.sqrt(squares / max(sum(sizes.values()), 1))
