"""What quantize measures and guards, NF4 folders, the recipe's export, and inspect."""

import json
import math
import shutil
from pathlib import Path
from unittest import mock

import gguf
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from engine.data.formats.row_formats import DatasetKind
from engine.formats import weights as streaming
from engine.graph import dtypes
from engine.models.pretrained import PretrainedModel
from engine.quantize import imatrix
from entrenar.data_reader import DataReader
from tests.support import models


@pytest.fixture
def rows(tmp_path):
    return models.write_rows(tmp_path / "val.jsonl", models.conversations(40, seed=1))


def with_gguf_weights(model, path):
    """transformers' model, with the values that the gguf package decodes."""
    peer = models.load(model)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, peer.config.num_hidden_layers)
    stored = {x.name: gguf.dequantize(x.data, x.tensor_type) for x in gguf.GGUFReader(path).tensors}
    for name, weight in peer.named_parameters():
        values = torch.tensor(stored[names.get_name(name, try_suffixes=[".weight"])])
        if "q_proj" in name or "k_proj" in name:
            values = values.reshape(-1, peer.config.head_dim // 2, 2, values.shape[1]).transpose(
                1, 2
            )
        weight.data = values.reshape(weight.shape)
    return peer


def test_the_damage_is_what_pytorch_measures(entrenar, tiny, tiny_adapter, rows, device):
    flags = ["--eval", rows, "--device", device, "--precision", "fp32"]
    result = entrenar.json("quantize", tiny_adapter, "-o", "q.gguf", "--type", "q4_0", *flags)
    batch = models.padded_batch(
        transformers.AutoTokenizer.from_pretrained(tiny), models.conversations(40, seed=1)
    )
    source, shipped = (
        x(**batch) for x in (models.load(tiny, tiny_adapter), with_gguf_weights(tiny, "q.gguf"))
    )
    trained = batch["labels"][:, 1:] != -100
    p, q = (x.logits[:, :-1][trained].log_softmax(-1) for x in (source, shipped))
    expected = {
        "kl": (p.exp() * (p - q)).sum(-1).mean().item(),
        "top1_agreement": (p.argmax(-1) == q.argmax(-1)).float().mean().item(),
        "perplexity": shipped.loss.exp().item(),
        "source_perplexity": source.loss.exp().item(),
        "tokens": trained.sum().item(),
    }
    assert {key: result[key] for key in expected} == pytest.approx(expected, rel=1e-3)
    again = entrenar.json("eval", "q.gguf", "--data", *flags[1:])
    assert again["perplexity"] == pytest.approx(expected["perplexity"], rel=1e-3)


def test_max_kl_decides_the_status(entrenar, tiny, rows):
    command = ["quantize", tiny, "-o", "q.gguf", "--eval", rows, "--overwrite", "--max-kl"]
    kl = entrenar.json(*command, 10)["kl"]
    outcome = entrenar(*command, kl / 2, "--json")
    result = json.loads(outcome.out)
    assert outcome.status == 3
    assert result["gates"] == {"kl": {"value": kl, "min": None, "max": kl / 2, "passed": False}}
    assert "gate failed" in result["error"]["message"]
    assert "KL divergence" in entrenar(*command, 0).out


@pytest.fixture(scope="module")
def uneven(tmp_path_factory):
    """As in real models, a few features of each norm's output are far larger than the rest."""
    folder = tmp_path_factory.mktemp("uneven")
    models.save_model(folder, hidden_size=256, intermediate_size=256, initializer_range=0.04)
    weights = load_file(folder / "model.safetensors")
    for name in filter(lambda name: "layernorm" in name, weights):
        weights[name] *= torch.where(torch.rand(256) < 0.05, 4, 0.4)
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return folder


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["q4_k_m", "q4_0", "nf4"])
def test_calibrating_lowers_the_kl_on_other_rows(entrenar, uneven, rows, kind):
    other = models.write_rows(Path("other.jsonl"), models.conversations(20, seed=2))
    command = ["quantize", uneven, "-o", "out", "--type", kind, "--eval", rows, "--overwrite"]
    assert entrenar.json(*command, "--calibrate", other)["kl"] < 0.9 * entrenar.json(*command)["kl"]


