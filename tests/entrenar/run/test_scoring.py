"""The baseline, task metrics in training, test rows, and gates on other models and on exports."""

import json
import shutil
from pathlib import Path

import pytest

from entrenar.gates import Comparison, Gate
from tests.support import models, tasks
from tests.support.runs import metrics, summary, weights

SCORING_BASELINE = "scoring the starting model"
SHORT = {"max_new_tokens": 4}


@pytest.fixture
def job(recipe):
    def write(**sections):
        models.write_rows(Path("test.jsonl"), models.conversations(4, seed=1))
        data = {"val": 0.3} | sections.pop("data", {})
        return recipe(data=data, optimizer={"lr": 0.02, "warmup_steps": 0}, **sections)

    return write


@pytest.mark.parametrize("name", tasks.JOBS)
def test_the_baseline_is_a_run_that_stands_still(entrenar, recipe, name):
    task, rows = tasks.JOBS[name]
    tasks.write_inputs(name)
    path = recipe(rows(8), task=task, data={"val": "rows.jsonl", "test": "rows.jsonl"})
    found = entrenar.json("train", path, "--lr", 0.01, "--epochs", 2)
    still = entrenar.json("train", path, "--lr", 1e-30, "-o", "still", "--set=eval.baseline=false")
    assert "baseline" not in still
    if name == "reward":  # the least update of a head that is zero ends its ties
        still["reward_accuracy"] = 0.5
    assert found["baseline"] == pytest.approx({x: still[x] for x in found["baseline"]}, abs=1e-5)
    assert found["test"] == pytest.approx({x: found[x] for x in found["baseline"]}, abs=1e-5)
    first = next(iter(found["baseline"]))
    assert found["differences"][first]["value"] == pytest.approx(
        found[first] - still[first], abs=1e-5
    )
    assert found[first] != still[first]


def test_the_baseline_is_cached_until_what_it_depends_on_changes(entrenar, job, tiny_adapter):
    def is_computed(*flags):
        outcome = entrenar("train", job(), "--overwrite", *flags)
        assert outcome.status == 0
        return SCORING_BASELINE in outcome.err, summary("runs/job")["baseline"]["eval_loss"]

    _, loss = is_computed()
    assert is_computed("--lr", 0.1, "--set=lora.rank=2") == (False, loss)
    for setting in ("data.system=red", "model.quantize=nf4", f"lora.init_from={tiny_adapter}"):
        was_computed, other = is_computed("--set", setting)
        assert (was_computed, other != loss) == (True, True), setting


def test_no_baseline_is_cached_for_another_scale_or_reward(entrenar, recipe, job, tiny_adapter):
    def baseline(path, *flags):
        return entrenar.json("train", path, "--overwrite", *flags)["baseline"]

    config = shutil.copytree(tiny_adapter, Path("start")) / "adapter_config.json"
    first = baseline(job(), "--set=lora.init_from=start")
    config.write_text(json.dumps(json.loads(config.read_text()) | {"lora_alpha": 1}))
    assert baseline(job(), "--set=lora.init_from=start") != first
    code = "from scale import K\ndef letters(completions): return [K * len(x) for x in completions]"
    Path("rewards.py").write_text(code)
    path, rewards = recipe(tasks.prompts(2), task=tasks.GRPO, data={"val": "rows.jsonl"}), []
    for factor in (1, 10):
        Path("scale.py").write_text(f"K = {factor}")
        rewards.append(baseline(path)["reward"])
    assert rewards[1] == 10 * rewards[0] > 0


def test_the_last_lines_compare_and_the_summary_holds_no_rows(entrenar, job, tiny):
    outcome = entrenar(
        "train", job(data={"test": "test.jsonl"}), "--epochs", 2.5, "--batch-size", 4
    )
    heading, compared, test, _ = outcome.out.splitlines()
    found = summary("runs/job")
    assert heading.split()[:5] == ["3", "validation", "rows", "baseline", "trained"]
    assert compared.split()[:3] == [
        "eval_loss",
        *(f"{x['eval_loss']:.4f}" for x in (found["baseline"], found)),
    ]
    assert test == f"On 4 test rows: eval_loss {found['test']['eval_loss']:.4f}"
    assert (found["steps"], found["settings"]["model"]) == (5, tiny.name)
    assert not {*models.WORDS} & {*json.dumps(found).replace('"', " ").split()}


def test_test_rows_choose_nothing_and_are_scored_once(entrenar, job):
    path = job(training={"epochs": 3, "eval_every": "epoch", "patience": 1})
    entrenar.json("train", path, "-o", "without")
    outcome = entrenar("train", path, "--set=data.test=test.jsonl")
    assert (weights("runs/job"), outcome.err.count("on the test rows")) == (weights("without"), 1)
    loss = entrenar.json("eval", "runs/job", "--data", "test.jsonl")["loss"]
    assert summary("runs/job")["test"] == {"eval_loss": pytest.approx(loss, rel=1e-5)}
    assert (
        "on the test rows"
        not in entrenar("train", path, "--set=data.test=test.jsonl", "--resume").err
    )
    added = entrenar.json("train", path, "--set=data.test=test.jsonl", "--resume", "-o", "without")
    assert added["test"] == {"eval_loss": pytest.approx(loss, rel=1e-5)}
    leaking = entrenar.json("train", path, "--set=data.test=rows.jsonl", "--resume")
    assert sum("test rows are in the" in warning for warning in leaking["warnings"]) == 2


