"""Which rows `data.val` holds out, and which `limit` and `sample` take."""

import numpy as np
import pytest

from engine.data.splitting import held_out
from tests.support.rows import turns


@pytest.fixture
def kept(entrenar, recipe):
    """Gives the rows that stay in the training data, and the count of the others."""

    def split(rows, val=0.2, **sections):
        data = {"val": val, **sections.pop("data", {})}
        every = entrenar.json(
            "validate",
            recipe(rows, data=data | {"val": None, "split_by": "prompt"}, **sections),
            "--show",
            999,
        )
        found = entrenar.json("validate", recipe(rows, data=data, **sections), "--show", 999)
        step = len(every["examples"]) // len(rows)
        train = found["examples"][::step]
        pairs = zip(rows, every["examples"][::step], strict=True)
        return [row for row, example in pairs if example in train], found["val_rows"]

    return split


def tree(number, answer):
    return {"prompt": f"Tree {number}?", "completion": answer}


GREETING = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]
KINDS = {
    "answers": (lambda n, x: tree(n, x), {}),
    "spacing": (lambda n, x: {"prompt": f"Tree {n}?" + " " * len(x), "completion": x}, {}),
    "all tokens": (lambda n, x: tree(n, x), {"data": {"train_on": "all"}}),
    "beginnings": (lambda n, x: turns(*[f"Tree {n}?", "oak"] * len(x)), {}),
    "greeting": (lambda n, x: {"messages": GREETING + turns(f"Tree {n}?", x)["messages"]}, {}),
    "pairs": (lambda n, x: {"prompt": f"Tree {n}?", "chosen": x, "rejected": "z"}, {"task": "dpo"}),
    "ids": (lambda n, x: {"input_ids": [3, 10 + n, len(x)], "labels": [-100, -100, len(x)]}, {}),
}


@pytest.mark.parametrize("kind", KINDS)
def test_rows_that_share_a_prompt_stay_on_one_side(kept, kind):
    make, sections = KINDS[kind]
    groups = [[make(number, answer) for answer in ("a", "bb", "ccc")] for number in range(10)]
    train, held = kept([row for rows in zip(*groups, strict=True) for row in rows], **sections)
    assert held == 6
    assert sorted(sum(row in train for row in rows) for rows in groups) == [0] * 2 + [3] * 8


@pytest.mark.parametrize(
    "make",
    [
        lambda n: [turns("Hi", "Hello", *[f"Tree {n}?", "oak"] * count) for count in (1, 2, 3)],
        lambda n: [turns(["Hi", "Ho"][n % 2], "Hello", f"Tree {n}?", x) for x in "abc"],
        lambda n: [turns(f"Task {n % 3}", x) | {"system": f"Page {n}"} for x in "abc"],
        lambda n: [turns(*"abcdef", f"Tree {n}?", x) for x in "abc"],
    ],
    ids=["beginnings", "two greetings", "documents", "few-shot"],
)
def test_rows_that_open_alike_are_grouped_by_what_follows(kept, make):
    groups = [make(number) for number in range(20)]
    train, held = kept([row for rows in groups for row in rows], val=0.1)
    assert held == 6
    assert sorted(sum(row in train for row in rows) for rows in groups) == [0] * 2 + [3] * 18


@pytest.mark.parametrize("make", [lambda n: {"text": f"t {n}"}, lambda n: tree(0, f"joke {n}")])
def test_rows_without_prompts_to_tell_apart_go_with_their_duplicates(kept, make):
    train, held = kept([make(number % 10) for number in range(40)])
    assert (len(train), held) == (32, 8)


def test_split_by_row_is_the_split_of_format_1(kept, entrenar, recipe):
    rows = [tree(number // 2, str(number)) for number in range(10)]
    train, _ = kept(rows, data={"split_by": "row"})
    # The rows that a run of format 1 holds out of any ten.
    assert [rows.index(row) for row in rows if row not in train] == [2, 9]
    assert "no effect" in entrenar.refusal("validate", recipe(data={"split_by": "row"}))["message"]


def test_classes_are_held_out_in_proportion_and_counted_without_those(entrenar, recipe):
    sizes = {"a": 50, "b": 30, "c": 10, "d": 5, "e": 1}
    rows = [{"text": f"{x} {i}", "label": x} for x, size in sizes.items() for i in range(size)]
    outcome = entrenar("validate", recipe(rows, task="classify", data={"val": 0.2}))
    assert "a (40), b (24), c (8), d (4), e (1)" in outcome.err


def test_any_split_keeps_groups_whole_and_is_near_its_size():
    choose = np.random.default_rng(0)
    for _ in range(300):
        groups = choose.zipf(1.5, choose.integers(20, 200)) % 50 + choose.integers(40, size=1)
        groups = np.append(groups, np.arange(100, 110))
        fraction = choose.uniform(0.02, 0.6)
        held = held_out(groups, groups % 3, fraction)
        assert not set(groups[held]) & set(groups[~held])
        assert 0 < held.sum() < len(held)
        assert abs(held.sum() - fraction * len(held)) <= np.bincount(groups).max() / 2 + 1


def test_limit_says_that_it_leaves_classes_out_and_sample_draws_from_all(entrenar, recipe):
    rows = [{"text": f"t {number}", "label": f"c{number // 20}"} for number in range(100)]
    job = recipe(rows, task="classify")
    assert (
        "only 2 of its 5 classes; sample: 30"
        in entrenar("validate", job, "--set", "data.train.limit=30").err
    )

    def drawn(*settings):
        flags = [x for setting in settings for x in ("--set", setting)]
        return entrenar.json("validate", job, *flags, "--show", 999)["examples"]

    every, first = drawn(), drawn("data.train.sample=30")
    assert (len(first), len({x["label"] for x in first})) == (30, 5)
    assert [x for x in every if x in first] == first
    assert drawn("data.train.sample=30", "training.seed=1") != first
    assert drawn("data.train.sample=500") == every
    assert all(x in every[:50] for x in drawn("data.train.sample=30", "data.train.limit=50"))


def test_spellings_of_a_label_are_one_class_unless_both_are_listed(entrenar, recipe):
    names = ["Spam", "spam", "spam", "not spam", "Not_Spam", "C", "C++", "-1", "1"]
    job = recipe([{"text": f"t {i}", "label": x} for i, x in enumerate(names)], task="classify")
    assert "-1 (1), 1 (1), C (1), C++ (1), not spam (2), spam (3)" in entrenar("validate", job).err
    listed = "task.labels=[Spam, spam, NOT SPAM, c, c++, '-1', '1']"
    assert "Spam (1), spam (2), NOT SPAM (2)" in entrenar("validate", job, "--set", listed).err
