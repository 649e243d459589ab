"""What a stack is doing, and on which of the user's lines.

That is told from the libraries that it is in and, as native calls leave no frame, from the text of
its last line. The names of the user's own functions play no part.
"""

import re
from collections import Counter
from collections.abc import Sequence
from enum import Enum, auto
from functools import lru_cache

from stoker.advisor.report.schema import Location
from stoker.tools.evidence.processes import LoaderRecord, ProcessRecord
from stoker.tools.evidence.readings import CodeLine
from stoker.tools.evidence.stacks import Frame, Stack, users_frame


class Activity(Enum):
    """What the training thread does, in order of precedence where one stack shows several."""

    GARBAGE = auto()
    COMPILING = auto()
    ANOMALY_CHECKS = auto()
    CHECKPOINT = auto()
    COLLECTIVE = auto()
    LOADER = auto()
    LOGGING = auto()
    SYNC = auto()
    COPY = auto()
    AUGMENTING = auto()
    MODEL = auto()
    TRAINING_LIBRARY = auto()
    TENSOR_MATH = auto()
    OTHER = auto()


_PASSES_ON = re.compile(r"super\(.*\)\.__init__\(\*\w+, \*\*\w+\)")
# Matched against "path:function" of library frames.
_LIBRARIES = {
    Activity.GARBAGE: r"^<garbage collector>",
    Activity.COMPILING: r"/torch/_dynamo/convert_frame\.py|/torch/_inductor/compile_fx\.py"
    r"|/tracing_compilation\.py:_create_concrete_function$|/jax/_src/compiler\.py",
    Activity.ANOMALY_CHECKS: r"/torch/fx/traceback\.py:format_stack",
    Activity.CHECKPOINT: r"/torch/serialization\.py:save$|/torch/distributed/checkpoint/"
    r"|/orbax/|/flax/training/checkpoints\.py"
    r"|/safetensors/.*:save|/numpy/lib/.*:savez?(_compressed)?$|/joblib/.*:dump$"
    r"|:(_?save_checkpoint|save_pretrained|save_state)$|/nn/modules/module\.py:state_dict$"
    r"|/(tensorflow/python/(checkpoint|saved_model)|keras/src/saving)/.*:_?(save|write$)",
    Activity.COLLECTIVE: r"/torch/distributed/(c10d_logger|_functional_collectives)\.py"
    r"|/distributed_c10d\.py:(all_|reduce|broadcast|gather|scatter|send|recv|.*barrier)"
    r"|/nn/parallel/distributed\.py:(_distributed_broadcast_coalesced|_sync_.*buffers)$",
    Activity.LOADER: r"/torch/utils/data/dataloader\.py|/stateful_dataloader\.py",
    Activity.LOGGING: r"/(logging|tqdm|tensorboard|tensorboardX|wandb|mlflow|loguru|rich"
    r"|matplotlib|comet_ml|neptune)/|lightning.*/(loggers|progress)/"
    r"|keras/.*/progbar\.py|/tensorflow/.*/summary_ops_v2\.py",
    Activity.SYNC: r"/torch/cuda/.*:synchronize$|/tensorflow/python/framework/ops\.py:_numpy$",
    Activity.COPY: r":(move_data_to_device|send_to_device|_prepare_input)$",
    Activity.AUGMENTING: r"/torchvision/transforms/|/kornia/augmentation/|/torchaudio/transforms/",
    Activity.MODEL: r"/torch/nn/modules/module\.py:_call_impl$|/torch/_dynamo/eval_frame\.py"
    r"|/torch/cuda/graphs\.py|/tensorflow/python/eager/polymorphic_function/"
    r"|keras/.*/(base_)?layer\.py:__call__$",
    Activity.TRAINING_LIBRARY: r"/torch/(optim|autograd|amp|_functorch|nn/utils)/"
    r"|/nn/modules/module\.py:zero_grad$|keras/src/(optimizers|losses|metrics)/"
    r"|/tensorflow/python/(eager/backprop\.py|distribute/)|/(jax|optax|flax)/",
    Activity.TENSOR_MATH: r"/torch/(nn/)?functional\.py|/tensorflow/python/ops/",
}
# Matched against the text of the innermost line.
_CALLS = {
    Activity.CHECKPOINT: r"\b(pickle\.dump|torch\.save|os\.fsync)\(",
    # Keras drops the last epoch's iterator there, and waits for its threads to end.
    Activity.LOADER: r"\biterator in epoch_iterator\b",
    Activity.LOGGING: r"\bprint\(|\.(write|writelines|writerow|flush)\(",
    Activity.SYNC: r"\.(item|cpu|tolist|numpy|synchronize|block_until_ready)\(\)|\.to\(['\"]cpu",
    Activity.COPY: r"\.(to|cuda|pin_memory)\(",
    Activity.TENSOR_MATH: r"\S @ \S|\.(mm|bmm|matmul|addmm|einsum)\(|\bF\.\w+\(",
}
_HANDLE_WAIT = re.compile(r"\.wait\(\)")


