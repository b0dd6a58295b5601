"""What only mixtures of experts have. The tables of families test all that they share."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from engine.data.examples import Example
from engine.formats.gguf.container import GgufFile
from engine.graph import dtypes, tape
from engine.graph.graph import trace
from engine.graph.shapes import Spec
from engine.models.gguf.tensors import GgufLayout
from engine.models.loading import expert_stacks, stored_shapes
from engine.models.runnable import open_runnable
from engine.ops.autograd import gradients
from engine.ops.routing import Routing, TopKMask
from engine.passes.policies import NAMED_POLICIES
from engine.passes.recompute import Activations, recompute, recomputed_nodes
from engine.quantize import imatrix
from engine.runtime.devices import open_device
from tests.support import experts, families, models, peers, ranks, tasks
from tests.support.parity import (
    ADAMW,
    SGD,
    adapter_weights,
    assert_agree,
    minus,
    our_logits,
    their_logits,
    worst,
)
from tests.support.programs import relative_error
from tests.support.runs import assert_same, metrics
from tests.support.uneven import assert_alike

pytestmark = pytest.mark.slow

IDS = [0, *np.random.default_rng(0).integers(3, 320, 23).tolist()]
PROMPT = "red cat runs near the blue dog and sleeps under a green bird"
ONE_PLAIN_STEP = {"name": "sgd", "lr": 1024, "clip": 0, "warmup_steps": 0}
SHORT_RUN = {"batch_size": 4, "max_steps": 3}


@pytest.fixture
def qwen(tmp_path):
    return families.save(tmp_path / "model", "qwen3-moe")


def test_experts_that_get_no_token_are_left_as_they_are(compare, tmp_path, device):
    model = families.save(tmp_path / "model", "gpt-oss", num_hidden_layers=1)
    weights = load_file(model / experts.WEIGHTS)
    weights["model.layers.0.mlp.router.bias"][[0, 3]] = -100
    save_file(weights, model / experts.WEIGHTS, {"format": "pt"})
    adapter, rows = families.save_adapter(tmp_path / "start", model), models.conversations(1) * 5
    assert_agree(compare(model, adapter, *ADAMW[:2], rows, device=device, precision="fp32"), 1e-2)
    assert {(x["expert_load"], x["idle_experts"]) for x in metrics("run")} == {(2, 0.5)}


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("qwen3-moe", {"target_modules": "all-linear"}),  # with the router, and a doubled rank
        ("mixtral", {"target_modules": [], "target_parameters": ["experts.gate_up_proj"]}),
        (
            "gpt-oss",
            {"target_modules": ["v_proj"], "target_parameters": ["1.mlp.experts.down_proj"]},
        ),
        (
            "granite-moe",
            {"target_modules": ["q_proj"], "target_parameters": ["router.weight"]}
            | {"rank_pattern": {"router.weight": 2}, "use_rslora": True},
        ),
        ("gemma4-moe", {"target_modules": "all-linear"}),  # with the router, and no expert
        ("qwen3.5-moe", {"target_modules": ["down_proj"], "modules_to_save": ["gate"]}),
    ],
)
def test_adapters_pass_between_peft_and_us(compare, entrenar, tmp_path, name, options):
    model = families.save(tmp_path / "model", name)
    adapter = models.save_adapter(tmp_path / "start", model, **options)
    assert_agree(compare(model, adapter, *SGD[:2], models.conversations(5)), 2e-4)
    expected = their_logits(models.load_by_its_card("run/adapter"), IDS)
    assert relative_error(our_logits("run", IDS), expected) < 1e-5
    entrenar.json("merge", "run", "-o", "merged")
    assert relative_error(their_logits(models.load("merged"), IDS), expected) < 1e-5


def adapted_shapes(run="runs/job"):
    """Those of the first layer's A factors."""
    found = (
        re.fullmatch(r".*\.0\.(.*)\.lora_A.weight", x) for x in adapter_weights(f"{run}/adapter")
    )
    return {x[1]: adapter_weights(f"{run}/adapter")[x[0]].shape for x in found if x}


