"""The time that a step loses on a GPU, which is only the time for which the GPU idles.

A trace shows that directly. Otherwise it comes from the probe's CUDA events, or from NVML.
"""

from collections import defaultdict
from collections.abc import Collection, Mapping

from stoker.advisor.diagnosis import parts as kinds
from stoker.advisor.diagnosis.parts import BY_ACTIVITY, MODEL_WORK, Kind, Parts, usual_kind
from stoker.advisor.diagnosis.stacks import Activity, Tally, activity_of
from stoker.tools.evidence.processes import Ledger, TrainerRecord
from stoker.tools.evidence.stacks import Stack, users_frame
from stoker.tools.evidence.timeline import Timeline

# NVML's utilization is an average over windows of up to a second.
_UTILIZATION_ERROR = 0.1
_WAITS = ("wait", "restart")

_BLOCKING = {"wait": kinds.WAIT, "upload": kinds.COPY, "sync": kinds.SYNCS}

# A TensorFlow step is one graph, and its other parts call for advice of their own.
MODEL = Kind("running the model", "compute")
SENDING = Kind("sending data to the GPU", "input")
DISPATCHING = Kind("dispatching operations", "host")
BETWEEN_OPERATIONS = Kind("code between operations", "host")
_IN_TENSORFLOW = {
    kinds.FORWARD: MODEL,
    kinds.COPY: SENDING,
    kinds.LAUNCHES: DISPATCHING,
    kinds.OWN_CODE: BETWEEN_OPERATIONS,
}


def on_device_clock(
    trainer: TrainerRecord, ledger: Ledger, on_thread: dict[str, Parts], idle: dict[str, Parts]
) -> Parts:
    """Splits the device's time into waits, copies, idle time by the host's line, and its work."""
    exposed: Parts = defaultdict(Tally)
    detail_scale = (ledger.steps or 0) / (ledger.detailed_steps or 1)
    for copy in ledger.copies:
        exposed[kinds.COPY].add(
            users_frame(trainer.resolve(copy.stack)), copy.seconds * detail_scale
        )
    for phase in _WAITS:
        _spread(exposed, usual_kind(phase), on_thread.get(phase, {}), ledger.lost_s(phase))
    left_s = max(ledger.total_s - sum(tally.seconds for tally in exposed.values()), 0)
    idle_s = {
        phase: sum(tally.seconds for tally in parts.values())
        for phase, parts in idle.items()
        if phase not in _WAITS
    }
    fitting = min(left_s / (sum(idle_s.values()) or 1), 1)
    for phase in idle_s:
        for kind, tally in idle[phase].items():
            is_model = kind.group == "compute" and kind != kinds.COMPILING
            exposed[kinds.LAUNCHES if is_model else kind].absorb(tally, fitting)
    busy_s = {
        phase: max(seconds * detail_scale - idle_s.get(phase, 0), 0)
        for phase, seconds in ledger.detailed_seconds.items()
    }
    left_s -= fitting * sum(idle_s.values())
    for phase, seconds in busy_s.items():
        parts = on_thread.get(phase, defaultdict(Tally))
        # The host queues a collective in no time; the device then sits in it.
        in_collective = phase == "between" and kinds.COLLECTIVES in parts
        kind = kinds.COLLECTIVES if in_collective else usual_kind(phase)
        _spread(exposed, kind, parts, left_s * seconds / (sum(busy_s.values()) or 1))
    return exposed


def while_device_idles(on_thread: dict[str, Parts], idle: dict[str, Parts]) -> Parts:
    """Keeps of each loss the part in which samples found the device idle. The rest is its work."""
    exposed: Parts = defaultdict(Tally)
    for phase, parts in on_thread.items():
        # A phase that no sample hit is too short to matter.
        kept = idle[phase] or parts
        for kind, tally in kept.items():
            exposed[kind].absorb(tally)
        hidden_s = sum(t.seconds for t in parts.values()) - sum(t.seconds for t in kept.values())
        exposed[kinds.DEVICE_WORK].add(None, max(hidden_s, 0))
    return exposed


def _spread(
    exposed: Parts, kind: kinds.Kind, lines: Mapping[kinds.Kind, Tally], seconds: float
) -> None:
    """Adds the seconds to a kind, on the lines where the training thread was seen to do that."""
    if kind in lines and lines[kind].seconds:
        exposed[kind].absorb(lines[kind], seconds / lines[kind].seconds)
    else:
        exposed[kind].add(None, seconds)


