"""Tracebacks, and the lines that well-known failures leave in a log."""

import re
from collections import Counter
from collections.abc import Iterator
from itertools import islice

from stoker.tools.evidence.job import JobEvidence
from stoker.tools.evidence.readings import LoggedError, Readings
from stoker.tools.evidence.stacks import Frame
from stoker.tools.readers.content import Document
from stoker.tools.readers.formats import evidence_of, reads
from stoker.tools.readers.frames import frame_of, users_line

MAX_ERRORS = 20
_MAX_CHARS = 300

_FRAME = re.compile(r'File "([^"]{1,500})", line (\d{1,9}),? in (\S+)')
_EXCEPTION = re.compile(
    r"(?<![\w.])[\w.]{0,80}"
    r"(?:Error|Exception|Interrupt|SystemExit|StopIteration|\.Empty|\.[a-zA-Z]{0,20}Timeout)(?::|$)"
)
# These are also printed without a traceback.
_KNOWN_LINES = (
    r"Unexpected bus error encountered",
    r"DataLoader worker \(pid",
    r"Bus error \(core dumped\)",
    r"\[Errno 24\] Too many open files",
    r"Too many open files(?:\. Communication| \(24\))",
    r"Error: (?:received 0 items of ancdata|unable to (?:write to file </torch_|\w+ shared mem))",
    r"Watchdog caught collective operation timeout",
    r"Error: DataLoader timed out after",
    r"Timed out waiting \d+ms for (?:recv|send)",
    r"Detected \d+ oom[-_]kill event",
    r"detected \d+ oom[-_]kill event",
    r"Out of memory: Killed process",
)
_WELL_KNOWN = re.compile("|".join(_KNOWN_LINES))
_RANK = re.compile(r"\[[Rr]ank ?(\d{1,6})\]")
_OF_RANKS = (r"\[rank", "distributed", "nccl", "gloo", "srun", "mpirun", r"/spawn\.py")
_OPENING = "Traceback (most recent call last)"
_CHAINED = ("During handling of the above", "was the direct cause")
_TRAINING = re.compile(r"(?i)(?:loss|time)\w*[\"':= ]{1,4}\d+\.\d|\d ?(?:it/s|s/it|s/step)")
# Fewer may be other ranks' last words.
_TRAINING_LINES = 10
_BANNER_WITHIN_LINES = 200


@reads("traceback", strength=70)
def read_traceback(document: Document) -> JobEvidence | None:
    has_known = document.mentions(*map(str.lower, _KNOWN_LINES))
    if not has_known and not _FRAME.search(document.text):
        return None
    lines = document.labelled_lines
    has_ranks = document.mentions(*_OF_RANKS)
    errors: list[LoggedError] = []
    last_run, after_error, has_ended = 0, 0, False
    for number, error, is_fatal in _errors(document, has_known):
        between = lines[after_error:number]
        is_chained = any(link in line for line in between for link in _CHAINED)
        # One process dies once, so a second such traceback is another run's.
        is_alone = not has_ranks or "spawn.Process" in error.text  # the ranks' parent
        dies_again = is_fatal and has_ended and is_alone and not is_chained
        if errors and (dies_again or _starts_again(lines[0], between) or _trains(between)):
            last_run, has_ended = len(errors), False
        errors.append(error)
        after_error, has_ended = number + 1, has_ended or is_fatal
    if not errors:
        if _OPENING not in document.text:
            return None
        raise document.fault("has a traceback that is cut off before its error")
    last_run = len(errors) if _trains(lines[after_error:]) else last_run
    known_first = sorted(errors[last_run:], key=lambda error: not _WELL_KNOWN.search(error.text))
    earlier = _distinct(errors[:last_run][::-1])
    return evidence_of(Readings(errors=_distinct(known_first), earlier_errors=earlier))


def _errors(document: Document, has_known: bool) -> Iterator[tuple[int, LoggedError, bool]]:
    """Yields each error with its line's number, and whether it came up through a whole script."""
    # Ranks print at once, so each has a stack of its own.
    stacks: dict[int | None, list[Frame]] = {}
    before = ""
    for number, labelled in enumerate(document.labelled_lines):
        is_known = has_known and _WELL_KNOWN.search(labelled)
        if not (is_known or 'File "' in labelled or any(stacks.values())):
            continue
        line = _RANK.sub("", labelled).lstrip(">: \t").rstrip()
        rank = int(label[1]) if (label := _RANK.search(labelled)) else None
        stack = stacks.setdefault(rank, [])
        start = _EXCEPTION.search(line) if stack or is_known else None
        if _OPENING in line:
            stack.clear()
        elif frame := _FRAME.search(line):
            stack.append(frame_of(frame[1], int(frame[2]), frame[3]))
        elif stack and _FRAME.search(before) and not (start and start.start() == 0):
            stack[-1] = frame_of(stack[-1].file, stack[-1].line, stack[-1].function, line)
        elif start := start or _WELL_KNOWN.search(line):
            text = line[start.start() :][:_MAX_CHARS]
            error = LoggedError(
                source=document.name, text=text, rank=rank, raised_at=users_line(tuple(stack))
            )
            yield number, error, any(frame.function == "<module>" for frame in stack)
            stack.clear()
        before = line


def _starts_again(first_line: str, lines: list[str]) -> bool:
    """Returns whether the log's first line comes again, with other figures."""
    is_banner = not re.search(r"(?i)traceback|error|rank|file|loss|^\W*$", first_line)
    return is_banner and _words(first_line) in map(_words, lines[:_BANNER_WITHIN_LINES])


def _trains(lines: list[str]) -> bool:
    """Returns whether a line of training repeats. A tracker's summary names each figure once."""
    found = islice(filter(None, map(_TRAINING.search, lines)), 20 * _TRAINING_LINES)
    starts = Counter(re.sub(r"[\W\d]", "", each.string[: each.end()]) for each in found)
    return max(starts.values(), default=0) >= _TRAINING_LINES


def _distinct(errors: list[LoggedError]) -> list[LoggedError]:
    """Returns each error once, as every rank and worker repeats it with numbers of its own."""
    first = {_words(error.text): error for error in reversed(errors)}
    return [error for error in errors if first[_words(error.text)] is error][:MAX_ERRORS]


def _words(line: str) -> str:
    return re.sub(r"\d+", "", line)
