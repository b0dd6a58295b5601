"""`entrenar.load`: a model in memory, which answers prompts, predicts labels or embeds texts."""

import gc
import os
import time
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, TypeAlias, TypedDict, TypeVar, Unpack

from engine.data.examples import Example
from engine.data.formats.row_formats import DatasetKind
from engine.data.formats.row_parser import RowParser
from engine.data.formats.tool_calls import calls_in
from engine.data.labels import Problem
from engine.data.rows import Completion, Conversation, Row, contents_of, with_tools
from engine.data.sources import matching_paths
from engine.data.tokenization.example_tokenizer import ExampleTokenizer, Question
from engine.data.values import Fields, checked_text, parse_json
from engine.errors import InputError
from engine.events import Listener, info, only_warnings, warn
from engine.formats.sentence_transformers import SentenceConfig
from engine.generation.sampling import SamplingParams
from engine.generation.scheduler import NewToken, Session, generate
from engine.graph.dtypes import HostArray
from engine.models.language_model import LanguageModel
from engine.models.runnable import open_runnable
from engine.runtime.devices import open_device
from entrenar.api import embedding, prediction
from entrenar.api.arguments import refuse_given, refuse_unknown, require_choice
from entrenar.api.call import StrPath, api_call, run_errors
from entrenar.api.chat import Chat
from entrenar.api.generation_options import (
    GenerationOptions,
    check_options,
    sampling_params,
    tools_file,
    tools_of,
)
from entrenar.choices import ComputeType
from entrenar.data.in_memory import Data, as_file, as_json_line
from entrenar.data.writers import check_suffix, write_rows
from entrenar.data_reader import Columns, DataReader
from entrenar.generation import Answer, answer_all, predict_all, report_cut_answers, stream_answer
from entrenar.out_of_memory import SHORTER_ANSWERS, argument_remedies, suggesting_on_oom
from entrenar.outputs import check_file
from entrenar.results import Result, exhaust
from entrenar.text import counted, one_line

Prompt: TypeAlias = str | Sequence[Mapping[str, Any]]  # a text, or messages
Decode: TypeAlias = Callable[[list[int], SamplingParams], Iterator[NewToken]]  # after a prompt
T = TypeVar("T")


class EmbedOptions(TypedDict, total=False):
    """The options of `entrenar embed`."""

    prompt_name: str | None  # "query", "document" or another of the model's
    dimensions: int | None  # to cut a Matryoshka model's vectors to
    normalize: bool  # to length 1, even if the model does not


def load(
    model: StrPath,
    *,
    base: StrPath | None = None,
    device: str = "auto",
    precision: str = "auto",
    on_event: Listener | None = None,
    progress: bool = False,
) -> "Model":
    """Load a Hub model, a model, adapter or run folder, or a GGUF file, onto a device.

    `base` replaces the base model that an adapter names.
    """
    loaded = Model(model, base, device, precision, on_event, progress)
    with loaded._call():
        tokenizer = loaded._default_reader.tokenizer  # these are read now, and then cached
        writes_text = loaded._pretrained.config.has_lm_head
        _ = loaded._network, tokenizer.stop_ids() if writes_text else tokenizer.raw
    return loaded


