"""The configurations of TRL's commands and scripts, such as `trl sft --config`."""

import re

from engine.data.values import Fields
from engine.errors import InputError
from entrenar.importers import models, sources
from entrenar.importers import training_arguments as arguments
from entrenar.importers.conversion import Conversion, Section, Tool
from entrenar.importers.sources import Arguments, Source
from entrenar.importers.table import Table

# A configuration does not name its command. These keys tell it, and else the rows' fields do.
TASK_KEYS = {
    "distill": "teacher_model_name_or_path",
    "grpo": "reward_funcs reward_model_name_or_path num_generations",
    "simpo": "simpo_gamma",
    "kto": "desirable_weight undesirable_weight",
    "reward": "center_rewards_coefficient",
    "sft": "packing dataset_text_field completion_only_loss assistant_only_loss",
}
TASK_VALUES = {("lora_task_type", "SEQ_CLS"): "reward", ("loss_type", "simpo"): "simpo"}
PROMPT, COMPLETION = {"prompt", "answer"}, {"prompt", "completion"}
PAIR = {"prompt", "chosen", "rejected"}
TASK_FIELDS = {"dpo": {"chosen", "rejected"}, "kto": {*COMPLETION, "label"}}
FIELDS_READ = {  # by each trainer but SFT's
    **dict.fromkeys(("dpo", "orpo", "simpo"), PAIR),
    **dict.fromkeys(("grpo", "distill"), PROMPT),
    "reward": {*PAIR, "margin"},
    "kto": TASK_FIELDS["kto"],
}
TOKEN_FIELDS = ("input_ids", "labels", "attention_mask", "assistant_masks")
# The accelerate configurations that TRL ships for several GPUs, which are all for eight.
EIGHT_GPUS = ("multi_gpu", "zero1", "zero2", "zero3", "fsdp1", "fsdp2")
TRAINS_ANSWERS = ("sft", "dpo", "orpo", "simpo", "kto")
NF4_KEYS = ("bnb_4bit_quant_type", "use_bnb_nested_quant")
OTHER_TASK = "`init --template` names another"
NO_CPO = "simpo has no SFT term here, and its default weight is 1; 0 is SimPO as published"


def _data_and_task(conversion: Conversion) -> None:
    key, train, val = _sources(conversion)
    try:
        row = sources.read_fields(conversion, train[0]) if train else {}
    except InputError as error:
        row, problem = {}, f"its rows decide TRL's loss mask, and cannot be read ({error.message})"
        conversion.change(key, f"{problem}; check task, data.train_on and data.chat_template")
    row = {name: x for name, x in row.items() if name not in train[0].get("columns", ())}
    _task(conversion, row)
    is_chat, has_completion = sources.has_conversations(row), row.keys() >= COMPLETION
    if row and not is_chat and (has_completion or conversion.task != "sft"):
        conversion.put("data.chat_template", False, why="TRL puts no template around strings")
    else:
        _template(conversion)
    for source in (*train, *val):
        kept = FIELDS_READ.get(conversion.task) or _read_for_sft(conversion, source, row)
        if "format" not in source:
            fields = sources.fields_of(conversion, source)
            sources.hide_others(source, fields, {*kept, "tools", "chat_template_kwargs"})
    if is_chat and conversion.value("data.train_on") != "all" and conversion.task in TRAINS_ANSWERS:
        conversion.change(key, "whitespace after an answer's end-of-turn token is not trained")
    sources.put_data(conversion, train=(key, train), val=("dataset_test_split", val))
    if key == "datasets":
        sources.put_validation_share(conversion, "test_split_size")


def _sources(conversion: Conversion) -> tuple[str, list[Source], list[Source]]:
    """Return the key that names the data, and the sources to train and to evaluate on."""
    config, top = conversion.config, Section(conversion)
    if entries := config.sections("datasets"):
        conversion.ignore("dataset_name", "TRL reads datasets instead")
        return "datasets", [x for key in entries for x in _mixed(Section(conversion, key))], []
    names = Arguments("dataset_name", "dataset_config", "", "")
    train, val = sources.sources_of(top, names, top.text("dataset_train_split")), []
    if config.text(arguments.evaluation_key(config)) not in ("", "no"):
        val = sources.sources_of(top, names, top.text("dataset_test_split"))
    return names.path, train, val


