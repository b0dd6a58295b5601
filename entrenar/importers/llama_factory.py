"""The configurations of `llamafactory-cli train`."""

from entrenar.importers import llama_factory_data, models, sources, templates
from entrenar.importers import training_arguments as arguments
from entrenar.importers.conversion import Conversion, Section, Tool
from entrenar.importers.table import Table
from entrenar.importers.templates import ChatFormat

STAGES = {"pt": "sft", "sft": "sft", "rm": "reward", "dpo": "dpo", "kto": "kto"}
FORMATS = {
    "llama3": templates.LLAMA_3,
    "default": ChatFormat(
        "System: {content}{eos}\n", "Human: {content}{eos}\n", "Assistant:{content}{eos}\n"
    ),
}
TRAINS_NOTHING = "this configuration trains nothing; see `entrenar chat`, `eval` and `merge`"


def _task(conversion: Conversion) -> None:
    config = conversion.config
    if (stage := config.text("stage")) not in STAGES:
        conversion.refuse("stage", f"there is no {stage}; there are {', '.join(STAGES)}, and GRPO")
    conversion.put("task.name", STAGES.get(stage, "sft"), "stage")
    put_preference_loss(conversion)
    if not config.is_given("dataset"):
        conversion.refuse("dataset", TRAINS_NOTHING)
    elif not config.flag("do_train"):
        conversion.refuse("do_train", TRAINS_NOTHING)
    conversion.carried.add("do_train")


def put_preference_loss(conversion: Conversion) -> None:
    """Replace the task dpo by the one that `pref_loss` names."""
    loss, keys = conversion.config.text("pref_loss"), conversion.origins["task.name"]
    if conversion.task != "dpo":
        return
    if loss not in ("sigmoid", "orpo", "simpo"):
        conversion.refuse("pref_loss", f"there is no {loss}; there are sigmoid, orpo and simpo")
    elif loss != "sigmoid":
        conversion.put("task.name", loss, *keys, "pref_loss")
    if loss == "orpo":
        conversion.change("pref_loss", "ORPO's SFT term covers the prompt too, as TRL's does")


def _data(conversion: Conversion) -> None:
    roles = {"train": "dataset", "val": "eval_dataset"}
    found = {role: (x, llama_factory_data.sources_of(conversion, x)) for role, x in roles.items()}
    sources.put_data(conversion, **found)
    sources.put_validation_share(conversion, "val_size")


def _template(conversion: Conversion) -> None:
    config = conversion.config
    if config.text("stage") == "pt":
        if config.is_given("template"):
            conversion.change("template", "a text ends in the tokenizer's own EOS")
        return
    for key, turns in (("mask_history", "last"), ("train_on_prompt", "all")):
        if config.flag(key) and conversion.task == "sft":
            conversion.put("data.train_on", turns, key)
    if (template := config.text("template")) == "empty":
        conversion.put("data.chat_template", False, "template")
        conversion.change("template", "a row gets the tokenizer's BOS, and ends in a trained EOS")
    elif template:
        has_tools = any(key.endswith(".columns.tools") for key in config.values)
        templates.put_named(conversion, template, "template", {} if has_tools else FORMATS)
    if not config.flag("enable_thinking"):
        conversion.put("data.chat_template_kwargs", {"enable_thinking": False}, "enable_thinking")
    conversion.put("data.system", config.text("default_system") or None, "default_system")


def _adapter(conversion: Conversion) -> None:
    config, kind = conversion.config, conversion.config.text("finetuning_type")
    bits, earlier = config.whole("quantization_bit"), config.names("adapter_name_or_path")
    keys = "quantization_bit", "quantization_type", "double_quantization"
    models.put_quantization(conversion, bits, *keys)
    if kind == "full":
        conversion.put("lora", False, "finetuning_type")
    elif kind != "lora":
        conversion.refuse("finetuning_type", f"there is no {kind}; {models.ONLY_LORA_OR_FULL}")
    elif earlier[1:] or (earlier and config.flag("create_new_adapter")):
        reason = "one adapter can be continued; `entrenar merge` folds others into the base"
        conversion.refuse("adapter_name_or_path", reason)
    elif earlier:
        path = models.model_name(conversion, earlier[0])
        conversion.put("lora.init_from", path, "finetuning_type", "adapter_name_or_path")
    else:
        put_targets(conversion, "lora_target", "finetuning_type")
        saved = Section(conversion).names("additional_target")
        conversion.put("lora.modules_to_save", saved, "additional_target")
    models.put_dropout(conversion, "lora_dropout", config.text("stage") in ("dpo", "kto"))
    models.put_new_tokens(conversion, "add_tokens", "add_special_tokens")


def put_targets(conversion: Conversion, *keys: str) -> None:
    names = conversion.config.names(keys[0])
    models.put_targets(conversion, ["all-linear" if x == "all" else x for x in names], *keys)


def _batch(conversion: Conversion) -> None:
    config, is_text = conversion.config, conversion.config.text("stage") == "pt"
    factors = ("per_device_train_batch_size", "gradient_accumulation_steps", "ray_num_workers")
    arguments.put_batch(conversion, *factors)
    config.defaults["packing"] = is_text
    if keys := list(filter(config.flag, ("packing", "neat_packing"))):
        arguments.put_packing(conversion, *keys)
    arguments.put_max_length(conversion, "cutoff_len", "truncate")
    if conversion.task != "reward":
        reason = (
            "a longer row loses its end, or is dropped, where LLaMA-Factory cuts its prompt too"
        )
        conversion.change("cutoff_len", arguments.LOSES_ITS_END if is_text else reason)
    conversion.put("data.shuffle", not config.flag("disable_shuffling"), "disable_shuffling")


TOOL = Tool(
    "LLaMA-Factory",
    Table.read("training_arguments", "llama_factory"),
    rules=(
        lambda conversion: models.put_model(conversion, "model_name_or_path", "model_revision"),
        _task,
        _data,
        _template,
        _adapter,
        models.put_no_load_balancing,
        _batch,
        arguments.put_duration,
        arguments.put_optimizer,
        arguments.put_usual_schedule,
        lambda conversion: arguments.put_intervals(conversion, "early_stopping_steps"),
        lambda conversion: arguments.put_precision(conversion, "bf16", "pure_bf16"),
        arguments.put_trackers,
        arguments.put_output,
    ),
)
