"""The user's consent to send a folder's source code to a model's server."""

import hashlib
from contextlib import suppress
from pathlib import Path

from stoker.advisor.agent.events import ApprovalAnswered
from stoker.advisor.agent.turn import Turn
from stoker.advisor.config import ModelSettings
from stoker.advisor.folders import state_folder
from stoker.advisor.report.schema import Excerpt, Report
from stoker.advisor.report.text import printable
from stoker.advisor.user_code import UserCode, files_named_by


class Sharing:
    """Asks once for each folder and host. A yes that a person gave outlasts the conversation."""

    def __init__(self, model: ModelSettings, turn: Turn) -> None:
        self._host = model.host
        self._turn = turn
        self._turn_start = len(turn.transcript.events)

    def code(self) -> UserCode:
        return UserCode(files_named_by(self._turn.transcript.measurements()))

    async def allows(self, folder: Path, *, asks_again: bool = True) -> bool:
        """Returns the user's answer. A no holds for this turn, and unless `asks_again`, for all."""
        question = printable(
            f"Send source code from {folder} to {self._host}.\n"
            "The model can then read and search it, except for dotfiles, ignored files and keys. "
            "Secrets are redacted."
        )
        events = self._turn.transcript.events
        record = state_folder() / "shared-folders" / hashlib.sha256(question.encode()).hexdigest()
        if record.exists() or ApprovalAnswered(question, True) in events:
            return True
        if ApprovalAnswered(question, False) in events[self._turn_start if asks_again else 0 :]:
            return False
        is_allowed = await self._turn.ask_to_share(question)
        if is_allowed and self._turn.is_attended:
            with suppress(OSError):  # it is then asked again in the next conversation
                record.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
                record.write_text(question, encoding="utf-8")
        return is_allowed

    async def around_findings(self, report: Report) -> list[Excerpt]:
        code = self.code()
        return [
            excerpt
            for excerpt in code.around_findings(report)
            if await self.allows(code.folder_of(excerpt.file), asks_again=False)
        ]
