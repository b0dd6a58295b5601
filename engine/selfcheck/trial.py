"""The self-check's workload: each program of a run, three times, on known inputs.

On CUDA the first run is eager, the second is captured, and the third replays that on other inputs.
The arena starts as NaN, so that any read of unwritten memory shows.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, TypeAlias, cast

import numpy as np

from engine.backends.protocol import Backend
from engine.data.batching.bounds import BatchBounds, Sharing
from engine.data.batching.layout import Segment
from engine.data.examples import Example
from engine.formats.weights import Weights
from engine.graph import dtypes
from engine.graph.array import Array
from engine.graph.dtypes import DType, HostArray
from engine.graph.graph import trace
from engine.graph.shapes import Spec, concrete, fixed
from engine.graph.tensor import Tensor
from engine.models.config import ModelConfig
from engine.models.frozen import DeviceModel, FrozenModel
from engine.models.inputs import ModelInputs
from engine.models.language_model import LanguageModel
from engine.models.loading import load_weights
from engine.models.weight_formats.choosing import choose_formats
from engine.nn.lora import LoraConfig
from engine.nn.storage import TrainableWeights
from engine.ops.activations import softplus
from engine.ops.autograd import gradients
from engine.passes.policies import NAMED_POLICIES
from engine.runtime.program import Program
from engine.selfcheck.model import RandomWeights, reduced_model
from engine.train.executor import Executor
from engine.train.objectives.base import Batch, Objective, Requirements
from engine.train.optimizers import OptimizerSettings
from engine.train.planner import Planner, Workload
from engine.train.scaler import LossScaler
from engine.train.step import Step

# The lengths of each batch's sequences. All pack to one size, with unused sequence slots.
BATCHES = ((133, 17, 8, 6, 6), (65, 64, 28, 7, 6), (90, 40, 20, 10, 10))
PREFIX = 5  # tokens that a batch's sequences have in common
DISTINCT_TOKENS = 48  # few, so that they repeat, as they do in a text
# The new tokens of each sequence, in each step of decoding. Few and many take different kernels.
DECODING_STEPS = ((41, 9, 20), (5, 1, 4), (1, 1, 1), (1, 1, 1), (1, 1, 1))
LOSS_SCALE = 256.0
TEACHER_SEED = 100  # which none of the trained model's weights has
RATES = (0.3, 0.1, 0.2)  # large, so that an update shows in 16 bits
# For a relative error. docs/benchmarks.md has the errors that rounding was measured to cause.
TOLERANCES = {dtypes.float32: 1e-3, dtypes.float16: 1e-2, dtypes.bfloat16: 6e-2}


class Result(NamedTuple):
    """One value that a trial computes, with the relative error that it may have."""

    values: HostArray | float
    tolerance: float


Results: TypeAlias = Iterator[tuple[str, Result]]


@dataclass(frozen=True)
class Trial:
    """The settings of a run that decide which kernels it launches. Its repr identifies them."""

    config: ModelConfig
    lora: LoraConfig | None
    dtype: DType
    objective: Objective = field(repr=False)
    task: str  # all that the objective's graph depends on
    optimizer: OptimizerSettings = field(default_factory=OptimizerSettings)
    shares_prefixes: bool = False
    recomputes: bool = False
    embeddings_on_host: bool = False
    decodes: bool = False

    def results(self, backend: Backend) -> Results:
        executor = self._executor(backend)
        yield from self._training(executor)
        if self.decodes:
            yield from self._decoding(executor)
        yield from self._task_loss(executor)
        yield from self._updates(executor)

    @property
    def _tolerance(self) -> float:
        return TOLERANCES[self.dtype]

    def _batches(self, vocab_size: int) -> list[list[Example]]:
        random = np.random.default_rng(0)
        tokens = [0, vocab_size - 1, *random.integers(vocab_size, size=DISTINCT_TOKENS - 2)]

        def example(prefix: HostArray, length: int) -> Example:
            ids = np.append(prefix, random.choice(tokens, length - PREFIX))
            return Example(ids.astype(np.int32), np.arange(length) > 0)

        prefixes = random.choice(tokens, (len(BATCHES), PREFIX))
        return [[example(x, n) for n in batch] for x, batch in zip(prefixes, BATCHES, strict=True)]

    def _executor(self, backend: Backend) -> Executor:
        tokens = sum(BATCHES[0])
        model, slots = reduced_model(self.config, self.lora, self.dtype, context=tokens)
        choose_formats(model, backend, stored={})
        batches = self._batches(model.config.vocab_size)
        bounds = BatchBounds.of([x for batch in batches for x in batch], len(BATCHES[0]))
        bounds = bounds._replace(sharing=Sharing.among(batches) if self.shares_prefixes else None)
        task = self.objective.with_models(lambda x: self._reduced(x, backend, tokens))
        task.load_models()
        objective = _SmoothLoss(task, self.decodes)
        step = Step(objective, model, TrainableWeights(slots), self.optimizer)
        planner = Planner(step, backend, Workload(bounds, bounds, tokens, host_bytes=0))
        plan = planner.plan_with(NAMED_POLICIES["save_nothing" if self.recomputes else "save_all"])
        if self.embeddings_on_host:
            plan = replace(plan, on_host=[model.model.embed_tokens.table.weight])
        executor = Executor(planner, plan, seed=0)
        executor.scaler = LossScaler(LOSS_SCALE, dynamic=False)
        load_weights(model, RandomWeights(model.slots(), model.config, None, seed=0), backend)
        return executor

    def _reduced(self, frozen: FrozenModel, backend: Backend, context: int) -> DeviceModel:
        """Return a few layers of a teacher, without its adapter and with the model's vocabulary."""
        config = replace(frozen.config, vocab_size=self.config.vocab_size)
        model, _ = reduced_model(config, None, self.dtype, context, is_trained=False)
        choose_formats(model, backend, stored={})
        weights = RandomWeights(model.slots(), model.config, None, seed=TEACHER_SEED)
        return DeviceModel(model, lambda: load_weights(model, weights, backend))

    def _trainable(self, executor: Executor, seed: int) -> Weights:
        return RandomWeights(executor.step.weights.slots, self.config, self.lora, seed)

    def _training(self, executor: Executor) -> Results:
        """Yield each batch's loss and outputs, under new weights, then the summed gradients."""
        weights = executor.step.weights
        for number, batch in enumerate(self._batches(executor.step.model.config.vocab_size), 1):
            executor.load(self._trainable(executor, seed=number))
            executor.arena.poison()
            gradient = executor.accumulate(executor.prepare(number, Batch(batch)))
            yield f"the loss of batch {number}", Result(gradient.sums["loss"], self._tolerance / 8)
            executor.arena.poison()
            ((pack, (outputs, *_)),) = executor.forward("val")(batch)
            scored = outputs[: pack.scored]
            yield f"the outputs for batch {number}", Result(scored - scored.mean(), self._tolerance)
        for name, slot in weights.slots.items():
            total = slot.within(_data(weights.gradients[slot.weight]))
            yield f"the gradient of {name}", Result(executor.backend.read(total), self._tolerance)

    def _decoding(self, executor: Executor) -> Results:
        cache, random = executor.kv_cache, np.random.default_rng(0)
        vocab_size, capacity = executor.step.model.config.vocab_size, cache.plan.capacity
        executor.arena.poison()
        cache.reclaim()
        positions = np.zeros(len(DECODING_STEPS[0]), int)
        for number, counts in enumerate(DECODING_STEPS, 1):
            segments = [
                Segment(random.integers(vocab_size, size=count), positions[slot], slot * capacity)
                for slot, count in enumerate(counts)
            ]
            logits = cache.next_logits(segments)
            yield f"the logits of decoding step {number}", Result(logits, self._tolerance)
            if number == 1:  # as when a prompt reuses another's prefix
                cache.copy(target=1, source=0, tokens=PREFIX)
            positions += counts

    def _task_loss(self, executor: Executor) -> Results:
        """Yield the task's loss and gradient for fixed outputs, so no rounding flips a branch."""
        outputs = [x.spec for x in executor.forward("val").program.graph.outputs]
        sizes, operands = {"rows": 32, "seqs": 8}, self.objective.operand_specs
        specs = [Spec(concrete(x.shape, sizes), x.dtype) for x in (*outputs, *operands)]

        def loss_and_gradient(first: Tensor, *others: Tensor) -> list[Tensor]:
            first.requires_grad, count = True, len(outputs) - 1
            loss = self.objective.terms([first, *others[:count]], others[count:])["loss"]
            return [loss, gradients(loss)[first]]

        random = np.random.default_rng(0)
        first, *others = (
            random.uniform(0.1, 1, fixed(x.shape))
            if x.dtype in dtypes.FLOATS
            else random.integers(8, size=fixed(x.shape))
            for x in specs
        )
        program = Program.standalone(trace(loss_and_gradient, specs), executor.backend)
        loss, grad = program(-first, *others)
        yield "the task's loss", Result(loss, TOLERANCES[dtypes.float32])
        yield "the task's gradient", Result(grad, TOLERANCES[dtypes.float32])

    def _updates(self, executor: Executor) -> Results:
        """Yield the optimizer's results for fixed gradients; Adam would magnify their errors."""
        weights, backend = executor.step.weights, executor.backend
        exact, executor.scaler = TOLERANCES[dtypes.float32], None
        for number, rate in enumerate(RATES, 1):
            gradient = self._trainable(executor, seed=len(BATCHES) + number)
            weights.write([weights.gradient], gradient.chunks, backend)
            executor.arena.poison()
            norm = executor.accumulate(executor.prepare(number, Batch([]))).norm
            yield f"the gradient's norm in update {number}", Result(norm, exact)
            executor.update(number, rate, norm=2 * self.optimizer.clip)
        state = executor.state()
        for name, slot in weights.slots.items():
            for kind, values in state.items():
                yield f"the optimizer's {kind} for {name}", Result(values.read(name), exact)
            updated = backend.read(slot.within(_data(slot.weight)))
            yield f"the updated {name}", Result(updated, self._tolerance)
        yield "the cleared gradient", Result(float(weights.gradient.numpy().any()), exact)


class _SmoothLoss(Objective):
    """A task's outputs under a smooth loss, close to SFT's, with no steps or plateaus."""

    def __init__(self, task: Objective, decodes: bool):
        self._task, self._decodes = task, decodes

    def forward(
        self, model: LanguageModel, inputs: ModelInputs, rows: Tensor, labels: Tensor
    ) -> Sequence[Tensor]:
        return self._task.forward(model, inputs, rows, labels)

    def terms(self, outputs: Sequence[Tensor], operands: Sequence[Tensor]) -> dict[str, Tensor]:
        losses, (weights,) = softplus(-outputs[0]), operands
        return {"loss": ((losses.sum(1) if losses.ndim > 1 else losses) * weights).sum()}

    def requirements(self, train: BatchBounds, val: BatchBounds | None) -> Requirements:
        lengths = np.sum(DECODING_STEPS, 0).tolist()
        return Requirements(kv_cache=(len(lengths), max(lengths)) if self._decodes else None)


def _data(tensor: Tensor) -> Array:
    return cast(Array, tensor.data)
