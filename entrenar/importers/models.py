"""The rules for the model, its tokenizer and its adapter, which the tools share."""

import re
from collections.abc import Sequence
from pathlib import Path

from engine.errors import InputError
from engine.events import warn
from engine.formats.huggingface import ModelFiles, locate
from engine.formats.tokenizer import TokenizerFolder
from engine.models.families import read_config
from engine.models.loading import meta_model
from engine.nn import adapters
from entrenar.importers.config import ForeignConfig
from entrenar.importers.conversion import Conversion
from entrenar.job.experts import EXPERT_TARGETS

# What a checkpoint's name says of a quantization that does not load here.
OTHER_QUANTIZATION = re.compile(r"(?i)\b(gptq|awq|aqlm|nvfp4)\b|^mlx-community/.*\dbit")
PEFT_TARGETS = ("q_proj", "v_proj", "c_attn", "query", "value")  # its defaults, in our families
ONLY_LORA_OR_FULL = "either an adapter is trained, or every weight"


def model_name(conversion: Conversion, name: str) -> str:
    """Return a Hub id as it is, or a path as the recipe must give it."""
    located = Path(_located(conversion, name))
    return conversion.draft.relative(located) if located.is_absolute() else name


def _located(conversion: Conversion, name: str) -> str:
    path = conversion.config.find(name)
    return locate(str(path) if path.exists() else name, Path.cwd())


def put_model(conversion: Conversion, key: str, revision_key: str = "") -> None:
    """Name the model, and read its configuration if that can be had."""
    config, asked = conversion.config, conversion.asked_model
    located = _located(conversion, name := asked or config.required(key))
    is_on_hub = not Path(located).is_absolute()
    conversion.put("model.path", model_name(conversion, name), key)
    if (revision := config.text(revision_key)) and is_on_hub and not asked:
        conversion.put("model.revision", revision, revision_key)
    for replaced in filter(config.is_given, (key, revision_key) if asked else ()):
        conversion.change(replaced, f"the model is {asked}, as it was asked for")
    try:
        files = ModelFiles.open(located, conversion.value("model.revision")).whole_model()
    except InputError as error:
        warn(f"the model is not checked, as it cannot be opened: {error}")
        if is_on_hub and OTHER_QUANTIZATION.search(name):
            conversion.refuse(key, "by its name it is quantized; name its original with --model")
        return
    try:
        conversion.model = read_config(files)
        conversion.tokenizer = TokenizerFolder(files.folder, files.folder)
    except InputError as error:
        conversion.refuse(key, error.message)


def put_quantization(conversion: Conversion, bits: int, *keys: str) -> None:
    """Translate bitsandbytes' quantization of the frozen weights, in 4 or 8 bits, or 0 for none.

    The keys are those of the bits, the 4-bit type, and double quantization.
    """
    config, (key, type_key, double_key) = conversion.config, keys
    kind, is_double = config.text(type_key), config.flag(double_key)
    if bits == 8:
        conversion.change(key, "there is no LLM.int8(), so the base is exact; nf4 would be smaller")
    elif bits == 4:
        conversion.put("model.quantize", "nf4", *keys)
        if kind not in ("", "nf4"):
            conversion.change(type_key, "the base is in NF4, the only 4-bit type here")
        if not is_double:
            conversion.change(double_key, "NF4's scales are always quantized too")
    elif bits:
        conversion.refuse(key, f"a base cannot be quantized to {bits} bits; there is 4-bit NF4")


def put_no_load_balancing(conversion: Conversion) -> None:
    """Turn off the loss that a mixture of experts has here, which the tool adds only if asked."""
    if not conversion.model or conversion.model.moe:
        why = f"for a mixture of experts, {conversion.tool.name} adds no load balancing loss"
        conversion.put("model.router_aux_loss_coef", 0, why=why)


def peft_names(config: ForeignConfig, key: str) -> list[str]:
    """Return a list of PEFT's targets, or the one regular expression that is there instead."""
    return [config.text(key)] if isinstance(config.raw(key), str) else config.names(key)


def put_targets(conversion: Conversion, targets: Sequence[str], *keys: str) -> None:
    """Name the layers to adapt, or else PEFT's own. As there, a name may match no layer."""
    named = targets or (PEFT_TARGETS if conversion.model else PEFT_TARGETS[:2])
    found = [x for x in dict.fromkeys(named) if _is_target(conversion, x)]
    if not found:
        problem = "it names" if targets else "PEFT's default names"
        conversion.refuse(keys[0], f"{problem} no layer of this language model")
    elif absent := [x for x in targets if x not in found]:
        conversion.change(keys[0], f"this language model has no {', '.join(absent)}")
    if "all-linear" in found and conversion.model and conversion.model.moe:
        conversion.change(keys[0], "all-linear includes the experts, and not the routers")
    value = "all-linear" if found == ["all-linear"] else found
    conversion.put("lora.target_modules", value, *keys, why="" if targets else "PEFT's default")


def _is_target(conversion: Conversion, target: str) -> bool:
    config = conversion.model
    if not config or target == "all-linear" or (config.moe and target in EXPERT_TARGETS):
        return True
    try:
        model = meta_model(config)
        return bool(adapters.targeted(model, adapters.expand_pattern(model, target)))
    except InputError:
        return False


def put_dropout(conversion: Conversion, key: str, is_disabled: bool) -> None:
    """Translate the adapter's dropout, and the model's own, which transformers applies.

    A trainer that disables dropout does so after it has added the adapter.
    """
    tool, rate = conversion.tool.name, conversion.config.number(key)
    if is_disabled and rate:
        conversion.ignore(key, f"{tool} turns all dropout off in {conversion.task}")
    elif conversion.value("lora") is not False:
        conversion.put("lora.dropout", rate, key)
    if conversion.model and any(conversion.model.dropout):
        conversion.put("model.dropout", not is_disabled, why=f"the model's own, as in {tool}")


def put_new_tokens(conversion: Conversion, *keys: str) -> None:
    """Add those of the keys' tokens that the tokenizer lacks."""
    config, tokenizer = conversion.config, conversion.tokenizer
    known = {x.content for x in tokenizer.added_tokens} if tokenizer else set()
    if new := [x for key in keys for x in config.names(key) if x not in known]:
        conversion.put("model.add_tokens", list(dict.fromkeys(new)), *keys)
        for key in filter(config.is_set, keys):
            conversion.change(key, "a new token starts as the mean of its pieces, and is trained")


def check_special_token(conversion: Conversion, key: str, name: str) -> None:
    """Account for a key that replaces one of the tokenizer's special tokens."""
    token, tokenizer = conversion.config.text(key), conversion.tokenizer
    if tokenizer and tokenizer.special.get(name) == token:
        conversion.ignore(key, "it is the tokenizer's own")
    elif token:
        other = ", or becomes the token that ends a chat template's turns" * (name == "eos_token")
        conversion.change(key, f"the tokenizer's own {name} is kept{other}")
