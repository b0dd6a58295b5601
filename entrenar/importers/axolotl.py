"""The configurations of `axolotl train`."""

import re

from entrenar.importers import axolotl_data, models, trl
from entrenar.importers import training_arguments as arguments
from entrenar.importers.conversion import Conversion, Section, Tool
from entrenar.importers.table import Table

RL_TASKS = ("dpo", "orpo", "simpo", "kto", "grpo")
BETA_KEYS = ("trl.beta", "rl_beta", "dpo_beta", "orpo_alpha")
OVERLONG = {"drop": "drop", "truncate": "truncate", "raise": "error"}
HARMLESS_PLUGINS = ("cut_cross_entropy", "liger", "kernels", "expert_parallel", "swanlab")
TEXT_WEIGHTS = r"\^?(model\\?\.)?(language_model|lm_head|embed_tokens)\W*"
USUAL_WARMUP_RATIO, LONGEST_USUAL_WARMUP = 0.03, 100
TRACKER_KEYS = {
    "tensorboard": ("use_tensorboard",),
    "wandb": ("use_wandb", "wandb_project"),
    "mlflow": ("use_mlflow", "mlflow_experiment_name"),
}


def _task(conversion: Conversion) -> None:
    config = conversion.config
    if (name := config.text("rl").lower()) and name not in RL_TASKS:
        conversion.refuse("rl", f"there is no {name}; there are {', '.join(RL_TASKS)}")
        name = RL_TASKS[0]
    task = name or ("reward" if config.flag("reward_model") else "sft")
    conversion.put("task.name", task, "rl", "reward_model")
    if name and (key := next(filter(config.is_given, BETA_KEYS), None)):
        conversion.put("task.beta", config.number(key), key)
    if name == "simpo" and config.raw("cpo_alpha") != 0:
        conversion.refuse("cpo_alpha", trl.NO_CPO)
    if config.whole("num_labels") > 1:
        conversion.refuse("num_labels", "a reward model has one output")
    prefixes = tuple(f"axolotl.integrations.{x}." for x in HARMLESS_PLUGINS)
    if others := [x for x in config.names("plugins") if not x.startswith(prefixes)]:
        conversion.refuse("plugins", f"{others[0]} may change the training, and is not run")
    conversion.ignore("plugins", "they only affect speed, or what is logged")


def _adapter(conversion: Conversion) -> None:
    config, kind = conversion.config, conversion.config.text("adapter").lower()
    bits = 4 if config.flag("load_in_4bit") or kind == "qlora" else 8 * config.flag("load_in_8bit")
    type_key = "bnb_config_kwargs.bnb_4bit_quant_type"
    models.put_quantization(conversion, bits, f"load_in_{bits}bit", type_key)
    if not kind:
        conversion.put("lora", False, "adapter", why="without an adapter, every weight is trained")
    elif kind not in ("lora", "qlora"):
        conversion.refuse("adapter", f"there is no {kind}; there are LoRA, QLoRA and DoRA")
    elif earlier := config.text("lora_model_dir"):
        path = models.model_name(conversion, earlier)
        conversion.put("lora.init_from", path, "adapter", "lora_model_dir")
    else:
        _targets(conversion)
    patterns = config.names(key := "unfrozen_parameters")
    if all(re.fullmatch(TEXT_WEIGHTS, x) for x in patterns) and "language_model" in str(patterns):
        trained = "the language model's adapter is" if kind else "the whole language model is"
        conversion.change(key, f"{trained} trained, and no other tower ever is")
    models.put_dropout(conversion, "lora_dropout", conversion.task not in ("sft", "grpo"))


def _targets(conversion: Conversion) -> None:
    config, keys = conversion.config, ["lora_target_modules", "lora_target_parameters"]
    targets = [name for key in keys for name in models.peft_names(config, key)]
    if config.flag("lora_target_linear"):
        targets = ["all-linear", *(x for x in targets if x in ("embed_tokens", "lm_head"))]
        keys.insert(0, "lora_target_linear")
    models.put_targets(conversion, targets, *keys, "adapter")
    if config.is_given(key := "peft_layers_to_transform"):
        conversion.put("lora.layers", list(map(config.whole, config.children[key] or [key])), key)


