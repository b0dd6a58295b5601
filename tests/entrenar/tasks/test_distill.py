"""Distillation, against TRL, and the teachers that it takes."""

import json
from pathlib import Path

import pytest
import torch

from engine.train.objectives import rollouts
from tests.support import families, models, tasks
from tests.support.runs import metrics

pytestmark = pytest.mark.slow

GIVEN = {"name": "distill", "teacher": "teacher", "on_policy": 0}
ONE_STEP = {"batch_size": 6, "max_steps": 1}


@pytest.fixture
def teacher(tmp_path):
    tasks.write_inputs("distill")
    return tmp_path / "teacher"


def reverse_kl(student, teacher, tokenizer, rows):
    """The mean over the rows' trained tokens, in the vocabulary that both models have."""
    batch = models.padded_batch(tokenizer, rows)
    is_trained = batch.pop("labels")[:, 1:] != -100
    with torch.no_grad():
        logits = [model(**batch).logits[:, :-1][is_trained] for model in (student, teacher)]
    s, t = (x[:, : min(y.shape[1] for y in logits)].log_softmax(-1) for x in logits)
    return float((s.exp() * (s - t)).sum(-1).mean())


@pytest.mark.parametrize(
    ("beta", "temperature", "training"),
    [(0, 1, {}), (1, 1, {"micro_tokens": 30}), (0.3, 1.7, {}), (1, 0.8, {"share_prefixes": False})],
)
def test_training_matches_trl(
    entrenar, recipe, tiny, tiny_adapter, teacher, monkeypatch, beta, temperature, training
):
    """TRL is given the answers that we sampled."""
    answers, sample = [], rollouts.sample_answers
    monkeypatch.setattr(
        rollouts, "sample_answers", lambda *x: answers.append(sample(*x)) or answers[-1]
    )
    rows, keys = tasks.prompts(12), {"beta": beta, "temperature": temperature}
    job = recipe(
        rows,
        task=tasks.DISTILL | keys,
        data={"shuffle": False, "chat_template": False},
        lora={"init_from": str(tiny_adapter)},
        optimizer=tasks.PLAIN_SGD,
        training={"batch_size": 4} | training,
    )
    entrenar.json("train", job)
    assert len({len(x) for step in answers for x in step}) <= 6 == max(map(len, answers[0]))
    extra = {"teacher_model": models.load(teacher)}
    trainer = tasks.trl_trainer(
        "distill", tiny, tiny_adapter, rows, 4, 3, extra, shuffle_dataset=False, **keys
    )
    trainer._generate_single_turn = lambda *_, **__: answers.pop(0)
    tasks.assert_trains_alike(trainer, tiny_adapter, {})


@pytest.mark.parametrize("family", ["gemma2", "qwen3.5, multimodal", "mixtral", "phi4", "gpt2"])
@pytest.mark.parametrize("policy", ["save_all", "binomial"])
def test_a_teacher_of_another_family(entrenar, recipe, tiny, tiny_tokenizer, family, policy):
    families.save(Path("teacher"), family)
    rows = [
        {"messages": [{"role": "system", "content": tasks.SYSTEM}, *x["messages"]]}
        for x in models.conversations(6)
    ]
    job = recipe(rows, task=GIVEN, training=ONE_STEP, checkpoint_policy=policy)
    expected = reverse_kl(models.load(tiny), models.load("teacher"), tiny_tokenizer, rows)
    assert entrenar.json("train", job)["loss"] == pytest.approx(expected, 1e-4)


@pytest.mark.parametrize("size", [320, 400])
def test_vocabularies_that_differ_in_padding(entrenar, recipe, tiny, tiny_tokenizer, size, device):
    models.save_model(Path("teacher"), vocab_size=size)
    rows = models.conversations(6)
    job = recipe(rows, task=GIVEN, training=ONE_STEP, lora=False, device=device, precision="fp32")
    expected = reverse_kl(models.load(tiny), models.load("teacher"), tiny_tokenizer, rows)
    assert entrenar.json("train", job)["loss"] == pytest.approx(expected, 1e-4)


def test_the_student_never_samples_its_padding(entrenar, recipe, teacher, monkeypatch):
    models.save_model(Path("student"), vocab_size=2000)
    seen, answered = set(), rollouts.answered
    monkeypatch.setattr(rollouts, "answered", lambda x, y: seen.update(y) or answered(x, y))
    entrenar.json("train", recipe(tasks.prompts(8), model="student", task=tasks.DISTILL))
    assert 200 < max(seen) < 328


def test_another_vocabulary_is_refused(entrenar, recipe, teacher):
    models.save_tokenizer(teacher, markers=["<|other|>"])
    message = entrenar.refusal("validate", recipe(task=GIVEN))["message"]
    assert "token 3 is '<|other|>' there" in message
    assert "generate TEACHER --data" in message


def test_another_template_is_warned_of(entrenar, recipe, teacher):
    assert "warning" not in entrenar("validate", recipe(task=GIVEN)).err
    models.save_tokenizer(teacher, "{{ bos_token * 2 }}" + models.CHATML)
    assert "another chat template" in entrenar("validate", recipe(task=GIVEN)).err
    job = recipe(task=GIVEN, data={"chat_template": {"from": "teacher"}})
    assert "another chat template" not in entrenar("validate", job).err


