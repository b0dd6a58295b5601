"""Running a function of tensors as a compiled program."""

import numpy as np

from engine.graph import dtypes
from engine.graph.graph import trace
from engine.graph.shapes import Spec
from engine.ops.autograd import gradients
from engine.ops.views import zeros_like
from engine.runtime.program import Program


def run(backend, function, *arrays):
    program = Program.standalone(trace(function, [Spec(x.shape, x.dtype) for x in arrays]), backend)
    program.arena.poison()
    return program(*arrays)


def with_gradients(function, count):
    """Takes `count` operands, then a weight for each output. Adds the float operands' gradients."""

    def differentiated(*tensors):
        operands, weights = tensors[:count], tensors[count:]
        floats = [x for x in operands if x.dtype in dtypes.FLOATS]
        for x in floats:
            x.requires_grad = True
        outputs = function(*operands)
        found = gradients(sum((y * w).sum() for y, w in zip(outputs, weights, strict=True)))
        return [*outputs, *(found[x] if x in found else zeros_like(x) for x in floats)]

    return differentiated


def relative_error(actual, expected):
    """Infinite where a value is NaN, which `max` would pass over unless it came first."""
    actual, expected = (np.asarray(x).astype(np.float64) for x in (actual, expected))
    assert actual.shape == expected.shape
    error = np.linalg.norm(actual - expected) / max(np.linalg.norm(expected), 1e-30)
    return np.inf if np.isnan(error) else error
