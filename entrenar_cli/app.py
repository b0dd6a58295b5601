"""The commands and their flags. It imports nothing heavy, so that --help answers at once."""

import time
from json import dumps
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, NamedTuple

import typer
from typer import Argument, Option

from entrenar_cli.choices import (
    UNCALIBRATED,
    ComputeType,
    DataFlags,
    FileType,
    MergeMethod,
    Shell,
    Starter,
    WeightType,
)
from entrenar_cli.terminal import Terminal

if TYPE_CHECKING:
    from engine.ranks.team import Team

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

RecipeFile = Annotated[Path, Argument(metavar="RECIPE", help="A YAML recipe.")]
Model = Annotated[
    str, Argument(metavar="MODEL", help="A Hub id, a model, adapter or run folder, or a GGUF file.")
]
Base = Annotated[
    str | None, Option(metavar="MODEL", help="Instead of the base that an adapter names.")
]
Settings = Annotated[
    list[str] | None,
    Option("--set", metavar="KEY=VALUE", help="Override a recipe key. Repeatable."),
]
Columns = Annotated[
    list[str] | None,
    Option(
        "--column",
        metavar="NAME=FIELD",
        help="Map a column, as in label=category; FIELD=null ignores one. Repeatable.",
    ),
]
Encoding = Annotated[
    str | None, Option(metavar="NAME", help="The data's text encoding, if it is not UTF-8.")
]
Device = Annotated[str, Option(metavar="NAME", parser=str.lower, help=DEVICES)]
Precision = Annotated[
    ComputeType, Option(case_sensitive=False, help="The type to hold weights and compute in.")
]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace an existing output.")]
Quiet = Annotated[bool, Option("--quiet", "-q", help="Print only the result, warnings and errors.")]
Json = Annotated[bool, Option("--json", help="Print the result as one JSON object.")]


class Invocation(NamedTuple):
    arguments: list[str]
    team: "Team | None"  # if a launcher started this process


