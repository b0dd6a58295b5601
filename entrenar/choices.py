"""The values that arguments and recipe keys choose from. Each is its name in lower case."""

from enum import StrEnum

WeightType = StrEnum("WeightType", "FP32 FP16 BF16")
ComputeType = StrEnum("ComputeType", "AUTO FP32 BF16 FP16")
Starter = StrEnum(
    "Starter", "LORA QLORA FULL SFT DPO ORPO SIMPO KTO GRPO DISTILL CLASSIFY REGRESS REWARD EMBED"
)
MergeMethod = StrEnum(
    "MergeMethod", "LINEAR SLERP TASK_ARITHMETIC TIES DARE_LINEAR DARE_TIES MODEL_STOCK PASSTHROUGH"
)
FileType = StrEnum("FileType", "Q4_K_M Q4_K_S Q5_K_M Q6_K Q8_0 Q4_0 Q5_0 F16 BF16 NF4")

UNCALIBRATED = (FileType.F16, FileType.BF16)  # where rounding has no scale to choose
