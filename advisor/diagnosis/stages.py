"""Which stage of making a batch a stack is in, and what it waits for there."""

import re
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Literal, NamedTuple

from stoker.advisor.diagnosis.stacks import after_users_code, passes_through
from stoker.tools.evidence.stacks import FETCH_FILE, Frame, Stack, users_frame

Wait = Literal["lock", "manager", "program", "pool", "producer"]
# One holder, or one process, serves every worker in turn.
SHARED: tuple[Wait, ...] = ("lock", "manager")
# With this much of the time spent waiting for one of those, it sets the pace.
CONTENDED_SHARE = 0.3
# These may compute or may wait for storage themselves: only their CPU time tells.
HELPERS: tuple[Wait, ...] = ("program", "pool", "producer")
# What uses fewer cores than this, while it is waited for, is itself waiting.
BLOCKED_CORES = 0.4
# Threads that run for this much of the time between them can be waiting for each other's GIL.
GIL_CORES = 0.5
QUEUE = re.compile(r"/(queue|multiprocessing/queues)\.py:get$")
SLEEP = re.compile(r"\bsleep\(")

# Matched against "path:function" of library frames, in this order.
_WAITING_LIBRARIES: dict[Wait, re.Pattern[str]] = {
    "manager": re.compile(r"/multiprocessing/managers\.py"),
    "program": re.compile(r"/subprocess\.py|/(imageio_ffmpeg|moviepy|ffmpeg)/|/audioread/ffdec"),
    "pool": re.compile(
        r"/concurrent/futures/|/multiprocessing/pool\.py|/threading\.py:join$"
        # These hand their work to native threads.
        r"|/(pyarrow|polars|tokenizers|decord|torchcodec|onnxruntime)/|/transformers/tokenization_"
    ),
    "lock": re.compile(r"/multiprocessing/synchronize\.py:__enter__$|/filelock/.*:acquire$"),
}
# Matched against the user's line, where it calls native code.
_WAITING_CALLS: dict[Wait, re.Pattern[str]] = {
    "program": re.compile(r"\bos\.(system|popen|waitpid)\(|\.stdout\.read\w*\("),
    "pool": re.compile(r"\.(encode_batch\w*|read_row_groups?|to_table|to_batches)\("),
    "lock": re.compile(r"\.acquire\(|\b(flock|lockf)\("),
}
# A thread's lock leaves no frame. With code after the colon, the line may be running that.
_WITH_LOCK = re.compile(r"^\s*with [\w.]*((?<![a-zA-Z])(?i:r?lock)|Lock|(?i:mutex))\w*:\s*(#|$)")

_DECODERS = re.compile(
    r"/PIL/(ImageFile|\w+ImagePlugin)\.py|/PIL/Image\.py:open$|/torchvision/io/|/soundfile\.py"
    r"|/(imageio|av|decord|torchcodec|tifffile|pydicom|nibabel|json)/|/torchaudio/.*:load$"
    r"|/librosa/.*:load$|/(gzip|bz2|lzma)\.py|/torch/serialization\.py|/autodecode\.py"
)
_DECODING_CALLS = re.compile(r"\.(imdecode|imread|loads|decompress)\(|pickle\.load\(")
_READERS = re.compile(
    r"/(tarfile|socket|ssl|pathlib)\.py|/numpy/lib/.*:load$|/(h5py|lmdb|zarr|fsspec|http"
    r"|botocore|urllib3?|requests|pathlib)/|/pyarrow/(?!compute)"
)
_NETWORK = re.compile(r"/(fsspec|botocore|s3transfer|urllib3?|requests|httpx|grpc|google/cloud)/")
_READING_CALLS = re.compile(r"\b(open|read|pread|readinto|stat|listdir|fromfile)\(")
_TRANSFORM_LIBRARIES = re.compile(r"/(transforms|albumentations|\w*augment\w*)(/|\.py$)")
_CONTAINERS = ("Compose", "RandomApply", "RandomChoice", "OneOf", "Transform.")
_PINNING = re.compile(r"/_utils/pin_memory\.py")
_SAMPLING = re.compile(r":(_next_index)$")
IDLE = re.compile(r"/selectors\.py|/connection\.py:(_?poll|wait)$|/threading\.py:wait$")
# The innermost frame of a thread that waits for work, or to pass it on.
_BETWEEN_WORK = re.compile(
    r"/(threading|queue|selectors)\.py|/multiprocessing/(?!reduction)\w+\.py|/asyncio/base_events"
    r"|/concurrent/futures/|/ray/_private/worker\.py"
)
_AT_NATIVE_QUEUE = re.compile(r"\.(get|put)\(")
_WITH_OBJECT = re.compile(r"^with [\w.]+:\s*(#|$)|\.acquire\(")
# In the name of a function, or on its line, these say that a sleep there stands for a read.
_READING_WORDS = re.compile(
    r"(?<![a-z])(read|fetch|(down)?load|get_?(item|object)|look_?up|open|quer|request|remote"
    r"|stor(e|age)|disk|nfs|s3|network|latency|retry|backoff|iter|next|stream|source)",
    re.IGNORECASE,
)


