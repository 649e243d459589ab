"""Several files' evidence, as one job's."""

from collections.abc import Sequence

from msgspec.structs import replace

from stoker.tools.evidence.job import GpuEvidence, JobEvidence, Recording
from stoker.tools.evidence.readings import Readings


def merge(parts: Sequence[JobEvidence]) -> JobEvidence:
    """Steps come from recordings and timelines. Without those, from one of the weaker files."""
    measured = [p for p in parts if p.recording.trainers and not p.readings.step_times]
    timed = [part for part in parts if part.readings.step_times]
    # Ranks' logs are alike, and a job goes at the pace of the rank that waits most.
    chosen = measured or sorted(timed, key=_weight)[-1:]
    gaps = [gap for part in parts for gap in part.gaps]
    if left_out := [part for part in timed if all(part is not each for each in chosen)]:
        names = list(dict.fromkeys(part.recording.trainers[0].host for part in left_out))
        more = f" and {len(names) - 3} more" if len(names) > 3 else ""
        winner = "the traces or recordings" if measured else chosen[0].recording.trainers[0].host
        gaps.append(f"Steps come from {winner}, and not from {', '.join(names[:3])}{more}.")
    lists = {
        name: [item for part in parts for item in getattr(part.readings, name)]
        for name in Readings.__struct_fields__
        if name != "step_times"
    }
    # Only a saved run has a launch and a host, and only the probe leaves notes.
    base = max(parts, key=lambda part: (bool(part.launch), part.recording != Recording()))
    return replace(
        base,
        recording=replace(
            base.recording,
            trainers=[trainer for part in chosen for trainer in part.recording.trainers],
            workers=[worker for part in parts for worker in part.recording.workers],
        ),
        gpus=GpuEvidence(
            devices=[device for part in parts for device in part.gpus.devices],
            gaps=[gap for part in parts for gap in part.gpus.gaps],
        ),
        silence=next((part.silence for part in parts if part.silence), None),
        timelines=[timeline for part in parts for timeline in part.timelines],
        readings=Readings(**lists, step_times=chosen[0].readings.step_times if chosen else None),
        gaps=list(dict.fromkeys(gaps)),
    )


def _weight(part: JobEvidence) -> tuple[bool, float]:
    ledger = part.recording.trainers[0].ledgers[0]
    wait_share = ledger.seconds.get("wait", 0) / (sum(ledger.seconds.values()) or 1)
    return ledger.steps is None or ledger.steps >= 5, wait_share
