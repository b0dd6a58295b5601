"""The arguments and flags that several commands have."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from entrenar.choices import ComputeType

DEVICES = "auto, cpu, cuda, cuda:N, webgpu or webgpu:N."


def option(metavar: str, help: str, *names: str, **settings: Any) -> Any:
    """Declare a flag that takes a value. Without `names`, it is called after its parameter."""
    return Option(*names, metavar=metavar, help=help, **settings)


RecipeFile = Annotated[Path, Argument(metavar="RECIPE", help="A YAML recipe.")]
Model = Annotated[
    str, Argument(metavar="MODEL", help="A Hub id, a model, adapter or run folder, or a GGUF file.")
]
Base = Annotated[str | None, option("MODEL", "Instead of the base that an adapter names.")]
Settings = Annotated[
    list[str] | None, option("KEY=VALUE", "Override a recipe key. Repeatable.", "--set")
]
Columns = Annotated[
    list[str] | None,
    option("NAME=FIELD", "Map a column, as in label=category; FIELD=null ignores one. Repeatable."),
]
Encoding = Annotated[str | None, option("NAME", "The data's text encoding, if it is not UTF-8.")]
Device = Annotated[str, option("NAME", DEVICES, parser=str.lower)]
Precision = Annotated[
    ComputeType | None,
    Option(case_sensitive=False, help="The type to hold weights and compute in; by default auto."),
]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace an existing output.")]
Quiet = Annotated[bool, Option("--quiet", "-q", help="Print only the result, warnings and errors.")]
Json = Annotated[bool, Option("--json", help="Print the result as one JSON object.")]
Resume = Annotated[bool, Option("--resume", help="Go on with what is in the folder, if anything.")]
System = Annotated[str | None, option("TEXT", "A system prompt.")]
ChatTemplate = Annotated[
    str | None, option("TEMPLATE", "Instead of the model's own: a Jinja file, chatml or a model.")
]

# Of eval and compare.
HeldOut = Annotated[
    Path | None, option("FILE", "Rows, or plain text; by default the run's validation rows.")
]
OfRecipe = Annotated[
    Path | None,
    option("RECIPE", "Take this recipe's validation rows, metrics and gates.", "--recipe"),
]
Metrics = Annotated[
    list[str] | None,
    option(
        "NAME",
        "exact_match, token_f1, rouge_l, chrf, json_match, tool_call_match or file.py:function. "
        "Repeatable.",
    ),
]
Gates = Annotated[
    list[str] | None,
    option("CONDITION", "Exit with 3 unless, say, 'exact_match>=0.5'. Repeatable."),
]
Generate = Annotated[bool, Option("--generate", help="Short for --metric exact_match.")]
Extract = Annotated[str | None, option("REGEX", "Compare only this pattern's first group.")]
LongestAnswer = Annotated[
    int | None, option("N", "The longest answer; by default the references set it.", min=1)
]
Limit = Annotated[int | None, option("N", "Generate for the first N rows only.", min=1)]

# Of generate and chat.
MaxNewTokens = Annotated[
    int | None, option("N", "The longest answer; by default 256 tokens.", min=1)
]
Temperature = Annotated[
    float | None, option("T", "Sample; the default, 0, is greedy.", min=0, max=100)
]
TopP = Annotated[
    float | None, option("P", "Sample from the likeliest tokens that add up to P.", min=0, max=1)
]
TopK = Annotated[int | None, option("K", "Sample from the K likeliest tokens.", min=1)]
RepetitionPenalty = Annotated[
    float | None, option("X", "Above 1, make the tokens so far less likely.")
]
Seed = Annotated[int | None, option("N", "Make sampling repeatable.", min=0)]
Tools = Annotated[Path | None, option("FILE", "A JSON list of the tools that the model may call.")]
