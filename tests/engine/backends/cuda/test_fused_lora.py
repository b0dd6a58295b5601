"""On CUDA, adapters' products are joined to their weights' and to each other. Against PyTorch."""

import numpy as np
import pytest
import torch

from engine.graph.array import Array
from engine.graph.dtypes import bfloat16, float16, float32
from engine.graph.graph import trace
from engine.graph.shapes import Spec
from engine.graph.tensor import Tensor
from engine.models.weight_formats.nf4 import store_in_nf4
from engine.nn.adapters import attach, pad_weights_for_lora
from engine.nn.layer import Layer
from engine.nn.linear import FusedLinear, fused_linears
from engine.nn.lora import A_SUFFIX, B_SUFFIX, LoraConfig
from engine.nn.storage import fill, fill_slot
from engine.ops.activations import Swiglu
from engine.ops.autograd import gradients
from engine.ops.fused_lora import BaseView, FusedLoraMatmul, padded_shape
from engine.ops.matmul import add_matmul
from engine.ops.skinny_gemm import SkinnyGemmGroup
from engine.ops.views import concatenate
from engine.runtime.device_runner import DeviceRunner
from engine.runtime.program import Program
from tests.support.cuda import force_candidate, on_emulator_and_cuda
from tests.support.models import through_nf4
from tests.support.programs import relative_error

pytestmark = on_emulator_and_cuda

PARTS = ("gate", "up", "down")
TOLERANCES = {float32: 1e-5, bfloat16: 1.5e-2, float16: 2e-3}


class Mlp(Layer):
    def __init__(self, dtype, width, inner):
        self.first = FusedLinear(dtype, width, {"gate": inner, "up": inner})
        self.second = FusedLinear(dtype, inner, {"down": width})

    def __call__(self, x):
        return self.second(Swiglu()(*self.first(x, None))[0], None)[0]


def in_torch(values, settings, x, seed):
    peers = {k: torch.tensor(v.astype(float), requires_grad=True) for k, v in values.items()}

    def layer(name, x):
        y = x @ peers[f"{name}.weight"].T
        if name in settings.targets:
            y = (
                y
                + settings.scale_of(name) * x @ (peers[name + B_SUFFIX] @ peers[name + A_SUFFIX]).T
            )
        return y

    x = torch.tensor(x.astype(float), requires_grad=True)
    y = layer("down", torch.nn.functional.silu(layer("gate", x)) * layer("up", x))
    y.backward(torch.tensor(seed.astype(float)))
    return y.detach().numpy(), x.grad.numpy(), {k: v.grad.numpy() for k, v in peers.items()}


def check(backend, dtype, tokens, width, inner, settings, nf4=False, runs=1):
    """Returns the kinds of op that ran."""
    model, random = Mlp(dtype, width, inner), np.random.default_rng(0)
    for _, layer in fused_linears(model) if nf4 else ():
        store_in_nf4(layer, 256, list(layer.parts))
    trained = attach(model, settings)
    pad_weights_for_lora(model)
    formats = {x: layer.format_of(x) for _, layer in fused_linears(model) for x in layer.parts}
    values, quantized = {}, formats if nf4 else {}
    for name, slot in (model.slots() | trained).items():
        values[name] = (random.normal(size=slot.shape) / slot.shape[1] ** 0.5).astype(dtype)
        if stored := quantized.get(part := name.removesuffix(".weight")):
            stored.load(part, [values[name]], DeviceRunner(backend))
            values[name] = through_nf4(torch.tensor(values[name].astype(np.float32))).numpy()
        else:
            if slot.weight.data is None:  # so that an unwritten border shows
                fill(slot.weight, [np.full(slot.weight.shape, np.nan)], backend)
            fill_slot(slot, [values[name]], backend)
    totals = {slot.weight: Tensor(slot.weight.shape, float32) for slot in trained.values()}
    for total in totals.values():
        fill(total, [], backend)

    def step(x, seed):
        x.requires_grad = True
        found = gradients(((y := model(x)) * seed).sum())
        for weight, total in totals.items():
            total.assign(total + found[weight])
        return [y, found[x]]

    graph = trace(step, [Spec(("tokens", width), dtype)] * 2)
    program = Program.standalone(graph, backend, {"tokens": tokens + 3})
    x, seed = random.normal(size=(2, tokens, width)).astype(dtype)
    *expected, slopes = in_torch(values, settings, x, seed)
    program.arena.poison()
    for _ in range(runs):
        assert max(map(relative_error, program(x, seed), expected)) < TOLERANCES[dtype]
    for name, slot in trained.items():
        ours = totals[slot.weight].numpy()[slot.start :][: slot.shape[0]]
        assert relative_error(ours, runs * slopes[name]) < TOLERANCES[dtype], name
    return [type(node.op) for node in program.graph.nodes]


