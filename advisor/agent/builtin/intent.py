"""What a message asks of the built-in advisor: a measurement, a follow-up to one, or a search."""

import os
import re
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from stoker.advisor.agent import phrases
from stoker.advisor.agent.builtin.job_command import command_for_script, find_command
from stoker.advisor.agent.messages import Attachment, Message, is_output, own_words, read_attachment
from stoker.advisor.capabilities.base import Capability
from stoker.advisor.capabilities.catalog.data import DATASET, SIZE, STORAGE, STREAM
from stoker.advisor.capabilities.catalog.jobs import ATTACH, GPU, RUN
from stoker.advisor.capabilities.catalog.tuning import APPLY, COMPARE, TUNE
from stoker.advisor.capabilities.invoke import Call
from stoker.advisor.report.schema import Report
from stoker.tools.evidence.job import VERDICT_SHARE

_MAX_NAMED_PATHS = 3
_MIN_SYMPTOM_WORDS = 4
_MAX_QUERY_CHARS = 1500
_SCRIPT_SUFFIXES = (".py", ".sh")

_PID = re.compile(
    r"^([1-9]\d{0,6})$|(?<!worker \()\b(?:pid|attach(?: to)?)(?: is| é)?[\s:=#]*"
    r"([1-9]\d{0,6})\b"
    # A low number after "process" is a rank or a count.
    r"|\bprocess(?:o| id)? #?([1-9]\d{2,6})\b",
    re.IGNORECASE,
)
_CHECK_GPUS = re.compile(
    r"^(?:please |can you )?(?:check|sample|show|watch|measure|look at|how busy|verifi\w+|meça)"
    r"(?: \w+){0,3} gpus?(?: \w+){0,2}\W*$",
    re.IGNORECASE,
)
# Symptoms name these, and nobody means them as a data set.
_SYSTEM_FOLDER = re.compile(r"/(?:dev/shm|tmp|(?:proc|sys)(?:/.*)?)/?")
_BUCKET = re.compile(r"\b(?:s3|gs)://[^\s`'\"]+")
_STREAM = re.compile(r"\b(?:kafka|grpc)://[^\s`'\"]+", re.IGNORECASE)
_GROUP = re.compile(
    r"\b(?:group(?:[._ ]id)?|grupo)(?: is| é| named| called)?[\s:=]+([`'\"]?)([\w.-]*\w)",
    re.IGNORECASE,
)
# What follows "group" in a sentence that does not name it.
_NO_GROUP_NAME = re.compile(
    r"(?!train)\w+ing|at|behind|can|could|de|does|falls?|for|from|gets|ha[ds]|in|keeps?|lags?|not"
    r"|of|on|reads|seems|slow|still|stuck|that|too|very|was|which|will|with|and|is|a|the|so|but",
    re.IGNORECASE,
)
_PROPERTIES_SUFFIXES = (".properties", ".conf", ".config", ".cfg", ".ini")
_ABOUT_STORAGE = re.compile(
    r"(?<![\w/.-])(?:storage|disks?|disco|nfs|lustre|mount|bandwidth|throughput|latency|iops"
    r"|how fast|fast enough|read speed|benchmark)(?![\w/-])",
    re.IGNORECASE,
)
_ABOUT_DECODERS = re.compile(r"(?<![\w/.-])(?:decoders?|decodificador\w*)(?![\w/-])", re.IGNORECASE)
_ABOUT_FORMATS = re.compile(
    r"\b(?:which|what|best|fastest|race|compare|qual|melhor)(?: \w+)? formato?s?\b"
    r"(?! is (?:it|th))",
    re.IGNORECASE,
)
_AGAIN = re.compile(
    r"(?:(?:ok(?:ay)?|yes|sim|done|fixed it|now|please|fine|sure|go ahead and|you (?:can|may)"
    r"|(?:can|could) you|agora|pode)\W*)*"
    r"(?:yes|sim|go ahead|re-?run(?: it)?|(?:run|measure|profile) (?:it|the job)|rodar|medir"
    r"|(?:(?:run|measure|try|profile|rode|rodar|meça|medir)(?: it)? )?(?:again|de novo|novamente))"
    r"(?:\W+(?:please|now|agora))?\W*",
    re.IGNORECASE,
)
_SMALL_WORDS = (
    "a about and any are be best biggest bottleneck can cause change could details did do does "
    "explain faster find first fix found go how i improve is it job make me mean means more my "
    "next now ok okay plan please problem recommend report result results s should slow so speed "
    "step steps suggest summarize summary tell that the then this to try up verdict was we what "
    "which why would wrong you acelerar agora como conserto corrigir corrijo devo e eu explique "
    "faço fazer gargalo isso o plano por posso primeiro qual que quê resolver resolvo significa é "
    "help hello hi its model run too train training very "
    "está lento meu muito oi olá treinamento treino"
)
_ERROR_LINE = re.compile(r"error|exception|warning|killed|timeout|timed out", re.IGNORECASE)
_POLITE = r"(?:(?:ok|yes|sim|now|please|can you|could you|go ahead and)\W+)*"
_TUNE = re.compile(
    rf"{_POLITE}(?:tune|prove|optimi[sz]e|try(?= th)|ajuste|otimize)"
    r"(?: (?:it|that|this|them|(?:the|my|that) (?:fix|fixes|plan|job|loader)|isso))?"
    r"(?: works| helps)?(?:\W+(?:please|now|for me))?(?:\W+(?:but|without|mas|sem)\b.*)?\W*",
    re.IGNORECASE,
)
_COMPARE = re.compile(
    rf"{_POLITE}(?:compare(?: (?:them|(?:the|both)(?: two| last two)? runs|before and after))?"
    r"|how (?:do|does|did) [\w ]{1,30} compare|what(?: has|'s)? changed"
    r"|did (?:it|that) (?:help|work)|is it (?:faster|better)(?: now)?|melhorou)\W*",
    re.IGNORECASE,
)
_APPLY = re.compile(
    rf"{_POLITE}(?:apply|aplique)(?: it| that| the (?:fix|diff))?\W*", re.IGNORECASE
)
_SCALES = re.compile(
    r"\b(?:size|sizing|scale|need|needs|take|enough|dimension\w+)\b", re.IGNORECASE
)
_GPUS = re.compile(r"\b([1-9]\d{0,5}) ?(?:x ?)?(?:gpus|[abhv][12]00s)\b", re.IGNORECASE)
_NUMBER = r"(\d{1,9}(?:\.\d+)?)"
# Each needs its noun beside it, since a message may hold several sizes and times.
_FIGURES = {
    "sample_bytes": r"(\d[\d.]* ?[KkMG]i?B) (?:(?:per|a|each|por) )?(?:sample|image|amostra|imagem)"
    r"|(?:samples?|images?|amostras?|imagens) (?:of|are|is|de) (\d[\d.]* ?[KkMG]i?B)",
    "batch": r"(?:batch(?:es)?(?:[ _]size)?|lotes?)(?: of| is| de)?[ =:]+(\d{1,7})\b",
    "step_ms": rf"{_NUMBER} ?ms (?:(?:per|a|each|por) )?(?:step|passo)"
    rf"|(?:steps?(?: time)?|passos?) (?:of |is |takes? |de )?{_NUMBER} ?ms",
}
_ASKS = re.compile(
    r"\b(?:should|would|will|do|does|is it worth|what if|what about|how about|devo|vale|adianta"
    r"|ajuda\w*|e se)\b[^.?!]*\?",
    re.IGNORECASE,
)
# "What does pin_memory do?" asks for a guide.
_ASKS_MEANING = re.compile(r"\b(?:what (?:does|do|is)|how (?:does|do)|why|o que|por que)\b", re.I)
_FEEDS_FASTER = re.compile(
    r"workers|prefetch|\bdali\b|\bssd|nvme|webdataset|lmdb|ffcv"
    r"|(?:faster|local) (?:disk|storage)|disco (?:local|mais r)",
    re.IGNORECASE,
)
_COMPUTES_FASTER = re.compile(
    r"(?:faster|better|bigger|newer|more) gpus?|mixed.precision|\bamp\b|torch\.compile"
    r"|gpus? (?:mais r|melhor)|mais gpus|precisão mista",
    re.IGNORECASE,
)


