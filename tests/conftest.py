import gc
import json
import re
import shutil
from functools import cache
from typing import NamedTuple

import pytest
import yaml

from engine.backends.cuda import driver
from engine.backends.cuda.backend import CudaBackend
from engine.backends.webgpu import adapters
from engine.host.cache import cache_folder
from engine.runtime import devices
from entrenar_cli.main import execute
from tests.support import models

pytest_plugins = [
    f"tests.support.{name}"
    for name in ("answers", "configs", "hub", "parity", "rows", "runs", "uneven")
]


@pytest.hookimpl(tryfirst=True)  # before -m selects
def pytest_collection_modifyitems(items):
    """Every test on WebGPU or on the CUDA emulator is slow."""
    for item in items:
        if re.search("emulat|webgpu", " ".join([item.nodeid, *item.fixturenames])):
            item.add_marker("slow")


def pytest_collection_finish():
    gc.freeze()  # or each collection after a training run would walk all of PyTorch and TRL


def pytest_runtest_logfinish():
    gc.collect()
    gc.freeze()  # what a test has imported, compiled or cached


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not driver.device_count():
        pytest.skip("needs an NVIDIA GPU")


@pytest.fixture(autouse=True)
def data_cache(tmp_path_factory, monkeypatch):
    """Empty for each test. Compiled kernels stay in the user's cache."""
    folder = tmp_path_factory.mktemp("cache")
    monkeypatch.setattr("engine.data.cache.token_cache.cache_folder", lambda name: folder)
    return folder


@pytest.fixture
def new_cache(tmp_path_factory):
    """Returns a value of ENTRENAR_CACHE for a subprocess, which has no data but has the kernels."""

    def make():
        (folder := tmp_path_factory.mktemp("cache")).joinpath("cpu").symlink_to(cache_folder("cpu"))
        return str(folder)

    return make


@pytest.fixture(autouse=True)
def no_self_check(monkeypatch, data_cache):
    """It has tests of its own, whose findings are not kept. In others it would only take time."""
    monkeypatch.setenv("ENTRENAR_SELF_CHECK", "0")

    def folder(*parts):
        data_cache.joinpath(*parts).mkdir(parents=True, exist_ok=True)
        return data_cache.joinpath(*parts)

    monkeypatch.setattr("engine.runtime.device_record.cache_folder", folder)
    monkeypatch.setattr("entrenar.data.in_memory.cache_folder", folder)
    monkeypatch.setattr("entrenar.run.scoring.cache_folder", folder)


@cache
def emulated_cuda():
    from tests.support.emulated_gpu import EmulatedGpu

    return CudaBackend(EmulatedGpu())


@pytest.fixture
def emulator():
    pytest.importorskip("nvidia", reason="needs the NVRTC wheel")
    if not shutil.which("g++"):
        pytest.skip("running CUDA kernels on the CPU needs g++")


@pytest.fixture
def webgpu():
    pytest.importorskip("wgpu")
    if not adapters.adapters():
        pytest.skip("needs a WebGPU adapter, such as Mesa's software one in mesa-vulkan-drivers")
    return "webgpu"


@pytest.fixture(
    params=["reference", "cpu", "emulated", "webgpu", pytest.param("cuda", marks=pytest.mark.gpu)]
)
def device(request, monkeypatch):
    """A device's name. For "emulated", `cuda` is made to mean the CUDA back end on a stand-in."""
    if request.param == "webgpu":
        request.getfixturevalue("webgpu")
    if request.param == "emulated":
        request.getfixturevalue("emulator")
        monkeypatch.setattr(devices, "_cuda", lambda index: emulated_cuda())
    yield (name := request.param.replace("emulated", "cuda"))
    # A kernel that is replaced by a plain one must not pass for a right one.
    rejected = dict(fallbacks := devices.open_device(name).fallbacks)
    fallbacks.clear()
    assert not rejected


@pytest.fixture
def backend(device):
    return devices.open_device(device)


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    return models.save_model(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def tiny_adapter(tmp_path_factory, tiny):
    return models.save_adapter(tmp_path_factory.mktemp("adapter"), tiny)


class Outcome(NamedTuple):
    status: int
    out: str
    err: str


class Command:
    """The command line, run in this process, in an empty folder."""

    def __init__(self, capsys):
        self.capsys = capsys

    def __call__(self, *arguments):
        self.capsys.readouterr()
        status = execute([str(argument) for argument in arguments])
        return Outcome(status, *self.capsys.readouterr())

    def json(self, *arguments):
        outcome = self(*arguments, "--json")
        assert outcome.status == 0, outcome.err
        return json.loads(outcome.out)

    def refusal(self, *arguments, status=2):
        outcome = self(*arguments, "--json")
        assert outcome.status == status, outcome.err
        return json.loads(outcome.out)["error"]


@pytest.fixture
def entrenar(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Command(capsys)


@pytest.fixture
def recipe(tmp_path, tiny):
    """Writes job.yaml and its rows.jsonl. Sections that are given are merged into the defaults."""

    def write(rows=None, **sections):
        models.write_rows(tmp_path / "rows.jsonl", rows or models.conversations(10))
        document = {"model": str(tiny), "data": {"train": "rows.jsonl"}, "device": "cpu"}
        for name, value in sections.items():
            document[name] = document["data"] | value if name == "data" else value
        (tmp_path / "job.yaml").write_text(yaml.safe_dump(document, sort_keys=False))
        return tmp_path / "job.yaml"

    return write
