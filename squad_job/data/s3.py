"""Reads and writes objects on S3, or on any server that speaks its protocol (AWS_ENDPOINT_URL)."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from squad_job.config.paths import SQUAD_FOLDER
from squad_job.errors import InputError
from squad_job.runtime import watchdog
from squad_job.runtime.files import fingerprint, whole_file
from squad_job.runtime.plugins import import_extra


class NoSuchObject(InputError):
    """Says that the object does not exist, or that we may not read it."""


def is_url(name: str | None) -> bool:
    return bool(name and name.startswith("s3://"))


def read_object(url: str, check_size: Callable[[int], None] = lambda size: None) -> bytes:
    """Downloads an object. `check_size` gets its length first, and may raise to refuse it."""
    with _client_for(url, "read") as (client, bucket, key):
        response = client.get_object(Bucket=bucket, Key=key)
        check_size(response["ContentLength"])
        chunks = []
        for chunk in response["Body"].iter_chunks(1 << 20):
            chunks.append(chunk)
            watchdog.progress()
        return b"".join(chunks)


def copy_of(url: str, prefix: Path) -> Path:
    """Returns the path of the local copy that `prepare` makes of an object."""
    return prefix / SQUAD_FOLDER / "s3" / fingerprint(url)[:16]


def keep_copy(url: str, prefix: Path) -> None:
    content = read_object(url)
    with whole_file(copy_of(url, prefix)) as partial:
        partial.write_bytes(content)


def write_object(url: str, path: Path) -> None:
    with _client_for(url, "write") as (client, bucket, key):
        client.upload_file(str(path), bucket, key, Callback=lambda _: watchdog.progress())


@contextmanager
def _client_for(url: str, verb: str) -> Iterator[tuple[Any, str, str]]:
    boto3, errors = (import_extra(module, "s3", f"Using {url}") for module in ("boto3", "botocore.exceptions"))
    bucket, _, key = url.removeprefix("s3://").partition("/")
    try:
        yield boto3.Session().client("s3"), bucket, key
    except (errors.BotoCoreError, errors.ClientError, boto3.exceptions.Boto3Error) as error:
        code = (getattr(error, "response", None) or {}).get("Error", {}).get("Code")
        is_denied = verb == "read" and code == "AccessDenied"
        doubt = " Without s3:ListBucket, S3 says the same of an object that does not exist." * is_denied
        raise (NoSuchObject if code == "NoSuchKey" or is_denied else InputError)(
            f"Cannot {verb} {url}: {' '.join(str(error).split())}{doubt} Check the URL, your AWS credentials, and "
            "AWS_ENDPOINT_URL if the server is not Amazon's."
        ) from None
