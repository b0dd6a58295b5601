"""The default threads beside one thread, on a machine that other processes keep busy.

python -m tests.benchmarks.busy DATA.jsonl [--model MODEL] [--busy 0 1 3] [--steps 5]
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path
from statistics import median

from tests.benchmarks.cpu import ENTRENAR, MODEL, write_recipe


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="rows of messages")
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--busy", type=int, nargs="+", default=[0, 1, 3])
    parser.add_argument("--steps", type=int, default=5)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--quantize", default="none")
    options = parser.parse_args()

    with tempfile.TemporaryDirectory() as name:
        recipe, run = write_recipe(Path(name), options.model, options.data), Path(name, "run")
        command = [ENTRENAR, "train", recipe, "-o", run, "--overwrite", "--quiet"]
        command += [f"--set=training.max_steps={options.steps}"]
        command += [f"--set=model.quantize={options.quantize}"]

        def rate(threads):
            subprocess.run(
                command,
                env=os.environ | {"ENTRENAR_THREADS": threads},
                check=True,
                stdout=sys.stderr,
            )
            steps = [json.loads(x) for x in (run / "metrics.jsonl").read_text().splitlines()][2:]
            return sum(x["tokens"] for x in steps) / sum(x["seconds"] for x in steps)

        subprocess.run([*command[:3], command[-1], "--warm"], check=True, stdout=sys.stderr)
        print(f"{'busy':>4}{'default':>10}{'one thread':>12}{'ratio':>7}")
        for count in options.busy:
            with ExitStack() as stack:
                for _ in range(count):
                    loop = stack.enter_context(
                        subprocess.Popen([sys.executable, "-c", "while 1: 0"])
                    )
                    stack.callback(loop.kill)
                rounds = [(rate(""), rate("1")) for _ in range(options.rounds)]
            default, single = map(median, zip(*rounds, strict=True))
            print(f"{count:4}{default:10.0f}{single:12.0f}{default / single:7.2f}", flush=True)


if __name__ == "__main__":
    main()
