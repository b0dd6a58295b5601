"""The stage `doctor`, which records the versions and the checks of `entrenar doctor`."""

import shutil
import subprocess
import sys

from tests.gpu import figures
from tests.gpu.commands import attempt


def main():
    if shutil.which("nvidia-smi"):
        subprocess.run(["nvidia-smi"])
    status, report = attempt("doctor", "--device", "cuda")
    for name, value in report.items():
        figures.record(name, value)
    if status:
        sys.exit("entrenar doctor failed")
    trials = [check for check in report["checks"] if check["name"].startswith("cuda: ")]
    if not any(trial["status"] == "passed" for trial in trials):
        sys.exit("entrenar doctor made no check of the card")


if __name__ == "__main__":
    main()
