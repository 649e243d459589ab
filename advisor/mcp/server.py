"""Serves the model's tools over MCP, on standard input and output."""

import asyncio
import json
import secrets
import signal
import time
from dataclasses import dataclass, field
from importlib import metadata
from typing import Annotated, Any

from mcp import types
from mcp.server.context import ServerRequestContext
from mcp.server.lowlevel import Server
from mcp.server.stdio import stdio_server
from msgspec import Meta

from stoker.advisor.agent.briefing import REJECTED, brief_code, brief_report
from stoker.advisor.agent.turn import explain
from stoker.advisor.capabilities.arguments import parameters
from stoker.advisor.capabilities.base import Arguments, Capability, Context
from stoker.advisor.capabilities.catalog import TOOLS
from stoker.advisor.capabilities.invoke import Call, Task
from stoker.advisor.mcp import SKILL
from stoker.advisor.mcp.approvals import Approvals
from stoker.advisor.user_code import UserCode, files_named_by
from stoker.tools.errors import StokerError, UsageError

# A measurement that takes longer than this is answered with an ID.
_QUICK_S = 2
# Many clients give up on a call after 60 s.
_PATIENCE_S = 45
_PROGRESS_EVERY_S = 1

Request = ServerRequestContext[None]


class StopArguments(Arguments, frozen=True):
    task_id: Annotated[str, Meta(description="as the tool that started it gave it")]


class WaitArguments(StopArguments, frozen=True):
    seconds: Annotated[float, Meta(ge=0, le=900, description="the longest to wait")] = _PATIENCE_S


WAIT = Capability(
    "wait", "Wait for a running task, and get its report.", WaitArguments, "", "wait_for_task"
)
STOP = Capability(
    "stop", "Stop a task and its job, and get what it had seen.", StopArguments, "", "stop_task"
)
_BY_NAME: dict[str, Capability[Any]] = {each.tool or "": each for each in (*TOOLS, WAIT, STOP)}


@dataclass
class _Work:
    call: Call
    task: Task
    started_s: float = field(default_factory=time.monotonic)
    progress: str = "Starting"
    # Such as a hang, which must not wait for the report.
    alerts: list[str] = field(default_factory=list)
    result: "asyncio.Task[types.CallToolResult]" = field(init=False)


class Session:
    """One client's calls, and the work that outlasts them."""

    def __init__(self, approves_all: bool) -> None:
        self._approvals = None if approves_all else Approvals()
        self._work: dict[str, _Work] = {}
        self._named_files: frozenset[str] = frozenset()

    async def list_tools(self, *_: object) -> types.ListToolsResult:
        return types.ListToolsResult(tools=[_tool(*each) for each in _BY_NAME.items()])

    async def call_tool(
        self, request: Request, params: types.CallToolRequestParams
    ) -> types.CallToolResult | types.InputRequiredResult:
        try:
            if params.name not in _BY_NAME:
                raise UsageError(f"There is no such tool. The tools are {', '.join(_BY_NAME)}.")
            capability, values = _BY_NAME[params.name], params.arguments or {}
            for name in capability.reads(Call.unchecked(capability, values).arguments):
                UserCode(self._named_files).locate(name)
            call = Call.parse(capability, values)
            if isinstance(call.arguments, StopArguments):
                return await self._wait_or_stop(call.arguments, request)
            if (text := call.approval) and self._approvals:
                self._require_idle()
                answer = await self._approvals.ask(text, request, params)
                if answer is not True:
                    return answer or _result(REJECTED, is_error=True)
            task_id = self._start(call, text)
            wait_s = _QUICK_S if call.capability.is_measurement else _PATIENCE_S
            return await self._wait(task_id, wait_s, request)
        except StokerError as error:
            return _result(str(error), is_error=True)

    def stop_all(self) -> None:
        """Blocks until every job's processes are gone."""
        for work in self._work.values():
            work.task.cancel()

    def _require_idle(self) -> None:
        for task_id, work in self._work.items():
            if work.call.capability.approval and not work.result.done():
                raise StokerError(
                    f"Not run: task {task_id} is still running, and the two would disturb each "
                    f"other. Call {WAIT.tool} or {STOP.tool} first."
                )

    def _start(self, call: Call, approved: str | None) -> str:
        if approved:
            self._require_idle()  # another may have started while the user was asked
        context = Context(approved={approved or ""}, named_files=self._named_files)
        task_id = secrets.token_hex(4)
        work = self._work[task_id] = _Work(call, Task(call, context))
        work.result = asyncio.create_task(self._follow(work))
        return task_id

    async def _follow(self, work: _Work) -> types.CallToolResult:
        async for update in work.task.progress():
            work.progress = update.text
            work.alerts += [update.text] if update.alert else []
        try:
            report = await work.task.result()
        except Exception as error:
            return _result(f"Failed. {explain(error)}", is_error=True)
        self._named_files |= files_named_by([report])
        excerpts = UserCode(self._named_files).around_findings(report)
        return _result("\n".join([brief_report(report), *map(brief_code, excerpts)]))

    async def _wait_or_stop(
        self, arguments: StopArguments, request: Request
    ) -> types.CallToolResult:
        if arguments.task_id not in self._work:
            raise UsageError("There is no such task. Finished runs are kept: call list_runs.")
        if isinstance(arguments, WaitArguments):
            return await self._wait(arguments.task_id, arguments.seconds, request)
        # The job may take a while to finish a checkpoint, for which this call need not wait.
        asyncio.get_running_loop().run_in_executor(None, self._work[arguments.task_id].task.cancel)
        return await self._wait(arguments.task_id, _PATIENCE_S, request)

    async def _wait(self, task_id: str, most_s: float, request: Request) -> types.CallToolResult:
        work, deadline_s = self._work[task_id], time.monotonic() + most_s
        while not work.result.done() and (left_s := deadline_s - time.monotonic()) > 0:
            await request.session.report_progress(
                time.monotonic() - work.started_s, message=work.progress
            )
            await asyncio.wait([work.result], timeout=min(left_s, _PROGRESS_EVERY_S))
        if work.result.done():
            return work.result.result()
        alerts, work.alerts = work.alerts, []
        state = {"task_id": task_id, "status": "running", "progress": work.progress}
        return _result(json.dumps({**state, "alerts": alerts, "next": WAIT.tool}))


def _tool(name: str, capability: Capability[Any]) -> types.Tool:
    only_reads = capability.approval is None and capability is not STOP
    return types.Tool(
        name=name,
        description=capability.tool_description,
        input_schema=parameters(capability),
        annotations=types.ToolAnnotations(read_only_hint=only_reads),
    )


def _result(text: str, *, is_error: bool = False) -> types.CallToolResult:
    return types.CallToolResult(content=[types.TextContent(text=text)], is_error=is_error)


async def serve(approves_all: bool) -> None:
    """Serves until the client leaves. The SDK keeps all other output off the protocol's stream."""
    session = Session(approves_all)
    server: Server[Any] = Server(
        "stoker",
        version=metadata.version("stoker"),
        instructions=SKILL.read_text().split("---\n", 2)[2].strip(),
        on_list_tools=session.list_tools,
        on_call_tool=session.call_tool,
    )

    def end(number: int) -> None:
        session.stop_all()
        # The thread that reads standard input would hold up an orderly exit.
        signal.signal(number, signal.SIG_DFL)
        signal.raise_signal(number)

    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        asyncio.get_running_loop().add_signal_handler(number, end, number)
    async with stdio_server() as (reading, writing):
        try:
            await server.run(reading, writing, server.create_initialization_options())
        finally:
            session.stop_all()
