"""S3 and GCS behind one interface. Each call is one request: the clients' own retries are off."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from stoker.tools.errors import StokerError

CONNECT_TIMEOUT_S = 4
READ_TIMEOUT_S = 10
MAX_CONNECTIONS = 256
PAGE_OBJECTS = 1000
_AWS_ENDPOINT = re.compile(r"https://s3(?:\.[\w-]+)?(\.amazonaws\.com(?:\.cn)?)")


class StoredObject(NamedTuple):
    key: str
    size_bytes: int


Page = tuple[list[StoredObject], str | None]


class RequestError(Exception):
    """A request failed. `status` is the HTTP status, or None where no answer came."""

    def __init__(self, status: int | None, detail: str) -> None:
        super().__init__(detail)
        self.status = status


class TlsError(RequestError):
    def __init__(self, error: Exception) -> None:
        reason = re.search(r"\[(?:SSL|X509|Errno)[^\]]*] ([^()]+)|hostname .*", str(error))
        detail = (reason[1] or reason[0]) if reason else type(error).__name__
        super().__init__(None, detail.strip(' ."()'))


class S3Client:
    # Where the credentials and the endpoint come from, for error messages.
    credentials_advice = "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE"
    endpoint_variable = "AWS_ENDPOINT_URL"
    ca_variable = "AWS_CA_BUNDLE"
    list_right, read_right = "s3:ListBucket", "s3:GetObject"

    def __init__(self, bucket: str) -> None:
        import boto3
        from botocore import UNSIGNED
        from botocore.config import Config
        from botocore.session import get_session

        self._bucket = bucket
        with self._translated():
            session = boto3.Session(botocore_session=(settings := get_session()))
            self._credentials = session.get_credentials()
            self.anonymous = self._credentials is None
            config = Config(
                connect_timeout=CONNECT_TIMEOUT_S,
                read_timeout=READ_TIMEOUT_S,
                retries={"total_max_attempts": 1},
                max_pool_connections=MAX_CONNECTIONS,
                signature_version=UNSIGNED if self.anonymous else None,
            )
            self._client = session.client("s3", config=config)
            self._ca = settings.get_config_variable("ca_bundle") or os.getenv("REQUESTS_CA_BUNDLE")
        self._region = (self._client.meta.region_name or "aws-global").replace(
            "aws-global", "us-east-1"
        )

    def list_page(self, prefix: str, token: str | None, after: str) -> Page:
        """Returns a page of the keys that sort after `after`, and the next page's token."""
        # S3 Express lists only whole folders, from their start.
        is_express = self._bucket.endswith("--x-s3")
        folder, start = (prefix[: prefix.rfind("/") + 1], "") if is_express else (prefix, after)
        position = {"ContinuationToken": token} if token else {"StartAfter": start} if start else {}
        with self._translated():
            page = self._client.list_objects_v2(
                Bucket=self._bucket, Prefix=folder, MaxKeys=PAGE_OBJECTS, **position
            )
        # boto3 follows a bucket to its region unasked, and deltalake does not.
        headers = page["ResponseMetadata"]["HTTPHeaders"]
        self._region = headers.get("x-amz-bucket-region") or self._region
        found = [StoredObject(entry["Key"], entry["Size"]) for entry in page.get("Contents", [])]
        found = [each for each in found if each.key.startswith(prefix) and each.key > after]
        return found, page.get("NextContinuationToken")

    def size_bytes(self, key: str) -> int:
        with self._translated():
            return int(self._client.head_object(Bucket=self._bucket, Key=key)["ContentLength"])

    def read(self, key: str, start: int, length: int) -> bytes:
        with self._translated():
            response = self._client.get_object(
                Bucket=self._bucket, Key=key, Range=f"bytes={start}-{start + length - 1}"
            )
            return bytes(response["Body"].read())

    def disconnect(self) -> None:
        self._client.close()

    def deltalake_options(self, with_keys: bool) -> dict[str, str]:
        """Returns deltalake's storage options. Without keys, they leave it to find the same."""
        endpoint = re.sub(r"//[^/]*@", "//", self._client.meta.endpoint_url)
        options = {"aws_region": self._region}
        if not (on_aws := _AWS_ENDPOINT.fullmatch(endpoint)):
            options["aws_endpoint"] = endpoint
        elif with_keys:  # given keys, a region and an endpoint, it asks no metadata service
            options["aws_endpoint"] = f"https://s3.{self._region}{on_aws[1]}"
        if endpoint.startswith("http:"):
            options["allow_http"] = "true"
        elif self._ca:
            options["certificate_path"] = os.path.abspath(self._ca)
        if self.anonymous:
            options["aws_skip_signature"] = "true"
        elif with_keys:
            with self._translated():
                keys = self._credentials.get_frozen_credentials()
            options["aws_access_key_id"] = keys.access_key
            options["aws_secret_access_key"] = keys.secret_key
            options["aws_session_token"] = keys.token
        elif not on_aws and self._credentials.method != "env":
            # With another endpoint, it otherwise reads no profile.
            options["AWS_FORCE_CREDENTIAL_LOAD"] = "true"
        return {name: value for name, value in options.items() if value}

    @contextmanager
    def _translated(self) -> Iterator[None]:
        from botocore import exceptions

        try:
            yield
        except exceptions.ClientError as error:
            status = error.response["ResponseMetadata"]["HTTPStatusCode"]
            raise RequestError(status, error.response["Error"].get("Code", "")) from error
        except exceptions.SSLError as error:
            raise TlsError(error) from error
        except (
            exceptions.ConnectionError,
            exceptions.HTTPClientError,
            exceptions.IncompleteReadError,
        ) as error:
            raise RequestError(None, type(error).__name__) from error
        except (exceptions.BotoCoreError, ValueError) as error:
            cause = " ".join(str(error).split())
            raise StokerError(f"Cannot use s3://{self._bucket}: {cause}") from error