@pytest.mark.parametrize(
    ("lora", "expert_rank", "attention"),
    [
        ({"dropout": 0.1}, 8, "qkvo"),
        ({"rank": 4, "target_modules": ["q_proj", "gate_proj", "up_proj", "down_proj"]}, 4, "q"),
    ],
)
def test_attention_and_experts_are_adapted_and_the_router_is_not(
    entrenar, recipe, qwen, lora, expert_rank, attention
):
    outcome = entrenar("train", recipe(model="model", lora=lora, training=SHORT_RUN))
    assert f"experts adapted at rank {expert_rank}, routers frozen" in outcome.err
    shapes = adapted_shapes()
    assert shapes.pop("mlp.experts.base_layer") == (6 * expert_rank, 32)
    assert shapes.pop("mlp.experts") == (6 * expert_rank, 24)
    assert set(shapes) == {f"self_attn.{x}_proj" for x in attention}
    peer = models.load_by_its_card("runs/job/adapter")
    assert {x.scaling["default"] for x in peer.modules() if hasattr(x, "lora_A")} == {2}
    assert relative_error(our_logits("runs/job", IDS), their_logits(peer, IDS)) < 1e-5
    entrenar.json("train", "runs/job/recipe.yaml", "-o", "whole")
    assert_same(Path("runs/job"))


@pytest.mark.parametrize(
    ("lora", "ranks"),
    [
        ({"alpha_pattern": {"q_proj": 4}}, "8"),
        ({"alpha_pattern": {"down_proj": 4}}, "8"),
        ({"rank_pattern": {r"layers\.0\..*": 4}}, "4 and 8"),
    ],
)
def test_a_pattern_leaves_the_other_experts_their_share(entrenar, recipe, qwen, lora, ranks):
    line = f"experts adapted at rank {ranks}, routers frozen"
    file = recipe(model="model", lora=lora, training={"max_steps": 1})
    assert line in entrenar("train", file, "--dry-run").out
    assert line in entrenar("train", file).err
    assert line in entrenar("train", "runs/job/recipe.yaml", "-o", "again").err
    assert len(entrenar.json("inspect", "runs/job/adapter")["target_parameters"]) == 4
    assert entrenar.json("inspect", qwen)["experts"] == 6


@pytest.mark.parametrize("lora", [{}, False])
def test_an_embedding_model_keeps_the_names_of_the_experts_biases(entrenar, recipe, tmp_path, lora):
    families.save(tmp_path / "model", "gpt-oss")
    data = {"train": str(models.write_rows(Path("a.jsonl"), tasks.triplets(4)))}
    keys = {"task": "embed", "data": data, "lora": lora, "export": ["merged"] * (lora == {})}
    entrenar.json("train", recipe(model="model", **keys))
    folder = next(Path("runs/job").rglob("model.safetensors")).parent
    _, loading = transformers.AutoModel.from_pretrained(folder, output_loading_info=True)
    assert not loading["missing_keys"]


@pytest.mark.parametrize(
    ("name", "stray"),
    [("gemma4-moe", {"num_experts_per_tok": 1}), ("mixtral", {"moe_intermediate_size": 8})],
)
def test_another_family_s_keys_are_ignored_as_in_transformers(tmp_path, name, stray):
    folder = families.save(tmp_path / "model", name)
    experts.edit_config(folder, **stray)
    assert relative_error(our_logits(folder, IDS), their_logits(models.load(folder), IDS)) < 1e-4


def test_experts_of_mixed_types_are_widened(qwen):
    tensors = load_file(qwen / experts.WEIGHTS)
    for part, dtype in (("gate", torch.float16), ("up", torch.bfloat16)):
        name = f"model.layers.1.mlp.experts.0.{part}_proj.weight"
        tensors[name] = tensors[name].to(dtype)
    save_file(tensors, qwen / experts.WEIGHTS, {"format": "pt"})
    assert relative_error(our_logits(qwen, IDS), their_logits(models.load(qwen), IDS)) < 1e-5


@pytest.mark.parametrize("text", ["up_proj", "gate_proj"])
def test_a_merge_s_filter_cannot_split_the_experts(entrenar, qwen, text):
    weight = [{"filter": text, "value": 0.2}, {"value": 0.5}]
    pairs = (qwen, weight), (shutil.copytree(qwen, "other"), 0.5)
    sources = [{"model": str(x), "parameters": {"weight": y}} for x, y in pairs]
    Path("m.yaml").write_text(json.dumps({"merge_method": "linear", "models": sources}))
    assert "cannot tell them apart" in entrenar.refusal("merge", "m.yaml", "-o", "out")["message"]


