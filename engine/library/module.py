"""Networks as trees of tensors."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import Any, Self

from engine.graph.tensor import Tensor
from engine.library.saving import Stateful
from engine.ops.host import assumed


class Module(Stateful):
    """Define `forward`. Tensors and modules are found in attributes, lists, tuples and dicts."""

    forward: Callable[..., Any]
    _training = True

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.forward(*args, **kwargs)

    @property
    def training(self) -> bool:
        return assumed(lambda: self._training)

    def train(self, mode: bool = True) -> Self:
        for _, member in _members(self):
            if isinstance(member, Module):
                member._training = mode
        return self

    def eval(self) -> Self:
        return self.train(False)

    def state_dict(self) -> dict[str, Tensor]:
        return {name: x for name, x in _members(self) if isinstance(x, Tensor) and x.node is None}

    def parameters(self) -> list[Tensor]:
        """Its tensors that require a gradient, each once."""
        return [x for x in dict.fromkeys(self.state_dict().values()) if x.requires_grad]

    def zero_grad(self) -> None:
        for x in self.parameters():
            x.grad = None


def _members(
    value: object, path: tuple[str, ...] = (), above: tuple[int, ...] = ()
) -> Iterator[tuple[str, Module | Tensor]]:
    if id(value) in above:  # a child may know its parent
        return
    if isinstance(value, Module | Tensor):
        yield ".".join(path), value
    children = vars(value) if isinstance(value, Module) else value
    if isinstance(children, list | tuple):
        children = dict(enumerate(children))
    if isinstance(children, Mapping):
        for name, child in children.items():
            yield from _members(child, (*path, str(name)), (*above, id(value)))
