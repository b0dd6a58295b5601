"""Training, scoring and the files we write, against transformers and PEFT."""

import json
import warnings
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

from engine.data.batching.layout import Segment
from engine.data.examples import Example
from engine.generation.kv_cache import DecodePlan, KVCache
from engine.graph import dtypes
from engine.models.pretrained import PretrainedModel
from engine.ops.noise import keyed_dropout
from engine.runtime.devices import open_device
from engine.train.executor import dropout_keys
from tests.support import models
from tests.support.cuda import on_cpu_and_cuda
from tests.support.parity import (
    ADAMW,
    SGD,
    adapter_weights,
    assert_agree,
    minus,
    our_logits,
    their_logits,
    worst,
)
from tests.support.programs import relative_error, run


@pytest.mark.slow
@pytest.mark.parametrize("micro_tokens", [1, 70, "auto"])
@pytest.mark.parametrize("optimizers", [SGD, ADAMW], ids=["sgd", "adamw"])
def test_training_on_a_tiny_model(compare, tiny, tiny_adapter, optimizers, micro_tokens):
    ours, theirs, tolerance = optimizers
    assert_agree(
        compare(tiny, tiny_adapter, ours, theirs, models.conversations(20), micro_tokens), tolerance
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("optimizers", "micro_tokens"), [(SGD, "auto"), (ADAMW, 32)], ids=["sgd", "adamw"]
)
def test_training_on_smollm2(compare, tmp_path, optimizers, micro_tokens):
    ours, theirs, tolerance = optimizers
    adapter = models.save_adapter(tmp_path / "start", models.SMOLLM2, spread=0.01)
    system = {"role": "system", "content": "Repeat."}
    rows = [{"messages": [system, *row["messages"][:2]]} for row in models.conversations(10)]
    assert_agree(compare(models.SMOLLM2, adapter, ours, theirs, rows, micro_tokens), tolerance)

    ids = models.label(
        transformers.AutoTokenizer.from_pretrained("run/adapter"), rows[0]["messages"]
    )[0]
    expected = their_logits(models.load(models.SMOLLM2, "run/adapter"), ids)
    assert relative_error(our_logits("run", ids), expected) < 1e-4


@pytest.mark.slow
def test_training_on_every_device(compare, tiny, tiny_adapter, device):
    errors = compare(
        tiny, tiny_adapter, *SGD[:2], models.conversations(10), 60, device=device, precision="fp32"
    )
    assert_agree(errors, 1e-4)


@pytest.mark.slow
def test_training_on_a_base_in_nf4(compare, tiny, tiny_adapter, tmp_path, device):
    errors = compare(
        models.save_through_nf4(tmp_path / "dequantized", tiny),
        tiny_adapter,
        *SGD[:2],
        models.conversations(10),
        ours={"path": str(tiny), "quantize": "nf4"},
        device=device,
        precision="fp32",
    )
    assert_agree(errors, 1e-4)


def test_dropout_with_our_masks_in_peft(entrenar, recipe, tiny, tiny_adapter):
    rows = models.conversations(3)
    job = recipe(
        rows,
        data={"shuffle": False, "val": "rows.jsonl"},
        lora={"init_from": str(tiny_adapter), "dropout": 0.4},
        optimizer={"name": "sgd", "lr": 1024, "clip": 0},
        training={"micro_tokens": 1, "seed": 5},
    )
    summary = entrenar.json("train", job)
    batch = models.padded_batch(transformers.AutoTokenizer.from_pretrained(tiny), rows)
    real = batch["attention_mask"].bool()
    lengths = [Example(np.zeros(n), None) for n in real.sum(1).tolist()]
    keys = np.concatenate(list(dropout_keys(lengths, seed=5, step=1).values()))

    def drop(site, module, inputs, x):
        ones = np.ones((len(keys), x.shape[-1]), np.float32)
        (mask,) = run(open_device("cpu"), lambda x, k: [keyed_dropout(x, k, 0.4, site)], ones, keys)
        return x * torch.zeros_like(x).index_put((real,), torch.tensor(mask))

    peer = models.load(tiny, tiny_adapter, is_trainable=True)
    sites = [x for name, x in peer.named_modules() if name.endswith("lora_dropout.default")]
    for site, module in enumerate(sites):
        module.register_forward_hook(partial(drop, site))
    loss = peer(**batch).loss
    (1024 * loss).backward()
    change = minus(adapter_weights(tiny_adapter), adapter_weights("runs/job/adapter"))
    assert summary["loss"] == pytest.approx(loss.item(), abs=1e-4)
    assert worst(change, models.adapter_tensors(peer, lambda x: x.grad)) < 1e-4
    trained = models.load(tiny, "runs/job/adapter")
    assert trained.peft_config["default"].lora_dropout == 0.4
    assert summary["eval_loss"] == pytest.approx(trained(**batch).loss.item(), rel=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["bf16", {"compute": "fp16", "initial_scale": 1024}], ids=str)
