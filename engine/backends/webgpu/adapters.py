"""Discovery of the machine's WebGPU adapters."""

import os
from contextlib import suppress
from functools import cache
from importlib.util import find_spec
from itertools import takewhile
from typing import Any

from engine.errors import InputError
from engine.host.hardware import may_have_gpu

HARDWARE = ("DiscreteGPU", "IntegratedGPU")  # the better first
APIS = ("Vulkan", "Metal", "D3D12")  # OpenGL would only list the same cards again
INT64_FEATURE = "shader-int64"


@cache
def adapters() -> list[Any]:
    """Return the machine's adapters: discrete GPUs first, then integrated ones, then the rest."""
    os.environ.setdefault("NODEVICE_SELECT", "1")  # or Mesa complains that there is no display
    try:
        import wgpu
        from wgpu.backends.wgpu_native.extras import set_instance_extras
    except ImportError as error:
        advice = 'in a clone of entrenar, pip install ".[webgpu]"'
        raise InputError(f"the device webgpu needs wgpu ({error}); {advice}") from None
    with suppress(RuntimeError):  # the caller has started wgpu already
        set_instance_extras(backends=["Primary"])
    found = [x for x in wgpu.gpu.enumerate_adapters_sync() if x.info["backend_type"] in APIS]
    kinds = (*HARDWARE, *(x.info["adapter_type"] for x in found))
    return sorted(found, key=lambda adapter: kinds.index(adapter.info["adapter_type"]))


def best_count() -> int:
    """Count the adapters with the same type and graphics API as the preferred one."""
    kinds = [(x.info["adapter_type"], x.info["backend_type"]) for x in adapters()]
    return len(list(takewhile(lambda kind: kind == kinds[0], kinds)))


def has_hardware() -> bool:
    """Return whether there is a hardware adapter. Asking wgpu loads every driver, so it is last."""
    if find_spec("wgpu") is None or not may_have_gpu():
        return False
    with suppress(InputError):
        return any(adapter.info["adapter_type"] in HARDWARE for adapter in adapters())
    return False


def request_device(index: int) -> Any:
    if index >= len(found := adapters()):
        listed = "".join(f"\n  webgpu:{i} is {described(x)}" for i, x in enumerate(found))
        problem = listed or " no adapter with a Vulkan, Metal or DirectX 12 driver was found"
        raise InputError(f"the device webgpu:{index} is not there:{problem}")
    adapter = found[index]
    return adapter.request_device_sync(required_features=list({INT64_FEATURE} & adapter.features))


def described(adapter: Any) -> str:
    info = adapter.info
    return f"{info['device']} on {info['backend_type']}" + ", in software" * is_software(adapter)


def is_software(adapter: Any) -> bool:
    return bool(adapter.info["adapter_type"] == "CPU")
