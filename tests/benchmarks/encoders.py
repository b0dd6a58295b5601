"""Encoders beside transformers' and sentence-transformers' trainers, and `embed` beside `encode`.

python -m tests.benchmarks.encoders LABELLED.csv SCORED.csv [--rows 1024] [CASE]...

LABELLED has the columns text and category, as BANKING77 does. SCORED has two texts and a score up
to 5 without a header, as the STS benchmark does. Both sides train in fp32, with dropout, on the
same batches in the same order. The times run from a loaded model to the last update or vector.
"""

import argparse
import csv
import json
import random
import subprocess
import tempfile
import time
from pathlib import Path

import sentence_transformers as st
import torch
import transformers
from datasets import Dataset
from peft import LoraConfig, get_peft_model
from sentence_transformers.sentence_transformer import losses

import entrenar
from tests.benchmarks.cpu import ENTRENAR
from tests.support.models import write_rows

MINILM, BERT = "sentence-transformers/all-MiniLM-L6-v2", "google-bert/bert-base-uncased"
LORA = {"r": 16, "lora_alpha": 32, "target_modules": "all-linear"}
# Each has its model, its kind of rows, its batch size, whether it has LoRA, and its share of rows.
CASES = {
    "classify, LoRA": (MINILM, "labelled", 32, True, 1),
    "classify, every weight": (MINILM, "labelled", 32, False, 1),
    "ranking, LoRA": (MINILM, "ranked", 32, True, 1),
    "ranking, every weight": (MINILM, "ranked", 32, False, 1),
    "cosine, BERT, every weight": (BERT, "scored", 16, False, 1 / 4),
}


def read_rows(labelled, scored):
    with labelled.open(encoding="utf-8") as first, scored.open(encoding="utf-8") as second:
        texts, pairs = list(csv.DictReader(first)), list(csv.reader(second))
    for rows in (texts, pairs):
        random.Random(0).shuffle(rows)
    return {
        "labelled": [{"text": x["text"], "label": x["category"]} for x in texts],
        "scored": [{"text": a, "text_pair": b, "label": float(x) / 5} for a, b, x in pairs],
        "ranked": [{"anchor": a, "positive": b} for a, b, x in pairs if float(x) >= 3],
    }


def ours(model, rows, size, has_lora):
    with tempfile.TemporaryDirectory() as name:
        data = {"train": str(write_rows(Path(name, "rows.jsonl"), rows)), "shuffle": False}
        task = "classify" if isinstance(rows[0].get("label"), str) else {"name": "embed"}
        task = task | {"loss": "cosine"} if "text_pair" in rows[0] else task
        recipe = {"model": model, "task": task, "data": data, "device": "cpu", "output": "run"}
        recipe |= {"lora": {} if has_lora else False, "training": {"batch_size": size, "epochs": 1}}
        Path(name, "job.yaml").write_text(json.dumps(recipe))
        command = [ENTRENAR, "train", "job.yaml", "--json", "--quiet"]
        subprocess.run([*command, "--warm"], cwd=name, check=True, stdout=subprocess.DEVNULL)
        summary = json.loads(subprocess.check_output(command, cwd=name))
        lines = map(json.loads, Path(name, "run/metrics.jsonl").read_text().splitlines())
        return sum(line["tokens"] for line in lines) / summary["tokens_per_second"]


def arguments(kind, folder, size, **more):
    quiet = {"report_to": [], "disable_tqdm": True, "save_strategy": "no", "use_cpu": True}
    return kind(folder, num_train_epochs=1, per_device_train_batch_size=size, **quiet, **more)


def classifier_trainer(model, rows, size, has_lora, folder):
    names = sorted({row["label"] for row in rows})
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    kind = transformers.AutoModelForSequenceClassification
    network = kind.from_pretrained(model, num_labels=len(names))
    network = (
        get_peft_model(network, LoraConfig(task_type="SEQ_CLS", **LORA)) if has_lora else network
    )
    data = [{**tokenizer(row["text"]), "label": names.index(row["label"])} for row in rows]
    options = arguments(transformers.TrainingArguments, folder, size)
    trainer = transformers.Trainer(network, options, train_dataset=data, processing_class=tokenizer)
    trainer._get_train_sampler = torch.utils.data.SequentialSampler
    return trainer


def embedding_trainer(model, rows, size, has_lora, folder):
    network = st.SentenceTransformer(model, device="cpu")
    if has_lora:
        network.add_adapter(LoraConfig(task_type="FEATURE_EXTRACTION", **LORA))
    kind = (
        losses.CosineSimilarityLoss if "label" in rows[0] else losses.MultipleNegativesRankingLoss
    )
    options = arguments(st.SentenceTransformerTrainingArguments, folder, size)
    trainer = st.SentenceTransformerTrainer(
        network, options, Dataset.from_list(rows), loss=kind(network)
    )
    in_order = torch.utils.data.BatchSampler(range(len(rows)), size, drop_last=False)
    trainer.get_batch_sampler = lambda *args, **kwargs: in_order
    return trainer


def seconds(function, *args):
    started = time.perf_counter()
    function(*args)
    return time.perf_counter() - started


def theirs(model, rows, size, has_lora):
    make = classifier_trainer if isinstance(rows[0].get("label"), str) else embedding_trainer
    with tempfile.TemporaryDirectory() as folder:
        return seconds(make(model, rows, size, has_lora, folder).train)


def embedding_seconds(texts):
    functions = entrenar.load(MINILM, device="cpu").embed, st.SentenceTransformer(MINILM).encode
    for function in functions:
        function(texts[:256])
    return [min(seconds(function, texts) for _ in range(2)) for function in functions]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("labelled", type=Path)
    parser.add_argument("scored", type=Path)
    parser.add_argument("cases", nargs="*", default=[*CASES, "embed"])
    parser.add_argument("--rows", type=int, default=1024)
    options = parser.parse_intermixed_args()
    data, results = read_rows(options.labelled, options.scored), {}
    for name in options.cases:
        if name == "embed":
            results[name] = embedding_seconds([x["text"] for x in data["labelled"][:4096]])
            continue
        model, kind, size, has_lora, share = CASES[name]
        rows = data[kind][: int(share * options.rows)]
        results[name] = [side(model, rows, size, has_lora) for side in (ours, theirs)]
    print("", f"{'':28}{'seconds':>8}{'peer':>8}{'ratio':>7}", sep="\n")
    for name, (own, peer) in results.items():
        print(f"{name:28}{own:8.1f}{peer:8.1f}{peer / own:7.2f}")


if __name__ == "__main__":
    main()
