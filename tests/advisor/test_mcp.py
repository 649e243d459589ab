"""`stoker mcp`, driven by the SDK's real client over standard input and output."""

import asyncio
import json
import os
import re
import sys
from pathlib import Path

import psutil
import pytest
from mcp import Client, StdioServerParameters, types

from stoker.advisor.capabilities.catalog import TOOLS
from support.jobs import STOKER, stoker, write_job

# It prints what a client would take for a message, and would swallow the next request.
NOISY = """\
import os, sys, time
print('{"jsonrpc": "2.0", "method": "noise"}', flush=True)
sys.stdin.read()
open("pid", "w").write(str(os.getpid()))
time.sleep(100)
"""


@pytest.fixture(autouse=True)
def working_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def connect(*words, **options):
    server = StdioServerParameters(
        command=STOKER[0], args=[*STOKER[1:], "mcp", *words], env=dict(os.environ)
    )
    return Client(server, **options)


async def text(client, tool, *, fails=False, **arguments):
    result = await client.call_tool(tool, arguments)
    assert result.is_error == fails, result.content
    return result.content[0].text


async def finished(client, tool, **arguments):
    answer = await text(client, tool, **arguments)
    while answer.startswith("{"):
        answer = await text(client, "wait_for_task", task_id=json.loads(answer)["task_id"])
    return answer


async def start_noisy_job(client):
    Path("pid").write_text("")
    state = json.loads(await text(client, "profile_job", command=f"{sys.executable} noisy.py"))
    while not Path("pid").read_text():
        await asyncio.sleep(0.05)
    return state["task_id"], psutil.Process(int(Path("pid").read_text()))


@pytest.mark.parametrize("mode", ["auto", "legacy"])
async def test_a_command_runs_only_once_the_user_accepts(mode):
    asked, answers = [], ["decline", "accept"]

    async def answer(_, params):
        asked.append(params.message)
        return types.ElicitResult(action=answers.pop(0))

    async with connect(mode=mode, elicitation_callback=answer) as client:
        assert (client.protocol_version < "2026") == (mode == "legacy")
        assert "rejected" in await text(client, "profile_job", command="touch no", fails=True)
        await finished(client, "profile_job", command="touch yes")
    assert [each.splitlines()[0] for each in asked] == ["Run: touch no", "Run: touch yes"]
    assert os.listdir() == ["yes"]


async def test_a_client_that_cannot_ask_can_only_read():
    Path("train.py").write_text("width = 3\n")
    async with connect() as client:
        tools = {tool.name: tool for tool in (await client.list_tools()).tools}
        assert set(tools) == {each.tool for each in TOOLS} | {"wait_for_task", "stop_task"}
        hints = {name: tool.annotations.read_only_hint for name, tool in tools.items()}
        assert all(hints[name] for name in ("read_code", "search_guides", "wait_for_task"))
        assert not any(hints[name] for name in ("profile_job", "apply_fix", "stop_task"))
        assert "--yes" in await text(client, "profile_job", command="touch ran", fails=True)
        assert "width = 3" in await text(client, "read_code", path="train.py")
        assert "outside" in await text(client, "read_code", path="../a.py", fails=True)
        assert "missing" in await text(client, "read_code", fails=True)
        assert "no such tool" in await text(client, "shell", fails=True)
        assert "no such task" in await text(client, "wait_for_task", task_id="1", fails=True)
        skill = stoker("mcp", "--skill").stdout
        assert skill.startswith("---\nname: stoker\ndescription: ")
        assert client.instructions in skill
    named = set(re.findall(r"`([a-z]+_[a-z_]+)`", skill))
    assert named - set(tools) <= {"task_id", "changes_data", "first_difference", "no_gain"}
    assert not Path("ran").exists()


@pytest.mark.long
async def test_long_work_is_awaited_stopped_and_ended_with_the_client():
    Path("noisy.py").write_text(NOISY)
    write_job(Path(), "for batch in DataLoader(Slow(240, 0.005), 8):\n    step(batch)")
    strays, updates = [], []

    async def note(message):
        strays.extend([] if isinstance(message, types.ProgressNotification) else [message])

    async def progress(*update):
        updates.append(update)

    async with connect("--yes", message_handler=note) as client:
        task_id, job = await start_noisy_job(client)
        assert task_id in await text(client, "profile_job", command="true", fails=True)
        waiting = {"task_id": task_id, "seconds": 0.1}
        result = await client.call_tool("wait_for_task", waiting, progress_callback=progress)
        assert json.loads(result.content[0].text)["status"] == "running"
        assert "noise" in await text(client, "stop_task", task_id=task_id)
        assert not job.is_running()
        report = await finished(client, "profile_job", command=f"{sys.executable} train.py")
        assert '"verdict": "input"' in report
        assert "def __getitem__(self, index):" in report
        _, job = await start_noisy_job(client)
    assert not psutil.wait_procs([job], timeout=20)[1]
    assert updates
    assert not strays
