"""Which package is installed where a private index and the user's mirror both have its name."""

import json

import pytest

from boxd.provision.install import default_indexes
from tests.e2e.sandbox.indexes.conftest import version_of
from tests.e2e.sandbox.test_install import NODE_PROBE, VERSION, js
from tests.support.harness import RefusedError, write
from tests.support.index import TOKEN, Index, sdist

pytestmark = pytest.mark.backend_independent

JS_VERSION = {"js": "exports.version"}


def run(daemon, command, params, options=(), **how):
    """What a probe answers when `boxd run` starts it."""
    asked = json.dumps({"jsonrpc": "2.0", "id": 1, "method": "run", "params": params})
    return json.loads(daemon.cli("run", *options, "--", *command, input=asked + "\n", **how).stdout)["result"]


def python(code, name):
    return {"code": f"result = {code}", "variables": {"name": name}}


def needing(package, more=""):
    return f'[project]\nname = "a"\nversion = "1"\ndependencies = ["{package}"]\n{more}'


def reaching(index):
    return ["--install-network", "indexes", "--install-network", index.host.replace("127.0.0.1", "localhost")]


def in_a_project(daemon, private, files, command):
    box = {"install_network": ["indexes", private.host.replace("127.0.0.1", "localhost")]}
    program, *args = command.split()
    return daemon.add({"command": program, "args": args, "cwd": str(daemon.project(files)), "box": box})


@pytest.mark.parametrize("option", ["-i", "--default-index", "--index", "--extra-index-url"])
def test_an_index_in_the_command_wins_over_the_users(daemon, private, tool, option):
    name = daemon.add({"command": "uvx", "args": [option, private.python_url, tool]})
    assert version_of(daemon, name, tool) == "1.0"


def test_an_index_in_the_command_leaves_the_users_extra_one_in_use(daemon, private, set_up, tool):
    set_up("config/uv/uv.toml", f'[[index]]\nurl = "{private.python_url}"')
    name = daemon.add({"command": "uvx", "args": ["--index", f"{private.python_url}/empty", tool]})
    assert version_of(daemon, name, tool) == "1.0"


@pytest.mark.parametrize(
    ("command", "lines"),
    [
        ("uv run probe.py", '[[tool.uv.index]]\nurl = "URL"'),
        ("uv run probe.py", '[tool.uv]\nextra-index-url = ["URL"]'),
        ("poetry run python probe.py", '[[tool.poetry.source]]\nname = "corp"\nurl = "URL"'),
        ("pdm run python probe.py", '[[tool.pdm.source]]\nname = "corp"\nurl = "URL"'),
    ],
)
def test_a_projects_extra_index_wins_over_the_users(daemon, public, private, set_up, tool, command, lines):
    set_up("config/uv/uv.toml", f'[[index]]\nurl = "{public.url}/simple"')
    files = {"pyproject.toml": needing(tool, lines.replace("URL", private.python_url))}
    assert version_of(daemon, in_a_project(daemon, private, files, command), tool) == "1.0"


@pytest.mark.parametrize(
    "lines", ['[[tool.pdm.source]]\nname = "pypi"\nurl = "URL"', '[tool.uv.pip]\nindex-url = "URL"']
)
def test_a_projects_default_index_is_found_in_each_form(daemon, private, tool, lines):
    files = {"pyproject.toml": needing(tool, lines.replace("URL", private.python_url))}
    assert version_of(daemon, in_a_project(daemon, private, files, "python3 probe.py"), tool) == "1.0"


def test_a_source_for_some_packages_is_neither_skipped_nor_asked_for_all(daemon, private, tool):
    def with_a_source(named_by_the_dependency):
        lines = f'[tool.poetry.dependencies]\n{tool} = {{ source = "{named_by_the_dependency}" }}\n'
        lines += f'[[tool.poetry.source]]\nname = "corp"\nurl = "{private.python_url}"\npriority = "explicit"'
        return in_a_project(daemon, private, {"pyproject.toml": needing(tool, lines)}, "poetry run python probe.py")

    assert version_of(daemon, with_a_source("PyPI"), tool) == "9.0"
    name = with_a_source("corp")
    with pytest.raises(RefusedError, match="only some packages from the source corp"):
        daemon.prepare(name)
    daemon.cli("edit", name, "--env", f"UV_INDEX={private.python_url}")
    assert version_of(daemon, name, tool) == "1.0"


@pytest.mark.parametrize("other", ['[tool.uv]\nextra-index-url = ["URL"]', '[tool.uv.pip]\nindex-url = "URL"'])
def test_a_projects_index_table_comes_before_its_other_indexes(daemon, public, private, tool, other):
    lines = other.replace("URL", public.python_url) + f'\n[[tool.uv.index]]\nurl = "{private.python_url}"'
    name = in_a_project(daemon, private, {"pyproject.toml": needing(tool, lines)}, "uv run probe.py")
    assert version_of(daemon, name, tool) == "1.0"


