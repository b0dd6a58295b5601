"""The commands and their flags. It imports nothing heavy, so that --help answers at once."""

from json import dumps
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, cast

import typer
from typer import Argument, Option

import entrenar
from entrenar.choices import FileType, MergeMethod, Starter, WeightType
from entrenar.text import size
from entrenar_cli.flags import (
    DEVICES,
    Base,
    ChatTemplate,
    Columns,
    Device,
    Encoding,
    Extract,
    Gates,
    Generate,
    HeldOut,
    Json,
    Limit,
    LongestAnswer,
    MaxNewTokens,
    Metrics,
    Model,
    OfRecipe,
    Overwrite,
    Precision,
    Quiet,
    RecipeFile,
    RepetitionPenalty,
    Resume,
    Seed,
    Settings,
    System,
    Temperature,
    Tools,
    TopK,
    TopP,
    option,
)
from entrenar_cli.terminal import BAD_INPUT, FAILED, GATE_FAILED, OUT_OF_TIME, Terminal

if TYPE_CHECKING:
    from entrenar.api.generation_options import GenerationOptions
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
    epochs: Annotated[
        float | None, option("N", "Passes over the data; replaces max_steps.")
    ] = None,
    batch_size: Annotated[int | None, option("N", "Rows in a step.")] = None,
    lr: Annotated[float | None, Option(help="The peak learning rate.")] = None,
    seed: Annotated[int | None, option("N", "For the row order and the first weights.")] = None,
    device: Annotated[str | None, option("NAME", DEVICES)] = None,
    ranks: Annotated[
        int | None, option("N", "Processes to train in, one for each GPU.", min=1, max=MOST_RANKS)
    ] = None,
    dry_run: Annotated[
        bool, Option("--dry-run", help="Validate and plan, without loading weights.")
    ] = False,
    warm: Annotated[bool, Option("--warm", help="Fill the caches, and write no run.")] = False,
    resume: Resume = False,
    overwrite: Overwrite = False,
    if_changed: Annotated[
        bool,
        Option(
            "--if-changed", help="Resume a run of the same recipe, data and base; replace another."
        ),
    ] = False,
    quiet: Quiet = False,
    json: Json = False,
) -> None:
    """Train an adapter, or a whole model, as a recipe says."""
    (arguments, launched), terminal = context.obj, Terminal(quiet, json)
    if warm:
        _refuse_given(
            context, "with --warm", "resume", "overwrite", "if_changed", "dry_run", "output"
        )
    if launched and ranks not in (None, launched):
        context.fail(f"--ranks is {ranks}, but the launcher started {launched}")
    if not launched and ranks not in (None, 1) and not dry_run:
        from entrenar_cli.launcher.mpiexec import start

        raise typer.Exit(start(ranks, arguments, terminal))
    from entrenar.api import train as api
    from entrenar.recipe.loading import load_recipe

    keys: dict[str, Any] = {"epochs": epochs, "batch_size": batch_size, "lr": lr, "seed": seed}
    keys |= {"output": output, "device": device, "overrides": _overrides(settings)}
    existing: dict[str, Any] = {"resume": resume, "overwrite": overwrite, "if_changed": if_changed}
    if warm:
        terminal.run(api.warm, load_recipe(recipe, **keys))
    elif dry_run:
        terminal.run(api.dry_run, load_recipe(recipe, **keys), ranks or launched or 1, **existing)
    else:
        run = terminal.call(entrenar.train, recipe, **existing, **keys)
        is_late = run.summary["status"] == "out_of_time"
        terminal.finish(run.summary, OUT_OF_TIME if is_late else GATE_FAILED)


