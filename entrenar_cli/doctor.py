"""`entrenar doctor`: checking this machine's devices, and listing what a bug report needs."""

import os
import platform
import re
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from importlib.metadata import distributions, requires
from importlib.util import find_spec
from typing import NamedTuple

from engine.backends.cuda import driver
from engine.backends.protocol import Backend
from engine.backends.webgpu import adapters
from engine.errors import EntrenarError, RunError, SelfCheckError, described
from engine.events import info
from engine.host import hardware, resources
from engine.host.cache import cache_folder, cache_root
from engine.runtime.device_record import DeviceRecord
from engine.runtime.devices import best_device, check_name, open_device
from engine.selfcheck.check import SelfCheck
from engine.selfcheck.samples import sample_trials
from engine.selfcheck.trial import Trial
from entrenar.job.self_check import REMEDY
from entrenar.results import Result
from entrenar.text import counted, size, without_secrets

# Besides those that entrenar requires, the packages and the variables that affect its back ends.
PACKAGES = re.compile(r"entrenar|mpi4py|mpich|pyarrow|torch|wgpu|(cuda|cupy|nvidia|nvmath)-.+")
VARIABLES = re.compile(
    r"(ENTRENAR|CUPY|CUDNN|WGPU)_(?!.*(TOKEN|KEY|SECRET|PASS)).+|CUDA_VISIBLE_DEVICES"
)
REPORT = "please report it with this output"


class Check(NamedTuple):
    name: str
    status: str  # passed, failed or skipped
    detail: str  # of a failure, with its remedy
    seconds: float = 0.0

    def __str__(self) -> str:
        return f"{self.status:8}{self.name} ({self.seconds:.1f} s): {self.detail}"


def doctor(device: str | None) -> Result:
    """Check one device or all, and list the versions that a bug report needs."""
    if device is not None:
        check_name(device)
    versions, checks = _machine() | _packages(), []
    for check in _checks(device, versions):
        info(f"{check.status:8}{check.name}")  # at once, as a driver may crash the process
        checks.append(check._replace(detail=_shareable(check.detail)))
    versions |= {name: x for name, x in sorted(os.environ.items()) if VARIABLES.fullmatch(name)}
    versions = {name: _shareable(text) for name, text in versions.items()}
    width = max(map(len, versions))
    lines = [*(f"{name:{width}}  {text}" for name, text in versions.items()), "", *map(str, checks)]
    fields = {"versions": versions, "checks": [check._asdict() for check in checks]}
    failed = [check.name for check in checks if check.status == "failed"]
    failure = f"{counted(len(failed), 'check')} failed: {', '.join(failed)}"
    return Result(fields, "\n".join(lines), failure if failed else None)


def _checks(device: str | None, versions: dict[str, str]) -> Iterator[Check]:
    """Run the checks of one device or of all, and add each device's own to `versions`."""
    yield _timed("cache", _check_cache)
    named = {best_device() if device == "auto" else device: None} if device else _all_devices()
    for name, absence in named.items():
        if absence:
            yield Check(name, "skipped", absence)
            continue
        yield (opening := _timed(name, partial(_check_opening, name, versions)))
        if opening.status != "passed":
            continue
        record = DeviceRecord(backend := open_device(name))
        if backend.needs_self_check:
            yield _timed(f"{name}, earlier findings", partial(_check_record, record))
        backend.disabled -= set(record.wrong_kernels())  # to try them again
        for title, trial in sample_trials(backend).items():
            yield _timed(f"{name}: {title}", partial(_check_trial, trial, backend))


def _all_devices() -> dict[str, str | None]:
    """Return each device's name, with the reason if it is not here."""
    gpus = dict.fromkeys(f"cuda:{index}" for index in range(driver.device_count()))
    cuda = gpus or {"cuda": None if driver.is_broken() else driver.why_no_device()}
    webgpu = 'wgpu is not installed; for an AMD, Intel or Apple GPU, pip install ".[webgpu]"'
    with suppress(EntrenarError):
        if find_spec("wgpu"):
            no_driver = "no Vulkan, Metal or DirectX 12 driver was found"
            webgpu = "" if adapters.adapters() else no_driver
    return {"cpu": None, **cuda, "webgpu": webgpu or None}


