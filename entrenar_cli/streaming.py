"""`entrenar generate` for one prompt: reading it, and printing the answer as it comes."""

import sys
from collections.abc import Callable
from typing import Unpack

from engine.data.values import LONGEST_ROW
from engine.errors import InputError
from engine.events import info
from entrenar.api.generation_options import GenerationOptions
from entrenar.api.model import Model
from entrenar.results import Result, exhaust
from entrenar.text import plain
from entrenar_cli.terminal import Terminal, write


def stream(
    model: Model, prompt: str, terminal: Terminal, **options: Unpack[GenerationOptions]
) -> None:
    """Print a model's answer as it comes."""
    show = answer_writer(is_streamed := not terminal.as_json and not model.predicts_labels)

    def answer() -> Result:
        result = exhaust(model.stream(_read_prompt() if prompt == "-" else prompt, **options), show)
        show("\n")
        if not model.predicts_labels:
            info(result.text)
        return Result(result, "" if is_streamed else result.text)

    terminal.run(answer)


def answer_writer(is_shown: bool) -> Callable[[str], None]:
    """Return a writer of answers: exact to a pipe, with control codes escaped to a terminal."""
    output = sys.stdout

    def show(piece: str) -> None:
        if is_shown:
            write(plain(piece) if output.isatty() else piece, output, end="")

    return show


def _read_prompt() -> str:
    """Read a prompt from standard input, without the line break that ends it."""
    try:
        text = sys.stdin.read(LONGEST_ROW + 1) if sys.stdin else ""
    except UnicodeDecodeError as error:
        raise InputError(f"standard input is not {error.encoding} text") from None
    if not text.strip() or len(text) > LONGEST_ROW:
        raise InputError(f"standard input must hold a prompt of 1 to {LONGEST_ROW:,} characters")
    return text.removeprefix("\ufeff").replace("\r\n", "\n").removesuffix("\n")
