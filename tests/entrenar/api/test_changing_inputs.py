"""An input that changes during merge or quantize gives an error, and never a mixture."""

import os
import shutil
from pathlib import Path

import pytest

from engine.errors import InputError
from engine.formats.gguf.container import GgufFile
from engine.formats.safetensors import TensorFiles
from entrenar.export import merge, quantize

COMMANDS = {
    "merge": (merge, "merge adapter --base model -o out"),
    "gguf": (quantize, "quantize adapter --base model -o out --type q8_0"),
    "nf4": (quantize, "quantize adapter --base model -o out --type nf4"),
}


def altered(path):
    return path.read_bytes()[:-4] + bytes(4)


def replace(path):
    Path("new").write_bytes(altered(path))
    Path("new").replace(path)


CHANGES = {
    "replaced": replace,
    "rewritten": lambda path: path.write_bytes(altered(path)),
    "cut short": lambda path: os.truncate(path, path.stat().st_size // 2),
    "deleted": Path.unlink,
}


@pytest.fixture(autouse=True)
def inputs(entrenar, tiny, tiny_adapter):
    shutil.copytree(tiny, "model")
    shutil.copytree(tiny_adapter, "adapter")


def assert_refused(entrenar, command, file):
    error = entrenar.refusal(*command.split())
    assert "changed while it was being read" in error["message"]
    assert Path(error["file"]) == file.resolve()
    assert sorted(os.listdir()) == ["adapter", "model"]


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize(
    ("command", "file"),
    [*((x, "model/model") for x in COMMANDS), ("merge", "adapter/adapter_model")],
)
def test_weights_that_change_halfway_are_refused(entrenar, monkeypatch, command, file, change):
    file, rows, pending = Path(f"{file}.safetensors"), TensorFiles.rows, [CHANGES[change]]

    def reading(self, name, start, stop):
        if "layers.1.mlp.up_proj.lora_A" in name and pending:
            pending.pop()(file)
        return rows(self, name, start, stop)

    monkeypatch.setattr(TensorFiles, "rows", reading)
    assert_refused(entrenar, COMMANDS[command][1], file)


@pytest.mark.parametrize("name", ["model.safetensors", "config.json"])
@pytest.mark.parametrize("command", COMMANDS)
def test_a_model_that_changes_once_it_is_opened_is_refused(entrenar, monkeypatch, command, name):
    (module, command), file = COMMANDS[command], Path("model", name)
    progress = module.progress

    def starting(*arguments):
        file.write_bytes(file.read_bytes())
        return progress(*arguments)

    monkeypatch.setattr(module, "progress", starting)
    assert_refused(entrenar, command, file)


@pytest.mark.parametrize("change", CHANGES)
def test_a_gguf_file_that_changes_is_not_read_further(entrenar, change):
    entrenar.json("quantize", "model", "-o", "model.gguf", "--type", "f16")
    file = GgufFile(Path("model.gguf"))
    CHANGES[change](file.path)
    with pytest.raises(InputError, match="changed while"):
        file.read("output.weight")