@lru_cache(maxsize=100_000)
def _of_library(frame: Frame) -> frozenset[Activity]:
    text = "" if frame.is_users else f"{frame.file}:{frame.function}"
    return frozenset(kind for kind, pattern in _LIBRARIES.items() if re.search(pattern, text))


@lru_cache(maxsize=100_000)
def _of_call(source: str) -> frozenset[Activity]:
    code = source.partition(" #")[0]
    return frozenset(kind for kind, pattern in _CALLS.items() if re.search(pattern, code))


@lru_cache(maxsize=100_000)
def activity_of(
    stack: Stack, distributed: bool, on_gpu: bool, gpu_is_idle: bool = False
) -> Activity:
    if not stack:
        return Activity.OTHER
    callees = after_users_code(stack)
    # A progress bar or a decorator that merely encloses the user's code is not what runs.
    found = {kind for frame in stack for kind in _of_library(frame)} - {Activity.LOGGING}
    found |= {kind for frame in callees for kind in _of_library(frame)}
    found |= _of_call(stack[-1].source)
    if _HANDLE_WAIT.search(stack[-1].source) and "/threading.py" not in stack[-1].file:
        found.add(Activity.COLLECTIVE)
    if not distributed:
        found.discard(Activity.COLLECTIVE)
    if not on_gpu:
        found.discard(Activity.COPY)
    elif gpu_is_idle:
        found.discard(Activity.SYNC)  # whatever the line spells, there is nothing to wait for
    elif Activity.SYNC in found:
        found.discard(Activity.LOGGING)  # print(loss.item()) waits for the GPU, not the terminal
    return min(found, key=lambda kind: kind.value, default=Activity.OTHER)


def after_users_code(stack: Stack) -> Sequence[Frame]:
    """Returns the library frames that the user's innermost line called."""
    last = max((depth for depth, frame in enumerate(stack) if frame.is_users), default=-1)
    return stack[last + 1 :]


def passes_through(stack: Sequence[Frame], pattern: re.Pattern[str]) -> bool:
    """Returns whether the "path:function" of any library frame matches."""
    return any(
        not frame.is_users and pattern.search(f"{frame.file}:{frame.function}") for frame in stack
    )


def as_location(frame: Frame | CodeLine) -> Location:
    return Location(file=frame.file, line=frame.line, function=frame.function, source=frame.source)


def locate(stack: Stack) -> Location | None:
    frame = users_frame(stack)
    return as_location(frame) if frame else None


def up_to_its_caller(built_at: Stack) -> Stack:
    """Returns a loader's stack without the subclasses that only pass their arguments on."""
    frames = [frame for frame in built_at if frame.is_users]
    while frames[1:] and _PASSES_ON.search(frames[-1].source):
        built_at = built_at[: built_at.index(frames.pop())]
    return built_at


def locate_loader(trainer: ProcessRecord, loader: LoaderRecord) -> Location | None:
    """Returns the user's line that chose a loader's settings."""
    return locate(up_to_its_caller(trainer.resolve(loader.built_at)))


class Tally:
    """Time, and the lines of the user's on which it was spent."""

    def __init__(self) -> None:
        self.seconds = 0.0
        self._lines: Counter[Frame | None] = Counter()

    def add(self, frame: Frame | None, seconds: float) -> None:
        self.seconds += seconds
        self._lines[frame] += seconds  # type: ignore[assignment]

    def absorb(self, other: "Tally", factor: float = 1) -> None:
        for frame, seconds in other._lines.items():
            self.add(frame, seconds * factor)

    def lines(self) -> list[tuple[Location, float]]:
        return [(as_location(frame), time) for frame, time in self._lines.most_common() if frame]

    def location(self) -> Location | None:
        """Returns the costliest line of the costliest function."""
        functions: Counter[tuple[str, str]] = Counter()
        for frame, seconds in self._lines.items():
            if frame:
                functions[frame.file, frame.function] += seconds
        if not functions:
            return None
        costliest = functions.most_common(1)[0][0]
        return next(line for line, _ in self.lines() if (line.file, line.function) == costliest)
