"""A trial never changes a file that the user had."""

import os
import subprocess
import sys
import tempfile

import pytest

from stoker.tools.errors import StokerError
from stoker.tools.job import tree
from stoker.tools.storage import mounts
from support import jobs
from support.sandboxes import ISOLATIONS, run_in, sandbox_for

# Each way in which jobs save, tried in turn whether or not the one before it was refused.
SAVES = """
import os, pathlib, shutil, subprocess, sys
def write(path, mode="w"):
    with open(path, mode) as file:
        file.write("new")
for folder in (".", sys.argv[1]):
    at = pathlib.Path(folder)
    for save in (
        lambda: write(at / "last.ckpt"),
        lambda: write(at / "last.ckpt", "a"),
        lambda: os.truncate(at / "last.ckpt", 0),
        lambda: (write(at / "new.tmp"), os.replace(at / "new.tmp", at / "last.ckpt")),
        lambda: os.remove(at / "runs" / "old.ckpt"),
        lambda: shutil.rmtree(at / "runs"),
        lambda: write(at / "epoch-9.ckpt"),
        lambda: NATIVE and subprocess.run(f"echo new > {at}/last.ckpt; rm -r {at}/*", shell=True),
    ):
        try:
            save()
        except OSError:
            pass
"""
LOGS = """
import os, tempfile
os.makedirs("logs/version_3")
open("logs/version_3/events", "w").write("x")
open("train.log", "a").write("more")
tempfile.TemporaryFile().write(b"x")
print(open("train.log").read(), open("../beside.txt").read(), os.environ["WANDB_MODE"])
"""


@pytest.mark.parametrize("isolation", ISOLATIONS)
def test_no_way_of_saving_reaches_the_real_files(isolation, tmp_path, scratch):
    for folder in (tmp_path / "job", tmp_path / "elsewhere"):
        (folder / "runs").mkdir(parents=True)
        (folder / "last.ckpt").write_text("trained")
        (folder / "runs" / "old.ckpt").write_text("older")
    before = jobs.contents(tmp_path)
    script = f"NATIVE = {isolation != 'none'}\n{SAVES}\nprint('tried all')"

    sandbox = sandbox_for(script, tmp_path / "job", scratch, isolation, tmp_path / "elsewhere")

    assert run_in(sandbox).stdout == "tried all\n"
    assert jobs.contents(tmp_path) == before
    assert any("can still change" in gap for gap in sandbox.not_covered) == (isolation == "none")


@pytest.mark.parametrize("isolation", ISOLATIONS)
def test_a_job_can_make_log_folders_and_read_what_it_wrote(isolation, tmp_path, scratch):
    (tmp_path / "job").mkdir()
    (tmp_path / "job" / "train.log").write_text("old ")
    (tmp_path / "beside.txt").write_text("data")
    before = jobs.contents(tmp_path)

    sandbox = sandbox_for(LOGS, tmp_path / "job", scratch, isolation)

    # Each launch starts from the user's files, not from the last one's.
    for _ in range(2):
        result = run_in(sandbox)
        assert result.stdout == "old more data disabled\n", result.stderr
    assert jobs.contents(tmp_path) == before


def test_the_overlay_needs_no_privileges_and_covers_shared_memory(tmp_path, scratch):
    with tempfile.NamedTemporaryFile("w+", dir="/dev/shm") as staged:
        script = f"open({staged.name!r}, 'w').write('new'); print(open({staged.name!r}).read())"
        sandbox = sandbox_for(script, tmp_path, scratch, "overlay")

        result = run_in(sandbox, "unshare", "--map-user=1000", "--map-group=1000")

        assert (result.stdout, staged.read()) == ("new\n", ""), result.stderr


@pytest.mark.parametrize(
    ("in_shm", "output"),
    [
        ("sem.a", "landlock\n"),
        ("data.h5", "add --isolation landlock. Landlock leaves /dev/shm/data"),
    ],
)
def test_where_namespaces_are_forbidden_landlock_is_chosen_if_it_covers_all(
    in_shm, output, tmp_path, scratch
):
    script = (
        "import sys, pathlib, stoker.tools.trials.sandbox as s;"
        "print(s.Sandbox.choose(s.Command(['true'], pathlib.Path.cwd()), None, False,"
        " pathlib.Path(sys.argv[1])).isolation)"
    )
    forbid = f"mount -t tmpfs x /dev/shm; touch /dev/shm/{in_shm}; "
    forbid += 'echo 0 > /proc/sys/user/max_mnt_namespaces; exec "$@" 2>&1'
    words = ["unshare", "-Urm", "sh", "-c", forbid, "-", sys.executable, "-c", script, scratch]

    assert output in subprocess.run(words, cwd=tmp_path, text=True, capture_output=True).stdout


