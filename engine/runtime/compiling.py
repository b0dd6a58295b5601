"""`engine.compile` and `engine.checkpoint`, which trace a user's function and replay the trace."""

import threading
import warnings
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import wraps
from itertools import count, islice
from typing import Any, ParamSpec, TypeVar, cast

import numpy as np

from engine.graph import tape
from engine.graph.array import Array
from engine.graph.graph import Rewriter, ancestors
from engine.graph.tensor import Gradients, Node, Op, Tensor
from engine.passes.policies import PolicySpec, parse_policy
from engine.passes.simplify import Rule
from engine.runtime.program import ESCAPED, Program
from engine.runtime.pytree import tree_replace, tree_structure, tree_tensors
from engine.runtime.traced_call import TracedCall

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")

MANY_TRACES = 32
MAX_VARIANTS = 8  # of traces that are cached for one signature of arguments


def compile(
    function: Callable[Parameters, Result],
    policy: PolicySpec | None = None,
    *,
    passes: Sequence[Rule] = (),
) -> Callable[Parameters, Result]:
    """Wrap `function` so that it is traced and planned once per signature, and then replayed.

    `backward()` may be called inside it or on what it returns. `policy` applies to the blocks that
    it marks with `checkpoint`, or else to all of it. `passes` join the built-in ones.
    """
    parsed = None if policy is None else parse_policy(policy)
    replays: dict[Hashable, list[Replay]] = defaultdict(list)
    traces = count(1)

    @wraps(function, updated=())
    def compiled(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        if tape.is_tracing():
            return function(*args, **kwargs)
        tensors = tree_tensors((args, kwargs))
        traits = ((x.spec, x.requires_grad, x.data and x.data.device) for x in tensors)
        cached = replays[tree_structure((args, kwargs), tensors), *traits, tape.grad_enabled.get()]
        replay = next((replay for replay in cached if replay.call.is_valid(tensors)), None)
        if replay is None:
            cached.append(replay := Replay(TracedCall(function, (args, kwargs), parsed, passes)))
            del cached[:-MAX_VARIANTS]
            if next(traces) == MANY_TRACES:
                advice = "each new shape, Python value, mode or parameter needs a new trace"
                warnings.warn(f"{MANY_TRACES} traces of one function; {advice}", stacklevel=2)
        return cast(Result, replay(tensors))

    return compiled


def checkpoint(block: Callable[..., Result], *args: Any, **kwargs: Any) -> Result:
    """Call `block(*args)`, keeping only its arguments: the backward pass recomputes the rest."""
    if tape.is_tracing():
        with tape.block():
            return block(*args, **kwargs)
    call = TracedCall(block, (args, kwargs), parse_policy("save_nothing"))
    return cast(Result, Replay(call)(tree_tensors((args, kwargs))))


def checkpoint_if(block: Callable[..., Result], *args: Any, flag: bool | None = None) -> Result:
    """Return `checkpoint(block, *args)` if `flag` is true, and otherwise `block(*args)`.

    The flag may also be given last, without its name.
    """
    if flag is None:
        if not args or isinstance(args[-1], Tensor):
            raise TypeError("checkpoint_if() needs a flag after the block's arguments")
        args, flag = args[:-1], args[-1]
    return checkpoint(block, *args) if flag else block(*args)


class _CompiledCall(Op, eq=False):
    """A replayed call on the eager tape. Its gradient is the backward part of the call's graph."""

    call: TracedCall
    known: Mapping[Tensor, Tensor]  # the inputs and the kept values

    def gradient(self, node: Node, *grads: Tensor | None) -> Gradients:
        call, pairs = self.call, zip(self.call.differentiable, grads, strict=True)
        used = {result: grad for result, grad in pairs if grad is not None}
        backward = call.backward
        if backward is None or len(used) < len(backward.seeds):
            # Zeros would not do for an unused result, whose derivative may be infinite.
            backward = call.backward_for(list(used))
        new = Rewriter(backward.graph)
        leaf_grads = backward.graph.outputs[len(call.forward.outputs) :]
        new.replaced |= {**self.known, **{backward.seeds[x]: grad for x, grad in used.items()}}
        for step in ancestors(leaf_grads, lambda x: None if x in self.known else x.producer):
            new.keep(step)
        found = dict(zip(backward.leaves, leaf_grads, strict=True))
        return [new[found[x]] if x in found else None for x in (*call.placeholders, *call.state)]


class Replay:
    """A traced call's program, which runs on eager tensors and repeats the call's side effects."""

    def __init__(self, call: TracedCall):
        self.call, self.graph = call, call.forward_part(call.graph)
        self.program = Program.standalone(self.graph, call.backend)
        self._lock = threading.Lock()  # it has one arena

    def __call__(self, arguments: Sequence[Tensor]) -> Any:
        with self._lock:
            results = self._run(arguments)
        for x, required in self.call.new_requires_grad.items():
            x.requires_grad = required
        for (_, name), (owner, value) in self.call.trace.attr_writes.items():
            setattr(owner, name, value)
        return results

    def _run(self, arguments: Sequence[Tensor]) -> Any:
        call, trace = self.call, self.call.trace
        actual = dict(zip(call.placeholders, arguments, strict=True))
        self._check_aliases(actual)
        grads = (actual.get(x, x).grad for x in trace.grads_read)
        inputs = [*arguments, *(grad for grad in grads if grad is not None)]
        inputs += [
            Tensor.of(Array.holding(call.backend, np.array(getter(), x.dtype)))
            for x, getter in trace.host_inputs.items()
        ]
        arrays = iter(self.program.run([_data(x) for x in inputs]))
        for _, callback in trace.callbacks:
            callback(call.backend.read(next(arrays)).item())

        outputs = (Tensor.of(array.clone()) for array in arrays)
        results = dict(zip(call.results, outputs, strict=False))
        for holder, grad in trace.grads_set.items():
            actual.get(holder, holder).grad = None if grad is None else next(outputs)
        if call.differentiable:
            kept = islice(self.graph.outputs, len(call.forward.outputs), None)
            known = dict(zip([*self.graph.inputs, *kept], [*inputs, *outputs], strict=True))
            node = Node(_CompiledCall(call, known), [*arguments, *call.state], call.differentiable)
            node.needs_grad = [True] * len(node.inputs)  # the call's graph drops unneeded ones
            for result, output in zip(call.differentiable, node.outputs, strict=True):
                output.data, output.requires_grad = results[result].data, True
                results[result] = output
        now = next(Node.clock)
        for state in trace.assignments:
            state.assigned_at = now
        return tree_replace(call.returned, results.values())

    def _check_aliases(self, actual: Mapping[Tensor, Tensor]) -> None:
        trace = self.call.trace
        for placeholder, x in actual.items():
            if x in trace.grads_set or x in trace.assignments:
                raise ValueError("a tensor that is closed over and changed cannot be an argument")
            if placeholder in trace.grads_set and not x.is_leaf:
                raise RuntimeError("backward() stops at a compiled function's arguments")


def _data(x: Tensor) -> Array:
    if x.data is None:
        raise RuntimeError(f"{x} {ESCAPED}")
    return x.data
