"""A conversation with a loaded model."""

from collections.abc import Callable, Generator, Sequence
from typing import Any, TypeAlias

from engine.data.formats import harmony
from engine.data.formats.messages import Message
from engine.data.formats.tool_calls import Tools, as_message
from entrenar.results import Result, exhaust

Answerer: TypeAlias = Callable[[Sequence[Message]], Generator[str, None, Result]]


class Chat:
    """A conversation, whose `messages` grow with each turn. `Model.chat` begins one."""

    def __init__(self, answer: Answerer, system: str | None, tools: Tools):
        self._answer, self._tools = answer, tools
        self.messages: list[Message] = [{"role": "system", "content": system}] if system else []

    @property
    def pending_calls(self) -> list[dict[str, Any]]:
        """The tool calls of the last answer that have no result yet."""
        roles = [message["role"] for message in self.messages]
        results = next((i for i, role in enumerate(reversed(roles)) if role != "tool"), 0)
        return list(self.messages[-1 - results].get("tool_calls", ())[results:]) if roles else []

    def send(self, text: str) -> str:
        """Add the user's message, or the first pending call's result, and return the answer."""
        return str(exhaust(self.stream(text)).get("text", ""))

    def stream(self, text: str) -> Generator[str, None, Result]:
        """As `send`, but yield the answer's pieces. There is none until every call has its result.

        A turn that fails, or is not read to its end, leaves the conversation as it was.
        """
        message: Message = {"role": "user", "content": text}
        if pending := self.pending_calls:
            call = {"tool_call_id": pending[0]["id"], "name": pending[0]["function"]["name"]}
            message = {"role": "tool", **call, "content": text}
        if len(pending) > 1:
            self.messages.append(message)
            return Result({})
        result = yield from self._answer([*self.messages, message])
        answer: Message = {"role": "assistant", "content": (text := result["text"])}
        if self._tools or harmony.parse(text):  # whose markup its template refuses as content
            answer = as_message(text, self._tools)
        for number, made in enumerate(answer.get("tool_calls", ())):
            # Mistral's templates insist on nine characters.
            made["id"] = f"c{len(self.messages):05}{number:03}"
        self.messages += [message, answer]
        return result
