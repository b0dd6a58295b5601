"""A pytest plugin for runs on a card, which may be cut off, or lose their CUDA context."""

import os
import sys
from collections import Counter

import pytest

from tests.gpu import figures


class Reporter:
    """The controller's part, which reports each result at once and not at the end."""

    def __init__(self, terminal):
        self.terminal, self.counts = terminal, Counter(collected=0, passed=0, failed=0, skipped=0)
        self.name = terminal.config.option.keyword or "all"
        self.seen = set()

    @pytest.hookimpl(optionalhook=True)
    def pytest_xdist_node_collection_finished(self, ids):
        self.counts["collected"] = len(ids)

    def pytest_collection_finish(self, session):
        self.counts["collected"] = len(session.items)

    def pytest_collectreport(self, report):
        if not report.passed:
            self.count(report)

    @pytest.hookimpl(trylast=True)
    def pytest_runtest_logreport(self, report):
        if report.when == "call" or not report.passed:
            self.count(report)

    def count(self, report):
        if (key := f"{report.outcome} {report.nodeid}") in self.seen:
            return  # as when a worker ends after a failure
        self.seen.add(key)
        self.counts[report.outcome] += 1
        figures.record(self.name, self.counts)
        if not report.passed:
            lines = report.longreprtext.splitlines() or [""]
            cause = next((line for line in lines if line.startswith("E ")), lines[-1])
            figures.record(key, cause[:300])
        if report.failed:
            self.terminal.write_line(f"\n{report.longreprtext}\n{report.capstderr[-2000:]}")

    def pytest_sessionfinish(self, session):
        if session.exitstatus == pytest.ExitCode.OK and not self.counts["passed"]:
            self.terminal.write_line("\nNo test passed, so this counts as a failure.")
            session.exitstatus = pytest.ExitCode.TESTS_FAILED


class Worker:
    """A worker's part, which ends the process once its context is lost, for xdist to replace it.

    After an illegal address every CUDA call fails, so the worker would soon have taken and failed
    all the tests that are left.
    """

    has_failed = False

    @pytest.hookimpl(trylast=True)
    def pytest_runtest_logreport(self, report):
        self.has_failed |= report.failed
        if report.when == "teardown" and self.has_failed:
            if is_context_lost():
                os._exit(1)
            self.has_failed = False


def is_context_lost():
    if not (cupy := sys.modules.get("cupy")):
        return False
    try:
        cupy.cuda.runtime.deviceSynchronize()
    except cupy.cuda.runtime.CUDARuntimeError:
        return True
    return False


@pytest.hookimpl(trylast=True)
def pytest_configure(config):
    terminal = config.pluginmanager.get_plugin("terminalreporter")
    config.pluginmanager.register(
        Worker() if hasattr(config, "workerinput") else Reporter(terminal)
    )
