"""Every kind of adapter, and full fine-tuning, against PEFT and transformers."""

import json
import shutil
import warnings
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from peft import AutoPeftModelForCausalLM, LoraConfig, get_peft_model
from peft.optimizers import create_loraplus_optimizer
from safetensors.numpy import load_file, save_file

from engine.data.examples import Example
from engine.ops.noise import keyed_dropout
from engine.runtime.devices import open_device
from engine.train.executor import dropout_keys
from tests.support import families, models, peers
from tests.support.cuda import on_cpu_and_cuda
from tests.support.parity import (
    SGD,
    adapter_weights,
    assert_agree,
    minus,
    our_logits,
    their_logits,
    worst,
)
from tests.support.programs import relative_error, run
from tests.support.rows import turns
from tests.support.runs import assert_succeeds_without

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::UserWarning")]

IDS = [0, *np.random.default_rng(0).integers(3, 320, 15).tolist()]
TIED = "qwen2"
# Each has a family, and options that PEFT and a recipe spell alike.
KINDS = {
    "dora": (TIED, {"dora": True}),
    "dora, transposed": ("gpt2", {"dora": True, "rslora": True}),
    "patterns": (
        "mistral",
        {"rank_pattern": {"q_proj": 2, r"1\.mlp\..*": 6}, "alpha_pattern": {"v_proj": 3}},
    ),
    "tables": ("mistral", {"target_modules": ["embed_tokens", "lm_head", "v_proj"]}),
    "tables, tied and scaled": ("gemma2", {"target_modules": ["embed_tokens", "lm_head"]}),
    "embeddings, tied": (TIED, {"target_modules": ["embed_tokens", "up_proj"]}),
    "saved tables": ("mistral", {"modules_to_save": ["embed_tokens", "lm_head"]}),
    "saved head, tied": ("gemma2", {"modules_to_save": ["lm_head", "norm"]}),
    "saved embeddings, tied": (TIED, {"modules_to_save": ["embed_tokens"]}),
    "saved layers": (
        TIED,
        {"target_modules": ["q_proj"], "modules_to_save": ["v_proj", "input_layernorm", "1.mlp"]},
    ),
    "saved layers, transposed": (
        "gpt2",
        {"target_modules": ["c_attn"], "modules_to_save": ["c_fc", "ln_f"]},
    ),
}


def for_peft(options):
    return {f"use_{key}" if key in ("dora", "rslora") else key: x for key, x in options.items()}


