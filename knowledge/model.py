"""Gets the embedding model's files, without holding up a machine that has no network.

The download runs this file as a script, because the hub's client reads its settings once, retries
for long, and cannot be stopped. Each line that it prints is the bytes so far, or why it failed.
"""

import hashlib
import os
import shutil
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from pathlib import Path

LOCK_LIMIT_S = 30
REPOSITORY = "Xenova/all-MiniLM-L6-v2"
TOKENIZER_FILE = "tokenizer.json"
WEIGHTS_FILE = "onnx/model_quantized.onnx"
RETRY_AFTER_S = 3600
SILENCE_LIMIT_S = 4
TOTAL_LIMIT_S = 180


@contextmanager
def locked(path: Path, progress: Callable[[str], None]) -> Iterator[None]:
    """Holds a file lock, so that Stokers that share a cache take turns."""
    from filelock import FileLock, Timeout  # It loads asyncio, which is slow.

    path.parent.mkdir(parents=True, exist_ok=True)
    lock = FileLock(path)
    deadline_s = time.monotonic() + LOCK_LIMIT_S
    while not lock.is_locked:
        try:
            lock.acquire(timeout=0.5)
        except Timeout:
            if time.monotonic() > deadline_s:
                raise TimeoutError(f"another Stoker still holds {path}") from None
            progress("Waiting for another Stoker to prepare the search")
    try:
        yield
    finally:
        lock.release()


class ModelUnavailable(Exception):
    """The embedding model is not on disk and cannot be downloaded. The message says why."""


def ensure_model(folder: Path, progress: Callable[[str], None]) -> None:
    """Downloads the model unless it is there. A recent failure is not tried again."""
    if _is_complete(folder):
        return
    if os.environ.get("HF_HUB_OFFLINE", "").upper() in ("1", "ON", "YES", "TRUE"):
        raise ModelUnavailable("HF_HUB_OFFLINE is set")
    with locked(folder.with_suffix(".lock"), progress):
        if _is_complete(folder):
            return
        failure = folder.with_suffix(f".failed-{_route_digest()}")
        if failure.exists() and time.time() - failure.stat().st_mtime < RETRY_AFTER_S:
            raise ModelUnavailable(failure.read_text())
        if reason := _download_in_child(folder, progress):
            failure.write_text(reason)
            raise ModelUnavailable(reason)


def _is_complete(folder: Path) -> bool:
    return (folder / TOKENIZER_FILE).is_file() and (folder / WEIGHTS_FILE).is_file()


def _route_digest() -> str:
    """Returns an ID of this host, mirror and proxy: a failure says nothing of other routes."""
    names = ("HF_ENDPOINT", "HTTPS_PROXY", "https_proxy", "ALL_PROXY", "all_proxy")
    route = [socket.gethostname(), *(os.environ.get(name) for name in names)]
    return hashlib.sha256(repr(route).encode()).hexdigest()[:12]


def _download_in_child(folder: Path, progress: Callable[[str], None]) -> str | None:
    """Runs the download, and returns why it failed, if it did. Files appear only when whole."""
    # Xet writes in bursts, which would look like silence.
    settings = {"HF_HUB_DISABLE_TELEMETRY": "1", "HF_HUB_DISABLE_XET": "1"}
    reason = "the download did not start"
    progress("Downloading the search model (23 MB, once)")
    with subprocess.Popen(
        [sys.executable, "-P", __file__, folder],
        env=os.environ | settings,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        text=True,
    ) as child:
        assert child.stdout is not None
        try:
            for line in map(str.strip, child.stdout):
                if line.isdigit():
                    progress(f"Downloading the search model: {int(line) / 1e6:.0f} MB")
                else:
                    reason = line
            return reason if child.wait() else None
        finally:
            child.kill()
            child.wait()
            shutil.rmtree(folder / ".cache", ignore_errors=True)  # The client's partial files.


def _size_bytes(folder: Path) -> int:
    total = 0
    for path in folder.rglob("*"):
        with suppress(FileNotFoundError):  # Renamed when complete.
            total += path.stat().st_size
    return total


def _download(folder: Path) -> str | None:
    """Downloads the files, printing the bytes so far. Returns why it failed, if it did."""
    from huggingface_hub import constants, hf_hub_download

    # With the default of 10 MB, a slow link would look silent.
    constants.DOWNLOAD_CHUNK_SIZE = 64 * 1024
    names = (TOKENIZER_FILE, WEIGHTS_FILE)
    work = ThreadPoolExecutor().submit(
        lambda: [hf_hub_download(REPOSITORY, name, local_dir=folder, token=False) for name in names]
    )
    started_s = grew_s = time.monotonic()
    last_bytes = 0
    while not wait([work], timeout=0.25).done:
        now_s, size_bytes = time.monotonic(), _size_bytes(folder)
        print(size_bytes, flush=True)
        if size_bytes != last_bytes:
            last_bytes, grew_s = size_bytes, now_s
        if now_s - grew_s > SILENCE_LIMIT_S:
            return f"the model hub sent nothing for {SILENCE_LIMIT_S} s"
        if now_s - started_s > TOTAL_LIMIT_S:
            return f"the download took over {TOTAL_LIMIT_S} s"
    if error := work.exception():
        return f"the download failed with {type(error.__cause__ or error).__name__}"
    return None


if __name__ == "__main__":
    status = 1
    try:
        if failure := _download(Path(sys.argv[1])):
            print(failure, flush=True)
        else:
            status = 0
    finally:
        os._exit(status)  # A normal exit would wait for the stuck thread.
