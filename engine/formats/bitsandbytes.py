"""bitsandbytes' NF4 format, and the tensors in which transformers saves it."""

import json
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from engine.errors import InputError
from engine.formats.weights import TensorInfo, Weights
from engine.graph import dtypes
from engine.graph.dtypes import DType, HostArray
from engine.ops.nf4 import BLOCK, GROUP_SCALES, OFFSET, SCALE_LEVELS, Stored

GROUP = 256  # blocks whose scales are quantized together
QUANT_STATE = ".quant_state.bitsandbytes__nf4"
STATE_BYTES = 224  # its JSON is padded, as a file's layout is fixed before the offset is known
# fmt: off
LEVELS = np.array([
    -1, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453, -0.28444138169288635,
    -0.18477343022823334, -0.09105003625154495, 0, 0.07958029955625534, 0.16093020141124725,
    0.24611230194568634, 0.33791524171829224, 0.44070982933044434, 0.5626170039176941,
    0.7229568362236023, 1,
], np.float32)
# fmt: on


def midpoints(values: HostArray) -> HostArray:
    return np.asarray((values[:-1] + values[1:]) / 2)


# bitsandbytes' dynamic map: 7 signed decades, each twice as fine as the one below.
_DECADES = [midpoints(np.linspace(0.1, 1, 2**i + 1)) * 10.0 ** (i - 6) for i in range(7)]
DYNAMIC_MAP = np.sort(np.hstack([0, 1, *_DECADES, *(-x for x in _DECADES)])).astype(np.float32)


def quantize_scales(scales: HostArray) -> tuple[HostArray, HostArray]:
    """Double-quantize block scales, into the `scale_codes` and `numbers` of an NF4 matrix."""
    offset = np.float32(scales.mean(dtype=np.float64))
    groups = np.pad(scales - offset, (0, -len(scales) % GROUP)).reshape(-1, GROUP)
    group_scales = np.abs(groups).max(axis=1)
    scaled = groups * (1 / np.maximum(group_scales, np.float32(1e-38)))[:, None]
    codes = np.searchsorted(midpoints(DYNAMIC_MAP), scaled).astype(np.uint8)
    return codes.ravel(), np.concatenate([LEVELS, DYNAMIC_MAP, [offset], group_scales])


