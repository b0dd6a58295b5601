"""Readers from each family's config.json to a DecoderConfig, with transformers' defaults."""

from collections.abc import Callable
from dataclasses import replace

from engine.data.labels import Labels
from engine.errors import placed
from engine.formats import bitsandbytes
from engine.formats.files import read_json
from engine.formats.huggingface import CONFIG, ModelFiles
from engine.graph import dtypes
from engine.graph.dtypes import DType
from engine.models.config import DecoderConfig, HFConfig
from engine.models.families import gemma, gpt2, llama, mistral, phi, qwen, smollm3

FAMILIES: dict[str, Callable[[HFConfig], DecoderConfig]] = {
    "llama": llama.read,
    "mistral": mistral.read,
    "qwen2": qwen.read_v2,
    "qwen3": qwen.read_v3,
    "gemma2": gemma.read_v2,
    "gemma3_text": gemma.read_v3,
    "gemma3": gemma.read_multimodal,
    "phi3": phi.read,
    "smollm3": smollm3.read,
    "gpt2": gpt2.read,
}
CLASSIFIER_SUFFIX = "ForSequenceClassification"
CLASS_PREFIXES = {"gemma3_text": "Gemma3Text", "gpt2": "GPT2", "smollm3": "SmolLM3"}


def classifier_name(model_type: str) -> str:
    return CLASS_PREFIXES.get(model_type, model_type.capitalize()) + CLASSIFIER_SUFFIX


def read_config(files: ModelFiles) -> DecoderConfig:
    path = files.fetch(CONFIG)
    return parse_config(HFConfig(read_json(path), path))


def declared_dtype(files: ModelFiles) -> DType:
    """Return the dtype that config.json gives the weights, which their files may contradict."""
    values = read_json(files.fetch(CONFIG))
    name = values.get("dtype") or values.get("torch_dtype")
    return next((dtype for dtype in dtypes.HALVES if dtype.name == name), dtypes.float32)


def parse_config(config: HFConfig) -> DecoderConfig:
    model_type = str(config.get("model_type"))
    if model_type not in FAMILIES:
        reason = ", and a model's own code is never run" * bool(config.get("auto_map"))
        message = f"the architecture '{model_type}' is not supported{reason}"
        raise config.error(f"{message}; expected {', '.join(FAMILIES)}")
    if str(config.get("architectures")).endswith(f"{CLASSIFIER_SUFFIX}']"):
        with placed(config.path):
            labels = Labels.from_config(config.values)
        return replace(parse_config(config.with_values(architectures=None)), labels=labels)
    if not config.get("quantization_config"):
        return FAMILIES[model_type](config)
    quant = config.section("quantization_config")
    group, skipped = _saved_nf4_group(quant), quant.get("llm_int8_skip_modules", [])
    if not isinstance(skipped, list):
        raise config.error("llm_int8_skip_modules must be a list of names")
    model = FAMILIES[model_type](config)
    return replace(model, nf4_group=group, nf4_skipped=tuple(map(str, skipped)), saved_in_nf4=True)


def _saved_nf4_group(quant: HFConfig) -> int:
    is_4bit = quant.get("quant_method") == "bitsandbytes" and quant.get("load_in_4bit")
    if not is_4bit or quant.get("bnb_4bit_quant_type") != "nf4":
        message = "the only quantized checkpoints that load are bitsandbytes' NF4"
        raise quant.error(f"{message}; use the original one")
    return bitsandbytes.GROUP if quant.get("bnb_4bit_use_double_quant") else 1
