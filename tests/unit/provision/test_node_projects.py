"""Which manager installs a Node project, and which of its packages are built."""

import json

import pytest

from boxd.errors import InstallFailedError
from boxd.policy.project import has_build_script
from boxd.provision.install.node_build import find_node_build
from boxd.provision.install.recipe import make_recipe
from tests.support.harness import write

DEPENDS = {"dependencies": {"a": "^1"}}
PNPM_LOCK = {"pnpm-lock.yaml": "lockfileVersion: '9.0'\n"}
BUILDS = {"build": "tsc"}


@pytest.fixture
def project(plan, tmp_path):
    """Writes files, of which a table becomes JSON, and plans a command there."""

    def make(files, line="node dist/index.js", **box):
        texts = {path: text if isinstance(text, str) else json.dumps(text) for path, text in files.items()}
        return plan(line, cwd=str(write(tmp_path / "p", texts)), **box)

    return make


@pytest.mark.parametrize(
    ("fields", "files", "expected"),
    [
        ({}, {}, None),
        ({}, PNPM_LOCK, "pnpm@10"),
        ({}, {"pnpm-lock.yaml": "\ufefflockfileVersion: '6.0'\r\n"}, "pnpm@8"),
        ({}, PNPM_LOCK | {"package-lock.json": "{}"}, None),
        ({"engines": {"pnpm": ">=8"}}, PNPM_LOCK, "pnpm@10"),
        ({"engines": {"pnpm": "^9.1"}}, PNPM_LOCK, "pnpm@^9.1"),
        ({"packageManager": "pnpm@9.1.0+sha512.ab"}, {"package-lock.json": "{}"}, "pnpm@9.1.0"),
        ({"packageManager": "pnpm@latest"}, PNPM_LOCK, "pnpm@10"),
        ({"packageManager": "npm@10.0.0"}, PNPM_LOCK, None),
        ({}, {"yarn.lock": "# yarn lockfile v1\n"}, "yarn@1"),
        ({}, {"yarn.lock": "__metadata:\r\n  version: 6\r\n"}, "@yarnpkg/cli-dist@3"),
        ({}, {"yarn.lock": "", ".yarnrc.yml": "yarnPath: .yarn/yarn-4.1.0.cjs"}, "@yarnpkg/cli-dist@4.1.0"),
    ],
)
def test_the_manager_and_its_version_follow_the_project(project, fields, files, expected):
    [part] = make_recipe(project({"package.json": DEPENDS | fields, **files})).parts
    assert (part.manager and part.manager.package) == expected


@pytest.mark.parametrize("version", ["https://example.test/p.tgz", "npm:other@1", "1/../a", "1; id"])
def test_a_manager_from_anywhere_but_the_registry_is_refused(project, version):
    with pytest.raises(InstallFailedError, match="not a version"):
        make_recipe(project({"package.json": DEPENDS | {"packageManager": f"pnpm@{version}"}}))


@pytest.mark.parametrize("edited", ["pnpm-lock.yaml", "patches/a.patch", ".pnpmfile.cjs", "apps/b/package.json"])
def test_each_file_that_pnpm_reads_changes_the_recipe_and_source_does_not(project, edited):
    workspace = "packages: [apps/*]\npatchedDependencies: {a: patches/a.patch}\n"
    first = make_recipe(project({"package.json": DEPENDS, "pnpm-workspace.yaml": workspace, edited: {"n": 1}})).digest
    assert make_recipe(project({"src/index.ts": "new"})).digest == first
    assert make_recipe(project({edited: {"n": 2}})).digest != first


def test_the_recipe_that_npm_had_for_a_pnpm_project_can_still_be_made(project):
    before = make_recipe(project({"package.json": DEPENDS})).digest
    locked = project(PNPM_LOCK)
    assert make_recipe(locked, only_npm=True).digest == before != make_recipe(locked).digest


@pytest.mark.parametrize(("pattern", "root"), [("apps/*", "w"), ("apps/*, '!apps/b'", "w/apps/b")])
def test_the_project_of_a_member_is_the_pnpm_workspace_that_lists_it(plan, tmp_path, pattern, root):
    write(tmp_path / "w", {"pnpm-workspace.yaml": f"packages: [{pattern}]", "apps/b/package.json": "{}"})
    assert plan("node {}/w/apps/b/dist/index.js").project.source.written == str(tmp_path / root)


@pytest.mark.parametrize(
    ("line", "fields"),
    [
        ("node dist/index.js", {}),
        ("node .", {"main": "dist/index.js"}),
        ("npx ./", {"bin": "dist/index.js"}),
        ("npm start", {"scripts": BUILDS | {"start": "cross-env A=1 node --no-warnings dist/index"}}),
        ("pnpm mcp", {"scripts": BUILDS | {"mcp": "pnpm run serve", "serve": "cd dist && ./index.js"}}),
        ("node --run mcp", {"scripts": BUILDS | {"mcp": "A=1 node dist/index.js"}}),
    ],
)
def test_a_project_is_built_only_while_the_file_that_its_command_runs_is_missing(project, line, fields):
    package = {"name": "p", "scripts": BUILDS} | fields
    assert [script.name for script in find_node_build(project({"package.json": package}, line)).scripts] == ["build"]
    assert find_node_build(project({"dist/index.js": ""}, line)).scripts == []


def test_the_packages_that_a_server_imports_are_built_in_order_and_no_others(project):
    def member(name, *imports):
        package = {"name": f"@w/{name}", "exports": {".": {"import": "./dist/index.js"}}}
        package["scripts"] = BUILDS | {"mcp": "tsx index.ts"}
        package["dependencies"] = {f"@w/{other}": "workspace:*" for other in imports}
        return {f"apps/{name}/package.json": package, f"apps/{name}/index.ts": ""}

    files = member("server", "a") | member("a", "z") | member("z") | member("site", "z")
    plan = project(files | {"pnpm-workspace.yaml": "packages: [apps/*]"}, "pnpm --filter server mcp")
    assert [script.directory for script in find_node_build(plan).scripts] == ["apps/z", "apps/a"]


def test_a_package_for_development_is_built_only_for_a_server_that_is_not_built_yet(project):
    root = {"scripts": BUILDS, "devDependencies": {"tool": "file:tool"}}
    files = {"package.json": root, "tool/package.json": {"main": "dist.js", "scripts": BUILDS}}
    assert [script.directory for script in find_node_build(project(files)).scripts] == ["tool", "."]
    assert find_node_build(project({"dist/index.js": ""})).scripts == []


def test_the_compiling_part_of_a_start_script_moves_to_the_build(project):
    scripts = {"prestart": "rimraf dist", "start": "tsc && node migrate.js && node dist/index.js"}
    build = find_node_build(project({"package.json": {"scripts": scripts}}, "npm start"))
    [script] = build.scripts
    assert json.loads(build.rewritten["package.json"])["scripts"] == {
        script.name: "rimraf dist && tsc",
        "start": "node migrate.js && node dist/index.js",
    }


def test_scripts_that_call_each_other_end_the_search(project):
    assert (
        find_node_build(project({"package.json": {"scripts": {"a": "yarn b", "b": "yarn a"}}}, "yarn a")).scripts == []
    )


def test_a_build_script_above_the_missing_file_is_noticed(project):
    assert not has_build_script(project({"package.json": {"scripts": {"test": "x"}}}).project)
    assert has_build_script(project({"package.json": {"scripts": BUILDS}}).project)
