import io
import socket
import sys

import pytest

from stoker.tools.errors import StokerError, UsageError
from stoker.tools.storage import object_clients, objects
from stoker.tools.storage.object_clients import StoredObject
from stoker.tools.storage.objects import Bucket, CapReached, Throttled
from support.buckets import ExpressBucket, serving
from support.kafka_doors import tls_door, write_certificate

CONTENT = bytes(range(256)) * 40


@pytest.fixture(autouse=True)
def short_pauses(monkeypatch):
    monkeypatch.setattr(objects, "_RETRY_PAUSES_S", (0, 0))


def connect(url, max_requests=100, max_bytes=10**6):
    return Bucket(url, max_requests=max_requests, max_bytes=max_bytes)


def test_a_url_names_a_folder_or_one_object(bucket):
    for key in ("train/a b.bin", "train/deep/é.bin", "train2/c.bin"):
        bucket.put(key, CONTENT)
    folder = connect(f"{bucket.url}/train").list()
    assert [stored.key for stored in folder.objects] == ["train/a b.bin", "train/deep/é.bin"]
    assert folder.complete
    single = connect(f"{bucket.url}/train/a b.bin").list()
    assert single.objects == [StoredObject("train/a b.bin", len(CONTENT))]
    with pytest.raises(StokerError, match="no object at or under"):
        connect(f"{bucket.url}/tra").list()


def test_a_long_listing_is_cut_short(s3_bucket, monkeypatch):
    monkeypatch.setattr(object_clients, "PAGE_OBJECTS", 2)
    for number in range(7):
        s3_bucket.put(str(number), b"x")
    listing = connect(s3_bucket.url).list(max_pages=2)
    assert (len(listing.objects), listing.complete, listing.pages) == (4, False, 2)
    assert len(connect(s3_bucket.url).list(max_pages=9).objects) == 7


def test_a_pattern_is_listed_from_its_first_name(s3_bucket, monkeypatch):
    monkeypatch.setattr(object_clients, "PAGE_OBJECTS", 5)
    for number in range(40):
        s3_bucket.put(f"train-{number:03}.tar", b"x")
    for pattern, count in (("{031..033}", 3), ("{029..030}", 2), ("{000,002}", 2)):
        assert len(connect(f"{s3_bucket.url}/train-{pattern}.tar").list(1).objects) == count
    with pytest.raises(StokerError, match="stopped at its limit, after 5 objects"):
        connect(f"{s3_bucket.url}/*39.tar").list(1)


def test_s3_express_is_asked_only_for_whole_folders():
    with serving(ExpressBucket) as express, pytest.MonkeyPatch.context() as patch:
        patch.setenv("AWS_S3_DISABLE_EXPRESS_SESSION_AUTH", "true")  # moto has no sessions
        for name in ("data/test-1", "data/train-1", "data/train-2", "data/train-3", "train-2"):
            express.put(name, b"x")
        store = connect(express.url + "/data/train-{2..3}")
        listings = [store.list(), store.list_under("data/tr", 1, after="data/train-1")]

    for listing in listings:
        assert [each.key for each in listing.objects] == ["data/train-2", "data/train-3"]


def test_an_object_reads_as_a_file_and_every_request_is_counted(bucket):
    bucket.put("a", CONTENT)
    store = connect(bucket.url)
    with store.open(store.list().objects[0], buffer_bytes=100) as file:
        assert file.read(10) == CONTENT[:10]
        file.seek(-300, io.SEEK_END)
        assert file.read(5) == CONTENT[-300:-295]
        assert file.read() == CONTENT[-295:]
        assert file.read(1) == b""
    assert store.requests == len(bucket.faults.seen)
    assert store.requested_bytes == 400


def test_caps_hold_before_a_request_is_sent(s3_bucket):
    s3_bucket.put("a", CONTENT)
    store = connect(s3_bucket.url, max_requests=2, max_bytes=100)
    with pytest.raises(CapReached, match="100 bytes"):
        store.read("a", 0, 101)
    assert store.read("a", 0, 1) + store.read("a", 1, 1) == CONTENT[:2]
    with pytest.raises(CapReached, match="2 requests"):
        store.read("a", 0, 1)
    assert len(s3_bucket.faults.seen) == 2


def test_throttled_requests_are_counted_and_tried_again(bucket):
    bucket.put("a", CONTENT)
    bucket.faults.throttle_every = 2
    store = connect(bucket.url)
    assert [store.read("a", start, 1) for start in range(3)] == [b"\0", b"\1", b"\2"]
    assert (store.requests, store.throttled_requests) == (5, 2)
    bucket.faults.status = 503
    with pytest.raises(Throttled):
        store.read("a", 0, 1)


