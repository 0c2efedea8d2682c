import json
import tomllib

import pytest
from packaging.markers import default_environment

from boxd.errors import InstallFailedError
from boxd.provision.install.python_locks.poetry import content_hash
from boxd.provision.install.python_locks.poetry_graph import allows
from boxd.provision.install.python_locks.steps import plan_locked_install
from boxd.provision.install.recipe import make_recipe
from tests.support.harness import write

HASH = "sha256:" + "a" * 64
# Poetry 1.8 and 2.5 both gave the first of these the hash that follows it, and Poetry 2.5 gave the second its own.
POETRY_1 = """
[tool.poetry]
package-mode = false
[tool.poetry.dependencies]
python = "^3.9"
requests = {version = "^2.31", extras = ["socks"]}
click = [{version = "<8.1", python = "<3.10"}, {version = ">=8.1", python = ">=3.10"}]
colorama = {version = "*", platform = "win32"}
six = {version = "1.16.0", optional = true}
[tool.poetry.extras]
old = ["six"]
[tool.poetry.group.dev.dependencies]
iniconfig = "2.0.0"
[tool.poetry.group.docs]
optional = true
[tool.poetry.group.docs.dependencies]
mdurl = "*"
"""
POETRY_1_HASH = "9800cff5260f08bf603090376598b85e42aaf726e3053e3980726c20b294b24d"
POETRY_2 = """
[project]
name = "app"
version = "0.1.0"
requires-python = ">=3.9"
dependencies = ["requests[socks]>=2.31", "click"]
[project.optional-dependencies]
old = ["six==1.16.0"]
[dependency-groups]
dev = ["iniconfig==2.0.0"]
"""
POETRY_2_HASH = "c0b337a01d6a19c8116119076bdceb8ebb507c2218321d8b17547cd7eef84b69"

LOCK_1 = f"""
metadata = {{lock-version = "2.0", content-hash = "{POETRY_1_HASH}"}}
package = [
    {{name = "requests", version = "2.32", extras = {{socks = ["PySocks (>=1.5.6)"], other = ["chardet"]}}, \
dependencies.PySocks = {{version = ">=1.5.6", optional = true, markers = 'extra == "socks"'}}, \
dependencies.chardet = {{version = "*", optional = true}}}},
    {{name = "pysocks", version = "1.7"}}, {{name = "chardet", version = "5"}}, {{name = "colorama", version = "0.4"}},
    {{name = "click", version = "8.0"}}, {{name = "click", version = "8.5"}}, {{name = "six", version = "1.16.0"}},
    {{name = "iniconfig", version = "2.0.0"}}, {{name = "mdurl", version = "0.1"}},
]
"""
NEEDS_A = '[project]\nname = "app"\nversion = "1"\ndependencies = ["a>=1"]\n'
OTHER_FORMATS = {
    "pdm.lock": f"""
        metadata = {{groups = ["default", "dev"], strategy = ["inherit_metadata"]}}
        package = [
            {{name = "a", version = "1", groups = ["default"], files = [{{hash = "{HASH}"}}]}},
            {{name = "b", version = "1", groups = ["default"], marker = "os_name == 'nt'"}},
            {{name = "c", version = "1", groups = ["dev"]}},
        ]
    """,
    "pylock.toml": f"""
        lock-version = "1.0"
        packages = [
            {{name = "a", version = "1", wheels = [{{hashes.sha256 = "{HASH.partition(":")[2]}"}}]}},
            {{name = "c", version = "1", marker = "'dev' in dependency_groups"}},
        ]
    """,
    "Pipfile.lock": json.dumps(
        {
            "_meta": {"sources": []},
            "default": {"a": {"version": "==1", "hashes": [HASH]}},
            "develop": {"c": {"version": "==1"}},
        }
    ),
}


@pytest.fixture
def install(plan, tmp_path):
    """Gives the lines that the installer gets for a project's lock file."""

    def make(files, line="python server.py", python="3.11"):
        made = plan(line, host_path=str(write(tmp_path / "project", {"server.py": "", **files})))
        recipe = make_recipe(made)
        values = {**default_environment(), "python_version": python, "python_full_version": f"{python}.1"}
        locked = plan_locked_install(recipe.parts[0], made.project, recipe.files, values)
        return sorted(line for step in locked.steps for line in step.requirements.splitlines()) + locked.local

    return make


def lock_2(*packages):
    entries = "".join(f"[[package]]\n{package}\n" for package in packages)
    lock = f'{entries}[metadata]\nlock-version = "2.1"\ncontent-hash = "{POETRY_2_HASH}"\n'
    return {"pyproject.toml": POETRY_2, "poetry.lock": lock}


