"""Follows a loader's settings to where the user chose them, and changes them there."""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, TypeGuard

import libcst as cst

from stoker.advisor.diagnosis.stacks import up_to_its_caller
from stoker.advisor.proving.change import Change
from stoker.advisor.tuning.editing import Source, Sources
from stoker.advisor.tuning.origins import find_origin, keys_of
from stoker.advisor.tuning.syntax import argument, name_of
from stoker.tools.evidence.stacks import Frame, Stack
from stoker.tools.job.command import Command

Settings = Mapping[str, int | bool]

_POSITIONS = {"num_workers": 5, "pin_memory": 7}
# DataLoader raises if it has these and no workers.
_NEED_WORKERS = ("prefetch_factor", "persistent_workers", "multiprocessing_context", "timeout")
# Numbers, and questions put to the machine: nothing that a user sets elsewhere.
_FIXED_WORDS = re.compile(
    r"True|False|None|min|max|int|len|or|and|not|if|else|os|mp|multiprocessing|psutil|torch"
    r"|cuda|is_available|device_count|cpu_count|sched_getaffinity"
)
_LIBRARY = re.compile(r"/(?:site|dist)-packages/(\w+)")


class _Framework(NamedTuple):
    """A library that builds the loader, from options that it has its own names for."""

    file: str
    # The call that takes the options, as a pattern and as its manual names it.
    call: str
    title: str
    options: dict[str, str]


_FRAMEWORKS = (
    _Framework(
        "/transformers/trainer",
        r"\w*TrainingArguments|(SFT|DPO|GRPO|KTO|ORPO|Reward)Config",
        "TrainingArguments",
        {
            name: f"dataloader_{name}"
            for name in ("num_workers", "prefetch_factor", "persistent_workers", "pin_memory")
        },
    ),
    _Framework("/ultralytics/", "train", "model.train", {"num_workers": "workers"}),
)


class _Setting(NamedTuple):
    name: str
    value: int | bool


