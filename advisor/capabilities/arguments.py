"""A capability's arguments for each front end: as words, as help, and as a JSON schema."""

import argparse
import shlex
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, Literal, get_args, get_origin

import msgspec
from msgspec.structs import FieldInfo

from stoker.advisor.capabilities.base import Capability, flag


def add_arguments(parser: argparse.ArgumentParser, capability: Capability[Any]) -> None:
    for field in msgspec.structs.fields(capability.arguments):
        if field.name == "command" and _leading_field(capability):
            # `arranged` puts it here, or it would take in the options after the leading word.
            parser.add_argument("--command", default="", type=shlex.split, help=argparse.SUPPRESS)
            continue
        options: dict[str, Any] = {"help": description(field, field.default).replace("%", "%%")}
        if field.default is False:
            options["action"] = "store_true"
        else:
            options["metavar"] = _metavar(field)
        if field.required:
            parser.add_argument(field.name, nargs=_word_count(field), **options)
        elif _extra(field, "positional"):
            count = "*" if _word_count(field) else "?"
            parser.add_argument(field.name, nargs=count, default=argparse.SUPPRESS, **options)
        elif field == _leading_field(capability):
            parser.add_argument(field.name, nargs="?", **options)
        else:
            parser.add_argument(_flag(field), dest=field.name, default=argparse.SUPPRESS, **options)


def arranged(capability: Capability[Any], words: Sequence[str]) -> list[str]:
    """Returns the words as argparse needs them, for a capability with a word before its command."""
    if not _leading_field(capability):
        return list(words)
    end = words.index("--") if "--" in words else len(words)
    own = [*words[:end], f"--command={shlex.join(words[end + 1 :])}"]
    # The value of such an option is itself a flag.
    for name in {_extra(field, "flag") for field in msgspec.structs.fields(capability.arguments)}:
        if name in own[:-2]:
            at = own.index(name)
            own[at : at + 2] = [f"{name}={own[at + 1]}"]
    return own


def usage(capability: Capability[Any]) -> str | None:
    """Returns the usage of a capability that takes a job's command."""
    leading = f"[{_metavar(field)}] " if (field := _leading_field(capability)) else ""
    has_command = "command" in capability.arguments.__struct_fields__
    return f"%(prog)s [options] {leading}-- COMMAND..." if has_command else None


def values_from(capability: Capability[Any], parsed: Mapping[str, Any]) -> dict[str, Any]:
    """Picks the capability's own values out of what argparse found."""
    values = {}
    for field in msgspec.structs.fields(capability.arguments):
        if field.name not in parsed:
            continue
        value = parsed[field.name]
        if _extra(field, "words") == "command":
            value = shlex.join(value[1:] if value[:1] == ["--"] else value)
        elif _extra(field, "words") == "text":
            value = " ".join(value)
        elif isinstance(value, str) and float in _parts(field.type):
            with suppress(ValueError):  # spellings such as .5, which JSON lacks
                value = float(value)
        values[field.name] = value
    return values


def parameters(capability: Capability[Any]) -> dict[str, Any]:
    """Returns a JSON schema without references or unions, which some servers refuse."""
    components = msgspec.json.schema_components([capability.arguments], ref_template="{name}")[1]
    schema = components[capability.arguments.__name__]
    properties = {}
    for name, field in schema["properties"].items():
        flat = {**field.pop("anyOf", [{}])[0], **field}
        if item := components.get(flat.get("items", {}).get("$ref")):
            flat["items"] = {key: item[key] for key in ("type", "properties", "required")}
        flat["default"] = capability.chat_defaults.get(name, flat.get("default"))
        properties[name] = {
            key: flat[key]
            for key in ("type", "enum", "items", "description", "default")
            if flat.get(key) is not None
        }
    return {"type": "object", "properties": properties, "required": schema.get("required", [])}


def label(field: FieldInfo) -> str:
    """Returns an argument as help lists it: PID, --steps N or --apply."""
    if field.required or _extra(field, "words") or _extra(field, "positional"):
        return _metavar(field)
    return _flag(field) + ("" if field.default is False else f" {_metavar(field)}")


def description(field: FieldInfo, default: object) -> str:
    text = "".join(meta.description or "" for meta in _metas(field))
    is_worth_saying = not (field.required or default is None or default is False)
    return f"{text} (default: {default})" if is_worth_saying else text


def _flag(field: FieldInfo) -> str:
    return _extra(field, "flag") or flag(field.name)


def _leading_field(capability: Capability[Any]) -> FieldInfo | None:
    fields = msgspec.structs.fields(capability.arguments)
    return next((field for field in fields if _extra(field, "words") == "before_command"), None)


def _metavar(field: FieldInfo) -> str:
    if declared := _extra(field, "metavar"):
        return declared
    for part in _parts(field.type):
        if get_origin(part) is Literal:
            return "|".join(get_args(part))
        if part is int and not field.required:
            return "N"
    return field.name.rpartition("_")[2].upper()


def _word_count(field: FieldInfo) -> str | None:
    """Returns argparse's `nargs`. One string may take several words, as a "command" or "text"."""
    words = _extra(field, "words")
    if words == "command":
        return argparse.REMAINDER
    return "+" if words or list[str] in _parts(field.type) else None


def _extra(field: FieldInfo, key: str) -> str | None:
    return next((meta.extra[key] for meta in _metas(field) if key in (meta.extra or ())), None)


def _metas(field: FieldInfo) -> list[Any]:
    return [part for part in _parts(field.type) if isinstance(part, msgspec.Meta)]


def _parts(annotation: object) -> Iterator[object]:
    """Yields the annotation, and all that is nested in it."""
    yield annotation
    for part in get_args(annotation):
        yield from _parts(part)
