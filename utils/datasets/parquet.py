"""Stream the records of Parquet files, using the column types that Hugging Face's `datasets` stores in them."""

import contextlib
import json
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from veribench.core.common.errors import UsageError
from veribench.core.common.formatting import abbreviated_list
from veribench.core.schema.quality import DataKind
from veribench.utils.datasets.rows import DataTable, TableRecord

PARQUET_EXTENSIONS = (".parquet", ".pq")
MEDIA: dict[str, DataKind] = {"Image": "images", "Audio": "audio"}
NO_LABEL = -1  # marks a withheld label, as in a test split
BATCH_BYTES = 1 << 22
MAX_BATCH_ROWS = 1000


def parquet_table(path: Path, shards: Sequence[Path]) -> DataTable:
    """Open `shards` as one table, which messages call `path`. Raise UsageError if their columns differ."""
    with _open_file(shards[0]) as file:
        names, features = file.schema_arrow.names, _features(file)
    class_names = _class_names(features)
    for shard in shards[1:]:
        with _open_file(shard) as file:
            if sorted(file.schema_arrow.names) != sorted(names) or _class_names(_features(file)) != class_names:
                raise UsageError(
                    f"{shards[0]} and {shard} differ in their columns or class names, so they are not shards of one "
                    "table. Name one file, or several by a pattern such as 'test-*.parquet'."
                )

    def records() -> Iterator[TableRecord]:
        for shard in shards:
            yield from _records(shard, class_names, f" of {shard.name}" if shard != path else "")

    media = {name: MEDIA[kind] for name, feature in features.items() if (kind := str(feature.get("_type"))) in MEDIA}
    return DataTable(path, records, class_names, media)


@contextlib.contextmanager
def _open_file(path: Path) -> Iterator[Any]:
    """Open a Parquet file. Raise UsageError if it is damaged or pyarrow is missing."""
    try:
        import pyarrow.parquet
    except ImportError as error:
        raise UsageError(f"reading {path} needs pyarrow. Run `pip install pyarrow`.") from error
    try:
        with pyarrow.parquet.ParquetFile(path, buffer_size=BATCH_BYTES, pre_buffer=False) as file:
            yield file
    except (pyarrow.ArrowException, OSError, UnicodeDecodeError, json.JSONDecodeError) as error:
        raise UsageError(f"{path} is not a whole Parquet file ({error}).") from error


def _features(file: Any) -> dict[str, dict[str, Any]]:
    """Return Hugging Face's description of each column that has one."""
    metadata = json.loads((file.schema_arrow.metadata or {}).get(b"huggingface", "{}"))
    features = metadata.get("info", {}).get("features") or {}
    columns = file.schema_arrow.names
    return {name: feature for name, feature in features.items() if isinstance(feature, dict) and name in columns}


def _class_names(features: dict[str, dict[str, Any]]) -> dict[str, list[str]]:
    """Return the list of class names for each ClassLabel column."""
    return {
        name: [str(class_name).strip() for class_name in feature["names"]]
        for name, feature in features.items()
        if feature.get("_type") == "ClassLabel" and feature.get("names")
    }


def _records(shard: Path, class_names: dict[str, list[str]], place_suffix: str) -> Iterator[TableRecord]:
    """Yield a shard's records, with class indices replaced by their names. `place_suffix` names it in messages."""
    with _open_file(shard) as file:
        batch_rows = BATCH_BYTES * file.metadata.num_rows // shard.stat().st_size
        batches = (
            batch
            for group in range(file.num_row_groups)
            for batch in file.iter_batches(min(max(1, batch_rows), MAX_BATCH_ROWS), [group], use_threads=False)
        )
        for number, values in enumerate((row for batch in batches for row in batch.to_pylist()), 1):
            for column, names in class_names.items():
                index = values[column]
                if isinstance(index, int | float) and not math.isnan(index):
                    if index != NO_LABEL and index not in range(len(names)):
                        raise UsageError(
                            f"the {column} in row {number} of {shard} is {index}, and the file names only "
                            f"{len(names)} classes: {abbreviated_list(names)}."
                        )
                    values[column] = None if index == NO_LABEL else names[int(index)]
            yield TableRecord(f"row {number}{place_suffix}", values, shard)
