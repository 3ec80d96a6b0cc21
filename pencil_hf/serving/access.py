"""Who may use the server: anyone with the API key, or without one only programs on this machine."""

import ipaddress
import secrets
from collections.abc import Mapping
from urllib.parse import urlsplit

from .protocol import ApiError


def check_address(host: str, api_key: str | None) -> None:
    if api_key is not None and not (api_key and api_key.isascii() and api_key.isprintable() and " " not in api_key):
        raise ValueError("an API key is one word of ASCII characters")
    if api_key is None and not is_loopback(host):
        raise ValueError(f"other machines could reach {host!r}, so it needs --api-key or PENCIL_API_KEY")


def check_request(headers: Mapping[str, str], api_key: str | None) -> None:
    if api_key is not None:
        scheme, _, given = headers.get("authorization", "").partition(" ")
        if scheme.lower() != "bearer" or not secrets.compare_digest(given.strip().encode(), api_key.encode()):
            raise ApiError(401, "The API key is missing or wrong. Send it as 'Authorization: Bearer KEY'.")
    # A page in the user's browser reaches loopback too, and gives itself away by one of these.
    elif not all(map(_is_local, ("//" + headers.get("host", "localhost"), headers.get("origin", "//localhost")))):
        raise ApiError(403, "Without an API key, the server answers only to localhost and its pages.")


def is_loopback(host: str) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def _is_local(url: str) -> bool:
    try:
        return is_loopback(urlsplit(url).hostname or "")
    except ValueError:
        return False
