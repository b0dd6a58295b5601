"""Several ranks train as one does, through the command."""

import json
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load

from engine.backends.cuda import driver
from engine.host import resources
from tests.support import models, ranks
from tests.support.parity import minus, worst
from tests.support.runs import metrics, summary, weights
from tests.support.uneven import ADAMW, SGD, assert_alike

pytestmark = pytest.mark.slow

EMULATED = """
from engine.backends.cuda.backend import CudaBackend
from engine.runtime import devices
from tests.support.emulated_gpu import EmulatedGpu
devices.driver.device_count = lambda: {gpus}
devices._cuda = lambda index: CudaBackend(EmulatedGpu(index))
"""


@pytest.mark.parametrize(("count", "optimizer", "change"), [(2, *SGD), (3, *ADAMW)], ids=["2", "3"])
@pytest.mark.parametrize(("task", "lora"), [("sft", {}), ("dpo", {}), ("sft", False)], ids=str)
def test_two_and_three_ranks_train_as_one(alone, uneven, task, lora, count, optimizer, change):
    start = alone(path := uneven(task, optimizer, lora=lora))
    assert len({x["tokens"] for x in metrics("one") if "tokens" in x}) > 3
    assert ranks.trained(count, path, "-o", "several")["ranks"] == count
    assert_alike("several", "one", start, change)


@pytest.mark.parametrize(
    ("task", "lora"),
    [
        ("sft", {"dropout": 0.2, "dora": True, "lr_ratio": 2}),
        ("orpo", {}),
        ("grpo", {}),
        ("grpo", False),
        ("kto", {}),
        ("distill", False),
        ("reward", {}),
        ("classify", False),
        ("embed", {"dropout": 0.2}),
    ],
    ids=str,
)
def test_so_do_the_other_tasks_and_adapters(alone, uneven, task, lora):
    start = alone(path := uneven(task, lora=lora))
    Path("answers.jsonl").unlink(missing_ok=True)
    ranks.trained(3, path, "-o", "three")
    assert_alike("three", "one", start, SGD[1])
    if task == "grpo":  # the rewards are called on the leader, with whole steps
        calls = [len(json.loads(x)) for x in Path("answers.jsonl").read_text().splitlines()]
        assert calls == [20, 5, 20, 5, 4, 5, 5]  # the last is the baseline


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_every_rank_computes_with_the_rounded_master_weights(alone, uneven, precision):
    """A classifier's head stays in float32 among the 16-bit weights."""
    sections = {"lora": False, "precision": precision, "eval": {"baseline": False}}
    start = alone(path := uneven("classify", **sections))
    change = """
import numpy
def note(executor, *_):
    slots, read = executor.step.weights.slots, executor.backend.read
    values = {k: read(x.within(x.weight.data)).astype("f4") for k, x in slots.items()}
    numpy.savez(f"rank-{rank}", **values)
on_call("engine.train.executor:Executor.forward", None, note)
"""
    ranks.trained(3, path, "-o", "three", change=change)
    saved = load(weights("three"))
    for rank in range(3):
        for name, values in np.load(f"rank-{rank}.npz").items():
            dtype = {"bf16": "bfloat16", "fp16": "float16"}[precision]
            rounded = saved[name].astype("float32" if name == "score.weight" else dtype)
            np.testing.assert_array_equal(values, rounded.astype("float32"))
    assert worst(*(minus(load(weights(x)), start) for x in ("three", "one"))) < 0.1


def test_an_overflow_on_one_rank_skips_the_step_on_all(entrenar, uneven):
    path = uneven(lora=False, precision={"compute": "fp16", "initial_scale": 64})
    change = """
import numpy
def overflow(exchange):
    gradient = exchange._weights.gradient.data
    gradient.device.write(gradient.select(0), numpy.inf)
if rank == 1:
    on_call("engine.train.data_parallel:DataParallel.sum_gradient", 2, overflow)
"""
    assert ranks.trained(2, path, change=change)["skipped_steps"] == 1
    steps = [x for x in metrics("runs/job") if "loss" in x]
    assert [(x["skipped"], x["loss_scale"]) for x in steps[:3]] == [(0, 64), (1, 64), (0, 32)]


def test_early_stopping_keeps_the_best_of_sharded_weights(alone, uneven):
    training = {"max_steps": 12, "eval_every": 1, "patience": 2}
    path = uneven("sft", {"name": "sgd", "lr": 3}, training, lora=False, eval={"max_new_tokens": 2})
    start, one = alone(path), summary("one")
    three = ranks.trained(3, path, "-o", "three")
    assert one["best_step"] == three["best_step"] < three["steps"] == one["steps"] < 12
    assert_alike("three", "one", start, SGD[1])


