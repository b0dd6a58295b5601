"""Nothing that holds trained weights goes before its replacement is whole and has passed."""

import errno
import json
import os
import re
import resource
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import yaml

from engine.formats.staging import remove_abandoned, staging_name
from tests.support import models, tasks
from tests.support.checkout import ROOT
from tests.support.runs import assert_succeeds_without, checkpoints, started, summary, weights

pytestmark = pytest.mark.slow

RUN = Path("runs/job")
VAL = {"val": "rows.jsonl"}
FAILING = "--set=gates={loss: {max: 0}}"


def files(folder, pattern="*"):
    found = (x for top in Path(folder).glob(pattern) for x in (top, *top.rglob("*")))
    return {x.relative_to(folder): x.read_bytes() for x in found if x.is_file()}


def test_what_is_overwritten_stays_until_a_run_succeeds(entrenar, recipe, stopped):
    job = recipe(training={"max_steps": 4})
    stopped(job, call=3)
    unfinished = files(RUN, "checkpoints")
    assert entrenar("train", job, "--overwrite", "--lr", 1e30).status == 1
    assert entrenar("train", job, "--overwrite", FAILING).status == 3
    rejected = weights(RUN)
    stopped(job, "--overwrite", "--seed", 1, call=2)
    assert files(RUN / ".replaced", "checkpoints") == unfinished
    assert weights(RUN / ".replaced-3") == rejected
    shutil.copytree(RUN / ".replaced", "runs/earlier")
    assert "from step 2" in entrenar("train", job, "--resume", "-o", "runs/earlier").err
    entrenar.json("train", job, "--resume", "--seed", 1)
    assert not [*RUN.glob(".replaced*"), *RUN.glob("last-good")]


def test_a_failed_gate_ships_nothing_and_earlier_exports_stay(entrenar, recipe):
    job, gate = (
        recipe(data=VAL, export=["merged", "q8_0"]),
        "--set=export=[merged, {type: q8_0, max_kl: 0}]",
    )
    assert entrenar("train", job, FAILING).status == 3
    assert (files(RUN, "model*"), summary(RUN)["exports"]) == ({}, {})
    assert list(entrenar.json("train", job, "--resume")["exports"]) == ["merged", "q8_0"]
    shipped, first = files(RUN, "model*"), weights(RUN)

    assert entrenar("train", job, "--overwrite", "--lr", 0.01, gate).status == 3
    assert files(RUN, "model*") == shipped
    assert weights(RUN) != weights(RUN / ".replaced") == first
    assert (RUN / "report.html").exists()
    assert not list(RUN.rglob("*.partial"))
    assert "earlier run" in entrenar.refusal("validate", job, f"--set=model={RUN}")["message"]

    entrenar.json("train", job, "--resume", "--lr", 0.01, "--set=export=[merged]")
    assert [x.name for x in RUN.glob("model*")] == ["model"]
    assert not files(RUN, "model*").items() <= shipped.items()
    entrenar.json("validate", job, f"--set=model={RUN}")


@pytest.mark.parametrize(("first", "second"), [(False, True), (True, False), (False, False)])
def test_a_whole_model_ships_as_an_export_does(entrenar, recipe, first, second):
    entrenar.json("train", recipe(lora=first, export=["merged"]))
    model = files(RUN / "model")
    assert entrenar("train", recipe(lora=second), "--overwrite", "--seed", 1, FAILING).status == 3
    assert files(RUN / "model") == model
    rejected = entrenar.json("eval", RUN, "--data", "rows.jsonl")["loss"]
    assert rejected != entrenar.json("eval", RUN / "model", "--data", "rows.jsonl")["loss"]
    assert_succeeds_without("damaged", entrenar("train", "job.yaml", "--resume", "--seed", 1))
    assert entrenar.json("eval", RUN, "--data", "rows.jsonl")["loss"] == rejected
    assert not [*RUN.glob("candidate"), *RUN.glob(".replaced*")]
    assert [x.parent.name for x in RUN.glob("*/*.safetensors")] == [["model", "adapter"][second]]


