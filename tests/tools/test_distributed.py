import json
import os
import shutil
import subprocess
import sys

import pytest

from support import jobs

pytestmark = [pytest.mark.alone, pytest.mark.long]

TORCHRUN = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
RANKS = """
    import torch.distributed as dist
    dist.init_process_group("gloo")
    rank = dist.get_rank()
    model = {wrap}
    class Data(Slow):
        def __getitem__(self, index):
            time.sleep({load_s})  # load
            return torch.full((4,), float(index))
    for batch in DataLoader(Data(), sampler={indices}):
        step(batch)
    time.sleep(0.5)  # Gloo aborts a rank that ends before its threads are done
"""
DDP = "torch.nn.parallel.DistributedDataParallel({})"


def body(wrap=None, load_s="0", indices="range(rank, 80, 2)"):
    return RANKS.format(wrap=wrap or DDP.format("model"), load_s=load_s, indices=indices)


def run_ranks(folder, **values):
    script = jobs.write_job(folder, body(**values))
    result = jobs.run(folder, sys.executable, *TORCHRUN, "--nproc-per-node=2", script)
    assert result.returncode == 0, result.stderr
    return result.report


def test_ddps_own_all_reduce_and_ranks_that_share_samples(tmp_path):
    wide = "torch.nn.Sequential(torch.nn.Linear(4, 1500), torch.nn.Linear(1500, 1500))"

    report = run_ranks(tmp_path, wrap=DDP.format(wide), indices="range(40)")

    assert report.steps.exposed_communication_share > 0.15
    assert "All 2 ranks" in jobs.finding(report, "duplicated_samples").summary
    assert jobs.finding(report, "collective").location.function == "step"


def test_fsdps_collectives(tmp_path):
    shard = "__import__('torch.distributed.fsdp').distributed.fsdp.fully_shard"

    report = run_ranks(tmp_path, wrap=f"{shard}(Net(4, 1))", load_s="0.03 * rank")

    assert report.verdict == "input"
    assert jobs.finding(report, "straggler").rank == 1


def test_a_different_slow_rank_at_each_step_is_still_input(tmp_path):
    report = run_ranks(tmp_path, load_s="0.04 * (index // 2 % 2 == rank)")

    assert report.verdict == "input"
    assert all(rank.communication_wait_share > 0.3 for rank in report.ranks)
    assert report.steps.exposed_communication_share < 0.15


def test_validation_on_one_rank_is_no_hang_and_is_named(tmp_path):
    script = jobs.write_job(
        tmp_path,
        """
        import torch.distributed as dist
        dist.init_process_group("gloo")
        inner, model = model, torch.nn.parallel.DistributedDataParallel(model)
        loader = DataLoader(Slow(seconds=0), sampler=range(dist.get_rank(), 40, 2))
        for epoch in range(2):
            for batch in loader:
                step(batch)
            if dist.get_rank() == epoch == 0:
                for batch in DataLoader(Slow(80, 0.02)):  # validation
                    inner(batch)
        time.sleep(0.5)  # Gloo aborts a rank that ends before its threads are done
        """,
    )
    command = [sys.executable, *TORCHRUN, "--nproc-per-node=2", script]

    result = jobs.run(tmp_path, *command, options=["--hang-after", "0.7"])

    assert "seems to hang" not in result.stderr
    straggler = jobs.finding(result.report, "straggler")
    assert (straggler.rank, straggler.location.line) == (0, jobs.line_of(script, "# validation"))


@pytest.fixture
def two_hosts():
    names = [f"stoker{os.getpid()}{side}" for side in "ab"]
    if os.geteuid() or not shutil.which("ip") or subprocess.call(["ip", "netns", "add", names[0]]):
        pytest.skip("network namespaces need root and iproute2")
    try:
        commands = [f"netns add {names[1]}"]
        commands += [f"link add wire netns {names[0]} type veth peer wire netns {names[1]}"]
        for number, name in enumerate(names, 1):
            commands += [f"-n {name} address add 192.0.2.{number}/24 dev wire"]
            commands += [f"-n {name} link set {link} up" for link in ("wire", "lo")]
        for command in commands:
            subprocess.run(["ip", *command.split()], check=True)
        yield names
    finally:
        for name in names:
            subprocess.call(["ip", "netns", "delete", name])


def test_two_hosts_with_an_exported_probe_each_and_clocks_that_disagree(two_hosts, tmp_path):
    skew = "    real_time = time.time\n    time.time = lambda: real_time() + 9999 * rank\n"
    script = jobs.write_job(
        tmp_path, body(load_s="0.03 * rank").replace("    model =", skew + "    model =", 1)
    )
    assert jobs.stoker("probe", "export", tmp_path / "a").returncode == 0
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    nodes = []
    for rank, (host, folder) in enumerate(zip(two_hosts, "ab", strict=True)):
        variables = {
            "RANK": rank,
            "WORLD_SIZE": 2,
            "MASTER_ADDR": "192.0.2.1",
            "MASTER_PORT": 29500,
        }
        words = " ".join(f"{name}={value}" for name, value in variables.items())
        job = f"{words} GLOO_SOCKET_IFNAME=wire {tmp_path / folder}/watch {sys.executable} {script}"
        command = ["ip", "netns", "exec", host, "unshare", "--uts", "sh", "-c"]
        nodes.append(subprocess.Popen([*command, f"hostname node-{folder} && {job}"]))
    assert [node.wait(90) for node in nodes] == [0, 0]

    both = jobs.read_report(jobs.stoker("analyze", "a", "b", "--json", "-", cwd=tmp_path).stdout)
    one = jobs.read_report(jobs.stoker("analyze", "a", "--json", "-", cwd=tmp_path).stdout)

    assert both.verdict == "input"
    assert [rank.host for rank in both.ranks] == ["node-a", "node-b"]
    straggler = jobs.finding(both, "straggler")
    assert (straggler.rank, straggler.location.line) == (1, jobs.line_of(script, "# load"))
    assert one.verdict == "unknown"
    assert any("1 of 2 ranks" in gap for gap in one.gaps)


def test_damaged_recordings_are_named_and_the_rest_are_read(tmp_path):
    script = jobs.write_job(tmp_path, "for batch in DataLoader(Slow(80), 4):\n    step(batch)")
    jobs.stoker("probe", "export", tmp_path / "probe")
    subprocess.run([tmp_path / "probe" / "watch", sys.executable, script], check=True)
    [whole] = (tmp_path / "probe" / "recordings").glob("*.json")
    record = json.loads(whole.read_text())
    damaged = {
        "cut": whole.read_text()[:500],
        "newer": json.dumps(record | {"format": 2}),
        "frames": json.dumps(record | {"frames": []}),
    }
    for name, content in damaged.items():
        whole.with_name(f"{name}.json").write_text(content)

    report = jobs.read_report(jobs.stoker("analyze", whole.parent, "--json", "-").stdout)
    piped = jobs.stoker("analyze", "-", "--json", "-", input=whole.read_text())

    assert report.verdict == jobs.read_report(piped.stdout).verdict == "input"
    assert [source.path for source in report.sources] == [str(whole)]
    assert all(any(f"{name}.json" in each for each in report.failures) for name in damaged)
