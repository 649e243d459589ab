"""Reads the job's source for writes to what its workers read, once training has begun.

A worker has a copy of the data set, made as it starts. So it misses whatever the job changes
during an epoch, and a persistent one also misses what changes between epochs. No trial can see a
change in the last epoch, so this goes by the source, and counts what it cannot follow as a write.
"""

import ast
import os
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from stoker.advisor.tuning.job_source import PASSES_ON, Function, JobSource, last_name, own_nodes

Loop = ast.For | ast.While

# Libraries that only start the job or show its progress, and those that only call its hooks.
_PASSIVE = {"torch", "torchdata", "tqdm", "rich", "hydra", "click", "typer", "fire", "absl"}
_HOOK_CALLERS = {"lightning", "lightning_fabric", "pytorch_lightning", "transformers", "accelerate"}
_SET_UP_HOOK = re.compile(r"__(post_)?init__|setup|prepare_data|configure_\w+|\w+_dataloader")
_FOR_WORKERS = ("worker_init_fn", "collate_fn")
_STEP_HOOK = re.compile(r"training_step|on_(train_)?(batch|step)_(start|begin|end)")
_WRITES = re.compile(
    r"set(_\w+|attr|default)|append|extend|insert|pop\w*|remove|clear|update|add|discard|sort"
    r"|reverse|shuffle|fill|step|\w*[a-z]_"
)
# These leave their arguments alone.
_ONLY_READS = re.compile(
    r"len|print|str|repr|int|float|min|max|sum|any|all|is\w+|hasattr|type|format|join|keys|index"
    r"|count|size|mean|std|item|tolist|copy|deepcopy|clone|dumps?|save\w*|log\w*|info|debug|warning"
    r"|(batch_)?decode|state_dict|\w*(Loader|Sampler)"
)


class LateWrite(NamedTuple):
    # A sentence that names the line.
    why: str
    # Otherwise the source only fails to rule it out.
    is_certain: bool = False


