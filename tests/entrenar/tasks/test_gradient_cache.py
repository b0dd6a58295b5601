"""An embedding model's batch in micro-batches, against the same batch computed whole."""

import pytest

from tests.support import encoders, tasks
from tests.support.runs import metrics

pytestmark = pytest.mark.slow


def test_cached_gradients_have_the_same_dropout(entrenar, recipe, tmp_path, device):
    encoders.save(tmp_path / "model", "bert", num_hidden_layers=1)

    def steps(run, micro_tokens, **sections):
        path = recipe(
            tasks.triplets(16)[1::2],
            model={"path": "model", "dropout": "auto"},
            task="embed",
            lora={"dropout": 0.1},
            optimizer=tasks.PLAIN_SGD,
            training={"batch_size": 4, "micro_tokens": micro_tokens},
            precision="fp32",
            **sections,
        )
        entrenar.json("train", path, "-o", run)
        return [line[key] for line in metrics(run) for key in ("loss", "grad_norm")]

    whole = steps("whole", "auto")
    assert len(whole) == 4
    assert steps("cached", 50, device=device) == pytest.approx(whole, rel=1e-4)
