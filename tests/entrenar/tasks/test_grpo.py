"""GRPO against TRL, and its reward functions."""

import json
import runpy
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

from engine.generation.sampling import SamplingParams
from engine.generation.scheduler import generate
from engine.graph import dtypes
from engine.models.pretrained import PretrainedModel
from engine.runtime.devices import open_device
from engine.train import rewards
from tests.support import families, models, tasks
from tests.support.runs import assert_same, checkpoints, metrics, weights


@pytest.fixture
def job(recipe, tmp_path):
    def write(task=None, code=tasks.REWARDS, rows=None, **sections):
        (tmp_path / "rewards.py").write_text(code)
        sections = {"optimizer": tasks.PLAIN_SGD, "training": {"batch_size": 2}} | sections
        return recipe(rows or tasks.prompts(4), task=tasks.GRPO | (task or {}), **sections)

    return write


@pytest.fixture
def as_in_trl(entrenar, job, tiny, tiny_adapter):
    """TRL is handed the answers that we sampled."""

    def compare(options, model=tiny, adapter=tiny_adapter, **sections):
        task = {"rewards": ["rewards.py:letters", {"name": "rewards.py:choosy", "weight": -0.3}]}
        data = {"shuffle": False, "chat_template": False}
        path = job(
            task | options,
            model=str(model),
            data=data,
            lora={"init_from": str(adapter)},
            **sections,
        )
        steps = entrenar.json("train", path)["steps"]
        sampled = iter(Path("answers.jsonl").read_text().splitlines())
        code = runpy.run_path("rewards.py")

        def rollout(prompts, trainer):
            ids = trainer.processing_class(prompts)["input_ids"]
            return {
                "prompt_ids": ids,
                "completion_ids": json.loads(next(sampled)),
                "logprobs": None,
            }

        trainer = tasks.trl_trainer(
            "grpo", model, adapter, tasks.prompts(4), 8, steps,
            {"reward_funcs": [code["letters"], code["choosy"]], "rollout_func": rollout},
            num_generations=4, reward_weights=[1, -0.3], shuffle_dataset=False, **options,
        )  # fmt: skip
        names = {"kl": "kl"} if options.get("beta") else {}
        names |= {} if "num_iterations" in options else {"reward": "reward"}
        tasks.assert_trains_alike(trainer, adapter, names)
        return trainer.state.log_history

    return compare


@pytest.mark.slow
@pytest.mark.parametrize("training", [{}, {"micro_tokens": 30}, {"share_prefixes": False}], ids=str)
@pytest.mark.parametrize("options", [{}, {"temperature": 0.6, "beta": 0.5}], ids=str)
def test_the_update_matches_trl(as_in_trl, options, training):
    as_in_trl(options, training={"batch_size": 2, "epochs": 2} | training)


def test_clipping_matches_trl_on_every_device(as_in_trl, device):
    log = as_in_trl(
        {"num_iterations": 3, "epsilon": 0.05, "beta": 0.1}, device=device, precision="fp32"
    )
    assert any(line.get("clip_ratio/region_mean") for line in log)


def test_the_temperature_comes_after_a_cap_on_the_logits(as_in_trl, tmp_path):
    model = families.save(tmp_path / "model", "gemma2", attn_logit_softcapping=None)
    as_in_trl({"temperature": 0.5}, model, models.save_adapter(tmp_path / "adapter", model))


def test_answers_are_drawn_from_the_models_distribution(tiny):
    backend, prompt, draws = open_device("cpu"), list(range(10, 30)), 4000
    model = PretrainedModel.open(str(tiny)).load(backend, dtypes.float32)
    counts = Counter(
        x.token for x in generate(model, backend, [prompt] * draws, SamplingParams(1, [], 0.4))
    )
    logits = models.load(tiny)(torch.tensor([prompt])).logits[0, -1]
    expected = draws * torch.softmax(logits / 0.4, 0).detach().numpy()
    observed = np.array([counts[token] for token in range(len(expected))])
    assert (abs(observed - expected) < 5 * np.sqrt(expected + 1)).all()


