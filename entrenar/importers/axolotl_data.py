"""Axolotl's `datasets`, in which an entry's `type` says how its rows become prompts and answers."""

import math
from string import Formatter
from typing import NamedTuple

from engine.data.formats.dialects import CHARACTER_MASKS, MASKS, ROLE_NAMES
from engine.formats.text import read_text
from entrenar.importers import sources, templates
from entrenar.importers.conversion import Conversion, Section
from entrenar.importers.sources import Arguments, Source
from entrenar.importers.training_arguments import LOSES_ITS_END

# Alpaca's prompts, for a row with an input and for one without.
_TASK = "Below is an instruction that describes a task"
_REQUEST = "Write a response that appropriately completes the request."
_WITH_INPUT = f"{_TASK}, paired with an input that provides further context. {_REQUEST}"
_INSTRUCT = [
    _WITH_INPUT + "\n\n### Instruction:\n{instruction}\n\n### Input:\n{input}\n\n### Response:\n",
    f"{_TASK}. {_REQUEST}" + "\n\n### Instruction:\n{instruction}\n\n### Response:\n",
]
_CHAT = [
    f"SYSTEM: {_WITH_INPUT}" + "\nUSER: {instruction}\n{input}\nASSISTANT:",
    f"SYSTEM: {_TASK}. {_REQUEST}" + "\nUSER: {instruction}\nASSISTANT:",
]
ALPACA = {
    "alpaca": _INSTRUCT,
    "alpaca:instruct": _INSTRUCT,
    "alpaca:chat": _CHAT,
    "alpaca_chat": _CHAT,
}
ALPACA["alpaca:phi"] = [
    f"<|system|>\n{_WITH_INPUT}" + "<|end|>\n<|user|>\n{instruction}<|end|>{input}<|assistant|>",
    f"<|system|>\n{_TASK}. {_REQUEST}" + "<|end|>\n<|user|>\n{instruction}<|end|>\n<|assistant|>\n",
]
# The prompt's field in the types for preferences, such as chatml.intel.
PROMPT_FIELDS = {"intel": "question", "icr": "input", "argilla": "instruction"}
PROMPT_FIELDS |= dict.fromkeys(("default", "prompt_pairs", "ultra", "argilla_chat"), "prompt")
# The type `default` takes the first of these that the rows have.
DEFAULT_FIELDS: dict[str, tuple[str, ...]] = {
    "prompt": ("prompt", "input", "question", "instruction")
}
DEFAULT_FIELDS |= {x: (x, f"{x}_response") for x in ("chosen", "rejected")}
FORMATS = {"llama3": templates.LLAMA_3._replace(trims=True)}
SHORT_DOCUMENT = 128  # tokens; a limit for rows of this length is enough for longer ones
MODELS_OWN = "tokenizer_default"


class Reading(NamedTuple):
    """How an entry's rows are read: the keys of its source, and the chat template that it needs."""

    keys: Source
    template: str | None = None  # a name or Jinja's source; "" for none, and None if any will do
    template_key: str = ""


def put_data(conversion: Conversion) -> None:
    config, readings = conversion.config, list[Reading]()
    if not config.is_set("datasets") and not config.is_set("pretraining_dataset"):
        raise config.error("datasets", "is required")
    roles = {"train": ("datasets", list[Source]()), "val": ("test_datasets", list[Source]())}
    for key, found in roles.values():
        for entry in (Section(conversion, x) for x in config.sections(key)):
            for source in sources.sources_of(entry, Arguments(), entry.text("split") or "train"):
                readings.append(reading := _reading(entry, source))
                found.append(source | reading.keys)
    if streamed := config.sections("pretraining_dataset"):
        roles["train"] = "pretraining_dataset", _streamed(conversion, streamed)
    sources.put_data(conversion, **roles)
    if any("<" in x for reading in readings for x in reading.keys.get("prompt_template", ())):
        conversion.put("data.special_tokens", "token", why="the prompt_template may have some")
    sources.put_validation_share(conversion, "val_set_size")
    needed = {x.template: x.template_key for x in readings if x.template is not None}
    if len(needed) > 1:
        conversion.refuse("datasets", "its entries need different templates, and a recipe has one")
    for template, key in needed.items():
        _put_template(conversion, template, key)
    if conversion.task == "sft" and config.flag("train_on_inputs"):
        conversion.put("data.train_on", "all", "train_on_inputs")


