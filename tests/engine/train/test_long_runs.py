"""A very long example and many steps, against PEFT. Without a GPU, they are cut short."""

from functools import cache, partial

import numpy as np
import pytest
import torch

from tests.support import models
from tests.support.cuda import on_cuda
from tests.support.parity import adapter_weights, minus, worst
from tests.support.runs import metrics

pytestmark = pytest.mark.slow

RATE = 2**20  # one plain step at it leaves the gradient, and little else, in the weights


@pytest.fixture(scope="module")
def start(tmp_path_factory):
    """A model and its adapter. It has few heads and layers, as PEFT runs it on the CPU."""
    folder = tmp_path_factory.mktemp("long")
    model = models.save_model(
        folder / "model",
        torch.bfloat16,
        hidden_size=64,
        num_hidden_layers=1,
        num_attention_heads=2,
        num_key_value_heads=1,
        head_dim=16,
        max_position_embeddings=2**15,
        initializer_range=0.08,
    )
    return model, models.save_adapter(folder / "adapter", model, r=8)


def long_row(tokens):
    """Only its last third is trained, so that the far positions make all of the gradient."""
    ids, untrained = np.random.default_rng(0).integers(3, 320, tokens).tolist(), 2 * tokens // 3
    return {"input_ids": ids, "labels": [-100] * untrained + ids[untrained:]}


@cache
def pefts_loss_and_gradients(model, adapter, tokens):
    peer = models.load(model, adapter, is_trainable=True)
    loss = peer(**{name: torch.tensor([x]) for name, x in long_row(tokens).items()}).loss
    loss.backward()
    return loss.item(), models.adapter_tensors(peer, lambda x: x.grad)


@pytest.mark.parametrize(
    ("precision", "loss_error", "gradient_error"), [("fp32", 1e-4, 1e-4), ("bf16", 2e-2, 5e-2)]
)
@pytest.mark.parametrize(
    ("device", "tokens"), [("cpu", 2**11), ("emulated", 70), on_cuda(2**15)], indirect=["device"]
)
def test_one_long_example(
    entrenar, recipe, start, device, tokens, precision, loss_error, gradient_error
):
    model, adapter = start
    job = recipe(
        [long_row(tokens)],
        model=str(model),
        data={"max_length": tokens},
        lora={"init_from": str(adapter)},
        optimizer={"name": "sgd", "lr": RATE, "clip": 0, "warmup_steps": 0},
        precision=precision,
        device=device,
    )
    entrenar.json("train", job)
    (step,), (loss, gradients) = metrics("runs/job"), pefts_loss_and_gradients(*start, tokens)
    change = minus(adapter_weights(adapter), adapter_weights("runs/job/adapter"))
    assert (step["tokens"], step["loss"]) == (tokens, pytest.approx(loss, abs=loss_error))
    assert worst({name: x / RATE for name, x in change.items()}, gradients) < gradient_error


@pytest.mark.parametrize(
    ("device", "steps"), [("cpu", 200), ("emulated", 8), on_cuda(200)], indirect=["device"]
)
def test_bf16_tracks_pefts_loss_curve(entrenar, recipe, start, device, steps):
    (model, adapter), rows, tolerance = start, models.conversations(2 * steps), 2e-2
    job = recipe(
        rows,
        model=str(model),
        data={"shuffle": False},
        lora={"init_from": str(adapter)},
        optimizer={"lr": 2e-3, "schedule": "constant", "warmup_steps": 0, "weight_decay": 0},
        training={"batch_size": 2},
        precision="bf16",
        device=device,
    )
    entrenar.json("train", job)
    batches = [rows[i : i + 2] for i in range(0, len(rows), 2)]
    optimizer = partial(torch.optim.AdamW, lr=2e-3, weight_decay=0)
    logs = metrics("runs/job"), models.train_with_peft(model, adapter, batches, optimizer)[0]
    ours, theirs = (np.array([step["loss"] for step in log]) for log in logs)
    np.testing.assert_allclose(ours, theirs, rtol=0, atol=tolerance)
    (untrained,), *_ = models.train_with_peft(model, adapter, batches[-1:], optimizer)
    assert untrained["loss"] - ours[-1] > 5 * tolerance  # so weights that stood still would fail
