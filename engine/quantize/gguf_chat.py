"""The tokenizer and chat template of a GGUF file, and the Modelfile beside it."""

from pathlib import Path

from engine.data.encoding import Encoder
from engine.data.template import prints_date
from engine.formats import ollama
from engine.formats.gguf.vocabulary import PREFIX, Vocabulary
from engine.models.config import DecoderConfig
from engine.models.gguf_config import check_expressible


class GgufChatMetadata:
    """What llama.cpp and Ollama need to talk with a model, and where they will do so otherwise."""

    def __init__(self, config: DecoderConfig, encoder: Encoder, folder: Path):
        self.doubts = list(check_expressible(config, folder))
        tokenizer, stop_ids = encoder.tokenizer, encoder.stop_ids()
        vocabulary = Vocabulary(encoder.saved, encoder.vocabulary, tokenizer.opening_ids, stop_ids)
        self.metadata = vocabulary.metadata
        self.doubts += vocabulary.doubts
        tokens = self.metadata[PREFIX + "tokens"]
        self.stops, self.template = [tokens[token] for token in stop_ids], None
        if not (jinja := tokenizer.template):
            return
        bos = "".join(tokens[token] for token in tokenizer.opening_ids)  # which Ollama adds itself
        self.template = ollama.go_template(
            lambda messages: jinja.render(messages, open_answer=True).removeprefix(bos)
        )
        if self.template is None:
            self.doubts.append("the chat template is too intricate to restate in the Modelfile")
        elif prints_date(encoder.saved.template):
            self.doubts.append("the chat template prints the date, and the Modelfile keeps today's")
        if not jinja.render([{"role": "user", "content": "Hello"}]).startswith(bos):
            self.doubts.append(f"llama.cpp starts a chat with {bos}, and this template does not")

    def modelfile(self, gguf_file: Path) -> str:
        return ollama.modelfile(gguf_file.name, self.template, self.stops)
