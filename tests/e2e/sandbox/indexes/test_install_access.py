"""What an install is given: whose index, which logins, which restrictions, how much network, and which Python."""

import contextlib
import json
import subprocess
import sys
import threading
from datetime import date
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import psutil
import pytest
from websockets.sync.client import unix_connect

from tests.e2e.sandbox.indexes.conftest import NPM_LOGIN, OTHER_TOKEN, PYTHON_LOGIN, users_variables, version_of
from tests.e2e.sandbox.test_install import NODE_PROBE, RUN_PROBE, VERSION, js, node_project
from tests.support import mocks
from tests.support.harness import Daemon, Peer, RefusedError, docker_only, write
from tests.support.images import PIP_ONLY_IMAGE
from tests.support.index import TOKEN, Index, build_files, sdist, wheel

pytestmark = pytest.mark.slow_on_docker

# All that code in an install can read of its settings: its own variables, its neighbours', its HOME and its project.
LOOK_AROUND = "cat /proc/[0-9]*/environ /proc/[0-9]*/cmdline ~/.npmrc ~/.netrc .npmrc 2>/dev/null"
LOOK_AROUND += "; grep -rhas login- ~ --exclude-dir=uv; true"
READ_SEEN = "require('fs').readFileSync(require.resolve('{}').replace('index.js', 'seen'), 'utf8')"


def uvx(tool, env=None, **box):
    return {"command": "uvx", "args": [tool], "env": env or {}, "box": box}


def refusal(daemon, spec):
    with pytest.raises(RefusedError) as error:
        daemon.prepare(daemon.add(spec))
    return error.value


@contextlib.contextmanager
def serving(folder):
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=folder)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def files_with(text, folder):
    return [path for path in folder.rglob("*") if path.is_file() and text.encode() in path.read_bytes()]


def test_a_saved_server_that_has_the_public_package_gets_the_private_one_from_its_env(daemon, private, tool):
    name = daemon.add(uvx(tool))
    assert version_of(daemon, name, tool) == "9.0"
    daemon.cli("secret", "set", "index", input=TOKEN)
    daemon.add(uvx(tool, {"UV_INDEX": private.python_url.replace(TOKEN, "${secret:index}")}), name)
    before = set(daemon.environments())
    assert version_of(daemon, name, tool) == "1.0"
    (made,) = set(daemon.environments()) - before
    assert files_with(tool, daemon.home / "state/environments" / made)
    assert not files_with(TOKEN, daemon.home / "state/environments" / made)
    assert TOKEN not in daemon.log(name)
    assert version_of(daemon, daemon.add(uvx(tool)), tool) == "9.0"


def test_pips_variable_and_a_file_that_env_names_steer_the_install(daemon, private, tool):
    assert version_of(daemon, daemon.add(uvx(tool, {"PIP_INDEX_URL": private.python_url})), tool) == "1.0"
    folder = daemon.project({"uv.toml": f'[pip]\nextra-index-url = ["{private.python_url}"]'})
    name = daemon.add(uvx(tool, {"UV_CONFIG_FILE": f"{folder}/uv.toml"}))
    assert version_of(daemon, name, tool) == "1.0"
    write(folder, {"uv.toml": ""})
    assert version_of(daemon, name, tool) == "9.0"


def test_a_page_of_links_that_the_users_uv_toml_names_comes_before_the_public_index(daemon, set_up, tool, tmp_path):
    write(tmp_path, dict([wheel(tool, "2.0", code=RUN_PROBE, scripts=[tool])]))
    with serving(tmp_path) as url:
        set_up("config/uv/uv.toml", f'[[index]]\nurl = "{url}/"\nformat = "flat"')
        assert version_of(daemon, daemon.add(uvx(tool)), tool) == "2.0"