def moved(
    parts: Parts, sources: Collection[kinds.Kind], target: kinds.Kind, seconds: float
) -> Parts:
    """Returns the parts with up to that many seconds moved from the sources to `target`."""
    share = min(max(seconds, 0) / (sum(parts[kind].seconds for kind in sources) or 1), 1)
    result: Parts = defaultdict(Tally)
    for kind, tally in parts.items():
        result[kind].absorb(tally, 1 - share * (kind in sources))
        if kind in sources and share:
            result[target].absorb(tally, share)
    return result


def within_utilization(parts: Parts, busy_share: float | None) -> Parts:
    """Returns the parts with no more lost than NVML saw the GPU idle, for want of its clock."""
    total_s = sum(tally.seconds for tally in parts.values())
    losses = [kind for kind in parts if kind.group in ("input", "host") and kind != kinds.SYNCS]
    lost_s = sum(parts[kind].seconds for kind in losses)
    idle_s = total_s if busy_share is None else total_s * (1 - busy_share)
    factor = min(idle_s / lost_s, 1) if lost_s else 1
    exposed: Parts = defaultdict(Tally)
    for kind, tally in parts.items():
        kept = factor if kind in losses else 0 if kind == kinds.SYNCS else 1
        exposed[kind].absorb(tally, kept)
        exposed[kinds.OTHER_COMPUTE].add(None, tally.seconds * (1 - kept))
    return exposed


def with_launch_gaps(parts: Parts, busy_share: float) -> Parts:
    """Holds the gaps between kernels to what NVML saw: some are too short for a sample to judge."""
    total_s = sum(tally.seconds for tally in parts.values())
    model = [kind for kind in parts if kind.group == "compute"]
    gaps_s = sum(parts[kind].seconds for kind in model) - total_s * busy_share
    if gaps_s >= 2 * _UTILIZATION_ERROR * total_s:
        return moved(parts, model, kinds.LAUNCHES, gaps_s)
    # A collective is a kernel too.
    return moved(
        parts, [kinds.LAUNCHES], kinds.OTHER_COMPUTE, -gaps_s - parts[kinds.COLLECTIVES].seconds
    )


def split_trace(trainer: TrainerRecord, timeline: Timeline) -> tuple[Parts, Parts]:
    """Returns the training thread's parts, and the step's, where what a GPU hid is compute."""
    thread: Parts = defaultdict(Tally)
    step: Parts = defaultdict(Tally)
    for time in (time for ledger in trainer.ledgers for time in ledger.traced):
        stack = trainer.resolve(time.stack)
        frame = users_frame(stack)
        kind = _traced_kind(time.phase, stack, trainer.uses_cuda, timeline.loader is not None)
        thread[kind].add(frame, time.seconds)
        is_model = kind.group == "compute"
        idle_kind = kinds.LAUNCHES if is_model and trainer.uses_cuda else kind
        step[idle_kind].add(frame, time.idle_s)
        # These two are the device's. The host's line is theirs only if it was waiting for them.
        step[kinds.COLLECTIVES].add(frame if kind == kinds.COLLECTIVES else None, time.collective_s)
        step[kinds.COPY].add(frame if kind == kinds.COPY else None, time.upload_s)
        if trainer.uses_cuda:
            working_s = time.seconds - time.idle_s - time.collective_s - time.upload_s
            step[kinds.DEVICE_WORK].add(None, max(working_s, 0))
    if trainer.framework == "tensorflow":
        return _renamed(thread), _renamed(step)
    return thread, step


def _renamed(parts: Parts) -> Parts:
    return defaultdict(Tally, {_IN_TENSORFLOW.get(kind, kind): parts[kind] for kind in parts})


def _traced_kind(phase: str, stack: Stack, on_gpu: bool, sees_loader: bool) -> Kind:
    activity = activity_of(stack, True, on_gpu)
    if phase != "wait" and activity is Activity.CHECKPOINT:
        return kinds.CHECKPOINTS  # with the copies from the device that saving makes
    if phase in _BLOCKING or phase == "reduce":
        return _BLOCKING.get(phase, kinds.COLLECTIVES)
    # On a GPU the host only queues a collective, whose cost shows on the device.
    if activity in BY_ACTIVITY and not (on_gpu and activity is Activity.COLLECTIVE):
        return BY_ACTIVITY[activity]
    if phase != "between" or activity in MODEL_WORK:
        return usual_kind(phase)
    return kinds.OWN_CODE if sees_loader else kinds.UNEXPLAINED
