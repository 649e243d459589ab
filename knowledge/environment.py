"""Sets environment variables for a while, without leaving them for the user's jobs to inherit."""

import os
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def variables_set(**values: str) -> Iterator[None]:
    """Sets the variables for the block. Others, which another thread may set, are left alone."""
    before = {name: os.environ[name] for name in values if name in os.environ}
    os.environ.update(values)
    try:
        yield
    finally:
        for name in values.keys() - before:
            os.environ.pop(name, None)
        os.environ.update(before)