class LateWrites(JobSource):
    def between_epochs(self) -> LateWrite | None:
        """Returns a write that persistent workers would miss, or may."""
        stack = self._state.stack
        first = next((n for n, frame in enumerate(stack) if frame.is_users), 0)
        found = (re.search(r"-packages/(\w+)", f.file) for f in stack[first:] if not f.is_users)
        drivers = {match[1] for match in found if match} - _PASSIVE
        roots: list[ast.AST] = []
        for around, line in self._running():
            start = getattr(around[1], "lineno", 0) if around[1:] else line + 1
            roots += [
                node
                for node in own_nodes(around[0])
                if getattr(node, "lineno", 0) >= start > getattr(self._parents[node], "lineno", 0)
            ]
        roots += self._called_unseen(by_library=bool(drivers))
        if write := max(self._writes(roots), key=lambda each: each.is_certain, default=None):
            return write
        if unread := drivers if self._state.takes_epoch else drivers - _HOOK_CALLERS:
            return LateWrite(f"{min(unread)} runs the epochs, and may change the data set.")
        return None if any(self._running()) else LateWrite("The training loop is in no file.")

    def within_epoch(self) -> LateWrite | None:
        """Returns a write that workers would miss between steps, or lose as an epoch ends."""
        if kept := next(self._kept_by_stream(), None):
            return LateWrite(f"{self._quote(kept)} carries over to the next epoch.", True)
        hooks = filter(_STEP_HOOK.fullmatch, self._defined)
        roots: list[ast.AST] = [each for name in hooks for each in self._defined[name]]
        for around, line in self._running():
            loops = [each for each in around if isinstance(each, Loop)]
            source = next(frame.source for frame in self._state.stack if frame.line == line)
            if loops and (loops[-1].lineno == line or "next(" in source):
                roots += [*loops[-1].body, getattr(loops[-1], "target", loops[-1].body[0])]
        writes = self._writes(roots, guesses=False)
        return next((write for write in writes if write.is_certain), None)

    def _kept_by_stream(self) -> Iterator[ast.AST]:
        """Yields the counters and random generators that `__iter__` advances and never resets."""
        for method in self._defined.get("__iter__", []):
            own = [n for n in own_nodes(method) if isinstance(n, ast.Attribute)]
            own = [n for n in own if last_name(n.value) == "self" and self._is_shared(n.value)]
            stored = [n for n in own if isinstance(n.ctx, ast.Store)]
            counted = [n for n in stored if isinstance(self._parents[n], ast.AugAssign)]
            reset = {n.attr for n in stored if n not in counted}
            reset |= {n.attr for n in own if "seed" in last_name(self._parents[n])}
            read = {n.attr for n in own if n not in stored} | {"epoch", "_epoch"}
            for node in own:
                advances = node in counted or re.fullmatch(r"_?(rng|random(_state)?)", node.attr)
                if advances and node.attr in read - reset:
                    yield self._parents[node]

    def _quote(self, node: ast.AST) -> str:
        file = os.path.basename(self._files[self._outer(node, ast.Module)[0]])
        return f"`{ast.unparse(node):.60}` at {file}:{getattr(node, 'lineno', 0)}"

    def _running(self) -> Iterator[tuple[list[ast.AST], int]]:
        """Yields, for each of the user's frames, its function and loops, and its line."""
        trees = {file: tree for tree, file in self._files.items()}
        for frame in self._state.stack:
            if frame.file not in trees:
                continue
            around: list[ast.AST] = [trees[frame.file]]
            for node in ast.walk(trees[frame.file]):
                if not isinstance(node, Function | Loop | ast.ListComp):
                    continue
                if node.lineno <= frame.line <= (node.end_lineno or 0):
                    around = [node] if isinstance(node, Function) else [*around, node]
            yield around, frame.line

    def _called_unseen(self, by_library: bool) -> Iterator[ast.AST]:
        """Yields the functions that may run at any time: callbacks, threads, generators, hooks."""
        callees = {node.func for node in self._nodes if isinstance(node, ast.Call)}
        called = {each for node in callees for each in self._functions(node)}
        handed_on = {
            each
            for node in self._nodes
            if isinstance(node, ast.Name | ast.Attribute) and node not in callees
            for each in self._functions(node)
            if not any(given.arg in _FOR_WORKERS for given in self._outer(node, ast.keyword))
        }
        yield from (node for node in self._nodes if isinstance(node, ast.Lambda))
        for node in (each for found in self._defined.values() for each in found):
            owner = self._class_of(node)
            is_implicit = re.fullmatch(r"__\w+__|forward", node.name) or any(
                isinstance(each, ast.Yield | ast.YieldFrom) for each in own_nodes(node)
            )
            if owner in self._state.classes and is_implicit:
                continue  # the workers run it
            is_run_by_workers = not owner and node.name in self._state.functions
            if is_run_by_workers or _SET_UP_HOOK.fullmatch(node.name):
                continue
            if is_implicit or node in handed_on or (by_library and owner and node not in called):
                yield node

    def _writes(self, roots: Iterable[ast.AST], guesses: bool = True) -> Iterator[LateWrite]:
        """Yields the writes in this code and all that it calls.

        With `guesses`, a call on an unknown object may be one to any method of that name.
        """
        waiting = list(roots)
        seen = set(waiting)
        for root in waiting:
            for node in (root, *own_nodes(root)):
                if isinstance(node, ast.Call):
                    is_sure = guesses or self._is_shared(getattr(node.func, "value", None))
                    waiting += [
                        each
                        for each in self._functions(node.func)
                        if each not in seen
                        and (is_sure or self._class_of(each) not in self._state.classes)
                    ]
                    seen.update(waiting)
                if (is_certain := self._is_write(node)) is not None:
                    verb = "changes" if is_certain else "may change"
                    yield LateWrite(f"{self._quote(node)} {verb} what they read.", is_certain)

    def _is_write(self, node: ast.AST) -> bool | None:
        """Returns True for a write, False for what may be one, and None for anything else."""
        is_stored = isinstance(getattr(node, "ctx", None), ast.Store | ast.Del)
        if is_stored and isinstance(node, ast.Attribute | ast.Subscript):
            is_swap = last_name(node) in _FOR_WORKERS and last_name(node.value) != "self"
            return self._is_read(node) if is_swap or self._is_shared(node.value) else None
        if is_stored and isinstance(node, ast.Name):
            scope = self._scope(node)
            is_free = node.id in self._state.free_names and (not scope or self._is_captured(node))
            in_place = isinstance(self._parents[node], ast.AugAssign) and self._is_shared(node)
            return is_free or (False if in_place else None)
        if isinstance(node, ast.Import | ast.ImportFrom):
            return False if self._imports_unread_source(node) else None
        if not isinstance(node, ast.Call):
            return None
        name = last_name(node.func)
        is_known = (
            PASSES_ON.fullmatch(name) or _ONLY_READS.fullmatch(name) or name in self._state.classes
        )
        subject = node.func.value if isinstance(node.func, ast.Attribute) else node.func
        functions = self._functions(node.func)
        if self._is_shared(subject) and not (is_known and not _WRITES.fullmatch(name)):
            is_own = any(self._class_of(each) in (None, *self._state.classes) for each in functions)
            return None if is_own else bool(_WRITES.fullmatch(name)) and self._is_read(subject)
        given = [*node.args, *(each.value for each in node.keywords)]
        if not (is_known or functions) and any(map(self._is_shared, given)):
            return name in ("setattr", "shuffle") and self._is_read(given[0])
        return None

    def _imports_unread_source(self, node: ast.Import | ast.ImportFrom) -> bool:
        """Whether it loads a file of the user's that the job had not loaded when it was seen."""
        folder = os.path.dirname(self._files[self._outer(node, ast.Module)[0]])
        package = getattr(node, "module", None) or ""
        names = [package, *(f"{package}.{each.name}" for each in node.names)]
        paths = {os.path.join(folder, *name.split(".")) + ".py" for name in names}
        return any(map(os.path.isfile, paths.difference(self._state.files)))

    def _is_read(self, part: ast.AST) -> bool:
        """Whether the workers' own code is seen to read this part of a shared object."""
        while isinstance(part, ast.Subscript) and not last_name(part):
            part = part.value
        return isinstance(part, ast.Name) or last_name(part) in self._state.read_names

    def _is_captured(self, name: ast.Name) -> bool:
        """Whether an inner function or class reads this local variable."""
        function = self._outer(name, ast.FunctionDef)[-1]
        inner = (n for n in own_nodes(function) if isinstance(n, Function | ast.ClassDef))
        return any(last_name(each) == name.id for node in inner for each in ast.walk(node))
