"""A trial reaches no server that the user has not allowed."""

import http.server
import os
import socket
import threading

import pytest

from stoker.tools.errors import AllowanceNeeded, StokerError, UsageError
from stoker.tools.job.command import Command
from stoker.tools.trials.sandbox import Sandbox
from support.sandboxes import ISOLATIONS, run_in, sandbox_for


@pytest.fixture
def service():
    class Handler(http.server.BaseHTTPRequestHandler):
        def answer(self):
            server.requests.append(self.command)
            self.send_response(204)
            self.end_headers()

        do_GET = do_PUT = do_POST = do_DELETE = answer

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.requests = []
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize(
    ("allow_remote", "arrived", "stopped"),
    [(False, ["GET"], "POST /token"), (True, ["GET", "POST"], "PUT /bucket/last.ckpt")],
)
def test_the_launch_ends_before_an_upload(
    allow_remote, arrived, stopped, service, tmp_path, scratch
):
    script = f"""if True:
        import http.client
        for request in ("GET /data", "POST /token", "PUT /bucket/last.ckpt?key=secret"):
            connection = http.client.HTTPConnection("127.0.0.1", {service.server_port})
            connection.request(*request.split())
            connection.getresponse()
    """
    sandbox = sandbox_for(script, tmp_path, scratch, allow_remote=allow_remote)

    assert run_in(sandbox).returncode == -9
    assert service.requests == arrived
    assert f" {stopped} " in sandbox.refusal()


def test_reaching_another_machine_needs_consent(tmp_path, scratch):
    sandbox = sandbox_for(
        "import socket; socket.socket().connect(('192.0.2.1', 9000))", tmp_path, scratch
    )

    # In a network of its own, with no way out.
    run_in(sandbox, "unshare", "-Urn", "sh", "-c", 'ip link set lo up; exec "$@"', "-")

    with pytest.raises(StokerError, match=r"--allow-server 192\.0\.2\.1:9000\n.*--allow-remote"):
        sandbox.refusal()


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("torchrun --nnodes=2 train.py", "one node"),
        ("torchrun --nnodes 1:4 train.py", "one node"),
        ("accelerate launch --num_machines 2 train.py", "one node"),
        ("SLURM_STEP_NUM_NODES=2 python train.py", "one node"),
        ("srun python train.py", "Put Stoker inside it"),
        ("docker run image", "Put Stoker inside it"),
    ],
)
def test_commands_that_cannot_be_confined_are_refused_before_they_start(command, cause, scratch):
    with pytest.raises(UsageError, match=cause):
        Sandbox.choose(Command.parse(command, "."), None, False, scratch)


@pytest.mark.parametrize("client", ["confluent_kafka", "kafka"])
def test_a_kafka_client_needs_consent(client, tmp_path, scratch):
    script = f"import {client}; print('consuming')"
    allowed = sandbox_for(script, tmp_path, scratch, allow_remote=True)
    assert run_in(allowed).stdout == "consuming\n"

    sandbox = sandbox_for(script, tmp_path, scratch)

    assert run_in(sandbox).stdout == ""
    with pytest.raises(StokerError, match=f"imports {client}.*spare group.id"):
        sandbox.refusal()


def test_a_transfer_program_needs_consent(service, tmp_path, scratch):
    command = f"curl -X PUT http://127.0.0.1:{service.server_port}/last.ckpt"
    for script in (
        f"import os; os.system({command!r})",
        f"import subprocess as s; s.run({command.split()})",
    ):
        sandbox = sandbox_for(script, tmp_path, scratch)

        assert run_in(sandbox).returncode == -9
        assert "about to run curl" in sandbox.refusal()
    assert service.requests == []


# Each sends "LPOP" to the server that ADDRESS names. The last two are no Python sockets.
CLIENTS = {
    "tcp": "socket.create_connection(ADDRESS).sendall(b'LPOP')",
    "tcp over IPv6": "socket.create_connection(('::ffff:127.0.0.1', ADDRESS[1])).sendall(b'LPOP')",
    "tcp by asyncio": "asyncio.run(send())",
    "udp": "socket.socket(type=socket.SOCK_DGRAM).sendto(b'LPOP', ADDRESS)",
    "udp by message": "socket.socket(type=socket.SOCK_DGRAM).sendmsg([b'LPOP'], [], 0, ADDRESS)",
    "unix": "client = socket.socket(socket.AF_UNIX); client.connect(ADDRESS); client.send(b'LPOP')",
    "tcp from a shell": "os.system('bash -c \"printf LPOP > /dev/tcp/%s/%d\"' % ADDRESS)",
    "udp from a shell": "os.system('bash -c \"printf LPOP > /dev/udp/%s/%d\"' % ADDRESS)",
}
CLIENTS["abstract"] = CLIENTS["unix"]
CLIENT_HEAD = """
import asyncio, os, socket
async def send():
    _, writer = await asyncio.open_connection(*ADDRESS)
    writer.write(b"LPOP")
"""


