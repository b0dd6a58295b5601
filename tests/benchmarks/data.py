"""Preparing many rows: entrenar's first and second pass, beside TRL's preparation.

python -m tests.benchmarks.data ROWS.jsonl [--rows 100000 1000000] [--peer-rows 100000]

The file's rows, which are `messages`, are repeated, each with a number that makes it unique.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from itertools import cycle, islice
from pathlib import Path

from tests.benchmarks.cpu import ENTRENAR, MODEL
from tests.benchmarks.timing import measured


def write_rows(path, samples, count):
    with path.open("w") as file:
        for number, (first, *others) in enumerate(islice(cycle(samples), count)):
            numbered = first | {"content": f"{number}. {first['content']}"}
            file.write(json.dumps({"messages": [numbered, *others]}) + "\n")


def prepare_with_trl(path):
    """Prints the seconds that loading and preparing take, without imports or the model."""
    import datasets
    import transformers
    import trl

    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL)
    tokenizer, started = transformers.AutoTokenizer.from_pretrained(MODEL), time.perf_counter()
    rows = datasets.load_dataset("json", data_files=path, cache_dir=f"{path}.cache")["train"]
    options = trl.SFTConfig(f"{path}.run", use_cpu=True, bf16=False, assistant_only_loss=True)
    trl.SFTTrainer(model, options, train_dataset=rows, processing_class=tokenizer)
    print(time.perf_counter() - started)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file")
    parser.add_argument("--rows", type=int, nargs="+", default=[100_000, 1_000_000])
    parser.add_argument("--peer-rows", type=int, nargs="*", default=[100_000])
    parser.add_argument("--as-peer", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.as_peer:
        return prepare_with_trl(options.file)
    samples = [json.loads(x)["messages"] for x in Path(options.file).read_text().splitlines()]
    print("     rows   first s  peak MiB  second s  peak MiB     TRL s")
    for count in options.rows:
        with tempfile.TemporaryDirectory() as work:
            rows, recipe, peer = Path(work, "rows.jsonl"), Path(work, "recipe.yaml"), ""
            os.environ["ENTRENAR_CACHE"] = work
            write_rows(rows, samples, count)
            recipe.write_text(json.dumps({"model": MODEL, "data": {"train": rows.name}}))
            first, *later = (measured([ENTRENAR, "validate", recipe]) for _ in range(4))
            if count in options.peer_rows:
                command = [sys.executable, "-m", __spec__.name, rows, "--as-peer"]
                peer = f"{float(subprocess.check_output(command).split()[-1]):10.1f}"
            second = sorted(later)[1]
            print(
                f"{count:9,}{first[0]:10.1f}{first[1]:10.0f}{second[0]:10.2f}{second[1]:10.0f}{peer}"
            )


if __name__ == "__main__":
    main()
