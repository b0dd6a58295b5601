"""Arithmetic on arrays that stream through the host, such as the pieces of a checkpoint."""

from collections.abc import Callable, Hashable, Sequence
from functools import partial

from engine.backends.protocol import Backend
from engine.graph.dtypes import HostArray
from engine.graph.graph import trace
from engine.graph.shapes import Spec
from engine.graph.tensor import Tensor
from engine.runtime.program import Arena, Blueprint, Program


class Offload:
    """Calls functions of tensors on a device. All of them share one arena, which grows to fit."""

    def __init__(self, backend: Backend):
        self.backend = backend
        self._arena = Arena(backend)
        self._programs: dict[Hashable, Program] = {}

    def __call__(
        self, function: Callable[..., Sequence[Tensor]], *arrays: HostArray, **settings: Hashable
    ) -> list[HostArray]:
        """`function` is traced once for each kind of `arrays` and each value of `settings`."""
        specs = [Spec(x.shape, x.dtype) for x in arrays]
        key = (function, *specs, *settings.items())
        if key not in self._programs:
            blueprint = Blueprint.of(trace(partial(function, **settings), specs), self.backend)
            if blueprint.plan.nbytes > self._arena.nbytes:
                self._arena, self._programs = Arena(self.backend), {}
            self._programs[key] = Program(blueprint, self._arena)
        return self._programs[key](*arrays)
