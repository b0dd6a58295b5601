"""Recognizing another tool's configuration, and advice for its keys in a recipe."""

from collections.abc import Mapping
from typing import Any

# The keys that tell each tool's configuration. Of two with as many, the first is taken.
MARKERS = {
    "TRL": "model_name_or_path dataset_name datasets use_peft lora_r max_length",
    "Axolotl": "base_model datasets pretraining_dataset adapter sequence_len num_epochs",
    "LLaMA-Factory": (
        "model_name_or_path dataset dataset_dir stage finetuning_type template cutoff_len "
        "lora_target lora_rank"
    ),
    "LLaMA-Factory v1": "model model_class train_dataset peft_config dist_config kernel_config",
    "mlx-lm": "model data hf_dataset iters fine_tune_type lora_parameters num_layers adapter_path",
}

RENAMED = {
    "model": "base_model model_name_or_path model_name model_id",
    "model.revision": "model_revision revision_of_model",
    "model.quantize: nf4": "load_in_4bit bnb_4bit_quant_type quantization_bit",
    "model.add_tokens": "tokens special_tokens trainable_token_indices",
    "task": "rl stage",
    "task.beta": "rl_beta dpo_beta orpo_alpha pref_beta kl_coef",
    "task.gamma": "simpo_gamma",
    "task.max_new_tokens": "max_completion_length",
    "task.rewards": "reward_funcs reward_weights",
    "task.labels": "num_labels id2label label2id",
    "data.train": "datasets dataset dataset_name train_dataset train_file data_files",
    "data.val": "val_set_size test_datasets eval_dataset validation_file test_size",
    "data.columns": "dataset_text_field field_messages field_instruction field_output",
    "data.system": "system_prompt default_system_message",
    "data.chat_template": "chat_template_path chat_template_jinja",
    "data.train_on": "train_on_inputs assistant_only_loss completion_only_loss roles_to_train",
    "data.max_length": "sequence_len max_seq_length max_seq_len cutoff_len",
    "data.overlong": "excess_length_strategy truncation_mode",
    "data.shuffle": "shuffle_dataset shuffle_merged_datasets",
    "lora": "adapter use_peft peft_config",
    "lora.rank": "r lora_r lora_rank",
    "lora.alpha": "lora_alpha",
    "lora.dropout": "lora_dropout",
    "lora.target_modules": "lora_target_modules lora_target_linear",
    "lora.rslora": "use_rslora peft_use_rslora",
    "lora.dora": "use_dora peft_use_dora",
    "lora.lr_ratio": "loraplus_lr_ratio",
    "lora.modules_to_save": "lora_modules_to_save",
    "lora.init_from": "lora_model_dir adapter_path",
    "optimizer.name": "optim",
    "optimizer.lr": "learning_rate",
    "optimizer.betas": "adam_beta1 adam_beta2",
    "optimizer.eps": "adam_epsilon",
    "optimizer.schedule": "lr_scheduler lr_scheduler_type",
    "optimizer.clip": "max_grad_norm",
    "training.epochs": "num_epochs num_train_epochs",
    "training.eval_every": "eval_steps evals_per_epoch eval_strategy evaluation_strategy",
    "training.save_every": "save_steps save_strategy saves_per_epoch",
    "training.keep": "save_total_limit",
    "training.patience": "early_stopping_patience load_best_model_at_end",
    "training.best_metric": "metric_for_best_model",
    "training.deterministic": "full_determinism",
    "log": "report_to use_wandb use_tensorboard use_mlflow",
    "precision": "bf16 fp16 torch_dtype dtype",
    "checkpoint_policy": "gradient_checkpointing",
    "output": "output_dir",
}
EXPLAINED = {
    "training.batch_size is the rows in a whole step, and costs no memory; "
    "training.micro_tokens is how many tokens are computed at once": (
        "gradient_accumulation_steps micro_batch_size per_device_train_batch_size "
        "per_device_eval_batch_size eval_batch_size train_batch_size"
    ),
    "rows are always packed without padding; see training.micro_tokens": (
        "packing sample_packing padding_free pad_to_sequence_len group_by_length"
    ),
    "leave it out, as the fastest kernels are always used": (
        "flash_attention attn_implementation use_liger_kernel torch_compile"
    ),
    "pass ‹resume› instead": "resume resume_from_checkpoint auto_resume_from_checkpoints",
    "leave it out, as every step is logged": "logging_steps",
    "leave it out, as a model's own code is never run": "trust_remote_code",
}
ADVICE = {x: f"did you mean '{key}'?" for key, names in RENAMED.items() for x in names.split()}
ADVICE |= {name: text for text, names in EXPLAINED.items() for name in names.split()}


def tool_of(document: Mapping[str, Any]) -> str | None:
    """Return the name of the tool whose configuration a document is, if it is not a recipe."""
    if isinstance(document.get("data"), dict):
        return None
    found = {tool: document.keys() & keys.split() for tool, keys in MARKERS.items()}
    tool = max(found, key=lambda name: len(found[name]))
    # Alone, these two may as well be a recipe that names its file in the wrong place.
    is_clear = len(found[tool]) > 1 and (found[tool] != {"model", "data"} or "train" in document)
    return tool if is_clear else None
