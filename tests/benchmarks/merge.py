"""entrenar merge beside mergekit, on SmolLM2-360M, from one configuration.

python -m tests.benchmarks.merge [--methods linear ties] [--repeats 3]
"""

import argparse
import json
import tempfile
from pathlib import Path

from huggingface_hub import snapshot_download

from tests.benchmarks.cpu import ENTRENAR
from tests.benchmarks.timing import measured, race

BASE, TUNED = "HuggingFaceTB/SmolLM2-360M", "HuggingFaceTB/SmolLM2-360M-Instruct"
SIFTING = {"weight": 0.5, "density": 0.5}
PARAMETERS = {
    "linear": {"weight": 0.5},
    "slerp": {"t": 0.5},
    "task_arithmetic": {"weight": 0.5},
    "ties": SIFTING,
    "dare_linear": SIFTING,
    "dare_ties": SIFTING,
    "model_stock": {},
    "passthrough": {},
}


def configuration(method, base, tuned, between):
    models = {"linear": [base, tuned], "slerp": [tuned], "passthrough": [tuned]}
    return {
        "merge_method": method,
        "models": [{"model": str(model)} for model in models.get(method, [tuned, between])],
        "base_model": None if method in ("linear", "passthrough") else base,
        "parameters": PARAMETERS[method],
        "dtype": "bfloat16",
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--methods", nargs="+", default=list(PARAMETERS))
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    files = ["*.json", "model.safetensors"]
    base, tuned = (snapshot_download(name, allow_patterns=files) for name in (BASE, TUNED))
    with tempfile.TemporaryDirectory() as work:
        between, file, ours, theirs = (Path(work, x) for x in ("between", "a.yaml", "a", "b"))
        measured([ENTRENAR, "merge", base, tuned, "-o", between])  # a second model to add
        commands = {
            ours: [ENTRENAR, "merge", file, "-o", ours, "--device", "cpu"],
            theirs: [ENTRENAR.with_name("mergekit-yaml"), file, theirs],
        }
        print("method           seconds  mergekit  times as fast  peak MiB  mergekit")
        for method in options.methods:
            file.write_text(json.dumps(configuration(method, base, tuned, between)))
            a, b = race(commands, options.repeats)
            print(
                f"{method:<15} {a.seconds:8.1f} {b.seconds:9.1f} {b.seconds / a.seconds:14.1f} "
                f"{a.peak_mib:9.0f} {b.peak_mib:9.0f}",
                flush=True,
            )


if __name__ == "__main__":
    main()
