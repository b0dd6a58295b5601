"""Wrong recipes, models and calls: one message that names the place and the cause, and status 2."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from tests.support import models
from tests.support.runs import assert_succeeds_without


@pytest.mark.parametrize(
    ("text", "line", "cause"),
    [
        ("lora:\n  rnak: 4", 4, "did you mean 'lora.rank'"),
        ("lr: 1e-4", 3, "did you mean 'optimizer.lr'"),
        ("optimiser: {}", 3, "did you mean 'optimizer'"),
        ("optimizer.lr: 1", 3, "indented under 'optimizer'"),
        ("lora:\n  rank: 0", 4, "lora.rank should be greater than or equal to 1, not 0"),
        ("lora:\n  rank: yes", 4, "lora.rank should be a valid integer"),
        ("lora: 16", 3, "section of keys, or false"),
        ("lora:\n  target_modules: [q_prj]", 4, "did you mean 'q_proj'"),
        ("optimizer:\n  lr: fast", 4, "a positive number or auto"),
        ("optimizer:\n  lr: .nan", 4, "a positive number or auto"),
        ("optimizer:\n  momentum: 0.9", 4, "no effect with adamw"),
        ("training:\n  eval_every: 2", 4, "no effect without data.val"),
        ("device: cpu\ndevice: cpu", 4, "already set on line 3"),
        ("device: cuda:99", 3, "cuda:99 is not there"),
        ("device: tpu", 3, "unknown device"),
        ("precision: fp8", 3, "precision should be 'auto'"),
        ("precision: {weights: bf16}", 3, "must be fp32 (in 16 bits"),
        ("precision: {compute: bf16, initial_scale: 8}", 3, "no effect without compute: fp16"),
        ("precision: {compute: fp16, dynamic: false, growth_factor: 3}", 3, "without dynamic"),
        ("checkpoint_policy: save_some", 3, "checkpoint_policy should be auto, save_all"),
        ("checkpoint_policy: {memory_budget: 8 gallons}", 3, "such as 8GiB"),
        ("checkpoint_policy: {memory_budget: 8GiB, binomial: 2}", 3, "one policy"),
        ("checkpoint_policy: {binomial: 0}", 3, "greater than or equal to 1"),
        ("checkpoint_policy: {custom: keep}", 3, "file.py:function"),
        ("lora: {dropout: 1}", 3, "less than 1"),
        ("lora: [", 4, "not valid YAML"),
        ("output: !!python/object/apply:os.getcwd ''", 3, "not valid YAML"),
        ("a: &a [*a]", None, "levels"),
        ("output: !!bool x", 3, "'x' is not a valid bool"),
        ("output: !!int ''", 3, "not a valid int"),
        ("lora:\n  <<: {rank: 4}", 4, "merge key"),
        ("lora:\n  r: 4", 4, "did you mean 'lora.rank'"),
        ("training:\n  gradient_accumulation_steps: 4", 4, "training.batch_size is the rows"),
        ("micro_batch_size: 2", 3, "training.batch_size is the rows"),
        ("learning_rate: 1e-4", 3, "did you mean 'optimizer.lr'"),
        ("lora_r: 8", 3, "did you mean 'lora.rank'"),
        ("sequence_len: 8", 3, "did you mean 'data.max_length'"),
        ("lora:\n  modules_to_save: [head]", 4, "did you mean 'lm_head'"),
        ("lora:\n  modules_to_save: [layers]", 4, "no layer to adapt"),
        ("lora:\n  rank_pattern: {proj: 2}", 4, "matches the end of no adapted layer"),
        ("lora:\n  alpha_pattern: {'(': 2}", 4, "not a regular expression"),
        ("lora:\n  dora: true\n  target_modules: [lm_head]", 3, "DoRA is only supported"),
        ("a: " + "[" * 5000, 3, "levels"),
        (
            "a: &a0 [x]\n" + "".join(f"a{i + 1}: &a{i + 1} [{f'*a{i},' * 9}]\n" for i in range(20)),
            None,
            "100,000 values",
        ),
        ("#" * 2_000_000, None, "too many for a recipe"),
        ("task: {name: ppo}", 3, "task.name should be 'sft', 'dpo'"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_wrong_recipe(entrenar, recipe, tiny, text, line, cause):
    job = recipe()
    job.write_text(f"model: {tiny}\ndata: {{train: rows.jsonl}}\n{text}\n")
    error = entrenar.refusal("train", job)
    assert (error["file"], error["line"]) == (str(job), line)
    assert cause in error["message"]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--set", "lora.rnak=4"], "--set lora.rnak=4: unknown key"),
        (["--set", "lora.rank"], "expected key.path=value"),
        (["--set", "data.max_length=257"], "context of 256"),
        (["--set", "data.train=absent.jsonl"], "No such file"),
        (["--set", "model=./absent"], "no such folder"),
        (["--batch-size", "0"], "--batch-size: training.batch_size"),
        (["--lr", "quick"], "--lr"),
        (["--set", "model=~nobody-at-all/m"], "no such folder"),
        (["--set", "data.train=~nobody-at-all/m"], "No such file"),
        (["--set", "training.max_steps=3", "--epochs", "2"], "give either"),
        (["--frobnicate"], "--frobnicate"),
        (["-o", "rows.jsonl/run"], "is a file"),
    ],
)
def test_a_wrong_flag(entrenar, recipe, arguments, cause):
    assert cause in entrenar.refusal("train", recipe(), *arguments)["message"]


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.fixture
def model(tiny, tmp_path):
    return shutil.copytree(tiny, tmp_path / "model")


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"model_type": "mamba"}, "'mamba' is not supported"),
        ({"attention_bias": True}, "q_proj.bias is missing"),
        ({"model_type": "own", "auto_map": {"AutoModel": "own.Model"}}, "own code is never run"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"model_type": "qwen3"}, "architectures"),
        ({"max_position_embeddings": 2**33}, "can be at most"),
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, "'dynamic'"),
        ({"quantization_config": {"bits": 4}}, "quantized"),
        ({"hidden_size": "32"}, "hidden_size must be"),
        ({"num_hidden_layers": 3}, "model.layers.2.input_layernorm.weight is missing"),
        ({"num_hidden_layers": 1}, "would not be used"),
        ({"intermediate_size": 64}, "has the shape [56, 32]; expected [64, 32]"),
    ],
)
def test_a_model_that_would_be_mistrained(entrenar, recipe, model, changes, cause):
    edit_json(model / "config.json", **changes)
    error = entrenar.refusal("train", recipe(model=str(model)))
    assert cause in error["message"]
    assert error["file"].startswith(str(model))
    assert not Path("runs").exists()


def test_damaged_and_pickled_weights(entrenar, recipe, model):
    job, weights = recipe(model=str(model)), model / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-9])
    assert entrenar.refusal("train", job)["file"] == str(weights)
    weights.rename(model / "pytorch_model.bin")
    assert "pickles" in entrenar.refusal("train", job)["message"]
    (model / "model.safetensors.index.json").write_text('{"weight_map": {"a": "../b"}}')
    assert "not a file in this folder" in entrenar.refusal("train", job)["message"]


@pytest.mark.parametrize(
    "changes",
    [
        {"lora_bias": True},
        {"ensure_weight_tying": True},
        {"layer_replication": [[0, 1]]},
        {"alpha_pattern": {"q_proj": "big"}},
        {"target_modules": ["q_proj"]},
        {"init_lora_weights": "pissa"},
        {"peft_type": "IA3"},
    ],
)
def test_a_peft_option_that_would_be_lost(entrenar, tiny_adapter, tmp_path, changes):
    adapter = shutil.copytree(tiny_adapter, tmp_path / "adapter")
    edit_json(adapter / "adapter_config.json", **changes)
    assert next(iter(changes)) in entrenar.refusal("merge", adapter, "-o", "merged")["message"]


def test_an_adapter_that_does_not_fit(entrenar, recipe, tiny_adapter, tmp_path):
    job = recipe(lora={"init_from": str(tiny_adapter), "rank": 8})
    assert "lora.rank differs" in entrenar.refusal("validate", job)["message"]
    wider = models.save_model(tmp_path / "wider", hidden_size=48)
    assert (
        "has the shape"
        in entrenar.refusal("merge", tiny_adapter, "--base", wider, "-o", "m")["message"]
    )
    deeper = models.save_model(tmp_path / "deeper", num_hidden_layers=3)
    entrenar.json("train", recipe())
    error = entrenar.refusal("merge", "runs/job", "--base", deeper, "-o", "m")
    assert "no weights for model.layers.2" in error["message"]
    assert (
        "lora.init_from" in entrenar.refusal("validate", recipe(model=str(tiny_adapter)))["message"]
    )


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["generate", "MODEL"], "give either"),
        (["generate", "MODEL", "hi", "--seed", "1"], "no effect"),
        (["generate", "MODEL", "hi", "--raw", "--system", "x"], "no effect"),
        (["generate", "MODEL", "red " * 300], "this model takes 1 to 255"),
        (
            ["generate", "MODEL", "--data", "rows.jsonl", "-o", "rows.jsonl", "--overwrite"],
            "destroy",
        ),
        (["plan", "job.yaml", "--memory", "24 gallons"], "--memory should be"),
        (["validate", "job.yaml", "--set", "device=banana"], "unknown device"),
        (["eval", "MODEL", "--data", "rows.jsonl", "--limit", "1"], "no effect"),
        (
            ["eval", "MODEL", "--data", "rows.jsonl", "--generate", "--extract", "a"],
            "needs a group",
        ),
        (
            ["eval", "MODEL", "--data", "rows.jsonl", "--generate", "--extract", "(9)"],
            "finds nothing",
        ),
        (["merge", "MODEL", "-o", "out"], "whole model"),
    ],
)
def test_a_wrong_call(entrenar, recipe, tiny, arguments, cause):
    recipe()
    assert cause in entrenar.refusal(*(tiny if x == "MODEL" else x for x in arguments))["message"]


def test_a_loss_that_is_not_finite_fails_the_run(entrenar, recipe, model):
    weights = load_file(model / "model.safetensors")
    weights["model.norm.weight"][0] = np.nan
    save_file(weights, model / "model.safetensors")
    assert "at step 1" in entrenar.refusal("train", recipe(model=str(model)), status=1)["message"]
    assert json.loads(Path("runs/job/summary.json").read_text())["status"] == "failed"
    assert "did not finish" in entrenar.refusal("generate", "runs/job", "red")["message"]
    assert "damaged" in entrenar.refusal("eval", model, "--data", "rows.jsonl", status=1)["message"]


def test_answers_never_replace_a_file_of_the_model(entrenar, recipe, model):
    recipe()
    answering = ("generate", model, "--data", "rows.jsonl", "--overwrite", "-o")
    for name in ("config.json", "model.safetensors"):
        assert "destroy" in entrenar.refusal(*answering, model / name)["message"]


@pytest.mark.parametrize(
    ("sections", "warning"),
    [
        ({"training": {"epochs": 2, "max_steps": 3}}, "training.epochs has no effect"),
        ({"optimizer": {"warmup_ratio": 0.5, "warmup_steps": 1}}, "warmup_ratio has no effect"),
        ({"optimizer": {"warmup_steps": 2}}, "ends within its warm-up"),
    ],
)
def test_a_key_that_another_overrules_is_warned_of(entrenar, recipe, sections, warning):
    assert_succeeds_without("warning", entrenar("validate", recipe(task={"name": "sft"})))
    assert warning in entrenar("validate", recipe(**sections)).err
