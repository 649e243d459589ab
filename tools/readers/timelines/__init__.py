"""Profiler timelines: PyTorch traces, TensorFlow profiles and Nsight Systems exports.

Recognising one is cheap: only `measure`, which reads it, imports NumPy and the readers.
"""

import re

from stoker.tools.readers.content import as_text

HEAD_BYTES = 2**16
KINETO = "kineto"
NSYS_SQLITE = "nsys_sqlite"
TENSORFLOW = "tensorflow"
XPLANE_SUFFIXES = (".xplane.pb", ".xplane.pb.gz")

# The first plane's length, perhaps its number, and its name.
_XPLANE = re.compile(rb"\x0a.{1,16}\x12.(/host:|/device:|Task Environment)", re.DOTALL)
_NSYS_TABLES = re.compile(rb"StringIds|CUPTI_ACTIVITY_KIND_|TARGET_INFO_")
_TRACE_OBJECT = re.compile(r'"(traceEvents|deviceProperties)"\s*:\s*\[')
_TRACE_LIST = re.compile(r'\[\s*\{.{0,2000}?"ph"\s*:\s*"\w"', re.DOTALL)
_UNDER_OTHER_TEXT = re.compile(r'^ ?\{\s*"schemaVersion"', re.MULTILINE)


def timeline_kind(head: bytes, name: str = "") -> str | None:
    """Returns a timeline's kind, from the first 64 KiB of its content after any gzip is undone."""
    # A protocol buffer has no signature, so its name counts too.
    if _XPLANE.match(head) or name.endswith(XPLANE_SUFFIXES):
        return TENSORFLOW
    if head.startswith(b"SQLite format 3\0"):
        return NSYS_SQLITE if _NSYS_TABLES.search(head) else None
    text = as_text(head).lstrip()
    is_object = text.startswith("{") or _UNDER_OTHER_TEXT.search(text)
    return KINETO if (is_object and _TRACE_OBJECT.search(text)) or _TRACE_LIST.match(text) else None
