"""How soon the chat shows a typed letter, beside an empty Textual app with one input box."""

import os
import select
import statistics
import subprocess
import sys
import time

from stoker.evals.benchmarks.common import benchmark
from stoker.evals.suites.jobs import STOKER

_BARE_APP = """
from textual.app import App
from textual.widgets import TextArea
class Bare(App):
    def compose(self): yield TextArea()
Bare().run()
"""
_LETTER = "Ω".encode()
_TAKES_SCREEN = b"\x1b[?1049h"
_LIMIT_S = 30
_ROUNDS = 7


def _first_letter_s(command: list[str]) -> float:
    """Returns how soon an app draws a letter typed at once, not counting the terminal's echo."""
    keyboard, terminal = os.openpty()
    started_s = time.perf_counter()
    with subprocess.Popen(command, stdin=terminal, stdout=terminal, stderr=terminal) as process:
        os.close(terminal)
        os.write(keyboard, _LETTER)
        drawn = b""
        try:
            while _LETTER not in drawn.partition(_TAKES_SCREEN)[2]:
                if not select.select([keyboard], [], [], _LIMIT_S)[0]:
                    raise TimeoutError("The letter was never shown.")
                drawn += os.read(keyboard, 65536)
            return time.perf_counter() - started_s
        finally:
            process.kill()
            os.close(keyboard)


def main() -> None:
    with benchmark() as bench:
        # An installed package has its bytecode.
        os.environ.update(PYTHONDONTWRITEBYTECODE="", PYTHONPYCACHEPREFIX=str(bench.folder))
        commands = ([*STOKER], [sys.executable, "-c", _BARE_APP])
        rounds = [[_first_letter_s(command) for command in commands] for _ in range(1 + _ROUNDS)]
    chat_s, bare_s = map(statistics.median, zip(*rounds[1:], strict=True))
    print(f"first letter shown: {chat_s:.2f} s, {chat_s / bare_s:.1f}x an empty Textual app")


if __name__ == "__main__":
    main()