def test_dropout_reaches_the_experts_however_rows_are_packed(entrenar, recipe, qwen):
    adapter = models.save_adapter(
        Path("start"), qwen, target_modules=[], target_parameters=families.EXPERTS
    )
    for run, dropout, tokens in (("none", 0, 999), ("packed", 0.5, 999), ("alone", 0.5, 1)):
        lora, training = {"init_from": str(adapter), "dropout": dropout}, {"micro_tokens": tokens}
        entrenar.json("train", recipe(model="model", lora=lora, training=training), "-o", run)
    none, packed, alone = (metrics(x)[0]["loss"] for x in ("none", "packed", "alone"))
    assert abs(packed - alone) < 1e-5 < 1e-3 < abs(packed - none)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"lora": {"dora": True}}, "DoRA cannot adapt experts"),
        ({"lora": {"dora": True, "target_modules": ["gate"]}}, "DoRA cannot adapt routers"),
        ({"lora": {"target_modules": ["up_proj"]}}, "name both or neither"),
        ({"lora": {"modules_to_save": ["experts"]}}, "experts cannot be among modules_to_save"),
        ({"export": [{"type": "nf4"}]}, "choose a GGUF type"),
    ],
)
def test_what_cannot_be_done_with_experts(entrenar, recipe, qwen, changes, cause):
    assert cause in entrenar.refusal("validate", recipe(model="model", **changes))["message"]


@pytest.mark.parametrize("training", [{}, {"micro_tokens": 1, "share_prefixes": False}], ids=str)
def test_the_balancing_loss_is_transformers_for_each_sequence(entrenar, recipe, tmp_path, training):
    name, rows = "qwen3-moe, with dense layers", [IDS, IDS[:9] + IDS[:4], IDS[5:12]]
    options = {"router_aux_loss_coef": 0.7, "mlp_only_layers": [], "num_experts_per_tok": 2}
    model = families.save(tmp_path / "model", name, **options)
    adapter = families.save_adapter(tmp_path / "start", model)
    peer, batches = (
        models.load(model, adapter, is_trainable=True),
        [torch.tensor([x]) for x in rows],
    )
    outputs = [peer(x, output_router_logits=True) for x in batches]
    aux = sum(x.aux_loss for x in outputs) / len(rows)
    logits, labels = (
        torch.cat([x.logits[0, :-1] for x in outputs]),
        torch.hstack([x[0, 1:] for x in batches]),
    )
    task = torch.nn.functional.cross_entropy(logits, labels)
    (1024 * (task + 0.7 * aux)).backward()

    data, sections = (
        [{"input_ids": x} for x in rows],
        {"optimizer": ONE_PLAIN_STEP, "training": training},
    )
    job = recipe(data, model="model", lora={"init_from": "start"}, **sections)
    entrenar.json("train", job)
    (step,) = metrics("runs/job")
    assert (step["computed_tokens"] < step["tokens"]) == (not training)
    assert (step["loss"], step["aux_loss"]) == pytest.approx(
        ((task + 0.7 * aux).item(), aux.item()), 1e-5
    )
    change = minus(adapter_weights(adapter), adapter_weights("runs/job/adapter"))
    assert worst(change, models.adapter_tensors(peer, lambda x: x.grad)) < 1e-4
    choices = [
        torch.cat(x).topk(2).indices for x in zip(*(x.router_logits for x in outputs), strict=True)
    ]
    counts = torch.stack([x.flatten().bincount(minlength=6) for x in choices]).float()
    assert step["expert_load"] == pytest.approx((counts.amax(1) / counts.mean(1)).mean().item())

    entrenar.json("train", job, "-o", "off", "--set", "model.router_aux_loss_coef=0")
    (step,) = metrics("off")
    assert (step["loss"], "aux_loss" in step) == (pytest.approx(task.item(), 1e-5), False)


def test_gpt_oss_balances_only_if_its_config_asks_transformers_to(entrenar, recipe, tmp_path):
    for asks, coefficient in ((False, 0), (True, 0.9)):
        families.save(
            tmp_path / "model", "gpt-oss", router_aux_loss_coef=0.9, output_router_logits=asks
        )
        assert open_runnable("model").config.router_aux_loss_coef == coefficient
    job = recipe(
        model={"path": str(models.save_model(tmp_path / "dense")), "router_aux_loss_coef": 1}
    )
    assert "has no experts" in entrenar.refusal("validate", job)["message"]