def test_the_statistics_are_those_of_pytorchs_activations(tiny, backend, rows):
    model, peer, expected = PretrainedModel.open(str(tiny)), models.load(tiny), {}
    reader = DataReader(model.example_tokenizer())
    examples = reader.dataset(rows, DatasetKind.EVALUATION).examples[:7]
    for name, layer in peer.model.named_modules(prefix="model"):
        if name.endswith("_proj"):
            seen = expected[f"{name}.weight"] = []
            layer.register_forward_pre_hook(lambda _, x, seen=seen: seen.append(x[0][0].detach()))
    for example in examples:
        peer(torch.tensor(example.ids)[None])
    found = imatrix.importance_matrix(model.load(backend, dtypes.float32), examples, backend, int)
    assert found.keys() == expected.keys()
    for name, inputs in expected.items():
        squares = torch.cat(inputs).square().sum(0, keepdim=True)
        assert found[name] == pytest.approx(
            (squares / squares.mean()).numpy(), abs=0.011, rel=0.011
        )


@pytest.mark.parametrize("tie", [False, True])
def test_transformers_loads_nf4_as_bitsandbytes_would_make_it(
    entrenar, tmp_path, monkeypatch, device, tie
):
    monkeypatch.setattr(streaming, "CHUNK_SIZE", 5000)
    options = {"hidden_size": 64, "intermediate_size": 320, "tie_word_embeddings": tie}
    base = models.save_model(tmp_path / "base", shard="100KB", **options)
    adapter = models.save_adapter(tmp_path / "adapter", base)
    result = entrenar.json("quantize", adapter, "-o", "nf4", "--type", "nf4", "--device", device)
    loaded, report = transformers.AutoModelForCausalLM.from_pretrained(
        "nf4", device_map="cpu", output_loading_info=True
    )
    assert not any(report.values())
    assert loaded.is_loaded_in_4bit
    found, errors = loaded.dequantize(torch.float32).state_dict(), []
    for name, weight in models.load(base, adapter).merge_and_unload().state_dict().items():
        expected = models.through_nf4(weight) if "_proj" in name else weight
        assert (found[name] - expected).norm() <= 2e-3 * expected.norm()  # a rare tie may differ
        errors.append(((found[name] - weight).norm() / weight.norm()).item())
    assert [x["error"] for x in result["worst_tensors"]] == pytest.approx(
        sorted(errors)[:-6:-1], rel=1e-3
    )
    assert entrenar.json("generate", "nf4", "red", "--max-new-tokens", 2)["text"]
    assert "quantized already" in entrenar.refusal("quantize", "nf4", "-o", "x.gguf")["message"]