def _streamed(conversion: Conversion, keys: list[str]) -> list[Source]:
    """Return the sources of `pretraining_dataset`, limited to the rows that the run may reach."""
    config, found = conversion.config, list[Source]()
    factors = ("max_steps", "micro_batch_size", "gradient_accumulation_steps", "sequence_len")
    limit = math.ceil(math.prod(map(config.whole, factors)) / SHORT_DOCUMENT)
    if limit <= 0:
        raise config.error("pretraining_dataset", "needs max_steps")
    for entry in (Section(conversion, key) for key in keys):
        name = "field" if entry.text("field") else "text_column"
        reading = {"format": "text", "columns": _columns(entry, text=name), "limit": limit}
        named = sources.sources_of(entry, Arguments(), entry.text("split") or "train")
        found += [source | reading for source in named]
        conversion.carried.add(entry.key("type"))
        entry.change("path", f"it is not streamed: the run draws from its first {limit:,} rows")
    conversion.put("data.overlong", "truncate", why="as the rows are whole documents")
    return found


def _put_template(conversion: Conversion, template: str, key: str) -> None:
    fallback, tokenizer = template.removeprefix(f"{MODELS_OWN}_fallback_"), conversion.tokenizer
    if not template:
        conversion.put("data.chat_template", False, why="Axolotl puts no template around these")
        if conversion.config.is_set("chat_template"):
            conversion.change("chat_template", "no row is trained with it, so it is not saved")
    elif key.endswith("jinja"):
        templates.put_source(conversion, template, key)
    elif template == MODELS_OWN or (fallback != template and tokenizer and tokenizer.template):
        conversion.ignore(key, "the model's own template is the default")
    else:
        templates.put_named(conversion, fallback, key, FORMATS)


def _reading(entry: Section, source: Source) -> Reading:
    conversion, advice = entry.conversion, "see data.prompt_template and data.columns"
    if isinstance(conversion.config.raw(entry.key("type")), dict):
        if conversion.task == "sft":
            return _user_defined(Section(conversion, entry.key("type")))
        entry.refuse("type", f"formats of your own are converted only for SFT; {advice}")
    elif kind := entry.text("type"):
        read = _supervised if conversion.task == "sft" else _preferences
        if reading := read(entry, kind, source):
            return reading
        entry.refuse("type", f"{kind} builds its prompts in Python, which is not run; {advice}")
    elif conversion.task != "sft":  # the rows go to TRL as they are
        if not (fields := sources.fields_of(conversion, source)):
            entry.change("path", "its rows cannot be read; conversations need a chat_template")
        return Reading({}, MODELS_OWN if sources.has_conversations(fields) else "")
    return Reading({})


def _columns(entry: Section, **names: str) -> dict[str, str]:
    """Return `columns`, given the key that has the file's name for each of ours."""
    return {ours: x for ours, name in names.items() if (x := entry.text(name)) not in ("", ours)}


def _supervised(entry: Section, kind: str, source: Source) -> Reading | None:
    if kind in ALPACA:
        keys = {"prompt_template": ALPACA[kind], "columns": {"completion": "output"}}
        fields = sources.fields_of(entry.conversion, source) if "path" in source else {}
        sources.hide_others(keys, fields, ("instruction", "input", "output"))
        return Reading(keys, "")
    if kind == "completion":
        entry.change("type", LOSES_ITS_END)
        entry.conversion.put("data.overlong", "truncate", entry.key("type"))
        return Reading({"format": "text", "columns": _columns(entry, text="field")})
    if kind == "chat_template":
        return _of_chat(entry, _columns(entry, messages="field_messages", tools="field_tools"))
    return None


