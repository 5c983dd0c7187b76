"""The S3 requests behind a `BucketStore`, and what each refusal means."""

import base64
import hashlib
import io
import os
import re
from collections.abc import Iterator
from contextlib import closing
from functools import partial
from typing import Any

from mithril_ckpt._native import crc32c
from mithril_ckpt.storage.retry import NO_QUOTA, NO_SPACE
from mithril_ckpt.storage.s3_client import S3Client

_GET_PART_BYTES = 1 << 20
_SMALL_BYTES = 256 << 10
_SEND_BUFFER_BYTES = 16 << 10  # A body that fits a new socket's buffer is sent without a wait.
_CHECKSUM_HEADERS = ("content-md5", "x-amz-checksum-", "x-amz-sdk-checksum-")
_EXPRESS_SUFFIXES = ("--x-s3", "--xa-s3")  # Of S3 Express's buckets and their access points.

_RENEWABLE = {"ExpiredToken", "ExpiredTokenException", "TokenRefreshRequired", "RequestExpired"}
# The codes that AWS's SDKs take for throttling.
_THROTTLING = {
    *("SlowDown", "Throttling", "ThrottlingException", "ThrottledException", "TooManyRequestsException"),
    *("RequestThrottled", "RequestThrottledException", "RequestLimitExceeded", "BandwidthLimitExceeded"),
    *("LimitExceededException", "ProvisionedThroughputExceededException", "EC2ThrottledException"),
    *("TransactionInProgressException", "PriorRequestNotComplete"),
}
_TRANSIENT = {
    *("InternalError", "ServiceUnavailable", "RequestTimeout", "OperationAborted", "BadDigest"),
    *("ConditionalRequestConflict", "IncompleteBody", "IDPCommunicationError"),
    *("XAmzContentSHA256Mismatch", "XAmzContentChecksumMismatch"),
}
_CHECK_CREDENTIALS = "Check the credentials in storage_options or the AWS environment variables."
_CHECK_SERVICE = "Check the service, the network and storage_options['endpoint_url']."
_CHECK_OPTIONS = "Check storage_options against what the service supports."
_ALLOW_KMS = "Allow kms:GenerateDataKey and kms:Decrypt on the bucket's key, and check that it is enabled."
_CURES = {
    "AccessDenied": "Allow s3:GetObject, PutObject, DeleteObject and ListBucket for these credentials.",
    "InvalidAccessKeyId": _CHECK_CREDENTIALS,
    "SignatureDoesNotMatch": _CHECK_CREDENTIALS,
    "InvalidToken": _CHECK_CREDENTIALS,
    "RequestTimeTooSkewed": "Set this machine's clock.",
    "XMinioStorageFull": NO_SPACE,
    "QuotaExceeded": NO_QUOTA,
    "NotImplemented": "Use a service that supports conditional writes (If-None-Match) and these options.",
}


