"""What the engine lacks for the best known models that it cannot run."""

from engine.models.hf_config import HFConfig

# By the start of a model_type.
LACKING = {
    "qwen4": "hyper-connections and sparse attention",
    "gemma3n": "AltUp's parallel residual streams",
    "nemotron_h": "Mamba-2 layers",
    **dict.fromkeys(("mamba", "falcon_h1", "falcon_mamba", "jamba", "zamba"), "Mamba layers"),
    **dict.fromkeys(("deepseek_v", "glm4_moe_lite"), "latent attention"),
    "deberta": "disentangled attention",
    "mpnet": "a relative position bias",
    **dict.fromkeys(("t5", "bart", "whisper"), "an encoder and cross-attention"),
}


def missing_feature(config: HFConfig) -> str | None:
    """Return what a model of an unknown type needs, if its type tells."""
    model_type = str(config.get("model_type"))
    return next((x for start, x in LACKING.items() if model_type.startswith(start)), None)