def _preferences(entry: Section, kind: str, source: Source) -> Reading | None:
    family, _, style = kind.partition(".")
    if kind == "bradley_terry.chat_template":
        return _of_chat(entry, {"prompt": "input"})
    if family == "chat_template" and style in ("", "default", "argilla", "argilla_chat"):
        columns = _columns(entry, chosen="field_chosen", rejected="field_rejected")
        if (prompt := entry.text("field_messages")) not in ("", "prompt", "messages"):
            columns["prompt"] = prompt
        return _of_chat(entry, columns)
    if family in ("chatml", "llama3") and (field := PROMPT_FIELDS.get(style)):
        columns = {"prompt": field}
        fields = sources.fields_of(entry.conversion, source) if style == "default" else {}
        for ours, names in DEFAULT_FIELDS.items() if fields else ():
            columns[ours] = next(filter(fields.__contains__, names), ours)
        columns = {ours: theirs for ours, theirs in columns.items() if ours != theirs}
        return Reading({"columns": columns}, family, entry.key("type"))
    return None


def _of_chat(entry: Section, columns: dict[str, str]) -> Reading:
    """Return the reading of conversations, by the entry's template or else the configuration's."""
    config = entry.conversion.config
    _check_names(entry)
    _check_masks(entry)
    for key in (entry.key("chat_template"), "chat_template"):
        if source := config.text(f"{key}_jinja"):
            entry.conversion.carried.add(key)
            source = source if "{" in source else read_text(config.find(source))
            return Reading({"columns": columns}, source, f"{key}_jinja")
        if name := config.text(key):
            return Reading({"columns": columns}, name, key)
    return Reading({"columns": columns}, MODELS_OWN, "chat_template")


def _check_names(entry: Section) -> None:
    """Refuse the names for a message's keys and roles that would be read otherwise here."""
    for ours in ("role", "content"):
        entry.require_known(f"message_field_{ours}", ours)
    entry.require_known("field_thinking", "reasoning_content")
    for mapping in ("message_property_mappings", "roles"):
        for ours in entry.keys_of(mapping):
            entry.require_known(f"{mapping}.{ours}", ours)


def _check_masks(entry: Section) -> None:
    masks = {"message_field_training": MASKS, "message_field_training_detail": CHARACTER_MASKS}
    for name, known in masks.items():
        if entry.text(name) not in ("", *known):
            entry.refuse(name, f"such a loss mask is read from {', '.join(sorted(known))}")
    name = "roles_to_train"
    if (trained := set(map(_role, entry.names(name)))) >= {"user", "assistant"}:
        entry.conversion.put("data.train_on", "all", entry.key(name))
        entry.change(name, "every token is trained, with any system prompt and the turns' headers")
    elif entry.conversion.config.raw(entry.key(name)) == []:
        entry.refuse(name, "an answer is trained unless it is masked; give the others train: false")
    elif trained - {"assistant"}:
        entry.refuse(name, "data.train_on trains the assistant's turns, the last of them, or all")
    for name in ("train_on_eos", "train_on_eot"):
        if (when := entry.text(name)) == "none":
            entry.refuse(name, "the token that ends an answer is always trained")
        elif when not in ("", "turn"):
            entry.change(name, "the token that ends each trained turn is trained, and no other")


def _role(name: str) -> str:
    return str(ROLE_NAMES.get(name.lower(), name.lower()))


def _user_defined(kind: Section) -> Reading:
    """Return the reading of a type that gives its own formats and the names of its fields."""
    fields = {x: "{" + (kind.text(f"field_{x}") or x) + "}" for x in ("instruction", "input")}
    with_input = kind.text("format") or "{instruction} {input} "
    without_input = kind.text("no_input_format") or "{instruction} "
    own = "{" + (kind.text("field_system") or "system") + "}"
    systems = own, _escaped(kind.text("system_prompt"))
    heading = kind.text("system_format") or "{system}"
    try:
        openings = [x and _filled(heading, {"system": x}) for x in systems]
        prompts = [x + _filled(y, fields) for x in openings for y in (with_input, without_input)]
    except (ValueError, KeyError):
        problem = "has a format with a lone brace, or with a field that it cannot have"
        raise kind.conversion.config.error(kind.path, problem) from None
    columns = {"completion": kind.text("field_output") or "output"}
    return Reading({"prompt_template": list(dict.fromkeys(prompts)), "columns": columns}, "")


def _filled(form: str, values: dict[str, str]) -> str:
    """Return a format with its fields replaced, which is a format again."""
    parts = Formatter().parse(form)
    return "".join(_escaped(text) + ("" if x is None else values[x]) for text, x, _, _ in parts)


def _escaped(text: str) -> str:
    return text.replace("{", "{{").replace("}", "}}")
