"""Reads the headers of images, audio and video, wherever they are stored."""

import io
import time
import warnings
from collections.abc import Callable
from itertools import islice
from typing import Any, BinaryIO, TypeVar

from msgspec.structs import replace
from PIL import Image, UnidentifiedImageError

from stoker.tools.errors import require
from stoker.tools.evidence.dataset import Audio, Images, Videos

_SUFFIXES = {
    "images": ".jpg .jpeg .png .webp .bmp .tif .tiff .gif .ppm .pgm .jp2 .avif",
    "audio": ".wav .flac .mp3 .ogg .opus .m4a .aac .aiff",
    "videos": ".mp4 .mkv .webm .mov .avi .m4v .mpg .mpeg .flv",
}
SUFFIX_KINDS = {suffix: kind for kind, text in _SUFFIXES.items() for suffix in text.split()}
# Pillow hands other types, such as EPS, to outside programs.
_IMAGE_TYPES = ("JPEG", "PNG", "WEBP", "BMP", "TIFF", "GIF", "PPM", "JPEG2000", "AVIF")
_IMAGE_STARTS = (b"\xff\xd8\xff", b"\x89PNG\r\n", b"GIF8", b"II*\x00", b"MM\x00*")
_RECORDING_STARTS = (b"fLaC", b"OggS", b"ID3", b"\x1a\x45\xdf\xa3")
_MAX_PACKETS = 1200
MAX_DECODED_PIXELS = 50_000_000
_DECODING_LIMIT_S = 1.0
_Media = TypeVar("_Media", Images, Videos, Audio)


def kind_of(content: bytes) -> str | None:
    """Tells "images" from "recordings", which are audio or video, by a field's first bytes."""
    if content.startswith(_IMAGE_STARTS) or content[8:12] in (b"WEBP", b"avif"):
        return "images"
    if content.startswith(_RECORDING_STARTS) or content[8:12] in (b"WAVE", b"AVI "):
        return "recordings"
    return "recordings" if content[4:8] == b"ftyp" else None


def open_image(file: BinaryIO) -> Image.Image:
    """Reads the header alone. The caller decodes nothing above MAX_DECODED_PIXELS."""
    Image.init()
    Image.MAX_IMAGE_PIXELS = None
    try:
        return Image.open(file, formats=[name for name in _IMAGE_TYPES if name in Image.OPEN])
    except UnidentifiedImageError as error:
        raise ValueError("Pillow cannot read it as an image") from error


def image_codec(image: Image.Image) -> str:
    """Returns the codec's name. A camera's JPEG with a preview inside is an MPO to Pillow."""
    return (image.format or "").lower().replace("mpo", "jpeg")


class MediaSurvey:
    def __init__(self) -> None:
        self._images: list[Images] = []
        self._videos: list[Videos] = []
        self._audio: list[Audio] = []
        self._decoding_s = 0.0

    def add(self, kind: str, file: BinaryIO, may_decode: bool = True) -> None:
        """Raises whatever the decoder does for a damaged file."""
        if kind == "images":
            self._add_image(file, may_decode)
            return
        require("Reading audio and video", "av")
        import av

        # A playlist could otherwise make FFmpeg open other files, or addresses.
        options = {"protocol_whitelist": "none"}
        with av.open(file, "r", container_options=options, metadata_errors="ignore") as container:
            cover = av.stream.Disposition.attached_pic
            if videos := [each for each in container.streams.video if not each.disposition & cover]:
                self._videos.append(_video(container, videos[0]))
            else:
                self._audio.append(_audio(container))

    def add_field(self, content: bytes) -> None:
        if kind := kind_of(content):
            self.add(kind, io.BytesIO(content))

    def images(self) -> Images | None:
        if not (median := _median(self._images, lambda each: min(each.width, each.height))):
            return None
        alike = [each for each in self._images if each.decode_ms and each.codec == median.codec]
        pixels = sum(each.width * each.height for each in alike)
        spent_ms = sum(each.decode_ms or 0 for each in alike)
        decode_ms = spent_ms / pixels * median.width * median.height if pixels else None
        return replace(median, decode_ms=decode_ms)

    def videos(self) -> Videos | None:
        return _median(self._videos, lambda each: each.keyframe_spacing_frames)

    def audio(self) -> Audio | None:
        return _median(self._audio, lambda each: each.seconds or 0)

    def _add_image(self, file: BinaryIO, may_decode: bool) -> None:
        with warnings.catch_warnings(action="ignore"):
            image = open_image(file)
            decode_ms, small = None, image.width * image.height <= MAX_DECODED_PIXELS
            if may_decode and small and self._decoding_s < _DECODING_LIMIT_S:
                began_s = time.process_time()
                image.load()
                decode_ms = 1000 * (time.process_time() - began_s)
                self._decoding_s += decode_ms / 1000
        codec, (width, height) = image_codec(image), image.size
        self._images.append(
            Images(sampled=1, codec=codec, width=width, height=height, decode_ms=decode_ms)
        )


def _median(found: list[_Media], key: Callable[[_Media], float]) -> _Media | None:
    return replace(sorted(found, key=key)[len(found) // 2], sampled=len(found)) if found else None


def _video(container: Any, stream: Any) -> Videos:
    """Measures a video's keyframe spacing from its packets' flags, without decoding."""
    runs: list[int] = []
    packets = 0
    for packet in islice((each for each in container.demux(stream) if each.size), _MAX_PACKETS):
        if packet.is_keyframe or not runs:
            runs.append(0)
        runs[-1] += 1
        packets += 1
    if not runs:
        raise ValueError("it holds no frames")
    # The last run was ended by the file or by the limit, not by a keyframe.
    whole = runs[:-1] if runs[-1] < max(runs) else runs
    return Videos(
        sampled=1,
        codec=stream.codec_context.codec.canonical_name,
        width=stream.width,
        height=stream.height,
        keyframe_spacing_frames=sum(whole) / len(whole),
        frames_per_seek=sum(run * (run + 1) / 2 for run in runs) / packets,
    )


def _audio(container: Any) -> Audio:
    if not container.streams.audio:
        raise ValueError("it holds neither audio nor video")
    stream = container.streams.audio[0]
    return Audio(
        sampled=1,
        codec=stream.codec_context.codec.canonical_name,
        sample_rate_hz=stream.sample_rate,
        channels=stream.channels,
        seconds=container.duration / 1e6 if container.duration else None,
    )
