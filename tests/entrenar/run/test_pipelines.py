"""Gates, early stopping, and how the commands behave among other programs."""

import json
import os
import pty
import re
import socket
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import jsonschema
import pytest
import yaml

from entrenar.gates import Gate
from entrenar.recipe import yaml_text
from tests.support import models
from tests.support.checkout import ROOT
from tests.support.runs import COMMAND, metrics, started, summary, weights

pytestmark = pytest.mark.slow

ROWS = [{"prompt": "red", "completion": "año 7"}, {"prompt": "blue", "completion": "dog 8"}]
VAL = {"val": "rows.jsonl"}


def test_a_failed_gate_says_by_how_much_and_leaves_the_result(entrenar, recipe):
    gates = {"eval_loss": {"max": 1}, "steps": {"min": 2, "max": 2}, "loss": {"min": 100}}
    outcome = entrenar("train", recipe(data=VAL, gates=gates, export=["merged"]), "--json")
    result = json.loads(outcome.out)
    loss = result["eval_loss"]
    assert outcome.status == 3
    assert f"eval_loss is {loss:.4g}, {loss - 1:.4g} above its max of 1; loss is" in outcome.err
    assert result["gates"]["eval_loss"] == {"value": loss, "min": None, "max": 1, "passed": False}
    assert [x["passed"] for x in result["gates"].values()] == [False, True, False]
    assert result == summary("runs/job") | {"error": result["error"]}
    assert all(Path("runs/job", x).exists() for x in ("adapter", "report.html"))
    assert not Gate(float("nan"), min=0).passed | Gate(float("nan"), max=0).passed


@pytest.mark.parametrize("template", [None, False])
@pytest.mark.parametrize(
    ("settings", "flags", "share"),
    [
        ({}, [], 0.5),
        ({"limit": 1}, ["--limit", 1], 0),
        ({"extract": r"(\d)"}, ["--extract", r"(\d)"], 1),
        ({"max_new_tokens": 1}, ["--max-new-tokens", 1], 0),
    ],
)
def test_exact_match_is_that_of_eval(entrenar, recipe, template, settings, flags, share):
    val = models.write_rows(Path("val.jsonl"), [ROWS[0] | {"completion": "cat 7"}, ROWS[1]])
    data, gates = {"val": "val.jsonl", "chat_template": template}, {"exact_match": {"min": 0.5}}
    job = recipe(ROWS, data=data, training={"max_steps": 150}, eval=settings, gates=gates)
    assert entrenar("train", job, "--lr", 0.01).status == (0 if share >= 0.5 else 3)
    measured = entrenar.json("eval", "runs/job", "--data", val, "--generate", *flags)
    assert summary("runs/job")["exact_match"] == measured["exact_match"] == share


def test_answers_that_share_the_arena_leave_the_training_alone(entrenar, recipe, device):
    training = {"max_steps": 3, "batch_size": 2, "eval_every": 1, "deterministic": True}
    job = recipe(ROWS, data=VAL, training=training, eval={"max_new_tokens": 2}, device=device)
    entrenar.json("train", job, "-o", "plain")
    entrenar.json(
        "train", job, "--set=training.patience=9", "--set=training.best_metric=exact_match"
    )
    assert [x.get("loss") for x in metrics("plain")] == [x.get("loss") for x in metrics("runs/job")]
    assert "exact_match" in metrics("runs/job")[1]


