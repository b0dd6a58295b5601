"""The commands and their flags. It imports nothing heavy, so that --help answers at once."""

from json import dumps
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer
from typer import Argument, Option

import entrenar
from entrenar.choices import ComputeType, FileType, MergeMethod, Starter, WeightType
from entrenar.text import size
from entrenar_cli.terminal import FAILED, GATE_FAILED, OUT_OF_TIME, Terminal

if TYPE_CHECKING:
    from entrenar.api.model import GenerationOptions
    from entrenar.recipe.origins import Override

app = typer.Typer(
    help="Fine-tune language models from a YAML recipe.",
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)


COMPLETING = "_ENTRENAR_COMPLETE"  # the variable in which a shell asks
MOST_RANKS = 4096
DEVICES = "auto, cpu, cuda, cuda:N, webgpu or webgpu:N."


def _option(metavar: str, help: str, *names: str, **settings: Any) -> Any:
    """Declare a flag that takes a value. Without `names`, it is called after its parameter."""
    return Option(*names, metavar=metavar, help=help, **settings)


RecipeFile = Annotated[Path, Argument(metavar="RECIPE", help="A YAML recipe.")]
Model = Annotated[
    str, Argument(metavar="MODEL", help="A Hub id, a model, adapter or run folder, or a GGUF file.")
]
Base = Annotated[str | None, _option("MODEL", "Instead of the base that an adapter names.")]
Settings = Annotated[
    list[str] | None, _option("KEY=VALUE", "Override a recipe key. Repeatable.", "--set")
]
Columns = Annotated[
    list[str] | None,
    _option(
        "NAME=FIELD", "Map a column, as in label=category; FIELD=null ignores one. Repeatable."
    ),
]
Encoding = Annotated[str | None, _option("NAME", "The data's text encoding, if it is not UTF-8.")]
Device = Annotated[str, _option("NAME", DEVICES, parser=str.lower)]
Precision = Annotated[
    ComputeType | None,
    Option(case_sensitive=False, help="The type to hold weights and compute in; by default auto."),
]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace an existing output.")]
Quiet = Annotated[bool, Option("--quiet", "-q", help="Print only the result, warnings and errors.")]
Json = Annotated[bool, Option("--json", help="Print the result as one JSON object.")]


def _show_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        Terminal().print({}, f"entrenar {version('entrenar')}")
        raise typer.Exit


