"""A conversation's events, kept in a folder that only its owner can read."""

import os
import secrets
from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Literal, TypeVar

import msgspec

from stoker.advisor.agent.constraints import constraints_of
from stoker.advisor.agent.events import (
    Event,
    ReplyText,
    TokensUsed,
    ToolFinished,
    ToolProgress,
    UserSaid,
)
from stoker.advisor.folders import state_folder
from stoker.advisor.judging.fixes import within
from stoker.advisor.redaction import redacted
from stoker.advisor.report.saved import has_pending_diff
from stoker.advisor.report.schema import Report
from stoker.advisor.report.text import shortened
from stoker.tools.errors import StokerError, UsageError

_FILE_NAME = "transcript.json"
_TITLE_CHARS = 50
EventT = TypeVar("EventT", bound=Event)


class _Saved(msgspec.Struct):
    format: Literal[1]
    events: list[Event]


class Transcript:
    def __init__(self, folder: Path, events: list[Event]) -> None:
        self.folder = folder
        self.events = events
        self._redacted: list[Event] = []

    @classmethod
    def new(cls) -> "Transcript":
        name = f"{datetime.now(UTC):%Y%m%d-%H%M%S}-{secrets.token_hex(3)}"
        return cls(_conversations_folder() / name, [])

    @classmethod
    def last(cls) -> "Transcript | None":
        return next(map(cls._read, _saved_paths()), None)

    @classmethod
    def open(cls, name: str) -> "Transcript":
        """Returns the saved conversation whose ID ends with `name`."""
        paths = [path for path in _saved_paths() if path.parent.name.endswith(name)]
        if len(paths) != 1:
            problem = "More than one conversation matches" if paths else "There is no conversation"
            raise UsageError(f"{problem} {name}. In the chat, /resume lists them.")
        return cls._read(paths[0])

    @classmethod
    def recent(cls, limit: int = 10) -> "list[Transcript]":
        """Returns saved conversations, the latest first, passing over damaged and empty ones."""
        found: list[Transcript] = []
        for path in _saved_paths():
            with suppress(StokerError):
                if (transcript := cls._read(path)).messages():
                    found.append(transcript)
            if len(found) == limit:
                break
        return found

    @classmethod
    def _read(cls, path: Path) -> "Transcript":
        try:
            return cls(path.parent, msgspec.json.decode(path.read_bytes(), type=_Saved).events)
        except (OSError, ValueError, msgspec.DecodeError) as error:
            raise StokerError(
                f"Cannot continue the conversation in {path}: {error}. It is damaged, or from "
                "another version of Stoker. Run `stoker` without -c to start a new one."
            ) from error

    @property
    def id(self) -> str:
        return self.folder.name

    @property
    def title(self) -> str:
        """The start of the conversation's first message."""
        return shortened(" ".join(next(iter(self.messages()), "")[:200].split()), _TITLE_CHARS)

    def events_of(self, kind: type[EventT]) -> list[EventT]:
        return [event for event in self.events if isinstance(event, kind)]

    def messages(self) -> list[str]:
        return [event.text for event in self.events_of(UserSaid)]

    def tokens(self) -> TokensUsed | None:
        """Returns the sum of the tokens that the model's server has reported, if it has."""
        uses = [e for e in self.events_of(TokensUsed) if e.input_tokens is not None]
        if not uses:
            return None
        return TokensUsed(
            sum(use.input_tokens or 0 for use in uses), sum(use.output_tokens or 0 for use in uses)
        )

    def add(self, event: Event) -> None:
        previous = self.events[-1] if self.events else None
        if isinstance(event, ReplyText) and isinstance(previous, ReplyText):
            self.events[-1] = ReplyText(previous.text + event.text)
        elif not isinstance(event, ToolProgress) or event.alert:
            self.events.append(event)

    def save(self) -> None:
        # Each event is redacted once, except the last, which may be a reply that has grown.
        settled = max(len(self._redacted) - 1, 0)
        self._redacted[settled:] = redacted(self.events[settled:])
        draft = self.private_file(f"draft-{os.getpid()}")
        draft.write_bytes(msgspec.json.encode({"format": 1, "events": self._redacted}))
        draft.replace(self.folder / _FILE_NAME)

    def private_file(self, name: str) -> Path:
        self.folder.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        self.folder.mkdir(mode=0o700, exist_ok=True)
        path = self.folder / name
        path.touch(mode=0o600)
        return path

    def fixed(self) -> frozenset[str]:
        """Returns all that the user has said cannot change."""
        return frozenset().union(*(each.subjects for each in constraints_of(self.events)))

    def constrained(self, report: Report) -> Report:
        """Returns a report as it is shown. It is kept whole, as a constraint can be lifted."""
        return within(report, self.fixed()) if report.plan else report

    def shown(self, event: Event) -> Event:
        if isinstance(event, ToolFinished):
            return msgspec.structs.replace(event, report=self.constrained(event.report))
        return event

    def measurements(self) -> list[Report]:
        runs = [e.report for e in self.events_of(ToolFinished) if e.measurement]
        fixed = self.fixed()
        return [within(run, fixed) for run in runs]

    def last_measurement(self) -> Report | None:
        return next(reversed(self.measurements()), None)

    def last_advice(self) -> Report | None:
        """Returns the last measurement that judged a job, which a comparison, say, does not."""
        advised = [run for run in self.measurements() if run.verdict or run.plan or run.ruled_out]
        return advised[-1] if advised else self.last_measurement()

    def winner(self) -> Report | None:
        """Returns the best fix of the last turn that proved one, unless one was applied since."""
        runs: list[Report] = []
        for event in reversed(self.events):
            if isinstance(event, UserSaid) and best_fix(runs):
                break
            if isinstance(event, ToolFinished):
                if event.report.command == "apply":
                    break
                runs.insert(0, self.constrained(event.report))
        return best_fix(runs)

    def last_topic(self) -> tuple[str, Report] | None:
        """Returns the last message for which guides were found, and that search's report."""
        topic, question = None, ""
        for event in self.events:
            if isinstance(event, UserSaid):
                question = event.text
            elif isinstance(event, ToolFinished) and event.report.hits:
                topic = question, event.report
        return topic

    def reports_since_last_reply(self) -> list[Report]:
        """Returns the reports that no advisor has seen, from slash commands and cancelled turns."""
        reports: list[Report] = []
        for event in reversed(self.events):
            if isinstance(event, ReplyText):
                break
            if isinstance(event, ToolFinished):
                reports.insert(0, self.constrained(event.report))
        return reports


def best_fix(runs: Sequence[Report]) -> Report | None:
    """Returns the run with the fastest proven diff for the job that last got one."""
    fixes = [
        (run, (run.job.command, run.job.cwd)) for run in runs if run.job and has_pending_diff(run)
    ]
    rivals = [run for run, job in fixes if job == fixes[-1][1]]
    return max(rivals, key=lambda run: run.plan[0].speedup or 0, default=None)


def _saved_paths() -> list[Path]:
    paths = _conversations_folder().glob(f"*/{_FILE_NAME}")
    return sorted(paths, key=lambda path: path.stat().st_mtime_ns, reverse=True)


def _conversations_folder() -> Path:
    return state_folder() / "conversations"
