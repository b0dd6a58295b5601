"""Checkpoints and adapters as other tools save them, and bases that are not what they were."""

import dataclasses
import json
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from peft import LoraConfig, PeftModel
from safetensors.torch import load_file, save_file

from engine.formats import digests, peft_config
from engine.formats.huggingface import ModelFiles
from tests.support import families, models
from tests.support.parity import our_logits, their_logits
from tests.support.programs import relative_error

IDS = [5, 17, 40, 9, 250, 3]
EVAL = ("--data", "rows.jsonl", "--device", "cpu")


def edit_json(path, **changes):
    Path(path).write_text(json.dumps(json.loads(Path(path).read_text()) | changes))


def edit_tensors(path, change):
    save_file(change(load_file(path)), path, {"format": "pt"})


def change_last_value(path):
    tensors = load_file(path)
    tensors["model.layers.1.mlp.down_proj.weight"][-1, -1] += 1
    save_file(tensors, path, {"format": "pt"})


@pytest.fixture
def model(entrenar, tiny, tmp_path):
    return shutil.copytree(tiny, tmp_path / "model")


def assert_computes_as(entrenar, name, peer):
    expected = their_logits(peer, IDS)
    assert relative_error(our_logits(str(name), IDS), expected) < 1e-5
    entrenar.json("merge", name, "-o", "merged", "--overwrite", "--dtype", "fp32")
    assert relative_error(their_logits(models.load("merged"), IDS), expected) < 1e-5


def test_a_head_that_differs_is_not_tied(entrenar, model):
    edit_json(model / "config.json", tie_word_embeddings=True)
    assert_computes_as(entrenar, model, models.load(model))
    assert not entrenar.json("inspect", model)["tied_embeddings"]


def test_a_tied_table_stored_as_the_head(entrenar, tmp_path):
    model = models.save_model(tmp_path / "model", tie_word_embeddings=True)
    edit_tensors(
        model / "model.safetensors",
        lambda old: {k.replace("model.embed_tokens", "lm_head"): x for k, x in old.items()},
    )
    assert_computes_as(entrenar, model, models.load(model))


@pytest.mark.parametrize(("family", "bias"), [("qwen2", "lora_only"), ("gpt2", "all")])
def test_an_adapter_with_trained_biases(entrenar, recipe, tmp_path, family, bias):
    base = families.save(tmp_path / "base", family)
    targets = ["q_proj", "c_attn"]
    adapter = models.save_adapter(tmp_path / "start", base, bias=bias, target_modules=targets)
    assert_computes_as(entrenar, adapter, models.load(base, adapter))
    entrenar.json("train", recipe(model="base", lora={"init_from": "start"}))
    peer = models.load(base, "runs/job/adapter")
    assert_computes_as(entrenar, "runs/job", peer)
    before, after = (
        load_file(f"{x}/adapter_model.safetensors") for x in ("start", "runs/job/adapter")
    )
    assert (peer.peft_config["default"].bias, after.keys()) == (bias, before.keys())


def test_an_adapter_saved_as_a_state_dict(entrenar, tiny, tmp_path):
    options = {"use_dora": True, "modules_to_save": ["norm"], "bias": "all"}
    adapter = models.save_adapter(tmp_path / "adapter", tiny, **options)
    peer = models.load(tiny, adapter)
    trained = {k: x for k, x in peer.state_dict().items() if ".default" in k}
    save_file(trained, adapter / "adapter_model.safetensors")
    assert_computes_as(entrenar, adapter, peer)


def test_a_key_that_peft_does_not_know_gets_one_warning(entrenar, tiny_adapter):
    adapter = shutil.copytree(tiny_adapter, "adapter")
    edit_json("adapter/adapter_config.json", unsloth_training_method="lora")
    status, _, err = entrenar("merge", adapter, "-o", "merged")
    assert (status, err.count("PEFT has no option unsloth_training_method")) == (0, 1)
    known = {field.name for field in dataclasses.fields(LoraConfig)}
    assert known == peft_config.UNDERSTOOD | peft_config.UNSUPPORTED


