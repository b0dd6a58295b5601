"""entrenar merge."""

import math
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import combinations
from pathlib import Path
from typing import Any, NamedTuple

from engine.backends.protocol import Backend
from engine.errors import InputError
from engine.formats.huggingface import STALE_MODEL
from engine.graph import dtypes
from engine.merge import compatibility
from engine.merge.layout import Layout, Rule, Slice, Source, check_count
from engine.merge.methods import LARGEST, METHODS
from engine.merge.writing import Merge
from engine.models.checkpoint import Checkpoint
from engine.runtime.devices import open_device
from entrenar_cli.mergekit_file import MergekitFile
from entrenar_cli.outputs import check_model_folder
from entrenar_cli.progress import progress
from entrenar_cli.terminal import Terminal, counted, size


class Flags(NamedTuple):
    """What a mergekit configuration would say."""

    method: str | None
    base: str | None
    weights: Sequence[str] | None
    density: Sequence[str] | None


def run(
    inputs: Sequence[str],
    flags: Flags,
    dtype: str | None,
    seed: int | None,
    output: Path,
    device: str,
    overwrite: bool,
    terminal: Terminal,
) -> None:
    backend = open_device(device)
    if files := [Path(name) for name in inputs if name.lower().endswith((".yaml", ".yml"))]:
        if len(inputs) > 1:
            raise InputError("a mergekit configuration must be the only input", files[0])
        _refuse_given(flags, Flags._fields, "with a mergekit configuration")
        merge = MergekitFile(files[0], terminal).merge()
    else:
        merge = _from_flags(inputs, flags, bool(dtype) and not flags.base, terminal)
    merge = replace(merge, dtype=dtypes.BY_NAME[dtype] if dtype else merge.dtype, seed=seed or 0)

    models = list(dict.fromkeys([*merge.layout.models, merge.layout.reference, merge.speaker]))
    compatibility.require_alike(models)
    if difference := compatibility.disagreement(merge.layout.models):
        if merge.layout.base is None:
            key = "base_model" if files else "--base"
            message = f"{difference}; give the model whose settings the result should have as {key}"
            raise InputError(message, files[0] if files else None)
        terminal.warn(f"{difference}; the result has the settings of {merge.layout.base.name}")
    for doubt in merge.doubts():
        terminal.warn(doubt)
    check_model_folder(output, [*files, *(x for model in models for x in model.files())], overwrite)
    if seed is not None and not merge.is_random:
        raise InputError("--seed has no effect: only DARE and stochastic rounding draw at random")
    fields, text = write(merge, output, backend, terminal)
    if output.resolve().name == "model":
        output.resolve().with_name(STALE_MODEL).unlink(missing_ok=True)
    terminal.result(fields, text)


def write(
    merge: Merge, output: Path, backend: Backend, terminal: Terminal
) -> tuple[dict[str, Any], str]:
    """Returns the result's fields and its text."""
    layout, base = merge.layout, merge.layout.models[0].base.name
    terminal.say(f"base   {base}")
    if len(layout.models) > 1:
        terminal.say(f"merge  {layout.method}, with the tokenizer of {merge.speaker.name}")
    with progress(terminal, None, merge.size) as advance:
        forms = merge.write(output, backend, advance)
    dtype, nbytes = forms[0].dtype.name, sum(form.nbytes for form in forms)
    fields = {"output": str(output), "method": layout.method, "base": base, "dtype": dtype}
    text = f"Merged {counted(len(layout.models), 'model')} into {output}: {size(nbytes)} of {dtype}"
    return fields | {"bytes": nbytes}, text


def _opened(inputs: Sequence[str], flags: Flags, terminal: Terminal) -> list[Checkpoint]:
    """Where changes are measured from --base, inputs on several bases each keep their own."""
    models = [Checkpoint.open(name, flags.base) for name in inputs]
    if flags.base is None or len(models) == 1:
        return models
    own = list(models)
    for number, name in enumerate(inputs):
        with suppress(InputError):
            if not (model := Checkpoint.open(name)).config.saved_in_nf4:
                own[number] = model
    method = METHODS[flags.method or "linear"]
    if method.measures_changes and len({model.base for model in own}) > 1:
        return own
    for model, original in zip(models, own, strict=True):
        if model.base != original.base:
            terminal.warn(f"{model.name} is applied to {flags.base}, not to {original.base.name}")
    return models


