"""Finds out why a job's costly lines are slow, by watching them in a launch of their own."""

import ast
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import libcst as cst

from stoker.advisor.diagnosis.judge import judge_profile
from stoker.advisor.diagnosis.profile import JobProfile
from stoker.advisor.proving.change import Change
from stoker.advisor.proving.launcher import Launcher
from stoker.advisor.report.schema import Finding, PlanItem
from stoker.advisor.tuning import names
from stoker.advisor.tuning.editing import Source, Sources
from stoker.advisor.tuning.proposal import Proposal
from stoker.advisor.tuning.rewritten_files import RewrittenFiles
from stoker.advisor.tuning.syntax import find_all, name_of
from stoker.tools.evidence.stacks import Stack, inside_fetch
from stoker.tools.evidence.step_logs import LogRequest, SiteFacts, Value
from stoker.tools.probe.trial.sites import WATCH
from stoker.tools.trials.logged_launch import LaunchLog

# Of the time that the process which makes the batches has.
LEAST_SHARE = 0.1

_SAMPLED_SHARE = 0.02
_WATCHED_S, _LEAST_STEPS, _LONGEST_S = 2.5, 10, 20
_MAX_PROJECT_FILES = 500
_PLAIN_DECORATORS = re.compile(r"(static|class)method|property|torch\.no_grad.*|functools\..*")
_DECLARATION = re.compile(r"\s*((global|nonlocal|from|pass)\b|['\"])")
_WATCHED_EXPRESSIONS = (cst.Call, cst.Subscript, cst.ListComp, cst.DictComp, cst.SetComp)
_WATCHED_STATEMENTS = (cst.SimpleStatementLine, cst.For, cst.While, cst.With, cst.If, cst.Try)


@dataclass(frozen=True)
class Site:
    """A statement or an expression, with what it was seen to do."""

    source: Source
    node: cst.CSTNode
    facts: SiteFacts

    @property
    def function(self) -> cst.FunctionDef | None:
        return self.source.enclosing(self.node, cst.FunctionDef)

    @property
    def line(self) -> int:
        return self.source.line(self.node)

    @property
    def result(self) -> Value | None:
        """The value, if the site is an expression."""
        return self.facts.outputs.get("")

    @property
    def follows_weights(self) -> bool:
        values = self.facts.inputs | self.facts.outputs
        return any(each.follows_weights for each in values.values())

    @property
    def quoted(self) -> str:
        code = " ".join(self.source.code(self.node).split())
        return f"`{code if len(code) <= 50 else code[:49] + '…'}`"


class Study:
    """What a proposer works from. It edits `sources`, and `proposal` collects those edits."""

    def __init__(self, launcher: Launcher, change: Change, job: JobProfile) -> None:
        """Launches the job with its costly lines watched.

        `job` is the job with that change. Raises Broken if it cannot run while watched.
        """
        self.job = job
        # Says which proposers could not read the job's code.
        self.gaps: list[str] = []
        self.sources = Sources(launcher.sandbox.command.cwd, change.files)
        watched = list(dict.fromkeys(self._costly_nodes()))
        files = {
            source.path: _instrumented(source, [node for _, node in watched]).encode()
            for source in {source for source, _ in watched}
        }
        launcher.limits.say("Finding out why its costliest lines are slow")
        request = LogRequest(compares=True, sites=[_variables(*each) for each in watched])
        instrumented = replace(change, files=change.files | files)
        self.log = launcher.launch(instrumented, request, _has_enough)
        self._sites = {
            watched[number][1]: Site(*watched[number], facts)
            for number, facts in self.log.sites.items()
        }

    @property
    def sites(self) -> list[Site]:
        """The sites that handle data and not the model, costliest first."""
        found = [site for site in self._sites.values() if not site.follows_weights]
        return sorted(found, key=lambda site: -site.facts.share)

    def site(self, node: cst.CSTNode | None) -> Site | None:
        return self._sites.get(node) if node else None

    @property
    def samples(self) -> int | None:
        """The length of the training data set, if it has one."""
        epochs = self.log.first_rank.epochs.values() if self.log.ranks else ()
        return next((each.samples for each in epochs), None)

    @cached_property
    def project(self) -> list[ast.Module]:
        """The user's Python files, with those that this launch did not run."""
        return list(self.sources.trees(_MAX_PROJECT_FILES))

    @cached_property
    def findings(self) -> list[Finding]:
        return judge_profile(self.job, "tune").findings

    @cached_property
    def late_changes(self) -> list[tuple[ast.ClassDef | None, str]]:
        by_text = [(None, f".{key}") for key in names.keys_set(self.rewritten_files.training)]
        return [*(each for tree in self.project for each in names.late_changes(tree)), *by_text]

    @cached_property
    def rewritten_files(self) -> RewrittenFiles:
        return RewrittenFiles(self.project)

    @cached_property
    def stacks(self) -> Counter[Stack]:
        """Where the trainer and its workers were sampled, with each place's share of their time."""
        found: Counter[Stack] = Counter()
        trainer = self.job.most_starved_rank.trainer
        trainer_samples = [each for ledger in trainer.ledgers for each in ledger.samples]
        workers = [(worker, worker.samples) for worker in self.job.evidence.recording.workers]
        for process, samples in [(trainer, trainer_samples), *workers]:
            total_s = sum(each.running_s + each.blocked_s for each in samples) or 1
            for each in samples:
                stack = process.resolve(each.stack)
                found[stack] += (each.running_s + each.blocked_s) / total_s  # type: ignore[assignment]
        return found

    def training_loops(self) -> list[tuple[Source, cst.For | cst.While]]:
        """Returns the user's loops that run a backward pass, outermost first.

        Those that leave it to a function count only where none runs it itself.
        """
        loops = [
            (source, loop)
            for source in self.sources.opened
            for loop in find_all(source.module, cst.BaseCompoundStatement)
            if isinstance(loop, cst.For | cst.While)
        ]
        direct = [(source, loop) for source, loop in loops if _runs_backward(loop)]
        return direct or [each for each in loops if self.leads_to_backward(*each)]

    def leads_to_backward(self, source: Source, node: cst.CSTNode) -> bool:
        """Returns whether the code, or a function of the user's that it calls, runs one."""
        reached = names.with_callees(names.walk(source, [node]), self.sources.opened)
        return any(isinstance(each, ast.Attribute) and each.attr == "backward" for each in reached)

    def where(self, source: Source, node: cst.CSTNode) -> str:
        return f"{self.sources.name(source.path)}:{source.line(node)}"

    def proposal(
        self,
        label: str,
        action: str,
        *,
        evidence: str,
        guide: str,
        risk: str | None = None,
        **more: Any,
    ) -> Proposal:
        item = PlanItem(action=action, risk=risk, guides=[guide])
        return Proposal(Change(label, self.sources.edited()), item, [evidence], **more)

    def _costly_nodes(self) -> Iterator[tuple[Source, cst.CSTNode]]:
        shares: Counter[tuple[str, int]] = Counter()
        for stack, share in self.stacks.items():
            fetching = inside_fetch(stack)
            in_model = next((n for n, f in enumerate(stack) if f.function == "_call_impl"), None)
            for frame in fetching or stack[:in_model]:
                shares[frame.file, frame.line] += share if frame.is_users else 0
            for frame in (frame for frame in stack if frame.is_users):
                self.sources.get(frame.file)
        roots: dict[cst.CSTNode, Source] = {}
        for (file, line), share in shares.items():
            source = self.sources.get(file) if share >= _SAMPLED_SHARE else None
            if source and (root := source.definition_at(line)) and _is_plain(source, root):
                roots[root] = source
        for root, source in roots.items():
            body = root.body if isinstance(root, cst.FunctionDef) else root
            yield from ((source, n) for n in find_all(body, cst.CSTNode) if _is_watched(source, n))


