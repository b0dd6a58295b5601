"""The stage `profile`, which records a training step's time by kernel, in bf16 and in NF4."""

import argparse
import re
import subprocess
import sys
from itertools import product
from pathlib import Path

from tests.benchmarks import shapes
from tests.benchmarks.gpu import Bench
from tests.gpu import figures

ROW = re.compile(r"^ +(\S.*?) +(\d+) launches *([\d.]+) ms", re.MULTILINE)


def profile(recipe):
    """Each kernel's launches and milliseconds; nothing, if they could not be measured."""
    command = [sys.executable, "-m", "tests.benchmarks.gpu_kernels", recipe]
    result = subprocess.run(command, stdout=subprocess.PIPE, text=True)
    print(result.stdout)
    rows = [] if result.returncode else ROW.findall(result.stdout)
    return {name: {"launches": int(count), "ms": float(time)} for name, count, time in rows}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shapes", nargs="+", choices=shapes.SHAPES)
    parser.add_argument("--folder", type=Path, required=True, help="keeps the models")
    options, failed = parser.parse_args(), []
    options.folder.mkdir(exist_ok=True)
    for weights, shape in product(("bf16", "nf4"), options.shapes):
        print(name := f"{shape} {weights}")
        bench = Bench(options.folder.resolve(), shape)
        figures.record(name, times := profile(bench.recipe(nf4=weights == "nf4")))
        if not times:
            failed.append(name)
    if failed:
        sys.exit(f"there is no profile of {', '.join(failed)}")


if __name__ == "__main__":
    main()
