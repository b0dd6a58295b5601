"""The cache, when it is deleted, read-only, old or large."""

import os
import shutil
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from engine.backends.cpu import compiler, machine_code
from engine.data.cache import token_cache
from engine.host import cache

DIGEST = "0123456789abcdef0123"


@pytest.fixture(autouse=True)
def root(tmp_path, monkeypatch, data_cache):
    monkeypatch.setenv("ENTRENAR_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(token_cache, "cache_folder", cache.cache_folder)
    return tmp_path / "cache"


@pytest.fixture
def compiled(monkeypatch):
    """Asks for an empty kernel as a new process would, and tells whether it had to be compiled."""
    calls, real = [], compiler.object_code
    monkeypatch.setattr(compiler, "object_code", lambda *x: calls.append(x) or real(*x))

    def ask():
        calls.clear()
        assert machine_code._linked.__wrapped__("compiler", "", ("pass",), False)
        return bool(calls)

    return ask


def entry(path, days=0, nbytes=100):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(bytes(nbytes))
    for aged in (path, path.parent):
        os.utime(aged, (time.time() - days * cache.DAY,) * 2)
    return path


def test_threads_that_ask_for_one_kernel_share_it(monkeypatch):
    calls, real = [], compiler.object_code
    monkeypatch.setattr(compiler, "object_code", lambda *x: calls.append(x) or real(*x))
    with ThreadPoolExecutor(4) as threads:
        addresses = set(threads.map(machine_code.entry_address, [""] * 4, [("shared = 1",)] * 4))
    assert (len(addresses), len(calls)) == (1, 1)


def test_work_goes_on_when_it_is_deleted(entrenar, recipe, root, compiled, monkeypatch):
    real, deletions = token_cache.SourceReader.notes, [root]

    def notes(self):
        if deletions:
            shutil.rmtree(deletions.pop())
        return real(self)

    assert compiled()
    monkeypatch.setattr(token_cache.SourceReader, "notes", notes)
    assert entrenar.json("validate", recipe())["rows"] == 10
    assert (deletions, compiled(), compiled()) == ([], True, False)


def test_it_is_read_when_it_is_read_only(entrenar, recipe, root, compiled, monkeypatch):
    job, real = recipe(), tempfile.TemporaryFile
    first = entrenar.json("validate", job)
    assert compiled()
    warm = set(root.rglob("*"))

    def refusing(*arguments, dir=None, **options):  # permissions would not stop the superuser
        if dir and Path(dir).is_relative_to(root):
            raise PermissionError
        return real(*arguments, dir=dir, **options)

    monkeypatch.setattr(tempfile, "TemporaryFile", refusing)
    assert entrenar.json("validate", job, "--set=data.max_length=99")["rows"] == 10
    monkeypatch.delattr(token_cache, "write_store")
    assert (entrenar.json("validate", job), compiled()) == (first, False)
    assert set(root.rglob("*")) == warm


def test_another_numba_compiles_anew(monkeypatch):
    key = machine_code._toolchain_key.__wrapped__()
    monkeypatch.setattr(machine_code, "version", lambda name: "0.0")
    assert machine_code._toolchain_key.__wrapped__() != key


def test_old_entries_and_the_excess_expire(root, monkeypatch):
    monkeypatch.setattr(cache, "MOST_BYTES", 50_000)
    kept = [
        entry(root / "cpu" / f"{DIGEST}a" / "kernel", days=2),
        entry(root / "data" / f"{DIGEST}a", days=3),
        entry(root / "data" / "train.jsonl", days=400),
    ]
    gone = [
        entry(root / "data" / f"{DIGEST}b", days=4, nbytes=50_000),
        entry(root / "data" / f"{DIGEST}c", days=5),
    ]
    cache.cache_folder("data")
    assert [x.exists() for x in (*kept, *gone)] == [True] * 3 + [False] * 2

    monkeypatch.setenv("ENTRENAR_CACHE", str(root / "other"))
    old, new = (entry(root / "other/cpu" / f"{DIGEST}{x}" / "kernel", x) for x in (31, 29))
    cache.cache_folder("cuda")
    assert (old.parent.exists(), new.exists()) == (False, True)


def test_the_command_shows_and_clears_only_our_entries(entrenar, recipe, root, compiled):
    assert entrenar.json("cache") == {"path": str(root), "bytes": 0}
    entrenar.json("validate", recipe())
    compiled()
    ours = [x for x in root.glob("*/**/*") if x.is_file()]
    theirs = [entry(root / "data" / "train.jsonl"), entry(root / "notes" / DIGEST)]
    assert entrenar.json("cache")["bytes"] == sum(x.stat().st_size for x in ours) > 0
    assert entrenar.json("cache", "--clear") == {"path": str(root), "bytes": 0}
    assert [x.exists() for x in (*ours, *theirs)] == [False, False, True, True]
