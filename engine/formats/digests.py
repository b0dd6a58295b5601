"""SHA-256 digests of a model's weights, cached for files that have not changed."""

import hashlib
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path

from engine.errors import InputError
from engine.formats.files import read_json, write_json
from engine.formats.huggingface import ModelFiles
from engine.formats.safetensors import TensorFiles
from engine.formats.weights import Weights
from engine.host.cache import cache_folder

THREADS, CHUNK_BYTES = 8, 1 << 19
WORTH_REMEMBERING = 16 << 20  # a smaller file is hashed every time
CLOCK_TICK_SECONDS = 2  # of the coarsest file system; a second write within it may go unseen


def weights_digest(files: ModelFiles) -> str:
    """Return a Hub model's commit, or a digest of a local model's tensors that ignores sharding."""
    if files.revision:
        return files.revision
    weights = files.weights(quantized=True)
    digests = {k: x for path in weights.stamps for k, x in _file_digests(weights, path).items()}
    return hashlib.sha256(repr(sorted(digests.items())).encode()).hexdigest()


def first_rows_digest(files: ModelFiles) -> str:
    """Return a Hub model's commit, or a digest of each tensor's first row, as format 1 stored."""
    if files.revision:
        return files.revision
    weights, digest = files.weights(quantized=True), hashlib.sha256()
    for name in sorted(weights.infos):
        digest.update(weights.rows(name, 0, min(1, weights.infos[name].shape[0])).tobytes())
    return digest.hexdigest()


def tensors_digest(weights: Weights) -> str:
    """Return a digest of the values of a few tensors, such as an adapter's."""
    digest = hashlib.sha256()
    for name in sorted(weights.infos):
        for chunk in weights.chunks(name):
            digest.update(chunk.tobytes())
    return digest.hexdigest()


def _file_digests(weights: TensorFiles, path: Path) -> dict[str, str]:
    """Return the digest of each tensor in a file. Those of a large file are cached by its stamp."""
    stamp, status = weights.stamps[path], path.stat()
    if status.st_size < WORTH_REMEMBERING or time.time() - status.st_ctime < CLOCK_TICK_SECONDS:
        return _read_digests(weights, path)
    key = hashlib.sha256(repr((str(path.resolve()), stamp.version)).encode()).hexdigest()
    entry = cache_folder("digests") / f"{key}.json"
    with suppress(InputError):  # the entry is missing or damaged
        return read_json(entry)
    digests = _read_digests(weights, path)
    with suppress(OSError):
        write_json(entry, digests)
    return digests


def _read_digests(weights: TensorFiles, path: Path) -> dict[str, str]:
    names = [name for name, location in weights.places.items() if location.file == path]
    with ThreadPoolExecutor(THREADS) as pool:
        return dict(zip(names, pool.map(partial(_tensor_digest, weights), names), strict=True))


def _tensor_digest(weights: TensorFiles, name: str) -> str:
    info = weights.infos[name]
    height, digest = info.shape[0], hashlib.sha256(f"{info.dtype.name}{info.shape}".encode())
    step = max(1, CHUNK_BYTES * height // max(info.nbytes, 1))
    for start in range(0, height, step):
        digest.update(weights.rows(name, start, min(start + step, height)).view("u1").data)
    return digest.hexdigest()
