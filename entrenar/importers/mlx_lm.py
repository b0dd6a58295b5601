"""The configurations of `mlx_lm.lora --config`."""

import math

from engine.errors import InputError
from engine.formats.hub_data import HubData
from entrenar.importers import models, sources
from entrenar.importers import training_arguments as arguments
from entrenar.importers.conversion import Conversion, Section, Tool
from entrenar.importers.sources import Arguments, Source
from entrenar.importers.table import Table

SPLITS = {"train": "train", "val": "valid", "test": "test"}
SLICES = {"train": "train[:80%]", "val": "train[-10%:]", "test": "test"}  # of an hf_dataset
FEATURES = {"prompt": "prompt", "completion": "completion", "messages": "chat", "text": "text"}
FORMATS = (("prompt", "completion"), ("messages",))  # and else text
EXPERTS = {"gate_proj": "gate_up_proj", "up_proj": "gate_up_proj", "down_proj": "down_proj"}
SCHEDULES = {"cosine_decay": "cosine", "linear_schedule": "linear"}


def _data(conversion: Conversion) -> None:
    config, is_listed = conversion.config, conversion.config.is_set("hf_dataset")
    conversion.put("task.name", "sft", why="mlx-lm has no other")
    roles = [role for role in SPLITS if role != "test" or config.flag("test")]
    conversion.carried |= {"train", "test"}
    key, read = ("hf_dataset", _of_hf_dataset) if is_listed else ("data", _of_data)
    found = {role: (key, read(conversion, role)) for role in roles}
    for source in (x for _, listed in found.values() for x in listed if "path" in x):
        _choose_fields(conversion, source)
    sources.put_data(conversion, **found)
    conversion.put("data.train_on", "last" if config.flag("mask_prompt") else "all", "mask_prompt")
    arguments.put_max_length(conversion, "max_seq_length", "truncate")


def _choose_fields(conversion: Conversion, source: Source) -> None:
    """Read a file's rows by the first of mlx-lm's formats that they fit, and by no other field."""
    fields, columns = sources.fields_of(conversion, source), source.get("columns", {})
    for names in FORMATS:
        if fields.keys() >= (kept := {columns.get(name, name) for name in names}):
            return sources.hide_others(source, fields, {*kept, "tools"})
    source |= {"format": "text"} if fields else {}
    return None


def _of_data(conversion: Conversion, role: str) -> list[Source]:
    """Return a split of `data`, which is a folder of JSON Lines files or a data set on the Hub."""
    name, split = Section(conversion).text("data"), SPLITS[role]
    folder = conversion.config.find(name)
    if folder.exists() or name.count("/") != 1 or name[0] in "./~":
        file = folder / f"{split}.jsonl"
        return [{"path": conversion.draft.relative(file)}] * (file.exists() or role != "val")
    try:
        if role == "val":
            HubData.open(name, "main").select(None, split)
    except InputError as error:
        conversion.change("data", f"data.val is not set, for want of {split} ({error.message})")
        return []
    return [{"hub": name, "split": split}]


def _of_hf_dataset(conversion: Conversion, role: str) -> list[Source]:
    found = list[Source]()
    for entry in (Section(conversion, key) for key in conversion.config.sections("hf_dataset")):
        path = "name" if entry.text("name") else "path"  # once its name
        names = Arguments(path, "config.name", "config.revision", "config.data_files")
        fields = {ours: entry.text(f"{name}_feature") for ours, name in FEATURES.items()}
        columns = {ours: x for ours, x in fields.items() if x not in ("", ours)}
        split = entry.text(f"{SPLITS[role]}_split") or SLICES[role]
        found += [x | {"columns": columns} for x in sources.sources_of(entry, names, split)]
        conversion.config.raw(entry.key("test_split"))  # which has no effect without `test`
    return found


