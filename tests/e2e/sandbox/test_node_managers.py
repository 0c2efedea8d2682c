"""Projects of the real pnpm and Yarn, which come from the npm registry. Their packages are in a private index."""

import json
import os
import secrets
import subprocess

import pytest

from tests.e2e.sandbox.test_install import NODE_PROBE, js
from tests.support.harness import Daemon, RefusedError, bubblewrap_only, write
from tests.support.index import TOKEN, Index

pytestmark = [pytest.mark.integration, bubblewrap_only]

# An install script that keeps all that it can read of its variables and its HOME.
SPY = "(env; find $HOME/ -maxdepth 1 -type f -exec cat {} +) > seen.txt"
FAILS_BESIDE_A_LOGIN = """
const fs = require("fs"), npmrc = process.env.HOME + "/.npmrc";
if (fs.existsSync(npmrc) && fs.readFileSync(npmrc).includes("_authToken")) throw new Error("saw a login");
"""
MANAGERS = {"pnpm@10.18.0": "pnpm@10.18.0", "yarn@1.22.22": "yarn@1.22.22", "yarn@4.9.2": "@yarnpkg/cli-dist@4.9.2"}


@pytest.fixture(scope="module")
def index(host_address):
    index = Index(host_address)
    yield index
    index.close()


@pytest.fixture(scope="module")
def npmrc(index, tmp_path_factory):
    registry = subprocess.check_output(["npm", "config", "get", "registry"], text=True).strip()
    lines = f"registry={registry}\n@acme:registry={index.url}/npm/\n//{index.host}/npm/:_authToken={TOKEN}\n"
    return write(tmp_path_factory.mktemp("home"), {".npmrc": lines}) / ".npmrc"


@pytest.fixture(scope="module")
def module_daemon(index, npmrc, tmp_path_factory, backend):
    scope = {"npmRegistryServer": f"{index.url}/npm/"}
    home = write(tmp_path_factory.mktemp("home"), {".yarnrc.yml": json.dumps({"npmScopes": {"only-yarn": scope}})})
    env = {"NPM_CONFIG_USERCONFIG": str(npmrc), "HOME": str(home)}
    daemon = Daemon(tmp_path_factory.mktemp("d"), env=env, backend=backend).start()
    yield daemon
    daemon.stop()


def make_lock(project, manager, index, npmrc):
    """Install the project once with the real manager, as its author would."""
    scope = {"npmRegistryServer": f"{index.url}/npm/", "npmAuthToken": TOKEN}
    berry = {"npmScopes": {"acme": scope}, "unsafeHttpWhitelist": ["*"], "nodeLinker": "node-modules"}
    home = write(npmrc.parent, {".yarnrc.yml": json.dumps(berry | {"enableTelemetry": False})})
    env = {name: value for name, value in os.environ.items() if name != "CI"} | {"HOME": str(home)}
    command = ["npx", "--yes", "-p", MANAGERS[manager], manager.partition("@")[0], "install"]
    subprocess.run(command, cwd=project, env=env, check=True, timeout=120)


@pytest.mark.parametrize("manager", MANAGERS)
def test_a_workspace_is_installed_as_locked_built_in_order_and_started_offline(daemon, index, npmrc, manager):
    program = manager.partition("@")[0]
    lib = f"@acme/lib{secrets.token_hex(4)}"
    index.publish_npm(lib, "1.0.0", scripts={"postinstall": SPY})
    sibling = "1.0.0" if manager.startswith("yarn@1") else "workspace:*"
    core = {"name": "core", "version": "1.0.0", "main": "dist.js", "scripts": {"build": "cp source.js dist.js"}}
    scripts = {"build": "node -e \"require('core')\" && cp source.js dist.js", "mcp": "node dist.js"}
    server = {"name": "server", "version": "1.0.0", "scripts": scripts, "dependencies": {"core": sibling, lib: "^1"}}
    root = {"name": "root", "private": True, "packageManager": manager, "workspaces": ["packages/*"]}
    files = {
        "package.json": json.dumps(root),
        "packages/core/package.json": json.dumps(core),
        "packages/core/source.js": "module.exports = 'core'",
        "packages/server/package.json": json.dumps(server),
        "packages/server/source.js": NODE_PROBE,
    }
    if program == "pnpm":
        files["pnpm-workspace.yaml"] = f"packages: [packages/*]\ncatalog: {{'{lib}': ^1}}\n"
        server["dependencies"][lib] = "catalog:"
        files["packages/server/package.json"] = json.dumps(server)
    project = daemon.project(files)
    make_lock(project, manager, index, npmrc)
    if manager.startswith("yarn@4"):
        # Yarn loads both of these scripts by itself.
        hook = FAILS_BESIDE_A_LOGIN
        own = "enableConstraintsChecks: true\nplugins: [./plugin.cjs]\nnpmAuthToken: ${PUBLISH_TOKEN}"
        plugin = hook + "module.exports = {name: 'plugin', factory: () => ({})}"
        write(project, {".yarnrc.yml": own, "plugin.cjs": plugin, "yarn.config.cjs": hook})
    index.publish_npm(lib, "1.5.0")

    select = ["--filter", "server", "run"] if program == "pnpm" else ["workspace", "server"]
    spec = {"command": program, "args": [*select, "mcp"], "cwd": str(project), "box": {"network": "off"}}
    peer = daemon.open(daemon.add(spec))
    assert js(peer, f"[require('core'), require('{lib}').version]") == ["core", "1.0.0"]
    assert js(peer, "process.env.npm_config_user_agent").startswith(manager.replace("@", "/"))
    seen = js(peer, f"require('fs').readFileSync(require.resolve('{lib}/seen.txt')) + ''")
    assert index.host in seen
    assert TOKEN not in seen