def test_plain_text_is_cut_into_windows_that_predict_every_token(entrenar, recipe, tiny):
    text = " ".join(models.WORDS * 60)
    Path("book.txt").write_text(text)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny)
    ids = [*tokenizer(text).input_ids[1:], tokenizer.eos_token_id]
    job = recipe(data={"train": "book.txt", "max_length": 100})
    examples = entrenar.json("validate", job, "--show", 99)["examples"]
    assert [x for example in examples for x in example["labels"] if x != -100] == ids
    assert {x["input_ids"][0] for x in examples} == {tokenizer.bos_token_id}
    assert max(len(x["labels"]) for x in examples) == 100
    assert entrenar.json("quantize", tiny, "-o", "q.gguf", "--eval", "book.txt")["tokens"] == len(
        ids
    )

    (example,) = entrenar.json("validate", recipe([{"text": "red cat"}]), "--show", 1)["examples"]
    assert example["labels"] == [-100, *tokenizer("red cat<|im_end|>").input_ids[1:]]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("MODEL --max-kl 1", "without --eval"),
        ("MODEL --eval val.jsonl --max-kl nan", "--max-kl"),
        ("MODEL --precision fp32", "without --eval or --calibrate"),
        ("MODEL --type f16 --calibrate val.jsonl", "no effect on f16"),
        ("MODEL --type q3_k", "q3_k"),
        ("MODEL --adapter-only", "needs an adapter"),
        ("MODEL --base MODEL", "needs an adapter"),
        ("ADAPTER --base ADAPTER", "must be a whole model"),
        ("ADAPTER --adapter-only --type q4_0", "f16, bf16, q8_0"),
        ("MODEL --type nf4", "not a GGUF file"),
        ("MODEL --eval missing.txt", "cannot be read"),
        ("MODEL -o MODEL/config.json --overwrite", "destroy the input"),
        ("MODEL -o val.jsonl --eval val.jsonl --overwrite", "destroy the input"),
        ("ADAPTER -o MODEL --type nf4 --overwrite", "destroy the input"),
        ("MODEL -o val.jsonl", "--overwrite"),
        ("MODEL -o mine.gguf", "--overwrite"),
        ("MODEL -o .", "is a folder"),
    ],
)
@pytest.mark.usefixtures("rows")
def test_a_wrong_call_is_refused_and_writes_nothing(entrenar, tiny, tiny_adapter, arguments, cause):
    Path("mine.Modelfile").touch()
    words = arguments.replace("MODEL", str(tiny)).replace("ADAPTER", str(tiny_adapter)).split()
    assert cause in entrenar.refusal("quantize", "-o", "q.gguf", *words)["message"]
    assert sorted(path.name for path in Path().iterdir()) == ["mine.Modelfile", "val.jsonl"]


@pytest.mark.parametrize("kind", ["f16", "q4_0", "nf4"])
def test_a_damaged_input_leaves_the_old_output(entrenar, tiny, kind):
    model, command = (
        Path(shutil.copytree(tiny, "model")),
        ["quantize", "model", "-o", "out", "--type", kind, "--overwrite"],
    )
    entrenar.json(*command)
    before = {
        path: path.read_bytes()
        for path in Path().rglob("*")
        if path.is_file() and path.parts[0] != "model"
    }
    file, name = model / "model.safetensors", "model.layers.1.mlp.up_proj.weight"
    weights = load_file(file)
    for value, cause in [(math.nan, "not finite"), *[(1e9, "too large")] * (kind != "nf4")]:
        weights[name][2, 2] = value
        save_file(weights, file)
        assert cause in entrenar.refusal(*command)["message"]
    file.write_bytes(file.read_bytes()[:-10])
    assert "not a readable safetensors" in entrenar.refusal(*command)["message"]
    file.unlink()
    for shard in ("../model.safetensors", "/etc/passwd", ".."):
        (model / "model.safetensors.index.json").write_text(
            json.dumps({"weight_map": {name: shard}})
        )
        assert "not a file in this folder" in entrenar.refusal(*command)["message"]
    assert before == {
        path: path.read_bytes()
        for path in Path().rglob("*")
        if path.is_file() and path.parts[0] != "model"
    }


