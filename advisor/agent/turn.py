"""What an advisor can do during one turn: speak, ask for approval, and run capabilities."""

import threading

from msgspec import structs

from stoker.advisor.agent.events import (
    ApprovalAnswered,
    Event,
    Listener,
    Notice,
    ReplyText,
    ToolFailed,
    ToolFinished,
    ToolProgress,
    ToolStarted,
    Unattended,
)
from stoker.advisor.agent.transcript import Transcript
from stoker.advisor.capabilities.base import Context
from stoker.advisor.capabilities.invoke import Call, Task
from stoker.advisor.redaction import redact
from stoker.advisor.report.schema import Report
from stoker.advisor.user_code import files_named_by
from stoker.tools.errors import AllowanceNeeded, StokerError


class Turn:
    def __init__(
        self, transcript: Transcript, listener: Listener, cancelled: threading.Event
    ) -> None:
        self.transcript = transcript
        self.cancelled = cancelled
        self._listener = listener
        # --yes approves what the user could foresee, and a server that turns up is not that.
        self.is_attended = not isinstance(listener, Unattended)
        # What `invoke` may run, by the text that the user agreed to.
        self.approved: set[str] = set()
        self._measuring: Task | None = None
        self._can_save = True

    @property
    def is_measuring(self) -> bool:
        return self._measuring is not None

    async def emit(self, event: Event) -> None:
        self.transcript.add(event)
        await self._listener.show(self.transcript.shown(event))
        if not isinstance(event, ReplyText | ToolProgress):
            await self.save()

    async def save(self) -> None:
        if not self._can_save or not self.transcript.messages():
            return
        try:
            self.transcript.save()
        except OSError as error:
            self._can_save = False
            await self._listener.show(
                Notice(f"This turn is not saved: {error}. Set XDG_STATE_HOME to a writable folder.")
            )

    async def approve(self, call: Call) -> bool:
        description = call.approval
        return description is None or await self.ask(description)

    async def ask(self, description: str) -> bool:
        approved = await self._listener.approve(description)
        (self.approved.add if approved else self.approved.discard)(description)
        await self.emit(ApprovalAnswered(description, approved))
        return approved

    async def ask_to_share(self, description: str) -> bool:
        """Asks to send source code to the model, which approves no call."""
        return await self.ask(description)

    async def run(self, call: Call, *, drawn: bool = False) -> Report:
        """Runs an approved call. A failure is shown, then raised as a ToolError."""
        try:
            return await self._run(call, drawn)
        except ToolError as error:
            if not (isinstance(need := error.__cause__, AllowanceNeeded) and self.is_attended):
                raise
            wider = Call(call.capability, structs.replace(call.arguments, **need.arguments))
            if not await self.approve(wider):
                raise
        return await self.run(wider, drawn=drawn)

    async def _run(self, call: Call, drawn: bool) -> Report:
        self.raise_if_cancelled()
        await self.emit(ToolStarted(call.title))
        fixed, is_measurement = self.transcript.fixed(), call.capability.is_measurement
        named = files_named_by(self.transcript.measurements())
        task = Task(
            call,
            Context(
                cancelled=self.cancelled, fixed=fixed, approved=self.approved, named_files=named
            ),
        )
        self._measuring = task if is_measurement else None
        try:
            report = await self._follow(task)
        except Exception as error:
            reason = explain(error)
            await self.emit(ToolFailed(reason))
            raise ToolError(reason) from error
        else:
            await self.emit(ToolFinished(report, drawn or is_measurement, is_measurement))
            return self.transcript.constrained(report)
        finally:
            self._measuring = None

    async def _follow(self, task: Task) -> Report:
        try:
            async for update in task.progress():
                await self.emit(ToolProgress(update.text, update.alert))
        except BaseException:
            task.cancel()
            raise
        return await task.result()

    def raise_if_cancelled(self) -> None:
        if self.cancelled.is_set():
            raise StokerError("Cancelled.")

    def stop_and_wait(self) -> None:
        """Blocks until the job's processes are gone. It needs no event loop."""
        self.cancelled.set()
        if self._measuring:
            self._measuring.cancel()


class ToolError(StokerError):
    """A call's failure that the user has already seen, as a ToolFailed event."""


def explain(error: Exception) -> str:
    """Returns what to tell the user of an error, whether or not Stoker foresaw it."""
    if isinstance(error, StokerError):
        return str(error)
    return redact(f"Stoker hit an unexpected {type(error).__name__}: {error}. Please report it.")
