"""What an install is given, as far as that can be told without a sandbox."""

import contextlib
import os
from datetime import UTC, datetime, timedelta
from ipaddress import ip_address
from unittest.mock import Mock

import pytest

from boxd.client._personal import daemon_environment
from boxd.errors import BoxdError, InstallFailedError, InvalidSpecError, MountNotAllowedError, ProfileViolationError
from boxd.gate.proxy import ProxySettings
from boxd.gate.refusal import RefusedError
from boxd.gate.upstream import UpstreamConnector
from boxd.model.config import Config, InstallConfig
from boxd.model.installer_variables import CallersEnv, as_headers, from_header
from boxd.model.server import parse_spec
from boxd.policy.hosts import may_reach, rule_for
from boxd.policy.planner import make_plan
from boxd.provision.install import default_indexes
from boxd.provision.install.cutoffs import as_date, earliest
from boxd.provision.install.reach import install_reach
from boxd.provision.install.recipe import check_settings, make_recipe, request_digest
from boxd.provision.install.settings import install_settings
from tests.support.harness import write
from tests.unit.conftest import DOCKER


@pytest.fixture
def settings(tmp_path_factory):
    def make(plan, files=None, env=None, **operators):
        home = write(tmp_path_factory.mktemp("home"), files or {})
        host = {"HOME": str(home)} | {name: value.replace("{}", str(home)) for name, value in (env or {}).items()}
        return install_settings(InstallConfig(env=operators), host, plan.installer_env)

    return make


def digests(plan):
    return request_digest(plan), make_recipe(plan).digest


@pytest.mark.parametrize(
    ("line", "stored"),
    [
        ("uvx --with six tool==1", ("c4f9b50be3d242e2790e5a56198db4d7", "8dc659de100fe41718c3a8f89a90a315")),
        ("npx -y @a/tool", ("8046a2d8e66840374d1e3a15d56e3ece", "abffacbeb9622da785c9b7473d1ee720")),
        (
            "uv run --with six /opt/bin/python3.12 -m app",
            ("0f72c775b10f547a18cadfdb52e0365e", "57f9d87ec8889ce99e1a74e27a277633"),
        ),
    ],
)
def test_a_server_with_no_index_setting_has_the_digests_that_are_stored_already(plan, line, stored):
    assert digests(plan(line, env={"API_KEY": "k", "UV_CACHE_DIR": "/x", "UV_INDEX": ""})) == stored


def test_each_index_and_each_login_has_digests_of_its_own_and_the_other_ecosystems_count_for_nothing(plan):
    envs = [{}, *({"UV_INDEX": url} for url in ("https://a.test", "https://me:1@a.test", "https://me:2@a.test"))]
    assert len({digest for env in envs for digest in digests(plan("uvx tool", env=env))}) == 8
    assert len({digests(plan("npx tool", env=env)) for env in envs}) == 1


def test_nothing_else_of_the_servers_env_reaches_the_installer(plan, settings):
    others = {"API_KEY": "kept-1", "UV_PUBLISH_TOKEN": "kept-2", "HTTPS_PROXY": "http://kept-3", "PIP_TARGET": "kept-4"}
    access = settings(plan("uvx tool", env=others | {"UV_INDEX": "https://own.test"})).for_python()
    assert access.env["UV_INDEX"] == "https://own.test"
    assert "kept-" not in str([access.env, access.files])


@pytest.mark.parametrize(
    ("line", "name"),
    [
        *(("uvx tool", name) for name in ("UV_CONFIG_FILE", "PIP_CONFIG_FILE", "PIP_CONSTRAINT")),
        *(("npx tool", name) for name in ("NPM_CONFIG_USERCONFIG", "npm_config_globalconfig")),
    ],
)
def test_a_file_that_env_names_must_be_under_a_root_and_out_of_the_servers_hands(
    plan, tmp_path, tmp_path_factory, line, name
):
    outside = write(tmp_path_factory.mktemp("outside"), {"file": "# theirs"}) / "file"
    inside = write(tmp_path, {"data/file": "# ours"}) / "data/file"
    (tmp_path / "link").symlink_to(outside)
    (own,) = plan(line, env={name: str(inside)}).installer_env.values()
    assert list(own.files.values()) == ["# ours"]
    for path in (outside, tmp_path / "link"):
        with pytest.raises(MountNotAllowedError, match=f"env.{name}.*outside allowed_mount_roots"):
            plan(line, env={name: str(path)})
    with pytest.raises(MountNotAllowedError, match="the server can write"):
        plan(line, env={name: str(inside)}, mounts=[f"{inside.parent}:rw"])


