"""An adapter's model card, with the lines that load it in transformers and PEFT."""

import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from engine.formats.huggingface import ModelFiles
from engine.formats.sentence_transformers import SentenceConfig
from engine.formats.tokenizer import TokenizerFolder
from engine.nn.lora import LoraConfig

PIPELINES = {
    "CAUSAL_LM": "text-generation",
    "SEQ_CLS": "text-classification",
    "FEATURE_EXTRACTION": "sentence-similarity",
}
FOLDER, ITS_FOLDER = "path/to/this/folder", "  # its folder"
LOADING_EMBEDDER = f"""\
from sentence_transformers import SentenceTransformer

model = SentenceTransformer("{FOLDER}")"""


class Base(NamedTuple):
    """The base model and task that an adapter is trained for, as its folder records them."""

    files: ModelFiles
    fingerprint: Mapping[str, str]
    tokenizer: TokenizerFolder
    quantize: str
    transposed: bool  # whether linear weights are stored as (in, out): PEFT's fan_in_fan_out
    resized_to: int | None  # the vocabulary size, if it was changed
    stop_ids: Sequence[int]
    task: str
    labels: Mapping[str, Any]  # of a classifier, as a model's config.json has them
    system: str | None  # the chat template's default system prompt
    is_multimodal: bool
    classifier_parent: str | None  # the class to derive one from, if transformers has no classifier
    text_config: str | None  # the class of its config, if that parent expects a multimodal one
    sentence: SentenceConfig | None
    prefix: str  # of the names of the base model's layers
    hidden_size: int
    pad_id: int | None  # that a classifier must be told, as it reads the last token before it

    @property
    def task_type(self) -> str:
        """PEFT's name for the kind of model."""
        return "SEQ_CLS" if self.labels else "FEATURE_EXTRACTION" if self.sentence else "CAUSAL_LM"


def _model_class(base: Base) -> tuple[str, str]:
    """Return the class whose modules have the adapter's names, and the lines that provide it."""
    if base.labels and base.classifier_parent:
        generic = "GenericForSequenceClassification"
        parent, config = base.classifier_parent, base.text_config
        body = f"\n    config_class = {config}" if config else " ..."
        return "Classifier", (
            f"from transformers import {', '.join(filter(None, (parent, config)))}\n"
            f"from transformers.modeling_layers import {generic}\n\n"
            f"class Classifier({generic}, {parent}):{body}\n"
        )
    kind = "ImageTextToText" if base.is_multimodal else "CausalLM"
    name = f"AutoModelFor{'SequenceClassification' if base.labels else kind}"
    return name, f"from transformers import {name}\n"


def _loading_in_peft(base: Base) -> str:
    files, revision = base.files, base.files.revision
    # A card is published, and a local folder's path is private.
    source = f"{files.name!r}, revision={revision!r}" if revision else repr(files.folder.name)
    source += f", subfolder={files.folder.name!r}" * bool(files.subfolder)
    resizing = f"base.resize_token_embeddings({base.resized_to})\n" if base.resized_to else ""
    stops, (kind, imports), options = list(base.stop_ids), _model_class(base), ""
    token_ids = f"base.generation_config.eos_token_id = {stops}\n" if stops else ""
    if base.labels:
        options = "".join(f", {key}={base.labels[key]!a}" for key in ("problem_type", "id2label"))
        token_ids = f"base.config.get_text_config().pad_token_id = {base.pad_id}\n"
    return f"""\
from peft import PeftModel
{imports}
base = {kind}.from_pretrained({source}{options}){"" if revision else ITS_FOLDER}
{resizing}{token_ids}model = PeftModel.from_pretrained(base, "{FOLDER}")"""


def model_card(settings: LoraConfig, base: Base) -> str:
    # The Hub rejects a card whose base_model is not one of its ids.
    base_model = f"base_model: {json.dumps(base.files.name)}\n" if base.files.revision else ""
    # Indented, so that Markdown takes all of it as text.
    lines = "".join(f"    {line}\n" for line in (base.system or "").splitlines())
    system = f"Its chat template has the system prompt of its training as the default:\n\n{lines}\n"
    text_only = "`AutoPeftModelForCausalLM` names its layers otherwise, so load it like this:\n\n"
    return f"""\
---
{base_model}library_name: {"sentence-transformers" if base.sentence else "peft"}
pipeline_tag: {PIPELINES[base.task_type]}
tags: [lora, {base.task}, entrenar]
---

# LoRA adapter

Fine-tuned with entrenar, with rank {settings.rank} and alpha {settings.alpha:g}.
`adapter_config.json` names the base model and the adapted layers.

{system if lines else ""}{text_only * base.is_multimodal}```python
{LOADING_EMBEDDER if base.sentence else _loading_in_peft(base)}
```
"""
