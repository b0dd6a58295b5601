"""Sending metrics to trackers.

Each client has a process of its own that follows metrics.jsonl, so that no failure, delay, output
or memory of its reaches the run.
"""

import json
import os
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from subprocess import PIPE, Popen, TimeoutExpired
from typing import IO, Any

from engine.events import warn

NO_TELEMETRY = {"WANDB_ERROR_REPORTING": "false", "MLFLOW_DISABLE_TELEMETRY": "true"}


class Trackers:
    """The processes that send a run's metrics to its trackers."""

    def __init__(self) -> None:
        self._clients: dict[str, tuple[Popen[bytes], IO[bytes]]] = {}

    def start(self, names: Sequence[str], metrics: Path, run: Mapping[str, Any]) -> None:
        """Start clients that send what is logged from now on. `run` is a `tracker_clients.Run`."""
        options: dict[str, Any] = {"env": NO_TELEMETRY | os.environ, "start_new_session": True}
        for name in names:
            command = [sys.executable, "-P", "-m", f"{__package__}.tracker_clients", name]
            command += [str(metrics), str(metrics.stat().st_size), json.dumps(run)]
            try:
                output = tempfile.TemporaryFile()  # noqa: SIM115 (closed when its client ends)
                # A session of its own keeps it out of Ctrl-C's reach.
                process = Popen(command, stdin=PIPE, stdout=output, stderr=output, **options)
                self._clients[name] = process, output
            except OSError as error:
                warn(f"{name} gets no metrics: {error.strerror}")

    def poll(self) -> None:
        for name, (process, output) in list(self._clients.items()):
            if process.poll() is not None:
                output.seek(0)
                last = output.read().strip().rpartition(b"\n")[2] or b"it gave no reason"
                output.close()
                del self._clients[name]
                if process.returncode:
                    cause = last.decode(errors="replace")[:300]
                    warn(f"{name} failed, and the run goes on without it: {cause}")

    def close(self, summary: Mapping[str, Any], seconds: float) -> None:
        """Send the summary, and wait that many seconds for the clients to finish."""
        message, until = json.dumps(summary).encode(), time.monotonic() + seconds
        for name, (process, _) in list(self._clients.items()):
            with suppress(TimeoutExpired):
                process.communicate(message, max(until - time.monotonic(), 0.1))
            if process.poll() is None:
                process.kill()
                self._clients.pop(name)[1].close()
                warn(f"{name} did not answer in {seconds:g} s, so it may lack metrics")
        self.poll()
