"""Tokenization of many rows in worker processes, since templates render in Python."""

import pickle
import sys
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from subprocess import DEVNULL, PIPE, Popen
from typing import IO, Any, TypeAlias, TypeVar, cast

from engine.data.examples import Example
from engine.data.row_errors import attempt
from engine.data.rows import Row
from engine.data.tokenization.example_tokenizer import ExampleTokenizer
from engine.errors import InputError, RunError
from engine.host.resources import worker_count

K = TypeVar("K")
Outcome: TypeAlias = Example | InputError
ChunkResult: TypeAlias = tuple[list[Outcome], Counter[str]]  # with the warnings that they raised

SERIAL_ROWS = 2000  # rows tokenized here first, in about the time that workers take to start
MAX_PROCESSES = 4  # each holds a tokenizer, and one reader cannot feed more
CHUNK_BYTES = 1 << 17
SERVE = f"import sys; sys.path[:] = sys.argv[1:]; from {__name__} import serve; serve()"


def tokenize_rows(
    rows: Iterable[tuple[K, Row | InputError]], tokenizer: ExampleTokenizer
) -> Iterator[tuple[K, Outcome]]:
    """Yield each row's key with its example or error, in the order of the rows."""
    rows, processes = iter(rows), min(worker_count(), MAX_PROCESSES)
    for key, row in islice(rows, SERIAL_ROWS if processes > 1 else None):
        yield key, attempt(tokenizer.example, row)
    workers, pending = list[_Worker](), deque[tuple[list[K], Future[ChunkResult]]]()

    def finished(left: int) -> Iterator[tuple[K, Outcome]]:
        while len(pending) > left:
            keys, future = pending.popleft()
            outcomes, counts = future.result()
            tokenizer.warnings.update(counts)
            yield from zip(keys, outcomes, strict=True)

    try:
        for number, (keys, chunk) in enumerate(_chunks(rows)):
            if number < processes:
                workers.append(_Worker(replace(tokenizer)))
            pending.append((keys, workers[number % processes].submit(chunk)))
            yield from finished(left=3 * processes)
        yield from finished(left=0)
    except (EOFError, BrokenPipeError, pickle.UnpicklingError):
        raise RunError("a tokenizer worker died; ENTRENAR_THREADS=1 uses no workers") from None
    finally:
        for worker in workers:
            worker.close()


class _Worker:
    """A process that runs `serve`. Unlike multiprocessing's, it imports no script of the user's."""

    def __init__(self, tokenizer: ExampleTokenizer):
        command = [sys.executable, "-c", SERVE, *map(str, sys.path)]
        pipes: dict[str, Any] = {"stdin": PIPE, "stdout": PIPE, "stderr": DEVNULL}
        self._process = Popen(command, start_new_session=True, **pipes)  # out of Ctrl-C's reach
        self._thread = ThreadPoolExecutor(1)
        self.submit(tokenizer)

    def submit(self, request: object) -> Future[ChunkResult]:
        return self._thread.submit(self._exchange, request)

    def close(self) -> None:
        self._process.kill()
        self._thread.shutdown(cancel_futures=True)
        self._process.communicate()

    def _exchange(self, request: object) -> Any:
        _send(request, cast(IO[bytes], self._process.stdin))
        return pickle.load(cast(IO[bytes], self._process.stdout))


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


def serve() -> None:
    """In a worker, read a tokenizer, and then tokenize chunks of rows until the input ends."""
    tokenizer, outcomes = pickle.load(sys.stdin.buffer), list[Outcome]()
    with suppress(EOFError):
        while True:
            _send((outcomes, tokenizer.warnings), sys.stdout.buffer)
            tokenizer.warnings.clear()
            rows = map(pickle.loads, pickle.load(sys.stdin.buffer))
            outcomes = [attempt(tokenizer.example, row) for row in rows]


def _send(value: object, pipe: IO[bytes]) -> None:
    pickle.dump(value, pipe)
    pipe.flush()
