import os
import signal

import pytest

# A shell's background job ignores SIGINT, and the jobs that tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_collection_modifyitems(items):
    """Gives a second try only to tests whose figures a burst of other load can spoil."""
    for item in items:
        if item.get_closest_marker("alone") or item.get_closest_marker("sleeps"):
            item.add_marker(pytest.mark.flaky(reruns=1))


@pytest.fixture(autouse=True)
def private_folders(tmp_path_factory, monkeypatch):
    """No test sees the user's runs, configuration or model."""
    home = tmp_path_factory.mktemp("xdg")
    for kind in ("CONFIG", "DATA", "STATE", "CACHE"):
        monkeypatch.setenv(f"XDG_{kind}_HOME", str(home / kind.lower()))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")  # search is lexical, unless a test says otherwise
    for name in [name for name in os.environ if name.startswith(("OPENAI_", "STOKER_"))]:
        monkeypatch.delenv(name)
