"""The choice between our GEMM and the BLAS, and how a run keeps it."""

import json

import pytest

from engine.backends.cpu import autotune, instruction_sets, matmul
from engine.graph.dtypes import bfloat16, float32, uint8
from engine.runtime import devices

SHAPE = autotune.Shape((64, 128, 128), False, False, True, bfloat16)
fastest = autotune.fastest.__wrapped__  # as a new process calls it


@pytest.fixture
def timing(monkeypatch, tmp_path):
    """Sets the seconds that ours and the BLAS seem to take, with no choice remembered."""
    monkeypatch.setattr(autotune, "kernel_folder", lambda: tmp_path)

    def set_to(ours, blas):
        seconds = iter([ours, blas] * autotune.ROUNDS)
        monkeypatch.setattr(autotune, "_seconds", lambda replay: replay() or next(seconds))

    return set_to


@pytest.mark.slow
@pytest.mark.parametrize(
    ("shape", "blas", "expected"),
    [
        (SHAPE, 0.98, "gemm"),
        (SHAPE._replace(b_transposed=True), 0.8, "blas"),
        (SHAPE._replace(b_dtype=uint8), 4, "gemm"),
        (SHAPE._replace(a_transposed=True, b_is_packed=False, b_dtype=float32), 0.5, "blas"),
    ],
)
def test_the_blas_is_chosen_if_clearly_faster_and_the_first_choice_stands(
    timing, shape, blas, expected
):
    timing(1, blas)
    assert fastest(shape) == expected
    timing(*((1, 0.1) if expected == "gemm" else (0.1, 1)))
    assert fastest(shape) == expected


@pytest.mark.slow
def test_a_resumed_run_keeps_its_kernels_and_a_deterministic_one_times_none(
    entrenar, recipe, tmp_path, monkeypatch
):
    def train(output, choice, *flags):
        monkeypatch.setattr(autotune, "fastest", lambda shape: choice)
        entrenar.json("train", path, "-o", output, *flags)
        state = json.loads((tmp_path / output / "checkpoints/step-4/state.json").read_text())
        weights = (tmp_path / output / "adapter/adapter_model.safetensors").read_bytes()
        return set(state["kernel_choices"].values()), weights

    monkeypatch.setattr(matmul, "LEAST_TIMED", 32)
    monkeypatch.setattr(devices.open_device("cpu"), "kernel_choices", {})
    path = recipe(training={"max_steps": 4, "batch_size": 10, "save_every": 2, "keep": 2})
    on_blas = train("blas", "blas")
    for name in ("checkpoints/step-4", "adapter", "state.json"):
        (tmp_path / "blas" / name).rename(tmp_path / name.replace("/", "-"))
    assert train("blas", "gemm", "--resume") == on_blas
    assert on_blas[0] == {"blas"}
    assert train("fixed", "blas", "--set=training.deterministic=true")[0] == {"gemm"}


@pytest.mark.slow
def test_a_choice_that_cannot_be_stored_is_always_the_same(timing, monkeypatch, tmp_path):
    timing(1, 0.1)
    monkeypatch.setattr(autotune, "kernel_folder", lambda: tmp_path / "missing")
    assert fastest(SHAPE) == "gemm"


def test_an_instruction_set_that_the_cpu_lacks_is_refused(monkeypatch):
    monkeypatch.setenv("ENTRENAR_CPU_CAPABILITY", "defualt")
    with pytest.raises(Exception, match=r"ENTRENAR_CPU_CAPABILITY.*no 'defualt'.*default"):
        instruction_sets.instruction_set.__wrapped__()