def dequantized(matrix: Stored[HostArray], start: int, stop: int) -> HostArray:
    """Decode the values from `start`, which must begin a block, to `stop`."""
    codes, numbers = matrix.codes[start // 2 : -(-stop // 2)], matrix.numbers
    blocks = np.arange(start // BLOCK, -(-stop // BLOCK))
    scales = numbers[SCALE_LEVELS:][matrix.scale_codes.ravel()[blocks]]
    groups = blocks // matrix.scale_codes.shape[1]
    scales = scales * numbers[GROUP_SCALES + groups] + numbers[OFFSET]
    levels = numbers[np.stack([codes >> 4, codes & 15], axis=1).ravel()]
    return np.asarray(levels[: stop - start] * scales.repeat(BLOCK)[: stop - start])


def settings(compute: DType, skipped: Sequence[str]) -> dict[str, Any]:
    """Return the `quantization_config` in the config.json of a model saved in NF4."""
    return {
        "quant_method": "bitsandbytes",
        "load_in_4bit": True,
        "bnb_4bit_quant_type": "nf4",
        "bnb_4bit_use_double_quant": True,
        "bnb_4bit_compute_dtype": compute.name,
        "bnb_4bit_quant_storage": "uint8",
        "llm_int8_skip_modules": list(skipped),
    }


def saved_infos(matrix: TensorInfo) -> dict[str, TensorInfo]:
    """Describe the tensors that store one NF4 weight, keyed by their suffix to its name."""
    blocks = -(-matrix.size // BLOCK)
    return {
        "": TensorInfo((-(-matrix.size // 2), 1), dtypes.uint8),
        ".absmax": TensorInfo((blocks,), dtypes.uint8),
        ".quant_map": TensorInfo((16,), dtypes.float32),
        ".nested_absmax": TensorInfo((-(-blocks // GROUP),), dtypes.float32),
        ".nested_quant_map": TensorInfo((256,), dtypes.float32),
        QUANT_STATE: TensorInfo((STATE_BYTES,), dtypes.uint8),
    }


def saved_parts(matrix: TensorInfo, scales: HostArray) -> tuple[dict[str, HostArray], HostArray]:
    """Return a weight's quantization state by suffix, and its scales as they will be read back."""
    codes, numbers = quantize_scales(scales)
    codes, offset, group_scales = codes[: len(scales)], numbers[OFFSET], numbers[GROUP_SCALES:]
    state = {
        "quant_type": "nf4",
        "blocksize": BLOCK,
        "dtype": matrix.dtype.name,
        "shape": matrix.shape,
        "nested_blocksize": GROUP,
        "nested_dtype": "float32",
        "nested_offset": float(offset),
    }
    parts = {
        ".absmax": codes,
        ".quant_map": LEVELS,
        ".nested_absmax": group_scales,
        ".nested_quant_map": DYNAMIC_MAP,
        QUANT_STATE: np.frombuffer(json.dumps(state).ljust(STATE_BYTES).encode(), np.uint8),
    }
    return parts, DYNAMIC_MAP[codes] * group_scales.repeat(GROUP)[: len(codes)] + offset


class SavedMatrix:
    """An NF4 weight in a pretrained model's files, whose tensors' sizes have been checked."""

    def __init__(self, tensors: Weights, name: str):
        self.tensors, self.name = tensors, name
        try:
            state = json.loads(tensors.read(name + QUANT_STATE).tobytes())
            self.shape = tuple(map(int, state["shape"]))
            self.offset = float(state.get("nested_offset", 0))
            self.group = int(state.get("nested_blocksize", 1))
            block = state["blocksize"]
        except (LookupError, TypeError, ValueError):
            raise self._error("has a damaged quant_state") from None
        if block != BLOCK or self.group not in (1, GROUP):
            found = f"blocks of {block} in groups of {self.group}"
            raise self._error(f"has {found}; expected 64 and 256")
        infos = saved_infos(TensorInfo(self.shape, dtypes.float32))
        sizes = {suffix: info.nbytes for suffix, info in infos.items() if suffix != QUANT_STATE}
        if self.group == 1:  # no double quantization: the scales are float32
            sizes = {x: sizes[x] for x in ("", ".quant_map")} | {".absmax": 4 * sizes[".absmax"]}
        for suffix, nbytes in sizes.items():
            info = tensors.infos.get(name + suffix)
            if info is None or info.nbytes != nbytes:
                raise self._error(f"needs {nbytes:,} bytes in {name + suffix}")
        self.parts = {name + suffix for suffix in (*sizes, QUANT_STATE)}

    def codes(self) -> Iterator[HostArray]:
        # With bnb_4bit_quant_storage, the bytes may be stored as a 16- or 32-bit float type.
        return (chunk.view(np.uint8) for chunk in self.tensors.chunks(self.name))

    def scales(self) -> tuple[HostArray, HostArray]:
        """Return the scales as `quantize_scales` does. A float scale is a group of one block."""
        levels, scales = self._read(".quant_map"), self._read(".absmax")
        if self.group == 1:
            return np.zeros(len(scales), np.uint8), np.r_[levels, np.ones(256), 0, scales]
        nested = self._read(".nested_quant_map"), self.offset, self._read(".nested_absmax")
        return scales, np.r_[(levels, *nested)]

    def _read(self, suffix: str) -> HostArray:
        return self.tensors.read(self.name + suffix).ravel()

    def _error(self, problem: str) -> InputError:
        return InputError(f"the quantized weight {self.name} {problem}")


def saved_matrices(tensors: Weights) -> dict[str, SavedMatrix]:
    names = [name.removesuffix(QUANT_STATE) for name in tensors.infos if name.endswith(QUANT_STATE)]
    return {name: SavedMatrix(tensors, name) for name in names}
