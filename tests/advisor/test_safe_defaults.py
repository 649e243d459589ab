"""Reports and diffs replace nothing of the user's, and hold no secret."""

import gzip
import os
import socket
import subprocess
import sys
import threading

import pytest

from stoker.advisor.agent.conversation import Conversation
from stoker.advisor.agent.transcript import Transcript
from stoker.advisor.cli.main import main
from stoker.advisor.folders import data_folder
from stoker.advisor.proving.diffs import apply_diff, make_diff
from stoker.tools.errors import StokerError
from stoker.tools.job.command import export_probe
from support import jobs


@pytest.fixture(autouse=True)
def working_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    "content",
    ['{"traceEvents": []}', '{"format": "png"}', '{"format": 1, "lr": 1}', "# Stoker notes\n", " "],
)
@pytest.mark.parametrize("form", ["json", "markdown", "html"])
def test_a_file_that_is_no_report_is_never_replaced(form, content, tmp_path, capsys):
    (tmp_path / "mine").write_text(content)

    assert main(["runs", f"--{form}", "mine"]) == 2
    assert (tmp_path / "mine").read_text() == content
    assert "left alone" in capsys.readouterr().err


@pytest.mark.parametrize(
    "words",
    [
        "compare --json a.json a.json a.json",
        "analyze --html link.json a.json",
        "run --json a.json -- true --config=a.json",
        "run --json empty -- true --config=empty",
    ],
)
def test_an_input_is_never_replaced_even_if_it_is_a_report_or_empty(words, tmp_path):
    main(["runs", "--json", "a.json"])
    os.link("a.json", "link.json")
    (tmp_path / "empty").touch()
    before = jobs.contents(tmp_path)

    assert main(words.split()) == 2
    assert jobs.contents(tmp_path) == before


def test_a_file_that_the_job_has_written_meanwhile_is_kept(tmp_path):
    result = jobs.stoker("run", "--json", "out.json", "--", "sh", "-c", "echo 1 > out.$0", "json")

    assert (tmp_path / "out.json").read_text() == "1\n"
    assert "stoker show" in result.stderr


def test_no_secret_of_a_jobs_is_saved_or_shown(tmp_path):
    body = """
    class Data(Slow):
        def __getitem__(self, index):
            time.sleep(0.003 if "postgresql://ml:FAKEsource@127.0.0.1/images" else 0)
            return torch.zeros(4)
    for batch in DataLoader(Data(200), 8):
        step(batch)
    sys.stderr = None
    raise ConnectionError("cannot reach redis://ml:FAKEcrash@127.0.0.1/0")
    """
    command = [sys.executable, jobs.write_job(tmp_path, body), "--db-pass", "FAKEdbpass"]
    export_probe(tmp_path / "probe")
    with subprocess.Popen([tmp_path / "probe/watch", *command], stderr=subprocess.DEVNULL):
        options = ["--full", "--html", "r.html", "--markdown", "r.md"]
        result = jobs.run(tmp_path, *command, options=options)

    files = [
        *tmp_path.glob("r*.*"),
        *data_folder().rglob("*.*"),
        *tmp_path.glob("probe/rec*/*.json"),
    ]
    texts = [
        gzip.decompress(f.read_bytes()) if f.suffix == ".gz" else f.read_bytes() for f in files
    ]
    assert len(texts) == 6
    for text in (*texts, result.stderr[result.stderr.index("Verdict") :].encode()):
        assert b"redacted" in text
        assert b"FAKE" not in text


OLD = """import os
os.environ["WANDB_API_KEY"] = "FAKEwandb"
TOKEN = "FAKEtoken"
loader = DataLoader(Data(password="FAKEpassword"))
WORKERS = 0
"""


@pytest.mark.parametrize(
    "change", [("WORKERS = 0", "WORKERS = 2"), ('word"))', 'word"), num_workers=2)')]
)
def test_a_diff_holds_no_secret_and_still_applies(change, tmp_path):
    (tmp_path / "train.py").write_text(OLD)
    diff = make_diff("train.py", OLD, OLD.replace(*change))

    apply_diff(diff, tmp_path)

    assert "FAKE" not in diff
    assert (tmp_path / "train.py").read_text() == OLD.replace(*change)
    with pytest.raises(StokerError, match="already holds"):
        apply_diff(diff, tmp_path)


def test_patch_takes_a_diff_whose_context_was_redacted(tmp_path):
    old, new = (f"{OLD}\n\nprint()\n".replace("S = 0", f"S = {count}") for count in (0, 2))
    (tmp_path / "train.py").write_text(old)

    subprocess.run(["patch", "-p1"], input=make_diff("train.py", old, new), text=True, check=True)

    assert (tmp_path / "train.py").read_text() == new


def test_apply_keeps_the_file_itself_and_changes_all_files_or_none(tmp_path):
    for name in ("a.py", "b.py"):
        (tmp_path / name).write_text("count = 10\n")
    os.link("a.py", "link.py")
    diffs = [make_diff(name, "count = 10\n", "count = 2\n") for name in ("a.py", "b.py", "gone.py")]

    with pytest.raises(StokerError, match=r"gone\.py"):
        apply_diff("".join(diffs), tmp_path)
    assert (tmp_path / "link.py").read_text() == "count = 10\n"

    apply_diff("".join(diffs[:2]), tmp_path)
    assert (tmp_path / "link.py").read_text() == "count = 2\n"
    assert os.path.samefile("a.py", "link.py")


@pytest.fixture
def queue(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as server:
        client = f"import socket; socket.create_connection({server.getsockname()}).send(b'LPOP')"
        (tmp_path / "train.py").write_text(client)
        server.setblocking(False)
        yield server


async def test_the_chat_asks_before_a_trial_reaches_a_server(queue):
    class User:
        async def show(self, _):
            pass

        async def approve(self, description):
            with pytest.raises(BlockingIOError):
                queue.accept()
            asked.append(description)
            return True

    asked = []
    chat = Conversation(None, Transcript.new())

    await chat.command(f"/tune {sys.executable} train.py", User(), threading.Event())

    assert [f"It may reach 127.0.0.1:{queue.getsockname()[1]}" in each for each in asked] == [True]
    with queue.accept()[0] as peer:
        assert peer.recv(9) == b"LPOP"


def test_yes_does_not_allow_a_server(queue):
    result = jobs.stoker("ask", f"tune {sys.executable} train.py", "--yes")

    assert "--allow-server 127.0.0.1:" in result.stderr
    with pytest.raises(BlockingIOError):
        queue.accept()