def test_a_servers_file_can_name_no_further_file_and_none_of_the_daemons_variables(plan, settings, tmp_path):
    files = {"pip.conf": "[global]\nconstraint = /etc/passwd", "npmrc": "registry=https://a.test/${HOSTS_KEY}/${OWN}"}
    write(tmp_path, files)
    python = plan("uvx tool", env={"PIP_CONFIG_FILE": f"{tmp_path}/pip.conf"})
    with pytest.raises(InvalidSpecError, match="cannot be read"):
        check_settings(make_recipe(python), settings(python))
    node = plan("npx tool", env={"NPM_CONFIG_USERCONFIG": f"{tmp_path}/npmrc", "OWN": "own"})
    assert settings(node, env={"HOSTS_KEY": "key"}).npm.registries == {"registry": "https://a.test/${HOSTS_KEY}/own"}


def test_a_spec_cannot_pick_one_of_the_hosts_logins_by_naming_its_host(plan, settings):
    files = {".netrc": "machine a.test login me password netrc-login", ".npmrc": "//a.test/:_authToken=npm-login"}
    python = plan("uvx tool", env={"UV_INDEX": "corp=https://a.test/simple"})
    node = plan("npx tool", env={"npm_config_registry": "https://a.test/"})

    def given(**hosts):
        hosts["UV_INDEX_CORP_PASSWORD"] = "named-login"
        both = settings(python, files, hosts).for_python(), settings(node, files, hosts).for_npm(with_logins=True)
        text = str([(access.env, access.files) for access in both])
        return [login in text for login in ("netrc-login", "named-login", "npm-login")]

    assert given() == [False] * 3
    assert given(UV_INDEX="https://a.test/other", npm_config_registry="https://a.test/") == [True] * 3


def test_another_users_variables_count_as_the_servers_and_name_no_path(plan):
    variables = {"UV_INDEX": "https://a.test", "UV_CONFIG_FILE": "/home/me/uv.toml", "PIP_FIND_LINKS": "/srv/wheels"}

    def planned(is_the_daemons_user):
        spec = parse_spec({"command": "uvx", "args": ["tool"]}).called_with(CallersEnv(variables, is_the_daemons_user))
        return make_plan("name", spec, Config(), [], DOCKER)

    for_another = planned(False)
    assert for_another.installer_env["python"].variables == {"UV_INDEX": "https://a.test"}
    assert (for_another.users_variables, for_another.env) == ({}, {})
    for_its_own = planned(True)
    assert (for_its_own.users_variables, for_its_own.installer_env, for_its_own.env) == (variables, {}, {})


def test_a_callers_paths_are_sent_in_full_and_those_that_npx_adds_are_left_out(tmp_path, monkeypatch):
    monkeypatch.chdir(write(tmp_path, {"c.txt": ""}))
    monkeypatch.setenv("HOME", str(tmp_path))
    by_npx = {"npm_config_userconfig": f"{tmp_path}/.npmrc", "npm_config_globalconfig": f"{tmp_path}/etc/npmrc"}
    (header,) = as_headers(by_npx | {"PIP_CONSTRAINT": "c.txt https://a.test/c.txt", "API_KEY": "k"}).values()
    assert from_header(header) == {"PIP_CONSTRAINT": f"{tmp_path}/c.txt https://a.test/c.txt"}


def test_the_operators_variables_go_to_their_own_ecosystem(plan, settings):
    files = {".npmrc": "registry=https://a.test/\n//a.test/:_authToken=${CORP}"}
    variables = {"CORP": "for-npm-1", "NPM_TOKEN": "for-npm-2", "UV_INDEX_A_PASSWORD": "for-python", "CC": "for-all"}
    found = settings(plan("uvx tool"), files, **variables)

    def given(access):
        return [value for value in variables.values() if value in str([access.env, access.files])]

    assert given(found.for_python()) == ["for-python", "for-all"]
    assert given(found.for_npm(with_logins=True)) == ["for-npm-1", "for-npm-2", "for-all"]
    assert given(found.for_npm(with_logins=False)) == ["for-all"]
    assert found.for_python().env["npm_config_registry"] == "https://a.test/"


