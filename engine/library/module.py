"""`Module`, the base class of users' networks."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, Self

from engine.graph import tape
from engine.graph.tensor import Tensor
from engine.library.saving import Stateful
from engine.ops.host import GuardedAttr, guard


class Module(Stateful):
    """The base class of networks, like `torch.nn.Module`. A subclass defines `forward`.

    Tensors and submodules are found in attributes, lists, tuples and dicts.
    """

    forward: Callable[..., Any]
    training = GuardedAttr(True)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if tape.is_tracing():
            guard(lambda: [id(x) for x in vars(self).values() if _is_trainable(x)])
        return self.forward(*args, **kwargs)

    def __setattr__(self, name: str, value: Any) -> None:
        old = vars(self).get(name)
        if tape.is_tracing() and isinstance(old, Tensor) and old.data and value is not old:
            raise RuntimeError(f"a compiled function cannot replace {name}; use {name}.assign()")
        super().__setattr__(name, value)

    def train(self, mode: bool = True) -> Self:
        for _, member in _members(self):
            if isinstance(member, Module):
                member.training = mode
        return self

    def eval(self) -> Self:
        return self.train(False)

    def state_dict(self) -> dict[str, Tensor]:
        tensors = ((name, x) for name, x in _members(self) if isinstance(x, Tensor))
        return {name: x for name, x in tensors if x.is_leaf and x.data}

    def parameters(self) -> list[Tensor]:
        """Return the module's tensors that require a gradient, each once."""
        return [x for x in dict.fromkeys(self.state_dict().values()) if x.requires_grad]

    def zero_grad(self) -> None:
        for x in self.state_dict().values():
            x.grad = None


def _is_trainable(value: object) -> bool:
    is_tensor = isinstance(value, Tensor) and value.is_leaf and value.requires_grad
    return is_tensor or isinstance(value, Module)


def _members(
    value: object, path: tuple[str, ...] = (), parents: tuple[int, ...] = ()
) -> Iterator[tuple[str, Module | Tensor]]:
    if id(value) in parents:  # a child may refer to its parent
        return
    if isinstance(value, Module | Tensor):
        yield ".".join(path), value
    children = vars(value) if isinstance(value, Module) else value
    if isinstance(children, list | tuple):
        children = dict(enumerate(children))
    if isinstance(children, Mapping):
        for name, child in children.items():
            yield from _members(child, (*path, str(name)), (*parents, id(value)))
