"""How a browser gets in to the console."""

import os
import subprocess
from urllib.parse import urlsplit

import httpx2
import psutil
import pytest

from tests.support.harness import as_root, eventually, write


def send(url, method, path, token=None, **options):
    headers = {"Authorization": f"Bearer {token}"} if token else {}
    headers |= options.pop("headers", {})
    return httpx2.request(method, url.partition("/console/")[0] + path, headers=headers, trust_env=False, **options)


def sign_in(url, **options):
    return send(url, "POST", "/v1/console/sign-in", json={"code": url.partition("#code=")[2]}, **options)


def printed_link(daemon, **env):
    return daemon.cli("console", "--no-browser", env=env).stdout.strip()


def test_a_link_gives_one_admin_token_which_is_not_stored_or_logged(daemon):
    url = printed_link(daemon)
    assert urlsplit(url).netloc == daemon.tcp
    assert sign_in(url, headers={"Origin": "http://other.test"}).status_code == 403
    assert sign_in(url, headers={"Host": "rebound.test"}).status_code == 403
    assert send(url, "GET", "/v1/audit", url.partition("=")[2]).status_code == 401
    token = sign_in(url).json()["token"]
    assert "has been used" in sign_in(url).json()["error"]["message"]
    assert "console_signed_in" in (audit := send(url, "GET", "/v1/audit", token).text)
    assert not any(secret in audit + daemon.output.read_text() for secret in (token, url.partition("=")[2]))
    assert daemon.request("GET", "/v1/tokens") == {"tokens": []}
    assert send(url, "POST", "/v1/console/sign-out", token).status_code == 204
    assert send(url, "GET", "/v1/audit", token).status_code == 401


def test_revoking_a_token_ends_the_links_and_sign_ins_that_it_asked_for(daemon):
    admin = daemon.cli("token", "create", "maker", "--admin").stdout.strip()
    used, unused = (printed_link(daemon, BOXD_URL=f"http://{daemon.tcp}", BOXD_TOKEN=admin) for _ in range(2))
    token = sign_in(used).json()["token"]
    second = sign_in(send(used, "POST", "/v1/console/links", token).json()["url"]).json()["token"]
    others = sign_in(printed_link(daemon)).json()["token"]
    daemon.cli("token", "rm", "maker")
    assert [send(used, "GET", "/v1/servers", each).status_code for each in (token, second, others)] == [401, 401, 200]
    assert sign_in(unused).status_code == 401


def test_a_daemon_with_no_address_opens_a_loopback_port_that_takes_only_sign_ins(start_daemon):
    daemon = start_daemon()

    def addresses():
        return [each.laddr for each in psutil.Process(daemon.process.pid).net_connections() if each.status == "LISTEN"]

    assert addresses() == []
    url, again = printed_link(daemon), printed_link(daemon)
    assert addresses() == [("127.0.0.1", urlsplit(url).port)] == [("127.0.0.1", urlsplit(again).port)]
    stored = daemon.cli("token", "create", "stored", "--admin").stdout.strip()
    tokens = None, stored, sign_in(url).json()["token"]
    assert [send(url, "GET", "/v1/servers", each).status_code for each in tokens] == [401, 401, 200]


@pytest.mark.parametrize("path", ["..%2Ffiles.py", "%2E%2E/%2E%2E/v1/servers", "vendor", "vendor/README.md", "%00"])
def test_only_the_pages_own_files_need_no_token(daemon, path):
    url = f"http://{daemon.tcp}"
    page = send(url, "GET", "/console", follow_redirects=True)
    assert page.headers["content-security-policy"].startswith("default-src 'none'; script-src 'self' 'sha256-")
    assert "unsafe" not in page.headers["content-security-policy"]
    assert send(url, "GET", f"/console/{path}").status_code == 404


def test_the_command_opens_the_users_browser_or_else_prints_the_link(daemon, tmp_path):
    write(tmp_path, {"browser": f'#!/bin/sh\necho "$1" >{tmp_path}/url\n'}).joinpath("browser").chmod(0o755)
    no_desktop = {"DISPLAY": "", "WAYLAND_DISPLAY": "", "BROWSER": ""}
    assert daemon.cli("console", env=no_desktop | {"BROWSER": f"{tmp_path}/browser"}).stdout == ""
    assert sign_in(eventually((tmp_path / "url").read_text).strip()).status_code == 200
    assert sign_in(daemon.cli("console", env=no_desktop).stdout.strip()).status_code == 200


@as_root
@pytest.mark.parametrize("listen", ["127.0.0.1:0", "0.0.0.0:0"])
def test_a_link_on_a_command_line_is_no_use_to_another_user(start_daemon, listen):
    url = start_daemon({"listen": listen}).request("POST", "/v1/console/links", {"uid": 4001})["url"]
    script = (
        "import sys, urllib.request as r; r.build_opener(r.ProxyHandler({})).open(sys.argv[1], sys.argv[2].encode())"
    )
    base, code = url.split("/console/#code=")
    command = ["/usr/bin/python3", "-c", script, f"{base}/v1/console/sign-in", f'{{"code": "{code}"}}']
    tries = [
        subprocess.run(command, user=uid, cwd="/", env={"PATH": os.defpath}, capture_output=True)
        for uid in (4002, 4001)
    ]
    assert b"401" in tries[0].stderr
    assert tries[1].returncode == 0
