"""The rules for transformers' TrainingArguments, on which TRL, Axolotl and LLaMA-Factory build."""

import math
import os
import re
from pathlib import Path

from entrenar.importers.config import ForeignConfig
from entrenar.importers.conversion import Conversion
from entrenar.tasks import TASKS

SCHEDULES = {
    **{name: name for name in ("linear", "cosine", "constant")},
    "constant_with_warmup": "constant",
    "cosine_with_min_lr": "cosine",
}
ADAMW = r"(paged_)?adamw(_(torch|hf|bnb|apex|npu|fused|xla|anyprecision|\d+bit|fp8))*"
PER_MICRO_BATCH = {"kto": "KTO's reference point", "orpo": "the mean of ORPO's SFT term"}
TRACKERS = ("tensorboard", "wandb", "mlflow")
ENDLESS_PATIENCE = 1_000_000
LOSES_ITS_END = "a longer row loses its end, and is not continued as a .txt file is"
ONCE_AN_EPOCH = "it is done once an epoch; a number of steps can be set instead"


def put_batch(conversion: Conversion, *factors: str) -> None:
    """Set the batch to the product of those keys: a micro-batch, its repeats, and any GPUs."""
    config = conversion.config
    size = math.prod(config.whole(key) for key in factors if config.raw(key) is not None)
    conversion.put("training.batch_size", size, *factors, why="a whole step, over all GPUs")
    if conversion.task in PER_MICRO_BATCH and size > config.whole(factors[0]):
        term = PER_MICRO_BATCH[conversion.task]
        conversion.change(factors[0], f"{term} is taken over the step, and not each micro-batch")


def put_packing(conversion: Conversion, *keys: str) -> None:
    """Count the batch in packed sequences, as the tool does where it packs."""
    if conversion.task == "sft":
        conversion.put("training.batch_unit", "packed", *keys, why="of data.max_length tokens")
        reason = "a step has as many rows as fill its sequences on average, and none sees another"
        conversion.change(keys[0], reason)


def put_max_length(conversion: Conversion, key: str, overlong: str, *overlong_keys: str) -> None:
    """Limit a row's tokens, to the model's context at most."""
    length, model = conversion.config.whole(key), conversion.model
    if model and length > (context := model.max_position_embeddings):
        conversion.change(key, f"it is cut to the model's context of {context:,} tokens")
        length = context
    conversion.put("data.max_length", length, key)
    if overlong == "truncate" and conversion.task == "reward":
        conversion.change(key, "a longer pair is dropped, and not truncated")
        overlong = "drop"
    conversion.put("data.overlong", overlong, *overlong_keys)
    if overlong == "truncate" and TASKS[conversion.task]().trains_given_tokens:
        conversion.put("data.drop_fully_masked", True, why="if truncation leaves no answer")


def put_duration(conversion: Conversion, key: str = "num_train_epochs") -> None:
    steps, epochs = conversion.config.whole("max_steps"), conversion.config.number(key)
    if steps > 0:
        conversion.put("training.max_steps", steps, "max_steps")
    else:
        conversion.put("training.epochs", int(epochs) if epochs.is_integer() else epochs, key)


def put_optimizer(conversion: Conversion, key: str = "optim") -> None:
    config, name = conversion.config, conversion.config.text(key).lower()
    if name == "sgd":
        conversion.put("optimizer.name", name, key)
    elif re.fullmatch(ADAMW, name):
        betas = ("adam_beta1", "adam_beta2")
        conversion.put("optimizer.name", "adamw", key)
        conversion.put("optimizer.betas", list(map(config.number, betas)), *betas)
        conversion.put("optimizer.eps", config.number("adam_epsilon"), "adam_epsilon")
        if re.search("[48]bit|fp8", name):
            conversion.change(key, "AdamW's moments are kept in fp32")
    else:
        conversion.refuse(key, f"there is no {name}; there are adamw, adam and sgd")


def put_schedule(conversion: Conversion, key: str) -> None:
    config, name = conversion.config, conversion.config.text(key).lower()
    if name not in SCHEDULES:
        conversion.refuse(key, f"there is no {name}; there are {', '.join(SCHEDULES)}")
    conversion.put("optimizer.schedule", SCHEDULES.get(name), key)
    if name == "cosine_with_min_lr":
        keys = "lr_scheduler_kwargs.min_lr_rate", "lr_scheduler_kwargs.min_lr"
        ratio, lowest = map(config.number, keys)
        put_min_lr_ratio(conversion, ratio or lowest / (config.number("learning_rate") or 1), *keys)
    if name == "constant":
        conversion.put("optimizer.warmup_steps", 0, why="transformers' constant schedule has none")


