"""Watches a job for a few seconds of training in the sandbox, as `stoker run` would."""

import threading
from collections.abc import Sequence

import msgspec
from msgspec.structs import replace

from stoker.advisor.diagnosis.rules import hang
from stoker.advisor.proving.launcher import TrialLimits
from stoker.tools.evidence.job import JobEvidence, Silence
from stoker.tools.job.heartbeats import Heartbeat
from stoker.tools.job.watch import Limits, Observer, watch
from stoker.tools.trials.sandbox import Sandbox

# Enough is either pair of steps and seconds.
_ENOUGH = ((20, 1.5), (6, 15))
# A loop without a backward pass may only come before training.
_UNTRAINED_S = 30


def look(sandbox: Sandbox, limits: TrialLimits, label: str) -> JobEvidence:
    """Returns what the job showed, with its real command and paths."""
    enough = threading.Event()

    def on_heartbeats(elapsed_s: float, heartbeats: Sequence[Heartbeat]) -> None:
        limits.say(f"Watching: {label}" if heartbeats else "Waiting for the first batch")
        training = [each for each in heartbeats if each.trains] or heartbeats
        has_enough = all(map(_has_enough, training))
        if limits.is_cancelled() or (training and has_enough):
            enough.set()

    def stop_if_hung(silence: Silence) -> bool:
        if hang.explain(silence):
            enough.set()
        return enough.is_set()

    seconds = max(limits.left_s, 0.1)
    watch_limits = Limits(seconds, None, min(hang.DEFAULT_PATIENCE_S / 4, seconds / 2), True)
    observer = Observer(on_heartbeats, stop_if_hung, lambda _: False, enough)
    seen = watch(sandbox.prepare(), watch_limits, observer, sandbox.folder, shares_terminal=False)
    encoded = sandbox.with_real_paths(msgspec.json.encode(seen))
    evidence = msgspec.json.decode(encoded, type=JobEvidence)
    assert evidence.launch
    stopped = evidence.launch.ended_by == "interrupt" and not limits.is_cancelled()
    launch = replace(
        evidence.launch,
        command=sandbox.command.shown,
        cwd=str(sandbox.command.cwd),
        ended_by="limit" if stopped else evidence.launch.ended_by,
    )
    return replace(evidence, launch=launch)


def _has_enough(heartbeat: Heartbeat) -> bool:
    if not heartbeat.trains:
        return heartbeat.seconds > _UNTRAINED_S
    return any(
        heartbeat.steps >= steps and heartbeat.seconds >= least_s for steps, least_s in _ENOUGH
    )
