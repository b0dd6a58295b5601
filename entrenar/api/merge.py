"""`entrenar.merge`: folding an adapter into its base, or combining several models."""

import math
import os
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import combinations
from pathlib import Path
from typing import NamedTuple, TypeAlias

from engine.errors import InputError
from engine.events import Listener, warn
from engine.formats.huggingface import STALE_MODEL
from engine.graph import dtypes
from engine.merge import compatibility
from engine.merge.methods import LARGEST, METHODS
from engine.merge.plan import MergePlan, Rule, Slice, Source, check_count
from engine.merge.writing import Merge
from engine.models.pretrained import PretrainedModel
from engine.runtime.devices import open_device
from entrenar.api.arguments import refuse_given, require_choice, require_integers
from entrenar.api.call import StrPath, api_call
from entrenar.choices import WeightType
from entrenar.export.merge import write_merge
from entrenar.outputs import check_model_folder
from entrenar.recipe.mergekit import MergekitFile
from entrenar.results import Result
from entrenar.text import counted

Numbers: TypeAlias = float | str | Sequence[float | str]  # a text may hold several, as "0.7,0.3"


class Options(NamedTuple):
    """The arguments that say what a mergekit configuration would."""

    method: str | None
    base: str | None
    weights: Numbers | None
    density: Numbers | None


def merge(
    *inputs: StrPath | Sequence[StrPath],
    output: StrPath,
    method: str | None = None,
    base: StrPath | None = None,
    weights: Numbers | None = None,
    density: Numbers | None = None,
    seed: int | None = None,
    dtype: str | None = None,
    device: str = "auto",
    overwrite: bool = False,
    on_event: Listener | None = None,
    progress: bool = False,
) -> Result:
    """Fold an adapter into its base model, or combine several models, into the folder `output`.

    The inputs are models, adapters or runs, or else one mergekit YAML file.
    """
    with api_call(on_event, progress):
        lists = ([x] if isinstance(x, str | os.PathLike) else x for x in inputs)
        if not (names := [os.fspath(x) for items in lists for x in items]):
            raise InputError("there is nothing to merge; name an adapter, or several models")
        require_integers(0, seed=seed)
        method = method and require_choice("method", method, METHODS)
        dtype = dtype and require_choice("dtype", dtype, WeightType)
        options = Options(method, os.fspath(base) if base else None, weights, density)
        backend, output = open_device(str(device).lower()), Path(output).expanduser()
        checked = _checked_merge(names, options, dtype, seed, output, overwrite)
        result = write_merge(checked, output, backend)
        if output.resolve().name == "model":
            output.resolve().with_name(STALE_MODEL).unlink(missing_ok=True)
        return result


def _checked_merge(
    inputs: Sequence[str],
    options: Options,
    dtype: str | None,
    seed: int | None,
    output: Path,
    overwrite: bool,
) -> Merge:
    if files := [Path(name) for name in inputs if name.lower().endswith((".yaml", ".yml"))]:
        if len(inputs) > 1:
            raise InputError("a mergekit configuration must be the only input", files[0])
        refuse_given("with a mergekit configuration", **options._asdict())
        merge = MergekitFile(files[0]).merge()
    else:
        merge = _from_options(inputs, options, bool(dtype) and not options.base)
    merge = replace(merge, dtype=dtypes.BY_NAME[dtype] if dtype else merge.dtype, seed=seed or 0)

    models = list(dict.fromkeys([*merge.plan.models, merge.plan.reference, merge.tokenizer_source]))
    compatibility.require_alike(models)
    if difference := compatibility.disagreement(merge.plan.models):
        if merge.plan.base is None:
            key = "base_model" if files else "‹base›"
            message = f"{difference}; give the model whose settings the result should have as {key}"
            raise InputError(message, files[0] if files else None)
        warn(f"{difference}; the result has the settings of {merge.plan.base.name}")
    warn(*merge.warnings())
    check_model_folder(output, [*files, *(x for model in models for x in model.files())], overwrite)
    if seed is not None and not merge.is_random:
        raise InputError("‹seed› has no effect: only DARE and stochastic rounding draw at random")
    return merge


