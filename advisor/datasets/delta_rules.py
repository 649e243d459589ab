"""Finds what slows a reader of a Delta Lake table, and writes deltalake scripts that mend it."""

import re
from collections.abc import Iterator

from rich.cells import cell_len, chop_cells

from stoker.advisor.datasets.file_rules import Training
from stoker.advisor.judging.causes import Cause
from stoker.advisor.judging.fixes import Need
from stoker.advisor.judging.judge import Diagnosis
from stoker.advisor.report.schema import Finding, PlanItem
from stoker.advisor.units import amount, counted, duration
from stoker.tools.datasets.delta.places import address_of
from stoker.tools.evidence.dataset import SMALL_FILE_BYTES, DatasetEvidence, DeltaTable

# delta-rs checkpoints this often by default, and Spark more often.
_USUAL_COMMITS = 100
_MANY_SURPLUS_FILES = 32
_MANY_PARTITIONS = 100
_SKEWED_FACTOR = 5
# Of two partitions, one is often a day that has only begun.
_SKEWED_FACTOR_OF_TWO = 15
_SKEWED_SHARE = 0.1
# The training split is meant to be the largest.
_TRAINING_SPLIT = re.compile(r"=train(ing)?(/|$)", re.IGNORECASE)
# A table that has changed within this time is taken to be changing still.
_ACTIVE_S = 7 * 86400

# delta-rs's own target. A smaller table gets smaller files, so that every reader has some.
_LARGEST_FILE_BYTES = 100 * 2**20
_SMALLEST_FILE_BYTES = 16 * 2**20
_FILES_FOR_EACH_READER = 4
# A terminal would wrap a longer path inside its quotes.
_PATH_CELLS = 60


def pinning(table: DeltaTable, has_findings: bool) -> Iterator[PlanItem]:
    """Yields the advice to pin a version. It ends the plan, as the fixes make new versions."""
    growth = table.growth
    is_active = growth and not growth.may_be_one_load and growth.idle_s < _ACTIVE_S
    if table.problem or table.version is None or not table.files:
        return
    if not (has_findings or is_active):
        return
    compacts = _compaction_helps(table) and not table.unwritable_features
    # Other writers may commit first, so the number that a compaction leaves is not known yet.
    version = None if compacts else table.version
    which = "the one that this prints" if compacts else f"`DeltaTable(path, version={version})`"
    yield PlanItem(
        action=f"{'After compacting, pin' if compacts else 'Pin'} one version in the job, so that "
        f"every rank and epoch reads the same rows: {which}.",
        code=_pin_script(table, version),
        risk="A vacuum may delete a pinned version's files, 7 days after they were replaced.",
        guides=["delta-lake"],
    )


def _compaction_helps(table: DeltaTable) -> bool:
    files = table.files
    return files is not None and files.surplus_count >= max(_MANY_SURPLUS_FILES, files.count / 2)


def small_files(evidence: DatasetEvidence, training: Training) -> Iterator[Diagnosis]:
    if not ((table := evidence.layout.delta) and (files := table.files)):
        return
    facts, remedies = [], []
    split = table.partitions
    if split and split.count >= _MANY_PARTITIONS and split.median_bytes < SMALL_FILE_BYTES:
        facts.append(
            f"The median of its {split.count:,} partitions holds {amount(split.median_bytes)}, "
            "and compaction never merges across partitions."
        )
        remedies.append(_copy(table, training))
    if _compaction_helps(table):
        facts.append(f"Compaction can leave up to {files.surplus_count:,} fewer.")
        remedies.append(
            _maintenance(
                table,
                "Compact the table, now and on a schedule",
                f"optimize.compact(target_size={_file_bytes(table, training.readers)})",
                "The rows stay the same, but their order may not. The old files take room until "
                "a vacuum.",
            )
        )
    if remedies:
        summary = (
            f"{files.small_count:,} of the table's {files.count:,} live files are under "
            f"{amount(SMALL_FILE_BYTES)} (median {amount(files.median_bytes)}): each costs an open "
            "and a footer, every epoch."
        )
        yield Diagnosis(Finding(cause=Cause.SMALL_FILES, summary=summary, evidence=facts), remedies)


def long_log(evidence: DatasetEvidence, training: Training) -> Iterator[Diagnosis]:
    table = evidence.layout.delta
    if not table or (commits := table.commits_since_checkpoint or 0) <= _USUAL_COMMITS:
        return
    since = f"the checkpoint at version {table.checkpoint_version}"
    if table.checkpoint_version is None:
        since = "the table was made: it has no checkpoint"
    facts = [f"Opening took {duration(table.open_s)}."] if table.open_s else []
    finding = Finding(
        cause=Cause.LONG_LOG,
        summary=f"Every open replays the {counted(commits, 'commit')} since {since}.",
        evidence=[*facts, "Each rank or worker that opens the table replays them again."],
    )
    remedy = _maintenance(
        table,
        "Write a checkpoint, and have the table's writer do so every 100 commits or fewer",
        "create_checkpoint()",
    )
    yield Diagnosis(finding, [remedy])


