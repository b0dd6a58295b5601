"""The run folder, and the commands as separate processes."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from tests.support import models
from tests.support.runs import COMMAND, metrics, weights


def test_what_a_run_writes(entrenar, recipe):
    job = recipe(
        data={"val": "rows.jsonl"}, training={"batch_size": 4, "epochs": 2, "eval_every": 4}
    )
    summary = entrenar.json("train", job)
    assert summary == json.loads(Path("runs/job/summary.json").read_text())
    assert (summary["status"], summary["steps"], summary["device"]) == ("completed", 6, "cpu")

    steps = [line for line in metrics("runs/job") if "loss" in line]
    evaluations = [line for line in metrics("runs/job") if "eval_loss" in line]
    assert [line["step"] for line in steps] == [1, 2, 3, 4, 5, 6]
    assert [line["step"] for line in evaluations] == [4, 6]
    assert (summary["loss"], summary["eval_loss"]) == (
        steps[-1]["loss"],
        evaluations[-1]["eval_loss"],
    )
    assert max(line["lr"] for line in steps) == summary["settings"]["optimizer.lr"]
    counts = entrenar.json("validate", job)
    for epoch in (steps[:3], steps[3:]):
        assert [sum(line[key] for line in epoch) for key in ("tokens", "trained_tokens")] == [
            counts["tokens"],
            counts["trained_tokens"],
        ]
    assert [line["tokens"] for line in steps[:3]] != [line["tokens"] for line in steps[3:]]


def test_the_saved_recipe_repeats_the_run_exactly(entrenar, recipe):
    job = recipe(optimizer={"name": "sgd"}, training={"max_steps": 9})
    entrenar.json(
        "train",
        job,
        "-o",
        "a/b",
        "--set",
        "optimizer.lr=1e-2",
        "--seed",
        7,
        "--epochs",
        2,
        "--batch-size",
        5,
    )
    saved = yaml.safe_load(Path("a/b/recipe.yaml").read_text())
    assert (saved["optimizer"]["lr"], saved["lora"]["alpha"], len(metrics("a/b"))) == (0.01, 32, 4)
    entrenar.json("train", "a/b/recipe.yaml", "-o", "again")
    entrenar.json("train", "a/b/recipe.yaml", "-o", "other", "--seed", 8)
    assert weights("a/b") == weights("again") != weights("other")


def test_paths_follow_the_recipe_or_the_working_directory(entrenar, recipe, monkeypatch):
    recipe()
    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    models.write_rows(Path("rows.jsonl"), models.conversations(3))
    assert entrenar.json("validate", "../job.yaml")["rows"] == 10
    assert entrenar.json("validate", "../job.yaml", "--set", "data.train=rows.jsonl")["rows"] == 3


def test_only_overwrite_replaces_a_run_and_only_with_a_good_one(entrenar, recipe):
    job = recipe()
    entrenar.json("train", job)
    first, notes = weights("runs/job"), Path("runs/job/notes.txt")
    notes.write_text("mine")
    assert "--overwrite" in entrenar.refusal("train", job)["message"]
    entrenar.refusal("train", job, "--overwrite", "--set", "data.train=absent.jsonl")
    assert (
        "destroy"
        in entrenar.refusal("train", job, "--overwrite", "--set", "lora.init_from=runs/job")[
            "message"
        ]
    )
    assert weights("runs/job") == first
    entrenar.json("train", job, "--overwrite", "--seed", 1)
    assert weights("runs/job") != first
    assert (notes.read_text(), len(metrics("runs/job"))) == ("mine", 2)


def test_overwrite_destroys_nothing_that_a_run_did_not_write(entrenar, recipe):
    job = recipe()
    entrenar.json("train", job)
    Path("mine").mkdir()
    for folder, file in (("runs/job", "adapter/notes.txt"), ("mine", "recipe.yaml")):
        Path(folder, file).write_text("mine")
        assert entrenar.refusal("train", job, "-o", folder, "--overwrite")["file"].endswith(file)


@pytest.mark.slow
def test_a_failed_run_keeps_the_one_it_was_to_replace(entrenar, recipe):
    job = recipe(training={"max_steps": 4})
    entrenar.json("train", job)
    first = weights("runs/job")
    for _ in range(2):
        failed = entrenar("train", job, "--overwrite", "--lr", 1e30)
        assert (failed.status, ".replaced" in failed.err) == (1, True)
        assert weights("runs/job/.replaced") == first
    entrenar.json("train", job, "--overwrite")
    assert not Path("runs/job/.replaced").exists()


def test_a_run_stands_for_its_adapter_and_as_a_base_for_its_model(entrenar, recipe):
    job, scoring = recipe(), ("eval", "runs/job", "--data", "rows.jsonl")
    entrenar.json("train", job, "--lr", 0.01)
    before = entrenar.json(*scoring)
    entrenar.json("merge", "runs/job", "-o", "runs/job/model", "--dtype", "bf16")
    assert entrenar.json(*scoring) == before
    entrenar.json("train", job, "--set", "model=runs/job", "--set", "output=2024")
    config = json.loads(Path("2024/adapter/adapter_config.json").read_text())
    assert config["base_model_name_or_path"].endswith("runs/job/model")


def test_merge_replaces_only_a_model_and_never_its_input(entrenar, tiny, tiny_adapter):
    entrenar.json("merge", tiny_adapter, "-o", "merged")
    assert "--overwrite" in entrenar.refusal("merge", tiny_adapter, "-o", "merged")["message"]
    assert (
        entrenar.json("merge", tiny_adapter, "-o", "merged", "--overwrite", "--dtype", "bf16")[
            "dtype"
        ]
        == "bfloat16"
    )
    Path("merged/notes.txt").touch()
    assert (
        "notes.txt"
        in entrenar.refusal("merge", tiny_adapter, "-o", "merged", "--overwrite")["message"]
    )
    assert (
        "destroy" in entrenar.refusal("merge", tiny_adapter, "-o", tiny, "--overwrite")["message"]
    )


def test_a_model_learns_to_answer_and_stop(entrenar, recipe):
    rows = [{"prompt": "red", "completion": "año 7"}, {"prompt": "blue", "completion": "dog 8"}]
    entrenar.json("train", recipe(rows, training={"max_steps": 150}), "--lr", 0.01)
    assert entrenar("generate", "runs/job", "red", "--quiet") == (0, "año 7\n", "")
    assert entrenar.json("generate", "runs/job", "blue", "--max-new-tokens", 1)["text"] == "do"

    rows[0]["completion"] = "cat 7"
    scoring = (
        "eval",
        "runs/job",
        "--data",
        models.write_rows(Path("changed.jsonl"), rows),
        "--generate",
    )
    assert entrenar.json(*scoring)["exact_match"] == 0.5
    assert entrenar.json(*scoring, "--limit", 1)["exact_match"] == 0
    assert entrenar.json(*scoring, "--extract", r"(\d)")["exact_match"] == 1


def test_generation_flags(entrenar, tiny):
    def answer(*arguments):
        return entrenar.json("generate", tiny, *arguments, "--max-new-tokens", 12)["text"]

    chat = "<|im_start|>user\nred<|im_end|>\n<|im_start|>assistant\n"
    system = "<|im_start|>system\nblue<|im_end|>\n"
    assert len({answer("red"), answer("red", "--raw"), answer("red", "--system", "blue")}) == 3
    assert answer(system + chat, "--raw") != answer(chat, "--raw")
    sampled = [answer("red", "--temperature", 1, "--seed", seed) for seed in (1, 1, 2)]
    assert sampled[0] == sampled[1] != sampled[2]


def imported_by(*arguments):
    result = subprocess.run(
        [sys.executable, "-X", "importtime", *COMMAND[1:], *arguments],
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    return {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}


def test_commands_import_only_what_they_need(entrenar, recipe):
    assert not imported_by("--help") & {"numpy", "rich", "pydantic", "engine"}
    entrenar.json("train", recipe(), "-o", "first")  # which leaves no kernel to compile
    training = imported_by("train", recipe())
    assert "llvmlite" in training
    assert not training & {"numba", "torch", "transformers", "cupy", "huggingface_hub", "gguf"}
