"""However a job of several ranks ends, it ends whole, says why once, and can go on."""

import fcntl
import json
import os
import pty
import select
import shutil
import signal
import subprocess
import sys
import termios
from pathlib import Path

import psutil
import pytest

from entrenar_cli.launcher import environment
from tests.support import ranks, tasks
from tests.support.runs import (
    assert_same,
    checkpoints,
    lines_in,
    metrics,
    started,
    summary,
    wait_for,
)
from tests.support.signals import hear_signals
from tests.support.uneven import ADAMW, assert_alike

pytestmark = pytest.mark.slow

RUN = Path("runs/job")
ALL_REDUCE = "engine.distributed.mpi:MpiCollectives.all_reduce"
EXECUTOR = "engine.train.executor:Executor"
ENDLESS = {"max_steps": 10**6, "eval_every": None}


def at(rank, method, call, action):
    """The change by which a rank evaluates `action` before that call of the executor's method."""
    return f"""
import signal, time
from engine.errors import RunError
def fail(error):
    raise error
if rank == {rank}:
    on_call("{EXECUTOR}.{method}", {call}, lambda *_: {action})
"""


def failure(count, *arguments, status=1, **options):
    """The job's one error."""
    found, result, err = ranks.outcome(count, "train", *arguments, **options)
    assert (found, err.count("error:")) == (status, 1), err
    return result["error"]


@pytest.mark.parametrize(("task", "lora"), [("dpo", {}), ("sft", False)], ids=str)
def test_a_killed_rank_is_followed_by_a_resume_on_any_number(entrenar, alone, uneven, task, lora):
    start = alone(job := uneven(task, ADAMW[0], {"save_every": 1, "patience": 9}, lora=lora))
    kill = at(2, "accumulate", 4, "os.kill(os.getpid(), signal.SIGKILL)")
    assert ranks.outcome(3, "train", job, change=kill)[0] != 0
    assert checkpoints(RUN)[-1] in (2, 3)
    for copy in "12":
        shutil.copytree(RUN, copy)

    ranks.trained(3, job, "-o", "whole")
    ranks.trained(3, job, "--resume")
    assert_same(RUN)

    status, _, err = ranks.outcome(2, "train", job, "-o", "2", "--resume")
    assert (status, "the run changes ranks 3 to 2" in err) == (0, True), err
    entrenar.json("train", job, "-o", "1", "--resume")
    for run in "12":
        assert_alike(run, "one", start, ADAMW[1])


def test_one_ranks_checkpoint_resumes_on_several_that_cannot_see_it(stopped, alone, uneven):
    start = alone(job := uneven("grpo", ADAMW[0], lora=False))
    stopped(job, call=4)  # between the two steps that share their answers
    blind = """
import sys
def refuse(event, arguments):
    if event in ("open", "os.listdir", "os.scandir") and "runs/job" in str(arguments[0]):
        os._exit(99)
if rank:
    sys.addaudithook(refuse)
"""
    ranks.trained(3, job, "--resume", change=blind)
    assert_alike(RUN, "one", start, ADAMW[1])
    assert ranks.trained(2, job, "--resume", change=blind)["steps"] == 5


@pytest.mark.parametrize(
    ("rank", "method", "steps"), [(0, "accumulate", 2), (2, "accumulate", 2), (1, "update", 3)]
)
def test_a_signal_to_any_rank_saves_all_shards_of_one_step(entrenar, uneven, rank, method, steps):
    job = uneven(optimizer=ADAMW[0], lora=False)
    change = at(rank, method, 3, "signal.raise_signal(signal.SIGTERM)")
    error = failure(3, job, change=change, status=143)
    assert f"step {steps} is saved" in error["message"]
    assert (checkpoints(RUN), summary(RUN)["status"]) == ([steps], "interrupted")
    ranks.trained(3, job, "--resume")
    ranks.trained(3, job, "-o", "whole")
    assert_same(RUN)


