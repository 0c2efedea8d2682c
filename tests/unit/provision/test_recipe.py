import pytest

from boxd.errors import InstallFailedError, InvalidSpecError
from boxd.provision.install.recipe import make_recipe, request_digest
from tests.support.harness import write

PACKAGE = '[project]\nname = "a"\nversion = "1"\nscripts.a = "a:b"\n[build-system]\nrequires = []\n'


@pytest.fixture
def recipe(plan, tmp_path):
    def make(files, line="python server.py", folder="project", **box):
        project = write(tmp_path / folder, {"server.py": "", **files})
        return make_recipe(plan(line, host_path=str(project), **box))

    return make


@pytest.mark.parametrize(
    "saved",
    [
        b"mcp>=2 \r\nsix\r\n",
        b"\xef\xbb\xbfmcp>=2\nsix",
        "mcp>=2\r\nsix\r\n".encode("utf-16"),
        b"mcp>=2  # caf\xe9\nsix\n",
        b"mcp\\\r\n>=2\rsix\r",
    ],
)
def test_a_requirements_file_as_people_save_it_reaches_the_installer_clean(recipe, saved):
    assert recipe({"requirements.txt": saved}).files["requirements.txt"] == b"mcp>=2\nsix\n"


@pytest.mark.parametrize(
    ("line", "given", "sees_project"),
    [
        (".", "-e .", True),
        (".[cli]", "-e .[cli]", True),
        ("-e lib", "-e ./lib", True),
        ("lib/", "-e ./lib", True),
        ("a[x] @ file://{}/project/lib ; os_name == 'posix'", "-e ./lib[x] ; os_name == 'posix'", True),
        ("a-1-py3-none-any.whl", "./a-1-py3-none-any.whl", True),
        ("-e git+https://h/r#egg=a", "git+https://h/r#egg=a", False),
        ("a @ https://h/a.whl", "a @ https://h/a.whl", False),
        ("a==1 --hash=sha256:00", "a==1 --hash=sha256:00", False),
        ("--extra-index-url https://h/simple", "--extra-index-url https://h/simple", False),
    ],
)
def test_local_packages_become_editable_and_the_rest_stays(recipe, tmp_path, line, given, sees_project):
    made = recipe({"requirements.txt": line.format(tmp_path), "lib/pyproject.toml": PACKAGE})
    assert (made.files["requirements.txt"].decode().strip(), made.sees_project) == (given, sees_project)


@pytest.mark.parametrize(
    ("files", "edited"),
    [
        ({"requirements.txt": "-r a/one.txt", "a/one.txt": "-c two.txt\n-r ../requirements.txt"}, "a/two.txt"),
        ({"requirements.txt": "./lib"}, "lib/pyproject.toml"),
        ({"requirements.txt": "./a.whl"}, "a.whl"),
        ({"setup.py": ""}, "requirements/base.txt"),
        ({"pyproject.toml": PACKAGE}, "uv.lock"),
        ({"pyproject.toml": PACKAGE + '[tool.uv.workspace]\nmembers = ["p/*"]'}, "p/m/pyproject.toml"),
    ],
)
def test_each_file_that_decides_the_install_changes_the_digest_and_source_does_not(recipe, files, edited):
    first = recipe({**files, edited: "# one"}).digest
    assert recipe({"server.py": "print()", "README": "new"}).digest == first
    assert recipe({edited: "# other"}).digest != first


def test_equal_manifests_share_an_environment_unless_the_install_sees_the_project(recipe):
    plain, built = {"requirements.txt": "six"}, {"pyproject.toml": PACKAGE}
    assert recipe(plain, folder="a").digest == recipe(plain, folder="b").digest
    assert recipe(built, folder="c").digest != recipe(built, folder="d").digest


def test_files_that_only_configure_tools_install_nothing(recipe):
    files = {"pyproject.toml": "[tool.ruff]\n", "setup.cfg": "[flake8]\n", "package.json": '{"type": "module"}'}
    assert recipe(files, "bash server.py").parts == ()


def test_a_lone_script_is_not_built_just_because_its_template_has_a_build_system(recipe):
    pyproject = '[project]\nname = "My-App"\ndependencies = ["six"]\n[build-system]\nrequires = ["hatchling"]\n'
    assert recipe({"pyproject.toml": pyproject}).parts[0].for_pip == ("six",)
    assert recipe({"my_app/__init__.py": ""}).parts[0].for_pip == ("-e", ".")


