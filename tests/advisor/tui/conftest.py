import asyncio
import contextlib
import sys
from pathlib import Path

import pytest
from textual import events

from stoker.advisor.agent.conversation import Conversation
from stoker.advisor.agent.transcript import Transcript
from stoker.advisor.config import load_model_settings
from stoker.advisor.tui.app import ChatApp
from stoker.advisor.tui.prompt import Prompt
from stoker.advisor.tui.turns import Approval
from support.endpoint import Endpoint

SLOW_JOB = """
import time, torch

class Slow(torch.utils.data.Dataset):
    def __len__(self): return 80
    def __getitem__(self, index): return time.sleep(0.02) or torch.ones(4)

weight = torch.ones(4, requires_grad=True)
for batch in torch.utils.data.DataLoader(Slow()):
    (weight * batch).sum().backward()
    time.sleep(0.004)
print("finished training")
"""
ENDLESS_JOB = """
import os, subprocess, time
child = subprocess.Popen(["sleep", "200"])
os.symlink(f"{os.getpid()} {child.pid}", "pids")
time.sleep(200)
"""


@pytest.fixture(autouse=True)
def working_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    # Limits that suit a person are too tight for a loaded machine.
    monkeypatch.setattr("stoker.advisor.tui.app.SECOND_PRESS_S", 60)
    monkeypatch.setattr("stoker.advisor.tui.prompt._LISTING_S", 60)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=":")
    Path("train.py").write_text(SLOW_JOB)
    Path("endless.py").write_text(ENDLESS_JOB)


@pytest.fixture
def endpoint(monkeypatch):
    with Endpoint() as endpoint:
        monkeypatch.setenv("OPENAI_BASE_URL", endpoint.url)
        yield endpoint


class Chat:
    """The real app, at a user's fingertips."""

    def __init__(self, pilot):
        self.app = pilot.app
        self.press = pilot.press
        self.pause = pilot.pause
        self.click = pilot.click
        self.prompt = self.app.query_one(Prompt)

    async def paste(self, text):
        self.app.post_message(events.Paste(text))
        await self.pause()

    async def send(self, text):
        await self.paste(text)
        await self.press("enter")

    async def until(self, condition, seconds=90):
        async with asyncio.timeout(seconds):
            while not condition():
                await asyncio.sleep(0.05)

    async def shows(self, *texts):
        """Layout takes a few frames, so one look at the screen may come too soon."""
        with contextlib.suppress(TimeoutError):
            await self.until(lambda: all(text in self.screen() for text in texts), seconds=60)
        assert all(text in self.screen() for text in texts), self.screen()

    async def approval(self):
        await self.until(lambda: self.app.query(Approval))
        await self.pause()

    async def idle(self):
        await self.until(lambda: not self.app.busy)
        await self.pause()

    def screen(self):
        return "\n".join(strip.text for strip in self.app.screen._compositor.render_strips())


@pytest.fixture
def open_chat():
    @contextlib.asynccontextmanager
    async def open_chat(size=(80, 24), continue_last=False, earlier=(), pick=False):
        transcript = Transcript.last() if continue_last else Transcript.new()
        transcript.events += earlier
        app = ChatApp(Conversation(load_model_settings(), transcript), pick=pick)
        async with app.run_test(size=size) as pilot:
            if transcript.events:
                await app.workers.wait_for_complete()
            await pilot.pause()
            yield Chat(pilot)

    return open_chat