def _opened(inputs: Sequence[str], options: Options) -> list[PretrainedModel]:
    """Open the inputs. If changes are measured from `base`, adapters keep their own bases."""
    models = [PretrainedModel.open(name, options.base) for name in inputs]
    if options.base is None or len(models) == 1:
        return models
    own = list(models)
    for number, name in enumerate(inputs):
        with suppress(InputError):
            if not (model := PretrainedModel.open(name)).config.saved_in_nf4:
                own[number] = model
    method = METHODS[options.method or "linear"]
    if method.measures_changes and len({model.base for model in own}) > 1:
        return own
    for model, original in zip(models, own, strict=True):
        if model.base != original.base:
            warn(f"{model.name} is applied to {options.base}, not to {original.base.name}")
    return models


def _from_options(inputs: Sequence[str], options: Options, converting: bool) -> Merge:
    models, weights = _opened(inputs, options), options.weights
    if len(models) == 1 and options.method is None:
        refuse_given("on one input without ‹method›", weights=weights, density=options.density)
        if models[0].adapter is None and not converting:
            message = "expected an adapter; this is a whole model, which only ‹dtype› would change"
            raise InputError(message, inputs[0])
        return Merge.of_adapter(models[0])

    name = options.method or "linear"
    method, base = METHODS[name], _base(name, models, options)
    if twice := [a.name for a, b in combinations(models, 2) if a.is_same(b)]:
        raise InputError(f"{twice[0]} is listed twice")
    models = [model for model in models if base is None or not model.is_same(base)]
    check_count(name, len(models))
    own, shared = {}, {}
    if name == "linear" and len(models) == 1:
        refuse_given("on the mean of one model; see task_arithmetic", weights=weights)
    if "weight" in method.own:
        own["weight"] = _numbers(1 if weights is None else weights, "‹weights›", len(models))
    elif name == "slerp":
        shared["t"] = [Rule([_share_of_second(0.5 if weights is None else weights)])]
    else:
        refuse_given(f"with {name}", weights=weights)
    if "density" not in method.own:
        refuse_given(f"with {name}", density=options.density)
    elif options.density is not None:
        own["density"] = _numbers(options.density, "‹density›", len(models))
        if not all(0 < density <= 1 for density in own["density"]):
            raise InputError("‹density› must be above 0 and at most 1")

    sources = [Source(base, {})] if base else []
    for number, model in enumerate(models):
        sources.append(Source(model, {key: [Rule([own[key][number]])] for key in own}))
    first = sources[0].model
    for source in sources:
        compatibility.require_equal("number of layers", first, source.model, "num_layers")
    whole = Slice(sources, first.config.num_layers, {})
    reference = PretrainedModel.open(options.base) if options.base else None
    return Merge(MergePlan(name, [whole], shared, reference))


def _base(
    method: str, models: Sequence[PretrainedModel], options: Options
) -> PretrainedModel | None:
    """Return the model that the method starts from, if it starts from one.

    With any method, `base` is also what adapters are applied to, and it settles the configuration.
    """
    if not METHODS[method].has_base or (method == "slerp" and len(models) > 1):
        if not any(model.adapter for model in models) and not compatibility.disagreement(models):
            refuse_given(f"with {method} of these whole models", base=options.base)
        return models[0] if method == "slerp" else None
    if options.base:
        base = PretrainedModel.open(options.base)
        if base.adapter is None or not any(model.adapter for model in models):
            return base
    bases = {model.base for model in models}
    if len(bases) > 1 or not any(model.adapter for model in models):
        raise InputError(f"{method} needs ‹base›, the model that all the inputs were tuned from")
    return replace(models[0], name=bases.pop().name, adapter=None)


def _numbers(given: Numbers, name: str, count: int | None = None) -> list[float]:
    """Parse a list of numbers. With a `count`, one number stands for that many."""
    items = given if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    numbers = []
    for word in re.split(r"\s*,\s*|\s+", ",".join(map(str, items)).strip()):
        try:
            numbers.append(float(word))
        except ValueError:
            numbers.append(math.nan)
        if not abs(numbers[-1]) < LARGEST:
            raise InputError(f"{name}: '{word}' is not a number; write them as 0.7,0.3")
    if count is None or len(numbers) == count:
        return numbers
    if len(numbers) > 1:
        raise InputError(f"{name} has {len(numbers)} numbers, for {counted(count, 'model')}")
    return numbers * count


def _share_of_second(weights: Numbers) -> float:
    match _numbers(weights, "‹weights›"):
        case [t]:
            return t
        case [first, second] if first + second:
            return second / (first + second)
    raise InputError("‹weights› for slerp is the second model's share, or both models' weights")