@app.callback()
def options(
    version: Annotated[
        bool, Option("--version", callback=_show_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    pass


@app.command()
def train(
    context: typer.Context,
    recipe: RecipeFile,
    output: Annotated[Path | None, Option("--output", "-o", help="The run's folder.")] = None,
    settings: Settings = None,
    epochs: Annotated[int | None, _option("N", "Passes over the data; replaces max_steps.")] = None,
    batch_size: Annotated[int | None, _option("N", "Rows in a step.")] = None,
    lr: Annotated[float | None, Option(help="The peak learning rate.")] = None,
    seed: Annotated[int | None, _option("N", "For the row order and the first weights.")] = None,
    device: Annotated[str | None, _option("NAME", DEVICES)] = None,
    ranks: Annotated[
        int | None, _option("N", "Processes to train in, one for each GPU.", min=1, max=MOST_RANKS)
    ] = None,
    dry_run: Annotated[
        bool, Option("--dry-run", help="Validate and plan, without loading weights.")
    ] = False,
    warm: Annotated[bool, Option("--warm", help="Fill the caches, and write no run.")] = False,
    resume: Annotated[
        bool, Option("--resume", help="Go on with the run in the folder, if there is one.")
    ] = False,
    overwrite: Overwrite = False,
    quiet: Quiet = False,
    json: Json = False,
) -> None:
    """Train an adapter, or a whole model, as a recipe says."""
    (arguments, launched), terminal = context.obj, Terminal(quiet, json)
    if warm:
        _refuse_given(context, "with --warm", "resume", "overwrite", "dry_run", "output")
    if launched and ranks not in (None, launched):
        context.fail(f"--ranks is {ranks}, but the launcher started {launched}")
    if not launched and ranks not in (None, 1) and not dry_run:
        from entrenar_cli.launcher.mpiexec import start

        raise typer.Exit(start(ranks, arguments, terminal))
    from entrenar.api import train as api
    from entrenar.recipe.loading import load_recipe

    keys: dict[str, Any] = {"epochs": epochs, "batch_size": batch_size, "lr": lr, "seed": seed}
    keys |= {"output": output, "device": device, "overrides": _overrides(settings)}
    if warm:
        terminal.run(api.warm, load_recipe(recipe, **keys))
    elif dry_run:
        planned_ranks = ranks or launched or 1
        terminal.run(api.dry_run, load_recipe(recipe, **keys), resume, overwrite, planned_ranks)
    else:
        run = terminal.call(entrenar.train, recipe, resume=resume, overwrite=overwrite, **keys)
        is_late = run.summary["status"] == "out_of_time"
        terminal.finish(run.summary, OUT_OF_TIME if is_late else GATE_FAILED)


@app.command()
def init(
    data: Annotated[Path, _option("FILE", "The rows or the text to train on.")],
    model: Annotated[
        str, _option("MODEL", "A Hub id or a model folder.", "--model")
    ] = "HuggingFaceTB/SmolLM2-135M-Instruct",
    template: Annotated[Starter, Option(help="The kind of training.")] = Starter.LORA,
    column: Columns = None,
    encoding: Encoding = None,
    output: Annotated[Path, Option("--output", "-o", help="The recipe.")] = Path("recipe.yaml"),
    overwrite: Overwrite = False,
    quiet: Quiet = False,
    json: Json = False,
) -> None:
    """Write a commented recipe that is valid for a model and a data file."""
    from entrenar.api.init import init

    Terminal(quiet, json).run(init, model, data, template, column, encoding, output, overwrite)


@app.command()
def validate(
    recipe: RecipeFile,
    settings: Settings = None,
    show: Annotated[
        int, _option("N", "Display N rows, with their trained tokens marked.", min=0)
    ] = 0,
    quiet: Quiet = False,
    json: Json = False,
) -> None:
    """Check a recipe and every data row, without loading weights."""
    Terminal(quiet, json).run(entrenar.validate, recipe, overrides=_overrides(settings), show=show)


@app.command()
def plan(
    recipe: RecipeFile,
    settings: Settings = None,
    device: Annotated[
        str | None, _option("NAME", f"{DEVICES} A CUDA GPU need not be here.")
    ] = None,
    memory: Annotated[
        str | None, _option("SIZE", "Such as 24GiB; by default what is free.")
    ] = None,
    ranks: Annotated[int, _option("N", "Plan for each of that many.", min=1, max=MOST_RANKS)] = 1,
    graph: Annotated[bool, Option("--graph", help="Also show what each pass did.")] = False,
    quiet: Quiet = False,
    json: Json = False,
) -> None:
    """Show a run's peak memory under each checkpoint policy, without loading weights."""
    options: dict[str, Any] = {"device": device, "memory": memory, "ranks": ranks, "graph": graph}
    Terminal(quiet, json).run(entrenar.plan, recipe, overrides=_overrides(settings), **options)


@app.command("eval")
def evaluate(
    context: typer.Context,
    model: Model,
    data: Annotated[Path, _option("FILE", "Rows, or plain text.")],
    column: Columns = None,
    encoding: Encoding = None,
    generate: Annotated[
        bool, Option("--generate", help="Also generate answers and score exact match.")
    ] = False,
    extract: Annotated[
        str | None, _option("REGEX", "Compare only this pattern's first group.")
    ] = None,
    max_new_tokens: Annotated[
        int | None, _option("N", "The longest answer; by default the references set it.", min=1)
    ] = None,
    limit: Annotated[int | None, _option("N", "Generate for the first N rows only.", min=1)] = None,
    base: Base = None,
    device: Device = "auto",
    precision: Precision = None,
    quiet: Quiet = False,
    json: Json = False,
) -> None:
    """Measure loss, perplexity and accuracy, or a classifier's scores, on a data file."""
    Terminal(quiet, json).run(entrenar.evaluate, **_arguments(context))


@app.command()
def generate(
    context: typer.Context,
    model: Model,
    prompt: Annotated[
        str | None, Argument(metavar="[PROMPT]", help="What to answer; - reads standard input.")
    ] = None,
    data: Annotated[Path | None, _option("FILE", "Answer every row of this file instead.")] = None,
    output: Annotated[
        Path | None,
        Option("--output", "-o", help="For those answers: .jsonl, .json, .csv or .tsv."),
    ] = None,
    column: Columns = None,
    encoding: Encoding = None,
    system: Annotated[str | None, _option("TEXT", "A system prompt.")] = None,
    raw: Annotated[
        bool, Option("--raw", help="Continue the prompt, without the chat template.")
    ] = False,
    max_new_tokens: Annotated[
        int | None, _option("N", "The longest answer; by default 256 tokens.", min=1)
    ] = None,
    temperature: Annotated[
        float | None, _option("T", "Sample; the default, 0, is greedy.", min=0, max=100)
    ] = None,
    seed: Annotated[int | None, _option("N", "Make sampling repeatable.", min=0)] = None,
    base: Base = None,
    device: Device = "auto",
    precision: Precision = None,
    overwrite: Overwrite = False,
    quiet: Quiet = False,
    json: Json = False,
) -> None:
    """Stream an answer to a prompt or predict its label, or do so for every row of a file."""
    if data is None:
        _refuse_given(context, "without --data", "output", "overwrite", "column", "encoding")
    if (prompt is None) == (data is None) or (data and not output):
        context.fail("give either a PROMPT, or --data FILE with -o OUT.jsonl")
    from entrenar_cli.streaming import stream

    options: GenerationOptions = {"system": system, "raw": raw, "max_new_tokens": max_new_tokens}
    options |= {"temperature": temperature, "seed": seed}
    terminal = Terminal(quiet, json)
    opened = terminal.call(entrenar.Model, model, base, device, precision or "auto")
    if data and output:
        files: dict[str, Any] = {"column": column, "encoding": encoding, "overwrite": overwrite}
        terminal.run(opened.generate_file, data, output, **files, **options)
    else:
        stream(opened, prompt or "", terminal, **options)


@app.command()
def merge(
    context: typer.Context,
    inputs: Annotated[
        list[str],
        Argument(metavar="INPUT...", help="Models, adapters or runs; or one mergekit YAML file."),
    ],
    output: Annotated[Path, Option("--output", "-o", help="The folder for the merged model.")],
    method: Annotated[
        MergeMethod | None, _option("NAME", f"{', '.join(MergeMethod)}. By default linear.")
    ] = None,
    base: Annotated[
        str | None, _option("MODEL", "What changes are measured from, and adapters applied to.")
    ] = None,
    weights: Annotated[
        list[str] | None,
        _option("W,W...", "For each input; by default 1. For slerp, the second's share."),
    ] = None,
    density: Annotated[
        list[str] | None,
        _option("D,D...", "The share of each change that ties or DARE keeps; by default 1."),
    ] = None,
    seed: Annotated[
        int | None, _option("N", "For DARE and for rounding; by default 0.", min=0)
    ] = None,
    dtype: Annotated[
        WeightType | None,
        Option(case_sensitive=False, help="Of the merged weights; by default the base's."),
    ] = None,
    device: Device = "auto",
    overwrite: Overwrite = False,
    quiet: Quiet = False,
    json: Json = False,
) -> None:
    """Fold an adapter into its base model, or combine several models."""
    arguments = _arguments(context)
    Terminal(quiet, json).run(entrenar.merge, arguments.pop("inputs"), **arguments)


@app.command()
def quantize(
    context: typer.Context,
    model: Annotated[
        str, Argument(metavar="MODEL", help="A Hub id, or a model, adapter or run folder.")
    ],
    output: Annotated[Path, Option("--output", "-o", help="A GGUF file; for nf4, a folder.")],
    type: Annotated[
        FileType | None,
        _option(
            "TYPE",
            f"{', '.join(FileType)}. By default q4_k_m, or f16 with --adapter-only.",
            "--type",
            case_sensitive=False,
        ),
    ] = None,
    adapter_only: Annotated[
        bool, Option("--adapter-only", help="Write a GGUF LoRA, without the base model.")
    ] = False,
    calibrate: Annotated[
        Path | None,
        _option("FILE", "Calibrate with an importance matrix (imatrix) from this data."),
    ] = None,
    eval: Annotated[
        Path | None, _option("FILE", "Compare with the source on this data.", "--eval")
    ] = None,
    max_kl: Annotated[
        float | None, _option("X", "Exit with 3 if that KL divergence is higher.", min=0)
    ] = None,
    column: Columns = None,
    encoding: Encoding = None,
    base: Base = None,
    device: Device = "auto",
    precision: Precision = None,
    overwrite: Overwrite = False,
    quiet: Quiet = False,
    json: Json = False,
) -> None:
    """Write a model as GGUF for llama.cpp and Ollama, or in NF4 for transformers."""
    Terminal(quiet, json).run(entrenar.quantize, **_arguments(context))


@app.command()
def inspect(
    path: Annotated[str, Argument(metavar="PATH", help="A model, adapter, run or GGUF file.")],
    quiet: Quiet = False,
    json: Json = False,
) -> None:
    """Describe a model, an adapter, a run or a GGUF file."""
    from entrenar_cli.inspect import inspect

    Terminal(quiet, json).run(inspect, path)


@app.command()
def doctor(
    device: Annotated[
        str | None, _option("NAME", f"{DEVICES} By default, all that are here.", parser=str.lower)
    ] = None,
    quiet: Quiet = False,
    json: Json = False,
) -> None:
    """Check this machine's back ends against the reference, and list what a bug report needs."""
    from entrenar_cli.doctor import doctor

    terminal = Terminal(quiet, json)
    terminal.finish(terminal.call(doctor, device), FAILED)


@app.command()
def cache(
    clear: Annotated[bool, Option("--clear", help="Empty it; runs under way go on.")] = False,
    quiet: Quiet = False,
    json: Json = False,
) -> None:
    """Show or empty the cache of kernels and tokenized data. The Hub's downloads are not in it."""
    from engine.host.cache import cache_bytes, cache_root, clear_cache

    if clear:
        clear_cache()
    path, nbytes = cache_root(), cache_bytes()
    fields = {"path": str(path), "bytes": nbytes}
    Terminal(quiet, json).print(fields, f"{path} holds {size(nbytes)}")


@app.command()
def schema(quiet: Quiet = False, json: Json = False) -> None:
    """Print the JSON Schema of a recipe, for editors."""
    from entrenar.recipe.json_schema import json_schema

    Terminal(quiet, json).print(document := json_schema(), dumps(document, indent=2))


@app.command()
def completion(
    shell: Annotated[
        Literal["bash", "zsh", "fish"], Argument(metavar="SHELL", help="bash, zsh or fish.")
    ],
    quiet: Quiet = False,
    json: Json = False,
) -> None:
    """Print the script that makes a shell complete these commands."""
    from typer.completion import get_completion_script

    script = get_completion_script(prog_name="entrenar", complete_var=COMPLETING, shell=shell)
    Terminal(quiet, json).print({"script": script}, script)


def _arguments(context: typer.Context) -> dict[str, Any]:
    """Return the flags that are given, as the keywords of the library's function of that name."""
    given = {name: x for name, x in context.params.items() if x not in (None, (), [])}
    return {name: x for name, x in given.items() if name not in ("quiet", "json")}


def _overrides(settings: list[str] | None) -> list["Override"]:
    from entrenar_cli.overrides import parse_override

    return list(map(parse_override, settings or []))


def _refuse_given(context: typer.Context, reason: str, *names: str) -> None:
    for name in names:
        if (source := context.get_parameter_source(name)) and source.name == "COMMANDLINE":
            context.fail(f"--{name.replace('_', '-')} has no effect {reason}")
