"""Streams the records of Parquet files, with what Hugging Face's `datasets` says about their columns."""

import contextlib
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from veribench.core.common.errors import UsageError
from veribench.core.common.formatting import some_of
from veribench.core.schema.quality import DataKind
from veribench.utils.datasets.rows import Record, Table

PARQUET_ENDINGS = (".parquet", ".pq")
MEDIA: dict[str, DataKind] = {"Image": "images", "Audio": "audio"}
NO_LABEL = -1  # in a test split, whose labels are withheld
BYTES_AT_ONCE = 1 << 22
MOST_ROWS_AT_ONCE = 1000


def parquet_table(path: Path, shards: Sequence[Path]) -> Table:
    """Open `shards` as one table, which messages call `path`."""
    with _opened(shards[0]) as file:
        names, features = file.schema_arrow.names, _features(file)
    orders = _class_names(features)
    for shard in shards[1:]:
        with _opened(shard) as file:
            if sorted(file.schema_arrow.names) != sorted(names) or _class_names(_features(file)) != orders:
                raise UsageError(
                    f"{shards[0]} and {shard} differ in their columns or class names, so they are no shards of one "
                    "table. Name one file, or several by a pattern such as 'test-*.parquet'."
                )

    def records() -> Iterator[Record]:
        for shard in shards:
            yield from _records(shard, orders, f" of {shard.name}" if shard != path else "")

    media = {name: MEDIA[kind] for name, feature in features.items() if (kind := str(feature.get("_type"))) in MEDIA}
    return Table(path, records, orders, media)


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        import pyarrow.parquet
    except ImportError as error:
        raise UsageError(f"reading {path} needs pyarrow. Run `pip install pyarrow`.") from error
    try:
        with pyarrow.parquet.ParquetFile(path, buffer_size=BYTES_AT_ONCE, pre_buffer=False) as file:
            yield file
    except (pyarrow.ArrowException, OSError, UnicodeDecodeError, json.JSONDecodeError) as error:
        raise UsageError(f"{path} is not a whole Parquet file ({error}).") from error


def _features(file: Any) -> dict[str, dict[str, Any]]:
    described = json.loads((file.schema_arrow.metadata or {}).get(b"huggingface", "{}"))
    features = described.get("info", {}).get("features") or {}
    return {name: each for name, each in features.items() if isinstance(each, dict) and name in file.schema_arrow.names}


def _class_names(features: dict[str, dict[str, Any]]) -> dict[str, list[str]]:
    return {
        name: [str(each).strip() for each in feature["names"]]
        for name, feature in features.items()
        if feature.get("_type") == "ClassLabel" and feature.get("names")
    }


def _records(shard: Path, orders: dict[str, list[str]], of_shard: str) -> Iterator[Record]:
    with _opened(shard) as file:
        rows_at_once = BYTES_AT_ONCE * file.metadata.num_rows // shard.stat().st_size
        batches = (
            batch
            for group in range(file.num_row_groups)
            for batch in file.iter_batches(min(max(1, rows_at_once), MOST_ROWS_AT_ONCE), [group], use_threads=False)
        )
        for number, values in enumerate((each for batch in batches for each in batch.to_pylist()), 1):
            for column, names in orders.items():
                if isinstance(index := values[column], int | float) and index == index:
                    if index != NO_LABEL and index not in range(len(names)):
                        raise UsageError(
                            f"the {column} in row {number} of {shard} is {index}, and the file names only "
                            f"{len(names)} classes: {some_of(names)}."
                        )
                    values[column] = None if index == NO_LABEL else names[int(index)]
            yield Record(f"row {number}{of_shard}", values, shard)
