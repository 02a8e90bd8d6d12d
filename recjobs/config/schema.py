"""The schema of the job settings. Attribute docstrings are the settings reference."""

from collections.abc import Callable
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import Field, PositiveInt, ValidationError, create_model, field_validator

from recjobs.config import loader
from recjobs.models import MODELS, Model
from recjobs.options import Duration, Options, SparkOptions

SOURCE_KEYS = ("events", "items", "users", "rules.blocked", "rules.users")
SERVING_KEYS = ("top_n", "objective", "rules.", "gate.", "deletion_vectors", "archive")
"""Prefixes of the keys that may change between training a model and publishing it."""

PURCHASE_WEIGHT = 4.0
_TYPE_WEIGHTS = dict.fromkeys(("purchase", "buy", "order", "transaction"), PURCHASE_WEIGHT)
_TYPE_WEIGHTS |= dict.fromkeys(("cart", "add_to_cart", "addtocart", "wishlist", "like"), 2.0) | {"dislike": -1.0}


def _parse_names(names: Any) -> Any:
    """Accept `a,b` and `[a, b]`, which is what remains of a TOML array after a shell has removed its quotes."""
    if not isinstance(names, str):
        return names
    return [name.strip(" \"'") for name in names.strip("[]").split(",") if name.strip()]


class ColumnOptions(Options):
    user: str = "user_id"
    """The user id column, of any integer or string type. A row without a user id is an anonymous event."""
    item: str = "item_id"
    """The item id column, of any integer or string type. Any column may be nested, as in `"lines.sku"`, or an array."""
    time: str = "timestamp"
    """The time column: a timestamp, date, ISO 8601 string or Unix time (s, ms, µs or ns). `""` if there is none."""
    rating: str | None = None
    """The rating column, which the RBM can predict. A low value on a rating scale is a dislike; NaN rejects the row."""
    type: str | None = None
    """The event type column, whose values `signals.types` maps to weights."""
    order: str | None = None
    """A column that orders events with equal times. By default a hash orders them."""
    basket: str | None = None
    """The order id, which groups a user's purchases into baskets for `bought_together`."""
    quantity: str | None = None
    """The number of units, negative for a return. Returns are netted, so only a full return is a dislike."""
    value: str | None = None
    """The revenue of the line. It adds revenue metrics, and `objective` can rank by it."""

    @property
    def has_weights(self) -> bool:
        """Whether an event's weight can differ from 1."""
        return bool(self.type or self.rating or self.quantity)


class AttributeOptions(Options):
    items: list[str] | None = None
    """The columns of `items` to use as features. By default all. An array of floats is an embedding."""
    users: list[str] | None = None
    """The columns of `users` to use as features. By default all string, numeric, boolean and array columns."""
    text: list[str] | None = None
    """The text columns of `items`, the title first. By default they are detected, and `[]` reads no text."""
    encoder: str | None = None
    """The name or directory of a sentence-transformers model that also embeds the text. It needs `recjobs[text]`."""

    @field_validator("text", mode="before")
    @classmethod
    def _parse_columns(cls, names: Any) -> Any:
        return _parse_names(names)


class SignalOptions(Options):
    types: dict[str, Annotated[float, Field(ge=-1, le=100)]] = Field(_TYPE_WEIGHTS)
    """The weight of each `columns.type`: 0 only marks the item seen, below 0 is negative. Unlisted: 1; a return -1."""
    liked_from: float | None = None
    """The minimum positive rating; a lower one is a dislike. By default the midpoint of a scale of up to 10."""


