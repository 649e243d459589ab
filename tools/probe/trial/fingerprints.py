"""Boils a tensor down to what Stoker compares: a digest and a sketch for each sample."""

from __future__ import annotations

import base64
import ctypes
import functools
import sys
import zlib
from typing import IO, Any

_PROJECTIONS = 8
# Bounds the memory that a large batch takes as float64.
_CHUNK_VALUES = 2**18
_HUGE = 1e18
_LEAST_SIDE_PX, _THUMBNAIL_PX = 16, 96
_MAX_PICTURE_BYTES = 128_000_000


def bytes_of(tensor: Any) -> bytes:
    """Returns the values of a tensor in the host's memory. The job may have no NumPy."""
    packed = tensor.contiguous()
    return ctypes.string_at(packed.data_ptr(), packed.numel() * packed.element_size())


def fingerprint(tensor: Any, samples: int, pictures: IO[bytes]) -> dict[str, Any]:
    """Returns the fields of an evidence Field, but for its names. Adds images to `pictures`."""
    torch = sys.modules["torch"]
    value = tensor.detach().cpu()
    if value.layout != torch.strided:  # as a dense one, a graph's matrix would fill the memory
        value = value.to_sparse_coo().coalesce()
        value = torch.cat([value.indices().flatten().double(), value.values().flatten().double()])
    value = value.as_subclass(torch.Tensor)
    value = torch.view_as_real(value) if value.is_complex() else value
    has_rows = value.dim() and len(value) % samples == 0
    table = value.reshape(samples if has_rows else 1, -1) if value.numel() else torch.zeros(1, 1)
    digests, sketches = [], b""
    for chunk in table.split(max(_CHUNK_VALUES // table.shape[1], 1)):
        rows = chunk.double()
        digests += [zlib.crc32(bytes_of(row)) for row in rows]
        sketches += _sketches(_tamed(rows))
    has_one_per_sample = has_rows and len(value) == samples
    return {
        "shape": list(value.shape),
        "is_float": value.is_floating_point(),
        "item_bytes": value.element_size(),
        "digests": digests,
        "sketches": base64.b64encode(sketches).decode(),
        "picture": _keep_thumbnails(value, pictures) if has_one_per_sample else None,
    }


def _tamed(rows: Any) -> Any:
    """Gives NaNs and masks' infinities values of the row's own size, or they would drown it."""
    is_usual = rows.abs() < _HUGE
    if is_usual.all():
        return rows
    scale = rows.where(is_usual, 0.0).abs().amax(1, keepdim=True) + 1
    return rows.where(is_usual, scale * rows.clamp(-2, 2).nan_to_num(3))


def _sketches(rows: Any) -> bytes:
    """Returns a few figures and random projections of each row.

    Two rows' projections differ by about as much as the rows do, so rounding can be told.
    """
    torch = sys.modules["torch"]
    roughness = rows.diff(dim=1).abs().sum(1) / rows.shape[1]
    figures = [rows.norm(dim=1), rows.mean(1), rows.amin(1), rows.amax(1), roughness]
    projections = sum(part @ _signs()[: part.shape[1]] for part in rows.split(_CHUNK_VALUES, 1))
    return bytes_of(torch.cat([torch.stack(figures, 1), projections], 1))


@functools.cache
def _signs() -> Any:
    torch = sys.modules["torch"]
    generator = torch.Generator().manual_seed(0)
    shape = (_CHUNK_VALUES, _PROJECTIONS)
    return torch.randint(2, shape, generator=generator, device="cpu").double() * 2 - 1


def _keep_thumbnails(value: Any, pictures: IO[bytes]) -> list[int] | None:
    """Writes small copies of a batch of images, each scaled from its least to its greatest."""
    torch = sys.modules["torch"]
    if value.dim() != 4 or pictures.tell() > _MAX_PICTURE_BYTES:
        return None
    images = value.permute(0, 2, 3, 1) if value.shape[1] < value.shape[3] else value
    if min(images.shape[1:3]) < _LEAST_SIDE_PX or images.shape[3] >= _LEAST_SIDE_PX:
        return None
    stride = -(-max(images.shape[1:3]) // _THUMBNAIL_PX)
    small = images[:, ::stride, ::stride, : 3 if images.shape[3] >= 3 else 1].float()
    least, most = (end(images, (1, 2, 3), keepdim=True).float() for end in (torch.amin, torch.amax))
    offset = pictures.tell()
    pictures.write(bytes_of((255 * (small - least) / (most - least)).nan_to_num().round().byte()))
    return [offset, *small.shape[1:]]
