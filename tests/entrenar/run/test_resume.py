"""Stopping a run in any way, and going on with it."""

import errno
import json
import os
import random
import resource
import shutil
import signal
import time
from pathlib import Path

import numpy as np
import psutil
import pytest
import safetensors.numpy
import yaml

from tests.support import models
from tests.support.programs import relative_error
from tests.support.runs import (
    assert_same,
    assert_succeeds_without,
    checkpoints,
    lines_in,
    started,
    summary,
    untimed,
    wait_for,
    weights,
)

pytestmark = pytest.mark.slow

RUN = Path("runs/job")
KILLS = int(os.environ.get("ENTRENAR_TEST_KILLS", "6"))
JOB = {
    "data": {"val": "rows.jsonl"},
    "lora": {"dropout": 0.1},
    "optimizer": {"lr": 0.01},
    "training": {"batch_size": 3, "epochs": 3, "eval_every": 5, "save_every": 2},  # 4 steps each
}


VARIANTS = {
    "adamw": {},
    "sgd, dora, nf4": {
        "optimizer": {"name": "sgd", "momentum": 0.9},
        "lora": {"dora": True},
        "set": "model.quantize=nf4",
    },
    "full, bf16": {"lora": False, "precision": "bf16"},
    "fp16": {"precision": {"compute": "fp16", "initial_scale": 2**20, "growth_interval": 3}},
    "patience": {
        "training": JOB["training"] | {"eval_every": 1, "patience": 2},
        "optimizer": {"lr": 0.2},
    },
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_resumed_run_is_the_uninterrupted_one(entrenar, recipe, stopped, variant):
    sections = JOB | VARIANTS[variant]
    flags = ["--set", sections.pop("set", "training.seed=3")]
    job = recipe(**sections)
    last = entrenar.json("train", job, "-o", "whole", *flags)["steps"]
    first = last // 2
    assert stopped(job, "--resume", *flags, call=first + 1)["steps"] == first  # abandoned
    assert stopped(job, "--resume", *flags, call=1, method="update")["steps"] == first + 1
    assert (summary(RUN)["status"], checkpoints(RUN)[-1]) == ("interrupted", first + 1)
    entrenar.json("train", job, "--resume", *flags)
    assert_same(RUN)
    assert len(checkpoints(RUN)) == 2
    assert (summary(RUN)["skipped_steps"] > 0) == (variant == "fp16")


def test_resuming_is_exact_on_every_device(entrenar, recipe, stopped, device):
    lora = {"dropout": 0.1, "modules_to_save": ["embed_tokens"]}
    job = recipe(
        lora=lora, training={"max_steps": 3, "batch_size": 2, "deterministic": True}, device=device
    )
    entrenar.json("train", job, "-o", "whole")
    stopped(job, call=3)
    entrenar.json("train", job, "--resume")
    assert_same(RUN)


@pytest.mark.parametrize(
    "changes",
    [
        ["--device", "reference"],
        ["--set", "training.micro_tokens=40", "--set", "checkpoint_policy=binomial"],
    ],
)
def test_another_device_or_plan_agrees_within_rounding(entrenar, recipe, stopped, changes):
    job = recipe(**JOB | {"optimizer": {"name": "sgd", "momentum": 0.9, "lr": 0.1}})
    entrenar.json("train", job, "-o", "whole")
    stopped(job, call=7)
    outcome = entrenar("train", job, "--resume", *changes)
    assert (outcome.status, "within rounding" in outcome.err) == (0, True)
    ours, theirs = (safetensors.numpy.load(weights(x)) for x in (RUN, "whole"))
    assert 0 < max(relative_error(ours[name], theirs[name]) for name in theirs) < 1e-4


def test_what_auto_chose_is_kept(entrenar, recipe, stopped, monkeypatch):
    job = recipe(models.conversations(40), training={"batch_size": 20, "epochs": 2})
    with monkeypatch.context() as patch:
        patch.setattr("engine.backends.cpu.backend.CpuBackend.precisions", [np.dtype(np.float16)])
        tight = entrenar.json("plan", job)["peak_bytes"] - 1
        patch.setattr("engine.host.resources.available_bytes", lambda: tight)
        chosen = entrenar.json("train", job, "-o", "whole")
        stopped(job, call=3)
    assert (chosen["precision"], chosen["policy"]) == ("fp16", "memory_budget")
    assert_succeeds_without("warning", entrenar("train", job, "--resume"))
    assert_same(RUN)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ("optimizer.lr=0.02", "optimizer.lr was 0.01, and is now 0.02"),
        ("training.epochs=4", "training.epochs was 3"),
        ("training.seed=1", "training.seed"),
        ("lora.rank=4", "lora.rank was 16"),
        ("lora=false", "every weight"),
        ("precision=bf16", 'precision.compute was "fp32"'),
        ("data.shuffle=false", "data.shuffle"),
        ("data.system=Be brief", "tokens of data.train have changed (data.system was null"),
        ("data.val=other.jsonl", "its files are not the same"),
        ("model=other", "the model's weights"),
    ],
)
@pytest.mark.parametrize("finished", [False, True])
def test_a_different_run_is_refused(entrenar, recipe, stopped, tiny, change, words, finished):
    job = recipe(**JOB)
    models.write_rows(Path("other.jsonl"), models.conversations(3))
    config = shutil.copytree(tiny, Path("other")) / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"rms_norm_eps": 0.01}))
    entrenar.json("train", job) if finished else stopped(job, call=4)
    before = {x: x.read_bytes() for x in RUN.rglob("*") if x.is_file()}
    for flags in ([], ["--dry-run"]):
        assert (
            words in entrenar.refusal("train", job, "--resume", "--set", change, *flags)["message"]
        )
    assert before == {x: x.read_bytes() for x in RUN.rglob("*") if x.is_file()}


