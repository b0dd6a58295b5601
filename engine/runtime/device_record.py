"""The results of a device's self-checks, kept in the cache folder."""

from collections.abc import Mapping
from contextlib import suppress

from engine.backends.protocol import Backend
from engine.host.cache import cache_folder, cache_key


class DeviceRecord:
    """The self-checks that a device has passed, and the kernels that have failed one.

    It is a folder with a file for each finding, so that processes can share it without a lock.
    It holds for one model of device, with one driver, set of libraries and version of the engine.
    """

    def __init__(self, backend: Backend):
        self._backend = backend
        self.folder = cache_folder("self-check", cache_key(backend.versions()))

    def wrong_kernels(self) -> dict[str, str]:
        """Return the tuned kernels that have failed a check, each with the reason."""
        wrong = {}
        for name in self._backend.tuned():
            with suppress(OSError):
                wrong[name] = (self.folder / f"{name}.wrong").read_text(errors="replace")
        return wrong

    def add_wrong_kernels(self, wrong: Mapping[str, str]) -> None:
        for name, reason in wrong.items():
            self._write(f"{name}.wrong", reason)

    def has_passed(self, trial: object) -> bool:
        """Return whether a trial with this repr passed under the back end's present settings."""
        return (self.folder / self._name_of(trial)).exists()

    def add_pass(self, trial: object) -> None:
        self._write(self._name_of(trial), "")

    def _name_of(self, trial: object) -> str:
        backend = self._backend
        return f"{cache_key(trial, backend.deterministic, sorted(backend.disabled))}.passed"

    def _write(self, name: str, text: str) -> None:
        with suppress(OSError):  # the check is then made again
            (self.folder / name).write_text(text, errors="replace")