@pytest.mark.parametrize(
    ("files", "env"),
    [
        ({"node/etc/npmrc": b"\xef\xbb\xbf; ours\r\nregistry = https://a.test/ ; note\r\n"}, {"PATH": "{}/node/bin"}),
        ({"global": 'registry="https://a.test/"'}, {"NPM_CONFIG_GLOBALCONFIG": "{}/global"}),
        ({".npmrc": "prefix=${HOME}/npm", "npm/etc/npmrc": "registry=https://a.test/"}, {}),
    ],
)
def test_npms_global_config_is_read(tmp_path, files, env):
    write(tmp_path, files | {"node/bin/node": ""})
    (tmp_path / "node/bin/node").chmod(0o755)
    host = {"HOME": str(tmp_path)} | {name: value.replace("{}", str(tmp_path)) for name, value in env.items()}
    assert install_settings(InstallConfig(), host).npm.registries == {"registry": "https://a.test/"}


def test_the_hosts_uv_config_file_is_read_and_must_exist(plan, settings):
    files, planned = {"own.toml": 'index-url = "https://a.test"'}, plan("uvx tool")
    assert settings(planned, files, {"UV_CONFIG_FILE": "{}/own.toml"}).python.default.url == "https://a.test"
    lost = settings(planned, files, {"UV_CONFIG_FILE": "{}/lost.toml"})
    check_settings(make_recipe(plan("npx tool")), lost)
    with pytest.raises(BoxdError, match="UV_CONFIG_FILE"):
        check_settings(make_recipe(planned), lost)


@pytest.mark.parametrize(
    ("files", "line"),
    [
        ({}, "uvx --index file:///srv/simple tool"),
        ({"requirements.txt": "--extra-index-url /srv/simple\nlib"}, "python {}/a.py"),
        ({"pyproject.toml": '[project]\nname="a"\n[[tool.uv.index]]\nurl="file:///srv/simple"'}, "python {}/a.py"),
    ],
)
def test_an_extra_index_on_the_hosts_disk_is_refused_wherever_it_is_named(plan, tmp_path, files, line):
    write(tmp_path, files)
    with pytest.raises(InstallFailedError, match="on the host's disk"):
        make_recipe(plan(line))


def test_the_operator_can_lift_a_restriction_of_the_hosts_and_a_server_cannot(plan, settings):
    host = {"UV_NO_BUILD": "1", "UV_EXCLUDE_NEWER": "3 days"}
    lifted = {"UV_NO_BUILD": "0", "UV_EXCLUDE_NEWER": "false"}
    by_server = settings(plan("uvx tool", env=lifted), env=host).python
    assert (by_server.only_binary, by_server.cutoffs) == ([":all:"], ["3 days"])
    by_operator = settings(plan("uvx tool"), env=host, **lifted).python
    assert (by_operator.only_binary, by_operator.cutoffs) == ([], [])


@pytest.mark.parametrize(
    ("files", "env"),
    [
        ({".config/uv/uv.toml": "no-build = true"}, {"UV_NO_BUILD_PACKAGE": "lib"}),
        ({".config/uv/uv.toml": 'no-build = true\n[pip]\nonly-binary = ["lib"]'}, {}),
        ({".config/uv/uv.toml": 'no-build-package = ["lib"]', ".pip/pip.conf": "[global]\nonly-binary = :all:"}, {}),
    ],
)
def test_a_ban_on_building_one_package_does_not_lift_the_ban_on_all(plan, settings, files, env):
    assert settings(plan("uvx tool"), files, env).python.only_binary == ["lib", ":all:"]


@pytest.mark.parametrize("week", ["1 week", "7 days", "P7D", "P6DT24H", "168h", "6 days, 24 hours ago"])
def test_an_age_is_compared_with_dates_and_can_be_written_as_one(week):
    def days_ago(days):
        return datetime.now(UTC) - timedelta(days)

    assert days_ago(7.1) < datetime.fromisoformat(as_date(week)) < days_ago(6.9)
    assert earliest([days_ago(5).date().isoformat(), week]) == week
    assert earliest([week, "2001-01-01"]) == "2001-01-01"


def test_a_personal_daemon_gets_the_variables_that_the_npmrc_refers_to_and_no_others(tmp_path, monkeypatch):
    write(tmp_path, {"npmrc": "//a.test/:_authToken=${WANTED}\r\n# //b.test/:_authToken=${RETIRED}"})
    for name, value in {
        "NPM_CONFIG_USERCONFIG": f"{tmp_path}/npmrc",
        "WANTED": "1",
        "RETIRED": "2",
        "KEY": "3",
    }.items():
        monkeypatch.setenv(name, value)
    assert daemon_environment().keys() & {"WANTED", "RETIRED", "KEY"} == {"WANTED"}


