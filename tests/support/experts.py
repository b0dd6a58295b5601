"""Checkpoints of mixtures of experts in the layouts that transformers does not save."""

import json

import torch
from safetensors.torch import load_file, save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from tests.support import families, models

WEIGHTS = "model.safetensors"


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def save_in_mxfp4(folder, widened, **options):
    """Saves gpt-oss with random codes, and in `widened` as transformers dequantizes it."""
    for path in (folder, widened):
        families.save(path, "gpt-oss", torch.bfloat16, **options)
    packed, wide = (load_file(x / WEIGHTS) for x in (folder, widened))
    for name in [x for x in packed if ".experts." in x and not x.endswith("bias")]:
        experts, columns, rows = packed.pop(name).shape
        blocks = torch.randint(256, (experts, rows, columns // 32, 16), dtype=torch.uint8)
        scales = torch.randint(121, 124, blocks.shape[:-1], dtype=torch.uint8)
        packed |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        wide[name] = convert_moe_packed_tensors(blocks, scales).contiguous()
    save_file(packed, folder / WEIGHTS, {"format": "pt"})
    save_file(wide, widened / WEIGHTS, {"format": "pt"})
    edit_config(folder, quantization_config={"quant_method": "mxfp4"})
    return folder, widened


def save_through_nf4(folder, model):
    """As bitsandbytes would round each linear layer but the router, and each stack of experts."""
    plain = models.load(model)
    for name, weight in plain.named_parameters():
        if name.endswith(("_proj.weight", "_proj")):
            weight.data = models.through_nf4(weight.data)
    plain.save_pretrained(folder)
    models.save_tokenizer(folder)
    return folder
