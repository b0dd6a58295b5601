"""The stages of tests/gpu/run, most valuable first."""

from shlex import join
from typing import NamedTuple

from tests.gpu import kit


class Stage(NamedTuple):
    """A stage is a shell command, run in the checkout with the kit's `python` on the PATH."""

    command: str
    rehearsal: str | None = None  # the same on tiny sizes, if it can do without a card


# These take the paths that packing could break: each peer, MPI, and a second process.
REHEARSED_TESTS = [
    "tests/engine/models/test_families.py::test_training_on_every_device[cuda-gemma2]",
    "tests/entrenar/api/test_merge.py::test_every_method_from_flags_on_every_device",
    "tests/engine/train/test_parity.py::test_training_on_a_base_in_nf4",
    "tests/entrenar/tasks/test_preferences.py::test_the_defaults_match_trl_on_every_device",
    "tests/engine/distributed/test_ranks.py::test_gpus_train_as_one_cpu",
    "tests/engine/ops/test_nf4.py::test_codes_and_values_are_those_of_bitsandbytes",
]

FOR_TESTS = f'PYTHONPATH="$KIT/{kit.FOR_TESTS}"'
FOR_UNSLOTH = f'PYTHONPATH="$KIT/{kit.FOR_UNSLOTH}"'

DOCTOR = "python -m tests.gpu.doctor"
TESTS = f"{FOR_TESTS} tests/on_gpu -v --tb=short --durations=20 --timeout-method=thread"
TRAIN = "python -m tests.gpu.training"
BENCHMARK = 'python -m tests.benchmarks.gpu --no-profile --folder "$KIT/models"'
PROFILE = 'python -m tests.gpu.kernel_times --folder "$KIT/models"'
GENERATION = 'python -m tests.benchmarks.gpu_generation --folder "$KIT/models"'
IMPORTS = "python -m tests.gpu.imports"

DEFAULT_STAGES = {
    "doctor": Stage(DOCTOR, DOCTOR),
    "tests": Stage(f"{TESTS} --timeout=200", f"{TESTS} --timeout=400 {join(REHEARSED_TESTS)}"),
    "train": Stage(TRAIN, f"{TRAIN} --tiny"),
    "benchmark": Stage(f"{BENCHMARK} 1b 135m", f"{BENCHMARK} tiny tiny-compile"),
    "profile": Stage(f"{PROFILE} 1b 135m", f"{PROFILE} tiny"),
}
STAGES = DEFAULT_STAGES | {
    "generation": Stage(GENERATION, f"{GENERATION} tiny"),
    "sanitize": Stage(f"{FOR_TESTS} tests/benchmarks/sanitize -v --tb=short"),
    "uneven": Stage(f"{BENCHMARK} 1b-uneven"),
    "8b": Stage(f"{BENCHMARK} 8b"),
    "unsloth": Stage(f"{FOR_UNSLOTH} {BENCHMARK} 1b-budget 8b-budget"),
    "qlora": Stage(f"{FOR_UNSLOTH} {BENCHMARK} 8b-nf4 8b-nf4-budget"),
    "imports": Stage(IMPORTS, IMPORTS),
}
