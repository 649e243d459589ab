"""LMDB databases. Values are only ever looked at as bytes."""

import re
from collections.abc import Iterator
from functools import cached_property
from itertools import islice
from typing import Any

from stoker.tools.datasets import pairing
from stoker.tools.datasets.formats import Sample, Shard, ShardFacts, make_sample
from stoker.tools.errors import StokerError

_MAGIC = (0xBEEFC0DE).to_bytes(4, "little")
_MAX_NAMED_DATABASES = 32
# Common converters keep their bookkeeping among the samples.
_BOOKKEEPING = re.compile(rb"(?i)_*(keys|len|length|count|size|(n|num)[-_]?(sample|image)s)_*")
_MAX_SERIES, _RUN_KEYS = 6, 500
_NEEDS_A_DISK = "LMDB is read through a memory map, so it must be copied out of the bucket first."


class LmdbShard(Shard):
    format = "lmdb"
    access = "index"
    suffixes = ("data.mdb", ".lmdb")
    libraries = ("lmdb",)

    @staticmethod
    def recognises(head: bytes) -> bool:
        return _MAGIC in (head[16:20], head[24:28])

    def facts(self, budget_bytes: int) -> ShardFacts:
        if self.store.in_bucket:
            return ShardFacts(None, may_hold_media=False, gaps=[_NEEDS_A_DISK])
        try:
            self.whole_samples()
        except pairing.Unpaired as error:
            return ShardFacts(None, gaps=[f"LMDB samples were not counted, as {error.cause}."])
        entries = sum(self._transaction.stat(each)["entries"] for each in self._databases.values())
        notes = [key for _, key in self._some_places.values() if _BOOKKEEPING.fullmatch(key)]
        return ShardFacts(entries - len(notes))

    def whole_samples(self) -> Iterator[Sample]:
        places = self._some_places
        names = [name for name, (_, key) in places.items() if not _BOOKKEEPING.fullmatch(key)]
        unnumbered = [name for name in names if not re.search(r"\d|\\x", name)]
        if 0 < len(unnumbered) < len(names) / 2:
            raise pairing.Unpaired(f"the entry {unnumbered[0]} belongs to no single sample")
        pairing.check(names, [], lambda name: self._sample(*places[name])["value"])
        return self.samples()

    def samples(self) -> Iterator[Sample]:
        return (self._sample(*place) for place in self._places())

    def sample_at(self, index: int) -> Sample:
        found, coming = self._index
        found += islice(coming, max(index + 1 - len(found), 0))
        return self._sample(*found[index])

    def _sample(self, database: str, key: bytes) -> Sample:
        value = self._transaction.get(key, db=self._databases[database])
        origin = f"{self.name}/{database}{key.decode(errors='backslashreplace')}"
        return make_sample(origin, [("value", value)])

    def _places(self) -> Iterator[tuple[str, bytes]]:
        for name, database in self._databases.items():
            keys = self._transaction.cursor(database).iternext_nodup()
            yield from ((name, key) for key in keys if not _BOOKKEEPING.fullmatch(key))

    @cached_property
    def _some_places(self) -> dict[str, tuple[str, bytes]]:
        """The last keys and the first of each series, such as image-N and label-N, by name."""
        places: dict[str, tuple[str, bytes]] = {}
        for name, database in self._databases.items():
            cursor = self._transaction.cursor(database)
            keys = list(islice(self._transaction.cursor(database).iterprev_nodup(), _RUN_KEYS))
            for _ in range(_MAX_SERIES):
                keys += islice(cursor.iternext_nodup(), _RUN_KEYS)
                # A colon sorts right after the digits.
                if not (cursor.key() and cursor.set_range(re.split(rb"\d", keys[-1])[0] + b":")):
                    break
            places |= {name + repr(key)[2:-1]: (name, key) for key in keys}
        return places

    @cached_property
    def _index(self) -> tuple[list[tuple[str, bytes]], Iterator[tuple[str, bytes]]]:
        return [], self._places()

    @cached_property
    def _environment(self) -> Any:
        import lmdb

        if self.store.in_bucket:
            raise StokerError(_NEEDS_A_DISK)
        # With no lock, nothing is written beside the data.
        environment = lmdb.open(
            self.store.path(self.name),
            subdir=False,
            readonly=True,
            lock=False,
            max_dbs=_MAX_NAMED_DATABASES,
        )
        self.closing.enter_context(environment)
        used_bytes = (environment.info()["last_pgno"] + 1) * environment.stat()["psize"]
        if used_bytes > self.store.size_bytes(self.name):  # reading there would end in SIGBUS
            raise ValueError(f"it is cut short: its pages run to byte {used_bytes:,}")
        return environment

    @cached_property
    def _transaction(self) -> Any:
        self._databases  # noqa: B018 (a transaction sees only the databases opened before it)
        return self._environment.begin()

    @cached_property
    def _databases(self) -> dict[str, Any]:
        """The main database, or the named ones where it holds nothing but their names."""
        import lmdb

        environment = self._environment
        main = {"": environment.open_db()}
        if not 0 < environment.stat()["entries"] <= _MAX_NAMED_DATABASES:
            return main
        with environment.begin() as transaction:
            names = list(transaction.cursor().iternext(values=False))
        try:
            return {f"{name.decode()}/": environment.open_db(name, create=False) for name in names}
        except (lmdb.IncompatibleError, lmdb.NotFoundError, UnicodeDecodeError):
            return main
