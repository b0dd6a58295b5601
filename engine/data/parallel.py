"""Tokenization of many rows in worker processes, since templates render in Python."""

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
ChunkResult: TypeAlias = tuple[list[Outcome], Counter[str]]  # with the warnings that they raised

ALONE = 2000  # rows tokenized here first, in about the time that workers take to start
MAX_PROCESSES = 4  # each holds a tokenizer, and one reader cannot feed more
CHUNK_BYTES = 1 << 17

_tokenizer: Encoder  # in a worker


def tokenize_rows(
    rows: Iterable[tuple[K, Row | InputError]], tokenizer: Encoder
) -> Iterator[tuple[K, Outcome]]:
    """Yield each row's key with its example or error, in the order of the rows."""
    rows, processes = iter(rows), min(worker_count(), MAX_PROCESSES)
    for key, row in islice(rows, ALONE if processes > 1 else None):
        yield key, _outcome(row, tokenizer)
    pool, pending = None, deque[tuple[list[K], Future[ChunkResult]]]()

    def finished(left: int) -> Iterator[tuple[K, Outcome]]:
        while len(pending) > left:
            keys, future = pending.popleft()
            outcomes, counts = future.result()
            tokenizer.doubts.update(counts)
            yield from zip(keys, outcomes, strict=True)

    try:
        for keys, chunk in _chunks(rows):
            context = multiprocessing.get_context("spawn")
            pool = pool or ProcessPoolExecutor(processes, context, _init, (replace(tokenizer),))
            pending.append((keys, pool.submit(_tokenize_chunk, chunk)))
            yield from finished(left=3 * processes)
        yield from finished(left=0)
    except BrokenExecutor:
        raise RunError("a tokenizer worker died; ENTRENAR_THREADS=1 uses no workers") from None
    finally:
        if pool:
            pool.shutdown(cancel_futures=True)


def _outcome(row: Row | InputError, tokenizer: Encoder) -> Outcome:
    try:
        return row if isinstance(row, InputError) else tokenizer.example(row)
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


def _init(tokenizer: Encoder) -> None:
    global _tokenizer
    _tokenizer = tokenizer
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent handles interrupts
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def _exit_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _tokenize_chunk(chunk: list[bytes]) -> ChunkResult:
    _tokenizer.doubts.clear()
    return [_outcome(pickle.loads(row), _tokenizer) for row in chunk], _tokenizer.doubts