def test_uv_run_does_not_take_the_index_under_pip(daemon, private, tool):
    files = {"pyproject.toml": needing(tool, f'[tool.uv.pip]\nindex-url = "{private.python_url}"')}
    assert version_of(daemon, in_a_project(daemon, private, files, "uv run probe.py"), tool) == "9.0"


def test_a_project_gets_no_login_by_taking_the_name_of_the_users_index(start_daemon, public, private, tool, tmp_path):
    login = {"UV_INDEX_CORP_USERNAME": "user", "UV_INDEX_CORP_PASSWORD": TOKEN, "UV_CONFIG_FILE": f"{tmp_path}/uv.toml"}
    daemon = start_daemon({}, login)
    files = {"pyproject.toml": needing(tool, f'[[tool.uv.index]]\nname = "corp"\nurl = "{private.url}/simple"')}

    write(tmp_path, {"uv.toml": f'[[index]]\nname = "corp"\nurl = "{public.url}/simple"'})
    with pytest.raises(RefusedError):
        daemon.prepare(in_a_project(daemon, private, files, "uv run probe.py"))
    assert not private.downloads(tool)
    write(tmp_path, {"uv.toml": ""})
    assert version_of(daemon, in_a_project(daemon, private, files, "uv run probe.py"), tool) == "1.0"


@pytest.mark.parametrize("place", ["pip.conf", "requirements.txt"])
def test_the_public_index_is_asked_last_where_pips_option_makes_it_an_extra_one(start_daemon, tmp_path, place):
    private = Index("127.0.0.1")
    private.publish("six", "0.1")
    the_public_one = f"{default_indexes.python_index()[0]}/simple"
    files = {"pip.conf": "", "requirements.txt": "six\niniconfig\n"}
    if place == "pip.conf":
        files[place] = f"[global]\nindex-url = {private.python_url}\nextra-index-url = {the_public_one}\n"
    else:
        files[place] += f"-i {private.python_url}\n--extra-index-url {the_public_one}\n"
    daemon = start_daemon({}, {"PIP_CONFIG_FILE": str(write(tmp_path, files) / "pip.conf")})
    peer = daemon.open(in_a_project(daemon, private, files, "python3 probe.py"))
    assert peer.value(VERSION, name="six") == "0.1"
    assert peer.value("__import__('iniconfig').__name__") == "iniconfig"
    private.close()


def test_boxd_run_follows_the_index_of_its_own_environment_and_keeps_it_from_the_server(daemon, private, tool):
    assert run(daemon, ["uvx", tool], python(VERSION, tool)) == "9.0"
    asked = python(f"{VERSION}, str(os.environ)", tool)
    version, variables = run(daemon, ["uvx", tool], asked, env={"UV_INDEX": private.python_url})
    assert (version, TOKEN in variables) == ("1.0", False)


def test_boxd_run_follows_the_files_and_the_scopes_that_its_environment_names(daemon, public, private, tool, tmp_path):
    write(tmp_path, {"uv.toml": f'index-url = "{private.python_url}"', "npmrc": private.npmrc})
    assert run(daemon, ["uvx", tool], python(VERSION, tool), env={"UV_CONFIG_FILE": "uv.toml"}, cwd=tmp_path) == "1.0"
    assert run(daemon, ["npx", tool], JS_VERSION, env={"NPM_CONFIG_USERCONFIG": f"{tmp_path}/npmrc"}) == "1.0.0"

    for index, version in (private, "1.0.0"), (public, "9.0.0"):
        index.publish_npm(f"@corp/{tool}", version, code=NODE_PROBE, bin="index.js")
    scope = {"npm_config_@corp:registry": private.python_url.replace("/simple", "/npm/")}
    assert run(daemon, ["npx", f"@corp/{tool}"], JS_VERSION, env=scope) == "1.0.0"


def test_boxd_run_obeys_a_restriction_in_its_environment(daemon, public, lib):
    public.publish_npm(lib, "1.0.0", code=NODE_PROBE, bin="index.js", scripts={"postinstall": "touch ran"})
    has_run = {"js": "require('fs').existsSync(__dirname + '/ran')"}
    assert run(daemon, ["npx", lib], has_run) is True
    assert run(daemon, ["npx", lib], has_run, env={"npm_config_ignore_scripts": "true"}) is False


def test_the_callers_default_index_wins_over_the_daemons_under_any_name(start_daemon, public, private, tool):
    daemon = start_daemon({}, {"UV_DEFAULT_INDEX": public.python_url})
    callers = {"UV_DEFAULT_INDEX": "", "PIP_INDEX_URL": private.python_url}
    assert run(daemon, ["uvx", tool], python(VERSION, tool), env=callers) == "1.0"


