"""The workloads, how to start each, and the right diagnosis. The labels are model-labelled."""

import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from stoker.advisor.report.schema import Verdict
from stoker.advisor.report.stream import KafkaLimit

Level = Literal["mild", "severe", "far", "near"]

FOLDER = Path(__file__).parent
_TWO_RANKS = (
    "-m",
    "torch.distributed.run",
    "--standalone",
    "--local-addr=127.0.0.1",
    "--nproc-per-node=2",
)
# As in workloads/kafka_common.py, which imports torch.
TOPIC = "samples"
GROUP = "train"
_RECORD = bytes(range(256))


@dataclass(frozen=True)
class Case:
    """A workload, how it is started, and the diagnosis that is right for it."""

    workload: str
    # None where the fault does not decide it.
    verdict: Verdict | None
    # None for a healthy job, which must raise no finding at all.
    cause: str | None = None
    arguments: tuple[str, ...] = ()
    # Words before the interpreter, and options for `stoker run`.
    launcher: tuple[str, ...] = ()
    options: tuple[str, ...] = ()
    distributed: bool = False
    rank: int | None = None
    # The lines of a second fault end in "# second culprit".
    second_cause: str | None = None
    # Causes that are true of how this job is built, although they are not what it tests.
    also_true: tuple[str, ...] = ()
    may_crash: bool = False
    # How bad the fault is, or how near a healthy job comes to one.
    level: Level | None = None
    # Old and new text that bring the workload to that level. Only a copy has them.
    edits: tuple[tuple[str, str], ...] = ()

    @property
    def name(self) -> str:
        level = [self.level] if self.level else []
        return "-".join([self.workload, *self.arguments, *self.launcher[:1], *level])

    @property
    def causes(self) -> list[str]:
        return [cause for cause in (self.cause, self.second_cause) if cause]

    @property
    def command(self) -> list[str]:
        """The command that starts the workload, when run in FOLDER."""
        return [*self.launcher, *self.python_command("-m", f"workloads.{self.workload}")]

    def python_command(self, *script: str) -> list[str]:
        ranks = _TWO_RANKS if self.distributed else ()
        return [sys.executable, *ranks, *script, *self.arguments]

    @property
    def culprit_lines(self) -> list[int]:
        lines = (FOLDER / "workloads" / f"{self.workload}.py").read_text().splitlines()
        return [number for number, line in enumerate(lines, 1) if line.endswith("# culprit")]


ONE_CORE = ("taskset", "--cpu-list", "0")
TWO_CORES = ("taskset", "--cpu-list", "0,1")
_CATCH_HANG = ("--hang-after", "2")
_SLEEPS_ALONE = ("storage_latency", "too_few_workers")

CASES = (
    Case("healthy", "compute"),
    Case("healthy_in_memory", "compute"),
    Case("healthy_without_loader", "compute"),
    Case("healthy_with_slow_validation", "compute"),
    Case("healthy_ranks", "compute", distributed=True),
    Case("no_workers", "input", "too_few_workers"),
    Case("slow_transform", "input", "slow_transform"),
    Case("slow_transform", "input", "slow_transform", ("spawn",)),
    Case("slow_transform", "input", "slow_transform", ("forkserver",)),
    Case("slow_collate", "input", "slow_collate"),
    Case("slow_batch_code", "input", "slow_batch_code"),
    Case("remote_storage", "input", "storage_latency"),
    Case("restarting_workers", "input", "worker_startup"),
    Case("tiny_samples", "input", "worker_overhead"),
    Case("busy_workers", "input", "cpu_limit", ("2",), ONE_CORE, also_true=("too_many_workers",)),
    Case("busy_workers", "input", "too_many_workers", ("8",), TWO_CORES),
    Case("worker_thread_pools", "input", "thread_oversubscription", launcher=TWO_CORES),
    Case("checkpoints", "host", "checkpoint"),
    Case("chatty_logging", "host", "logging"),
    Case("reading_values", "host", "sync_point"),
    Case("garbage", "host", "garbage_collection"),
    Case("anomaly_detection", None, "debug_mode"),
    Case("slow_rank", "input", "straggler", distributed=True, rank=1, also_true=_SLEEPS_ALONE),
    Case("heavy_collectives", "communication", "collective", distributed=True),
    Case("unsharded_stream", "input", "duplicated_samples", also_true=("storage_latency",)),
    Case("inherited_lock", "hang", "deadlock", options=_CATCH_HANG),
    Case(
        "uneven_ranks",
        "hang",
        "deadlock",
        options=_CATCH_HANG,
        distributed=True,
        rank=0,
        also_true=("collective",),  # its model is so small that all-reduce is much of the step
    ),
    Case("leaking_workers", "compute", "memory_growth"),
    Case("python_index", None, "memory_growth"),
    Case("kept_large_batches", None, "shared_memory", may_crash=True),
    Case("kept_batches", None, "file_descriptors", ("130",)),
    Case("kept_batches", None, "file_descriptors", ("400",), may_crash=True),
)


