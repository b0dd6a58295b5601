"""Gradient checkpointing policies. Each only chooses which values of the forward pass are kept."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

from engine.errors import suggestion
from engine.graph.shapes import Sizes
from engine.graph.tensor import Tensor
from engine.passes import binomial
from engine.passes.recompute import Activations, Choice
from engine.units import parse_bytes

Policy: TypeAlias = Callable[[Activations, Sizes], Choice]


class OpInfo(NamedTuple):
    """A predicate's argument, which describes a value of the forward pass and the op behind it."""

    type: str  # such as matmul, attention, rms_norm, rope, swiglu, dropout or add
    output_bytes: int
    layer: int  # the number of its block, from 0
    batched: bool  # attention, or a product of stacks of matrices


@dataclass(frozen=True)
class PredicatePolicy:
    """The policy that keeps block inputs, and the values for which `predicate` is true."""

    predicate: Callable[[OpInfo], object]

    def __call__(self, activations: Activations, sizes: Sizes) -> Choice:
        def info(x: Tensor, layer: int) -> OpInfo:
            assert x.producer is not None
            kind = x.producer.op.kind
            batched = kind == "attention" or (kind == "matmul" and x.ndim > 2)
            return OpInfo(kind, x.spec.nbytes(sizes), layer, batched)

        chosen = {x for x, layer in activations.layer.items() if self.predicate(info(x, layer))}
        return Choice({*chosen, *activations.inputs})


@dataclass(frozen=True)
class Binomial:
    """The policy that holds at most `slots` blocks' inputs, besides that of the current block."""

    slots: int | None = None

    def __call__(self, activations: Activations, sizes: Sizes) -> Choice:
        blocks = activations.blocks
        stops = binomial.schedule(blocks, self.slots or binomial.optimal_checkpoints(blocks))
        first_sweep = stops.pop(blocks - 1)
        return Choice({x for x, n in activations.inputs.items() if n in first_sweep}, stops)


@dataclass(frozen=True)
class Budget:
    """A memory limit in place of a policy. `engine.passes.budget` searches for a plan that fits."""

    nbytes: int


def save_all(activations: Activations, sizes: Sizes) -> Choice:
    return Choice(activations.layer.keys())


NAMED_POLICIES: dict[str, Policy] = {
    "save_all": save_all,
    "save_matmuls": PredicatePolicy(lambda op: op.type in ("matmul", "attention")),
    "save_unbatched_matmuls": PredicatePolicy(lambda op: op.type == "matmul" and not op.batched),
    "save_nothing": PredicatePolicy(lambda op: False),
    "binomial": Binomial(),
}

PolicySpec: TypeAlias = str | Mapping[str, Any] | Callable[[OpInfo], object]


def parse_policy(spec: PolicySpec) -> Policy | Budget:
    match spec:
        case str() if spec in NAMED_POLICIES:
            return NAMED_POLICIES[spec]
        case str():
            raise ValueError(f"unknown policy '{spec}'; {suggestion(spec, NAMED_POLICIES)}")
        case {"binomial": int(slots), **rest} if slots > 0 and not rest:
            return Binomial(slots)
        case {"memory_budget": amount, **rest} if not rest:
            return Budget(parse_bytes(amount))
        case _ if callable(spec):
            return PredicatePolicy(spec)
    forms = "a name, a predicate, {'binomial': slots} or {'memory_budget': amount}"
    raise ValueError(f"a policy is {forms}, not {spec!r}")