def test_a_run_may_move_with_its_inputs(entrenar, recipe, stopped, tiny, monkeypatch):
    job = recipe(**JOB)
    entrenar.json("train", job, "-o", "whole")
    stopped(job, call=6)
    shutil.copytree(RUN, "elsewhere/run")
    shutil.copytree(tiny, "elsewhere/model")
    shutil.copy("rows.jsonl", "elsewhere/data.jsonl")
    moves = ["model=elsewhere/model", "data.train=elsewhere/data.jsonl", "training.keep=1"]
    entrenar.json("train", job, "--resume", "-o", "elsewhere/run", *(f"--set={x}" for x in moves))
    assert_same("elsewhere/run")
    entrenar.json("train", RUN / "recipe.yaml", "--resume")
    assert_same(RUN)


def flip(path):
    content = bytearray(path.read_bytes())
    content[-3] ^= 1
    path.write_bytes(content)


DAMAGES = {
    "a bit": lambda folder: flip(folder / "mean.safetensors"),
    "the state": lambda folder: flip(folder / "state.json"),
    "a missing file": lambda folder: (folder / "weights.safetensors").unlink(),
    "no checksums": lambda folder: (folder / "SHA256SUMS").write_text(""),
}


@pytest.mark.parametrize("damage", DAMAGES)
def test_a_damaged_checkpoint_is_passed_over(entrenar, recipe, stopped, damage):
    job = recipe(**JOB)
    entrenar.json("train", job, "-o", "whole")
    stopped(job, call=8)
    DAMAGES[damage](RUN / "checkpoints/step-7")
    told = entrenar("train", job, "--resume").err
    assert "step-7 is damaged" in told
    assert "from step 6" in told
    assert_same(RUN)


def test_newer_formats_are_refused(entrenar, recipe, stopped, monkeypatch):
    job = recipe(**JOB)
    stopped(job, call=4)
    state = RUN / "checkpoints/step-3/state.json"
    state.write_text(json.dumps(json.loads(state.read_text()) | {"format_version": 99}))
    assert "format 99" in entrenar.refusal("train", job, "--resume")["message"]
    assert checkpoints(RUN) == [2, 3]
    monkeypatch.undo()
    monkeypatch.setenv("ENTRENAR_CACHE", str(job.parent))
    job.with_name("format_version").write_text("99")
    assert "format 99" in entrenar.refusal("validate", job)["message"]


def test_a_finished_run_completes_its_exports_and_is_judged_again(entrenar, recipe):
    job = recipe(**JOB, export=["merged", "q8_0"], gates={"eval_loss": {"max": 99}})
    first = entrenar("train", job, "--resume", "--json")
    exported, untouched = (RUN / "model-q8_0.gguf").read_bytes(), [RUN / "adapter", RUN / "model"]
    times = [x.stat().st_mtime_ns for x in untouched]
    shutil.rmtree(RUN / "checkpoints")
    for name in ("model-q8_0.gguf", "report.html", "summary.json"):
        (RUN / name).unlink()
    again = entrenar("train", job, "--resume", "--json")
    assert (first.status, again.status, again.out) == (0, 0, first.out)
    assert (RUN / "model-q8_0.gguf").read_bytes() == exported
    assert (RUN / "report.html").exists()
    assert times == [x.stat().st_mtime_ns for x in untouched]

    assert entrenar("train", job, "--resume", "--set=gates={loss: {max: 0}}").status == 3
    more = ["--set", "gates={exact_match: {max: 1}}", "--set", "export=[{type: q8_0, max_kl: 9}]"]
    gates = entrenar.json("train", job, "--resume", *more)["gates"]
    assert {name: gate["passed"] for name, gate in gates.items()} == {
        "exact_match": True,
        "q8_0.kl": True,
    }
    (RUN / "state.json").unlink()
    assert "has a result" in entrenar.refusal("train", job, "--resume")["message"]


