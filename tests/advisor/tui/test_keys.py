from pathlib import Path

import pytest

from stoker.advisor.agent.events import ApprovalAnswered
from stoker.advisor.tui.completion import COMMANDS
from support.endpoint import Reply, call


@pytest.mark.parametrize("key", ["enter", "escape", "n", "ctrl+c"])
async def test_only_y_approves(open_chat, key):
    async with open_chat() as chat:
        await chat.send("python endless.py is slow")
        await chat.approval()
        await chat.press(key)
        await chat.idle()
        await chat.shows("Cancelled" if key == "ctrl+c" else "Declined")
        assert chat.prompt.has_focus
    assert not Path("pids").is_symlink()


async def test_typing_ahead_approves_nothing(open_chat, endpoint):
    async with open_chat() as chat:

        def once_typing(_):
            while chat.prompt.text != "wh":
                endpoint.closing.wait(0.02)
            return call("profile_job", command="touch ran")

        endpoint.script = [once_typing, "Fine.", "Fine."]
        await chat.send("go")
        await chat.press("w", "h")
        await chat.approval()
        await chat.press("y", "enter")
        await chat.idle()
        events = chat.app.conversation.transcript.events
    assert [event.approved for event in events if isinstance(event, ApprovalAnswered)] == [False]
    assert any(request["messages"][-1]["content"] == "why" for request in endpoint.requests)


async def test_always_covers_one_exact_command_and_still_takes_a_y(open_chat, endpoint):
    endpoint.script = [call("profile_job", command=f"mktemp {name}XXX") for name in "aab"]
    async with open_chat() as chat:
        await chat.send("go")
        await chat.approval()
        await chat.press("s", "a", "y")
        assert chat.prompt.text == "say"
        await chat.press("backspace", "backspace", "backspace", "tab", "a")
        assert not list(Path().glob("a*"))
        await chat.press("y")
        await chat.shows("Run: mktemp b")
        assert len(list(Path().glob("a*"))) == 2
        assert not list(Path().glob("b*"))


async def test_text_stays_text(open_chat, endpoint):
    endpoint.script = [
        call("profile_job", command="echo [b]x[/b]\nIn: /safe \x1b[8m"),
        "[red]a[/red] \x1b]0;title\x07 &#27;[2J [here](http://example.invalid)",
    ]
    async with open_chat((80, 40)) as chat:
        await chat.send("[bold]hi[/] \x1b[31mred\x07")
        await chat.approval()
        await chat.shows(r"Run: echo [b]x[/b]\nIn: /safe \x1b[8m")
        await chat.press("n")
        await chat.idle()
        await chat.shows("[bold]hi[/] red", "[red]a[/red]", "example.invalid")
        screen = chat.screen()
    assert "\x1b" not in screen
    assert "\x07" not in screen


async def test_a_tall_reply_and_a_tall_approval_are_shown_from_the_top(open_chat, endpoint):
    endpoint.script = [
        "Top: 977x." + "\n\nMore." * 30,
        call("profile_job", command="a " * 900),
        "No.",
    ]
    async with open_chat() as chat:
        await chat.send("go")
        await chat.idle()
        await chat.shows("Top", "PgDn: a warning")
        await chat.send("go on")
        await chat.approval()
        await chat.shows("Run: a a")
        await chat.press("n")
        await chat.shows("No.")


async def test_no_color_leaves_the_terminal_its_own_colors(open_chat, monkeypatch):
    monkeypatch.setenv("NO_COLOR", "1")
    async with open_chat() as chat:
        await chat.send("python train.py is slow")
        await chat.approval()
        strips = chat.app.screen._compositor.render_strips()
        await chat.press("n")
    styles = [part.style for strip in strips for part in strip if part.style and part.text.strip()]
    colors = {color for style in styles for color in (style.color, style.bgcolor) if color}
    assert {color.name for color in colors} == {"default"}


async def test_several_lines_and_history(open_chat):
    async with open_chat() as chat:
        await chat.paste("one\rtwo")
        await chat.press("ctrl+j", "3")
        assert chat.prompt.text == "one\ntwo\n3"
        await chat.press("enter")
        await chat.idle()
        await chat.press("x", "up")
        assert chat.prompt.text == "one\ntwo\n3"
        await chat.press("down")
        assert chat.prompt.text == "x"


async def test_help_completion_and_clear(open_chat):
    async with open_chat((80, 80)) as chat:
        await chat.press("/", "h", "tab", "enter")
        await chat.idle()
        await chat.shows(*COMMANDS)
        await chat.send("/help size")
        await chat.idle()
        await chat.shows("--gpus N", "GPUs in the target cluster")
        await chat.send("/run --help")
        await chat.idle()
        await chat.shows("stop the job after this long (default: 60)")
        await chat.send("/clear")
        await chat.idle()
        await chat.press("@", "t", "tab")
        assert chat.prompt.text == "@train.py "
        await chat.until(lambda: "/attach" not in chat.screen())


async def test_the_menu_takes_arrows_enter_and_escape(open_chat):
    async with open_chat() as chat:
        await chat.press("/", "c", "o", "p", "enter")
        assert chat.prompt.text == "/copy "
        await chat.press("ctrl+c", "/", "up", "enter")
        assert chat.prompt.text == "/exit "
        await chat.press("ctrl+c", "@", "y")
        await chat.shows("> endless.py")
        await chat.press("down", "enter")
        assert chat.prompt.text == "@train.py "
        await chat.press("ctrl+c", "/", "escape")
        await chat.until(lambda: "Tab takes it" not in chat.screen())
        assert chat.prompt.text == "/"


async def test_tokens_copy_export_and_resume(open_chat, endpoint):
    endpoint.script = [Reply("Use **workers**.", tokens=(1200, 34))]
    async with open_chat() as chat:
        await chat.send("what now?")
        await chat.idle()
        await chat.shows("Tokens: 1,200 in, 34 out")
        await chat.press("ctrl+y")
        assert chat.app.clipboard == "Use **workers**."
        await chat.send("/export plan.md")
        await chat.idle()
        assert "what now?" in Path("plan.md").read_text()
    async with open_chat(pick=True) as chat:
        await chat.shows("what now?")
        await chat.press("enter")
        await chat.idle()
        await chat.shows("Use workers.", "1,200 in")
        await chat.press("up")
        assert chat.prompt.text == "what now?"


async def test_the_model_learns_what_a_slash_command_found(open_chat, endpoint):
    endpoint.script = ["Seen."]
    async with open_chat() as chat:
        for text in ("/guides shared memory bus error", "so?"):
            await chat.send(text)
            await chat.idle()
    assert "guide shared-memory" in endpoint.sent("user")[0]


@pytest.mark.parametrize("keys", [["ctrl+q"], ["ctrl+d"], ["ctrl+c", "ctrl+c"]])
async def test_quitting(open_chat, keys):
    async with open_chat() as chat:
        await chat.press("a", "ctrl+d", "ctrl+c", *keys[:-1])
        assert chat.app.return_code is None
        await chat.press(keys[-1])
        await chat.until(lambda: chat.app.return_code == 0)
