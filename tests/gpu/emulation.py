"""The emulator as the machine's one card. Every process of a rehearsal installs it as it starts."""

import time
from functools import cache

from engine.backends.cuda import driver
from engine.runtime import devices


class Event:
    """A stand-in for CuPy's event. The emulator's work is done when its call returns."""

    def record(self, stream):
        self.time = time.perf_counter()

    def synchronize(self):
        pass


@cache
def emulated_cuda(index):
    import cupy

    from engine.backends.cuda.backend import CudaBackend
    from tests.support.emulated_gpu import EmulatedGpu

    cupy.cuda.Event = Event
    cupy.cuda.get_elapsed_time = lambda started, ended: 1000 * (ended.time - started.time)
    return CudaBackend(EmulatedGpu(index))


def install():
    driver.device_count = lambda: 1
    devices._cuda = emulated_cuda
