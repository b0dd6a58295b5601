"""Checkpoint policies, budgets and `plan`, through the command."""

import filecmp
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from safetensors.numpy import load_file

from engine.host import resources
from engine.passes.policies import NAMED_POLICIES
from tests.support import models
from tests.support.cuda import bytes_in_use, on_cpu_and_cuda
from tests.support.programs import relative_error

pytestmark = pytest.mark.slow

MIB = 1 << 20


@pytest.fixture(scope="module")
def deep(tmp_path_factory):
    return models.save_model(tmp_path_factory.mktemp("deep"), num_hidden_layers=7)


@pytest.fixture
def long_job(recipe, deep):
    return recipe([{"input_ids": list(range(250))}], model=str(deep))


def policy(value):
    return "--set", f"checkpoint_policy={json.dumps(value)}"


@pytest.mark.parametrize(
    ("device", "base"),
    [
        ("reference", "fp32"),
        ("cpu", "fp32"),
        ("cpu", "bf16 on nf4"),
        ("emulated", "bf16 on nf4"),
        pytest.param("cuda", "bf16 on nf4", marks=pytest.mark.gpu),
    ],
    indirect=["device"],
)
def test_every_policy_gives_the_gradients_of_save_all(entrenar, recipe, tmp_path, device, base):
    model = models.save_model(tmp_path / "model", num_hidden_layers=4)
    job = recipe(
        [{"input_ids": list(range(n, 12))} for n in (0, 7)],
        model={"path": str(model), "quantize": "nf4" if "nf4" in base else "none"},
        lora={"init_from": str(models.save_adapter(tmp_path / "start", model)), "dropout": 0.3},
        optimizer={"name": "sgd", "lr": 1024, "clip": 0},  # so that the weights are the gradient
        training={"micro_tokens": 200},
        precision=base[:4],
        device=device,
    )
    Path("odd.py").write_text("def keep(op):\n    return op.layer % 2 == 1 or op.type == 'rope'")

    def gradients(value):
        entrenar.json("train", job, "--overwrite", *policy(value))
        return load_file("runs/job/adapter/adapter_model.safetensors")

    expected = gradients("save_all")
    others = [{"binomial": 1}, {"custom": "odd.py:keep"}]
    for value in [*list(NAMED_POLICIES)[1:], *others]:
        found = gradients(value)
        assert max(relative_error(found[name], expected[name]) for name in expected) < 1e-6


