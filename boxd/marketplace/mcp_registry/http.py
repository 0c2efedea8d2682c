"""The HTTP requests to a registry: its token, the redirects that may be followed, and bounds on its replies."""

import asyncio
from collections.abc import Mapping
from http import HTTPStatus
from typing import Self
from urllib.parse import urlsplit

import httpx2

from boxd.errors import RegistryUnavailableError
from boxd.model.config import MEGABYTE, RegistryConfig

REPLY_TIMEOUT_SEC = 30
MAX_REPLY_MB = 4

_CONNECT_TIMEOUT_SEC = 10
_MAX_REDIRECTS = 5
_CHECK_THE_URL = "Check `url` under [registry] in boxd.toml."
_CHECK_THE_NETWORK = "Check the daemon's network and proxy, and `url` under [registry] in boxd.toml. Then try again."
_TRY_LATER = "Try again later. Servers that are installed do not need the registry."


class RegistryHttp:
    """An HTTP client for one registry, to use with `async with`. Making it reads files, so do that in a thread.

    Its errors quote nothing of a reply, in which a registry may repeat the token.
    """

    def __init__(self, config: RegistryConfig, token: str | None) -> None:
        self._api_url = config.api_url
        self._host = urlsplit(config.url).netloc
        self._token_secret = config.token_secret
        # A compressed body could grow past any bound.
        headers = {"Accept": "application/json", "Accept-Encoding": "identity"}
        if token:
            headers["Authorization"] = f"Bearer {token}"
        try:
            self._client = httpx2.AsyncClient(
                headers=headers,
                timeout=httpx2.Timeout(None, connect=_CONNECT_TIMEOUT_SEC),
                # These two are reached without the daemon's proxy.
                mounts={"all://localhost": None, "all://127.0.0.1": None},
            )
        except (httpx2.InvalidURL, ImportError, OSError, ValueError):
            # The library's own message may have a proxy's password.
            advice = "Check HTTPS_PROXY, ALL_PROXY and SSL_CERT_FILE in the daemon's variables."
            raise self.failure("cannot be reached with the daemon's proxy or certificates", advice) from None

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self._client.aclose()

    async def get(self, path: str, query: Mapping[str, str]) -> bytes | None:
        """Return the body at a path of the API, or None if there is nothing. Raises RegistryUnavailableError."""
        try:
            async with asyncio.timeout(REPLY_TIMEOUT_SEC):
                return await self._follow(httpx2.URL(self._api_url + path, params=query))
        except TimeoutError:
            raise self.failure(f"did not answer within {REPLY_TIMEOUT_SEC} s", _TRY_LATER) from None
        except httpx2.ConnectTimeout:
            reason = f"cannot be reached: no connection within {_CONNECT_TIMEOUT_SEC} s"
            raise self.failure(reason, _CHECK_THE_NETWORK) from None
        except (httpx2.ConnectError, httpx2.ProxyError) as error:
            raise self.failure(f"cannot be reached: {str(error).rstrip('.')}", _CHECK_THE_NETWORK) from None
        except (httpx2.RequestError, httpx2.InvalidURL, UnicodeError):
            raise self.failure("broke off its reply, or sent one that is not valid", _CHECK_THE_NETWORK) from None

    def failure(self, what_it_did: str, advice: str = _CHECK_THE_URL) -> RegistryUnavailableError:
        """An error whose message is a sentence about the registry."""
        return RegistryUnavailableError(f"The registry at {self._host} {what_it_did}.", advice)

    def not_a_registry(self) -> RegistryUnavailableError:
        """The error for a reply that is not of the registry's API, such as a web page."""
        return RegistryUnavailableError(
            f"{self._api_url}/servers does not answer like an MCP registry.", _CHECK_THE_URL
        )

    async def _follow(self, url: httpx2.URL) -> bytes | None:
        for _ in range(_MAX_REDIRECTS):
            async with self._client.stream("GET", url) as response:
                if response.status_code == HTTPStatus.NOT_FOUND:
                    return None
                if not response.has_redirect_location:
                    self._check_status(response)
                    return await self._read_body(response)
                url = self._redirect_target(response)
        raise self.failure("redirects in a loop")

    def _redirect_target(self, response: httpx2.Response) -> httpx2.URL:
        """The operator chose one origin, so neither the token nor a request goes to another."""
        source = response.request.url
        target = source.join(response.headers["location"])
        if (target.scheme, target.netloc) != (source.scheme, source.netloc) or target.userinfo:
            raise self.failure(
                f"redirects to {target.scheme}://{target.netloc.decode()}",
                "If it has moved there, correct `url` under [registry] in boxd.toml. If it wants a login, set "
                "`token_secret` there.",
            )
        return target

    def _check_status(self, response: httpx2.Response) -> None:
        status = response.status_code
        if status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
            if self._token_secret:
                advice = f"Store one that is valid with `boxd secret set {self._token_secret}`."
                raise self.failure(f"refused the token (HTTP {status})", advice)
            advice = "If it needs a token, name a secret as `token_secret` under [registry] in boxd.toml."
            raise self.failure(f"refused boxd (HTTP {status})", advice)
        if status == HTTPStatus.TOO_MANY_REQUESTS:
            seconds = response.headers.get("retry-after", "")
            advice = f"Try again in {seconds} s." if seconds.isdecimal() and len(seconds) < 7 else _TRY_LATER
            raise self.failure(f"has had too many requests (HTTP {status})", advice)
        if response.is_server_error:
            raise self.failure(f"is down (HTTP {status})", _TRY_LATER)
        if not response.is_success:
            is_search = "search" in response.request.url.params
            advice = f"Some registries search only for words of three letters or more. {_CHECK_THE_URL}"
            raise self.failure(f"refused the request (HTTP {status})", advice if is_search else _CHECK_THE_URL)

    async def _read_body(self, response: httpx2.Response) -> bytes:
        if response.headers.get("content-encoding", "identity") != "identity":
            raise self.failure("compressed its reply, though it was asked not to")
        body = bytearray()
        async for chunk in response.aiter_raw():
            body += chunk
            if len(body) > MAX_REPLY_MB * MEGABYTE:
                raise self.failure(f"sent a reply of more than {MAX_REPLY_MB} MB")
        return bytes(body)