@pytest.mark.parametrize(("output", "kind"), [("q.gguf", "q4_0"), ("nf4", "nf4")])
def test_max_kl_leaves_an_earlier_file(entrenar, tiny, tiny_adapter, output, kind):
    rows = models.write_rows(Path("rows.jsonl"), models.conversations(2))
    flags = ["-o", f"out/{output}", "--type", kind, "--overwrite"]
    gated = ["quantize", tiny_adapter, *flags, "--eval", rows, "--max-kl", 0, "--json"]
    outcome = entrenar(*gated)
    assert (outcome.status, json.loads(outcome.out)["output"], files("out")) == (3, None, {})
    entrenar.json("quantize", tiny, *flags)
    earlier = files("out")
    assert (entrenar(*gated).status, files("out")) == (3, earlier)


def test_a_merge_of_a_replaced_run_does_not_stand_for_the_new_one(entrenar, recipe):
    job, merging = recipe(), ("merge", RUN, "-o", RUN / "model", "--overwrite")
    entrenar.json("train", job)
    entrenar.json(*merging)
    entrenar.json("train", job, "--overwrite")
    for run in (RUN, shutil.copytree(RUN, "copy", copy_function=shutil.copyfile)):
        error = entrenar.refusal("train", job, "-o", "next", f"--set=model={run}")
        assert "earlier run" in error["message"]
    entrenar.json("validate", job, f"--set=model={RUN}/model")
    entrenar.json(*merging)
    entrenar.json("validate", job, f"--set=model={RUN}")


def test_resume_deletes_no_checkpoint(entrenar, recipe, stopped):
    job = recipe(training={"max_steps": 4, "save_every": 1})
    stopped(job, call=3)
    (RUN / "checkpoints/step-2/metrics.jsonl").unlink()
    newest = files(RUN / "checkpoints/step-2")
    stopped(job, "--resume", call=1)
    assert files(RUN / ".replaced/checkpoints/step-2") == newest
    log = RUN / "checkpoints/step-1/metrics.jsonl"
    log.write_text(log.read_text(), newline="\r\n")
    before = files(RUN)
    error = entrenar.refusal("train", job, "--resume", "--set=lora.rank=2")
    assert ("no whole checkpoint" in error["message"], files(RUN)) == (True, before)


def zero_the_end(path):
    path.write_bytes(path.read_bytes()[:-64] + bytes(64))


def test_only_what_is_damaged_is_restored(entrenar, recipe):
    job = recipe(export=["merged", "q8_0"])
    entrenar.json("train", job)
    for edited in ("adapter/README.md", "model/generation_config.json", "model-q8_0.Modelfile"):
        with (RUN / edited).open("a") as file:
            file.write("\n\n")
    before = files(RUN, "adapter") | files(RUN, "model*")
    for damage, names in [
        (zero_the_end, ["adapter/adapter_model.safetensors", "model-q8_0.gguf"]),
        (zero_the_end, ["adapter/tokenizer.json", "model/model.safetensors"]),
        (Path.unlink, ["adapter/entrenar.json"]),
        (lambda file: os.truncate(file, 50), ["adapter/chat_template.jinja"]),
    ]:
        for name in names:
            damage(RUN / name)
        entrenar.json("train", job, "--resume")
        assert files(RUN, "adapter") | files(RUN, "model*") == before


def test_an_export_is_restored_with_the_configuration_of_its_weights(entrenar, recipe):
    job = recipe(export=["merged"])
    entrenar.json("train", job)
    before = files(RUN, "model")
    entrenar.json("merge", RUN, "-o", RUN / "model", "--overwrite", "--dtype", "bf16")
    entrenar.json("train", job, "--resume")
    assert files(RUN, "model") == before