class Model:
    """A model that stays in memory. Its weights are read by `load`, or else when first needed."""

    def __init__(
        self,
        name: StrPath,
        base: StrPath | None = None,
        device: str = "auto",
        precision: str = "auto",
        on_event: Listener | None = None,
        progress: bool = False,
    ):
        self.name, self._on_event, self._progress = os.fspath(name), on_event, progress
        with api_call(on_event, progress):
            self._precision = require_choice("precision", precision, ComputeType)
            self._backend = open_device(str(device).lower())
            self._pretrained = open_runnable(self.name, os.fspath(base) if base else None)
            self._labels = self._pretrained.config.labels

    def __del__(self, collect: Callable[[], int] = gc.collect) -> None:  # gc is gone at exit
        if vars(self).pop("_network", None):
            collect()  # its graphs are cyclic, and they hold the weights

    @property
    def predicts_labels(self) -> bool:
        """Whether it is a classifier or a regressor, whose answer is its prediction."""
        return self._labels is not None

    def generate(self, prompt: Prompt, **options: Unpack[GenerationOptions]) -> str:
        """Return the answer to a prompt or to messages; from a classifier, the label."""
        return str(exhaust(self.stream(prompt, **options))["text"])

    def predict(self, texts: str | Sequence[Prompt | Sequence[str]]) -> Any:
        """Return the `label` and any `probabilities` of a text or a pair, or of each one listed.

        A pair that is in no list must be a tuple. For a reward model, list conversations.
        """
        if isinstance(texts, tuple) and len(texts) == 2 and all(isinstance(x, str) for x in texts):
            return self.predict([list(map(str, texts))])[0]
        with self._call():
            if not self._labels:
                raise InputError("this model predicts no labels", self.name)
            parse = RowParser(kind=self._kind)
            listed = _each(texts, lambda item: self._texts(parse(prediction.as_row(item)))[0])
            found = predict_all(self._network, self._backend, listed)[0] if listed else []
        return found[0] if isinstance(texts, str) else found

    def embed(self, texts: str | Sequence[str], **options: Unpack[EmbedOptions]) -> HostArray:
        """Return a text's vector, or for a list a matrix with a row for each text."""
        with self._call():
            listed = _each(texts, partial(checked_text, name="text"))
            vectors, _ = self._embed(listed, self._default_reader, options)
        return vectors[0] if isinstance(texts, str) else vectors

    def embed_file(
        self,
        data: Data,
        output: StrPath,
        *,
        column: Columns = None,
        encoding: str | None = None,
        overwrite: bool = False,
        **options: Unpack[EmbedOptions],
    ) -> Result:
        """Write the vector of each row's `text` to a .npy file, in the order of the rows."""
        with self._call():
            embedding.check_suffix(output := Path(output).expanduser())
            file = as_file(data, "data")
            check_file(output, [*matching_paths(str(file)), *self._pretrained.files()], overwrite)
            reader = DataReader.of(self.name, self._pretrained, file).with_options(column, encoding)
            texts = reader.rows(file, lambda fields, row: contents_of(row)[0], DatasetKind.TEXTS)
            return embedding.write_vectors(output, *self._embed(texts, reader, options))

    def _embed(
        self, texts: Sequence[str], reader: DataReader, options: EmbedOptions
    ) -> tuple[HostArray, float]:
        refuse_unknown(options, EmbedOptions.__annotations__)
        if self._labels:
            raise InputError("this model predicts labels, and gives no vectors", self.name)
        config, name = self._pretrained.config, options.get("prompt_name")
        sentence = config.sentence or SentenceConfig()
        whole = sentence.dimensions(config.hidden_size)
        dimensions = embedding.kept_dimensions(options.get("dimensions"), sentence, whole)
        examples = embedding.tokenized(texts, reader.tokenizer, name, reader.limit.tokens)
        if name and not sentence.has_prompts:
            warn(f"this model has no prompts, so '{name}' adds nothing to the texts")
        normalize = bool(options.get("normalize")) or (sentence.normalize and dimensions < whole)
        return embedding.embed_all(self._network, self._backend, examples, dimensions, normalize)

    def stream(
        self, prompt: Prompt, **options: Unpack[GenerationOptions]
    ) -> Generator[str, None, Result]:
        """Yield the pieces of an answer as they come. The generator returns the JSON fields."""

        def decode(ids: list[int], sampling: SamplingParams) -> Iterator[NewToken]:
            return generate(self._network, self._backend, [ids], sampling)

        return self._stream(decode, prompt, options)

    def chat(self, **options: Unpack[GenerationOptions]) -> Chat:
        """Begin a conversation, whose KV cache is kept from one turn to the next."""
        with self._call():
            if self._labels:
                raise InputError("this model predicts labels, so it cannot chat", self.name)
            refuse_given("in a chat", raw=options.get("raw"))
            with only_warnings():
                reader = self._reader(None, options)
            if not reader.tokenizer.raw.template:
                raise InputError("this model has no chat template; use generate", self.name)
            options["tools"] = tools = tools_of(options, reader.tokenizer)
            _question(Completion("a", None), reader.tokenizer, options)  # or the first turn fails
            session = Session(self._network, self._backend)
        answer = partial(self._stream, session.generate, options=options)
        return Chat(answer, reader.system, tools)

    def generate_file(
        self,
        data: Data,
        output: StrPath,
        *,
        column: Columns = None,
        encoding: str | None = None,
        overwrite: bool = False,
        **options: Unpack[GenerationOptions],
    ) -> Result:
        """Write a copy of some rows to `output`, each with its answer added as `generated`."""

        def convert(fields: Fields, row: Row) -> tuple[Fields, Any, list[str]]:
            if self._labels:
                added = prediction.added_fields(fields, row, self._labels)
            else:
                added = _added_fields(row, options)
            if taken := next((name for name in added if name in fields), None):
                problem = f"the row already has the field '{taken}', where its answer would go"
                raise InputError(problem)
            prompt = self._texts(row) if self._labels else _question(row, tokenizer, options)
            return fields, prompt, added

        with self._call():
            check_suffix(output := Path(output).expanduser())
            file = as_file(data, "data")
            inputs = [*matching_paths(str(file)), *self._pretrained.files(), tools_file(options)]
            check_file(output, filter(None, inputs), overwrite)
            reader = self._reader(file, options).with_options(column, encoding)
            tokenizer, options["tools"] = reader.tokenizer, tools_of(options, reader.tokenizer)
            rows, prompts, names = zip(*reader.rows(file, convert, self._kind), strict=True)
            if self._labels:
                found, rate = prediction.predict_rows(self._network, self._backend, prompts)
            else:
                sampling, network = sampling_params(tokenizer, options), self._network
                answers, rate = answer_all(network, self._backend, tokenizer, prompts, sampling)
                report_cut_answers([answer.finish_reason for answer in answers])
                pairs = zip(answers, prompts, strict=True)
                found = [{"generated": x.text, **_answer_fields(x, asked)} for x, asked in pairs]
            copies = zip(rows, found, names, strict=True)
            write_rows(output, [row | {k: x[k] for k in added} for row, x, added in copies])
        fields = {"rows": len(rows), "output": str(output), "tokens_per_second": rate}
        return Result(fields, f"Answered {counted(len(rows), 'row')} into {output}")

    def _stream(
        self, decode: Decode, prompt: Prompt, options: GenerationOptions
    ) -> Generator[str, None, Result]:
        with self._call():
            reader = self._reader(None, options)
            fields: dict[str, Any] = {"text" if self._labels else "prompt": prompt}
            if not isinstance(prompt, str):
                fields = {"messages": parse_json(as_json_line(prompt, "messages"))}
            row = RowParser(system=None if self._labels else reader.system, kind=self._kind)(fields)
            if self._labels:
                return self._predict(*self._texts(row))
            tools = tools_of(options, reader.tokenizer)
            question = _question(row, reader.tokenizer, options | {"tools": tools})
        return self._answer(decode, question, reader.tokenizer, options)

    @cached_property
    def _kind(self) -> DatasetKind:
        """The kind of rows that it reads. A model with one output may be a reward model."""
        if not self._labels:
            return DatasetKind.GENERATION
        may_reward = self._labels.problem is Problem.VALUE and not self._default_reader.has_labels
        return DatasetKind.TEXTS_OR_ANSWERS if may_reward else DatasetKind.TEXTS

    @cached_property
    def _network(self) -> LanguageModel:
        dtype = self._backend.precision(self._precision, self._pretrained.config.overflows_fp16)
        return self._pretrained.load(self._backend, dtype)

    @cached_property
    def _default_reader(self) -> DataReader:
        return DataReader.of(self.name, self._pretrained, None)

    @contextmanager
    def _call(self) -> Iterator[None]:
        own = [SHORTER_ANSWERS] * self._pretrained.config.has_lm_head
        remedies = argument_remedies(self._backend, self._precision, *own)
        with api_call(self._on_event, self._progress), suggesting_on_oom(remedies):
            yield

    def _reader(self, data: Path | None, options: GenerationOptions) -> DataReader:
        """Check the options, and return the reader of prompts that they and the run call for."""
        check_options(options)
        if self._pretrained.config.sentence:
            raise InputError("this model gives vectors, and writes no text; use embed", self.name)
        if self._labels:
            refuse_given("here, as this model predicts labels", **options)
        reader = DataReader.of(self.name, self._pretrained, data) if data else self._default_reader
        if options.get("raw"):
            return replace(reader, system=None)
        if reader.system and options.get("system") is None:
            info("the run's system prompt is used, where there is no other")
        return reader.with_system(options.get("system"))

    def _texts(self, row: Row) -> list[Example]:
        is_encoder = bool(self._pretrained.config.encoder)
        return prediction.tokenized(row, self._default_reader, is_encoder)

    def _predict(self, text: Example) -> Generator[str, None, Result]:
        with self._call(), only_warnings():
            (fields,), rate = predict_all(self._network, self._backend, [text])
        yield (label := prediction.as_text(fields["label"]))
        return Result({"text": label, **fields, "tokens_per_second": rate}, one_line(label))

    def _answer(
        self,
        decode: Decode,
        question: Question,
        tokenizer: ExampleTokenizer,
        options: GenerationOptions,
    ) -> Generator[str, None, Result]:
        """Yield an answer's text. It keeps no listener installed while it is suspended."""
        with self._call():
            tokens = decode(question.ids, sampling_params(tokenizer, options))
        started = time.perf_counter()
        with run_errors():
            answer, count = yield from stream_answer(tokens, question, tokenizer)
        rate = count / (time.perf_counter() - started)
        speed = f"{counted(count, 'token')}, {rate:.1f} a second"
        fields = {
            "text": answer.text,
            **_answer_fields(answer, question),
            "tokens_per_second": rate,
        }
        return Result(fields, speed)


