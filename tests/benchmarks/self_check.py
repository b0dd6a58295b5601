"""The self-check's time, memory and errors at the widths of real models.

python -m tests.benchmarks.self_check SHAPE [--device NAME] [--precision bf16] [--nf4 | --full]

With the device `cpu`, the CPU's own 16-bit kernels stand in for a GPU's.
"""

import argparse
import tempfile
import time
from pathlib import Path

from engine.formats.huggingface import ModelFiles
from engine.graph import dtypes
from engine.host import resources
from engine.models.families import read_config
from engine.models.loading import in_nf4, meta_model
from engine.nn.adapters import last_names, linear_layers
from engine.nn.lora import LoraConfig
from engine.runtime.device_record import DeviceRecord
from engine.runtime.devices import open_device
from engine.selfcheck.check import SelfCheck, reference_for
from engine.selfcheck.trial import Trial
from engine.train.objectives.sft import Sft
from tests.benchmarks import shapes


def timed(work):
    started = time.perf_counter()
    return work(), time.perf_counter() - started


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", choices=shapes.SHAPES)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--precision", default="bf16", choices=dtypes.BY_NAME)
    kind = parser.add_mutually_exclusive_group()
    kind.add_argument("--nf4", action="store_true")
    kind.add_argument("--full", action="store_true")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = shapes.save_config(Path(scratch, "model"), options.shape)
        config = read_config(ModelFiles.open(str(folder)))
    lora = LoraConfig(16, 32, last_names(linear_layers(meta_model(config))))
    trial = Trial(
        in_nf4(config) if options.nf4 else config,
        None if options.full else lora,
        dtypes.BY_NAME[options.precision],
        Sft(),
        "sft",
        shares_prefixes=True,
        decodes=True,
    )
    backend = open_device(options.device)
    _, looking_up = timed(lambda: DeviceRecord(backend).has_passed(trial))
    check, preparing = timed(lambda: SelfCheck(trial, backend, reference_for(trial)))
    peak = resources.peak_bytes()
    wrong, checking = timed(check.run)
    print(
        f"the CPU's results {preparing:.1f} s and {peak / 2**30:.1f} GiB; {backend.name}'s "
        f"{checking:.1f} s; looking a pass up {1000 * looking_up:.0f} ms; the largest error is "
        f"{check.max_error_ratio:.0%} of its tolerance; wrong: {wrong or 'none'}"
    )


if __name__ == "__main__":
    main()
