"""The checks that a recipe's keys make sense together."""

from pathlib import Path

from engine.data.formats.row_formats import DatasetKind
from engine.data.readers.file_types import suffix_of
from engine.data.readers.files import DELIMITED
from engine.data.sources import matching_paths
from entrenar.choices import UNCALIBRATED
from entrenar.metrics import SAME_ANSWERS, TOOL_CALL_MATCH
from entrenar.recipe.evaluation import BASELINE, FRACTIONS, RUN_METRICS, split_gate
from entrenar.recipe.origins import Origins
from entrenar.recipe.schema import Recipe, Source


def require_coherent(recipe: Recipe, origins: Origins) -> None:
    for check in (_check_task, _check_metrics, _refuse_idle_keys, _check_exports, _check_gates):
        check(recipe, origins)
    if len(set(recipe.log)) < len(recipe.log):
        raise origins.error("log", "log lists a tracker twice")


def _check_task(recipe: Recipe, origins: Origins) -> None:
    (task := recipe.task).check(recipe, origins)
    if recipe.best_metric not in recipe.validation_metrics:
        message = f"training.best_metric should be one of {', '.join(recipe.validation_metrics)}"
        raise origins.error("training.best_metric", f"{message}, for {task.name}")


def _check_metrics(recipe: Recipe, origins: Origins) -> None:
    task, names = recipe.task, [metric.name for metric in recipe.eval.metrics]
    for number, metric in enumerate(recipe.eval.metrics):
        key = f"eval.metrics.{number}"
        if metric.name in (*task.metrics, *names[:number]):
            raise origins.error(key, f"eval.metrics: there is a metric {metric.name} already")
        if task.dataset_kind is DatasetKind.EMBEDDING:
            raise origins.error(key, f"{metric.name} scores answers, and {task.name} gives vectors")
        if task.has_head and not metric.file:
            raise origins.error(key, f"{metric.name} scores text, and {task.name} predicts labels")


def _refuse_idle_keys(recipe: Recipe, origins: Origins) -> None:
    """Refuse a key that could not take effect, unless it only restates its default."""
    optimizer, model, precision = recipe.optimizer, recipe.model, recipe.precision
    idle = [(key, f"with the task {recipe.task.name}") for key in recipe.task.unused_keys(recipe)]
    idle += [(f"optimizer.{x}", f"with {optimizer.name}") for x in sorted(optimizer.unused_keys)]
    unscaled = "without dynamic" if precision.compute == "fp16" else "without compute: fp16"
    idle += [(f"precision.{name}", unscaled) for name in sorted(precision.unused_keys)]
    if optimizer.schedule == "constant":
        idle.append(("optimizer.min_lr_ratio", "with a constant schedule"))
    if recipe.data.val is None:
        of_answers = () if recipe.data.test else (f"eval.{x}" for x, _ in recipe.eval)
        keys = ("training.eval_every", "training.patience", *of_answers)
        used = "eval.extract" if recipe.task.uses_extract else None
        idle += [(key, "without data.val") for key in keys if key not in (used, "eval.baseline")]
    if [*recipe.answer_metrics] == [TOOL_CALL_MATCH] and not recipe.task.uses_extract:
        idle.append(("eval.extract", f"on {TOOL_CALL_MATCH}"))
    if recipe.data.overlong != "truncate" or not recipe.task.trains_given_tokens:
        idle.append(("data.drop_fully_masked", "unless answers are truncated"))
    if not recipe.data.splits_train:
        idle.append(("data.split_by", "unless data.val is a fraction or a number of rows"))
    if recipe.training.eval_every is None:
        idle.append(("training.patience", "without training.eval_every"))
    if recipe.training.patience is None:
        idle.append(("training.best_metric", "without training.patience"))
    if Path(model.path).is_absolute():
        idle.append(("model.revision", "on a model in a folder"))
    sources = recipe.data.all_sources()
    for key, source in sources.items():
        hub_keys = ("subset", "data_files", "revision") if source.path else ()
        idle += [(f"{key}.{name}", "without hub") for name in hub_keys]
        idle += [(f"{key}.subset", "with data_files")] * bool(source.data_files)
        if (source.path or source.data_files) and not str(source.split).startswith("train["):
            files = "without hub" if source.path else "with data_files"
            idle.append((f"{key}.split", f"{files}, unless it is a slice such as train[:10%]"))
        idle += [(f"{key}.encoding", "on Parquet")] * str(source.path).endswith(".parquet")
        is_held_out = not key.startswith("data.train")
        idle += [(f"{key}.repeat", "on validation data or test data")] * is_held_out
        if source.hub and not (source.split or source.data_files) and is_held_out:
            raise origins.error(key, f"{key} needs a split, such as validation or test")
    if all(source.system for source in sources.values()):
        idle.append(("data.system", "where every source has its own"))
    if all(source.prompt_template for source in sources.values()):
        idle.append(("data.prompt_template", "where every source has its own"))
    if all(source.encoding for source in sources.values()):
        idle.append(("data.encoding", "where every source has its own"))
    tables = [key for key, source in sources.items() if _may_be_table(source)]
    idle += [
        (f"{key}.header", "on a file that is no table") for key in sources if key not in tables
    ]
    if all(sources[key].header for key in tables):
        idle.append(("data.header", "without a CSV or TSV file that needs it"))
    if recipe.lora is False and (kind := model.quantize) != "none":
        message = f"quantized weights cannot be trained; {kind} needs lora"
        raise origins.error("model.quantize", message)
    for key, reason in idle:
        parent, _, name = key.rpartition(".")
        section = sources.get(parent) or getattr(recipe, parent)
        default = type(section).model_fields[name].get_default(call_default_factory=True)
        if getattr(section, name) != default:
            raise origins.error(key, f"{key} has no effect {reason}")


def _may_be_table(source: Source) -> bool:
    paths = matching_paths(source.path) if source.path else []
    return not paths or any(suffix_of(path) in DELIMITED for path in paths)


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
    for name in recipe.gates:
        if problem := _problem_of_gate(name, recipe):
            raise origins.error(f"gates.{name}", f"gates.{name} {problem}")


def _problem_of_gate(name: str, recipe: Recipe) -> str | None:
    (export, metric), bounds, task = split_gate(name), recipe.gates[name], recipe.task
    if export and export not in [x.type for x in recipe.export]:
        return f"needs {export} in export"
    gives_numbers = not task.has_lm_head and task.dataset_kind is not DatasetKind.CLASSES
    of_export = () if gives_numbers else (SAME_ANSWERS,)
    metrics = (*(of_export if export else RUN_METRICS), *recipe.validation_metrics)
    if metric not in metrics:
        return f"should be a metric that this task has ({', '.join(metrics)})"
    if bounds.better_than and metric not in recipe.validation_metrics:
        return "cannot have better_than, as it is no metric of the validation rows"
    needs_val = export or bounds.better_than or metric not in (*RUN_METRICS, *task.step_metrics)
    if needs_val and recipe.data.val is None:
        return "needs data.val to be measured on"
    if bounds.better_than == BASELINE and not recipe.eval.baseline:
        return "needs eval.baseline"
    is_fraction = metric in {*FRACTIONS} - {x.name for x in recipe.eval.metrics if x.file}
    if is_fraction and max(bounds.min or 0, bounds.max or 0, abs(bounds.by)) > 1:
        return "is a fraction, from 0 to 1"
    return None
