"""Runs and adapters that release 0.1.0 wrote, through today's commands.

tests/fixtures/write_format_1.py says how they were made.
"""

import json
import shutil
from hashlib import sha256
from pathlib import Path

import numpy as np
import pytest
import yaml
from safetensors.numpy import load_file

from tests.support.checkout import ROOT

FIXTURES = ROOT / "tests/fixtures/format-1"
ADAPTERS = ["sft", "dpo", "orpo", "simpo", "grpo", "classify", "regress"]  # each named for its task
RUNS = [*ADAPTERS, "full"]
ROUNDING = {"rel": 1e-5, "abs": 1e-6}
STANDING_STILL = ["--lr", 1e-30, "--set", "training.max_steps=2"]


@pytest.fixture(autouse=True)
def copied(entrenar):
    """Into the working directory, as if the release had run there."""
    shutil.copytree(FIXTURES, ".", dirs_exist_ok=True)
    for path, content in files(".").items():
        if b"<fixtures>" in content:
            path.write_bytes(content.replace(b"<fixtures>", bytes(Path.cwd())))


def files(folder):
    return {x: x.read_bytes() for x in Path(folder).rglob("*") if x.is_file()}


def read_json(*path):
    return json.loads(Path(*path).read_text())


def leaves(value, path=""):
    if not isinstance(value, dict):
        return {path: value}
    return {k: x for key in value for k, x in leaves(value[key], f"{path}/{key}").items()}


def log(run):
    lines = map(json.loads, Path(run, "metrics.jsonl").read_text().splitlines())
    return [{key: x for key, x in line.items() if key != "seconds"} for line in lines]


def result(run):
    """The trained weights, by the names that a checkpoint has for them."""
    (file,) = [*Path(run).glob("adapter/*.safetensors")] or Path(run).glob("model/*.safetensors")
    return {key.removeprefix("base_model.model."): x for key, x in load_file(file).items()}


def put_system_prompt_in_rows(name):
    """That format has it only in a run's recipe, so an adapter or a merged model goes without."""
    data = yaml.safe_load(Path(f"{name}.yaml").read_text())["data"]
    if "system" in data:
        rows = map(json.loads, Path(data["train"]).read_text().splitlines())
        lines = [json.dumps(row | {"system": data["system"]}) for row in rows]
        Path(data["train"]).write_text("\n".join(lines))


def assert_as_released(entrenar, command, model, name):
    """`eval` or `generate` gives what the release gave for that finished run."""
    released = read_json("expected.json")[name][command]
    found = entrenar.json(command, model, *released["arguments"])
    for key, value in released["result"].items():
        if key == "text" and name == "regress":  # its label's digits, the last of which may differ
            continue
        expected = value if isinstance(value, str) else pytest.approx(value, **ROUNDING)
        assert found[key] == expected, (model, key)


@pytest.mark.parametrize("name", RUNS)
def test_a_finished_run_opens(entrenar, name):
    run = f"finished/{name}"
    found, released = entrenar.json("inspect", run), read_json(run, "summary.json")
    assert found["kind"] == "run"
    for key in ("status", "task", "steps", "loss"):
        assert found[key] == released[key]
    assert_as_released(entrenar, "eval", run, name)
    assert_as_released(entrenar, "generate", run, name)
    entrenar.json("merge", run, "-o", "merged", "--dtype", "fp32")
    put_system_prompt_in_rows(name)
    assert_as_released(entrenar, "eval", "merged", name)


