"""Which files of a data set on the Hub are read, compared with those that `datasets` picks."""

import random
from pathlib import Path

import pytest
import yaml

from engine.errors import InputError
from engine.formats.hub import HubRepo
from engine.formats.hub_data import HubData

SHARD = "data/{}-00000-of-00001.parquet"
FOLDERS = ("data", "en", "train", "test", "dev", "my_train", "val-2", "pretrain", ".cache", "__x")
STEMS = (
    *("train", "training", "test", "eval", "valid", "sample", "pretrain", "code_eval", "train2"),
    *("a.train", "contest", "Train", "x val y", "metadata", "config", "dataset_infos", ".hidden"),
    *("train-00000-of-00002", "train-00001-of-00002", "train_sft-00000-of-00001-ab12"),
)
ENDINGS = ("jsonl", "json", "jsonl.zst", "json.gz", "parquet", "csv", "tsv", "txt", "arrow", "bin")
GLOBS = (
    "**/train.*",
    "data/*",
    "*/train*",
    "**/*eval*",
    "en/**",
    "*.*",
    "./data/t[er]*",
    ".cache/*",
)


def repository(folder, files, configs=None):
    card = f"---\n{yaml.safe_dump({'configs': configs})}---\n" if configs else "A card."
    for file, text in (dict.fromkeys(files, "") | {"README.md": card}).items():
        (folder / file).parent.mkdir(parents=True, exist_ok=True)
        (folder / file).write_text(text)
    return HubData(HubRepo("org/rows", "dataset", folder, dict.fromkeys([*files, "README.md"], 0)))


def picked_by_datasets(folder):
    """The format and the splits, or None where it would load nothing that is text."""
    load = pytest.importorskip("datasets.load")
    try:
        module = load.LocalDatasetModuleFactory(str(folder)).get_module()
        (config,) = module.builder_configs_parameters.builder_configs
        config._resolve_data_files(str(folder), load.DownloadConfig())
    except (FileNotFoundError, ValueError):
        return None
    splits = {
        str(split): list(dict.fromkeys(str(Path(x).relative_to(folder)) for x in files))
        for split, files in config.data_files.items()
    }
    return module.module_path.rpartition(".")[2], splits


@pytest.mark.slow
@pytest.mark.parametrize("has_configs", [False, True])
def test_random_layouts_resolve_as_in_datasets(tmp_path, has_configs):
    compared = 0
    for seed in range(120):
        choose = random.Random(seed)
        # Under a card's globs, `datasets` fails on files of a second format as it reads them.
        endings = choose.sample(ENDINGS, 1 if has_configs else choose.randint(1, 3))
        files = {
            "/".join([*choose.choices(FOLDERS, [6, *[1] * 9], k=choose.choice([0, 1, 1, 2])), name])
            for _ in range(choose.randint(1, 9))
            for name in [f"{choose.choice(STEMS)}.{choose.choice(endings)}"]
        }
        config = {"config_name": "only"} | choose.choice(
            [
                {"data_files": choose.sample(GLOBS, 2)},
                {"data_files": [{"split": x, "path": choose.choice(GLOBS)} for x in ("a", "b")]},
                {"data_dir": "data"},
            ]
        )
        data = repository(folder := tmp_path / str(seed), sorted(files), [config] * has_configs)
        if not (picked := picked_by_datasets(folder)):
            continue
        kind, splits = picked
        for split in {"train", "validation", "test", *splits}:
            if kind != "arrow" and splits.get(split):
                compared += 1
                assert data.select(None, split) == splits[split], (seed, files)
            else:
                cause = "are not read" if splits.get(split) else f"no split '{split}'|no JSON, CSV"
                with pytest.raises(InputError, match=cause):
                    data.select(None, split)
    assert compared > 50


@pytest.mark.parametrize(
    ("files", "split", "expected"),
    [
        ([SHARD.format("train"), "requirements.txt"], "train", [SHARD.format("train")]),
        (["train.json", "sample.jsonl"], "train", ["train.json"]),
        (list(map(SHARD.format, ["train_sft", "train_gen"])), "train", "of: train_gen, train_sft"),
        (["train/code_eval.jsonl", "test/a.jsonl"], "test", ["test/a.jsonl"]),
        (["train.jsonl.zst", "sample.jsonl"], "train", ["train.jsonl.zst"]),
        (["en/train.json", "de/train.json"], "train", ["de/train.json", "en/train.json"]),
        (["train/data.arrow", "train/state.json"], "train", "train/data.arrow, which are not read"),
        (["train.zip", "sample.jsonl"], "train", "train.zip, which are not read"),
        (["load.py"], "train", "scripts are never run"),
        # Here `datasets` reads the text files, or finds nothing.
        (["a.tsv", "requirements.txt", "LICENSE.txt"], "train", ["a.tsv"]),
        (["a.jsonl", "train.py"], "train", ["a.jsonl"]),
    ],
)
def test_layouts_without_configs(tmp_path, files, split, expected):
    data = repository(tmp_path, files)
    if isinstance(expected, list):
        assert data.select(None, split) == expected
    else:
        with pytest.raises(InputError, match=expected):
            data.select(None, split)


def test_subsets_are_a_cards_configs_or_else_top_folders(tmp_path):
    files = ["en/train.jsonl", "en/pretrain.jsonl", "de/train.jsonl", "de/notes.txt"]
    assert repository(tmp_path, files).select("de", "train") == ["de/train.jsonl"]
    configs = [
        {"config_name": "de", "data_files": "de/*"},
        {"config_name": "all", "data_files": "**/train.jsonl", "default": True},
    ]
    data = repository(tmp_path, files, configs)
    assert data.select(None, "train") == ["de/train.jsonl", "en/train.jsonl"]
    assert data.select("de", "train") == ["de/train.jsonl"]
    data = repository(tmp_path, [*files, ".huggingface.yaml"], configs)
    (tmp_path / ".huggingface.yaml").write_text(yaml.safe_dump({"configs": configs[:1]}))
    assert data.select(None, "train") == ["de/train.jsonl"]
    with pytest.raises(InputError, match="are damaged"):
        repository(tmp_path, files, [{"config_name": "a", "data_files": 3}]).select(None, "train")
    (tmp_path / "README.md").write_text("---\nconfigs: [\n---\n")
    with pytest.raises(InputError, match=r"README\.md is damaged"):
        data.select(None, "train")