class S3Driver:
    """The `Driver` for s3://. It owns an `S3Client`, and any thread may call it.

    One plain request per object: no multipart uploads, no caches, and no call that makes a bucket.
    """

    def __init__(self, url: str, options: dict[str, Any]) -> None:
        self._bucket, _, path = url.removeprefix("s3://").partition("/")
        self._prefix = f"{path}/" if path else ""
        is_express = self._bucket.endswith(_EXPRESS_SUFFIXES)
        # On S3 Express, a second client would open a second session.
        self._client = S3Client(options, partial(_adjust_headers, is_express), one_client=is_express)

    def write(self, key: str, data: bytes | memoryview, **condition: str) -> None:
        # Released on return, so that the traceback of a failed upload cannot keep a slot mapped.
        with memoryview(data) as outer, outer.cast("B") as view:
            body = bytes(view) if len(view) <= _SMALL_BYTES else _ViewReader(view)
            is_long = len(view) > _SEND_BUFFER_BYTES
            self._client.call("put_object", long_upload=is_long, **self._object(key), Body=body, **condition)

    def write_unless_taken(self, key: str, data: bytes) -> None:
        try:
            self.write(key, data, IfNoneMatch="*")
        except Exception as error:
            if _refusal(error)[1] != 412:
                raise

    def get(self, key: str, limit_bytes: int) -> bytes | None:
        parts = list(self.stream(key, None, limit_bytes, _GET_PART_BYTES))
        return b"".join(parts) if parts else None

    def stream(self, key: str, offset: int | None, nbytes: int, part_bytes: int) -> Iterator[bytes]:
        """With no `offset`, the request names no range."""
        span: dict[str, Any] = {} if offset is None else {"Range": f"bytes={offset}-{offset + nbytes - 1}"}
        try:
            reply = self._client.call("get_object", **self._object(key), **span)
        except Exception as error:
            code, status, _ = _refusal(error)
            if status == 416:  # The range starts past the end.
                yield b""
            elif code != "NoSuchKey":  # A bare 404 may be a gateway's, or be about the bucket.
                raise
            return
        with closing(reply["Body"]) as body:
            sent = re.match(r"bytes (\d+)-(\d+)/", reply.get("ContentRange", ""))
            if offset and (not sent or int(sent[1]) != offset):
                raise ConnectionError("the reply is not the range that was asked for")
            for done in range(0, nbytes, part_bytes):
                part, wanted = b"", min(part_bytes, nbytes - done)
                while len(part) < wanted and (more := body.read(wanted - len(part))):
                    part += more
                is_short = len(part) < wanted
                # botocore notices this only in a reply that has a Content-Length.
                if is_short and sent and done + len(part) < int(sent[2]) + 1 - int(sent[1]):
                    raise ConnectionError("the reply broke off")
                yield part
                if is_short:
                    return

    def keys(self, folder: str, deep: bool) -> dict[str, object]:
        prefix = f"{self._prefix}{folder}/" if folder else self._prefix
        query: dict[str, Any] = {"Prefix": prefix} if deep else {"Prefix": prefix, "Delimiter": "/"}
        found: dict[str, object] = {}
        # Not botocore's paginator, which takes a listing that breaks off for a whole one.
        while True:
            page = self._client.call("list_objects_v2", Bucket=self._bucket, **query)
            # A gateway's own "200 OK" parses as a listing with nothing in it.
            if "IsTruncated" not in page:
                raise ConnectionError("the reply is not an S3 listing")
            # Keys that end in a slash are the folder markers that consoles make.
            objects = (item for item in page.get("Contents", ()) if not item["Key"].endswith("/"))
            found |= {item["Key"]: (item.get("Size"), item.get("ETag")) for item in objects}
            found |= {item["Prefix"][:-1]: None for item in page.get("CommonPrefixes", ())}
            if not page["IsTruncated"]:
                return {key[len(prefix) :]: stamp for key, stamp in found.items() if len(key) > len(prefix)}
            if page.get("NextContinuationToken") in (None, query.get("ContinuationToken")):
                raise ConnectionError("the listing breaks off with no way to go on")
            query["ContinuationToken"] = page["NextContinuationToken"]

    def delete(self, keys: list[str]) -> None:
        batch = {"Objects": [{"Key": self._prefix + key} for key in keys], "Quiet": True}
        reply = self._client.call("delete_objects", Bucket=self._bucket, Delete=batch)
        refused = [item for item in reply.get("Errors", ()) if item.get("Code") != "NoSuchKey"]
        if refused:
            worst = min(refused, key=lambda item: _is_transient(item.get("Code") or ""))
            raise _KeysRefused(worst, len(refused))

    def explain(self, error: Exception) -> tuple[str, str, bool]:
        code, status, message = _refusal(error)
        cause = f"{code}: {message}" if code else f"{type(error).__name__}: {error}"
        if isinstance(error, ImportError):
            return cause, "Repair the S3 libraries: pip install --upgrade botocore urllib3.", False
        from botocore import exceptions
        from botocore.parsers import ResponseParserError
        from urllib3.exceptions import HTTPError

        if (
            "Invalid header value" in cause
        ):  # It goes on to quote the header, escaped beyond `redact`'s reach.
            return "a credential or an option holds a line break", _CHECK_CREDENTIALS, False
        if isinstance(error, exceptions.ConnectionClosedError) and "error" in error.kwargs:
            cause += f" {error.kwargs['error']}"  # botocore says "closed" of a stalled upload too.
        if self.is_throttling(error):
            return cause, _CHECK_SERVICE, True
        if (code.startswith("KMS.") and status < 500) or (code == "AccessDenied" and "kms:" in message):
            self._client.renew()
            return cause, _ALLOW_KMS, False
        if code == "NoSuchBucket":
            return "the bucket does not exist", f"Create the bucket {self._bucket}, or fix the root.", False
        if code in _RENEWABLE or isinstance(error, exceptions.CredentialRetrievalError):
            self._client.renew()
            return cause, "Renew the credentials; a profile or a role is read again by itself.", True
        if status in (401, 403) or code == "InvalidToken" or isinstance(error, exceptions.NoCredentialsError):
            self._client.renew()  # so that the caller's next try sees a repaired credentials file
            return cause, _CURES.get(code, _CHECK_CREDENTIALS), False
        if code in _CURES:
            return cause, _CURES[code], False
        if code or status:
            transient = _is_transient(code) or status in (408, 409) or status >= 500
            return cause, _CHECK_SERVICE if transient or status == 404 else _CHECK_OPTIONS, transient
        if "CERTIFICATE_VERIFY_FAILED" in cause:
            return cause, "Name the authority's certificate in AWS_CA_BUNDLE.", False
        if (
            isinstance(error, exceptions.SSLError | exceptions.ConnectionClosedError)
            and "No such file" in cause
        ):
            return cause, "Check the files that verify, client_cert and AWS_CA_BUNDLE name.", True
        network = (OSError, HTTPError, exceptions.ConnectionError, exceptions.HTTPClientError)
        if isinstance(error, (*network, exceptions.IncompleteReadError, ResponseParserError)):
            return cause, _CHECK_SERVICE, True
        return cause, _CHECK_OPTIONS, False

    def is_throttling(self, error: Exception) -> bool:
        code, status, _ = _refusal(error)
        return status == 429 or _is_throttling(code)

    def _object(self, key: str) -> dict[str, Any]:
        return {"Bucket": self._bucket, "Key": self._prefix + key}