class SettingsPatch:
    def __init__(
        self, command: Command, files: Mapping[Path, bytes | None], current: Settings
    ) -> None:
        """Starts an empty patch.

        `files` are those that earlier changes have left, and `current` the loader's settings.
        """
        # Sentences for what the diff does elsewhere than at the loader, and for what it cannot do.
        self.edits: list[str] = []
        self.instructions: list[str] = []
        # The settings that the loader's own line takes.
        self.at_loader: set[str] = set()
        self._command, self._current = command, current
        self._sources = Sources(command.cwd, files)
        self._configs: dict[Path, bytes | None] = {}
        self._words: list[str] = []
        self._variables: dict[str, str] = {}
        self._injected: dict[str, int | bool] = {}

    @property
    def is_at_loader(self) -> bool:
        return not (self.edits or self.instructions)

    def change(self, label: str, dataset: str) -> Change:
        files = self._sources.edited() | self._configs
        return Change(label, files, tuple(self._words), self._variables, self._injected, dataset)

    def set_on_loader(self, built_at: Stack, settings: Settings) -> None:
        built_at = up_to_its_caller(built_at)
        frames = [frame for frame in built_at if frame.is_users]
        if not settings:
            return
        for frame in frames:
            self._sources.get(frame.file)  # any of them may define the flags
        below = built_at[built_at.index(frames[-1]) + 1 :] if frames else built_at
        for framework in _FRAMEWORKS:
            if any(framework.file in frame.file for frame in below):
                self._set_in_framework(framework, settings)
                return
        source, call = self._loader_call(frames, is_direct=not below)
        if not (source and call):
            self._set_without_a_call(frames, below, settings)
            return
        takes_all = name_of(call).endswith("Loader") or not below
        self._set_on_call(source, frames, call, settings, takes_all)
        if settings.get("num_workers") == 0:
            for name in _NEED_WORKERS:
                source.remove_argument(call, name)

    def set_threads(self, count: int, set_at: Frame | None, built_at: Stack) -> None:
        frame = set_at or next((frame for frame in reversed(built_at) if frame.is_users), None)
        source = self._sources.get(frame.file) if frame else None
        calls = source.calls(frame.line) if source and frame else []
        setting = _Setting("torch_threads", count)
        if set_at:
            calls = [call for call in calls if name_of(call) == "set_num_threads" and call.args]
        if not (source and calls):
            sentence = f"Call torch.set_num_threads({count}) before training."
            self.leave_to_user({setting.name: count}, sentence)
        elif set_at:
            self._follow(source, [set_at], calls[0].args[0].value, setting)
        else:
            imports = [] if source.assignments("torch", calls[0]) else ["import torch"]
            source.insert_before(calls[0], *imports, f"torch.set_num_threads({count})")

    def set_variables(self, variables: dict[str, str]) -> str:
        """Sets variables in the job's environment, and returns the sentence that says so."""
        self._variables |= variables
        spelled = " ".join(map("=".join, variables.items()))
        self.instructions.append(f"Set {spelled} in the job's environment.")
        return self.instructions[-1]

    def leave_to_user(self, settings: Settings, sentence: str) -> None:
        self._injected |= settings
        self.instructions.append(sentence)

    def _set_on_call(
        self,
        source: Source,
        frames: Sequence[Frame],
        call: cst.Call,
        settings: Settings,
        takes_all: bool,
    ) -> None:
        # The count's code, wherever it may still be 0: set elsewhere, or by other callers too.
        count = None
        if (given := argument(call, "num_workers", _POSITIONS["num_workers"])) is not None:
            is_plain = isinstance(given, cst.Name | cst.Attribute | cst.Subscript)
            code = source.code(given) if is_plain else f"({source.code(given)})"
            count = None if _is_constant(source, given) else code
        for setting in map(_Setting._make, settings.items()):
            name, value = setting
            given, code = argument(call, name, _POSITIONS.get(name)), _guarded(setting, count)
            said = len(self.edits) + len(self.instructions)
            if settings.get("num_workers") == 0 and name in _NEED_WORKERS:
                continue
            if given is not None and code != str(value) and _is_constant(source, given):
                source.replace(given, code)
            elif given is not None:
                self._follow(source, frames, given, setting)
            elif any(each.star for each in call.args):
                self._set_in_keywords(source, frames, call, setting, takes_all=takes_all)
            elif takes_all:
                source.add_argument(call, name, code)
            else:
                self._tell(setting, f"in what is passed to the call at {self._at(source, call)}")
            if said == len(self.edits) + len(self.instructions):
                self.at_loader.add(name)

    def _set_in_keywords(
        self,
        source: Source,
        frames: Sequence[Frame],
        call: cst.Call,
        setting: _Setting,
        key: str = "",
        takes_all: bool = True,
    ) -> None:
        """Follows `**options` to the dictionary, the caller or the config that fills it."""
        key = key or setting.name
        spreads = [each.value for each in call.args if each.star == "**"]
        found = [(origin := source.origin(s) or s, source.entries(s, origin)) for s in spreads]
        # A key that one dictionary has must not be added to another.
        for origin, entries in sorted(found, key=lambda each: key not in each[1]):
            if key in entries:
                if _is_fixed(source.code(entries[key])):
                    where = self._at(source, entries[key])
                    self.edits.append(f"Set {key} to {setting.value} at {where}.")
                self._follow(source, frames, entries[key], setting)
                return
            if isinstance(origin, cst.Param):
                if self._set_in_caller(source, frames, origin, setting, key):
                    return
            elif _makes_a_dict(origin):
                if takes_all and "**" not in entries and key == setting.name:
                    count, code = entries.get("num_workers"), None
                    if count is not None and not _is_constant(source, count):
                        code = source.code(count)
                    where = self._at(source, origin)
                    self.edits.append(f"Add {key}={setting.value} to the options at {where}.")
                    source.add_entry(origin, key, _guarded(setting, code))
                    return
            elif self._set_outside([*keys_of(origin, source.code(origin)), key], setting):
                return
        self._tell(setting, f"in what is passed to the call at {self._at(source, call)}")

    def _follow(
        self, source: Source, frames: Sequence[Frame], given: cst.BaseExpression, setting: _Setting
    ) -> None:
        """Changes the value where it is chosen. `frames` lead to `given`, if they are known."""
        code = source.code(given)
        if _is_fixed(code):
            source.replace(given, str(setting.value))
            return
        origin = source.origin(given)
        if isinstance(origin, cst.Param):
            if self._set_in_caller(source, frames, origin, setting, origin.name.value):
                return
        elif origin is not None:
            # A constant that other code reads too is left for that code.
            if _is_fixed(source.code(origin)) and source.is_read_elsewhere(given):
                source.replace(given, str(setting.value))
                return
            self._follow(source, frames, origin, setting)
            return
        if (keys := keys_of(given, code)) and self._set_outside(keys, setting):
            return
        where = f"where `{' '.join(code.split())}` ({self._at(source, given)}) gets its value"
        self._tell(setting, where)

    def _set_in_caller(
        self,
        source: Source,
        frames: Sequence[Frame],
        parameter: cst.Param,
        setting: _Setting,
        key: str,
    ) -> bool:
        """Returns False if the one call that passes the parameter cannot be found."""
        function = source.enclosing(parameter, cst.FunctionDef)
        owner = source.enclosing(parameter, cst.ClassDef)
        if function is None:
            return False
        called = owner if owner and function.name.value == "__init__" else function
        # A constructor that has returned is no longer on the stack.
        is_on_stack = frames[1:] and frames[-1].function == function.name.value
        callers = [self._sources.get(frames[-2].file)] if is_on_stack else self._sources.opened
        calls = [
            (caller, call)
            for caller in filter(None, callers)
            for call in caller.calls(frames[-2].line if is_on_stack else None)
            if name_of(call) == called.name.value
        ]
        if len(calls) != 1:
            return False
        [(caller, call)] = calls
        outer = frames[:-1] if is_on_stack else []
        names = [p.name.value for p in (*function.params.posonly_params, *function.params.params)]
        names = [each for each in names if each not in ("self", "cls")]
        given = argument(call, key, names.index(key) if key in names else None)
        if given is None and any(each.star for each in call.args):
            self._set_in_keywords(caller, outer, call, setting, key)
            return True
        if given is None or _is_fixed(caller.code(given)):
            self.edits.append(
                f"Pass {key}={setting.value} to {name_of(call)} at {self._at(caller, call)}."
            )
        if given is None:
            caller.add_argument(call, key, str(setting.value))
        else:
            self._follow(caller, outer, given, setting)
        return True

    def _set_outside(self, keys: Sequence[str], setting: _Setting) -> bool:
        """Returns whether a flag, an override, a variable or a config file has that key."""
        now, sources = self._current.get(setting.name), self._sources.opened
        if not (origin := find_origin(keys, now, setting.value, sources, self._command)):
            return False
        sentences = self.edits if origin.line else self.instructions
        sentences.append(origin.sentence)
        self._words += origin.words
        if origin.variable:
            self._variables[origin.variable] = str(setting.value)
        elif line := origin.line:
            path = line.path.resolve()
            lines = (self._configs.get(path) or path.read_bytes()).decode().split("\n")
            text, (start, end) = lines[line.number - 1], line.span
            lines[line.number - 1] = text[:start] + line.spelled(setting.value) + text[end:]
            self._configs[path] = "\n".join(lines).encode()
        elif not origin.words:
            self._injected |= {setting.name: setting.value}
        return True

    def _set_in_framework(self, framework: _Framework, settings: Settings) -> None:
        calls = [
            (source, call)
            for source in self._sources.opened
            for call in source.calls()
            if re.fullmatch(framework.call, name_of(call)) and call.args
        ]
        has_flags = any("HfArgumentParser" in source.text for source in self._sources.opened)
        for setting in map(_Setting._make, settings.items()):
            option = framework.options.get(setting.name)
            spelled = f"{option}={setting.value}"
            if not option:
                self._tell(
                    setting, f"on the loader itself, as {framework.title} has no such option"
                )
            elif len(calls) == 1 and not any(each.star for each in calls[0][1].args):
                [(source, call)] = calls
                given = argument(call, option)
                if given is None or _is_constant(source, given):
                    self.edits.append(
                        f"Give {name_of(call)} {spelled} at {self._at(source, call)}."
                    )
                if given is None:
                    source.add_argument(call, option, str(setting.value))
                else:
                    self._follow(source, [], given, setting)
            elif self._set_outside([option], setting):
                continue
            elif has_flags:
                self._words += [f"--{option}", str(setting.value)]
                self.instructions.append(f"Pass --{option} {setting.value} to the job.")
            else:
                self.leave_to_user(
                    {setting.name: setting.value}, f"Give {framework.title} {spelled}."
                )

    def _set_without_a_call(
        self, frames: Sequence[Frame], below: Stack, settings: Settings
    ) -> None:
        left = {}
        for name, value in settings.items():
            if not self._set_outside([name], _Setting(name, value)):
                left[name] = value
        if not left:
            return
        spelled = ", ".join(f"{name}={value}" for name, value in left.items())
        where = ""
        if frames:
            where = f" at {self._sources.name(Path(frames[-1].file))}:{frames[-1].line}"
        if below and (library := _LIBRARY.search(below[0].file)):
            sentence = f"{library[1]} builds the loader{where}: set {spelled} through its options."
        else:
            sentence = f"Set {spelled} on the training loader{where}."
        self.leave_to_user(left, sentence)

    def _loader_call(
        self, frames: Sequence[Frame], is_direct: bool
    ) -> tuple[Source | None, cst.Call | None]:
        """Returns the one call on the user's line that builds the loader."""
        source = self._sources.get(frames[-1].file) if frames else None
        calls = source.calls(frames[-1].line) if source else []
        found = [call for call in calls if name_of(call).endswith("Loader")]
        found = found or [call for call in calls if argument(call, "num_workers")]
        if not found and is_direct:
            found = [call for call in calls if argument(call, "batch_size")]
        found = found or [call for call in calls if any(each.star == "**" for each in call.args)]
        return source, found[0] if len(found) == 1 else None

    def _tell(self, setting: _Setting, where: str) -> None:
        name = "torch's thread count" if setting.name == "torch_threads" else setting.name
        self.leave_to_user({setting.name: setting.value}, f"Set {name} to {setting.value} {where}.")

    def _at(self, source: Source, node: cst.CSTNode) -> str:
        return f"{os.path.relpath(source.path, self._command.cwd.resolve())}:{source.line(node)}"


def _makes_a_dict(node: cst.CSTNode) -> TypeGuard[cst.Dict | cst.Call]:
    return isinstance(node, cst.Dict) or (isinstance(node, cst.Call) and name_of(node) == "dict")


def _is_fixed(code: str) -> bool:
    return all(map(_FIXED_WORDS.fullmatch, re.findall(r"[A-Za-z_]\w*", code)))


def _is_constant(source: Source, given: cst.BaseExpression) -> bool:
    origin = source.origin(given) if isinstance(given, cst.Name) else None
    return _is_fixed(source.code(origin if isinstance(origin, cst.BaseExpression) else given))


def _guarded(setting: _Setting, count: str | None) -> str:
    """Returns the value's code, such that the patched file still runs with no workers."""
    if count and setting.name == "persistent_workers" and setting.value:
        return f"{count} > 0"
    if count and setting.name == "prefetch_factor":
        return f"{setting.value} if {count} else None"
    return str(setting.value)
