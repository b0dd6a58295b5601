"""Functions from the user's own Python files: a checkpoint policy, or rewards."""

import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Any, TypeVar, cast

import numpy as np

from engine.errors import EntrenarError, InputError, suggestion
from engine.graph.tape import set_mode
from engine.passes.policies import OpInfo, Policy, PredicatePolicy

Function = TypeVar("Function", bound=Callable[..., Any])

_opened: ContextVar[list["UserModule"]] = ContextVar("opened")


@contextmanager
def unloading_user_modules() -> Iterator[None]:
    """Unload the files that a block runs, and their neighbours, so that edits take effect."""
    with set_mode(_opened, opened := list[UserModule]()):
        try:
            yield
        finally:
            for file in reversed(opened):
                file.unload()


def _module_name(path: Path) -> str:
    """Return the file's own module name, which a process pool needs, unless that is taken."""
    with suppress(ImportError, ValueError):
        if (found := find_spec(path.stem)) and found.origin == str(path):
            return path.stem
    return f"_users_{len(sys.modules)}"


class UserModule:
    """A Python file of the user's, whose exceptions are reported at their line in it."""

    def __init__(self, path: Path, key: str, subject: str):
        """Run the file. `key` is the recipe's that names it, and `subject` its name in errors."""
        self.path, self.subject = path, subject
        if not path.is_file():
            raise InputError(f"there is no such file for {key}", path)
        sys.path.append(str(path.parent))  # for its neighbours, which shadow nothing from there
        names = vars(module := ModuleType(_module_name(path)))
        self._name, self._earlier_modules = module.__name__, sys.modules.copy()
        _opened.get([]).append(self)
        module.__file__, sys.modules[module.__name__] = str(path), module
        with self.running(f"{subject} "):
            exec(compile(path.read_bytes(), path, "exec"), names)
        self._functions = {k: x for k, x in names.items() if callable(x)}

    def unload(self) -> None:
        folder, earlier = self.path.parent, self._earlier_modules
        sys.path.pop(len(sys.path) - 1 - sys.path[::-1].index(str(folder)))
        for name in sys.modules.keys() - earlier.keys():
            package = name.partition(".")[0]
            file = Path(getattr(sys.modules[name], "__file__", None) or "")
            is_neighbour = file == folder / f"{package}.py" or file.is_relative_to(folder / package)
            if name == self._name or (is_neighbour and package not in ("engine", "entrenar")):
                del sys.modules[name]
        if self._name in earlier:
            sys.modules[self._name] = earlier[self._name]

    def function(self, name: str) -> Callable[..., Any]:
        if name not in self._functions:
            hint = f"; {suggestion(name, self._functions)}" if self._functions else ""
            raise InputError(f"it defines no function '{name}'{hint}", self.path)
        return cast(Callable[..., Any], self._functions[name])

    def guarded(self, function: Function) -> Function:
        """Wrap a function so that every call is inside `running`."""
        return self.running()(function)

    @contextmanager
    def running(self, opening: str = "") -> Iterator[None]:
        """Raise an exception of the user's code as an `InputError` at its line."""
        try:
            yield
        except EntrenarError:
            raise
        except (Exception, SystemExit) as error:
            frames = traceback.extract_tb(error.__traceback__)
            lines = [frame.lineno for frame in frames if frame.filename == str(self.path)]
            line = lines[-1] if lines else getattr(error, "lineno", None)
            message = f"{opening}raised {type(error).__name__}: {error}"
            raise InputError(message, self.path, line) from None


def load_policy(reference: str) -> Policy:
    """Load a checkpoint policy from file.py:function."""
    path, _, name = reference.rpartition(":")
    file = UserModule(Path(path), "checkpoint_policy.custom", "the checkpoint policy")
    function = file.function(name)

    def predicate(op: OpInfo) -> bool:
        with file.running(f"{file.subject} "):
            keep = function(op)
        if not isinstance(keep, bool | np.bool_):
            raise InputError(f"{name} must return True or False, not {keep!r}, for {op}", path)
        return bool(keep)

    return PredicatePolicy(predicate)