@pytest.mark.parametrize("lora", [True, False])
def test_a_result_of_format_1_is_compared_with_its_checkpoint(entrenar, recipe, lora):
    """That format noted only the sizes of the files."""
    job = recipe(lora=lora)
    entrenar.json("train", job)
    (result,) = RUN.glob("*/*.safetensors")
    whole, state = result.read_bytes(), json.loads((RUN / "state.json").read_text())
    state["written"]["result"] = {str(result.relative_to(RUN)): len(whole)}
    (RUN / "state.json").write_text(json.dumps(state))
    assert_succeeds_without("damaged", entrenar("train", job, "--resume"))
    zero_the_end(result)
    entrenar.json("train", job, "--resume")
    assert result.read_bytes() == whole


def test_a_best_score_does_not_outlast_its_reward_function(entrenar, recipe, stopped):
    Path("rewards.py").write_text(tasks.REWARDS)
    training = {"max_steps": 4, "eval_every": 1, "patience": 9}
    stopped(job := recipe(tasks.prompts(2), task=tasks.GRPO, data=VAL, training=training), call=3)
    Path("rewards.py").write_text(tasks.REWARDS + "\n")
    assert "task.rewards has changed" in entrenar.refusal("train", job, "--resume")["message"]


def test_a_score_does_not_outlast_its_reward_function(entrenar, recipe):
    Path("rewards.py").write_text(tasks.REWARDS)
    job = recipe(tasks.prompts(2), task=tasks.GRPO, gates={"reward": {"min": -9}})
    entrenar.json("train", job)
    Path("rewards.py").write_text(tasks.REWARDS + "\ndef letters(completions): return []")
    for lost in ("summary.json", "adapter/README.md", "state.json"):
        (RUN / lost).unlink()
        assert "task.rewards has changed" in entrenar.refusal("train", job, "--resume")["message"]


def test_the_files_of_a_file_manager_are_ignored(entrenar, recipe):
    job = recipe(export=["merged"], training={"max_steps": 2, "save_every": 1})
    entrenar.json("train", job)
    for command in (
        ("merge", RUN, "-o", RUN / "model", "--overwrite"),
        ("train", job, "--resume"),
        ("train", job, "--overwrite"),
    ):
        for folder in [RUN, *filter(Path.is_dir, RUN.rglob("*"))]:
            for name in (".DS_Store", "._config.json", "Thumbs.db"):
                (folder / name).write_bytes(b"\0\5")
        entrenar.json(*command)
    assert checkpoints(RUN) == [1, 2]


def test_a_damaged_state_or_log_is_no_traceback(entrenar, recipe):
    job = recipe(data=VAL, export=[{"type": "q8_0", "max_kl": 9}], gates={"eval_loss": {"max": 99}})
    entrenar.json("train", job)
    shutil.rmtree(RUN / "checkpoints")
    text, log = (RUN / "state.json").read_text(), (RUN / "metrics.jsonl").read_bytes()
    lines = (b"\xff\0", b"5", b'{"loss": "x", "step": 3}', b'{"tokens": 1}', b'{"step": 3, "lo')
    (RUN / "metrics.jsonl").write_bytes(log + b"\n".join(lines))
    entrenar.json("train", job, "--resume")
    for keys, value in {
        "written": 5,
        "identity.recipe": {},
        "identity.recipe.training.epochs": "x",
        "setup.precision": "x",
        "setup.footprint": {},
        "progress.evaluation.scores": [],
        "exports.q8_0.kl": "x",
    }.items():
        *path, last = keys.split(".")
        section = state = json.loads(text)
        for key in path:
            section = section[key]
        section[last] = value
        (RUN / "state.json").write_text(json.dumps(state))
        assert "state.json is damaged" in entrenar("train", job, "--resume").err, keys


EXCHANGING = """
import itertools, os, pathlib, sys
from engine.formats.files import atomic_write
calls, rename = itertools.count(), pathlib.Path.rename
pathlib.Path.rename = lambda *x: os._exit(9) if next(calls) == int(sys.argv[1]) else rename(*x)
with atomic_write(pathlib.Path("out")) as draft:
    draft.mkdir()
    for name in ("a", "c"):
        (draft / name).write_text("new")
"""


