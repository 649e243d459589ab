"""What a model may see of the user's code, and what else its look-ups tell it."""

import json
import os
from pathlib import Path

import pytest

from stoker.advisor.agent.events import ToolFinished, UnsupportedFigures
from stoker.advisor.agent.transcript import Transcript
from stoker.advisor.capabilities.base import Context
from stoker.advisor.capabilities.catalog.code import READ_CODE, SEARCH_CODE
from stoker.advisor.capabilities.invoke import Call, invoke
from stoker.advisor.report import saved
from stoker.advisor.report.schema import Finding, Location, Part, Report
from stoker.tools.errors import UsageError
from support.endpoint import Endpoint, call


def write(name, text):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(text)


def read(path, named=(), **values):
    context = Context(named_files=frozenset(map(str, named)))
    return invoke(Call.parse(READ_CODE, {"path": str(path), **values}), context)


def search(text):
    return invoke(Call.parse(SEARCH_CODE, {"text": text}), Context())


def run_blaming(path, line):
    place = Location(file=os.path.abspath(path), line=line, function="load")
    finding = Finding(cause="slow_transform", summary="Slow.", location=place)
    return saved.save(Report(command="run", verdict="input", findings=[finding, finding])).id


def test_hidden_ignored_secret_and_outside_files_are_left_out(tmp_path_factory):
    outside = tmp_path_factory.mktemp("outside")
    barred = [".env", ".aws/a.py", "out/a.py", "src/local.py", "id_rsa", "my_secrets.yaml", "a.pem"]
    for name in [*barred, "src/data.py", "src/kept.py", outside / "a.py", outside / "a.txt"]:
        write(name, "needle = 1\n")
    write(".gitignore", "out/\nkept.py\n!\n")
    write("src/.gitignore", "local.py\n!kept.py\n")
    links = {"far.py": outside / "a.py", "near.py": ".env", "far": outside, "loop.py": "loop.py"}
    for name, target in links.items():
        os.symlink(target, name)
    os.mkfifo("pipe.py")
    Path("blob.py").write_bytes(b"needle\0")
    write("huge.py", "needle\n" * 200_000)
    others = ["far/a.py", f"../{outside.name}/a.py", "pipe.py", "blob.py", "huge.py", "src", "a\0"]
    for name in [*barred, *links, *others]:
        with pytest.raises(UsageError):
            read(name)
    assert [each.file for each in search("NEEDLE").code] == ["src/data.py", "src/kept.py"]
    assert read("far.py", named=[outside / "a.py"]).code[0].text == "needle = 1"
    with pytest.raises(UsageError, match="outside"):
        read(outside / "a.txt", named=[outside / "a.txt"])


def test_a_long_file_comes_in_parts_and_no_search_can_guess_a_secret():
    write("a.py", 'api_key = "opensesame"\n' + "".join(f"x = {n}\n" for n in range(2, 251)))
    first, last = read("a.py"), read("a.py", line=201)
    assert "opensesame" not in first.code[0].text
    assert (first.summary, last.summary) == ("It goes on at line 201.", None)
    assert last.code[0].text.startswith("x = 201\n")
    with pytest.raises(UsageError, match="ends at line 250"):
        read("a.py", line=251)
    assert not search("opens").code
    assert "first 40" in search("x = ").gaps[0]
    assert [each.line for each in search("a.py").code] == [1]


async def test_consent_is_asked_once_for_each_folder_and_host(user, endpoint, monkeypatch):
    write("train.py", "body = 1\n")
    looks = [call("read_code", path="train.py"), call("search_code", text="body")]
    endpoint.script = [*looks, "No.", *looks, "Yes.", *looks, "Yes."]
    await user.say("read it")
    (asked,) = user.asked
    assert f"{os.getcwd()} to {endpoint.url.split('/')[2]}" in asked
    assert "body = 1" not in json.dumps(endpoint.requests)
    user.answers = [True]
    await user.say("you may now")
    assert "train.py:1: body = 1" in endpoint.sent("tool")[-1]
    user.conversation.transcript = Transcript.new()
    await user.say("again")
    assert (user.asked, "body = 1" in endpoint.sent("tool")[0]) == ([], True)
    with Endpoint(looks[0], "No.") as other:
        monkeypatch.setenv("OPENAI_BASE_URL", other.url)
        user.conversation = None
        await user.say("and here?")
        assert len(user.asked) == 1


async def test_findings_bring_their_source_and_open_their_file(user, endpoint, tmp_path_factory):
    path = tmp_path_factory.mktemp("library") / "data.py"
    write(path, "".join(f"line_{n} = 0\n" for n in range(1, 101)))
    look = call("read_code", path=str(path), line=99)
    endpoint.script = [look, call("show_run", id=run_blaming(path, 50)), look, "Seen."]
    user.answers = [True]
    await user.say("look")
    early, report, late = endpoint.sent("tool")
    assert "outside" in early
    assert (report.count("line_50 "), "line_31 " in report, "line_99" in report) == (1, True, False)
    assert "line_99" in late
    assert [str(path.parent) in each for each in user.asked] == [True]


async def test_after_a_no_findings_come_without_source_and_without_asking(user, endpoint):
    write("train.py", "body = 1\n")
    endpoint.script = [call("show_run", id=run_blaming("train.py", 1)), "Seen."] * 2
    await user.say("look")
    await user.say("again")
    assert not user.asked
    assert "body = 1" not in json.dumps(endpoint.requests)


async def test_an_attached_script_is_sent_as_text_with_its_report(user, endpoint):
    write("train.py", "import torch\nwidth = 3\nloader = torch.utils.data.DataLoader(rows)\n")
    endpoint.script = ["Seen."]
    await user.say("why is @train.py slow?")
    assert all(each in endpoint.sent("user")[0] for each in ("width = 3", '"analyze"'))


async def test_one_guide_is_sent_once_and_the_others_can_be_fetched(user, endpoint):
    searching = call("search_guides", query="GPU idle between epochs, workers restart")
    endpoint.script = [searching, searching, call("read_guide", id="prefech"), "Done."]
    await user.say("why?")
    first, second, missing = endpoint.sent("tool")
    assert (first.count("## Symptoms"), second.count("## Symptoms")) == (1, 0)
    assert user.saw(ToolFinished)[0].report.hits[1].guide in first.partition("read_guide")[2]
    assert "Try prefetch" in missing


async def test_runs_come_in_pages(user, endpoint):
    ids = [saved.save(Report(command="run")).id for _ in range(30)]
    endpoint.script = [call("list_runs"), call("list_runs", page=2), "Thirty."]
    await user.say("which runs?")
    first, second = endpoint.sent("tool")
    assert "Page 1 of 2" in first
    assert [each for each in ids if each in first] == ids[5:]
    assert [each for each in ids if each in second] == ids[:5]


async def test_a_figure_that_only_the_screen_shows_is_supported(user, endpoint):
    parts = [Part(name=f"p{n}", group="host", share=0.01, ms=1) for n in range(12)]
    parts.append(Part(name="last", group="input", share=0.37, ms=731))
    run = saved.save(Report(command="run", verdict="input", breakdown=parts)).id
    endpoint.script = [call("show_run", id=run), "It takes 731 ms, and costs $731."]
    await user.say("show it")
    assert user.saw(UnsupportedFigures) == [UnsupportedFigures(["$731"])]
