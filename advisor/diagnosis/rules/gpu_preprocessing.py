"""Whether moving a DataLoader's work on images to the GPU, with DALI, would pay."""

import math
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace

import msgspec

from stoker.advisor.diagnosis.libraries import dataloader
from stoker.advisor.diagnosis.pipeline import Pipeline, WaitSplit
from stoker.advisor.diagnosis.profile import JobProfile
from stoker.advisor.diagnosis.stacks import Tally, after_users_code, passes_through
from stoker.advisor.diagnosis.step_model import step_with_workers_s
from stoker.advisor.judging.causes import Cause
from stoker.advisor.judging.fixes import Need
from stoker.advisor.judging.judge import NOTABLE_SHARE, Diagnosis
from stoker.advisor.report.schema import Location, NotAdvised, PlanItem, Report
from stoker.advisor.units import counted, duration, size
from stoker.tools.evidence.job import VERDICT_SHARE
from stoker.tools.evidence.stacks import Stack, users_frame

_DECODERS = re.compile(
    r"/PIL/(ImageFile|\w+ImagePlugin)\.py|/PIL/Image\.py:open$|/torchvision/io/image\.py"
    r"|/turbojpeg\.py|/simplejpeg/"
)
_DECODING_CALLS = re.compile(r"\b(imread|imdecode|decode_(jpeg|png|image)|Image\.open)\(")
_AUGMENTERS = re.compile(
    r"/(PIL|albumentations|albucore|imgaug|kornia|skimage)/|/(torchvision/transforms|timm/data)/"
)
_AUGMENTING_CALLS = re.compile(r"\bcv2?\.[a-zA-Z]\w+\(")

# Pillow tries each format's `_accept` on every file, and reads a JPEG's EXIF data with TIFF's code.
_PLUGIN = re.compile(r"/PIL/(\w+)ImagePlugin\.py:(_open|load_\w+|_load_libtiff|jpeg_factory)$")
_NAMED_FORMAT = re.compile(r"\.(jpe?g|png|webp|bmp|tiff?)[\"']|\bdecode_(jpeg|png)\(", re.I)
_FORMAT_NAMES = {"JPG": "JPEG", "MPO": "JPEG", "JPEG2K": "JPEG 2000", "TIF": "TIFF"}
_SIZE = re.compile(
    r"(resize|resizedcrop|crop)\((?:[\w.]+, *(?=[(\[]))?(?:d?size=)?"
    r"(?:[(\[](\d+), *(\d+)[)\]]|(\d+)(?=\)|, *[a-z]))",
    re.I,
)
_FOLDER = re.compile(r"ImageFolder\((?:root=)?[\"']([^\"'{}\\]+)[\"'] *[,)]")

_GPU_FORMATS = ("JPEG", "JPEG 2000")
_LEAST_IMAGE_SHARE = 0.5
_STORAGE_BOUND_SHARE = 0.5
_MOST_GPU_BUSY_SHARE = 0.8
_LEAST_FREE_BYTES = 2e9
# Assumed, not measured: what the work on images then costs, against its CPU time now.
_CPU_LEFT_SHARE = 0.25
_GPU_COST_SHARE = 0.05
# Rewriting a loader is worth it only for this much more than its settings can give.
_WORTHWHILE = 1.25
_MAX_THREADS = 16
_GUIDE = "gpu-preprocessing"

_CODE = '''\
from nvidia.dali import fn, pipeline_def, types
from nvidia.dali.plugin.pytorch import DALIGenericIterator


def dali_loader(
    *,
    folder{folder},  # with a subfolder for each class
    size{size},  # height and width
    batch_size{batch_size},
    threads={threads},
    device_id=0,  # None runs it on the CPU
    rank=0,
    ranks=1,
):
    """Gives [{{"images": NCHW floats from 0 to 1, "labels": N x 1}}]."""

    @pipeline_def(batch_size=batch_size, num_threads=threads)
    def images():
        encoded, labels = fn.readers.file(
            file_root=folder,
            random_shuffle=True,
            shard_id=rank,
            num_shards=ranks,
            name="files",
        )
        device = "cpu" if device_id is None else "mixed"
        # Put the job's own augmentations in place of this crop and flip.
        pixels = fn.decoders.image_random_crop(encoded, device=device)
        pixels = fn.crop_mirror_normalize(
            fn.resize(pixels, size=size),
            mirror=fn.random.coin_flip(),
            std=255,
            dtype=types.FLOAT,
        )
        return pixels, fn.cast(labels, dtype=types.INT64)

    pipeline = images(device_id=device_id)
    return DALIGenericIterator(
        pipeline, ["images", "labels"], reader_name="files", auto_reset=True
    )
'''


@dataclass(frozen=True)
class ImageWork:
    # Decoding and augmenting, of the time that making a batch spends on a CPU.
    share: float
    location: Location | None
    # Each is None unless a sampled stack or line showed it.
    format: str | None
    height_and_width: tuple[int, int] | None
    folder: str | None


