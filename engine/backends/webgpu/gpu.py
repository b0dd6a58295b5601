"""A wgpu device: its buffers, and dispatches that are prepared once and submitted many times."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from typing import Any, NamedTuple

import wgpu

from engine.backends.protocol import round_up
from engine.backends.webgpu import shaders
from engine.backends.webgpu.adapters import WIDE_INTEGERS
from engine.backends.webgpu.shaders import Signature
from engine.backends.webgpu.work import ALIGNMENT, WORD, Window, Work
from engine.errors import RunError

LARGEST_BINDING = 1 << 30  # so that every index fits an i32
STAGED = 4 << 20  # the most that is copied aside, to be bound although it lies in two buffers
TRANSFER = 16 << 20  # to or from the host at once
SUBMITTED = 16  # dispatches at once; the device starts on them while the next are encoded
STORAGE = wgpu.BufferUsage.STORAGE | wgpu.BufferUsage.COPY_SRC | wgpu.BufferUsage.COPY_DST


class Piece(NamedTuple):
    buffer: Any
    start: int
    nbytes: int


class Pages(NamedTuple):
    """A block of memory, in as many buffers as the limit on their size demands."""

    buffers: Sequence[Any]
    page: int

    def pieces(self, start: int, stop: int) -> Iterator[Piece]:
        while start < stop:
            number, offset = divmod(start, self.page)
            yield Piece(
                self.buffers[number], offset, nbytes := min(stop - start, self.page - offset)
            )
            start += nbytes


class _Dispatch(NamedTuple):
    pipeline: Any
    group: Any
    grid: tuple[int, int]
    copies: list[tuple[Piece, Piece]]  # before it to the second, and after it back


class Gpu:
    def __init__(self, device: Any):
        self.device, self.queue, limits = device, device.queue, device.limits
        self.page = limits["max-buffer-size"] // ALIGNMENT * ALIGNMENT
        self.largest_binding = min(
            limits["max-storage-buffer-binding-size"], self.page, LARGEST_BINDING
        )
        self.most_bindings: int = limits["max-storage-buffers-per-shader-stage"]
        self.has_int64 = WIDE_INTEGERS in device.features
        self.staged = min(STAGED, self.largest_binding)
        self.held = self.peak = self._uploading = 0  # bytes
        self._most_groups = limits["max-compute-workgroups-per-dimension"]
        self._pipeline, self._layout = cache(self._make_pipeline), cache(self._make_layout)
        self._staging = cache(lambda binding: self._buffer(self.staged))

    def allocate(self, nbytes: int) -> Pages:
        nbytes = round_up(nbytes, WORD)
        sizes = (min(self.page, nbytes - start) for start in range(0, nbytes, self.page))
        return Pages(list(map(self._buffer, sizes)), self.page)

    def upload(self, pages: Pages, start: int, data: memoryview) -> None:
        """WebGPU moves whole words, so the rest of a word at either end is read first."""
        before, after = start % WORD, -(start + len(data)) % WORD
        if before or after:
            head = self.download(pages, start - before, before)
            tail = self.download(pages, start + len(data), after)
            start, data = start - before, memoryview(b"".join([head, data, tail]))
        for done, (buffer, offset, nbytes) in _transfers(pages, start, start + len(data)):
            self.queue.write_buffer(buffer, offset, data[done : done + nbytes])
            self._uploading += nbytes
            if self._uploading >= TRANSFER:  # each upload holds a copy until it has run
                self.queue.read_buffer(buffer, offset, WORD)
                self._uploading = 0

    def download(self, pages: Pages, start: int, nbytes: int) -> memoryview:
        first, stop = start - start % WORD, round_up(start + nbytes, WORD)
        data = memoryview(bytearray(stop - first))
        for done, piece in _transfers(pages, first, stop) if nbytes else ():
            data[done : done + piece.nbytes] = self.queue.read_buffer(*piece)
        return data[start - first :][:nbytes]

    def copy(self, target: Pages, start: int, source: Pages, first: int, nbytes: int) -> None:
        encoder = self.device.create_command_encoder()
        for buffer, offset, length in source.pieces(first, first + nbytes):
            for piece in target.pieces(start, start + length):
                encoder.copy_buffer_to_buffer(buffer, offset, *piece)
                offset += piece.nbytes
            start += length
        self.queue.submit([encoder.finish()])

    def record(self, works: Sequence[Work]) -> Callable[[], None]:
        """A command buffer can be submitted only once, but all that it names is made here."""
        parts = [part for work in works if work.groups for part in work.parts(self._fits)]
        batches = [self._prepare(parts[i : i + SUBMITTED]) for i in range(0, len(parts), SUBMITTED)]

        def replay() -> None:
            for _, dispatches in batches:
                self._submit(dispatches)

        return replay

    def _fits(self, window: Window) -> bool:
        in_one_buffer = window.start // self.page == (window.stop - 1) // self.page
        return window.stop - window.start <= (
            self.largest_binding if in_one_buffer else self.staged
        )

    def _prepare(self, parts: Sequence[tuple[Work, list[Window]]]) -> tuple[Any, list[_Dispatch]]:
        """With the buffer that holds their parameters."""
        described = [shaders.describe(*part) for part in parts]
        slots = [words.ljust(round_up(len(words), ALIGNMENT), b"\0") for _, words in described]
        usage = wgpu.BufferUsage.UNIFORM | wgpu.BufferUsage.COPY_DST
        parameters, start, dispatches = self._buffer(sum(map(len, slots)), usage), 0, []
        self.queue.write_buffer(parameters, 0, b"".join(slots))
        for (work, windows), (signature, _), slot in zip(parts, described, slots, strict=True):
            dispatches.append(
                self._dispatch(work, windows, signature, Piece(parameters, start, len(slot)))
            )
            start += len(slot)
        return parameters, dispatches

    def _dispatch(
        self, work: Work, windows: Sequence[Window], signature: Signature, parameters: Piece
    ) -> _Dispatch:
        bound, copies = [parameters], []
        for window in windows:
            first, *rest = pieces = list(window.memory.owner.pieces(window.start, window.stop))
            if rest:
                first, done = Piece(self._staging(len(bound)), 0, window.stop - window.start), 0
                for piece in pieces:
                    copies.append((piece, Piece(first.buffer, done, piece.nbytes)))
                    done += piece.nbytes
            bound.append(first)
        entries = [
            {
                "binding": number,
                "resource": {"buffer": x.buffer, "offset": x.start, "size": x.nbytes},
            }
            for number, x in enumerate(bound)
        ]
        group = self.device.create_bind_group(layout=self._layout(len(windows)), entries=entries)
        count = work.groups
        rows = -(-count // self._most_groups)
        return _Dispatch(self._pipeline(signature), group, (-(-count // rows), rows), copies)

    def _submit(self, dispatches: Sequence[_Dispatch]) -> None:
        encoder = self.device.create_command_encoder()
        computing = encoder.begin_compute_pass()

        def copy(pairs: Sequence[Sequence[Piece]]) -> Any:
            computing.end()
            for source, target in pairs:
                encoder.copy_buffer_to_buffer(source.buffer, source.start, *target)
            return encoder.begin_compute_pass()

        for pipeline, group, grid, copies in dispatches:
            computing = copy(copies) if copies else computing
            computing.set_pipeline(pipeline)
            computing.set_bind_group(0, group)
            computing.dispatch_workgroups(*grid)
            computing = copy([pair[::-1] for pair in copies]) if copies else computing
        computing.end()
        self.queue.submit([encoder.finish()])

    def _make_layout(self, bindings: int) -> Any:
        """All are writable, as a buffer cannot be both that and read-only in one dispatch."""
        entries = [
            {"binding": number, "visibility": wgpu.ShaderStage.COMPUTE, "buffer": {"type": kind}}
            for number, kind in enumerate(["uniform", *["storage"] * bindings])
        ]
        return self.device.create_bind_group_layout(entries=entries)

    def _make_pipeline(self, signature: Signature) -> Any:
        module = self.device.create_shader_module(code=shaders.source(signature, self.has_int64))
        layouts = [self._layout(signature.bindings)]
        return self.device.create_compute_pipeline(
            layout=self.device.create_pipeline_layout(bind_group_layouts=layouts),
            compute={"module": module, "entry_point": "main"},
        )

    def _buffer(self, nbytes: int, usage: int = STORAGE) -> Any:
        try:
            buffer = self.device.create_buffer(size=nbytes, usage=usage)
        except wgpu.GPUError as error:
            if (
                not isinstance(error, wgpu.GPUOutOfMemoryError)
                and "memory" not in str(error).lower()
            ):
                raise RunError(
                    f"the WebGPU device failed: {' '.join(str(error).split())}"
                ) from None
            held = f"{self.held:,} that it holds"
            raise MemoryError(
                f"the adapter has no room for {nbytes:,} bytes besides the {held}"
            ) from None
        self._count(nbytes)
        weakref.finalize(buffer, self._count, -nbytes)
        return buffer

    def _count(self, nbytes: int) -> None:
        self.held += nbytes
        self.peak = max(self.peak, self.held)


def _transfers(pages: Pages, start: int, stop: int) -> Iterator[tuple[int, Piece]]:
    """Each with the bytes before it."""
    done = 0
    for first in range(start, stop, TRANSFER):
        for piece in pages.pieces(first, min(first + TRANSFER, stop)):
            yield done, piece
            done += piece.nbytes
