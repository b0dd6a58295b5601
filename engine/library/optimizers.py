"""Optimizers for a list of tensors. They work alike in eager code and in a compiled function."""

import math
from collections.abc import Callable, Iterable
from functools import cached_property, partial, reduce
from operator import add
from typing import Any

from engine.graph import dtypes, tape
from engine.graph.shapes import fixed
from engine.graph.tensor import Tensor
from engine.library.saving import Stateful
from engine.nn.storage import allocate
from engine.ops.elementwise import apply, clamp, sqrt, wide
from engine.ops.host import GuardedAttr, host_scalar
from engine.runtime.compiling import compile
from engine.runtime.eager import device_of
from engine.train.optimizers import CLIP_EPS, OptimizerSettings, make_optimizer


def _zeros(like: Tensor, shape: tuple[int, ...] | None = None) -> Tensor:
    shape = fixed(like.shape) if shape is None else shape
    return allocate(device_of([like]), shape, dtypes.widened(like.dtype))


class _Updater:
    """The optimizer state of one parameter. Calling it applies one update."""

    def __init__(self, weight: Tensor, settings: OptimizerSettings):
        self.weight, self.settings = weight, settings
        self.rule = make_optimizer(settings, partial(_zeros, weight), settings.weight_decay)
        self.state = {"step": _zeros(weight, ()), **self.rule.state}
        if weight.dtype in dtypes.HALVES:
            self.state["remainder"] = _zeros(weight)  # or small updates would be rounded away

    def __call__(self, gradient: Tensor, lr: Tensor) -> None:
        step, remainder = self.state["step"], self.state.get("remainder")
        step.assign(step + 1)
        logs = (math.log(beta) if beta else -math.inf for beta in self.settings.betas)
        corrections = [-1 / apply("expm1", step * log) for log in logs]
        exact = self.weight if remainder is None else self.weight + remainder
        direction = self.rule.direction(exact, wide(gradient), *corrections)
        exact = exact - lr.to(exact.dtype) * direction
        self.weight.assign(exact.to(self.weight.dtype))
        if remainder is not None:
            remainder.assign(exact - self.weight)


_LR = GuardedAttr(0.0)


class Optimizer(Stateful):
    """The base class of the optimizers. `lr` may be set between steps."""

    lr = _LR

    def __init__(self, params: Iterable[Tensor], lr: float, settings: OptimizerSettings):
        self.parameters = _leaves(params)
        if not self.parameters:
            raise ValueError("there are no parameters to optimize")
        numbers = {x: getattr(settings, x) for x in ("eps", "momentum", "weight_decay")}
        for name, value in {"lr": lr, **numbers}.items():
            if not 0 <= value < math.inf:
                raise ValueError(f"{name} must be finite and at least 0, not {value}")
        if len(settings.betas) != 2 or not all(0 <= beta < 1 for beta in settings.betas):
            raise ValueError(f"betas must be two numbers in [0, 1), not {settings.betas}")
        self.lr, self._updaters = lr, [_Updater(x, settings) for x in self.parameters]

    def __getstate__(self) -> dict[str, Any]:
        """Leave out the compiled step, so that a copy compiles its own."""
        return {name: x for name, x in vars(self).items() if name != "_step"}

    @cached_property
    def _step(self) -> Callable[[], None]:
        return compile(self._update)

    def zero_grad(self) -> None:
        for x in self.parameters:
            x.grad = None

    def step(self) -> None:
        """Update each parameter that has a gradient."""
        if any(x.grad is not None for x in self.parameters):
            self._step()

    def state_dict(self) -> dict[str, Tensor]:
        numbered = enumerate(self._updaters)
        return {f"{n}.{name}": x for n, updater in numbered for name, x in updater.state.items()}

    @tape.no_grad()
    def _update(self) -> None:
        dtype = dtypes.promote(dtypes.float32, *(x.dtype for x in self.parameters))
        lr = host_scalar(_LR.reader(self), dtype, self.parameters[0])
        for updater in self._updaters:
            if updater.weight.grad is not None:
                updater(updater.weight.grad, lr)


class SGD(Optimizer):
    """Stochastic gradient descent with momentum, like `torch.optim.SGD`."""

    def __init__(
        self,
        params: Iterable[Tensor],
        lr: float = 1e-3,
        momentum: float = 0.0,
        *,
        weight_decay: float = 0.0,
    ):
        settings = OptimizerSettings("sgd", momentum=momentum, weight_decay=weight_decay)
        super().__init__(params, lr, settings)


class Adam(Optimizer):
    """Adam with weight decay added to the gradient, like `torch.optim.Adam`."""

    def __init__(
        self,
        params: Iterable[Tensor],
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
    ):
        super().__init__(params, lr, OptimizerSettings("adam", betas, eps, 0, weight_decay))


class AdamW(Optimizer):
    """Adam with decoupled weight decay, like `torch.optim.AdamW`."""

    def __init__(
        self,
        params: Iterable[Tensor],
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
    ):
        super().__init__(params, lr, OptimizerSettings("adamw", betas, eps, 0, weight_decay))


def _leaves(tensors: Iterable[Tensor]) -> list[Tensor]:
    leaves = [tensors] if isinstance(tensors, Tensor) else list(tensors)
    if not all(isinstance(x, Tensor) and x.is_leaf for x in leaves):
        raise TypeError("parameters must be leaf tensors, such as a module's parameters()")
    return list(dict.fromkeys(leaves))


@tape.no_grad()
def clip_grad_norm(parameters: Iterable[Tensor], max_norm: float) -> Tensor:
    """Clip the gradients' total norm to `max_norm`, and return the norm before clipping."""
    if not max_norm > 0:
        raise ValueError(f"max_norm must be above 0, not {max_norm}")
    grads = {x: x.grad for x in _leaves(parameters) if x.grad is not None}
    if not grads:
        raise ValueError("no parameter has a gradient; call backward() first")
    norm = sqrt(reduce(add, ((wide(grad) ** 2).sum() for grad in grads.values())))
    factor = clamp(max_norm / (norm + CLIP_EPS), max=1)
    for x, grad in grads.items():
        x.grad = (grad * factor).to(x.dtype)
    return norm