def test_sigterm_to_the_launcher_saves_once(entrenar, uneven):
    job = uneven(training=ENDLESS, lora=False)
    count = (
        'on_call("engine.train.checkpoints:Checkpoints.save", None, lambda *_: os.mkdir("saved"))'
    )
    with ranks.launched(3, "train", job, "--json", change=count) as process:
        assert wait_for(lambda: lines_in(RUN) > 3, process)
        process.terminate()
        status, result, err = ranks.ended(process)
    assert (status, err.count("error:")) == (143, 1), err
    assert checkpoints(RUN) == [result["steps"]] == [len(metrics(RUN))]


def test_max_time_stops_them_together(entrenar, uneven):
    failure(2, uneven(training=ENDLESS | {"max_time": "1s"}, lora=False), status=75)
    assert checkpoints(RUN) == [len(metrics(RUN))]


@pytest.mark.parametrize(
    ("rank", "method", "error", "message"),
    [
        (1, "load", "MemoryError('no room')", "out of memory (no room)"),
        (2, "accumulate", "RunError('it is ill', 'rows.jsonl', 7)", "it is ill"),
        (1, "update", "ZeroDivisionError('oh')", "a bug: ZeroDivisionError('oh')\n  Traceback"),
        (0, "update", "OSError(28, 'No space left')", "No space left"),
    ],
)
def test_a_rank_that_fails_ends_the_job_with_its_message(
    entrenar, uneven, rank, method, error, message
):
    found = failure(3, uneven(lora=False), change=at(rank, method, 1, f"fail({error})"))
    assert found["message"].startswith(
        f"rank {rank}, on {os.uname().nodename}: " * bool(rank) + message
    )
    assert found["line"] == (7 if "ill" in error else None)
    assert not RUN.exists() if method == "load" else summary(RUN)["status"] == "failed"


@pytest.mark.parametrize("failing", [0, 1])
def test_the_others_are_called_away_from_their_work(entrenar, uneven, failing):
    change = at(failing, "accumulate", 1, "fail(RunError('it is ill'))")
    change += at(1 - failing, "accumulate", 1, "time.sleep(10**6)")
    assert failure(2, uneven(), change=change, ENTRENAR_RANK_TIMEOUT="9999")["message"].endswith(
        "ill"
    )


@pytest.mark.parametrize("silent", [0, 2])
def test_a_rank_that_falls_silent_ends_the_job(entrenar, uneven, silent):
    entrenar.json("train", job := uneven(), "--warm")
    change = at(silent, "accumulate", 2, "os.kill(os.getpid(), signal.SIGSTOP)")
    status, result, err = ranks.outcome(3, "train", job, change=change, ENTRENAR_RANK_TIMEOUT="8")
    assert status != 0, err
    assert result["error"]["message"].startswith(f"rank {silent}, on ")
    assert "no sign of life for 8 s" in result["error"]["message"]


def test_an_abort_waits_for_its_output_to_be_read_or_a_launcher_might_discard_it():
    code = "from engine.distributed.watchdog import abort; print('why', flush=True); abort(3)"
    with subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE) as process:
        select.select([process.stdout], [], [], ranks.HANG)
        with pytest.raises(subprocess.TimeoutExpired):
            process.wait(0.5)
        assert (process.communicate(timeout=ranks.HANG)[0], process.returncode) == (b"why\n", 3)


def test_a_rank_that_leaves_the_others_within_a_collective_ends_the_job(entrenar, uneven):
    change = f'if rank: on_call("{ALL_REDUCE}", 2, lambda *_: 1 / 0)'
    status, result, err = ranks.outcome(
        2, "train", uneven(), change=change, ENTRENAR_RANK_TIMEOUT="8"
    )
    assert status != 0, err
    assert "ZeroDivisionError" in result["error"]["message"]


