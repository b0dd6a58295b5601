"""llama.cpp's rules for the type of each tensor in a GGUF file, such as the k-quant mixes."""

import re

from engine.formats.gguf.container import FLOATS, block_of
from engine.models.config import DecoderConfig

MAIN_TYPES = {
    **{"q4_k_m": "Q4_K", "q4_k_s": "Q4_K", "q5_k_m": "Q5_K", "q6_k": "Q6_K"},
    **{"q8_0": "Q8_0", "q4_0": "Q4_0", "q5_0": "Q5_0", "f16": "F16", "bf16": "BF16"},
}
FALLBACKS = {"Q4_K": "Q5_0", "Q5_K": "Q5_1", "Q6_K": "Q8_0"}  # if a row is not whole blocks


def tensor_type(
    file_type: str, name: str, shape: tuple[int, ...], config: DecoderConfig, has_imatrix: bool
) -> str:
    """Return the ggml type of one tensor in a file of `file_type`, such as q4_k_m."""
    if len(shape) == 1 or name == "position_embd.weight":
        return "F32"
    ggml_type = MAIN_TYPES[file_type]
    if ggml_type not in FLOATS and not name.endswith((".lora_a", ".lora_b")):
        ggml_type = _upgraded(file_type, name, config, has_imatrix) or ggml_type
    while shape[-1] % block_of(ggml_type)[0]:
        ggml_type = FALLBACKS.get(ggml_type, "F16")
    return ggml_type


def _upgraded(file_type: str, name: str, config: DecoderConfig, has_imatrix: bool) -> str | None:
    """Return a type with more bits if the tensor is sensitive to quantization, or else None."""
    if name == ("token_embd.weight" if config.tie_embeddings else "output.weight"):
        return None if file_type == "q8_0" else "Q6_K"
    if not (found := re.fullmatch(r"blk\.(\d+)\.(attn_v|attn_qkv|ffn_down)\.weight", name)):
        return None
    layer, part, eighth = int(found[1]), found[2].replace("qkv", "v"), config.num_layers // 8
    at_an_end = not eighth <= layer < 7 * config.num_layers // 8
    is_70b = config.num_layers == 80 and config.num_kv_heads < config.num_heads
    match file_type, part:
        case "q4_k_m" | "q5_k_m", _ if at_an_end or (layer - eighth) % 3 == 2:
            return "Q6_K"
        # In the 70B models eight heads share each V head, so the extra bits cost little.
        case "q4_k_m" | "q4_k_s", "attn_v" if is_70b:
            return "Q5_K"
        case "q4_k_s", _ if layer < (4 if part == "attn_v" else eighth):
            return "Q5_K"
        case "q4_0" | "q5_0", "ffn_down" if has_imatrix and layer < eighth:
            return "Q4_1" if file_type == "q4_0" else "Q5_1"
    return None
