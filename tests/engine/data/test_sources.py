"""Files as people save them, several sources, the cache, validate and init."""

import csv
import gzip
import io
import json
import random
from pathlib import Path

import psutil
import pyarrow
import pytest
import transformers
import yaml
from pyarrow import parquet

from engine.data.cache import token_cache
from engine.data.readers import json_records
from engine.data.tokenization import windows, workers
from entrenar.job.job import Job
from entrenar.recipe.loading import load_recipe
from tests.support import models
from tests.support.rows import turns

PAIRS = [("año, “red”; cat", "007"), ('a "b"\nc\n\nd', "NA"), ("1\t2", "1.50"), ("x", "42")]
ROWS = [{"prompt": a, "completion": b} for a, b in PAIRS]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def table(header=("prompt", "completion"), rows=PAIRS, **dialect):
    text = io.StringIO()
    csv.writer(text, **{"lineterminator": "\n"} | dialect).writerows([header, *rows])
    return text.getvalue()


def as_lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows).encode()


def as_parquet(rows):
    file = io.BytesIO()
    parquet.write_table(pyarrow.Table.from_pylist(rows), file)
    return file.getvalue()


def sharegpt(a, b):
    return {"conversations": [{"from": "Human", "value": a}, {"from": "gpt", "value": b}]}


FILES = {
    "bom.jsonl": LINES.encode("utf-8-sig"),
    "utf-16.jsonl": LINES.replace("\n", "\r\n\r\n").encode("utf-16"),
    "cp1252.jsonl": LINES.encode("cp1252"),
    "rows.jsonl.zst": pyarrow.compress(LINES.encode(), "zstd", asbytes=True),
    "joined.jsonl": b"".join(x.encode("utf-8-sig") for x in LINES.splitlines(True)),
    "numbers.jsonl": LINES.replace('"1.50"', "1.50").replace('"42"', "42").encode(),
    "array.jsonl": json.dumps(ROWS).encode(),
    "array.json": json.dumps(ROWS, indent=2).encode(),
    "objects.json": "\n".join(json.dumps(row, indent=2) for row in ROWS).encode(),
    "rows.jsonl.gz": gzip.compress(LINES.encode()),
    "rows.csv": table().encode(),
    "utf-16.CSV.gz": gzip.compress(table().encode("utf-16")),
    "cp1252.csv": table(delimiter=";").replace("\n", "\r\n").encode("cp1252"),
    "sep.csv": ("sep=;\n" + table(delimiter=";")).encode("utf-8-sig"),
    "title.csv": (
        "Questions, 2024,\n,,\n" + table(rows=[*PAIRS[:2], (), ("", ""), *PAIRS[2:]])
    ).encode(),
    "header.csv": table((" Prompt", "COMPLETION ")).encode(),
    "index.csv": table(("", "prompt", "completion"), [(0, *x) for x in PAIRS]).encode(),
    "rows.tsv": table(delimiter="\t").encode(),
    "cells.csv": table(["messages"], [[json.dumps(turns(*x)["messages"])] for x in PAIRS]).encode(),
    "pandas.csv": table(rows=[[str([m]) for m in turns(*x)["messages"]] for x in PAIRS]).encode(),
    "rows.parquet": as_parquet(ROWS),
    "messages.parquet": as_parquet([turns(*pair) for pair in PAIRS]),
    "sharegpt.jsonl": as_lines(sharegpt(*pair) for pair in PAIRS),
    "alpaca.jsonl": as_lines({"instruction": a, "input": "", "output": b} for a, b in PAIRS),
}


@pytest.fixture
def shown(entrenar, recipe):
    def show(train, **data):
        return entrenar.json("validate", recipe(data={"train": train, **data}), "--show", 1000)[
            "examples"
        ]

    return show


@pytest.mark.parametrize("name", FILES)
def test_every_file_gives_the_clean_files_tokens(entrenar, recipe, shown, tiny, name):
    """A file that is named for an encoding needs the key."""
    Path(f"my-{name}").write_bytes(FILES[name])
    data = {"encoding": name.partition(".")[0]} if name.startswith(("utf-", "cp")) else {}
    if data:
        error = entrenar.refusal("validate", recipe(data={"train": f"my-{name}"}))
        assert (error["line"], data["encoding"] in error["message"]) in [(1, True), (2, True)]
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny)
    expected = [models.label(tokenizer, turns(*pair)["messages"]) for pair in PAIRS]
    assert [(x["input_ids"], x["labels"]) for x in shown(f"my-{name}", **data)] == expected


