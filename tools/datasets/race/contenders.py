"""The image decoders that race, each in a process of its own, so that a crash harms no other.

All do the same work: decode to 8-bit RGB, leave EXIF's orientation alone, and resize the central
square with antialiasing.
"""

import ctypes
import importlib
import importlib.util
import io
import re
import threading
import time
import warnings
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Connection
from typing import Any, NamedTuple, cast

import numpy as np
import PIL
from numpy.typing import NDArray
from PIL import Image

from stoker.tools.children import Child, Died, Silent
from stoker.tools.datasets.store import Say

Pixels = NDArray[np.uint8]

_BATCH_IMAGES = 32

LOADING_LIMIT_S = 90.0
ANSWER_LIMIT_S = 30.0
_POLL_S = 0.5
_MAX_REASON_CHARS = 160
# A library's own pool would come on top of the race's threads.
_ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")


class Picture(NamedTuple):
    name: str
    content: bytes
    codec: str
    width: int
    height: int

    @property
    def square(self) -> tuple[int, int, int, int]:
        """The central square's left, top, right and bottom."""
        side = min(self.width, self.height)
        left, top = (self.width - side) // 2, (self.height - side) // 2
        return left, top, left + side, top + side


class Unfit(Exception):
    """The decoder has nothing to offer on this machine, or for these images."""


class Decoder(ABC):
    """One library's way to decode. A subclass imports it when made, and sets `version`."""

    version: str

    def __init__(self, pictures: Sequence[Picture], size: int, threads: int) -> None:
        self.size, self.threads = size, threads

    @abstractmethod
    def pixels(self, picture: Picture) -> Pixels:
        """Decodes and resizes one image, to an array of rows, columns and channels."""

    def run(self, pictures: Sequence[Picture]) -> None:
        """Decodes them all, which is what is timed. The libraries release the GIL meanwhile."""

        def work(part: Iterable[Picture]) -> None:
            for picture in part:
                self.pixels(picture)

        waiting = iter(pictures)  # shared, so that no thread idles while another has a queue
        with ThreadPoolExecutor(self.threads) as pool:
            list(pool.map(work, [waiting] * self.threads))


class Pillow(Decoder):
    version = PIL.__version__

    def pixels(self, picture: Picture) -> Pixels:
        image: Image.Image = Image.open(io.BytesIO(picture.content))
        scale = self.shrink(image)
        if image.mode.startswith("I;16"):  # convert() would clip it to white
            image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
        if image.mode != "RGB":
            image = image.convert("RGB")
        left, top, right, bottom = (edge * scale for edge in picture.square)
        box = (left, top, right, bottom)
        return np.asarray(image.resize((self.size, self.size), Image.Resampling.BILINEAR, box))

    def shrink(self, image: Image.Image) -> float:
        """Prepares the image for decoding, and returns the scale at which it will be decoded."""
        return 1


class PillowDraft(Pillow):
    """Has the JPEG decoder skip the detail that the resize would drop."""

    def __init__(self, pictures: Sequence[Picture], size: int, threads: int) -> None:
        super().__init__(pictures, size, threads)
        jpegs = [each for each in pictures if each.codec == "jpeg"]
        if not any(min(each.width, each.height) >= 2 * size for each in jpegs):
            raise Unfit(f"it changes only JPEGs with both sides of {2 * size:,} pixels or more")

    def shrink(self, image: Image.Image) -> float:
        width = image.width
        drafted = image.draft("RGB", (self.size, self.size))
        return drafted[1][2] / width if drafted else 1


class OpenCv(Decoder):
    def __init__(self, pictures: Sequence[Picture], size: int, threads: int) -> None:
        super().__init__(pictures, size, threads)
        if not importlib.util.find_spec("cv2"):
            raise Unfit("it is not installed. Run: pip install 'stoker[opencv]'")
        import cv2

        cv2.setNumThreads(0)  # its own pool would come on top of the race's threads
        self.version = cv2.__version__

    def pixels(self, picture: Picture) -> Pixels:
        import cv2

        flags = cv2.IMREAD_COLOR | cv2.IMREAD_IGNORE_ORIENTATION
        if (image := cv2.imdecode(np.frombuffer(picture.content, np.uint8), flags)) is None:
            raise ValueError("it returned no image")
        left, top, right, bottom = picture.square
        # Only INTER_AREA antialiases, and it enlarges in blocks.
        method = cv2.INTER_AREA if right - left > self.size else cv2.INTER_LINEAR
        square = image[top:bottom, left:right]
        resized = cv2.resize(square, (self.size, self.size), interpolation=method)
        return cast(Pixels, cv2.cvtColor(resized, cv2.COLOR_BGR2RGB))


