"""Finds a training script's loaders and costly habits. The script is parsed, and never run."""

import ast
import re
import textwrap
import warnings
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from stoker.tools.evidence.job import JobEvidence
from stoker.tools.evidence.readings import (
    CodeLine,
    Habit,
    Readings,
    Script,
    ScriptHabit,
    ScriptLoader,
)
from stoker.tools.readers.content import Document
from stoker.tools.readers.formats import WHOLE_FILE, evidence_of, reads

MAX_SCRIPT_CHARS = 1_000_000

_TRAINING = re.compile(
    r"(?m)^[ \t]{0,40}(?:import|from) (?:torch|lightning|pytorch_lightning|transformers)"
    r"|DataLoader\(|\.backward\("
)
_FIRST_STATEMENT = re.compile(
    r"(?m)^(?:import \w|from [\w.]+ import |(?:def|class) \w+[(:]|\w+ = )"
)
_CODE = (ast.Import, ast.ImportFrom, ast.Call)
_FENCE = re.compile(r"(?m)^[ \t]{0,8}(?:```|~~~)")

MAX_FACTS = 40

_EVALUATION = re.compile(r"(?<![a-z])(val|valid|validation|test|eval|predict)(?![a-z])|^(val|test)")
_EACH_STEP: dict[Habit, re.Pattern[str]] = {
    "sync_each_step": re.compile(r".*\.(item|cpu|tolist)|torch\.cuda\.synchronize"),
    "save_each_step": re.compile(r"torch\.save"),
    "collect_each_step": re.compile(r"gc\.collect|torch\.cuda\.empty_cache"),
}
_OPENS_HANDLE = re.compile(r"h5py\.File|lmdb\.open|sqlite3\.connect|(tarfile\.)?open|.*ZipFile")
_SHARDS = re.compile(r"get_worker_info|split_by_worker|shard|worker_id")
_TO_DEVICE = re.compile(r"\.cuda\(|\.to\([\w.=']*(?i:device|cuda)|device='cuda")
_UNKNOWN = object()


@reads("script", strength=WHOLE_FILE)
def read_script(document: Document) -> JobEvidence | None:
    """Reads a training script, parsed and never run."""
    is_named = document.name.endswith(".py")
    is_log = not is_named and len(document.text) > MAX_SCRIPT_CHARS
    if is_log or not _TRAINING.search(document.text):
        return None
    problem = f"is over {MAX_SCRIPT_CHARS:,} characters"
    for code in _candidates(document.text) if len(document.text) <= MAX_SCRIPT_CHARS else ():
        try:
            with warnings.catch_warnings(action="ignore"):
                tree = ast.parse(code)
            # JSON that quotes code, as a notebook does, parses too.
            if _TRAINING.search(code) and any(isinstance(node, _CODE) for node in ast.walk(tree)):
                script = script_facts(tree, code.split("\n"), document.name)
                return evidence_of(Readings(scripts=[script]))
        except SyntaxError as error:
            problem = f"cannot be parsed ({error.msg}, line {error.lineno})"
        except (RecursionError, MemoryError, ValueError):
            problem = "nests too deeply to be parsed"
    if is_named:
        raise document.fault(f"is a script that {problem}")
    return None


def _candidates(text: str) -> Iterator[str]:
    """Yields the whole text, then the code among other words, with its line numbers kept."""
    yield textwrap.dedent(text)
    # A traceback quotes code, and a log may print its settings as assignments.
    if 'File "' not in text and (first := _FIRST_STATEMENT.search(text)):
        fence = _FENCE.search(text, first.end())
        above = "\n" * text.count("\n", 0, first.start())
        yield above + text[first.start() : fence.start() if fence else None]


class _Place(NamedTuple):
    node: ast.AST
    # Outermost first.
    parents: tuple[ast.AST, ...]

    @property
    def function(self) -> str:
        names = [parent.name for parent in self.parents if isinstance(parent, ast.FunctionDef)]
        return names[-1] if names else "<module>"


def script_facts(tree: ast.Module, lines: Sequence[str], source: str) -> Script:
    def code_line(place: _Place) -> CodeLine:
        number = getattr(place.node, "lineno", 1)
        text = lines[number - 1].strip()[:200]
        return CodeLine(file=source, line=number, function=place.function, source=text)

    places = list(_walk(tree, ()))
    resident = _resident_names(places)
    loaders = [
        ScriptLoader(
            built_at=code_line(place),
            for_evaluation=_is_for_evaluation(place),
            num_workers=int(count) if isinstance(count, int) and 0 <= count < 10_000 else None,
            pin_memory=pinned if isinstance(pinned, bool) else None,
            is_resident=not resident.isdisjoint(_names(call)),
        )
        for place in places
        if isinstance(call := place.node, ast.Call) and _callee(call).endswith("DataLoader")
        for count in [_setting(call, "num_workers", 5, 0)]
        for pinned in [_setting(call, "pin_memory", 7, False)]
    ]
    has_workers = any(loader.num_workers != 0 for loader in loaders)
    code = "\n".join(lines)
    habits = [
        ScriptHabit(habit=habit, at=code_line(place))
        for habit, place in _habits(places, has_workers, bool(_SHARDS.search(code)))
    ]
    uses_cuda = bool(re.search(r"cuda|\.to\(\w*\.?device", code))
    return Script(
        source=source, uses_cuda=uses_cuda, loaders=loaders[:MAX_FACTS], habits=habits[:MAX_FACTS]
    )