@pytest.fixture
def reaches(settings):
    """Which of a public, a LAN, a loopback and a link-local address an install may connect to for this host."""

    def find(plan, host, port=443, **env):
        rule = rule_for(install_reach(plan, make_recipe(plan), settings(plan, env=env)).rules, host, port)
        addresses = ("93.184.216.34", "10.0.0.5", "127.0.0.1", "169.254.1.1")
        return "".join("y" if rule and may_reach(rule, ip_address(address)) else "-" for address in addresses)

    return find


def test_by_default_an_install_reaches_the_indexes_anywhere_and_other_hosts_in_public(plan, reaches):
    python = plan("uvx --from git+ssh://git@git.test/a tool --db https://db.test", env={"UV_INDEX": "https://own.test"})
    (default_index,) = default_indexes.python_index()
    for host in (default_index.removeprefix("https://"), "own.test", "usual.test"):
        assert reaches(python, host, PIP_INDEX_URL="https://usual.test/simple") == "yyyy"
    assert reaches(python, "git.test", 22) == "yyyy"
    for host, port in ("db.test", 443), ("git.test", 443), ("other.test", 22), ("10.0.0.5", 80):
        assert reaches(python, host, port) == "y---"
    assert reaches(python, "localhost", 80) == "----"


def test_a_projects_files_open_a_port_on_public_hosts_alone(plan, reaches, tmp_path):
    write(tmp_path, {"requirements.txt": "--index-url https://a.test:8443/simple\nlib"})
    assert reaches(plan("python {}/a.py"), "a.test", 8443) == "y---"


def test_a_bundles_command_opens_no_private_address(reaches, tmp_path):
    digest = "ab" * 32
    write(tmp_path / digest / "files", {"main.py": ""})
    line = {"command": "uvx", "args": ["--index", "https://own.test", "tool"]}
    for box, reached in ({}, "yyyy"), ({"bundle": digest}, "y---"):
        planned = make_plan("name", parse_spec(line | {"box": box}), Config(), [], DOCKER, bundles=tmp_path)
        assert reaches(planned, "own.test") == reached


def test_under_a_lock_a_spec_opens_no_private_address(plan, reaches):
    config = {"profiles": {"default": {"locked": ["install_network"]}}}
    locked = plan("uvx tool", env={"UV_INDEX": "https://own.test"}, config=config, install_network=["indexes"])
    assert reaches(locked, "own.test") == "y---"
    assert reaches(locked, "usual.test", UV_INDEX="https://usual.test") == "yyyy"
    with pytest.raises(ProfileViolationError):
        plan(config=config, install_network=["indexes", "a.test"])


def test_a_ceiling_admits_its_hosts_alone(plan, reaches):
    bounds = {"install_network": ["a.test"]}
    config = {"profiles": {"default": {"defaults": bounds, "ceilings": bounds}}}
    assert reaches(plan("uvx tool", env={"UV_INDEX": "https://own.test"}, config=config), "own.test") == "----"
    for asked in ("indexes", ["indexes", "a.test"]):
        with pytest.raises(ProfileViolationError, match="beyond the hosts"):
            plan(config=config, install_network=asked)
    with pytest.raises(ValueError, match=r"defaults\.network"):
        Config(profiles={"default": {"defaults": {"network": "indexes"}}})


def test_behind_a_proxy_the_default_index_is_asked_where_its_files_are(plan, reaches, monkeypatch):
    assert set(default_indexes.python_file_hosts({}, hosts_certificates())) - {*default_indexes.python_index()}
    monkeypatch.setattr(default_indexes, "python_file_hosts", lambda *_: ["https://files.test"])
    assert reaches(plan("uvx tool"), "files.test") == "y---"
    assert reaches(plan("uvx tool"), "files.test", HTTPS_PROXY="http://proxy.test") == "yyyy"


@pytest.mark.anyio
async def test_another_name_may_lead_to_the_default_indexs_own_address(plan, settings, monkeypatch):
    planned = plan("uvx tool")
    rule = rule_for(install_reach(planned, make_recipe(planned), settings(planned)).rules, "files.test", 443)
    dialled = []

    async def dial(address, port):
        dialled.append((address, port))
        return Mock(), Mock()

    def resolve(host, *_, **__):
        return [(0, 0, 0, "", ("10.0.0.6" if host == "other.test" else "10.0.0.5", 0))]

    monkeypatch.setattr("socket.getaddrinfo", resolve)
    monkeypatch.setattr("asyncio.open_connection", dial)
    with contextlib.closing(UpstreamConnector(ProxySettings({}))) as outward:
        await outward.connect(rule, "files.test", 443)
        for host, port in ("other.test", 443), ("files.test", 22):
            with pytest.raises(RefusedError):
                await outward.connect(rule, host, port)
    assert dialled == [("10.0.0.5", 443)]