@pytest.mark.slow
@pytest.mark.parametrize("name", RUNS)
def test_resuming_a_finished_run_changes_nothing(entrenar, name):
    run = Path("finished", name)
    before, released = files(run), read_json(run, "summary.json")
    outcome = entrenar("train", f"{name}.yaml", "-o", run, "--resume", "--json")
    assert (outcome.status, "warning" in outcome.err) == (0, False), outcome.err
    assert json.loads(outcome.out).items() >= released.items()
    after = files(run)
    assert {x.name for x in after.keys() - before.keys()} <= {"report.html", "summary.md", ".lock"}
    for file in ("recipe.yaml", "state.json", "summary.json"):  # these gain the newer keys
        old, new = (leaves(yaml.safe_load(x.pop(run / file))) for x in (before, after))
        assert {key for key in old if old[key] != new.get(key)} <= {"/format_version"}
    assert before.items() <= after.items()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "recipe"), [*((x, f"{x}.yaml") for x in RUNS), ("sft", "interrupted/sft/recipe.yaml")]
)
def test_an_interrupted_run_ends_as_it_did_in_the_release(entrenar, name, recipe):
    run, whole = f"interrupted/{name}", f"finished/{name}"
    halfway = load_file(f"{run}/checkpoints/step-3/weights.safetensors")
    outcome = entrenar("train", recipe, "-o", run, "--resume")
    assert (outcome.status, "from step 3" in outcome.err) == (0, True), outcome.err
    for found, released in zip(log(run), log(whole), strict=True):
        assert {key: found[key] for key in released} == pytest.approx(released, **ROUNDING)
    found, released = result(run), result(whole)
    assert found.keys() == released.keys() == halfway.keys()
    for key, values in released.items():
        change = np.linalg.norm(values - halfway[key])
        assert np.linalg.norm(found[key] - values) < 1e-3 * change, key
    assert_as_released(entrenar, "eval", run, name)


@pytest.mark.parametrize(("name", "rate"), [("classify", 2e-4), ("dpo", 5e-6), ("full", 2e-5)])
def test_a_run_at_the_releases_auto_resumes_at_that_rate(entrenar, name, rate):
    (file,) = Path("interrupted", name).glob("checkpoints/step-3/state.json")
    earlier, state = sha256(file.read_bytes()).hexdigest(), read_json(file)
    state["identity"]["recipe"]["optimizer"]["lr"] = rate
    file.write_text(json.dumps(state))
    sums = file.with_name("SHA256SUMS")
    sums.write_text(sums.read_text().replace(earlier, sha256(file.read_bytes()).hexdigest()))
    resuming = "-o", f"interrupted/{name}", "--resume", "--set=optimizer.lr=auto"
    assert entrenar.json("train", f"{name}.yaml", *resuming)["settings"]["optimizer.lr"] == rate


@pytest.mark.slow
@pytest.mark.parametrize("name", ADAPTERS)
def test_an_adapter_loads_and_trains_on(entrenar, name):
    adapter = shutil.copytree(f"finished/{name}/adapter", "adapter")
    found = entrenar.json("inspect", adapter)
    assert (found["kind"], found["rank"]) == ("adapter", 2)
    start = f"--set=lora.init_from={adapter}"
    entrenar.json("train", f"{name}.yaml", "-o", "next", start, *STANDING_STILL)
    assert_as_released(entrenar, "eval", "next", name)
    put_system_prompt_in_rows(name)
    assert_as_released(entrenar, "eval", adapter, name)


def test_a_full_fine_tune_is_a_base(entrenar):
    start = "--set=model=finished/full"
    entrenar.json("train", "full.yaml", "-o", "next", start, *STANDING_STILL)
    assert_as_released(entrenar, "eval", "next", "full")


@pytest.mark.parametrize("name", ["sft", "simpo", "classify"])  # LoRA, DoRA and a head
def test_a_checkpoint_is_no_model_but_serves_as_init_from(entrenar, name):
    checkpoint = f"interrupted/{name}/checkpoints/step-3"
    assert "format 1" in entrenar.refusal("eval", checkpoint, "--data", "chats.jsonl")["message"]
    start = f"--set=lora.init_from={checkpoint}"
    entrenar.json("train", f"{name}.yaml", "-o", "next", start, *STANDING_STILL)
    found, saved = result("next"), load_file(f"{checkpoint}/weights.safetensors")
    assert found.keys() == saved.keys()
    for key, values in saved.items():
        np.testing.assert_allclose(found[key], values, rtol=1e-6, err_msg=key)
