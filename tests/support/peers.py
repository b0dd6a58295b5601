"""llama.cpp and Ollama, as `make peers` installs them or as the PATH has them."""

import json
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import pytest

INSTALLED = Path(__file__).parents[2] / ".peers"


def find(program):
    folders = [*map(str, INSTALLED.glob("*/bin")), os.environ["PATH"]]
    return shutil.which(program, path=os.pathsep.join(folders))


def need(program):
    return find(program) or pytest.skip(f"needs {program}; run make peers")


def run(program, *arguments):
    command = [need(program), *map(str, arguments)]
    result = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=300)
    assert result.returncode == 0, result.stderr.decode(errors="replace")[-3000:]
    return result.stdout.decode(errors="replace")


def token_ids(model, text):
    with tempfile.NamedTemporaryFile() as file:
        Path(file.name).write_bytes(text.encode())
        return json.loads(
            run("llama-tokenize", "-m", model, "-f", file.name, "--ids", "--no-escape")
        )


def last_logits(model, text, *options):
    """The ids that llama.cpp makes of `text`, and its logits after them."""
    with tempfile.TemporaryDirectory() as folder:
        exact = ["-ctk", "f32", "-ctv", "f32", "-fa", "off", "-t", 1, "-c", 256]
        saving = ["--save-logits", "--logits-output-dir", folder]
        run("llama-debug", "-m", model, "-p", text, *exact, *saving, *options)
        (tokens,) = Path(folder).glob("*-tokens.bin")
        logits = tokens.with_name(tokens.name.replace("-tokens", ""))
        return np.fromfile(tokens, np.int32).tolist(), np.fromfile(logits, np.float32)


def embeddings(model, texts):
    """The normalized vectors that llama.cpp gives some texts, which have one line each."""
    options = ["-p", "\n".join(texts), "--embd-output-format", "array", "-fa", "off", "-t", 1]
    for _ in range(5):  # on a busy machine, it has been seen to exit before it prints them
        if (output := run("llama-embedding", "-m", model, *options)).rstrip().endswith("]]"):
            break
    return np.array(json.loads(output))
