"""Patterns of shards, as readers take them: train-{000..127}.tar, or data/*/train-*.parquet."""

import glob
import os
import re
from collections.abc import Callable, Iterator
from fnmatch import translate
from itertools import islice

from stoker.tools.errors import StokerError, UsageError

_MARK = re.compile(r"\*|\{[^{}]*(,|\.\.)[^{}]*}")
_MAX_NAMES = 100_000
_LONG_RANGE = re.compile(r"(\d+)\.\.(\d+)")


def split(path: str) -> tuple[str, str]:
    """Splits a path into the folder before any pattern, and the pattern, which may be empty."""
    if not (mark := _MARK.search(path)):
        return path, ""
    cut = path.rfind("/", 0, mark.start()) + 1
    return path[:cut], path[cut:]


def split_local(path: str) -> tuple[str, str]:
    """Splits a local path likewise. A name that exists is no pattern, whatever it holds."""
    return (path, "") if os.path.lexists(path) else split(path)


def local_matches(folder: str, pattern: str) -> Iterator[str]:
    """Yields the matches, relative to `folder`. As a reader would, it fails on a missing shard."""
    for name in _expand(pattern):
        found = False
        for match in glob.iglob(_only_stars(name), root_dir=folder, recursive=True):
            found = True
            yield match
        if not found:
            raise StokerError(f"There is no {folder}{name}. Check the pattern.")


def key_filter(pattern: str) -> Callable[[str], bool]:
    """Returns a test for keys below the pattern's folder. A star crosses slashes here."""
    names = {name.rstrip("/") for name in _expand(pattern)}
    starred = [re.compile(translate(_only_stars(name))) for name in names if "*" in name]

    def wanted(key: str) -> bool:
        if key in names or any(each.match(key) for each in starred):
            return True
        return "/" in key and wanted(key.rpartition("/")[0])

    return wanted


def key_starts(pattern: str) -> list[str]:
    """Returns prefixes, with one of which every matching key starts."""
    return [name.rstrip("/").partition("*")[0] for name in _expand(pattern)]


def _only_stars(name: str) -> str:
    return "*".join(map(glob.escape, name.split("*")))


def _expand(pattern: str) -> list[str]:
    from braceexpand import braceexpand

    too_many = UsageError(f"The pattern gives over {_MAX_NAMES:,} names. Name their folder.")
    # The library builds a whole range before its first name.
    if any(abs(int(b) - int(a)) > _MAX_NAMES for a, b in _LONG_RANGE.findall(pattern[:4096])):
        raise too_many
    try:
        names = list(islice(braceexpand(pattern, escape=False), _MAX_NAMES + 1))
    except ValueError as error:
        raise UsageError(f"The braces in {pattern} do not pair up.") from error
    if len(names) > _MAX_NAMES:
        raise too_many
    return list(dict.fromkeys(names))
