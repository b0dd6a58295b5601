"""Writing a merged model, and describing it."""

from pathlib import Path

from engine.backends.protocol import Backend
from engine.events import info, progress
from engine.merge.writing import Merge
from entrenar.results import Result
from entrenar.text import counted, size


def write_merge(merge: Merge, output: Path, backend: Backend) -> Result:
    """Write a merge into a folder, and return the result of `entrenar merge`."""
    plan, base = merge.plan, merge.plan.models[0].base.name
    info(f"base   {base}")
    if len(plan.models) > 1:
        info(f"merge  {plan.method}, with the tokenizer of {merge.tokenizer_source.name}")
    with progress(None, merge.size) as advance:
        infos = merge.write(output, backend, advance)
    dtype, nbytes = infos[0].dtype.name, sum(x.nbytes for x in infos)
    fields = {"output": str(output), "method": plan.method, "base": base, "dtype": dtype}
    is_adapter = len(plan.models) == 1 and plan.models[0].adapter
    subject = "the adapter into its base" if is_adapter else counted(len(plan.models), "model")
    text = f"Merged {subject}, in {output}: {size(nbytes)} of {dtype}"
    return Result(fields | {"bytes": nbytes}, text)
