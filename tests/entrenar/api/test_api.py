"""`import entrenar` gives what the commands give, from any thread and without printing."""

import asyncio
import gc
import json
import logging
import re
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import datasets
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import entrenar as api
from engine.graph.tensor import Tensor
from entrenar.events import EvalEvent, ProgressEvent, StepEvent
from tests.support import models, tasks
from tests.support.checkout import ROOT
from tests.support.runs import assert_same, checkpoints, metrics, summary, weights

pytestmark = pytest.mark.usefixtures("entrenar")  # for its empty working directory

ROWS = models.conversations(10)
FLAT = [{"prompt": f"red {word}", "completion": f" {word}"} for word in models.WORDS[:8]]


@pytest.fixture
def job(tiny):
    def make(rows=ROWS, **sections):
        data = {"train": rows} | sections.pop("data", {})
        return {
            "model": tiny,
            "data": data,
            "device": "cpu",
            "training": {"batch_size": 2},
        } | sections

    return make


def in_thread(function, *arguments, **keywords):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function, *arguments, **keywords).result()


def test_a_thread_trains_the_commands_adapter_from_rows_and_prints_nothing(
    entrenar, recipe, job, capsys
):
    sections = {"training": {"batch_size": 2, "max_time": "1h"}, "lora": {"dropout": 0.1}}
    entrenar.json("train", recipe(ROWS, data={"val": 0.2}, **sections), "-o", "whole")
    handlers = list(map(signal.getsignal, signal.valid_signals()))
    run = in_thread(api.train, job(data={"val": 0.2}, **sections), "ours")
    assert capsys.readouterr() == ("", "")
    assert (run.path, run.passed, run.summary) == (Path("ours").resolve(), True, summary("ours"))
    assert weights("ours") == weights("whole")
    assert list(map(signal.getsignal, signal.valid_signals())) == handlers


def test_two_threads_train_at_once_and_each_hears_only_its_own_events(job):
    def train(name, seed):
        events = []
        api.train(job(), name, seed=seed, on_event=events.append)
        return [x.loss for x in events if isinstance(x, StepEvent)]

    with ThreadPoolExecutor(2) as pool:
        together = list(pool.map(train, "ab", (1, 2)))
    assert together == list(map(train, "cd", (1, 2)))
    assert weights("a") == weights("c") != weights("d") == weights("b")


def test_an_async_reward_is_awaited_inside_a_running_event_loop_as_in_a_notebook(job):
    Path("r.py").write_text("async def f(completions): return list(map(len, completions))")
    task = {"name": "grpo", "rewards": ["r.py:f"], "num_generations": 2, "max_new_tokens": 4}

    async def cell():
        return api.train(job(tasks.prompts(4), task=task))

    assert asyncio.run(cell()).summary["reward"] > 0


@pytest.mark.slow
def test_a_script_without_a_main_guard_runs_once_and_prints_only_its_own_line(tiny, new_cache):
    Path("script.py").write_text(f"""
import entrenar
rows = [{{"prompt": f"cat {{n}}", "completion": " dog"}} for n in range(3000)]
recipe = {{"model": {str(tiny)!r}, "data": {{"train": rows}}, "training": {{"max_steps": 2}}}}
print(entrenar.train(recipe, device="cpu").summary["steps"])
""")
    environment = ["env", "ENTRENAR_THREADS=2", f"ENTRENAR_CACHE={new_cache()}"]
    done = subprocess.run([*environment, sys.executable, "script.py"], capture_output=True)
    assert (done.stdout, done.stderr) == (b"2\n", b"")


@pytest.mark.parametrize(
    "table", [tuple, iter, pd.DataFrame, pa.Table.from_pylist, datasets.Dataset.from_list]
)
def test_each_kind_of_table_gives_the_files_tokens(entrenar, recipe, job, table):
    rows = [row | {"system": "cat" if number else None} for number, row in enumerate(FLAT)]
    expected = entrenar.json("validate", recipe(rows), "--show", 8)
    assert api.validate(job(table(rows)), show=8) == expected


def test_rows_in_memory_take_a_sources_keys_and_numpys_values(job):
    rows = [{"input_ids": np.arange(5, 9)}]
    sources = [{"rows": rows, "repeat": np.int64(3)}, {"rows": pd.DataFrame(FLAT), "limit": 2}]
    assert api.validate(job(sources))["rows"] == 5