@app.command()
def sweep(
    recipe: RecipeFile,
    tries: Annotated[
        list[str], option("KEY=V1,V2...", "The values to try for a key. Repeatable.", "--try")
    ],
    output: Annotated[Path | None, Option("--output", "-o", help="The sweep's folder.")] = None,
    metric: Annotated[
        str | None, option("NAME", "What ranks the runs; by default the validation loss.")
    ] = None,
    halving: Annotated[
        bool, Option("--halving", help="Stop the worse half of the runs early, again and again.")
    ] = False,
    settings: Settings = None,
    device: Annotated[str | None, option("NAME", DEVICES)] = None,
    resume: Resume = False,
    overwrite: Overwrite = False,
    quiet: Quiet = False,
    json: Json = False,
) -> None:
    """Train a run for each combination of some values, and say which is best."""
    from entrenar_cli.overrides import parse_tries

    options: dict[str, Any] = {"metric": metric, "halving": halving, "device": device}
    options |= {"overrides": _overrides(settings), "resume": resume, "overwrite": overwrite}
    terminal = Terminal(quiet, json)
    result = terminal.call(entrenar.sweep, recipe, parse_tries(tries), output, **options)
    is_late = any(run["status"] == "out_of_time" for run in result["runs"])
    terminal.finish(result, OUT_OF_TIME if is_late else GATE_FAILED)


@app.command()
def init(
    context: typer.Context,
    data: Annotated[Path | None, option("FILE", "The rows or the text to train on.")] = None,
    config: Annotated[
        Path | None,
        option(
            "CONFIG", "Convert a configuration of Axolotl, TRL, LLaMA-Factory or mlx-lm.", "--from"
        ),
    ] = None,
    model: Annotated[
        str, option("MODEL", "A Hub id or a model folder.", "--model")
    ] = "HuggingFaceTB/SmolLM2-135M-Instruct",
    template: Annotated[
        Starter,
        Option(
            case_sensitive=False,
            help="A task; or the weights to train, with the task that suits the data.",
        ),
    ] = Starter.LORA,
    column: Columns = None,
    encoding: Encoding = None,
    chat_template: ChatTemplate = None,
    teacher: Annotated[str | None, option("MODEL", "The teacher, for distillation.")] = None,
    output: Annotated[Path, Option("--output", "-o", help="The recipe.")] = Path("recipe.yaml"),
    overwrite: Overwrite = False,
    quiet: Quiet = False,
    json: Json = False,
) -> None:
    """Write a commented recipe that suits a data file, or that means what another tool's does."""
    terminal = Terminal(quiet, json)
    if config:
        from entrenar.api.convert import convert

        _refuse_given(
            context, "with --from", "data", "column", "encoding", "chat_template", "teacher"
        )
        other = model if _is_given(context, "model") else None
        task = template.value if _is_given(context, "template") else None
        result = terminal.call(convert, config, other, task, output, overwrite)
        return terminal.finish(result, BAD_INPUT)
    if not data:
        context.fail("give either --data FILE or --from CONFIG")
    from entrenar.api.init import init

    terminal.run(
        init, model, data, template, column, encoding, chat_template, teacher, output, overwrite
    )


