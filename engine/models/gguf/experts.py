"""The GGUF metadata and tensors of mixtures of experts."""

from typing import Any

from engine.models.config import ModelConfig, MoEConfig
from engine.models.hf_config import HFConfig

COUNT, USED, WIDTH = "expert_count", "expert_used_count", "expert_feed_forward_length"
SHARED_WIDTH, DENSE_LAYERS = "expert_shared_feed_forward_length", "leading_dense_block_count"
SIGMOID = 2  # as expert_gating_func


def describe(config: ModelConfig) -> dict[str, Any]:
    """Return the keys of a model's experts, if it has any."""
    if not (moe := config.moe):
        return {}
    keys: dict[str, Any] = {COUNT: moe.num_experts, USED: moe.top_k, WIDTH: moe.intermediate_size}
    if moe.shared_expert:
        keys[SHARED_WIDTH] = moe.shared_expert.intermediate_size
    if moe.scoring == "sigmoid":
        keys["expert_gating_func"] = SIGMOID
        keys[DENSE_LAYERS] = [isinstance(x, MoEConfig) for _, x in config.layers].index(True)
    return keys


def read(keys: HFConfig) -> dict[str, Any]:
    """Return the values that a config.json of any family would have for a file's experts."""
    if not keys.get(COUNT):
        return {}
    return {
        **dict.fromkeys(("num_experts_per_tok", "top_k_experts"), keys.get(USED)),
        **dict.fromkeys(("enable_moe_block", "norm_topk_prob"), True),
        "num_experts": keys.get(COUNT),
        "moe_intermediate_size": keys.get(WIDTH),
        "shared_expert_intermediate_size": keys.get(SHARED_WIDTH),
        "num_dense_layers": keys.get(DENSE_LAYERS, 0),
    }


def num_matrices(tensor: str, config: ModelConfig) -> int:
    """Return how many experts' matrices a tensor stacks, or 1 for any other tensor."""
    return config.moe.num_experts if config.moe and "_exps.weight" in tensor else 1