class Torchvision(Decoder):
    def __init__(self, pictures: Sequence[Picture], size: int, threads: int) -> None:
        super().__init__(pictures, size, threads)
        self.version = importlib.import_module("torchvision").__version__
        self._io = importlib.import_module("torchvision.io")
        self._functional = importlib.import_module("torchvision.transforms.v2.functional")
        self._torch = importlib.import_module("torch")

    def pixels(self, picture: Picture) -> Pixels:
        torch, functional = self._torch, self._functional
        encoded = torch.frombuffer(picture.content, dtype=torch.uint8)
        try:
            image = self._io.decode_image(encoded, self._io.ImageReadMode.RGB)
        except RuntimeError as error:  # it starts with a place in its own source
            raise ValueError(re.sub(r"^.*\.cpp:\d+, ", "", str(error))) from error
        if image.ndim == 4:  # an animation
            image = image[0]
        image = functional.to_dtype(image, torch.uint8, scale=True)
        left, top, right, bottom = picture.square
        square = image[:, top:bottom, left:right]
        resized = functional.resize(square, [self.size, self.size], antialias=True)
        return cast(Pixels, resized.permute(1, 2, 0).numpy())


class Dali(Decoder):
    device = "cpu"

    def __init__(self, pictures: Sequence[Picture], size: int, threads: int) -> None:
        super().__init__(pictures, size, threads)
        try:
            from nvidia import dali
        except ImportError as error:
            if error.name not in ("nvidia", "nvidia.dali"):
                raise
            raise Unfit("it is not installed. Run: pip install 'stoker[dali]'") from error
        self.version = dali.__version__
        try:
            self._pipeline: Any = self._build()
        except RuntimeError as error:  # as with a driver that is older than DALI's CUDA
            raise Unfit(f"its pipeline does not build ({_dali_cause(error)})") from error

    def pixels(self, picture: Picture) -> Pixels:
        return np.array(self._decode([picture]).as_cpu().at(0))

    def run(self, pictures: Sequence[Picture]) -> None:
        for start in range(0, len(pictures), _BATCH_IMAGES):
            self._decode(pictures[start : start + _BATCH_IMAGES])

    def _decode(self, pictures: Sequence[Picture]) -> Any:
        # A pipeline that has failed takes no more input.
        pipeline, self._pipeline = self._pipeline or self._build(), None
        pipeline.feed_input("files", [np.frombuffer(each.content, np.uint8) for each in pictures])
        left, top, right, bottom = np.array([each.square for each in pictures], np.float32).T
        pipeline.feed_input("starts", np.column_stack([top, left]))
        pipeline.feed_input("ends", np.column_stack([bottom, right]))
        try:
            (images,) = pipeline.run()
        except RuntimeError as error:
            raise ValueError(_dali_cause(error)) from error
        self._pipeline = pipeline
        return images

    def _build(self) -> Any:
        from nvidia.dali import Pipeline, fn, types

        # Not pipelined, so no work is left for later. Given no stream, run() waits for the GPU.
        pipeline = Pipeline(
            _BATCH_IMAGES,
            self.threads,
            device_id=None if self.device == "cpu" else 0,
            prefetch_queue_depth=1,
            exec_async=False,
            exec_pipelined=False,
        )
        with pipeline:
            files, starts, ends = (fn.external_source(name=n) for n in ("files", "starts", "ends"))
            images = fn.decoders.image(
                files, device=self.device, output_type=types.RGB, adjust_orientation=False
            )
            size = [self.size, self.size]
            pipeline.set_outputs(fn.resize(images, size=size, roi_start=starts, roi_end=ends))
        pipeline.build()
        return pipeline


def _dali_cause(error: RuntimeError) -> str:
    """Returns the cause, which DALI puts between a traceback and a remark."""
    return str(error).rpartition("encountered:")[2].strip().partition("\n")[0]