def test_exact_match_is_over_all_ranks_questions(entrenar, recipe):
    rows = [{"prompt": f"{word} the", "completion": " cat"} for word in models.WORDS[:8]]
    models.write_rows(
        Path("val.jsonl"), [*rows[:3], *(x | {"completion": " dog"} for x in rows[:2])]
    )
    path = recipe(
        rows,
        data={"val": "val.jsonl", "test": "rows.jsonl"},
        lora=False,
        optimizer={"lr": 1e-2},
        training={"max_steps": 25},
        eval={"max_new_tokens": 6},
    )
    found = ranks.trained(3, path)
    assert [x["exact_match"] for x in (found, found["baseline"], found["test"])] == [3 / 5, 0, 1]


def test_the_work_is_divided_and_only_the_leader_writes(entrenar, uneven, tmp_path):
    """The others run in a folder of their own, as they would on another machine."""
    path = uneven()
    (tmp_path / "elsewhere").mkdir()
    change = f"""
from pathlib import Path
from engine.host import resources
from engine.data.cache import token_cache
def note(what):
    with open("{tmp_path}/notes", "a") as file:
        print(rank, what, file=file)
if rank:
    os.chdir("elsewhere")
token_cache.cache_folder = lambda name: Path("{tmp_path}/tokens")
on_call("engine.data.cache.token_cache:write_store", None, lambda *_: note("tokenized 1"))
note_rows = lambda _, rows: note(f"rows {{len(rows)}}")
on_call("engine.data.batching.packing:Packer.__call__", None, note_rows)
note_threads = lambda *_: note(f"threads {{resources.worker_count()}}")
on_call("engine.train.executor:Executor.load", 1, note_threads)
"""
    (tmp_path / "tokens").mkdir()
    status, _, err = ranks.outcome(2, "train", path, change=change)
    assert (status, err.count("model  "), err.count("ranks  2; each sends")) == (0, 1, 1), err
    notes = [line.split() for line in Path("notes").read_text().splitlines()]

    def totals(what):
        return [sum(int(n) for *key, n in notes if key == [rank, what]) for rank in "01"]

    assert totals("tokenized") == [2, 0]
    assert totals("threads") == [max(1, len(resources.cores()) // 2)] * 2
    assert sum(totals("rows")) == 21 + 3 * 5 + 5  # steps, validations, and the final loss
    assert min(totals("rows")) > 12
    assert not list(Path("elsewhere").iterdir())


def test_plan_counts_the_shards_and_the_bytes_sent(entrenar, uneven):
    def parts(lora, count, precision):
        options = ["--ranks", count, "--memory=8GiB", "--set", f"precision={precision}"]
        plan = entrenar.json("plan", uneven(optimizer={}, lora=lora), *options)
        assert plan["ranks"] == count
        return np.array([plan["policies"]["save_all"]["optimizer_bytes"], plan["sent_bytes"]])

    # In bytes a weight: what each rank holds, and sends.
    weights = parts(False, 1, "fp32")[0] / 16
    assert parts(False, 3, "fp32") / weights == pytest.approx([8 + 8 / 3, 8 * 2 / 3])
    assert parts(False, 3, "bf16") / weights == pytest.approx([6 + 12 / 3, 6 * 2 / 3])
    held, sent = parts({}, 1, "fp32")
    assert (sent, *parts({}, 4, "fp32")) == (0, held, held / 16 * 8 * 3 / 4)
    assert entrenar.json("train", uneven(), "--dry-run", "--ranks", 3)["ranks"] == 3


def test_a_dry_run_and_warming_under_a_launcher_write_no_run(entrenar, uneven):
    assert ranks.trained(2, uneven("dpo"), "--dry-run")["ranks"] == 2
    assert "cache" in ranks.trained(2, uneven("dpo", lora=False), "--warm")
    assert not Path("runs").exists()


@pytest.mark.parametrize("lora", [{}, False], ids=str)
@pytest.mark.parametrize(
    "device", ["emulated", "webgpu", pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True
)
def test_gpus_train_as_one_cpu(request, alone, uneven, device, lora):
    """MPI plays NCCL on the emulator. A single real GPU goes through NCCL too."""
    start = alone(path := uneven(training={"max_steps": 3, "batch_size": 2}, lora=lora))
    is_emulated = request.node.callspec.params["device"] == "emulated"
    count = min(driver.device_count(), 3) if device == "cuda" and not is_emulated else 2
    options = ["-o", "gpus", "--device", device, "--set", "precision=fp32"]
    ranks.trained(count, path, *options, change=EMULATED.format(gpus=2) * is_emulated)
    assert_alike("gpus", "one", start, SGD[1])


def test_two_ranks_on_one_gpu_are_refused(entrenar, uneven):
    pytest.importorskip("nvidia", reason="needs the NVRTC wheel")
    change = EMULATED.format(gpus=1)
    status, result, _ = ranks.outcome(2, "train", uneven(), "--device=cuda", change=change)
    assert (status, Path("runs").exists()) == (2, False)
    assert "ranks 0 and 1 have the same GPU" in result["error"]["message"]
