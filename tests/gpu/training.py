"""The stage `train`, which takes a recipe from training to a quantized model's answer on CUDA.

It does so in bf16 and in NF4, on SmolLM2-135M's shapes with random weights, and holds the results
to the CPU's.
"""

import argparse
import json
import shutil
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tests.benchmarks import shapes
from tests.gpu import figures, kit
from tests.gpu.commands import StageError, entrenar

ROWS = kit.CHECKOUT / "recipes/smart-home-train.jsonl"
HELD_OUT = kit.CHECKOUT / "recipes/smart-home-val.jsonl"
QUESTION = "Could you warm the study up to 22 degrees?"
TOLERANCE = 0.02  # of a loss, in nats: ten times the gap between bf16 and fp32 on a CPU
OUT_OF_TIME = 75


class Quantized(NamedTuple):
    type: str
    output: str
    most_kl: float


QUANTIZED = {"bf16": Quantized("q8_0", "model.gguf", 0.001), "nf4": Quantized("nf4", "nf4", 0.05)}


def save_model(folder, tiny):
    shutil.copytree(kit.SMOLLM2, folder)
    if tiny:
        config = json.loads((folder / "config.json").read_text())
        config |= shapes.sizes("tiny") | {"vocab_size": config["vocab_size"]}
        (folder / "config.json").write_text(json.dumps(config))
    return shapes.save_weights(folder)


def save_rows(path, source, count):
    path.write_text("".join(source.read_text().splitlines(keepends=True)[:count]))
    return path


def losses(run):
    """Each step's, and then the evaluation's."""
    lines = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    return np.array([line.get("loss", line.get("eval_loss")) for line in lines], float)


class Pipeline:
    """One recipe's commands and checks. A failed check is noted, and the commands go on."""

    def __init__(self, name, folder, model, tiny):
        self.name, self.folder, self.problems = name, folder, []
        self.held_out = save_rows(folder / "val.jsonl", HELD_OUT, 1 if tiny else None)
        self.recipe, self.run = folder / "job.yaml", folder / "whole"
        self.tokens = 3 if tiny else 16  # in an answer
        rows = save_rows(folder / "train.jsonl", ROWS, 1 if tiny else None)
        recipe = {
            "model": {"path": str(model), "quantize": "nf4" if name == "nf4" else "none"},
            "data": {"train": str(rows), "val": str(self.held_out), "system": "Answer in JSON."},
            "optimizer": {"lr": 1e-2 if tiny else 2e-4, "warmup_steps": 0},
            "training": {"batch_size": 4, "max_steps": 4 if tiny else 24},
            "precision": "bf16",
        }
        self.recipe.write_text(json.dumps(recipe))

    def record(self, name, value):
        figures.record(f"{self.name} {name}", value)

    def expect(self, holds, problem):
        if not holds:
            self.problems.append(f"{self.name}: {problem}")
            self.record("problems", self.problems)

    def train(self, run, *options, device="cuda", status=0):
        options = ["-o", self.folder / run, "--device", device, *options]
        return entrenar("train", self.recipe, *options, status=status)

    def check_summary(self, run, summary):
        kept = ("device", "steps", "tokens_per_second", "peak_bytes", "planned_bytes", "fallbacks")
        self.record(run, {key: summary.get(key) for key in kept})
        peak, planned = summary["peak_bytes"], summary["planned_bytes"]
        self.expect(summary["device"].startswith("cuda"), f"{run} ran on {summary['device']}")
        self.expect(peak <= planned, f"{run} took {peak:,} bytes, and planned {planned:,}")
        self.expect(not summary.get("fallbacks"), f"{run} fell back: {summary.get('fallbacks')}")

    def check_losses(self, run, expected):
        found = losses(self.folder / run)
        self.record(f"{run} losses", found.round(4).tolist())
        gap = np.abs(found - expected).max() if len(found) == len(expected) else np.inf
        self.expect(gap <= TOLERANCE, f"the losses of {run} are up to {gap:.3f} from the CPU's")

    def train_whole(self):
        self.check_summary("whole", self.train("whole"))
        self.train("cpu", device="cpu")
        self.expected = losses(self.folder / "cpu")
        self.record("cpu losses", self.expected.round(4).tolist())
        fall = self.expected[0] - self.expected[-2]
        self.expect(fall > 5 * TOLERANCE, f"a fall of {fall:.3f} would not show idle weights")
        self.check_losses("whole", self.expected)

    def resume(self):
        self.train("resumed", "--set", "training.max_time=0.001s", status=OUT_OF_TIME)
        self.check_summary("resumed", self.train("resumed", "--resume"))
        self.check_losses("resumed", self.expected)

    def merge(self):
        """It is held to the CPU's merge, since QLoRA's scores differently from the run itself."""
        found = {}
        for device in ("cuda", "cpu"):
            merged = self.folder / f"merged-on-{device}"
            entrenar("merge", self.run, "-o", merged, "--device", device)
            scores = entrenar("eval", merged, "--data", self.held_out, "--device", device)
            found[device] = scores["loss"]
        self.record("merged loss", found)
        gap = abs(found["cuda"] - found["cpu"])
        self.expect(gap <= TOLERANCE, f"the merged model's loss is {gap:.3f} from the CPU's")

    def quantize(self):
        kind, output, most_kl = QUANTIZED[self.name]
        options = ["--type", kind, "--eval", self.held_out, "--max-kl", most_kl]
        result = entrenar(
            "quantize", self.run, "-o", self.folder / output, *options, "--device", "cuda"
        )
        self.record(kind, {key: result[key] for key in ("bytes", "kl", "top1_agreement")})

    def generate(self):
        """In 16 bits a near tie may go either way, so it is in fp32 that the answers must agree."""

        def answer(model, device, precision):
            options = [
                "--device",
                device,
                "--precision",
                precision,
                "--max-new-tokens",
                self.tokens,
            ]
            return entrenar("generate", model, QUESTION, *options)

        self.record("answer", answer(self.run, "cuda", "bf16"))
        quantized = self.folder / QUANTIZED[self.name].output
        found, expected = (answer(quantized, device, "fp32")["text"] for device in ("cuda", "cpu"))
        self.record("quantized answer", found)
        self.expect(found and found == expected, f"it answers {found!r}, and the CPU {expected!r}")

    def complete(self):
        """Returns the problems. Every later command needs the first one's run."""
        for step in (self.train_whole, self.resume, self.merge, self.quantize, self.generate):
            try:
                step()
            except StageError as error:
                self.expect(False, error)
                if step == self.train_whole:
                    break
        return self.problems


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true", help="sizes that the emulator can take")
    tiny, problems = parser.parse_args().tiny, []
    with tempfile.TemporaryDirectory() as scratch:
        model = save_model(Path(scratch, "model"), tiny)
        for name in QUANTIZED:
            (folder := Path(scratch, name)).mkdir()
            problems += Pipeline(name, folder, model, tiny).complete()
    sys.exit("\n".join(problems) or 0)


if __name__ == "__main__":
    main()