@lru_cache(maxsize=100_000)
def wait_in(stack: Stack) -> Wait | None:
    """Returns what a stack waits for, where it shows that this may not be storage."""
    callees = after_users_code(stack)
    if stack and not callees:
        return next(
            (wait for wait, call in _WAITING_CALLS.items() if call.search(stack[-1].source)), None
        )
    if passes_through(callees, QUEUE):
        # A library's own queue is how it waits for the network.
        return "producer" if passes_through(callees[:1], QUEUE) else None
    return next(
        (wait for wait, path in _WAITING_LIBRARIES.items() if passes_through(callees, path)), None
    )


def is_at_lock(stack: Stack) -> bool:
    """Returns whether the stack is at any lock, even one that only a process's threads share."""
    return wait_in(stack) == "lock" or bool(stack and _WITH_LOCK.search(stack[-1].source))


@lru_cache(maxsize=100_000)
def is_idle(stack: Stack, is_locked: bool) -> bool:
    """Returns whether a thread only waits for another, for its work or to pass that on."""
    if not stack:
        return True
    last = stack[-1]
    if is_locked and _AT_NATIVE_QUEUE.search(last.source):
        return True
    polls = not last.is_users and SLEEP.search(last.source)
    if not (polls or passes_through([last], _BETWEEN_WORK)):
        return False
    callees = after_users_code(stack)
    return not passes_through(callees, _NETWORK) and wait_in(stack) not in ("program", "lock")


def blocked_kind(stack: Stack, is_locked: bool) -> str:
    """Returns "sleep" or "inner_lock" where a blocked stack shows that, and else "blocked"."""
    last = stack[-1]
    if is_at_lock(stack) or (is_locked and _WITH_OBJECT.search(last.source)):
        return "blocked" if passes_through(stack[-1:], _BETWEEN_WORK) else "inner_lock"
    if not SLEEP.search(last.source) or passes_through(after_users_code(stack), _READERS):
        return "blocked"
    words = f"{last.qualified_name or last.function} {last.source}"
    return (
        "blocked" if _READING_WORDS.search(re.sub(r"(?<=[a-z])(?=[A-Z])", "_", words)) else "sleep"
    )


class StageName(NamedTuple):
    kind: str
    name: str
    file: str = ""

    @property
    def is_waiting(self) -> bool:
        return self.kind in WAITING_KINDS


# The kinds of stage that take no CPU from a worker.
WAITING_KINDS = ("blocked", "sleep", "inner_lock", *SHARED)
_SAMPLER = StageName("sampler", "the sampler")
PINNING = StageName("pin", "pinning")


# Loaders that may lie behind a DataLoader, by the frames in which their batches are drawn.
Upstreams = Mapping[re.Pattern[str], StageName]


def stage_in_fetch(
    stack: Stack, blocked: bool, upstreams: Upstreams, is_locked: bool = False
) -> StageName:
    """Returns the stage of making a batch that a stack from inside the fetcher is in."""
    callees = after_users_code(stack)
    line = stack[-1].source if stack[-1].is_users else ""
    if stack[-1].file == "<garbage collector>":
        return StageName("garbage", "garbage collection")
    if upstream := _first_passed(callees, upstreams):
        return upstream
    wait = wait_in(stack)
    if wait and wait in SHARED:
        kind: str = wait
    elif "collate_fn" in stack[0].source:
        kind = "collate"
    elif blocked:
        kind = blocked_kind(stack, is_locked)
    elif wait and wait != "pool":
        kind = wait
    elif passes_through(callees, _DECODERS) or _DECODING_CALLS.search(line):
        kind = "decode"
    elif passes_through(callees, _READERS) or _READING_CALLS.search(line):
        kind = "read"
    else:
        kind = "transform"
    frame = users_frame(stack)
    name = (frame.qualified_name or frame.function) if frame else None
    if kind == "transform":
        name = _library_transform(stack) or name
    unowned = next((f for f in stack if not f.file.endswith(FETCH_FILE)), stack[0])
    name = name or unowned.qualified_name or unowned.function
    return StageName(kind, name.rpartition("<locals>.")[2], frame.file if frame else "")


def _library_transform(stack: Stack) -> str | None:
    """Returns the transform class inside a Compose, or else the library call on the user's line."""
    callees = [frame for frame in after_users_code(stack) if not frame.file.startswith("<")]
    for frame in callees:
        name = frame.qualified_name
        is_method = "." in name and not name.startswith(_CONTAINERS)
        if is_method and _TRANSFORM_LIBRARIES.search(frame.file):
            return name.partition(".")[0]
    if callees and len(callees) < len(stack) and "/PIL/" in callees[0].file:
        return callees[0].qualified_name or callees[0].function
    return None


def stage_in_trainer(stack: Stack, has_workers: bool, upstreams: Upstreams) -> StageName | None:
    """Returns the stage of the trainer's time in next(). None where it only waits for workers."""
    if stage := _first_passed(stack, {**upstreams, _SAMPLING: _SAMPLER, _PINNING: PINNING}):
        return stage
    if not has_workers:
        return StageName("loader", "the DataLoader itself")
    return None if passes_through(stack, IDLE) else StageName("hand-over", "receiving the batch")


def inside_loader(stack: Stack) -> Stack:
    """Returns the stack without the loop's frames, whose line is only `for batch in loader`."""
    depth = next((n for n, frame in enumerate(stack) if "/dataloader.py" in frame.file), 0)
    return stack[depth:]


def _first_passed(stack: Sequence[Frame], stages: Upstreams) -> StageName | None:
    return next((stage for frames, stage in stages.items() if passes_through(stack, frames)), None)
