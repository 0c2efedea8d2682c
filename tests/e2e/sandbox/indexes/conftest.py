"""A daemon whose user has settings for a mirror, and a private index beside that."""

import os
import secrets

import pytest

from tests.e2e.sandbox.test_install import NODE_PROBE, RUN_PROBE, VERSION
from tests.support.harness import Daemon, write
from tests.support.index import TOKEN, Index

OTHER_TOKEN = "other-token-81be44a0"
NPM_LOGIN = "npm-login-3d9a77c2"
PYTHON_LOGIN = "python-login-60fe12b9"


@pytest.fixture(scope="module")
def public():
    """It stands in for the public index, and is on the host's loopback like all here."""
    index = Index("127.0.0.1", tokens=(PYTHON_LOGIN, NPM_LOGIN))
    yield index
    index.close()


@pytest.fixture(scope="module")
def private():
    index = Index("127.0.0.1", tokens=(TOKEN, OTHER_TOKEN))
    yield index
    index.close()


def users_files(public):
    return {
        "config/pip/pip.conf": f"[global]\nindex-url = {public.url}/simple\n",
        "config/uv/uv.toml": "",
        "netrc": f"machine 127.0.0.1 login user password {PYTHON_LOGIN}\n",
        "npmrc": f"registry={public.url}/npm/\n//{public.host}/npm/:_authToken={NPM_LOGIN}\n",
    }


def users_variables(folder):
    cleared = {name: "" for name in os.environ if name.lower().startswith(("pip_", "uv_", "npm_config_"))}
    cleared |= {name: "" for name in os.environ if name.lower().endswith("_proxy")}
    named = {"XDG_CONFIG_HOME": "config", "NETRC": "netrc", "NPM_CONFIG_USERCONFIG": "npmrc"}
    return cleared | {name: str(folder / path) for name, path in named.items()}


@pytest.fixture(scope="module")
def module_daemon(tmp_path_factory, backend):
    folder = tmp_path_factory.mktemp("d")
    no_retries = {"UV_HTTP_RETRIES": "0", "npm_config_fetch_retries": "0"}
    daemon = Daemon(folder, {"install": {"env": no_retries}}, users_variables(folder), backend=backend).start()
    yield daemon
    daemon.stop()


@pytest.fixture(autouse=True)
def set_up(module_daemon, public):
    """Each test starts from the same files of the daemon's user, and can add lines to them."""
    usual = users_files(public)
    write(module_daemon.home.parent, usual)
    return lambda path, lines: write(module_daemon.home.parent, {path: usual[path] + lines})


@pytest.fixture
def lib():
    return f"lib{secrets.token_hex(4)}"


@pytest.fixture
def tool(public, private, lib):
    """A private package, and a newer public one of the same name."""
    for index, version in (private, "1.0"), (public, "9.0"):
        index.publish(lib, version, code=RUN_PROBE, scripts=[lib])
        index.publish_npm(lib, f"{version}.0", code=NODE_PROBE, bin="index.js")
    return lib


def version_of(daemon, name, tool):
    return daemon.open(name).value(VERSION, name=tool)