def diagnose(job: JobProfile) -> Iterator[Diagnosis | NotAdvised]:
    """Yields advice for or against DALI, if a DataLoader decodes images and DALI is relevant."""
    split = job.wait_split
    work = _image_work(split.pipeline) if split else None
    if split is None or work is None or not _is_relevant(job, split, work):
        return
    threads, gpu = (
        min(max(math.floor(job.cores.for_rank), 1), _MAX_THREADS),
        job.most_starved_rank.gpu,
    )
    if why := _why_not_for_the_job(job, split, work) or _why_not_on_its_gpu(job):
        yield _refusal(why)
    elif (speedup := _speedup(job, split, work, threads)) < _WORTHWHILE * _speedup_from_workers(
        job, split
    ):
        why = f"is not worth a rewrite: it would be about {speedup:.1f}x as fast as now"
        helps = dataloader.would_help(split.pipeline, job.cores)
        yield _refusal(why + ", and workers come near that" * helps)
    elif gpu:
        free_bytes = (gpu.memory_total_bytes or 0) - (gpu.peak_memory_bytes or 0)
        yield Diagnosis.of(
            Cause.CPU_LIMIT,
            "Decoding and augmenting images need more than the rank's "
            f"{counted(job.cores.for_rank, 'core')}, while the GPU has room for them.",
            _recommendation(split, work, speedup, threads),
            evidence=[
                f"They take {work.share:.0%} of a batch's CPU time.",
                f"The GPU is busy {gpu.utilization_share:.0%} of the time, "
                f"with {size(free_bytes)} free.",
            ],
            location=work.location,
        )


def _is_relevant(job: JobProfile, split: WaitSplit, work: ImageWork) -> bool:
    """Returns whether a user might think of DALI: compute, storage or images limit the job."""
    pipeline = split.pipeline
    if job.losses["input"] < NOTABLE_SHARE:
        return max(job.losses.values()) < VERDICT_SHARE
    if split.making < NOTABLE_SHARE or pipeline.serial_s:
        return False
    if pipeline.fetch.blocked_share >= _STORAGE_BOUND_SHARE:
        return True
    if job.most_starved_rank.trainer.uses_cuda:
        return work.share >= NOTABLE_SHARE
    return work.share >= _LEAST_IMAGE_SHARE and not dataloader.would_help(pipeline, job.cores)


def _refusal(why: str) -> NotAdvised:
    return NotAdvised(reason=f"DALI {why}.", guide=_GUIDE)


def _why_not_for_the_job(job: JobProfile, split: WaitSplit, work: ImageWork) -> str | None:
    pipeline = split.pipeline
    if job.losses["input"] < NOTABLE_SHARE:
        return f"will not help: training waits for data only {job.losses['input']:.0%} of the time"
    if pipeline.fetch.blocked_share >= _STORAGE_BOUND_SHARE:
        return (
            f"will not help: making a batch waits for storage {pipeline.fetch.blocked_share:.0%} "
            "of the time, and DALI speeds up decoding, not reading"
        )
    if work.share < _LEAST_IMAGE_SHARE:
        return (
            f"will not help much: decoding and standard augmentations take only {work.share:.0%} "
            "of a batch's CPU time"
        )
    if work.format not in (None, *_GPU_FORMATS):
        return f"will not help: the images are {work.format}, which it decodes on the CPU too"
    if not pipeline.is_counted:
        return "might help: `stoker run` times each batch and the GPU, and can tell"
    if _speedup_from_workers(job, split) * _WORTHWHILE > pipeline.step_s / pipeline.rest_s:
        helps = dataloader.would_help(pipeline, job.cores)
        return "is not needed: " + (
            "more workers should end most of the wait" if helps else "there is little to gain"
        )
    return None


def _why_not_on_its_gpu(job: JobProfile) -> str | None:
    gpu = job.most_starved_rank.gpu
    if not job.most_starved_rank.trainer.uses_cuda:
        return "is not recommended: it gains by using a GPU, and this job was not seen to use one"
    if not (gpu and gpu.memory_total_bytes and gpu.peak_memory_bytes) or (
        gpu.utilization_share is None
    ):
        return "might help, if the GPU has time and memory to spare, but those were not measured"
    if gpu.utilization_share > _MOST_GPU_BUSY_SHARE:
        return f"will not help: the GPU is busy {gpu.utilization_share:.0%} of the time already"
    if (free_bytes := gpu.memory_total_bytes - gpu.peak_memory_bytes) < _LEAST_FREE_BYTES:
        return f"is not recommended: it needs GPU memory, and only {size(free_bytes)} is free"
    return None


def _speedup_from_workers(job: JobProfile, split: WaitSplit) -> float:
    pipeline, cores = split.pipeline, job.cores
    if not dataloader.would_help(pipeline, cores):
        return 1
    count = dataloader.best_count(pipeline, cores)
    return max(pipeline.step_s / step_with_workers_s(pipeline, cores, count), 1)