class DaliMixed(Dali):
    """Decodes and resizes on the first visible GPU. The images stay there."""

    device = "mixed"

    def __init__(self, pictures: Sequence[Picture], size: int, threads: int) -> None:
        try:
            status = ctypes.CDLL("libcuda.so.1").cuInit(0)
        except OSError as error:
            raise Unfit("it needs an NVIDIA GPU, and there is no CUDA driver") from error
        if status:
            raise Unfit(f"it needs an NVIDIA GPU, and CUDA found none to use (error {status})")
        super().__init__(pictures, size, threads)


# In the order in which they are checked. The first that runs gives the reference pixels.
DECODERS: dict[str, type[Decoder]] = {
    "pillow": Pillow,
    "pillow_draft": PillowDraft,
    "opencv": OpenCv,
    "torchvision": Torchvision,
    "dali_cpu": Dali,
    "dali_mixed": DaliMixed,
}
NAMES = tuple(DECODERS)


class Refused(Exception):
    """The decoder raised, and its process lives on."""


class Lost(Exception):
    """The process crashed or hung."""


class Round(NamedTuple):
    images: int
    seconds: float
    cpu_s: float


class ContenderProcess(Child):
    def __init__(self, name: str, say: Say) -> None:
        super().__init__(f"{__name__}:serve", variables=_ONE_THREAD, nested=True)
        self.name, self.say = name, say

    def load(self, pictures: Sequence[Picture], size: int, threads: int) -> str:
        """Makes the decoder, and returns its library's version."""
        doing = f"loading {self.name}"
        return str(self._ask(doing, LOADING_LIMIT_S, self.name, pictures, size, threads))

    def pixels(self, index: int, name: str) -> Pixels:
        return cast(Pixels, self._ask(f"decoding {name}", ANSWER_LIMIT_S, "pixels", index))

    def round(self, indices: list[int], least_s: float, title: str) -> Round:
        return Round(*self._ask(f"running {title}", ANSWER_LIMIT_S, "round", indices, least_s))

    def _ask(self, doing: str, limit_s: float, *question: object) -> Any:
        deadline_s = time.monotonic() + limit_s
        self.send(question)
        while True:
            try:
                problem, answer = self.receive(_POLL_S, threading.Event())
            except Silent:
                self.say(f"Waiting for {self.name}")
                if time.monotonic() > deadline_s:
                    raise Lost(f"it hung for {limit_s:g} s while {doing}") from None
            except Died as death:
                cause = death.cause[:_MAX_REASON_CHARS]
                raise Lost(f"it crashed while {doing} ({cause})") from None
            else:
                if problem:
                    raise Refused(problem)
                return answer


def serve(pipe: Connection) -> None:
    """Makes a decoder, then answers each question with a problem or None, and a result."""
    warnings.simplefilter("ignore")
    name, pictures, size, threads = pipe.recv()
    try:
        decoder = DECODERS[name](pictures, size, threads)
    except Exception as error:  # a library built for another torch or CUDA may raise anything
        pipe.send((_why_not(name, error), None))
        return
    pipe.send((None, decoder.version))
    while True:
        task, subject, *more = pipe.recv()
        try:
            if task == "pixels":
                pipe.send((None, decoder.pixels(pictures[subject])))
            else:
                pipe.send((None, _timed(decoder, [pictures[n] for n in subject], *more)))
        except Exception as error:
            pipe.send((_brief(error), None))


def _timed(decoder: Decoder, pictures: list[Picture], least_s: float) -> tuple[int, float, float]:
    """Times whole passes, so that every contender decodes the same mix of images."""
    images, began_s, began_cpu_s = 0, time.perf_counter(), time.process_time()
    while not images or time.perf_counter() - began_s < least_s:
        decoder.run(pictures)
        images += len(pictures)
    return images, time.perf_counter() - began_s, time.process_time() - began_cpu_s


def _why_not(name: str, error: Exception) -> str:
    if isinstance(error, Unfit):
        return str(error)
    if isinstance(error, ModuleNotFoundError) and error.name == name:
        return "it is not installed"
    return f"it does not import ({type(error).__name__}: {_brief(error)})"


def _brief(error: Exception) -> str:
    return " ".join(str(error).split())[:_MAX_REASON_CHARS].rstrip(".") or type(error).__name__