def test_a_users_metric_can_choose_the_weights_and_be_mended(entrenar, job):
    code = "scores = iter([1, 3, 2, {}, 0])\ndef Peak(a, b): return [next(scores)] * len(a)"
    training = {"max_steps": 9, "eval_every": 1, "patience": 2, "best_metric": "Peak"}
    path = job(eval=SHORT | {"metrics": ["m.py:Peak", "chrf"]}, training=training)
    Path("m.py").write_text(code.format(2))
    found = entrenar.json("train", path)
    assert (found["best_step"], found["steps"], found["Peak"], found["baseline"]["Peak"]) == (
        2,
        4,
        3,
        0,
    )
    assert [x["Peak"] for x in metrics("runs/job") if "chrf" in x] == [1, 3, 2, 2]
    Path("m.py").write_text(code.format(1))
    assert "chose the best weights" in entrenar.refusal("train", path, "--resume")["message"]

    path = job(eval=SHORT | {"metrics": "m.py:Peak"}, training={"max_steps": 3, "eval_every": 1})
    Path("m.py").write_text("def Peak(a, b): return None")
    assert "list of numbers" in entrenar.refusal("train", path, "-o", "mended", status=1)["message"]
    Path("m.py").write_text(code.format(2))
    assert "from step 1" in entrenar("train", path, "-o", "mended", "--resume").err


@pytest.mark.parametrize(
    ("value", "by", "lower_is_better", "passes"),
    [(0.3, 0, False, False), (0.31, 0.01, False, True), (0.309, 0.01, False, False),
     (0.29, -0.01, False, True), (0.29, 0, True, True), (0.32, -0.01, True, False)],
)  # fmt: skip
def test_the_margin_of_better_than(value, by, lower_is_better, passes):
    assert Gate(value, better_than=Comparison("it", 0.3, by, lower_is_better)).passed == passes


def test_a_gate_compares_with_the_baseline_or_another_model(entrenar, job, tmp_path):
    path = job(gates={"eval_loss": {"better_than": "baseline"}}, export="merged")
    long = entrenar.json("train", path, "--epochs", 4, "-o", "long")
    assert long["gates"]["eval_loss"]["reference"] == long["baseline"]["eval_loss"]
    against = "--set=gates.eval_loss.better_than=long"
    outcome = entrenar("train", path, against, "--lr", 1e-4)
    assert (
        outcome.status,
        f"not better than the {long['eval_loss']:.4g} of long" in outcome.err,
    ) == (3, True)
    assert not Path("runs/job/model").exists()
    entrenar.json("train", path, against, "--lr", 1e-4, "--resume", "--set=gates.eval_loss.by=-9")
    assert Path("runs/job/model").exists()
    assert "own folder" in entrenar.refusal("train", path, against, "-o", "long")["message"]
    models.save_model(tmp_path / "other", template=models.CHATML.replace("}}<|", "}} x<|"))
    error = entrenar.refusal("validate", path, "--set=gates.eval_loss.better_than=other")
    assert "other tokens" in error["message"]


@pytest.mark.slow
def test_an_export_is_gated_on_its_own_answers(entrenar, job):
    gates = {
        "q4_0.same_answers": {"min": 1},
        "q4_0.chrf": {"min": 0},
        "merged.eval_loss": {"max": 9},
    }
    path = job(data={"val": "rows.jsonl"}, eval=SHORT, export=["merged", "q4_0"], gates=gates)
    assert entrenar("train", path).status == 3
    assert not [*Path("runs/job").glob("model*")]
    found = entrenar.json("train", path, "--resume", "--set=gates.q4_0.same_answers.min=0")
    answers = []
    for model in ("runs/job", "runs/job/model-q4_0.gguf"):
        scores = entrenar.json(
            "eval",
            model,
            "--data=rows.jsonl",
            "--metric=chrf",
            "--max-new-tokens=4",
            "-o",
            "o.json",
            "--overwrite",
        )
        answers.append([row["generated"] for row in json.loads(Path("o.json").read_text())])
    same = sum(map(str.__eq__, *answers)) / 10
    values = {name: gate["value"] for name, gate in found["gates"].items()}
    expected = {
        "q4_0.same_answers": same,
        "q4_0.chrf": scores["chrf"],
        "merged.eval_loss": found["eval_loss"],
    }
    assert (values, same < 1) == (pytest.approx(expected, rel=1e-5), True)
