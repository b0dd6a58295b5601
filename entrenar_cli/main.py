"""The process: its signals, its environment and its exit status."""

import gc
import io
import os
import signal
import sys
import traceback

import typer

from entrenar.text import without_secrets
from entrenar_cli.app import COMPLETING, app
from entrenar_cli.exits import reporting_errors
from entrenar_cli.launcher.environment import launch
from entrenar_cli.signals import STOP_SIGNALS, raise_interrupt, reraise_interrupt
from entrenar_cli.terminal import Terminal

BLAS_THREADS = ("OPENBLAS_NUM_THREADS", "VECLIB_MAXIMUM_THREADS")  # the second is Accelerate's


def execute(arguments: list[str]) -> int:
    """Run a command line. Returns its exit status."""
    terminal = Terminal(as_json="--json" in arguments)
    command = typer.main.get_command(app)
    if instruction := os.environ.get(COMPLETING):
        from typer.completion import completion_init, shell_complete

        completion_init()
        return shell_complete(command, {}, "entrenar", COMPLETING, instruction)

    def invoke(launched_ranks: int | None = None) -> int:
        status, invocation = 0, (arguments, launched_ranks)  # for `train`, as `context.obj`
        try:
            with command.make_context("entrenar", [*arguments] or ["--help"], obj=invocation) as c:
                command.invoke(c)
        except typer.Exit as finished:
            status = finished.exit_code
        sys.stdout.flush()
        return status

    if arguments[:1] == ["train"] and (launched := launch()):
        # A rank that left before it joined the others would keep them waiting.
        signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
        from entrenar_cli.launcher.rank import as_rank

        return as_rank(launched, invoke, terminal)
    return reporting_errors(invoke, terminal)


def main() -> None:
    gc.set_threshold(50_000)  # imports make many objects, and no garbage
    sys.unraisablehook = reraise_interrupt
    if isinstance(sys.stdout, io.TextIOWrapper):  # whose encoding may lack some characters
        sys.stdout.reconfigure(errors="backslashreplace")
    signal.signal(signal.SIGTERM, raise_interrupt)
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as it is under nohup
        signal.signal(signal.SIGHUP, raise_interrupt)
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    for name in BLAS_THREADS:  # we have our own, and the BLAS's are slow to start
        os.environ.setdefault(name, "1")
    try:
        status = execute(sys.argv[1:])
    except Exception:
        sys.exit(without_secrets(traceback.format_exc()))
    gc.freeze()  # or Python would take apart every graph before it exits
    sys.exit(status)
