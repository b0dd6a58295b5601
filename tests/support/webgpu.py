"""wgpu devices as a caller would make them, with no optional feature."""

from engine.backends.webgpu import adapters

# So that tiny tensors meet every limit.
CRAMPED = {
    "max-storage-buffer-binding-size": 16 << 10,
    "max-buffer-size": 64 << 10,
    "max-storage-buffers-per-shader-stage": 8,
    "max-compute-workgroups-per-dimension": 100,
}


def own_device(**limits):
    return adapters.adapters()[0].request_device_sync(required_limits=limits)
