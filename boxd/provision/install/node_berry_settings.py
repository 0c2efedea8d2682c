"""Translates npm's settings for Yarn 2 and later, which reads no .npmrc."""

import base64
import binascii
from collections.abc import Mapping
from typing import Any
from urllib.parse import urlsplit

from boxd.provision.install.npm_settings import DEFAULT_REGISTRY, NpmSettings


def berry_settings(npm: NpmSettings, env: Mapping[str, str], *, with_logins: bool) -> dict[str, Any]:
    """Return the content of the .yarnrc.yml for the installer's HOME. `env` has the installer's variables."""
    scopes = {}
    logins = {}
    plain_http_hosts = []
    for key, url in npm.registries.items():
        if key != DEFAULT_REGISTRY:
            scopes[key.partition(":")[0].removeprefix("@")] = {"npmRegistryServer": url}
        if url.startswith("http://"):
            plain_http_hosts.append(urlsplit(url).hostname)
        login = _login(npm, url) if with_logins else {}
        if login:
            logins[url.rstrip("/")] = {**login, "npmAlwaysAuth": True}

    settings = {
        "npmRegistryServer": npm.registries.get(DEFAULT_REGISTRY),
        "npmScopes": scopes,
        "npmRegistries": logins,
        "unsafeHttpWhitelist": plain_http_hosts,
        "httpProxy": env.get("HTTP_PROXY") or npm.proxies.get("proxy"),
        "httpsProxy": env.get("HTTPS_PROXY") or npm.proxies.get("https-proxy"),
    }
    return {key: value for key, value in settings.items() if value} | {"enableScripts": not npm.has_script_policy}


def _login(npm: NpmSettings, url: str) -> dict[str, str]:
    """Return the login that npm would send to a registry: that of the longest address which the registry is under."""
    address = "//" + url.partition("//")[2].rstrip("/") + "/"
    fields = {}
    for key in sorted(npm.logins, key=len):
        location, _, name = key.rpartition(":")
        if address.startswith(location.rstrip("/") + "/"):
            fields[name] = npm.logins[key]

    if "_authToken" in fields:
        return {"npmAuthToken": fields["_authToken"]}
    if "_auth" in fields:
        return {"npmAuthIdent": fields["_auth"]}
    try:
        pair = fields["username"].encode() + b":" + base64.b64decode(fields["_password"])
    except (KeyError, binascii.Error):
        return {}
    return {"npmAuthIdent": base64.b64encode(pair).decode()}