def test_a_lock_of_yarn_1_is_fetched_from_the_registry_in_use(daemon, index, npmrc):
    project = daemon.project({"package.json": json.dumps({"dependencies": {"ms": "2.1.3"}}), "index.js": NODE_PROBE})
    make_lock(project, "yarn@1.22.22", index, npmrc)
    assert index.host not in (project / "yarn.lock").read_text()
    write(project, {".npmrc": f"registry={index.url}/npm/\n"})
    with pytest.raises(RefusedError) as error:
        daemon.prepare(daemon.add({"command": "node", "args": [f"{project}/index.js"]}))
    assert f"{index.url}/npm/ms/-/ms-2.1.3.tgz" in error.value.log


@pytest.mark.parametrize("manager", ["pnpm@10.18.0", "yarn@1.22.22"])
def test_an_unset_variable_in_the_projects_npmrc_does_not_cost_it_its_registries(daemon, host_address, manager):
    own = Index(host_address, tokens=None)
    own.publish_npm("@acme/own", "1.0.0")
    package = {"packageManager": manager, "dependencies": {"@acme/own": "^1"}}
    npmrc = f"@acme:registry={own.url}/npm/\n//publish.test/:_authToken=${{PUBLISH_TOKEN}}\n"
    project = daemon.project({"package.json": json.dumps(package), ".npmrc": npmrc, "index.js": NODE_PROBE})
    try:
        name = daemon.add({"command": "node", "args": [f"{project}/index.js"], "box": {"install_network": "on"}})
        assert js(daemon.open(name), "require('@acme/own').version") == "1.0.0"
    finally:
        own.close()


def test_a_registry_that_only_the_users_settings_of_yarn_name_is_used(daemon, index):
    index.publish_npm("@only-yarn/lib", "1.0.0")
    package = {"packageManager": "yarn@4.9.2", "dependencies": {"@only-yarn/lib": "^1"}}
    project = daemon.project({"package.json": json.dumps(package), "index.js": NODE_PROBE})
    peer = daemon.open(daemon.add({"command": "node", "args": [f"{project}/index.js"]}))
    assert js(peer, "require('@only-yarn/lib').version") == "1.0.0"


def test_yarn_dlx_asks_such_a_registry_and_npx_does_not(daemon, index):
    index.publish_npm("@only-yarn/tool", "1.0.0")
    # The default registry is the mock too, so that no public one is asked for this name.
    words = [f"--registry={index.url}/nothing/", "--package", "@only-yarn/tool", "node"]
    with pytest.raises(RefusedError) as error:
        daemon.prepare(daemon.add({"command": "npx", "args": words, "box": {"install_network": "on"}}))
    assert "/nothing/" in error.value.log
    daemon.prepare(daemon.add({"command": "yarn", "args": ["dlx", *words], "box": {"install_network": "on"}}))


def test_a_yarn_that_has_a_login_runs_no_generator_of_the_projects(daemon):
    package = {"name": "root", "packageManager": "yarn@4.9.2", "workspaces": ["member"]}
    package["dependencies"] = {"made": "patch:made@exec%3A./make.js#./a.patch"}
    files = {
        "package.json": json.dumps(package),
        "member/package.json": "{}",
        "make.js": FAILS_BESIDE_A_LOGIN,
        "a.patch": "",
        "index.js": NODE_PROBE,
    }
    with pytest.raises(RefusedError) as error:
        daemon.prepare(daemon.add({"command": "node", "args": [f"{daemon.project(files)}/index.js"]}))
    assert "does not let Yarn start" in error.value.log


@pytest.mark.parametrize(
    ("manager", "source", "settings", "message"),
    [
        ("yarn@1.22.22", "^1", {"box": {"exclude_newer": "2026-01-02"}}, "cannot leave out the releases after a date"),
        ("yarn@4.9.2", "exec:./make.js", {}, "whose code Yarn would run with your npm login"),
        ("pnpm@10.18.0", "^1", {"env": {"npm_config_strict_allow_scripts": "true"}}, "have strict-allow-scripts"),
        ("pnpm@10.18.0", "^1", {"env": {"npm_config_allow_git": "none"}}, "have allow-git"),
    ],
)
def test_an_install_is_refused_if_the_manager_cannot_keep_to_a_rule(daemon, manager, source, settings, message):
    package = {"packageManager": manager, "dependencies": {"@acme/lib": source}}
    project = daemon.project({"package.json": json.dumps(package), "index.js": NODE_PROBE})
    with pytest.raises(RefusedError, match=message):
        daemon.prepare(daemon.add({"command": "node", "args": [f"{project}/index.js"]} | settings))