def measurement_for(message: Message, latest_job: str | None = None) -> Call | None:
    words = own_words(message.text)
    if pid := _PID.search(words):
        return Call.parse(ATTACH, {"pid": pid[1] or pid[2] or pid[3]})
    if found := find_command(re.sub(r"(?<!\S)@", "", words)):
        how = TUNE if asks_to_tune(words.replace(found.command, "")) else RUN
        return Call.parse(how, {"command": found.command, "cwd": found.cwd})
    if stream := _STREAM.search(words):
        return _stream_call(stream[0].rstrip(".,:;?!)"), message, words, latest_job)
    # Where the files settled it, a script came to give the findings their lines.
    if message.analysis and message.analysis.verdict != "unknown":
        return None
    for item in message.attachments:
        if item.path.suffix in _SCRIPT_SUFFIXES and item.path.is_file():
            return Call.parse(RUN, {"command": command_for_script(str(item.path))})
    if message.analysis is None and (data := _data_in(message, words)):
        if _ABOUT_DECODERS.search(words):
            return Call.parse(DATASET, {"path": data, "race": "decoders"})
        if _ABOUT_FORMATS.search(words):
            return Call.parse(DATASET, {"path": data, "race": "formats"})
        return Call.parse(STORAGE if _ABOUT_STORAGE.search(words) else DATASET, {"path": data})
    return Call.parse(GPU, {}) if _CHECK_GPUS.match(words) else None


