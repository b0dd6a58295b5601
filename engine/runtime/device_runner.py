"""Device computation on arrays that stream through the host, such as chunks of model weights."""

from collections.abc import Callable, Hashable, Sequence
from functools import partial

from engine.backends.protocol import Backend
from engine.graph.dtypes import HostArray
from engine.graph.graph import trace
from engine.graph.shapes import Spec
from engine.graph.tensor import Tensor
from engine.runtime.program import Arena, CompiledGraph, Program


class DeviceRunner:
    """A runner of tensor functions on a device, for host arrays. All share one growing arena."""

    def __init__(self, backend: Backend):
        self.backend = backend
        self._arena = Arena(backend)
        self._programs: dict[Hashable, Program] = {}

    def __call__(
        self, function: Callable[..., Sequence[Tensor]], *arrays: HostArray, **settings: Hashable
    ) -> list[HostArray]:
        """Run `function`, tracing it once for each signature of `arrays` and `settings`."""
        specs = [Spec(x.shape, x.dtype) for x in arrays]
        key = (function, *specs, *settings.items())
        if key not in self._programs:
            graph = trace(partial(function, **settings), specs)
            compiled = CompiledGraph.of(graph, self.backend)
            if compiled.plan.nbytes > self._arena.nbytes:
                self._arena, self._programs = Arena(self.backend), {}
            self._programs[key] = Program(compiled, self._arena)
        return self._programs[key](*arrays)
