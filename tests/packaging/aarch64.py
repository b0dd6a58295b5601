"""Fails unless an AArch64 Python trains, generates and quantizes as this one does.

    tests/packaging/arm_python FOLDER
    .venv/bin/python -m tests.packaging.aarch64 FOLDER/bin/python

Under qemu most of its time goes to compiling kernels, which the cache then keeps.
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from tests.support import models
from tests.support.runs import metrics

# Each run's settings, and the most by which a loss may differ, as a share of it. Where values are
# rounded to 8 or 16 bits, a sum in another order can round one of them the other way.
RUNS = {
    "fp32": ([], 1e-5),
    "nf4": (["model={path: model, quantize: nf4}"], 1e-5),
    "int8": (["model={path: model, quantize: int8}"], 2e-3),
    "bf16": (["precision=bf16"], 2e-3),
}
RECIPE = """
model: model
data: {train: rows.jsonl}
device: cpu
training: {epochs: 1, batch_size: 2, deterministic: true}
optimizer: {lr: 0.001}
"""
# On x86-64 too, as AVX2's int8 weights have 7 bits.
ENVIRONMENT = {"ENTRENAR_CPU_CAPABILITY": "default", "ENTRENAR_THREADS": "2"}


def entrenar(python: str, folder: Path, *arguments: str) -> dict:
    command = [python, "-m", "entrenar_cli", *arguments, "--json", "--quiet"]
    return json.loads(subprocess.check_output(command, cwd=folder, env=os.environ | ENVIRONMENT))


def compare(pythons: dict[str, str], folder: Path) -> list[str]:
    """Print how the two Pythons' results compare, and return the names of those that differ."""
    failed = []

    def report(name: str, agrees: bool, detail: str) -> None:
        print(f"{'passed' if agrees else 'FAILED'}  {name}: {detail}", flush=True)
        failed.extend([name] * (not agrees))

    for name, (settings, tolerance) in RUNS.items():
        losses, flags = [], [f"--set={setting}" for setting in settings]
        for side, python in pythons.items():
            entrenar(python, folder, "train", "job.yaml", "-o", f"{side}-{name}", *flags)
            losses.append([x["loss"] for x in metrics(folder / f"{side}-{name}") if "loss" in x])
        error, ours = np.abs(np.divide(*losses) - 1).max(), losses[0]
        detail = f"{len(ours)} losses, from {ours[0]:.3f} to {ours[-1]:.3f}, within {error:.1e}"
        report(name, error <= tolerance, detail)

    prompt = ("red cat sleeps", "--max-new-tokens", "16", "--device", "cpu")
    answers = [entrenar(x, folder, "generate", f"{y}-fp32", *prompt) for y, x in pythons.items()]
    texts = [answer["text"] for answer in answers]
    report("generation", bool(texts[0]) and texts[0] == texts[1], ascii(texts))

    for kind in ("q8_0", "q4_k_m"):
        for side, python in pythons.items():
            entrenar(
                python, folder, "quantize", "model", "-o", f"{side}-{kind}.gguf", "--type", kind
            )
        files = {(folder / f"{side}-{kind}.gguf").read_bytes() for side in pythons}
        report(kind, len(files) == 1, "the same bytes" if len(files) == 1 else "other bytes")
    return failed


def main(arm_python: str) -> None:
    asking = [arm_python, "-c", "import platform; print(platform.machine(), end='')"]
    if (machine := subprocess.check_output(asking, text=True)) not in ("aarch64", "arm64"):
        sys.exit(f"{arm_python} runs on {machine}")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        sizes = {"hidden_size": 256, "intermediate_size": 256, "initializer_range": 0.05}
        models.save_model(folder / "model", **sizes)
        models.write_rows(folder / "rows.jsonl", models.conversations(16))
        (folder / "job.yaml").write_text(RECIPE)
        pythons = {"native": sys.executable, "arm": os.path.abspath(arm_python)}
        if failed := compare(pythons, folder):
            sys.exit(f"AArch64 differs in {', '.join(failed)}")


if __name__ == "__main__":
    main(*sys.argv[1:])
