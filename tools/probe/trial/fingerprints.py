"""Boils a tensor down to what Stoker compares: a digest and a sketch for each sample.

A torch job may have no NumPy, and a JAX job no torch, so this uses only calls that the two share.
`xp` is whichever of them made the array.
"""

from __future__ import annotations

import base64
import ctypes
import functools
import math
import random
import sys
import zlib
from typing import IO, Any

_PROJECTIONS = 8
# Bounds the memory that a large batch takes as float64.
_CHUNK_VALUES = 2**18
_HUGE = 1e18
_LEAST_SIDE_PX, _THUMBNAIL_PX = 16, 96
_MAX_PICTURE_BYTES = 128_000_000


def bytes_of(array: Any) -> bytes:
    """Returns the values of an array in the host's memory."""
    if hasattr(array, "tobytes"):
        return bytes(array.tobytes())
    packed = array.contiguous()
    return ctypes.string_at(packed.data_ptr(), packed.numel() * packed.element_size())


def fingerprint(array: Any, samples: int, pictures: IO[bytes]) -> dict[str, Any]:
    """Returns the fields of an evidence Field, but for its names. Adds images to `pictures`."""
    is_numpys = hasattr(array, "tobytes")
    xp, value = (
        (sys.modules["numpy"], array) if is_numpys else (sys.modules["torch"], _dense(array))
    )
    if "complex" in str(value.dtype):
        value = xp.stack([value.real, value.imag], -1)
    has_rows = value.ndim and len(value) % samples == 0
    is_empty = not math.prod(value.shape)
    table = _signs(xp)[:1, :1] if is_empty else value.reshape(samples if has_rows else 1, -1)
    digests, sketches = [], b""
    for chunk in _pieces(table, max(_CHUNK_VALUES // table.shape[1], 1)):
        rows = _cast(chunk, xp.float64)
        digests += [zlib.crc32(bytes_of(row)) for row in rows]
        sketches += _sketches(xp, _tamed(xp, rows))
    has_one_per_sample = has_rows and len(value) == samples
    return {
        "shape": list(value.shape),
        "is_float": "float" in str(value.dtype),
        "item_bytes": value.itemsize,
        "digests": digests,
        "sketches": base64.b64encode(sketches).decode(),
        "picture": _keep_thumbnails(xp, value, pictures) if has_one_per_sample else None,
    }


def _dense(tensor: Any) -> Any:
    """Returns a torch tensor as a plain one in the host's memory."""
    torch = sys.modules["torch"]
    value = tensor.detach().cpu()
    if value.layout != torch.strided:  # with its zeros, a graph's matrix would fill the memory
        value = value.to_sparse_coo().coalesce()
        value = torch.cat([value.indices().flatten().double(), value.values().flatten().double()])
    return value.as_subclass(torch.Tensor)


def _cast(array: Any, dtype: Any) -> Any:
    return array.astype(dtype) if hasattr(array, "astype") else array.to(dtype)


def _pieces(array: Any, rows: int) -> list[Any]:
    return [array[start : start + rows] for start in range(0, len(array), rows)]


def _tamed(xp: Any, rows: Any) -> Any:
    """Gives NaNs and masks' infinities values of the row's own size, or they would drown it."""
    is_usual = abs(rows) < _HUGE
    if is_usual.all():
        return rows
    scale = xp.amax(abs(xp.where(is_usual, rows, 0.0)), 1)[:, None] + 1
    return xp.where(is_usual, rows, scale * xp.nan_to_num(rows.clip(-2, 2), nan=3))


def _sketches(xp: Any, rows: Any) -> bytes:
    """Returns a few figures and random projections of each row.

    Two rows' projections differ by about as much as the rows do, so rounding can be told.
    """
    norm = xp.sqrt((rows * rows).sum(1))
    roughness = abs(rows[:, 1:] - rows[:, :-1]).sum(1) / rows.shape[1]
    figures = [norm, rows.mean(1), xp.amin(rows, 1), xp.amax(rows, 1), roughness]
    projections = sum(part.T @ _signs(xp)[: len(part)] for part in _pieces(rows.T, _CHUNK_VALUES))
    return bytes_of(xp.concatenate([xp.stack(figures, 1), projections], 1))


@functools.cache
def _signs(xp: Any) -> Any:
    drawn = bytearray(random.Random(0).randbytes(_CHUNK_VALUES * _PROJECTIONS))
    bits = xp.frombuffer(drawn, dtype=xp.uint8).reshape(_CHUNK_VALUES, _PROJECTIONS) & 1
    return _cast(bits, xp.float64) * 2 - 1


def _keep_thumbnails(xp: Any, value: Any, pictures: IO[bytes]) -> list[int] | None:
    """Writes small copies of a batch of images, each scaled from its least to its greatest."""
    if value.ndim != 4 or pictures.tell() > _MAX_PICTURE_BYTES:
        return None
    images = xp.moveaxis(value, 1, 3) if value.shape[1] < value.shape[3] else value
    if min(images.shape[1:3]) < _LEAST_SIDE_PX or images.shape[3] >= _LEAST_SIDE_PX:
        return None
    stride = -(-max(images.shape[1:3]) // _THUMBNAIL_PX)
    small = _cast(images[:, ::stride, ::stride, : 3 if images.shape[3] >= 3 else 1], xp.float32)
    least, most = (
        _cast(end(images, (1, 2, 3)), xp.float32)[:, None, None, None] for end in (xp.amin, xp.amax)
    )
    span = xp.where(most > least, most - least, 1.0)
    offset = pictures.tell()
    pictures.write(bytes_of(_cast(xp.nan_to_num(255 * (small - least) / span).round(), xp.uint8)))
    return [offset, *small.shape[1:]]
