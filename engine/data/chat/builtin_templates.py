"""Chat templates that a recipe or a merge configuration can choose by name."""

from pathlib import Path

from engine.formats.tokenizer import SavedTemplate

# Tools are in the Hermes format, whose calls vLLM and llama.cpp parse.
CHATML = r"""{%- set has_system = messages[0].role == "system" %}
{%- if has_system or tools %}
    {{- "<|im_start|>system\n" }}
    {%- if has_system %}
        {{- messages[0].content + ("\n\n" if tools else "") }}
    {%- endif %}
    {%- if tools %}
        {{- "These tools are available:\n<tools>\n" }}
        {%- for tool in tools %}
            {{- tool | tojson }}{{ "\n" }}
        {%- endfor %}
        {{- "</tools>\nTo call one, write:\n<tool_call>\n" }}
        {{- '{"name": NAME, "arguments": OBJECT}\n</tool_call>' }}
    {%- endif %}
    {{- "<|im_end|>\n" }}
{%- endif %}
{%- for message in (messages[1:] if has_system else messages) %}
    {{- "<|im_start|>" + message.role + "\n" }}
    {%- if message.reasoning_content %}
        {{- "<think>\n" + message.reasoning_content + "\n</think>\n\n" }}
    {%- endif %}
    {%- if message.content is string %}
        {{- message.content }}
    {%- elif message.content is not none and message.content is defined %}
        {{- message.content | tojson }}
    {%- endif %}
    {%- for entry in message.tool_calls or [] %}
        {%- set call = entry.function or entry %}
        {{- "\n" if message.content or not loop.first else "" }}
        {{- '<tool_call>\n{"name": "' + call.name + '", "arguments": ' }}
        {{- call.arguments if call.arguments is string else (call.arguments or {}) | tojson }}
        {{- "}\n</tool_call>" }}
    {%- endfor %}
    {{- "<|im_end|>\n" }}
{%- endfor %}
{%- if add_generation_prompt %}
    {{- "<|im_start|>assistant\n" }}
{%- endif %}
"""

BUILTIN_TEMPLATES = {"chatml": SavedTemplate(CHATML, Path("chatml"))}
