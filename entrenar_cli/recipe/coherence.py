"""Whether a recipe's keys make sense together."""

from collections.abc import Iterator
from pathlib import Path

from entrenar_cli.choices import UNCALIBRATED
from entrenar_cli.recipe.origins import Origins
from entrenar_cli.recipe.schema import RUN_METRICS, Recipe
from entrenar_cli.recipe.task import STEP_METRICS

FRACTIONS = ("exact_match", "accuracy", "macro_f1", "reward_accuracy")


def require_coherent(recipe: Recipe, origins: Origins) -> None:
    for check in (_check_task, _refuse_idle_keys, _check_exports, _check_gates):
        check(recipe, origins)
    if len(set(recipe.log)) < len(recipe.log):
        raise origins.error("log", "log lists a tracker twice")


def _check_task(recipe: Recipe, origins: Origins) -> None:
    task, data = recipe.task, recipe.data
    if task.name in ("dpo", "orpo", "simpo"):
        if not task.beta:
            raise origins.error(
                "task.beta", "task.beta must be above 0, or no preference is learnt"
            )
        if data.train_on == "all":
            raise origins.error(
                "data.train_on", f"{task.name} compares answers, so data.train_on cannot be all"
            )
    if task.name == "grpo" and data.overlong == "truncate":
        raise origins.error("data.overlong", "a truncated prompt cannot be answered; use drop")
    if task.name == "grpo" and not any(reward.weight for reward in task.rewards):
        raise origins.error("task.rewards", "every reward has a weight of 0")
    if recipe.best_metric not in task.kind.metrics:
        message = f"training.best_metric should be one of {', '.join(task.kind.metrics)}"
        raise origins.error("training.best_metric", f"{message}, for {task.name}")


def _idle_in_task(recipe: Recipe) -> Iterator[str]:
    task = recipe.task
    yield from (f"task.{name}" for name in sorted(task.unused_keys))
    if task.has_head or task.name == "grpo":
        yield "data.train_on"
    if task.has_head:
        yield from (
            f"data.{x}" for x in ("system", "chat_template", "chat_template_kwargs", "date")
        )
        yield from (f"{key}.system" for key in recipe.data.all_sources())
        yield from (f"eval.{name}" for name, _ in recipe.eval)


def _refuse_idle_keys(recipe: Recipe, origins: Origins) -> None:
    """A key that could not take effect is a mistake, unless it only restates its default."""
    optimizer, model, precision = recipe.optimizer, recipe.model, recipe.precision
    idle = [(key, f"with the task {recipe.task.name}") for key in _idle_in_task(recipe)]
    idle += [
        (f"optimizer.{name}", f"with {optimizer.name}") for name in sorted(optimizer.unused_keys)
    ]
    unscaled = "without dynamic" if precision.compute == "fp16" else "without compute: fp16"
    idle += [(f"precision.{name}", unscaled) for name in sorted(precision.unused_keys)]
    if recipe.data.val is None:
        keys = ("training.eval_every", "training.patience", *(f"eval.{x}" for x, _ in recipe.eval))
        used = "eval.extract" if recipe.task.rewards_exact_match else None
        idle += [(key, "without data.val") for key in keys if key != used]
    if not isinstance(recipe.data.val, float):
        idle.append(("data.split_by", "unless data.val is a fraction"))
    if recipe.training.eval_every is None:
        idle.append(("training.patience", "without training.eval_every"))
    if recipe.training.patience is None:
        idle.append(("training.best_metric", "without training.patience"))
    if Path(model.path).is_absolute():
        idle.append(("model.revision", "on a model in a folder"))
    sources = recipe.data.all_sources()
    for key, source in sources.items():
        idle += [
            (f"{key}.{x}", "without hub") for x in ("subset", "split", "revision") if source.path
        ]
        idle += [(f"{key}.encoding", "on Parquet")] * str(source.path).endswith(".parquet")
        idle += [(f"{key}.repeat", "on validation data")] * key.startswith("data.val")
        if source.hub and source.split is None and key.startswith("data.val"):
            raise origins.error(key, f"{key} needs a split, such as validation or test")
    if all(source.system for source in sources.values()):
        idle.append(("data.system", "where every source has its own"))
    if all(source.encoding for source in sources.values()):
        idle.append(("data.encoding", "where every source has its own"))
    if recipe.lora is False and model.quantize == "nf4":
        raise origins.error("model.quantize", "weights in NF4 cannot be trained; nf4 needs lora")
    for key, reason in idle:
        parent, _, name = key.rpartition(".")
        section = sources.get(parent) or getattr(recipe, parent)
        if getattr(section, name) != type(section).model_fields[name].get_default(
            call_default_factory=True
        ):
            raise origins.error(key, f"{key} has no effect {reason}")


def _check_exports(recipe: Recipe, origins: Origins) -> None:
    for number, export in enumerate(recipe.export):
        key = f"export.{number}"
        if export.type in [earlier.type for earlier in recipe.export[:number]]:
            raise origins.error(key, f"export lists {export.type} twice")
        if export.calibrate and export.type in ("merged", *UNCALIBRATED):
            raise origins.error(f"{key}.calibrate", f"calibrate has no effect on {export.type}")
        if export.max_kl is not None and export.type == "merged":
            raise origins.error(f"{key}.max_kl", "max_kl has no effect on merged")
        if export.max_kl is not None and (recipe.task.has_head or recipe.task.name == "grpo"):
            problem = (
                f"max_kl is measured on trained tokens, and {recipe.task.name}'s rows have none"
            )
            raise origins.error(f"{key}.max_kl", problem)
        if export.max_kl is not None and recipe.data.val is None:
            raise origins.error(f"{key}.max_kl", "max_kl needs data.val to be measured on")


def _check_gates(recipe: Recipe, origins: Origins) -> None:
    for metric, bounds in recipe.gates.items():
        key = f"gates.{metric}"
        if metric not in (metrics := (*RUN_METRICS, *recipe.task.kind.metrics)):
            problem = f"should be a metric that this task has ({', '.join(metrics)})"
            raise origins.error(key, f"{key} {problem}")
        if metric not in (*RUN_METRICS, *STEP_METRICS) and recipe.data.val is None:
            raise origins.error(key, f"{key} needs data.val to be measured on")
        if metric in FRACTIONS and max(bounds.min or 0, bounds.max or 0) > 1:
            raise origins.error(key, f"{key} is a fraction, from 0 to 1")