@pytest.mark.parametrize("policy", NAMED_POLICIES)
def test_recomputation_keeps_the_choice_of_experts(policy):
    def step(x):
        x.requires_grad, y = True, x
        for _ in range(3):
            with tape.block():
                routing = Routing.of(y * y, 2)
                y = routing.combine(routing.dispatch(y) * routing.select(y * y))
        return [gradients(y.sum())[x]]

    activations = Activations(trace(step, [Spec(("tokens", 4), dtypes.float32)]))
    graph = recompute(activations, NAMED_POLICIES[policy](activations, {"tokens": 8}))
    assert bool(recomputed_nodes(graph)) == (policy != "save_all")
    assert sum(isinstance(node.op, TopKMask) for node in graph.nodes) == 3


@pytest.mark.parametrize("task", [*tasks.JOBS, "full"])
def test_every_task_resumes_exactly(entrenar, uneven, stopped, tmp_path, task):
    families.save(tmp_path / "model", "mixtral", router_aux_loss_coef=0.01)
    options = {"lora": False} if task == "full" else {"task": task}
    job = uneven(model="model", optimizer=ADAMW[0], **options)
    entrenar.json("train", job, "-o", "whole")
    assert all("expert_load" in x for x in metrics("whole") if "loss" in x)
    stopped(job, call=3)
    entrenar.json("train", job, "--resume")
    assert_same(Path("runs/job"))


def test_ranks_train_what_one_does(alone, uneven, tmp_path):
    families.save(tmp_path / "model", "qwen3-moe", router_aux_loss_coef=0.5)
    start = alone(job := uneven("dpo", model="model"))
    ranks.trained(2, job)
    assert_alike(Path("runs/job"), "one", start, 1e-4)


def test_init_leaves_the_experts_their_share_of_the_rank(entrenar, qwen):
    data = models.write_rows(Path("rows.jsonl"), models.conversations(9))
    entrenar.json("init", "--model", qwen, "--data", data)
    assert "experts adapted at rank 8" in entrenar("train", "recipe.yaml").err


def test_either_layout_loads_and_is_kept(entrenar, qwen, tmp_path):
    separate, adapter = (
        load_file(qwen / experts.WEIGHTS),
        families.save_adapter(Path("start"), qwen),
    )
    expected, fused = their_logits(models.load(qwen, adapter), IDS), models.load(qwen).state_dict()
    assert fused.keys() != separate.keys()
    save_file(fused, qwen / experts.WEIGHTS, {"format": "pt"})
    entrenar.json("merge", adapter, "-o", "merged")
    assert load_file(Path("merged", experts.WEIGHTS)).keys() == fused.keys()
    assert relative_error(their_logits(models.load("merged"), IDS), expected) < 1e-5

    del separate[missing := "model.layers.1.mlp.experts.4.up_proj.weight"]
    save_file(separate, qwen / experts.WEIGHTS)
    assert f"{missing} is missing" in entrenar.refusal("generate", qwen, "?")["message"]


def test_experts_that_span_chunks(entrenar, qwen, monkeypatch):
    monkeypatch.setattr("engine.formats.weights.CHUNK_SIZE", 1000)  # which is no whole expert
    adapter = families.save_adapter(Path("start"), qwen)
    expected = their_logits(models.load(qwen, adapter), IDS)
    entrenar.json("merge", adapter, "-o", "merged")
    entrenar.json("quantize", adapter, "-o", "merged.gguf", "--type", "f16")
    assert relative_error(their_logits(models.load("merged"), IDS), expected) < 1e-5
    assert relative_error(our_logits("merged.gguf", IDS), expected) < 5e-3


def test_training_on_experts_in_nf4(compare, qwen, tmp_path, device):
    rounded = experts.save_through_nf4(tmp_path / "rounded", qwen)
    adapter, rows = families.save_adapter(tmp_path / "start", rounded), models.conversations(1) * 5
    ours = {"path": str(qwen), "quantize": "nf4"}
    assert_agree(
        compare(rounded, adapter, *SGD[:2], rows, ours=ours, device=device, precision="fp32"), 1e-4
    )


@pytest.fixture
def in_mxfp4(tmp_path):
    sizes = {"hidden_size": 64, "intermediate_size": 96, "initializer_range": 0.08}
    return experts.save_in_mxfp4(tmp_path / "packed", tmp_path / "widened", **sizes)


