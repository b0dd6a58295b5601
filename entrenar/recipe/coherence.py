"""The checks that a recipe's keys make sense together."""

from pathlib import Path

from entrenar.choices import UNCALIBRATED
from entrenar.recipe.origins import Origins
from entrenar.recipe.schema import RUN_METRICS, Recipe

FRACTIONS = ("exact_match", "accuracy", "macro_f1", "reward_accuracy")


def require_coherent(recipe: Recipe, origins: Origins) -> None:
    for check in (_check_task, _refuse_idle_keys, _check_exports, _check_gates):
        check(recipe, origins)
    if len(set(recipe.log)) < len(recipe.log):
        raise origins.error("log", "log lists a tracker twice")


def _check_task(recipe: Recipe, origins: Origins) -> None:
    (task := recipe.task).check(recipe, origins)
    if recipe.best_metric not in task.metrics:
        message = f"training.best_metric should be one of {', '.join(task.metrics)}"
        raise origins.error("training.best_metric", f"{message}, for {task.name}")


def _refuse_idle_keys(recipe: Recipe, origins: Origins) -> None:
    """Refuse a key that could not take effect, unless it only restates its default."""
    optimizer, model, precision = recipe.optimizer, recipe.model, recipe.precision
    idle = [(key, f"with the task {recipe.task.name}") for key in recipe.task.unused_keys(recipe)]
    idle += [(f"optimizer.{x}", f"with {optimizer.name}") for x in sorted(optimizer.unused_keys)]
    unscaled = "without dynamic" if precision.compute == "fp16" else "without compute: fp16"
    idle += [(f"precision.{name}", unscaled) for name in sorted(precision.unused_keys)]
    if recipe.data.val is None:
        keys = ("training.eval_every", "training.patience", *(f"eval.{x}" for x, _ in recipe.eval))
        used = "eval.extract" if recipe.task.uses_extract else None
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
        hub_keys = ("subset", "split", "revision") if source.path else ()
        idle += [(f"{key}.{name}", "without hub") for name in hub_keys]
        idle += [(f"{key}.encoding", "on Parquet")] * str(source.path).endswith(".parquet")
        idle += [(f"{key}.repeat", "on validation data")] * key.startswith("data.val")
        if source.hub and source.split is None and key.startswith("data.val"):
            raise origins.error(key, f"{key} needs a split, such as validation or test")
    if all(source.system for source in sources.values()):
        idle.append(("data.system", "where every source has its own"))
    if all(source.encoding for source in sources.values()):
        idle.append(("data.encoding", "where every source has its own"))
    if recipe.lora is False and (kind := model.quantize) != "none":
        message = f"quantized weights cannot be trained; {kind} needs lora"
        raise origins.error("model.quantize", message)
    for key, reason in idle:
        parent, _, name = key.rpartition(".")
        section = sources.get(parent) or getattr(recipe, parent)
        default = type(section).model_fields[name].get_default(call_default_factory=True)
        if getattr(section, name) != default:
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
        if export.max_kl is not None and not recipe.task.trains_given_tokens:
            task = recipe.task.name
            problem = f"max_kl is measured on trained tokens, and {task}'s rows have none"
            raise origins.error(f"{key}.max_kl", problem)
        if export.max_kl is not None and recipe.data.val is None:
            raise origins.error(f"{key}.max_kl", "max_kl needs data.val to be measured on")


def _check_gates(recipe: Recipe, origins: Origins) -> None:
    for metric, bounds in recipe.gates.items():
        key = f"gates.{metric}"
        if metric not in (metrics := (*RUN_METRICS, *recipe.task.metrics)):
            problem = f"should be a metric that this task has ({', '.join(metrics)})"
            raise origins.error(key, f"{key} {problem}")
        if metric not in (*RUN_METRICS, *recipe.task.step_metrics) and recipe.data.val is None:
            raise origins.error(key, f"{key} needs data.val to be measured on")
        if metric in FRACTIONS and max(bounds.min or 0, bounds.max or 0) > 1:
            raise origins.error(key, f"{key} is a fraction, from 0 to 1")