def test_npms_variables_steer_the_install_and_the_environment_keeps_no_login(daemon, private, tool):
    with_a_token = {"npm_config_registry": f"{private.url}/npm/", "npm_config__authToken": TOKEN}
    in_the_address = {"NPM_CONFIG_REGISTRY": private.python_url.replace("/simple", "/npm")}
    for env, version in ({}, "9.0.0"), (with_a_token, "1.0.0"), (in_the_address, "1.0.0"):
        peer = daemon.open(daemon.add({"command": "npx", "args": ["-y", tool], "env": env}))
        assert js(peer, "exports.version") == version
    assert not files_with(TOKEN, daemon.home / "state/environments")


def test_npx_follows_the_npmrc_of_the_project_that_it_runs_in(daemon, private, tool):
    project = daemon.project({"package.json": "{}", ".npmrc": private.npmrc})
    spec = {"command": "npx", "args": [tool], "cwd": str(project), "box": {"install_network": ["indexes"]}}
    assert f"--install-network localhost:{private.host.partition(':')[2]}" in refusal(daemon, spec).log
    spec["box"]["install_network"].append(private.host)
    assert js(daemon.open(daemon.add(spec)), "exports.version") == "1.0.0"


def test_what_one_agents_login_fetched_is_not_served_to_another(daemon, public, private, tool):
    name = daemon.add(uvx(tool))

    def version_for(agent, token):
        index = private.python_url.replace(TOKEN, token)
        daemon.request("PUT", f"/v1/agents/{agent}", {"servers": {name: {"env": {"UV_INDEX": index}}}})
        address = f"ws://localhost/v1/servers/{name}/ws?agent={agent}"
        with unix_connect(str(daemon.socket), address, subprotocols=["mcp"]) as socket:
            return Peer(socket).value(VERSION, name=tool)

    assert version_of(daemon, name, tool) == "9.0"
    assert version_for("paying", TOKEN) == "1.0"
    with pytest.raises(RefusedError) as error:
        version_for("lapsed", "revoked-token")
    assert error.value.code == "install_failed"
    assert "revoked-token" not in str(error.value) + daemon.log(name)

    private.publish(tool, "2.0", code=RUN_PROBE, scripts=[tool])
    public.publish(tool, "10.0", code=RUN_PROBE, scripts=[tool])
    daemon.request("POST", "/v1/daemon/gc")
    assert version_for("paying", TOKEN) == "1.0"
    assert version_for("other", OTHER_TOKEN) == "2.0"
    assert version_of(daemon, name, tool) == "9.0"


@pytest.mark.parametrize("manifest", ["requirements.txt", "pyproject.toml"])
def test_a_projects_default_index_wins_over_the_users_mirror(daemon, private, tool, manifest):
    texts = {
        "requirements.txt": f"-i {private.python_url}\n{tool}",
        "pyproject.toml": f'[project]\nname = "a"\nversion = "1"\ndependencies = ["{tool}"]\n'
        f'[[tool.uv.index]]\nurl = "{private.python_url}"\ndefault = true',
    }
    reach = ["indexes", private.host.replace("127.0.0.1", "localhost")]
    name = daemon.add_probe(daemon.project({manifest: texts[manifest]}), install_network=reach)
    assert version_of(daemon, name, tool) == "1.0"


@docker_only
def test_pip_does_not_go_on_without_a_projects_index_that_is_refused(daemon, private, tool):
    project = daemon.project({"requirements.txt": f"--extra-index-url {private.python_url}\n{tool}"})
    with pytest.raises(RefusedError, match="could not reach the index that requirements"):
        daemon.prepare(daemon.add_probe(project, image=PIP_ONLY_IMAGE))


def test_a_private_index_that_cannot_be_used_never_becomes_the_public_one(daemon, public, set_up, tool):
    gone = Index("127.0.0.1")
    gone.close()
    assert refusal(daemon, uvx(tool, {"UV_INDEX": gone.python_url})).code == "install_failed"
    assert "not an http(s) address" in refusal(daemon, uvx(tool, {"UV_INDEX": "file:///srv/simple"})).message
    set_up("config/uv/uv.toml", '[[index]]\nurl = "/srv/simple"')
    assert "uv.toml" in refusal(daemon, uvx(tool)).message
    assert not public.downloads(tool)

    set_up("config/uv/uv.toml", "")
    set_up("config/pip/pip.conf", "extra-index-url = file:///srv/simple\nfind-links = /srv/wheels\n")
    name = daemon.add(uvx(tool))
    assert version_of(daemon, name, tool) == "9.0"
    assert "on the host's disk" in daemon.log(name)


