"""`engine.compile` and `engine.checkpoint`, for a user's functions of tensors."""

import warnings
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from functools import wraps
from itertools import count
from typing import Any, ParamSpec, TypeVar, cast

from engine.graph import tape
from engine.graph.tensor import Tensor
from engine.passes.policies import PolicySpec, parse_policy
from engine.passes.rules import Rule
from engine.runtime.pytree import tree_structure, tree_tensors
from engine.runtime.replay import Replay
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
