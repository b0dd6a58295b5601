"""Writes a tiny model, rows and job.yaml into a folder, for an installed entrenar to train."""

import sys
from pathlib import Path

from tests.support import models

folder = Path(sys.argv[1])
models.save_model(folder / "model")
models.write_rows(folder / "rows.jsonl", models.conversations(16))
(folder / "job.yaml").write_text("model: model\ndata: {train: rows.jsonl, val: rows.jsonl}\n")
