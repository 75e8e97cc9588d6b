"""Refuses cross-site requests, and those made through DNS rebinding."""

import ipaddress
from collections.abc import Collection
from contextlib import suppress
from urllib.parse import urlsplit

from starlette.requests import Request

from squad_job.errors import clipped


def refusal_of(request: Request, allowed_hosts: Collection[str] | None) -> str | None:
    """Says why the request is refused, if it is. Any `Host` passes if `allowed_hosts` is None.

    A site can point its own name at this machine, and its requests then look like those of our own page. Only their
    `Host` gives them away.
    """
    host, origin, site = (request.headers.get(name) for name in ("host", "origin", "sec-fetch-site"))
    if host is not None and allowed_hosts is not None:
        name = host_name(host)
        if not (is_loopback(name) or name in allowed_hosts):
            return f"The Host {clipped(host)!r} is not this server's. If it should be, name it in --allowed_hosts."
    if request.method == "GET" and request.headers.get("sec-fetch-dest") == "document":
        return None  # A link from elsewhere opens the page.
    if site is not None:
        is_ours = site in ("same-origin", "none")
    elif origin is not None:  # Browsers send Sec-Fetch-Site only over HTTPS and to loopback.
        source = origin.partition("://")[2].lower()
        is_a_proxy = host_name(source) in (allowed_hosts or ()) and not is_loopback(host_name(source))
        is_ours = source == (host or "").lower() or is_a_proxy
    else:
        is_ours = True
    return None if is_ours else "The request comes from another site's page. Only this server's own page may ask."


def host_name(host: str) -> str:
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