@pytest.mark.slow
def test_a_run_keeps_its_rows_so_that_the_command_resumes_it(entrenar, job, data_cache):
    def stop(event):
        if isinstance(event, StepEvent) and event.step == 2:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt) as stopped:
        in_thread(api.train, job(), "ours", on_event=stop)
    assert (checkpoints("ours"), "step 2 is saved" in stopped.value.__notes__[0]) == ([2], True)
    shutil.copytree("ours", "again")
    shutil.rmtree(data_cache / "data")
    entrenar.json("train", "ours/recipe.yaml", "--resume")
    api.train(job(), "again", resume=True)
    api.train(job(), "whole")
    assert_same("ours"), assert_same("again")


def test_events_repeat_the_log_and_progress_prints_it(job, capsys):
    events = []
    api.train(job(data={"val": ROWS[:2]}), "run", on_event=events.append, progress=True)
    *steps, validation = metrics("run")
    assert [x.loss for x in events if isinstance(x, StepEvent)] == [x["loss"] for x in steps]
    assert EvalEvent(5, {"eval_loss": validation["eval_loss"]}) in events
    done = [x.done for x in events if isinstance(x, ProgressEvent) and x.unit == "step"]
    assert done == list(range(6))
    out, err = capsys.readouterr()
    assert (out, "step 5/5  loss" in err) == ("", True)


def test_warnings_are_kept_and_logged(job, caplog):
    run = api.train(job(data={"val": ROWS[:2]}))
    assert run.path == Path("runs/run").resolve()
    assert ["in the training data too" in x for x in run.warnings] == [True]
    assert caplog.record_tuples == [("entrenar", logging.WARNING, run.warnings[0])]


@pytest.mark.slow
def test_a_failed_gate_and_max_time_raise_nothing(job):
    run = api.train(job(gates={"loss": {"max": 0}}), "gate")
    assert (run.passed, run.summary.failure.startswith("1 gate failed")) == (False, True)
    run = in_thread(api.train, job(training={"max_time": "1s", "max_steps": 10**6}), "late")
    assert (run.passed, run.summary["status"]) == (False, "out_of_time")
    assert checkpoints("late") == [run.summary["steps"]]


def test_the_callers_recipe_is_left_as_it_was(job):
    recipe = job(lora={"rank": 4})
    before = repr(recipe)
    run = api.train(recipe, overrides={"lora.rank": 2})
    assert json.loads((run.path / "adapter/adapter_config.json").read_text())["r"] == 2
    assert repr(recipe) == before


def test_an_error_in_a_listener_reaches_the_caller_and_frees_the_folder(job):
    with pytest.raises(ZeroDivisionError):
        api.train(job(), on_event=lambda event: isinstance(event, StepEvent) and 1 / 0)
    assert api.train(job(), overwrite=True).passed


@pytest.mark.parametrize(
    ("call", "message", "line"),
    [
        (lambda job: api.validate(job([*FLAT[:2], {"prompt": "a"}])), "completion", 3),
        (lambda job: api.validate(job([{"text": "a"}, {"text": {1}}])), "of type set", 2),
        (lambda job: api.validate(job(datasets.DatasetDict())), "one split of", None),
        (lambda job: api.validate(job([])), "there are no rows", None),
        (lambda job: api.validate(job(lora={"rnak": 1})), "did you mean 'lora.rank'", None),
        (lambda job: api.validate(job(), overrides={"lora.rank": 0}), "lora.rank", None),
        (lambda job: api.validate(job(), show=-1), "‹show› must be", None),
        (lambda job: api.validate([]), "a YAML file or a dict, not list", None),
        (lambda job: api.train(job(), resume=True, overwrite=True), "either ‹resume› or", None),
        (lambda job: api.evaluate(job()["model"], FLAT, limit=1), "without ‹generate›", None),
        (lambda job: api.quantize(job()["model"], "a.gguf", type="q9"), "‹type› cannot be", None),
        (lambda job: api.load(job()["model"]).generate("a", max_tokens=1), "max_new_tokens", None),
    ],
)
def test_bad_input_is_an_input_error_that_names_its_cause(job, call, message, line):
    with pytest.raises(api.InputError, match=message) as raised:
        call(job)
    assert raised.value.line == line


def test_a_run_that_diverges_is_a_run_error(job):
    with pytest.raises(api.RunError, match="lr is too high"):
        api.train(job(optimizer={"name": "sgd", "lr": 1e15, "clip": 0}))