def test_a_4_bit_checkpoint_with_layers_in_16_bits(entrenar, recipe, tmp_path):
    original = models.save_model(tmp_path / "original", hidden_size=64, intermediate_size=64)
    skipped = ["lm_head", "model.layers.1.mlp", r"model.layers.0.*.k_proj", "up_proj"]
    settings = transformers.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", llm_int8_skip_modules=skipped
    )
    peer = transformers.AutoModelForCausalLM.from_pretrained(
        original, quantization_config=settings, device_map="cpu"
    )
    peer.save_pretrained("saved")
    tokenizer, rows = models.save_tokenizer("saved"), models.conversations(6)
    peer = peer.dequantize(torch.float32)
    loss = peer(**models.padded_batch(tokenizer, rows)).loss.item()
    job = recipe(rows, model="saved", lora={"dora": True}, training={"max_steps": 1})
    assert entrenar.json("train", job, "--lr", 0.01)["loss"] == pytest.approx(loss, abs=1e-4)
    expected = their_logits(PeftModel.from_pretrained(peer, "runs/job/adapter"), IDS)
    assert relative_error(our_logits("runs/job", IDS), expected) < 1e-4


@pytest.mark.slow
@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda: change_last_value("model/model.safetensors"), "its weights"),
        (lambda: edit_json("model/config.json", rope_parameters={"rope_theta": 1e6}), "RoPE"),
        (lambda: edit_json("model/config.json", rms_norm_eps=0.01), "config.json"),
    ],
)
def test_a_base_that_has_changed(entrenar, recipe, model, change, cause):
    job = recipe(model="model")
    entrenar.json("train", job)
    entrenar("train", job, "-o", "stopped", "--set", "training.max_time=0.001s")
    change()
    assert cause in entrenar.refusal("eval", "runs/job", *EVAL)["message"]
    entrenar.json("eval", "runs/job", *EVAL, "--base", "model")
    again = ("validate", job, "--set", "lora.init_from=runs/job")
    assert cause in entrenar.refusal(*again)["message"]
    assert "have changed" in entrenar.refusal("train", job, "-o", "stopped", "--resume")["message"]


def test_a_base_that_is_only_saved_otherwise_is_the_same(entrenar, recipe, model):
    entrenar.json("train", recipe(model="model"))
    assert str(model) not in Path("runs/job/adapter/README.md").read_text()
    shutil.rmtree(model)
    models.save_model(model, shard="40KB", max_position_embeddings=512)
    families.as_in_transformers_4(model)
    entrenar.json("eval", "runs/job", *EVAL)


def test_an_adapter_of_format_1_is_checked_as_it_was(entrenar, recipe, model, tmp_path):
    entrenar.json("train", recipe(model="model"))
    noted = digests.first_rows_digest(ModelFiles.open(str(model)))
    edit_json("runs/job/adapter/entrenar.json", base_fingerprint=noted)
    entrenar.json("eval", "runs/job", *EVAL)
    models.save_model(model, initializer_range=0.1)
    assert "has changed" in entrenar.refusal("eval", "runs/job", *EVAL)["message"]


def test_a_files_digest_is_remembered_until_it_is_written(model, monkeypatch, data_cache):
    reads, read, files = [], digests._read_digests, ModelFiles.open(str(model))
    monkeypatch.setattr(digests, "_read_digests", lambda *x: reads.append(x) or read(*x))
    monkeypatch.setattr(digests, "cache_folder", lambda name: data_cache)
    monkeypatch.setattr(digests, "WORTH_REMEMBERING", 0)
    monkeypatch.setattr(digests, "CLOCK_TICK_SECONDS", 0)
    first = digests.weights_digest(files)
    assert (digests.weights_digest(files), len(reads)) == (first, 1)
    change_last_value(model / "model.safetensors")
    assert digests.weights_digest(files) != first


@pytest.mark.parametrize("shard", ["1GB", "40KB"])
def test_missing_weights_can_be_planned_for_but_are_not_valid(entrenar, recipe, tmp_path, shard):
    (missing := max(models.save_model(tmp_path / "m", shard=shard).glob("*.safetensors"))).unlink()
    job = recipe(model="m")
    for command in (["validate"], ["train", "--dry-run"]):
        assert f"it has no {missing.name}" in entrenar.refusal(*command, job)["message"]
    entrenar.json("plan", job)


@pytest.mark.parametrize("command", ["train", "plan", "validate", "eval"])
def test_absent_layers_are_refused_before_any_data_is_read(entrenar, recipe, model, command):
    edit_json(model / "config.json", num_hidden_layers=1000)
    job = recipe(model="model", data={"train": "absent.jsonl"})
    error = entrenar.refusal(command, *([model, *EVAL] if command == "eval" else [job]))
    assert "model.layers.2.input_layernorm.weight is missing" in error["message"]
