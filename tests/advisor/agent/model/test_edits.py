"""`prove_edits` up to its approval. tests/evals/test_agent_suite.py runs the whole loop."""

import json
from pathlib import Path

import pytest

from stoker.advisor.agent.briefing import brief_report
from stoker.advisor.capabilities.base import Edit
from stoker.advisor.capabilities.edits import change_of
from stoker.advisor.report.schema import Report
from stoker.advisor.report.tuning import Difference, Proof
from stoker.tools.errors import UsageError
from support.endpoint import call

SOURCE = 'api_key = "opensesame"\n\n\ndef load():\n    a = 1\n    b = 1\n    return a\n'


@pytest.fixture(autouse=True)
def source(working_folder):
    Path("data.py").write_text(SOURCE)
    Path(".env").write_text("a = 1\n")


@pytest.mark.parametrize(
    ("path", "old", "new", "told"),
    [
        ("data.py", "= 1", "= 2", "occurs 2 times"),
        ("data.py", "a=1", "a = 2", "closest line is '    a = 1'"),
        ("data.py", '"open', '"open ', "not in the file"),
        ("data.py", "api_key = [redacted]", "", "Leave the lines"),
        ("data.py", "", "a = 2", "only makes a new file"),
        ("data.py", "a = 1", "a = 1", "change nothing"),
        ("data.py", "a = 1", "a = (", "not valid Python"),
        ("data.py", "a = 1", 'password = "hidden from review"', "looks like a secret"),
        ("other.py", "a = 1", "a = 2", "no file other.py"),
        (".env", "a = 1", "a = 2", "left out"),
        ("../new.py", "", "a = 2", "outside"),
    ],
)
def test_a_bad_edit_says_what_to_correct(path, old, new, told):
    with pytest.raises(UsageError, match=told):
        change_of([Edit(path, old, new)], ".")


def test_edits_apply_in_order_and_keep_secrets_and_line_ends():
    Path("job").mkdir()
    Path("job/a.py").write_bytes(SOURCE.replace("\n", "\r\n").encode())
    edits = [
        Edit("a.py", "a = 1\n    b = 1", "c = 2"),
        Edit("job/a.py", "c = 2", "a = 3\n    b = 4"),
        Edit("new.py", "", "d = 5\n"),
    ]
    change, diff = change_of(edits, "job")
    wanted = SOURCE.replace("a = 1", "a = 3").replace("b = 1", "b = 4").replace("\n", "\r\n")
    assert list(change.files.values()) == [wanted.encode(), b"d = 5\n"]
    assert "opensesame" not in diff
    assert not Path("job/new.py").exists()


async def test_approval_shows_the_diff_and_comes_after_consent(user, endpoint):
    edits = [{"path": "data.py", "old": "a = 1", "new": "a = 2  # \x1b[2K"}]
    attempt = call("prove_edits", command="touch ran", edits=edits)
    endpoint.script = [attempt, "No consent.", attempt, "No approval."]
    await user.say("fix it")
    assert "does not share" in endpoint.sent("tool")[0]
    user.answers = [True, False]
    await user.say("fix it now")
    assert "\n-    a = 1\n+    a = 2  # \\x1b[2K\n" in user.asked[1]
    assert (Path("data.py").read_text(), Path("ran").exists()) == (SOURCE, False)
    tools = {tool["function"]["name"]: tool["function"] for tool in endpoint.requests[0]["tools"]}
    schema = tools["prove_edits"]["parameters"]
    assert schema["properties"]["edits"]["items"]["required"] == ["path", "old", "new"]


def test_a_differences_pictures_stay_here():
    pictures = {"baseline_picture": b"before", "patched_picture": b"after"}
    found = Difference(step=3, epoch=1, rank=0, field="x", size=1, samples=1, detail="", **pictures)
    proof = Proof(result="changes_data", first_difference=found)
    told = json.loads(brief_report(Report(command="prove", proof=proof)).splitlines()[1])
    assert told["proof"]["first_difference"]["step"] == 3
    assert "picture" not in json.dumps(told)
