"""The course of a tuning: ceiling, search, confirmation."""

import time
from collections.abc import Callable, Collection
from dataclasses import dataclass, field

from stoker.advisor.diagnosis.pipeline import Pipeline
from stoker.advisor.diagnosis.profile import JobProfile
from stoker.advisor.report.tuning import Result
from stoker.advisor.tuning.bench import Bench, pooled
from stoker.advisor.tuning.confirm import LEAST_PAIRS, Gain, confirm
from stoker.advisor.tuning.search import LEAST_GAIN_SHARE, Search, is_at_ceiling
from stoker.advisor.tuning.setups import Setup
from stoker.tools.evidence.trials import Answer, Target
from stoker.tools.trials.launch import Patience
from stoker.tools.trials.sandbox import Sandbox
from stoker.tools.trials.session import Session

_CEILING_PAIRS = 3
# So far above the ceiling, one pair of trials settles that there is room.
_CLEAR_RATIO = 1.3
_LEAST_PATIENCE_S = 15
# Samples that were read before make a step this much shorter, or more, where something caches them.
_CACHED_SHARE = 0.2
_OUT_OF_TIME = "The time ran out: raise --budget."


class Stopped(Exception):
    """Says why the tuning cannot reach a conclusion."""


@dataclass(frozen=True)
class Terms:
    deadline_s: float
    may_reorder: bool
    is_cancelled: Callable[[], bool]
    say: Callable[[str], None]
    # What the user cannot change.
    fixed: frozenset[str] = frozenset()


@dataclass
class Findings:
    """What the trials showed, however far they got."""

    bench: Bench
    result: Result = "inconclusive"
    why_inconclusive: str = ""
    winner: Setup | None = None
    gains: list[Gain] = field(default_factory=list)
    # Set where samples are cached after their first reading. `gains` are then of later epochs.
    first_epoch: Gain | None = None
    wants_persistence: bool = False
    caches: Answer | None = None
    search_was_cut_short: bool = False
    launches: int = 0


def try_changes(
    sandbox: Sandbox, job: JobProfile, pipeline: Pipeline, causes: Collection[str], terms: Terms
) -> Findings:
    def on_poll() -> None:
        if terms.is_cancelled():
            raise Stopped("It was interrupted.")
        if time.monotonic() > terms.deadline_s:
            raise Stopped(_OUT_OF_TIME)

    launch_s = job.evidence.launch.seconds if job.evidence.launch else 0
    running_s = _LEAST_PATIENCE_S + 10 * max(pipeline.step_s, pipeline.fetch_s)
    # Workers that are spawned import the job all over again.
    patience = Patience(starting_s=4 * running_s + 3 * launch_s, running_s=running_s + launch_s)
    drawn = pipeline.ledger.batches + Setup.of(pipeline).batches_in_flight
    with Session(sandbox, _target(pipeline), len(job.ranks), patience, drawn, on_poll) as session:
        findings = Findings(Bench(session, job, pipeline, terms.say))
        search = Search(
            findings.bench,
            pipeline,
            job.cores,
            causes,
            terms.may_reorder,
            terms.fixed,
            # Enough is kept for the check of the samples and the confirming launches.
            lambda: time.monotonic() + (2 * LEAST_PAIRS + 3) * launch_s < terms.deadline_s,
        )
        try:
            _tune(findings, search, pipeline)
        except Stopped as stop:
            findings.why_inconclusive = str(stop)
        findings.search_was_cut_short = search.was_cut_short
        findings.launches = session.launches
    return findings


def _tune(findings: Findings, search: Search, pipeline: Pipeline) -> None:
    bench = findings.bench
    bench.read_source()
    if _reaches_ceiling(bench):
        findings.result = "at_ceiling"
        return
    if not pipeline.loader.iterable:
        findings.caches = bench.compare_caches()
    # Only the longer confirming trials may show that the job changes its data set.
    while findings.winner is None or bench.would_go_stale(findings.winner):
        findings.gains.clear()
        findings.winner = search.run()
        if findings.winner == bench.baseline:
            if search.was_cut_short:
                raise Stopped(_OUT_OF_TIME)
            untimed = [trial for trial in bench.trials if trial.status == "ended"]
            if untimed and len(bench.timed_setups) == 1:
                raise Stopped(f"No other setting could be timed. {untimed[-1].detail}")
        elif not confirm(bench, findings.winner, findings.gains):
            findings.gains.clear()
            raise Stopped(f"A confirming launch did not finish. {bench.trials[-1].detail}")
    start_share = bench.start_shares.get(findings.winner, 0)
    findings.wants_persistence = search.has_short_epochs or start_share > LEAST_GAIN_SHARE
    if findings.gains and findings.gains[-1].is_real and _may_be_cached(findings):
        _judge_later_epochs(findings, findings.winner)
    findings.result = "improved" if findings.gains and findings.gains[-1].is_real else "no_gain"


def _may_be_cached(findings: Findings) -> bool:
    """False where an epoch is known not to fit in memory."""
    room, cold = findings.bench.room, findings.caches and findings.caches.cold
    batch_bytes = cold.disk_bytes if cold else room.batch_bytes
    epoch_bytes = batch_bytes * (findings.bench.pass_batches or 0) * room.ranks
    return room.memory_bytes is None or epoch_bytes < room.memory_bytes


def _judge_later_epochs(findings: Findings, winner: Setup) -> None:
    """Proves the gain again on samples that were read before, if the job reads those faster."""
    bench, fresh = findings.bench, findings.gains[-1]
    again = bench.time(bench.baseline, "search", rereads=True)
    if again and again.step_s < (1 - _CACHED_SHARE) * fresh.baseline_s:
        findings.first_epoch = fresh
        findings.gains.clear()
        if not confirm(bench, winner, findings.gains, rereads=True):
            findings.gains.clear()
            raise Stopped(f"Later epochs could not be timed. {bench.trials[-1].detail}")


def _reaches_ceiling(bench: Bench) -> bool:
    for _ in range(_CEILING_PAIRS):
        if not bench.time(bench.baseline, "search"):
            raise Stopped(f"The job as it is could not be timed. {bench.trials[-1].detail}")
        if not bench.time(bench.baseline, "ceiling"):
            return False
        baseline, ceiling = bench.timed_setups[bench.baseline], pooled(bench.ceilings)
        if baseline.step_s > _CLEAR_RATIO * ceiling.step_s:
            return False
    return is_at_ceiling(baseline, ceiling)


def _target(pipeline: Pipeline) -> Target:
    frames = pipeline.rank.trainer.resolve(pipeline.loader.built_at)
    return Target(
        built_at=[(frame.file, frame.line) for frame in frames if frame.is_users],
        dataset=pipeline.loader.dataset,
        trains=pipeline.rank.trains,
    )
