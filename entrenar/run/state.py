"""A run's state.json, which is saved in each checkpoint and again when training ends."""

import math
import platform
import uuid
from collections.abc import Mapping
from importlib.metadata import version
from operator import itemgetter
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel, Field

from engine.errors import InputError
from engine.formats.files import read_json, require_format, write_json
from engine.graph import dtypes
from engine.train.checkpoints import FORMAT_VERSION
from engine.train.objectives.base import Scores
from engine.train.planner import Footprint, Planner
from engine.train.statistics import Difference
from engine.train.trainer import TrainerState
from entrenar.gates import Gate, as_fields
from entrenar.job import self_check
from entrenar.job.job import Job
from entrenar.job.planning import policy_name
from entrenar.recipe.evaluation import BASELINE, split_gate
from entrenar.recipe.loading import flattened, from_document
from entrenar.recipe.schema import Precision, Recipe
from entrenar.run.inventory import Inventory
from entrenar.run.migration import migrate

RESULT = "result"
MAIN_SETTINGS = (
    *("model.quantize", "lora", "lora.rank", "lora.alpha", "optimizer.name", "optimizer.lr"),
    *("optimizer.schedule", "training.epochs", "training.max_steps", "training.batch_size"),
    *("training.seed", "data.max_length"),
)


class LaunchSettings(BaseModel):
    """The choices that depend on the machine, and so may differ when a run is resumed."""

    device: str
    hardware: str | None = None
    self_check: str | None = None
    ranks: int = 1
    precision: str
    policy: str
    micro_tokens: int
    share_prefixes: bool = False
    memory: int | None  # that the plan was made for
    footprint: dict[str, int]
    versions: dict[str, str]

    @classmethod
    def of(cls, job: Job, planner: Planner) -> Self:
        packages = {name: version(name) for name in ("entrenar", "numpy", "tokenizers")}
        return cls(
            device=planner.backend.name,
            hardware=planner.backend.hardware or None,
            self_check=self_check.status(planner.backend),
            ranks=planner.work.ranks,
            precision=dtypes.NAMES[planner.step.model.dtype],
            policy=policy_name(job, planner),
            micro_tokens=planner.plan.micro_tokens,
            share_prefixes=bool(planner.work.train.sharing),
            memory=planner.memory,
            footprint=planner.plan.footprint._asdict(),
            versions={"python": platform.python_version(), **packages},
        )


class RunIdentity(BaseModel):
    """The recipe, model and data of a run, which must be the same when it is resumed."""

    recipe: dict[str, Any]  # as in its recipe.yaml
    pins: dict[str, str | bool | int | float]  # see `pins.pinnable`
    fingerprints: dict[str, str]
    revisions: dict[str, str]
    data_hashes: dict[str, str]


class Sample(BaseModel):
    """A validation prompt, with the model's answers before and after training."""

    prompt: str
    expected: str
    before: str | None  # None without a baseline
    after: str


class WorstRow(BaseModel):
    """One of the validation rows on which the trained model does worst."""

    place: str
    prompt: str
    expected: str
    answer: str | None  # None if it was not asked
    metric: str
    value: float


class FinalScores(BaseModel):
    """What is measured once the training is over."""

    validation: Scores = {}
    baseline: Scores = {}
    differences: dict[str, Difference] = {}  # from the baseline
    test: Scores = {}
    worst: list[WorstRow] = []
    classes: dict[str, dict[str, float]] = {}
    confusions: list[dict[str, Any]] = []

    def as_fields(self) -> dict[str, Any]:
        """Return the fields of the summary, which holds no rows."""
        differences = {name: x._asdict() for name, x in self.differences.items()}
        fields = {"baseline": self.baseline, "differences": differences, "test": self.test}
        return {name: x for name, x in fields.items() if x}