def cut_short(path):
    path.write_bytes(path.read_bytes()[:-1])


LOSSES = {
    "the adapter": lambda: shutil.rmtree(RUN / "adapter"),
    "its weights": lambda: cut_short(RUN / "adapter/adapter_model.safetensors"),
    "an export": lambda: cut_short(RUN / "model-q8_0.gguf"),
    "the state": lambda: (RUN / "state.json").write_text(""),
    "the recipe": lambda: (RUN / "recipe.yaml").unlink(),
}


@pytest.mark.parametrize("loss", LOSSES)
def test_what_a_finished_run_has_lost_is_restored(entrenar, recipe, loss):
    def outputs():
        return weights(RUN), untimed(RUN), (RUN / "model-q8_0.gguf").read_bytes()

    job = recipe(export=["merged", "q8_0"])
    entrenar.json("train", job)
    before = outputs()
    LOSSES[loss]()
    (RUN / "checkpoints/step-2/.DS_Store").touch()
    (RUN / ".upload.partial").touch()
    entrenar.json("train", job, "--resume")
    assert outputs() == before
    assert (RUN / ".upload.partial").exists()


def test_an_export_alone_is_not_trained_over(entrenar, recipe):
    job = recipe(export=["q8_0"])
    entrenar.json("train", job)
    for name in ("adapter", "checkpoints"):
        shutil.rmtree(RUN / name)
    assert "--overwrite" in entrenar.refusal("train", job, "--resume", "--lr", 1)["message"]
    assert (RUN / "model-q8_0.gguf").exists()


def test_exports_come_and_go_and_follow_a_moved_model(entrenar, recipe, tiny):
    job = recipe(model=str(shutil.copytree(tiny, Path("here").absolute())), export=["f16"])
    entrenar.json("train", job)
    moved = ("train", job, "--resume", "--set", f"model={Path('here').rename('there')}")
    assert (
        entrenar.json(*moved, "--set=export=[]", "--set=training.deterministic=true")["exports"]
        == {}
    )
    assert list(entrenar.json(*moved, "--set=export=[f16, merged]")["exports"]) == ["f16", "merged"]
    assert "deterministic: false" in (RUN / "recipe.yaml").read_text()


def test_overwrite_starts_again_and_leaves_others_files(entrenar, recipe, stopped):
    job = recipe(**JOB)
    stopped(job, call=9)
    (RUN / "checkpoints/notes.txt").write_text("mine")
    assert "--resume" in entrenar.refusal("train", job)["message"]
    entrenar.json("train", job, "--overwrite", "--epochs", 1)
    assert (checkpoints(RUN), (RUN / "checkpoints/notes.txt").read_text()) == ([2, 4], "mine")
    (RUN / "checkpoints/step-4/notes.txt").write_text("mine")
    assert entrenar.refusal("train", job, "--overwrite")["file"].endswith("step-4/notes.txt")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_run_holds_its_folder_and_a_signal_saves_it(entrenar, recipe, number):
    job = recipe(training={"max_steps": 10**6})
    with started("train", job, "--json") as process:
        assert wait_for(lambda: lines_in(RUN), process)
        rivals = [entrenar("train", job, flag) for flag in ("--overwrite", "--resume")]
        process.send_signal(number)
        out, err = process.communicate()
    assert [(x.status, "another run" in x.err) for x in rivals] == [(2, True)] * 2
    assert (process.returncode, "\x1b" in err) == (128 + number, False)
    assert checkpoints(RUN) == [json.loads(out)["steps"]] == [lines_in(RUN)]
    assert err.endswith("is saved, and --resume goes on from there\n")


