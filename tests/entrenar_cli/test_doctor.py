"""entrenar doctor."""

import json
from dataclasses import replace

import pytest

from engine.backends.cpu.backend import CpuBackend
from engine.backends.cuda import driver
from engine.backends.cuda.backend import CudaBackend
from engine.backends.cuda.launches import AttentionLaunch
from engine.backends.protocol import Kernel
from engine.ops.rotary import Rope
from engine.runtime import devices
from engine.runtime.device_record import DeviceRecord
from engine.selfcheck import samples
from tests.support import faults
from tests.support.cuda import on_cuda

pytestmark = pytest.mark.slow

TOKEN = "hf_" + "a" * 34


@pytest.fixture(autouse=True)
def small_trials(monkeypatch):
    """The emulator and software WebGPU are slow."""
    for name in ("LLAMA", "HYBRID"):
        narrow = replace(getattr(samples, name), vocab_size=64, hidden_size=32)
        narrow = narrow.with_attention(num_heads=2, num_kv_heads=1, head_dim=samples.HEAD_DIM)
        monkeypatch.setattr(samples, name, narrow.with_mlp(intermediate_size=64))
    monkeypatch.setattr("engine.selfcheck.trial.BATCHES", faults.SHORT_BATCHES)


@pytest.fixture
def one_trial(monkeypatch):
    def first(backend):
        return dict([next(iter(samples.sample_trials(backend).items()))])

    monkeypatch.setattr("entrenar_cli.doctor.sample_trials", first)


@pytest.fixture
def no_card(monkeypatch):
    monkeypatch.setattr(driver, "_driver", lambda: (None, driver.NO_DEVICE))
    monkeypatch.setattr(devices, "_cuda", devices._cuda.__wrapped__)


def failures(entrenar, *options):
    outcome = entrenar("doctor", *options, "--json")
    assert outcome.status == 1
    checks = json.loads(outcome.out)["checks"]
    return {x["name"]: x["detail"] for x in checks if x["status"] == "failed"}


@pytest.mark.parametrize("device", ["cpu", "emulated", "webgpu", on_cuda()], indirect=True)
def test_each_back_end_passes(entrenar, device):
    result = entrenar.json("doctor", "--device", device)
    assert {"entrenar", "python", "numpy", "numba", "processor"} <= result["versions"].keys()
    assert (f"{device} gpu" in result["versions"]) == (device != "cpu")
    assert all(x.keys() == {"name", "status", "detail", "seconds"} for x in result["checks"])
    assert {x["status"] for x in result["checks"]} == {"passed"}
    names = [x["name"] for x in result["checks"]]
    assert {f"{device}: LoRA in fp32", f"{device}: QLoRA in bf16"} <= set(names)
    assert {f"{device}: recurrent layers in bf16", f"{device}: experts in MXFP4"} <= set(names)


def test_a_missing_card_is_skipped_unless_it_is_asked_for(
    entrenar, no_card, one_trial, monkeypatch
):
    monkeypatch.setattr("entrenar_cli.doctor.find_spec", lambda name: None)
    statuses = {x["name"]: x["status"] for x in entrenar.json("doctor")["checks"]}
    assert [statuses[x] for x in ("cpu", "cuda", "webgpu")] == ["passed", "skipped", "skipped"]
    outcome = entrenar("doctor", "--device=cuda")
    assert outcome.status == 1
    assert "no NVIDIA GPU with a driver was found" in outcome.out
    assert outcome.err.endswith("error: 1 check failed: cuda\n")


def test_a_driver_that_cannot_start_fails(entrenar, no_card, one_trial, monkeypatch):
    monkeypatch.setattr("entrenar_cli.doctor.find_spec", lambda name: None)
    monkeypatch.setattr(driver, "_driver", lambda: (object(), 803))
    assert "cuInit gave error 803); see that nvidia-smi works" in failures(entrenar)["cuda"]


def test_an_unknown_device_is_a_wrong_call(entrenar):
    assert "unknown device 'gpu'" in entrenar.refusal("doctor", "--device=gpu")["message"]


def test_a_wrong_kernel_fails_with_its_remedy(entrenar, emulator, one_trial, monkeypatch):
    backend = CudaBackend(faults.FaultyGpu(faults.swapped_key_gradients))
    monkeypatch.setattr(devices, "_cuda", lambda index: backend)
    (detail,) = failures(entrenar, "--device=cuda").values()
    assert detail.startswith("attention_backward is wrong")
    assert "Try a newer driver" in detail
    monkeypatch.setattr(devices, "_cuda", lambda index: CudaBackend(faults.FaultyGpu()))
    ((name, detail),) = failures(entrenar, "--device=cuda").items()
    assert name == "cuda, earlier findings"
    assert detail.endswith(f"delete {DeviceRecord(backend).folder}")


def test_a_graph_that_cudnn_refuses_fails(entrenar, emulator, one_trial, monkeypatch):
    backend = CudaBackend(faults.FaultyGpu(faults.raising(AttentionLaunch)))
    monkeypatch.setattr(devices, "_cuda", lambda index: backend)
    assert "raised OSError" in failures(entrenar, "--device=cuda")["cuda: LoRA in bf16"]


def test_the_cpus_kernels_are_checked_against_numpy(entrenar, one_trial, monkeypatch):
    monkeypatch.setitem(CpuBackend.kernels, Rope, Kernel(lambda op, call: []))
    assert "rope is wrong" in failures(entrenar, "--device=cpu")["cpu: LoRA in fp32"]


def test_a_report_holds_no_token_and_no_home_path(entrenar, tmp_path, monkeypatch):
    def crash(index):
        raise OSError(f"{tmp_path}/lib/libcuda.so: bad header from https://me:secret@host, {TOKEN}")

    (tmp_path / "file").touch()
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    monkeypatch.setenv("ENTRENAR_API_KEY", "secret")
    monkeypatch.setenv("ENTRENAR_CACHE", str(tmp_path / "file" / "cache"))
    monkeypatch.setattr(devices, "_cuda", crash)
    for options in ([], ["--json"]):
        _, out, err = entrenar("doctor", "--device=cuda", *options)
        assert not any(x in out + err for x in (str(tmp_path), TOKEN, "secret"))
        assert "~/file/cache is not writable" in out
        assert "OSError: ~/lib/libcuda.so" in out