def test_training_on_experts_in_mxfp4(compare, entrenar, in_mxfp4, tmp_path):
    packed, widened = in_mxfp4
    adapter, rows = families.save_adapter(tmp_path / "start", widened), models.conversations(5)
    assert_agree(compare(widened, adapter, *SGD[:2], rows, ours=str(packed)), 1e-4)
    model = open_runnable(str(packed)).load(open_device("cpu"), dtypes.float32)
    (held,) = model.model.layers[0].mlp.experts.down_proj.formats
    assert held.nbytes == 4 * 64 * 96 * 17 / 32


def stacks_of(name):
    model = open_runnable(str(name))
    if Path(name).is_file():
        weights = GgufLayout(model.config).from_gguf(model.file, stored_shapes(model.config))
    else:
        weights = model.base_weights()
    return np.concatenate(
        [weights.read(x).astype(float).ravel() for x in expert_stacks(model.config)]
    )


def test_a_small_update_outlasts_merging_and_quantizing_from_mxfp4(entrenar, in_mxfp4):
    packed, widened = in_mxfp4
    adapter = families.save_adapter(Path("start"), widened, spread=0.02)
    peer = models.load(widened, adapter).merge_and_unload()
    exact = [x.mT.flatten() for name, x in peer.state_dict().items() if name.endswith("_proj")]
    update = torch.cat(exact).numpy() - (before := stacks_of(packed))
    assert np.linalg.norm(update) < 0.1 * np.linalg.norm(before)

    outcome = entrenar("merge", adapter, "--base", packed, "-o", "merged")
    assert "saved in bf16" in outcome.err
    assert relative_error(their_logits(models.load("merged"), IDS), their_logits(peer, IDS)) < 2e-2
    for kind in ("q8_0", "q4_k_m"):
        entrenar.json("quantize", adapter, "--base", packed, "-o", f"{kind}.gguf", "--type", kind)
    for result, least in (("merged", 0.99), ("q8_0.gguf", 0.98), ("q4_k_m.gguf", 0.9)):
        kept = (stacks_of(result) - before) @ update / (update @ update)
        print(result, kept)
        assert least < kept < 2 - least


def test_experts_that_no_adapter_changes_stay_in_mxfp4(entrenar, in_mxfp4):
    packed, widened = in_mxfp4
    adapter = models.save_adapter(Path("start"), widened)
    entrenar.json("merge", adapter, "--base", packed, "-o", "merged")
    assert (
        load_file(Path("merged", experts.WEIGHTS)).keys()
        == load_file(packed / experts.WEIGHTS).keys()
    )
    assert json.loads(Path("merged/config.json").read_text())["quantization_config"]
    entrenar.json("quantize", "merged", "-o", "merged.gguf", "--type", "q8_0")
    assert GgufFile(Path("merged.gguf")).tensors["blk.0.ffn_up_exps.weight"].kind == "MXFP4"
    for result in ("merged", "merged.gguf"):
        np.testing.assert_array_equal(stacks_of(result), stacks_of(widened))
    ids, found = peers.last_logits("merged.gguf", PROMPT)
    assert relative_error(found, our_logits("merged.gguf", ids)[-1]) < 3e-2


def test_each_expert_is_calibrated_on_its_own_tokens(entrenar, tmp_path):
    model = families.save(tmp_path / "model", "mixtral", num_hidden_layers=1)
    peer, inputs, backend = models.load(model), [], open_device("cpu")
    peer.model.layers[0].mlp.experts.register_forward_pre_hook(lambda _, x: inputs.extend(x))
    peer(torch.tensor([IDS]))
    x, choices, _ = inputs
    squares = (
        torch.stack([x[(choices == e).any(1)].square().sum(0) for e in range(4)]).detach().numpy()
    )
    ours, rows = (
        open_runnable("model").load(backend, dtypes.float32),
        [Example(np.array(IDS), np.arange(24) > 0)],
    )
    found = imatrix.importance_matrix(ours, rows, backend, lambda _: None)
    expected = squares + imatrix.FLOOR * np.median(squares, 1, keepdims=True)
    expected /= expected.mean(1, keepdims=True)
    assert relative_error(found["model.layers.0.mlp.experts.gate_up_proj.weight"], expected) < 1e-4
