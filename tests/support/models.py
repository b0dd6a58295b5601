"""Tiny models, data and adapters, saved by transformers and PEFT, and training with those two."""

import json
import random
import re
import warnings
from functools import partial
from pathlib import Path
from unittest import mock

import torch
import transformers
from bitsandbytes import functional
from peft import LoraConfig, PeftModel, get_peft_model
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
WORDS = ["red", "green", "blue", "cat", "dog", "bird", "runs", "sleeps", "eats", "near", "under"]


def save_tokenizer(folder, template=CHATML, markers=()):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    specials = ["<s>", "<|im_start|>", "<|im_end|>", *markers]
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=320, special_tokens=specials, initial_alphabet=alphabet
    )
    tokenizer.train_from_iterator([" ".join(WORDS), "user", "assistant"] * 3, trainer)
    wrapped = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        bos_token="<s>",
        eos_token="<|im_end|>",
        pad_token="<|im_end|>",
        add_bos_token=True,
    )
    wrapped.chat_template = template
    wrapped.save_pretrained(folder)
    return wrapped


def save_model(folder, dtype=torch.float32, shard="1GB", template=CHATML, **options):
    torch.manual_seed(0)
    config = {
        "vocab_size": 328,
        "hidden_size": 32,
        "intermediate_size": 56,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 256,
        "initializer_range": 0.15,
        "bos_token_id": 0,
        "eos_token_id": 2,
    }
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**config | options))
    for name, weight in model.named_parameters():
        if "norm" in name:
            weight.data.uniform_(0.5, 1.5)
    model.to(dtype).save_pretrained(folder, max_shard_size=shard)
    save_tokenizer(folder, template)
    return folder


def conversations(count, seed=0):
    """Of uneven length, some with two exchanges. Each answer is its question's first two words."""
    choose, rows = random.Random(seed), []
    for _ in range(count):
        messages = []
        for _ in range(choose.choice([1, 1, 2])):
            words = choose.choices(WORDS, k=choose.randint(2, 14))
            messages.append({"role": "user", "content": " ".join(words)})
            messages.append({"role": "assistant", "content": " ".join(words[:2])})
        rows.append({"messages": messages})
    return rows


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def auto_class(config):
    kind = "ImageTextToText" if hasattr(config, "text_config") else "CausalLM"
    return getattr(transformers, f"AutoModelFor{kind}")


def load(model, adapter=None, **options):
    config = transformers.AutoConfig.from_pretrained(model)
    base = auto_class(config).from_pretrained(model, dtype=torch.float32)
    return PeftModel.from_pretrained(base, adapter, **options) if adapter else base


def load_by_its_card(adapter):
    """Runs the code in an adapter's model card, which may not warn of weights that it misses."""
    code = Path(adapter, "README.md").read_text().split("```")[1].removeprefix("python")
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*adapter keys")
        exec(code.replace("path/to/this/folder", str(adapter)), names := {"__name__": __name__})
    return names["model"]


def through_nf4(weight):
    """As bitsandbytes quantizes and dequantizes it, with double quantization.

    Its CPU kernel for the scales rounds them to 16 bits first, which its others do not. So they are
    quantized by the kernel that it has for any device.
    """
    any_device = torch.library.get_kernel("bitsandbytes::quantize_blockwise", "XLA")
    portable = partial(any_device.call_boxed, torch.DispatchKeySet(torch.DispatchKey.CPU))
    options = {"blocksize": 64, "quant_type": "nf4", "compress_statistics": True}
    with (
        mock.patch.object(torch.ops.bitsandbytes.quantize_blockwise, "default", portable),
        torch.compiler.set_stance("force_eager"),
    ):
        # As one row: its AVX-512 kernel takes the wrong scales where a block spans two rows.
        codes = functional.quantize_4bit(weight.reshape(1, -1), **options)
        return functional.dequantize_4bit(*codes).reshape(weight.shape)


def save_through_nf4(folder, model):
    plain = load(model)
    for name, weight in plain.named_parameters():
        if name.endswith("_proj.weight"):
            weight.data = through_nf4(weight.data)
    plain.save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(model).save_pretrained(folder)
    return folder


def save_adapter(folder, model, spread=0.05, **options):
    """With a B that is not zero, so that A has a gradient from the first step."""
    torch.manual_seed(1)
    config = {"r": 4, "lora_alpha": 8, "target_modules": "all-linear", "task_type": "CAUSAL_LM"}
    adapted = get_peft_model(load(model), LoraConfig(**config | options))
    for name, weight in adapted.named_parameters():
        if "lora_B" in name or "lora_embedding_A" in name:
            weight.data.normal_(0, spread)
        elif weight.requires_grad and not any(x in name for x in ("lora_A", "lora_embedding_B")):
            weight.data += spread * torch.randn_like(weight)
    adapted.save_pretrained(folder)
    return folder


def label(tokenizer, messages):
    """Ids and labels for a ChatML conversation, by the simple method that works for ChatML."""

    def encode(turns, **options):
        return tokenizer.apply_chat_template(turns, **options)["input_ids"]

    ids = encode(messages)
    labels = [-100] * len(ids)
    for turn, message in enumerate(messages):
        if message["role"] == "assistant":
            start = len(encode(messages[:turn], add_generation_prompt=True))
            stop = ids.index(tokenizer.eos_token_id, start) + 1
            labels[start:stop] = ids[start:stop]
    return ids, labels


def padded_batch(tokenizer, rows):
    ids, labels = zip(*(label(tokenizer, row["messages"]) for row in rows), strict=True)

    def pad(sequences, value):
        return torch.nn.utils.rnn.pad_sequence(list(map(torch.tensor, sequences)), True, value)

    mask = pad([[1] * len(row) for row in ids], 0)
    return {"input_ids": pad(ids, 0), "attention_mask": mask, "labels": pad(labels, -100)}


def adapter_tensors(model, value=lambda weight: weight):
    """By the names in an adapter's file."""
    trainable = ((name, x) for name, x in model.named_parameters() if x.requires_grad)
    in_memory_only = r"\.modules_to_save\.default|(?<=magnitude_vector)\.default\.weight|\.default"
    return {
        re.sub(in_memory_only, "", name): value(x).detach().numpy().copy() for name, x in trainable
    }


def train_with_peft(
    model, adapter, batches, make_optimizer, clip=1.0, schedule="constant", warmup=0
):
    """Each step's loss, gradient norm and rate; the first gradients; and the final weights."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    peer = load(model, adapter, is_trainable=True)
    weights = [x for x in peer.parameters() if x.requires_grad]
    optimizer = make_optimizer(weights)
    kind = "constant_with_warmup" if schedule == "constant" else schedule
    scheduler = transformers.get_scheduler(kind, optimizer, warmup, len(batches))
    steps, first_gradients = [], None
    for rows in batches:
        # One example at a time, so that nothing can pass from one to the next.
        alone = [padded_batch(tokenizer, [row]) for row in rows]
        counts = [int((x["labels"][:, 1:] != -100).sum()) for x in alone]
        loss = sum(n * peer(**x).loss for n, x in zip(counts, alone, strict=True)) / sum(counts)
        loss.backward()
        first_gradients = first_gradients or adapter_tensors(peer, lambda x: x.grad)
        norm = torch.nn.utils.clip_grad_norm_(weights, clip or torch.inf)
        steps.append(
            {"loss": loss.item(), "grad_norm": norm.item(), "lr": scheduler.get_last_lr()[0]}
        )
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
    return steps, first_gradients, adapter_tensors(peer)