DALI_CASES = (
    Case("dali_healthy", "compute"),
    Case("dali_serial_source", "input", "too_few_workers"),
    Case("dali_remote_source", "input", "storage_latency", ("fork",)),
    Case("dali_remote_source", "input", "storage_latency", ("spawn",)),
    Case("dali_few_threads", "input", "too_few_workers", ("1",)),
    Case("dali_few_threads", "input", "cpu_limit", ("2",), ONE_CORE),
    Case("dali_uneven_batches", "input", "too_little_prefetch"),
)


TF_CASES = (
    Case("tf_healthy", "compute"),
    Case("tf_healthy", "compute", arguments=("fit",)),
    Case("tf_serial_map", "input", "too_few_workers"),
    Case("tf_serial_map", "input", "too_few_workers", ("fit",)),
    Case("tf_busy_map", "input", "slow_transform", launcher=TWO_CORES),
    Case("tf_python_map", "input", "slow_transform"),
    Case("tf_serial_interleave", "input", "storage_latency", ("fit",)),
    Case("tf_no_prefetch", "input", "no_prefetch"),
    Case("tf_early_cache", "input", "misplaced_cache"),
    Case("tf_late_cache", None, "misplaced_cache", ("fit",)),
)


_OPPOSITE: dict[Level, Level] = {"mild": "severe", "severe": "mild", "far": "near", "near": "far"}

_TWO_FAULTS = (
    Case("no_workers_and_checkpoints", None, "too_few_workers", second_cause="checkpoint"),
    Case("restarts_and_logging", None, "worker_startup", second_cause="logging"),
)
# By case: its other level, and the edits that lead there. As written, it is at the opposite one.
_OTHER_LEVEL: dict[str, tuple[Level, dict[str, str]]] = {
    "healthy": ("near", {"Model(100), steps=35": "Model(16), steps=100"}),
    "healthy_in_memory": ("near", {"Model(20), steps=80": "Model(7), steps=200"}),
    "healthy_without_loader": ("near", {"Model(20), steps=80": "Model(8), steps=128"}),
    "healthy_with_slow_validation": ("near", {"Remote(48)": "Remote(96)", "steps=70": "steps=45"}),
    "healthy_ranks": ("near", {"Model(100)": "Model(50)"}),
    "no_workers": ("severe", {"python_turns(1)": "python_turns(4)", "steps=60": "steps=40"}),
    "slow_transform": ("mild", {"Model(2), steps=110": "Model(10), steps=80"}),
    "slow_collate": ("mild", {"Model(2)": "Model(12)"}),
    "slow_batch_code": ("mild", {"Model(4), steps=500": "Model(10), steps=110"}),
    "remote_storage": ("mild", {"Model(4)": "Model(22)"}),
    "restarting_workers": ("mild", {"Rows(48)": "Rows(240)", "steps=60": "steps=130"}),
    "tiny_samples": (
        "mild",
        {"FEATURES, Rows": "Model, Rows", "nn.Linear(FEATURES, 10)": "Model(1)"},
    ),
    "busy_workers-2-taskset": ("mild", {"15_000": "7000", "Model(2)": "Model(6)"}),
    "busy_workers-8-taskset": ("severe", {"int(sys.argv[1])": "2 * int(sys.argv[1])"}),
    "worker_thread_pools-taskset": ("mild", {"2 * len(": "len("}),
    "checkpoints": ("mild", {"range(2000)": "range(500)"}),
    "chatty_logging": ("severe", {"600": "2400", "after_step=": "steps=50, after_step="}),
    "reading_values": ("severe", {"6000": "24_000", "after_step=": "steps=50, after_step="}),
    "garbage": ("mild", {"% 5": "% 15", "steps=60": "steps=100"}),
    "anomaly_detection": ("mild", {"(True)": "(True, check_nan=False)"}),
    "slow_rank": ("mild", {"0.004": "0.001", "steps=40": "steps=70"}),
    "heavy_collectives": ("mild", {"Model(4)": "Model(20)", "steps=50": "steps=40"}),
    "unsharded_stream": ("severe", {"num_workers=2": "num_workers=4", "steps=40": "steps=80"}),
    "inherited_lock": (
        "mild",
        {"with lock:  #": "with lock if index > 300 else threading.Lock():  #"},
    ),
    "uneven_ranks": ("mild", {"40 *": "8 *"}),
    "leaking_workers": ("mild", {"100_000": "50_000"}),
    "python_index": ("mild", {"1_000_000": "600_000"}),
    "kept_large_batches": ("mild", {"50_000": "25_000"}),
    "no_workers_and_checkpoints": (
        "severe",
        {"(0.8)": "(2)", "% 5": "% 2", "steps=60": "steps=45"},
    ),
    "restarts_and_logging": ("severe", {"700": "2000", "Rows(96)": "Rows(40)", "=60": "=40"}),
}
# These come at one level, or their arguments set it.
_LEVEL: dict[str, Level] = {
    "slow_transform-spawn": "severe",
    "slow_transform-forkserver": "severe",
    "kept_batches-130": "mild",
    "kept_batches-400": "severe",
}


