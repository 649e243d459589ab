"""Watches the job for a few seconds of training in the sandbox, to know where to start."""

import threading
import time
from collections.abc import Sequence

import msgspec
from msgspec.structs import replace

from stoker.advisor.diagnosis.profile import JobProfile
from stoker.advisor.diagnosis.rules import hang
from stoker.advisor.tuning.tuner import Terms
from stoker.tools.errors import StokerError
from stoker.tools.evidence.job import JobEvidence, Silence
from stoker.tools.job.heartbeats import Heartbeat
from stoker.tools.job.watch import Limits, Observer, watch
from stoker.tools.trials.sandbox import Sandbox

# Enough is either pair of steps and seconds.
_ENOUGH = ((20, 1.5), (6, 15))
# A loop without a backward pass may only come before training.
_UNTRAINED_S = 30


def look(sandbox: Sandbox, terms: Terms) -> JobEvidence:
    enough = threading.Event()

    def on_pulses(elapsed_s: float, pulses: Sequence[Heartbeat]) -> None:
        terms.say("Watching the job as it is" if pulses else "Waiting for the first batch")
        training = [pulse for pulse in pulses if pulse.trains] or pulses
        if terms.is_cancelled() or (training and all(map(_has_enough, training))):
            enough.set()

    def stop_if_hung(silence: Silence) -> bool:
        if hang.explain(silence):
            enough.set()
        return enough.is_set()

    seconds = terms.deadline_s - time.monotonic()
    limits = Limits(seconds, None, min(hang.DEFAULT_PATIENCE_S / 4, seconds / 2), True)
    observer = Observer(on_pulses, stop_if_hung, lambda _: False, enough)
    seen = watch(sandbox.prepare(), limits, observer, sandbox.folder, shares_terminal=False)
    evidence = msgspec.json.decode(
        sandbox.with_real_paths(msgspec.json.encode(seen)), type=JobEvidence
    )
    assert evidence.launch
    stopped = evidence.launch.ended_by == "interrupt" and not terms.is_cancelled()
    launch = replace(
        evidence.launch,
        command=sandbox.command.shown,
        cwd=str(sandbox.command.cwd),
        ended_by="limit" if stopped else evidence.launch.ended_by,
    )
    evidence = replace(evidence, launch=launch)
    _refuse_tensorflow(JobProfile(evidence))
    return evidence


def _refuse_tensorflow(job: JobProfile) -> None:
    if job.library.name == "tf.data" or (job.is_tensorflow and not (job.ranks and job.pipeline)):
        raise StokerError(
            "`stoker tune` tunes only PyTorch DataLoaders, and this TensorFlow job has none. "
            "`stoker run -- COMMAND` measures it, and names the tf.data stage to change."
        )


def _has_enough(pulse: Heartbeat) -> bool:
    if not pulse.trains:
        return pulse.seconds > _UNTRAINED_S
    return any(pulse.steps >= steps and pulse.seconds >= seconds for steps, seconds in _ENOUGH)
