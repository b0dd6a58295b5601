"""An emulated GPU with faults planted in it, such as a card, a driver or a library could have."""

from functools import partial

import numpy as np

from engine.backends.cuda.launches import AttentionLaunch, Gemm, KernelLaunch, words
from tests.support.emulated_gpu import EmulatedGpu
from tests.support.emulator.memory import at

# For the self-check, whose search for a fault would take a minute on the emulator.
SHORT_BATCHES = ((17, 8, 6), (14, 10, 7), (12, 11, 8))


class FaultyGpu(EmulatedGpu):
    """`fault` takes each launch, and returns the one to run in its place."""

    def __init__(self, fault=lambda launch: launch):
        super().__init__()
        self.fault = fault

    def prepare(self, launch):
        return super().prepare(self.fault(launch))


def miscompiled(old, new):
    """A fault in every kernel whose source has `old`."""

    def fault(launch):
        is_kernel = isinstance(launch, KernelLaunch)
        return launch._replace(source=launch.source.replace(old, new)) if is_kernel else launch

    return fault


def swapped_key_gradients(launch):
    if not isinstance(launch, AttentionLaunch) or "do" not in launch.addresses:
        return launch
    found = launch.addresses
    return launch._replace(addresses=found | {"dk": found["dv"], "dv": found["dk"]})


def never_adding(launch):
    return launch._replace(accumulate=False) if isinstance(launch, Gemm) else launch


def raising(kind):
    def fault(launch):
        if isinstance(launch, kind):
            raise OSError("STATUS_EXECUTION_FAILED")
        return launch

    return fault


class StaleReplays(FaultyGpu):
    """A captured gather goes on reading the indices that it had when it was captured."""

    def capture(self, calls):
        return super().capture([self._stale(call) for call in calls])

    def _stale(self, call):
        *_, launch = call.args
        if getattr(launch, "name", None) != "gather":
            return call
        address, *shape = launch.arguments[-1]["words"][0].tolist()
        kept = at(address, np.int32, shape[-1:], [1]).copy()
        arguments = (*launch.arguments[:-1], words([kept.ctypes.data, *shape]))
        return partial(lambda _: self.prepare(launch._replace(arguments=arguments))(), kept)


class WrongButFastest(FaultyGpu):
    """So is the last algorithm that cuBLASLt proposes."""

    def prepare(self, launch):
        is_wrong = isinstance(launch, Gemm) and launch.algorithm == 2
        call = super().prepare(launch._replace(scale=launch.scale / 2) if is_wrong else launch)

        def noting():
            self.ran_wrong = is_wrong
            call()

        return noting

    def seconds(self, call):
        call()
        return 0.1 if self.ran_wrong else 1.0