class RuleOptions(Options):
    eligible: str | None = None
    """A SQL condition on `items`. Only items that satisfy it are recommended."""
    max_per: dict[str, PositiveInt] = Field({})
    """The maximum number of items in a list that share a value of an `items` column, as in `{brand = 2}`."""
    match: dict[str, str] = Field({})
    """Maps an `items` column to the `users` column whose value it must contain, as in `{markets = "country"}`."""
    blocked: str | None = None
    """A table of user-item pairs that are never recommended."""
    boost: dict[str, Annotated[float, Field(ge=0.1, le=10)]] | str = Field({})
    """The divisor of an item's rank: a SQL expression on `items`, or by condition, as in `{"margin > 0.3" = 2}`."""
    pinned: list[str] = Field([])
    """The ids of items that rank first in every list where the other rules allow them."""
    new_item_share: float = Field(0, ge=0, le=1)
    """The share of each list that is reserved for the items without events that suit its user best."""
    diversity: float = Field(0, ge=0, le=1)
    """The weight, against its rank, of an item's dissimilarity to the items above it. 0.3 separates near-duplicates."""
    seen_for: Duration | Literal["forever", "never"] = "forever"
    """How long an event excludes its item from the user's list."""
    seen_for_type: dict[str, Duration | Literal["forever", "never"]] = Field({})
    """Overrides `rules.seen_for` for values of `columns.type`, as in `{view = "never", cart = "7d"}`."""
    repeat_after: dict[str, Duration] = Field({})
    """Maps a SQL condition on `items` to a limit on `rules.seen_for`, as in `{"aisle = 'coffee'" = "14d"}`."""
    active_within: Duration | None = None
    """Only users with an event within this duration of the latest event get a list."""
    users: str | None = None
    """A table of user ids. Only these users get a list."""

    @field_validator("boost", mode="wrap")
    @classmethod
    def _validate_boost(cls, boost: Any, validate: Callable[[Any], Any]) -> Any:
        try:
            return validate(boost)
        except ValidationError:
            raise ValueError("expected a SQL expression, or conditions with factors from 0.1 to 10") from None

    def list_source_keys(self) -> list[str]:
        return ["rules.blocked", "rules.users", *(["users"] if self.match else [])]

    @property
    def allows_repeats(self) -> bool:
        """Whether a seen item may be recommended again."""
        return self.seen_for != "forever" or bool(self.seen_for_type or self.repeat_after)


class PopularOptions(Options):
    by: list[str] = Field([], max_length=8)
    """The columns of the events or of `users` whose values are the segments of `popular_by_segment`."""

    @field_validator("by", mode="before")
    @classmethod
    def _parse_columns(cls, names: Any) -> Any:
        return _parse_names(names)

    def list_source_keys(self) -> list[str]:
        return ["users"] if self.by else []


class GateOptions(Options):
    max_loss: float = Field(0.25, ge=0, le=1)
    """The maximum fraction by which the source's event, user or item count may drop between two publications."""


class HistoryOptions(Options):
    max_events: int = Field(1000, ge=2, le=100_000)
    """The number of latest events kept in each user's history. The set of seen items is always complete."""
    users_per_item: int = Field(1000, ge=1, le=1_000_000)
    """The maximum number of users sampled per item in `item_users`."""


class EvaluationOptions(Options):
    split: Literal["time", "leave_one_out", "random"] = "time"
    """The holdout method. `random` is for ratings. A log that cannot be split by time uses `leave_one_out`."""
    window: Duration | None = None
    """The length of the validation window and of the test window. By default derived from the log's time scale."""
    k: list[Annotated[int, Field(ge=1, le=100_000)]] = Field([10], min_length=1)
    """The cutoffs at which metrics are computed. Validation and coverage use the first."""

    @field_validator("k", mode="before")
    @classmethod
    def _wrap_scalar(cls, k: Any) -> Any:
        return k if isinstance(k, list | tuple) else [k]


class TrainingOptions(Options):
    time_budget: Duration | None = None
    """Per model: by default 30 minutes, or 5 in a blend on a CPU. A fit that reaches it is not reproducible."""
    max_steps: PositiveInt | None = None
    """The step limit of the search for the best step. Unlike `training.time_budget`, it is reproducible."""
    patience: PositiveInt = 3
    """Early stopping: the number of validation checks without improvement after which training stops."""
    favor_recent: bool = True
    """Sample recent events as examples more often: the probability halves for every four holdout windows of age."""
    mixed_precision: bool = True
    """Use bfloat16 where the hardware supports it."""
    batch_scale: int | None = Field(None, ge=1, le=1024)
    """Multiplies each neural model's batch size. By default 1, and on a GPU up to 16, by the size of the log."""
    workers: int = Field(1, ge=1, le=256)
    """The number of Spark tasks that train each neural model. The cluster needs that many concurrent task slots."""
    checkpoint_every: Duration = "2m"
    """The checkpoint interval, which bounds the training time lost to an executor failure or a restart."""
    reader: Literal["arrow", "petastorm"] = "arrow"
    """The library that reads the training shards. `petastorm` requires an older environment."""


