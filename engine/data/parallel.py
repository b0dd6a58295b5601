"""Encoding many rows on several cores. Rendering a template is Python, so it takes processes."""

import multiprocessing
import os
import pickle
import signal
import threading
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from concurrent.futures import BrokenExecutor, Future, ProcessPoolExecutor
from dataclasses import replace
from itertools import islice
from typing import TypeAlias, TypeVar

from engine.data.encoding import Encoder
from engine.data.examples import Example
from engine.data.rows import Row
from engine.errors import InputError, RunError
from engine.host.resources import worker_count

K = TypeVar("K")
Outcome: TypeAlias = Example | InputError
Done: TypeAlias = tuple[list[Outcome], Counter[str]]  # with the doubts that they raised

ALONE = 2000  # rows, which take about as long as the processes do to start
MOST_PROCESSES = 4  # each holds a tokenizer, and one reader cannot feed more
CHUNK_BYTES = 1 << 17

_encoder: Encoder  # in a worker


def encoded(
    rows: Iterable[tuple[K, Row | InputError]], encoder: Encoder
) -> Iterator[tuple[K, Outcome]]:
    """In order, each with the key that it came with."""
    rows, processes = iter(rows), min(worker_count(), MOST_PROCESSES)
    for key, row in islice(rows, ALONE if processes > 1 else None):
        yield key, _outcome(row, encoder)
    pool, pending = None, deque[tuple[list[K], Future[Done]]]()

    def finished(left: int) -> Iterator[tuple[K, Outcome]]:
        while len(pending) > left:
            keys, future = pending.popleft()
            outcomes, doubts = future.result()
            encoder.doubts.update(doubts)
            yield from zip(keys, outcomes, strict=True)

    try:
        for keys, chunk in _chunks(rows):
            context = multiprocessing.get_context("spawn")
            pool = pool or ProcessPoolExecutor(processes, context, _start, (replace(encoder),))
            pending.append((keys, pool.submit(_encode, chunk)))
            yield from finished(left=3 * processes)
        yield from finished(left=0)
    except BrokenExecutor:
        raise RunError("a tokenising process died; ENTRENAR_THREADS=1 does without them") from None
    finally:
        if pool:
            pool.shutdown(cancel_futures=True)


def _outcome(row: Row | InputError, encoder: Encoder) -> Outcome:
    try:
        return row if isinstance(row, InputError) else encoder.example(row)
    except InputError as error:
        return error


def _chunks(rows: Iterable[tuple[K, Row | InputError]]) -> Iterator[tuple[list[K], list[bytes]]]:
    keys, chunk, size = list[K](), list[bytes](), 0
    for key, row in rows:
        keys.append(key)
        chunk.append(pickle.dumps(row))
        if (size := size + len(chunk[-1])) >= CHUNK_BYTES:
            yield keys, chunk
            keys, chunk, size = [], [], 0
    if keys:
        yield keys, chunk


def _start(encoder: Encoder) -> None:
    global _encoder
    _encoder = encoder
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent answers for all
    threading.Thread(target=_end_with_parent, daemon=True).start()


def _end_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _encode(chunk: list[bytes]) -> Done:
    _encoder.doubts.clear()
    return [_outcome(pickle.loads(row), _encoder) for row in chunk], _encoder.doubts
