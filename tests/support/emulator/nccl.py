"""NCCL, played by MPI."""

import secrets

import numpy as np

from tests.support.emulator.memory import at

STREAM = 0x5000


class EmulatedNccl:
    """As `cupy.cuda.nccl`. It insists on the addresses that NCCL requires for working in place."""

    NCCL_SUM, NCCL_UINT8, NCCL_FLOAT32 = 0, 1, 7

    def get_unique_id(self):
        return secrets.token_bytes(128)

    def NcclCommunicator(self, size, identifier, rank):  # noqa: N802
        from mpi4py import MPI

        self.world, self.in_place = MPI.COMM_WORLD, MPI.IN_PLACE
        assert (size, rank) == (self.world.size, self.world.rank)
        assert self.world.allgather(identifier) == [identifier] * size
        return self

    def allReduce(self, send, receive, count, dtype, op, stream):  # noqa: N802
        assert (send, dtype, op, stream) == (receive, self.NCCL_FLOAT32, self.NCCL_SUM, STREAM)
        self.world.Allreduce(self.in_place, at(receive, np.float32, [count], [1]))

    def reduceScatter(self, send, receive, count, dtype, op, stream):  # noqa: N802
        assert receive == send + 4 * count * self.world.rank
        assert (dtype, op, stream) == (self.NCCL_FLOAT32, self.NCCL_SUM, STREAM)
        terms = at(send, np.float32, [count * self.world.size], [1])
        given, terms[:] = terms.copy(), np.nan
        self.world.Reduce_scatter_block(given, at(receive, np.float32, [count], [1]))

    def allGather(self, send, receive, count, dtype, stream):  # noqa: N802
        assert (send, dtype, stream) == (receive + count * self.world.rank, self.NCCL_UINT8, STREAM)
        self.world.Allgather(self.in_place, at(receive, np.uint8, [count * self.world.size], [1]))