def _mixed(entry: Section) -> list[Source]:
    """Return the sources of an entry of `datasets`, whose `columns` are those to keep."""
    found = sources.sources_of(entry, Arguments(), entry.text("split") or "train")
    for source in found if (kept := entry.names("columns")) else ():
        if not (fields := sources.fields_of(entry.conversion, source)):
            entry.change("columns", "the rows cannot be read, so no other field is hidden")
        sources.hide_others(source, fields, kept)
    return found


def _task(conversion: Conversion, row: Fields) -> None:
    config, defaults = conversion.config, conversion.tool.table.task_defaults
    told = [
        (x, task) for task, keys in TASK_KEYS.items() for x in keys.split() if config.is_given(x)
    ]
    told += [(x, task) for (x, value), task in TASK_VALUES.items() if value in config.names(x)]
    guesses = [task for task, fields in TASK_FIELDS.items() if row.keys() >= fields]
    if conversion.asked_task:
        task, why = conversion.asked_task, "as it was asked for"
    elif told:
        task, why = told[0][1], f"a guess from {told[0][0]}; {OTHER_TASK}"
    else:
        task = [*guesses, "dpo" if config.is_given("beta") else "sft"][0]
        why = f"a guess from the keys and the rows; {OTHER_TASK}"
    if task not in defaults:
        raise InputError(f"‹template› should be one of TRL's tasks: {', '.join(defaults)}")
    conversion.put("task.name", task, why=why)
    config.defaults |= defaults[task]


def _template(conversion: Conversion) -> None:
    config, key = conversion.config, "chat_template_path"
    if (name := config.text(key)).endswith((".jinja", ".j2")):
        conversion.put("data.chat_template", conversion.draft.relative(config.find(name)), key)
    elif name:
        conversion.put("data.chat_template", {"from": models.model_name(conversion, name)}, key)


def _read_for_sft(conversion: Conversion, source: Source, row: Fields) -> set[str]:
    """Choose the format and the loss mask as SFTTrainer does, and return the fields it reads."""
    config, keys = conversion.config, ("completion_only_loss", "assistant_only_loss")
    has_completion = row.keys() >= COMPLETION if row else config.is_given(keys[0])
    config.defaults[keys[0]] = has_completion
    if "input_ids" in row:
        conversion.carried.add(keys[0])
        return {*TOKEN_FIELDS, *["completion_mask"] * config.flag(keys[0])}
    is_text = not sources.has_conversations(row) if row else config.is_given("dataset_text_field")
    if is_text and not has_completion:
        field = Section(conversion).text("dataset_text_field")
        source |= {"format": "text", "columns": {"text": field} if field != "text" else {}}
        return {field}
    is_masked = (has_completion and config.flag(keys[0])) or config.flag(keys[1])
    conversion.put("data.train_on", "assistant" if is_masked else "all", *keys)
    return COMPLETION if has_completion else {"messages", "conversations"}


def _adapter(conversion: Conversion) -> None:
    config, keys = conversion.config, ("lora_target_modules", "lora_target_parameters")
    bits = 4 if config.flag("load_in_4bit") else 8 * config.flag("load_in_8bit")
    models.put_quantization(conversion, bits, f"load_in_{bits}bit", *NF4_KEYS)
    if config.flag("use_peft"):
        targets = [name for key in keys for name in models.peft_names(config, key)]
        models.put_targets(conversion, targets, *keys, "use_peft")
    else:
        conversion.put("lora", False, "use_peft", why="without use_peft, every weight is trained")
    models.put_dropout(conversion, "lora_dropout", config.flag("disable_dropout"))
    conversion.carried.add("disable_dropout")
    models.check_special_token(conversion, "eos_token", "eos_token")


def _batch(conversion: Conversion) -> None:
    config, is_sampled = conversion.config, conversion.task in ("grpo", "distill")
    factors = ("per_device_train_batch_size", "gradient_accumulation_steps", "num_processes")
    if config.text("accelerate_config") in EIGHT_GPUS:
        config.defaults["num_processes"] = 8
        gpus = config.whole("num_processes")
        conversion.change(
            "accelerate_config", f"the batch is that of {gpus} GPUs; see `train --ranks`"
        )
    arguments.put_batch(conversion, *factors)
    if config.flag("packing"):
        arguments.put_packing(conversion, "packing", "packing_strategy")
        if config.text("packing_strategy") not in ("", "bfd"):
            conversion.change("packing_strategy", arguments.LOSES_ITS_END)
    key = "max_seq_length" if config.is_given("max_seq_length") else "max_length"  # once its name
    if key in config.values and not config.is_given(key):  # null is no limit
        conversion.change(key, "a row of more than data.max_length tokens is an error")
    elif config.is_given(key) or not is_sampled:
        overlong = "drop" if conversion.task == "reward" else "truncate"
        arguments.put_max_length(conversion, key, overlong)


