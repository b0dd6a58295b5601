"""The values that arguments and recipe keys choose from."""

from enum import StrEnum, auto


class WeightType(StrEnum):
    FP32 = auto()
    FP16 = auto()
    BF16 = auto()


class ComputeType(StrEnum):
    AUTO = auto()
    FP32 = auto()
    BF16 = auto()
    FP16 = auto()


class Starter(StrEnum):
    LORA = auto()
    QLORA = auto()
    FULL = auto()
    DPO = auto()


class MergeMethod(StrEnum):
    LINEAR = auto()
    SLERP = auto()
    TASK_ARITHMETIC = auto()
    TIES = auto()
    DARE_LINEAR = auto()
    DARE_TIES = auto()
    MODEL_STOCK = auto()
    PASSTHROUGH = auto()


class FileType(StrEnum):
    Q4_K_M = auto()
    Q4_K_S = auto()
    Q5_K_M = auto()
    Q6_K = auto()
    Q8_0 = auto()
    Q4_0 = auto()
    Q5_0 = auto()
    F16 = auto()
    BF16 = auto()
    NF4 = auto()


UNCALIBRATED = (FileType.F16, FileType.BF16)  # where rounding has no scale to choose
