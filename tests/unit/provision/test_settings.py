import base64

import pytest

from boxd.errors import InvalidConfigError
from boxd.model.config import InstallConfig
from boxd.provision.install.settings import install_settings
from boxd.telemetry.redactor import MAX_LINE_CHARS, Redactor
from tests.support.harness import write


@pytest.fixture
def settings(tmp_path):
    def make(files, env=None, **config):
        return install_settings(InstallConfig(**config), {"HOME": str(write(tmp_path, files)), **(env or {})})

    return make


def everything_in(access):
    return str([access.env, access.files])


@pytest.mark.parametrize(
    ("files", "env"),
    [
        ({".config/pip/pip.conf": b"\xef\xbb\xbf[global]\r\nindex_url = https://h/simple\r\n"}, {"PIP_INDEX_URL": ""}),
        ({".config/uv/uv.toml": '[[index]]\nurl = "https://h/simple"\ndefault = true'}, {}),
        ({".config/uv/uv.toml": '[pip]\nindex-url = "https://h/simple"'}, {}),
        ({}, {"PIP_INDEX_URL": "https://h/simple"}),
        ({}, {"UV_INDEX_URL": "https://h/simple"}),
    ],
)
def test_an_index_that_is_set_for_one_installer_serves_both(settings, files, env):
    found = settings(files, env).for_python().env
    assert found["UV_DEFAULT_INDEX"] == found["PIP_INDEX_URL"] == "https://h/simple"


def test_the_operators_setting_wins_over_the_hosts(tmp_path):
    own = InstallConfig(env={"PIP_INDEX_URL": "https://own/simple", "https_proxy": "http://own:1"})
    found = install_settings(own, {"HOME": str(tmp_path), "UV_DEFAULT_INDEX": "https://h", "HTTPS_PROXY": "http://h"})
    env = found.for_python().env
    assert (env["UV_DEFAULT_INDEX"], env["HTTPS_PROXY"]) == ("https://own/simple", "http://own:1")


def test_only_the_credentials_of_the_indexes_in_use_are_taken(settings):
    files = {
        ".npmrc": "@a:registry=https://npm.h/\n//npm.h/:_authToken=${WANTED}\n//public.h/:_authToken=for-publishing\n",
        ".netrc": "machine py.h login me password wanted-too\nmachine git.h login me password for-git\n",
    }
    env = {"WANTED": "wanted-token", "PIP_INDEX_URL": "https://py.h/simple", "AWS_SECRET_ACCESS_KEY": "for-aws"}
    found = settings(files, env)
    given = everything_in(found.for_python()) + everything_in(found.for_npm(with_logins=True))
    assert {"wanted-token", "wanted-too"} <= found.secrets
    assert [text in given for text in ("wanted-token", "wanted-too")] == [True, True]
    assert [text for text in ("for-publishing", "for-git", "for-aws") if text in given] == []


def test_settings_that_cannot_be_read_are_refused_rather_than_replaced_by_the_public_index(settings):
    with pytest.raises(InvalidConfigError, match="ca_file"):
        settings({}, ca_file="/missing.pem")
    with pytest.raises(InvalidConfigError) as error:
        settings({".pip/pip.conf": "index-url = https://me:hunter2@h/simple"})
    assert "pip.conf" in error.value.message
    assert "hunter2" not in error.value.message


def test_a_log_line_is_masked_before_it_is_cut_and_cannot_drive_a_terminal():
    redactor = Redactor(["1", "first line\nsecond line", 'say "hunter2"'])
    assert redactor.redact('1 second line {"k": "say \\"hunter2\\""}') == '1 *** {"k": "***"}'
    assert "first" not in redactor.redact("x" * (MAX_LINE_CHARS - 6) + "first line" + "x" * 50)
    assert redactor.redact("\x1b[31mred\x1b[0m\x1b]0;title\x07\r\tend") == "red]0;title\tend"


def test_a_gate_follows_npms_proxy_unless_a_variable_names_another(settings):
    files = {".npmrc": "proxy=http://npm:1\nnoproxy=a.test"}
    from_npm = settings(files).proxies(for_npm=True)
    assert (from_npm["HTTPS_PROXY"], from_npm["NO_PROXY"]) == ("http://npm:1", "a.test")
    assert settings(files, {"https_proxy": "http://own:2"}).proxies(for_npm=True)["HTTPS_PROXY"] == "http://own:2"
    assert not settings(files).proxies(for_npm=False)["HTTPS_PROXY"]


@pytest.mark.parametrize("user", ["", "a", "ab", "abc"])
def test_a_secret_is_masked_wherever_it_starts_in_base64(user):
    header = base64.b64encode(f"{user}:tok_ABCDEFGH12345 and more".encode()).decode()
    assert len(Redactor(secrets=["tok_ABCDEFGH12345"]).redact(header)) <= len(header) - 18


def test_a_line_of_a_secret_is_masked_without_its_indentation():
    assert Redactor(secrets=["key:\n    first-line\n"]).redact("got first-line") == "got ***"


def test_a_directory_of_wheels_that_the_host_names_twice_is_dropped_with_one_note(settings):
    python = settings({".config/uv/uv.toml": 'find-links = ["/wheels"]\n[pip]\nfind-links = ["/wheels"]'}).python
    assert python.problems == []
    assert python.links == []
    assert len(python.notes) == 1


def test_a_default_index_on_the_hosts_disk_is_refused_though_it_is_also_a_directory_of_wheels(settings):
    python = settings({}, {"PIP_INDEX_URL": "/wheels", "PIP_FIND_LINKS": "/wheels"}).python
    assert "is not an http(s) address" in python.problems[0].message
