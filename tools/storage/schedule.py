"""Chooses the tests that suit the data, and shares out the time and the caps."""

from typing import NamedTuple

import msgspec

from stoker.tools.errors import UsageError
from stoker.tools.evidence.storage import SMALL_FILE_BYTES, Contents, Pattern, ReadTest, Survey

KIB, MIB = 2**10, 2**20
_DEFAULT_S = 16.0
MAX_BUFFER_BYTES = 2 * 2**30
_DEFAULT_TEST_S = 3.0
_WARM_WEIGHT = 0.3
_MAX_WARM_READERS = 8
_SWEEP = (1, 2, 4, 8, 16, 32, 64)
_BUCKET_SWEEP = (1, 4, 16, 32)
_BLOCKS: dict[Pattern, tuple[int, ...]] = {"sequential": (MIB,), "random": (4 * KIB, 128 * KIB)}
_RANGES: dict[Pattern, tuple[int, ...]] = {"sequential": (8 * MIB,), "random": (64 * KIB, MIB)}
# One to connect, and one to time.
_LEAST_REQUESTS = 2


class Request(NamedTuple):
    """What the user asked for. Counts of readers are for each rank, and caps for all of them."""

    target: str
    pattern: Pattern | None
    block_bytes: int | None
    readers: int | None
    seconds: float | None
    max_requests: int
    max_bytes: int


class Schedule(msgspec.Struct, frozen=True):
    tests: list[ReadTest]
    gaps: list[str]


def schedule(request: Request, survey: Survey, cores: float, node_ranks: int) -> Schedule:
    is_bucket = survey.mount.kind == "object_store"
    series, gaps = _series(request, survey.contents, _RANGES if is_bucket else _BLOCKS)
    counts = _BUCKET_SWEEP if is_bucket else _SWEEP
    sweep = [count for count in counts if count * node_ranks <= counts[-1] or count <= 4]
    warm_readers = max(min(int(cores), _MAX_WARM_READERS), 1)
    tests = []
    for pattern, block_bytes in series:
        most = MAX_BUFFER_BYTES // (block_bytes or 1)
        for readers in [request.readers] if request.readers else [n for n in sweep if n <= most]:
            tests.append(ReadTest(pattern=pattern, block_bytes=block_bytes, readers=readers))
        if survey.mount.kind not in ("object_store", "memory"):
            readers = request.readers or min(warm_readers, most)
            tests.append(msgspec.structs.replace(tests[-1], readers=readers, warm=True))
    weights = [_WARM_WEIGHT if test.warm else 1 for test in tests]
    each_s = (request.seconds or min(_DEFAULT_S, _DEFAULT_TEST_S * sum(weights))) / sum(weights)
    timed = zip(tests, weights, strict=True)
    return Schedule([msgspec.structs.replace(t, seconds=each_s * w) for t, w in timed], gaps)


def _series(
    request: Request, contents: Contents, blocks: dict[Pattern, tuple[int, ...]]
) -> tuple[list[tuple[Pattern, int | None]], list[str]]:
    series: list[tuple[Pattern, int | None]] = []
    left_out, largest = [], contents.largest_bytes
    for pattern, usual in blocks.items():
        if request.pattern not in (None, pattern):
            continue
        if request.block_bytes and request.block_bytes > largest:
            raise UsageError(f"The largest file has {largest:,} bytes. Give a smaller --block.")
        sizes = [request.block_bytes] if request.block_bytes else [s for s in usual if s <= largest]
        if not sizes and (request.pattern or largest >= MIB):
            sizes = [1 << (largest.bit_length() - 1)]
        if not sizes:
            left_out.append(pattern)
        series += [(pattern, size) for size in sizes]
    has_small_files = contents.median_bytes <= SMALL_FILE_BYTES and contents.files > 1
    if request.pattern == "files" or (not request.pattern and (has_small_files or not series)):
        series.append(("files", request.block_bytes))
    gap = f"No file is large enough for a {' or '.join(left_out)} test."
    return series, [gap] if left_out else []


def allot(
    tests: list[ReadTest], contents: Contents, requests: int, size_bytes: int
) -> ReadTest | None:
    """Returns the first test with its part of what is left of the caps, or None if too little."""

    def read_bytes(test: ReadTest) -> float:
        whole = test.pattern == "files" or not test.block_bytes
        return min(contents.mean_bytes, SMALL_FILE_BYTES) if whole else test.block_bytes or 0

    def weight(test: ReadTest) -> int:
        return test.readers + 4  # a lone reader needs more reads than each of many

    test = tests[0]
    least_requests = _LEAST_REQUESTS * test.readers
    least_bytes = int(read_bytes(test) + 1) * test.readers
    if least_requests > requests or least_bytes > size_bytes:
        return None
    byte_share = weight(test) * read_bytes(test) / sum(weight(t) * read_bytes(t) for t in tests)
    return msgspec.structs.replace(
        test,
        max_requests=max(requests * weight(test) // sum(map(weight, tests)), least_requests),
        max_bytes=max(int(size_bytes * byte_share), least_bytes),
    )
