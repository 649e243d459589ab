"""Makes the folder that the probe writes to, keeps room in it, and reads its records."""

import os
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import msgspec
from msgspec.structs import replace

from stoker.tools.errors import StokerError
from stoker.tools.evidence.job import Recording
from stoker.tools.evidence.processes import HelperRecord, ProcessRecord, TrainerRecord, WorkerRecord
from stoker.tools.probe import FAULT_NOTE, LIBRARY_NOTE, PYTHON_NOTE
from stoker.tools.probe.output import FORMAT

_RESERVE_FILE, _RESERVE_BYTES = "reserve", 4_000_000
Record = TrainerRecord | WorkerRecord | HelperRecord
_RECORDS = msgspec.json.Decoder(Record)


@contextmanager
def recording_folder(wanted: Path, gaps: list[str]) -> Iterator[Path]:
    """Make a folder with room in reserve. If `wanted` has none, add a gap that says so."""
    for place in (wanted, Path("/tmp"), Path("/dev/shm")):
        scratch = None
        try:
            place.mkdir(parents=True, exist_ok=True)
            scratch = tempfile.TemporaryDirectory(dir=place, ignore_cleanup_errors=True)
            Path(scratch.name, _RESERVE_FILE).write_bytes(bytes(_RESERVE_BYTES))
        except OSError as error:
            gaps.append(_no_room(place, error, "Other nodes may not have been recorded."))
            if scratch:
                scratch.cleanup()
        else:
            with scratch:
                yield Path(scratch.name).absolute()
            return
    raise StokerError(" ".join(gaps))


def free_reserve_if_full(folder: Path) -> str | None:
    """If the disk has filled up, free the reserve and return a gap that names the disk."""
    try:
        (folder / "room").write_bytes(bytes(64_000))
    except OSError as error:
        with suppress(OSError):
            (folder / _RESERVE_FILE).unlink()
        return _no_room(folder.parent, error, "The job's last steps may not have been recorded.")
    finally:
        with suppress(OSError):
            (folder / "room").unlink()
    return None


def _no_room(place: Path, error: OSError, effect: str) -> str:
    return (
        f"Stoker could not write to the disk that holds {place}: {error.strerror}. {effect} "
        "Make room there, or set XDG_STATE_HOME to another folder."
    )


def decode_record(content: bytes, name: str) -> Record:
    try:
        record: Record = _RECORDS.decode(content)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise StokerError(f"{name} is not a whole probe recording ({error}).") from error
    if record.format > FORMAT:
        raise StokerError(f"{name} has format {record.format}: it needs a newer Stoker.")
    if not _is_consistent(record):
        raise StokerError(f"{name} is damaged: it refers to frames or loaders that it lacks.")
    return record


def _is_consistent(record: Record) -> bool:
    stacks = [record.stack]
    if isinstance(record, WorkerRecord):
        stacks += [sample.stack for sample in record.samples]
    elif isinstance(record, HelperRecord):
        stacks += record.feeders.stacks
    else:
        if not 0 <= record.current_ledger < len(record.ledgers):
            return False
        stacks += [record.anomaly_switch, record.pipeline_stack]
        for ledger in record.ledgers:
            stacks += [sample.stack for sample in ledger.samples]
            stacks.append(ledger.backward_at)
            stacks += [stack for feeders in ledger.feeders for stack in feeders.stacks]
            if loader := ledger.loader:
                stacks += [loader.built_at, *(stage.built_at for stage in loader.stages)]
                stacks += [s.built_at for s in loader.tf_data.stages] if loader.tf_data else []
    numbers = set().union(*stacks)
    return not numbers or 0 <= min(numbers) <= max(numbers) < len(record.frames)


def gather(records: Iterable[ProcessRecord], folders: Iterable[Path] = ()) -> Recording:
    """Merge records, and the notes in `folders`. Of a process's copies, the latest counts."""
    latest = {
        (record.host, record.pid_space, record.pid, getattr(record, "rank", None)): record
        for record in sorted(records, key=lambda record: record.written_unix_s)
    }
    notes = {
        name: (folder / name).read_text(errors="replace")
        for folder in folders
        for name in (PYTHON_NOTE, LIBRARY_NOTE, FAULT_NOTE)
        if (folder / name).is_file()
    }
    trainers = [record for record in latest.values() if isinstance(record, TrainerRecord)]
    workers = [record for record in latest.values() if isinstance(record, WorkerRecord)]
    return Recording(
        trainers=[_with_workers_imports(trainer, workers) for trainer in trainers],
        workers=workers,
        helpers=[record for record in latest.values() if isinstance(record, HelperRecord)],
        saw_python=bool(latest) or PYTHON_NOTE in notes,
        saw_torch=bool(trainers or workers) or LIBRARY_NOTE in notes,
        fault=notes.get(FAULT_NOTE),
    )


def _with_workers_imports(trainer: TrainerRecord, workers: list[WorkerRecord]) -> TrainerRecord:
    """Credit a trainer with its workers' Kafka client, which only they may have imported."""
    pids = {pid for ledger in trainer.ledgers for pid in ledger.worker_pids}
    if any(w.imports_kafka and w.host == trainer.host and w.pid in pids for w in workers):
        return replace(trainer, imports_kafka=True)
    return trainer


def read_records(folder: Path) -> dict[Path, Record]:
    """Return the records in a folder, passing over odd files, which must not end a watch."""
    records = {}
    for path in folder.glob("*.json"):
        try:
            records[path] = decode_record(path.read_bytes(), path.name)
        except (OSError, StokerError):
            continue
    return records


def final_recording(folder: Path) -> Recording:
    """Return an ended job's recording, with the workers of its unsharded tf.data services.

    Only a dispatcher that the job got batches from is asked, and each only once.
    """
    recording = gather(read_records(folder).values(), [folder])
    addresses = {
        address for trainer in recording.trainers for address in _unsharded_services(trainer)
    }
    counts = {address: count for address in addresses if (count := _live_workers(address))}
    trainers = [
        replace(trainer, service_workers={**trainer.service_workers, **counts})
        for trainer in recording.trainers
    ]
    return replace(recording, trainers=trainers)


def _unsharded_services(trainer: TrainerRecord) -> list[str]:
    pipelines = [each.loader.tf_data for each in trainer.ledgers if each.loader and each.batches]
    return [
        each.service.address
        for each in pipelines
        if each and each.service and each.service.sharding == "OFF"
        # On another host, the same name may be another machine's.
        if trainer.host == os.uname().nodename
    ]


def _live_workers(address: str) -> int | None:
    """Return how many of a service's workers answer. None if it has ended, or without gRPC."""
    with suppress(ImportError, StokerError):
        from stoker.tools.streams.service import survey

        if address.startswith("grpc://"):
            workers = survey(address.removeprefix("grpc://"), None)
            return sum(worker.tasks is not None for worker in workers)
    return None