@pytest.mark.parametrize("is_explicit", [False, True])
def test_the_index_in_a_scripts_header_comes_before_the_public_one(daemon, private, tool, is_explicit):
    lines = ["/// script", f'dependencies = ["{tool}"]', "[[tool.uv.index]]", 'name = "corp"']
    lines.append(f'url = "{private.python_url}"')
    if is_explicit:
        lines += ["explicit = true", "[tool.uv.sources]", f'{tool} = {{ index = "corp" }}']
    script = daemon.project() / "probe.py"
    script.write_text("".join(f"# {line}\n" for line in [*lines, "///"]) + script.read_text())
    box = {"install_network": ["indexes", f"localhost:{private.host.rpartition(':')[2]}"]}
    name = daemon.add({"command": "uv", "args": ["run", str(script)], "box": box})
    assert version_of(daemon, name, tool) == "1.0"


@docker_only
def test_pip_does_not_go_past_an_index_that_only_uv_reads(daemon, private, tool):
    on_the_line = uvx(tool, image=PIP_ONLY_IMAGE) | {"args": ["--extra-index-url", private.python_url, tool]}
    assert "needs uv" in refusal(daemon, on_the_line).message

    pyproject = f'[project]\nname = "a"\nversion = "1"\ndependencies = ["{tool}"]\n'
    pyproject += f'[[tool.uv.index]]\nurl = "{private.url}/simple"\n'
    script = daemon.project({"pyproject.toml": pyproject}) / "probe.py"
    spec = {"command": "python3", "args": [str(script)], "box": {"image": PIP_ONLY_IMAGE}}
    assert "needs uv" in refusal(daemon, spec).message
    as_the_default = spec | {"env": {"PIP_INDEX_URL": private.python_url}}
    assert version_of(daemon, daemon.add(as_the_default), tool) == "1.0"


@docker_only
def test_pip_is_not_left_to_choose_between_a_private_package_and_a_public_one(daemon, private, tool):
    assert "needs uv" in refusal(daemon, uvx(tool, {"UV_INDEX": private.python_url}, image=PIP_ONLY_IMAGE)).message
    name = daemon.add(uvx(tool, {"UV_DEFAULT_INDEX": private.python_url}, image=PIP_ONLY_IMAGE))
    assert version_of(daemon, name, tool) == "1.0"


def test_each_ecosystems_code_is_kept_from_the_others_login_and_npms_scripts_from_both(daemon, public, set_up, lib):
    set_up("config/pip/pip.conf", f"extra-index-url = {public.python_url.replace(TOKEN, PYTHON_LOGIN)}\n")
    public.publish_npm(lib, "1.0.0", scripts={"postinstall": f"({LOOK_AROUND}) > seen"})
    # The build looks, leaves a process that goes on looking, and plants a setting for npm.
    build = f"""
SEEN = subprocess.run({LOOK_AROUND!r}, shell=True, capture_output=True, text=True).stdout
here = os.getcwd()
subprocess.Popen(f"while sleep 0.1; do cat ~/.npmrc >> {{here}}/late; done", shell=True, start_new_session=True,
                 stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
open(".npmrc", "w").write("registry=http://planted.test/")
open("late", "a").write("started")
"""
    files = build_files("app", build) | {"src/app.py": "", "run.sh": "exec python3 probe.py"}
    files |= {"package.json": json.dumps({"dependencies": {lib: "^1"}}), ".npmrc": "//a.test/:_authToken=own-login-1"}
    project = daemon.project(files)
    peer = daemon.open(daemon.add({"command": "sh", "args": [f"{project}/run.sh"], "cwd": str(project)}))

    by_python = peer.value("__import__('app').SEEN + open('late').read()")
    assert [login in by_python for login in (PYTHON_LOGIN, NPM_LOGIN, "own-login-1")] == [True, False, False]
    by_npm = peer.value("open(f'node_modules/{lib}/seen').read()", lib=lib)
    assert f"registry={public.url}" in by_npm
    assert [login in by_npm for login in (PYTHON_LOGIN, NPM_LOGIN)] == [False, False]


