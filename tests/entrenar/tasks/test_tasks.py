"""What holds for every task: shared prefixes change nothing, and a run resumes exactly."""

import shutil

import numpy as np
import pytest

from tests.support import families, models, tasks
from tests.support.checkout import ROOT
from tests.support.parity import adapter_weights, minus, worst
from tests.support.runs import assert_same, metrics

pytestmark = pytest.mark.slow

RECIPES = sorted((ROOT / "recipes").glob("*.yaml"))


@pytest.fixture
def job(recipe):
    def write(name, count=8, **sections):
        tasks.write_inputs(name)
        task, rows = tasks.JOBS[name]
        return recipe(rows(count), task=task, **sections)

    return write


@pytest.fixture
def both_ways(entrenar):
    """The worst error in the weights' change, and each way's steps."""

    def train(path, start):
        for share in ("true", "false"):
            entrenar.json("train", path, "-o", share, "--set", f"training.share_prefixes={share}")
        start = adapter_weights(start)
        changes = [adapter_weights(f"{x}/adapter") for x in ("true", "false")]
        changes = [minus(x, {name: start.get(name, 0) for name in x}) for x in changes]
        return worst(*changes), metrics("true"), metrics("false")

    return train


@pytest.mark.parametrize("name", tasks.JOBS)
def test_sharing_changes_only_the_tokens_computed(job, both_ways, tiny_adapter, name):
    path = job(
        name,
        lora={"init_from": str(tiny_adapter)},
        optimizer=tasks.PLAIN_SGD,
        training={"batch_size": 4},
    )
    error, shared, apart = both_ways(path, tiny_adapter)
    assert error < 1e-4
    for a, b in zip(shared, apart, strict=True):
        assert a["computed_tokens"] < b["computed_tokens"] == b["tokens"] == a["tokens"]
        assert (a["loss"], a["grad_norm"]) == pytest.approx((b["loss"], b["grad_norm"]), 1e-4, 1e-6)


@pytest.mark.parametrize("family", ["gemma2", "gpt2", "mistral, with a window", "phi4"])
@pytest.mark.parametrize("policy", ["save_all", "save_nothing"])
def test_sharing_in_other_families(recipe, both_ways, tmp_path, family, policy):
    """phi4 turns a short row's prefix otherwise than a long one's, so it must not share it."""
    model = families.save(tmp_path / "model", family)
    adapter = models.save_adapter(tmp_path / "start", model)
    rows = [{"input_ids": [*range(10, 16), *range(n, 2 * n)]} for n in (1, 2, 9, 20)]
    lora = {"init_from": str(adapter)}
    path = recipe(
        rows, model=str(model), lora=lora, optimizer=tasks.PLAIN_SGD, checkpoint_policy=policy
    )
    error, (shared,), _ = both_ways(path, adapter)
    assert error < 1e-4
    assert shared["tokens"] - shared["computed_tokens"] == (0 if family == "phi4" else 18)


def test_sharing_in_16_bits_on_every_device(job, both_ways, tiny_adapter, device):
    sections = {"lora": {"init_from": str(tiny_adapter)}, "optimizer": tasks.PLAIN_SGD}
    error, (shared,), (apart,) = both_ways(
        job("sft", device=device, precision="bf16", **sections), tiny_adapter
    )
    assert error < 0.05
    assert shared["loss"] == pytest.approx(apart["loss"], 0.01)


def test_a_run_says_whether_it_shares(entrenar, job, recipe):
    def said(path):
        lines = entrenar("train", path, "--overwrite").err.splitlines()
        (step,) = metrics("runs/job")
        return next(x for x in lines if x.startswith("prefix")), step["computed_tokens"] < step[
            "tokens"
        ]

    line, shares = said(job("sft"))
    assert ("shared prefixes save" in line, shares) == (True, True)
    line, shares = said(job("sft", lora={"dropout": 0.1}))
    assert ("not shared: under lora.dropout" in line, shares) == (True, False)
    unlike = np.random.default_rng(0).integers(3, 300, (8, 50)).tolist()
    line, shares = said(recipe([{"input_ids": [0, *ids]} for ids in unlike]))
    assert ("too little in common" in line, shares) == (True, False)


