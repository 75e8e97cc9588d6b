"""Decides which requests the server takes: by their host, by the site that sends them, and by their key."""

import hmac
import ipaddress
import os
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, field
from urllib.parse import urlsplit

from starlette.exceptions import HTTPException
from starlette.requests import Request

from squad_job.errors import InputError, clipped

KEY_VARIABLE = "SQUAD_JOB_API_KEY"
_OPEN_PATHS = ("/", "/ping")  # The page holds nothing of the model or the documents.


@dataclass(frozen=True)
class Access:
    hosts: Collection[str] | None = None  # the names that may reach the server beside loopback ones, or None for any
    key: str | None = field(default=None, repr=False)

    def refusal_of(self, request: Request) -> HTTPException | None:
        if cause := _wrong_origin(request, self.hosts):
            return HTTPException(403, cause)
        if self.key and request.scope["path"] not in _OPEN_PATHS and not _has_key(request, self.key):
            headers = {"WWW-Authenticate": "Bearer", "Connection": "close"}  # The body is never read.
            return HTTPException(401, "The key is missing or wrong. Send Authorization: Bearer KEY.", headers)
        return None


def key_from_environment() -> str | None:
    """Returns the key, if there is to be one. An empty one, as from a secret that failed to load, is an error."""
    if (key := os.environ.get(KEY_VARIABLE)) is None:
        return None
    if not ((key := key.strip()) and key.isascii() and key.isprintable()):
        raise InputError(
            f"{KEY_VARIABLE} is empty, or has characters that no header can hold. Set it to a long random text in "
            "ASCII, or unset it to serve with no key."
        )
    return key


def _has_key(request: Request, key: str) -> bool:
    scheme, _, given = request.headers.get("authorization", "").partition(" ")
    return scheme.lower() == "bearer" and hmac.compare_digest(given.strip().encode(), key.encode())


def allowed_hosts(given: list[str] | None, host_flag: str, address: str) -> set[str] | None:
    """Gives the names that may reach the server. None means any, as a server on a network cannot know its names."""
    if given is None and not is_loopback(address):
        return None
    for name in given or ():
        if not _host_name(name) or "*" in name or "," in name:
            raise InputError(f"--allowed_hosts has {name!r}, which is no host's name. Give one such as qa.example.com.")
    return {_host_name(name) for name in (host_flag, *(given or ()))} - {""}


def _wrong_origin(request: Request, hosts: Collection[str] | None) -> str | None:
    """Says why the request is refused, if it is. Any `Host` passes if `hosts` is None.

    A site can point its own name at this machine, and its requests then look like those of our own page. Only their
    `Host` gives them away.
    """
    host, origin, site = (request.headers.get(name) for name in ("host", "origin", "sec-fetch-site"))
    if host is not None and hosts is not None:
        name = _host_name(host)
        if not (is_loopback(name) or name in hosts):
            return f"The Host {clipped(host)!r} is not this server's. If it should be, name it in --allowed_hosts."
    if request.method == "GET" and request.headers.get("sec-fetch-dest") == "document":
        return None  # A link from elsewhere opens the page.
    if site is not None:
        is_ours = site in ("same-origin", "none")
    elif origin is not None:  # Browsers send Sec-Fetch-Site only over HTTPS and to loopback.
        source = origin.partition("://")[2].lower()
        is_a_proxy = _host_name(source) in (hosts or ()) and not is_loopback(_host_name(source))
        is_ours = source == (host or "").lower() or is_a_proxy
    else:
        is_ours = True
    return None if is_ours else "The request comes from another site's page. Only this server's own page may ask."


def _host_name(host: str) -> str:
    """Gives a `Host` in lower case, without its port or brackets. It is empty for a malformed one."""
    with suppress(ValueError):
        parts = urlsplit(f"//{host}")
        if parts.netloc == host and parts.username is None:
            return (parts.hostname or "").removesuffix(".")
    return ""


def is_loopback(name: str) -> bool:
    try:
        return ipaddress.ip_address(name.removeprefix("::ffff:")).is_loopback
    except ValueError:
        return name.rpartition(".")[2] == "localhost"
