"""The process that sends metrics to one tracker, until the run's summary arrives on its input."""

import json
import os
import select
import sys
import time
from pathlib import Path
from typing import Any, NamedTuple

Metrics = dict[str, float]

SECONDS_BETWEEN_READS = 1
PROJECT = "entrenar"


class Run(NamedTuple):
    """What a tracker is told of a run as it starts."""

    id: str  # the same after a resume
    folder: str
    step: int  # those up to it were sent before
    settings: dict[str, Any]


class TensorBoard:
    def __init__(self, run: Run):
        from tensorboard.compat.proto.event_pb2 import Event, SessionLog
        from tensorboard.summary.writer.event_file_writer import EventFileWriter

        self.event, self.step = Event, run.step
        self.writer = EventFileWriter(f"{run.folder}/tensorboard", filename_suffix=".entrenar")
        # Which hides the steps that an interrupted run made after its last checkpoint.
        self._add(run.step + 1, session_log={"status": SessionLog.START})

    def send(self, lines: list[tuple[int, Metrics]]) -> None:
        for self.step, metrics in lines:
            values = [{"tag": name, "simple_value": x} for name, x in metrics.items()]
            self._add(self.step, summary={"value": values})
        self.writer.flush()

    def finish(self, status: str, summary: Metrics) -> None:
        self.send([(self.step, {f"summary/{name}": x for name, x in summary.items()})])
        self.writer.close()

    def _add(self, step: int, **content: Any) -> None:
        self.writer.add_event(self.event(wall_time=time.time(), step=step, **content))


class WeightsAndBiases:
    def __init__(self, run: Run):
        import wandb

        self.run = wandb.init(
            project=os.environ.get("WANDB_PROJECT", PROJECT),
            name=os.environ.get("WANDB_NAME", Path(run.folder).name),
            dir=os.environ.get("WANDB_DIR", run.folder),
            id=run.id,
            resume="allow",
            config=run.settings,
        )
        self.run.define_metric("*", step_metric="step")  # its own steps may never go back

    def send(self, lines: list[tuple[int, Metrics]]) -> None:
        for step, metrics in lines:
            self.run.log({"step": step, **metrics})

    def finish(self, status: str, summary: Metrics) -> None:
        self.run.summary.update({"status": status, **summary})
        self.run.finish(int(status == "failed"))


class MLflow:
    def __init__(self, run: Run):
        os.environ.setdefault("MLFLOW_ALLOW_FILE_STORE", "true")  # if ./mlruns is in use already
        import mlflow

        experiment = mlflow.set_experiment(os.environ.get("MLFLOW_EXPERIMENT_NAME", PROJECT))
        self.client, self.metric = mlflow.MlflowClient(), mlflow.entities.Metric
        place, name = experiment.experiment_id, Path(run.folder).name
        if earlier := self.client.search_runs([place], f"tags.entrenar_run = '{run.id}'"):
            self.id = earlier[0].info.run_id
            self.client.update_run(self.id, "RUNNING")
        else:
            created = self.client.create_run(place, None, {"entrenar_run": run.id}, name)
            self.id = created.info.run_id
            settings = [mlflow.entities.Param(key, str(x)[:500]) for key, x in run.settings.items()]
            self.client.log_batch(self.id, params=settings)

    def send(self, lines: list[tuple[int, Metrics]]) -> None:
        now = round(time.time() * 1000)
        values = [self.metric(key, x, now, step) for step, line in lines for key, x in line.items()]
        self.client.log_batch(self.id, values)

    def finish(self, status: str, summary: Metrics) -> None:
        self.send([(0, {f"summary/{name}": x for name, x in summary.items()})])
        ends = {"completed": "FINISHED", "failed": "FAILED"}
        self.client.set_terminated(self.id, ends.get(status, "KILLED"))


CLIENTS: dict[str, type[TensorBoard | WeightsAndBiases | MLflow]]
CLIENTS = {"tensorboard": TensorBoard, "wandb": WeightsAndBiases, "mlflow": MLflow}


def _numbers(fields: dict[str, Any]) -> Metrics:
    return {name: float(x) for name, x in fields.items() if isinstance(x, int | float)}


def follow(name: str, metrics: str, offset: str, run: str) -> None:
    with open(metrics, "rb") as file:
        client = CLIENTS[name](Run(**json.loads(run)))
        file.seek(int(offset))
        is_over, unfinished = False, b""
        while not is_over:
            is_over = bool(select.select([sys.stdin], [], [], SECONDS_BETWEEN_READS)[0])
            *whole, unfinished = (unfinished + file.read()).split(b"\n")
            if lines := [(x.pop("step"), _numbers(x)) for x in map(json.loads, whole)]:
                client.send(lines)
    summary = json.loads(sys.stdin.read() or "{}")  # a run that was killed has none
    client.finish(summary.get("status", "interrupted"), _numbers(summary))


if __name__ == "__main__":
    try:
        follow(*sys.argv[1:])
    except Exception as error:
        print(f"\n{type(error).__name__}: {' '.join(str(error).split())}", flush=True)
        os._exit(1)  # before a client says more on its way out
