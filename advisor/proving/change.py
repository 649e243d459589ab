"""What is proposed for a job: other files, words for its command, variables or settings."""

import os
import re
import shlex
import subprocess
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

from stoker.advisor.proving.diffs import Files, content_of, make_diff
from stoker.tools.errors import UsageError
from stoker.tools.job.command import Command
from stoker.tools.trials.sandbox import Sandbox

_VARIABLE = re.compile(r"([A-Z_][A-Z0-9_]*)=(.*)")
_MAX_REVISION_BYTES = 100_000_000


@dataclass(frozen=True)
class Change:
    label: str = "as it is"
    files: Files = field(default_factory=dict)
    words: tuple[str, ...] = ()
    variables: dict[str, str] = field(default_factory=dict)
    # What no file or flag could carry. The probe sets it on the loaders of that class of data set.
    settings: dict[str, int | bool] = field(default_factory=dict)
    dataset: str = ""
    # Whether batches may come in another order, and whether a trial has read its workers' samples.
    may_reorder: bool = False
    has_checked_samples: bool = False
    # The files as they were. The user may edit them meanwhile, which no diff must undo.
    originals: Files = field(default_factory=dict, compare=False)

    def __post_init__(self) -> None:
        for path in self.files.keys() - self.originals.keys():
            self.originals[path] = content_of(path)

    @classmethod
    def of_words(cls, text: str) -> Self:
        """Takes NAME=value in capitals as a variable, and all else as words for the command."""
        try:
            words = shlex.split(text)
        except ValueError as error:
            raise UsageError(f"Cannot split --with into words: {error}.") from error
        if not words:
            raise UsageError("--with takes words to add to the command, such as '--workers 4'.")
        variables = {found[1]: found[2] for found in map(_VARIABLE.fullmatch, words) if found}
        added = tuple(word for word in words if not _VARIABLE.fullmatch(word))
        return cls(shlex.join(words), words=added, variables=variables)

    @classmethod
    def back_to(cls, revision: str, folder: Path) -> Self:
        """Returns the change that puts the working tree's tracked files back to a git revision."""
        top = Path(os.fsdecode(_git(folder, "rev-parse", "--show-toplevel")).rstrip("\n"))
        commit = _git(folder, "rev-parse", "--verify", "--end-of-options", f"{revision}^{{commit}}")
        listing = _git(
            top, "diff", "--raw", "-z", "--no-renames", "--no-abbrev", commit.decode().strip()
        )
        entries = os.fsdecode(listing).split("\0")
        files: Files = {}
        for line, name in zip(entries[::2], entries[1::2], strict=False):
            old_mode, new_mode, blob, *_ = line.lstrip(":").split()
            if {old_mode[:3], new_mode[:3]} - {"100", "000"}:
                raise UsageError(f"{name} is a link or a submodule, and differs from {revision}.")
            is_new = old_mode.startswith("000")
            filtered = ("cat-file", "--filters", f"--path={name}", blob)
            files[top.resolve() / name] = None if is_new else _git(top, *filtered)
            if sum(len(each or b"") for each in files.values()) > _MAX_REVISION_BYTES:
                raise UsageError(f"Over 100 MB of files differ from {revision}.")
        if not files:
            raise UsageError(
                f"No tracked file differs from {revision}, so there is nothing to prove."
            )
        return cls(revision, files)

    def then(self, later: "Change") -> Self:
        """Returns both changes as one. `later` was made on top of this one."""
        is_first = not (self.files or self.words or self.variables or self.settings)
        return replace(
            self,
            label=later.label if is_first else f"{self.label}, {later.label}",
            files=self.files | later.files,
            originals=later.originals | self.originals,
            words=self.words + later.words,
            variables=self.variables | later.variables,
            settings=self.settings | later.settings,
            dataset=later.dataset or self.dataset,
            may_reorder=self.may_reorder or later.may_reorder,
            has_checked_samples=later.has_checked_samples,
        )

    def command(self, original: Command) -> Command:
        """Returns the command with the change's words, each in place of one that sets the same."""
        words, added = list(original.words), list(self.words)
        for place, word in enumerate(original.words):
            name, has_value, _ = word.partition("=")
            if has_value and (later := [each for each in added if each.startswith(f"{name}=")]):
                words[place] = added.pop(added.index(later[0]))
            elif word.startswith("--") and word in added[:-1] and words[place + 1 :]:
                at = added.index(word)
                if not (added[at + 1].startswith("-") or words[place + 1].startswith("-")):
                    words[place + 1] = added[at + 1]
                    del added[at : at + 2]
        return Command(words + added, original.cwd, original.variables | self.variables)

    def in_sandbox(self, sandbox: Sandbox) -> Sandbox:
        return replace(sandbox, command=self.command(sandbox.command), files=self.files)

    def diff(self, folder: Path) -> str | None:
        """Returns a diff that gives exactly these files, or None if no diff can be kept."""
        parts = []
        for path, new in self.files.items():
            try:
                old_text, new_text = _text_of(self.originals[path]), _text_of(new)
            except UnicodeDecodeError:
                return None
            if old_text != new_text:
                parts.append(make_diff(os.path.relpath(path, folder.resolve()), old_text, new_text))
        return "".join(parts) if parts and all(parts) else None


def _text_of(content: bytes | None) -> str | None:
    return None if content is None else content.decode()


def _git(folder: Path, *words: str) -> bytes:
    try:
        done = subprocess.run(
            ["git", "--no-optional-locks", *words], cwd=folder, capture_output=True
        )
    except OSError as error:
        raise UsageError(f"--against needs git: {error.strerror}.") from error
    if done.returncode:
        problem = os.fsdecode(done.stderr).strip().partition("\n")[0].removeprefix("fatal: ")
        raise UsageError(
            f"--against takes a revision of the git repository around {folder}. git says: {problem}"
        )
    return done.stdout
