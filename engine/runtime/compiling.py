"""Compiling and checkpointing a user's functions of tensors."""

from collections.abc import Callable, Hashable
from functools import wraps
from typing import Any, ParamSpec, TypeVar, cast

from engine.graph import tape
from engine.graph.tensor import Tensor
from engine.passes.policies import PolicySpec, parse_policy
from engine.passes.recompute import TradeOff
from engine.runtime.nests import outline, tensors_in
from engine.runtime.replay import Replay
from engine.runtime.traced_call import TracedCall

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")


def compile(
    function: Callable[Parameters, Result], policy: PolicySpec | None = None
) -> Callable[Parameters, Result]:
    """`function`, traced and planned once for each kind of arguments, and then replayed.

    `backward()` may be called inside it or on what it returns. `policy` applies to the blocks that
    it marks with `checkpoint`, or else to all of it.
    """
    chosen = None if policy is None else parse_policy(policy)
    replays: dict[Hashable, Replay] = {}
    captured: list[Tensor] = []  # what it has been seen to close over

    def kind(arguments: Any) -> Hashable:
        tensors = tensors_in(arguments)
        traits = (
            (x.spec, x.requires_grad, x.grad is None, x.data and x.data.memory.device)
            for x in (*tensors, *captured)
        )
        return outline(arguments, tensors), *traits, tape.differentiating.get()

    @wraps(function)
    def compiled(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        if tape.is_tracing():
            return function(*args, **kwargs)
        if (replay := replays.get(kind((args, kwargs)))) is None:
            call = TracedCall.of(function, (args, kwargs), chosen, captured)
            replay = replays[kind((args, kwargs))] = Replay(call)
        return cast(Result, replay(tensors_in((args, kwargs))))

    return compiled


def checkpoint(block: Callable[..., Result], *args: Any, **kwargs: Any) -> Result:
    """`block(*args)`, keeping only its arguments: the backward pass computes the rest again."""
    if tape.is_tracing():
        with tape.block():
            return block(*args, **kwargs)
    call = TracedCall.of(block, (args, kwargs), parse_policy("save_nothing"), [])
    return cast(Result, Replay(call)(tensors_in((args, kwargs))))


def checkpoint_if(block: Callable[..., Result], *args: Any, flag: bool | None = None) -> Result:
    """`checkpoint(block, *args)` if `flag` is true, and otherwise `block(*args)`.

    The flag may also be given last, without its name.
    """
    if flag is None:
        if not args or isinstance(args[-1], Tensor):
            raise TypeError("checkpoint_if() needs a flag after the block's arguments")
        args, flag = args[:-1], args[-1]
    return checkpoint(block, *args) if flag else block(*args)


def trade_off(function: Callable[..., Any], *args: Any, policy: PolicySpec) -> TradeOff:
    """What `policy` keeps, drops and recomputes for `function(*args)`. Nothing is run."""
    return TradeOff.of(TracedCall.of(function, (args, {}), parse_policy(policy), []).graph, {})
