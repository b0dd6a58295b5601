"""Readers from each family's config.json to a ModelConfig, with transformers' defaults."""

import re
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from engine.data.labels import Labels
from engine.errors import placed
from engine.formats import bitsandbytes
from engine.formats.files import read_json
from engine.formats.huggingface import CONFIG, ModelFiles
from engine.formats.sentence_transformers import SentenceConfig, read_sentence_config
from engine.graph import dtypes
from engine.graph.dtypes import DType
from engine.models.config import LANGUAGE_MODEL, ModelConfig
from engine.models.families import (
    bert,
    distilbert,
    gemma,
    gemma4,
    gpt2,
    gpt_oss,
    granite,
    lfm,
    llama,
    mistral,
    modernbert,
    olmo,
    phi,
    qwen,
    roberta,
    smollm3,
)
from engine.models.families.common import lacking
from engine.models.families.unsupported import missing_feature
from engine.models.hf_config import HFConfig
from engine.ops import mxfp4

CLASSIFIER_SUFFIX = "ForSequenceClassification"


class Family(NamedTuple):
    """The reader of one model_type, and its classes in transformers."""

    read: Callable[[HFConfig], ModelConfig]
    architecture: str  # the class that generates text or, for an encoder, fills in masks
    has_classifier: bool = True
    text_prefix: str = ""  # of the classifier and the base model, if it is not `prefix`

    @property
    def prefix(self) -> str:
        return re.split("For|LMHead", self.architecture)[0]

    @property
    def classifier(self) -> str:
        return (self.text_prefix or self.prefix) + CLASSIFIER_SUFFIX

    @property
    def base_model(self) -> str:
        """The class that has no head."""
        return f"{self.text_prefix or self.prefix}Model"


def _read_multimodal(text_types: tuple[str, ...], tied: bool, config: HFConfig) -> ModelConfig:
    """Read the language model of a multimodal checkpoint. Its other towers are not loaded."""
    text = config.section("text_config").with_defaults(model_type=text_types[0])
    family: Family = text.get_choice("model_type", {name: FAMILIES[name] for name in text_types})
    is_tied = config.get("tie_word_embeddings", tied or text.get("tie_word_embeddings"))
    model = family.read(text.with_values(tie_word_embeddings=is_tied))
    return replace(model, names={**model.names, "model": LANGUAGE_MODEL})


def _multimodal(prefix: str, *text_types: str, tied: bool, has_classifier: bool) -> Family:
    read = partial(_read_multimodal, text_types, tied)
    return Family(read, f"{prefix}ForConditionalGeneration", has_classifier)


FAMILIES: dict[str, Family] = {
    "llama": Family(llama.read, "LlamaForCausalLM"),
    "mistral": Family(mistral.read, "MistralForCausalLM"),
    "mixtral": Family(mistral.read_mixtral, "MixtralForCausalLM"),
    "ministral3": Family(mistral.read_ministral3, "Ministral3ForCausalLM"),
    "mistral3": _multimodal("Mistral3", "mistral", "ministral3", tied=True, has_classifier=False),
    "qwen2": Family(qwen.read_v2, "Qwen2ForCausalLM"),
    "qwen3": Family(qwen.read_v3, "Qwen3ForCausalLM"),
    "qwen3_moe": Family(qwen.read_v3_moe, "Qwen3MoeForCausalLM"),
    "qwen3_5_text": Family(qwen.read_v3_5, "Qwen3_5ForCausalLM", text_prefix="Qwen3_5Text"),
    "qwen3_5": _multimodal("Qwen3_5", "qwen3_5_text", tied=False, has_classifier=True),
    "qwen3_5_moe_text": Family(
        qwen.read_v3_5_moe,
        "Qwen3_5MoeForCausalLM",
        has_classifier=False,
        text_prefix="Qwen3_5MoeText",
    ),
    "qwen3_5_moe": _multimodal("Qwen3_5Moe", "qwen3_5_moe_text", tied=False, has_classifier=False),
    "gpt_oss": Family(gpt_oss.read, "GptOssForCausalLM"),
    "gemma2": Family(gemma.read_v2, "Gemma2ForCausalLM"),
    "gemma3_text": Family(gemma.read_v3, "Gemma3ForCausalLM", text_prefix="Gemma3Text"),
    "gemma3": _multimodal("Gemma3", "gemma3_text", tied=True, has_classifier=True),
    "gemma4_text": Family(gemma4.read, "Gemma4ForCausalLM", has_classifier=False),
    "gemma4": _multimodal("Gemma4", "gemma4_text", tied=True, has_classifier=False),
    "gemma4_unified_text": Family(
        gemma4.read_unified, "Gemma4UnifiedForCausalLM", has_classifier=False
    ),
    "gemma4_unified": _multimodal(
        "Gemma4Unified", "gemma4_unified_text", tied=True, has_classifier=False
    ),
    "lfm2": Family(lfm.read_v2, "Lfm2ForCausalLM", has_classifier=False),
    "lfm2_moe": Family(lfm.read_v2_moe, "Lfm2MoeForCausalLM", has_classifier=False),
    "lfm3": Family(lfm.read_v3, "Lfm3ForCausalLM", has_classifier=False),
    "olmo3": Family(olmo.read, "Olmo3ForCausalLM"),
    "granite": Family(granite.read, "GraniteForCausalLM", has_classifier=False),
    "granitemoe": Family(granite.read_moe, "GraniteMoeForCausalLM", has_classifier=False),
    "granitemoehybrid": Family(
        granite.read_hybrid, "GraniteMoeHybridForCausalLM", has_classifier=False
    ),
    "phi3": Family(phi.read, "Phi3ForCausalLM"),
    "smollm3": Family(smollm3.read, "SmolLM3ForCausalLM"),
    "gpt2": Family(gpt2.read, "GPT2LMHeadModel"),
    "bert": Family(bert.read, "BertForMaskedLM"),
    "roberta": Family(roberta.read, "RobertaForMaskedLM"),
    "xlm-roberta": Family(roberta.read, "XLMRobertaForMaskedLM"),
    "distilbert": Family(distilbert.read, "DistilBertForMaskedLM"),
    "modernbert": Family(modernbert.read, "ModernBertForMaskedLM"),
}


