"""Rules on how samples are stored within a file: chunks, compression, images and videos."""

from collections.abc import Iterator

from stoker.advisor.datasets.file_rules import Training
from stoker.advisor.judging.causes import Cause
from stoker.advisor.judging.fixes import Need
from stoker.advisor.judging.judge import Diagnosis
from stoker.advisor.report.schema import Finding, PlanItem
from stoker.advisor.units import amount, counted, duration
from stoker.tools.evidence.dataset import DatasetEvidence

# Pairs of bytes read and factor; passing both of any pair is too much. Parquet is mostly streamed,
# where a row group of a hundred images is sound, and HDF5 is mostly read by index.
_LIMITS = {"row group": ((4e6, 200), (64e6, 4)), "chunk": ((2**20, 8), (16e6, 2))}
_WANTED_GROUP_BYTES = 2e6
# A row group is tiny below both of these, which counts where each file has many.
_TINY_GROUP_BYTES, _TINY_GROUP_ROWS, _MANY_GROUPS = 256e3, 1000, 16

_SLOW_CODECS = ("gzip", "zlib", "brotli", "szip")
_SLOWEST_CODECS = ("bzip2", "xz")
_WORTHWHILE_RATIO = 2
_SLOW_BYTES_PER_S = 100e6
_NO_SAVING_RATIO = 1.2
_FAST_CODECS = {"parquet": "zstd, lz4 or snappy", "hdf5": "lzf", "jsonl": "zstd"}

# ImageNet at 224 is about 3, and COCO about 5: random crops need some margin.
_WASTEFUL_FACTOR = 6
# Few models take more, so a larger image is suspect even when the training size is unknown.
_LARGEST_USUAL_SIDE = 1100
_EXAMPLE_SIZE = 224
_CROP_MARGIN = 1.5

# Two clips of a usual length are thrown away before the wanted frame.
_WASTEFUL_FRAMES_PER_SEEK = 32


def oversized_chunks(evidence: DatasetEvidence, training: Training) -> Iterator[Diagnosis]:
    """Finds row groups or chunks that are too large to read one sample from."""
    # A table is scanned, never read by index.
    chunking = None if evidence.layout.delta else evidence.layout.chunking
    if not chunking or not any(
        chunking.read_bytes > most_bytes and chunking.read_factor >= factor
        for most_bytes, factor in _LIMITS[chunking.unit]
    ):
        return
    summary = (
        f"One shuffled sample {'can cost' if chunking.read_in_part else 'costs'} "
        f"{chunking.read_factor:,.0f}x its own bytes: {amount(chunking.read_bytes)} "
        f"in whole {chunking.unit}s, for {amount(chunking.sample_bytes)}."
    )
    if chunking.unit == "row group":
        rows = max(int(_WANTED_GROUP_BYTES / chunking.sample_bytes), 1)
        facts = ["A reader that streams does not pay this, but mixes only within its buffer."]
        remedy = PlanItem(
            action=f"To read rows by index, rewrite with row_group_size={rows} or less.",
            risk="Smaller row groups compress less well, and enlarge the footer.",
            guides=["parquet-row-groups"],
            needs=[Need.FORMAT],
        )
        stream = "Stream whole row groups in shuffled order, through a shuffle buffer."
        others = [PlanItem(action=stream, guides=["parquet-row-groups"])]
    else:
        facts, others = [f"That holds if each row of {chunking.name} is a sample."], []
        if chunking.read_in_part:
            facts.append(
                "h5py's defaults avoid this, as it reads only part of an uncompressed chunk that "
                "is larger than its cache. Compression, or a larger rdcc_nbytes, brings it on."
            )
        remedy = PlanItem(
            action=f"Rewrite {chunking.name} with one whole sample in each chunk, "
            "chunks=(1, *shape[1:]), or with no chunks if it needs no compression.",
            guides=["hdf5-chunks"],
            needs=[Need.FORMAT],
        )
    finding = Finding(cause=Cause.OVERSIZED_CHUNKS, summary=summary, evidence=facts)
    yield Diagnosis(finding, [remedy, *others])


def undersized_chunks(evidence: DatasetEvidence, training: Training) -> Iterator[Diagnosis]:
    """Finds row groups that are too small to be worth a read."""
    layout = evidence.layout
    group, groups = layout.chunking, layout.pieces or 0
    if not group or group.read_bytes >= _TINY_GROUP_BYTES or group.read_factor >= _TINY_GROUP_ROWS:
        return
    if groups < _MANY_GROUPS * max(layout.listed_files or 1, training.readers / 2):
        return
    # Every reader must still get a few.
    merged = min(_WANTED_GROUP_BYTES / group.read_bytes, groups / training.readers / 4)
    summary = (
        f"{groups:,} row groups of {counted(round(group.read_factor), 'row')} "
        f"({amount(group.read_bytes)}): each costs a read and a footer entry for every column."
    )
    action = f"Rewrite with row_group_size={merged * group.read_factor:.0f}."
    remedy = PlanItem(action=action, guides=["parquet-row-groups"], needs=[Need.FORMAT])
    yield Diagnosis(Finding(cause=Cause.UNDERSIZED_CHUNKS, summary=summary), [remedy])