def _tokenizer(conversion: Conversion) -> None:
    config, keys = conversion.config, ("tokens", "special_tokens.additional_special_tokens")
    models.put_new_tokens(conversion, *(x for x in keys if isinstance(config.values.get(x), list)))
    for name in ("bos_token", "eos_token"):
        models.check_special_token(conversion, f"special_tokens.{name}", name)
    for key in ("tokenizer_config", "base_model_config"):
        if config.text(key) not in ("", config.text("base_model")):
            conversion.refuse(key, "a model's tokenizer and configuration are its own")


def _batch(conversion: Conversion) -> None:
    config, factors = conversion.config, ["micro_batch_size", "gradient_accumulation_steps"]
    if config.whole("batch_size") and not config.is_given(factors[1]):
        factors = ["batch_size"]
    arguments.put_batch(
        conversion, *factors, "dp_shard_size", "dp_replicate_size", "ray_num_workers"
    )
    if config.flag("sample_packing"):
        arguments.put_packing(conversion, "sample_packing")
    if conversion.task == "grpo":
        trl.put_grpo(Section(conversion, "trl"))
    if (strategy := config.text(key := "excess_length_strategy").lower()) not in OVERLONG:
        raise config.error(key, f"should be one of {', '.join(OVERLONG)}")
    overlong = conversion.value("data.overlong") or OVERLONG[strategy]
    arguments.put_max_length(conversion, "sequence_len", overlong, key)
    conversion.put("data.shuffle", not config.flag("curriculum_sampling"), "curriculum_sampling")


def _schedule(conversion: Conversion) -> None:
    """Translate the schedule. Axolotl rounds a warm-up down, and makes one of a single step two."""
    config, keys = conversion.config, ("warmup_steps", "warmup_ratio")
    is_usual = not any(map(config.is_given, keys))
    if is_usual:
        config.defaults["warmup_ratio"] = USUAL_WARMUP_RATIO
    arguments.put_schedule(conversion, "lr_scheduler")
    ratio, steps = (
        conversion.value("optimizer.warmup_ratio"),
        conversion.value("training.max_steps"),
    )
    warmup = conversion.value("optimizer.warmup_steps")
    if ratio and steps and not config.is_given("warmup_steps"):
        del conversion.draft.keys["optimizer.warmup_ratio"]
        warmup = min(int(ratio * steps), LONGEST_USUAL_WARMUP if is_usual else steps)
    elif ratio and is_usual:
        conversion.change("warmup_ratio", f"it is not capped at {LONGEST_USUAL_WARMUP} steps")
    if warmup == 1 or (ratio and warmup is not None):
        conversion.put("optimizer.warmup_steps", 2 if warmup == 1 else warmup, *keys)
    ratio = config.number(key := "cosine_min_lr_ratio")
    if config.text("lr_scheduler") == "cosine":
        arguments.put_min_lr_ratio(conversion, ratio, key)


def _intervals(conversion: Conversion) -> None:
    intervals = {"saves_per_epoch": "training.save_every"}
    if conversion.value("data.val"):
        intervals["evals_per_epoch"] = "training.eval_every"
    for theirs, ours in intervals.items():
        if count := conversion.config.number(theirs):
            conversion.put(ours, "epoch", theirs)
        if count not in (0, 1):
            conversion.change(theirs, arguments.ONCE_AN_EPOCH)
    arguments.put_intervals(conversion, "early_stopping_patience")


def _trackers(conversion: Conversion) -> None:
    is_set = conversion.config.is_set
    if keys := {key: name for name, keys in TRACKER_KEYS.items() for key in keys if is_set(key)}:
        conversion.put("log", list(dict.fromkeys(keys.values())), *keys)
    for key in (x for x in keys if not x.startswith("use_")):
        conversion.change(key, f"set {key.upper()} to it")


TOOL = Tool(
    "Axolotl",
    Table.read("training_arguments", "axolotl"),
    rules=(
        lambda conversion: models.put_model(conversion, "base_model", "revision_of_model"),
        _task,
        axolotl_data.put_data,
        _adapter,
        _tokenizer,
        _batch,
        lambda conversion: arguments.put_duration(conversion, "num_epochs"),
        lambda conversion: arguments.put_optimizer(conversion, "optimizer"),
        _schedule,
        _intervals,
        lambda conversion: arguments.put_precision(conversion, "bf16", "bfloat16"),
        _trackers,
        arguments.put_output,
    ),
)