def hf_config_of(files: ModelFiles) -> HFConfig:
    path = files.fetch(CONFIG)
    return HFConfig(read_json(path), path)


def read_config(files: ModelFiles) -> ModelConfig:
    config = parse_config(hf_config_of(files))
    sentence = None if config.labels else read_sentence_config(files)
    return replace(config, sentence=sentence) if sentence else config


def family_of(files: ModelFiles) -> Family:
    return _family(hf_config_of(files))


def declared_dtype(files: ModelFiles) -> DType:
    """Return the dtype that config.json gives the weights, which their files may contradict."""
    config = hf_config_of(files)
    sections = (config, config.section("text_config"))
    names = (x.get(key) for x in sections for key in ("dtype", "torch_dtype"))
    name = next(filter(None, names), None)
    return next((dtype for dtype in dtypes.HALVES if dtype.name == name), dtypes.float32)


def parse_config(config: HFConfig) -> ModelConfig:
    family = _family(config)
    if str(config.get("architectures")).endswith(f"{CLASSIFIER_SUFFIX}']"):
        with placed(config.path):
            labels = Labels.from_config(config.values)
        model = parse_config(config.with_values(architectures=None))
        return replace(model, labels=labels, sentence=None)
    is_headless = config.get("architectures") == [family.base_model]
    if not is_headless and config.get("architectures") != [f"{family.prefix}ForPreTraining"]:
        config.require(architectures=[family.architecture])
    model = family.read(config)
    if is_headless or not model.is_causal:  # as sentence-transformers reads such a model
        model = replace(model, sentence=SentenceConfig("mean"))
    if not config.get("quantization_config"):
        return model
    quant = config.section("quantization_config")
    if quant.get("quant_method") == "fp8":
        return replace(model, saved_in_fp8=True)
    if quant.get("quant_method") == "mxfp4" and model.moe:
        if model.hidden_size % mxfp4.BLOCK or model.moe.intermediate_size % mxfp4.BLOCK:
            raise config.error(f"in MXFP4, the experts' sizes must be multiples of {mxfp4.BLOCK}")
        return replace(model, saved_in_mxfp4=True)
    group, skipped = _saved_nf4_group(quant), quant.get("llm_int8_skip_modules", [])
    if not isinstance(skipped, list):
        raise config.error("llm_int8_skip_modules must be a list of names")
    return replace(model, nf4_group=group, nf4_skipped=tuple(map(str, skipped)), saved_in_nf4=True)


def _family(config: HFConfig) -> Family:
    if (model_type := str(config.get("model_type"))) in FAMILIES:
        return FAMILIES[model_type]
    if feature := missing_feature(config):
        raise lacking(config, feature)
    reason = ", and a model's own code is never run" * bool(config.get("auto_map"))
    message = f"the architecture '{model_type}' is not supported{reason}"
    raise config.error(f"{message}; expected {', '.join(FAMILIES)}")


def _saved_nf4_group(quant: HFConfig) -> int:
    is_4bit = quant.get("quant_method") == "bitsandbytes" and quant.get("load_in_4bit")
    if not is_4bit or quant.get("bnb_4bit_quant_type") != "nf4":
        message = "the only quantized checkpoints that load are FP8, MXFP4 and bitsandbytes' NF4"
        raise quant.error(f"{message}; use the original one")
    return bitsandbytes.GROUP if quant.get("bnb_4bit_use_double_quant") else 1
