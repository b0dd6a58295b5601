"""The merge methods, with mergekit's names and defaults."""

import math
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import NamedTuple

import numpy as np

from engine.errors import InputError
from engine.graph.dtypes import HostArray
from engine.merge.operands import Operands
from engine.merge.sparse import at_random, by_magnitude, task_arithmetic

NEARLY_PARALLEL = 0.9995  # the cosine above which SLERP falls back to linear interpolation
EPS = 1e-6
LARGEST = 1e30  # bounds the magnitude of any parameter


class Method(NamedTuple):
    """A merge method: its function, its parameters and how many models it takes."""

    combine: Callable[[Operands], Iterator[HostArray]]
    shared: Mapping[str, float | None]  # parameters with their defaults; None: required
    own: Mapping[str, float | None]  # those that each non-base model may set
    has_base: bool = True
    fewest: int = 1  # not counting the base
    most: float = math.inf

    @property
    def measures_changes(self) -> bool:
        """Whether the models are fine-tunes of the base. SLERP's base is just one endpoint."""
        return self.has_base and self.combine is not _slerp


def _linear(operands: Operands) -> Iterator[HostArray]:
    weights = operands.per_model("weight")
    if not operands.params["normalize"]:
        return operands.weighted_sum(weights)
    if abs(weights.sum()) < EPS:
        raise InputError(f"the weights for {operands.tensors[0][1]} add up to zero")
    return operands.weighted_sum(weights / weights.sum())


def _passthrough(operands: Operands) -> Iterator[HostArray]:
    return operands.weighted_sum(operands.per_model("scale"))


def _slerp(operands: Operands) -> Iterator[HostArray]:
    t, products = operands.params["t"], operands.inner_products(of_deltas=False).sum(axis=0)
    cosine = products[0, 1] / max(math.sqrt(products[0, 0] * products[1, 1]), EPS**2)
    factors = np.array([1 - t, t])
    if abs(cosine) <= NEARLY_PARALLEL:
        angle = math.acos(cosine)
        factors = np.sin(factors * angle) / math.sin(angle)
    return operands.weighted_sum(factors)


def _model_stock(operands: Operands) -> Iterator[HostArray]:
    """Interpolate from the base to the models' mean, further the more their task vectors agree."""
    products, count = operands.inner_products(of_deltas=True), len(operands.model_params)
    if not operands.params["filter_wise"]:
        products = products.sum(axis=0, keepdims=True)
    norms, (first, second) = np.sqrt(products.diagonal(0, 1, 2)), np.triu_indices(count, 1)
    cosines = products[:, first, second] / np.maximum(norms[:, first] * norms[:, second], EPS)
    cosine = cosines.clip(-1, 1).mean(axis=1)
    divisor = 1 + (count - 1) * cosine
    factors = np.divide(cosine, divisor, out=np.zeros_like(cosine), where=abs(divisor) >= EPS)
    return operands.weighted_sum([1 - count * factors, *[factors] * count])


_ties = partial(task_arithmetic, sparsify=by_magnitude, elect_sign=True)
_dare = partial(task_arithmetic, sparsify=at_random)
SPARSE_PARAMS = {"weight": None, "density": 1}
TASK_PARAMS = {"lambda": 1, "normalize": False}
DARE_PARAMS = TASK_PARAMS | {"rescale": True}
METHODS = {
    "linear": Method(_linear, {"normalize": True}, {"weight": None}, has_base=False),
    "slerp": Method(_slerp, {"t": None}, {}, most=1),
    "task_arithmetic": Method(task_arithmetic, TASK_PARAMS, {"weight": None}),
    "ties": Method(_ties, TASK_PARAMS | {"normalize": True, "rescale": False}, SPARSE_PARAMS),
    "dare_linear": Method(_dare, DARE_PARAMS, SPARSE_PARAMS),
    "dare_ties": Method(partial(_dare, elect_sign=True), DARE_PARAMS, SPARSE_PARAMS),
    "model_stock": Method(_model_stock, {"filter_wise": False}, {}, fewest=2),
    "passthrough": Method(_passthrough, {}, {"scale": 1}, has_base=False, most=1),
}
SWITCHES = ("normalize", "rescale", "filter_wise")  # the parameters that are true or false