def test_training_in_16_bits(compare, tmp_path, device, precision):
    model = models.save_model(
        tmp_path / "model", torch.bfloat16, hidden_size=64, initializer_range=0.08
    )
    adapter = models.save_adapter(tmp_path / "start", model, r=8)
    rows = models.conversations(3) * 5  # the same shapes each step, so that the captured graph runs
    errors = compare(model, adapter, *SGD[:2], rows, device=device, precision=precision)
    # bf16 keeps 8 bits, so one rounding is up to 4e-3, and a gradient has been through dozens.
    assert errors["loss"] < 2e-2
    assert max(errors["gradient"], errors["change"]) < 5e-2


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (
            {
                "name": "adam",
                "lr": 1e-2,
                "betas": [0.5, 0.8],
                "eps": 1e-3,
                "weight_decay": 0.1,
                "schedule": "cosine",
            },
            partial(torch.optim.Adam, lr=1e-2, betas=(0.5, 0.8), eps=1e-3, weight_decay=0.1),
        ),
        (
            {
                "lr": 1e-2,
                "eps": 1e-3,
                "weight_decay": 1,
                "schedule": "linear",
                "warmup_steps": 2,
                "clip": 0.1,
            },
            partial(torch.optim.AdamW, lr=1e-2, eps=1e-3, weight_decay=1),
        ),
        (
            {"name": "sgd", "lr": 0.02, "momentum": 0.9, "weight_decay": 0.1, "clip": 0},
            partial(torch.optim.SGD, lr=0.02, momentum=0.9, weight_decay=0.1),
        ),
    ],
)
@on_cpu_and_cuda
def test_every_optimizer_key(compare, tiny, tiny_adapter, ours, theirs, device):
    rows = models.conversations(10)
    errors = compare(tiny, tiny_adapter, ours, theirs, rows, device=device, precision="fp32")
    assert_agree(errors, 1e-4)


LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "adapter"),
    [
        (
            {"tie_word_embeddings": True, "dtype": torch.bfloat16},
            {"target_modules": ["q_proj", "v_proj"]},
        ),
        (
            {"shard": "30KB", "dtype": torch.float16, "head_dim": 12},
            {"layers_to_transform": [1], "target_modules": ["up_proj"]},
        ),
        (
            {
                "rope_parameters": LLAMA3
                | {"original_max_position_embeddings": 128, "rope_theta": 1e4}
            },
            {"use_rslora": True},
        ),
        (
            {
                "rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 500.0},
                "num_key_value_heads": 4,
            },
            {},
        ),
    ],
    ids=["tied-bf16", "sharded-fp16", "llama3-rope", "linear-rope"],
)
def test_kinds_of_model_and_adapter(compare, entrenar, tmp_path, model, adapter):
    base = models.save_model(tmp_path / "base", **model)
    start = models.save_adapter(tmp_path / "start", base, **adapter)
    assert_agree(compare(base, start, *SGD[:2], models.conversations(10)), 1e-4)

    ids = list(range(3, 60))
    entrenar.json("merge", "run", "-o", "exact", "--dtype", "fp32")
    entrenar.json("merge", "run/adapter", "-o", "native")
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        adapted = models.load(base, "run/adapter")
        native, report = transformers.AutoModelForCausalLM.from_pretrained(
            "native", output_loading_info=True
        )
    assert not any(report.values())
    assert native.dtype == model.get("dtype", torch.float32)
    ours = our_logits("run", ids)
    assert relative_error(ours, their_logits(adapted, ids)) < 1e-5
    assert relative_error(ours, their_logits(models.load("exact"), ids)) < 1e-5
    assert relative_error(our_logits("native", ids), their_logits(native.float(), ids)) < 1e-5
    assert transformers.AutoTokenizer.from_pretrained("native").chat_template == models.CHATML


