"""Installs the kit, and runs stages that each end within 8 minutes, going on after a failure."""

import argparse
import json
import os
import resource
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

from tests.gpu import figures, kit
from tests.gpu.stages import DEFAULT_STAGES, STAGES

LIMIT, GRACE = 465, 1  # seconds
LARGEST_LOG, SHOWN = 8 << 20, 1500  # bytes


def environment_of(prefix):
    ours = {
        "KIT": str(prefix),
        "PATH": f"{prefix / 'bin'}{os.pathsep}{os.environ['PATH']}",
        "PYTHON": str(prefix / "bin/python"),
        "PYTHONDONTWRITEBYTECODE": "",
        "PYTHONFAULTHANDLER": "1",
        "PYTHONUNBUFFERED": "1",
        "HF_HUB_OFFLINE": "1",
        "UNSLOTH_COMPILE_LOCATION": str(prefix / "unsloth-compiled"),
    }
    return os.environ | ours


def outcome(command, log, environment, limit):
    """The status of a shell command. No process of its group outlives it."""
    process = subprocess.Popen(
        ["bash", "-c", command],
        stdin=subprocess.DEVNULL,
        stdout=log,
        stderr=log,
        cwd=kit.CHECKOUT,
        env=environment,
        process_group=0,
    )
    try:
        return "failed" if process.wait(limit) else "passed"
    except subprocess.TimeoutExpired:
        os.killpg(process.pid, signal.SIGABRT)  # on which each Python logs where it was
        time.sleep(GRACE)
        return "cut off"
    except KeyboardInterrupt:
        return "interrupted"
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def shorten(log):
    if log.stat().st_size > LARGEST_LOG:
        text, kept = log.read_bytes(), LARGEST_LOG // 2 - 100
        log.write_bytes(text[:kept] + b"\n[the middle is left out]\n" + text[-kept:])


def run_stage(command, log, environment, limit):
    started = time.monotonic()
    log.write_text(f"$ {command}\n")
    with log.open("ab") as output, tempfile.NamedTemporaryFile() as recorded:
        status = outcome(command, output, environment | {figures.VARIABLE: recorded.name}, limit)
        found = figures.read(Path(recorded.name))
    shorten(log)
    return {"status": status, "seconds": round(time.monotonic() - started, 1), "figures": found}


class Summary:
    """The file summary.json. It keeps the entries of earlier calls, as the folder does the logs."""

    def __init__(self, folder):
        self.path = folder / "summary.json"
        self.stages = json.loads(self.path.read_text()) if self.path.exists() else {}

    def update(self, entries):
        self.stages |= entries
        self.path.write_text(json.dumps(self.stages, indent=1) + "\n")


def run_stages(commands, folder, environment, limit=LIMIT, rehearsal=False):
    """Returns whether all passed."""
    folder.mkdir(parents=True, exist_ok=True)
    summary, mode = Summary(folder), {"rehearsal": rehearsal}
    summary.update({name: {"status": "not run"} | mode for name in commands})
    for name, command in commands.items():
        summary.update({name: {"status": "begun"} | mode})
        result = run_stage(command, log := folder / f"{name}.log", environment, limit)
        summary.update({name: result | mode})
        if result["status"] != "passed":
            print(log.read_bytes()[-SHOWN:].decode(errors="replace"))
        print(f"== {name}: {result['status']} after {result['seconds']:.0f} s", flush=True)
        if result["status"] == "interrupted":
            break
    return all(summary.stages[name]["status"] == "passed" for name in commands)


def parsed(arguments):
    parser = argparse.ArgumentParser("tests/gpu/run", description=__doc__)
    add, known = parser.add_argument, ", ".join(STAGES)
    add("stages", nargs="*", metavar="STAGE", help=f"of {known}; by default the first five")
    add("--output", type=Path, default=Path("runs/gpu"), metavar="DIR", help="runs/gpu by default")
    add("--limit", type=float, default=LIMIT, metavar="SECONDS", help=f"for a stage; {LIMIT}")
    add("--rehearse", action="store_true", help="on tiny sizes, with the emulator for a card")
    options = parser.parse_args(arguments)
    options.commands = {}
    for name in options.stages or DEFAULT_STAGES:
        if not (stage := STAGES.get(name)):
            parser.error(f"there is no stage {name}; there are {known}")
        if options.rehearse and not stage.rehearsal:
            parser.error(f"the stage {name} cannot be rehearsed without a card")
        options.commands[name] = stage.rehearsal if options.rehearse else stage.command
    return options


def main(arguments):
    options = parsed(arguments)
    try:
        prefix = kit.installed(options.rehearse)
    except kit.KitError as error:
        sys.exit(str(error))
    print(f"The kit's Python is {prefix / 'bin/python'}", flush=True)
    for ending in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(ending, signal.default_int_handler)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # a stage that is cut off leaves no dumps
    passed = run_stages(
        options.commands, options.output, environment_of(prefix), options.limit, options.rehearse
    )
    print(f"The logs and summary.json are in {options.output}")
    return 0 if passed else 1