def _runs_backward(loop: cst.CSTNode) -> bool:
    return any(name_of(call) == "backward" for call in find_all(loop, cst.Call))


def _is_plain(source: Source, definition: cst.CSTNode) -> bool:
    """Returns False where a decorator may be a compiler, which reads the source."""
    decorators = getattr(definition, "decorators", ())
    return all(_PLAIN_DECORATORS.fullmatch(source.code(each.decorator)) for each in decorators)


def _is_watched(source: Source, node: cst.CSTNode) -> bool:
    parent = source.parent(node)
    if isinstance(node, _WATCHED_STATEMENTS):
        is_declaration = _DECLARATION.match(source.statement_code(node))
        is_in_block = isinstance(parent, cst.IndentedBlock | cst.Module)
        return is_in_block and not is_declaration and not find_all(node, cst.Yield)
    if not isinstance(node, cst.BaseExpression) or not source.is_read(node):
        return False
    call = source.parent(parent) if isinstance(parent, cst.Arg) and not parent.star else None
    is_first_argument = isinstance(call, cst.Call) and call.args[0].value is node
    is_passed = isinstance(parent, cst.Return | cst.Yield) or is_first_argument
    is_lazy = isinstance(node, cst.GeneratorExp | cst.From) or find_all(node, cst.StarredElement)
    return not is_lazy and (isinstance(node, _WATCHED_EXPRESSIONS) or is_passed)


def _variables(source: Source, node: cst.CSTNode) -> tuple[list[str], list[str]]:
    """Returns the local variables that a site reads, and those that it sets."""
    function = source.enclosing(node, cst.FunctionDef)
    own = names.own_names(source, function) if function else set()
    read = []
    if function and node is source.statements_of(function)[0]:
        read = [each.name.value for each in find_all(function.params, cst.Param)]
    read += [name for name in names.names_read(source, [node]) if name in own]
    filled = own & names.changed_variables(names.walk(source, [node]))
    written = [*names.names_set(source, [node]), *sorted(filled - {"self"})]
    is_expression = isinstance(node, cst.BaseExpression)
    return list(dict.fromkeys(read)), [""] if is_expression else list(dict.fromkeys(written))


def _instrumented(source: Source, nodes: list[cst.CSTNode]) -> str:
    for number, node in enumerate(nodes):
        watch = cst.parse_expression(f"{WATCH}({number})")
        with suppress(KeyError):  # a node of another file
            source.parent(node)
            source.edit(node, lambda latest, watch=watch: _watched(latest, watch))  # type: ignore[misc]
    return source.edited()


def _watched(node: cst.CSTNode, watch: cst.BaseExpression) -> cst.CSTNode:
    if isinstance(node, cst.BaseExpression):
        inner = node.with_changes(lpar=[cst.LeftParen()], rpar=[cst.RightParen()])
        method = cst.Attribute(watch, cst.Name("result"))
        return cst.Call(method, [cst.Arg(inner)], lpar=node.lpar, rpar=node.rpar)
    block = cst.IndentedBlock([cst.ensure_type(node, cst.BaseStatement)])
    return cst.With([cst.WithItem(watch)], block)


def _has_enough(log: LaunchLog) -> bool:
    watched_s = log.seconds - log.start_s if log.start_s else 0
    return watched_s > (_WATCHED_S if log.step_count >= _LEAST_STEPS else _LONGEST_S)
