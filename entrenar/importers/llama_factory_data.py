"""LLaMA-Factory's dataset_info.json, which says where each named data set is, and its columns."""

from pathlib import Path

from engine.errors import suggestion
from engine.formats.files import read_json
from entrenar.importers import sources
from entrenar.importers.conversion import Conversion, Section
from entrenar.importers.sources import Source

INFO = "dataset_info.json"
# Its columns in each formatting, with the file's names for them if an entry lists no columns.
ALPACA = {"prompt": "instruction", "query": "input", "response": "output", "history": ""}
SHAREGPT = {"messages": "conversations"}
# Its columns in any formatting, with our names for them.
COMMON = {"kto_tag": "label", **{x: x for x in ("system", "tools", "chosen", "rejected")}}
TAGS = {"observation_tag": "tool", "function_tag": "tool_call"}
TAGS |= {f"{x}_tag": x for x in ("role", "content", "user", "assistant", "system")}


def sources_of(conversion: Conversion, key: str) -> list[Source]:
    """Return the sources of the data sets that a key names."""
    names = (top := Section(conversion)).names(key)
    if top.text("dataset_dir").startswith("REMOTE:"):
        top.refuse("dataset_dir", f"{INFO} is not read from the Hub; download its folder")
        return []
    return [x for name in names if (x := _source(*_entry(conversion, key, name)))]


def _entry(conversion: Conversion, key: str, name: str) -> tuple[Section, Path]:
    """Return a data set's entry, and the folder that its file's name starts from."""
    config, folder = conversion.config, conversion.config.text("dataset_dir")
    file, described = config.file, {name: {"hf_hub_url": name}}
    if folder != "ONLINE":
        above = (parent / folder / INFO for parent in config.file.absolute().parents)
        if not (found := list(filter(Path.is_file, (Path(folder, INFO).absolute(), *above)))):
            raise config.error("dataset_dir", f"should be the folder of {INFO}; {folder} has none")
        described = read_json(file := found[0])
    if not isinstance(described.get(name), dict):
        hint = suggestion(name, described)
        raise config.error(key, f"names '{name}', which {INFO} lacks; {hint}")
    config.attach(path := f"{INFO}.{name}", described[name], file)
    return Section(conversion, path), file.parent


def _source(entry: Section, folder: Path) -> Source | None:
    conversion, fields = entry.conversion, _fields(entry)
    source: Source = {"split": entry.text("split") or "train"}
    if hub := entry.text("hf_hub_url"):
        source = {"hub": hub, "subset": entry.text("subset"), **source}
        if within := entry.text("folder"):
            source |= {"subset": "", "split": "", "data_files": [f"{within}/**"]}
    elif name := entry.text("file_name"):
        path = folder / name / "*" if (folder / name).is_dir() else folder / name
        sliced = source["split"] if source["split"] != "train" else ""
        source = {"path": conversion.draft.relative(path), "split": sliced}
    else:
        conversion.refuse(entry.path, "only a file_name or an hf_hub_url is read; download it")
        return None
    source |= _reading(entry, fields)
    if "path" in source and "format" not in source:
        sources.hide_others(source, sources.fields_of(conversion, source), fields.values())
    most, count = Section(conversion).whole("max_samples"), entry.whole("num_samples")
    if count:
        entry.change("num_samples", sources.DRAWN_OTHERWISE)
    return source | ({"sample": min(count, most or count)} if count else {"limit": most})


def _fields(entry: Section) -> dict[str, str]:
    """Return the file's name for each of LLaMA-Factory's columns that the entry reads."""
    for tag, ours in TAGS.items():
        entry.require_known(f"tags.{tag}", ours)
    entry.conversion.carried.add(entry.key("ranking"))  # which the task tells
    usual = ALPACA if entry.text("formatting") in ("", "alpaca") else SHAREGPT
    listed = {x: entry.text(f"columns.{x}") for x in (*ALPACA, *SHAREGPT, *COMMON)}
    fields = listed if entry.keys_of("columns") else usual
    return {name: fields[name] for name in (*usual, *COMMON) if fields.get(name)}


def _reading(entry: Section, fields: dict[str, str]) -> Source:
    """Return the keys of a source that say which of its fields are what."""
    names, source = dict(COMMON), Source()
    if entry.conversion.config.text("stage") == "pt":
        names, source = {"prompt": "text"}, {"format": "text"}
    elif "messages" in fields:
        names["messages"] = "prompt" if "chosen" in fields else "messages"
    elif "history" in fields:
        names |= ALPACA | {"history": "history"}
        entry.change("columns.history", "a blank line joins a prompt and its query")
    elif "query" in fields:
        parts = ["{" + fields[x] + "}" for x in ("prompt", "query") if x in fields]
        source["prompt_template"] = list(dict.fromkeys(["\n".join(parts), *parts]))
    else:
        names["prompt"] = "prompt"
    if "chosen" not in fields and "format" not in source:
        names.setdefault("response", "completion")
    columns = {ours: fields[x] for x, ours in names.items() if fields.get(x, ours) != ours}
    return source | {"columns": columns}
