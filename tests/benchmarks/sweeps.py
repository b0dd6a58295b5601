"""The time of a sweep of four rates, with and without halving, beside four separate runs.

python -m tests.benchmarks.sweeps TRAIN.jsonl VALID.jsonl [--rows N]
"""

import argparse
import json
import os
import tempfile
import time
from pathlib import Path

from engine.host.cache import cache_folder
from tests.benchmarks.memory import entrenar

RATES = ["2e-4", "5e-4", "1e-3", "2e-3"]


def main(folder, train, valid, rows):
    recipe = {
        "model": {"path": "HuggingFaceTB/SmolLM2-135M-Instruct", "quantize": "int8"},
        "data": {
            "train": {"path": str(train), "sample": rows},
            "val": {"path": str(valid), "limit": 40},
        },
    }
    (job := folder / "job.yaml").write_text(json.dumps(recipe))
    entrenar("train", job, "--warm")
    kernels, sweep = cache_folder("cpu"), ["sweep", job, "--try", f"optimizer.lr={','.join(RATES)}"]
    sides = {
        "halving": [[*sweep, "--halving"]],
        "separate": [["train", job, "--lr", rate] for rate in RATES],
        "sweep": [sweep],
    }
    seconds = {}
    for name, commands in sides.items():
        (cache := folder / name).mkdir()  # with the kernels, but no tokens and no baseline
        (cache / "cpu").symlink_to(kernels)
        os.environ["ENTRENAR_CACHE"], started = str(cache), time.perf_counter()
        results = [entrenar(*x, "-o", cache / f"output-{i}") for i, x in enumerate(commands)]
        seconds[name], best = time.perf_counter() - started, Path(results[0].get("best", "")).name
        print(f"{name}: {seconds[name]:.0f} s {best}", flush=True)
    print({name: round(x / seconds["separate"], 2) for name, x in seconds.items()})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", type=Path, nargs=2)
    parser.add_argument("--rows", type=int, default=400)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        main(Path(name), *(file.resolve() for file in options.files), options.rows)