def test_only_the_daemons_own_user_can_open_a_login_of_its_netrc(start_daemon, lib, tmp_path):
    index = Index("127.0.0.1", tokens=None)
    reads_netrc = "SEEN = subprocess.run('cat ~/.netrc', shell=True, capture_output=True, text=True).stdout"
    index.publish_file(lib, *sdist(lib, reads_netrc))
    netrc = write(tmp_path, {"netrc": "machine 127.0.0.1 login me password unrelated-login"}) / "netrc"
    daemon = start_daemon({"listen": "127.0.0.1:0"}, {"NETRC": str(netrc)})
    command = ["python3", str(daemon.project({"requirements.txt": lib}) / "probe.py")]
    callers = {"UV_INDEX": f"{index.url}/simple"}
    seen = python("__import__(name).SEEN", lib)

    assert "unrelated-login" in run(daemon, command, seen, env=callers)
    token = daemon.request("POST", "/v1/tokens", {"name": "other", "scope": "admin"})["token"]
    with_a_token = {"BOXD_URL": f"http://{daemon.tcp}", "BOXD_TOKEN": token}
    assert run(daemon, command, seen, env=callers | with_a_token) == ""
    index.close()


def test_npx_follows_the_npmrc_of_a_directory_that_the_server_is_not_given(daemon, private, tool, tmp_path):
    project = write(tmp_path, {"package.json": "{}", ".npmrc": private.npmrc, "src/a.js": ""})
    assert run(daemon, ["npx", tool], JS_VERSION) == "9.0.0"
    unlisted = daemon.cli("run", "--", "npx", tool, input="", cwd=project, check=False)
    assert "--install-network localhost:" in unlisted.stderr

    asked = {"js": f"[exports.version, require('fs').existsSync('{project}/.npmrc'), JSON.stringify(process.env)]"}
    version, sees_the_file, variables = run(daemon, ["npx", tool], asked, reaching(private), cwd=project / "src")
    assert (version, sees_the_file, TOKEN in variables) == ("1.0.0", False, False)

    daemon.cli("add", tool, *reaching(private), "--", "npx", tool, cwd=project)
    (project / ".npmrc").unlink()
    assert js(daemon.open(tool), "exports.version") == "1.0.0"


def test_a_projects_line_for_a_token_does_not_replace_the_users_login(daemon, public, tool, tmp_path):
    write(tmp_path, {".npmrc": f"registry={public.url}/npm/\n//{public.host}/npm/:_authToken=${{NPM_TOKEN}}\n"})
    assert run(daemon, ["npx", tool], JS_VERSION, cwd=tmp_path) == "9.0.0"


def test_uv_run_follows_a_uv_toml_though_it_installs_nothing_else_of_that_directory(daemon, private, tool):
    uv_toml = {"uv.toml": f'[[index]]\nurl = "{private.python_url}"'}
    command = ["uv", "run", "--no-project", "--with", tool, tool]
    assert run(daemon, command, python(VERSION, tool)) == "9.0"
    assert run(daemon, command, python(VERSION, tool), reaching(private), cwd=daemon.project(uv_toml)) == "1.0"
    name = in_a_project(daemon, private, uv_toml, f"uv run --no-project --with {tool} probe.py")
    assert version_of(daemon, name, tool) == "1.0"


def test_a_script_follows_its_projects_index_and_no_other_edit_installs_again(daemon, private, tool):
    pyproject = needing("unused", f'[[tool.uv.index]]\nurl = "{private.python_url}"')
    script = daemon.project({"pyproject.toml": pyproject}) / "probe.py"
    script.write_text(f'# /// script\n# dependencies = ["{tool}"]\n# ///\n{script.read_text()}')
    daemon.cli("add", tool, *reaching(private), "--", "uv", "run", script)
    assert version_of(daemon, tool, tool) == "1.0"
    before = daemon.environments()
    write(script.parent, {"pyproject.toml": pyproject.replace("unused", "other")})
    assert version_of(daemon, tool, tool) == "1.0"
    assert daemon.environments() == before


def test_an_install_from_before_the_user_named_an_index_serves_only_the_saved_server_that_has_it(
    daemon, private, set_up, tool
):
    spec = {"command": "uvx", "args": [tool]}
    old = daemon.add(spec)
    assert version_of(daemon, old, tool) == "9.0"
    assert run(daemon, ["uvx", tool], python(VERSION, tool)) == "9.0"

    set_up("config/uv/uv.toml", f'[[index]]\nurl = "{private.python_url}"')
    assert version_of(daemon, daemon.add(spec), tool) == "1.0"
    assert run(daemon, ["uvx", tool], python(VERSION, tool)) == "1.0"
    assert version_of(daemon, old, tool) == "9.0"
    assert f"boxd update {old}" in daemon.log(old)

    set_up("config/uv/uv.toml", "")
    assert run(daemon, ["uvx", tool], python(VERSION, tool)) == "1.0"