@pytest.mark.parametrize("renames", range(5))
def test_a_kill_amid_a_swap_leaves_the_old_files_or_the_new(monkeypatch, tmp_path, renames):
    monkeypatch.chdir(tmp_path)
    Path("out").mkdir()
    for name in ("a", "b"):
        Path("out", name).write_text("old")
    assert subprocess.run([sys.executable, "-c", EXCHANGING, str(renames)]).returncode == 9
    remove_abandoned(Path("out"))
    found = {str(name): content for name, content in files("out").items()}
    assert found == (dict.fromkeys("ab", b"old") if renames < 3 else dict.fromkeys("ac", b"new"))


DRAFTING = """
import pathlib, sys
from engine.formats.files import atomic_write
with atomic_write(pathlib.Path(sys.argv[1])) as draft:
    print(draft.write_text("weights"), flush=True)
    input()
"""


@pytest.mark.parametrize("command", [("merge", "-o", "new"), ("quantize", "-o", "new.gguf")])
def test_the_drafts_of_dead_processes_are_removed(entrenar, tiny_adapter, command):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", DRAFTING, "other"], **pipes) as process:
        process.stdout.readline()
        (draft,) = Path().glob(".*.partial")
        draft = draft.rename(".other.1.1.partial")  # as from a container, whose id means nothing
        lockless = Path(staging_name("x").replace(f".{os.getpid()}.p", f".{process.pid}.p"))
        lockless.touch()
        entrenar.json(*command, tiny_adapter)
        assert set(Path().glob(".*.partial")) == {draft, lockless}
        process.kill()
    entrenar.json(*command, tiny_adapter, "--overwrite")
    assert not list(Path().glob(".*.partial"))


def test_a_full_disk_is_blamed_on_the_output(entrenar, recipe, tiny_adapter, monkeypatch):
    def copy(source, target):
        raise OSError(errno.ENOSPC, "No space left on device", str(source), None, str(target))

    monkeypatch.setattr(shutil, "copyfile", copy)
    error = entrenar.refusal("merge", tiny_adapter, "-o", "merged", status=1)
    assert error["file"] == str(Path("merged").absolute())


@pytest.mark.parametrize("room", [0, 100])
def test_a_full_disk_is_blamed_on_the_cache(entrenar, recipe, monkeypatch, room):
    monkeypatch.setenv("ENTRENAR_CACHE", cache := str(Path("cache").absolute()))
    limit = partial(resource.setrlimit, resource.RLIMIT_FSIZE, (room, room))
    with started("validate", recipe(), "--json", preexec_fn=limit) as process:
        error = json.loads(process.communicate()[0])["error"]
    assert (error["message"], error["file"].startswith(cache)) == (os.strerror(errno.EFBIG), True)


def test_a_run_that_would_not_fit_is_refused_before_it_trains(entrenar, recipe, monkeypatch):
    job = recipe(lora={"rank": 1}, export=["merged"], training={"max_steps": 3, "save_every": 1})
    entrenar.json("train", job, "-o", "whole")
    usage = shutil.disk_usage(".")._replace(free=sum(map(len, files("whole").values())) - 1)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    assert entrenar.refusal("train", job, status=1)["file"] == str(RUN.absolute())
    assert not RUN.exists()


def test_the_manuals_pipelines_upload_no_rows(entrenar, recipe):
    rows = [{"prompt": "red dog red dog", "completion": "blue cat blue cat"}]
    entrenar.json("train", recipe(rows, data=VAL), "-o", "run")
    entrenar.json("quantize", "run", "-o", "model.gguf")
    manual = (ROOT / "docs/pipelines.md").read_text()
    *_, github, gitlab = map(yaml.safe_load, re.findall(r"(?s)```yaml\n(.*?)```", manual))
    uploads = [x for x in github["jobs"]["train"]["steps"] if "upload" in x.get("uses", "")]
    patterns = [x for step in uploads for x in step["with"]["path"].split()]

    def holds_rows(pattern):
        found = files(".", pattern).values()
        assert found, pattern
        return any(text.encode() in x for x in found for text in rows[0].values())

    assert holds_rows("run/report.html")
    assert not any(map(holds_rows, patterns + gitlab["train"]["artifacts"]["paths"]))
