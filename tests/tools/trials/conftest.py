import tempfile
from pathlib import Path

import pytest


@pytest.fixture
def scratch():
    with tempfile.TemporaryDirectory() as folder:
        yield Path(folder)
