"""Where a recipe's step spends its time on CUDA. It fails if a hot op has no kernel there.

python -m tests.benchmarks.gpu_kernels RECIPE
"""

import sys
from collections import Counter

from engine.backends.cuda.launches import Gemm, KernelLaunch
from engine.backends.cuda.matmul import lora_copies_first
from engine.distributed.process_group import SINGLE
from engine.ops.attention import AttentionOp
from engine.ops.linear_cross_entropy import LinearCrossEntropyOp
from engine.ops.nf4 import Nf4Linear
from engine.ops.norm import RmsOp
from engine.ops.rotary import Rope
from engine.runtime.devices import open_device
from engine.train.trainer import Trainer
from entrenar.job.job import Job
from entrenar.job.planning import make_planner
from entrenar.recipe.loading import load_recipe

HOT = (AttentionOp, LinearCrossEntropyOp, Nf4Linear, RmsOp, Rope)
THIN = 64  # a product with so short a side is an adapter's


def planned(recipe, backend, memory):
    job = Job.prepare(load_recipe(recipe))
    return job, make_planner(job, backend, memory)


def load_trainer(job, planner):
    return Trainer(planner, job.setup, job.training_arguments, SINGLE)


def fallbacks(planner):
    """The hot ops that are expanded."""
    nodes = (x for x in planner.activations.graph.nodes if isinstance(x.op, HOT))
    return {type(x.op).__name__ for x in nodes if not planner.backend.has_kernel(x)}


def label(launch):
    if isinstance(launch, KernelLaunch):
        return launch.name
    if isinstance(launch, Gemm):
        sides = launch.m, launch.n, launch.k
        return "adapter matmuls" if min(sides) <= THIN else "matmul {} x {} x {}".format(*sides)
    return "attention backward" if "do" in launch.addresses else "attention"


def breakdown(job, planner, mark, milliseconds):
    """Each label's launches and time in a third step, by a `mark` on the stream around each."""
    backend, spans, step = planner.backend, [], 0
    record = backend.record

    def marked(work):
        launches = list(backend.autotuner.launches(lora_copies_first(work)))
        for launch, call in zip(launches, backend.autotuner.prepared(launches), strict=True):
            started = mark()
            backend.gpu.run([call])
            spans.append((label(launch), started, mark()))

    def recording(work):
        replay = record(work)
        return lambda: marked(work) if step == 3 else replay()

    backend.record = recording
    executor = load_trainer(job, planner).executor
    rows = list(job.train.examples[: job.recipe.training.batch_size])
    for step in (1, 2, 3):
        prepared = executor.prepare(step, job.objective.make_batch(executor, step, rows))
        executor.update(step, 0.0, executor.accumulate(prepared).norm)
    times = Counter()
    for name, started, ended in spans:
        times[name] += milliseconds(started, ended)
    counts = Counter(name for name, *_ in spans)
    return [(name, counts[name], time) for name, time in times.most_common()]


def main():
    import cupy

    backend = open_device("cuda")

    def mark():
        (event := cupy.cuda.Event()).record(backend.gpu.stream)
        return event

    def milliseconds(started, ended):
        ended.synchronize()
        return cupy.cuda.get_elapsed_time(started, ended)

    job, planner = planned(sys.argv[1], backend, backend.available_bytes())
    if expanded := fallbacks(planner):
        sys.exit(f"these fall back to their expansions: {', '.join(sorted(expanded))}")
    rows = breakdown(job, planner, mark, milliseconds)
    total = sum(time for *_, time in rows)
    print("  Without the CUDA graph, so a kernel under 10 microseconds includes its launch:")
    for name, count, time in [*rows, ("all", sum(count for _, count, _ in rows), total)]:
        print(f"  {name:36}{count:6} launches{time:9.2f} ms{time / total:7.1%}")


if __name__ == "__main__":
    main()