def test_line_separators_stay_within_a_string_and_recipes_are_read_alike(entrenar, recipe):
    rows = [turns("año\u2028\x85\x0c", "b")]
    job = recipe(rows, data={"system": "é"})
    clean = entrenar.json("validate", job, "--show", 1)
    Path("rows.jsonl").write_text(json.dumps(rows[0], ensure_ascii=False))
    text = yaml.safe_dump(yaml.safe_load(job.read_text()), allow_unicode=True).replace("\n", "\r\n")
    job.write_bytes(text.encode("utf-8-sig"))
    assert entrenar.json("validate", job, "--show", 1) == clean
    for encoding in ("utf-16", "cp1252"):
        job.write_bytes(text.encode(encoding))
        assert "save it as UTF-8" in entrenar.refusal("validate", job)["message"]


def test_each_source_and_command_takes_an_encoding(entrenar, recipe, shown, examples, tiny):
    Path("pl.csv").write_text("prompt,completion\nGdzie?,Płynie.\n", "cp1250")
    Path("book.txt").write_text("жизнь", "utf-16")
    found = shown(["pl.csv", {"path": "book.txt", "encoding": "utf-16"}], encoding="cp1250")
    assert found == examples([turns("Gdzie?", "Płynie."), {"text": "жизнь"}])
    for command in (
        ["eval", tiny, "--data"],
        ["generate", tiny, "--max-new-tokens", 1, "-o", "out.jsonl", "--data"],
        ["quantize", tiny, "--type", "f16", "-o", "out.gguf", "--eval"],
        ["init", "--model", tiny, "--data"],
    ):
        assert entrenar.refusal(*command, "pl.csv")["line"] == 2
        assert (
            "text encoding" in entrenar.refusal(*command, "pl.csv", "--encoding", "hex")["message"]
        )
        entrenar.json(*command, "pl.csv", "--encoding", "cp1250")
    assert "Płynie" in Path("out.jsonl").read_text()
    entrenar.json("train", "recipe.yaml")
    entrenar.json("eval", "runs/recipe", "--data", "pl.csv")


@pytest.mark.parametrize(
    ("body", "answers"),
    [
        ('a\t"To be"\nb\t"Go\nc\t12"\n', ['"To be"', '"Go', '12"']),
        ('a\t"To be, or"\n', ['"To be, or"']),
        ('a\t"To be, or"\nb\t"not, then"\n', ["To be, or", "not, then"]),
        ('a\t"To be"\nb\t"say ""no"""\n', ["To be", 'say "no"']),
        ('a\t"To be"\nb\t"two\nlines"\n', ["To be", "two\nlines"]),
        ('a\t"To be"\nb\t"a\ttab"\n', ["To be", "a\ttab"]),
    ],
)
def test_tsv_keeps_its_quotes_unless_it_shows_csvs_quoting(shown, examples, body, answers):
    Path("a.tsv").write_text(f"prompt\tcompletion\n{body}")
    assert shown("a.tsv") == examples([turns(*x) for x in zip("abc", answers, strict=False)])


def test_numbers_in_a_table(entrenar, recipe):
    Path("a.csv").write_text(
        "text;label;note\ngood;4,5;#N/A\nTotal;1.234,5;\nbad;-1;\nbig;2.500;\n"
    )
    found = entrenar.json("validate", recipe(task="regress", data={"train": "a.csv"}), "--show", 4)
    assert [x["label"] for x in found["examples"]] == [4.5, 1234.5, -1, 2500]


@pytest.mark.parametrize(("cell", "label"), [("['a b' 'c']", ["a b", "c"]), ("[1 2]", ["1", "2"])])
def test_lists_of_labels_as_numpy_prints_them(entrenar, recipe, cell, label):
    Path("a.csv").write_text(table(("text", "label"), [("red", cell)]))
    found = entrenar.json("validate", recipe(task="classify", data={"train": "a.csv"}), "--show", 1)
    assert found["examples"][0]["label"] == label


