"""Encoders as classifiers and regressors, against transformers and PEFT."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from peft import AutoPeftModelForSequenceClassification, LoraConfig, get_peft_model
from safetensors.numpy import load_file

import entrenar as api
from tests.support import encoders, models, tasks
from tests.support.parity import adapter_weights, minus, worst
from tests.support.runs import metrics

pytestmark = pytest.mark.slow

Classifier = transformers.AutoModelForSequenceClassification
CLASSES = ["ant", "bee", "cow"]
HEAD = {"head": "ForSequenceClassification", "id2label": dict(enumerate(CLASSES))}
ROWS = [*tasks.text_pairs(9, tasks.one_class), *tasks.labelled(3, tasks.one_class)]
STEPS = {"batch_size": 4, "micro_tokens": 48, "epochs": 1}


def encoded(model, row, **options):
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    return tokenizer(row["text"], row.get("text_pair"), return_tensors="pt", **options)


def train(peer, model):
    """Takes the three steps of ROWS, an example at a time, and returns their losses."""
    trained, losses = [x for x in peer.parameters() if x.requires_grad], []
    optimizer = torch.optim.SGD(trained, tasks.LR)
    for batch in (ROWS[:4], ROWS[4:8], ROWS[8:]):
        labels = [torch.tensor([CLASSES.index(row["label"])]) for row in batch]
        pairs = zip(batch, labels, strict=True)
        loss = sum(peer(**encoded(model, row), labels=x).loss for row, x in pairs) / len(batch)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, 1)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return pytest.approx(losses, abs=2e-5)


def losses(run="runs/job"):
    return [line["loss"] for line in metrics(run) if "loss" in line]


@pytest.fixture
def job(recipe):
    def write(dropout=False, training=STEPS, **sections):
        sections |= {"task": "classify", "optimizer": tasks.PLAIN_SGD, "training": training}
        model = {"path": "model", "dropout": dropout}
        return recipe(ROWS, model=model, data={"shuffle": False}, **sections)

    return write


@pytest.mark.parametrize("name", encoders.ENCODERS)
def test_an_adapter_trains_as_in_peft(entrenar, job, tmp_path, name):
    model = encoders.save(tmp_path / "model", name, **HEAD)
    options = {"r": 4, "target_modules": "all-linear", "init_lora_weights": False}
    peer = get_peft_model(
        Classifier.from_pretrained(model), LoraConfig("SEQ_CLS", **options)
    ).eval()
    peer.save_pretrained("start")
    entrenar.json("train", job(lora={"init_from": "start"}))
    assert losses() == train(peer, model)
    peer.save_pretrained("end")
    start, ours, theirs = map(adapter_weights, ("start", "runs/job/adapter", "end"))
    assert worst(minus(ours, start), minus(theirs, start)) < 1e-3


@pytest.mark.parametrize("name", encoders.ENCODERS)
def test_every_weight_trains_and_drops_out_as_in_transformers(
    entrenar, job, tmp_path, monkeypatch, name
):
    """On both sides a dropout only scales by its probability, which shows each one's place."""
    rates = {"hidden_dropout_prob": 0.1, "classifier_dropout": 0.2, "seq_classif_dropout": 0.3}
    rates |= {"dropout": 0.15, "embedding_dropout": 0.25, "mlp_dropout": 0.35}
    rates |= {"attention_probs_dropout_prob": 0.0, "attention_dropout": 0.0}
    model = encoders.save(tmp_path / "model", name, **HEAD, **rates)
    monkeypatch.setattr("engine.nn.dropout.keyed_dropout", lambda x, keys, p, site: x * (1 - p))
    monkeypatch.setattr(torch.nn.Dropout, "forward", lambda self, x: x * (1 - self.p))
    entrenar.json("train", job(dropout="auto", lora=False))
    peer = Classifier.from_pretrained(model)
    assert losses() == train(peer, model)
    start, ours = (load_file(Path(x, "model.safetensors")) for x in (model, "runs/job/model"))
    theirs = {key: x.numpy() for key, x in peer.state_dict().items()}
    changes = [minus(x, start) for x in (ours, theirs)]
    # A key's bias cannot change the attention, so its gradient is only rounding.
    kept = [{k: x[k] for k in x if not k.endswith(("key.bias", "k_lin.bias"))} for x in changes]
    assert worst(*kept) < 2e-3


