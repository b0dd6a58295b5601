"""Tensors by name, in safetensors files and in the objects that own them."""

from collections.abc import Mapping
from os import PathLike
from pathlib import Path

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load_file, save_file

from engine.formats.files import written_aside
from engine.graph.array import Array
from engine.graph.shapes import Spec
from engine.graph.tensor import Tensor
from engine.runtime.devices import Device
from engine.runtime.eager import device_of, tensor


class Stateful:
    def state_dict(self) -> dict[str, Tensor]:
        """Its own tensors, not copies."""
        raise NotImplementedError

    def load_state_dict(self, state_dict: Mapping[str, Tensor]) -> None:
        """Take these values, from any device and type. If any does not fit, none is taken."""
        own = self.state_dict()
        faults = [f"{name} is missing" for name in own if name not in state_dict]
        for name, value in state_dict.items():
            if name not in own:
                faults.append(f"{name} is not expected")
            elif value.shape != own[name].shape:
                faults.append(f"{name} is {Spec(value.shape, value.dtype)}, not {own[name].spec}")
        if faults:
            raise ValueError(f"the tensors do not fit {type(self).__name__}: {'; '.join(faults)}")
        for x, values in [(x, np.asarray(state_dict[name])) for name, x in own.items()]:
            x.assign(Tensor.of(Array.holding(device_of([x]), values.astype(x.dtype))))


def save(tensors: Mapping[str, Tensor], path: str | PathLike[str]) -> None:
    """Write a safetensors file. One that is there is replaced only once the new one is whole."""
    if not isinstance(tensors, Mapping) or not all(isinstance(x, Tensor) for x in tensors.values()):
        raise TypeError("save() takes tensors by name, such as a module's state_dict()")
    if Path(path).is_dir():
        raise IsADirectoryError(f"{path} is a folder")
    with written_aside(Path(path)) as draft:
        save_file({name: x.numpy() for name, x in tensors.items()}, draft, {"format": "pt"})


def load(path: str | PathLike[str], device: Device = "cpu") -> dict[str, Tensor]:
    try:
        arrays = load_file(path)
    except SafetensorError as error:
        raise ValueError(f"{path} is not a readable safetensors file: {error}") from None
    return {name: tensor(values, device=device) for name, values in arrays.items()}
