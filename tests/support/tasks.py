"""Rows for each task, and TRL's trainers on them."""

import random
from pathlib import Path

import torch
import transformers
import trl
from datasets import Dataset
from peft import PeftModel
from trl.experimental import cpo, orpo

from tests.support import models
from tests.support.parity import adapter_weights, minus, worst
from tests.support.runs import metrics

LR = 0.05
PLAIN_SGD = {"name": "sgd", "lr": LR, "schedule": "constant", "warmup_steps": 0}
SYSTEM = " ".join(models.WORDS)


def words(choose, least, most):
    return " ".join(choose.choices(models.WORDS, k=choose.randint(least, most)))


def pairs(count, seed=0):
    choose = random.Random(seed)
    return [
        {
            "prompt": words(choose, 3, 14),
            "chosen": f" cat {words(choose, 1, 6)}",
            "rejected": f" {words(choose, 1, 8)} dog",
        }
        for _ in range(count)
    ]


def prompts(count, seed=0):
    choose = random.Random(seed)
    return [{"prompt": words(choose, 9, 16), "letter": choose.choice("aeu")} for _ in range(count)]


def votes(count, seed=0):
    sides = ((x, "chosen" if i % 3 else "rejected") for i, x in enumerate(pairs(count, seed)))
    return [{"prompt": x["prompt"], "completion": x[k], "label": k == "chosen"} for x, k in sides]


def labelled(count, label, seed=0):
    choose = random.Random(seed)
    texts = [f"red green blue {words(choose, 1, 12)}" for _ in range(count)]
    return [{"text": text, "label": label(text)} for text in texts]


def triplets(count, seed=0):
    """Anchors and positives that all differ. Every other row has a negative."""
    choose = random.Random(seed)
    texts = [f"{words(choose, 1, 9)} {number}" for number in range(3 * count)]
    rows = [{"anchor": a, "positive": b} for a, b in zip(texts[::3], texts[1::3], strict=True)]
    return [row | {"negative": texts[3 * i + 2]} if i % 2 else row for i, row in enumerate(rows)]


def text_pairs(count, label, seed=0):
    choose = random.Random(seed)
    pairs = [(words(choose, 1, 9), words(choose, 1, 9)) for _ in range(count)]
    return [{"text": a, "text_pair": b, "label": label(a + b)} for a, b in pairs]


def one_class(text):
    return ["ant", "bee", "cow"][len(text) % 3]


def some_classes(text):
    return [word for word in ("bird", "cat", "dog") if word in text]


def a_value(text):
    return len(text) / 20 - 2


REWARDS = """
import json

def letters(completions, completion_ids, letter, **others):
    with open("answers.jsonl", "a") as file:
        print(json.dumps(completion_ids), file=file)
    return [answer.count(x) + len(answer) % 3 for answer, x in zip(completions, letter)]

def choosy(completion_ids, **others):
    return [None if ids[0] % 3 == 0 else ids[-1] % 5 for ids in completion_ids]
"""
GRPO = {
    "name": "grpo",
    "num_generations": 4,
    "max_new_tokens": 6,
    "rewards": ["rewards.py:letters"],
}
DISTILL = {"name": "distill", "teacher": "teacher", "beta": 0.5, "max_new_tokens": 6}
# A task's section, and its rows.
JOBS = {
    "sft": ("sft", lambda n: [x | {"system": SYSTEM} for x in models.conversations(n)]),
    "dpo": ("dpo", pairs),
    "orpo": ("orpo", pairs),
    "simpo": ("simpo", pairs),
    "grpo": (GRPO | {"beta": 0.1, "num_iterations": 2}, prompts),
    "kto": ("kto", votes),
    "distill": (DISTILL, lambda n: [x | {"system": SYSTEM} for x in prompts(n)]),
    "reward": ("reward", pairs),
    "classify": ("classify", lambda n: labelled(n, one_class)),
    "regress": ("regress", lambda n: labelled(n, a_value)),
    "embed": ({"name": "embed", "prompts": {"query": SYSTEM}}, triplets),
}


def write_inputs(name):
    """Writes what one of the `JOBS` names besides its rows."""
    Path("rewards.py").write_text(REWARDS)
    if name == "distill" and not Path("teacher").exists():
        models.save_model(Path("teacher"), hidden_size=48, num_hidden_layers=3)


class InOrder:
    def _get_train_sampler(self, *_):
        return torch.utils.data.SequentialSampler(self.train_dataset)


TRAINERS = {
    "dpo": (type("Dpo", (InOrder, trl.DPOTrainer), {}), trl.DPOConfig),
    "orpo": (type("Orpo", (InOrder, orpo.ORPOTrainer), {}), orpo.ORPOConfig),
    "simpo": (type("Simpo", (InOrder, cpo.CPOTrainer), {}), cpo.CPOConfig),
    "grpo": (trl.GRPOTrainer, trl.GRPOConfig),
    "kto": (trl.KTOTrainer, trl.KTOConfig),
    "distill": (trl.DistillationTrainer, trl.DistillationConfig),
    "reward": (type("Reward", (InOrder, trl.RewardTrainer), {}), trl.RewardConfig),
}


def load_scorer(model, adapter, **options):
    base = transformers.AutoModelForSequenceClassification.from_pretrained(model, num_labels=1)
    return PeftModel.from_pretrained(base, adapter, **options)


def trl_trainer(task, model, adapter, rows, batch_size, steps, extra=None, **options):
    trainer, config = TRAINERS[task]
    options |= {"loss_type": "simpo", "cpo_alpha": 0} if task == "simpo" else {}
    arguments = config(
        output_dir="trl", max_steps=steps, per_device_train_batch_size=batch_size, optim="sgd",
        learning_rate=LR, lr_scheduler_type="constant", bf16=False, use_cpu=True, logging_steps=1,
        gradient_checkpointing=False, save_strategy="no", report_to=[], disable_tqdm=True,
        remove_unused_columns=False, **options,
    )  # fmt: skip
    return trainer(
        model=(load_scorer if task == "reward" else models.load)(model, adapter, is_trainable=True),
        args=arguments,
        train_dataset=Dataset.from_list(rows),
        processing_class=transformers.AutoTokenizer.from_pretrained(model),
        **extra or {},
    )


def assert_trains_alike(trainer, adapter, names):
    """As runs/job did, in each step's figures (`names` has theirs by ours) and in the weights."""
    trainer.train()
    theirs = [line for line in trainer.state.log_history if "loss" in line]
    for a, b in zip(metrics("runs/job"), theirs, strict=True):
        for ours, name in ({"loss": "loss", "grad_norm": "grad_norm"} | names).items():
            assert abs(a[ours] - b[name]) < 1e-4 * max(1, abs(b[name])), (ours, a, b)
    start = adapter_weights(adapter)
    change = minus(models.adapter_tensors(trainer.model), start)
    assert worst(minus(adapter_weights("runs/job/adapter"), start), change) < 1e-4