def test_a_loss_that_is_not_finite_leaves_the_last_good_shards(entrenar, uneven):
    job = uneven(optimizer={"name": "sgd", "lr": 1e15, "clip": 0}, lora=False, training=ENDLESS)
    assert (
        "last-good"
        in (expected := entrenar.refusal("train", job, "-o", "one", status=1))["message"]
    )
    assert failure(2, job)["message"] == expected["message"].replace("one/", f"{RUN}/")
    assert (RUN / "last-good/model.safetensors").exists()


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        ("rows.write_text(''.join(lines[::-1]))", "the tokens of data.train differ between rank 1"),
        ("rows.write_text(''.join(lines[1:]))", "the tokens of data.train differ between rank 1"),
        ("sys.argv += ['--seed', '3']", "training.seed is 3 for rank 1"),
        ("sys.argv += ['--dry-run']", "the command is a dry run for rank 1"),
        ("sys.argv += ['--help']", "it has ended before the others"),
        ("rows.unlink()", "rank 1, on "),
    ],
)
def test_ranks_that_would_train_otherwise_are_refused(entrenar, uneven, damage, message):
    uneven()
    shutil.copytree(".", "elsewhere")
    change = f"""
import pathlib, sys
if rank:
    os.chdir("elsewhere")
    lines = (rows := pathlib.Path("rows.jsonl")).read_text().splitlines(True)
    {damage}
"""
    status = 1 if "help" in damage else 2
    assert message in failure(2, "job.yaml", change=change, status=status)["message"]
    assert not RUN.exists()


def test_an_error_that_all_have_is_told_as_by_one(entrenar, uneven):
    job = uneven()
    for arguments in (["--no-such-flag"], ["--set", "lora.rnak=2"], ["-o", "rows.jsonl"]):
        assert failure(2, job, *arguments, status=2) == entrenar.refusal("train", job, *arguments)
    assert "the launcher started 2" in failure(2, job, "--ranks", 3, status=2)["message"]
    assert "gate failed" in failure(2, uneven(gates={"loss": {"max": 0}}), status=3)["message"]


def test_without_mpi4py_a_launched_job_is_refused(entrenar, uneven):
    error = failure(3, uneven(), change="import sys; sys.modules['mpi4py'] = None", status=2)
    assert ('pip install ".[mpi]"' in error["message"], RUN.exists()) == (True, False)


def test_so_is_one_where_a_rank_never_joins(entrenar, uneven):
    options = {"change": "if rank: os._exit(0)", "ENTRENAR_RANK_TIMEOUT": "2"}
    status, result, _ = ranks.outcome(2, "train", uneven(), **options)
    assert status != 0
    assert "not every rank has joined within 2 s" in result["error"]["message"]


@pytest.mark.parametrize(
    "variables",
    [
        {"SLURM_STEP_NUM_TASKS": "4", "SLURM_PROCID": "0"},
        {"TORCHELASTIC_RUN_ID": "none", "WORLD_SIZE": "4", "RANK": "0"},
    ],
)
def test_and_one_whose_launcher_mpi_does_not_know(entrenar, uneven, variables):
    with started("train", uneven(), "--json", env=os.environ | variables) as process:
        status, result, _ = ranks.ended(process)
    assert (status, RUN.exists()) == (2, False)
    assert "a launcher started 4 ranks" in result["error"]["message"]
    assert "MPI has joined 1" in result["error"]["message"]


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ("", None),
        ("SLURM_NTASKS=8 SLURM_PROCID=0", None),  # the script that sbatch runs
        ("SLURM_STEP_NUM_TASKS=1 SLURM_PROCID=0 PMI_SIZE=1 PMI_RANK=0", None),
        ("SLURM_STEP_NUM_TASKS=8 SLURM_PROCID=0 SLURM_PTY_PORT=4000", None),
        ("WORLD_SIZE=8 RANK=0", None),  # as a platform sets them for torchrun to read
        ("SLURM_STEP_NUM_TASKS=8 SLURM_PROCID=5 SLURM_LOCALID=1 PMIX_RANK=5", (5, 1, 8)),
        (
            "SLURM_STEP_NUM_TASKS=2 SLURM_PROCID=1 PMI_SIZE=8 PMI_RANK=6 MPI_LOCALRANKID=2",
            (6, 2, 8),
        ),
        ("OMPI_COMM_WORLD_SIZE=1 OMPI_COMM_WORLD_RANK=0 OMPI_COMM_WORLD_LOCAL_RANK=0", (0, 0, 1)),
        ("PALS_RANKID=3 PALS_LOCAL_RANKID=1", (3, 1, None)),
    ],
)
def test_launchers_are_told_by_their_variables(monkeypatch, variables, expected):
    monkeypatch.setattr(os, "environ", dict(x.split("=") for x in variables.split()))
    assert ((found := environment.launch()) and found[:3]) == expected