def _order(conversion: Conversion) -> None:
    config, keys = conversion.config, ("train_sampling_strategy", "shuffle_dataset")
    is_in_order = config.text(keys[0]) == "sequential" or conversion.task in ("grpo", "distill")
    is_shuffled_once = config.flag(keys[1]) or conversion.task == "kto"
    conversion.put("data.shuffle", is_shuffled_once or not is_in_order, *keys)
    if config.text(keys[0]) not in ("random", "sequential"):
        conversion.change(keys[0], "rows are drawn at random, as nothing is padded")


def _objective(conversion: Conversion) -> None:
    config, task = conversion.config, conversion.task
    usual = (config.defaults.get("loss_type"), "chunked_nll")  # which is nll in less memory
    if others := [name for name in config.names("loss_type") if name not in usual]:
        conversion.refuse("loss_type", f"{task} has no loss {others[0]} here")
    conversion.ignore("loss_type", f"it is the loss of {task} here")
    conversion.carried.add("cpo_alpha")
    if config.number("cpo_alpha"):
        conversion.refuse("cpo_alpha", NO_CPO)
    if task == "grpo":
        put_grpo(Section(conversion))
    if task == "distill":
        keys = "teacher_model_name_or_path", "teacher_model_revision"
        path = models.model_name(conversion, config.required(keys[0]))
        revision = config.text(keys[1])
        teacher = {"path": path, "revision": revision} if revision else path
        conversion.put("task.teacher", teacher, *keys)


def put_grpo(section: Section) -> None:
    """Set GRPO's rewards, and count the batch in prompts where TRL counts their answers."""
    conversion, config = section.conversion, section.conversion.config
    answers, group = conversion.value("training.batch_size"), section.whole("num_generations")
    prompts, rest = divmod(answers, max(group, 1))
    if rest:
        section.change("num_generations", f"a step's {answers} answers are rounded to whole groups")
    factors, why = conversion.origins["training.batch_size"], f"prompts, of {group} answers each"
    conversion.put("training.batch_size", max(prompts, 1), *factors, why=why)
    if config.raw(section.key("scale_rewards")) is True:
        conversion.ignore(section.key("scale_rewards"), "it is the default")
    names = [models.model_name(conversion, x) for x in section.names("reward_model_name_or_path")]
    names += [_reward(section, name) for name in section.names("reward_funcs")]
    keys = list(map(section.key, ("reward_model_name_or_path", "reward_funcs", "reward_weights")))
    weights = list(map(config.number, config.children.get(keys[2], ())))
    if not names or len(weights) not in (0, len(names)):
        raise config.error(keys[1], "should name the rewards, and one for each weight")
    weighted = [{"name": name, "weight": x} for name, x in zip(names, weights, strict=False)]
    conversion.put("task.rewards", weighted or names, *keys)


def _reward(section: Section, name: str) -> str:
    """Return a reward model's name, or `module.function` as file.py:function."""
    conversion, (module, _, function) = section.conversion, name.rpartition(".")
    if "/" in name:
        return models.model_name(conversion, name)
    file = conversion.config.find(module.replace(".", "/") + ".py")
    if module in ("", "trl.rewards"):
        output, files = conversion.draft.output, conversion.draft.files
        file = output.with_name(f"{output.stem}_rewards.py")
        files[file] = files.get(file, "") + f"from trl.rewards import {function}\n"
        section.change("reward_funcs", f"{file.name} imports TRL's own, so TRL must be installed")
        if not re.fullmatch(r"\w+_reward", function):
            section.refuse("reward_funcs", f"{name} is no reward function; name module.function")
    return f"{conversion.draft.relative(file)}:{function}"


TOOL = Tool(
    "TRL",
    Table.read("training_arguments", "trl"),
    rules=(
        lambda conversion: models.put_model(conversion, "model_name_or_path", "model_revision"),
        _data_and_task,
        _adapter,
        _batch,
        _order,
        _objective,
        arguments.put_duration,
        arguments.put_optimizer,
        arguments.put_usual_schedule,
        arguments.put_intervals,
        lambda conversion: arguments.put_precision(conversion, "bf16"),
        arguments.put_trackers,
        arguments.put_output,
    ),
)
