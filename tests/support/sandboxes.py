"""Runs a script in a trial's sandbox."""

import subprocess
import sys

from stoker.tools.job.command import Command
from stoker.tools.trials.sandbox import Sandbox

ISOLATIONS = ("overlay", "landlock", "none")


def run_in(sandbox, *before):
    command = sandbox.prepare()
    return subprocess.run(
        [*before, *command.words],
        cwd=command.cwd,
        env=command.environment(sandbox.folder, None),
        capture_output=True,
        text=True,
        start_new_session=True,
    )


def sandbox_for(script, cwd, scratch, isolation=None, *words, allow_remote=False, servers=()):
    command = Command([sys.executable, "-c", script, *map(str, words)], cwd)
    return Sandbox.choose(command, isolation, allow_remote, scratch, servers)