class BlendOptions(Options):
    candidates: int = Field(50, ge=1, le=1000)
    """The number of candidates that each model retrieves per user; at least `top_n` are retrieved."""
    trees: int = Field(80, ge=0, le=2000)
    """The number of gradient-boosted trees added to the ranker's linear model."""


class BaseJobSettings(Options):
    events: str = Field(min_length=1)
    """The event log: the name of a table or a view, or the path of a Delta table or of Parquet files."""
    output: str = Field(min_length=1)
    """The schema or directory for the output tables."""
    where: str | None = None
    """A SQL filter on events."""
    as_of: datetime | None = None
    """Use only events before this time (UTC unless it has an offset)."""
    lookback: Duration | None = None
    """Use only events within this duration of the latest event, such as `"180d"`."""
    items: str | None = None
    """A table of item attributes, keyed by `columns.item` or `item_id`."""
    users: str | None = None
    """A table of user attributes, keyed by `columns.user` or `user_id`. Its users get a list even with no events."""
    top_n: PositiveInt = Field(20, le=10_000)
    """The length of each list."""
    models: list[str] = Field(["mind", "sasrec", "als", "item_knn", "ease", "covisitation", "trending"], min_length=1)
    """The models to train. Several are blended; a single model's ranking is used directly."""
    objective: Literal["engagement", "value"] = "engagement"
    """`value` ranks items by expected revenue instead of by probability. It requires `columns.value`."""
    seed: int = Field(0, ge=0, lt=2**63)
    """The random seed for training."""
    work_dir: str | None = None
    """The directory for shards and models. By default `_recjobs` in the output directory."""
    deletion_vectors: bool = False
    """A refresh marks old rows as deleted instead of rewriting the tables. Some warehouses cannot read the result."""
    archive: Duration | None = None
    """Keep each run's lists in the table `archive` for this duration, such as `"30d"`."""
    columns: ColumnOptions = ColumnOptions()
    attributes: AttributeOptions = AttributeOptions()
    signals: SignalOptions = SignalOptions()
    rules: RuleOptions = RuleOptions()
    popular: PopularOptions = PopularOptions()
    gate: GateOptions = GateOptions()
    history: HistoryOptions = HistoryOptions()
    evaluation: EvaluationOptions = EvaluationOptions()
    training: TrainingOptions = TrainingOptions()
    blend: BlendOptions = BlendOptions()
    spark: SparkOptions = SparkOptions()

    @field_validator("models", mode="before")
    @classmethod
    def _parse_models(cls, models: Any) -> Any:
        return _parse_names(models)

    @field_validator("models")
    @classmethod
    def _validate_models(cls, models: list[str]) -> list[str]:
        if unknown := [name for name in models if name not in MODELS]:
            raise ValueError(f"unknown model {unknown[0]}; choose from {', '.join(MODELS)}")
        return list(dict.fromkeys(models))

    @field_validator("as_of")
    @classmethod
    def _default_to_utc(cls, time: datetime | None) -> datetime | None:
        return time and time.replace(tzinfo=time.tzinfo or UTC)

    def get_options(self, model: str) -> Any:
        """Return the settings section of `model`."""
        return getattr(self, model)

    def get_model_class(self, model: str) -> type[Model]:
        return MODELS[model].get_variant(self.get_options(model))

    def get_source_tables(self) -> dict[str, str]:
        """Return the locations of the tables that a run reads, by settings key."""
        values = self.flatten()
        return {key: values[key] for key in SOURCE_KEYS if values[key]}

    def list_source_keys(self) -> list[str]:
        sections = (value for _, value in self if isinstance(value, Options))
        return list(dict.fromkeys(key for section in sections for key in section.list_source_keys()))

    def flatten(self) -> dict[str, Any]:
        """Return the settings that affect the recommendations, by dotted key."""
        return dict(loader.flatten_settings(self.model_dump(mode="json", exclude={"spark", "output", "work_dir"})))


if TYPE_CHECKING:
    JobSettings = BaseJobSettings
else:
    _MODEL_SECTIONS = {name: (model.Options, model.Options()) for name, model in MODELS.items()}
    JobSettings = create_model("JobSettings", __base__=BaseJobSettings, __module__=__name__, **_MODEL_SECTIONS)