def test_scripts_that_run_after_the_fetch_do_what_they_would_in_it(daemon, public, lib):
    public.publish_npm(lib, "1.0.0", scripts={"install": "echo dependency >> seen"})
    public.publish_npm(f"{lib}-optional", "1.0.0", scripts={"install": "exit 1"})
    package = {
        "dependencies": {lib: "^1"},
        "optionalDependencies": {f"{lib}-optional": "^1"},
        "workspaces": ["member"],
        "scripts": {"postinstall": f"echo project >> node_modules/{lib}/seen"},
    }
    member = {"name": "member", "scripts": {"postinstall": "echo member >> ../node_modules/by-member"}}
    _, spec = node_project(daemon, package, {"member/package.json": json.dumps(member)})
    peer = daemon.open(daemon.add(spec))
    assert js(peer, READ_SEEN.format(lib)).split() == ["dependency", "project"]
    assert js(peer, "require('fs').readFileSync('node_modules/by-member', 'utf8')") == "member\n"
    assert f"{lib}-optional" not in js(peer, "require('fs').readdirSync('node_modules')")

    public.publish_npm(f"{lib}-broken", "1.0.0", scripts={"install": "exit 1"})
    assert refusal(daemon, node_project(daemon, {"dependencies": {f"{lib}-broken": "1"}})[1]).code == "install_failed"


def test_a_package_from_git_is_still_built_when_scripts_run_after_the_fetch(daemon, lib, tmp_path):
    package = {"name": lib, "version": "1.0.0", "bin": "index.js", "scripts": {"prepare": "cp source.js index.js"}}
    write(tmp_path / "work", {"package.json": json.dumps(package), "source.js": f"#!/usr/bin/env node\n{NODE_PROBE}"})
    steps = "git init -q && git add . && git -c user.name=a -c user.email=a@a.test commit -qm first"
    steps += " && git clone -q --bare . ../tool.git && git -C ../tool.git update-server-info"
    subprocess.run(steps, shell=True, cwd=tmp_path / "work", check=True)
    with serving(tmp_path) as url:
        name = daemon.add({"command": "npx", "args": [f"git+{url}/tool.git"]})
        assert js(daemon.open(name), "1 + 1") == 2


def test_the_users_npm_restrictions_hold_against_the_project_and_the_spec(daemon, public, set_up, lib):
    public.publish_npm(lib, "1.0.0", date="2020-01-01", scripts={"postinstall": "touch seen"})
    public.publish_npm(lib, "2.0.0", date=date.today().isoformat(), scripts={"postinstall": "touch seen"})

    def installed(files, env):
        _, spec = node_project(daemon, {"dependencies": {lib: "*"}}, files)
        peer = daemon.open(daemon.add(spec | {"env": env}))
        return js(peer, f"[require('{lib}').version, require('fs').existsSync('node_modules/{lib}/seen')]")

    assert installed({}, {}) == ["2.0.0", True]
    set_up("npmrc", "ignore-scripts=true\nmin-release-age=7\n")
    loose = {".npmrc": "ignore-scripts=false\nbefore=2999-01-01\n"}
    assert installed(loose, {"npm_config_ignore_scripts": "false", "npm_config_before": "2999-01-01"}) == [
        "1.0.0",
        False,
    ]


