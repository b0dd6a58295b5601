"""The ways to combine a tensor of several models, with mergekit's names and defaults."""

import math
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import NamedTuple

import numpy as np

from engine.errors import InputError
from engine.graph.dtypes import HostArray
from engine.merge.operands import Operands
from engine.merge.sparse import add_changes, at_random, largest

NEARLY_PARALLEL = 0.9995  # a cosine beyond which the arc is taken to be straight
TINY, LARGEST = 1e-6, 1e30  # the latter of any parameter


class Method(NamedTuple):
    combine: Callable[[Operands], Iterator[HostArray]]
    shared: Mapping[str, float | None]  # parameters with their defaults; None: required
    own: Mapping[str, float | None]  # those that each model but the base may set for itself
    has_base: bool = True
    fewest: int = 1  # models, besides the base
    most: float = math.inf

    @property
    def measures_changes(self) -> bool:
        """Whether the models were tuned from the base. That of slerp is just one of its ends."""
        return self.has_base and self.combine is not _slerp


def _linear(operands: Operands) -> Iterator[HostArray]:
    weights = operands.each("weight")
    if not operands.shared["normalize"]:
        return operands.weighted_sum(weights)
    if abs(weights.sum()) < TINY:
        raise InputError(f"the weights for {operands.tensors[0][1]} add up to zero")
    return operands.weighted_sum(weights / weights.sum())


def _passthrough(operands: Operands) -> Iterator[HostArray]:
    return operands.weighted_sum(operands.each("scale"))


def _slerp(operands: Operands) -> Iterator[HostArray]:
    t, products = operands.shared["t"], operands.inner_products(of_changes=False).sum(axis=0)
    cosine = products[0, 1] / max(math.sqrt(products[0, 0] * products[1, 1]), TINY**2)
    shares = np.array([1 - t, t])
    if abs(cosine) <= NEARLY_PARALLEL:
        angle = math.acos(cosine)
        shares = np.sin(shares * angle) / math.sin(angle)
    return operands.weighted_sum(shares)


def _model_stock(operands: Operands) -> Iterator[HostArray]:
    """Moves from the base towards the models' mean, the further the more their changes agree."""
    products, count = operands.inner_products(of_changes=True), len(operands.own)
    if not operands.shared["filter_wise"]:
        products = products.sum(axis=0, keepdims=True)
    norms, (first, second) = np.sqrt(products.diagonal(0, 1, 2)), np.triu_indices(count, 1)
    cosines = products[:, first, second] / np.maximum(norms[:, first] * norms[:, second], TINY)
    cosine = cosines.clip(-1, 1).mean(axis=1)
    divisor = 1 + (count - 1) * cosine
    shares = np.divide(cosine, divisor, out=np.zeros_like(cosine), where=abs(divisor) >= TINY)
    return operands.weighted_sum([1 - count * shares, *[shares] * count])


def _adding(normalize: bool, rescale: bool | None = None) -> dict[str, float | None]:
    return {"lambda": 1, "normalize": normalize} | ({} if rescale is None else {"rescale": rescale})


SIFTED = {"weight": None, "density": 1}
METHODS = {
    "linear": Method(_linear, {"normalize": True}, {"weight": None}, has_base=False),
    "slerp": Method(_slerp, {"t": None}, {}, most=1),
    "task_arithmetic": Method(add_changes, _adding(False), {"weight": None}),
    "ties": Method(partial(add_changes, sieve=largest, elect=True), _adding(True, False), SIFTED),
    "dare_linear": Method(partial(add_changes, sieve=at_random), _adding(False, True), SIFTED),
    "dare_ties": Method(
        partial(add_changes, sieve=at_random, elect=True), _adding(False, True), SIFTED
    ),
    "model_stock": Method(_model_stock, {"filter_wise": False}, {}, fewest=2),
    "passthrough": Method(_passthrough, {}, {"scale": 1}, has_base=False, most=1),
}
SWITCHES = ("normalize", "rescale", "filter_wise")  # the parameters that are true or false
