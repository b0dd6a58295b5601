"""Shared prefixes on random trees of sequences, in training and in generation."""

import numpy as np
import pytest

from engine.backends.cuda.backend import CudaBackend
from engine.data.batching.bounds import BatchBounds, Sharing
from engine.data.batching.packing import Packer, pack_specs
from engine.data.examples import Example
from engine.formats.weights import InMemory
from engine.generation.kv_cache import DecodePlan, KVCache
from engine.generation.sampling import SamplingParams
from engine.generation.scheduler import generate_with
from engine.graph import dtypes
from engine.models.language_model import LanguageModel
from engine.models.loading import load_weights
from engine.models.pretrained import PretrainedModel
from engine.nn.adapters import train_all
from engine.nn.storage import TrainableWeights
from engine.runtime.devices import AbsentGpu, planning_device
from engine.train.executor import Executor
from engine.train.objectives.base import Batch
from engine.train.objectives.orpo import Orpo
from engine.train.objectives.sft import Sft
from engine.train.optimizers import OptimizerSettings
from engine.train.planner import Planner, Workload
from engine.train.step import Step
from tests.support.cuda import on_cpu_and_cuda
from tests.support.programs import relative_error


def tree(random, count):
    """Each begins as an earlier one: it may be the same, a part of it, or go on from anywhere."""
    sequences = [random.integers(0, 300, random.integers(2, 30))]
    while len(sequences) < count:
        stem = sequences[random.integers(len(sequences))]
        stem = stem[: random.choice([len(stem), random.integers(len(stem))])]
        ids = np.append(stem, random.integers(0, 300, random.choice([0, 1, 12])))[:60]
        sequences += [ids] * (len(ids) > 1)
    return [sequences[i].astype(np.int32) for i in random.permutation(count)]


def examples(random, count, paired):
    singles = []
    for ids in tree(random, count * (1 + paired)):
        trained = random.random(len(ids)) < 0.4
        trained[[0, -1]] = False, True
        singles.append(Example(ids, trained))
    return (
        list(map(Example.joined, zip(singles[::2], singles[1::2], strict=False)))
        if paired
        else singles
    )


def backend_for(device):
    if device == "cuda with cuDNN 9.19":
        return CudaBackend(AbsentGpu(cudnn_version=91900))
    return planning_device(device)


@pytest.mark.parametrize("device", ["cpu", "cuda", "cuda with cuDNN 9.19"])
@pytest.mark.parametrize("seed", range(30))
def test_packs_keep_to_their_limits_and_compute_each_prefix_once(seed, device):
    random, backend = np.random.default_rng(seed), backend_for(device)
    batch = examples(random, random.integers(1, 30), paired=seed % 3 == 0)
    demand = BatchBounds.of(batch, len(batch))._replace(
        sharing=Sharing(0.5, random.uniform(1, 4), 0)
    )
    packer = Packer.for_bounds(demand, int(random.choice([1, 32, 64, 200, 5000])), backend)
    packs = list(packer(batch))
    assert sorted(id(x) for pack in packs for x in pack.examples) == sorted(map(id, batch))
    for pack in packs:
        sequences = [x.ids.tolist() for example in pack.examples for x in example.sequences]
        assert pack.computed == len(
            {tuple(ids[: n + 1]) for ids in sequences for n in range(len(ids))}
        )
        assert pack.computed <= packer.micro_tokens or len(pack.examples) == 1
        for values, spec in zip(pack.inputs, pack_specs(packer.limits), strict=True):
            assert len(values) <= packer.limits.sizes[spec.shape[0]]
        ids, _, seq_offsets, _, keys = pack.tokens
        assert (seq_offsets[:, 1].sum(), seq_offsets[:, 3].sum()) == (len(ids), len(keys))
        assert seq_offsets[:, 3].max() <= packer.limits.max_seqlen
        assert ((seq_offsets[:, 1] > 0) == (seq_offsets[:, 3] > 0)).all()
        assert backend.allows_empty_seqs or seq_offsets[:, 1].all()


@pytest.mark.slow
@pytest.mark.parametrize("objective", [Sft(), Orpo(0.5)], ids=["singles", "pairs"])
def test_sharing_gives_the_plain_loss_and_gradients(tiny, backend, objective):
    checkpoint, paired = PretrainedModel.open(str(tiny)), isinstance(objective, Orpo)
    base = checkpoint.base_weights()

    def trainer(sharing):
        model = LanguageModel(checkpoint.config, dtypes.float32)
        step = Step(objective, model, TrainableWeights(train_all(model)), OptimizerSettings())
        planner = Planner(
            step, backend, Workload(BatchBounds(1200, 20, 120, 60, 120, sharing), None, 90, 0)
        )
        made = Executor(planner, planner.saving_all, seed=0)
        load_weights(model, base, backend)
        made.load(InMemory({name: base.read(name) for name in base.infos}))
        return made

    def outcome(trainer, batch):
        lesson = Batch(list(map(objective.preprocess, batch)))
        sums = trainer.accumulate(trainer.prepare(1, lesson)).sums
        gradient = trainer.step.weights.gradient.numpy()
        trainer.update(1, 0, np.inf)
        return sums["loss"], gradient

    shared, apart = trainer(Sharing(0.5, 2, 0)), trainer(None)
    for seed in range(25 if backend.name == "cpu" else 3):
        random = np.random.default_rng(seed)
        batch = examples(random, random.integers(1, 11), paired)
        (loss, gradient), (plain_loss, plain) = outcome(shared, batch), outcome(apart, batch)
        assert loss == pytest.approx(plain_loss, 1e-5)
        assert relative_error(gradient, plain) < 1e-5


@on_cpu_and_cuda
@pytest.mark.parametrize("slots", [1, 3, 32])
def test_generation_reads_a_shared_prefix_once_and_says_the_same(tiny, backend, monkeypatch, slots):
    random, read = np.random.default_rng(slots), []
    cache = KVCache(
        DecodePlan(
            PretrainedModel.open(str(tiny)).load(backend, dtypes.float32), backend, slots, 70
        )
    )
    original = cache.next_logits
    monkeypatch.setattr(
        cache, "next_logits", lambda runs: read.extend(x.ids for x in runs) or original(runs)
    )

    def answers(prompts, share):
        read.clear()
        events = generate_with(
            cache, prompts, SamplingParams(5, range(40), 1.0, share_prefixes=share)
        )
        return sorted(events, key=lambda event: event.prompt), sum(map(len, read))

    for _ in range(5):
        prompts = [ids.tolist() for ids in tree(random, 40)]
        (shared, fewer), (apart, more) = answers(prompts, True), answers(prompts, False)
        assert (shared, fewer < more) == (apart, True)
    events, tokens = answers([list(range(50))] * 8, True)
    assert tokens == 49 + len(events)
