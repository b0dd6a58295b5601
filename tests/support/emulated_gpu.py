"""A stand-in for `engine.backends.cuda.gpu.Gpu` that lets the CUDA back end be tested without one.

Every kernel that is launched is compiled by NVRTC, and run as C++ (see cuda_on_cpu.h). cuBLAS,
cuDNN and NCCL are played by NumPy, PyTorch and MPI, from the very arguments that they would get.
"""

import ctypes
import hashlib
import re
import secrets
import subprocess
from functools import cache, partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch

from engine.backends.cuda.launches import AttentionLaunch, Gemm, KernelLaunch
from engine.cache import cache_folder
from engine.formats.files import written_aside
from engine.graph.dtypes import bfloat16
from tests.support import nvrtc

STREAM = 0x5000
BLAS_TYPES = {0: np.dtype(np.float32), 2: np.dtype(np.float16), 14: bfloat16}


def at(address, dtype, shape, strides):
    """A NumPy view of raw memory. Strides are in elements."""
    size = np.dtype(dtype).itemsize
    extent = 1 + sum((n - 1) * step for n, step in zip(shape, strides, strict=True))
    memory = (ctypes.c_char * (max(extent, 0) * size)).from_address(address)
    return np.ndarray(shape, dtype, memory, 0, [step * size for step in strides])


