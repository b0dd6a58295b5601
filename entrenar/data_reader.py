"""Reading the data that an argument names. For a run, it is read as its recipe read its own."""

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import date
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, TypeAlias, TypeVar

from engine.data.chat import setup
from engine.data.chat.template_edits import with_system
from engine.data.dataset import Dataset
from engine.data.formats.row_formats import FIELDS, DatasetKind
from engine.data.formats.row_parser import RowParser
from engine.data.readers.files import read_records, read_rows
from engine.data.rows import Row
from engine.data.source_reader import LengthLimit
from engine.data.sources import Source, local_files, matching_paths
from engine.data.tokenization.example_tokenizer import ExampleTokenizer
from engine.data.values import Fields, checked_text
from engine.errors import InputError, suggestion
from engine.events import info, warn
from engine.formats.text import checked_encoding
from engine.formats.tokenizer import SavedTemplate, TokenizerFolder
from engine.models.runnable import Runnable
from entrenar.data.in_memory import rows_digest
from entrenar.data.messages import dataset_warnings, row_counter, unused_column

if TYPE_CHECKING:
    from entrenar.recipe.schema import Recipe

Columns: TypeAlias = Mapping[str, str | None] | Sequence[str] | None  # or as ours=theirs
T = TypeVar("T")


@dataclass(frozen=True)
class DataReader:
    """The settings with which data is read and tokenized for one model."""

    tokenizer: ExampleTokenizer
    columns: dict[str, str | None] = field(default_factory=dict)
    format: str | None = None
    system: str | None = None
    encoding: str = "utf-8"
    required: Collection[str] = ()  # those of the columns, which must then be there
    loss: str = "mse"  # of a regressor
    header: Sequence[str] = ()
    prompt_template: Sequence[str] = ()
    truncates: bool = False  # a classifier's rows, as its training did
    has_labels: bool = False  # whether a run is known to have been trained on labelled texts

    @classmethod
    def of(cls, name: str, model: Runnable, data: Path | None) -> Self:
        """Return the reader for a model. For a run, `data` picks the source whose keys it uses."""
        if (run := run_folder(name)) is None:
            return cls(model.example_tokenizer())
        from entrenar.recipe.loading import load_recipe  # others need not import pydantic

        recipe = load_recipe(run / "recipe.yaml").recipe
        return cls.of_recipe(recipe, model.example_tokenizer(), data)

    def with_options(self, column: Columns, encoding: str | None) -> Self:
        """Apply the caller's options. Mapped columns replace a run's; ignored ones are added."""
        columns = _columns(column)
        try:
            encoding = checked_encoding(encoding or self.encoding)
        except ValueError as error:
            raise InputError(f"‹encoding› {error}, not '{encoding}'") from None
        reader = replace(self, columns={}, format=None) if any(columns.values()) else self
        if columns.get("prompt") or columns.get("text"):
            reader = replace(reader, prompt_template=())
        merged = reader.columns | columns
        return replace(reader, columns=merged, encoding=encoding, required=columns)

    def with_system(self, system: str | None) -> Self:
        """Apply the caller's system prompt. An empty one leaves out the one that a run has."""
        if system is None:
            return self
        tokenizer, saved = self.tokenizer, self.tokenizer.saved
        if system == "" and saved.template:
            saved = saved.with_template(with_system(saved.template, None))
            tokenizer = replace(tokenizer, saved=saved)
        return replace(self, tokenizer=tokenizer, system=checked_text(system, "‹system›") or None)

    def with_template(self, template: SavedTemplate | None) -> Self:
        """Apply the caller's chat template, set up so that an answer ends in a stop token."""
        saved = self.tokenizer.saved.with_template(template)
        if isinstance(saved, TokenizerFolder):
            saved = setup.with_stop_token(setup.with_trained_prompt(setup.with_turn_as_eos(saved)))
        return replace(self, tokenizer=replace(self.tokenizer, saved=saved))

    @classmethod
    def of_recipe(cls, settings: "Recipe", tokenizer: ExampleTokenizer, data: Path | None) -> Self:
        """Use the settings of a recipe's source that has this file, or those that all share."""
        section, file = settings.data, _identity(data) if data else ""
        sources = list((section.sources("val") | section.sources("train")).values())
        candidates = [*sources, *section.sources("test").values()]
        own = [x for x in candidates if file in map(_identity, matching_paths(x.path or ""))]

        def agreed(key: str) -> Any:
            first, *others = (getattr(source, key) for source in own[:1] or sources)
            return first if all(first == other for other in others) else None

        day = date.fromisoformat(section.date) if section.date else None
        special_tokens = "warn" if section.special_tokens == "error" else section.special_tokens
        keeps_format = own and settings.task.dataset_kind is DatasetKind.EXAMPLES
        return cls(
            replace(tokenizer, train_on=section.train_on, day=day, special_tokens=special_tokens),
            section.columns if agreed("columns") is None else agreed("columns"),
            agreed("format") if keeps_format else None,
            agreed("system") or section.system,
            (agreed("encoding") or section.encoding) if own else "utf-8",
            loss=getattr(settings.task, "loss", cls.loss) if settings.task.has_head else cls.loss,
            header=agreed("header") or section.header or (),
            prompt_template=agreed("prompt_template") or section.prompt_template or (),
            truncates=settings.task.has_head and section.overlong == "truncate",
            has_labels=settings.task.has_head and not settings.task.uses_chat_template,
        )

    @property
    def limit(self) -> LengthLimit:
        """The model's limit on a row. An embedding model cuts it, as sentence-transformers does."""
        context, sentence = self.tokenizer.max_length, self.tokenizer.sentence
        limit = LengthLimit.of_model(context)
        length = sentence.within(context).max_seq_length if sentence else context * self.truncates
        return limit._replace(tokens=length, overlong="truncate") if length else limit

    def dataset(self, path: Path, kind: DatasetKind, limit: LengthLimit | None = None) -> Dataset:
        return self.load([self.source(path, kind)], limit)

    def source(self, path: Path, kind: DatasetKind) -> Source:
        keys = self.columns, self.format, self.system
        source = Source(str(path), local_files(str(path)), *keys, kind=kind, encoding=self.encoding)
        return replace(
            source, header=tuple(self.header), prompt_template=tuple(self.prompt_template)
        )

    def load(self, sources: Sequence[Source], limit: LengthLimit | None = None) -> Dataset:
        limit = limit or self.limit
        (dataset,) = Dataset.load_all([sources], self.tokenizer, limit, row_counter())
        self._require_used(dataset.total("used"), Path(sources[0].name))
        if ignored := ", ".join(dataset.total("ignored")):
            info(f"fields not used: {ignored}")
        warn(*dataset_warnings(dataset, limit.tokens))
        return dataset

    def rows(self, path: Path, convert: Callable[[Fields, Row], T], kind: DatasetKind) -> list[T]:
        parse_row = self._row_parser(kind)
        files = [file.fetch() for file in local_files(str(path))]
        options = self.encoding, parse_row, convert, self.header
        rows = [row for file in files for row in read_rows(file, *options)]
        self._require_used(parse_row.used, path)
        return rows

    def begins_with(self, path: Path, kind: DatasetKind) -> bool:
        """Return whether a file's first row has the fields of this kind of data."""
        parse_row = self._row_parser(kind)
        with suppress(InputError):  # reading the whole file will report it
            file = local_files(str(path))[0].fetch()
            for _, fields in read_records(file, self.encoding, parse_row.known_names, self.header):
                return isinstance(fields, dict) and parse_row.has_format(fields)
        return False

    def _row_parser(self, kind: DatasetKind) -> RowParser:
        return RowParser(self.columns, self.format, self.system, kind, self.prompt_template)

    def _require_used(self, used: Collection[str], path: Path) -> None:
        for ours in (x for x in self.required if x not in used):
            theirs = self.columns[ours]
            problem = unused_column(ours, theirs)
            raise InputError(f"‹column› {ours}={theirs or 'null'}: {problem}", path)


def run_folder(model: str) -> Path | None:
    """Return the folder of the run that a model's name stands for, or whose checkpoint it is."""
    path = Path(model).expanduser()
    folder = path.resolve().parents[1] if path.resolve().parent.name == "checkpoints" else path
    is_run = (folder / "recipe.yaml").is_file() and (folder / "metrics.jsonl").exists()
    return folder if is_run else None


def _identity(file: Path) -> str | Path:
    return rows_digest(file.resolve()) or file.resolve()


def _columns(given: Columns) -> dict[str, str | None]:
    """Return the mapping from our names to the data's. A field to ignore maps to None."""
    if isinstance(given, Mapping):
        given = [f"{ours}={'null' if x is None else x}" for ours, x in given.items()]
    columns: dict[str, str | None] = {}
    for text in [given] if isinstance(given, str) else given or ():
        ours, _, theirs = text.partition("=")
        if not theirs:
            raise InputError(f"‹column› {text}: expected ours=theirs, as in prompt=question")
        if theirs != "null" and ours not in FIELDS:
            problem = f"'{ours}' is not a field; {suggestion(ours, FIELDS)}"
            raise InputError(f"‹column› {text}: {problem}")
        columns[ours] = None if theirs == "null" else theirs
    return columns
