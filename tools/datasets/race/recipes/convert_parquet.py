"""Converts a data set to Parquet, in Stoker's environment: python convert.py SOURCE TARGET"""

import io
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from stoker.tools.datasets.conversion import main
from stoker.tools.datasets.formats import NumberList

SUFFIX = ".parquet"
SHARDED = True
ROW_GROUP_BYTES = 2_000_000


def as_lists(values: list[bytes | None]) -> Any:
    """Returns a column of lists if the values were lists of one kind of number, else None."""
    if not all(value is None or isinstance(value, NumberList) for value in values):
        return None
    arrays = [np.load(io.BytesIO(value)) if value else None for value in values]
    kinds = {each.dtype for each in arrays if each is not None and each.size} or {np.dtype("int64")}
    if len(kinds) > 1:
        return None
    kind = kinds.pop()
    lists = [each if each is None else each.astype(kind) for each in arrays]
    return pa.array(lists, pa.list_(pa.from_numpy_dtype(kind)))


def write(samples: Iterable[dict[str, bytes]], path: Path) -> None:
    rows = list(samples)
    names = dict.fromkeys(name for row in rows for name in row)
    columns = {}
    for name in names:
        values, plain = [row.get(name) for row in rows], name.removesuffix(".npy")
        if plain not in names and (lists := as_lists(values)) is not None:
            columns[plain] = lists
        else:
            columns[name] = pa.array(values, pa.large_binary())
    table = pa.table(columns)
    pq.write_table(
        table,
        path,
        row_group_size=max(ROW_GROUP_BYTES * len(rows) // table.nbytes, 1),
        compression="none",
        use_dictionary=False,
        write_statistics=False,
    )


if __name__ == "__main__":
    main(write, SUFFIX, SHARDED)
