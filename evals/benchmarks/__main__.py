"""Runs every benchmark in turn, each in a process of its own. It wants an idle machine."""

import argparse
import os
import subprocess
import sys
import tempfile
import time

from stoker.evals.suites.jobs import end_group

# About how many minutes each takes on two idle cores.
_MINUTES = {
    "diagnosis": 5,
    "overhead": 14,
    "traces": 2,
    "logs": 2,
    "storage": 3,
    "tuning": 25,
    "latency": 2,
    "screen": 1,
    "datasets": 1,
    "decoders": 1,
    "fleet": 3,
}


def _succeeds(command: list[str], limit_s: float) -> bool:
    """Returns whether the command succeeds in time. It leaves no process or temporary file."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        variables = os.environ | {"TMPDIR": folder, "PYTHONUNBUFFERED": "1"}
        process = subprocess.Popen(
            command, env=variables, stdin=subprocess.DEVNULL, start_new_session=True
        )
        try:
            return process.wait(limit_s) == 0
        except subprocess.TimeoutExpired:
            print(f"Stopped after {limit_s / 60:.0f} minutes, as it seems to hang.")
            return False
        finally:
            end_group(process)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=list(_MINUTES), default=list(_MINUTES))
    parser.add_argument("--trace", help="a PyTorch profiler trace of a GPU job, with step markers")
    parser.add_argument("--peer-python", help="a Python that has HolisticTraceAnalysis")
    options = parser.parse_args()
    if options.trace and not os.path.isfile(options.trace):
        parser.error(f"there is no file {options.trace}")
    failed = []
    for name in options.only:
        print(f"\n== {name}, about {_MINUTES[name]} min", flush=True)
        command = [sys.executable, "-m", f"{__package__}.{name}"]
        if name == "traces":
            if not options.trace:
                print("Not run: it needs a trace of a GPU job. Give --trace, or TRACE= to make.")
                continue
            command.append(options.trace)
            command += ["--peer-python", options.peer_python] if options.peer_python else []
        started_s = time.monotonic()
        if not _succeeds(command, limit_s=60 * (2 * _MINUTES[name] + 10)):
            failed.append(name)
        print(f"({name} took {(time.monotonic() - started_s) / 60:.1f} min)", flush=True)
    if failed:
        print(f"\nFailed: {', '.join(failed)}", file=sys.stderr)
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
