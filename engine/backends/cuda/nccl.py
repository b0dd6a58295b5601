"""Collectives between GPUs, through NCCL."""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

from engine.distributed.process_group import ProcessGroup
from engine.errors import InputError
from engine.graph.array import Array

if TYPE_CHECKING:
    from engine.backends.cuda.gpu import Gpu

NCCL_BYTES = 512 << 20  # an estimate of its kernels and its channels' buffers


class Nccl:
    """An NCCL communicator, whose collectives are enqueued on the GPU's one stream."""

    def __init__(self, gpu: Gpu, group: ProcessGroup):
        self._gpu, self._rank, self._nccl = gpu, group.rank, (nccl := gpu.nccl())
        group.all_reduce_object((group.machine, gpu.bus_id()), _require_distinct)
        identifier = group.broadcast_object(nccl.get_unique_id)
        with group.atomic():
            self._communicator = nccl.NcclCommunicator(group.size, identifier, group.rank)
        # It is never freed, as that may wait for the other ranks to free theirs.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._communicator))

    def all_reduce(self, values: Array) -> None:
        self._sum(self._communicator.allReduce, values, values)

    def reduce_scatter(self, rows: Array) -> None:
        self._sum(self._communicator.reduceScatter, rows, rows.select(self._rank))

    def all_gather(self, rows: Array) -> None:
        own = rows.select(self._rank)
        arguments = own.address, rows.address, own.size * own.dtype.itemsize, self._nccl.NCCL_UINT8
        self._enqueue(self._communicator.allGather, *arguments)

    def _sum(self, collective: Callable[..., None], terms: Array, total: Array) -> None:
        how = self._nccl.NCCL_FLOAT32, self._nccl.NCCL_SUM
        self._enqueue(collective, terms.address, total.address, total.size, *how)

    def _enqueue(self, collective: Callable[..., None], *arguments: int) -> None:
        self._gpu.run([partial(collective, *arguments, self._gpu.stream.ptr)])


def _require_distinct(gpus: list[tuple[str, str]]) -> None:
    for rank, gpu in enumerate(gpus):
        if (first := gpus.index(gpu)) < rank:
            advice = "start one rank for each GPU, and give the device no number"
            raise InputError(f"ranks {first} and {rank} have the same GPU, on {gpu[0]}; {advice}")