@pytest.mark.parametrize("nf4", [False, True])
@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
@pytest.mark.parametrize(
    ("settings", "joined"),
    [
        (LoraConfig(8, 24, PARTS), 4),
        (LoraConfig(3, 5, PARTS), 4),
        (LoraConfig(8, 8, ("up",)), 2),
        (LoraConfig(4, 8, PARTS, rank_pattern={"up": 10}), 4),
    ],
    ids=["aligned", "odd rank", "one part", "two ranks"],
)
@pytest.mark.parametrize(("width", "inner"), [(64, 80), (37, 51)])
def test_borders(backend, width, inner, settings, joined, dtype, nf4):
    assert check(backend, dtype, 9, width, inner, settings, nf4).count(FusedLoraMatmul) == joined


@pytest.mark.parametrize(
    ("way", "dtype", "tokens", "rank"),
    [
        (0, bfloat16, 37, 16),
        (1, bfloat16, 37, 16),
        (3, bfloat16, 1, 5),
        (1, float16, 21, 24),
        (1, bfloat16, 2100, 8),  # more tiles than bands
    ],
)
def test_thin_products_in_one_pass(backend, monkeypatch, way, dtype, tokens, rank):
    kernels = force_candidate(monkeypatch, backend, way)
    width, inner = (32, 264) if tokens > 100 else (256, 328)
    ops = check(backend, dtype, tokens, width, inner, LoraConfig(rank, 3 * rank, PARTS), runs=2)
    assert ops.count(SkinnyGemmGroup) == 2 + (width >= 256)
    assert ("skinny_gemm" in kernels) == bool(way)


@pytest.mark.parametrize("dtype", [bfloat16, float16], ids=str)
@pytest.mark.parametrize(
    ("tokens", "way", "kernel"),
    [(3, 0, "multiply"), (3, 1, "multiply_tiles"), (3, 2, None), (43, 1, "multiply_tiles")],
)
@pytest.mark.parametrize("targets", [PARTS, ("up",)])
def test_each_way_to_multiply_by_nf4(backend, monkeypatch, targets, tokens, way, kernel, dtype):
    kernels = force_candidate(monkeypatch, backend, way)
    check(backend, dtype, tokens, 64, 320, LoraConfig(8, 16, targets), nf4=True)
    assert kernels & {"multiply", "multiply_tiles"} == ({kernel} if kernel else set())


def test_autotuning_changes_no_result_and_adds_nothing_twice(backend, monkeypatch, tmp_path):
    monkeypatch.setattr("engine.backends.cuda.backend.cache_folder", lambda name: tmp_path)
    for module in ("skinny_gemm", "autotune"):
        monkeypatch.setattr(f"engine.backends.cuda.{module}.LEAST_TIMED", 1)
    settings, fresh = LoraConfig(8, 16, ("gate", "up")), type(backend)(backend.gpu)
    check(fresh, bfloat16, 5, 64, 256, settings, nf4=True, runs=4)
    (choices,) = (path.read_text() for path in tmp_path.iterdir())
    assert all(
        kind in choices for kind in ("Gemm", "Nf4Linear", "FusedLoraMatmul", "SkinnyGemmGroup")
    )
    assert not fresh.fallbacks


@pytest.mark.parametrize(("rank", "scale", "joined"), [(8, 1, 1), (32, 1, 0), (8, 3, 0)])
def test_only_what_fits_a_frame_and_is_not_scaled_is_joined(backend, rank, scale, joined):
    random = np.random.default_rng(0)
    shapes = padded_shape(16, 64, 8), (rank, 64), (5, 16), (5, rank)
    frame, factor, *inputs = (random.normal(size=x).astype(float32) for x in shapes)
    stored, a = (Tensor.of(Array.holding(backend, x)) for x in (frame, factor))

    def product(dy, low):
        return [add_matmul(dy @ BaseView(16, 64)(stored)[0] * scale, low, a)]

    program = Program.standalone(trace(product, [Spec(x.shape, float32) for x in inputs]), backend)
    assert sum(isinstance(x.op, FusedLoraMatmul) for x in program.graph.nodes) == joined
    expected = inputs[0] @ frame[:16, :64] * scale + inputs[1] @ factor
    assert relative_error(*program(*inputs), expected) < TOLERANCES[float32]


def test_products_that_are_also_read_unscaled_are_computed_once(backend):
    def both(x, a, b):
        return [whole := concatenate([x @ a, x @ b], 1), whole * 2]

    program = Program.standalone(trace(both, [Spec((4, 4), float32)] * 3), backend)
    assert sum(node.kind == "matmul" for node in program.graph.nodes) == 2