def _adapter(conversion: Conversion) -> None:
    config, model = conversion.config, conversion.model
    kind, count = config.text("fine_tune_type"), config.whole("num_layers")
    is_every_layer = count <= 0 or bool(model and count >= model.num_layers)
    if kind == "full":
        conversion.put("lora", False, "fine_tune_type", "num_layers")
        conversion.change("fine_tune_type", "the embeddings, last norm and head are trained too")
        if not is_every_layer:
            reason = f"the last {count} layers cannot be trained whole alone; -1 trains them all"
            conversion.refuse("num_layers", reason)
        return
    if kind not in ("lora", "dora"):
        raise config.error("fine_tune_type", "should be lora, dora or full")
    rank, scale, dropout = (f"lora_parameters.{x}" for x in ("rank", "scale", "dropout"))
    why = f"a scale of {config.number(scale):g}, times the rank"
    conversion.put("lora.rank", config.whole(rank), rank)
    conversion.put("lora.alpha", config.number(scale) * config.whole(rank), scale, why=why)
    conversion.put("lora.dropout", config.number(dropout), dropout)
    targets = [_layer_name(name) for name in config.names("lora_parameters.keys")]
    models.put_targets(
        conversion, targets or ["all-linear"], "lora_parameters.keys", "fine_tune_type"
    )
    if kind == "dora":
        conversion.put("lora.dora", True, "fine_tune_type")
    if is_every_layer:
        conversion.ignore("num_layers", "that is every layer")
    else:
        conversion.put("lora.layers", {"last": count}, "num_layers")


def _layer_name(key: str) -> str:
    """Return our name for a layer. MLX keeps a mixture's experts in a `switch_mlp`."""
    _, is_expert, name = key.partition("switch_mlp.")
    return f"experts.{EXPERTS.get(name, name)}" if is_expert else key


def _steps(conversion: Conversion) -> None:
    """Count steps, where mlx-lm counts micro-batches."""
    config, key = conversion.config, "grad_accumulation_steps"
    arguments.put_batch(conversion, "batch_size", key)
    conversion.change("batch_size", "an epoch's last step is trained even if it has fewer rows")
    repeats = max(config.whole(key), 1)
    conversion.put("training.max_steps", config.whole("iters") // repeats, "iters", key)
    intervals = {"save_every": "training.save_every"}
    if conversion.value("data.val"):
        intervals["steps_per_eval"] = "training.eval_every"
    for theirs, ours in intervals.items():
        conversion.put(ours, math.ceil(config.whole(theirs) / repeats), theirs)


def _optimizer(conversion: Conversion) -> None:
    config, name = conversion.config, conversion.config.text("optimizer").lower()
    if name not in ("adam", "adamw", "sgd"):
        conversion.refuse("optimizer", f"there is no {name}; there are adamw, adam and sgd")
    conversion.put("optimizer.name", name, "optimizer")
    for other in set(Section(conversion).keys_of("optimizer_config")) - {name}:
        conversion.ignore(f"optimizer_config.{other}", f"the optimizer is {name}")
    for option in ("betas", "eps", "bias_correction", "weight_decay", "momentum"):
        if (value := config.raw(key := f"optimizer_config.{name}.{option}")) is not None:
            conversion.put(f"optimizer.{option}", value, key)
    conversion.put("optimizer.clip", 0)


def _schedule(conversion: Conversion) -> None:
    config, key = conversion.config, "lr_schedule.arguments"
    name, warmup = config.text("lr_schedule.name"), config.whole("lr_schedule.warmup")
    conversion.put("optimizer.schedule", SCHEDULES.get(name, "constant"), "lr_schedule.name")
    conversion.put("optimizer.warmup_steps", warmup, "lr_schedule.warmup")
    match name, list(map(config.number, config.children.get(key, ()))):
        case "", []:
            return conversion.put("optimizer.lr", config.number("learning_rate"), "learning_rate")
        case "linear_schedule", [peak, end, steps] if peak > 0:
            pass
        case "cosine_decay", [peak, steps, *rest] if peak > 0:
            end = rest[0] if rest else 0
        case _ if name in ("", *SCHEDULES):
            raise config.error("lr_schedule", "needs a name and its arguments, the rate first")
        case _:
            reason = f"there is no {name}; there are {', '.join(SCHEDULES)}"
            return conversion.refuse("lr_schedule", reason)
    conversion.put("optimizer.lr", peak, key)
    arguments.put_min_lr_ratio(conversion, end / peak, key)
    if conversion.value("training.max_steps") - warmup != steps:
        conversion.change(key, f"the decay ends with the run, and not after {steps:,.0f} steps")
    return None


TOOL = Tool(
    "mlx-lm",
    Table.read("mlx_lm"),
    rules=(
        lambda conversion: models.put_model(conversion, "model"),
        _data,
        _adapter,
        models.put_no_load_balancing,
        _steps,
        _optimizer,
        _schedule,
        arguments.put_trackers,
        lambda conversion: arguments.put_output(conversion, "adapter_path"),
    ),
)