@app.command()
def validate(
    recipe: RecipeFile,
    settings: Settings = None,
    show: Annotated[
        int, option("N", "Display N rows, with their trained tokens marked.", min=0)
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
    device: Annotated[str | None, option("NAME", f"{DEVICES} A CUDA GPU need not be here.")] = None,
    memory: Annotated[str | None, option("SIZE", "Such as 24GiB; by default what is free.")] = None,
    ranks: Annotated[int, option("N", "Plan for each of that many.", min=1, max=MOST_RANKS)] = 1,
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
    data: HeldOut = None,
    recipe: OfRecipe = None,
    metric: Metrics = None,
    gate: Gates = None,
    output: Annotated[
        Path | None, Option("--output", "-o", help="For the rows, each with its scores.")
    ] = None,
    generate: Generate = False,
    extract: Extract = None,
    max_new_tokens: LongestAnswer = None,
    limit: Limit = None,
    column: Columns = None,
    encoding: Encoding = None,
    system: System = None,
    chat_template: ChatTemplate = None,
    base: Base = None,
    device: Device = "auto",
    precision: Precision = None,
    overwrite: Overwrite = False,
    quiet: Quiet = False,
    json: Json = False,
) -> None:
    """Measure a model's loss and other metrics, show its errors, and apply gates."""
    Terminal(quiet, json).run(entrenar.evaluate, **_arguments(context))


@app.command()
def compare(
    context: typer.Context,
    models: Annotated[
        list[str], Argument(metavar="MODEL MODEL...", help="Each is compared with the first.")
    ],
    data: HeldOut = None,
    recipe: OfRecipe = None,
    metric: Metrics = None,
    gate: Gates = None,
    output: Annotated[
        Path | None, Option("--output", "-o", help="For a page of the answers that differ.")
    ] = None,
    generate: Generate = False,
    extract: Extract = None,
    max_new_tokens: LongestAnswer = None,
    limit: Limit = None,
    column: Columns = None,
    encoding: Encoding = None,
    system: System = None,
    chat_template: ChatTemplate = None,
    base: Base = None,
    device: Device = "auto",
    precision: Precision = None,
    overwrite: Overwrite = False,
    quiet: Quiet = False,
    json: Json = False,
) -> None:
    """Score models on the same rows, and say whether their differences are more than chance."""
    arguments = _arguments(context)
    Terminal(quiet, json).run(entrenar.compare, *arguments.pop("models"), **arguments)


@app.command()
def generate(
    context: typer.Context,
    model: Model,
    prompt: Annotated[
        str | None, Argument(metavar="[PROMPT]", help="What to answer; - reads standard input.")
    ] = None,
    data: Annotated[Path | None, option("FILE", "Answer every row of this file instead.")] = None,
    output: Annotated[
        Path | None,
        Option("--output", "-o", help="For those answers: .jsonl, .json, .csv or .tsv."),
    ] = None,
    column: Columns = None,
    encoding: Encoding = None,
    system: System = None,
    tools: Tools = None,
    raw: Annotated[
        bool, Option("--raw", help="Continue the prompt, without the chat template.")
    ] = False,
    max_new_tokens: MaxNewTokens = None,
    temperature: Temperature = None,
    top_p: TopP = None,
    top_k: TopK = None,
    repetition_penalty: RepetitionPenalty = None,
    seed: Seed = None,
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

    terminal, options = Terminal(quiet, json), _generation_options(context)
    opened = terminal.call(entrenar.Model, model, base, device, precision or "auto")
    if data and output:
        files: dict[str, Any] = {"column": column, "encoding": encoding, "overwrite": overwrite}
        terminal.run(opened.generate_file, data, output, **files, **options)
    else:
        stream(opened, prompt or "", terminal, **options)


@app.command()
def embed(
    model: Model,
    data: Annotated[Path, option("FILE", "The rows whose text is embedded.")],
    output: Annotated[Path, Option("--output", "-o", help="The .npy file, with a row for each.")],
    column: Columns = None,
    encoding: Encoding = None,
    prompt_name: Annotated[
        str | None, option("NAME", "The model's prompt to put first, such as query or document.")
    ] = None,
    dimensions: Annotated[int | None, option("N", "Keep only a vector's first N values.")] = None,
    normalize: Annotated[
        bool, Option("--normalize", help="Scale each vector to length 1.")
    ] = False,
    base: Base = None,
    device: Device = "auto",
    precision: Precision = None,
    overwrite: Overwrite = False,
    quiet: Quiet = False,
    json: Json = False,
) -> None:
    """Write a vector for the text of every row of a file."""
    terminal = Terminal(quiet, json)
    opened = terminal.call(entrenar.Model, model, base, device, precision or "auto")
    options: dict[str, Any] = {"column": column, "encoding": encoding, "overwrite": overwrite}
    options |= {"prompt_name": prompt_name, "dimensions": dimensions, "normalize": normalize}
    terminal.run(opened.embed_file, data, output, **options)


@app.command()
def chat(
    context: typer.Context,
    model: Model,
    system: System = None,
    tools: Tools = None,
    max_new_tokens: MaxNewTokens = None,
    temperature: Temperature = None,
    top_p: TopP = None,
    top_k: TopK = None,
    repetition_penalty: RepetitionPenalty = None,
    seed: Seed = None,
    base: Base = None,
    device: Device = "auto",
    precision: Precision = None,
    quiet: Quiet = False,
    json: Json = False,
) -> None:
    """Talk to a model, with a turn on each line of standard input."""
    from entrenar_cli.chat import chat

    terminal = Terminal(quiet, json)
    opened = terminal.call(entrenar.Model, model, base, device, precision or "auto")
    chat(opened, terminal, **_generation_options(context))


@app.command()
def merge(
    context: typer.Context,
    inputs: Annotated[
        list[str],
        Argument(metavar="INPUT...", help="Models, adapters or runs; or one mergekit YAML file."),
    ],
    output: Annotated[Path, Option("--output", "-o", help="The folder for the merged model.")],
    method: Annotated[
        MergeMethod | None, option("NAME", f"{', '.join(MergeMethod)}. By default linear.")
    ] = None,
    base: Annotated[
        str | None, option("MODEL", "What changes are measured from, and adapters applied to.")
    ] = None,
    weights: Annotated[
        list[str] | None,
        option("W,W...", "For each input; by default 1. For slerp, the second's share."),
    ] = None,
    density: Annotated[
        list[str] | None,
        option("D,D...", "The share of each change that ties or DARE keeps; by default 1."),
    ] = None,
    seed: Annotated[
        int | None, option("N", "For DARE and for rounding; by default 0.", min=0)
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
        option(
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
        option("FILE", "Calibrate with an importance matrix (imatrix) from this data."),
    ] = None,
    eval: Annotated[
        Path | None, option("FILE", "Compare with the source on this data.", "--eval")
    ] = None,
    max_kl: Annotated[
        float | None, option("X", "Exit with 3 if that KL divergence is higher.", min=0)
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
def push(
    context: typer.Context,
    path: Annotated[
        list[Path], Argument(metavar="PATH...", help="A run, an adapter, a model, or GGUF files.")
    ],
    repo: Annotated[str, Argument(metavar="REPO", help="Its id on the Hub, such as owner/name.")],
    public: Annotated[
        bool, Option("--public", help="Publish it; by default it is private.")
    ] = False,
    base: Annotated[
        str | None, option("HUB_ID", "The base model, for one that is a folder here.")
    ] = None,
    license: Annotated[
        str | None, option("ID", "Such as apache-2.0; by default the base's.")
    ] = None,
    dry_run: Annotated[
        bool, Option("--dry-run", help="Show the files and the card, and upload nothing.")
    ] = False,
    quiet: Quiet = False,
    json: Json = False,
) -> None:
    """Upload a result to the Hugging Face Hub, with its model card."""
    Terminal(quiet, json).run(entrenar.push, **_arguments(context))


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
        str | None, option("NAME", f"{DEVICES} By default, all that are here.", parser=str.lower)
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
    """Show or empty the cache of kernels, tokens and baselines, but not the Hub's downloads."""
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


def _generation_options(context: typer.Context) -> "GenerationOptions":
    from entrenar.api.generation_options import GenerationOptions

    names = GenerationOptions.__annotations__
    return cast(GenerationOptions, {k: x for k, x in context.params.items() if k in names})


def _overrides(settings: list[str] | None) -> list["Override"]:
    from entrenar_cli.overrides import parse_override

    return list(map(parse_override, settings or []))


def _is_given(context: typer.Context, name: str) -> bool:
    return bool((source := context.get_parameter_source(name)) and source.name == "COMMANDLINE")


def _refuse_given(context: typer.Context, reason: str, *names: str) -> None:
    for name in names:
        if _is_given(context, name):
            context.fail(f"--{name.replace('_', '-')} has no effect {reason}")
