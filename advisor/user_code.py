"""The user's source files, as far as a model may see them. All that comes out is redacted."""

import os
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from pathspec import GitIgnoreSpec

from stoker.advisor.folders import config_folder
from stoker.advisor.redaction import redact
from stoker.advisor.report.schema import Excerpt, Location, Report
from stoker.tools.errors import UsageError
from stoker.tools.walk import is_folder, walk

MAX_FILE_BYTES = 1_000_000
MAX_EXCERPT_CHARS = 8_000
_AROUND_LINES = 20
_MAX_FINDING_EXCERPTS = 3
_MAX_FOLDER_ENTRIES = 2_000
_KEY_FILE = re.compile(
    r"(?i)^id_(?:rsa|dsa|ecdsa|ed25519)|\.(?:pem|key|ppk|p8|p12|pfx|jks|keytab|env|tfvars|tfstate)$"
    r"|(?:^|[_.-])(?:secrets?|credentials?|passwords?|kubeconfig|netrc|(?:api|access).?keys?)"
    r"(?:$|[_.-])|^(?:tokens?(?:\.txt|\.json)?|kaggle\.json|service.?account.*\.json)$"
)
_UNSEARCHED_FOLDERS = ("__pycache__", "node_modules", "site-packages")


class UserCode:
    """The files in one folder, by default the working one, and the Python files that are named."""

    def __init__(self, named: Iterable[str] = (), folder: str = ".") -> None:
        self.folder = Path(os.path.realpath(folder))
        self._named = {Path(os.path.realpath(name)) for name in named}
        self._rules: dict[Path, list[tuple[Path, GitIgnoreSpec]]] = {}

    def locate(self, name: str) -> Path:
        """Returns a file's real path. Raises UsageError for one that a model may not see."""
        if not name.isprintable():
            raise UsageError(f"{name!r} is no file's name.")
        path = Path(os.path.realpath(self.folder / os.path.expanduser(name)))
        if path.is_relative_to(self.folder):
            parts = path.relative_to(self.folder).parts
        elif path in self._named and path.suffix == ".py":
            parts = (path.name,)
        else:
            raise UsageError(f"{name} is outside {self.folder}, and no report names it.")
        if any(map(_is_private, parts)) or path.is_relative_to(config_folder().resolve()):
            raise UsageError(f"{name} is left out, as it is hidden or may hold a key.")
        if self._is_ignored(path):
            raise UsageError(f"{name} is left out, as git ignores it.")
        return path

    def folder_of(self, name: str) -> Path:
        """Returns the folder that the user must agree to share for this file."""
        path = self.locate(name)
        return self.folder if path.is_relative_to(self.folder) else path.parent

    def name_of(self, path: Path) -> str:
        return str(path.relative_to(self.folder) if path.is_relative_to(self.folder) else path)

    def text_of(self, path: Path) -> str:
        """Returns a located file's text, which is not yet redacted."""
        name = self.name_of(path)
        if not os.path.isfile(path):
            raise UsageError(f"There is no file {name} in {self.folder}. search_code finds files.")
        try:
            with path.open("rb") as file:
                content = file.read(MAX_FILE_BYTES + 1)
        except OSError as error:
            raise UsageError(f"Cannot read {name}: {error.strerror}.") from error
        if len(content) > MAX_FILE_BYTES or b"\0" in content:
            raise UsageError(f"{name} is binary or over 1 MB, so it is not taken for source code.")
        return content.decode(errors="surrogateescape")

    def excerpt(self, name: str, line: int, most_lines: int) -> Excerpt:
        path = self.locate(name)
        lines = shown_lines(self.text_of(path))
        if line > len(lines):
            raise UsageError(f"{name} ends at line {len(lines)}.")
        text = "\n".join(lines[line - 1 : line - 1 + most_lines])
        if len(text) > MAX_EXCERPT_CHARS:
            text = text[:MAX_EXCERPT_CHARS].rsplit("\n", 1)[0]
        return Excerpt(file=self.name_of(path), line=line, text=text, file_lines=len(lines))

    def around_findings(self, report: Report) -> list[Excerpt]:
        """Returns the source around the first findings, once for those that lie close together."""
        found: list[Excerpt] = []
        for place in filter(None, (finding.location for finding in report.findings)):
            with suppress(UsageError):
                start = max(place.line - _AROUND_LINES, 1)
                new = self.excerpt(place.file, start, 2 * _AROUND_LINES)
                earlier = (each for each in found if each.file == new.file)
                if not any(each.line <= place.line <= each.last_line for each in earlier):
                    found.append(new)
        return found[:_MAX_FINDING_EXCERPTS]

    def files(self, cut_folders: list[str]) -> Iterator[Path]:
        """Yields the folder's files, the nearest first, and notes folders too large to list."""
        most = _MAX_FOLDER_ENTRIES
        for batch in walk(
            self.folder, "breadth_first", batch_entries=most, max_entries=lambda _: most
        ):
            cut_folders += [batch.prefix or "./"] if len(batch.entries) == most else []
            for entry in sorted(batch.entries, key=lambda each: each.name):
                with suppress(UsageError):
                    path = self.locate(entry.path)
                    if not is_folder(entry, follow_links=False):
                        yield from [path] if path.is_relative_to(self.folder) else []
                    elif entry.name not in _UNSEARCHED_FOLDERS:
                        batch.to_enter.append(entry.name)

    def _is_ignored(self, path: Path) -> bool:
        ending = "/" if os.path.isdir(path) else ""
        for folder, rules in reversed(self._rules_in(path.parent)):
            verdict = rules.check_file(f"{path.relative_to(folder)}{ending}").include
            if verdict is not None:
                return verdict
        return False

    def _rules_in(self, folder: Path) -> list[tuple[Path, GitIgnoreSpec]]:
        """Returns the ignore rules that hold in a folder, each with its base, the nearest last."""
        if folder not in self._rules:
            is_top = os.path.exists(folder / ".git") or folder == folder.parent
            users = [config_folder().parent / "git/ignore", folder / ".git/info/exclude"]
            rules = [] if is_top else list(self._rules_in(folder.parent))
            for path in filter(os.path.isfile, [*(users if is_top else []), folder / ".gitignore"]):
                try:
                    lines = path.read_text(encoding="utf-8-sig", errors="replace").splitlines()
                except OSError:
                    lines = ["*"]  # it may have named any of them
                rules.append((folder, GitIgnoreSpec.from_lines(filter(_is_pattern, lines))))
            self._rules[folder] = rules
        return self._rules[folder]


def _is_private(name: str) -> bool:
    return name.startswith(".") or _KEY_FILE.search(name) is not None


def _is_pattern(line: str) -> bool:
    """Returns False for a line that git passes over, and pathspec refuses."""
    try:
        GitIgnoreSpec.from_lines([line])
    except (ValueError, re.error):
        return False
    return True


def shown_lines(text: str) -> list[str]:
    """Returns a file's lines, redacted as a whole, since a secret may span several."""
    readable = text.encode(errors="surrogateescape").decode("utf-8-sig", "replace")
    return redact(readable.replace("\r\n", "\n")).removesuffix("\n").split("\n")


def files_named_by(reports: Iterable[Report]) -> frozenset[str]:
    """Returns the files of the reports' stacks, findings, stages and loaders."""
    places: list[Location | None] = []
    for report in reports:
        places += [each.location for each in report.findings]
        places += [each.location for each in report.breakdown]
        places += [each.location for each in report.loaders]
        places += [frame for stack in report.stacks for frame in stack.frames]
        for stage in report.pipeline:
            places += [stage.location, *(each.location for each in stage.lines)]
    return frozenset(place.file for place in places if place and place.file.isprintable())