def skewed_partitions(evidence: DatasetEvidence, training: Training) -> Iterator[Diagnosis]:
    if not ((table := evidence.layout.delta) and (split := table.partitions)):
        return
    if (split.skew_factor or 0) < (_SKEWED_FACTOR if split.count > 2 else _SKEWED_FACTOR_OF_TWO):
        return
    if split.largest_share < _SKEWED_SHARE or _TRAINING_SPLIT.search(split.largest):
        return
    finding = Finding(
        cause=Cause.SKEWED_PARTITIONS,
        summary=f"Of {split.count:,} partitions, {split.largest} holds "
        f"{split.largest_share:.0%} of the table: {split.skew_factor:,.0f}x the others' mean.",
        evidence=[
            "Readers that are dealt whole partitions wait for the one that gets it. "
            "A job that shares out equal files or row groups does not pay this."
        ],
    )
    yield Diagnosis(finding, [_copy(table, training)])


def _maintenance(table: DeltaTable, what: str, call: str, risk: str | None = None) -> PlanItem:
    if features := table.unwritable_features or table.unsupported_features:
        action = f"{what}. Use the engine that writes it, as it has {' and '.join(features)}."
    else:
        action = f"{what}, with deltalake's `{call}`."
    code = None if features else _script(table, "DeltaTable", "", f"table.{call}")
    return PlanItem(action=action, code=code, risk=risk, guides=["delta-lake"])


def _copy(table: DeltaTable, training: Training) -> PlanItem:
    is_readable = not table.unsupported_features
    writer = "deltalake's `write_deltalake`" if is_readable else "the engine that writes the table"
    return PlanItem(
        action=f"Train on a copy without partitions, in files of equal size, written by {writer}.",
        code=_copy_script(table, training.readers) if is_readable else None,
        risk="The copy takes as much room again, gets no later commits, and keeps each "
        "partition's rows together: shuffle its files and rows.",
        guides=["delta-lake"],
        needs=[Need.FORMAT],
    )


def _file_bytes(table: DeltaTable, readers: int) -> int:
    share_bytes = (table.files.total_bytes if table.files else 0) // readers
    wanted_bytes = share_bytes // _FILES_FOR_EACH_READER // 2**20 * 2**20
    return min(max(wanted_bytes, _SMALLEST_FILE_BYTES), _LARGEST_FILE_BYTES)


def _pin_script(table: DeltaTable, version: int | None) -> str | None:
    script = _script(table, "DeltaTable", "" if version is None else f", version={version}")
    return f"{script}print(table.version())\n" if script and version is None else script


def _copy_script(table: DeltaTable, readers: int) -> str | None:
    return _script(
        table,
        "DeltaTable, write_deltalake",
        f", version={table.version}",
        f"copy = {_literal(address_of(_beside(table.root)) or '')}",
        "rows = table.to_pyarrow_dataset().scanner().to_reader()",
        "write_deltalake(",
        f"    copy, rows, target_file_size={_file_bytes(table, readers)}{_options(table)}",
        ")",
    )


def _script(table: DeltaTable, imported: str, version: str, *writing: str) -> str | None:
    """Returns a script that opens the table and writes. None if deltalake would open another."""
    if not (address := address_of(table.root)):
        return None
    options = [
        f"    {name!r}: {_literal(value, '    ', _PATH_CELLS - len(name))},"
        for name, value in table.storage_options.items()
        if not (writing and name == "aws_skip_signature")  # even a public table takes keys for that
    ]
    lines = [
        f"from deltalake import {imported}",
        f"path = {_literal(address)}",
        *(["options = {", *options, "}"] if options else []),
        f"table = DeltaTable(path{version}{_options(table)})",
        *writing,
    ]
    return "\n".join([*lines, ""])


def _options(table: DeltaTable) -> str:
    return ", storage_options=options" if table.storage_options else ""


def _literal(text: str, indent: str = "", cells: int = _PATH_CELLS) -> str:
    if cell_len(text) <= cells:
        return repr(text)
    pieces = (f"{indent}    {piece!r}" for piece in chop_cells(text, _PATH_CELLS))
    return "\n".join(["(", *pieces, f"{indent})"])


def _beside(root: str) -> str:
    is_whole_bucket = "://" in root and root.count("/") == 2
    # A vacuum leaves alone the folders whose names start with an underscore.
    return f"{root}/_training" if is_whole_bucket else f"{root}-training"
