"""Trials of a small built-in model, for checking a machine without a recipe."""

from dataclasses import replace

from engine.backends.protocol import Backend
from engine.graph import dtypes
from engine.models.config import (
    AttentionConfig,
    DeltaNetConfig,
    LayerConfig,
    MLPConfig,
    ModelConfig,
    MoEConfig,
    RopeConfig,
    ShortConvConfig,
)
from engine.models.loading import in_nf4, meta_model
from engine.nn.adapters import all_linear
from engine.nn.lora import LoraConfig
from engine.selfcheck.trial import Trial
from engine.train.objectives.sft import Sft

HEAD_DIM, THETA = 64, 10_000.0
ROPE = RopeConfig(THETA, tuple(THETA ** (-i / HEAD_DIM) for i in range(0, HEAD_DIM, 2)))
ATTENTION, MLP = AttentionConfig(4, 2, HEAD_DIM, ROPE), MLPConfig(320)
LLAMA = ModelConfig(
    family="llama",
    vocab_size=1000,
    hidden_size=128,
    max_position_embeddings=256,
    norm_eps=1e-5,
    tie_embeddings=False,
    layers=(LayerConfig(ATTENTION, MLP), LayerConfig(replace(ATTENTION, window=32), MLP)),
)
# A layer of each recurrent kind, and attention with the largest heads.
HYBRID = replace(LLAMA, layers=LLAMA.layers[:1] * 3).with_mixers(
    [DeltaNetConfig(2, 4, 32, 32, 4), ShortConvConfig(3), AttentionConfig(2, 1, 512)]
)
SPARSE = LLAMA.with_attention(sinks=True).with_moe(
    MoEConfig(4, 2, 64, bias=True, clamped_swiglu=(1.702, 7))
)


def sample_trials(backend: Backend) -> dict[str, Trial]:
    """Return trials for each of a back end's precisions, by the names that `doctor` shows."""
    half = next(x for x in backend.precisions if x in dtypes.HALVES)
    first = Trial(
        LLAMA, _all_linear(LLAMA), half, Sft(), "sample", shares_prefixes=True, decodes=True
    )
    trials = {f"LoRA in {dtypes.NAMES[x]}": replace(first, dtype=x) for x in backend.precisions}
    qlora = replace(first, config=in_nf4(LLAMA), embeddings_on_host=backend.reads_host_memory)
    trials[f"QLoRA in {dtypes.NAMES[half]}"] = replace(qlora, recomputes=True)
    trials[f"full fine-tuning in {dtypes.NAMES[half]}"] = Trial(LLAMA, None, half, Sft(), "sample")
    hybrid = replace(first, config=HYBRID, lora=_all_linear(HYBRID))
    trials[f"recurrent layers in {dtypes.NAMES[half]}"] = hybrid
    quantized = {"NF4": in_nf4(SPARSE), "MXFP4": replace(SPARSE, saved_in_mxfp4=True)}
    for name, config in quantized.items():
        trials[f"experts in {name}"] = replace(first, config=config, lora=_all_linear(SPARSE))
    return trials


def _all_linear(config: ModelConfig) -> LoraConfig:
    return LoraConfig(16, 32, all_linear(meta_model(config)))