def _speedup(job: JobProfile, split: WaitSplit, work: ImageWork, threads: int) -> float:
    pipeline, now = split.pipeline, job.library.costs()
    assert now
    cpu_s = pipeline.fetch_s * pipeline.fetch.cores
    images_s = cpu_s * work.share
    then = replace(
        now,
        model_s=now.model_s + _GPU_COST_SHARE * images_s,
        making_s=cpu_s - (1 - _CPU_LEFT_SHARE) * images_s,
        blocked_s=pipeline.fetch_s * pipeline.fetch.blocked_share,
        workers=threads,
        # Both may have counted the work on images.
        trainer_cores=min(now.trainer_cores, 1),
        fetch_cores=1,
    )
    return pipeline.step_s / max(then.step_s, pipeline.rest_s)


def _recommendation(split: WaitSplit, work: ImageWork, speedup: float, threads: int) -> PlanItem:
    pipeline = split.pipeline
    unseen = "Their format was not seen: this holds for JPEG, and not for PNG. "
    return PlanItem(
        action=f"Decode and augment the {work.format + ' ' if work.format else ''}images on the "
        "GPU with DALI, starting from the code in the report. "
        f"{'' if work.format else unseen}The gain assumes that this work keeps "
        f"{_CPU_LEFT_SHARE:.0%} of its CPU time and adds {_GPU_COST_SHARE:.0%} of it to the GPU's. "
        f"With free input a step would take {duration(pipeline.rest_s)}.",
        speedup=round(speedup, 2),
        basis="predicted",
        risk="DALI's decoder and augmentations give other pixels, so check accuracy. It takes GPU "
        "memory. `stoker dataset PATH --race decoders` measures the decoders on your images.",
        code=starting_pipeline(work, pipeline.settings.batch_size, threads),
        guides=[_GUIDE, "dali"],
        needs=[Need.LIBRARIES],
    )


def after_tuning(report: Report) -> Report:
    """Returns the report, with DALI's gain held to the measured ceiling and fix."""
    tuning = report.tuning
    if not (tuning and tuning.baseline_ms and report.ceiling_ms):
        return report
    plan, not_advised = [], list(report.not_advised)
    for item in report.plan:
        if item.code and item.speedup and _GUIDE in item.guides:
            speedup = round(min(item.speedup, tuning.baseline_ms / report.ceiling_ms), 2)
            if speedup < _WORTHWHILE * (tuning.speedup or 1):
                not_advised.append(_refusal("is not needed: the trials leave it little to gain"))
                continue
            item = msgspec.structs.replace(item, speedup=speedup)
        plan.append(item)
    return msgspec.structs.replace(report, plan=plan, not_advised=not_advised)


def starting_pipeline(work: ImageWork, batch_size: int | None, threads: int) -> str:
    """Returns a pipeline's code, in which what was not seen is a required argument."""
    known = {"folder": work.folder, "size": work.height_and_width, "batch_size": batch_size}
    defaults = {name: f"={value!r}" if value else "" for name, value in known.items()}
    return _CODE.format(threads=threads, **defaults)


def _image_work(pipeline: Pipeline) -> ImageWork | None:
    """Returns the loader's work on images. None unless it was seen to decode one."""
    on_images, running_s, decodes = Tally(), 0.0, False
    formats: Counter[str] = Counter()
    built_at = pipeline.location.source if pipeline.location else ""
    lines = {built_at}
    for stack, sample in pipeline.fetch_stacks():
        running_s += sample.running_s
        lines.update(frame.source for frame in stack if frame.is_users)
        decoding = _does(stack, _DECODERS, _DECODING_CALLS)
        decodes |= decoding
        if decoding or _does(stack, _AUGMENTERS, _AUGMENTING_CALLS):
            on_images.add(users_frame(stack), sample.running_s)
        plugins = (_PLUGIN.search(f"{frame.file}:{frame.function}") for frame in stack)
        if plugin := next(filter(None, plugins), None):
            formats[_format_name(plugin[1])] += 1
    if not decodes:
        return None
    text = "\n".join(line.partition(" #")[0] for line in lines)
    named = {_format_name(a or b) for a, b in _NAMED_FORMAT.findall(text)}
    folder = _FOLDER.search(built_at)
    return ImageWork(
        share=on_images.seconds / (running_s or 1),
        location=on_images.location(),
        format=max(
            formats, key=formats.__getitem__, default=min(named) if len(named) == 1 else None
        ),
        height_and_width=_size(text),
        folder=folder[1] if folder else None,
    )


def _does(stack: Stack, libraries: re.Pattern[str], calls: re.Pattern[str]) -> bool:
    """Returns whether the stack runs such code. A library that encloses the user's does not."""
    line = stack[-1].source.partition(" #")[0]
    return passes_through(after_users_code(stack), libraries) or bool(calls.search(line))


def _format_name(word: str) -> str:
    return _FORMAT_NAMES.get(word.upper(), word.upper())


def _size(text: str) -> tuple[int, int] | None:
    """Returns height and width, if all calls agree. Pillow and OpenCV take the width first."""
    sizes = set()
    for call, first, second, side in _SIZE.findall(text):
        pair = (int(first or side), int(second or side))
        sizes.add(pair[::-1] if call.islower() else pair)
    return sizes.pop() if len(sizes) == 1 else None
