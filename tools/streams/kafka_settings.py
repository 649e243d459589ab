"""Reads a topic's URL, and the consumer settings in a job's code. Needs no Kafka library.

The URL is kafka://HOST:PORT[,HOST:PORT...]/TOPIC. The settings bear on speed and rebalancing.
"""

import ast
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from stoker.tools.errors import UsageError
from stoker.tools.evidence.streams import ClientSetting

_DEFAULT_PORT = 9092
_BROKER = re.compile(r"(\[[0-9a-f:.]+(?:%\w+)?\]|[\w.-]{1,253})(?::(\d{1,5}))?", re.I | re.ASCII)
_TOPIC = re.compile(r"(?!\.\.?$)[\w.-]{1,249}", re.ASCII)

POLL_INTERVAL = "max.poll.interval.ms"
_NAMES = (
    POLL_INTERVAL, "max.partition.fetch.bytes", "fetch.max.bytes", "fetch.min.bytes",
    "fetch.wait.max.ms", "fetch.queue.backoff.ms", "queued.min.messages",
    "queued.max.messages.kbytes", "max.poll.records",
)  # fmt: skip
_ALIASES = {
    "fetch.message.max.bytes": "max.partition.fetch.bytes",
    "fetch.max.wait.ms": "fetch.wait.max.ms",
}
_MAX_SOURCE_BYTES = 1_000_000


@dataclass(frozen=True)
class Address:
    brokers: str
    topic: str

    @property
    def url(self) -> str:
        return f"kafka://{self.brokers}/{self.topic}"


def parse_address(url: str) -> Address:
    """Returns a URL's brokers and topic. No error repeats the URL, which may hold a password."""
    rest = url.strip().partition("://")[2]
    if "@" in rest or "?" in rest:
        raise UsageError(
            "Credentials and options do not go in the URL, which shell histories and reports keep. "
            "Put them in a client properties file, and give it with --properties FILE."
        )
    brokers, _, topic = rest.removesuffix("/").partition("/")
    listed = ",".join(dict.fromkeys(map(_broker, brokers.split(","))))
    if not _TOPIC.fullmatch(topic):
        raise UsageError(
            "End the URL with one topic, as in kafka://HOST:PORT/TOPIC. Its name has up to 249 "
            "letters, digits, dots, hyphens and underscores."
        )
    return Address(listed, topic)


def _broker(text: str) -> str:
    match = _BROKER.fullmatch(text.strip())
    if not match or not 0 < (port := int(match[2] or _DEFAULT_PORT)) < 2**16:
        raise UsageError(
            "Name each broker as HOST:PORT, with a port from 1 to 65535, commas between brokers "
            "and IPv6 in brackets: kafka://a:9092,[::1]:9092/TOPIC."
        )
    return f"{match[1]}:{port}"


def setting_name(key: str) -> str | None:
    """Returns a known setting's usual name, also for an alias or kafka-python's underscores."""
    name = key.replace("_", ".")
    return name if name in _NAMES else _ALIASES.get(name)


def settings_in_code(files: Iterable[str]) -> list[ClientSetting]:
    """Finds settings by parsing the files. One that has gone, or is no Python, gives nothing."""
    found = []
    for path in map(Path, files):
        try:
            if not path.is_file() or path.stat().st_size > _MAX_SOURCE_BYTES:
                continue
            tree = ast.parse(path.read_bytes())
        except (OSError, SyntaxError, ValueError, RecursionError):
            continue
        constants = _constants(tree)
        for key, value in _pairs(tree):
            if name := setting_name(key):
                origin = f"{path.name}:{value.lineno}"
                number = _number(value, constants)
                found.append(ClientSetting(name=name, value=number, origin=origin))
    return found


def _pairs(tree: ast.AST) -> Iterator[tuple[str, ast.expr]]:
    for node in ast.walk(tree):
        match node:
            case ast.keyword(arg=str(key)):
                yield key, node.value
            case ast.Assign(targets=[ast.Subscript(slice=ast.Constant(value=str(key)))]):
                yield key, node.value
            case ast.Dict():
                for name, value in zip(node.keys, node.values, strict=True):
                    if isinstance(name, ast.Constant) and isinstance(name.value, str):
                        yield name.value, value


def _constants(tree: ast.Module) -> dict[str, int | None]:
    """Names that the file binds just once, at its top level."""
    bindings = Counter(
        node.arg if isinstance(node, ast.arg) else node.id
        for node in ast.walk(tree)
        if isinstance(node, ast.arg)
        or (isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store))
    )
    constants: dict[str, int | None] = {}
    for node in tree.body:
        match node:
            case ast.Assign(targets=[ast.Name(name)]) | ast.AnnAssign(target=ast.Name(name)):
                if node.value and bindings[name] == 1:
                    constants[name] = _number(node.value, constants)
    return constants


def _number(node: ast.expr, constants: dict[str, int | None]) -> int | None:
    match node:
        case ast.Name(name):
            return constants.get(name)
        case ast.Constant(value=int(number)):
            return number
        case ast.Constant(value=str(text)) if text.isdecimal():
            return int(text)
        case ast.BinOp(op=ast.Mult()):
            left, right = _number(node.left, constants), _number(node.right, constants)
            return None if left is None or right is None else left * right
    return None
