"""Showing the warnings that the engine logs."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

from entrenar_cli.terminal import Terminal


class _Handler(logging.Handler):
    def __init__(self, terminal: Terminal):
        super().__init__(logging.WARNING)
        self.warn_once = cache(terminal.warn)

    def emit(self, record: logging.LogRecord) -> None:
        self.warn_once(record.getMessage())


@contextmanager
def engine_warnings(terminal: Terminal) -> Iterator[None]:
    """Show each of them once, as a command may open the same file several times."""
    logger, handler = logging.getLogger("engine"), _Handler(terminal)
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