def test_the_hash_of_a_project_is_poetrys():
    assert content_hash(tomllib.loads(POETRY_1)) == POETRY_1_HASH
    assert content_hash(tomllib.loads(POETRY_2)) == POETRY_2_HASH


@pytest.mark.parametrize(
    ("line", "python", "beyond_requests"),
    [
        ("python server.py", "3.11", "click==8.5"),
        ("python server.py", "3.9", "click==8.0"),
        ("poetry run python server.py", "3.11", "click==8.5 iniconfig==2.0.0"),
        ("uv run --no-dev --extra old --group docs server.py", "3.11", "click==8.5 mdurl==0.1 six==1.16.0"),
    ],
)
def test_a_lock_of_poetry_1_is_followed_from_the_projects_dependencies(install, line, python, beyond_requests):
    saved_on_windows = ("\ufeff" + LOCK_1.replace("\n", "\r\n")).encode()
    lines = install({"pyproject.toml": POETRY_1, "poetry.lock": saved_on_windows}, line, python)
    assert lines == sorted(["pysocks==1.7", "requests==2.32", *beyond_requests.split()])


def test_a_lock_of_poetry_2_is_followed_by_its_groups_markers_and_sources(install):
    files = lock_2(
        f'name = "a"\nversion = "1"\ngroups = ["main"]\nfiles = [{{hash = "{HASH}"}}, {{hash = "md5:00"}}]',
        """name = "six"\nversion = "1"\ngroups = ["main", "dev"]\nmarkers.main = 'extra == "old"'""",
        'name = "g"\ngroups = ["main"]\nsource = {type = "git", url = "git@h:o/g.git", resolved_reference = "f00"}',
        'name = "far"\ngroups = ["dev"]\n[package.source]\ntype = "directory"\nurl = "../far"',
    )
    main = [f"a==1 --hash={HASH}", "g @ git+ssh://git@h/o/g.git@f00"]
    assert install(files) == main
    assert install(files, "uv run --no-dev --all-extras server.py") == [*main, "six==1"]
    with pytest.raises(InstallFailedError, match="outside the project"):
        install(files, "poetry run python server.py")


@pytest.mark.parametrize(
    "package",
    [
        'name = "a\\n--index-url x"\nversion = "1"\ngroups = ["main"]',
        'name = "a"\nversion = "1 --pre"\ngroups = ["main"]',
        'name = "a"\ngroups = ["main"]\nsource = {type = "url", url = "https://h/a\\n-e /"}',
        'name = "a"\ngroups = ["main"]',
        "groups = 1",
        "<<<<<<< HEAD",
    ],
)
def test_a_malformed_lock_is_named(install, package):
    with pytest.raises(InstallFailedError, match=r"poetry\.lock cannot be followed"):
        install(lock_2(package))


@pytest.mark.parametrize("name", OTHER_FORMATS)
def test_the_other_formats_are_followed_until_they_are_stale(install, name):
    files = {name: OTHER_FORMATS[name], "pyproject.toml": NEEDS_A, "Pipfile": 'packages.a = ">=1"'}
    assert install(files) == [f"a==1 --hash={HASH}"]

    files = {path: text.replace(">=1", ">=2") for path, text in files.items()}
    with pytest.raises(InstallFailedError, match=f"{name} is out of date"):
        install(files)


def test_a_pylock_that_would_let_any_index_supply_a_package_is_refused(install):
    package = 'name = "a", version = "1", wheels = [{url = "https://corp.test/a.whl", hashes.md5 = "00"}]'
    with pytest.raises(InstallFailedError, match="neither an index nor a SHA-256 hash for a"):
        install({"pylock.toml": f'lock-version = "1.0"\npackages = [{{{package}}}]'})
    with_index = f'lock-version = "1.0"\npackages = [{{{package}, index = "https://corp.test/simple"}}]'
    assert install({"pylock.toml": with_index}) == ["a==1"]


@pytest.mark.parametrize("other", ["requirements.txt", "uv.lock"])
def test_only_poetry_run_prefers_its_lock_to_an_export_or_to_uvs(plan, tmp_path, other):
    write(tmp_path, lock_2() | {other: ""})
    assert make_recipe(plan("python s.py", host_path=str(tmp_path))).parts[0].lock_file is None
    assert make_recipe(plan("poetry run python s.py", host_path=str(tmp_path))).parts[0].lock_file == "poetry.lock"


@pytest.mark.parametrize(
    ("versions", "inside", "outside"),
    [("^0.2.1", "0.2.9", "0.3"), ("~1.2", "1.2.5", "1.3"), (">= 1, <2.dev0 || 3.*", "3.1", "2"), ("1.2", "1.2", "1.3")],
)
def test_poetrys_ranges(versions, inside, outside):
    assert allows(versions, inside)
    assert not allows(versions, outside)
