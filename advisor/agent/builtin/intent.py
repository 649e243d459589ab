"""What a message asks of the built-in advisor: a measurement, a follow-up to one, or a search."""

import os
import re
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from msgspec.structs import asdict

from stoker.advisor.agent import patterns, phrases
from stoker.advisor.agent.builtin import platform
from stoker.advisor.agent.builtin.job_command import command_for_script, find_command
from stoker.advisor.agent.messages import Attachment, Message, is_output, own_words, read_attachment
from stoker.advisor.capabilities.base import Capability
from stoker.advisor.capabilities.catalog.data import DATASET, STORAGE, STREAM
from stoker.advisor.capabilities.catalog.jobs import ATTACH, GPU, RUN
from stoker.advisor.capabilities.catalog.tuning import APPLY, COMPARE, PROVE, TUNE
from stoker.advisor.capabilities.invoke import Call
from stoker.advisor.report.saved import tuned_diff
from stoker.advisor.report.schema import Report
from stoker.tools.evidence.job import VERDICT_SHARE

_MAX_NAMED_PATHS = 3
_MIN_SYMPTOM_WORDS = 4
_MAX_QUERY_CHARS = 1500
_SCRIPT_SUFFIXES = (".py", ".sh")

# Symptoms name these, and nobody means them as a data set.
_SYSTEM_FOLDER = re.compile(r"/(?:dev/shm|tmp|(?:proc|sys)(?:/.*)?)/?")
_BUCKET = re.compile(r"\b(?:s3|gs)://[^\s`'\"]+")
_STREAM = re.compile(r"\b(?:kafka|grpc)://[^\s`'\"]+", re.IGNORECASE)
# What follows "group" in a sentence that does not name it.
_NO_GROUP_NAME = re.compile(
    r"(?!train)\w+ing|at|behind|can|could|de|does|falls?|for|from|gets|ha[ds]|in|keeps?|lags?|not"
    r"|of|on|reads|seems|slow|still|stuck|that|too|very|was|which|will|with|and|is|a|the|so|but",
    re.IGNORECASE,
)
_PROPERTIES_SUFFIXES = (".properties", ".conf", ".config", ".cfg", ".ini")
_ERROR_LINE = re.compile(r"error|exception|warning|killed|timeout|timed out", re.IGNORECASE)


def measurement_for(message: Message, latest_job: str | None = None) -> Call | None:
    """Returns the call that measures what a message names: a job, a stream, data or the GPUs."""
    words = own_words(message.text)
    if pid := patterns.PID.search(words):
        return Call.parse(ATTACH, {"pid": pid[1] or pid[2] or pid[3]})
    if found := find_command(re.sub(r"(?<!\S)@", "", words)):
        how = TUNE if is_request(patterns.TUNE, words.replace(found.command, "")) else RUN
        options = platform.run_options(words) if how is RUN else {}
        return Call.parse(how, {"command": found.command, "cwd": found.cwd, **options})
    if platform.is_about_recordings(words):
        return platform.recordings_call(words, [str(item.path) for item in message.attachments])
    if stream := _STREAM.search(words):
        return _stream_call(stream[0].rstrip(".,:;?!)"), message, words, latest_job)
    # Where the files settled it, a script came to give the findings their lines.
    if message.analysis and message.analysis.verdict != "unknown":
        return None
    for item in message.attachments:
        if item.path.suffix in _SCRIPT_SUFFIXES and item.path.is_file():
            return Call.parse(RUN, {"command": command_for_script(str(item.path))})
    if message.analysis is None and (data := _data_in(message, words)):
        if patterns.ABOUT_DECODERS.search(words):
            return Call.parse(DATASET, {"path": data, "race": "decoders"})
        if patterns.ABOUT_FORMATS.search(words):
            return Call.parse(DATASET, {"path": data, "race": "formats"})
        if patterns.ABOUT_STORAGE.search(words):
            return Call.parse(STORAGE, {"path": data})
        return Call.parse(DATASET, {"path": data, **platform.dataset_options(words)})
    return Call.parse(GPU, {}) if patterns.CHECK_GPUS.match(words) else None


def _stream_call(url: str, message: Message, words: str, job: str | None) -> Call:
    values = {"url": url, "job": job}
    if url.lower().startswith("kafka"):
        named = patterns.CONSUMER_GROUP.findall(words.replace(url, ""))
        groups = [name for quote, name in named if quote or not _NO_GROUP_NAME.fullmatch(name)]
        paths = [item.path for item in message.attachments]
        files = [str(path) for path in paths if path.suffix in _PROPERTIES_SUFFIXES]
        values |= {"group": next(iter(groups), None), "properties": next(iter(files), None)}
    return Call.parse(STREAM, values)


def _data_in(message: Message, words: str) -> str | None:
    if bucket := _BUCKET.search(words):
        return bucket[0].rstrip(".,:;?!)")
    unread = [item.path for item in message.attachments if item.text is None and not item.kind]
    return str(unread[0]) if unread else None