class GcsClient:
    credentials_advice = (
        "GOOGLE_APPLICATION_CREDENTIALS, or `gcloud auth application-default login`"
    )
    endpoint_variable = "STORAGE_EMULATOR_HOST"
    ca_variable = "REQUESTS_CA_BUNDLE"
    list_right, read_right = "storage.objects.list", "storage.objects.get"

    def __init__(self, bucket: str) -> None:
        from google.auth.credentials import AnonymousCredentials
        from google.auth.exceptions import DefaultCredentialsError
        from google.cloud.storage import Client
        from requests.adapters import HTTPAdapter

        self._name = bucket
        with self._translated():
            try:
                client = Client(project=None)
            except DefaultCredentialsError:
                if os.environ.get("GOOGLE_APPLICATION_CREDENTIALS"):
                    raise
                client = Client.create_anonymous_client()
            self._bucket = client.bucket(bucket)
        self.anonymous = isinstance(client._credentials, AnonymousCredentials)
        # Or it looks the bucket up in the background, outside the cap on requests.
        client._bucket_metadata_cache = None
        for scheme in ("http://", "https://"):
            client._http.mount(scheme, HTTPAdapter(pool_maxsize=MAX_CONNECTIONS))
        self._once = {"retry": None, "timeout": (CONNECT_TIMEOUT_S, READ_TIMEOUT_S)}

    def list_page(self, prefix: str, token: str | None, after: str) -> Page:
        with self._translated():
            blobs = self._bucket.list_blobs(
                prefix=prefix,
                page_token=token,
                page_size=PAGE_OBJECTS,
                start_offset=after or None,
                **self._once,
            )
            found = [StoredObject(blob.name, blob.size) for blob in next(blobs.pages)]
        return found, blobs.next_page_token

    def size_bytes(self, key: str) -> int:
        blob = self._bucket.blob(key)
        with self._translated():
            blob.reload(**self._once)
        return int(blob.size)

    def read(self, key: str, start: int, length: int) -> bytes:
        with self._translated():
            content: bytes = self._bucket.blob(key).download_as_bytes(
                start=start,
                end=start + length - 1,
                raw_download=True,
                single_shot_download=True,
                checksum=None,
                **self._once,
            )
        return content

    def disconnect(self) -> None:
        self._bucket.client.close()

    @contextmanager
    def _translated(self) -> Iterator[None]:
        from google.api_core.exceptions import GoogleAPICallError
        from google.auth.exceptions import GoogleAuthError
        from requests.exceptions import SSLError
        from urllib3.exceptions import HTTPError

        try:
            yield
        except GoogleAPICallError as error:
            raise RequestError(error.code, type(error).__name__) from error
        except (GoogleAuthError, ValueError) as error:
            raise StokerError(f"Cannot use gs://{self._name}: {error}") from error
        except SSLError as error:
            raise TlsError(error) from error
        except (OSError, HTTPError) as error:
            raise RequestError(None, type(error).__name__) from error
