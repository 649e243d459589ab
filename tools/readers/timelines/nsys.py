"""Nsight Systems' SQLite exports. A table is there only if the capture had something for it."""

import re
import sqlite3
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import lru_cache
from pathlib import Path

import numpy as np

from stoker.tools.errors import StokerError
from stoker.tools.readers.content import BLOCK_BYTES, check_size, is_gzipped, unpacked
from stoker.tools.readers.timelines import roles
from stoker.tools.readers.timelines.kineto import rank_in_name
from stoker.tools.readers.timelines.roles import Role
from stoker.tools.readers.timelines.spans import Process, SpanTable

# A global ID keeps the thread in its lowest 24 bits, and the process in the next 24.
_ID_BITS = 24
_ID_MASK = 2**_ID_BITS - 1
_BATCH_ROWS = 20_000
_LIST_TABLES = "SELECT name FROM sqlite_master WHERE type = 'table'"
# What emit_nvtx() adds to an operator's name, and CUPTI to a call's.
_SUFFIX = re.compile(r", (seq|op_id|sizes) = .*|_v\d{4,5}$", re.DOTALL)
# NVTX ranges are named by the job, so only plain names are trusted.
_RANGE_NAMES = {
    Role.STEP: r"(train(ing)?_?)?(step|iter|iteration|batch)_?\d*",
    Role.LOADER: r"data(_?load(er|ing)?)?|(load|get|next|fetch)_?(batch|data)",
    Role.BACKWARD: r"backward(_pass)?",
    Role.OPTIMIZER: r"optimizer(_step)?|opt(im)?_step",
}


def _range_role(name: str) -> Role:
    plain = re.sub(r"[\W_]+", "_", name.lower()).strip("_")
    named = (role for role, form in _RANGE_NAMES.items() if re.fullmatch(form, plain))
    return next(named, None) or roles.host_role(name)


def _text(column: str) -> str:
    return f"(SELECT value FROM StringIds WHERE id = {column})"


_COPY_NAME = """'Memcpy ' || CASE copyKind WHEN 1 THEN 'HtoD' WHEN 2 THEN 'DtoH' WHEN 8 THEN 'DtoD'
    WHEN 10 THEN 'PtoP' ELSE 'other' END || CASE WHEN 0 IN (srcKind, dstKind) THEN ' (Pageable)'
    WHEN 1 IN (srcKind, dstKind) THEN ' (Pinned)' ELSE '' END"""
_DEVICE = f"globalPid >> {_ID_BITS}, deviceId"
_THREAD = f"globalTid >> {_ID_BITS}, globalTid & {_ID_MASK}"
# Columns for the process, track, name and bytes; and the role that a name has there.
_TABLES: dict[str, tuple[str, Callable[[str], Role]]] = {
    "CUPTI_ACTIVITY_KIND_KERNEL": (f"{_DEVICE}, {_text('shortName')}, 0", roles.kernel_role),
    "CUPTI_ACTIVITY_KIND_GRAPH_TRACE": (f"{_DEVICE}, 'CUDA graph', 0", roles.kernel_role),
    "CUPTI_ACTIVITY_KIND_MEMCPY": (f"{_DEVICE}, {_COPY_NAME}, bytes", roles.copy_role),
    "CUPTI_ACTIVITY_KIND_MEMSET": (f"{_DEVICE}, 'Memset', 0", lambda _: Role.MEMSET),
    "CUPTI_ACTIVITY_KIND_RUNTIME": (f"{_THREAD}, {_text('nameId')}, 0", roles.call_role),
    "NVTX_EVENTS": (f"{_THREAD}, coalesce(text, {_text('textId')}), 0", _range_role),
}


def read_processes(path: Path, name: str, tick: Callable[[], None]) -> list[Process]:
    """Returns the processes that ran kernels, from a SQLite export."""
    try:
        with _database(path, name) as database:
            present = {row[0] for row in database.execute(_LIST_TABLES)}
            tables: dict[int, SpanTable] = defaultdict(SpanTable)
            for table in sorted(present & _TABLES.keys()):
                _read_table(database, table, tables, tick)
            query = "SELECT id, name FROM TARGET_INFO_GPU"
            names = dict(database.execute(query)) if "TARGET_INFO_GPU" in present else {}
    except (sqlite3.Error, TypeError, ValueError) as error:
        raise StokerError(
            f"{name} is cut off, damaged or not an export that Stoker knows ({error}). "
            "Export it again with `nsys export --type sqlite`."
        ) from error
    # CUDA may number devices otherwise than that table does, so only one shared name is safe.
    models = {str(model) for model in names.values()}
    device_names = dict.fromkeys(range(len(names)), min(models)) if len(models) == 1 else {}
    processes = [
        Process(source=name, spans=table.finish(), pid=pid & _ID_MASK, device_names=device_names)
        for pid, table in tables.items()
    ]
    processes = [process for process in processes if len(process.spans.of(*roles.KERNELS))]
    if not processes:
        raise StokerError(f"{name} holds no CUDA kernels. Record with `nsys profile -t cuda,nvtx`.")
    if len(processes) == 1:
        return [replace(processes[0], rank=rank_in_name(name))]
    processes.sort(key=lambda process: (process.spans.of(*roles.KERNELS).tracks(), process.pid))
    gap = f"{name} names no ranks, so its processes are numbered in the order of their GPUs."
    return [replace(process, rank=rank, gaps=[gap]) for rank, process in enumerate(processes)]


@contextmanager
def _database(path: Path, name: str) -> Iterator[sqlite3.Connection]:
    with unpacked(path, name) as file, tempfile.NamedTemporaryFile(prefix="stoker-") as copy:
        if is_gzipped(path):
            while block := file.read(BLOCK_BYTES):
                check_size(file.tell(), name)
                copy.write(block)
            copy.flush()
            path = Path(copy.name)
        # Immutable: SQLite then writes no journal or lock beside the user's file.
        address = f"{path.absolute().as_uri()}?mode=ro&immutable=1"
        with closing(sqlite3.connect(address, uri=True)) as database:
            database.text_factory = lambda text: text.decode(errors="replace")
            yield database


def _read_table(
    database: sqlite3.Connection, table: str, tables: dict[int, SpanTable], tick: Callable[[], None]
) -> None:
    columns, role_of = _TABLES[table]

    @lru_cache(maxsize=100_000)
    def number(process: int, track: int, name: str) -> int:
        return tables[process].number(role_of(name), name, int(track))

    cursor = database.execute(f'SELECT {columns}, start, "end" FROM {table} WHERE "end" >= start')
    while batch := cursor.fetchmany(_BATCH_ROWS):
        tick()
        rows = [
            (process, number(process, track or 0, _SUFFIX.sub("", name or "")), size, start, end)
            for process, track, name, size, start, end in batch
            if process is not None
        ]
        processes, labels, sizes, starts, ends = np.array(rows, np.int64).reshape(-1, 5).T
        for process in set(processes.tolist()):
            own = processes == process
            tables[process].add(labels[own].astype(np.int32), starts[own], ends[own], sizes[own])