@pytest.mark.parametrize("form", ["nf4", "int8", "saved in nf4", "gguf"])
def test_a_quantized_teacher(entrenar, recipe, tiny, tiny_tokenizer, form):
    folder = models.save_model(Path("teacher"), hidden_size=64, intermediate_size=128)
    named = {"path": "teacher", "quantize": form}
    if form in ("saved in nf4", "gguf"):
        named, kind = ("t.gguf", "q8_0") if form == "gguf" else ("packed", "nf4")
        entrenar.json("quantize", folder, "--type", kind, "-o", named)
    rows, peer = models.conversations(6), folder
    loss = entrenar.json("train", recipe(rows, task=GIVEN | {"teacher": named}))["loss"]
    if "nf4" in form:
        peer = models.save_through_nf4(Path("widened"), folder)
    expected = reverse_kl(models.load(tiny), models.load(peer), tiny_tokenizer, rows)
    assert loss == pytest.approx(expected, 1e-4 if "nf4" in form else 0.02)
    assert "nf4" in form or loss != pytest.approx(expected, 1e-6)


@pytest.mark.parametrize(
    "options",
    [{}, {"use_dora": True}, {"modules_to_save": ["embed_tokens", "lm_head", "norm"]}, None],
    ids=str,
)
def test_a_teacher_on_the_student_s_base(
    entrenar, recipe, tiny, tiny_adapter, tiny_tokenizer, device, options
):
    """With None, the teacher is the base itself."""
    adapter = options is not None and models.save_adapter(Path("teacher"), tiny, 0.2, **options)
    rows, task = models.conversations(6), GIVEN | ({} if adapter else {"teacher": str(tiny)})
    keys = {"lora": {"init_from": str(tiny_adapter)}, "device": device, "precision": "fp32"}
    peers = models.load(tiny, tiny_adapter), models.load(tiny, adapter)
    expected = reverse_kl(*peers, tiny_tokenizer, rows)
    assert entrenar.json("train", recipe(rows, task=task, **keys))["loss"] == pytest.approx(
        expected, 1e-4
    )


@pytest.mark.parametrize("quantize", ["none", "nf4"])
def test_the_teacher_is_planned_and_a_shared_base_only_once(entrenar, recipe, quantize):
    sizes = {"hidden_size": 256, "intermediate_size": 1024}
    base, _ = (models.save_model(Path(x).absolute(), **sizes) for x in ("base", "teacher"))
    models.save_adapter(Path("adapter"), base, r=1)

    def weights(task):
        job = recipe(model={"path": "base", "quantize": quantize}, task=task)
        return entrenar.json("plan", job)["policies"]["save_all"]["weights_bytes"]

    alone = weights("sft")
    assert alone < weights(GIVEN | {"teacher": "adapter"}) < 1.05 * alone
    other = {"path": "teacher", "quantize": quantize}
    assert weights(GIVEN | {"teacher": other}) == pytest.approx(2 * alone, 0.01)


def test_a_mixture_samples_in_its_share_of_the_steps(entrenar, recipe, teacher):
    task = tasks.DISTILL | {"on_policy": 0.4}
    entrenar.json(
        "train", recipe(task=task, training={"batch_size": 2}, data={"val": "rows.jsonl"})
    )
    assert [x["step"] for x in metrics("runs/job") if "answer_tokens" in x] == [3, 5]
    texts = recipe([{"text": "red cat"}], task=task)
    assert "a text has no prompt" in entrenar.refusal("validate", texts)["message"]


@pytest.mark.parametrize("task", [GIVEN, tasks.DISTILL], ids=["given", "sampled"])
def test_eval_gives_the_run_s_own_metrics(entrenar, recipe, teacher, task):
    keys = {"data": {"val": "rows.jsonl"}, "eval": {"metrics": ["chrf"], "max_new_tokens": 4}}
    gates = {"eval_loss": {"better_than": "baseline"}}
    run = entrenar.json("train", recipe(task=task, training={"epochs": 6}, gates=gates, **keys))
    found = entrenar.json("eval", "runs/job")
    assert (found["loss"], found["chrf"]) == pytest.approx((run["eval_loss"], run["chrf"]), 1e-4)


def test_a_changed_teacher_ends_the_run_and_its_cached_baseline(entrenar, recipe, teacher, stopped):
    job = recipe(task=GIVEN, training={"batch_size": 2}, data={"val": "rows.jsonl"})
    first = entrenar.json("train", job, "-o", "first")["baseline"]
    stopped(job, call=2)
    models.save_model(teacher, hidden_size=48, num_hidden_layers=3, initializer_range=0.3)
    assert "teacher or reward models" in entrenar.refusal("train", job, "--resume")["message"]
    assert entrenar.json("train", job, "-o", "second")["baseline"] != first


def test_the_teacher_is_never_overwritten(entrenar, recipe):
    entrenar.json("train", recipe(), "-o", "teacher")
    assert entrenar("train", recipe(task=GIVEN), "-o", "teacher", "--overwrite").status == 2
    assert json.loads(Path("teacher/summary.json").read_text())["task"] == "sft"


def test_init_takes_a_teacher(entrenar, tiny, teacher):
    models.write_rows(Path("a.jsonl"), [{"question": "red cat"}] * 3)
    entrenar.json("init", "--model", tiny, "--data", "a.jsonl", "--teacher", "teacher")
    flags = "--set=task.max_new_tokens=3", "--set=task.teacher.quantize=int8", "--set=device=cpu"
    assert "teacher in int8" in entrenar("train", "recipe.yaml", *flags).err