def test_a_wrong_bucket_and_denied_access_are_told_apart(bucket):
    with pytest.raises(StokerError, match=r"The bucket .*-typo does not exist"):
        connect(f"{bucket.url}-typo/train").list()
    bucket.faults.status = 403
    with pytest.raises(StokerError, match=r"was denied .* Check (AWS_ACCESS|GOOGLE_APP)"):
        connect(f"{bucket.url}/train").list()


def test_a_missing_right_is_named(bucket):
    bucket.faults.status, bucket.faults.code = 403, "AccessDenied"
    store = connect(f"{bucket.url}/train")
    store._client.anonymous = False  # the GCS emulator takes no credentials
    with pytest.raises(StokerError, match=r"(s3:ListBucket|objects\.list).*name one object"):
        store.list()
    with pytest.raises(StokerError, match=r"s3:GetObject|objects\.get"):
        store.read("a", 0, 1)


def test_a_stale_session_token_is_named(s3_bucket):
    s3_bucket.faults.status, s3_bucket.faults.code = 400, "ExpiredToken"
    with pytest.raises(StokerError, match="Check the session token"):
        connect(s3_bucket.url).list()


def test_a_private_ca_is_asked_for(bucket, tmp_path, monkeypatch):
    bucket.put("a", CONTENT)
    certificate, key = write_certificate(tmp_path)
    variable = "AWS_CA_BUNDLE" if bucket.url.startswith("s3") else "REQUESTS_CA_BUNDLE"
    with tls_door(certificate, key, bucket.endpoint.removeprefix("http://")) as port:
        for name in ("AWS_ENDPOINT_URL", "STORAGE_EMULATOR_HOST"):
            monkeypatch.setenv(name, f"https://127.0.0.1:{port}")
        with pytest.raises(StokerError, match=f"TLS failed.*certificate verify failed.*{variable}"):
            connect(bucket.url).list()
        monkeypatch.setenv(variable, str(certificate))
        assert connect(bucket.url).list().objects
        for name in ("AWS_ENDPOINT_URL", "STORAGE_EMULATOR_HOST"):
            monkeypatch.setenv(name, f"https://localhost:{port}")
        monkeypatch.setenv("no_proxy", "localhost")
        with pytest.raises(StokerError, match=r"TLS failed.*\(.*[Hh]ostname.*'localhost'"):
            connect(bucket.url).list()


def test_deltalake_is_sent_to_the_region_of_a_bucket_on_aws(s3_bucket, monkeypatch):
    monkeypatch.delenv("AWS_ENDPOINT_URL")
    monkeypatch.delenv("REQUESTS_CA_BUNDLE", raising=False)
    store = connect(s3_bucket.url)
    page = {"ResponseMetadata": {"HTTPHeaders": {"x-amz-bucket-region": "eu-west-2"}}}
    monkeypatch.setattr(store._client._client, "list_objects_v2", lambda **_: page)
    store.list_under("", 1)
    assert store.deltalake_options(with_keys=False) == {"aws_region": "eu-west-2"}
    endpoint = store.deltalake_options(with_keys=True)["aws_endpoint"]
    assert endpoint == "https://s3.eu-west-2.amazonaws.com"


def test_a_password_in_the_endpoint_is_not_passed_on(s3_bucket, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", s3_bucket.endpoint.replace("//", "//me:secret@"))
    options = connect(s3_bucket.url).deltalake_options(with_keys=False)
    assert options["aws_endpoint"] == s3_bucket.endpoint


def test_a_silent_endpoint_is_given_up_on(bucket, monkeypatch):
    monkeypatch.setattr(object_clients, "READ_TIMEOUT_S", 0.05)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        for name in ("AWS_ENDPOINT_URL", "STORAGE_EMULATOR_HOST"):
            monkeypatch.setenv(name, f"http://127.0.0.1:{silent.getsockname()[1]}")
        with pytest.raises(StokerError, match="No answer came"):
            connect(bucket.url).list()


def test_a_missing_client_names_its_extra(s3_bucket, monkeypatch):
    monkeypatch.setitem(sys.modules, "boto3", None)
    with pytest.raises(StokerError, match=r"stoker\[s3\]"):
        connect(s3_bucket.url)


@pytest.mark.parametrize("url", ["s3://", "s3://key:secret@bucket/a"])
def test_a_malformed_url_is_refused_and_not_repeated(s3_bucket, url):
    with pytest.raises(UsageError, match=r"^Write a bucket's URL as s3://BUCKET/PATH or gs"):
        connect(url)