def test_the_ranks_flag_starts_them(entrenar, uneven):
    job = uneven(gates={"loss": {"max": 0}})
    with started("train", job, "--ranks", 2, "--json") as process:
        out, err = process.communicate(timeout=ranks.HANG)
    assert (process.returncode, json.loads(out)["ranks"]) == (3, 2), err
    ranks.outcome(2, "train", job, "-o", "whole")
    assert_same(RUN)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGKILL])
def test_they_end_with_the_process_that_started_them(entrenar, uneven, number):
    with started("train", uneven(training=ENDLESS), "--ranks=2", "--json") as process:
        assert wait_for(lambda: lines_in(RUN) > 3, process)
        members = psutil.Process(process.pid).children(True)
        process.send_signal(number)
        out, err = process.communicate(timeout=ranks.HANG)
    assert wait_for_none_of(members)
    if number != signal.SIGKILL:
        assert process.returncode == 128 + number, err
        assert checkpoints(RUN) == [json.loads(out)["steps"]]


def wait_for_none_of(processes):
    def is_alive(process):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE

    for _ in range(ranks.HANG):
        if not (processes := list(filter(is_alive, psutil.wait_procs(processes, 1)[1]))):
            return True
    return False


def test_it_says_in_one_json_object_that_a_rank_was_killed(entrenar, uneven):
    with started("train", uneven(training=ENDLESS), "--ranks=2", "--json") as process:
        assert wait_for(lambda: lines_in(RUN) > 3, process)
        members = psutil.Process(process.pid).children(True)
        next(x for x in members if x.environ().get("PMI_RANK") == "1").kill()
        out, _ = process.communicate(timeout=ranks.HANG)
    assert process.returncode == 137
    assert "a rank was killed" in json.loads(out)["error"]["message"]


def test_the_flag_needs_the_extra(entrenar, uneven, monkeypatch):
    monkeypatch.setattr("entrenar_cli.launcher.mpiexec.find_spec", lambda name: None)
    assert ".[mpi]" in entrenar.refusal("train", uneven(), "--ranks", 2)["message"]
    assert entrenar.json("train", uneven(), "--ranks", 1)["ranks"] == 1


def test_a_rank_ends_even_if_its_launcher_does_not_answer(entrenar, uneven):
    job = uneven(training=ENDLESS)
    with ranks.launched(2, "train", job, ENTRENAR_RANK_TIMEOUT="8") as process:
        assert wait_for(lambda: lines_in(RUN) > 3, process)
        members = psutil.Process(process.pid).children(True)
        (leader,) = (x for x in members if x.environ().get("PMI_RANK") == "0")
        for member in {*members} - {leader}:
            member.suspend()
        assert wait_for_none_of([leader])


def test_a_collective_that_stalls_ends_the_job(entrenar, uneven):
    change = f"""
import time
if rank:
    on_call("{ALL_REDUCE}", 2, lambda *_: time.sleep(10**6))
"""
    options = {"change": change, "ENTRENAR_RANK_TIMEOUT": "8"}
    status, result, _ = ranks.outcome(2, "train", uneven(), **options)
    assert (status != 0, "has stalled" in result["error"]["message"]) == (True, True)