def test_a_token_in_an_indexs_path_stays_with_its_own_installer(plan, settings):
    token = "q7Lw2Zp9Xv4Kc8Rt1Nb6"
    env = {"PIP_INDEX_URL": f"https://a.test/{token}/simple", "npm_config_registry": f"https://b.test/{token}n/"}
    found = settings(plan("uvx tool"), env=env)
    for_python, for_npm = found.for_python(), found.for_npm(with_logins=True)
    assert f"a.test/{token}" in str(for_python.env)
    assert f"b.test/{token}" in str(for_npm.files)
    assert f"b.test/{token}" not in str([for_python.env, for_python.files])
    assert f"a.test/{token}" not in str([for_npm.env, for_npm.files])
    assert token not in str(found.without_logins())


def test_a_host_whose_name_looks_random_is_not_taken_for_a_token(plan, settings):
    host = "http://a1b2c3d4e5f6a7b8c9d0.test:8080"
    env = {"PIP_INDEX_URL": f"{host}/q7Lw2Zp9Xv4Kc8Rt1Nb6/simple", "HTTPS_PROXY": host.replace("//", "//me:hunter@")}
    shared = settings(plan("uvx tool"), env=env).without_logins()
    assert (shared["PIP_INDEX_URL"], shared["HTTPS_PROXY"]) == (f"{host}/withheld/simple", host)


def test_the_default_index_is_asked_for_again_after_a_failure(monkeypatch):
    monkeypatch.setattr(default_indexes, "_cached_origins", {})
    with monkeypatch.context() as hurried:
        hurried.setattr(default_indexes, "_TIMEOUT_SEC", 0)
        assert default_indexes.python_index() == []
    assert default_indexes.python_index()


def hosts_certificates():
    return install_settings(InstallConfig(), os.environ).files.get("ca.pem", "")


def test_the_installer_gets_only_a_proxy_that_the_gate_cannot_speak_to(plan, settings, reaches, monkeypatch):
    monkeypatch.setattr(default_indexes, "python_file_hosts", lambda *_: [])
    planned = plan("uvx tool")
    for proxy, is_the_installers in ("http://proxy.test:3128", False), ("socks5h://proxy.test:3128", True):
        reach = install_reach(planned, make_recipe(planned), settings(planned, env={"ALL_PROXY": proxy}))
        assert reach.installer_uses_proxy == is_the_installers
        assert reaches(planned, "proxy.test", 3128, ALL_PROXY=proxy) == ("yyyy" if is_the_installers else "----")


@pytest.mark.parametrize(
    ("line", "release"),
    [
        ("/usr/bin/python3.12 -m a", "3.12"),
        ("{}/.venv/bin/python -m a", "3.10"),
        ("{}/.venv/bin/server", "3.10"),
        ("{}/conda/bin/python -m a", "3.9"),
        ("/opt/versions/3.8.2/bin/python3 -m a", "3.8"),
        ("uv run python3.12 -m a", "3.12"),
        ("uv run --python .venv python -m a", "3.10"),
        ("uvx --python {}/.venv/bin/python tool", "3.10"),
        ("uvx -p cpython@3.12 tool", "3.12"),
        ("/usr/bin/python3 -m a", None),
        ("python -m a", None),
    ],
)
def test_the_release_of_python_that_a_command_asks_for(plan, tmp_path, line, release):
    write(tmp_path, {".venv/pyvenv.cfg": b"home = /x\r\nversion_info = 3.10.4.final.0\r\n", "conda/bin/python3.9": ""})
    (tmp_path / "conda/bin/python").symlink_to("python3.9")
    assert plan(line, cwd=str(tmp_path)).python_release == release


def test_a_request_that_only_uv_can_weigh_is_put_to_it_though_nothing_is_to_be_installed(plan):
    assert not make_recipe(plan("uv run python -m a")).parts
    assert make_recipe(plan("uv run --python >=3.12 python -m a")).parts[0].python == ">=3.12"
    assert plan("uvx tool", env={"UV_PYTHON": "3.12.1"}).python_release == "3.12"