def _show_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        Terminal().result({}, f"entrenar {version('entrenar')}")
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
    epochs: Annotated[
        int | None, Option(metavar="N", help="Passes over the data; replaces max_steps.")
    ] = None,
    batch_size: Annotated[int | None, Option(metavar="N", help="Rows in a step.")] = None,
    lr: Annotated[float | None, Option(help="The peak learning rate.")] = None,
    seed: Annotated[
        int | None, Option(metavar="N", help="For the row order and the first weights.")
    ] = None,
    device: Annotated[str | None, Option(metavar="NAME", help=DEVICES)] = None,
    ranks: Annotated[
        int | None,
        Option(min=1, max=MOST_RANKS, metavar="N", help="Processes to train in, one for each GPU."),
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
    started = time.monotonic()
    if resume and overwrite:
        context.fail("give either --resume or --overwrite")
    if warm:
        _refuse_given(context, "with --warm", "resume", "overwrite", "dry_run", "output")
    (arguments, team), terminal = context.obj, Terminal(quiet, json)
    if team and ranks not in (None, team.size):
        context.fail(f"--ranks is {ranks}, but the launcher started {team.size}")
    if not team and ranks not in (None, 1) and not dry_run:
        from entrenar_cli.ranks.starting import start

        raise typer.Exit(start(ranks, arguments))
    from engine.ranks.team import ALONE
    from entrenar_cli.commands import train
    from entrenar_cli.recipe.loading import load_recipe
    from entrenar_cli.recipe.origins import Override

    overrides = [Override.parse(text) for text in settings or []]
    flags = [
        Override("output", output and str(output), "--output"),
        Override("training.epochs", epochs, "--epochs"),
        Override("training.batch_size", batch_size, "--batch-size"),
        Override("optimizer.lr", lr, "--lr"),
        Override("training.seed", seed, "--seed"),
        Override("device", device, "--device"),
    ]
    overrides += [flag for flag in flags if flag.value is not None]
    if epochs is not None:
        if any(x.key == "training.max_steps" and x.value for x in overrides):
            context.fail("give either --epochs or --set training.max_steps")
        overrides.append(Override("training.max_steps", None, "--epochs"))
    loaded, team = load_recipe(recipe, overrides), team or ALONE
    if warm:
        train.warm(loaded, team, terminal)
    else:
        chosen = train.Flags(resume, overwrite, dry_run, ranks or team.size, started)
        train.run(loaded, chosen, team, terminal)


@app.command()
def init(
    data: Annotated[Path, Option(metavar="FILE", help="The rows or the text to train on.")],
    model: Annotated[
        str, Option("--model", metavar="MODEL", help="A Hub id or a model folder.")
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
    from entrenar_cli.commands.init import run

    run(
        model,
        data,
        template.value,
        DataFlags(column, encoding),
        output,
        overwrite,
        Terminal(quiet, json),
    )


@app.command()
def validate(
    recipe: RecipeFile,
    settings: Settings = None,
    show: Annotated[
        int, Option(min=0, metavar="N", help="Display N rows, with their trained tokens marked.")
    ] = 0,
    quiet: Quiet = False,
    json: Json = False,
) -> None:
    """Check a recipe and every data row, without loading weights."""
    from entrenar_cli.commands.validate import run
    from entrenar_cli.recipe.loading import load_recipe
    from entrenar_cli.recipe.origins import Override

    overrides = [Override.parse(text) for text in settings or []]
    run(load_recipe(recipe, overrides), show, Terminal(quiet, json))


@app.command()
def plan(
    recipe: RecipeFile,
    settings: Settings = None,
    device: Annotated[
        str | None, Option(metavar="NAME", help=f"{DEVICES} A CUDA GPU need not be here.")
    ] = None,
    memory: Annotated[
        str | None, Option(metavar="SIZE", help="Such as 24GiB; by default what is free.")
    ] = None,
    ranks: Annotated[
        int, Option(min=1, max=MOST_RANKS, metavar="N", help="Plan for each of that many.")
    ] = 1,
    graph: Annotated[bool, Option("--graph", help="Also show what each pass did.")] = False,
    quiet: Quiet = False,
    json: Json = False,
) -> None:
    """Show a run's peak memory under each checkpoint policy, without loading weights."""
    from entrenar_cli.commands.plan import run
    from entrenar_cli.recipe.loading import load_recipe
    from entrenar_cli.recipe.origins import Override

    overrides = [Override.parse(text) for text in settings or []]
    overrides += [] if device is None else [Override("device", device, "--device")]
    run(load_recipe(recipe, overrides), memory, ranks, graph, Terminal(quiet, json))


@app.command("eval")
def evaluate(
    context: typer.Context,
    model: Model,
    data: Annotated[Path, Option(metavar="FILE", help="Rows, or plain text.")],
    column: Columns = None,
    encoding: Encoding = None,
    generate: Annotated[
        bool, Option("--generate", help="Also generate answers and score exact match.")
    ] = False,
    extract: Annotated[
        str | None, Option(metavar="REGEX", help="Compare only this pattern's first group.")
    ] = None,
    max_new_tokens: Annotated[
        int | None,
        Option(min=1, metavar="N", help="The longest answer; by default the references set it."),
    ] = None,
    limit: Annotated[
        int | None, Option(min=1, metavar="N", help="Generate for the first N rows only.")
    ] = None,
    base: Base = None,
    device: Device = "auto",
    precision: Precision = ComputeType.AUTO,
    quiet: Quiet = False,
    json: Json = False,
) -> None:
    """Measure loss, perplexity and accuracy, or a classifier's scores, on a data file."""
    if not generate:
        _refuse_given(context, "without --generate", "extract", "max_new_tokens", "limit")
    from entrenar_cli.commands.evaluate import ExactMatch, run

    exact_match = ExactMatch(extract, max_new_tokens, limit) if generate else None
    run(
        model,
        base,
        data,
        DataFlags(column, encoding),
        exact_match,
        device,
        precision,
        Terminal(quiet, json),
    )


@app.command()
def generate(
    context: typer.Context,
    model: Model,
    prompt: Annotated[
        str | None, Argument(metavar="[PROMPT]", help="What to answer; - reads standard input.")
    ] = None,
    data: Annotated[
        Path | None, Option(metavar="FILE", help="Answer every row of this file instead.")
    ] = None,
    output: Annotated[
        Path | None,
        Option("--output", "-o", help="For those answers: .jsonl, .json, .csv or .tsv."),
    ] = None,
    column: Columns = None,
    encoding: Encoding = None,
    system: Annotated[str | None, Option(metavar="TEXT", help="A system prompt.")] = None,
    raw: Annotated[
        bool, Option("--raw", help="Continue the prompt, without the chat template.")
    ] = False,
    max_new_tokens: Annotated[
        int, Option(min=1, metavar="N", help="The longest answer to generate.")
    ] = 256,
    temperature: Annotated[
        float, Option(min=0, max=100, metavar="T", help="Sample; 0 is greedy.")
    ] = 0,
    seed: Annotated[
        int | None, Option(min=0, metavar="N", help="Make sampling repeatable.")
    ] = None,
    base: Base = None,
    device: Device = "auto",
    precision: Precision = ComputeType.AUTO,
    overwrite: Overwrite = False,
    quiet: Quiet = False,
    json: Json = False,
) -> None:
    """Stream an answer to a prompt or predict its label, or do so for every row of a file."""
    if raw:
        _refuse_given(context, "with --raw", "system")
    if not temperature:
        _refuse_given(context, "without --temperature", "seed")
    if data is None:
        _refuse_given(context, "without --data", "output", "overwrite", "column", "encoding")
    from entrenar_cli.commands.generate import Request, answer_file, answer_prompt

    given = _given(context, "system", "raw", "max_new_tokens", "temperature")
    request = Request(
        model,
        base,
        device,
        precision,
        system,
        raw,
        max_new_tokens,
        temperature,
        seed,
        DataFlags(column, encoding),
        given,
    )
    if prompt is not None and data is None:
        answer_prompt(request, prompt, Terminal(quiet, json))
    elif prompt is None and data and output:
        answer_file(request, data, output, overwrite, Terminal(quiet, json))
    else:
        context.fail("give either a PROMPT, or --data FILE with -o OUT.jsonl")


@app.command()
def merge(
    inputs: Annotated[
        list[str],
        Argument(metavar="INPUT...", help="Models, adapters or runs; or one mergekit YAML file."),
    ],
    output: Annotated[Path, Option("--output", "-o", help="The folder for the merged model.")],
    method: Annotated[
        MergeMethod | None,
        Option(metavar="NAME", help=f"{', '.join(MergeMethod)}. By default linear."),
    ] = None,
    base: Annotated[
        str | None,
        Option(metavar="MODEL", help="What changes are measured from, and adapters applied to."),
    ] = None,
    weights: Annotated[
        list[str] | None,
        Option(
            metavar="W,W...", help="For each input; by default 1. For slerp, the second's share."
        ),
    ] = None,
    density: Annotated[
        list[str] | None,
        Option(
            metavar="D,D...", help="The share of each change that ties or DARE keeps; by default 1."
        ),
    ] = None,
    seed: Annotated[
        int | None, Option(min=0, metavar="N", help="For DARE and for rounding; by default 0.")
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
    from entrenar_cli.commands.merge import Flags, run

    flags = Flags(method and method.value, base, weights or None, density or None)
    run(inputs, flags, dtype, seed, output, device, overwrite, Terminal(quiet, json))


@app.command()
def quantize(
    context: typer.Context,
    model: Annotated[
        str, Argument(metavar="MODEL", help="A Hub id, or a model, adapter or run folder.")
    ],
    output: Annotated[Path, Option("--output", "-o", help="A GGUF file; for nf4, a folder.")],
    file_type: Annotated[
        FileType | None,
        Option(
            "--type",
            metavar="TYPE",
            case_sensitive=False,
            help=f"{', '.join(FileType)}. By default q4_k_m, or f16 with --adapter-only.",
        ),
    ] = None,
    adapter_only: Annotated[
        bool, Option("--adapter-only", help="Write a GGUF LoRA, without the base model.")
    ] = False,
    calibrate: Annotated[
        Path | None, Option(metavar="FILE", help="Round so as to do least harm on data like this.")
    ] = None,
    data: Annotated[
        Path | None, Option("--eval", metavar="FILE", help="Compare with the source on this data.")
    ] = None,
    max_kl: Annotated[
        float | None,
        Option(min=0, metavar="X", help="Exit with 3 if that KL divergence is higher."),
    ] = None,
    column: Columns = None,
    encoding: Encoding = None,
    base: Base = None,
    device: Device = "auto",
    precision: Precision = ComputeType.AUTO,
    overwrite: Overwrite = False,
    quiet: Quiet = False,
    json: Json = False,
) -> None:
    """Write a model as GGUF for llama.cpp and Ollama, or in NF4 for transformers."""
    kind = (file_type or (FileType.F16 if adapter_only else FileType.Q4_K_M)).value
    if data is None:
        _refuse_given(context, "without --eval", "max_kl")
    if data is None and calibrate is None:
        _refuse_given(context, "without --eval or --calibrate", "precision", "column", "encoding")
    if adapter_only or kind in UNCALIBRATED:
        _refuse_given(context, "with --adapter-only" if adapter_only else f"on {kind}", "calibrate")
    from entrenar_cli.commands.quantize import Flags, run

    flags = Flags(
        model,
        base,
        kind,
        adapter_only,
        calibrate,
        data,
        max_kl,
        DataFlags(column, encoding),
        device,
        precision,
    )
    run(flags, output, overwrite, Terminal(quiet, json))


@app.command()
def inspect(
    path: Annotated[str, Argument(metavar="PATH", help="A model, adapter, run or GGUF file.")],
    quiet: Quiet = False,
    json: Json = False,
) -> None:
    """Describe a model, an adapter, a run or a GGUF file."""
    from entrenar_cli.commands.inspect import run

    run(path, Terminal(quiet, json))


@app.command()
def doctor(
    device: Annotated[
        str | None,
        Option(metavar="NAME", parser=str.lower, help=f"{DEVICES} By default, all that are here."),
    ] = None,
    quiet: Quiet = False,
    json: Json = False,
) -> None:
    """Check this machine's back ends against the reference, and list what a bug report needs."""
    from entrenar_cli.commands.doctor import run

    run(device, Terminal(quiet, json))


@app.command()
def cache(
    clear: Annotated[bool, Option("--clear", help="Empty it; runs under way go on.")] = False,
    quiet: Quiet = False,
    json: Json = False,
) -> None:
    """Show or empty the cache of kernels and tokenised data. The Hub's downloads are not in it."""
    from entrenar_cli.commands.cache import run

    run(clear, Terminal(quiet, json))


@app.command()
def schema(quiet: Quiet = False, json: Json = False) -> None:
    """Print the JSON Schema of a recipe, for editors."""
    from entrenar_cli.recipe.json_schema import json_schema

    Terminal(quiet, json).result(document := json_schema(), dumps(document, indent=2))


@app.command()
def completion(
    shell: Annotated[Shell, Argument(metavar="SHELL", help="bash, zsh or fish.")],
    quiet: Quiet = False,
    json: Json = False,
) -> None:
    """Print the script that makes a shell complete these commands."""
    from typer.completion import get_completion_script

    script = get_completion_script(prog_name="entrenar", complete_var=COMPLETING, shell=shell)
    Terminal(quiet, json).result({"script": script}, script)


def _given(context: typer.Context, *parameters: str) -> list[str]:
    """The flags of those that are on the command line."""
    sources = {name: context.get_parameter_source(name) for name in parameters}
    return [
        f"--{name.replace('_', '-')}"
        for name, x in sources.items()
        if x and x.name == "COMMANDLINE"
    ]


def _refuse_given(context: typer.Context, reason: str, *parameters: str) -> None:
    for flag in _given(context, *parameters):
        context.fail(f"{flag} has no effect {reason}")
