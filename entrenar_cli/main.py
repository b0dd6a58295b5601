"""The process: its signals, its environment and its exit status."""

import gc
import os
import signal
import sys
import traceback

import typer

from entrenar_cli.app import COMPLETING, app
from entrenar_cli.stopping import interrupt, status_of
from entrenar_cli.terminal import Terminal, without_secrets


def execute(arguments: list[str]) -> int:
    """Run a command line. Returns its exit status."""
    terminal = Terminal(as_json="--json" in arguments)
    command = typer.main.get_command(app)
    if instruction := os.environ.get(COMPLETING):
        from typer.completion import completion_init, shell_complete

        completion_init()
        return shell_complete(command, {}, "entrenar", COMPLETING, instruction)
    try:
        with command.make_context("entrenar", arguments or ["--help"]) as context:
            command.invoke(context)
        sys.stdout.flush()
    except typer.Exit as finished:
        return finished.exit_code
    except typer.TyperException as error:
        terminal.fail(f"{error.format_message()} (see --help)")
        return 2
    except KeyboardInterrupt as interruption:
        terminal.fail("interrupted")
        return status_of(interruption)
    except BrokenPipeError:
        # Or Python complains as it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except OSError as error:
        terminal.fail(error.strerror or str(error), error.filename and str(error.filename))
        return 1
    except MemoryError as error:
        terminal.fail(f"out of memory ({error}); try bf16, or in training a memory_budget")
        return 1
    except Exception as error:
        from engine.errors import EntrenarError

        if not isinstance(error, EntrenarError):
            terminal.fail(f"a bug: {error!r}")
            raise
        terminal.fail(error.message, error.file, error.line, **error.result)
        return error.status
    return 0


def main() -> None:
    gc.set_threshold(50_000)  # imports make many objects, and no garbage
    signal.signal(signal.SIGTERM, interrupt)
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as it is under nohup
        signal.signal(signal.SIGHUP, interrupt)
    if "--quiet" in sys.argv or "-q" in sys.argv or not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # we have our own, and its are slow to start
    try:
        status = execute(sys.argv[1:])
    except Exception:
        sys.exit(without_secrets(traceback.format_exc()))
    gc.freeze()  # or Python would take apart every graph before it exits
    sys.exit(status)
