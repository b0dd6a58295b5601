"""Making a tiny model say what a test needs, through the real decoding loop."""

from itertools import cycle

import pytest
import transformers


@pytest.fixture(scope="session")
def tiny_tokenizer(tiny):
    return transformers.AutoTokenizer.from_pretrained(tiny)


@pytest.fixture
def saying(tiny_tokenizer, monkeypatch):
    """Makes the model give this answer, and then stop, to one prompt after another."""

    def script(text):
        ids = tiny_tokenizer.encode(f"{text}<|im_end|>", add_special_tokens=False)
        tokens = cycle(ids)
        monkeypatch.setattr("engine.generation.scheduler.sample_token", lambda *_: next(tokens))
        return len(ids)

    return script


@pytest.fixture
def answering(tiny_tokenizer, monkeypatch):
    """Makes the model give the answer that a dict has for the last message of each prompt."""

    def script(answers):
        def next_token(logits, ids, *_):
            prompt, _, said = tiny_tokenizer.decode(ids).rpartition(
                "<|im_end|>\n<|im_start|>assistant\n"
            )
            answer = answers[prompt.rpartition("<|im_start|>")[2].partition("\n")[2]]
            whole = tiny_tokenizer.encode(f"{answer}<|im_end|>", add_special_tokens=False)
            return whole[len(tiny_tokenizer.encode(said, add_special_tokens=False))]

        monkeypatch.setattr("engine.generation.scheduler.sample_token", next_token)

    return script
