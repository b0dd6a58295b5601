"""The self-check: with a fault planted, a run ends right on a plain kernel, or does not start."""

import itertools
from pathlib import Path

import pytest

from engine.backends.cpu.backend import CpuBackend
from engine.backends.cuda.backend import CudaBackend
from engine.backends.cuda.launches import AttentionLaunch, Gemm
from engine.backends.protocol import Kernel
from engine.backends.webgpu import adapters, shaders
from engine.ops.activations import Swiglu
from engine.runtime import devices
from engine.selfcheck.check import SelfCheck
from engine.selfcheck.model import reduced_model
from entrenar.job.self_check import trial_of
from tests.benchmarks import shapes
from tests.benchmarks.gpu_kernels import label, planned
from tests.engine.distributed.test_ranks import EMULATED
from tests.engine.nn.test_adapters import KINDS
from tests.support import encoders, families, faults, ranks, tasks
from tests.support.cuda import on_cpu_and_cuda
from tests.support.faults import SHORT_BATCHES, FaultyGpu, miscompiled
from tests.support.parity import adapter_weights, minus, worst
from tests.support.runs import summary
from tests.support.uneven import SGD, assert_alike

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def self_check(no_self_check, monkeypatch, data_cache):
    """It is on, as it is by default, and no choice of the autotuner is left from another test."""
    monkeypatch.delenv("ENTRENAR_SELF_CHECK")
    monkeypatch.setattr("engine.backends.cuda.backend.cache_folder", lambda name: data_cache)


@pytest.fixture
def card(emulator, monkeypatch):
    """Makes `cuda` mean this GPU, under a new back end for each command, as in a new process."""

    monkeypatch.setattr("engine.selfcheck.trial.BATCHES", SHORT_BATCHES)

    def install(gpu, change=lambda backend: None):
        def opened(index):
            change(backend := devices._with_disabled_kernels(CudaBackend(gpu)))
            return backend

        monkeypatch.setattr(devices, "_cuda", opened)
        return gpu

    return install


@pytest.fixture
def job(recipe, tiny_adapter):
    training = {"max_steps": 4, "batch_size": 2}
    lora, rows = (
        {"init_from": str(tiny_adapter)},
        [{"input_ids": [n, 7, n + 9] * 5} for n in range(8)],
    )
    optimizer = tasks.PLAIN_SGD | {"name": "adamw", "lr": 1e-2, "eps": 1.0}
    return recipe(
        rows, device="cuda", precision="bf16", lora=lora, optimizer=optimizer, training=training
    )


@pytest.fixture
def error_of(entrenar, job, tiny_adapter):
    """How far a run's change to the adapter is from that of a run on the CPU."""
    entrenar.json("train", job, "-o", "cpu", "--device=cpu")

    def error(run):
        start = adapter_weights(tiny_adapter)
        return worst(*(minus(adapter_weights(f"{x}/adapter"), start) for x in (run, "cpu")))

    return error


