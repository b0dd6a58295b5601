"""The tokenizer and chat template of a GGUF file, and the Modelfile beside it."""

from datetime import date
from pathlib import Path
from typing import Any

from engine.data.chat.template import ChatTemplate, prints_date
from engine.data.chat.template_edits import default_system, with_values
from engine.data.formats.messages import Message
from engine.data.tokenization.example_tokenizer import ExampleTokenizer
from engine.formats import ollama
from engine.formats.gguf.templates import template_metadata
from engine.formats.gguf.vocabulary import NAME, PREFIX, Vocabulary
from engine.formats.tokenizer import SavedTemplate
from engine.models.config import ModelConfig
from engine.models.gguf.architectures import architecture_name
from engine.models.gguf.config import expressible

GREETING: list[Message] = [{"role": "user", "content": "Hello"}]
NO_MODELFILE = "Ollama's templates cannot express this chat template, so no Modelfile is written"


class GgufChatMetadata:
    """The metadata that llama.cpp and Ollama need to chat, with warnings of where they differ."""

    def __init__(self, config: ModelConfig, tokenizer: ExampleTokenizer, folder: Path, name: str):
        context = expressible(config, folder).max_position_embeddings
        self.saved, raw, stop_ids = tokenizer.saved, tokenizer.raw, tokenizer.stop_ids()
        jinja, bos_ids = raw.template, raw.opening_ids
        greeting = raw.encode(jinja.render(GREETING))[0] if jinja else bos_ids
        if greeting[: len(bos_ids)] != bos_ids:
            bos_ids = []
        vocabulary = Vocabulary(self.saved, tokenizer.vocab_size, bos_ids, stop_ids)
        self.metadata: dict[str, Any] = dict(vocabulary.metadata)
        self.metadata[NAME] = vocabulary.model_name(Path(name).resolve().name or "model")
        self.metadata[f"{architecture_name(config)}.context_length"] = context
        if template := self.saved.template:
            self.metadata |= template_metadata(template, self._overridden(template))
        tokens = self.metadata[PREFIX + "tokens"]
        self.stops = [tokens[token] for token in stop_ids]
        bos = "".join(tokens[token] for token in bos_ids)  # which Ollama adds itself
        self.go_template = None
        if jinja:
            self.go_template = ollama.go_template(
                lambda turns: jinja.render(turns, open_answer=True).removeprefix(bos)
            )
        self.has_modelfile = bool(self.go_template or not jinja)
        self.warnings = vocabulary.warnings + [NO_MODELFILE] * (not self.has_modelfile)
        if self.go_template and prints_date(self.saved.template):
            self.warnings.append("the chat template prints the date; the Modelfile keeps today's")
        if context < config.max_position_embeddings:
            reason = "llama.cpp lacks this model's sliding window"
            self.warnings.append(f"the context is capped at {context:,} tokens, as {reason}")

    def modelfile(self, gguf_file: Path) -> str:
        system = default_system(self.saved.template)
        return ollama.modelfile(gguf_file.name, self.go_template, system, self.stops)

    def _overridden(self, template: SavedTemplate) -> list[str]:
        """Return the template variables that llama-server sets and that would change the prompt."""
        passed = {"enable_thinking": True, "date_string": f"{date.today():%d %b %Y}"}
        return [
            name
            for name, value in passed.items()
            if name in template.source
            and self._greeting(with_values(template, {name: value})) != self._greeting(template)
        ]

    def _greeting(self, template: SavedTemplate) -> str:
        compiled = ChatTemplate(template.source, self.saved.special, template.file)
        return compiled.render(GREETING, open_answer=True)
