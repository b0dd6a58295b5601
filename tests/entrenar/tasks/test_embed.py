"""Embedding models, against sentence-transformers and llama.cpp."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from peft import LoraConfig

import entrenar as api
from tests.support import encoders, models, peers, tasks
from tests.support.parity import minus, worst
from tests.support.programs import relative_error
from tests.support.runs import assert_same, metrics

st = pytest.importorskip("sentence_transformers")  # which the GPU host lacks
losses, modules, evaluation = (
    pytest.importorskip(f"sentence_transformers.sentence_transformer.{name}")
    for name in ("losses", "modules", "evaluation")
)
pytestmark = pytest.mark.slow

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
TEXTS = ["red cat", "Dog runs near the blue bird, and eats!", "green " * 70, "under"]
PROMPTS = {"query": "blue: ", "document": "near "}
TRIPLETS = tasks.triplets(24)[1::2]
SCORED = tasks.text_pairs(12, lambda text: len(text) % 6)
# A task's keys, its rows, and its loss in sentence-transformers.
LOSSES = {
    "ranking": ({}, TRIPLETS, losses.MultipleNegativesRankingLoss),
    "cosine": ({"loss": "cosine", "max_score": 5}, SCORED, losses.CosineSimilarityLoss),
    "cosent": ({"loss": "cosent", "max_score": 5}, SCORED, losses.CoSENTLoss),
    "matryoshka": (
        {"matryoshka": [32, 8]},
        TRIPLETS,
        lambda x: losses.MatryoshkaLoss(x, losses.MultipleNegativesRankingLoss(x), [32, 8]),
    ),
}


def save(folder, name="bert", pooling="mean", dense=(), prompts=None):
    """An embedding model in the form that sentence-transformers writes today."""
    transformer = modules.Transformer(str(encoders.save(folder, name, head="")), max_seq_length=40)
    layers = [modules.Dense(*sizes) for sizes in dense] + [modules.Normalize()] * bool(dense)
    parts = [transformer, modules.Pooling(32, pooling), *layers]
    st.SentenceTransformer(modules=parts, prompts=prompts).save(
        str(folder), create_model_card=False
    )
    return folder


def our_vectors(model, texts=TEXTS, **options):
    return api.load(model, device="cpu").embed(texts, **options)


def their_loss(peer, loss, rows, prompts=()):
    names = [name for name in rows[0] if name != "label"]
    before = [prompts["query"], *[prompts["document"]] * 2] if prompts else [""] * 3
    texts = (
        [start + row[name] for row in rows] for name, start in zip(names, before, strict=False)
    )
    labels = torch.tensor([row.get("label", 0) / 5 for row in rows])
    return loss(peer.eval())(list(map(peer.preprocess, texts)), labels)


def their_steps(peer, loss, rows, prompts=()):
    trained, values = [x for x in peer.parameters() if x.requires_grad], []
    optimizer = torch.optim.SGD(trained, tasks.LR)
    for start in range(0, len(rows), 4):
        (value := their_loss(peer, loss, rows[start : start + 4], prompts)).backward()
        norm = torch.nn.utils.clip_grad_norm_(trained, 1)
        optimizer.step()
        optimizer.zero_grad()
        values += [value.item(), norm.item()]
    return pytest.approx(values, rel=2e-4)


def our_steps():
    steps = [line for line in metrics("runs/job") if "loss" in line]
    return [line[key] for line in steps for key in ("loss", "grad_norm")]


@pytest.fixture
def job(recipe):
    def write(rows, task=None, micro_tokens="auto", dropout=False, data=None, **sections):
        return recipe(
            rows,
            model={"path": "model", "dropout": dropout},
            task={"name": "embed", **(task or {})},
            data={"shuffle": False, **(data or {})},
            optimizer=tasks.PLAIN_SGD,
            training={"batch_size": 4, "micro_tokens": micro_tokens},
            **sections,
        )

    return write


@pytest.mark.parametrize("micro_tokens", ["auto", 30])
@pytest.mark.parametrize("name", LOSSES)
def test_each_loss_is_that_of_the_whole_batch(entrenar, job, tmp_path, name, micro_tokens):
    (task, rows, loss), peer = LOSSES[name], st.SentenceTransformer(str(save(tmp_path / "model")))
    start = {key: x.numpy().copy() for key, x in peer.state_dict().items()}
    result = entrenar.json(
        "train", job(rows, task, micro_tokens, lora=False, data={"val": "rows.jsonl"})
    )
    assert our_steps() == their_steps(peer, loss, rows)
    assert result["eval_loss"] == pytest.approx(their_loss(peer, loss, rows).item(), rel=1e-4)
    trained = [key for key in start if "pooler" not in key and not key.endswith("key.bias")]
    states = (x.state_dict() for x in (st.SentenceTransformer("runs/job/model"), peer))
    assert worst(*(minus({k: x[k].numpy() for k in trained}, start) for x in states)) < 2e-3


@pytest.mark.parametrize(
    ("name", "pooling", "dense"),
    [
        ("bert", "cls", ()),
        ("roberta", "max", ()),
        ("distilbert", "mean_sqrt_len_tokens", [(32, 12)]),
        ("modernbert", "weightedmean", ()),
        ("embeddinggemma", "mean", [(32, 48, False, None), (48, 24, False, None)]),
        ("qwen3-embedding", "lasttoken", ()),
    ],
)
def test_each_family_trains_an_adapter_that_loads(entrenar, job, tmp_path, name, pooling, dense):
    peer = st.SentenceTransformer(str(save(tmp_path / "model", name, pooling, dense, PROMPTS)))
    before = peer.encode(TEXTS)
    assert relative_error(our_vectors("model"), before) < 1e-5
    options = {"r": 4, "target_modules": "all-linear", "init_lora_weights": False}
    peer.add_adapter(LoraConfig("FEATURE_EXTRACTION", **options))
    for module in list(peer)[1:]:
        module.requires_grad_(False)
    peer.save("start", create_model_card=False)
    entrenar.json(
        "train", job(TRIPLETS, micro_tokens=60, lora={"init_from": "start"}, export=["merged"])
    )
    assert our_steps() == their_steps(peer, losses.MultipleNegativesRankingLoss, TRIPLETS, PROMPTS)

    expected = peer.encode_query(TEXTS)
    for folder in ("runs/job/adapter", "runs/job/model"):
        assert relative_error(our_vectors(folder, prompt_name="query"), expected) < 1e-4
        assert relative_error(st.SentenceTransformer(folder).encode_query(TEXTS), expected) < 1e-4


@pytest.mark.parametrize("name", ["bert", "llama", "embeddinggemma"])
def test_a_model_without_modules_becomes_one_that_loads(entrenar, job, tmp_path, name):
    folder = tmp_path / "model"
    models.save_model(folder) if name == "llama" else encoders.save(folder, name)
    task = {"prompts": {"query": "cat "}, "pooling": "weightedmean" if name == "bert" else "auto"}
    before = our_vectors("model", TEXTS[:2])
    entrenar.json("train", job(TRIPLETS, task), "--lr", 1)
    entrenar.json("train", job(TRIPLETS, task, lora=False), "-o", "whole")
    for folder in ("runs/job/adapter", "whole/model"):
        ours, peer = our_vectors(folder, TEXTS[:2]), st.SentenceTransformer(folder)
        assert relative_error(ours, before) > 1e-3
        assert peer.prompts["query"] == "cat "
        assert relative_error(ours, peer.encode(TEXTS[:2])) < 1e-5


def test_a_whole_model_resumes_exactly(entrenar, job, stopped, tmp_path):
    save(tmp_path / "model", dense=[(32, 8)])
    path = job(TRIPLETS, micro_tokens=50, dropout="auto", lora=False)
    entrenar.json("train", path, "-o", "whole")
    stopped(path, call=2)
    entrenar.json("train", path, "--resume")
    assert_same("runs/job")


@pytest.mark.parametrize("micro_tokens", ["auto", 12])
def test_duplicates_are_no_negatives(entrenar, job, tmp_path, micro_tokens):
    peer = st.SentenceTransformer(str(save(tmp_path / "model")))
    pairs = [("red", "cat"), ("blue", "cat"), ("red", "dog"), ("dog", "bird")]
    negatives = [["bird"], ["dog", "bird"], ["bird"], ["cat", "cat"]]
    rows = [{"anchor": a, "positive": b} for a, b in pairs]
    entrenar.json("train", job(rows, micro_tokens=micro_tokens))
    expected = []
    for (anchor, positive), others in zip(pairs, negatives, strict=True):
        first, *rest = peer.encode([anchor, positive, *others], normalize_embeddings=True)
        logits = 20 * np.array(rest) @ first
        expected.append(np.logaddexp.reduce(logits) - logits[0])
    assert our_steps()[0] == pytest.approx(np.mean(expected), rel=1e-4)


def test_metrics_are_those_of_the_evaluators(entrenar, tmp_path):
    peer, rows = st.SentenceTransformer(str(save(tmp_path / "model"))), tasks.triplets(40)
    corpus = {row[key]: row[key] for row in rows for key in ("positive", "negative") if key in row}
    queries = {row["anchor"]: row["anchor"] for row in rows}
    relevant = {row["anchor"]: {row["positive"]} for row in rows}
    theirs = evaluation.InformationRetrievalEvaluator(queries, corpus, relevant, mrr_at_k=[60])(
        peer
    )
    ours = entrenar.json("eval", "model", "--data", models.write_rows(Path("rows.jsonl"), rows))
    for name, their_name in {
        "recall_at_1": "recall@1",
        "mrr": "mrr@60",
        "ndcg_at_10": "ndcg@10",
    }.items():
        assert ours[name] == pytest.approx(theirs[f"cosine_{their_name}"])
    assert ours["mrr"] > 0

    columns = ([row[key] for row in SCORED] for key in ("text", "text_pair", "label"))
    theirs = evaluation.EmbeddingSimilarityEvaluator(*columns)(peer)
    ours = entrenar.json("eval", "model", "--data", models.write_rows(Path("rows.jsonl"), SCORED))
    for name in ("spearman", "pearson"):
        assert ours[name] == pytest.approx(theirs[f"{name}_cosine"], abs=1e-4)


def test_a_folders_other_settings_are_followed_and_kept(entrenar, job, tmp_path):
    folder = save(tmp_path / "model", prompts={"query": "cat ", "document": ""})
    settings = {"default_prompt_name": "query", "truncate_dim": 8, "similarity_fn_name": "dot"}
    file = folder / "config_sentence_transformers.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | settings))
    entrenar.json("train", job(TRIPLETS))
    entrenar.json("merge", "model", "runs/job", "-o", "merged")
    for name, similarity in [("model", "dot"), ("merged", "dot"), ("runs/job/adapter", "cosine")]:
        peer = st.SentenceTransformer(name)
        ours = our_vectors(name, prompt_name="document", normalize=True)
        assert ours.shape[1] == 8
        assert peer.similarity_fn_name == similarity
        assert relative_error(ours, peer.encode_document(TEXTS, normalize_embeddings=True)) < 1e-5


def test_negatives_in_every_usual_layout(entrenar, job, tmp_path):
    encoders.save(tmp_path / "model", "bert")
    Path("a.csv").write_text("red,cat,dog,bird\n")
    Path("b.csv").write_text("anchor,positive,negative\nred,cat,\"['dog', 'bird']\"\n")
    row = {"anchor": "red", "positive": "cat", "negatives": ["dog", "bird"]}
    header = ["anchor", "positive", "negative_1", "negative_2"]
    sources = ["rows.jsonl", "a.csv", "b.csv"]
    shown = entrenar.json(
        "validate", job([row], data={"train": sources, "header": header}), "--show", 3
    )
    assert [x["input_ids"][1] for x in shown["examples"]] == [5, 8, 9, 10] * 3


@pytest.mark.parametrize(
    ("rows", "task", "sections", "message"),
    [
        (SCORED, {}, {}, "is not from 0 to 1; see task.max_score"),
        (SCORED, {"loss": "ranking"}, {}, "cannot train on text/text_pair/label rows"),
        (SCORED + TRIPLETS, {}, {}, "the rows are both"),
        (TRIPLETS, {"matryoshka": [64]}, {}, "task.matryoshka has 64, and a vector 32"),
        (TRIPLETS, {"max_score": 5}, {}, "task.max_score has no effect"),
        ([TRIPLETS[0] | {"label": 0}], {}, {}, "the field 'label' would be left out"),
        ([TRIPLETS[0] | {"positive": " "}], {}, {}, "the row's positive is empty"),
        (tasks.triplets(1), {}, {}, "so it needs two"),
        (TRIPLETS, {}, {"data": {"header": ["a"]}}, "data.header has no effect"),
        (TRIPLETS, {}, {"data": {"val": 2}, "gates": {"spearman": {"min": 0}}}, "not spearman"),
    ],
)
def test_what_would_train_wrongly_is_refused(
    entrenar, job, tmp_path, rows, task, sections, message
):
    encoders.save(tmp_path / "model", "bert")
    assert message in entrenar.refusal("validate", job(rows, task, **sections))["message"]


def test_the_command_with_a_published_model(entrenar):
    texts = [*TEXTS, "Crème brûlée isn't naïve " * 60]
    peer, data = (
        st.SentenceTransformer(MINILM),
        models.write_rows(Path("a.jsonl"), [{"q": x} for x in texts]),
    )
    command = "embed", MINILM, "--data", data, "--column", "text=q", "--device", "cpu", "-o"
    outcome = entrenar(*command, "a.npy", "--json")
    assert (
        json.loads(outcome.out).items() >= {"rows": 5, "dimensions": 384, "output": "a.npy"}.items()
    )
    assert "truncated 1 text longer than 256 tokens" in outcome.err
    expected = peer.encode(texts)
    assert relative_error(np.load("a.npy"), expected) < 1e-5
    assert "exists" in entrenar.refusal(*command, "a.npy")["message"]
    entrenar.json(*command, "b.npy", "--dimensions", 64)
    cut = peer.encode(texts, truncate_dim=64, normalize_embeddings=True)
    assert relative_error(np.load("b.npy"), cut) < 1e-5
    assert (
        "has no prompt 'title'"
        in entrenar.refusal(*command, "c.npy", "--prompt-name", "title")["message"]
    )

    assert "has no prompts" in entrenar(*command, "c.npy", "--prompt-name", "query").err

    entrenar.json("quantize", MINILM, "-o", "m.gguf", "--type", "f16")
    texts[-1], expected[-1] = texts[-1][:50], peer.encode(texts[-1][:50])
    assert relative_error(our_vectors("m.gguf", texts), expected) < 2e-3
    assert relative_error(peers.embeddings("m.gguf", texts), expected) < 3e-3


@pytest.mark.parametrize(("name", "pooling"), [("bert", "cls"), ("distilbert", "mean")])
def test_an_export_gives_our_vectors_in_llama_cpp(entrenar, job, tmp_path, name, pooling):
    encoders.save(tmp_path / "model", name)
    gates, data = {"q8_0.mrr": {"min": 0.01}}, {"val": "rows.jsonl"}
    path = job(
        TRIPLETS, {"pooling": pooling}, export=["f16", "q8_0", "nf4"], gates=gates, data=data
    )
    assert entrenar.json("train", path)["gates"]["q8_0.mrr"]["passed"]
    expected = our_vectors("runs/job", TEXTS[:2], normalize=True)
    assert relative_error(peers.embeddings("runs/job/model-f16.gguf", TEXTS[:2]), expected) < 3e-3


@pytest.mark.parametrize(
    ("name", "options", "cause"),
    [
        ("bert", {"dense": [(32, 8)]}, "Dense modules"),
        ("bert", {"pooling": "max"}, "pooling, by max"),
        ("roberta", {}, "no architecture for roberta"),
        ("qwen3-embedding", {}, "only BERT's kind"),
    ],
)
def test_what_gguf_cannot_hold(entrenar, tmp_path, name, options, cause):
    save(tmp_path / "model", name, **options)
    assert cause in entrenar.refusal("quantize", "model", "-o", "m.gguf")["message"]
