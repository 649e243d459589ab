"""The one way to run a capability, for every front end."""

import pkgutil
import threading
from collections import deque
from collections.abc import AsyncIterator, Mapping
from concurrent.futures import Future
from dataclasses import dataclass, replace
from typing import Any

import msgspec

from stoker.advisor.capabilities.base import Arguments, Capability, Context, NewRun, Progress
from stoker.advisor.redaction import REDACTED, redact, redacted
from stoker.advisor.report import saved
from stoker.advisor.report.schema import Report
from stoker.tools.errors import StokerError, UsageError

# Nobody can review more than this before approving it.
MAX_APPROVAL_CHARS = 4000
MAX_DIFF_APPROVAL_CHARS = 16_000
POLL_S = 0.05


@dataclass(frozen=True)
class Call:
    """One use of a capability, whoever asked for it."""

    capability: Capability[Any]
    arguments: Arguments

    @classmethod
    def unchecked(cls, capability: Capability[Any], values: Mapping[str, Any]) -> "Call":
        """Returns a call with a chat's defaults, and reads no file to describe it."""
        # Models send null for "no opinion", which must not lift a time limit.
        given = {name: value for name, value in values.items() if value is not None}
        return cls(capability, capability.parse({**capability.chat_defaults, **given}))

    @classmethod
    def parse(cls, capability: Capability[Any], values: Mapping[str, Any]) -> "Call":
        """Returns a call with a chat's defaults, refusing one that a user could not review."""
        call = cls.unchecked(capability, values)
        paths = getattr(call.arguments, "paths", None) or ()
        if "-" in (*paths, getattr(call.arguments, "patch", "")):
            raise UsageError("A chat cannot read standard input. Give the path of a file.")
        approval = call.approval or ""
        most_chars, step = (
            (MAX_DIFF_APPROVAL_CHARS, "Make the change smaller.")
            if capability.shows_diff
            else (MAX_APPROVAL_CHARS, "Put the command in a script.")
        )
        if len(approval) > most_chars:
            raise UsageError(f"That is too long to review (over {most_chars} characters). {step}")
        if approval and REDACTED in repr(call.arguments):
            raise UsageError(
                "A secret was removed from that command, so it cannot run as written. Type it "
                "after /run, or export the secret before starting Stoker and leave it out."
            )
        return call

    @property
    def approval(self) -> str | None:
        """The text that the user must agree to. No argument can add a line, or hide a part."""
        if self.capability.approval is None:
            return None
        escaped = {
            name: _escape(value)
            for name, value in msgspec.structs.asdict(self.arguments).items()
            if isinstance(value, str)
        }
        return self.capability.approval(msgspec.structs.replace(self.arguments, **escaped))

    @property
    def title(self) -> str:
        words = [self.capability.name]
        for field in msgspec.structs.fields(self.arguments):
            if field.required:
                value = getattr(self.arguments, field.name)
                values = value if isinstance(value, list) else [str(value)]
                words += [each for each in values if isinstance(each, str)]
        return _escape(" ".join(words))


def invoke(call: Call, context: Context) -> Report:
    """Runs a call if it is approved, and returns its report, saved if it is of a new run.

    The report, the progress and a StokerError all come out redacted.
    """

    def show(progress: Progress) -> None:
        context.progress(replace(progress, text=redact(progress.text)))

    try:
        if (
            context.approved is not None
            and (text := call.approval)
            and text not in context.approved
        ):
            raise StokerError(f"Not run, because it is not approved as it now stands:\n{text}")
        handler = pkgutil.resolve_name(call.capability.handler)
        result: Report | NewRun = handler(call.arguments, replace(context, progress=show))
    except StokerError as error:
        error.args = (redact(str(error)),)
        raise
    if isinstance(result, NewRun):
        result = saved.save(result.report, result.evidence)
    return redacted(result)


class Task:
    """Runs `invoke` on a thread, for a front end that has an event loop."""

    def __init__(self, call: Call, context: Context) -> None:
        self._updates: deque[Progress] = deque()
        self._result: Future[Report] = Future()
        self._cancelled = context.cancelled
        context = replace(context, progress=self._updates.append)
        # A look-up may be stuck in a download, and is safe to abandon. A measurement is not.
        self._thread = threading.Thread(
            target=self._work, args=(call, context), daemon=not call.capability.is_measurement
        )
        self._thread.start()

    def _work(self, call: Call, context: Context) -> None:
        try:
            self._result.set_result(invoke(call, context))
        except Exception as error:
            self._result.set_exception(error)

    async def progress(self) -> AsyncIterator[Progress]:
        """Yields each update once, until the call has ended."""
        import asyncio  # a command has no other use for it

        while self._thread.is_alive() or self._updates:
            if self._updates:
                yield self._updates.popleft()
            else:
                await asyncio.sleep(POLL_S)

    async def result(self) -> Report:
        """Returns the report, or raises what `invoke` raised. Unread progress is dropped."""
        async for _ in self.progress():
            pass
        return self._result.result(timeout=0)

    def cancel(self) -> None:
        """Stops the call, and blocks until a measurement's processes are gone."""
        self._cancelled.set()
        if not self._thread.daemon:
            self._thread.join()


def _escape(text: str) -> str:
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)
