"""Fetches the files of a runtime, with an install's proxies and certificates, and only from where it may reach."""

import shutil
import ssl
from pathlib import Path
from urllib.parse import unquote, urljoin, urlsplit

from boxd.diagnostics import BoxKey, Fix, SetOption
from boxd.errors import ImageUnavailableError
from boxd.gate import Refusal
from boxd.gate.proxy import HTTP_PORT, HTTPS_PORT, ProxySettings
from boxd.model.config import MEGABYTE
from boxd.model.hosts import LOCALHOST, entry_for
from boxd.policy.hosts import rule_for
from boxd.policy.plan import Plan
from boxd.provision.install.addresses import without_credentials
from boxd.provision.install.settings import CA_FILE, InstallSettings
from boxd.tasks import in_thread

MAX_ARCHIVE_MB = 512
MAX_LIST_MB = 32

_PORTS = {"http": HTTP_PORT, "https": HTTPS_PORT}
_MAX_REDIRECTS = 10
_CONNECT_TIMEOUT_SEC = 10
_SILENCE_TIMEOUT_SEC = 60


class OutOfReachError(ImageUnavailableError):
    """The host of a download did not answer, it or a firewall refused, or `install_network` does not allow it."""


class Downloader:
    """Downloads for one plan. `setting` is the key under [install] that names a mirror for them."""

    def __init__(self, plan: Plan, settings: InstallSettings, setting: str) -> None:
        self._plan = plan
        self._proxies = ProxySettings(settings.proxies(for_npm=True))
        self._certificates = settings.files.get(CA_FILE)
        self._advice = f"Check the network, or {setting} under [install] in boxd.toml, which names a mirror."

    async def save(self, url: str, path: Path, max_mb: int) -> None:
        """Write what is at an address, or at a path of the host, to a file. This raises ImageUnavailableError."""
        if url.startswith(("/", "file://")):
            await in_thread(self._copy, url, path, max_mb)
            return

        for _ in range(_MAX_REDIRECTS):
            location = await self._get(url, path, max_mb)
            if location is None:
                return
            if url.startswith("https:") and not location.startswith("https:"):
                raise self._failure(url, "it redirects to an address without TLS")
            url = location
        raise self._failure(url, "it redirects too often")

    def _copy(self, url: str, path: Path, max_mb: int) -> None:
        source = Path(url if url.startswith("/") else unquote(urlsplit(url).path))
        if not source.is_file():
            raise self._failure(url, "there is no such file")
        if source.stat().st_size > max_mb * MEGABYTE:
            raise self._failure(url, f"it is larger than {max_mb} MB")
        shutil.copyfile(source, path)

    async def _get(self, url: str, path: Path, max_mb: int) -> str | None:
        """Make one request, and return where it redirects to if it does."""
        # Most daemons never download a runtime, and so need not load this library.
        import httpx2

        host, port = self._destination(url)
        self._check_that_it_is_allowed(host, port)
        proxy = None if host == "localhost" else self._proxies.proxy_for(host, port)
        if proxy and "://" not in proxy:
            proxy = f"http://{proxy}"

        try:
            async with (
                httpx2.AsyncClient(
                    verify=await in_thread(ssl.create_default_context, cadata=self._certificates),
                    proxy=proxy,
                    trust_env=False,
                    timeout=httpx2.Timeout(_SILENCE_TIMEOUT_SEC, connect=_CONNECT_TIMEOUT_SEC),
                ) as client,
                client.stream("GET", url, headers={"Accept-Encoding": "identity"}) as response,
            ):
                if response.has_redirect_location:
                    return urljoin(url, response.headers["Location"])
                if not response.is_success:
                    reason = f"the answer was HTTP {response.status_code}"
                    raise OutOfReachError(_cannot_download(url, reason), self._advice)
                with path.open("wb") as file:
                    async for chunk in response.aiter_bytes():
                        file.write(chunk)
                        if file.tell() > max_mb * MEGABYTE:
                            raise self._failure(url, f"it is larger than {max_mb} MB")
        except (httpx2.RequestError, httpx2.InvalidURL, ImportError, ValueError) as error:
            # A proxy's address that is not valid gives a ValueError, and a SOCKS proxy an ImportError.
            reason = without_credentials(str(error)).rstrip(".") or type(error).__name__
            raise OutOfReachError(_cannot_download(url, reason), self._advice) from None
        return None

    def _destination(self, url: str) -> tuple[str, int]:
        try:
            parts = urlsplit(url)
            if parts.hostname and parts.scheme in _PORTS:
                host = "localhost" if parts.hostname == str(LOCALHOST) else parts.hostname
                return host, parts.port or _PORTS[parts.scheme]
        except ValueError:
            pass
        raise self._failure(url, "that is no address with https://, http:// or file://")

    def _check_that_it_is_allowed(self, host: str, port: int) -> None:
        """Raise unless an install of this plan could reach the host. The makers and their mirrors count as indexes."""
        plan = self._plan
        if plan.install_network or plan.install_indexes:
            return
        rule = rule_for(plan.install_hosts or (), host, port)
        # A rule that ties the name to an address allows only that address, and this download would look the name up.
        if rule and (rule.address is None or host == "localhost"):
            return

        ceiling = plan.network_ceilings["install_network"]
        message = f"It would be downloaded from {entry_for(host, port)}, which box.install_network does not allow."
        fixes: tuple[Fix, ...] = (SetOption(BoxKey.INSTALL_NETWORK, "indexes", purpose="To allow it"),)
        if plan.install_hosts is not None or ceiling.locked:
            notice = Refusal(message, entry_for(host, port)).explained(ceiling, None)
            message = notice.message
            fixes = notice.fixes
        raise OutOfReachError(message, fixes=fixes)

    def _failure(self, url: str, reason: str) -> ImageUnavailableError:
        return ImageUnavailableError(_cannot_download(url, reason), self._advice)


def _cannot_download(url: str, reason: str) -> str:
    return f"Could not download {without_credentials(url)}: {reason}."
