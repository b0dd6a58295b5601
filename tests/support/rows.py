"""Writing rows, and seeing what they become."""

import pytest


def turns(*texts):
    return {
        "messages": [
            {"role": ("user", "assistant")[i % 2], "content": x} for i, x in enumerate(texts)
        ]
    }


@pytest.fixture
def examples(entrenar, recipe):
    def show(rows, **sections):
        return entrenar.json("validate", recipe(rows, **sections), "--show", len(rows))["examples"]

    return show


def trained_text(tokenizer, example):
    return tokenizer.decode([token for token in example["labels"] if token != -100])