@pytest.mark.parametrize("name", ["bert", "modernbert"])
def test_dropout_is_the_same_on_every_device_however_rows_are_packed(
    entrenar, job, tmp_path, device, name
):
    encoders.save(tmp_path / "model", name, **HEAD, attention_dropout=0.2, num_hidden_layers=2)
    whole = {"batch_size": 4, "max_steps": 2}
    sections = {"device": device, "precision": "fp32", "checkpoint_policy": "save_nothing"}
    entrenar.json("train", job("auto", whole, **sections))
    entrenar.json("train", job("auto", whole | {"micro_tokens": 24}), "-o", "parts")
    entrenar.json("train", job(False, whole), "-o", "without")
    assert losses() == pytest.approx(losses("parts"), abs=2e-5)
    assert abs(losses()[0] - losses("without")[0]) > 1e-3
    assert worst(*map(adapter_weights, ("runs/job/adapter", "parts/adapter"))) < 1e-3


@pytest.mark.parametrize("name", [*encoders.ENCODERS, "llama"])
def test_a_new_head_loads_as_it_is_with_its_labels(entrenar, job, tmp_path, tiny, name):
    cross_encoder = pytest.importorskip("sentence_transformers").CrossEncoder
    if name == "llama":
        shutil.copytree(tiny, "model")
    else:
        encoders.save(tmp_path / "model", name, head="" if name == "roberta" else "ForMaskedLM")
    entrenar.json("train", job(export=["merged"]), "--set", "optimizer={lr: 0.03}")
    pairs = [(row["text"], row["text_pair"]) for row in ROWS[:3]]
    ours = [x["probabilities"] for x in api.load("runs/job", device="cpu").predict(pairs)]
    expected = pytest.approx(np.array([[x[label] for label in CLASSES] for x in ours]), abs=2e-5)
    assert np.std(expected.expected, 0).max() > 1e-4  # so the answers depend on the texts
    for folder in ("runs/job/adapter", "runs/job/model"):
        pipeline = transformers.pipeline("text-classification", folder, top_k=None)
        found = pipeline([{"text": a, "text_pair": b} for a, b in pairs], batch_size=3)
        by_label = [{x["label"]: x["score"] for x in row} for row in found]
        assert np.array([[x[label] for label in CLASSES] for x in by_label]) == expected
        if name != "llama":  # for which it applies the chat template
            assert cross_encoder(folder).predict(pairs, apply_softmax=True) == expected
    adapter = "runs/job/adapter"
    for peer in (
        AutoPeftModelForSequenceClassification.from_pretrained(adapter),
        models.load_by_its_card(adapter),
    ):
        logits = torch.cat([peer.eval()(**encoded(adapter, row)).logits for row in ROWS[:3]])
        assert logits.softmax(1).detach().numpy() == expected
        assert peer.config.id2label == HEAD["id2label"]
    shutil.move(adapter, "moved")
    shutil.rmtree("runs")
    if name == "bert":  # a run in its place does not lend it other labels
        entrenar.json("train", job(), "--set", "task={name: classify, labels: [cow, bee, ant]}")
        with pytest.raises(OSError, match="adapter-base"):
            transformers.pipeline("text-classification", "moved")
    assert entrenar.json("inspect", "moved")["base"] == str(tmp_path / "model")
    assert api.load("moved", device="cpu").predict(pairs[:1])[0]["probabilities"] == pytest.approx(
        ours[0]
    )