def test_dependencies_that_only_poetry_reads_are_refused_until_they_are_exported(recipe):
    with pytest.raises(InstallFailedError, match="only Poetry reads"):
        recipe({"pyproject.toml": '[tool.poetry]\npackage-mode = false\ndependencies.six = "^1"\n'})
    assert recipe({"requirements.txt": "six"}).parts[0].extra == ("-r", "./requirements.txt")


def test_a_script_header_is_found_with_crlf_and_a_bom(recipe):
    script = b'\xef\xbb\xbf# /// script\r\n# dependencies = [\r\n#   "six",\r\n# ]\r\n# ///\r\nprint()'
    assert recipe({"server.py": script, "requirements.txt": "other"}).parts[0].for_pip == ("six",)


@pytest.mark.parametrize(
    ("files", "said"),
    [
        ({"requirements.txt": "-r ../outside.txt"}, "outside the project"),
        ({"requirements.txt": "-r /etc/hostname"}, "outside the project"),
        ({"requirements.txt": "-e ../sibling"}, "outside the project"),
        ({"requirements.txt": "-r missing.txt"}, "missing.txt does not exist"),
        ({"pyproject.toml": "[project"}, "pyproject.toml is not valid TOML"),
        ({"package.json": "{,}"}, "package.json is not valid JSON"),
        ({"package.json": '{"dependencies": {"a": "file:../a"}}'}, "outside the project"),
    ],
)
def test_a_bad_manifest_is_named(recipe, files, said):
    with pytest.raises(InstallFailedError, match=said):
        recipe(files, "server")


def test_a_linked_manifest_is_read_only_if_it_stays_in_the_project(recipe, tmp_path):
    write(tmp_path, {"project/real.txt": "six", "secret.txt": "hunter2"})
    link = tmp_path / "project/requirements.txt"
    link.symlink_to("real.txt")
    assert recipe({}).files["requirements.txt"] == b"six\n"
    link.unlink()
    link.symlink_to("../secret.txt")
    with pytest.raises(InstallFailedError, match="leads out of the project"):
        recipe({})


def test_a_constraint_for_the_other_package_manager_is_refused(recipe):
    with pytest.raises(InvalidSpecError, match="zod<4"):
        recipe({}, "npx server", constraints=["zod<4"])


def test_stored_digests_keep_their_values(plan):
    """If these changed, an upgrade of boxd would move every server to new versions of its dependencies."""
    planned = plan("uvx --with a tool@1", constraints=["b<2"])
    assert (request_digest(planned), make_recipe(planned).digest) == (
        "9f8e8c9c12b9e89610bd2753fb347b28",
        "45cd4f9215cac41c8922d7a78be66f0e",
    )


@pytest.mark.parametrize(
    ("files", "line", "stored"),
    [
        (
            {"requirements.txt": "six  # old\n-c pins.txt", "pins.txt": "six<2"},
            "python server.py",
            "a5ad930151c6dad2ae4fc72d9dbbc4d5",
        ),
        (
            {"pyproject.toml": '[project]\nname = "a"\ndependencies = ["six"]\n'},
            "uv run server.py",
            "7bc18768729d10b63526e105ff2bd174",
        ),
        (
            {"server.py": '# /// script\n# dependencies = ["six"]\n# ///\n'},
            "python server.py",
            "09b848838939bd393844dab45b3baa2f",
        ),
        (
            {"package.json": '{"dependencies": {"zod": "3"}}', "package-lock.json": "{}"},
            "node server.js",
            "5dbe41f719c6633fc667e27068a8315e",
        ),
        (
            {"requirements.txt": "six", "package.json": '{"dependencies": {"zod": "3"}}'},
            "bash server.sh",
            "8e88558b290fa00841d142608532a55b",
        ),
    ],
)
def test_the_stored_digest_of_a_project_keeps_its_value(recipe, files, line, stored):
    assert recipe(files, line).digest == stored


@pytest.mark.parametrize(
    ("line", "env", "stored_request", "stored_recipe"),
    [
        (
            "uvx tool",
            {"UV_INDEX": "corp=https://me:pw@a.test/simple"},
            "4fde261295b480591c88292bd7a3a9c5",
            "8ed5fade101caf931da8c7653e5861fa",
        ),
        (
            "npx tool",
            {"npm_config_registry": "https://a.test/"},
            "60d156637e8f2571bad7ca683cc77a6f",
            "6fd6370230a843b4aaff3f485fb41aab",
        ),
    ],
)
def test_the_stored_digests_of_a_server_with_its_own_index_keep_their_values(
    plan, line, env, stored_request, stored_recipe
):
    planned = plan(line, env=env, exclude_newer="2026-01-01")
    assert request_digest(planned) == stored_request
    assert make_recipe(planned).digest == stored_recipe