def _at_each_level(case: Case) -> Iterator[Case]:
    """Yields the case at both of its levels, or at its only one."""
    if case.name in _OTHER_LEVEL:
        level, edits = _OTHER_LEVEL[case.name]
        yield replace(case, level=_OPPOSITE[level])
        yield replace(case, level=level, edits=tuple(edits.items()))
    else:
        yield replace(case, level=_LEVEL.get(case.name))


# The diagnosis suite's tuning split.
TUNING = (
    *(each for case in (*CASES, *_TWO_FAULTS) for each in _at_each_level(case)),
    *DALI_CASES,
    *TF_CASES,
    Case("lib_own_threads", "input", "storage_latency"),
    Case("lib_grain_processes", "input", "slow_transform"),
    Case("lib_spdl", "input", "storage_latency"),
)
QUICK = {
    "healthy-far",
    "healthy_in_memory-far",
    "no_workers-severe",
    "slow_collate-severe",
    "remote_storage-severe",
    "restarting_workers-severe",
    "checkpoints-severe",
    "slow_rank-severe",
}


def _two_levels(case: Case, *edits: tuple[str, str]) -> tuple[Case, Case]:
    """Returns the case as it is written, and as the edits make it worse."""
    if case.cause:
        return replace(case, level="mild"), replace(case, level="severe", edits=edits)
    return replace(case, level="far"), replace(case, level="near", edits=edits)


_DECODES_ALONE = ("slow_transform", "too_few_workers", "cpu_limit")

# Ray listens on every interface, and may ask who hosts it: it gets a network of its own.
_LOOPBACK_ONLY = ("unshare", "-Urn", "sh", "-c", 'ip link set lo up && exec "$@"', "-")
_LATER_ANSWERS = ("0.006", "0.015")
_LIBRARY_CASES = (
    *_two_levels(Case("lib_nodes", "input", "storage_latency"), _LATER_ANSWERS),
    *_two_levels(Case("lib_grain", "input", "storage_latency"), _LATER_ANSWERS),
    *_two_levels(Case("lib_spdl_photos", "input", "slow_transform"), ("side=700", "side=1100")),
    *_two_levels(Case("lib_monai", "input", "slow_transform"), ("90_000", "250_000")),
    *_two_levels(
        Case("lib_ray", "input", "slow_transform", launcher=_LOOPBACK_ONLY), ("90_000", "250_000")
    ),
)