def _stream_call(url: str, message: Message, words: str, job: str | None) -> Call:
    values = {"url": url, "job": job}
    if url.lower().startswith("kafka"):
        named = _GROUP.findall(words.replace(url, ""))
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
    """The files and folders that the user's words name without an @."""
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


def asks_again(text: str) -> bool:
    return _AGAIN.fullmatch(text.strip()[:100]) is not None


def says_measure(text: str) -> bool:
    return re.search(r"measure|profile|meça|medir", text, re.IGNORECASE) is not None


def is_follow_up(text: str) -> bool:
    """A question that brings no subject of its own, such as "what should I do?"."""
    words = set(re.findall(r"\w+", text.lower()))
    return bool(words) and words <= set(_SMALL_WORDS.split())


def describes_symptom(message: Message, call: Call) -> bool:
    """Whether the message says more than what to measure, and that it is slow."""
    words = set(re.findall(r"\w+", message.text.lower())) - set(_SMALL_WORDS.split())
    return len(words - set(re.findall(r"\w+", call.title.lower()))) >= _MIN_SYMPTOM_WORDS


def search_query(message: Message) -> str:
    """The user's words, and the lines of pasted output that say most."""
    text = "\n".join([message.text, *(item.text or "" for item in message.attachments)])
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


def asks_to_tune(words: str) -> bool:
    """`words` has no command in it."""
    return _TUNE.fullmatch(words.replace("`", "").strip()[:100]) is not None


def asks_to_compare(words: str) -> bool:
    return _COMPARE.fullmatch(words.strip()[:100]) is not None


def asks_to_apply(words: str) -> bool:
    return _APPLY.fullmatch(words.strip()[:100]) is not None


def applying(runs: Sequence[Report]) -> Call | None:
    ids = [run.id for run in runs if has_fix(run)]
    return Call.parse(APPLY, {"id": ids[-1]}) if ids else None


def has_fix(run: Report) -> bool:
    return run.command == TUNE.name and bool(run.id) and any(item.diff for item in run.plan)


def again(runs: Sequence[Report], capability: Capability[Any] = RUN) -> Call | None:
    """The latest job that Stoker started, once more."""
    jobs = [run.job for run in runs if run.job and run.command in (RUN.name, TUNE.name)]
    if not jobs:
        return None
    return Call.parse(capability, {"command": shlex.join(jobs[-1].command), "cwd": jobs[-1].cwd})


def comparison(runs: Sequence[Report]) -> Call | None:
    ids = _timed(runs)
    return Call.parse(COMPARE, {"before": ids[-2], "after": ids[-1]}) if len(ids) > 1 else None


def sizing(words: str, runs: Sequence[Report]) -> Call | None:
    """As in "what would 64 GPUs need?", after a run or with the job's figures."""
    gpus, ids = _GPUS.search(words), _timed(runs)
    if not gpus or not _SCALES.search(words):
        return None
    found = {name: re.search(pattern, words, re.IGNORECASE) for name, pattern in _FIGURES.items()}
    given = {name: match[match.lastindex or 0] for name, match in found.items() if match}
    if len(given) == len(_FIGURES):
        return Call.parse(SIZE, {"gpus": gpus[1], **given})
    return Call.parse(SIZE, {"gpus": gpus[1], "job": ids[-1], **given}) if ids else None


def latest_job(runs: Sequence[Report]) -> str | None:
    return next(reversed(_timed(runs)), None)


def _timed(runs: Sequence[Report]) -> list[str]:
    return [run.id for run in runs if run.id and run.steps and run.command != COMPARE.name]


def what_if_answer(question: str, report: Report, language: str) -> str | None:
    """None unless the measurement shows that the change cannot gain much."""
    wait = report.steps.input_wait_share if report.steps else None
    if wait is None or not _ASKS.search(question) or _ASKS_MEANING.search(question):
        return None
    feeds, computes = _FEEDS_FASTER.search(question), _COMPUTES_FASTER.search(question)
    if feeds and not computes and report.verdict not in ("input", "hang", "unknown"):
        return phrases.INPUT_KEEPS_UP(language, share=wait) if wait < VERDICT_SHARE else None
    if computes and not feeds and report.verdict == "input":
        return phrases.INPUT_COMES_FIRST(language, share=wait)
    return None
