"""What each card, driver and release of cuDNN is given. The emulator asserts what they require."""

import numpy as np
import pytest

from engine.backends.cuda import driver
from engine.backends.cuda.backend import CudaBackend
from engine.backends.cuda.launches import AttentionLaunch
from engine.errors import InputError
from engine.graph.dtypes import bfloat16, float16
from engine.ops.attention import attention
from engine.ops.linear_cross_entropy import label_log_probs
from engine.ops.norm import residual_rms_norm
from engine.ops.views import concatenate, split
from engine.runtime import devices
from engine.selfcheck.check import SelfCheck
from engine.selfcheck.samples import sample_trials
from tests.benchmarks.gpu_kernels import label
from tests.support.emulated_gpu import EmulatedGpu
from tests.support.emulator import cudnn
from tests.support.programs import relative_error, run, with_gradients

REFERENCE = devices.open_device("reference")
SPANS = np.array([[0, 30, 0, 30], [30, 7, 30, 7]], np.int32)


class Card(EmulatedGpu):
    def __init__(self, **options):
        super().__init__(**options)
        self.labels = set()

    def prepare(self, launch):
        call = super().prepare(launch)
        self.labels.add(label(launch))
        return call


@pytest.fixture
def card(emulator, tmp_path, monkeypatch):
    monkeypatch.setattr("engine.backends.cuda.backend.cache_folder", lambda name: tmp_path)
    return lambda **options: CudaBackend(Card(**options))


def assert_as_reference(backend, function, *arrays):
    expected = run(REFERENCE, function, *arrays)
    assert max(map(relative_error, run(backend, function, *arrays), expected)) < 1e-2


def assert_attends(backend, extra=0, gap=0, **options):
    """With `extra` columns beside the output, and a `gap` after each row of the inputs."""

    def attend(qkv, beside, seq_offsets):
        q, k, v = split(qkv, [32, 16, 16, gap])[:3]
        mixed = attention(q, k, v, seq_offsets, head_dim=16, max_seqlen=30, **options)
        return [concatenate([mixed, beside * 2], 1) if extra else mixed]

    random = np.random.default_rng(0)
    qkv, beside, seed = (random.normal(size=(37, n)) for n in (64 + gap, extra, 32 + extra))
    operands = qkv.astype(bfloat16), beside.astype(bfloat16), SPANS, seed.astype(bfloat16)
    assert_as_reference(backend, with_gradients(attend, 3), *operands)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("capability", "version"), [(80, 91900), (89, 92900), (90, 91900), (100, 92600), (120, 92500)]
)
def test_cudnn_serves_lora_and_decoding_on_each_card_from_9_19_on(card, capability, version):
    backend = card(capability=capability, cudnn_version=version)
    assert SelfCheck(sample_trials(backend)["LoRA in bf16"], backend, REFERENCE).run() == {}
    assert {"attention", "attention backward", "attention_decode"} <= backend.gpu.labels


@pytest.mark.slow
def test_before_ampere_cudnn_is_left_alone(card):
    backend = card(capability=70, cudnn_version=0)
    assert backend.precisions[0] == float16
    assert SelfCheck(sample_trials(backend)["QLoRA in fp16"], backend, REFERENCE).run() == {}
    assert ("attention" in backend.gpu.labels, backend.fallbacks) == (False, {})


def test_an_older_cudnn_is_named_and_not_used(card):
    assert_attends(backend := card(cudnn_version=91002))
    assert "attention" not in backend.gpu.labels
    assert backend.fallbacks == {"attention": "cuDNN is older than 9.19"}


@pytest.mark.parametrize("options", [{"extra": 8}, {"scale": 1}], ids=str)
def test_cudnn_takes_a_strided_output_and_a_whole_number_as_the_scale(card, options):
    assert_attends(backend := card(capability=80), **options)
    assert ("attention backward" in backend.gpu.labels, backend.fallbacks) == (True, {})


def test_rows_that_are_not_aligned_take_our_kernel(card):
    assert_attends(backend := card(), gap=3)
    assert ("attention" in backend.gpu.labels, backend.fallbacks) == (False, {})


def test_whole_numbers_reach_kernels_as_the_floats_that_they_take(card):
    def function(x, gain, head, labels):
        return [label_log_probs(residual_rms_norm(x, None, gain, 1, 1)[1], head, labels, 30)[0]]

    arrays = (np.random.default_rng(0).random(x, np.float32) for x in [(3, 8), 8, (5, 8)])
    assert_as_reference(card(), function, *arrays, np.arange(3, dtype=np.int32))


@pytest.mark.parametrize(
    ("build", "reason"),
    [
        (lambda card, shape: 1 << 30, "cuDNN asks for 1,073,741,824 bytes of workspace"),
        (lambda card, shape: [][0], "raised IndexError"),
    ],
)
def test_a_graph_that_is_refused_or_needs_unplanned_room_takes_our_kernel(
    card, monkeypatch, build, reason
):
    monkeypatch.setattr(cudnn, "build", build)
    assert_attends(backend := card())
    assert [reason in backend.fallbacks[x] for x in ("attention", "attention_backward")] == [1, 1]


def test_each_new_graph_is_compared_with_our_kernel_once(card):
    assert_attends(first := card())
    assert_attends(later := card())
    assert ["attention_dkdv" in x.gpu.labels for x in (first, later)] == [True, False]


def test_a_graph_that_is_wrong_at_one_size_only_is_replaced_there(card, monkeypatch):
    def short_sighted(gpu, launch):
        cudnn.run_attention(gpu, launch._replace(shape=launch.shape._replace(window=20)))

    monkeypatch.setitem(EmulatedGpu.runners, AttentionLaunch, short_sighted)
    assert_attends(backend := card(), window=20)
    assert not backend.fallbacks
    assert_attends(backend)
    assert "differs from the plain kernel" in backend.fallbacks["attention"]


@pytest.fixture
def machine(monkeypatch):
    def install(capability, cuda):
        answers = {"cuDeviceGetCount": 1, "cuDriverGetVersion": cuda}
        monkeypatch.setattr(driver, "_query", answers.get)
        monkeypatch.setattr(driver, "capability", lambda index: capability)

    return install


@pytest.mark.parametrize(
    ("capability", "cuda", "extra"),
    [(70, 13000, "cuda12"), (75, 13020, "cuda13"), (90, 12080, "cuda12"), (120, 14000, "cuda13")],
)
def test_the_extra_suits_both_the_card_and_the_driver(machine, capability, cuda, extra):
    machine(capability, cuda)
    assert driver.extra_for(0) == extra
    driver.require_suited(0, int(extra[-2:]))


@pytest.mark.parametrize(
    ("capability", "cuda", "message"),
    [
        (70, 13000, r'which this card does not support; .* ".\[cuda12\]"'),
        (86, 12040, r'which this driver does not support; .* ".\[cuda12\]"'),
        (61, 13000, r"compute capability 6\.1, and CUDA needs 7\.0"),
        (86, 11080, "driver is for CUDA 11, and 12 is the oldest"),
    ],
)
def test_packages_for_cuda_13_are_refused_where_they_cannot_run(machine, capability, cuda, message):
    machine(capability, cuda)
    with pytest.raises(InputError, match=message):
        driver.require_suited(0, 13)
