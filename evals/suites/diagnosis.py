"""The diagnosis suite: `stoker run` on real jobs, scored against the faults planted in them."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path

import msgspec

from stoker.advisor.capabilities.base import Context
from stoker.advisor.report.schema import Finding, Location, Report
from stoker.evals import cases
from stoker.evals.suite import CannotRun, Case, Options, Outcome, Suite, fingerprint
from stoker.evals.suites.jobs import SCRIPT, STOKER, Finished, Job, Timing, disguise, execute
from stoker.tools.errors import StokerError

_NOTES = (
    "The jobs run on the CPU, and need two idle cores: other load changes what they wait for.",
    "generic always answers input and too_few_workers, at the first DataLoader.",
)

_Diagnoser = Callable[[Job, Path, Context], Outcome]
# Costly samples want more workers where cores are free, and more cores where none are.
_COSTLY_SAMPLES = ("too_few_workers", "cpu_limit")
# What truly follows from a planted cause, and so is no false alarm beside it.
FOLLOWS = {
    "slow_transform": _COSTLY_SAMPLES,
    "slow_collate": _COSTLY_SAMPLES,
    "storage_latency": ("too_few_workers",),
    "too_few_workers": ("slow_transform",),
    "cpu_limit": ("slow_transform",),
    "too_many_workers": ("slow_transform", "cpu_limit"),
    "thread_oversubscription": ("slow_transform", "cpu_limit"),
    "shared_memory": ("memory_growth", "file_descriptors"),
}
_VERDICT_SHARE = 0.15
_NOTABLE_SHARE = 0.10


def load(options: Options) -> Suite:
    jobs = {case.name: disguise(case) for case in (*cases.TUNING, *cases.HELD_OUT)}
    listed = [
        Case(
            id=name,
            split="held_out" if job.case in cases.HELD_OUT else "tuning",
            fingerprint=fingerprint(job.case, job.files),
            quick=name in cases.QUICK,
        )
        for name, job in jobs.items()
    ]

    def attempt(answer: _Diagnoser, case: Case, scratch: Path, context: Context) -> Outcome:
        jobs[case.id].check_machine()
        return answer(jobs[case.id], scratch, context)

    contenders = {"stoker": partial(attempt, _stoker), "generic": partial(attempt, generic)}
    return Suite(listed, contenders, notes=_NOTES)


def watch(job: Job, scratch: Path, context: Context) -> tuple[Report, Finished]:
    """Runs the job under `stoker run`, and returns the report and the finished process."""
    case, path = job.case, scratch / "report.json"
    words = [*STOKER, "run", "--full", "--json", str(path), *case.options, "--", *job.command]
    hangs = case.verdict == "hang"
    until = "seems to hang" if hangs else None
    finished = execute(words, job.write(scratch / "job"), context, until=until)
    if not path.exists() or (finished.status and not hangs and not case.may_crash):
        raise StokerError(f"The job ended with status {finished.status}: {finished.stderr[-1500:]}")
    return msgspec.json.decode(path.read_bytes(), type=Report), finished


def _stoker(job: Job, scratch: Path, context: Context) -> Outcome:
    report, finished = watch(job, scratch, context)
    check_label(job.case, finished.timings)
    lines = enumerate(job.files[SCRIPT].splitlines(), 1)
    listing = "\n".join(f"{number:3} {line}" for number, line in lines)
    outcome = score(job, report, f"{finished.stderr}\n{SCRIPT}:\n{listing}")
    given = report.steps.input_wait_share if report.steps else None
    if finished.timings and given is not None:
        own = max(each.wait_share for each in finished.timings)
        outcome.figures["wait_error_points"] = 100 * abs(given - own)
    if report.resources and report.resources.other_programs_cores is not None:
        outcome.figures["other_programs_cores"] = report.resources.other_programs_cores
    return outcome


def generic(job: Job, *_: object) -> Outcome:
    """Scores the baseline that always blames the first DataLoader's worker count."""
    lines = enumerate(job.files[SCRIPT].splitlines(), 1)
    line = next((number for number, text in lines if "DataLoader(" in text), None)
    finding = Finding(
        cause="too_few_workers",
        summary="The loader has too few workers.",
        location=Location(file=SCRIPT, line=line, function="") if line else None,
    )
    return score(job, Report(command="run", verdict="input", findings=[finding]), finding.summary)


def score(job: Job, report: Report, printed: str = "") -> Outcome:
    case = job.case
    alarms = _false_alarms(case, report)
    remarks = [*_checks(job, report), ("no_false_alarm", not alarms, f"Not planted: {alarms}.")]
    checks: dict[str, bool] = {}
    for name, held, _ in remarks:
        checks[name] = checks.get(name, True) and held
    planted = " and ".join(case.causes) or "no fault"
    wrong = dict.fromkeys(text for _, held, text in remarks if not held)
    return Outcome(
        checks=checks,
        figures={"false_alarms": len(alarms)},
        confusion=(case.verdict, report.verdict or "unknown") if case.verdict else None,
        transcript="\n".join([f"Workload {case.workload}, with {planted}.", *wrong, "", printed]),
    )


def check_label(case: cases.Case, timings: Sequence[Timing]) -> None:
    """Raises CannotRun if, on this machine, the job's own clock contradicts its label."""
    if not timings:
        return
    wait = max(each.wait_share for each in timings)
    own = {"input": wait, "host": timings[0].host_share}.get(case.verdict or "")
    if own is not None and own < _VERDICT_SHARE:
        raise CannotRun(f"By the job's own clock, {case.verdict} took only {own:.0%} of the step.")
    if not case.cause and wait >= _NOTABLE_SHARE:
        raise CannotRun(f"By its own clock, this healthy job waited {wait:.0%} of the step.")


def _checks(job: Job, report: Report) -> Iterator[tuple[str, bool, str]]:
    """Yields each check's name, whether it holds, and what to say if not."""
    case = job.case
    if case.verdict:
        said = f"The verdict is {case.verdict}, and {report.verdict} was given."
        yield "verdict", report.verdict == case.verdict, said
    elif case.second_cause:
        said = f"The verdict is input or host, and {report.verdict} was given."
        yield "verdict", report.verdict in ("input", "host"), said
    for cause, lines in job.culprit_lines.items():
        # Only the first counts, so that naming every line gains nothing.
        found = next((each for each in report.findings if each.cause == cause), None)
        yield "cause", found is not None, f"No finding has the cause {cause}."
        if lines:
            place = found.location if found else None
            held = place is not None and Path(place.file).name == SCRIPT and place.line in lines
            yield "line", held, f"The line of {cause} is one of {sorted(lines)} in {SCRIPT}."
        if case.distributed or (found and found.rank is not None):
            said = f"The rank of {cause} is {case.rank}."
            yield "rank", found is not None and found.rank == case.rank, said


def _false_alarms(case: cases.Case, report: Report) -> list[str]:
    true = {*case.causes, *case.also_true}
    true.update(each for cause in case.causes for each in FOLLOWS.get(cause, ()))
    return sorted({finding.cause for finding in report.findings} - true)