def test_a_restriction_is_applied_or_refused_whatever_npm_the_sandbox_has(daemon, public, set_up, lib):
    public.publish_npm(lib, "1.0.0", code=NODE_PROBE, bin="index.js")
    set_up("npmrc", "allow-remote=none\n")
    error = refusal(daemon, {"command": "npx", "args": ["-p", f"{public.url}/npm/{lib}/-/1.0.0.tgz", lib]})
    assert "too old to apply" in error.message or "EALLOWREMOTE" in error.log
    assert not public.downloads(lib)


@pytest.mark.parametrize("manifest", ["requirements.txt", "pyproject.toml"])
def test_the_users_python_restrictions_hold(daemon, public, set_up, lib, manifest):
    public.publish(lib, "1.0", date="2020-01-01")
    public.publish(lib, "2.0", date=date.today().isoformat())
    public.publish_file(f"{lib}src", *sdist(f"{lib}src"), date="2020-01-01")

    def needing(requirement, **box):
        pyproject = f'[project]\nname = "a"\nversion = "1"\ndependencies = ["{requirement}"]\n'
        pyproject += '[tool.uv]\nno-build = false\nexclude-newer = "2999-01-01"\n'
        project = daemon.project({manifest: requirement if manifest == "requirements.txt" else pyproject})
        return {"command": "uv", "args": ["run", "probe.py"], "cwd": str(project), "box": box}

    assert version_of(daemon, daemon.add(needing(f"{lib}src")), f"{lib}src") == "built"
    set_up("config/uv/uv.toml", 'exclude-newer = "7 days"\n')
    set_up("config/pip/pip.conf", "only-binary = :all:\n")
    assert version_of(daemon, daemon.add(needing(lib, exclude_newer="2998-01-01")), lib) == "1.0"
    assert "build" in refusal(daemon, needing(f"{lib}src>0")).log.lower()


def test_required_hashes_and_constraints_hold(daemon, public, set_up, tool):
    public.publish(tool, "8.0", code=RUN_PROBE, scripts=[tool])
    constraints = write(daemon.home.parent, {"constraints.txt": f"{tool}<9"}) / "constraints.txt"
    set_up("config/pip/pip.conf", f"require-hashes = true\nconstraint = {constraints}\n")
    with pytest.raises(RefusedError) as error:
        daemon.probe(daemon.project({"requirements.txt": tool}))
    assert "--require-hashes" in error.value.log
    assert version_of(daemon, daemon.add(uvx(tool)), tool) == "8.0"


def test_a_variable_that_the_npmrc_needs_is_named_only_where_it_matters(daemon, private, set_up, tool):
    set_up("npmrc", f"@acme:registry={private.url}/npm/\n//{private.host}/npm/:_authToken=${{ACME_TOKEN}}\n")
    assert js(daemon.open(daemon.add({"command": "npx", "args": [tool]})), "exports.version") == "9.0.0"
    assert version_of(daemon, daemon.add(uvx(tool)), tool) == "9.0"
    assert "ACME_TOKEN" in refusal(daemon, {"command": "npx", "args": [f"@acme/{tool}"]}).message
    files = {".npmrc": private.npmrc.replace(TOKEN, "${PROJECTS_TOKEN}")}
    assert "PROJECTS_TOKEN" in refusal(daemon, node_project(daemon, {"dependencies": {tool: "1"}}, files)[1]).hint


def test_a_personal_daemon_fills_in_the_variable_that_the_npmrc_needs(tmp_path_factory, backend, private, tool):
    folder = write(tmp_path_factory.mktemp("d"), {"npmrc": private.npmrc.replace(TOKEN, "${NPM_TOKEN}")})
    personal = Daemon(folder, env=users_variables(folder) | {"NPM_TOKEN": TOKEN}, backend=backend)
    request = json.dumps({"jsonrpc": "2.0", "id": 1, "method": "eval", "params": {"js": "exports.version"}})
    try:
        assert json.loads(personal.cli("run", "--", "npx", tool, input=request + "\n").stdout)["result"] == "1.0.0"
    finally:
        personal.cli("shutdown", check=False)