def named_files(message: Message) -> list[Attachment]:
    """Returns the files and folders that the user's words name without an @."""
    words = own_words(message.text)
    if find_command(words):
        return []
    names = [words, *(word.strip("`\"'").rstrip(".,:?!") for word in words.split())]
    paths = [
        path
        for name in dict.fromkeys(names)
        # "data" in a sentence is a word, even next to a folder of that name.
        if name == words or re.search(r"\w[./]|/\w", name)
        if not _SYSTEM_FOLDER.fullmatch(name)
        if os.path.isdir(path := os.path.expanduser(name)) or os.path.isfile(path)
    ]
    attached = {item.path for item in message.attachments}
    return [
        read_attachment(path) for path in paths[:_MAX_NAMED_PATHS] if Path(path) not in attached
    ]


def is_request(pattern: re.Pattern[str], text: str) -> bool:
    """Returns whether the whole text is that short request, such as "tune it"."""
    return pattern.fullmatch(text.replace("`", "").strip()[:100]) is not None


def is_follow_up(text: str) -> bool:
    """Returns whether a question brings no subject of its own, as in "what should I do?"."""
    return bool(_words(text)) and _words(text) <= _words(patterns.SMALL_WORDS)


def describes_symptom(message: Message, call: Call) -> bool:
    """Returns whether the message says more than what to measure, and that it is slow."""
    words = _words(message.text) - _words(patterns.SMALL_WORDS) - _words(call.title)
    return len(words) >= _MIN_SYMPTOM_WORDS


def _words(text: str) -> set[str]:
    return set(re.findall(r"\w+", text.lower()))


def search_query(message: Message) -> str:
    """Returns the user's words, and the lines of pasted output that say most."""
    text = "\n".join([message.text, *(i.text or "" for i in message.attachments if not i.kind)])
    if message.analysis and message.analysis.readings:
        text += "".join(f"\n{error.text}" for error in message.analysis.readings.errors)
    lines = [line.strip() for line in text.splitlines()]
    prose = [line for line in message.text.splitlines() if not is_output(line)]
    errors = [line for line in lines if _ERROR_LINE.search(line) and not line.startswith("File ")]
    if "NVIDIA-SMI" in text:
        return " ".join([*prose[:1], "nvidia-smi GPU utilization"])[:_MAX_QUERY_CHARS]
    if errors and any(map(is_output, lines)):
        lines = [own_words(message.text), *reversed(errors[-3:])]
    return " ".join(dict.fromkeys(lines)).strip()[:_MAX_QUERY_CHARS]


def apply_call(runs: Sequence[Report]) -> Call | None:
    ids = [run.id for run in runs if has_fix(run)]
    return Call.parse(APPLY, {"id": ids[-1]}) if ids else None


def has_fix(run: Report) -> bool:
    return bool(run.id and tuned_diff(run))


def repeat_call(runs: Sequence[Report], capability: Capability[Any] = RUN) -> Call | None:
    """Returns a call that starts the latest job again, if Stoker has started one."""
    jobs = [run.job for run in runs if run.job and run.command in (RUN.name, TUNE.name, PROVE.name)]
    if not jobs:
        return None
    return Call.parse(capability, {"command": shlex.join(jobs[-1].command), "cwd": jobs[-1].cwd})


def named_patch(message: Message) -> str | None:
    """Returns the path of a patch that the message attaches or names."""
    attached = [str(item.path) for item in message.attachments]
    words = [word.strip("`\"'@").rstrip(".,:?!") for word in own_words(message.text).split()]
    return next((each for each in attached + words if each.endswith((".patch", ".diff"))), None)


def prove_call(patch: str, message: Message, runs: Sequence[Report]) -> Call | None:
    """Returns a call that proves the patch on the message's job, or else on the latest one."""
    found = find_command(re.sub(r"(?<!\S)@|\S+\.(?:patch|diff)\b", "", own_words(message.text)))
    if found:
        return Call.parse(PROVE, {"patch": patch, "command": found.command, "cwd": found.cwd})
    again = repeat_call(runs, PROVE)
    return again and Call.parse(PROVE, {**asdict(again.arguments), "patch": patch})


def compare_call(runs: Sequence[Report]) -> Call | None:
    ids = _timed_run_ids(runs)
    return Call.parse(COMPARE, {"before": ids[-2], "after": ids[-1]}) if len(ids) > 1 else None


def size_call(words: str, runs: Sequence[Report]) -> Call | None:
    return platform.size_call(words, latest_job(runs))


def latest_job(runs: Sequence[Report]) -> str | None:
    return next(reversed(_timed_run_ids(runs)), None)


def _timed_run_ids(runs: Sequence[Report]) -> list[str]:
    return [run.id for run in runs if run.id and run.steps and run.command != COMPARE.name]


def what_if_answer(question: str, report: Report, language: str) -> str | None:
    """Answers "would this help?" if the measurement shows that it cannot gain much, else None."""
    wait = report.steps.input_wait_share if report.steps else None
    if wait is None or not patterns.WHAT_IF.search(question):
        return None
    if patterns.ASKS_MEANING.search(question):
        return None
    feeds = patterns.FEEDS_FASTER.search(question)
    computes = patterns.COMPUTES_FASTER.search(question)
    if feeds and not computes and report.verdict not in ("input", "hang", "unknown"):
        return phrases.INPUT_KEEPS_UP(language, share=wait) if wait < VERDICT_SHARE else None
    if computes and not feeds and report.verdict == "input":
        return phrases.INPUT_COMES_FIRST(language, share=wait)
    return None
