"""`init` and then `train` on a labelled CSV file, beside TF-IDF with logistic regression.

python -m tests.benchmarks.tfidf banking77-train.csv banking77-test.csv [--sample ROWS]

Both learn from the rows that the run does not hold out, and are scored on the test file.
"""

import argparse
import csv
import json
import random
import tempfile
from collections import Counter
from pathlib import Path

from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline

from tests.benchmarks.memory import entrenar


def read(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.reader(file))


def main(folder, train, test, sample):
    header, *rows = read(train)
    rows = random.Random(0).sample(rows, sample) if sample else rows
    with (data := folder / "train.csv").open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([header, *rows])
    recipe, run, scored = (folder / name for name in ("recipe.yaml", "run", "val.json"))
    print(entrenar("init", "--data", data, "-o", recipe)["reasons"])
    settings = entrenar("train", recipe, "-o", run)["settings"]
    accuracy = entrenar("eval", run, "--data", test)["accuracy"]
    print(f"entrenar: {accuracy:.4f}, with {settings}", flush=True)
    entrenar("eval", run, "-o", scored)
    held_out = Counter(tuple(row[x] for x in header) for row in json.loads(scored.read_text()))
    trained = list((Counter(map(tuple, rows)) - held_out).elements())
    for ngrams, c in [(1, 1), (1, 10), (1, 100), (2, 10), (2, 100)]:
        words = TfidfVectorizer(ngram_range=(1, ngrams), sublinear_tf=ngrams > 1)
        peer = make_pipeline(words, LogisticRegression(C=c, max_iter=1000))
        accuracy = peer.fit(*zip(*trained, strict=True)).score(*zip(*read(test)[1:], strict=True))
        print(f"TF-IDF on {len(trained):,} rows, {ngrams}-grams, C={c}: {accuracy:.4f}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", type=Path, nargs=2)
    parser.add_argument("--sample", type=int)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        main(Path(name), *options.files, options.sample)