def test_eval(entrenar, tiny, tiny_adapter):
    rows = models.conversations(40)
    data = models.write_rows(Path("rows.jsonl"), rows)
    training = {
        "model": str(tiny),
        "data": {"train": "rows.jsonl", "val": "rows.jsonl"},
        "device": "cpu",
    }
    Path("job.yaml").write_text(json.dumps(training))
    summary = entrenar.json("train", "job.yaml", "--lr", 0.01, "--epochs", 10)
    scores = entrenar.json("eval", "runs/job", "--data", data, "--device", "cpu")

    batch = models.padded_batch(transformers.AutoTokenizer.from_pretrained(tiny), rows)
    output, labels = models.load(tiny, "runs/job/adapter")(**batch), batch["labels"][:, 1:]
    accuracy = (output.logits[:, :-1].argmax(-1) == labels)[labels != -100].float().mean().item()
    assert 0.2 < accuracy < 1
    expected = {
        "loss": output.loss.item(),
        "perplexity": output.loss.exp().item(),
        "token_accuracy": accuracy,
        "rows": len(rows),
    }
    assert scores == pytest.approx(expected, rel=1e-5)
    assert summary["eval_loss"] == pytest.approx(expected["loss"], rel=1e-5)


@on_cpu_and_cuda
def test_greedy_answers_to_more_prompts_than_run_at_once(entrenar, tiny, tiny_adapter, device):
    rows = models.conversations(40)
    data = models.write_rows(Path("rows.jsonl"), rows)
    entrenar.json(
        "generate",
        tiny_adapter,
        "--data",
        data,
        "-o",
        "out.jsonl",
        "--max-new-tokens",
        6,
        "--device",
        device,
        "--precision",
        "fp32",
    )

    tokenizer, peer = (
        transformers.AutoTokenizer.from_pretrained(tiny),
        models.load(tiny, tiny_adapter),
    )
    for row, line in zip(rows, Path("out.jsonl").read_text().split("\n")[:-1], strict=True):
        prompt = tokenizer.apply_chat_template(
            row["messages"][:-1], add_generation_prompt=True, return_tensors="pt"
        )
        ids = peer.generate(**prompt, max_new_tokens=6, do_sample=False)[
            0, prompt["input_ids"].shape[1] :
        ]
        assert json.loads(line) == row | {
            "generated": tokenizer.decode(ids, skip_special_tokens=True),
            "finish_reason": "stop" if ids[-1] == tokenizer.eos_token_id else "length",
        }


def test_the_kv_cache_on_every_device(tiny, backend):
    dtype, (a, b) = backend.precisions[0], (list(range(5, 45)), list(range(60, 71)))
    generator = KVCache(
        DecodePlan(PretrainedModel.open(str(tiny)).load(backend, dtype), backend, 2, 50)
    )
    generator.next_logits([Segment(a[:19], 0, 0)])
    generator.next_logits([Segment(a[19:-2], 19, 0), Segment(b[:-2], 0, 50)])
    for back in (2, 1):
        ours = generator.next_logits(
            [Segment([a[-back]], 40 - back, 0), Segment([b[-back]], 11 - back, 50)]
        )
    expected = [their_logits(models.load(tiny), ids)[-1] for ids in (a, b)]
    assert relative_error(ours, expected) < (1e-5 if dtype == dtypes.float32 else 5e-2)
