"""Telling whether training has ruined the weights, and finding the last good ones if it has.

Every rank calls these functions alike, but only rank 0 reads the run's folder.
"""

import math
from statistics import fmean

import numpy as np

from engine.errors import RunError
from engine.formats.weights import Weights
from engine.nn.linear import in_head
from engine.train.trainer import DivergedError, Trainer
from entrenar.data.messages import locations
from entrenar.job.job import Job
from entrenar.run.folder import RunFolder
from entrenar.run.resuming import newest_checkpoint

LARGEST_RMS = 5.0  # of the trained matrices together; those of real models are below 0.5
LARGEST_GRADIENT_RMS = 1e9  # of a result that is only meant to show a gradient
SMALL_RATE = 5e-4  # one update at a lower rate is not suspected of ruining the weights
COMPARED_ROWS = 32


def require_trained(trainer: Trainer, job: Job, folder: RunFolder) -> None:
    """Stop if the finished training has changed nothing, or has ruined the weights."""
    done = trainer.state
    if not done.updates:
        advice = "lower precision.initial_scale, or use bf16"
        raise RunError(f"every step overflowed, so nothing was learnt; {advice}")
    if done.idle == done.updates and "reward_std" in done.scores:
        cause = "at every step, all answers to a prompt earned the same reward"
        raise RunError(f"{cause}, so nothing was learnt; see task.rewards and task.max_new_tokens")
    if done.idle == done.updates:
        raise RunError("the gradient was zero at every step, so nothing was learnt; see data.train")
    rms = _rms(trainer)
    # The update of one SGD step with no export is only meant to be read as a gradient.
    reads_gradient = done.step == 1 and job.recipe.optimizer.name == "sgd" and not job.recipe.export
    if reads_gradient and rms < LARGEST_GRADIENT_RMS:
        return
    if not rms < LARGEST_RMS:
        raise DivergedError(f"the training has blown the weights up, to an RMS of {rms:.3g}")
    if _is_suspect(trainer):
        before, after = _losses_before_and_after(trainer, folder)
        if not after <= _tolerated(before, trainer):
            message = f"the training has raised the loss from {before:.4g} to {after:.4g}"
            raise DivergedError(message)


def load_last_good(trainer: Trainer, folder: RunFolder) -> int | None:
    """Load the best weights, or else the last whose loss was finite, and return their step.

    No copy of the weights is kept during training, so earlier ones are computed again.
    Returns None if there are no trained weights to return to.
    """
    done = trainer.state
    if done.best:
        trainer.load_final_weights()
        return done.best.step
    if not done.updates:
        return None
    is_measurable = _can_measure_loss(trainer) and _rms(trainer) < LARGEST_RMS
    if is_measurable and math.isfinite(trainer.loss_at(done.step)):
        return done.step
    try:
        _replay(trainer, done.step - 1, folder)
    except DivergedError:  # sooner than before, on a device whose sums are not repeatable
        return None
    return done.step - 1


def explain(error: DivergedError, trainer: Trainer) -> RunError:
    """Return an error that adds the rows of the failed step, and the likely causes."""
    rows = sorted(error.examples, key=lambda example: (example.file, example.line))
    has_updated = trainer.state.updates > 0
    causes = ["optimizer.lr is too high" if has_updated else "the model's weights are damaged"]
    causes += ["activations are too large for fp16"] if trainer.executor.scaler else []
    message = error.message + (f", whose rows are in {locations(rows)}" if rows else "")
    return RunError(f"{message}. Perhaps {' or '.join(causes)}.", rows[0].file if rows else None)


def _replay(trainer: Trainer, step: int, folder: RunFolder) -> None:
    earlier = trainer.group.broadcast_object(lambda: newest_checkpoint(folder, step))
    trainer.replay(step, earlier and earlier.start)


def _can_measure_loss(trainer: Trainer) -> bool:
    """Whether the loss on an earlier step's rows can be computed for the weights that are kept.

    An online objective's state follows the latest weights, and does not fit the best ones.
    """
    objective = trainer.objective
    return not objective.is_on_policy and not (objective.is_online and trainer.state.best)


def _tolerated(starting_loss: float, trainer: Trainer) -> float:
    return starting_loss + max(trainer.objective.loss_unit, abs(starting_loss) / 2)


def _is_suspect(trainer: Trainer) -> bool:
    """Whether the final loss is far above the first. Its rows may only be harder."""
    done = trainer.state
    if done.first_loss is None or done.loss is None or not _can_measure_loss(trainer):
        return False
    is_settled = trainer.args.schedule.rate(done.step) < SMALL_RATE
    loss = done.loss if is_settled else trainer.loss_at(done.step)
    return not loss <= _tolerated(done.first_loss, trainer)


def _losses_before_and_after(trainer: Trainer, folder: RunFolder) -> tuple[float, float]:
    """Return the mean loss of the initial and the final weights, on rows from the whole run."""
    last = trainer.state.step
    count = min(last, math.ceil(COMPARED_ROWS / trainer.args.batch_size))
    steps = [last - number * last // count for number in range(count)]
    after = fmean(map(trainer.loss_at, steps))
    trainer.executor.load(trainer.initial_weights())
    trainer.objective.state_dict = trainer.objective.initial_state_dict()
    before = fmean(map(trainer.loss_at, steps))
    if not trainer.state.best:
        _replay(trainer, last, folder)  # which takes no step, as the last has a checkpoint
    trainer.load_final_weights()
    return before, after


def _rms(trainer: Trainer) -> float:
    executor = trainer.executor
    return trainer.group.broadcast_object(lambda: _rms_of_matrices(executor.state()["weights"]))


def _rms_of_matrices(weights: Weights) -> float:
    """Return the weights' RMS, without norms, biases and a score head, which may be large."""
    sizes = {k: x.size for k, x in weights.infos.items() if len(x.shape) > 1 and not in_head(k)}
    chunks = (x.ravel() for name in sizes for x in weights.chunks(name))
    squares = sum(np.einsum("i,i", x, x, dtype=np.float64) for x in chunks)
    return math.sqrt(squares / max(sum(sizes.values()), 1))