def _timed(name: str, check: Callable[[], str]) -> Check:
    """Run a check, which returns what it found, or raises what is wrong with its remedy."""
    started, status = time.monotonic(), "failed"
    try:
        detail, status = check(), "passed"
    except EntrenarError as error:
        detail = str(error)
    except MemoryError as error:
        detail = f"out of memory ({error}); stop the other programs on this device, and try again"
    except Exception as error:  # from a driver or a library, of which a report should tell
        detail = f"{described(error)}; reinstall in a new environment and, if that fails, {REPORT}"
    return Check(name, status, detail, round(time.monotonic() - started, 3))


def _check_cache() -> str:
    if (root := cache_root()) != cache_folder():
        remedy = "set ENTRENAR_CACHE to a folder that is"
        raise RunError(f"{root} is not writable, so each run compiles and checks anew; {remedy}")
    return f"{root} is writable"


def _check_opening(name: str, versions: dict[str, str]) -> str:
    backend = open_device(name)
    versions |= {f"{name} {key}": text for key, text in backend.versions().items()}
    free = backend.available_bytes()
    found = [backend.title, *[f"{size(free or 0)} free"] * bool(free)]
    return "; ".join(found + [f"{key} is plain, as {x}" for key, x in backend.fallbacks.items()])


def _check_record(record: DeviceRecord) -> str:
    if wrong := record.wrong_kernels():
        remedy = f"Try a newer driver or, to have them checked anew, delete {record.folder}"
        raise RunError(f"plain kernels replace those of a failed check. {_listed(wrong)}. {remedy}")
    return "no self-check has found a wrong kernel"


def _check_trial(trial: Trial, backend: Backend) -> str:
    check, is_gpu = SelfCheck(trial, backend, open_device("reference")), backend.needs_self_check
    known = set(backend.fallbacks)
    try:
        wrong = check.run()
        wrong |= {name: x for name, x in backend.fallbacks.items() if name not in known}
    except SelfCheckError as error:
        remedy = REMEDY if is_gpu else "Reinstall numpy and numba, delete entrenar's cache"
        raise RunError(f"{error}. {remedy}, and {REPORT}") from None
    if not wrong:
        return f"the largest error is {check.max_error_ratio:.1%} of its tolerance"
    remedy = "Runs fall back to plain kernels, which may be slower. Try a newer driver"
    remedy = remedy if is_gpu else "Use --device reference, which is slow"
    raise RunError(f"{_listed(wrong)}. {remedy}, and {REPORT}")


def _listed(wrong: Mapping[str, str]) -> str:
    return "; ".join(f"{name} is wrong: {reason}" for name, reason in wrong.items())


def _machine() -> dict[str, str]:
    return {
        "python": platform.python_version(),
        "platform": platform.platform(),
        "processor": f"{hardware.processor_name()}, {counted(len(resources.cores()), 'core')}",
    }


def _packages() -> dict[str, str]:
    required = {re.split(r"[^\w-]", x)[0] for x in requires("entrenar") or () if ";" not in x}
    found: dict[str, str] = {}
    for package in distributions():
        name = re.sub(r"[_.]", "-", package.name or "").lower()
        if name in required or PACKAGES.fullmatch(name):
            found.setdefault(name, package.version)  # the first on the path is the one imported
    return {"entrenar": found["entrenar"]} | dict(sorted(found.items()))


def _shareable(text: str) -> str:
    """Return the text without tokens, and with ~ for the home folder."""
    home = os.path.expanduser("~").rstrip(os.sep)
    return re.sub(rf"{re.escape(home)}(?![\w.-])" if home else r"(?!)", "~", without_secrets(text))
