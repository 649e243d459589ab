"""Tar shards, in which neighbouring members with one stem make a sample."""

import tarfile
from collections.abc import Iterator
from itertools import groupby
from typing import BinaryIO

from stoker.tools.datasets.formats import ID_FIELD, Sample, Shard, ShardFacts, make_sample
from stoker.tools.datasets.metering import codec_of, decompressed, stream_compression
from stoker.tools.datasets.pairing import Unpaired, role, sample_key, serial

_MAX_MEMBERS = 1500
_BLOCK_BYTES = 512
_SCATTERED = (
    "Members with one stem are not neighbours, so WebDataset would split their sample. "
    "Pack them again with `tar --sort=name`."
)


class TarShard(Shard):
    format = "webdataset"
    access = "stream"
    suffixes = (".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")

    @staticmethod
    def recognises(head: bytes) -> bool:
        return head[257:262] == b"ustar"

    def facts(self, budget_bytes: int) -> ShardFacts:
        file, size_bytes = self.open_file(), self.store.size_bytes(self.name)
        codec = codec_of(file, self.recognises)
        compression = stream_compression(file, codec) if codec else None
        if not codec:
            _check_ending(file, size_bytes)
        ratio = (compression and compression.ratio) or 1
        # Locally the members' contents are skipped over; otherwise they are fetched on the way.
        reach_bytes = budget_bytes if codec or self.store.in_bucket else size_bytes
        samples, last_stem, stems = 0, None, set()
        for number, member in enumerate(self._members(self._archive(file))):
            stem = _split(member.name)[0]
            far = number >= _MAX_MEMBERS or member.offset > reach_bytes
            if stem != last_stem and far and samples:
                return ShardFacts(
                    samples * size_bytes * ratio / member.offset,
                    exact=False,
                    compression=compression,
                )
            samples, last_stem = samples + (stem != last_stem), stem
            stems.add(stem)
            if len(stems) < samples:
                return ShardFacts(None, compression=compression, gaps=[_SCATTERED])
            if codec and member.size > 16 * budget_bytes:
                return ShardFacts(None, compression=compression)
        return ShardFacts(samples, compression=compression)

    def samples(self) -> Iterator[Sample]:
        archive = self._archive(self.open_file())
        for stem, members in groupby(self._members(archive), lambda each: _split(each.name)[0]):
            fields = [
                (_split(member.name)[1], content.read())
                for member in members
                if (content := archive.extractfile(member))
            ]
            yield make_sample(f"{self.name}/{stem}", fields)

    def whole_samples(self) -> Iterator[Sample]:
        by_serial: dict[str, tuple[str, set[str]]] = {}
        by_key: dict[tuple[str, ...], str] = {}
        for sample in self.samples():
            name, fields = sample[ID_FIELD].decode(errors="replace"), set(sample) - {ID_FIELD}
            first, first_fields = by_serial.setdefault(serial(name), (name, fields))
            key = tuple(word for word in sample_key(name).split() if word not in role(name))
            twin = first if fields.isdisjoint(first_fields) else by_key.setdefault(key, name)
            if fields.isdisjoint(first_fields) or role(twin) != role(name):
                raise Unpaired(f"{twin} and {name} may be one sample, which the tar holds apart")
            yield sample

    def _archive(self, file: BinaryIO) -> tarfile.TarFile:
        return tarfile.TarFile(
            fileobj=decompressed(file, codec_of(file, self.recognises)), tarinfo=_StrictHeader
        )

    def _members(self, archive: tarfile.TarFile) -> Iterator[tarfile.TarInfo]:
        while member := archive.next():
            if member.isreg() and not member.name.rpartition("/")[2].startswith("."):
                yield member
        # A compressed stream's checksum comes last.
        archive.fileobj.read(1 << 20)


class _StrictHeader(tarfile.TarInfo):
    """A header that raises if damaged, where tarfile would take it for the archive's end."""

    @classmethod
    def fromtarfile(cls, archive: tarfile.TarFile) -> "_StrictHeader":
        try:
            return super().fromtarfile(archive)
        except tarfile.HeaderError as error:
            if type(error).__name__ == "EOFHeaderError" and not any(archive.fileobj.read(512)):
                raise
            raise ValueError(f"no tar header at byte {archive.offset:,} ({error})") from error


def _check_ending(file: BinaryIO, size_bytes: int) -> None:
    file.seek(max(size_bytes - _BLOCK_BYTES, 0))
    if size_bytes % _BLOCK_BYTES or file.read(_BLOCK_BYTES) != bytes(_BLOCK_BYTES):
        raise ValueError("it is cut short: the end-of-archive mark is missing")
    file.seek(0)


def _split(name: str) -> tuple[str, str]:
    """Splits a member's name into stem and field at the first dot, as WebDataset does."""
    folder, slash, base = name.rpartition("/")
    stem, _, field = base.partition(".")
    return folder + slash + stem, field
