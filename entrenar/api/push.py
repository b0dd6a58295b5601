"""`push`: uploading a result to the Hugging Face Hub, with its model card."""

import os
from collections.abc import Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from tempfile import TemporaryDirectory

from engine.errors import InputError
from engine.events import Listener, info
from engine.formats import huggingface, peft, template_files
from engine.formats.hub_upload import Destination, require_repo_id
from entrenar.api.arguments import refuse_given
from entrenar.api.call import StrPath, api_call
from entrenar.publish.bundle import Bundle
from entrenar.publish.card import ModelCard
from entrenar.publish.runs import FinishedRun
from entrenar.results import Result
from entrenar.text import counted, size, table

# The files of an earlier adapter or model, which a loader would take for parts of a new one.
REPLACED = (
    *peft.ADAPTER_FILES,
    *huggingface.DESCRIPTIONS,
    *huggingface.SENTENCE_FILES,
    *("model*.safetensors", f"{template_files.OTHERS}/*"),
)


def push(
    path: StrPath | Sequence[StrPath],
    repo: str,
    *,
    public: bool = False,
    base: str | None = None,
    license: str | None = None,
    dry_run: bool = False,
    on_event: Listener | None = None,
    progress: bool = False,
) -> Result:
    """Upload a run's result, an adapter, a model or GGUF files in one commit, with a model card.

    `base` and `license` replace what the card would say. If the run failed a gate, nothing is
    uploaded, and the result's `failure` says so.
    """
    with api_call(on_event, progress), TemporaryDirectory() as scratch:
        for name in filter(None, (repo or "/", base)):
            require_repo_id(name)
        given = [path] if isinstance(path, str | os.PathLike) else path
        if not (runs := dict(map(_result_and_run, given))):
            raise InputError("there is nothing to push; name a run, a folder or a GGUF file")
        for result, run in runs.items():
            if run and (failed := run.failed_gates):
                gates = f"{counted(len(failed), 'gate')} ({', '.join(failed)})"
                failure = f"{run.folder.path} failed {gates}, so nothing is pushed"
                return Result({"url": None, "revision": None}, failure=failure)
            if run:
                run.require_sound(result)
        (bundle := Bundle(Path(scratch), base)).add(list(runs))
        # The scores are those of the adapter or the model, or else of a lone GGUF file.
        scored = [x for x in runs if x.is_dir() or len(runs) == 1]
        run = runs[scored[0]] if scored else None
        card = ModelCard(bundle, repo, license, run, run.scores(scored[0]) if run else {})
        if dry_run:
            return _described(bundle, card.text())
        destination = Destination.open(repo, public)
        card = card._replace(repo=destination.name, earlier_files=destination.files)
        return _upload(card, destination, public)


def _result_and_run(given: StrPath) -> tuple[Path, FinishedRun | None]:
    if not (path := Path(given).expanduser().resolve()).exists():
        raise InputError("there is no such file or folder", path)
    run = FinishedRun.around(path)
    return run.result if run and run.folder.path == path else path, run


def _described(bundle: Bundle, card: str) -> Result:
    files = table([[f"  {name}", size(x.stat().st_size)] for name, x in bundle.files.items()])
    fields = {"url": None, "revision": None, "files": [*bundle.files, peft.CARD], "card": card}
    return Result(fields, "\n".join(["It would upload:", *files, f"and this {peft.CARD}:\n", card]))


def _upload(card: ModelCard, destination: Destination, public: bool) -> Result:
    bundle = card.bundle
    files, is_only_gguf = dict(bundle.files), bundle.library == "gguf"
    if is_only_gguf and {peft.CONFIG, huggingface.CONFIG} & set(destination.files):
        refuse_given("on the card of the model that is there", license=card.license)
        info("the repository's card stays, as it describes the model that is there")
    else:
        files[peft.CARD] = bundle.scratch / peft.CARD
        files[peft.CARD].write_text(card.text(), encoding="utf-8")
    earlier = () if is_only_gguf else (x for x in destination.files if x not in files)
    if deleted := [x for x in earlier if any(fnmatchcase(x, pattern) for pattern in REPLACED)]:
        info(f"the commit deletes the files of an earlier model: {', '.join(deleted)}")
    revision = destination.commit(files, deleted, "Upload with entrenar")
    nbytes = sum(file.stat().st_size for file in files.values())
    what = f"{counted(len(files), 'file')}, {size(nbytes)}"
    where = f"{destination.url} ({'public' if public else 'private'}), as {revision[:10]}"
    fields = {"url": destination.url, "revision": revision, "files": list(files)}
    return Result(fields, f"Pushed {what}, to {where}")
