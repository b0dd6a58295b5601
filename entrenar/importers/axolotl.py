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
LONGEST_USUAL_WARMUP, LOWEST_RATE = 100, "cosine_min_lr_ratio"
GPU_KEYS = ("dp_shard_size", "dp_replicate_size", "ray_num_workers")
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
    keys = (f"bnb_config_kwargs.bnb_4bit_{x}" for x in ("quant_type", "use_double_quant"))
    models.put_quantization(conversion, bits, f"load_in_{bits}bit", *keys)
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
        targets = ["all-linear", *(x for x in targets if not re.fullmatch(r"\w+_proj", x))]
        keys.insert(0, "lora_target_linear")
    if config.is_given(key := "peft_layers_to_transform"):
        conversion.put("lora.layers", list(map(config.whole, config.children[key] or [key])), key)
        targets = [x for x in targets if x != "embed_tokens"]  # PEFT finds it in none of them
    models.put_targets(conversion, targets, *keys, "adapter")


def _load_balancing(conversion: Conversion) -> None:
    if conversion.config.flag(key := "model_config.output_router_logits"):
        conversion.ignore(key, "a mixture of experts has its load balancing loss here anyway")
    else:
        models.put_no_load_balancing(conversion)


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
    arguments.put_batch(conversion, *factors, *GPU_KEYS)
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
    config = conversion.config
    arguments.put_schedule(conversion, "lr_scheduler")
    if (name := config.text("lr_scheduler")) == "cosine":
        arguments.put_min_lr_ratio(conversion, config.number(LOWEST_RATE), LOWEST_RATE)
    if name != "constant":
        _warmup(conversion)


def _warmup(conversion: Conversion) -> None:
    """Translate the warm-up. Axolotl rounds a ratio's steps down, and makes a single step two."""
    config, steps = conversion.config, conversion.value("training.max_steps")
    key = "warmup_steps" if config.is_given("warmup_steps") else "warmup_ratio"
    warmup, is_usual = config.number(key), not config.is_given(key)
    if key == "warmup_ratio" and warmup and steps:
        warmup = min(int(warmup * steps), LONGEST_USUAL_WARMUP if is_usual else steps)
        if not config.is_given("pretraining_dataset"):
            conversion.change(key, "it is of max_steps, even where num_epochs has fewer steps")
    elif is_usual:
        conversion.change(key, f"it is not capped at {LONGEST_USUAL_WARMUP} steps")
    arguments.put_warmup(conversion, 2 if warmup == 1 else warmup, key)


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
        _load_balancing,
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
