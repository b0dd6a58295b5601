"""No state passes between examples, and all of it passes down a prefix tree and into decoding."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from engine.data.batching.bounds import BatchBounds, Sharing
from engine.data.batching.packing import Packer
from engine.data.examples import Example
from engine.generation.kv_cache import DecodePlan, KVCache
from engine.generation.sampling import SamplingParams
from engine.generation.scheduler import Session, generate_with
from engine.graph import dtypes
from engine.models.runnable import open_runnable
from engine.ops.recurrence import CHUNK_SIZE, NO_STATE, Chunk
from engine.runtime.devices import open_device
from tests.support import families, models
from tests.support.parity import adapter_weights, minus, worst
from tests.support.runs import metrics

NEW_FAMILIES = [
    *("qwen3.5, with wider values", "gemma4, multimodal", "gemma4, unified", "lfm2, with biases"),
    *("lfm3", "ministral3, multimodal", "olmo3", "granite4"),
    *("qwen3-moe, with dense layers", "qwen3.5-moe", "gemma4-moe", "gpt-oss, clamped", "lfm2-moe"),
]
TEXT = np.random.default_rng(0).integers(3, 320, 400).tolist()
# They fork after one token, within a chunk and at its edge. One is the start of another.
ROWS = [
    *(TEXT[:131], TEXT[:70], TEXT[:64] + TEXT[200:207], TEXT[:70] + TEXT[210:212]),
    *(TEXT[:1] + TEXT[220:225], TEXT[:66] + TEXT[230:301], TEXT[310:313]),
]
RATE = 1024


@pytest.mark.slow
@pytest.mark.parametrize("name", NEW_FAMILIES)
def test_alone_packed_and_shared_agree_with_peft(entrenar, recipe, tmp_path, name):
    model = families.save(tmp_path / "model", name)
    adapter = families.save_adapter(tmp_path / "start", model)
    peer = models.load(model, adapter, is_trainable=True)
    losses = [peer(x, labels=x).loss * (x.numel() - 1) for x in map(torch.tensor, zip(ROWS))]
    loss = sum(losses) / sum(len(row) - 1 for row in ROWS)
    (RATE * loss).backward()
    expected = models.adapter_tensors(peer, lambda x: x.grad)

    optimizer = {"name": "sgd", "lr": RATE, "clip": 0, "warmup_steps": 0}
    ways = {
        "alone": ({"share_prefixes": False, "micro_tokens": 1}, "save_matmuls"),
        "packed": ({"share_prefixes": False}, "save_nothing"),
        "shared": ({}, {"binomial": 1}),
    }
    for way, (training, policy) in ways.items():
        job = recipe(
            [{"input_ids": row} for row in ROWS],
            model=str(model),
            lora={"init_from": "start"},
            optimizer=optimizer,
            training=training,
            checkpoint_policy=policy,
        )
        assert entrenar.json("train", job, "-o", way)["loss"] == pytest.approx(loss.item(), 1e-5)
        change = minus(adapter_weights(adapter), adapter_weights(f"{way}/adapter"))
        assert worst(change, expected) < 2e-4
        (step,) = metrics(way)
        assert step["tokens"] - step["computed_tokens"] == (way == "shared") * 271


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        "qwen3.5, multimodal",
        "gemma4, multimodal",
        "lfm2, with biases",
        "gpt-oss",
        "gemma4-moe",
        "lfm2-moe",
    ],
)
def test_full_fine_tuning_has_transformers_gradient(entrenar, recipe, tmp_path, name):
    model = families.save(tmp_path / "model", name)
    peer, rows = models.load(model), ROWS[1:4]
    losses = [peer(x, labels=x).loss * (x.numel() - 1) for x in map(torch.tensor, zip(rows))]
    (RATE * sum(losses) / sum(len(row) - 1 for row in rows)).backward()
    optimizer = {"name": "sgd", "lr": RATE, "clip": 0, "warmup_steps": 0, "weight_decay": 0}
    data = [{"input_ids": row} for row in rows]
    entrenar.json("train", recipe(data, model=str(model), lora=False, optimizer=optimizer))
    after = models.load("runs/job/model").state_dict()
    trained = {name: x for name, x in peer.named_parameters() if x.grad is not None}
    changes = {name: (x - after[name]).detach().numpy() for name, x in trained.items()}
    assert worst(changes, {name: x.grad.numpy() for name, x in trained.items()}) < 2e-4
    for name, x in peer.state_dict().items():
        assert name in trained or name == "lm_head.weight" or torch.equal(after[name], x)


@pytest.mark.slow
def test_a_whole_model_with_buffers_resumes(entrenar, recipe, stopped, tmp_path):
    families.save(tmp_path / "model", "gemma4, multimodal")
    job = recipe(model="model", lora=False, training={"batch_size": 2, "max_steps": 3})
    whole = entrenar.json("train", job, "-o", "whole")
    stopped(job, call=2)
    assert entrenar.json("train", job, "--resume")["loss"] == whole["loss"]


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.integers(0, 200), st.integers(1, 70), st.integers(0, 2)), min_size=1))
def test_each_token_has_its_own_prefix_in_its_state(parts):
    """Here a state is the tokens so far."""
    rows = [np.array(TEXT[:shared] + [last] * own, np.int32) for shared, own, last in parts]
    examples = [Example(np.append(x, 0), np.arange(len(x) + 1) > 0) for x in rows]
    for sharing in (None, Sharing(0.5, 40, 0)):
        bounds = BatchBounds.of(examples, len(examples))._replace(sharing=sharing)
        packer = Packer.for_bounds(bounds, 300, open_device("reference"))
        for pack in packer(examples):
            ids, _, _, table, *_ = pack.tokens
            assert len(table) <= packer.limits.sizes["chunks"]
            chunks, seen = [Chunk(*row) for row in table.tolist()], {}
            for root, first in enumerate(chunks):
                states = {NO_STATE: []}  # a tree has no other's
                for chunk in chunks[root : root + first.tree_size]:
                    assert 0 < chunk.tokens <= CHUNK_SIZE
                    state = states[chunk.source]
                    for row in range(chunk.first, chunk.first + chunk.tokens):
                        assert row not in seen
                        state = seen[row] = [*state, ids[row]]
                    states = {chunk.target: state, **states}
            assert sorted(seen) == list(range(len(ids)))
            expected = [x.ids[: i + 1].tolist() for x in pack.examples for i in x.scored]
            assert [seen[row] for row in pack.rows[: pack.scored]] == expected


class CountingCache(KVCache):
    computed = 0

    def next_logits(self, segments):
        self.computed += sum(len(x.ids) for x in segments)
        return super().next_logits(segments)


def greedy(peer, prompt, count):
    ids = list(prompt)
    for _ in range(count):
        ids.append(int(peer(torch.tensor([ids])).logits[0, -1].argmax()))
    return ids[len(prompt) :]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen3.5, multimodal", "lfm2", "gemma4, multimodal"])
def test_batched_generation_copies_the_state_of_shared_prompts(tmp_path, monkeypatch, name):
    """There are more prompts than slots, and each takes several steps to prefill."""
    monkeypatch.setattr("engine.generation.kv_cache.MAX_STEP_TOKENS", 70)
    folder, backend = families.save(tmp_path, name), open_device("cpu")
    model, peer = open_runnable(str(folder)).load(backend, dtypes.float32), models.load(folder)
    prompts = [TEXT[:100], TEXT[:100], TEXT[:90] + TEXT[200:203], TEXT[:30] + TEXT[210:220]]
    prompts += [TEXT[:31], TEXT[:30] + TEXT[230:280]]
    params, answers = SamplingParams(max_new_tokens=3, stop_ids=()), [[] for _ in prompts]
    cache = CountingCache(DecodePlan(model, backend, 4, 110))
    for token in generate_with(cache, prompts, params):
        answers[token.prompt].append(token.token)
    assert answers == [greedy(peer, prompt, 3) for prompt in prompts]
    assert cache.computed == 100 + 1 + 3 + 10 + 1 + 50 + 2 * len(prompts)

    session, prompt = Session(model, backend), TEXT[:20]
    for rewritten in (0, 0, 9):  # tokens at the conversation's end
        answer = [token.token for token in session.generate(prompt, params)]
        assert answer == greedy(peer, prompt, 3)
        prompt = (prompt + answer)[: -rewritten or None] + TEXT[300:304]
    assert [x.token for x in session.generate(prompt, params)] == greedy(peer, prompt, 3)