RIGHT = 0.05  # of `error_of`, in bf16
UNWRITTEN = "store(output[row] + first, turned_a);"
FAULTS = {
    "a wrong gradient with a right loss, in a library": (
        lambda: FaultyGpu(faults.swapped_key_gradients),
        "attention_backward",
        "differs from the plain kernel",
    ),
    "a wrong gradient with a right loss, in a kernel": (
        lambda: FaultyGpu(miscompiled("- values[e] * pull", "+ 3 * values[e] * pull")),
        "rms_norm_backward",
        "the gradient of model.layers.0.",
    ),
    "a stale input under replay": (faults.StaleReplays, "cuda_graph", "batch 3"),
    "a read of unwritten memory": (
        lambda: FaultyGpu(
            miscompiled(
                UNWRITTEN, f"turned_a[0] = turned_a[0] + 0 * output[row][first]; {UNWRITTEN}"
            )
        ),
        "rope",
        "is not finite",
    ),
    "a product that never adds": (lambda: FaultyGpu(faults.never_adding), "cublas", "error"),
    "cuBLAS raises": (lambda: FaultyGpu(faults.raising(Gemm)), "cublas", "OSError: STATUS_EXEC"),
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_wrong_kernel_is_named_and_replaced(entrenar, job, card, error_of, name):
    make, kernel, reason = FAULTS[name]
    card(make())
    outcome = entrenar("train", job, "-o", "run", "--quiet")
    assert outcome.status == 0, outcome.err
    assert list(fallbacks := summary("run")["fallbacks"]) == [kernel]
    assert reason in fallbacks[kernel]
    assert f"warning: {kernel} falls back to a plain kernel" in outcome.err
    assert error_of("run") < RIGHT


@pytest.mark.parametrize("name", [x for x in FAULTS if "kernel" in x or "stale" in x])
def test_without_the_check_such_a_fault_would_mistrain(
    entrenar, job, card, error_of, monkeypatch, name
):
    monkeypatch.setenv("ENTRENAR_SELF_CHECK", "0")
    card(FAULTS[name][0]())
    assert entrenar.json("train", job, "-o", "run")["self_check"] == "off"
    assert error_of("run") > 2 * RIGHT


def test_several_wrong_kernels_are_all_found_and_no_later_command_uses_them(
    entrenar, job, card, error_of
):
    first, second = faults.swapped_key_gradients, FAULTS["a read of unwritten memory"][0]().fault
    card(FaultyGpu(lambda launch: first(second(launch))))
    for run in ("first", "later"):
        outcome = entrenar("train", job, "-o", run)
        assert set(summary(run)["fallbacks"]) == {"attention_backward", "rope"}
        assert ("comparing cuda:0 with the CPU" in outcome.err) == (run == "first")
        assert error_of(run) < RIGHT
    evaluated = (
        entrenar.json("eval", "later", "--data=rows.jsonl", f"--device={x}")
        for x in ("cuda", "cpu")
    )
    assert next(evaluated)["loss"] == pytest.approx(next(evaluated)["loss"], rel=1e-2)


def test_a_wrong_autotuner_candidate_is_never_used(entrenar, job, card, error_of, monkeypatch):
    monkeypatch.setattr("engine.backends.cuda.autotune.LEAST_TIMED", 1)
    card(faults.WrongButFastest())
    fallbacks = entrenar.json("train", job, "-o", "run")["fallbacks"]
    assert fallbacks == {"cublas": "autotuner candidate 2 differs from the plain kernel by 0.5"}
    assert error_of("run") < RIGHT


def test_an_op_that_gains_a_kernel_is_covered_without_new_code(entrenar, job, card, error_of):
    def add_kernel(backend):
        backend.kernels[Swiglu] = Kernel(lambda op, call: [])

    card(FaultyGpu(), add_kernel)
    assert list(entrenar.json("train", job, "-o", "run")["fallbacks"]) == ["swiglu"]
    assert error_of("run") < RIGHT


def test_decoding_is_checked_where_the_run_generates(entrenar, recipe, card):
    card(FaultyGpu(miscompiled("= mixed / whole;", "= mixed;")))
    job = recipe(device="cuda", training={"max_steps": 1})
    assert entrenar.json("train", job, "-o", "silent")["fallbacks"] == {}
    outcome = entrenar("train", job, "-o", "answering", "--set", "data.val=rows.jsonl")
    assert "found attention wrong" in outcome.err


def in_the_update(launch):
    """Adam's is the only map with several outputs in float32 and a square root."""
    is_update = label(launch) == "map" and launch.source.count("store(") > 3
    return miscompiled("sqrt(v", "cbrt(v")(launch) if is_update else launch


@pytest.mark.parametrize(
    ("fault", "result"),
    [
        (in_the_update, "the optimizer's weights for"),
        (miscompiled("atomicAdd(target, x)", "*target = x"), "the gradient of model.embed_tokens"),
    ],
)
def test_a_wrong_plain_kernel_stops_the_run(entrenar, recipe, card, data_cache, fault, result):
    card(FaultyGpu(fault))
    message = entrenar.refusal("train", recipe(device="cuda", lora=False), status=1)["message"]
    assert "cuda:0 failed the self-check, so nothing was trained" in message
    assert f"even with plain kernels, {result}" in message
    assert not Path("runs").exists()
    assert not list(data_cache.rglob("*.passed"))


def test_a_kernel_that_ruins_the_context_gets_no_other_blamed(entrenar, job, card, data_cache):
    """It is first launched during the search, as another fault ends the first trial early."""
    launched = set()

    def fault(launch):
        is_first = not launched
        launched.add(label(launch))
        has_failed = is_first or "rms_norm_backward" in launched
        return faults.raising(object)(launch) if has_failed else launch

    card(FaultyGpu(fault))
    message = entrenar.refusal("train", job, status=1)["message"]
    assert "it raised OSError" in message
    assert "name it in ENTRENAR_DISABLED_KERNELS" in message
    assert not list(data_cache.rglob("*.wrong"))


@pytest.mark.parametrize("kind", [AttentionLaunch, Gemm])
def test_an_exception_costs_only_the_run_that_met_it(entrenar, job, card, kind):
    gpu, options = card(FaultyGpu(faults.raising(kind))), ["--set", "training.max_steps=1"]
    assert entrenar.json("train", job, "-o", "first", *options)["fallbacks"]
    gpu.fault = lambda launch: launch
    assert not entrenar.json("train", job, "-o", "later", *options)["fallbacks"]


def test_a_fault_that_does_not_repeat_stops_the_run(entrenar, job, card):
    launches = itertools.count()
    card(FaultyGpu(lambda x: x if next(launches) else faults.raising(object)(x)))
    assert "vary between runs" in entrenar.refusal("train", job, status=1)["message"]


def test_a_pass_is_remembered_for_that_device_and_those_shapes(entrenar, job, card):
    def checks(*options):
        outcome = entrenar(
            "train", job, "-o", "run", "--overwrite", "--set", "training.max_steps=1", *options
        )
        assert (summary("run")["self_check"], summary("run")["fallbacks"]) == ("passed", {})
        return "comparing cuda:0 with the CPU" in outcome.err

    gpu = card(FaultyGpu())
    assert [checks(), checks(), checks("--lr=1e-5", "--seed=3", "--batch-size=1")] == [1, 0, 0]
    assert checks("--set", "precision=fp32")
    gpu.versions["driver"] = "newer"
    assert [checks(), checks()] == [True, False]


def test_the_check_leaves_no_trace_in_a_run(entrenar, job, card, monkeypatch):
    card(FaultyGpu())
    entrenar.json("train", job, "-o", "checked")
    monkeypatch.setenv("ENTRENAR_SELF_CHECK", "0")
    entrenar.json("train", job, "-o", "unchecked")
    assert worst(*(adapter_weights(f"{x}/adapter") for x in ("checked", "unchecked"))) == 0


def test_the_variables(entrenar, job, card, error_of, monkeypatch):
    card(FaultyGpu())
    monkeypatch.setenv("ENTRENAR_DISABLED_KERNELS", "atention")
    assert "did you mean 'attention'?" in entrenar.refusal("train", job)["message"]
    monkeypatch.setenv("ENTRENAR_DISABLED_KERNELS", "fused_lora, rope")
    assert list(entrenar.json("train", job, "-o", "run")["fallbacks"]) == ["fused_lora", "rope"]
    assert error_of("run") < RIGHT
    monkeypatch.setenv("ENTRENAR_SELF_CHECK", "no")
    assert "must be 0 or 1, not 'no'" in entrenar.refusal("train", job)["message"]


def test_a_wrong_shader_is_replaced_on_webgpu(entrenar, job, error_of, webgpu, monkeypatch):
    source = shaders.source
    monkeypatch.setattr(
        shaders, "source", lambda *x: source(*x).replace("value_sums[n] +=", "value_sums[n] -=")
    )
    monkeypatch.setattr(
        devices, "_webgpu", lambda x: devices._on_wgpu(adapters.request_device(x), "webgpu")
    )
    result = entrenar.json("train", job, "-o", "run", "--device=webgpu")
    assert list(result["fallbacks"]) == ["attention_backward"]
    assert result["peak_bytes"] <= result["planned_bytes"]
    assert error_of("run") < RIGHT


ON_ONE_RANK = """
from tests.support import faults
from tests.support.emulator.nccl import EmulatedNccl
fault = faults.miscompiled("* sign *", "*") if rank else lambda launch: launch
devices._cuda = lambda index: CudaBackend(gpu)
gpu = faults.FaultyGpu(fault)
gpu.index, gpu.versions = rank, dict(gpu=rank)
EmulatedNccl.allReduce = lambda *arguments: None
import engine.runtime.device_record, engine.selfcheck.trial, pathlib, tempfile
engine.selfcheck.trial.BATCHES = {batches}
engine.runtime.device_record.cache_folder = lambda *_: pathlib.Path(tempfile.mkdtemp(dir="."))
"""


def test_ranks_share_what_any_of_them_finds_and_check_their_collectives(alone, uneven, emulator):
    start = alone(path := uneven(training={"max_steps": 3, "batch_size": 2}))
    options = ["-o", "gpus", "--device=cuda", "--set", "precision=fp32"]
    result = ranks.trained(
        2, path, *options, change=(EMULATED + ON_ONE_RANK).format(gpus=2, batches=SHORT_BATCHES)
    )
    assert set(result["fallbacks"]) == {"rope", "nccl"}
    assert_alike("gpus", "one", start, SGD[1])


def assert_passes(job, backend):
    """A false alarm would slow a run, or stop it."""
    check = SelfCheck(
        trial_of(*planned(job, backend, None)), backend, devices.open_device("reference")
    )
    assert check.run() == {}
    assert check.max_error_ratio > 0


@on_cpu_and_cuda
class TestRightKernels:
    @pytest.mark.parametrize("family", families.FAMILIES)
    def test_each_family(self, recipe, tmp_path, backend, family):
        model = families.save(tmp_path / "model", family)
        job = recipe(model=str(model), precision="bf16", lora=False, data={"val": "rows.jsonl"})
        assert_passes(job, backend)

    @pytest.mark.parametrize("family", ["bert", "modernbert"])
    def test_each_kind_of_encoder(self, recipe, tmp_path, backend, family):
        model, rows = encoders.save(tmp_path / "model", family), tasks.labelled(6, tasks.one_class)
        sections = {"task": "classify", "precision": "bf16", "lora": False}
        assert_passes(recipe(rows, model=str(model), **sections), backend)

    @pytest.mark.parametrize("kind", KINDS)
    def test_each_kind_of_adapter(self, recipe, tmp_path, backend, kind):
        family, lora = KINDS[kind]
        added = ["<x>"] * ("dora" in kind)
        model = {"path": str(families.save(tmp_path / "model", family)), "add_tokens": added}
        lora = lora | {"alpha": 256, "dropout": 0.1, "lr_ratio": 16}
        assert_passes(recipe(model=model, precision="bf16", lora=lora), backend)

    @pytest.mark.parametrize("task", tasks.JOBS)
    def test_each_task(self, entrenar, uneven, tiny, backend, task):
        model = {"path": str(tiny), "quantize": "nf4"}
        job = uneven(task, model=model, precision="fp16", checkpoint_policy="save_nothing")
        assert_passes(job, backend)


def test_the_model_has_the_real_widths_and_a_layer_of_each_kind(recipe, tmp_path):
    folder = shapes.save_config(tmp_path / "8b", "8b")
    lora = {"target_modules": ["q_proj"], "rank_pattern": {r"layers\.7\..*": 4}}
    job = planned(recipe([{"input_ids": [1, 2]}], model=str(folder), lora=lora), CpuBackend(), None)
    trial = trial_of(*job)
    model, slots = reduced_model(trial.config, trial.lora, trial.dtype, 1)
    assert {name: x.shape for name, x in slots.items() if "lora_A" in name} == {
        "model.layers.7.self_attn.q_proj.lora_A.weight": (4, 4096),
        "model.layers.31.self_attn.q_proj.lora_A.weight": (16, 4096),
    }
    assert model.slots()["model.layers.1.mlp.up_proj.weight"].shape == (14336, 4096)