def test_max_time(entrenar, recipe):
    job = recipe(training={"max_steps": 3, "max_time": "0.001s"})
    assert [entrenar("train", job, "--resume").status for _ in range(4)] == [75, 75, 75, 0]
    outcome = entrenar(
        "train", recipe(training={"max_steps": 10**6, "max_time": "2s"}), "-o", "long"
    )
    assert (outcome.status, summary("long")["status"]) == (75, "out_of_time")
    assert checkpoints("long") == [lines_in("long")]


def test_kills_at_random_moments_change_nothing(entrenar, recipe):
    training = JOB["training"] | {"max_steps": 20 * KILLS, "epochs": 1, "save_every": 3}
    job = recipe(**JOB | {"training": training}, export=["merged"])
    entrenar.json("train", job, "-o", "whole")
    chance, in_saves = random.Random(0), 0

    def is_saving():
        return any(RUN.glob("checkpoints/.*.partial"))

    for kill in range(KILLS):
        with started("train", job, "--resume") as process:
            # From the folder's creation to the export, the moments are spread over the whole run.
            lines = round(lines_in("whole") * kill / (KILLS - 1))
            assert wait_for(lambda n=lines: RUN.exists() and lines_in(RUN) >= n, process), (
                process.stderr.read()
            )
            time.sleep(chance.uniform(0, 0.02))
            if kill % 2 and kill < KILLS - 1:
                wait_for(lambda: any(RUN.glob(f"checkpoints/.*.{process.pid}.partial")), process)
        assert process.returncode == -signal.SIGKILL
        in_saves += is_saving()
    print(f"{in_saves} of {KILLS} kills left a checkpoint half written")
    assert in_saves
    entrenar.json("train", job, "--resume")
    assert_same(RUN)
    assert not list(RUN.rglob("*.partial"))
    assert (RUN / "model/model.safetensors").read_bytes() == Path(
        "whole/model/model.safetensors"
    ).read_bytes()


def test_a_failed_write_harms_nothing(entrenar, recipe, stopped):
    job = recipe(**JOB)
    entrenar.json("train", job, "-o", "whole")
    stopped(job, call=4)
    most = (RUN / "checkpoints/step-3/weights.safetensors").stat().st_size - 1
    limit = lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (most, most))  # noqa: E731
    with started("train", job, "--resume", "--json", preexec_fn=limit) as process:
        error = json.loads(process.communicate()[0])["error"]
    assert (process.returncode, error["message"]) == (1, os.strerror(errno.EFBIG))
    assert error["file"].endswith("checkpoints/step-4")
    assert (checkpoints(RUN), list(RUN.rglob("*.partial"))) == ([2, 3], [])
    entrenar.json("train", job, "--resume")
    assert_same(RUN)


def test_too_little_room_is_known_before_the_first_step(entrenar, recipe, monkeypatch):
    job, usage = recipe(), shutil.disk_usage(".")
    entrenar.json("train", job, "-o", "whole")
    adapter = len(weights("whole"))
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage._replace(free=3 * adapter))
    assert "the disk has" in entrenar.refusal("train", job, status=1)["message"]
    assert not RUN.exists()
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage._replace(free=12 * adapter))
    assert "keeping 2 checkpoints" in entrenar("train", job).err


def test_files_reach_the_disk_before_their_names(entrenar, recipe, monkeypatch):
    synced, sync = set(), os.fsync
    monkeypatch.setattr(os, "fsync", lambda x: (synced.add(os.fstat(x).st_ino), sync(x)))
    entrenar.json("train", recipe(export=["merged", "f16"]))
    assert [x for x in RUN.rglob("*") if x.stat().st_ino not in synced and x.name != ".lock"] == []


def test_2000_steps_show_no_growth_in_memory(entrenar, recipe):
    job = recipe(
        **JOB
        | {"training": {"max_steps": 10**6, "batch_size": 3, "eval_every": 100, "save_every": 100}}
    )
    entrenar.json("train", job, "--warm")
    with started("train", job, "--quiet") as process:
        held = []
        for lines in (300, 2320):
            assert wait_for(lambda n=lines: time.sleep(0.05) or lines_in(RUN) > n, process)
            held.append(psutil.Process(process.pid).memory_info().rss)
    print(f"{held[0]:,} bytes, and then {held[1]:,}")
    assert held[1] - held[0] < 2 << 20  # a kilobyte a step


def test_the_saved_recipe_has_what_auto_chose(entrenar, recipe):
    entrenar.json("train", recipe(training={"share_prefixes": False}))
    saved = yaml.safe_load((RUN / "recipe.yaml").read_text())
    assert (saved["precision"]["compute"], saved["training"]["micro_tokens"]) == ("fp32", 640)
