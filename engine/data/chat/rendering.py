"""Checks that a chat template has left out nothing of a conversation."""

import json
import re
from collections import Counter
from functools import cached_property

from engine.data.chat.template import ChatTemplate, Tools
from engine.data.formats.messages import STANDARD_KEYS, Message, text_of
from engine.data.formats.parts import REASONING
from engine.data.formats.tools import function_names
from engine.data.formats.unused_fields import ignore_hint, is_metadata
from engine.data.rows import Conversation
from engine.data.values import is_empty, strings_in
from engine.errors import InputError

OTHER_TEMPLATE = "choose another with data.chat_template"
REASONING_TAG = re.compile("think|thought|channel", re.I)


class Rendering:
    """A conversation with its rendered text, which can be checked for dropped content.

    Three things may be missing from the text, as they are at inference: what the template trims or
    cuts at a named tag, the reasoning of earlier turns, and the text beside a tool call.
    """

    def __init__(self, template: ChatTemplate, row: Conversation, is_prompt: bool = False):
        self.template, self.row, self.is_prompt = template, row, is_prompt
        self.text = self._render(row.tools)
        self.calls_without_text = 0

    def require_complete(self) -> None:
        self._require_variables()
        self._require_tools()
        messages = self.row.messages
        last = max((i for i, x in enumerate(messages) if x["role"] == "assistant"), default=-1)
        for turn, message in enumerate(messages):
            is_earlier = message["role"] == "assistant" and (turn < last or self.is_prompt)
            if len(message) > 2:
                self._require_keys(turn, message, is_earlier)
            if self._shows_content(message, is_earlier):
                continue
            if "tool_calls" not in message:
                problem = f"the chat template leaves out text of message {turn} ({message['role']})"
                raise InputError(f"{problem}; {OTHER_TEMPLATE}")
            self.calls_without_text += 1

    def _render(self, tools: Tools) -> str:
        row, render = self.row, self.template.render
        return render(row.messages, tools, row.variables, open_answer=self.is_prompt)

    def _require_variables(self) -> None:
        for name, value in self.row.variables.items():
            # A switch such as enable_thinking says nothing that the messages do not show.
            if name not in self.template.variables and not (is_empty(value) or type(value) is bool):
                key = "chat_template_kwargs"
                problem = f"the chat template has no variable '{name}' for {key} to set"
                raise InputError(f"{problem}; {OTHER_TEMPLATE}; {ignore_hint(key)}")

    def _require_tools(self) -> None:
        messages = self.row.messages
        if self.row.tools and self.text == self._render(None):
            advice = f"{OTHER_TEMPLATE}; if the system prompt has them, {ignore_hint('tools')}"
            raise InputError(f"the chat template ignores tools; {advice}")
        calls = Counter(name for x in messages for name in function_names(x.get("tool_calls")))
        if name := next((x for x, count in calls.items() if self.text.count(x) < count), None):
            problem = f"the chat template leaves out a tool call of {name}"
            raise InputError(f"{problem}; {OTHER_TEMPLATE}")

    def _require_keys(self, turn: int, message: Message, is_earlier: bool) -> None:
        for key, value in message.items():
            is_read = key in STANDARD_KEYS or key in self.template.keys
            if not is_read and (key, turn) != ("tools", 0) and not is_metadata(key, value):
                problem = f"message {turn} has '{key}', which nothing reads"
                raise InputError(f"{problem}; {ignore_hint(key)}")
        if not is_earlier and not self._shows(message.get(REASONING, "")):
            problem = f"the chat template leaves out the reasoning of message {turn}"
            raise InputError(f"{problem}; {OTHER_TEMPLATE}; {ignore_hint(REASONING)}")

    def _shows_content(self, message: Message, is_earlier: bool) -> bool:
        if isinstance(content := message["content"], str) and content in self.text:
            return True
        texts = [content] if isinstance(content, str) else _texts(message)
        return all(self._shows(text) or self._shows_pieces(text, is_earlier) for text in texts)

    def _shows_pieces(self, text: str, is_earlier: bool) -> bool:
        """Return whether the rendering has a text's pieces between known tags, such as </think>."""
        separators = sorted(self.template.separators, key=len, reverse=True)
        pieces = re.split("|".join(map(re.escape, separators)) or "(?!)", text)
        is_reasoning = any(REASONING_TAG.search(x) for x in separators if x in text)
        return all(map(self._shows, pieces[-1:] if is_earlier and is_reasoning else pieces))

    def _shows(self, content: str) -> bool:
        """Return whether the rendering has a text, with any spacing, plain or quoted as JSON."""
        if (content := content.strip()) in self.text:
            return True
        quoted = (json.dumps(content, ensure_ascii=x)[1:-1] for x in (False, True))
        return any("".join(x.split()) in self._without_spaces for x in (content, *quoted))

    @cached_property
    def _without_spaces(self) -> str:
        return "".join(self.text.split())


def _texts(message: Message) -> list[str]:
    """Return the texts of a message's parts, or the strings in a tool's result."""
    content = message["content"]
    return [x["text"] for x in content] if text_of(message) else list(strings_in(content))