@pytest.mark.parametrize(
    ("sections", "words"),
    [
        ({"gates": {"eval_loss": {"max": 1}}}, "needs data.val"),
        ({"gates": {"accuracy": {"min": 1}}}, "a metric that this task has"),
        ({"gates": {"loss": {}}}, "a min or a max"),
        ({"gates": {"loss": 0.5}}, "such as {max: 0.25}"),
        ({"gates": {"loss": {"mx": 1}}}, "did you mean 'gates.max'"),
        ({"gates": {"loss": {"min": 2, "max": 1}}}, "at most its max"),
        ({"data": VAL, "gates": {"exact_match": {"min": 30}}}, "a fraction"),
        ({"data": VAL, "gates": {"q8_0.eval_loss": {"max": 1}}}, "needs q8_0 in export"),
        ({"data": VAL, "gates": {"same_answers": {"min": 1}}}, "a metric that this task has"),
        ({"data": VAL, "gates": {"steps": {"better_than": "baseline"}}}, "cannot have better"),
        ({"data": VAL, "gates": {"eval_loss": {"max": 1, "by": 1}}}, "should have better_than"),
        (
            {
                "data": VAL,
                "gates": {"eval_loss": {"better_than": "baseline"}},
                "eval": {"baseline": False},
            },
            "needs eval.baseline",
        ),
        ({"data": VAL, "eval": {"metrics": ["bleu"]}}, "or file.py:function"),
        ({"data": VAL, "eval": {"metrics": ["m.py:loss"]}}, "name is taken"),
        ({"data": VAL, "eval": {"metrics": ["chrf", "CHRF"]}}, "a metric chrf already"),
        ({"data": VAL, "eval": {"metrics": ["tool_call_match"]}}, "rows with tool calls"),
        ({"data": VAL, "eval": {"metrics": ["chrf"]}, "task": "classify"}, "predicts labels"),
        ({"data": {"val": 10}}, "10 rows cannot be held out of 10"),
        ({"optimizer": {"head_lr_ratio": 2}}, "no effect with the task sft"),
        ({"data": VAL, "eval": {"extract": "#"}}, "needs a group"),
        ({"eval": {"limit": 1}}, "without data.val"),
        ({"data": VAL, "training": {"patience": 1}}, "without training.eval_every"),
        ({"data": VAL, "training": {"best_metric": "exact_match"}}, "without training.patience"),
        ({"training": {"max_time": 90}}, "with units"),
        ({"log": ["comet"]}, "tensorboard"),
    ],
)
def test_what_could_never_take_effect_is_a_recipe_error(entrenar, recipe, sections, words):
    job = recipe(**sections)
    for command in ("validate", "train"):
        error = entrenar.refusal(command, job)
        assert (words in error["message"], error["file"]) == (True, str(job)), error
    assert not Path("runs").exists()


def test_patience_stops_early_with_the_best_weights(entrenar, recipe):
    val = models.write_rows(Path("val.jsonl"), [ROWS[0] | {"completion": "dog 7"}])
    sections = {
        "data": {"val": "val.jsonl"},
        "optimizer": {"lr": 0.01, "schedule": "constant", "warmup_steps": 0},
    }
    result = entrenar.json(
        "train",
        recipe(ROWS, training={"max_steps": 500, "eval_every": 2, "patience": 3}, **sections),
    )
    losses = {x["step"]: x["eval_loss"] for x in metrics("runs/job") if "eval_loss" in x}
    best = min(losses, key=losses.get)
    assert (result["best_step"], result["steps"], result["eval_loss"]) == (
        best,
        best + 6,
        losses[best],
    )
    assert entrenar.json("eval", "runs/job", "--data", val)["loss"] == pytest.approx(losses[best])
    entrenar.json("train", recipe(ROWS, training={"max_steps": best}, **sections), "-o", "short")
    assert weights("short") == weights("runs/job")


def test_warm_leaves_nothing_to_compile(entrenar, recipe, monkeypatch):
    monkeypatch.setenv("ENTRENAR_CACHE", "cache")
    job = recipe(data=VAL, eval={"limit": 3})
    with started("train", job, "--warm", "--json") as process:
        assert json.loads(process.communicate()[0]) == {"cache": str(Path("cache").absolute())}
    assert not Path("runs").exists()
    warmed = set(Path("cache").rglob("*"))
    subprocess.run([*COMMAND, "train", job], check=True)
    assert {x for x in Path("cache").rglob("*") if "scores" not in x.parts} == warmed


@pytest.mark.parametrize(
    ("closed", "gate", "status"), [("stderr", 99, 0), ("stdout", 99, 141), ("stdout", 0, 3)]
)
@pytest.mark.usefixtures("entrenar")
def test_a_closed_pipe_is_no_traceback_and_loses_no_run(recipe, closed, gate, status):
    with started("train", recipe(gates={"loss": {"max": gate}})) as process:
        getattr(process, closed).close()
        rest = (process.stdout if closed == "stderr" else process.stderr).read()
        assert (process.wait(), summary("runs/job")["status"]) == (status, "completed")
    assert not re.search("Traceback|Exception", rest)