def assert_all_readers_agree(entrenar, run_folder, ids=IDS):
    """PEFT's logits are ours, and those of the merged model in transformers."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        peer = AutoPeftModelForCausalLM.from_pretrained(f"{run_folder}/adapter")
    assert not [x for x in caught if "keys" in str(x.message) or "Unexpected" in str(x.message)]
    expected = their_logits(peer, ids)
    assert relative_error(our_logits(run_folder, ids), expected) < 1e-5
    entrenar.json("merge", run_folder, "-o", "merged", "--overwrite")
    assert relative_error(their_logits(models.load("merged"), ids), expected) < 1e-5
    return peer


@on_cpu_and_cuda
@pytest.mark.parametrize("kind", KINDS)
def test_pefts_adapter_trains_on_as_in_peft(compare, entrenar, tmp_path, kind, device):
    family, options = KINDS[kind]
    model = families.save(tmp_path / "model", family)
    adapter = models.save_adapter(tmp_path / "start", model, **for_peft(options))
    rows = models.conversations(10)
    assert_agree(compare(model, adapter, *SGD[:2], rows, device=device, precision="fp32"), 1e-4)
    assert_all_readers_agree(entrenar, "run")


@pytest.mark.parametrize("kind", KINDS)
def test_a_new_one_starts_as_the_base_and_has_pefts_weights(entrenar, recipe, tmp_path, kind):
    (family, options), rows = KINDS[kind], models.conversations(8)
    # The row of a padding token starts at zero, so it would be given a new value as untrained.
    model = families.save(tmp_path / "model", family, pad_token_id=None)
    lora, training = {"rank": 4, **options}, {"epochs": 3}
    entrenar.json(
        "train", recipe(rows, model="model", lora=lora, training=training, optimizer={"lr": 0.01})
    )
    first = json.loads(Path("runs/job/metrics.jsonl").read_text().splitlines()[0])
    batch = models.padded_batch(transformers.AutoTokenizer.from_pretrained(model), rows)
    assert first["loss"] == pytest.approx(models.load(model)(**batch).loss.item(), abs=1e-5)

    config = LoraConfig(r=4, **{"target_modules": "all-linear"} | for_peft(options))
    expected = models.adapter_tensors(get_peft_model(models.load(model), config))
    shapes = [
        {k: x.shape for k, x in each.items()}
        for each in (adapter_weights("runs/job/adapter"), expected)
    ]
    assert shapes[0] == shapes[1]
    peer = assert_all_readers_agree(entrenar, "runs/job")
    assert peer(**batch).loss.item() < first["loss"] - 0.01
    entrenar.json("train", "runs/job/recipe.yaml", "-o", "again")
    assert worst(adapter_weights("again/adapter"), adapter_weights("runs/job/adapter")) == 0

    exporting = ("quantize", "runs/job", "-o", "merged.gguf", "--type", "f16")
    if family == "gemma2":
        assert "head of its own" in entrenar.refusal(*exporting)["message"]
    else:
        entrenar.json(*exporting)
        ids, found = peers.last_logits("merged.gguf", "red cat runs near the dog")
        assert relative_error(found, their_logits(peer, ids)[-1]) < 5e-3


@pytest.mark.parametrize("kind", ["dora", "tables, tied and scaled", "saved tables"])
def test_training_on_every_device(compare, tmp_path, device, kind):
    family, options = KINDS[kind]
    model = families.save(tmp_path / "model", family, num_hidden_layers=1)
    adapter, rows = (
        models.save_adapter(tmp_path / "start", model, **for_peft(options)),
        models.conversations(1) * 5,
    )
    assert_agree(compare(model, adapter, *SGD[:2], rows, device=device, precision="fp32"), 1e-4)


@pytest.mark.parametrize("policy", ["save_nothing", "binomial", "save_matmuls"])
def test_dora_and_saved_weights_with_recomputation(compare, tiny, tmp_path, policy):
    saved = ["embed_tokens", "input_layernorm", "k_proj"]
    adapter = models.save_adapter(tmp_path / "start", tiny, use_dora=True, modules_to_save=saved)
    errors = compare(tiny, adapter, *SGD[:2], models.conversations(5), checkpoint_policy=policy)
    assert_agree(errors, 1e-4)


@on_cpu_and_cuda
def test_dora_on_a_base_in_nf4(compare, tiny, tmp_path, device):
    dequantized = models.save_through_nf4(tmp_path / "dequantized", tiny)
    adapter = models.save_adapter(tmp_path / "start", dequantized, use_dora=True)
    ours = {"ours": {"path": str(tiny), "quantize": "nf4"}, "device": device, "precision": "fp32"}
    assert_agree(compare(dequantized, adapter, *SGD[:2], models.conversations(10), **ours), 1e-4)


def test_dora_in_bf16(compare, tmp_path):
    model = models.save_model(
        tmp_path / "model", torch.bfloat16, hidden_size=64, initializer_range=0.08
    )
    adapter = models.save_adapter(tmp_path / "start", model, r=8, use_dora=True)
    errors = compare(model, adapter, *SGD[:2], models.conversations(3) * 5, precision="bf16")
    assert errors["loss"] < 2e-2
    assert max(errors["gradient"], errors["change"]) < 5e-2


@pytest.mark.parametrize(
    "options",
    [{"use_dora": True}, {"target_modules": ["q_proj", "embed_tokens", "lm_head"]}],
    ids=str,
)
def test_dropout_with_our_masks_in_peft(entrenar, recipe, tiny, tmp_path, options):
    adapter, rows = (
        models.save_adapter(tmp_path / "start", tiny, lora_dropout=0.3, **options),
        models.conversations(3),
    )
    lora, optimizer = {"init_from": "start", "dropout": 0.3}, {"name": "sgd", "lr": 1024, "clip": 0}
    summary = entrenar.json(
        "train", recipe(rows, data={"shuffle": False}, lora=lora, optimizer=optimizer)
    )
    batch = models.padded_batch(transformers.AutoTokenizer.from_pretrained(tiny), rows)
    real = batch["attention_mask"].bool()
    lengths = [Example(np.zeros(n), None) for n in real.sum(1).tolist()]
    keys = np.concatenate(list(dropout_keys(lengths, seed=0, step=1).values()))

    def drop(site, module, inputs, output):
        ones = np.ones((len(keys), output.shape[-1]), np.float32)
        (mask,) = run(open_device("cpu"), lambda x, k: [keyed_dropout(x, k, 0.3, site)], ones, keys)
        return inputs[0] * torch.zeros_like(output).index_put((real,), torch.tensor(mask))

    peer = models.load(tiny, adapter, is_trainable=True).train()
    sites = [
        x
        for name, x in peer.named_modules()
        if name.endswith("dropout.default") and "embed" not in name
    ]
    for site, module in enumerate(sites):
        module.register_forward_hook(partial(drop, site))
    loss = peer(**batch).loss
    (1024 * loss).backward()
    assert summary["loss"] == pytest.approx(loss.item(), abs=1e-4)
    change = minus(adapter_weights(adapter), adapter_weights("runs/job/adapter"))
    assert worst(change, models.adapter_tensors(peer, lambda x: x.grad)) < 1e-4


def test_lora_plus(entrenar, recipe, tiny, tmp_path):
    adapter, rows = (
        models.save_adapter(tmp_path / "start", tiny, use_dora=True),
        models.conversations(8),
    )
    job = recipe(
        rows,
        lora={"init_from": "start", "lr_ratio": 8},
        optimizer={"lr": 1e-3, "schedule": "constant", "warmup_steps": 0, "clip": 0},
        training={"epochs": 3},
    )
    entrenar.json("train", job)
    peer = models.load(tiny, adapter, is_trainable=True)
    optimizer = create_loraplus_optimizer(peer, torch.optim.AdamW, lr=1e-3, loraplus_lr_ratio=8)
    for _ in range(3):
        peer(
            **models.padded_batch(transformers.AutoTokenizer.from_pretrained(tiny), rows)
        ).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    start = adapter_weights(adapter)
    ours, theirs = adapter_weights("runs/job/adapter"), models.adapter_tensors(peer)
    assert worst(minus(ours, start), minus(theirs, start)) < 1e-2


@pytest.mark.parametrize("family", ["llama, with biases", "gemma3, multimodal", "gpt2"])
def test_full_fine_tuning(entrenar, recipe, tmp_path, family):
    model, rows = families.save(tmp_path / "model", family), models.conversations(8)
    optimizer = {
        "name": "sgd",
        "lr": 0.05,
        "weight_decay": 0.1,
        "schedule": "constant",
        "warmup_steps": 0,
    }
    job = recipe(
        rows,
        model="model",
        lora=False,
        optimizer=optimizer,
        training={"epochs": 3, "micro_tokens": 90},
        export=["merged", "f16"],
    )
    entrenar.json("train", job)
    peer = models.load(model)
    start = models.adapter_tensors(peer)
    groups = [[x for x in peer.parameters() if (x.ndim > 1) == decays] for decays in (True, False)]
    theirs = torch.optim.SGD(
        [{"params": groups[0], "weight_decay": 0.1}, {"params": groups[1]}], lr=0.05
    )
    for _ in range(3):
        peer(
            **models.padded_batch(transformers.AutoTokenizer.from_pretrained(model), rows)
        ).loss.backward()
        torch.nn.utils.clip_grad_norm_(peer.parameters(), 1.0)
        theirs.step()
        theirs.zero_grad()
    ours, expected = (
        minus(models.adapter_tensors(x), start) for x in (models.load("runs/job/model"), peer)
    )
    for name, change in expected.items():
        assert np.linalg.norm(ours[name] - change) <= 1e-3 * np.linalg.norm(change) + 1e-6, name
    assert relative_error(our_logits("runs/job", IDS), their_logits(peer, IDS)) < 1e-4
    assert (
        relative_error(our_logits("runs/job/model-f16.gguf", IDS), their_logits(peer, IDS)) < 5e-3
    )

    assert (
        "destroy"
        in entrenar.refusal("train", job, "--set", "model=runs/job", "--overwrite")["message"]
    )
    entrenar.json("train", job, "--set", "model=runs/job", "-o", "further")
    entrenar.json("merge", "further", "--dtype", "bf16", "-o", "half")
    entrenar.json("train", job, "--overwrite", "--set", "lora.rank=2", "--set", "export=[]")
    assert sorted(x.name for x in Path("runs/job").glob("[am]*")) == ["adapter", "metrics.jsonl"]


def test_full_fine_tuning_on_every_device_in_bf16(entrenar, recipe, tiny, device):
    sections = {
        "lora": False,
        "optimizer": {"name": "sgd", "lr": 0.1},
        "training": {"max_steps": 1},
    }
    for name, where, precision in (("exact", "cpu", "fp32"), ("half", device, "bf16")):
        entrenar.json(
            "train",
            recipe(models.conversations(2), device=where, precision=precision, **sections),
            "-o",
            name,
        )
    start, exact, half = (
        load_file(Path(x, "model.safetensors")) for x in (tiny, "exact/model", "half/model")
    )
    assert worst(minus(half, start), minus(exact, start)) < 0.1


NEW = [f"<new{number}>" for number in range(30)]


@pytest.mark.parametrize("family", ["mistral", TIED])
@pytest.mark.parametrize("count", [2, 30], ids=["within the table", "beyond it"])
@pytest.mark.parametrize(
    "lora", [{}, {"modules_to_save": ["embed_tokens", "lm_head"]}, False], ids=str
)
def test_new_tokens_are_trained_and_saved(entrenar, recipe, tmp_path, family, count, lora):
    families.save(tmp_path / "model", family, pad_token_id=None)
    rows = [{"prompt": f"red {NEW[0]}", "completion": NEW[count - 1]}]
    model = {"path": "model", "add_tokens": NEW[:count]}
    job = recipe(
        rows,
        model=model,
        lora=lora,
        optimizer={"lr": 0.02},
        training={"epochs": 40},
        export=["f16"],
    )
    entrenar.json("train", job)
    for name in ("runs/job", "runs/job/model-f16.gguf"):
        assert entrenar.json("generate", name, rows[0]["prompt"])["text"] == NEW[count - 1]
    folder = "runs/job/model" if lora is False else "runs/job/adapter"
    ids = transformers.AutoTokenizer.from_pretrained(folder)(
        f"red {NEW[0]}{NEW[count - 1]} cat"
    ).input_ids
    assert ids[-2] == ids[-3] + count - 1
    if lora is False:
        assert (
            relative_error(our_logits(folder, ids), their_logits(models.load(folder), ids)) < 1e-5
        )
    else:
        assert_all_readers_agree(entrenar, "runs/job", ids)
        more = ["--set", "lora.init_from=runs/job", "--epochs", 1, "--lr", 1e-4, "-o", "more"]
        entrenar.json("train", job, *more)
        assert_all_readers_agree(entrenar, "more", ids)
    assert peers.token_ids("runs/job/model-f16.gguf", f"<s>red {NEW[0]}{NEW[count - 1]} cat") == ids


def test_a_new_token_starts_as_the_mean_of_its_pieces(entrenar, recipe, tmp_path):
    model = models.save_model(tmp_path / "model", torch.bfloat16, vocab_size=322)
    token = "<a long token that the data never uses>"
    job = recipe(model={"path": "model", "add_tokens": [token]}, training={"max_steps": 1})
    entrenar.json("train", job, "--set", "optimizer.weight_decay=0")
    ids = transformers.AutoTokenizer.from_pretrained(model).encode(token, add_special_tokens=False)
    expected = models.load(model).get_input_embeddings().weight[ids].float().mean(0).detach()
    weights = adapter_weights("runs/job/adapter")
    (row,) = (x for name, x in weights.items() if "embed_tokens" in name and len(x) == 1)
    assert relative_error(row[0], expected) < 1e-6


@pytest.mark.parametrize("family", ["mistral", TIED])
def test_pefts_trainable_tokens_train_on_as_in_peft(compare, entrenar, tmp_path, family):
    model = families.save(tmp_path / "model", family, pad_token_id=None)
    tokens = {"embed_tokens": [1, 2]} | ({} if family == TIED else {"lm_head": [2, 9]})
    adapter = models.save_adapter(tmp_path / "start", model, trainable_token_indices=tokens)
    assert_agree(compare(model, adapter, *SGD[:2], models.conversations(10)), 1e-4)
    assert_all_readers_agree(entrenar, "run")


@pytest.mark.parametrize("size", [322, 340])
def test_an_adapter_whose_base_peft_resized(entrenar, tiny, size):
    base = models.load(tiny)
    base.resize_token_embeddings(size)
    peer = get_peft_model(base, LoraConfig(target_modules=["q_proj"], init_lora_weights=False))
    peer.save_pretrained("adapter")
    entrenar.json("merge", "adapter", "-o", "merged")
    ids = [*IDS, size - 1, 5]
    for found in (our_logits("adapter", ids), their_logits(models.load("merged"), ids)):
        assert relative_error(found, their_logits(peer, ids)) < 1e-5


def test_an_adapter_on_the_tables_as_a_gguf_lora(entrenar, tmp_path):
    model = families.save(tmp_path / "model", "mistral")
    adapter = models.save_adapter(tmp_path / "adapter", model, **KINDS["tables"][1])
    entrenar.json("quantize", model, "-o", "base.gguf", "--type", "f16")
    entrenar.json("quantize", adapter, "-o", "lora.gguf", "--adapter-only")
    ids, found = peers.last_logits("base.gguf", "red cat runs", "--lora", "lora.gguf")
    expected = their_logits(models.load(model, adapter), ids)
    assert relative_error(found, expected[-1]) < 5e-3
    assert relative_error(our_logits("lora.gguf", ids), expected) < 5e-3


@pytest.mark.parametrize(
    ("kind", "cause"),
    [
        ("dora", "DoRA"),
        ("saved tables", "modules_to_save"),
        ("embeddings, tied", "tied embeddings"),
    ],
)
def test_what_a_gguf_lora_cannot_hold(entrenar, tmp_path, kind, cause):
    family, options = KINDS[kind]
    models.save_adapter(
        tmp_path / "adapter", families.save(tmp_path / "model", family), **for_peft(options)
    )
    assert (
        cause
        in entrenar.refusal("quantize", "adapter", "-o", "a.gguf", "--adapter-only")["message"]
    )


@pytest.mark.parametrize("damage", ["shrunk", "twin"])
def test_tokens_that_the_base_never_trained(entrenar, recipe, tmp_path, damage):
    file = models.save_model(tmp_path / "model") / "model.safetensors"
    assert_succeeds_without("warning", entrenar("validate", recipe(model="model")))
    weights = load_file(file)
    table = weights["model.embed_tokens.weight"]
    table[1] = 1e-6 * table[1] if damage == "shrunk" else table[327] + 0.01 * table[1]
    save_file(weights, file)
    outcome = entrenar("train", recipe(model="model", training={"max_steps": 2}))
    assert "never to have trained (<|im_start|>)" in outcome.err
    assert "warning" not in outcome.err
    rows = load_file("runs/job/adapter/adapter_model.safetensors")
    (row,) = rows["base_model.model.model.embed_tokens.token_adapter.trainable_tokens_delta"]
    assert np.linalg.norm(row) > 0.1 * np.linalg.norm(table[5])
    assert_all_readers_agree(entrenar, "runs/job", [1, *IDS])
    as_it_is = recipe(model={"path": "model", "chat_setup": "none"})
    assert "warning: the data uses 1 token" in entrenar("validate", as_it_is).err
    job = recipe(model="model", lora={"modules_to_save": ["embed_tokens", "lm_head"]})
    assert_succeeds_without("warning", entrenar("validate", job))


@pytest.mark.parametrize("is_predicted", [True, False])
def test_an_untied_head_keeps_only_the_rows_that_it_trained(entrenar, recipe, is_predicted):
    file = families.save(Path("model"), "mistral") / "model.safetensors"  # EOS pads, and is zero
    weights = load_file(file)
    head = weights["lm_head.weight"]
    head[2] *= 1 if is_predicted else 1e-6
    save_file(weights, file)
    entrenar.json("train", recipe(model="model", optimizer={"lr": 1e-9}))
    rows = load_file("runs/job/adapter/adapter_model.safetensors")
    ((embedding,), (output,)) = (
        rows[f"base_model.model.{table}.token_adapter.trainable_tokens_delta"]
        for table in ("model.embed_tokens", "lm_head")
    )
    assert min(map(np.linalg.norm, (embedding, output))) > 0.1 * np.linalg.norm(head[5])
    assert np.allclose(output, head[2], atol=1e-6) == is_predicted


def test_an_untrained_padding_token_stays_untrained_and_is_warned_of(entrenar, recipe, tmp_path):
    families.save(tmp_path / "model", "mistral")  # transformers starts that row at zero
    assert "is the pad_token_id" in entrenar("validate", recipe(model="model", lora=False)).err


@pytest.mark.parametrize("family", ["mistral", TIED])
@pytest.mark.parametrize(
    "saved", [["embed_tokens", "lm_head"], ["embed_tokens"], ["lm_head"]], ids=str
)
def test_pefts_usual_way_of_adding_tokens(entrenar, tmp_path, family, saved):
    base = models.load(families.save(tmp_path / "model", family))
    base.resize_token_embeddings(340, mean_resizing=False)
    peer = get_peft_model(base, LoraConfig(target_modules=["q_proj"], modules_to_save=saved))
    for weight in (x for x in peer.parameters() if x.requires_grad):
        weight.data += 0.05 * torch.randn_like(weight)
    peer.save_pretrained("adapter")
    entrenar.json("merge", "adapter", "-o", "merged")
    ids = [*IDS, 339, 5]
    for found in (our_logits("adapter", ids), their_logits(models.load("merged"), ids)):
        assert relative_error(found, their_logits(peer, ids)) < 1e-5


def test_multimodal_adapters_in_both_directions(entrenar, recipe, tmp_path):
    model = families.save(tmp_path / "model", "gemma3, multimodal")
    file = (
        models.save_adapter(tmp_path / "start", model, target_modules=["q_proj"])
        / "adapter_model.safetensors"
    )
    assert "a vision or audio tower" in entrenar.refusal("merge", "start", "-o", "m")["message"]
    weights = {
        k: 0 * x if "vision" in k and "lora_B" in k else x for k, x in load_file(file).items()
    }
    expected = their_logits(models.load(model, "start"), IDS)
    for prefix in ("model.language_model.", "language_model.model."):
        save_file({k.replace("model.language_model.", prefix): x for k, x in weights.items()}, file)
        assert relative_error(our_logits("start", IDS), expected) < 1e-5
    entrenar.json(
        "train", recipe(model="model", lora={"modules_to_save": ["q_proj", "layers.0.mlp"]})
    )
    assert_all_readers_agree(entrenar, "runs/job")


def test_an_adapter_whose_base_was_replaced(entrenar, recipe, tmp_path):
    models.save_model(tmp_path / "model")
    entrenar.json("train", recipe(model="model"))
    models.save_model(tmp_path / "model", initializer_range=0.1)
    call = ("eval", "runs/job", "--data", "rows.jsonl")
    assert "has changed since it was trained" in entrenar.refusal(*call)["message"]
    entrenar.json(*call, "--base", "model")
    assert (
        "has changed"
        in entrenar("validate", recipe(model="model", lora={"init_from": "runs/job"})).err
    )


def test_the_model_cards_code_loads_it_and_stops(entrenar, recipe, tmp_path):
    models.save_model(tmp_path / "model", vocab_size=309)
    Path("t.jinja").write_text(models.CHATML.replace("<|im_end|>", "<|eot|>"))
    entrenar.json(
        "train",
        recipe(
            model={"path": "model", "add_tokens": ["<|eot|>"]}, data={"chat_template": "t.jinja"}
        ),
    )
    peer = models.load_by_its_card("runs/job/adapter")
    assert peer.generation_config.eos_token_id == [309, 2]
    ids = [x % 310 for x in (*IDS, 309, 5)]
    assert relative_error(our_logits("runs/job", ids), their_logits(peer, ids)) < 1e-5


def test_tokens_and_a_template_outside_tokenizer_json(entrenar, examples, tiny, tiny_adapter):
    adapter, template = shutil.copytree(tiny_adapter, Path("adapter")), "<tool>" + models.CHATML
    settings = json.loads((tiny / "tokenizer_config.json").read_text())
    settings |= {
        "added_tokens_decoder": {"309": {"content": "<tool>", "special": True}},
        "chat_template": template,
    }
    (adapter / "tokenizer_config.json").write_text(json.dumps(settings))
    entrenar.json("merge", adapter, "-o", "merged")
    merged = transformers.AutoTokenizer.from_pretrained("merged")
    assert (merged.chat_template, merged("<tool>").input_ids[-1]) == (template, 309)

    shutil.copy(tiny / "tokenizer.json", "merged")
    row = turns("red", "<new>")
    (example,) = examples([row], model={"path": "merged", "add_tokens": ["<new>"]})
    merged = transformers.AutoTokenizer.from_pretrained("merged")
    merged.add_tokens(["<new>"])
    assert example["input_ids"] == merged.apply_chat_template(row["messages"])["input_ids"]
