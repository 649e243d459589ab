"""Sample profiler output, and `analyze` in this process."""

import json
import os
from pathlib import Path

import msgspec

from stoker.advisor.capabilities.base import Context
from stoker.advisor.capabilities.catalog.files import ANALYZE
from stoker.advisor.capabilities.invoke import Call, invoke

SAMPLES = Path(__file__).parents[1] / "tools" / "readers" / "samples"
# Each is named after its kind.
SAMPLE_FILES = {path.stem: path for path in sorted(SAMPLES.iterdir())}
# Public files are not in the repository. Their tests run where this variable names their folder.
_PUBLIC_FOLDER = os.environ.get("STOKER_TEST_PROFILES")
PUBLIC = Path(_PUBLIC_FOLDER).resolve() if _PUBLIC_FOLDER else None


def public_entries():
    return json.loads((PUBLIC / "manifest.json").read_text()) if PUBLIC else []


def sample(name):
    return SAMPLE_FILES[name].read_text()


def analyze(*paths, context=None):
    return invoke(
        Call(ANALYZE, ANALYZE.parse({"paths": list(map(str, paths))})), context or Context()
    )


def analyze_texts(folder, *texts):
    paths = [folder / f"file{number}" for number in range(len(texts))]
    for path, text in zip(paths, texts, strict=True):
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return analyze(*paths)


def figures(report):
    """All that a report says, but for its prose and where it came from."""
    found = msgspec.to_builtins([report.verdict, report.steps, report.gpus, report.readings])
    return _without_names([found, [finding.cause for finding in report.findings]])


def _without_names(value):
    if isinstance(value, dict):
        return {k: _without_names(v) for k, v in value.items() if k not in ("source", "file")}
    return list(map(_without_names, value)) if isinstance(value, list) else value
