"""Finds the flag, override, variable or config line from which the code takes a value."""

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import libcst as cst

from stoker.advisor.tuning.editing import Source
from stoker.advisor.tuning.syntax import argument, name_of
from stoker.tools.job.command import Command
from stoker.tools.readers.one_file import is_report

_VARIABLE = re.compile(r"""(?:environ(?:\.get\(|\[)|getenv\()\s*["'](\w+)""")
_KEY = re.compile(r"""(?:\.get\(|\[)\s*["']([\w-]+)["']|(\w+)(?![\w(]|["'])""")
_CONFIG_SUFFIXES = (".yaml", ".yml", ".json", ".toml", ".ini", ".cfg")
# Runs leave copies of their config here, which nothing reads again.
_OUTPUT_FOLDER = re.compile(r"(^|/)(\.\w+|outputs?|multirun|\w*logs|runs|wandb)/")
_MAX_CONFIG_BYTES = 1_000_000
_MAX_CONFIG_FILES = 200


class Origin(NamedTuple):
    """How to give a value. With nothing but a sentence, it is left to the user."""

    sentence: str
    words: tuple[str, ...] = ()
    variable: str | None = None
    line: "ConfigLine | None" = None


class ConfigLine(NamedTuple):
    path: Path
    number: int
    # The keys or sections around it, and the place of its value in the line.
    parents: list[str]
    span: tuple[int, int]
    value: str

    def spelled(self, value: int | bool) -> str:
        return str(value) if self.value.istitle() else str(value).lower()


def keys_of(given: cst.BaseExpression, code: str) -> list[str]:
    """Returns the names along a lookup, such as cfg, data and workers. None if it is computed."""
    while isinstance(given, cst.Call) and name_of(given) == "int" and len(given.args) == 1:
        given = given.args[0].value
    is_lookup = isinstance(given, cst.Call) and name_of(given) in ("get", "getenv")
    if not (is_lookup or isinstance(given, cst.Name | cst.Attribute | cst.Subscript)):
        return []
    if match := _VARIABLE.search(code):
        return ["$", match[1]]
    return [quoted or bare for quoted, bare in _KEY.findall(code.partition(",")[0])]


def find_origin(
    keys: Sequence[str], now: object, value: int | bool, sources: Sequence[Source], command: Command
) -> Origin | None:
    """Returns where the last of the keys gets its value, which is `now`."""
    key, words = keys[-1], command.words
    if keys[0] == "$":
        return Origin(f"Set {key}={value} in the job's environment.", variable=key)
    if flag := next(filter(None, (_flag(source, key) for source in sources)), None):
        name, is_switch = flag
        if not is_switch:
            return Origin(f"Pass {name} {value} to the job.", (name, str(value)))
        return Origin(f"Leave out {name}.") if name in words else Origin(f"Pass {name}.", (name,))
    for word, following in zip(words, [*words[1:], ""], strict=True):
        name = rf"[+-]*(?:[\w.]+\.)?{re.escape(key).replace('_', '[-_]')}"
        if match := re.fullmatch(rf"({name})=.*", word):
            return Origin(f"Pass {match[1]}={value} to the job.", (f"{match[1]}={value}",))
        if re.fullmatch(name, word) and word[0] == "-" and following.lower() == str(now).lower():
            return Origin(f"Pass {word} {value} to the job.", (word, str(value)))
    lines = _config_lines(keys, now, sources, command)
    places = [f"{os.path.relpath(each.path, command.cwd)}:{each.number}" for each in lines]
    sentence = f"Set {key} to {str(value).lower()} in {' or '.join(places[:3])}."
    if len(lines) == 1 and lines[0].path.resolve().is_relative_to(command.cwd.resolve()):
        return Origin(sentence, line=lines[0])
    if keys[1:] and keys[0] != "self" and any("hydra.main" in each.text for each in sources):
        override = f"{'.'.join(keys[1:])}={str(value).lower()}"
        return Origin(f"Pass {override} to the job.", (override,))
    return Origin(sentence) if lines else None


def _flag(source: Source, key: str) -> tuple[str, bool] | None:
    """Returns the argparse or click option that fills `key`, and whether it takes no value."""
    for call in source.calls():
        if name_of(call) not in ("add_argument", "option"):
            continue
        names = [_text(each.value) for each in call.args if not each.keyword]
        flag = next((name for name in names if name.startswith("--")), names[0] if names else "")
        filled = _text(argument(call, "dest")) or flag.lstrip("-").replace("-", "_")
        if flag.startswith("-") and filled == key:
            is_switch = _text(argument(call, "action")).startswith("store_")
            return flag, is_switch or argument(call, "is_flag") is not None
    return None


def _text(node: cst.CSTNode | None) -> str:
    return str(node.evaluated_value) if isinstance(node, cst.SimpleString) else ""


def _config_lines(
    keys: Sequence[str], now: object, sources: Sequence[Source], command: Command
) -> list[ConfigLine]:
    """Returns the likeliest lines: in the command's files, or the code's, or else those nearby."""
    cwd = command.cwd
    named = [cwd / word.rpartition("=")[2] for word in command.words]
    quoted = re.findall(r"""["']([^"'\n]+\.\w+)["']""", "\n".join(each.text for each in sources))
    nearby = [*cwd.glob("*"), *islice(cwd.glob("conf*/**/*"), _MAX_CONFIG_FILES)]
    nearby = [each for each in nearby if not _OUTPUT_FOLDER.search(str(each.relative_to(cwd)))]
    # Where the code was not seen, nothing says that it reads a nearby file at all.
    for paths in (named, [cwd / name for name in quoted], nearby if sources else []):
        lines = [
            each
            for each in _lines_with(keys[-1], paths)
            if now is None or each.value.lower() == str(now).lower()
        ]
        for is_likelier in (
            lambda line: set(line.parents) & set(keys[:-1]),
            lambda line: any("train" in parent for parent in line.parents),
        ):
            lines = list(filter(is_likelier, lines)) or lines
        if lines:
            return lines
    return []


def _lines_with(key: str, paths: Iterable[Path]) -> Iterator[ConfigLine]:
    setting = re.compile(rf"""^[^#]*?(?<![\w.$-]){re.escape(key)}["']?\s*[:=]\s*(\w+)""")
    for path in dict.fromkeys(path for path in paths if path.suffix in _CONFIG_SUFFIXES):
        with suppress(OSError, UnicodeDecodeError):
            if path.stat().st_size > _MAX_CONFIG_BYTES:
                continue
            if is_report(text := path.read_bytes().decode()):  # it lists the loader's settings
                continue
            parents: dict[int, str] = {}
            for number, line in enumerate(text.split("\n"), 1):
                # A section of TOML or INI stands above any indented key.
                depth = -1 if line.startswith("[") else len(line) - len(line.lstrip())
                if name := re.match(r"""[\s{\["']*([\w.-]+)""", line):
                    parents = {at: each for at, each in parents.items() if at < depth}
                    if match := setting.match(line):
                        around = ".".join(parents.values()).split(".")
                        yield ConfigLine(path, number, around, match.span(1), match[1])
                    parents[depth] = name[1]
