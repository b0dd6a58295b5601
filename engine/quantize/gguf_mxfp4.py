"""Quantizing experts that came in MXFP4 for GGUF, without rounding an adapter's update away.

Their values lie on a few levels. Rounding to nearest would take all that are near one level to
the same number, whatever small change each has had.
"""

from collections.abc import Mapping

import numpy as np

from engine.formats.gguf.container import FLOATS, block_of
from engine.graph.dtypes import HostArray
from engine.models.gguf.tensors import GgufLayout
from engine.models.loading import expert_stacks
from engine.models.pretrained import PretrainedModel

Q8_0_LEVELS = 127
FINER_THAN_MXFP4 = ("q8_0", "q6_k")  # file types that ask for less noise than its rounding adds


def types_from_mxfp4(
    model: PretrainedModel, types: Mapping[str, str], file_type: str
) -> dict[str, str]:
    """Return the types of those quantized tensors among `types` that a checkpoint has in MXFP4.

    They stay in it, rounded stochastically, unless they have changed and more bits are asked for.
    """
    if not model.config.saved_in_mxfp4:
        return {}
    layout, changed = GgufLayout(model.config), model.adapted_stacks()
    return {
        x.name: "Q8_0" if stack in changed and file_type in FINER_THAN_MXFP4 else "MXFP4"
        for stack in expert_stacks(model.config)
        for x in layout.conversions(stack)
        if types.get(x.name, "F32") not in FLOATS
    }


def dithered(values: HostArray, noise: HostArray) -> HostArray:
    """Add up to half of Q8_0's step to each value, so that it is then rounded without bias."""
    blocks = values.astype(np.float32).reshape(-1, block_of("Q8_0")[0])
    steps = np.abs(blocks).max(axis=1, keepdims=True) / Q8_0_LEVELS
    offsets = noise.reshape(blocks.shape) / np.float32(1 << 16) - np.float32(0.5)
    return np.asarray(blocks + steps * offsets).reshape(values.shape)
