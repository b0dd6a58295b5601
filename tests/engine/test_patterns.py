"""Regular expressions that would never finish, wherever one can be given."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from engine import patterns
from engine.errors import InputError
from engine.host import pattern_worker

ENDLESS, BAIT = "^(a+)+$", "a" * 60 + "b"
ENDLESS_ON_NAMES = "(.|.|.)*!"


@pytest.fixture(autouse=True)
def short_limit(monkeypatch):
    monkeypatch.setattr(pattern_worker, "SECONDS", 0.1)
    patterns._stop()
    yield
    patterns._stop()


def test_any_thread_is_refused_and_the_others_are_answered():
    with ThreadPoolExecutor(4) as pool:
        endless = pool.submit(patterns.search, ENDLESS, BAIT)
        others = pool.map(lambda n: patterns.search(r"(\d+)(x)?", f"é\ud800\n{n}"), range(50))
        assert list(others) == [[str(n), None] for n in range(50)]
    with pytest.raises(InputError, match=r"takes more than 0\.1 s"):
        endless.result()


def test_many_slow_matches_add_up():
    with pytest.raises(InputError, match="takes more than"):
        [patterns.search(ENDLESS, "a" * 20 + "b") for _ in range(200)]


def test_extract(entrenar, recipe, tiny):
    rows = [{"prompt": "red", "completion": BAIT}] * 200
    job = recipe(rows, data={"val": "rows.jsonl"}, eval={"extract": ENDLESS})
    scoring = "eval", tiny, "--data", "rows.jsonl", "--generate", "--extract", ENDLESS
    for command in (scoring, ("validate", job)):
        assert entrenar.refusal(*command)["message"].count("takes more than") == 1


def test_a_reward(entrenar, recipe):
    rewards = [{"name": "regex", "pattern": "(|){60}(?!)"}]
    task = {"name": "grpo", "rewards": rewards, "max_new_tokens": 1, "num_generations": 2}
    error = entrenar.refusal("train", recipe([{"prompt": "red"}], task=task), status=1)
    assert ("takes more than" in error["message"], error["line"]) == (True, 1)


def test_a_recipes_rank_pattern(entrenar, recipe):
    error = entrenar.refusal("validate", recipe(lora={"rank_pattern": {ENDLESS_ON_NAMES: 4}}))
    assert error["message"].startswith("lora.rank_pattern: the pattern")


@pytest.mark.parametrize("key", ["target_modules", "exclude_modules", "alpha_pattern"])
def test_an_adapters_patterns(entrenar, tiny_adapter, key):
    file = Path(shutil.copytree(tiny_adapter, "adapter"), "adapter_config.json")
    value = {ENDLESS_ON_NAMES: 4} if key == "alpha_pattern" else ENDLESS_ON_NAMES
    file.write_text(json.dumps(json.loads(file.read_text()) | {key: value}))
    error = entrenar.refusal("generate", "adapter", "red")
    assert ("takes more than" in error["message"], "adapter" in error["file"]) == (True, True)


def test_a_tokenizers_pattern(entrenar, recipe, tiny):
    file = Path(shutil.copytree(tiny, "model"), "tokenizer.json")
    split = {"type": "Split", "behavior": "Isolated", "invert": False}
    split["pattern"] = {"Regex": r"(a*)*\1c"}
    file.write_text(json.dumps(json.loads(file.read_text()) | {"pre_tokenizer": split}))
    job = recipe([{"text": BAIT + "c"}] * 200, model="model")
    assert entrenar.refusal("validate", job)["file"] == str(file.absolute())
