"""The configurations of LLaMA-Factory's v1 trainer, which has other keys and other defaults."""

from entrenar.importers import llama_factory, models, sources
from entrenar.importers import training_arguments as arguments
from entrenar.importers.config import read_mapping
from entrenar.importers.conversion import Conversion, Section, Tool
from entrenar.importers.sources import Arguments, Source
from entrenar.importers.table import Table

WEIGHT_DECAY = 0.01  # of PyTorch's AdamW, which it uses as it is
QUANTIZATION_KEYS = ("quantization_bit", "quantization_type", "double_quantization")
ALPACA: Source = {
    "prompt_template": ["{instruction}{input}", "{instruction}"],
    "columns": {"completion": "output"},
}


def _data_and_task(conversion: Conversion) -> None:
    config, roles = conversion.config, {"train": "train_dataset", "val": "eval_dataset"}
    if not config.is_given("train_dataset"):
        conversion.refuse("train_dataset", llama_factory.TRAINS_NOTHING)
    found = {role: (key, _sources(conversion, key)) for role, key in roles.items()}
    sources.put_data(conversion, **found)
    has_pairs = any(x.endswith(".converter") and config.raw(x) == "pair" for x in config.values)
    is_dpo = conversion.asked_task == "dpo" or has_pairs
    why = "a guess from the data's converter; `init --template dpo` is the other"
    conversion.put("task.name", "dpo" if is_dpo else "sft", why=why)
    llama_factory.put_preference_loss(conversion)


def _sources(conversion: Conversion, key: str) -> list[Source]:
    """Return the sources of a data set, or of those that a YAML file lists."""
    config, top, found = conversion.config, Section(conversion), list[Source]()
    if not (name := top.text(key)).endswith(".yaml"):
        return sources.sources_of(top, Arguments(key, "", "", ""), "train") if name else []
    file = config.find(name)
    for label, description in read_mapping(file)[0].items():
        entry = Section(conversion, f"{file.name}.{label}")
        config.attach(entry.path, description, file)
        if entry.text("source") not in ("", "local", "hf_hub"):
            entry.refuse("source", "data is read from files and from the Hugging Face Hub")
        if size := entry.whole("size"):
            entry.change("size", sources.DRAWN_OTHERWISE)
        keys = {"sample": size} | (ALPACA if entry.text("converter") == "alpaca" else {})
        named = sources.sources_of(entry, Arguments(), entry.text("split") or "train")
        found += [source | keys for source in named]
    return found


def _adapter(conversion: Conversion) -> None:
    config, kind = conversion.config, conversion.config.text("peft_config.name")
    keys = [f"quant_config.{x}" for x in QUANTIZATION_KEYS]
    models.put_quantization(conversion, config.whole(keys[0]), *keys)
    if not kind:
        conversion.put("lora", False, why="without peft_config, every weight is trained")
    elif kind != "lora":
        conversion.refuse("peft_config", f"there is no {kind}; {models.ONLY_LORA_OR_FULL}")
    else:
        llama_factory.put_targets(conversion, "peft_config.target_modules", "peft_config.name")
    models.put_dropout(conversion, "peft_config.lora_dropout", is_disabled=False)


def _steps(conversion: Conversion) -> None:
    config, factors = conversion.config, ["micro_batch_size", "dp_size"]
    if config.whole("global_batch_size"):
        factors = ["global_batch_size"]
    arguments.put_batch(conversion, *factors)
    if config.text("batching_strategy").startswith("dynamic"):
        arguments.put_packing(conversion, "batching_strategy")
    arguments.put_max_length(conversion, "cutoff_len", "truncate")
    arguments.put_duration(conversion)
    conversion.put("optimizer.weight_decay", WEIGHT_DECAY)
    conversion.put("optimizer.schedule", "constant")
    conversion.put("optimizer.warmup_steps", 0)


TOOL = Tool(
    "LLaMA-Factory v1",
    Table.read("llama_factory_v1"),
    rules=(
        lambda conversion: models.put_model(conversion, "model"),
        _data_and_task,
        _adapter,
        models.put_no_load_balancing,
        _steps,
        lambda conversion: arguments.put_precision(conversion, "bf16"),
        arguments.put_output,
    ),
)