def put_usual_schedule(conversion: Conversion) -> None:
    """Translate the schedule and its warm-up, as transformers reads them."""
    config = conversion.config
    put_schedule(conversion, "lr_scheduler_type")
    key = "warmup_steps" if config.number("warmup_steps") else "warmup_ratio"
    if config.text("lr_scheduler_type").lower() != "constant":
        put_warmup(conversion, config.number(key), key)


def put_warmup(conversion: Conversion, warmup: float, key: str) -> None:
    """Set a warm-up of that many steps or, below 1, of that share of the run."""
    if key == "warmup_ratio" and conversion.config.number(key) >= 1:
        raise conversion.config.error(key, "should be below 1")
    if 0 < warmup < 1:
        conversion.put("optimizer.warmup_ratio", warmup, key)
    else:
        conversion.put("optimizer.warmup_steps", int(warmup), key)


def put_min_lr_ratio(conversion: Conversion, ratio: float, *keys: str) -> None:
    if ratio == 1:
        keys = (*conversion.origins.get("optimizer.schedule", ()), *keys)
        conversion.put("optimizer.schedule", "constant", *keys)
    elif ratio:
        conversion.put("optimizer.min_lr_ratio", float(f"{ratio:.12g}"), *keys)


def evaluation_key(config: ForeignConfig) -> str:
    """Return the key of the evaluation strategy, which older configurations spell otherwise."""
    return "evaluation_strategy" if config.is_given("evaluation_strategy") else "eval_strategy"


def put_intervals(conversion: Conversion, patience_key: str = "") -> None:
    """Say when to save and to evaluate, and whether the best weights are kept."""
    config, keys = conversion.config, (patience_key, "load_best_model_at_end")
    _put_interval(conversion, "training.save_every", "save_steps", "save_strategy")
    if conversion.value("data.val"):
        strategy, steps = evaluation_key(config), "eval_steps"
        if config.raw(strategy) == "steps" and not config.is_given(steps):
            steps = "logging_steps"  # as in transformers
        _put_interval(conversion, "training.eval_every", steps, strategy)
    patience, keeps_best = config.whole(keys[0]), config.flag(keys[1])
    if conversion.value("training.eval_every") and (patience or keeps_best):
        why = "" if patience else "it never stops early, but keeps the best weights"
        conversion.put("training.patience", patience or ENDLESS_PATIENCE, *keys, why=why)
        if config.text("metric_for_best_model").removeprefix("eval_") != "loss":
            reason = "the best weights are those with the lowest loss; see training.best_metric"
            conversion.change("metric_for_best_model", reason)


def _put_interval(conversion: Conversion, ours: str, *keys: str) -> None:
    config, total = conversion.config, conversion.value("training.max_steps")
    steps, strategy = config.number(keys[0]), config.raw(keys[1])
    if strategy == "epoch":
        conversion.put(ours, "epoch", keys[1])
    elif strategy in ("no", False):
        conversion.ignore(keys[1], "it changes no weight; a run always ends by saving and scoring")
    elif steps >= 1 or (steps > 0 and total):
        conversion.put(ours, int(steps) if steps >= 1 else math.ceil(steps * total), *keys)
    elif steps > 0:  # a share of a run whose length the data decides
        conversion.put(ours, "epoch", *keys)
        conversion.change(keys[0], ONCE_AN_EPOCH)


def put_precision(conversion: Conversion, *bf16_keys: str) -> None:
    """Choose the type to compute in. Where the tool chooses by itself, so does the recipe."""
    config = conversion.config
    if config.flag("fp16"):
        conversion.put("precision", "fp16", "fp16")
    elif on := [key for key in bf16_keys if config.raw(key) != "auto" and config.flag(key)]:
        conversion.put("precision", "bf16", *on)
    elif config.raw(bf16_keys[0]) == "auto":
        conversion.ignore(bf16_keys[0], "it is what precision: auto does")
    else:
        conversion.put("precision", "fp32", *bf16_keys, "fp16")


def put_trackers(conversion: Conversion, key: str = "report_to") -> None:
    names = [name.lower() for name in conversion.config.names(key)]
    if known := [name for name in TRACKERS if name in names]:
        conversion.put("log", known, key)
    if others := [name for name in names if name not in (*known, "none")]:
        conversion.change(key, f"log has {', '.join(TRACKERS)}, but no {', '.join(others)}")
    elif not known:
        conversion.ignore(key, "it names no tracker")


def put_output(conversion: Conversion, key: str = "output_dir") -> None:
    if folder := conversion.config.text(key):
        path = Path(os.path.abspath(os.path.expanduser(folder)))
        conversion.put("output", conversion.draft.relative(path), key)
