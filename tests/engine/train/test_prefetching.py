"""The loop prepares a step during the one before."""

from engine.runtime.devices import open_device
from engine.train.data_parallel import DataParallel
from engine.train.executor import Executor
from tests.benchmarks import gpu_kernels


def test_the_next_step_is_packed_and_bound_before_this_one_is_waited_for(
    entrenar, recipe, monkeypatch
):
    events = []

    def noting(owner, name):
        original = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *x: events.append(name) or original(*x))

    noting(Executor, "prepare"), noting(DataParallel, "sum_gradient")
    entrenar.json("train", recipe(training={"max_steps": 3}, optimizer={"lr": 1e-4}))
    assert events == ["prepare", "prepare", "sum_gradient", "prepare", *["sum_gradient"] * 2]


def test_a_loop_that_is_left_goes_on_with_the_step_that_it_had_prepared(recipe):
    rows = [{"input_ids": [5] * length} for length in (12, 13, 14, 15)]
    job = recipe(rows, data={"shuffle": False}, training={"batch_size": 1})
    trainer = gpu_kernels.load_trainer(*gpu_kernels.planned(job, open_device("cpu"), None))
    assert [next(trainer.train(lambda event: None)).tokens for _ in range(3)] == [12, 13, 14]
