"""Finds the text and embedding columns of the `items` table, and selects them."""

from pydantic import BaseModel
from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F
from pyspark.sql import types as T

from recjobs.config.schema import JobSettings
from recjobs.data.content import TEXT_COLUMN
from recjobs.errors import InputError
from recjobs.sources import attributes, columns

MAX_TEXT_LENGTH = 1000  # characters, of all text columns together
MIN_PHRASE_FRACTION, MAX_TITLE_LENGTH = 0.1, 150
MIN_EMBEDDING_WIDTH, MAX_EMBEDDING_WIDTH = 4, 16_384
_TEXT_NAMES = ("title", "name", "description")
_PHRASE = r"[\p{L}\p{M}]{2},? \p{L}[\p{L}\p{M}]|[\p{IsHan}\p{IsHiragana}\p{IsKatakana}\p{IsHangul}\p{IsThai}]{3}"


class ContentColumns(BaseModel, frozen=True):
    """A run detects them once, so that its refreshes read the same ones."""

    texts: list[str] = []
    """In the order in which they are joined: the first words weigh most."""
    embeddings: dict[str, int] = {}
    """The length of each column's vectors, apart from a few malformed ones."""

    def is_in(self, items: DataFrame) -> bool:
        return all(columns.lookup_field(items, name) for name in (*self.texts, *self.embeddings))


def detect_content(items: DataFrame | None, settings: JobSettings) -> ContentColumns:
    """A string column is text if it has phrases, or a name such as `title`. Titles precede descriptions."""
    if items is None:
        return ContentColumns()
    options, key_path = settings.attributes, attributes.find_key_path(items, "item", settings)
    names = options.items
    if names is None:
        names = [field.name for field in items.schema if (field.name,) != key_path]
    fields = {name: columns.require_column(items, name, "attributes.items", "items") for name in names}
    strings = {name: column for name, (column, kind) in fields.items() if isinstance(kind, T.StringType)}
    vectors = {name: column for name, (column, kind) in fields.items() if attributes.is_embedding(kind)}
    sizes = {name: F.nullif(F.array_size(column), F.lit(0)) for name, column in vectors.items()}
    aggregates = {name: F.percentile_approx(size, [0.05, 0.95]) for name, size in sizes.items()}
    for name, column in strings.items() if options.text is None else ():
        phrase_fraction = F.avg(F.nullif(column, F.lit("")).substr(1, MAX_TITLE_LENGTH).rlike(_PHRASE).cast("int"))
        aggregates[name] = F.struct(phrase_fraction, F.avg(F.length(column)), F.approx_count_distinct(column))
    results = dict(zip(aggregates, items.agg(*aggregates.values()).collect()[0], strict=True)) if aggregates else {}

    embeddings = {}
    for name in sizes:
        shortest, longest = results.pop(name) or (0, 0)
        min_width = MIN_EMBEDDING_WIDTH if options.items is None else 1
        if shortest == longest and min_width <= longest <= MAX_EMBEDDING_WIDTH:
            embeddings[name] = longest
        elif options.items is not None and longest:
            raise InputError(
                f"The embeddings in {name} have {shortest:,} to {longest:,} numbers. They must have one length, of at "
                f"most {MAX_EMBEDDING_WIDTH:,}. Correct the items table, or remove {name} from attributes.items."
            )
    order = {
        name: (length > MAX_TITLE_LENGTH, -distinct_count)
        for name, (phrase_fraction, length, distinct_count) in results.items()
        if length and (phrase_fraction >= MIN_PHRASE_FRACTION or name.lower().endswith(_TEXT_NAMES))
    }
    content = ContentColumns(texts=options.text or sorted(order, key=order.__getitem__), embeddings=embeddings)
    if options.encoder and not content.texts:
        raise InputError("attributes.encoder is set, and the items table has no text. Name it with attributes.text.")
    return content


def select_content(items: DataFrame, content: ContentColumns, events: DataFrame, settings: JobSettings) -> DataFrame:
    """Return one row per `item_id`, with its `text` and its `embeddings`, one array per column.

    Of an id's several rows, the greatest text and embeddings are taken.
    """
    text = F.substring(F.concat_ws(" ", *(_parse_text(items, name) for name in content.texts)), 1, MAX_TEXT_LENGTH)
    vectors = [columns.require_column(items, name, "attributes.items", "items")[0] for name in content.embeddings]
    rows = items.select(
        attributes.parse_key(items, "item", events, settings),
        F.nullif(F.trim(text), F.lit("")).alias(TEXT_COLUMN),
        *(column.try_cast("array<float>").alias(f"embedding_{index}") for index, column in enumerate(vectors)),
    )
    return rows.dropna(subset="item_id").groupBy("item_id").agg(*(F.max(name).alias(name) for name in rows.columns[1:]))


def _parse_text(items: DataFrame, name: str) -> Column:
    column, data_type = columns.require_column(items, name, "attributes.text", "items")
    if not isinstance(data_type.elementType if isinstance(data_type, T.ArrayType) else data_type, T.StringType):
        raise InputError(
            f"Column {name} has type {data_type.simpleString()}, and attributes.text takes strings or arrays of them. "
            "Remove it. Embeddings and other attributes belong in attributes.items."
        )
    return column