def test_a_rank_that_is_deaf_does_not_keep_rank_0_from_saving(entrenar, uneven):
    deaf = "(signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGURG]), time.sleep(10**6))"
    alarm = "threading.Timer(1, interrupts.current().request, [interrupts.TimeLimitInterrupt()])"
    change = "import threading; from engine.host import interrupts"
    change += at(1, "accumulate", 3, deaf) + at(0, "accumulate", 3, f"{alarm}.start()")
    job = uneven()
    status, result, err = ranks.outcome(2, "train", job, change=change, ENTRENAR_RANK_TIMEOUT="8")
    assert (status, result["steps"], checkpoints(RUN)) == (75, 2, [2]), err


def test_a_failure_does_not_cut_a_slow_checkpoint_short(entrenar, uneven):
    change = at(1, "accumulate", 3, "fail(RunError('it is ill'))")
    change += 'on_call("engine.train.checkpoints:Checkpoints.save", 1, lambda *_: time.sleep(11))'
    job = uneven(training={"save_every": 2, "eval_every": None}, lora=False)
    assert "it is ill" in failure(2, job, change=change, ENTRENAR_RANK_TIMEOUT="8")["message"]
    assert checkpoints(RUN) == [2]


def test_a_hang_up_while_mpi_starts_is_not_lost(entrenar, uneven):
    hang_up = "lambda *_: os.kill(os.getpid(), 1)"
    change = f'on_call("entrenar_cli.launcher.rank:_join_timeout", 1, {hang_up})'
    assert failure(2, uneven(), change=change, status=129)["message"] == "interrupted"


@pytest.mark.parametrize("count", [1, 2])
def test_a_terminal_that_hangs_up_leaves_a_checkpoint(entrenar, uneven, count):
    ours, theirs = pty.openpty()

    def take_terminal():
        fcntl.ioctl(2, termios.TIOCSCTTY, 0)
        hear_signals()

    options = {"stdout": theirs, "stderr": theirs, "env": os.environ | {"TERM": "xterm"}}
    options |= {"start_new_session": True, "preexec_fn": take_terminal}
    with started("train", uneven(training=ENDLESS), "--ranks", count, **options) as process:
        os.close(theirs)
        shown = b""
        while b"tok/s" not in shown:
            shown += os.read(ours, 1 << 16)
        os.close(ours)
        assert (process.wait(ranks.HANG), b"\x1b[" in shown) == (129, True)  # it had the live bar
    assert checkpoints(RUN) == [summary(RUN)["steps"]]


def test_the_flag_outlives_its_standard_error_and_keeps_other_output_off_its_result(
    entrenar, uneven
):
    job = uneven("grpo")
    Path("rewards.py").write_text(f"import os; os.write(1, b'{{\"stray\": ')\n{tasks.REWARDS}")
    with started("train", job, "--ranks=2", "--json") as process:
        process.stderr.close()
        assert json.loads(process.stdout.read())["steps"] == 5
        assert process.wait() == 0


def test_ctrl_z_pauses_them_all(entrenar, uneven):
    with started("train", uneven(training=ENDLESS), "--ranks=2") as process:
        assert wait_for(lambda: lines_in(RUN) > 3, process)
        members = [
            x for x in psutil.Process(process.pid).children(True) if "PMI_RANK" in x.environ()
        ]
        members.append(psutil.Process(process.pid))
        process.send_signal(signal.SIGTSTP)
        assert wait_for(lambda: {x.status() for x in members} == {"stopped"}, process)
        process.send_signal(signal.SIGCONT)
        steps = lines_in(RUN)
        assert wait_for(lambda: lines_in(RUN) > steps + 3, process)


def test_a_signal_within_a_destructor_is_not_lost(entrenar, uneven):
    doomed = "type('', (), {'__del__': lambda _: signal.raise_signal(signal.SIGTERM)})()"
    failure(1, uneven(training=ENDLESS), change=at(0, "accumulate", 3, doomed), status=143)
    assert checkpoints(RUN) == [len(metrics(RUN))]