def _walk(node: ast.AST, parents: tuple[ast.AST, ...]) -> Iterator[_Place]:
    yield _Place(node, parents)
    for child in ast.iter_child_nodes(node):
        yield from _walk(child, (*parents, node))


def _callee(node: ast.AST) -> str:
    return ast.unparse(node.func) if isinstance(node, ast.Call) else ""


def _setting(call: ast.Call, name: str, position: int, default: object) -> object:
    """Returns a constant argument. Positions and defaults are known only for torch's loader."""
    given = next((keyword.value for keyword in call.keywords if keyword.arg == name), None)
    if given is None:
        unpacks = any(keyword.arg is None for keyword in call.keywords) or any(
            isinstance(argument, ast.Starred) for argument in call.args
        )
        if unpacks or _callee(call).rpartition(".")[2] != "DataLoader":
            return _UNKNOWN
        if len(call.args) <= position:
            return default
        given = call.args[position]
    return given.value if isinstance(given, ast.Constant) else _UNKNOWN


def _names(node: ast.AST) -> set[str]:
    names = {each.id for each in ast.walk(node) if isinstance(each, ast.Name)} - {"self"}
    return names | {each.attr for each in ast.walk(node) if isinstance(each, ast.Attribute)}


def _resident_names(places: Sequence[_Place]) -> set[str]:
    """Returns the names of data that is already in tensors or on the GPU, and of all made of it."""
    names = {"TensorDataset"}
    for node, _ in places:
        if isinstance(node, ast.ClassDef | ast.FunctionDef):
            makes_batches = _derives_from(node, "Dataset") or "collate" in node.name
            if makes_batches and _TO_DEVICE.search(ast.unparse(node)):
                names.add(node.name)
    for node, _ in places:
        if isinstance(node, ast.Assign) and not names.isdisjoint(_names(node.value)):
            names.update(*map(_names, node.targets))
    return names


def _is_for_evaluation(place: _Place) -> bool:
    names = [place.function]
    if isinstance(assignment := place.parents[-1], ast.Assign):
        names += map(ast.unparse, assignment.targets)
    if isinstance(call := place.node, ast.Call):
        given = [*call.args[:1], *(each.value for each in call.keywords if each.arg == "dataset")]
        names += [ast.unparse(each) for each in given if isinstance(each, ast.Name | ast.Attribute)]
    return any(_EVALUATION.search(name.lower()) for name in names)


def _habits(
    places: Sequence[_Place], has_workers: bool, shards: bool
) -> Iterator[tuple[Habit, _Place]]:
    step_loops = {
        loops[-1]
        for place in places
        if _callee(place.node).endswith(".backward")
        and (loops := [p for p in place.parents if isinstance(p, ast.For | ast.While)])
    }
    for place in places:
        node, callee = place.node, _callee(place.node)
        if callee and _runs_each_step(place, step_loops):
            yield from (
                (name, place) for name, call in _EACH_STEP.items() if call.fullmatch(callee)
            )
        if _turns_on_debugging(place):
            yield "debug_mode", place
        if has_workers and _OPENS_HANDLE.fullmatch(callee) and _is_kept_by_data_set(place):
            yield "handle_opened_early", place
        if has_workers and not shards and _derives_from(node, "IterableDataset"):
            yield "unsharded_stream", place


def _runs_each_step(place: _Place, step_loops: set[ast.For | ast.While]) -> bool:
    child = place.node
    for parent in reversed(place.parents):
        if isinstance(parent, ast.For | ast.While) and parent in step_loops:
            for statement in parent.body:
                if statement is child or _skips_most_steps(statement):
                    return statement is child
            return False
        if isinstance(parent, ast.If | ast.IfExp | ast.FunctionDef | ast.ExceptHandler):
            return False
        child = parent
    return False


def _skips_most_steps(statement: ast.stmt) -> bool:
    """Returns whether a statement is like `if step % 100: continue`."""
    return (
        isinstance(statement, ast.If)
        and isinstance(statement.body[-1], ast.Continue)
        and "%" in ast.unparse(statement.test)
    )


def _turns_on_debugging(place: _Place) -> bool:
    """Unless a condition guards it. `if __name__ == "__main__"` is no guard."""
    if not isinstance(place.node, ast.Call | ast.Assign):
        return False
    if isinstance(place.node, ast.Call) and "detect_anomaly" not in _callee(place.node):
        return False
    switch = r"detect_anomaly\((?:(?:mode=)?True)?\)$|^os\.environ\['CUDA_LAUNCH_BLOCKING'\] = '1'"
    guards = [p for p in place.parents if isinstance(p, ast.If)]
    is_guarded = any("__name__" not in ast.unparse(guard.test) for guard in guards)
    return not is_guarded and re.search(switch, ast.unparse(place.node)) is not None


def _is_kept_by_data_set(place: _Place) -> bool:
    assignment = place.parents[-1]
    return (
        place.function == "__init__"
        and isinstance(assignment, ast.Assign)
        and isinstance(assignment.targets[0], ast.Attribute)
        and any(_derives_from(parent, "Dataset") for parent in place.parents)
    )


def _derives_from(node: ast.AST, name: str) -> bool:
    return isinstance(node, ast.ClassDef) and any(name in ast.unparse(base) for base in node.bases)
