"""A peer's LoRA steps for gpu.py: rank 16 on all linear layers, bf16, AdamW, clipping.

python peer_gpu.py MODEL ROWS.jsonl BATCH_SIZE DEVICE PEER

`compile` is torch.compile on every block and on the loss, and `graph` the same as one CUDA graph.
`qlora` is Unsloth with an NF4 base and its recomputation. It prints one JSON line.
"""

import json
import os
import sys
import time
from contextlib import nullcontext
from itertools import cycle
from pathlib import Path

folder, rows, batch_size, device, peer = sys.argv[1:]
if peer in ("unsloth", "qlora"):
    os.environ.update(HF_HUB_OFFLINE="1", UNSLOTH_DISABLE_STATISTICS="1")
    from unsloth import FastLanguageModel  # before torch and transformers, which it patches

import torch  # noqa: E402
from peft import LoraConfig, get_peft_model  # noqa: E402
from transformers import AutoModelForCausalLM  # noqa: E402
from transformers.loss.loss_utils import ForCausalLMLoss  # noqa: E402
from transformers.models.llama import modeling_llama  # noqa: E402

TIMED_SECONDS = 4


def unsloth_model():
    options = {"use_gradient_checkpointing": "unsloth" if peer == "qlora" else False}
    model, _ = FastLanguageModel.from_pretrained(
        folder, max_seq_length=2048, dtype=torch.bfloat16, load_in_4bit=peer == "qlora", **options
    )
    model = FastLanguageModel.get_peft_model(model, r=16, lora_alpha=32, lora_dropout=0, **options)
    FastLanguageModel.for_training(model, use_gradient_checkpointing=peer == "qlora")
    return model


def peft_model():
    base = AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.bfloat16, attn_implementation="sdpa", device_map=device
    )
    config = LoraConfig(r=16, lora_alpha=32, target_modules="all-linear")
    model = get_peft_model(base, config, autocast_adapter_dtype=peer == "eager")
    if peer != "eager":
        for block in base.model.layers:
            block.compile()
        base.loss_function = torch.compile(ForCausalLMLoss)
    if peer == "graph":  # under capture, transformers would build a dense mask
        modeling_llama.create_causal_mask = lambda *arguments, **keywords: None
    return model


def main():
    model = (unsloth_model() if peer in ("unsloth", "qlora") else peft_model()).train()
    trained = [x for x in model.parameters() if x.requires_grad]
    optimizer = torch.optim.AdamW(trained, 1e-4, fused=True, capturable=peer == "graph")
    ids = [json.loads(line)["input_ids"] for line in Path(rows).read_text().splitlines()]
    data = torch.tensor(ids, device=device).split(int(batch_size))
    batches, tokens = cycle(data), data[0].clone()

    def step():
        with torch.autocast(device, torch.bfloat16):
            loss = model(input_ids=tokens, labels=tokens, use_cache=False).loss
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach(), norm

    def take(steps, run):
        for _ in range(steps):
            tokens.copy_(next(batches))
            results = run()
        getattr(torch, device).synchronize()
        return results

    with torch.cuda.stream(torch.cuda.Stream()) if device == "cuda" else nullcontext():
        getattr(torch, device).synchronize()
        loss, norm = map(float, take(1, step))
        first_step_ended, run = time.time(), step
        take(2, step)
        if peer == "graph":
            with torch.cuda.graph(
                graph := torch.cuda.CUDAGraph(), stream=torch.cuda.current_stream()
            ):
                step()
            run = graph.replay
        started, steps = time.perf_counter(), 0
        while time.perf_counter() - started < TIMED_SECONDS:
            take(4, run)
            steps += 4
    rate = tokens.numel() * steps / (time.perf_counter() - started)
    print(json.dumps([rate, first_step_ended, loss, norm]))


main()
