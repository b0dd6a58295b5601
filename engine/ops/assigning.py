"""In-place assignment to a tensor, which behaves in a trace as it does in eager code."""

from collections.abc import Mapping

from engine.graph import tape
from engine.graph.shapes import require
from engine.graph.tensor import Node, Tensor
from engine.ops.custom import CustomGradient
from engine.ops.elementwise import detach, where
from engine.ops.public import named_op


@named_op
def assign(target: Tensor, value: Tensor) -> Tensor:
    if not isinstance(value, Tensor):
        raise TypeError(f"assign() takes a tensor, not {type(value).__name__}")
    require(value.spec == target.spec, "the value must have the tensor's shape and type")
    if not target.is_leaf:
        raise ValueError("only a leaf can be assigned to, and this tensor is an op's result")
    if trace := tape.trace.get():
        # Later reads get this value. The op sends their gradients to the target, and gives
        # a leaf's present value a tensor of its own, since that leaf may be assigned to later.
        if value.requires_grad or target.requires_grad or value.producer is None:
            with tape.set_mode(tape.grad_enabled, True):
                value = detach(value) if value.requires_grad else value
                (value,) = CustomGradient(lambda grad, *_: [grad])(value, target)
        trace.assignments[target] = value
        return target
    if target.data is None or value.data is None or target.data.device is not value.data.device:
        raise RuntimeError("assign() needs two tensors on one device")
    target.data.device.copy(target.data, value.data)
    target.assigned_at = next(Node.clock)
    return target


def undo_unless(condition: Tensor, trace: tape.Trace, earlier: Mapping[Tensor, Tensor]) -> None:
    """Keep the assignments made since the snapshot `earlier` only if `condition` is true."""
    latest, trace.assignments = trace.assignments, dict(earlier)
    changed = {x: value for x, value in latest.items() if value is not earlier.get(x)}
    with tape.no_grad():
        for target, value in [(x, where(condition, new, x)) for x, new in changed.items()]:
            assign(target, value)