def test_a_reranker_is_continued(entrenar, recipe, tmp_path):
    cross_encoder = pytest.importorskip("sentence_transformers").CrossEncoder
    sklearn = pytest.importorskip("sklearn.metrics")
    model = encoders.save(tmp_path / "model", "bert", "ForSequenceClassification", num_labels=1)
    rows = tasks.text_pairs(8, lambda text: len(text) % 2)
    pairs, labels = [(x["text"], x["text_pair"]) for x in rows], [x["label"] for x in rows]
    data, task = {"val": "rows.jsonl"}, {"name": "regress", "loss": "bce"}
    job = recipe(rows, model="model", task=task, data=data, export=["merged"])
    before = entrenar.json("train", job, "--lr", 0.01)["baseline"]["eval_loss"]
    assert before == pytest.approx(sklearn.log_loss(labels, cross_encoder("model").predict(pairs)))
    config = json.loads(Path("runs/job/adapter/adapter_config.json").read_text())
    assert config["base_model_name_or_path"] == str(model)
    predict = api.load("runs/job", device="cpu").predict
    ours = [x["label"] for x in predict(pairs)]
    assert predict(pairs[0])["label"] == pytest.approx(ours[0], abs=1e-6)
    for folder in ("runs/job/adapter", "runs/job/model"):
        assert cross_encoder(folder).predict(pairs) == pytest.approx(ours, abs=1e-5)
    assert "task.loss: bce" in entrenar("validate", job, "--set", "task.loss=mse").err
    job = recipe([*rows, rows[0] | {"label": 2}], model="model", task=task)
    assert entrenar.refusal("validate", job)["line"] == 9


def test_a_regressor_starts_at_the_mean_and_is_correlated_as_in_scipy(entrenar, recipe, tmp_path):
    stats = pytest.importorskip("scipy.stats")

    encoders.save(tmp_path / "model", "bert")
    rows = tasks.labelled(24, lambda text: 1000 + len(text) // 8)
    result = entrenar.json(
        "train", recipe(rows, model="model", task="regress", data={"val": "rows.jsonl"})
    )
    assert (result["steps"], result["mae"] < 3) == (9, True)  # an encoder takes three epochs
    found = [
        x["label"] for x in api.load("runs/job", device="cpu").predict([x["text"] for x in rows])
    ]
    entrenar.json("eval", "runs/job", "-o", "scores.jsonl")
    scored = [json.loads(x)["generated"] for x in Path("scores.jsonl").read_text().splitlines()]
    assert scored == pytest.approx(found)
    scores, labels = entrenar.json("eval", "runs/job"), [row["label"] for row in rows]
    assert scores["pearson"] == pytest.approx(stats.pearsonr(labels, scored).statistic)
    assert scores["spearman"] == pytest.approx(stats.spearmanr(labels, scored).statistic)


@pytest.mark.parametrize("name", ["bert", "roberta"])
def test_a_long_row_is_truncated_as_in_transformers(entrenar, recipe, tmp_path, name):
    model = encoders.save(tmp_path / "model", name)
    rows = [*tasks.text_pairs(30, tasks.one_class), *tasks.labelled(4, tasks.one_class)]
    data = {"max_length": 12, "overlong": "truncate"}
    job = recipe(rows, model="model", task="classify", data=data)
    shown = entrenar.json("validate", job, "--show", len(rows))
    assert shown["truncated"] > 10
    for ours, row in zip(shown["examples"], rows, strict=True):
        theirs = encoded(model, row, truncation=True, max_length=12)
        assert ours["input_ids"] == theirs["input_ids"][0].tolist()
        if name == "bert" and "text_pair" in row:
            assert ours["token_type_ids"] == theirs["token_type_ids"][0].tolist()


def test_an_encoder_is_not_asked_to_write(entrenar, recipe, tmp_path, tiny):
    encoders.save(tmp_path / "model", "bert")
    assert (
        "an encoder writes no text" in entrenar.refusal("train", recipe(model="model"))["message"]
    )
    assert "use embed" in entrenar.refusal("generate", "model", "red")["message"]
    job = recipe(model={"path": str(tiny), "dropout": True})
    assert "as this model has none" in entrenar.refusal("validate", job)["message"]


def test_published_classifiers():
    """The first has a vocab.txt and no tokenizer.json."""
    texts = ["Crème brûlée isn't naïve, it's LOVELY", "a dull film " * 200]
    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    theirs = transformers.pipeline("text-classification", name)(texts, truncation=True)
    for ours, peer in zip(api.load(name, device="cpu").predict(texts), theirs, strict=True):
        assert ours["probabilities"][peer["label"]] == pytest.approx(peer["score"], abs=1e-5)
    name, row = "cross-encoder/ms-marco-MiniLM-L6-v2", {"text": "a film", "text_pair": texts[0]}
    (ours,) = api.load(name, device="cpu").predict([list(row.values())])
    logit = Classifier.from_pretrained(name)(**encoded(name, row)).logits.item()
    assert ours["label"] == pytest.approx(logit, abs=1e-4)
