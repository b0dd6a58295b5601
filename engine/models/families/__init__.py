"""Each family's config.json as a DecoderConfig. Their defaults are those of transformers."""

from collections.abc import Callable
from dataclasses import replace

from engine.data.labels import Labels
from engine.errors import placed
from engine.formats import bitsandbytes
from engine.formats.files import read_json
from engine.formats.huggingface import CONFIG, ModelFiles
from engine.models.config import ConfigFile, DecoderConfig
from engine.models.families import gemma, gpt2, llama, mistral, phi, qwen, smollm3

FAMILIES: dict[str, Callable[[ConfigFile], DecoderConfig]] = {
    "llama": llama.read,
    "mistral": mistral.read,
    "qwen2": qwen.read_2,
    "qwen3": qwen.read_3,
    "gemma2": gemma.read_2,
    "gemma3_text": gemma.read_3,
    "gemma3": gemma.read_multimodal,
    "phi3": phi.read,
    "smollm3": smollm3.read,
    "gpt2": gpt2.read,
}
CLASSIFIER = "ForSequenceClassification"  # ends the name of such an architecture
STEMS = {"gemma3_text": "Gemma3Text", "gpt2": "GPT2", "smollm3": "SmolLM3"}


def classifier_name(family: str) -> str:
    return STEMS.get(family, family.capitalize()) + CLASSIFIER


def read_config(files: ModelFiles) -> DecoderConfig:
    path = files.fetch(CONFIG)
    return decoder_config(ConfigFile(read_json(path), path))


def decoder_config(config: ConfigFile) -> DecoderConfig:
    family = str(config.get("model_type"))
    if family not in FAMILIES:
        reason = ", and a model's own code is never run" * bool(config.get("auto_map"))
        raise config.error(
            f"the architecture '{family}' is not supported{reason}; expected {', '.join(FAMILIES)}"
        )
    if str(config.get("architectures")).endswith(f"{CLASSIFIER}']"):
        with placed(config.path):
            labels = Labels.from_config(config.values)
        plain = ConfigFile({**config.values, "architectures": None}, config.path)
        return replace(decoder_config(plain), labels=labels)
    if not config.get("quantization_config"):
        return FAMILIES[family](config)
    settings = config.section("quantization_config")
    group, skipped = _saved_nf4_group(settings), settings.get("llm_int8_skip_modules", [])
    if not isinstance(skipped, list):
        raise config.error("llm_int8_skip_modules must be a list of names")
    return replace(
        FAMILIES[family](config),
        nf4_group=group,
        nf4_skipped=tuple(map(str, skipped)),
        saved_in_nf4=True,
    )


def _saved_nf4_group(settings: ConfigFile) -> int:
    is_4bit = settings.get("quant_method") == "bitsandbytes" and settings.get("load_in_4bit")
    if not is_4bit or settings.get("bnb_4bit_quant_type") != "nf4":
        raise settings.error(
            "the only quantized checkpoints that load are bitsandbytes' NF4; use the original one"
        )
    return bitsandbytes.GROUP if settings.get("bnb_4bit_use_double_quant") else 1
