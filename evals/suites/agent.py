"""Whether the advisor conducts a conversation well, with live tools and attachments."""

import hashlib
import os
import sys
from collections.abc import Callable, Iterator
from importlib.util import find_spec
from pathlib import Path
from unittest import mock

from stoker.advisor.agent import events
from stoker.advisor.agent.messages import read_attachments
from stoker.advisor.agent.model.reply_checks import unsupported_figures
from stoker.advisor.capabilities.base import Context
from stoker.advisor.config import ModelSettings, load_model_settings
from stoker.evals.case_files import DATA, read_lines
from stoker.evals.suite import CannotRun, Case, Options, Outcome, Suite, fingerprint
from stoker.evals.suites.agent_cases import Dialogue
from stoker.evals.suites.agent_checks import grade
from stoker.evals.suites.agent_user import Response, ScriptedUser
from stoker.evals.suites.contenders import (
    ALONE_PROMPT,
    GENERIC_ADVICE,
    NO_MODEL,
    WITH_STOKER,
    advisors_suite,
)

BUNDLED = DATA / "agent" / "cases.jsonl"
_NEEDS_MODEL = f"{NO_MODEL} --builtin scores the built-in advisor instead."

_Advisor = Callable[[Dialogue, Context], Iterator[Response]]


def load(options: Options) -> Suite:
    path = options.cases or BUNDLED

    def check(dialogue: Dialogue) -> None:
        for source in dialogue.files.values():
            if not (path.parent / source).is_file():
                raise ValueError(f"there is no file {source} beside the cases")

    dialogues = {each.id: each for each in read_lines(path, Dialogue, check)}
    if not options.builtin and not load_model_settings():
        return Suite([], {}, absent={WITH_STOKER: _NEEDS_MODEL})

    def contend(advisor: _Advisor, case: Case, scratch: Path, context: Context) -> Outcome:
        dialogue = dialogues[case.id]
        if not options.cases and _starts_jobs(dialogue) and not find_spec("torch"):
            raise CannotRun("Its job needs torch: install Stoker with the torch extra.")
        dialogue.lay_out(path.parent, scratch)
        # The bundled jobs' `python` is Stoker's own. The jobs of a user's cases keep theirs.
        folders = [os.path.dirname(sys.executable), os.environ.get("PATH", os.defpath)]
        search = os.pathsep.join(folders[:: -1 if options.cases else 1])
        with mock.patch.dict(os.environ, PATH=search):
            return grade(dialogue, list(advisor(dialogue, context)))

    cases = [
        Case(each.id, each.split, _fingerprint(each, path.parent), each.quick)
        for each in dialogues.values()
    ]
    return advisors_suite(
        cases, contend, options, with_stoker=_with_stoker, alone=_alone, generic=_generic
    )


def _fingerprint(dialogue: Dialogue, sources: Path) -> str:
    digests = []
    for source in dialogue.files.values():
        with (sources / source).open("rb") as file:
            digests.append(hashlib.file_digest(file, "sha256").hexdigest())
    return fingerprint(dialogue, digests)


def _starts_jobs(dialogue: Dialogue) -> bool:
    return any({"run", "tune"} & set(turn.measure) for turn in dialogue.turns)


def _with_stoker(
    model: ModelSettings | None, dialogue: Dialogue, context: Context
) -> Iterator[Response]:
    return map(ScriptedUser(model, context.cancelled).say, dialogue.turns)


def _alone(model: ModelSettings, dialogue: Dialogue, context: Context) -> Iterator[Response]:
    """It gets the attachments' text, and no tools."""
    from stoker.evals.completion import complete  # slow to import

    given: list[str] = []
    so_far = ""
    for turn in dialogue.turns:
        attached = [f"{each.path}:\n{each.text or ''}" for each in read_attachments(turn.attach)]
        given += [turn.say, *attached]
        so_far += "\n\n".join([f"User: {turn.say}", *attached])
        reply = complete(model, ALONE_PROMPT, so_far, context.cancelled)
        so_far += f"\n\nYou: {reply}\n\n"
        figures = unsupported_figures(reply, given)
        yield Response(reply, shown=[events.UnsupportedFigures(figures)] if figures else [])


def _generic(dialogue: Dialogue, context: Context) -> Iterator[Response]:
    return (Response(GENERIC_ADVICE) for _ in dialogue.turns)
