"""Training the same adapter with entrenar and with PEFT."""

import json
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file

from engine.data.batching.layout import Segment
from engine.generation.kv_cache import DecodePlan, KVCache
from engine.graph import dtypes
from engine.models.runnable import open_runnable
from engine.runtime.devices import open_device
from tests.support import models
from tests.support.programs import relative_error

SGD = {"name": "sgd", "lr": 0.05}, partial(torch.optim.SGD, lr=0.05), 1e-4
ADAMW = (
    {"lr": 1e-3, "weight_decay": 0.1},
    partial(torch.optim.AdamW, lr=1e-3, weight_decay=0.1),
    1e-2,
)


def adapter_weights(folder):
    return load_file(Path(folder, "adapter_model.safetensors"))


def worst(ours, theirs):
    assert {name for name in ours if "base_layer" not in name} == {
        x for x in theirs if "base_layer" not in x
    }
    theirs = {name: x for name, x in theirs.items() if "base_layer" not in name}  # PEFT's copies
    return np.max([relative_error(ours[name], theirs[name]) for name in theirs])


def minus(a, b):
    return {name: a[name].astype(np.float64) - b[name] for name in a}


@pytest.fixture
def compare(entrenar, recipe):
    """Trains both ways for five steps, and returns the worst error of each kind."""

    def both(
        model,
        adapter,
        optimizer,
        make_optimizer,
        rows,
        micro_tokens="auto",
        ours=None,
        lora=None,
        **sections,
    ):
        optimizer = {"schedule": "constant", "warmup_steps": 0, "clip": 1.0} | optimizer
        size = len(rows) // 5
        batches = [rows[start : start + size] for start in range(0, len(rows), size)]
        schedule = (optimizer[key] for key in ("clip", "schedule", "warmup_steps"))
        steps, gradients, weights = models.train_with_peft(
            model, adapter, batches, make_optimizer, *schedule
        )

        job = recipe(
            rows,
            model=ours or str(model),
            data={"shuffle": False},
            lora={"init_from": str(adapter), **(lora or {})},
            optimizer=optimizer,
            training={"batch_size": size, "micro_tokens": micro_tokens},
            **sections,
        )
        entrenar.json("train", job, "-o", "run")
        logged = [json.loads(line) for line in Path("run/metrics.jsonl").read_text().splitlines()]
        assert [x["lr"] for x in logged] == pytest.approx([x["lr"] for x in steps])
        # One plain step at a huge rate leaves the gradient, and little else, in the weights.
        plain = "optimizer={name: sgd, lr: 1048576, clip: 0, warmup_steps: 0}"
        entrenar.json("train", job, "-o", "first", "--set", plain, "--set", "training.max_steps=1")
        start = adapter_weights(adapter)
        first = {k: v / 1048576 for k, v in minus(start, adapter_weights("first/adapter")).items()}
        pairs = list(zip(logged, steps, strict=True))
        errors = {
            "loss": max(abs(a["loss"] - b["loss"]) for a, b in pairs),
            "norm": max(abs(a["grad_norm"] / b["grad_norm"] - 1) for a, b in pairs),
            "gradient": worst(first, gradients),
            "change": worst(minus(adapter_weights("run/adapter"), start), minus(weights, start)),
        }
        print(errors)
        return errors

    return both


def assert_agree(errors, change):
    assert max(errors["loss"], errors["norm"], errors["gradient"]) < 1e-4
    assert errors["change"] < change


def our_logits(name, ids, device="cpu"):
    """After the prompt's first half, and then after each further token, through the KV cache."""
    backend, half = open_device(device), len(ids) // 2
    generator = KVCache(
        DecodePlan(open_runnable(str(name)).load(backend, dtypes.float32), backend, 1, len(ids))
    )
    runs = [Segment(ids[:half], 0, 0), *(Segment([ids[i]], i, 0) for i in range(half, len(ids)))]
    return np.concatenate([generator.next_logits([run]) for run in runs])


def their_logits(model, ids):
    return model(torch.tensor([ids])).logits[0, len(ids) // 2 - 1 :].detach().numpy()
