"""Capabilities that measure where a job's data comes from: storage, data sets and streams."""

from typing import Annotated, Literal

from msgspec import Meta

from stoker.advisor.capabilities.base import (
    HANDLERS,
    Arguments,
    Capability,
    Seconds,
    flag,
    full_path,
    shown_as,
)
from stoker.advisor.capabilities.catalog.jobs import GpuPrice
from stoker.advisor.units import amount, parse_bytes

# As typed: 4096, 4k, 1MiB or 146.6MB.
Size = str | float
Number = Annotated[int, Meta(gt=0, le=10**7)]
Milliseconds = Annotated[float, Meta(ge=1e-6, le=1e8)]
Price = Annotated[float, Meta(ge=0, le=1e9)] | None
Rate = Annotated[Size | None, shown_as("BYTES")]
Job = Annotated[
    str | None,
    Meta(description="a measured run: its ID, 'last', or a report file"),
    shown_as("RUN"),
]


def _check_sizes(arguments: Arguments, *names: str) -> None:
    for name in names:
        if (typed := getattr(arguments, name)) is not None:
            try:
                parse_bytes(typed)
            except ValueError as error:
                raise ValueError(f"{flag(name)}: {error}") from error


class StorageArguments(Arguments, frozen=True):
    path: Annotated[
        str,
        Meta(
            min_length=1,
            description="a folder, file or quoted pattern of data, or an s3:// or gs:// URL",
        ),
        shown_as("PATH_OR_URL"),
    ]
    pattern: Annotated[
        Literal["sequential", "random", "files"] | None,
        Meta(description="how to read (default: every way that suits the data)"),
    ] = None
    block: Annotated[
        Size | None, Meta(description="the size of a read, such as 4k or 1MiB"), shown_as("BYTES")
    ] = None
    concurrency: Annotated[
        Annotated[int, Meta(gt=0, le=512)] | None,
        Meta(description="readers on each rank (default: a sweep)"),
    ] = None
    seconds: Annotated[
        Annotated[float, Meta(gt=0, le=3600)] | None,
        Meta(description="reading time, shared by all the tests (default: at most 16)"),
        shown_as("S"),
    ] = None
    job: Job = None
    max_requests: Annotated[Number, Meta(description="the most requests sent to a bucket")] = 4000
    max_bytes: Annotated[Size, Meta(description="the most bytes read from a bucket")] = "2GB"

    def __post_init__(self) -> None:
        _check_sizes(self, "block", "max_bytes")


class SizeArguments(Arguments, frozen=True):
    gpus: Annotated[Number | None, Meta(description="GPUs in the target cluster")] = None
    sample_bytes: Annotated[
        Size | None, Meta(description="a stored sample's size, such as 114660 or 146.6MB")
    ] = None
    batch: Annotated[Number | None, Meta(description="samples a step, for one GPU")] = None
    step_ms: Annotated[
        Milliseconds | None, Meta(description="a step's time when it does not wait for input")
    ] = None
    job: Job = None
    access: Annotated[
        Literal["files", "shards", "random"] | None,
        Meta(
            description="files (one for each sample; the default), shards (streamed), "
            "or random (reads within large files)"
        ),
    ] = None
    dataset_bytes: Annotated[Size | None, Meta(description="the data's size, such as 20TB")] = None
    samples: Annotated[
        Annotated[int, Meta(gt=0, le=10**15)] | None,
        Meta(description="the number of samples, instead of the data's size"),
    ] = None
    sample_cpu_ms: Annotated[
        Milliseconds | None, Meta(description="CPU time to decode and transform one sample")
    ] = None
    gpus_per_node: Annotated[Number, Meta(description="GPUs in a node")] = 8
    workers: Annotated[Number | None, Meta(description="loader workers for each GPU")] = None
    cache_bytes: Annotated[Size | None, Meta(description="one node's cache, such as 7.68TB")] = None
    supply: Annotated[
        Size | None,
        Meta(description="bytes a second that shared storage gives, such as 10GB"),
        shown_as("BYTES"),
    ] = None
    utilization: Annotated[
        Annotated[float, Meta(gt=0, le=1)] | None,
        Meta(description="the share of the time that the GPUs must compute, such as 0.9"),
        shown_as("SHARE"),
    ] = None
    epochs: Annotated[Number | None, Meta(description="epochs to train, for costs")] = None
    gpu_price: GpuPrice = None
    nvme_price: Annotated[Price, Meta(description="to buy a TB of local NVMe")] = None
    object_price: Annotated[Price, Meta(description="of a TB-month of object storage")] = None
    request_price: Annotated[Price, Meta(description="of 1,000 reads of object storage")] = None
    filesystem_price: Annotated[
        Price, Meta(description="of a TB-month of a parallel file system")
    ] = None
    object_supply: Annotated[Rate, Meta(description="object storage's own --supply")] = None
    filesystem_supply: Annotated[Rate, Meta(description="the file system's own --supply")] = None
    checkpoint_bytes: Annotated[Size | None, Meta(description="one whole checkpoint's size")] = None
    checkpoint_every: Annotated[
        Seconds | None, Meta(description="seconds of training between checkpoints")
    ] = None

    def __post_init__(self) -> None:
        _check_sizes(self, "sample_bytes", "dataset_bytes", "cache_bytes", "checkpoint_bytes")
        _check_sizes(self, "supply", "object_supply", "filesystem_supply")
        if (self.checkpoint_bytes is None) != (self.checkpoint_every is None):
            raise ValueError("give --checkpoint-bytes and --checkpoint-every together")
        if self.samples and self.dataset_bytes:
            raise ValueError("give --samples or --dataset-bytes, but not both")


