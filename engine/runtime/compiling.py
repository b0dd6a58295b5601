"""Compiling and checkpointing a user's functions of tensors."""

from collections.abc import Callable, Hashable
from functools import wraps
from typing import Any, ParamSpec, TypeVar, cast

from engine.graph import tape
from engine.graph.tensor import Tensor
from engine.passes.policies import PolicySpec, parse_policy
from engine.passes.recompute import TradeOff
from engine.runtime.eager import device_of
from engine.runtime.functions import Arguments, Replay, TracedCall

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")


def compile(
    function: Callable[Parameters, Result], policy: PolicySpec | None = None
) -> Callable[Parameters, Result]:
    """`function`, traced and planned once for each kind of arguments, and then replayed.

    It returns a tensor, a tuple of them or None. `backward()` may be called inside it or on what it
    returns. `policy` applies to the blocks that it marks with `checkpoint`, or else to all of it.
    """
    chosen = None if policy is None else parse_policy(policy)
    replays: dict[Hashable, Replay] = {}

    def kind(x: object) -> Hashable:
        return (x.spec, x.requires_grad, device_of([x])) if isinstance(x, Tensor) else (type(x), x)

    @wraps(function)
    def compiled(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        if tape.is_tracing():
            return function(*args, **kwargs)
        arguments = Arguments(args, kwargs)
        key = (*map(kind, arguments.values), *kwargs, tape.differentiating.get())
        if key not in replays:
            replays[key] = Replay(TracedCall(function, arguments, chosen))
        return cast(Result, replays[key](arguments.tensors))

    return compiled


def checkpoint(block: Callable[..., Result], *args: Any, **kwargs: Any) -> Result:
    """`block(*args)`, keeping only its arguments: the backward pass computes the rest again."""
    if tape.is_tracing():
        with tape.block():
            return block(*args, **kwargs)
    arguments = Arguments(args, kwargs)
    replay = Replay(TracedCall(block, arguments, parse_policy("save_nothing")))
    return cast(Result, replay(arguments.tensors))


def checkpoint_if(block: Callable[..., Result], *args: Any) -> Result:
    """`checkpoint(block, ...)` if the last argument is true, and otherwise `block(...)`."""
    *arguments, wanted = args
    return checkpoint(block, *arguments) if wanted else block(*arguments)


def trade_off(function: Callable[..., Any], *args: Any, policy: PolicySpec) -> TradeOff:
    """What `policy` keeps, drops and recomputes for `function(*args)`. Nothing is run."""
    return TradeOff.of(TracedCall(function, Arguments(args, {}), parse_policy(policy)).graph, {})
