"""When the device refuses an allocation, each command names the settings that would help it."""

from pathlib import Path

import pytest

from tests.support import models, tasks

pytestmark = pytest.mark.parametrize("device", ["cpu", "emulated"], indirect=True)

HALVING, ANSWERS, ROWS = "--precision bf16", "a lower --max-new-tokens", "shorter rows in --data"
HOST = "--device cpu, which takes the machine's memory instead"
BUDGET = "checkpoint_policy: {memory_budget: SIZE}, below what `entrenar plan` shows"
PACKS = "a lower training.micro_tokens, or data.max_length with data.overlong"


@pytest.fixture
def remedies(entrenar, backend, device, monkeypatch):
    """Those that a command names on a full device."""

    def refuse(nbytes):
        raise MemoryError("no room")

    def named(*arguments):
        with monkeypatch.context() as patch:
            patch.setattr(backend, "allocate", refuse)
            patch.setattr(backend, "borrow", refuse)
            error = entrenar.refusal(*arguments, "--device", device, status=1)
        cause, *lines = error["message"].split("\n  ")
        assert cause == "out of memory (no room)" + ". It would need less with:" * bool(lines)
        return lines

    models.write_rows(Path("rows.jsonl"), models.conversations(2))
    return named


@pytest.mark.parametrize(
    ("arguments", "own"),
    [
        ("eval --data rows.jsonl", [ROWS]),
        ("eval --data rows.jsonl --generate", [ANSWERS, ROWS]),
        ("generate red", [ANSWERS]),
        ("generate --data rows.jsonl -o answers.jsonl", [ANSWERS]),
        (
            "quantize -o out.gguf --overwrite --eval rows.jsonl",
            ["no --eval, which loads the whole model"],
        ),
        (
            "quantize -o out.gguf --calibrate rows.jsonl",
            ["no --calibrate, which loads the whole model"],
        ),
    ],
)
def test_flags(remedies, tiny, device, arguments, own):
    command, *flags = arguments.split()
    line, own = (command, tiny, *flags), own + [HOST] * (device == "cuda")
    assert remedies(*line, "--precision", "fp32") == [HALVING, *own]
    assert remedies(*line, "--precision", "bf16") == own
    assert remedies(*line) == [HALVING] * (device == "cpu") + own


def test_flags_that_would_be_refused_are_not_named(entrenar, remedies, recipe, tiny, device):
    elsewhere = [HOST] * (device == "cuda")
    assert remedies("quantize", tiny, "-o", "out", "--type", "nf4") == elsewhere
    entrenar.json("train", recipe(tasks.labelled(6, tasks.a_value), task="regress"))
    assert remedies("generate", "runs/job", "red", "--precision", "fp32") == [HALVING, *elsewhere]


@pytest.mark.parametrize("flags", [[], ["--warm"]], ids=str)
def test_a_recipes_keys(remedies, recipe, tiny, flags):
    def named(**sections):
        return remedies("train", recipe(**sections), *flags)

    assert named(precision="fp32") == [BUDGET, "model.quantize: nf4", "precision: bf16", PACKS]
    assert named(precision="bf16", lora=False) == [BUDGET, PACKS]
    assert named(
        model={"path": str(tiny), "quantize": "nf4"},
        precision="bf16",
        checkpoint_policy={"memory_budget": "8GiB"},
    ) == ["a lower checkpoint_policy.memory_budget", PACKS]
    assert not Path("runs").exists()
