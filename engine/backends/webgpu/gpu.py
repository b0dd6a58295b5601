"""A wgpu device: its buffers, and dispatches that are prepared once and submitted many times."""

import weakref
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from typing import Any, NamedTuple

import wgpu

from engine.backends.protocol import round_up
from engine.backends.webgpu import shaders
from engine.backends.webgpu.adapters import INT64_FEATURE
from engine.backends.webgpu.shaders import Signature
from engine.backends.webgpu.work import ALIGNMENT, WORD, Binding, Launch
from engine.errors import RunError

MAX_BINDING_BYTES = 1 << 30  # so that every index fits an i32
STAGING_BYTES = 4 << 20  # for a binding that straddles two buffers, and so must be copied
TRANSFER_BYTES = 16 << 20  # to or from the host at once
BATCH = 16  # dispatches at once; the device starts on them while the next are encoded
STORAGE = wgpu.BufferUsage.STORAGE | wgpu.BufferUsage.COPY_SRC | wgpu.BufferUsage.COPY_DST


class Slice(NamedTuple):
    """A range of bytes in one wgpu buffer."""

    buffer: Any
    start: int
    nbytes: int


class Allocation(NamedTuple):
    """A block of memory, split over as many buffers as the limit on their size demands."""

    buffers: Sequence[Any]
    page: int

    def slices(self, start: int, stop: int) -> Iterator[Slice]:
        while start < stop:
            number, offset = divmod(start, self.page)
            nbytes = min(stop - start, self.page - offset)
            yield Slice(self.buffers[number], offset, nbytes)
            start += nbytes


class _Dispatch(NamedTuple):
    pipeline: Any
    group: Any
    grid: tuple[int, int]
    copies: list[tuple[Slice, Slice]]  # to staging before the dispatch, and back after it