@on_cpu_and_cuda
def test_a_budget_gives_the_gradients_of_save_all(entrenar, recipe, tmp_path, device):
    """The model is wide, or recomputing would add more to the runtime than it saves."""
    model = models.save_model(tmp_path / "model", num_hidden_layers=4, intermediate_size=4096)
    job = recipe(
        [{"input_ids": list(range(250))}],
        model=str(model),
        lora={"init_from": str(models.save_adapter(tmp_path / "start", model))},
        optimizer={"name": "sgd", "lr": 1024, "clip": 0},
        training={"deterministic": True},
        device=device,
    )
    named = entrenar.json("plan", job)["policies"]
    peak, least = (named[x]["peak_bytes"] for x in ("save_all", "save_nothing"))
    entrenar.json("train", job, "-o", "roomy", *policy("save_all"))
    tight = entrenar.json(
        "train", job, "-o", "tight", *policy({"memory_budget": (peak + least) // 2})
    )
    assert tight["planned_bytes"] < peak
    found, expected = (
        load_file(f"{x}/adapter/adapter_model.safetensors") for x in ("tight", "roomy")
    )
    assert max(relative_error(found[name], expected[name]) for name in expected) < 1e-6


def test_plan_needs_only_the_configuration_and_no_gpu(entrenar, recipe, deep, tmp_path):
    (tmp_path / "model").mkdir()
    (tmp_path / "model/config.json").write_bytes((deep / "config.json").read_bytes())
    job = recipe([{"input_ids": list(range(250))}], model="model")
    for device in ("cpu", "cuda:7"):
        plan = entrenar.json("plan", job, "--device", device, "--memory", "24GiB")
        assert (plan["policy"], plan["device"]) == ("save_all", device)
        assert list(plan["policies"]) == list(NAMED_POLICIES)
        flops = [x["recompute_flops"] for x in plan["policies"].values()]
        activations = [x["activations_bytes"] for x in plan["policies"].values()]
        assert (flops[0], flops) == (0, sorted(set(flops)))
        assert activations == sorted(set(activations), reverse=True)
    assert "--memory" in entrenar("plan", job, "--device", "cuda:7").err
    shown = entrenar("plan", job, "--graph", *policy("binomial")).out
    assert re.search(r"(?s)> binomial .*░.*simplify .*recompute .*fuse elementwise", shown)
    assert "model.safetensors" in entrenar.refusal("train", job, "--dry-run")["message"]
    dry_run = entrenar.json("train", job, "--dry-run", "--set", f"model={deep}")
    assert dry_run["policies"].keys() == NAMED_POLICIES.keys()
    assert not Path("runs").exists()


def test_sixteen_bits_halve_weights_and_activations(entrenar, long_job):
    wide, *halves = (
        entrenar.json("plan", long_job, "--set", f"precision={name}")["policies"]["save_all"]
        for name in ("fp32", "bf16", "fp16")
    )
    for half in halves:
        for part in ("weights_bytes", "activations_bytes"):
            assert half[part] == pytest.approx(wide[part] / 2, rel=0.1)


def test_a_tighter_budget_never_recomputes_less(entrenar, long_job):
    named = entrenar.json("plan", long_job)["policies"]
    top, bottom = named["save_all"]["peak_bytes"], named["save_nothing"]["peak_bytes"]
    flops = []
    for budget in (top - (top - bottom) * n // 4 for n in range(5)):
        plan = entrenar.json("plan", long_job, *policy({"memory_budget": budget}))
        flops.append(plan["policies"]["memory_budget"]["recompute_flops"])
        assert plan["peak_bytes"] <= budget
        assert all(
            x["recompute_flops"] >= flops[-1] for x in named.values() if x["peak_bytes"] <= budget
        )
    assert (flops[0], flops) == (0, sorted(set(flops)))
    for run, value in (("roomy", "save_all"), ("tight", {"memory_budget": (top + bottom) // 2})):
        entrenar.json("train", long_job, "-o", run, *policy(value))
    assert filecmp.cmp(
        *(f"{run}/adapter/adapter_model.safetensors" for run in ("roomy", "tight")), False
    )


def test_packs_shrink_before_anything_is_recomputed(entrenar, recipe, deep, monkeypatch):
    job = recipe([{"input_ids": list(range(60))}] * 8, model=str(deep))
    roomy = entrenar.json("plan", job)
    monkeypatch.setattr(resources, "available_bytes", lambda: roomy["peak_bytes"] - MIB)
    tight = entrenar.json("plan", job)
    assert tight["policies"][tight["policy"]]["recompute_flops"] == 0
    assert tight["micro_tokens"] < roomy["micro_tokens"]
    assert entrenar.json("train", job)["planned_bytes"] == tight["peak_bytes"]
    saved = yaml.safe_load(Path("runs/job/recipe.yaml").read_text())
    assert saved["training"]["micro_tokens"] == tight["micro_tokens"]
    fixed = entrenar.json("plan", job, "--set", "training.micro_tokens=640")
    assert fixed["policies"]["memory_budget"]["recompute_flops"] > 0
    assert (
        "checkpoint_policy: auto" in entrenar.refusal("plan", job, *policy("save_all"))["message"]
    )


def test_when_nothing_fits_it_says_what_would(entrenar, long_job):
    message = entrenar.refusal("train", long_job, *policy({"memory_budget": "1MiB"}))["message"]
    assert all(x in message for x in ("model.quantize: nf4", "precision: bf16", "250 tokens"))
    assert not Path("runs").exists()
    needed = int(re.search(r"\(([\d,]+) bytes", message)[1].replace(",", ""))
    assert entrenar.json("train", long_job, *policy({"memory_budget": needed}))["steps"] == 1


def test_a_custom_policy(entrenar, long_job):
    file, custom = Path("mine.py"), policy({"custom": "mine.py:keep"})
    file.write_text(
        "def keep(op):\n    print(op)\n    return op.type == 'matmul' and not op.batched"
    )
    plans = entrenar.json("plan", long_job, *custom)["policies"]
    assert plans["custom"] == plans["save_unbatched_matmuls"]
    entrenar.json("train", long_job, *custom)
    assert entrenar.json("plan", "runs/job/recipe.yaml")["policy"] == "custom"
    for text, line, cause in [
        ("def keep(op):\n    return op.colour", 2, "AttributeError"),
        ("\n\ndef keep(op)", 3, "SyntaxError"),
        ("def keep(op):\n    op.batched", None, "True or False, not None"),
        ("def kept(op): ...", None, "did you mean 'kept'"),
    ]:
        file.write_text(text)
        error = entrenar.refusal("plan", long_job, *custom)
        assert (Path(error["file"]).name, error["line"]) == ("mine.py", line)
        assert cause in error["message"]


@pytest.fixture(scope="module")
def roomy_model(tmp_path_factory):
    """Its activations, 600 MiB under save_all, dwarf what the plan has to estimate."""
    sizes = {"hidden_size": 64, "intermediate_size": 1024, "num_hidden_layers": 40}
    return models.save_model(
        tmp_path_factory.mktemp("roomy"), max_position_embeddings=1024, **sizes
    )


@pytest.mark.usefixtures("entrenar")
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("name", ["save_all", "save_matmuls", "binomial"])
def test_the_planned_peak_holds(recipe, roomy_model, device, name):
    job = recipe([{"input_ids": [5] * 1024}], model=str(roomy_model), device=device)
    command = [sys.executable, "-m", "entrenar_cli", "train", job, "--json", *policy(name)]
    cache = {}
    if name == "binomial":  # the worst case: the most kernels, all compiled anew
        command += [
            f"--set={x}" for x in ("precision=bf16", "model.quantize=nf4", "lora.dropout=.1")
        ]
        cache = {"ENTRENAR_CACHE": str(Path("kernels").resolve())}
    others = bytes_in_use() if device == "cuda" else 0  # a card's peak includes them
    result = subprocess.run(command, stdout=subprocess.PIPE, check=True, env=os.environ | cache)
    summary = json.loads(result.stdout)
    slack = summary["planned_bytes"] - (summary["peak_bytes"] - others)
    assert 0 <= slack <= max(150 * MIB, 0.1 * summary["planned_bytes"])