@pytest.mark.parametrize("value", ["0.1", "None", "float('nan')"])
def test_equal_rewards_change_nothing(entrenar, job, tiny_adapter, value):
    code = f"def letters(completions): return [{value}] * len(completions)"
    outcome = entrenar(
        "train", job({"num_generations": 3}, code, lora={"init_from": str(tiny_adapter)})
    )
    assert (outcome.status, "nothing was learnt" in outcome.err) == (1, True)
    assert {(x["loss"], x["grad_norm"], x["computed_tokens"]) for x in metrics("runs/job")} == {
        (0, 0, 0)
    }


def test_rewards_are_learnt(entrenar, job):
    path = job(
        {
            "rewards": [{"name": "regex", "pattern": "^[a-z]"}],
            "num_generations": 8,
            "max_new_tokens": 2,
        },
        rows=tasks.prompts(16),
        data={"val": 0.25},
        lora=False,
        optimizer={"lr": 0.01},
        training={"batch_size": 4, "epochs": 10, "eval_every": 10, "patience": 5},
    )
    assert entrenar.json("train", path)["reward"] == metrics("runs/job")[-1]["eval_reward"] == 1
    steps = [line["reward"] for line in metrics("runs/job") if "loss" in line]
    assert np.mean(steps[:3]) + 0.3 < np.mean(steps[-3:])


def test_exact_match_as_a_reward_and_as_a_metric(entrenar, job, tiny):
    rows = tasks.prompts(4)
    models.write_rows(Path("in.jsonl"), rows)
    entrenar.json("generate", tiny, "--data", "in.jsonl", "-o", "out.jsonl", "--max-new-tokens", 6)
    said = [json.loads(line)["generated"] for line in Path("out.jsonl").read_text().splitlines()]
    rows = [
        row | {"answer": f"{x.strip()[:2]} and so on"}
        for row, x in zip(rows, [*said[:3], "##"], strict=True)
    ]
    path = job(
        {"rewards": ["exact_match"]},
        rows=rows,
        data={"val": "rows.jsonl"},
        eval={"extract": r"(?s)\s*(..)"},
        optimizer={"lr": 1e-9},
    )
    result = entrenar.json("train", path)
    assert result["reward"] == result["exact_match"] == 0.75
    flags = ["--generate", "--max-new-tokens", 6, "--extract", r"(?s)\s*(..)"]
    assert entrenar.json("eval", "runs/job", "--data", "rows.jsonl", *flags)["exact_match"] == 0.75


@pytest.mark.parametrize(
    ("text", "is_json"),
    [
        (' {"a": [1]}\n', True),
        ("[]", True),
        ("7", False),
        ("[NaN]", False),
        ("{} x", False),
        ("[" * 10**5, False),
    ],
    ids=range(6),
)
def test_the_json_reward(text, is_json):
    assert rewards.is_json(rewards.Answer(None, [], text)) == is_json


def test_a_function_is_given_what_trl_gives(entrenar, job):
    code = """
import asyncio, json
from concurrent.futures import ProcessPoolExecutor
turn = asyncio.Semaphore(1)

def half(x):
    return x / 2

async def wait():
    async with turn:
        await asyncio.sleep(0)

async def letters(log_metric, log_extra, **arguments):
    await asyncio.gather(wait(), wait())
    with ProcessPoolExecutor(1) as pool:
        log_metric("half", pool.submit(half, 3).result())
    print("thinking aloud")
    arguments["trainer_state"] = vars(arguments["trainer_state"])
    json.dump(arguments, open("given.json", "w"))
    arguments["facts"][0].clear()
    return [True, False] * 2
"""
    question = [{"role": "user", "content": "red"}]
    rows = [{"q": question, "facts": {"n": 1.5}, "completion": "cat"}]
    path = job(
        code=code,
        rows=rows,
        data={"columns": {"prompt": "q"}, "system": "blue"},
        training={"epochs": 3},
    )
    entrenar.json("train", path)
    assert [line["rewards/half"] for line in metrics("runs/job")] == [1.5] * 3
    given = json.loads(Path("given.json").read_text())
    assert given["prompts"] == given["q"] == [question] * 4
    assert given["facts"] == [{"n": 1.5}] * 4
    assert given["trainer_state"] == {"global_step": 2, "max_steps": 3}
    tokenizer = transformers.AutoTokenizer.from_pretrained("runs/job/adapter")
    texts = tokenizer.batch_decode(given["completion_ids"], skip_special_tokens=True)
    assert given["completions"] == [[{"role": "assistant", "content": text}] for text in texts]