def listening(kind, folder):
    paths = {"unix": str(folder / "queue.sock"), "abstract": f"\0stoker-test-{os.getpid()}"}
    family = socket.AF_UNIX if kind in paths else socket.AF_INET
    server = socket.socket(family, socket.SOCK_DGRAM if "udp" in kind else socket.SOCK_STREAM)
    server.bind(paths.get(kind, ("127.0.0.1", 0)))
    if "udp" not in kind:
        server.listen()
    server.setblocking(False)
    return server


def received(server):
    try:
        with server.dup() if server.type == socket.SOCK_DGRAM else server.accept()[0] as peer:
            return peer.recv(100)
    except BlockingIOError:
        return None


@pytest.mark.parametrize(
    ("kind", "isolation"),
    [(kind, "overlay") for kind in CLIENTS] + [("tcp from a shell", "landlock"), ("unix", "none")],
)
def test_a_server_is_reached_only_with_the_words_that_the_refusal_gives(
    kind, isolation, tmp_path, scratch
):
    with listening(kind, tmp_path) as server:
        script = f"ADDRESS = {server.getsockname()!r}{CLIENT_HEAD}{CLIENTS[kind]}"
        sandbox = sandbox_for(script, tmp_path, scratch, isolation)
        run_in(sandbox)

        assert received(server) is None
        with pytest.raises(AllowanceNeeded) as refusal:
            sandbox.refusal()
        address = refusal.value.arguments["allow_server"]
        assert f"--allow-server {address}\n" in str(refusal.value)

        allowed = sandbox_for(script, tmp_path, scratch, isolation, servers=(address,))
        result = run_in(allowed)

        assert received(server) == b"LPOP", result.stderr
        assert address in allowed.not_covered[-1]


def test_allowing_one_server_by_name_allows_no_other(tmp_path, scratch):
    with listening("tcp", tmp_path) as first, listening("tcp", tmp_path) as second:
        ports = [each.getsockname()[1] for each in (first, second)]
        script = (
            f"{CLIENT_HEAD}for ADDRESS in [('127.0.0.1', p) for p in {ports}]: {CLIENTS['tcp']}"
        )
        sandbox = sandbox_for(script, tmp_path, scratch, servers=(f"localhost:{ports[0]}",))
        run_in(sandbox)

        assert (received(first), received(second)) == (b"LPOP", None)
    with pytest.raises(AllowanceNeeded, match=f"localhost:{ports[0]},127.0.0.1:{ports[1]}"):
        sandbox.refusal()


def test_a_server_that_is_no_address_is_refused(tmp_path, scratch):
    with pytest.raises(UsageError, match="HOST:PORT"):
        sandbox_for("pass", tmp_path, scratch, servers=("localhost",))


@pytest.mark.parametrize("isolation", ISOLATIONS)
def test_a_jobs_processes_reach_each_other(isolation, tmp_path, scratch):
    script = """if True:
        import multiprocessing, socket
        with multiprocessing.Manager() as manager:
            print(manager.list([1])[0])
        with socket.socket() as early:
            early.bind(("127.0.0.1", 0))
            print(socket.socket().connect_ex(early.getsockname()))
            early.listen()
            print(socket.socket().connect_ex(early.getsockname()))
        server, client = (socket.socket(type=socket.SOCK_DGRAM) for _ in range(2))
        server.bind(("127.0.0.1", 0))
        client.sendto(b"", server.getsockname())
        server.sendto(b"back", server.recvfrom(1)[1])
        print(client.recv(4).decode())
        exit(7)
    """
    sandbox = sandbox_for(script, tmp_path, scratch, isolation)

    result = run_in(sandbox)

    assert (result.stdout.split(), result.returncode) == (["1", "111", "0", "back"], 7), (
        result.stderr
    )
    assert sandbox.refusal() is None