class Gpu:
    """One wgpu device, with its limits, its compiled pipelines and a count of its memory."""

    def __init__(self, device: Any):
        self.device, self.queue, limits = device, device.queue, device.limits
        self.page = limits["max-buffer-size"] // ALIGNMENT * ALIGNMENT
        limit = limits["max-storage-buffer-binding-size"]
        self.max_binding_bytes = min(limit, self.page, MAX_BINDING_BYTES)
        self.max_bindings: int = limits["max-storage-buffers-per-shader-stage"]
        self.has_int64 = INT64_FEATURE in device.features
        self.staging_bytes = min(STAGING_BYTES, self.max_binding_bytes)
        self.allocated = self.peak = self._uploading = 0  # bytes
        self._max_groups = limits["max-compute-workgroups-per-dimension"]
        self._pipeline, self._layout = cache(self._make_pipeline), cache(self._make_layout)
        self._staging = cache(lambda binding: self._buffer(self.staging_bytes))

    def allocate(self, nbytes: int) -> Allocation:
        nbytes = round_up(nbytes, WORD)
        sizes = (min(self.page, nbytes - start) for start in range(0, nbytes, self.page))
        return Allocation(list(map(self._buffer, sizes)), self.page)

    def upload(self, pages: Allocation, start: int, data: memoryview) -> None:
        """Write bytes to the device. WebGPU moves whole words, so partial ones are read first."""
        before, after = start % WORD, -(start + len(data)) % WORD
        if before or after:
            head = self.download(pages, start - before, before)
            tail = self.download(pages, start + len(data), after)
            start, data = start - before, memoryview(b"".join([head, data, tail]))
        for done, (buffer, offset, nbytes) in _transfers(pages, start, start + len(data)):
            self.queue.write_buffer(buffer, offset, data[done : done + nbytes])
            self._uploading += nbytes
            if self._uploading >= TRANSFER_BYTES:  # each upload holds a copy until it has run
                self.queue.read_buffer(buffer, offset, WORD)
                self._uploading = 0

    def download(self, pages: Allocation, start: int, nbytes: int) -> memoryview:
        first, stop = start - start % WORD, round_up(start + nbytes, WORD)
        data = memoryview(bytearray(stop - first))
        for done, part in _transfers(pages, first, stop) if nbytes else ():
            data[done : done + part.nbytes] = self.queue.read_buffer(*part)
        return data[start - first :][:nbytes]

    def copy(
        self, target: Allocation, start: int, source: Allocation, first: int, nbytes: int
    ) -> None:
        encoder = self.device.create_command_encoder()
        for buffer, offset, length in source.slices(first, first + nbytes):
            for part in target.slices(start, start + length):
                encoder.copy_buffer_to_buffer(buffer, offset, *part)
                offset += part.nbytes
            start += length
        self.queue.submit([encoder.finish()])

    def record(self, launches: Sequence[Launch]) -> Callable[[], None]:
        """Prepare pipelines and bind groups once; each replay encodes new command buffers."""
        parts = [part for x in launches if x.groups for part in x.split(self._fits)]
        batches = [self._prepare(parts[i : i + BATCH]) for i in range(0, len(parts), BATCH)]

        def replay() -> None:
            for _, dispatches in batches:
                self._submit(dispatches)

        return replay

    def _fits(self, binding: Binding) -> bool:
        in_one_buffer = binding.start // self.page == (binding.stop - 1) // self.page
        limit = self.max_binding_bytes if in_one_buffer else self.staging_bytes
        return binding.stop - binding.start <= limit

    def _prepare(self, parts: list[tuple[Launch, list[Binding]]]) -> tuple[Any, list[_Dispatch]]:
        """Create the dispatches of these launches, and the buffer that holds their parameters."""
        described = [shaders.describe(*part) for part in parts]
        slots = [words.ljust(round_up(len(words), ALIGNMENT), b"\0") for _, words in described]
        usage = wgpu.BufferUsage.UNIFORM | wgpu.BufferUsage.COPY_DST
        parameters, start, dispatches = self._buffer(sum(map(len, slots)), usage), 0, []
        self.queue.write_buffer(parameters, 0, b"".join(slots))
        for (launch, bindings), (signature, _), slot in zip(parts, described, slots, strict=True):
            uniform = Slice(parameters, start, len(slot))
            dispatches.append(self._dispatch(launch, bindings, signature, uniform))
            start += len(slot)
        return parameters, dispatches

    def _dispatch(
        self, launch: Launch, bindings: Sequence[Binding], signature: Signature, parameters: Slice
    ) -> _Dispatch:
        bound, copies = [parameters], []
        for binding in bindings:
            first, *rest = slices = list(binding.memory.owner.slices(binding.start, binding.stop))
            if rest:
                first, done = Slice(self._staging(len(bound)), 0, binding.stop - binding.start), 0
                for part in slices:
                    copies.append((part, Slice(first.buffer, done, part.nbytes)))
                    done += part.nbytes
            bound.append(first)
        resources = ({"buffer": x.buffer, "offset": x.start, "size": x.nbytes} for x in bound)
        entries = [{"binding": i, "resource": x} for i, x in enumerate(resources)]
        group = self.device.create_bind_group(layout=self._layout(len(bindings)), entries=entries)
        count = launch.groups
        rows = -(-count // self._max_groups)
        return _Dispatch(self._pipeline(signature), group, (-(-count // rows), rows), copies)

    def _submit(self, dispatches: Sequence[_Dispatch]) -> None:
        encoder = self.device.create_command_encoder()
        compute_pass = encoder.begin_compute_pass()

        def copy(pairs: Sequence[Sequence[Slice]]) -> Any:
            compute_pass.end()
            for source, target in pairs:
                encoder.copy_buffer_to_buffer(source.buffer, source.start, *target)
            return encoder.begin_compute_pass()

        for pipeline, group, grid, copies in dispatches:
            compute_pass = copy(copies) if copies else compute_pass
            compute_pass.set_pipeline(pipeline)
            compute_pass.set_bind_group(0, group)
            compute_pass.dispatch_workgroups(*grid)
            compute_pass = copy([pair[::-1] for pair in copies]) if copies else compute_pass
        compute_pass.end()
        self.queue.submit([encoder.finish()])

    def _make_layout(self, bindings: int) -> Any:
        """Create a bind group layout, all writable: a buffer cannot also be bound read-only."""
        entries = [
            {"binding": number, "visibility": wgpu.ShaderStage.COMPUTE, "buffer": {"type": kind}}
            for number, kind in enumerate(["uniform", *["storage"] * bindings])
        ]
        return self.device.create_bind_group_layout(entries=entries)

    def _make_pipeline(self, signature: Signature) -> Any:
        module = self.device.create_shader_module(code=shaders.source(signature, self.has_int64))
        layouts = [self._layout(signature.bindings)]
        pipeline_layout = self.device.create_pipeline_layout(bind_group_layouts=layouts)
        stage = {"module": module, "entry_point": "main"}
        return self.device.create_compute_pipeline(layout=pipeline_layout, compute=stage)

    def _buffer(self, nbytes: int, usage: int = STORAGE) -> Any:
        try:
            buffer = self.device.create_buffer(size=nbytes, usage=usage)
        except wgpu.GPUError as error:
            message = " ".join(str(error).split())
            if not isinstance(error, wgpu.GPUOutOfMemoryError) and "memory" not in message.lower():
                raise RunError(f"the WebGPU device failed: {message}") from None
            sizes = f"{nbytes:,} bytes with {self.allocated:,} in use"
            raise MemoryError(f"the adapter cannot allocate {sizes}") from None
        self._count(nbytes)
        weakref.finalize(buffer, self._count, -nbytes)
        return buffer

    def _count(self, nbytes: int) -> None:
        self.allocated += nbytes
        self.peak = max(self.peak, self.allocated)


def _transfers(pages: Allocation, start: int, stop: int) -> Iterator[tuple[int, Slice]]:
    """Split a range of bytes into host transfers, and yield each with its offset in the range."""
    done = 0
    for first in range(start, stop, TRANSFER_BYTES):
        for part in pages.slices(first, min(first + TRANSFER_BYTES, stop)):
            yield done, part
            done += part.nbytes
