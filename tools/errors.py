"""Failures that a user can act on."""

import importlib.util
from collections.abc import Mapping


class StokerError(Exception):
    """Its message names the cause and the next step, and is shown without a traceback."""

    exit_status = 1


class UsageError(StokerError):
    exit_status = 2


class AllowanceNeeded(StokerError):
    """The command can go on once the user agrees to these further arguments."""

    def __init__(self, message: str, arguments: Mapping[str, object]) -> None:
        super().__init__(message)
        self.arguments = arguments


class NothingRead(StokerError):
    """No file could be read. A report that was asked for is still written, with the causes."""

    def __init__(self, failures: list[str]) -> None:
        super().__init__(" ".join(failures))
        self.failures = failures


class MissingExtra(StokerError):
    pass


def require(purpose: str, *modules: str, extra: str = "datasets") -> None:
    if missing := [name for name in modules if importlib.util.find_spec(name) is None]:
        raise MissingExtra(
            f"{purpose} needs {' and '.join(missing)}, which this environment lacks. "
            f"Run: pip install 'stoker[{extra}]'"
        )