def like(address, values, pitch):
    """The device's side of a transfer."""
    assert values.flags.c_contiguous
    if pitch:
        return at(address, values.dtype, values.shape, (pitch // values.itemsize, 1))
    return at(address, values.dtype, [values.size], [1]).reshape(values.shape)


@cache
def compile_both_ways(source):
    header = Path(__file__).with_name("cuda_on_cpu.h")
    name = hashlib.sha256(header.read_bytes() + source.encode()).hexdigest()
    if not (library := cache_folder("emulated") / f"{name}.so").exists():
        assert nvrtc.compile_log(source, "sm_90") == "", source
        entries = "".join(
            f'extern "C" bool run_{name}(int b, int t, bool s, void** a, size_t* z, int n) '
            f"{{ return run_grid({name}, b, t, s, a, z, n); }}\n"
            for name in re.findall(r"__global__ void (?:__launch_bounds__\(.*?\) )?(\w+)", source)
        )
        # A misaligned access is an error on a GPU, so it is made one here.
        checks = ["-fsanitize=alignment", "-fsanitize-undefined-trap-on-error"]
        command = ["g++", "-std=c++17", "-shared", "-fPIC", *checks, "-include", header, "-xc++"]
        with written_aside(library) as draft:
            subprocess.run(
                [*command, "-", "-o", draft], input=source + entries, text=True, check=True
            )
    return ctypes.CDLL(library)


def run_kernel(launch):
    assert launch.blocks > 0
    assert launch.threads % 32 == 0
    values = [np.asarray(value) for value in launch.arguments]
    assert all(value.size == 1 for value in values)
    function = getattr(compile_both_ways(launch.source), f"run_{launch.name}")
    function.restype = ctypes.c_bool
    pointers = (ctypes.c_void_p * len(values))(*(value.ctypes.data for value in values))
    sizes = (ctypes.c_size_t * len(values))(*(value.nbytes for value in values))
    barriers = bool(re.search("across_|__syncthreads", launch.source.partition(" T;\n")[2]))
    assert function(launch.blocks, launch.threads, barriers, pointers, sizes, len(values))


def run_gemm(gemm):
    def matrix(operand, rows, columns, transposed=False):
        address, dtype, leading = operand
        assert leading >= max(1, columns if transposed else rows)
        return at(
            address,
            BLAS_TYPES[dtype],
            (rows, columns),
            (leading, 1) if transposed else (1, leading),
        )

    a, b = (
        matrix(gemm.a, gemm.m, gemm.k, gemm.transpose_a),
        matrix(gemm.b, gemm.k, gemm.n, gemm.transpose_b),
    )
    c = matrix(gemm.c, gemm.m, gemm.n)
    product = np.float32(gemm.scale) * (a.astype(np.float32) @ b.astype(np.float32))
    c[...] = product + c.astype(np.float32) if gemm.accumulate else product


def asked_bytes(shape):
    """For the backward pass on Hopper, as cuDNN's front end adds it up."""
    strides, group = dict(shape.row_strides), shape.heads // shape.kv_heads
    queries, shared = shape.spans * shape.heads * shape.longest, group > 1
    sums = shape.most_rows * (strides["dq"] + shared * group * (strides["dk"] + strides["dv"]))
    if shape.head_size % 16:
        sums = queries * shape.head_size * (1 + 2 * shared)
    return 4 * (sums + queries) + 2 * queries * shape.longest * shape.deterministic


def run_attention(launch):
    shape, addresses, (room, nbytes) = launch
    strides = dict(shape.row_strides)
    assert all(address % 16 == 0 for address in addresses.values())
    if "do" in strides:
        assert asked_bytes(shape) <= nbytes
        ctypes.memset(room, 0xFF, asked_bytes(shape))
    layout = (shape.spans, shape.heads, shape.longest)
    statistics = at(
        addresses["statistics"], np.float32, layout, (layout[1] * layout[2], layout[2], 1)
    )

    def operand(name, span):
        is_key = name[-1] in "kv"
        length = at(
            addresses["key lengths" if is_key else "query lengths"], np.int32, [shape.spans], [1]
        )[span]
        starts = at(addresses[f"{name} starts"], np.int64, [shape.spans + 1], [1])
        assert length <= shape.longest
        assert starts[span] + length * strides[name] <= starts[span + 1]
        dims = (shape.kv_heads if is_key else shape.heads, int(length), shape.head_size)
        address = addresses[name] + 2 * int(starts[span])
        return (
            at(address, shape.dtype, dims, (shape.head_size, strides[name], 1)) if length else None
        )

    for span in range(shape.spans):
        arrays = {name: operand(name, span) for name in strides}
        if arrays["q"] is None:
            continue
        q, k, v = (
            torch.tensor(arrays[name].astype(np.float32), requires_grad=True) for name in "qkv"
        )
        keys, values = (x.repeat_interleave(shape.heads // shape.kv_heads, 0) for x in (k, v))
        visible = torch.ones(q.shape[1], k.shape[1], dtype=bool).tril(k.shape[1] - q.shape[1])
        if shape.window:
            visible = visible.triu(k.shape[1] - q.shape[1] - shape.window + 1)
        scores = (q @ keys.mT * shape.scale).masked_fill(~visible, -torch.inf)
        output, logsumexp = scores.softmax(-1) @ values, scores.logsumexp(-1).detach().numpy()
        if "do" in arrays:
            np.testing.assert_allclose(statistics[span, :, : q.shape[1]], logsumexp, atol=1e-4)
            output.backward(torch.tensor(arrays["do"].astype(np.float32)))
            for name, x in (("dq", q), ("dk", k), ("dv", v)):
                arrays[name][...] = x.grad.numpy()
        else:
            arrays["o"][...], statistics[span, :, : q.shape[1]] = output.detach().numpy(), logsumexp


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


class EmulatedGpu:
    capability, stream, nccl = 90, SimpleNamespace(ptr=STREAM), EmulatedNccl

    def __init__(self, index=0):
        self.index, self.identity = index, "an emulator"

    def bus_id(self):
        return f"0000:{self.index:02}:00.0"

    def allocate(self, nbytes):
        block = np.zeros(nbytes + 256, np.uint8)
        return block.ctypes.data + -block.ctypes.data % 256, block

    allocate_on_host = allocate

    def upload(self, address, values, pitch=0):
        like(address, values, pitch)[...] = values

    def download(self, address, values, pitch=0):
        values[...] = like(address, values, pitch)

    def copy(self, address, source, nbytes):
        ctypes.memmove(address, source, nbytes)

    def prepare(self, launch):
        runners = {KernelLaunch: run_kernel, Gemm: run_gemm, AttentionLaunch: run_attention}
        return partial(runners[type(launch)], launch)

    def algorithms(self, gemm):
        return 3

    def seconds(self, call):
        call()
        return 1.0

    def run(self, calls):
        with np.errstate(all="ignore"):
            for call in calls:
                call()

    def capture(self, calls):
        return partial(self.run, calls)

    def peak_bytes(self):
        return 0

    def available_bytes(self):
        return 80 << 30
