"""Python stacks, and time spent in them."""

from msgspec import Struct

FETCH_FILE = "/torch/utils/data/_utils/fetch.py"
_ANONYMOUS = ("<listcomp>", "<genexpr>", "<dictcomp>", "<setcomp>")


class Frame(Struct, frozen=True, array_like=True, gc=False):
    file: str
    line: int
    function: str
    # Outside the standard library and installed packages.
    is_users: bool = False
    source: str = ""
    qualified_name: str = ""


# Both run from the outermost frame inwards. The numbers index a process's table of frames.
Stack = tuple[Frame, ...]
FrameNumbers = tuple[int, ...]


class Sample(Struct, frozen=True, array_like=True, gc=False):
    """Estimated time in one stack. Only its proportion to other samples of its phase counts."""

    phase: str
    stack: FrameNumbers
    running_s: float
    blocked_s: float
    # The part of both in which the GPU had nothing to do.
    idle_s: float = 0
    # How often the thread was just seen to leave it, having had a busy GPU; and to find that idle.
    exits: float = 0
    idle_exits: float = 0
    # The part of `blocked_s` at a lock or a condition, the GIL included, if the kernel says.
    locked_s: float = 0

    @property
    def is_locked(self) -> bool:
        return self.locked_s > self.blocked_s / 2


def users_frame(stack: Stack) -> Frame | None:
    """Return the user's innermost frame. A comprehension is named for the function around it."""
    frames = [frame for frame in stack if frame.is_users]
    if not frames or frames[-1].function not in _ANONYMOUS:
        return frames[-1] if frames else None
    inner = frames[-1]
    outer = next((frame for frame in reversed(frames) if frame.function not in _ANONYMOUS), inner)
    return Frame(inner.file, inner.line, outer.function, True, inner.source, outer.qualified_name)


def runs_before(stack: Stack, other: Stack) -> bool:
    """Return whether `stack` comes first in the source of the function where the two part."""
    for mine, theirs in zip(stack, other, strict=False):
        if (mine.file, mine.function) != (theirs.file, theirs.function):
            return True  # called from one line, as in model(prepare(batch))
        if mine.line != theirs.line:
            return mine.line < theirs.line
    return False


def inside_fetch(stack: Stack) -> Stack:
    """Return the frames from the fetcher inwards. A forked worker's outer ones are its parent's."""
    depth = next((n for n, frame in enumerate(stack) if frame.file.endswith(FETCH_FILE)), None)
    return () if depth is None else stack[depth:]
