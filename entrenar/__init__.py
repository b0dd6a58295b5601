"""Fine-tune language models from a recipe, then evaluate, merge, quantize and publish them.

A name is imported when it is first used, so that `entrenar --help` need not wait for NumPy.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from engine.errors import InputError, RunError
    from entrenar import events
    from entrenar.api.compare import compare
    from entrenar.api.evaluate import evaluate
    from entrenar.api.merge import merge
    from entrenar.api.model import Model, load
    from entrenar.api.plan import plan
    from entrenar.api.push import push
    from entrenar.api.quantize import quantize
    from entrenar.api.sweep import sweep
    from entrenar.api.train import train
    from entrenar.api.validate import validate
    from entrenar.results import Result, RunResult
else:

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module 'entrenar' has no attribute '{name}'")
        if name == "events":
            return import_module("entrenar.events")
        return getattr(import_module(_MODULES.get(name, f"entrenar.api.{name}")), name)

    def __dir__() -> list[str]:
        return __all__


__all__ = [
    "InputError",
    "Model",
    "Result",
    "RunError",
    "RunResult",
    "compare",
    "evaluate",
    "events",
    "load",
    "merge",
    "plan",
    "push",
    "quantize",
    "sweep",
    "train",
    "validate",
]
_MODULES = {
    **dict.fromkeys(("InputError", "RunError"), "engine.errors"),
    **dict.fromkeys(("Model", "load"), "entrenar.api.model"),
    **dict.fromkeys(("Result", "RunResult"), "entrenar.results"),
}
