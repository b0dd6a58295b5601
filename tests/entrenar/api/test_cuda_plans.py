"""What is planned for each kind of card, and that such plans train as others do."""

from collections import Counter

import numpy as np
import pytest

from engine.backends.cuda.backend import CudaBackend
from engine.graph import dtypes
from engine.ops.elementwise import Map
from engine.ops.matmul import AddMatmul
from engine.runtime.devices import AbsentGpu
from tests.benchmarks import gpu_kernels, shapes
from tests.support import families, models, runs
from tests.support.cuda import force_candidate, on_emulator_and_cuda
from tests.support.parity import adapter_weights, worst

GIB = 1 << 30


def card(capability=90):
    return CudaBackend(AbsentGpu(capability=capability))


def attention_room(planner):
    scratch = planner.plan.accumulate.compiled.plan.scratch
    room = next(x[-1] for node, x in scratch.items() if node.kind == "attention_backward")
    return room.spec.nbytes({"tokens": 8192})


@pytest.fixture
def full_rows(recipe, tmp_path):
    def planner_for(shape, backend, nf4=False, **sections):
        if not (folder := tmp_path / shape).exists():
            shapes.save_config(folder, shape)
        rows = [{"input_ids": [i] * 2048} for i in range(4)]
        model = {"path": str(folder), "quantize": "nf4" if nf4 else "none"}
        return gpu_kernels.planned(recipe(rows, model=model, **sections), backend, None)[1]

    return planner_for


@pytest.mark.parametrize("nf4", [False, True])
def test_no_activation_is_copied_or_added_to_for_an_adapter(full_rows, nf4):
    nodes = full_rows("1b", card(), nf4).plan.accumulate.compiled.graph.nodes
    wide = [x for x in nodes if x.outputs[0].shape in [("tokens", n) for n in (2048, 3072, 8192)]]
    assert not any(isinstance(x.op, AddMatmul) for x in wide)
    assert sum(isinstance(x.op, Map) for x in wide) == 2  # both are the head's


@pytest.mark.slow
def test_8b_in_nf4_fits_unsloths_memory_without_recomputing_a_block_twice(full_rows):
    def planned(policy):
        """Also how often each norm runs. A block has two, which their gains tell apart."""
        plan = full_rows("8b", card(), True, checkpoint_policy=policy).plan
        nodes = plan.accumulate.compiled.graph.nodes
        return plan, Counter(x.inputs[1] for x in nodes if x.kind == "rms_norm")

    plan, norms = planned({"memory_budget": "8.1GiB"})
    assert (len(norms), max(norms.values())) == (2 * 32 + 1, 2)
    assert max(planned("binomial")[1].values()) > 2  # so a second recomputation would show
    assert 1 / 4 < plan.extra_compute < 1 / 3
    # The budget is not met by leaving something out. The least that each part can take:
    layers, head, adapter = 32 * 4096 * (2 * 4096 + 2 * 1024 + 3 * 14336), 128256 * 4096, 41_943_040
    assert plan.footprint.weights > layers / 2 + 2 * head
    assert plan.footprint.optimizer >= 4 * 4 * adapter  # weights, gradients and two moments
    assert plan.footprint.activations > 31 * 2 * 2048 * 4096  # the blocks' inputs, for one row
    assert sum(plan.footprint) == plan.peak_bytes <= 8.1 * GIB


@pytest.mark.slow
@pytest.mark.parametrize(
    ("capability", "deterministic", "least", "most"),
    [
        (90, False, 0.18, 0.25),
        (80, False, 0.37, 0.5),  # its sums are padded
        (90, True, 2.18, 3),  # it stores the scores
        (80, True, 0, 0.01),  # cuDNN refuses, so our kernel runs
        (120, True, 0, 0.01),
    ],
)
def test_the_room_for_attentions_backward_pass(full_rows, capability, deterministic, least, most):
    planner = full_rows("1b", card(capability), training={"deterministic": deterministic})
    assert least * GIB < attention_room(planner) <= most * GIB


@pytest.mark.parametrize("capability", [80, 89, 120])
def test_the_room_where_heads_share_no_keys(full_rows, monkeypatch, capability):
    monkeypatch.setitem(shapes.SHAPES, "unshared", (2048, 8192, 2, 32, 32, 512, True))
    planner = full_rows("unshared", card(capability))
    spans = 8  # planned for, where there are four
    assert attention_room(planner) > 1.8 * 4 * spans * 2048 * 2048  # as cuDNN 9.29 asks


@pytest.mark.parametrize(
    ("capability", "family", "dtype"),
    [
        (80, "gemma3", dtypes.bfloat16),
        (75, "qwen3", dtypes.float16),
        (75, "gemma2", dtypes.float32),
        (75, "gemma3", dtypes.float32),
    ],
)
def test_the_precision_that_auto_chooses(recipe, tmp_path, capability, family, dtype):
    job = recipe([{"input_ids": [5, 6]}], model=str(families.save(tmp_path / "model", family)))
    assert gpu_kernels.planned(job, card(capability), None)[1].step.model.dtype == dtype


@on_emulator_and_cuda
def test_embeddings_on_the_host_train_alike(entrenar, recipe, tmp_path, device):
    model = models.save_model(tmp_path / "model", tie_word_embeddings=False, vocab_size=4096)
    job = recipe(model=str(model), device=device, training={"max_steps": 2, "micro_tokens": 256})
    roomy = entrenar.json("train", job, "-o", "roomy")
    budget = f"checkpoint_policy={{memory_budget: {roomy['planned_bytes'] - 1}}}"
    outcome = entrenar("train", job, "-o", "tight", "--set", budget)
    assert "off (memory_budget); embeddings offloaded to the host" in outcome.err
    assert worst(adapter_weights("tight/adapter"), adapter_weights("roomy/adapter")) < 1e-6


@on_emulator_and_cuda
def test_deterministic_attention_that_would_store_too_many_scores_takes_our_kernel(
    entrenar, recipe, backend, monkeypatch
):
    monkeypatch.setattr(backend, "deterministic", False)  # so that it is put back
    kernels, norms = force_candidate(monkeypatch, backend, 0), []
    job = recipe(device="cuda", training={"max_steps": 1, "deterministic": True})
    for run in ("cudnn", "ours"):
        entrenar.json("train", job, "-o", run)
        assert ("attention backward" in kernels) == (run == "cudnn")
        kernels.clear()
        norms.append(runs.metrics(run)[0]["grad_norm"])
        monkeypatch.setattr("engine.backends.cuda.attention.MAX_SCORE_BYTES", 1 << 10)
    np.testing.assert_allclose(*norms, rtol=1e-2)