def test_many_sources_hold_no_descriptors(entrenar, recipe):
    for number in range(20):
        models.write_rows(Path(f"{number}.jsonl"), [turns("a", str(number))])
    job = recipe(data={"train": [f"{number}.jsonl" for number in range(20)]})
    before = psutil.Process().num_fds()
    prepared = Job.prepare(load_recipe(job))
    assert psutil.Process().num_fds() - before < len(prepared.train.examples) / 2


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "content", "line", "cause"),
    [
        ("a.csv", b"prompt,completion\na,b\nc,d,e\n", 3, "3 cells, for 2 columns"),
        ("a.csv", b'prompt,completion\n"a\nb",c\nd\n', 4, "1 cells, for 2 columns"),
        ("a.csv", b'prompt,completion\na,b\nc,"d\ne,f\n', 3, "quotes are unbalanced"),
        ("a.csv", b"prompt,completion,Prompt\n", 1, "appears twice"),
        ("a.csv", b"prompt,completion\na,b\nprompt,completion\n", 3, "header is repeated"),
        ("a.csv", b"a;b\nc;d\n", 2, "found a, b"),
        ("a.csv", "text\nok\nжизнь\n".encode("cp1251"), 3, "--encoding: cp1252"),
        ("a.csv", "text\nné\n".encode() + "né".encode("cp1252"), 3, "data.encoding"),
        ("a.csv", b"text\n" + b"a\n" * 40_000 + b"\xe9", 40_002, "not utf-8 text"),
        ("a.csv", b"text\na\nb\0\n", 3, "NUL character"),
        ("a.json", "[{}]".encode("utf-16-le"), 1, "utf-16-le"),
        ("a.txt", b"a\nb\0\n", 2, "NUL character"),
        ("a.csv", b"prompt,completion\na,b\nadd,#NAME?\n", 3, "completion is #NAME?"),
        ("a.csv", b"prompt,completion\na,nan\n", 2, "missing value"),
        ("a.csv", b"prompt,completion\na,1\nTotal:,1\nAverage,1\n,\n", 3, "row of totals"),
        ("a.csv", b"prompt,completion\na,1\nSubtotal,1\nb,2\n", 3, "row of totals"),
        ("a.jsonl.gz", gzip.compress(b"\n" * (9 << 20)), None, "500 times its size"),
        ("a.jsonl.zst", b"\x28\xb5\x2f\xfd!", None, "cut short"),
        ("a.jsonl", b'{"text": "a", "b": %s}' % (b"[" * 101 + b"]" * 101), 1, "100 levels"),
        ("a.jsonl", b"prompt,completion\na,b\n", 1, "must end in .csv"),
        ("a.json", b'[\n{"text": "a"},\n{"text": }\n]', 3, "not valid JSON"),
        ("a.json", b'[\n{"text": "a"},\n', 3, "cut short"),
        ("a.json", b'[{"text": "a"}, {"txt": "a"}]', 1, "row 2: expected the fields"),
        ("a.json", b"[" * 100_000, 1, "100 levels"),
        ("a.jsonl", b'{"prompt": "a", "completion": true}', 1, "must be a string"),
        ("a.jsonl", b'{"prompt": "a", "completion": NaN}', 1, "completion is null"),
        ("a.jsonl", b'{"prompt": "a", "chosen": "b", "rejected": "c"}', 1, "{completion: chosen}"),
        ("a.jsonl", as_lines([turns([{"type": "image"}], "a")]), 1, "only text"),
        ("a.jsonl", as_lines([turns(*"ab" * 501)]), 1, "more than 1,000 messages"),
        ("a.jsonl", as_lines([{"text": "a"}, {"text": "a" * (5 << 20)}]), 2, "more than 4,194,304"),
        ("a.json", json.dumps([{"text": "a" * (12 << 20)}]).encode(), 1, "more than 4,194,304"),
        ("a.jsonl.gz", gzip.compress(LINES.encode())[:-12], None, "cut short"),
        ("a.parquet", as_parquet(ROWS)[:-9], None, "not a readable Parquet"),
        ("a.xlsx", b"PK", None, "save this spreadsheet as CSV"),
        ("a.txt", table(delimiter="\t").encode(), None, "seems to hold rows"),
        ("a.txt", LINES.encode(), None, "seems to hold rows"),
        ("a.jsonl", b'{"prompt": "a", "completion": null, "text": "a"}', 1, "completion is null"),
        ("a.json", b'{"prompt": {"0": "a"}, "answer": {"0": "b"}}', 1, "orient='records'"),
        ("a.txt", b" \n", None, "no text"),
        ("a.jsonl", b"", None, "no rows"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_doubtful_file_is_refused_at_its_line(entrenar, recipe, name, content, line, cause):
    Path(name).write_bytes(content)
    error = entrenar.refusal("validate", recipe(data={"train": name}))
    assert (Path(error["file"]).name, error["line"]) == (name, line)
    assert cause in error["message"]


def test_an_array_is_read_the_same_through_any_buffer(monkeypatch):
    choose = random.Random(0)
    rows = [
        {"text": "".join(choose.choices('a]," {\n', k=choose.randint(0, 9)))} for _ in range(60)
    ]
    monkeypatch.setattr(json_records, "LONGEST_ROW", 50)
    for chunk in range(1, 30):
        monkeypatch.setattr(json_records, "CHUNK", chunk)
        found = json_records._json_values(io.StringIO(json.dumps(rows, indent=1) + "\n" * 200))
        assert list(found) == [(2 + 3 * number, row) for number, row in enumerate(rows)]


def test_a_long_text_has_the_tokens_of_the_whole(shown, tiny, monkeypatch):
    choose = random.Random(0)
    text = "".join(choose.choices([*models.WORDS, " ", " ", "\n", "é🙂", "   ", "12"], k=3000))
    Path("book.txt").write_text(text)
    monkeypatch.setattr(windows, "PIECE", 300)
    found = shown("book.txt", max_length=50)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny)
    trained = [token for example in found for token in example["labels"] if token != -100]
    assert trained == [*tokenizer(text, add_special_tokens=False).input_ids, tokenizer.eos_token_id]
    assert {len(example["input_ids"]) for example in found[:-1]} == {50}


def test_sources_are_mixed_each_by_its_own_keys(entrenar, recipe, examples, shown):
    Path("qa.csv").write_text("Question,The Answer,text\nred,cat,x\nblue,dog,y\nbad\n")
    for number in "12":
        Path(f"part{number}.jsonl").write_bytes(
            as_lines(
                [{"instruction": "a", "input": number, "output": "b", "history": [["c", "d"]]}]
            )
        )
    qa = {
        "path": "qa.csv",
        "columns": {"prompt": "question", "completion": "the answer"},
        "limit": 2,
    }
    sources = [
        qa | {"repeat": 2, "system": "own"},
        "part?.jsonl",
        {"path": "qa.csv", "format": "text", "limit": 1},
    ]
    found = shown(sources, system="shared", shuffle=False)
    rows = [turns(*x) | {"system": "own"} for x in [("red", "cat"), ("blue", "dog")] * 2]
    rows += [turns("c", "d", f"a\n\n{number}", "b") | {"system": "shared"} for number in "12"]
    entrenar.json("train", "job.yaml")
    assert entrenar.json("validate", "runs/job/recipe.yaml", "--show", 9)["examples"] == found
    assert found == examples([*rows, {"text": "x"}])


def test_a_fraction_is_held_out_before_repeating(entrenar, recipe):
    rows = [{"input_ids": [1, number]} for number in range(3, 43)]
    job = recipe(rows, data={"train": {"path": "rows.jsonl", "repeat": 3}, "val": 0.25})
    found = entrenar.json("validate", job, "--show", 200)
    assert (found["rows"], found["val_rows"], found["overlap"], found["duplicates"]) == (
        90,
        10,
        0,
        0,
    )
    assert len({example["input_ids"][1] for example in found["examples"]}) == 30
    assert entrenar.json("validate", job, "--show", 200, "--set", "training.seed=1") == found
    assert "eval_loss" in entrenar.json("train", job)


@pytest.mark.parametrize(
    ("text", "line", "cause"),
    [
        ("train: {path: rows.jsonl, hub: a/b}", 3, "either a path or a hub"),
        ("train:\n    path: rows.jsonl\n    limt: 3", 5, "did you mean 'data.train.limit'"),
        (
            "train:\n  - rows.jsonl\n  - {path: rows.jsonl, repeat: 0}",
            5,
            "data.train.1.repeat should be",
        ),
        ("train: {path: rows.jsonl, split: test}", 3, "no effect without hub"),
        ("train: {path: rows.jsonl, format: csv}", 3, "should be a data set format"),
        ("train: 3", 3, "a file, a source or a list"),
        ("train: rows.jsonl\n  val: 1.5", 4, "a fraction between 0 and 1"),
        ("train: rows.jsonl\n  val: {hub: a/b}", 4, "needs a split"),
        ("train: rows.jsonl\n  columns: {question: prompt}", 4, "one of our names"),
        ("train: rows.jsonl\n  columns: {system: sytem}", 4, "no row has a field 'sytem'"),
        ("train: rows.jsonl\n  encoding: ansii", 4, "a text encoding"),
        ("train: rows.jsonl\n  date: 2025-01-01", 4, "no effect"),
        ("train: rows.jsonl\n  chat_template: true", 4, "a Jinja file"),
    ],
)
def test_a_wrong_data_section(entrenar, recipe, tiny, text, line, cause):
    job = recipe()
    job.write_text(f"model: {tiny}\ndata:\n  {text}\n")
    error = entrenar.refusal("validate", job)
    assert (error["file"], error["line"]) == (str(job), line)
    assert cause in error["message"]


def test_validate_lists_every_bad_row_of_every_file(entrenar, recipe):
    job = recipe(
        [{"text": "a"} if line % 10 == 0 else {"txt": "a"} for line in range(1, 41)],
        data={"val": "val.csv"},
    )
    Path("val.csv").write_text("text\na\na,b\n")
    error = entrenar.refusal("validate", job)
    assert (error["line"], error["message"].count("found txt")) == (1, 20)
    assert "17 more bad rows" in error["message"]
    assert "rows.jsonl, on lines 23-29, 31-39" in error["message"]
    assert "val.csv, on lines 3" in error["message"]


def test_validate_reports_lengths_duplicates_and_overlap(entrenar, recipe):
    rows = [{"input_ids": [5] * length} for length in (2, 9, 9, 40, 9)]
    models.write_rows(Path("val.jsonl"), [{"input_ids": [6, 6]}, rows[3]])
    job = recipe(rows, data={"val": "val.jsonl"})
    found, outcome = entrenar.json("validate", job), entrenar("validate", job)
    assert (found["duplicates"], found["overlap"]) == (2, 1)
    assert [tuple(x.values()) for x in found["lengths"] if x["rows"]] == [
        (1, 4, 1),
        (9, 12, 3),
        (37, 40, 1),
    ]
    assert "2 duplicates: rows.jsonl, lines 3, 5" in outcome.out
    assert "trained (93%)" in outcome.out
    assert "training data too: val.jsonl, line 2" in outcome.err


def test_truncation_says_what_it_cuts_from_the_answers(entrenar, recipe):
    job = recipe([turns("red", "cat " * 9)], data={"max_length": 12, "overlong": "truncate"})
    assert (
        "truncated 1 row of rows.jsonl longer than 12 tokens, which cuts off"
        in entrenar("validate", job).err
    )


def test_the_cache_is_used_until_anything_that_matters_changes(
    entrenar, recipe, tmp_path, data_cache, monkeypatch
):
    model, written, write = models.save_model(tmp_path / "model"), [], token_cache.write_store
    monkeypatch.setattr(token_cache, "write_store", lambda *x: written.append(write(*x)))

    def tokenizes(*settings):
        written.clear()
        entrenar.json("validate", job, *(x for setting in settings for x in ("--set", setting)))
        return bool(written)

    job = recipe(model="model")
    assert [tokenizes(), tokenizes(), tokenizes("optimizer.lr=1", "data.train.repeat=2")] == [
        True,
        False,
        False,
    ]
    for setting in ("system=a", "train_on=last", "max_length=99", "overlong=drop", "train.limit=2"):
        assert tokenizes(f"data.{setting}"), setting
    assert tokenizes("model.add_tokens=[<a>]")
    for file, old, new in [
        (Path("rows.jsonl"), "cat", "dog"),
        (model / "chat_template.jinja", "\n", " "),
        (model / "tokenizer.json", '"add_prefix_space": false', '"add_prefix_space": true'),
        (model / "tokenizer_config.json", '"eos_token": "<|im_end|>"', '"eos_token": "<s>"'),
    ]:
        file.write_text(file.read_text().replace(old, new))
        assert tokenizes(), file


@pytest.mark.parametrize("place", [0, -200, -3, None])
def test_a_damaged_cache_is_never_trained_on(entrenar, recipe, data_cache, place):
    clean = entrenar.json("validate", recipe(), "--show", 10)
    (file,) = data_cache.iterdir()
    content = bytearray(file.read_bytes() if place is not None else b"")
    content[place or 0 : (place or 0) + 1] = b"\xee"
    file.write_bytes(content)
    if place == 0:
        assert "damaged" in entrenar.refusal("train", "job.yaml", status=1)["message"]
    assert entrenar.json("validate", "job.yaml", "--show", 10) == clean


def test_eval_and_generate_read_a_file_as_the_run_did(entrenar, recipe, tiny):
    Path("qa.csv").write_text("q;a\nred;cat\nblue;dog\n")
    data = {
        "train": "qa.csv",
        "val": "qa.csv",
        "columns": {"prompt": "q", "completion": "a"},
        "system": "bird",
    }
    loss = entrenar.json("train", recipe(data=data))["eval_loss"]
    assert entrenar.json("eval", "runs/job", "--data", "qa.csv")["loss"] == pytest.approx(loss)
    assert "found q, a" in entrenar.refusal("eval", tiny, "--data", "qa.csv")["message"]
    short = ("--max-new-tokens", 4)
    entrenar.json(
        "generate",
        "runs/job/adapter",
        "--data",
        "qa.csv",
        "--column",
        "prompt=q",
        "--system",
        "bird",
        "-o",
        "out.jsonl",
        *short,
    )
    first = json.loads(Path("out.jsonl").read_text().splitlines()[0])
    assert first == {
        "q": "red",
        "a": "cat",
        "finish_reason": "length",
        "generated": entrenar.json("generate", "runs/job", "red", *short)["text"],
    }


@pytest.mark.parametrize("template", ["lora", "qlora", "full"])
@pytest.mark.parametrize(
    ("name", "content", "chat"),
    [
        ("q: a #1.csv", table(("Question", "Answer"), [(n, n) for n in range(60)]).encode(), True),
        ("dolly.jsonl", as_lines([{"instruction": "a", "context": "b", "response": "c"}]), True),
        ("chat.jsonl", as_lines([turns("a", "b")]), False),
        ("book[1].txt", b"red cat " * 400, False),
    ],
    ids=["csv", "dolly", "base", "text"],
)
def test_init_writes_a_recipe_that_validates(entrenar, tmp_path, template, name, content, chat):
    models.save_model(tmp_path / "model", template=models.CHATML if chat else None)
    Path(name).write_bytes(content)
    call = ("init", "--model", "model", "--data", name, "--template", template, "-o", "sub/r.yaml")
    entrenar.json(*call)
    outcome = entrenar("validate", "sub/r.yaml")
    assert (outcome.status, "warning" in outcome.err) == (0, False), outcome.err
    written = yaml.safe_load(Path("sub/r.yaml").read_text())
    assert (written["lora"] is False, written["model"]["quantize"] == "nf4") == (
        template == "full",
        template == "qlora",
    )
    assert "--overwrite" in entrenar.refusal(*call)["message"]


def test_init_drops_no_row(entrenar, tiny):
    models.write_rows(Path("a.jsonl"), [turns("a", "b"), turns("red " * 300, "b")])
    assert entrenar.refusal("init", "--model", tiny, "--data", "a.jsonl")["line"] == 2


def test_init_asks_where_it_cannot_tell(entrenar, tiny):
    Path("a.csv").write_text("de,en\nrot,red\n")
    call = ("init", "--model", tiny, "--data", "a.csv")
    assert "--column" in entrenar.refusal(*call)["message"]
    assert not Path("recipe.yaml").exists()
    entrenar.json(*call, "--column", "prompt=de", "--column", "completion=en")
    assert entrenar.json("train", "recipe.yaml")["status"] == "completed"


def test_several_processes_give_what_one_does(entrenar, recipe, data_cache, monkeypatch):
    rows = [*models.conversations(60), turns(" ", "cat"), turns("red " * 300, "cat")]
    job, outcomes = recipe(rows), []
    for processes in (1, 2):
        monkeypatch.setattr(workers, "worker_count", lambda count=processes: count)
        monkeypatch.setattr(workers, "SERIAL_ROWS", 5)
        monkeypatch.setattr(workers, "CHUNK_BYTES", 500)
        dropping = entrenar("validate", job, "--set", "data.overlong=drop", "--show", 99)
        outcomes.append((dropping, entrenar.refusal("validate", job)))
        next(data_cache.iterdir()).unlink()
    assert outcomes[0] == outcomes[1]
    assert ("says nothing" in dropping.err, outcomes[1][1]["line"]) == (True, 62)


@pytest.mark.parametrize(
    ("names", "columns"),
    [
        ("instruction input response", {"output": "response"}),
        (
            "question context answer",
            {"instruction": "question", "input": "context", "output": "answer"},
        ),
        (
            "id system_prompt question response",
            {"prompt": "question", "completion": "response", "system": "system_prompt"},
        ),
        ("input output", {"prompt": "input", "completion": "output"}),
        ("prompt completion", {}),
        ("title body", {"text": "body"}),
    ],
)
def test_init_keeps_every_part_of_a_prompt(entrenar, tiny, names, columns):
    models.write_rows(Path("a.jsonl"), [dict.fromkeys(names.split(), "red")])
    assert entrenar.json("init", "--model", tiny, "--data", "a.jsonl")["columns"] == columns
    entrenar.json("validate", "recipe.yaml")


def test_a_header_is_not_sought_within_cells_and_a_link_keeps_its_kind(shown, examples):
    texts = ["a\nmaths, history, art\n| Input | Output | Text |", "b"]
    Path("blob").write_text(table(["text"], [[text] for text in texts]))
    Path("link.csv").symlink_to("blob")
    assert shown("link.csv") == examples([{"text": text} for text in texts])


def test_numbers_in_parquet_keep_their_digits(shown, examples):
    columns = {"prompt": [7], "completion": pyarrow.array([0.1], pyarrow.float32())}
    parquet.write_table(pyarrow.table(columns), "a.parquet")
    assert shown("a.parquet") == examples([turns("7", "0.1")])


def test_a_column_is_never_replaced_by_another(entrenar, recipe, tiny):
    job = recipe(
        [{"text": "raw", "clean": "a"}, {"text": "raw", "clean": None}],
        data={"columns": {"text": "clean"}},
    )
    assert entrenar.refusal("validate", job)["line"] == 2
    models.write_rows(Path("a.jsonl"), [{"instruction": "a", "about": "b", "output": "c"}])
    for command in (["eval", tiny], ["generate", tiny, "-o", "out"], ["init", "--model", tiny]):
        error = entrenar.refusal(*command, "--data", "a.jsonl", "--column", "input=contxt")
        assert "no row has a field 'contxt'" in error["message"]


def test_a_system_prompt_in_a_flag_is_taken_whole(entrenar, recipe):
    text = "Role: the #1 cat"
    assert text in entrenar("validate", recipe(), "--set", f"data.system={text}", "--show", 1).out


def test_eval_reads_each_of_a_runs_files_by_its_own_source(entrenar, recipe):
    models.write_rows(Path("qa.jsonl"), [{"q": "red", "a": "cat", **turns("blue", "dog")}])
    qa = {"path": "qa.jsonl", "columns": {"prompt": "q", "completion": "a"}, "system": "bird"}
    loss = entrenar.json("train", recipe(data={"train": ["rows.jsonl", qa], "val": qa}))[
        "eval_loss"
    ]
    assert entrenar.json("eval", "runs/job", "--data", "qa.jsonl")["loss"] == pytest.approx(loss)
    assert "exact_match" in entrenar.json(
        "eval", "runs/job", "--data", "r*.jsonl", "--generate", "--max-new-tokens", 2
    )
