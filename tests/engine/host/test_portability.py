"""Only `engine.host` may know the operating system, and only the CPU's back end the processor."""

import re

import pytest

from tests.support.checkout import ROOT

SOURCES = {
    str(path.relative_to(ROOT)): path.read_text()
    for package in ("engine", "entrenar", "entrenar_cli")
    for path in (ROOT / package).rglob("*.py")
}
HOST, CPU = "engine/host/", "engine/backends/cpu/"

# What a file may not mention, and the files and folders that may.
RULES = {
    "the kernel's files": (r"""["']/?(proc|sys|dev)/|["']/(proc|sys|dev)\b""", [HOST]),
    "the system's name": (
        r"\bsys\.platform|\bos\.name\b|\bplatform\.(system|machine|processor|uname)\b",
        [HOST, "entrenar_cli/__main__.py"],
    ),
    "the C library": (r"CDLL\(None|find_library|\blibc\.(so|dylib)", [HOST]),
    "Linux's own calls": (
        r"\b(sched_[gs]et\w+|posix_f\w+|fdatasync|pipe2|copy_file_range|memfd_create|eventfd"
        r"|pidfd_\w+|[gs]etxattr|sigtimedwait|sigwaitinfo|SIGRTM\w+|epoll|prctl|malloc_trim"
        r"|renameat2|O_(DIRECT|TMPFILE|PATH|NOATIME)|MADV_\w+|MAP_POPULATE)\b",
        [HOST],
    ),
    "a start method that differs by system": (
        r"(import|from) multiprocessing|ProcessPoolExecutor",
        [],
    ),
    "Numba's threading layers": (r"\bprange\b|njit\(.*parallel=|\bthreading_layer\b", []),
    "x86": (
        r"x86|X86|amd64|\bavx",
        [
            f"{CPU}{name}.py"
            for name in ("instruction_sets", "intrinsics", "machine_code", "microkernels/int8")
        ],
    ),
}


@pytest.mark.parametrize("rule", RULES)
def test_what_differs_between_platforms_is_in_its_place(rule):
    pattern, places = RULES[rule]
    found = {name for name, text in SOURCES.items() if re.search(pattern, text)}
    assert {name for name in found if not name.startswith(tuple(places))} == set()
    assert all(any(name.startswith(place) for name in found) for place in places)