def costly_compression(evidence: DatasetEvidence, training: Training) -> Iterator[Diagnosis]:
    """Finds a slow codec that is paid for in every epoch, and saves too little."""
    packing = evidence.layout.compression
    if not packing or packing.codec not in (*_SLOW_CODECS, *_SLOWEST_CODECS):
        return
    ratio, speed = packing.ratio, packing.decoded_bytes_per_s
    saves_little = ratio is not None and ratio < _WORTHWHILE_RATIO
    is_slow = packing.codec in _SLOWEST_CODECS or (speed is not None and speed < _SLOW_BYTES_PER_S)
    if not (saves_little or is_slow):
        return
    saving = f", to save {max(1 - 1 / ratio, 0):.0%} of the bytes" if ratio else ""
    action = "Store the data uncompressed"
    fast = _FAST_CODECS.get(evidence.layout.format)
    if fast and (ratio is None or ratio >= _NO_SAVING_RATIO):
        action += f", or with {fast}"
    finding = Finding(
        cause=Cause.COSTLY_COMPRESSION,
        summary=f"Every epoch undoes {packing.codec} compression{saving}.",
        evidence=[f"One core decodes {amount(speed)} a second."] if speed else [],
    )
    remedy = PlanItem(
        action=f"{action}.",
        risk=f"Uncompressed, there are {ratio:.1f}x the bytes to store and to read."
        if ratio and ratio >= _NO_SAVING_RATIO
        else None,
        guides=["data-formats"],
        needs=[Need.FORMAT],
    )
    yield Diagnosis(finding, [remedy])


def oversized_images(evidence: DatasetEvidence, training: Training) -> Iterator[Diagnosis]:
    """Finds images far larger than the model takes, which are decoded only to be shrunk."""
    images = evidence.layout.images
    if not images:
        return
    side, wanted = min(images.width, images.height), training.image_size or _EXAMPLE_SIZE
    factor = (side / wanted) ** 2
    if factor < _WASTEFUL_FACTOR or (not training.image_size and side <= _LARGEST_USUAL_SIDE):
        return
    facts = (
        [f"One takes {duration(images.decode_ms / 1000)} to decode."] if images.decode_ms else []
    )
    target = f"of about {round(wanted * _CROP_MARGIN)} pixels"
    if not training.image_size:
        facts.append(f"{wanted} is only an example: give yours with --image-size.")
        target = f"of about {_CROP_MARGIN:g} times the training size"
    action = f"Resize the images once, to a shorter side {target}."
    draft = PlanItem(
        action="Until the images are smaller, call Pillow's Image.draft(), which decodes a JPEG at "
        "down to 1/8 scale.",
        guides=["image-size"],
    )
    finding = Finding(
        cause=Cause.OVERSIZED_IMAGES,
        summary=f"The median image is {images.width}x{images.height}: {factor:.0f}x the pixels "
        f"that training at {wanted} {'needs' if training.image_size else 'would need'}.",
        evidence=facts,
    )
    remedy = PlanItem(
        action=action,
        risk="Pixels change, and small crops lose detail: check accuracy.",
        guides=["image-size"],
        needs=[Need.FORMAT],
    )
    yield Diagnosis(finding, [remedy, *([draft] if images.codec == "jpeg" else [])])


def sparse_keyframes(evidence: DatasetEvidence, training: Training) -> Iterator[Diagnosis]:
    """Finds videos whose keyframes are far apart: a clip is decoded from the one before it."""
    videos = evidence.layout.videos
    if not videos or videos.frames_per_seek <= _WASTEFUL_FRAMES_PER_SEEK:
        return
    finding = Finding(
        cause=Cause.SPARSE_KEYFRAMES,
        summary=f"Keyframes are {videos.keyframe_spacing_frames:,.0f} frames apart, so "
        f"reaching a random frame decodes {videos.frames_per_seek:,.0f} on average.",
        evidence=["A job that decodes whole videos from their start does not pay this."],
    )
    remedy = PlanItem(
        action="Encode the videos again with a keyframe every 16 to 32 frames "
        "(ffmpeg -g 16), or take several clips from each seek.",
        risk="The files grow, and encoding again loses some quality.",
        guides=["video-decoding"],
        needs=[Need.FORMAT],
    )
    yield Diagnosis(finding, [remedy])
