"""Sampling, against the logits processors of transformers."""

import numpy as np
import pytest
import torch
import transformers

from engine.generation.sampling import SamplingParams, sample_token, token_weights
from tests.support import models


@pytest.mark.parametrize(("top_k", "top_p"), [(None, 1), (5, 1), (None, 0.6), (9, 0.8), (99, 0)])
def test_the_distribution_is_that_of_transformers(top_k, top_p):
    logits = np.random.default_rng(0).normal(0, 2, 50).astype(np.float32)
    scores = torch.tensor(logits[None]) / 0.7
    for warper in (
        transformers.TopKLogitsWarper(top_k or 50),
        transformers.TopPLogitsWarper(top_p),
    ):
        scores = warper(None, scores)
    params = SamplingParams(1, (), 0.7, top_k=top_k, top_p=top_p)
    weights, expected = token_weights(logits, params), scores.softmax(1)[0].numpy()
    np.testing.assert_allclose(weights / weights.sum(), expected, atol=1e-6)
    random = np.random.default_rng(0)
    assert expected[[sample_token(logits, [], params, random) for _ in range(200)]].all()


def test_the_flags_take_effect(entrenar, tiny, tiny_tokenizer):
    def text(*flags):
        asked = "generate", tiny, "red cat", "--raw", "--max-new-tokens", 24
        return entrenar.json(*asked, *flags)["text"]

    ids = torch.tensor([tiny_tokenizer.encode("red cat")])
    theirs = models.load(tiny).generate(ids, max_new_tokens=24, repetition_penalty=1.8)
    expected = tiny_tokenizer.decode(theirs[0, ids.shape[1] :], skip_special_tokens=True)
    assert text("--repetition-penalty", 1.8) == expected != (greedy := text())
    hot = "--temperature", 5, "--seed", 0
    assert text(*hot, "--top-k", 1) == text(*hot, "--top-p", 0) == greedy != text(*hot)
    assert "--temperature" in entrenar.refusal("generate", tiny, "a", "--top-k", 3)["message"]
