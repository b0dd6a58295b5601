"""The ggml type of each tensor in a GGUF file, as llama-quantize chooses it."""

import re

from engine.formats.gguf.container import FLOATS, block_of
from engine.models.config import ModelConfig
from engine.models.gguf.architectures import Shapes

MAIN_TYPES = {"q4_k_m": "Q4_K", "q4_k_s": "Q4_K", "q5_k_m": "Q5_K"}
MAIN_TYPES |= {name: name.upper() for name in ("q6_k", "q8_0", "q4_0", "q5_0", "f16", "bf16")}
FALLBACKS = {"Q4_K": "Q5_0", "Q5_K": "Q5_1", "Q6_K": "Q8_0"}  # if a row is not whole blocks
UNQUANTIZED = ("position_embd", "token_types", "ssm_conv1d", "shortconv.conv", "ffn_gate_inp")
SENSITIVE = {
    "attn_v": r"blk\.\d+\.attn_(qk)?v\.weight",
    "ffn_down": r"blk\.\d+\.ffn_down\w*\.weight",
}
# With exactly Mixtral's number of experts, attention is small enough to get more bits.
MIXTRAL_EXPERTS = 8
WITH_FEW_EXPERTS = {r".*attn_(k|v|qkv)\.weight": "Q8_0", r".*attn_output\.weight": "Q5_K"}


def tensor_types(
    file_type: str, shapes: Shapes, config: ModelConfig, has_imatrix: bool
) -> dict[str, str]:
    """Return each tensor's type in a file of `file_type`, such as q4_k_m."""
    main, types = MAIN_TYPES[file_type], dict[str, str]()
    if main not in (*FLOATS, "Q8_0"):
        tied = ["token_embd.weight", "per_layer_token_embd.weight"]
        types |= dict.fromkeys(["output.weight"] if config.has_own_head else tied, "Q6_K")
        for part, pattern in SENSITIVE.items():
            names = [name for name in shapes if re.fullmatch(pattern, name)]
            for number, name in enumerate(names):
                place = number, len(names)
                if config.moe and part == "ffn_down":  # of which a layer may have two
                    place = int(name.split(".")[1]), config.num_layers
                types[name] = _upgraded(file_type, part, *place, config, has_imatrix) or main
        if config.moe and config.moe.num_experts == MIXTRAL_EXPERTS:
            for pattern, kind in WITH_FEW_EXPERTS.items():
                is_upgraded = kind == "Q8_0" or main == "Q4_K"
                types |= {x: kind for x in shapes if is_upgraded and re.fullmatch(pattern, x)}
    if main not in FLOATS:
        types["per_layer_model_proj.weight"] = "BF16"
    return {name: _fitting(types.get(name, main), name, shape) for name, shape in shapes.items()}


def _fitting(ggml_type: str, name: str, shape: tuple[int, ...]) -> str:
    if len(shape) == 1 or name.removesuffix(".weight").endswith((*UNQUANTIZED, ".bias")):
        return "F32"
    while shape[-1] % block_of(ggml_type)[0]:
        ggml_type = FALLBACKS.get(ggml_type, "F16")
    return ggml_type


def _upgraded(
    file_type: str, part: str, layer: int, layers: int, config: ModelConfig, has_imatrix: bool
) -> str | None:
    """Return a type with more bits, or None. Only the layers that have this part are counted."""
    eighth = layers // 8
    at_an_end = not eighth <= layer < 7 * layers // 8
    is_70b = config.num_layers == 80 and config.attention.num_kv_heads < config.attention.num_heads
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