class _ViewReader:
    """A file over a memoryview, for botocore to upload. `io.BytesIO` would copy all of it first."""

    def __init__(self, view: memoryview) -> None:
        self.view = view
        self._at = 0

    def __len__(self) -> int:
        return len(self.view)

    def tell(self) -> int:
        return self._at

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._at = offset + (0, self._at, len(self.view))[whence]
        return self._at

    def read(self, size: int | None = -1) -> bytes:
        part = bytes(self.view[self._at : None if size is None or size < 0 else self._at + size])
        self._at += len(part)
        return part


class _KeysRefused(Exception):
    """A bulk delete answered 200, with a list of the keys that it left."""

    def __init__(self, item: dict[str, str], count: int) -> None:
        message = f"{count} not deleted, such as {item.get('Key')}: {item.get('Message')}"
        self.response = {"Error": {"Code": item.get("Code") or "InternalError", "Message": message}}


def _refusal(error: Exception) -> tuple[str, int, str]:
    """The S3 error code, HTTP status and message; empty if the service did not answer."""
    response = getattr(error, "response", None)
    if not isinstance(response, dict):
        return "", 0, ""
    details = response.get("Error", {})
    status = response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
    return details.get("Code") or "", status, details.get("Message") or f"HTTP {status}"


def _is_throttling(code: str) -> bool:
    return code.removeprefix("KMS.") in _THROTTLING  # S3 passes on the refusals of KMS.


def _is_transient(code: str) -> bool:
    return code in _TRANSIENT or _is_throttling(code)


def _adjust_headers(is_express: bool, request: Any, **_: object) -> None:
    """Give a body a checksum for the service to check: one only, since R2 refuses two."""
    if request.method not in ("PUT", "POST"):
        return
    headers = request.headers
    body = request.data.getvalue() if isinstance(request.data, io.BytesIO) else request.data
    if isinstance(body, bytes):
        del headers["Expect"]  # A small body is not worth the wait for 100 Continue.
    # botocore's own: on every bulk delete, and on an upload if the user has asked for one.
    given = [name for name in headers if name.lower().startswith(_CHECKSUM_HEADERS)]
    if is_express:
        # It refuses an MD5, and takes a CRC32C, which is cheap enough for chunks too.
        if not given and isinstance(body, bytes | _ViewReader):
            crc = crc32c(body if isinstance(body, bytes) else body.view)
            headers["x-amz-checksum-crc32c"] = base64.b64encode(crc.to_bytes(4)).decode()
    # Some S3 look-alikes refuse a bulk delete that has only the newer checksums.
    elif isinstance(body, bytes) and (request.method == "POST" or not given):
        for name in (*given, "Content-MD5"):
            del headers[name]
        headers["Content-MD5"] = base64.b64encode(hashlib.md5(body, usedforsecurity=False).digest()).decode()