@pytest.mark.parametrize("lora", [{}, False], ids=["lora", "full"])
@pytest.mark.parametrize("name", tasks.JOBS)
def test_every_task_resumes_exactly(entrenar, job, stopped, name, lora):
    training = {"batch_size": 3, "epochs": 2, "eval_every": 2}
    path = job(name, 10, data={"val": 0.2}, lora=lora, optimizer={"lr": 0.003}, training=training)
    entrenar.json("train", path, "-o", "whole")
    assert stopped(path, call=2)["steps"] == 1  # GRPO is between two steps on the same answers
    assert stopped(path, "--resume", call=4)["steps"] == 4  # and now it has sampled the next
    entrenar.json("train", path, "--resume")
    assert_same("runs/job")


@pytest.mark.parametrize("name", tasks.JOBS)
def test_every_task_plans_warms_and_trains_in_fp16(entrenar, job, name):
    path = job(name, data={"val": 0.25}, precision={"compute": "fp16", "initial_scale": 64})
    assert entrenar.json("plan", path, "--device", "cuda", "--memory", "8GiB")["peak_bytes"]
    assert entrenar("train", path, "--warm").status == 0
    assert entrenar.json("train", path)["skipped_steps"] == 0
    assert entrenar.json("inspect", "runs/job")["task"] == name


@pytest.mark.parametrize(
    ("sections", "message"),
    [
        ({"task": {"name": "sft", "beta": 0.1}}, "task.beta has no effect with the task sft"),
        ({"task": {"name": "dpo", "gamma": 1}}, "task.gamma has no effect"),
        ({"task": {"name": "dpo", "rewards": ["json"]}}, "task.rewards has no effect"),
        ({"task": {"name": "dpo", "beta": 0}}, "must be above 0"),
        ({"task": {"name": "simpo", "simpo_gamma": 1}}, "did you mean 'task.gamma'?"),
        ({"task": "dpo", "data": {"train_on": "all"}}, "cannot be all"),
        ({"task": "dpo", "training": {"best_metric": "mae"}}, "should be one of eval_loss"),
        ({"task": "dpo", "data": {"train": {"path": "rows.jsonl", "format": "text"}}}, "of no use"),
        ({"task": {"name": "sft", "teacher": "x"}}, "task.teacher has no effect"),
        ({"task": "distill"}, "needs task.teacher"),
        ({"task": tasks.DISTILL | {"beta": 2}}, "task.beta should be less than or equal to 1"),
        ({"task": tasks.DISTILL | {"on_policy": 0}}, "max_new_tokens has no effect"),
        ({"task": "kto", "training": {"batch_size": 1}}, "a step needs two rows"),
        ({"task": "kto", "data": {"val": 0.5}, "eval": {"metrics": ["chrf"]}}, "the bad answers"),
        ({"task": "reward", "data": {"overlong": "truncate"}}, "as if it were whole"),
        ({"task": "classify", "gates": {"accuracy": {"min": 0.5}}}, "needs data.val"),
        ({"task": {"name": "classify", "labels": ["a", "a"]}}, "two or more different names"),
    ],
)
def test_keys_that_do_not_suit_the_task(entrenar, recipe, sections, message):
    assert message in entrenar.refusal("validate", recipe(tasks.pairs(2), **sections))["message"]


@pytest.mark.parametrize("path", RECIPES, ids=lambda path: path.stem)
def test_the_example_recipes_are_valid(entrenar, path, tmp_path):
    folder = shutil.copytree(path.parent, tmp_path / "recipes")
    (folder / "stsb").mkdir(exist_ok=True)  # which a user downloads
    for split in ("train", "dev", "test"):
        (folder / f"stsb/stsb-en-{split}.csv").write_text(
            f"A cat.,A {split}.,1\nA {split}.,Hi.,5\n"
        )
    outcome = entrenar("validate", folder / path.name)
    assert (outcome.status, "warning" in outcome.err) == (0, False), outcome.err