def _from_flags(inputs: Sequence[str], flags: Flags, converting: bool, terminal: Terminal) -> Merge:
    models = _opened(inputs, flags, terminal)
    if len(models) == 1 and flags.method is None:
        _refuse_given(flags, ("weights", "density"), "on one input without --method")
        if models[0].adapter is None and not converting:
            message = "expected an adapter; this is a whole model, which only --dtype would change"
            raise InputError(message, inputs[0])
        return Merge.folding(models[0])

    name = flags.method or "linear"
    method, base = METHODS[name], _base(name, models, flags)
    if twice := [a.name for a, b in combinations(models, 2) if a.is_same(b)]:
        raise InputError(f"{twice[0]} is listed twice")
    models = [model for model in models if base is None or not model.is_same(base)]
    check_count(name, len(models))
    own, shared = {}, {}
    if name == "linear" and len(models) == 1:
        _refuse_given(flags, ["weights"], "on the mean of one model; see task_arithmetic")
    if "weight" in method.own:
        own["weight"] = _numbers(flags.weights or ["1"], "--weights", len(models))
    elif name == "slerp":
        shared["t"] = [Rule([_share_of_second(flags.weights or ["0.5"])])]
    else:
        _refuse_given(flags, ["weights"], f"with {name}")
    if "density" not in method.own:
        _refuse_given(flags, ["density"], f"with {name}")
    elif flags.density:
        own["density"] = _numbers(flags.density, "--density", len(models))
        if not all(0 < density <= 1 for density in own["density"]):
            raise InputError("--density must be above 0 and at most 1")

    sources = [Source(base, {})] if base else []
    for number, model in enumerate(models):
        sources.append(Source(model, {key: [Rule([own[key][number]])] for key in own}))
    for source in sources:
        compatibility.require_equal("number of layers", sources[0].model, source.model, "layers")
    whole = Slice(sources, sources[0].model.config.layers, {})
    return Merge(Layout(name, [whole], shared, Checkpoint.open(flags.base) if flags.base else None))


def _base(method: str, models: Sequence[Checkpoint], flags: Flags) -> Checkpoint | None:
    """What the method starts from. --base is also what adapters are applied to.

    With any method, it settles whose configuration the result has.
    """
    if not METHODS[method].has_base or (method == "slerp" and len(models) > 1):
        if not any(model.adapter for model in models) and not compatibility.disagreement(models):
            _refuse_given(flags, ["base"], f"with {method} of these whole models")
        return models[0] if method == "slerp" else None
    if flags.base:
        base = Checkpoint.open(flags.base)
        if base.adapter is None or not any(model.adapter for model in models):
            return base
    bases = {model.base for model in models}
    if len(bases) > 1 or not any(model.adapter for model in models):
        raise InputError(f"{method} needs --base, the model that all the inputs were tuned from")
    return replace(models[0], name=bases.pop().name, adapter=None)


def _numbers(texts: Sequence[str], flag: str, count: int | None = None) -> list[float]:
    """With a `count`, one number stands for that many."""
    numbers = []
    for word in re.split(r"\s*,\s*|\s+", ",".join(texts).strip()):
        try:
            numbers.append(float(word))
        except ValueError:
            numbers.append(math.nan)
        if not abs(numbers[-1]) < LARGEST:
            raise InputError(f"{flag}: '{word}' is not a number; write them as 0.7,0.3")
    if count is None or len(numbers) == count:
        return numbers
    if len(numbers) > 1:
        raise InputError(f"{flag} has {len(numbers)} numbers, for {counted(count, 'model')}")
    return numbers * count


def _share_of_second(weights: Sequence[str]) -> float:
    match _numbers(weights, "--weights"):
        case [t]:
            return t
        case [first, second] if first + second:
            return second / (first + second)
    raise InputError("--weights for slerp is the second model's share, or both models' weights")


def _refuse_given(flags: Flags, names: Sequence[str], reason: str) -> None:
    for name in names:
        if getattr(flags, name) is not None:
            raise InputError(f"--{name} has no effect {reason}")