def test_a_process_that_a_daemon_starts_outside_the_sandbox_is_stopped(tmp_path, scratch):
    sandbox = sandbox_for("pass", tmp_path, scratch)
    variables = sandbox.prepare().environment(sandbox.folder, None)

    subprocess.run([sys.executable, "-c", "open('saved', 'w')"], cwd=tmp_path, env=variables)

    assert not os.listdir(tmp_path)
    with pytest.raises(StokerError, match="outside the sandbox"):
        sandbox.refusal()


def test_nothing_outlives_a_stoker_that_is_killed(tmp_path):
    script = """if True:
        import os, subprocess
        from stoker.tools.job.watchdog import sandbox_folder
        from stoker.tools.probe import FOLDER_VARIABLE
        with sandbox_folder() as folder:
            variables = {FOLDER_VARIABLE: str(folder / "recording")}
            job = subprocess.Popen(["sleep", "60"], env=variables, start_new_session=True)
            print(job.pid, folder, flush=True)
            os.kill(os.getpid(), 9)
    """
    pid, folder = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, timeout=50
    ).stdout.split()

    assert not tree.exists(int(pid))
    assert not os.path.exists(folder)


def as_if_on(filesystem, folder, scratch, monkeypatch):
    """No parallel file system can be had here, so the mount table stands in for one."""
    table = scratch / "mountinfo"
    line = f"9000 1 0:99 / {folder} rw - {filesystem} storage rw\n"
    table.write_text(mounts.MOUNTINFO.read_text() + line)
    monkeypatch.setattr(mounts, "MOUNTINFO", table)


@pytest.mark.parametrize("filesystem", ["gpfs", "lustre", "dpc", "fuse.sshfs", "nfs4"])
def test_an_overlay_is_laid_only_where_it_is_known_to_be_borne(
    filesystem, tmp_path, scratch, monkeypatch
):
    for name in ("job", "data"):
        (tmp_path / name).mkdir()
    as_if_on(filesystem, tmp_path / "data", scratch, monkeypatch)
    script = "import os; print(os.access('../data', os.W_OK), open('/proc/mounts').read())"

    output = run_in(sandbox_for(script, tmp_path / "job", scratch)).stdout

    is_borne = filesystem == "nfs4"
    assert (output.split()[0], f"overlay {tmp_path}/data " in output) == (str(is_borne), is_borne)
    if not is_borne:
        with pytest.raises(StokerError, match=r"not known to bear one.*--isolation landlock"):
            sandbox_for("pass", tmp_path / "data", scratch, "overlay")


CACHES = """
import os, pathlib
for name in ("TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR"):
    cache = pathlib.Path(os.environ[name])
    print(*sorted(path.name for path in cache.iterdir()))
    (cache / "new").mkdir(exist_ok=True)
os.makedirs(os.path.expanduser("~/.triton/autotune"))
os.makedirs(os.path.expanduser("~/.cache/huggingface/hub/models--new"))
hub = pathlib.Path(os.environ["HF_HOME"])
(hub / "models--new").mkdir()
(hub / "99.lock").write_text("")
print((hub / "weights").read_text())
"""


@pytest.mark.parametrize("isolation", ["landlock", "overlay"])
def test_caches_can_be_read_and_written_and_what_is_compiled_is_kept(
    isolation, tmp_path, scratch, monkeypatch
):
    home = tmp_path / "home"
    for folder in ("job", "home/.triton/cache/kernel", "home/inductor/graph", "home/hub"):
        (tmp_path / folder).mkdir(parents=True)
    (home / "hub" / "weights").write_text("cached")
    for number in range(100):
        (home / "hub" / f"{number}.lock").touch()
    as_if_on("gpfs", home, scratch, monkeypatch)
    for name, path in {"HOME": "", "HF_HOME": "hub", "TORCHINDUCTOR_CACHE_DIR": "inductor"}.items():
        monkeypatch.setenv(name, str(home / path))
    before = jobs.contents(tmp_path)
    sandbox = sandbox_for(CACHES, tmp_path / "job", scratch, isolation)

    first, second = run_in(sandbox), run_in(sandbox)

    assert first.stdout == "kernel\ngraph\ncached\n", first.stderr
    assert second.stdout == "kernel new\ngraph new\ncached\n", second.stderr
    assert jobs.contents(tmp_path) == before
