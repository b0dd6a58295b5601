"""Saving and loading state dicts, as safetensors files."""

from collections.abc import Mapping
from os import PathLike
from pathlib import Path

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load_file, save_file

from engine.formats.files import atomic_write
from engine.graph.array import Array
from engine.graph.shapes import Spec
from engine.graph.tensor import Tensor
from engine.runtime.devices import Device
from engine.runtime.eager import device_of, tensor


class Stateful:
    """The base class of objects that have a state dict."""

    def state_dict(self) -> dict[str, Tensor]:
        """Return the object's own tensors by name, without copying them."""
        raise NotImplementedError

    def load_state_dict(self, state_dict: Mapping[str, Tensor]) -> None:
        """Copy in tensors of any device and dtype. If a name or shape is wrong, copy none."""
        own = self.state_dict()
        problems = [f"{name} is missing" for name in own if name not in state_dict]
        for name, value in state_dict.items():
            if name not in own:
                problems.append(f"{name} is not expected")
            elif value.shape != own[name].shape:
                problems.append(f"{name} is {Spec(value.shape, value.dtype)}, not {own[name].spec}")
        if problems:
            raise ValueError(f"the tensors do not fit {type(self).__name__}: {'; '.join(problems)}")
        for x, values in [(x, np.asarray(state_dict[name])) for name, x in own.items()]:
            x.assign(Tensor.of(Array.holding(device_of([x]), values.astype(x.dtype))))


def save(tensors: Mapping[str, Tensor], path: str | PathLike[str]) -> None:
    """Write tensors to a safetensors file, replacing any existing file atomically."""
    if not isinstance(tensors, Mapping) or not all(isinstance(x, Tensor) for x in tensors.values()):
        raise TypeError("save() takes tensors by name, such as a module's state_dict()")
    if Path(path).is_dir():
        raise IsADirectoryError(f"{path} is a folder")
    with atomic_write(Path(path)) as temporary:
        save_file({name: x.numpy() for name, x in tensors.items()}, temporary, {"format": "pt"})


def load(path: str | PathLike[str], device: Device = "cpu") -> dict[str, Tensor]:
    try:
        arrays = load_file(path)
    except SafetensorError as error:
        raise ValueError(f"{path} is not a readable safetensors file: {error}") from None
    return {name: tensor(values, device=device) for name, values in arrays.items()}
