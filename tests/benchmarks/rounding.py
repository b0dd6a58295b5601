"""How much of a default DPO run's update each export keeps, and how long merging takes.

python -m tests.benchmarks.rounding [--run RUN] [--types bf16 q8_0] [--against CHECKOUT]
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
import transformers

from engine.formats.gguf.container import GgufFile
from engine.formats.staging import remove
from engine.models.gguf.tensors import GgufLayout
from engine.models.pretrained import PretrainedModel
from tests.benchmarks.timing import measured, race
from tests.support.models import SMOLLM2, load

ROOT = Path(__file__).parents[2]
PAIRS = ROOT / "recipes/commands-pairs.jsonl"
MERGED, QUANTIZED = ["fp32", "bf16", "fp16"], ["f16", "q8_0", "q4_k_m", "nf4"]
SCORED_PAIRS = 20


def command(checkout, *arguments):
    python = ["env", f"PYTHONPATH={checkout}", sys.executable, "-P"]
    return [*python, "-m", "entrenar_cli", *arguments, "--device", "cpu"]


def exported(checkout, source, kind, output):
    """The export as a float32 model of transformers."""
    remove(output)
    verb = ["merge", "--dtype"] if kind in MERGED else ["quantize", "--type"]
    measured(command(checkout, *verb, kind, source, "-o", output, "--overwrite"))
    if kind == "nf4":
        model = transformers.AutoModelForCausalLM.from_pretrained(output, device_map="cpu")
        return model.dequantize(torch.float32).float()
    if output.is_dir():
        return load(output)
    model, base = load(SMOLLM2), PretrainedModel.open(SMOLLM2)
    weights = GgufLayout(base.config).from_gguf(GgufFile(output), base.shapes())
    for name, weight in model.named_parameters():
        weight.data = torch.tensor(weights.read(name).astype(np.float32))
    return model


def predictions(model):
    """The mean of log p(chosen) - log p(rejected), and the log-probabilities at their tokens."""
    tokenizer, margin, rows = transformers.AutoTokenizer.from_pretrained(SMOLLM2), 0, []
    for pair in map(json.loads, PAIRS.read_text().splitlines()[:SCORED_PAIRS]):
        question = [{"role": "user", "content": pair["prompt"]}]
        prompt = tokenizer.apply_chat_template(question, add_generation_prompt=True).input_ids
        for key, sign in (("chosen", 1), ("rejected", -1)):
            answer = tokenizer(pair[key] + tokenizer.eos_token).input_ids
            logits = model(torch.tensor([prompt + answer[:-1]]), logits_to_keep=len(answer)).logits
            rows.append(logits[0].log_softmax(-1))
            margin += sign * rows[-1][range(len(answer)), answer].sum().item() / SCORED_PAIRS
    return margin, torch.cat(rows)


def compare(run, exports, output):
    """Each export of the run is measured from the same export of its base."""
    exact = load(SMOLLM2, run / "adapter").merge_and_unload()
    _, expected = predictions(exact)
    update = dict(exact.named_parameters())
    for name, weight in load(SMOLLM2).named_parameters():
        update[name] -= weight
    length = sum(x.double().square().sum() for x in update.values())

    def scores(model):
        along = sum((x.double() * update[name]).sum() for name, x in model.named_parameters())
        margin, found = predictions(model)
        kl = (expected.exp() * (expected - found)).sum(-1).mean()
        return np.array([along / length, margin, kl])

    print("type     kept  gain in margin  KL from exact  checkout")
    for checkout, kind in exports:
        tuned, base = (scores(exported(checkout, x, kind, output)) for x in (run, SMOLLM2))
        kept, gain, _ = tuned - base
        print(f"{kind:<7}{kept:6.3f}{gain:16.3f}{tuned[2]:15.1e}  {checkout}", flush=True)


def time_merging(run, other, work, repeats):
    measured(command(ROOT, "merge", run, "-o", work / "merged"))
    checkouts = {work / "ours": ROOT, work / "theirs": other}
    for name, inputs in {"an adapter": [run], "two models": [work / "merged", SMOLLM2]}.items():
        commands = {x: command(root, "merge", *inputs, "-o", x) for x, root in checkouts.items()}
        ours, theirs = (x.seconds for x in race(commands, repeats))
        print(f"{name}: {ours:.2f} s against {theirs:.2f} s, {ours / theirs:.2f} times as long")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--run", type=Path, help="that DPO run, if it has been trained already")
    parser.add_argument("--types", nargs="*", default=MERGED + QUANTIZED)
    parser.add_argument("--against", type=Path, help="an earlier checkout of entrenar")
    parser.add_argument("--repeats", type=int, default=7)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as work, torch.no_grad():
        run, recipe = options.run or Path(work, "run"), Path(work, "dpo.yaml")
        if not options.run:
            settings = {"model": SMOLLM2, "task": "dpo", "data": {"train": str(PAIRS)}}
            recipe.write_text(json.dumps(settings))
            oldest = options.against or ROOT  # whose run both can open
            measured(command(oldest, "train", recipe, "-o", run))
        exports = [(ROOT, kind) for kind in options.types]
        if options.against:
            time_merging(run, options.against, Path(work), options.repeats)
            exports += [(options.against, x) for x in options.types if x.endswith("16")]
        if exports:
            compare(run, exports, Path(work, "export"))


if __name__ == "__main__":
    main()