def test_the_other_functions_return_the_commands_fields(entrenar, recipe, tiny_adapter, capsys):
    path, adapter = recipe(FLAT), tiny_adapter
    calls = {
        "plan job.yaml --memory 1GiB": lambda: api.plan(path, memory="1GiB"),
        f"eval {adapter} --data rows.jsonl": lambda: api.evaluate(adapter, FLAT),
        f"merge {adapter} -o out": lambda: api.merge(adapter, output="out", overwrite=True),
        f"quantize {adapter} -o a.gguf --type q8_0 --eval rows.jsonl": lambda: api.quantize(
            adapter, "a.gguf", type="q8_0", eval=FLAT, overwrite=True
        ),
    }
    for command, call in calls.items():
        assert entrenar.json(*command.split()) == in_thread(call)
        assert capsys.readouterr() == ("", "")


def test_a_loaded_model_answers_as_the_command_does_without_its_files(entrenar, tiny):
    model = api.load(shutil.copytree(tiny, "model"), device="cpu")
    expected = entrenar.json("generate", "model", "red cat", "--max-new-tokens", 6)["text"]
    shutil.rmtree("model")
    pieces = list(model.stream([{"role": "user", "content": "red cat"}], max_new_tokens=6))
    assert len(pieces) > 1
    assert "".join(pieces) == in_thread(model.generate, "red cat", max_new_tokens=6) == expected


@pytest.mark.slow
def test_the_manuals_examples_run_and_it_has_every_public_name(tiny, capsys):
    text = ROOT.joinpath("docs/python.md").read_text()
    code = "".join(re.findall(r"(?s)```python\n(.*?)```", text))
    exec(code.replace("HuggingFaceTB/SmolLM2-135M-Instruct", str(tiny)), {})
    assert capsys.readouterr().out.startswith("True ")
    assert checkpoints("runs/again") == [5, 20]
    assert [
        x for x in (*api.__all__, *api.events.__all__) if not re.search(rf"\b{x}\b", text)
    ] == []


def test_each_call_frees_its_model_even_if_its_exception_is_kept(job, tiny):
    def stop(event):
        if isinstance(event, StepEvent):
            raise KeyboardInterrupt

    def weights_held():
        return sum(type(x) is Tensor and x.data is not None for x in gc.get_objects())

    gc.collect()
    before = weights_held()
    with pytest.raises(KeyboardInterrupt) as _kept:
        api.train(job(), on_event=stop)
    assert weights_held() == before
    api.evaluate(api.train(job(), resume=True), FLAT)
    assert weights_held() == before
    (model := api.load(tiny)).generate("cat", max_new_tokens=2)
    assert weights_held() > before
    del model
    assert weights_held() == before


def test_each_call_reads_a_rewards_neighbours_anew_and_leaves_no_trace_of_them(job):
    path = [*sys.path]
    for folder, offset in [("a", 1000), ("b", 2000), ("a", 30000)]:
        Path(folder).mkdir(exist_ok=True)
        Path(folder, "beside.py").write_text(f"K = {offset}")
        code = "from beside import *\nf = lambda completions: [K + len(x) for x in completions]"
        Path(folder, "r.py").write_text(code)
        task = {"name": "grpo", "rewards": f"{folder}/r.py:f", "max_new_tokens": 4}
        run = api.train(job(tasks.prompts(2), task=task), overwrite=True)
        assert run.summary["reward"] == pytest.approx(offset, abs=100)
        assert (sys.path, sys.modules.keys() & {"r", "beside"}) == (path, set())


def test_a_runs_rows_are_evaluated_with_their_sources_keys_and_kept_by_its_repeat(job):
    own = [{"q": "red", "a": "cat"}] * 2
    source = {"system": "blue bird", "columns": {"prompt": "q", "completion": "a"}}
    file, other = (
        models.write_rows(Path("own.jsonl"), own),
        models.write_rows(Path("b.jsonl"), FLAT),
    )
    expected = api.evaluate(api.train(job([source | {"path": file}, other]), "files"), file)
    run = api.train(job([source | {"rows": own}, pd.DataFrame(FLAT)]), "first")
    assert api.evaluate(run, own) == expected
    api.train("first/recipe.yaml", "second")
    shutil.rmtree("first")
    assert api.train("second/recipe.yaml", resume=True).passed
