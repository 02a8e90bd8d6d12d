"""The input and the output of training one model."""

from dataclasses import dataclass

from pydantic import BaseModel

from recjobs.config.schema import TrainingOptions
from recjobs.data.dataset import Dataset, Fold
from recjobs.options import Options


@dataclass(frozen=True)
class TrainingSpec:
    name: str
    options: Options
    dataset: Dataset
    training: TrainingOptions
    seed: int
    k: int
    """The cutoff of the validation NDCG."""
    last_fold: Fold = Fold.TEST
    """The last fold to train on: TEST for a model that may be published."""
    retrievers: tuple[str, ...] = ()
    """For a blend's ranker, the models that generate its candidates. For a table's model, those with vectors."""
    is_blend_member: bool = False
    warm_start: Dataset | None = None
    """The dataset of the run whose weights initialize the model, which is then trained on the last fold only."""
    has_new_events: bool = True
    """False if the events are those of `warm_start`. Its weights are then copied without training."""

    @property
    def result_path(self) -> str:
        return f"{self.dataset.training_directory}/{self.name}.json"


class RetrieverContribution(BaseModel):
    gain: float
    """The fraction of the blend's NDCG that is lost without this retriever."""
    used: bool = True
    milliseconds: float = 0
    """Scoring time per user."""

    def describe(self, name: str) -> str:
        effect = f"adds {self.gain:.1%} NDCG" if self.used else "adds nothing and is skipped"
        return f"{name} {effect} ({self.milliseconds:.2f} ms per user)"


class ValidationCheck(BaseModel):
    step: int
    loss: float
    score: float | None
    """The validation NDCG, or the negated RMSE for a rating model."""
    seconds: float


class TrainingResult(BaseModel, extra="forbid"):
    curve: list[ValidationCheck] = []
    steps: int = 0
    examples: int = 0
    stopped_by: str | None = None
    choice: str | None = None
    choice_scores: list[float] = []
    """The score of each of `Model.list_choices`, summed over the folds that selected `choice`."""
    validation_ndcg: float | None = None
    seconds: float = 0
    usable: bool = True
    """False for a gradient model that had no training examples."""
    resumed_at: int | None = None
    """The step of the checkpoint from which training last resumed."""
    workers: list[str] = []
    """The host and device of each worker."""
    retrievers: dict[str, RetrieverContribution] = {}

    def describe(self) -> str:
        stop_reason = f", stopped by {self.stopped_by}" if self.stopped_by else ""
        duration = f"{self.steps:,} steps in {self.seconds:.0f} s{stop_reason}" if self.steps else ""
        contributions = [contribution.describe(name) for name, contribution in self.retrievers.items()]
        return "; ".join(filter(None, [duration, self.choice, *contributions]))


class ModelsManifest(BaseModel, frozen=True):
    """The result of the training stage."""

    published_model: str
    """The model whose lists are published, or `blend`."""
    results: dict[str, TrainingResult]
    use_cases: dict[str, TrainingResult] = {}
    """The results of the tables that have a model of their own."""
    seconds: float = 0
