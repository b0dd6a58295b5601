"""Classifiers and regressors, against transformers and PEFT."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from peft import LoraConfig, get_peft_model

from tests.support import families, models, tasks
from tests.support.parity import adapter_weights, minus, worst
from tests.support.runs import metrics

Classifier = transformers.AutoModelForSequenceClassification
LOSSES = {"l1": torch.nn.functional.l1_loss, "smooth_l1": torch.nn.functional.smooth_l1_loss}
# The task, a row's label, and the same as transformers takes it.
CASES = {
    "one": ({"name": "classify"}, tasks.one_class, ["ant", "bee", "cow"].index),
    "several": (
        {"name": "classify", "labels": ["bird", "cat", "dog"]},
        tasks.some_classes,
        lambda label: [float(x in label) for x in ("bird", "cat", "dog")],
    ),
    **{x: ({"name": "regress", "loss": x}, tasks.a_value, float) for x in ("mse", *LOSSES)},
}


def batch_of(model, rows):
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    return tokenizer([row["text"] for row in rows], padding=True, return_tensors="pt")


def test_a_regressor_s_run_reads_the_text_beside_an_answer(entrenar, recipe):
    entrenar.json("train", recipe(tasks.labelled(8, tasks.a_value), task="regress"))
    data = models.write_rows(Path("a.jsonl"), [{"text": "red", "prompt": "a", "completion": "b"}])
    entrenar.json("generate", "runs/job", "--data", data, "-o", "b.jsonl")
    expected = entrenar.json("generate", "runs/job", "red")["label"]
    assert json.loads(Path("b.jsonl").read_text())["generated"] == pytest.approx(expected)


def predictions(entrenar, model, rows):
    return [entrenar.json("generate", model, row["text"]) for row in rows]


@pytest.fixture
def as_in_peft(entrenar, recipe, tiny):
    def compare(case, **sections):
        (task, label, encode), outputs = CASES[case], 3 if case in ("one", "several") else 1
        torch.manual_seed(0)
        base = Classifier.from_pretrained(tiny, num_labels=outputs, pad_token_id=2)
        peer = get_peft_model(base, LoraConfig("SEQ_CLS", r=4, init_lora_weights=False))
        peer.save_pretrained("start")
        rows = tasks.labelled(12, label)
        data, lora = {"shuffle": False, "val": "rows.jsonl"}, {"init_from": "start"}
        training = {"batch_size": 5, "micro_tokens": 40}
        job = recipe(
            rows,
            task=task,
            data=data,
            lora=lora,
            optimizer=tasks.PLAIN_SGD,
            training=training,
            **sections,
        )
        result = entrenar.json("train", job)

        def run(rows):
            targets = torch.tensor([encode(row["label"]) for row in rows])
            output = peer(**batch_of(tiny, rows), labels=targets)
            loss = LOSSES[case](output.logits[:, 0], targets) if case in LOSSES else output.loss
            return loss, output.logits.detach().numpy(), targets.numpy()

        weights = [x for x in peer.parameters() if x.requires_grad]
        optimizer = torch.optim.SGD(weights, tasks.LR)
        for start, line in zip((0, 5, 10), metrics("runs/job")[:-1], strict=True):
            (loss := run(rows[start : start + 5])[0]).backward()
            norm = torch.nn.utils.clip_grad_norm_(weights, 1.0)
            assert (line["loss"], line["grad_norm"]) == pytest.approx(
                (loss.item(), norm.item()), 1e-4
            )
            optimizer.step()
            optimizer.zero_grad()
        start = adapter_weights("start")
        ours, theirs = adapter_weights("runs/job/adapter"), models.adapter_tensors(peer)
        assert worst(minus(ours, start), minus(theirs, start)) < 1e-4
        loss, logits, targets = run(rows)
        assert result["eval_loss"] == pytest.approx(loss.item(), 1e-4)
        return result, logits, targets

    return compare


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_training_and_scores_match_transformers(entrenar, as_in_peft, case):
    result, logits, targets = as_in_peft(case)
    if CASES[case][0]["name"] == "regress":
        expected = {"mae": abs(logits[:, 0] - targets).mean()}
    else:
        said = logits > 0 if case == "several" else np.eye(3)[logits.argmax(1)] > 0
        true = (targets if case == "several" else np.eye(3)[targets]) > 0
        precision, recall = ((said & true).sum(0) / x.sum(0).clip(1) for x in (said, true))
        f1 = 2 * precision * recall / (precision + recall).clip(1e-9)
        expected = {"accuracy": (said == true).all(1).mean(), "macro_f1": f1.mean()}
    assert {name: result[name] for name in expected} == pytest.approx(expected, 1e-4)
    scores = entrenar.json("eval", "runs/job", "--data", "rows.jsonl")
    expected |= {"loss": result["eval_loss"], "rows": 12}
    assert {name: scores[name] for name in expected} == pytest.approx(expected, 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("case", ["one", "several", "smooth_l1"])
def test_training_on_every_device(as_in_peft, case, device):
    as_in_peft(case, device=device, precision="fp32")


@pytest.mark.gpu
@pytest.mark.parametrize("case", ["mse", "l1"])
def test_the_other_losses_on_cuda(as_in_peft, case):
    as_in_peft(case, device="cuda", precision="fp32")


@pytest.mark.slow
@pytest.mark.parametrize("family", [*families.RUN_BY_LLAMA_CPP, "qwen3.5-moe"])
def test_peft_and_transformers_load_every_family(entrenar, recipe, tmp_path, family):
    model, rows = families.save(tmp_path / "model", family), tasks.labelled(6, lambda text: "ant")
    rows[-2:] = [row | {"label": name} for row, name in zip(rows[-2:], ["bee", "cow"], strict=True)]
    sections = {"model": str(model), "task": "classify", "training": {"epochs": 3}}
    entrenar.json("train", recipe(rows, optimizer={"lr": 0.01}, export=["merged"], **sections))
    entrenar.json(
        "train", recipe(rows, optimizer={"lr": 0.003}, lora=False, **sections), "-o", "full"
    )

    peers = {"runs/job": models.load_by_its_card("runs/job/adapter")}
    assert type(peers["runs/job"]).__name__ == "PeftModelForSequenceClassification"
    kind = type(peers["runs/job"].get_base_model())  # the card's own, if transformers has none
    warned = "transformers has no" in entrenar("merge", "runs/job", "-o", "again").err
    assert warned == (kind.__name__ == "Classifier")
    for folder in ("runs/job/model", "full/model"):
        peers[folder], report = kind.from_pretrained(folder, output_loading_info=True)
        assert not any(report.values())
        (named,) = json.loads(Path(folder, "config.json").read_text())["architectures"]
        assert getattr(transformers, named, kind) is kind
        assert hasattr(transformers, named) == (kind.__name__ != "Classifier")
    for folder, peer in peers.items():
        peer.set_attn_implementation("eager")  # which alone caps Gemma 2's scores
        (ours,) = predictions(entrenar, folder, rows[:1])
        theirs = peer.eval()(**batch_of(model, rows[:1])).logits[0].softmax(0)
        assert list(ours["probabilities"].values()) == pytest.approx(theirs.tolist(), abs=1e-4)
        assert ours["text"] == peer.config.id2label[theirs.argmax().item()]
        assert theirs.std() > 0.01


@pytest.mark.slow
@pytest.mark.parametrize("case", ["one", "several", "mse"])
def test_a_file_is_predicted_row_by_row(entrenar, recipe, case):
    task, label, _ = CASES[case]
    rows = tasks.labelled(40, label)
    entrenar.json("train", recipe(rows, task=task, optimizer={"lr": 0.02}, training={"epochs": 2}))
    models.write_rows(Path("in.jsonl"), [{"text": row["text"]} for row in rows])
    entrenar.json("generate", "runs/job", "--data", "in.jsonl", "-o", "out.jsonl")
    said = [json.loads(line)["generated"] for line in Path("out.jsonl").read_text().splitlines()]
    alone = predictions(entrenar, "runs/job", rows[::7])
    assert said[::7] == [pytest.approx(x["label"], abs=1e-4) for x in alone]
    assert len(set(map(str, said))) > 1
    assert entrenar("generate", "runs/job", rows[0]["text"]).out == alone[0]["text"] + "\n"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("labels", "given", "names", "numbers"),
    [
        (["spam", "ham ", "ham"], None, ["ham", "spam"], [[1], [0], [0]]),
        ([10, "9", 9.0], None, ["9", "10"], [[1], [0], [0]]),
        ([True, "FALSE", False], None, ["false", "true"], [[1], [0], [0]]),
        ([1, "spam", 0], ["spam", "ham"], ["spam", "ham"], [[1], [0], [0]]),
        ([["b", "a"], [], '["c"]'], None, ["a", "b", "c"], [[0, 1], [], [2]]),
        (
            [[True, True, False], [False] * 3, "[False, False, True]"],
            None,
            ["0", "1", "2"],
            [[0, 1], [], [2]],
        ),
        (["[INFO]", "caf\u00e9", "cafe\u0301"], None, ["[INFO]", "caf\u00e9"], [[0], [1], [1]]),
        (["['a', 'b']", "[]", "['c']"], None, ["a", "b", "c"], [[0, 1], [], [2]]),
        ([[0, 1], [2], [1]], ["x", "y", "z"], ["x", "y", "z"], [[0, 1], [2], [1]]),
        ([[1, 1, 0], [0, 0, 0], [0, 0, 1]], ["x", "y", "z"], ["x", "y", "z"], [[0, 1], [], [2]]),
        ([[1.0, 1.0, 0.0], [0, 0, 0], [0, 0, 1]], None, ["0", "1", "2"], [[0, 1], [], [2]]),
    ],
)
def test_spellings_of_labels(entrenar, recipe, labels, given, names, numbers):
    rows = [
        {"text": text, "label": x} for text, x in zip(["red", "cat", "under"], labels, strict=True)
    ]
    task = {"name": "classify", "labels": given}
    entrenar.json("train", recipe(rows, task=task, optimizer={"lr": 0.01}, training={"epochs": 15}))
    assert entrenar.json("inspect", "runs/job/adapter")["labels"] == names
    for said, true in zip(predictions(entrenar, "runs/job", rows), numbers, strict=True):
        assert [i for i, name in enumerate(names) if said["probabilities"][name] > 0.5] == true


@pytest.mark.parametrize(
    ("task", "label", "message"),
    [
        ({"name": "classify", "labels": ["ant", "bee", "cow"]}, "bea", "did you mean 'bee'?"),
        ({"name": "classify", "labels": ["ant", "bee", "cow"]}, -1, "not among the labels"),
        ({"name": "classify", "labels": ["ant", "bee", "cow", 7]}, 0, "not among the labels"),
        ({"name": "classify", "multi_label": False}, ["ant"], "needs task.multi_label: true"),
        ({"name": "classify"}, [0.2, 0.8], "holds fractions"),
        ({"name": "classify"}, " ", "label is empty"),
        ({"name": "classify"}, None, "label is null"),
        ({"name": "classify"}, {"a": 1}, "label must be a string"),
        ({"name": "regress"}, "high", "must be a finite number"),
        ({"name": "regress"}, "nan", "must be a finite number"),
        ({"name": "regress"}, 1e39, "must be a finite number"),
    ],
)
def test_a_bad_label_is_refused_with_its_line(entrenar, recipe, task, label, message):
    rows = tasks.labelled(5, tasks.a_value if task["name"] == "regress" else tasks.one_class)
    error = entrenar.refusal(
        "validate", recipe([*rows, {"text": "red", "label": label}], task=task)
    )
    assert (message in error["message"], error["line"]) == (True, 6), error


@pytest.mark.parametrize("odd", [[1, 0], [0, 2, 1], "1"])
def test_a_row_that_breaks_the_pattern_of_flags_is_named(entrenar, recipe, odd):
    rows = [{"text": "red", "label": x} for x in ([0, 1, 1], [1, 0, 0], odd, [0, 0, 1])]
    error = entrenar.refusal("validate", recipe(rows, task="classify"))
    assert (error["message"], error["line"]) == ("expected a 0 or a 1 for each of the 3 labels", 3)


def test_numbers_do_not_silently_stand_for_names_that_were_only_sorted(entrenar, recipe):
    models.write_rows(Path("val.jsonl"), [{"text": "red", "label": 1}])
    job = recipe(tasks.labelled(9, tasks.one_class), task="classify")
    assert "task.labels" in entrenar.refusal("train", job, "--set", "data.val=val.jsonl")["message"]
    entrenar.json("train", job, "--set", "lora.modules_to_save=[score]")
    assert "class indices" in entrenar("eval", "runs/job", "--data", "val.jsonl").err
    assert (
        "no lm_head"
        in entrenar.refusal("validate", job, "--set", "lora.modules_to_save=[lm_head]")["message"]
    )


@pytest.mark.parametrize(
    ("task", "labels", "warning"),
    [
        ("classify", ["a, b", "b|c"], "taken as one label"),
        ("classify", [0, 1, -1], "'-1' is taken as a class"),
    ],
)
def test_doubtful_labels_are_pointed_out(entrenar, recipe, task, labels, warning):
    outcome = entrenar("validate", recipe([{"text": "red", "label": x} for x in labels], task=task))
    assert (outcome.status, warning in outcome.err) == (0, True)


def test_continuing_and_what_a_head_cannot_do(entrenar, recipe, tiny, tiny_adapter):
    rows = tasks.labelled(8, tasks.one_class)
    sections = {"task": "classify", "data": {"val": "rows.jsonl"}, "optimizer": {"lr": 0.01}}
    model = {"path": str(tiny), "quantize": "nf4"}
    job = recipe(
        rows, model=model, lora={"init_from": str(tiny_adapter)}, export=["nf4"], **sections
    )
    first = entrenar.json("train", job, "-o", "first")
    second = recipe(rows, model=model, lora={"init_from": "first"}, **sections)
    assert entrenar.json("train", second)["loss"] == pytest.approx(first["eval_loss"], 1e-4)
    assert entrenar.json("eval", "first/model-nf4", "--data", "rows.jsonl")["loss"] < np.log(3)

    def refusal(*arguments):
        return entrenar.refusal(*arguments)["message"]

    assert "no effect" in refusal("generate", "first", "red", "--temperature", 1)
    assert "no effect" in refusal("eval", "first", "--data", "rows.jsonl", "--generate")
    assert "GGUF cannot hold" in refusal("quantize", "first", "-o", "x.gguf")
    assert "cannot hold a classifier" in refusal(
        "quantize", "first", "-o", "x.gguf", "--adapter-only"
    )
    assert "same labels" in refusal("merge", "first", tiny_adapter, "-o", "x")
    assert "GGUF cannot hold" in refusal("validate", second, "--set", "export=[q8_0]")
    assert "predicts one of ant" in refusal(
        "validate", second, "--set", "task.labels=[cow, bee, ant]"
    )
    assert "writes no text" in refusal(
        "validate", second, "--set", "task=sft", "--set", "data.columns.label=null"
    )
    assert "no effect with the task" in refusal("validate", second, "--set", "data.system=Hi")
