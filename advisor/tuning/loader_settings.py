"""Proposes a loader's settings in the user's own terms: a diff, a flag or a variable."""

import shlex
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path

import msgspec

from stoker.advisor.diagnosis.libraries.dataloader import (
    PERSISTENCE_RISK,
    RANDOM_STREAMS_RISK,
    spell,
)
from stoker.advisor.diagnosis.pipeline import Pipeline
from stoker.advisor.diagnosis.profile import JobProfile
from stoker.advisor.diagnosis.stacks import locate_loader
from stoker.advisor.judging.fixes import worker_needs
from stoker.advisor.report.schema import PlanItem, Report
from stoker.advisor.report.text import place
from stoker.advisor.tuning.proposal import Proposal
from stoker.advisor.tuning.settings import POOL_VARIABLES, TrialSettings
from stoker.advisor.tuning.settings_patch import SettingsPatch
from stoker.advisor.tuning.trial_runner import TrialRunner
from stoker.advisor.units import counted
from stoker.tools.job.command import Command
from stoker.tools.trials.sandbox import Sandbox

_GUIDES = {
    "num_workers": "num-workers",
    "prefetch_factor": "prefetch",
    "persistent_workers": "persistent-workers",
    "pin_memory": "pin-memory",
    "in_order": "prefetch",
    "torch_threads": "thread-pools",
    "pool_threads": "thread-pools",
}


def propose(
    job: JobProfile,
    pipeline: Pipeline,
    runner: TrialRunner,
    winner: TrialSettings,
    sandbox: Sandbox,
) -> Proposal:
    """Returns the search's winner as a change to the job in that sandbox."""
    changes = winner.changes_from(runner.baseline)
    settings = winner.loader_changes_from(runner.baseline)
    built_at = pipeline.rank.trainer.resolve(pipeline.loader.built_at)
    patch = SettingsPatch(sandbox.command, sandbox.files, _current(pipeline))
    if runner.builds_other_streams and "num_workers" in settings:
        patch.leave_to_user(
            settings,
            "Set it for the training loader alone: that line also builds one over a stream, "
            "whose samples more workers may repeat.",
        )
    else:
        patch.set_on_loader(built_at, settings)
    sentences = _sentences(patch, settings, pipeline)
    if "torch_threads" in changes:
        said = len(patch.instructions)
        patch.set_threads(winner.torch_threads, runner.threads_set_at, built_at)
        sentences += [f"Give torch {counted(winner.torch_threads, 'thread')}."]
        sentences += patch.instructions[said:]
    if "pool_threads" in changes:
        sentences.append(patch.set_variables(dict.fromkeys(POOL_VARIABLES, "1")))
    change = replace(
        patch.change(winner.label(runner.baseline), pipeline.loader.dataset),
        may_reorder="in_order" in changes,
        has_checked_samples=runner.has_checked_samples(winner),
    )
    if change.settings:
        sentences.append("The proof set that from outside, as no diff or flag could.")
    trainer = pipeline.rank.trainer
    lines = [locate_loader(trainer, each.loader) for each in trainer.ledgers if each.loader]
    is_shared = lines.count(locate_loader(trainer, pipeline.loader)) > 1
    item = PlanItem(
        action=" ".join(sentences),
        settings=dict(settings),
        risk=" ".join(_risks(changes, pipeline, job, is_shared)) or None,
        guides=list(dict.fromkeys(_GUIDES[name] for name in changes)),
        needs=worker_needs(runner.baseline.num_workers, winner.num_workers),
    )
    return Proposal(change, item, by_hand=patch.instructions)


def in_users_terms(report: Report, job: JobProfile) -> Report:
    """Returns the report with each advised setting given where the user chose it."""
    pipeline, launch = job.pipeline, job.evidence.launch
    if not (pipeline and launch and launch.ended_by != "detach"):
        return report
    command = Command.of_shown(launch.command, Path(launch.cwd))
    built_at = pipeline.rank.trainer.resolve(pipeline.loader.built_at)
    plan = []
    for item in report.plan:
        settings = {k: v for k, v in item.settings.items() if k in _GUIDES and isinstance(v, int)}
        patch = SettingsPatch(command, {}, _current(pipeline))
        patch.set_on_loader(built_at, settings)
        if settings and not patch.is_at_loader:
            change = patch.change("", "")
            has_command = change.words or change.variables
            item = msgspec.structs.replace(
                item,
                action=" ".join(_sentences(patch, settings, pipeline)),
                diff=change.diff(command.cwd),
                command=shlex.join(change.command(command).shown) if has_command else None,
            )
        plan.append(item)
    return msgspec.structs.replace(report, plan=plan)


def _current(pipeline: Pipeline) -> dict[str, int | bool]:
    return {name: getattr(TrialSettings.of(pipeline), name) for name in _GUIDES}


def _sentences(
    patch: SettingsPatch, settings: Mapping[str, int | bool], pipeline: Pipeline
) -> list[str]:
    """Names an argument at the loader's line only if that line takes it."""
    here = {name: value for name, value in settings.items() if name in patch.at_loader}
    first = [f"Use {spell(here)} for the loader at {place(pipeline.location)}."] if here else []
    return [*patch.edits, *patch.instructions, *first]


def _risks(
    changes: dict[str, int | bool], pipeline: Pipeline, job: JobProfile, is_shared: bool
) -> Iterator[str]:
    if "num_workers" in changes:
        yield RANDOM_STREAMS_RISK
        if not changes["num_workers"]:
            yield "With no workers, a worker_init_fn no longer runs."
        elif pipeline.loader.iterable:
            yield "It changes the stream's order too, and each worker has its own last batch."
        elif not pipeline.settings.num_workers:
            yield "What the data set caches or counts then stays in the workers."
        if changes["num_workers"] > job.cores.for_rank and pipeline.fetch.blocked_share > 0.5:
            yield "The storage gets that many requests at once from each rank."
        if changes["num_workers"] > job.cores.for_job:
            yield "PyTorch may warn that these are more workers than cores."
    if changes.get("persistent_workers"):
        yield PERSISTENCE_RISK
    if "in_order" in changes:
        yield "Batches arrive in another order on every run, with the quick ones first."
    if "torch_threads" in changes or "pool_threads" in changes:
        yield "Another thread count can change the last digits of sums."
    if is_shared:
        yield "That line builds other loaders too, which were not tried."
