"""Makes every Python that has this folder on its path look like SIMULATED_SYSTEM to our packages.

Other packages still see Linux, for which their native code is built.
"""

import ctypes
import fcntl
import mmap
import os
import resource
import signal
import sys
from collections import namedtuple
from types import ModuleType

SYSTEM = os.environ["SIMULATED_SYSTEM"]
OURS = ("engine", "entrenar", "entrenar_cli")
LINUX_ONLY = {
    os: (
        *("sched_getaffinity", "sched_setaffinity", "posix_fadvise", "posix_fallocate", "splice"),
        *("fdatasync", "pipe2", "copy_file_range", "memfd_create", "eventfd", "pidfd_open"),
        *("getxattr", "setxattr", "waitid", "O_DIRECT", "O_TMPFILE", "O_PATH", "O_NOATIME"),
    ),
    mmap: ("MAP_POPULATE", "MADV_HUGEPAGE", "MADV_DONTFORK", "MADV_DONTDUMP", "MADV_REMOVE"),
    resource: ("prlimit", "RUSAGE_THREAD"),
    signal: ("SIGRTMIN", "SIGRTMAX", "sigtimedwait", "sigwaitinfo", "pidfd_send_signal"),
    fcntl: ("F_SETPIPE_SZ", "F_GETPIPE_SZ", "F_OFD_SETLK"),
}
GLIBC_ONLY = ("prctl", "malloc_trim", "mallopt", "renameat2", "sched_getcpu", "fallocate")
POSIX_ONLY = {
    os: ("fork", "register_at_fork"),
    signal: ("SIGHUP", "SIGKILL", "SIGURG", "SIGPIPE", "pthread_sigmask", "pthread_kill"),
}


def called_by_us():
    """Whether the nearest caller outside the standard library is in one of our packages."""
    frame = sys._getframe(2)
    while frame:
        spec = frame.f_globals.get("__spec__")
        package = spec.name.partition(".")[0] if spec else ""
        if package not in sys.stdlib_module_names:
            return package in OURS
        frame = frame.f_back
    return False


class Sys(ModuleType):
    def __new__(cls, name):  # importlib makes every module as `type(sys)(name)`
        return ModuleType(name)

    @property
    def platform(self):
        spec = sys._getframe(1).f_globals.get("__spec__")
        return SYSTEM if spec and spec.name.partition(".")[0] in OURS else "linux"


def remove(attributes):
    for module, names in attributes.items():
        for name in names:
            vars(module).pop(name, None)


def note(what):
    with open(os.environ["SIMULATED_CALLS"], "a") as calls:
        print(what, file=calls)


def hide_kernel_files(event, arguments):
    is_access = event in ("open", "os.scandir", "os.listdir")
    if is_access and str(arguments[0]).startswith(("/proc", "/sys", "/dev/shm")) and called_by_us():
        raise FileNotFoundError(2, "No such file or directory", arguments[0])


def as_macos():
    import psutil
    import threadpoolctl

    usage, memory, function = (
        resource.getrusage,
        psutil.Process.memory_info,
        ctypes.CDLL.__getitem__,
    )
    control = fcntl.fcntl

    def usage_in_bytes(who):
        found = usage(who)
        return resource.struct_rusage([*found[:2], found.ru_maxrss * 1024, *found[3:]])

    def function_of_libsystem(library, name):
        if name in GLIBC_ONLY:
            raise AttributeError(f"dlsym(RTLD_DEFAULT, {name}): symbol not found")
        return function(library, name)

    def control_file(descriptor, command, *arguments):
        if command == fcntl.F_FULLFSYNC:
            return note(f"F_FULLFSYNC {os.fstat(descriptor).st_ino}")
        return control(descriptor, command, *arguments)

    def accelerate(controller):
        note(f"VECLIB_MAXIMUM_THREADS {os.environ.get('VECLIB_MAXIMUM_THREADS')}")

    resource.getrusage, ctypes.CDLL.__getitem__ = usage_in_bytes, function_of_libsystem
    fcntl.F_FULLFSYNC, fcntl.fcntl = 51, control_file
    psutil.Process.memory_info = lambda x: namedtuple("pmem", "rss vms")(*memory(x)[:2])
    threadpoolctl.ThreadpoolController._load_libraries = accelerate  # which it does not find
    mmap.PAGESIZE = 16384
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
    sys.addaudithook(hide_kernel_files)


def as_windows():
    remove(POSIX_ONLY)
    sys.modules.update(dict.fromkeys(("fcntl", "resource", "termios", "pwd", "grp")))


{"darwin": as_macos, "win32": as_windows}[SYSTEM]()
remove(LINUX_ONLY)
sys.__class__ = Sys