def test_a_function_that_raises_is_told_with_its_row_and_can_be_mended(entrenar, job):
    rows = [row | {"n": n} for row, n in zip(tasks.prompts(6), [1, 2, 3, 0, 5, 6], strict=True)]
    code = (
        "def letters(completions, n):\n    return [len(x) + 0 / y for x, y in zip(completions, n)]"
    )
    path = job(code=code, rows=rows, data={"shuffle": False})
    error = entrenar.refusal("train", path, status=1)
    assert (Path(error["file"]).name, error["line"], checkpoints("runs/job")) == (
        "rows.jsonl",
        4,
        [1],
    )
    assert "letters raised ZeroDivisionError" in error["message"]
    assert error["message"].endswith("rewards.py:2)")

    Path("rewards.py").write_text(code.replace("0 / y", "0"))
    assert "task.rewards has changed" in entrenar("train", path, "--resume").err
    entrenar.json("train", path, "-o", "whole")
    assert_same("runs/job")
    entrenar.json("train", "whole/recipe.yaml", "-o", "again")
    assert weights("again") == weights("whole")


@pytest.mark.parametrize(
    ("result", "message"),
    [
        ("1.0", "must return a list of numbers"),
        ("['1'] * len(completions)", "must return a list of numbers"),
        ("dict(enumerate(completions))", "must return a list of numbers"),
        ("[1.0]", "one reward for each answer"),
        ("[float('inf')] * len(completions)", "infinite"),
        ("[1.0] * 4", "lines 1, 2 together"),
        ("exit(0)", "raised SystemExit"),
    ],
)
def test_a_wrong_result_ends_the_run(entrenar, job, result, message):
    path = job(code=f"def letters(completions): return {result}", data={"shuffle": False})
    assert message in entrenar.refusal("train", path, status=1)["message"]


@pytest.mark.parametrize(
    ("task", "sections", "message"),
    [
        ({"rewards": ["exact_match"]}, {}, "exact_match needs an answer"),
        ({"rewards": ["exact"]}, {}, "should be exact_match, regex, json, file.py:function"),
        ({"rewards": ["regex"]}, {}, "needs one"),
        ({"rewards": [{"name": "regex", "pattern": "("}]}, {}, "should be a regular expression"),
        ({"rewards": ["rewards.py:leters"]}, {}, "did you mean 'letters'?"),
        ({}, {"code": "def letters(completions, leter): ..."}, "did you mean 'letter'?"),
        ({"rewards": ["lost.py:f"]}, {}, "no such file for task.rewards"),
        ({"rewards": [{"name": "json", "weight": 0}]}, {}, "weight of 0"),
        ({"num_generations": 1}, {}, "greater than or equal to 2"),
        ({}, {"data": {"overlong": "truncate"}}, "truncated prompt"),
        (
            {},
            {"data": {"val": 0.5}, "gates": {"eval_loss": {"max": 1}}},
            "a metric that this task has",
        ),
        (
            {},
            {"data": {"val": 0.5}, "gates": {"exact_match": {"min": 1}}},
            "exact_match needs answers",
        ),
        ({}, {"eval": {"extract": "(a)"}}, "no effect without data.val"),
    ],
)
def test_what_validate_refuses(entrenar, job, task, sections, message):
    assert message in entrenar.refusal("validate", job(task, **sections))["message"]