@pytest.mark.slow
def test_a_recipe_exports_and_a_new_run_replaces_its_exports(entrenar, recipe, rows):
    exports = ["merged", "nf4", {"type": "q8_0", "max_kl": 0.5, "calibrate": True}]
    job = recipe(data={"val": str(rows)}, export=exports, optimizer={"lr": 0.01})
    summary = entrenar.json("train", job)
    assert summary == json.loads(Path("runs/job/summary.json").read_text())
    assert summary["gates"]["q8_0.kl"]["passed"]
    for name, within in [("model", 1e-4), ("model-q8_0.gguf", 0.02), ("model-nf4", 0.2)]:
        loss = entrenar.json("eval", f"runs/job/{name}", "--data", rows)["loss"]
        assert loss == pytest.approx(summary["eval_loss"], abs=within)
    assert entrenar.json("inspect", "runs/job")["exports"] == [
        "model",
        "model-nf4",
        "model-q8_0.Modelfile",
        "model-q8_0.gguf",
    ]
    entrenar.json("validate", "runs/job/recipe.yaml")

    outcome = entrenar(
        "train", job, "--overwrite", "--set", "export=[{type: q4_0, max_kl: 0}, f16]"
    )
    summary = json.loads(Path("runs/job/summary.json").read_text())
    assert (outcome.status, summary["status"], summary["gates"]["q4_0.kl"]["passed"]) == (
        3,
        "completed",
        False,
    )
    entrenar.json("train", job, "--resume", "--set", "export=[q4_0, f16]")
    assert sorted(x.name for x in Path("runs/job").glob("model*") if x.suffix != ".Modelfile") == [
        "model-f16.gguf",
        "model-q4_0.gguf",
    ]

    Path("runs/job/model-q8_0.gguf").write_text("mine")
    assert "no run wrote" in entrenar.refusal("train", job, "--overwrite")["message"]


@pytest.mark.parametrize(
    ("export", "cause"),
    [
        (["q3"], "should be one of merged, q4_k_m"),
        (["f16", "f16"], "twice"),
        ([{"type": "q8_0", "max_kl": 0.1}], "needs data.val"),
        ([{"type": "q8_0", "maxkl": 0.1}], "did you mean 'export.max_kl'"),
        ([{"type": "merged", "calibrate": True}], "no effect"),
    ],
)
def test_a_wrong_export_is_refused_before_training(entrenar, recipe, export, cause):
    error = entrenar.refusal("train", recipe(export=export))
    assert cause in error["message"]
    assert error["line"] >= 5


def test_inspect_describes_every_kind_of_file(entrenar, tiny, tiny_adapter):
    count = models.load(tiny).num_parameters()
    trainable = sum(
        x.numel() for x in load_file(tiny_adapter / "adapter_model.safetensors").values()
    )
    entrenar.json("quantize", tiny, "-o", "nf4", "--type", "nf4")
    written = entrenar.json("quantize", tiny, "-o", "q.gguf", "--type", "q8_0")
    entrenar.json("quantize", tiny_adapter, "-o", "lora.gguf", "--adapter-only")
    transformers.T5Config().save_pretrained(shutil.copytree(tiny, "t5"))
    model = {"kind": "model", "parameters": count, "layers": 2, "stop_tokens": ["<|im_end|>"]}
    adapter = {"kind": "adapter", "parameters": trainable, "rank": 4, "base": str(tiny)}
    for path, expected in {
        tiny: model | {"bits_per_weight": 32},
        "nf4": model | {"type": "nf4"},
        "q.gguf": model | {key: written[key] for key in ("type", "bytes", "bits_per_weight")},
        tiny_adapter: adapter | {"format": "safetensors", "alpha": 8},
        "lora.gguf": adapter | {"format": "gguf", "type": "f16"},
        "t5": {"architecture": "t5", "parameters": count},
    }.items():
        found = entrenar.json("inspect", path)
        assert {key: found[key] for key in expected} == expected
        assert ("unsupported" in found) == (path == "t5")
        assert f"{expected['parameters']:,}" in entrenar("inspect", path).out


@pytest.mark.slow
def test_a_run_that_stopped_while_exporting_can_be_replaced(entrenar, recipe, rows, monkeypatch):
    job = recipe(data={"val": str(rows)}, export=[{"type": "q8_0", "max_kl": 1}])
    with monkeypatch.context() as patch:
        patch.setattr(
            "engine.quantize.evaluation.measure", mock.Mock(side_effect=KeyboardInterrupt)
        )
        assert entrenar("train", job).status == 130
    assert entrenar.json("train", job, "--overwrite")["status"] == "completed"
    error = entrenar.refusal("quantize", "runs/job", "-o", "runs/job/recipe.yaml", "--overwrite")
    assert "would destroy the input" in error["message"]