# No rule was tuned on these. Neither they nor Stoker may be adjusted to make one pass. Each label
# follows from how its job is built, and was checked by the job's own clock, unwatched.
HELD_OUT = (
    *_LIBRARY_CASES,
    *_two_levels(Case("healthy_photos", "compute"), ("side=32", "side=200")),
    *_two_levels(Case("healthy_token_windows", "compute"), ("depth=10", "depth=3")),
    *_two_levels(
        Case("photos_without_workers", "input", "too_few_workers"), ("side=200", "side=500")
    ),
    *_two_levels(Case("lightning_spectrograms", "input", "too_few_workers"), ("60_000", "300_000")),
    *_two_levels(Case("median_filter", "input", "slow_transform"), ("side=44", "side=66")),
    *_two_levels(Case("whole_shard_parsed", "input", "slow_transform"), ("count=120", "count=280")),
    *_two_levels(Case("nested_datasets", "input", "slow_transform"), ("5000", "11_000")),
    *_two_levels(
        Case("hdf5_chunks", "input", "slow_transform", also_true=("oversized_chunks",)),
        ("(2000,", "(4400,"),
    ),
    *_two_levels(Case("tokenising_collate", "input", "slow_collate"), ("words=600", "words=1400")),
    *_two_levels(Case("http_store", "input", "storage_latency"), ("0.003", "0.01")),
    *_two_levels(Case("balancing_sampler", "input", "slow_sampler"), ("15_000", "80_000")),
    *_two_levels(
        Case("accumulation_bursts", "input", "too_little_prefetch"), ("batches, 4", "batches, 16")
    ),
    *_two_levels(Case("python_metric", "host", "host_code"), ("maxlen=330", "maxlen=800")),
    *_two_levels(
        Case(
            "rank_with_large_photos",
            "input",
            "straggler",
            distributed=True,
            rank=0,
            also_true=_DECODES_ALONE,
        ),
        ("260", "560"),
    ),
    # Where two faults cost about the same, either verdict is right.
    *_two_levels(
        Case("store_and_snapshots", None, "storage_latency", second_cause="checkpoint"),
        ("0.001", "0.004"),
        ("step % 2 == 0", "step"),
    ),
    *_two_levels(
        Case("padding_and_collections", None, "slow_collate", second_cause="garbage_collection"),
        ("words=40", "words=100"),
        ("step % 20", "step % 8"),
    ),
    *_two_levels(
        Case("repeated_stream_and_log", "host", "logging", second_cause="duplicated_samples"),
        ("[:300]", "[:1500]"),
        ("num_workers=2", "num_workers=4"),
    ),
)


@dataclass(frozen=True)
class KafkaCase:
    """A workload that reads Kafka, the topic that it needs, and the right diagnosis."""

    # What `stoker run` should say, and then `stoker stream --job`.
    job: Case
    limit: KafkaLimit
    cause: str | None
    records_per_partition: int = 3000
    records_per_batch: int = 500
    produced_per_s: int = 0
    round_trip_ms: int = 0
    partitions: int = 2

    @contextmanager
    def brokers(self) -> Iterator[str]:
        """Starts mock brokers with the topic, and yields the workload's KAFKA_SERVERS."""
        from stoker.evals.workloads.kafka_cluster import MockCluster  # Kafka is an extra

        with closing(MockCluster()) as cluster:
            counts = [self.records_per_partition] * self.partitions
            cluster.fill(TOPIC, counts, _RECORD, self.records_per_batch)
            cluster.control("broker_set_rtt", 1, self.round_trip_ms)
            producing = cluster.producing(TOPIC, self.partitions, self.produced_per_s, _RECORD)
            with producing if self.produced_per_s else nullcontext():
                yield cluster.servers


KAFKA_CASES = (
    KafkaCase(Case("kafka_healthy", "compute"), "not_kafka", None),
    KafkaCase(
        Case("kafka_slow_producers", "input", "kafka_wait"),
        "producers",
        "slow_producers",
        records_per_partition=0,
        produced_per_s=150,
    ),
    KafkaCase(
        Case("kafka_few_partitions", "input", "too_few_partitions"),
        "partitions",
        "too_few_partitions",
    ),
    KafkaCase(
        Case("kafka_small_fetches", "input", "kafka_wait"),
        "fetch_settings",
        "fetch_settings",
        records_per_batch=32,
    ),
    KafkaCase(
        Case("kafka_commit_each_record", "input", "synchronous_commit"),
        "commits",
        "synchronous_commit",
        round_trip_ms=3,
    ),
    KafkaCase(
        Case("kafka_slow_deserialization", "input", "slow_deserialization"),
        "deserialization",
        "slow_deserialization",
    ),
    KafkaCase(Case("kafka_long_pause", "host"), "not_kafka", "rebalance_risk"),
)