class RunState(BaseModel):
    """All that a run saves besides its tensors."""

    id: str = Field(default_factory=lambda: uuid.uuid4().hex)  # for trackers
    identity: RunIdentity
    setup: LaunchSettings
    progress: TrainerState = Field(default_factory=TrainerState)
    loss_scale: tuple[float, int] | None = None  # with its streak
    peak_bytes: int = 0
    fallbacks: dict[str, str] = {}  # as `Backend.fallbacks`, in any of its attempts
    kernel_choices: dict[str, str] = {}  # as `Backend.kernel_choices`, which it resumes with
    warnings: list[str] = []  # of all its attempts
    # The rest comes once the training is over.
    final: FinalScores | None = None
    samples: list[Sample] = []
    exports: dict[str, dict[str, Any]] = {}
    written: dict[str, Inventory] = {}  # of RESULT, and of each type that was ever exported

    @classmethod
    def read(cls, path: Path) -> Self:
        require_format(content := read_json(path), FORMAT_VERSION, path)
        try:
            migrate(content)
            state = cls.model_validate(content)
            state._check_untyped_parts()
        except (AttributeError, LookupError, TypeError, ValueError):
            raise InputError("this is not the state of a run", path) from None
        return state

    def _check_untyped_parts(self) -> None:
        """Use each part whose type allows anything, so that a damaged one fails now."""
        from_document(document := self.identity.recipe)
        itemgetter("training", "device", "checkpoint_policy", "export")(document)
        Footprint(**self.setup.footprint)
        Precision.model_validate({"compute": self.setup.precision})
        sum(fields.get("kl", 0) for fields in self.exports.values())
        self.summary("", {})

    def write(self, path: Path) -> None:
        write_json(path, {"format_version": FORMAT_VERSION, **self.model_dump()})

    def metrics(self) -> dict[str, Any]:
        """Return the metrics measured so far. Validation scores are those of the kept weights."""
        progress = self.progress
        evaluation, final = progress.best or progress.evaluation, self.final or FinalScores()
        return {
            "steps": progress.step,
            "skipped_steps": progress.step - progress.updates,
            "loss": progress.loss,
            **(evaluation.scores if evaluation else progress.scores),
            **final.validation,
            "tokens_per_second": progress.tokens_per_second,
            "computed_tokens_per_second": progress.computed_tokens / (progress.seconds or 1),
            "peak_bytes": self.peak_bytes,
            "planned_bytes": sum(self.setup.footprint.values()),
        }

    def gates(
        self, recipe: Recipe, staged: Mapping[str, dict[str, Any]], others: Mapping[str, Scores]
    ) -> dict[str, Gate]:
        """Return the gates on the result, and those on each export that is written or `staged`.

        `others` has the metrics of the models that gates compare with.
        """
        exports, gates = {**self.exports, **staged}, {}
        scores = {"": self.metrics()} | {kind: x.get("metrics", {}) for kind, x in exports.items()}
        others = {**others, BASELINE: self.final.baseline if self.final else {}}
        for name, bounds in recipe.gates.items():
            export, metric = split_gate(name)
            if export in scores:
                gates[name] = bounds.gate(metric, scores[export].get(metric, math.nan), others)
        limited = (x for x in recipe.export if x.max_kl is not None and x.type in exports)
        return gates | {f"{x.type}.kl": Gate(exports[x.type]["kl"], max=x.max_kl) for x in limited}

    def summary(self, status: str, gates: dict[str, Gate]) -> dict[str, Any]:
        best = self.progress.best
        launch = {"device", "hardware", "self_check", "ranks", "precision", "policy"}
        return {
            "status": status,
            "task": self.identity.recipe["task"]["name"],
            **self.metrics(),
            **({"best_step": best.step} if best else {}),
            **(self.final.as_fields() if self.final else {}),
            "settings": self._main_settings(),
            "warnings": self.warnings,
            **self.setup.model_dump(include=launch, exclude_none=True),
            "fallbacks": self.fallbacks,
            "gates": as_fields(gates),
            "exports": self.exports,
            "versions": self.setup.versions,
            **self.identity.model_dump(include={"revisions", "data_hashes"}),
        }

    def _main_settings(self) -> dict[str, Any]:
        """Return some keys of the recipe. A summary may be published, so it has no path."""
        keys = flattened(self.identity.recipe)
        model = keys["model.path"]
        name = model if model in self.identity.revisions else Path(model).name
        return {"model": name} | {key: keys[key] for key in MAIN_SETTINGS if key in keys}
