"""What a job's report and evidence say of its consumer, and whether its pauses risk a rebalance."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime

from stoker.advisor.diagnosis import parts
from stoker.advisor.diagnosis.libraries.kafka import Kafka
from stoker.advisor.diagnosis.profile import JobProfile
from stoker.advisor.diagnosis.rank import RankProfile
from stoker.advisor.diagnosis.stacks import locate_loader
from stoker.advisor.judging.causes import Cause
from stoker.advisor.judging.judge import Diagnosis, ranked
from stoker.advisor.report.schema import Finding, Location, PlanItem, Report
from stoker.advisor.units import duration
from stoker.tools.errors import UsageError
from stoker.tools.evidence.streams import ClientSetting
from stoker.tools.streams.kafka_settings import POLL_INTERVAL

_CAUSES = (Cause.KAFKA_WAIT, Cause.SYNCHRONOUS_COMMIT, Cause.SLOW_DESERIALIZATION)

_DEFAULT_INTERVAL = ClientSetting(name=POLL_INTERVAL, value=300_000, origin="the default")
# Pauses vary, and validation is often followed by a checkpoint.
_RISKY_SHARE = 0.5
_BUCKET_WIDTH = 1.05


@dataclass(frozen=True)
class Pause:
    """A time without a poll. Workers pause too, once their prefetched batches are ready."""

    seconds: float
    location: Location | None = None
    # It may have been spent in a poll, which is no pause.
    may_be_shorter: bool = False
    # Validation, and later steps, were not seen.
    may_be_longer: bool = False


@dataclass(frozen=True)
class ConsumingJob:
    name: str
    report: Report
    was_seen_polling: bool
    # What it loses in its consumer, most costly first.
    losses: list[Diagnosis]
    ranks: int
    workers: int
    loader_location: Location | None
    # Over all ranks, taking a sample to be one record.
    records_per_s: float | None
    # None where no steps were timed.
    input_wait_share: float | None
    training_unix_s: tuple[float, float] | None
    pause: Pause | None

    @property
    def consumers(self) -> int:
        return self.ranks * max(self.workers, 1)

    @property
    def needed_records_per_s(self) -> float | None:
        if not self.records_per_s or self.input_wait_share is None:
            return None
        return self.records_per_s / max(1 - self.input_wait_share, 0.001)


def consuming_job(name: str, report: Report, profile: JobProfile | None) -> ConsumingJob:
    if not (report.steps or report.loaders or report.job):
        raise UsageError(
            f"{name} is a report of `stoker {report.command}`, which watched no job. "
            "Make one with: stoker run -- python train.py"
        )
    profile = profile if profile and profile.ranks else None
    use = profile.source if profile and isinstance(profile.source, Kafka) else None
    kafka_advice = [item for item in report.plan if "kafka" in item.guides]
    if use:
        losses = list(use.diagnose())
    else:
        losses = [
            Diagnosis(found, kafka_advice[:1])
            for found in report.findings
            if found.cause in _CAUSES
        ]
    # A map-style data set cannot be what reads the topic.
    loaders = [each for each in report.loaders if each.role == "training" and each.iterable]
    settings = loaders[0].settings if loaders else {}
    batch, workers = settings.get("batch_size"), settings.get("num_workers")
    ranks = profile.world_size if profile else len(report.ranks) or 1
    step_ms = report.steps.mean_ms if report.steps else None
    return ConsumingJob(
        name=report.id or name,
        report=report,
        was_seen_polling=bool(use or losses or kafka_advice),
        losses=ranked(losses),
        ranks=ranks,
        workers=workers if isinstance(workers, int) else 0,
        loader_location=loaders[0].location if loaders else None,
        records_per_s=1000 * batch * ranks / step_ms
        if isinstance(batch, int) and step_ms
        else None,
        input_wait_share=report.steps.input_wait_share if report.steps else None,
        training_unix_s=profile.most_starved_rank.window_unix_s
        if profile
        else _reported_window(report),
        pause=_longest_pause(profile, use) if profile else _longest_reported_pause(report),
    )


def _reported_window(report: Report) -> tuple[float, float] | None:
    steps = report.steps
    if not (report.command == "run" and steps and steps.count and steps.mean_ms):
        return None
    try:
        ended_unix_s = datetime.fromisoformat(report.created or "").timestamp()
    except ValueError:
        return None
    return ended_unix_s - steps.count * steps.mean_ms / 1000, ended_unix_s


def _longest_pause(job: JobProfile, use: Kafka | None) -> Pause | None:
    pauses = (pause for rank in job.ranks for pause in _pauses(rank, use))
    return max(pauses, key=lambda pause: pause.seconds, default=None)


def _longest_reported_pause(report: Report) -> Pause | None:
    longest_ms = max((step.ms - step.wait_ms for step in report.timeline), default=None)
    if longest_ms is None:
        return None
    is_whole = report.steps and report.steps.count == len(report.timeline)
    validates = any(loader.role == "other" for loader in report.loaders)
    return Pause(longest_ms / 1000, None, not report.loaders, validates or not is_whole)


def _pauses(rank: RankProfile, use: Kafka | None) -> Iterator[Pause]:
    for ledger in rank.trainer.ledgers:
        if not rank.is_training(ledger):
            if ledger.loader and ledger.steps:
                passes = max(ledger.turns, ledger.finished_passes, 1)
                step_s = sum(ledger.seconds.values()) / ledger.steps
                built_at = locate_loader(rank.trainer, ledger.loader)
                yield Pause(step_s * ledger.batches / passes, built_at)
            continue
        listed = ledger.first_steps
        seconds = max((step.seconds - step.wait_s for step in listed), default=0)
        counts_waits = ledger.loader is None
        # Later steps are only in the histogram, with their waits.
        slowest_s = max((seconds for seconds, _ in ledger.step_histogram), default=0)
        if slowest_s > _BUCKET_WIDTH * max((step.seconds for step in listed), default=0):
            seconds, counts_waits = slowest_s, True
        if seconds:
            location = _line_that_took(rank, use, seconds)
            polls_s = use.share("poll") * rank.seconds if use else math.inf
            yield Pause(seconds, location, counts_waits and not location and polls_s > seconds / 2)


def _line_that_took(rank: RankProfile, use: Kafka | None, seconds: float) -> Location | None:
    lines = [
        (line, line_s)
        for kind, tally in rank.thread_parts.items()
        if kind.group != "compute" and kind not in (parts.WAIT, parts.RESTART)
        for line, line_s in tally.lines()
        if line_s > seconds / 2 and not (use and line in use.lines)
    ]
    return max(lines, key=lambda each: each[1])[0] if lines else None


def poll_interval(settings: Sequence[ClientSetting]) -> ClientSetting:
    """Returns the shortest poll interval that is known, else a computed one, else the default."""
    given = [each for each in settings if each.name == POLL_INTERVAL]
    return min(given, key=lambda each: each.value or math.inf, default=_DEFAULT_INTERVAL)


def risks_rebalance(pause: Pause | None, interval: ClientSetting) -> bool | None:
    if pause is None or not interval.value:
        return None
    if pause.seconds >= _RISKY_SHARE * interval.value / 1000:
        return None if pause.may_be_shorter else True
    return None if pause.may_be_longer else False


def why_risk_is_unknown(pause: Pause | None, interval: ClientSetting) -> str:
    if pause is None:
        reason = "the run timed no steps"
    elif not interval.value:
        reason = f"{POLL_INTERVAL} is no plain number at {interval.origin}; give it in --properties"
    elif pause.may_be_longer:
        reason = "a report holds only the first steps; name the saved run, which holds them all"
    else:
        reason = f"the longest step, of {duration(pause.seconds)}, may have been spent polling"
    return f"Whether pauses risk a rebalance is unknown: {reason}."


def rebalance_diagnosis(pause: Pause, interval: ClientSetting) -> Diagnosis:
    interval_s = (interval.value or 0) / 1000
    cause = "That" if pause.seconds >= interval_s else "A longer pause"
    safe_ms = 60_000 * math.ceil(3 * pause.seconds / 60)
    finding = Finding(
        cause=Cause.REBALANCE_RISK,
        summary=f"The job goes {duration(pause.seconds)} without a poll, which risks a "
        f"rebalance: {POLL_INTERVAL} allows {duration(interval_s)} ({interval.origin}).",
        evidence=[
            f"{cause} drops the consumer from its group, and the records since its last "
            "commit are read twice. A consumer that uses assign() is not affected."
        ],
        location=pause.location,
    )
    remedy = PlanItem(
        action=f"Set {POLL_INTERVAL}={safe_ms} on the consumer, or pause() its partitions "
        "and keep polling during validation and checkpoints.",
        risk="A consumer that is really stuck then keeps its partitions for that long.",
        guides=["kafka"],
    )
    return Diagnosis(finding, [remedy])
