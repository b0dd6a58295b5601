"""What the engine lacks for the best known models that it cannot run."""

from engine.models.families.common import EXPERTS
from engine.models.hf_config import HFConfig

# By the start of a model_type.
LACKING = {
    "qwen4": "hyper-connections and sparse attention",
    "gpt_oss": f"{EXPERTS} and attention sinks",
    "gemma3n": "AltUp's parallel residual streams",
    "nemotron_h": "Mamba-2 layers",
    **dict.fromkeys(("mamba", "falcon_h1", "falcon_mamba", "jamba", "zamba"), "Mamba layers"),
    **dict.fromkeys(("deepseek_v", "glm4_moe_lite"), f"{EXPERTS} and latent attention"),
    "deberta": "disentangled attention",
    "mpnet": "a relative position bias",
    **dict.fromkeys(("t5", "bart", "whisper"), "an encoder and cross-attention"),
}
EXPERT_KEYS = ("num_experts", "num_local_experts", "n_routed_experts")


def missing_feature(config: HFConfig) -> str | None:
    """Return what a model of an unknown type needs, if its type or its keys tell."""
    model_type, sections = str(config.get("model_type")), (config, config.section("text_config"))
    has_experts = any(x.get(key) for x in sections for key in EXPERT_KEYS)
    named = (feature for start, feature in LACKING.items() if model_type.startswith(start))
    return next(named, EXPERTS if has_experts or "moe" in model_type else None)
