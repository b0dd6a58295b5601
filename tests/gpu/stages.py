"""The stages of tests/gpu/run, most valuable first."""

from typing import NamedTuple


class Stage(NamedTuple):
    """A stage is a shell command, run in the checkout with the kit's `python` on the PATH."""

    command: str
    rehearsal: str | None = None  # the same on tiny sizes, if it can do without a card


# These take the paths that packing could break: each peer, MPI, and a second process.
REHEARSED_TESTS = [
    "tests/cli/test_merge.py::test_every_method_from_flags_on_every_device",
    "tests/cli/test_parity.py::test_training_on_a_base_in_nf4",
    "tests/cli/test_preferences.py::test_the_defaults_match_trl_on_every_device",
    "tests/cli/test_ranks.py::test_gpus_train_as_one_cpu",
    "tests/engine/test_nf4.py::test_codes_and_values_are_those_of_bitsandbytes",
]

DOCTOR = "python -m tests.gpu.doctor"
TESTS = "tests/on_gpu --verbose --tb=short --timeout=200 --timeout-method=thread --durations=20"
TRAIN = "python -m tests.gpu.training"
BENCHMARK = 'python -m tests.benchmarks.gpu --no-profile --folder "$KIT/models"'
PROFILE = 'python -m tests.gpu.kernel_times --folder "$KIT/models"'
GENERATION = 'python -m tests.benchmarks.gpu_generation --folder "$KIT/models"'
IMPORTS = "python -m tests.gpu.imports"
WITH_UNSLOTH = 'PYTHONPATH="$KIT/unsloth"'

DEFAULT_STAGES = {
    "doctor": Stage(DOCTOR, DOCTOR),
    "tests": Stage(TESTS, " ".join([TESTS, "--timeout=0", *REHEARSED_TESTS])),
    "train": Stage(TRAIN, f"{TRAIN} --tiny"),
    "benchmark": Stage(f"{BENCHMARK} 1b 135m", f"{BENCHMARK} tiny tiny-compile"),
    "profile": Stage(f"{PROFILE} 1b 135m", f"{PROFILE} tiny"),
}
STAGES = DEFAULT_STAGES | {
    "generation": Stage(GENERATION, f"{GENERATION} tiny"),
    "sanitize": Stage("tests/benchmarks/sanitize --verbose --tb=short"),
    "uneven": Stage(f"{BENCHMARK} 1b-uneven"),
    "8b": Stage(f"{BENCHMARK} 8b"),
    "unsloth": Stage(f"{WITH_UNSLOTH} {BENCHMARK} 1b-budget 8b-budget"),
    "qlora": Stage(f"{WITH_UNSLOTH} {BENCHMARK} 8b-nf4 8b-nf4-budget"),
    "imports": Stage(IMPORTS, IMPORTS),
}
