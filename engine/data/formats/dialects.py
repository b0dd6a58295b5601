"""The names that other tools and APIs use for a row's fields, a message's keys and its parts.

Names are in lower case, and each maps to our own: OpenAI's, as transformers' chat templates take
them. A file need not keep to one dialect.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

ROLES = ("system", "user", "assistant", "tool")
CALL = "tool_call"  # a role or a part whose content is a call of a tool
ANSWERING = ("assistant", CALL)


@dataclass(frozen=True)
class Dialect:
    """The names that one tool or API uses, where they differ from ours."""

    fields: Mapping[str, str] = field(default_factory=dict)  # of a row
    keys: Mapping[str, str] = field(default_factory=dict)  # of a message or a part
    roles: Mapping[str, str] = field(default_factory=dict)
    # Maps a part's `type`, or its only key, to text, reasoning, tool_call or tool_result.
    parts: Mapping[str, str] = field(default_factory=dict)
    # Keys of a call, a result or a tool's definition.
    tool_keys: Mapping[str, str] = field(default_factory=dict)
    # Loss-mask flags of a message or a part, each with the value that means "train on this".
    masks: Mapping[str, bool] = field(default_factory=dict)
    character_masks: tuple[str, ...] = ()  # keys of a message, for ranges of its text
    wrappers: tuple[str, ...] = ()  # keys that only enclose a request, a text or tools
    metadata: tuple[str, ...] = ()  # keys of a message or a part that no model is meant to see


DIALECTS = {
    "OpenAI": Dialect(
        fields={
            "functions": "tools",
            "preferred_output": "chosen",
            "non_preferred_output": "rejected",
        },
        keys={"function_call": "tool_calls"},
        roles={"developer": "system", "function": "tool"},
        parts={"text": "text", "input_text": "text", "output_text": "text"},
        masks={"weight": True},
        wrappers=("input", "function"),
        metadata=("annotations", "finish_reason", "logprobs", "system_fingerprint", "usage"),
    ),
    "Anthropic": Dialect(
        keys={"thinking": "reasoning_content"},
        parts={"thinking": "reasoning", "tool_use": CALL, "tool_result": "tool_result"},
        tool_keys={"input": "arguments", "input_schema": "parameters", "tool_use_id": "id"},
        metadata=("cache_control", "caller", "citations", "is_error", "signature", "stop_reason"),
    ),
    "Bedrock": Dialect(
        fields={"toolconfig": "tools"},
        parts={"reasoningcontent": "reasoning", "tooluse": CALL, "toolresult": "tool_result"},
        tool_keys={"inputschema": "parameters", "tooluseid": "id"},
        wrappers=("json", "reasoningtext", "tools", "toolspec"),
        metadata=("cachepoint", "status"),
    ),
    "Vertex": Dialect(
        fields={"systeminstruction": "system", "system_instruction": "system"},
        keys={"parts": "content"},
        roles={"model": "assistant"},
        parts={
            **dict.fromkeys(("functioncall", "tool_calls"), CALL),  # our name for function_call
            **dict.fromkeys(("functionresponse", "function_response"), "tool_result"),
        },
        tool_keys={"args": "arguments", "response": "content"},
        wrappers=("functiondeclarations", "function_declarations", "request"),
        metadata=("thoughtsignature", "thought_signature"),
    ),
    "ShareGPT": Dialect(
        fields={"system_prompt": "system", "system_message": "system"},
        keys={"from": "role", "value": "content"},
        roles={
            **dict.fromkeys(("gpt", "chatgpt", "bot", "ai"), "assistant"),
            **{"human": "user", "function_call": CALL, "observation": "tool"},
        },
        metadata=("markdown",),
    ),
    "Axolotl": Dialect(
        masks={"train": True, "training": True, "trainable": True},
        character_masks=("train_detail", "training_detail"),
    ),
    "torchtune": Dialect(roles={"ipython": "tool"}, masks={"masked": False}, metadata=("eot",)),
    "ms-swift": Dialect(
        fields={"rejected_response": "rejected", "rejected_messages": "rejected"},
        roles={"tool_call": CALL, "tool_response": "tool"},
        masks={"loss": True, "loss_scale": True},
    ),
    "TRL": Dialect(keys={"reasoning": "reasoning_content"}, parts={"reasoning": "reasoning"}),
    "XTuner and verl": Dialect(masks={"loss_weight": True, "loss_mask": True}),
    "OLMo": Dialect(
        keys={"function_calls": "tool_calls", "functions": "tools"}, roles={"environment": "tool"}
    ),
    "Mistral and LangChain": Dialect(metadata=("prefix", "example")),
    "WildChat": Dialect(
        metadata=("country", "hashed_ip", "header", "redacted", "state", "top_p", "toxic")
    ),
}


def _merged(table: str) -> dict[str, Any]:
    return {key: x for dialect in DIALECTS.values() for key, x in getattr(dialect, table).items()}


def _joined(names: str) -> set[str]:
    return {name for dialect in DIALECTS.values() for name in getattr(dialect, names)}


FIELD_NAMES, KEY_NAMES, ROLE_NAMES = _merged("fields"), _merged("keys"), _merged("roles")
PART_KINDS, TOOL_KEYS, MASKS = _merged("parts"), _merged("tool_keys"), _merged("masks")
CHARACTER_MASKS, WRAPPERS, METADATA = map(_joined, ("character_masks", "wrappers", "metadata"))


def is_message(value: Any, with_known_role: bool = False) -> bool:
    """Return whether a value is an object with a role and a content, in any dialect."""
    items = value.items() if isinstance(value, dict) else ()
    keys = {KEY_NAMES.get(str(key).lower(), str(key).lower()): x for key, x in items}
    is_known = str(keys.get("role")).lower() in (*ROLES, *ROLE_NAMES)
    return keys.keys() >= {"role", "content"} and (is_known or not with_known_role)
