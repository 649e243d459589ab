"""Capped, read-only access to s3:// and gs:// URLs.

    bucket = Bucket("s3://corpus/train", max_requests=500, max_bytes=200_000_000)
    listing = bucket.list(max_pages=3)
    with bucket.open(listing.objects[0]) as file: ...

Every failure is a StokerError. A Bucket may be shared by threads; disconnect it before a fork.
"""

import io
import os
import threading
import time
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from stoker.tools.errors import StokerError, UsageError
from stoker.tools.storage import patterns
from stoker.tools.storage.object_clients import (
    GcsClient,
    RequestError,
    S3Client,
    StoredObject,
    TlsError,
)

_CLIENTS: dict[str, type[S3Client | GcsClient]] = {"s3": S3Client, "gs": GcsClient}
_RETRY_PAUSES_S = (0.05, 0.1, 0.2, 0.4, 0.8)
_RETRY_WITHIN_S = 8
_THROTTLED = (429, 503)
# What S3 and GCS answer to credentials that they know, but that may not do this.
_NO_RIGHT = ("AccessDenied", "Forbidden")
_T = TypeVar("_T")


class CapReached(StokerError):
    """The request was not sent, as it would have passed the cap on requests or bytes."""


class Throttled(StokerError):
    """The store answered 429 or 503 to every try."""


class NotFound(StokerError):
    pass


class Denied(StokerError):
    pass


class Listing(NamedTuple):
    # In key order. A listing that was cut short holds the first keys, except on S3 Express.
    objects: list[StoredObject]
    complete: bool
    pages: int


def is_object_url(text: str) -> bool:
    return text.startswith(tuple(f"{scheme}://" for scheme in _CLIENTS))