def _describe_storage(arguments: StorageArguments) -> str:
    if "://" in arguments.path:
        cost = (
            f"It sends at most {arguments.max_requests:,} requests and reads at most "
            f"{amount(parse_bytes(arguments.max_bytes))}, which may cost money."
        )
    else:
        cost = "Others who use this storage may be slowed meanwhile."
    length = f"about {arguments.seconds:g} s" if arguments.seconds else "up to 30 s"
    readers = arguments.concurrency or "up to 64"
    return (
        f"Read {arguments.path} for {length}, with {readers} readers. Nothing is written.\n{cost}"
    )


STORAGE = Capability(
    name="storage",
    summary="Test how fast a data set's storage reads, and set that against a job's needs.",
    arguments=StorageArguments,
    handler=f"{HANDLERS}.storage:measure",
    tool="test_storage",
    approval=_describe_storage,
    takes_pattern=True,
)
SIZE = Capability(
    name="size",
    summary="Size storage, cache, shards and loader CPUs for a cluster, and price the options.",
    arguments=SizeArguments,
    handler=f"{HANDLERS}.storage:size",
    tool="size_cluster",
)


class DatasetArguments(Arguments, frozen=True):
    path: Annotated[
        str,
        Meta(
            min_length=1,
            description="a folder, a file, a Delta table, a quoted pattern, "
            "or an s3:// or gs:// URL",
        ),
        shown_as("PATH_OR_URL"),
    ]
    race: Annotated[
        Literal["formats", "decoders"] | None,
        Meta(
            description="'formats' writes a sample in five formats, and times reading each; "
            "'decoders' times Pillow, OpenCV, torchvision and DALI on its images"
        ),
    ] = None
    ranks: Annotated[
        Annotated[int, Meta(gt=0, le=1_000_000)] | None,
        Meta(description="training processes, on all nodes (default: 1)"),
    ] = None
    workers: Annotated[
        Annotated[int, Meta(ge=0, le=1024)] | None,
        Meta(description="DataLoader workers of each rank (default: 4; decoders race with 1)"),
    ] = None
    image_size: Annotated[
        Annotated[int, Meta(gt=0, le=100_000)] | None,
        Meta(
            description="the side, in pixels, of the images that the model takes "
            "(decoders race at 224 without it)"
        ),
    ] = None
    scratch: Annotated[
        str | None,
        Meta(description="where a race writes, for a while (default: the temporary folder)"),
        shown_as("DIR"),
    ] = None
    convert_to: Annotated[
        Literal["webdataset", "tfrecord", "parquet", "lmdb", "hdf5"] | None,
        Meta(description="give the scripts that convert the data to this format, without a race"),
    ] = None
    write_to: Annotated[
        str | None,
        Meta(description="a folder for the conversion script and reader"),
        shown_as("DIR"),
    ] = None


def _describe_dataset(arguments: DatasetArguments) -> str:
    lines = [f"List {arguments.path}, and read a sample of its files."]
    if "://" in arguments.path:
        limits = "3,000 requests and 500 MB"
        if arguments.race == "formats":
            limits = "6,000 requests and 1 GB"
        lines.append(f"That costs up to {limits}.")
    if arguments.race == "decoders":
        lines.append("Decode some of its images for half a minute or so, also on a GPU with DALI.")
    elif arguments.race:
        scratch = arguments.scratch or "the temporary folder"
        lines.append(
            f"Write about 700 MB at most in {scratch}, read it and the sample "
            "at full speed for a minute or so, and remove it."
        )
    if arguments.write_to:
        lines.append(f"Write three Python files to {full_path(arguments.write_to)}.")
    return "\n".join(lines)


DATASET = Capability(
    name="dataset",
    summary="Find what in a data set or Delta table slows training; race formats or decoders.",
    arguments=DatasetArguments,
    handler=f"{HANDLERS}.datasets:inspect",
    tool="inspect_dataset",
    approval=_describe_dataset,
    takes_pattern=True,
)


class StreamArguments(Arguments, frozen=True):
    url: Annotated[
        str,
        Meta(
            min_length=1,
            description="kafka://HOST:PORT/TOPIC, or grpc://HOST:PORT[/DATASET_ID] for a tf.data "
            "service",
        ),
    ]
    group: Annotated[
        str | None,
        Meta(description="a Kafka consumer group, whose lag is read; it is not joined"),
        shown_as("NAME"),
    ] = None
    seconds: Annotated[
        float, Meta(gt=0, le=3600, description="how long to measure"), shown_as("S")
    ] = 10
    properties: Annotated[
        str | None,
        Meta(description="a Kafka client properties file, for SASL and TLS"),
        shown_as("FILE"),
    ] = None
    job: Job = None

    def __post_init__(self) -> None:
        # Before an approval, a transcript or a report can repeat it.
        if "@" in self.url:
            raise ValueError(
                "credentials do not go in the URL. For Kafka, put them in a client properties "
                "file, and give it with --properties FILE"
            )


def _describe_stream(arguments: StreamArguments) -> str:
    reading = f"Read from {arguments.url} at full speed for up to {arguments.seconds:g} s"
    if not arguments.url.lower().startswith("kafka:"):
        return f"{reading}. That loads the service's workers, and can slow the jobs that use them."
    if arguments.properties:
        reading += f", with the credentials in {arguments.properties}"
    group = f" The offsets of group {arguments.group} are only read." if arguments.group else ""
    return f"{reading}. That loads the brokers. No group is joined, and nothing is written.{group}"


STREAM = Capability(
    name="stream",
    summary="Measure a Kafka topic or a tf.data service, and set that against a job's needs.",
    arguments=StreamArguments,
    handler=f"{HANDLERS}.streams:measure",
    tool="measure_stream",
    approval=_describe_stream,
)

CAPABILITIES = (STORAGE, SIZE, DATASET, STREAM)
