"""A projection to 8 and 64 GPUs. Only the bytes and the host's time are known; the rest is assumed.

python -m tests.benchmarks.projection
"""

import json
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np

from engine.data.batching.load_balancing import CostModel, balance_ranks
from engine.data.cache.store import Entry, Examples, Store, write_store
from engine.data.dataset import batches
from engine.data.examples import Example
from engine.train.objectives.base import Totals
from tests.benchmarks.cpu import ENTRENAR
from tests.benchmarks.shapes import save_config

ROWS, LENGTH, FLOPS = 4, 2048, 400e12  # for each GPU
MULTIPLIED = {"1b": 1.24e9, "8b": 7.50e9}  # weights
CLUSTERS = [(8, 300e9), (64, 300e9), (64, 40e9)]  # GPUs, and bytes a second around their ring


def host_seconds(folder, ranks):
    """Every rank reads, counts and divides the whole step's rows."""
    ids = np.random.default_rng(0).integers(10**5, size=(4096, LENGTH), dtype=np.int32)
    rows = (Entry(Example(x, np.arange(LENGTH) > 0)) for x in ids)
    (folder := folder / f"store-{ranks}").mkdir(exist_ok=True)
    write_store(folder / "rows", rows, dict)
    order, seconds = batches(Examples.of([Store(folder / "rows", [""])]), ranks * ROWS, 0), []
    for _ in range(15):
        started = time.perf_counter()
        Totals.of(batch := next(order))
        balance_ranks(batch, ranks, CostModel(0, 0, False))
        seconds.append(time.perf_counter() - started)
    return np.median(seconds)


def planned(folder, shape, lora, ranks):
    recipe = {"model": shape, "data": {"train": "rows.jsonl"}, "lora": lora}
    recipe["training"] = {"batch_size": ranks * ROWS}
    (folder / "job.yaml").write_text(json.dumps(recipe))
    options = ["--device=cuda", "--memory=1000GiB", f"--ranks={ranks}", "--json"]
    command = [ENTRENAR, "plan", folder / "job.yaml", *options]
    return json.loads(subprocess.run(command, capture_output=True, check=True).stdout)


def main():
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        row = json.dumps({"input_ids": list(range(LENGTH))}) + "\n"
        (folder / "rows.jsonl").write_text(row * ROWS)
        host = {ranks: host_seconds(folder, ranks) for ranks in (1, 8, 64)}
        print("The host's milliseconds a step:", {n: f"{1e3 * x:.1f}" for n, x in host.items()})
        for shape, lora in (("1b", {}), ("8b", {}), ("8b", False)):
            if not (folder / shape).exists():
                save_config(folder / shape, shape)
            compute = (6 if lora is False else 4) * MULTIPLIED[shape] * ROWS * LENGTH / FLOPS
            print(f"{shape} {'full' if lora is False else 'LoRA'}: {compute:.2f} s")
            for ranks, rate in CLUSTERS:
                plan = planned(folder, shape, lora, ranks)
                step = compute + host[ranks] + plan["sent_bytes"] / rate
                held = plan["policies"]["save_all"]["optimizer_bytes"] / 2**30
                print(
                    f"  {ranks} at {rate / 1e9:.0f} GB/s: {plan['sent_bytes'] / 1e6:,.0f} MB sent, "
                    f"{held:.1f} GiB held, {ranks * (compute + host[1]) / step:.1f} times one GPU"
                )


if __name__ == "__main__":
    main()
