"""What `optimizer.lr: auto` means. docs/learning-rates.md has the experiments behind it."""

from typing import NamedTuple

from engine.nn.lora import LoraConfig

REFERENCE_WIDTH, REFERENCE_ALPHA, REFERENCE_BATCH = 2000, 32, 8
LONG_RUN, SHORT_RUN = 1000, 32  # steps; between them, the rate doubles
LEAST_WIDTH = 512  # that the rule has been tried near
MOST_FOR_WHOLE_MODULES = 2e-4  # which `modules_to_save` trains at the adapter's rate


class LearningRates(NamedTuple):
    """A task's peak rates for a long run of a model of `REFERENCE_WIDTH`, at the other defaults."""

    lora: float
    full: float
    head: float = 0.0  # of a score head

    def peak(
        self, width: int, steps: int, batch_size: int, lora: LoraConfig | None, lr_ratio: float
    ) -> float:
        """Return the rate for a run. With `lora` None, every weight is trained."""
        rate = _scale(width, steps, batch_size)
        if lora is None:
            return _rounded(rate * self.full)
        # An adapter's update grows with its scale times its rank, and with LoRA+'s ratio.
        strength = lora.scale_of("") * lora.rank / REFERENCE_ALPHA * lr_ratio
        rate *= self.lora / max(strength, 1 / 4) ** 0.5
        return _rounded(min(rate, MOST_FOR_WHOLE_MODULES) if lora.saved else rate)

    def head_ratio(self, has_lora: bool) -> float:
        """Return how many times the peak rate a score head is trained at."""
        return _rounded(self.head / (self.lora if has_lora else self.full)) if self.head else 1.0


def _scale(width: int, steps: int, batch_size: int) -> float:
    """Return a rate's factor: higher for a narrow model or a short run, lower for tiny batches."""
    length = min(max(steps, SHORT_RUN), LONG_RUN)
    small_batch = min(batch_size / REFERENCE_BATCH, 1)
    narrowness = REFERENCE_WIDTH / max(width, LEAST_WIDTH)
    return float((narrowness * small_batch) ** 0.5 * (LONG_RUN / length) ** 0.2)


def _rounded(rate: float) -> float:
    return float(f"{rate:.2g}")


SUPERVISED_RATES = LearningRates(lora=5e-4, full=5e-5)
HEAD_RATES = LearningRates(lora=3.5e-4, full=5e-5, head=1e-3)
ALIGNMENT_RATES = LearningRates(lora=5e-5, full=5e-6)