def _each(texts: Any, convert: Callable[[Any], T]) -> list[T]:
    """Convert a text, or each item of a list. An error names the item."""
    if isinstance(texts, str):
        return [convert(texts)]
    if not isinstance(texts, Iterable) or isinstance(texts, Mapping):
        raise InputError(f"texts must be a string or a list, not {type(texts).__name__}")
    converted = []
    for number, item in enumerate(texts):
        try:
            converted.append(convert(item))
        except InputError as error:
            raise InputError(f"texts[{number}]: {error}") from None
    return converted


def _added_fields(row: Row, options: GenerationOptions) -> list[str]:
    """Return the names of the fields that a row's answer is written to."""
    has_tools = options.get("tools") or (isinstance(row, Conversation) and row.tools)
    return ["generated", "finish_reason", *["tool_calls"] * bool(has_tools)]


def _answer_fields(answer: Answer, question: Question) -> dict[str, Any]:
    calls = calls_in(answer.text, question.tools)
    return {"finish_reason": answer.finish_reason, "tool_calls": calls}


def _question(row: Row, tokenizer: ExampleTokenizer, options: GenerationOptions) -> Question:
    if (raw := options.get("raw", False)) and not isinstance(row, Completion):
        raise InputError("‹raw› needs rows whose prompt is a string")
    if isinstance(tools := options.get("tools"), list):
        row = with_tools(row, tools)
    return tokenizer.question(row, raw=raw)
