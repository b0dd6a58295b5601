"""`entrenar chat`: reading a user's turns from standard input, and printing the answers."""

import sys
from collections.abc import Iterator
from contextlib import suppress
from typing import Unpack

from engine.errors import InputError
from engine.events import info, warn
from entrenar.api.chat import Chat
from entrenar.api.generation_options import GenerationOptions
from entrenar.api.model import Model
from entrenar.results import Result, exhaust
from entrenar.text import one_line, plain
from entrenar_cli.streaming import answer_writer
from entrenar_cli.terminal import Terminal, log, write

HELP = "End a line with \\ to go on. /clear starts again; /exit or Ctrl-D ends the chat."


def chat(model: Model, terminal: Terminal, **options: Unpack[GenerationOptions]) -> None:
    """Hold a conversation. Each line is the user's turn or, after a tool call, its result."""
    is_interactive = bool(sys.stdin and sys.stdin.isatty())
    show = answer_writer(is_shown=not terminal.as_json)

    def converse() -> Result:
        conversation = model.chat(**options)
        opening = list(conversation.messages)
        info(*[HELP] * is_interactive)
        for text in _turns(conversation, is_interactive):
            if text.strip() == "/exit":
                break
            if text.strip() == "/clear":
                conversation.messages[:] = opening
                continue
            try:
                result = exhaust(conversation.stream(text), show)
            except InputError as error:
                if not is_interactive:
                    raise
                log(f"error: {one_line(error.message)}; that turn is left out")
                continue
            show("\n" if result else "")
            if result.get("finish_reason") == "length":
                warn("‹max_new_tokens› or the model's context cut an answer short")
        return Result({"messages": conversation.messages})

    terminal.run(converse)


def _turns(conversation: Chat, is_interactive: bool) -> Iterator[str]:
    """Yield the texts on standard input, without blank lines."""
    lines: list[str] = []
    while sys.stdin:
        if is_interactive:
            calls = conversation.pending_calls
            prompt = f"result of {calls[0]['function']['name']}> " if calls else "> "
            with suppress(OSError):
                write("... " if lines else plain(one_line(prompt)), sys.stderr, end="")
        try:
            line = sys.stdin.readline()
            line.encode()  # Python may have escaped bytes that it could not decode
        except UnicodeError:
            raise InputError(f"standard input is not {sys.stdin.encoding} text") from None
        text = line.removeprefix("\ufeff").rstrip("\r\n")
        lines.append(text.removesuffix("\\"))
        if not text.endswith("\\"):
            yield from filter(str.strip, ["\n".join(lines)])
            lines = []
        if not line:
            return