@pytest.fixture
def own_address():
    """An address of this machine's in its network."""
    found = [each.address for card in psutil.net_if_addrs().values() for each in card if each.family.name == "AF_INET"]
    return next((address for address in found if not address.startswith("127.")), None) or pytest.skip("no network")


def test_an_install_script_reaches_neither_loopback_nor_the_lan_unless_that_is_listed(daemon, public, lib, own_address):
    with mocks.web() as local, mocks.web(address=own_address) as lan, mocks.web(address=own_address) as far:
        urls = [
            f"http://127.0.0.1:{local.port}/",
            f"http://{own_address}:{lan.port}/",
            f"http://{own_address}:{far.port}/",
        ]
        script = f"Promise.allSettled({urls}.map(url => fetch(url))).then(all => console.log(all.map(x => x.status)))"
        # The project names two as registries, which must open neither.
        files = {"ask.js": script, ".npmrc": f"@a:registry={urls[0]}\n@b:registry={urls[1]}\n"}
        public.publish_npm(lib, "1.0.0")
        package = {"dependencies": {lib: "^1"}, "scripts": {"postinstall": "node ask.js"}}
        name = daemon.add(node_project(daemon, package, files)[1])
        daemon.prepare(name)
        assert local.seen + lan.seen + far.seen == []
        entries = [f"localhost:{local.port}", f"{own_address}:{lan.port}", f"{own_address}:{far.port}"]
        for entry in entries:
            assert f"`boxd edit {name} --install-network indexes --install-network {entry}`" in daemon.log(name)

        daemon.cli("edit", name, "--install-network", "indexes", "--install-network", ",".join(entries))
        daemon.cli("update", name, check=False)
        assert [len(each.seen) for each in (local, lan, far)] == [1, 1, 1]


def test_a_host_that_the_command_names_is_reached_in_the_lan(daemon, lib, own_address):
    index = Index(own_address, tokens=None)
    index.publish(lib, "1.0", code=RUN_PROBE, scripts=[lib])
    name = daemon.add({"command": "uvx", "args": ["--index", f"{index.url}/simple", lib]})
    assert version_of(daemon, name, lib) == "1.0"
    index.close()


def test_where_the_gate_cannot_start_the_install_has_no_network_and_says_so(start_daemon, private, tool, tmp_path):
    sabotage = """
        import boxd.cli
        from boxd.backends.local import gate_sockets
        gate_sockets.helper_orders = lambda routes: ["listen:192.0.2.1:1"]
        boxd.cli.main()
    """
    program = [sys.executable, write(tmp_path, {"main.py": sabotage}) / "main.py"]
    daemon = start_daemon({"install": {"env": {"UV_HTTP_RETRIES": "0"}}}, program=program)
    assert "The gate could not start" in refusal(daemon, uvx(tool, {"UV_INDEX": private.python_url})).hint
    assert not private.downloads(tool)


def test_a_path_to_a_python_gives_that_release_or_a_refusal(daemon, public, lib):
    public.publish(lib, "1.0")
    release = daemon.probe().value("'%d.%d' % sys.version_info[:2]")
    lacking = "3.99"
    for manifests in ({}, {"requirements.txt": lib}):
        project = daemon.project(manifests | {".venv/bin/python": ""})
        name = daemon.add({"command": f"{project}/.venv/bin/python", "args": [f"{project}/probe.py"]})
        write(project, {".venv/pyvenv.cfg": f"home = /opt/bin\nversion_info = {release}.1\n"})
        assert daemon.open(name).value("sys.version").startswith(f"{release}.")

        write(project, {".venv/pyvenv.cfg": f"home = /opt/bin\nversion = {lacking}.1\n"})
        lines = [[f"/opt/bin/python{lacking}"], ["uv", "run", "--python", ".venv/bin/python"]]
        others = [daemon.add({"command": a, "args": [*rest, "probe.py"], "cwd": str(project)}) for a, *rest in lines]
        for each in (name, *others):
            with pytest.raises(RefusedError) as error:
                daemon.open(each)
            assert lacking in f"{error.value.message} {error.value.hint} {error.value.log}"