class Bucket:
    """The bucket, folder, object or pattern that a URL names. Keys are relative to the bucket."""

    def __init__(self, url: str, *, max_requests: int, max_bytes: int) -> None:
        self.scheme, _, rest = url.partition("://")
        self.name, _, path = rest.partition("/")
        self.path, self._pattern = patterns.split(path)
        if self.scheme not in _CLIENTS or not self.name or "@" in self.name:
            raise UsageError("Write a bucket's URL as s3://BUCKET/PATH or gs://BUCKET/PATH.")
        self.max_requests, self.max_bytes = max_requests, max_bytes
        # Every try counts, with the bytes that it asked for.
        self.requests = self.requested_bytes = self.throttled_requests = 0
        self._lock = threading.Lock()
        try:
            self._client = _CLIENTS[self.scheme](self.name)
        except ImportError as error:
            raise StokerError(
                f"{self.scheme}:// needs a client that is not installed. "
                f"Install it: pip install 'stoker[{'s3' if self.scheme == 's3' else 'gcs'}]'"
            ) from error

    def url_of(self, key: str) -> str:
        return f"{self.scheme}://{self.name}/{key}"

    def list(self, max_pages: int = 5) -> Listing:
        """Lists what the URL names, from at most `max_pages` pages. Raises if it is nothing."""
        may_be_object = bool(self.path) and not self.path.endswith("/")
        failure: StokerError = StokerError(
            f"There is no object at or under {self.url_of(self.path + self._pattern)}. "
            "Check the path."
        )
        try:
            listing = self._list_folder(self.path + "/" * may_be_object, max_pages)
            if listing.objects:
                return listing
        except Denied as error:  # reading one object needs no right to list
            failure = error
        if not may_be_object:
            raise failure
        try:
            size_bytes = self._request(self.path, 0, lambda: self._client.size_bytes(self.path))
        except (NotFound, Denied) as error:
            raise failure from error
        return Listing([StoredObject(self.path, size_bytes)], complete=True, pages=1)

    def list_under(self, prefix: str, max_pages: int, after: str = "") -> Listing:
        """Lists any prefix of the bucket, whatever the URL named. It may hold nothing."""
        found: list[StoredObject] = []
        token, pages = None, 0
        while pages < max_pages and (token or not pages):
            page, token = self._request(None, 0, self._client.list_page, prefix, token, after)
            found += [stored for stored in page if not stored.key.endswith("/")]
            pages += 1
        return Listing(sorted(found), complete=token is None, pages=pages)

    def read(self, key: str, start: int, length: int) -> bytes:
        """Reads a range that starts within the object. One that passes its end comes back short."""
        if length <= 0:
            return b""
        return self._request(key, length, lambda: self._client.read(key, start, length))

    def open(self, stored: StoredObject, buffer_bytes: int = 64 * 1024) -> io.BufferedReader:
        """Opens a seekable file. Each read that misses the buffer costs a request or two."""
        return io.BufferedReader(_RangeReader(self, stored), buffer_bytes)

    def disconnect(self) -> None:
        """Closes the connections. The next request connects again."""
        self._client.disconnect()

    def deltalake_options(self, with_keys: bool) -> dict[str, str]:
        """Returns what deltalake's own client needs to reach a bucket that has been listed."""
        client = self._client
        return client.deltalake_options(with_keys) if isinstance(client, S3Client) else {}

    def charge(self, length: int, requests: int = 1) -> None:
        """Counts against the caps, before anything is sent."""
        with self._lock:
            if self.requests + requests > self.max_requests:
                raise CapReached(f"The cap of {self.max_requests:,} requests was reached.")
            if self.requested_bytes + length > self.max_bytes:
                raise CapReached(f"The cap of {self.max_bytes:,} bytes was reached.")
            self.requests += requests
            self.requested_bytes += length

    def _list_folder(self, prefix: str, max_pages: int) -> Listing:
        wanted = patterns.key_filter(self._pattern or "*")
        # The store itself can pass over keys that start otherwise.
        starts = [prefix + start for start in patterns.key_starts(self._pattern or "*")]
        common = os.path.commonprefix(starts)  # noqa: RUF071 (keys are not paths)
        after = min(starts)[:-1]
        listing = self.list_under(common, max_pages, after if after > common else "")
        found = [stored for stored in listing.objects if wanted(stored.key[len(prefix) :])]
        if not (found or listing.complete):
            raise StokerError(
                f"The listing of {self.url_of(common)} stopped at its limit, after "
                f"{len(listing.objects):,} objects, before any that was asked for. Name a folder "
                "further in, or spell out more of the pattern's start."
            )
        return listing._replace(objects=found)

    def _request(self, key: str | None, length: int, send: Callable[..., _T], *values: Any) -> _T:
        pauses_s = list(_RETRY_PAUSES_S)
        deadline_s = time.monotonic() + _RETRY_WITHIN_S
        while True:
            self.charge(length)
            try:
                return send(*values)
            except RequestError as error:
                with self._lock:
                    self.throttled_requests += error.status in _THROTTLED
                passing = error.status is None or error.status == 429 or error.status >= 500
                if not (passing and pauses_s and time.monotonic() < deadline_s):
                    raise self._explained(error, key) from error
            time.sleep(pauses_s.pop(0))

    def _explained(self, error: RequestError, key: str | None) -> StokerError:
        url, client = self.url_of(self.path if key is None else key), self._client
        if isinstance(error, TlsError):
            return StokerError(
                f"TLS failed for {url} ({error}). Check that the endpoint speaks TLS, and name a "
                f"private CA's certificate in {client.ca_variable}."
            )
        if error.status is None:
            return StokerError(
                f"No answer came for {url} ({error}). "
                f"Check the network, and {client.endpoint_variable} if it is set."
            )
        if error.status in (401, 403) or "Token" in str(error):
            cause, advice = str(error), client.credentials_advice
            if client.anonymous:
                cause = "no credentials were found"
            elif "Token" in cause:
                advice = f"the session token, which may have expired, and {advice}"
            elif cause in _NO_RIGHT and key is None:
                advice += f", and the right {client.list_right}"
                advice += ". Without that, name one object that they may read"
            elif cause in _NO_RIGHT:
                advice += f", and the right {client.read_right}"
            return Denied(f"Access to {url} was denied ({cause}). Check {advice}.")
        if error.status == 404:
            what = url if key else f"The bucket {self.scheme}://{self.name}"
            return NotFound(
                f"{what} does not exist. "
                f"Check its name, and {client.endpoint_variable} if it is set."
            )
        if error.status in _THROTTLED:
            return Throttled(f"Every try of {url} was throttled ({error.status}). Try again later.")
        return StokerError(f"The store refused {url} ({error.status} {error}).")


class _RangeReader(io.RawIOBase):
    def __init__(self, bucket: Bucket, stored: StoredObject) -> None:
        self._bucket, self._stored, self._position = bucket, stored, 0
        self.name = bucket.url_of(stored.key)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        position = (0, self._position, self._stored.size_bytes)[whence] + offset
        if position < 0:
            raise OSError(f"Cannot seek before the start of {self.name}")
        self._position = position
        return position

    def readinto(self, buffer: Any) -> int:
        content = self._take(len(buffer))
        buffer[: len(content)] = content
        return len(content)

    def readall(self) -> bytes:
        return self._take(self._stored.size_bytes)

    def _take(self, length: int) -> bytes:
        length = min(length, self._stored.size_bytes - self._position)
        content = self._bucket.read(self._stored.key, self._position, length)
        self._position += len(content)
        return content
