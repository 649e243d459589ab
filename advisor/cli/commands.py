"""Carries out one command: checks its output files, shows its progress, and gives its report."""

import argparse
import os
import pkgutil
import re
import signal
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress

from rich.console import Console
from rich.text import Text

from stoker.advisor.capabilities.arguments import values_from
from stoker.advisor.capabilities.base import Context, Progress
from stoker.advisor.capabilities.catalog import CAPABILITIES
from stoker.advisor.capabilities.invoke import Call, invoke
from stoker.advisor.redaction import redacted
from stoker.advisor.report.schema import Report
from stoker.advisor.report.text import printable
from stoker.advisor.views.export import FORMS, print_report, write_report
from stoker.advisor.views.layout import Detail
from stoker.tools.errors import NothingRead, UsageError

_LOGGED_PROGRESS_GAP_S = 5
_COMMAND = f"(?:ask|{'|'.join(each.name for each in CAPABILITIES)})"
_REPORT_START = re.compile(
    rf'\s*\{{\s*"format": ?\d+,\s*"command": ?"{_COMMAND}",\s*"id"'
    rf"|# Stoker {_COMMAND}(?:: [a-z]+)?\n(?:\n## |$)"
    rf"|<!doctype html>.*<title>Stoker {_COMMAND}[:<]"
    r"|name,command,runs,gpus,",
    re.DOTALL,
)
_START_BYTES = 512


def execute(options: argparse.Namespace) -> int:
    wraps_job = bool(options.capability and options.capability.wraps_job)
    outputs = {form: path for form in FORMS if (path := getattr(options, form, None))}
    _check_destinations(outputs, options)
    capability = options.capability
    if capability and capability.screen and not outputs and _has_terminal():
        arguments = capability.parse(values_from(capability, vars(options)))
        pkgutil.resolve_name(capability.screen)(arguments)
        return 0
    prints = "-" not in outputs.values()
    progress = _ProgressLine(alerts_only=wraps_job)
    context = Context(progress=progress.show, shares_terminal=wraps_job)
    with _cancelled_by_signals(context):
        try:
            report = _report(options, context, prints)
        except NothingRead as error:
            refusal = redacted(Report(command="analyze", failures=error.failures))
            for form, path in outputs.items():
                write_report(refusal, form, path)
            raise
        finally:
            progress.clear()
        for form, path in outputs.items():
            # The job may have written that file since.
            _check_replaceable(form, path, f"To get the report: stoker show {report.id or 'last'}")
            write_report(report, form, path)
        if prints and options.capability:
            with suppress(OSError):  # the terminal may have gone with a hang-up
                console = Console(stderr=wraps_job)
                if wraps_job:
                    console.print()
                print_report(report, console, _detail(options))
    if wraps_job and report.job and report.job.exit_status is not None:
        return report.job.exit_status or int(bool(report.failures))
    if context.cancelled.is_set():
        return 130
    return 1 if report.failures else 0


def _has_terminal() -> bool:
    return sys.stdin.isatty() and sys.stdout.isatty()


def _report(options: argparse.Namespace, context: Context, prints: bool) -> Report:
    if capability := options.capability:
        arguments = capability.parse(values_from(capability, vars(options)))
        return invoke(Call(capability, arguments), context)
    from stoker.advisor.cli.chat import ask

    detail = _detail(options) if prints else None
    return ask(" ".join(options.question), options.attach, options.yes, context, detail)


def _detail(options: argparse.Namespace) -> Detail:
    implying = options.capability.implies_full if options.capability else ()
    return "full" if options.full or any(name in options for name in implying) else "brief"


@contextmanager
def _cancelled_by_signals(context: Context) -> Iterator[None]:
    """Has the first signal ask for a report of what was seen, and a second one end Stoker."""

    def cancel(*_: object) -> None:
        if context.cancelled.is_set():
            raise KeyboardInterrupt
        context.cancelled.set()

    with ExitStack() as restoring:
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if signal.getsignal(number) != signal.SIG_IGN:
                restoring.callback(signal.signal, number, signal.signal(number, cancel))
        yield


class _ProgressLine:
    """One line that is rewritten on a terminal, and a line every few seconds in a log."""

    def __init__(self, alerts_only: bool) -> None:
        self._console = Console(stderr=True)
        self._alerts_only = alerts_only
        self._on_screen = False
        self._logged_s = time.monotonic()

    def show(self, progress: Progress) -> None:
        text = printable(progress.text)
        if progress.alert:
            self.clear()
            self._console.print(Text(f"stoker: {text}", "yellow"), soft_wrap=True)
        elif self._alerts_only:  # the job has the terminal
            return
        elif sys.stderr.isatty():
            self._on_screen = True
            print(f"\x1b[K{text[: self._console.width - 1]}\r", end="", file=sys.stderr, flush=True)
        elif time.monotonic() - self._logged_s >= _LOGGED_PROGRESS_GAP_S:
            self._logged_s = time.monotonic()
            print(text, file=sys.stderr, flush=True)

    def clear(self) -> None:
        if self._on_screen:
            self._on_screen = False
            print("\x1b[K", end="", file=sys.stderr, flush=True)


def _check_destinations(outputs: Mapping[str, str], options: argparse.Namespace) -> None:
    """Checks each form's path, or -, before measuring, so that a long run is not wasted."""
    if len(set(map(os.path.realpath, outputs.values()))) < len(outputs):
        raise UsageError(f"Give --{' and --'.join(outputs)} a file each.")
    for form, path in outputs.items():
        if path == "-":
            if options.capability and options.capability.wraps_job:
                raise UsageError(
                    f"`run` leaves standard output to the job. Give --{form} a file name."
                )
        elif not _is_writable(path):
            raise UsageError(
                f"Cannot write the report to {path}. Name a file in a writable folder."
            )
        elif any(_is_same_file(path, name) for name in _named_files(options)):
            raise UsageError(
                f"--{form} takes the file to write, and the command uses {path} too, so it is "
                "left alone. Name another file."
            )
        else:
            _check_replaceable(form, path)


def _check_replaceable(form: str, path: str, advice: str = "Name another file.") -> None:
    """Raises unless the file is new, empty or an earlier report."""
    # /dev/stdout is a file too, once the shell redirects it.
    if path == "-" or path.startswith(("/dev/std", "/dev/fd/")) or not os.path.isfile(path):
        return
    with suppress(OSError), open(path, "rb") as file:
        start = file.read(_START_BYTES).decode(errors="replace")
        if not start or _REPORT_START.match(start):
            return
    raise UsageError(
        f"--{form} takes the file to write, and {path} is not a Stoker report, so it is left "
        f"alone. {advice}"
    )


def _is_writable(path: str) -> bool:
    if os.path.exists(path):
        return not os.path.isdir(path) and os.access(path, os.W_OK)
    folder = os.path.dirname(path) or "."
    return os.path.isdir(folder) and os.access(folder, os.W_OK)


def _named_files(options: argparse.Namespace) -> Iterator[str]:
    """Yields whatever may be a path in the command's own words, as in --config=c.json."""
    folder = getattr(options, "cwd", "")
    for name, value in vars(options).items():
        for word in value if isinstance(value, list) else [value]:
            if name not in FORMS and isinstance(word, str):
                parts = ["/dev/stdin"] if word == "-" else [word, *re.split(r"[\s=,@]", word)]
                yield from (os.path.join(folder, os.path.expanduser(part)) for part in parts)


def _is_same_file(path: str, other: str) -> bool:
    try:
        return os.path.isfile(path) and os.path.samefile(path, other)
    except (OSError, ValueError):
        return False