@pytest.mark.parametrize(("variables", "coloured"), [({}, True), ({"NO_COLOR": "1"}, False)])
@pytest.mark.usefixtures("entrenar")
def test_a_terminal_gets_a_live_bar(recipe, variables, coloured):
    ours, theirs = pty.openpty()
    environment = {k: v for k, v in os.environ.items() if k != "NO_COLOR"} | variables
    environment |= {"TERM": "xterm", "COLUMNS": "100"}
    with started("train", recipe(), stdout=theirs, stderr=theirs, env=environment) as process:
        os.close(theirs)
        screen = b""
        try:
            while chunk := os.read(ours, 4096):
                screen += chunk
        except OSError:  # how Linux reports that the other end has closed
            pass
        assert process.wait() == 0
    for part in ("━", "step 2/2", "loss", "tok/s", "MiB", "left"):
        assert part in screen.decode().replace("GiB", "MiB")
    assert bool(re.search(rb"\x1b\[[0-9;]*[1-9][0-9;]*m", screen)) == coloured


def test_a_local_run_is_quiet_offline_and_keeps_no_token(entrenar, recipe, monkeypatch):
    secret = "not-a-real-token"
    monkeypatch.setenv("HF_TOKEN", secret)
    monkeypatch.setattr(socket, "socket", lambda *_: pytest.fail("it opened a socket"))
    outcome = entrenar("train", recipe(data={"val": 0.3}, export=["merged", "nf4"]), "--quiet")
    assert (outcome.status, outcome.err) == (0, "")
    assert not any(
        secret.encode() in x.read_bytes() for x in Path("runs").rglob("*") if x.is_file()
    )


def test_a_token_in_anothers_error_is_hidden(entrenar, recipe):
    Path("policy.py").write_text(
        "import os\nraise ValueError(os.environ['HF_TOKEN'], 'https://me:pw@x')"
    )
    job = recipe(checkpoint_policy={"custom": "policy.py:keep"})
    with started(
        "train", job, "--json", env=os.environ | {"HF_TOKEN": "not-a-real-token"}
    ) as process:
        assert all("('***', 'https://***@x')" in text for text in process.communicate())


def test_version(entrenar):
    assert entrenar("--version") == (0, f"entrenar {version('entrenar')}\n", "")


def test_bash_completes_commands_and_flags():
    script = """eval "$(entrenar completion bash)"
    COMP_WORDS=(entrenar tr) COMP_CWORD=1; _entrenar_completion entrenar; echo "${COMPREPLY[@]}"
    COMP_WORDS=(entrenar train --re) COMP_CWORD=2; _entrenar_completion entrenar; echo $COMPREPLY"""
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    output = subprocess.check_output(["bash", "-c", script], env=os.environ | {"PATH": path})
    assert output.split() == [b"train", b"--resume"]


def test_the_json_schema_agrees_with_the_recipes(entrenar, recipe):
    schema = entrenar.json("schema")
    jsonschema.Draft202012Validator.check_schema(schema)
    validator = jsonschema.Draft202012Validator(schema)
    entrenar.json(
        "init",
        "--data",
        ROOT / "recipes/smart-home-train.jsonl",
        "--model",
        yaml.safe_load(recipe().read_text())["model"],
    )
    entrenar.json("train", recipe(data={"val": 0.2}, gates={"loss": {"max": 99}}, export=["f16"]))
    manual = re.search(r"(?s)```yaml\n(.*?)```", (ROOT / "docs/recipes.md").read_text())[1]
    files = ["recipe.yaml", "runs/job/recipe.yaml", *ROOT.glob("recipes/*.yaml")]
    for text in (manual, *(Path(x).read_text() for x in files)):
        validator.validate(yaml_text.parse(text, "recipe")[0])

    least = yaml.safe_load(recipe().read_text())
    changes = (
        "lora: true|lora: false|lora:|training:|precision: bf16|checkpoint_policy: {binomial: 2}|"
    )
    changes += (
        "export: [merged, {type: q8_0}]|data: {train: [rows.jsonl, {path: rows.jsonl}]}|log:|"
    )
    changes += (
        "lora: {rnk: 1}|precision: fp8|checkpoint_policy: all|export: [q3]|gates: {los: {max: 1}}|"
    )
    changes += "data: {}|training: {epochs: 0}|optimizer: {lr: fast}|log: [comet]|task: rl"
    verdicts = []
    for change in changes.split("|"):
        Path("job.yaml").write_text(yaml.safe_dump(document := least | yaml.safe_load(change)))
        verdicts.append(validator.is_valid(document))
        assert verdicts[-1] == (entrenar("validate", "job.yaml").status == 0), change
    assert verdicts == [True] * 9 + [False] * 10
