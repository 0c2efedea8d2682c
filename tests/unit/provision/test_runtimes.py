"""Which runtime is asked for, and how its archive is fetched, verified and unpacked."""

import io
import os
import tarfile

import pytest
from packaging.version import Version

from boxd.errors import ImageUnavailableError, InvalidSpecError
from boxd.model.config import InstallConfig
from boxd.provision.install.runtime_signs import unmet_runtimes
from boxd.provision.install.settings import install_settings
from boxd.provision.runtimes.archives import unpack
from boxd.provision.runtimes.downloads import Downloader
from boxd.provision.runtimes.mirrors import read_mirrors
from boxd.provision.runtimes.needs import read_needs
from boxd.provision.runtimes.python_builds import PythonBuilds
from boxd.provision.runtimes.runtime import Platform, Runtime, preference
from boxd.provision.runtimes.versions import npm_range
from tests.support.harness import write
from tests.support.index import tarball
from tests.support.mirror import Mirror

pytestmark = pytest.mark.anyio

ENGINES = '{"engines": {"node": ">=22"}}'
HEADER = '# /// script\n# requires-python = ">3.13"\n# ///'
REQUIRES = '[project]\nname = "a"\nrequires-python = "{}"\n'


@pytest.fixture
def mirror():
    mirror = Mirror()
    yield mirror
    mirror.close()


@pytest.mark.parametrize(
    ("text", "inside", "outside"),
    [
        (">= 22", "22.0.0 25.1.0", "21.9.9"),
        ("22", "22.0.0 22.11.1", "23.0.0 2.2.0"),
        ("v22.11.x", "22.11.4", "22.12.0"),
        ("^20.19.0 || ^22.12.0 || >=23", "20.19.0 22.13.0 24.0.0", "20.18.9 21.0.0 22.11.0"),
        ("~20.1.2", "20.1.9", "20.2.0 20.1.1"),
        (">20 <=22", "21.0.0 22.9.0", "20.9.0 23.0.0"),
        ("18 - 20.1", "18.0.0 20.1.5", "20.2.0"),
        (">=22.0.0-0", "22.0.0", "21.0.0"),
        ("*", "4.0.0", ""),
        (">=3.10,<3.13,!=3.11.*", "3.10.1 3.12.0", "3.11.4 3.13.0"),
    ],
)
def test_ranges_are_read_as_npm_and_poetry_read_them(text, inside, outside):
    versions = npm_range(text)
    assert [each for each in f"{inside} {outside}".split() if Version(each) in versions] == inside.split()


@pytest.mark.parametrize(
    ("line", "files", "asked"),
    [
        ("python3 {}/s.py", {".python-version": b"\xef\xbb\xbf# pinned\r\n3.12\r\n3.9\r\n"}, ["3.12"]),
        ("python3 {}/s.py", {".python-version": "3.12.4\n".encode("utf-16")}, ["3.12.4"]),
        ("python3 {}/s.py", {".python-version": "cpython-3.13.1-linux-x86_64-gnu"}, ["3.13.1"]),
        ("python3 {}/s.py", {".python-version": "system"}, []),
        ("python3 {}/s.py", {".tool-versions": "nodejs 22\npython 3.12.1 3.11.0"}, ["3.12.1"]),
        ("python3 {}/s.py", {"pyproject.toml": REQUIRES.format("==3.12.*")}, ["==3.12.*"]),
        ("python3 {}/s.py", {"pyproject.toml": '[tool.poetry.dependencies]\npython = "^3.12"'}, ["^3.12"]),
        ("uv run -p 3.13 {}/s.py", {".python-version": "3.12"}, ["3.13"]),
        ("uv run -p >=3.13 {}/s.py", {"pyproject.toml": REQUIRES.format("<4")}, [">=3.13", "<4"]),
        ("uv run {}/s.py", {"s.py": HEADER, ".python-version": "3.9"}, [">3.13"]),
        ("uvx tool {}/s.py", {".python-version": "3.12"}, []),
        ("node {}/s.js", {".nvmrc": "v22.11.0\n", "package.json": ENGINES}, ["v22.11.0", ">=22"]),
        ("node {}/s.js", {".nvmrc": "lts/jod"}, ["22"]),
        ("node {}/s.js", {".nvmrc": "lts/*"}, []),
        ("node {}/s.js", {".node-version": "24"}, ["24"]),
        ("node {}/s.js", {"package.json": '{"volta": {"node": "22.1.0"}}'}, ["22.1.0"]),
        ("node {}/s.js", {"mise.toml": '[tools]\nnode = "24"'}, ["24"]),
        ("node {}/s.js", {"package.json": '{"engines": ["node"], "packageManager": "pnpm@11.1.0"}'}, [">=22.13"]),
    ],
)
def test_what_a_command_and_its_project_ask_for(plan, tmp_path, line, files, asked):
    write(tmp_path, {"s.py": "", "s.js": ""} | files)
    needs = read_needs(plan(line), "node" if line.startswith("node") else "python")
    assert [need.versions.text for need in needs.needs] == asked
    assert not needs.warnings


def test_an_option_wins_over_a_pin_and_over_engines_but_not_over_what_must_hold(plan, tmp_path):
    files = {".nvmrc": "24", "package.json": ENGINES, ".python-version": "3.13"}
    write(tmp_path, files | {"s.py": "", "s.js": "", "pyproject.toml": REQUIRES.format(">=3.12")})

    node = read_needs(plan("node {}/s.js", node="20"), "node")
    assert str(node) == "box.node asks for Node 20"
    assert "package.json asks for Node >=22" in node.warnings[0].message
    assert read_needs(plan("python3 {}/s.py", python="3.12"), "python").are_met_by(Version("3.12.1"))
    assert plan("uvx tool", env={"UV_PYTHON": "3.9"}, python="3.12").python_release == "3.12"

    with pytest.raises(InvalidSpecError, match=r"box.python asks for Python 3.11, and pyproject.toml asks .* >=3.12"):
        read_needs(plan("python3 {}/s.py", python="3.11"), "python")
    with pytest.raises(InvalidSpecError, match=r"it is 3.12, and the command asks for Python 3.1\."):
        plan("uvx --python 3.1 tool", python="3.12")


@pytest.mark.parametrize("text", ["$(reboot)", "../../22", "9" * 5000])
def test_a_pin_that_is_no_version_is_refused(plan, tmp_path, text):
    write(tmp_path, {"s.js": "", "s.py": "", ".nvmrc": text, ".python-version": text})
    for line, language in ("node {}/s.js", "node"), ("python3 {}/s.py", "python"):
        with pytest.raises(InvalidSpecError, match="which is no version") as error:
            read_needs(plan(line), language)
        assert len(error.value.message) < 200


def test_the_nearest_release_with_long_term_support_is_preferred():
    versions = map(Version, ["18.1.0", "21.0.0", "22.1.0", "22.10.0", "24.0.0"])
    ranked = sorted(versions, key=lambda version: preference("node", version, Version("20.1.0")))
    assert list(map(str, ranked)) == ["22.10.0", "22.1.0", "24.0.0", "18.1.0", "21.0.0"]


@pytest.mark.parametrize(
    ("line", "unmet"),
    [
        ("current Python version (3.11.2) does not satisfy Python>=3.12,<3.14 and a==1", {"python": ">=3.12,<3.14"}),
        ("Because a==1.0 requires Python ==3.12.1 and only a==1.0 is available", {"python": "==3.12.1"}),
        ("(`cp313`), but we only found wheels with the following Python ABI tags: `cp39`", {"python": ">=3.9,<3.10"}),
        ("ERROR: Package 'a' requires a different Python: 3.11.2 not in '>=3.12'", {"python": ">=3.12"}),
        ("npm warn EBADENGINE   required: { npm: '>=9', node: '20.x || >=22' },", {"node": "20.x || >=22"}),
        ('npm error notsup Required: {"node":">=22"}', {"node": ">=22"}),
        ("npm warn EBADENGINE   current: { node: 'v20.1.0' }", {}),
    ],
)
def test_an_installers_word_that_it_needs_another_version(line, unmet):
    assert unmet_runtimes(line) == unmet


def test_the_operators_mirror_wins_over_the_hosts(tmp_path):
    write(tmp_path, {"uv/uv.toml": 'python-install-mirror = "file"\npython-downloads = "never"'})
    host = {"XDG_CONFIG_HOME": str(tmp_path), "NVM_NODEJS_ORG_MIRROR": "host"}
    mirrors = read_mirrors(InstallConfig(), host)
    assert (mirrors.python, mirrors.node, mirrors.forbids_python_downloads) == ("file", "host", True)
    mirrors = read_mirrors(InstallConfig(python_mirror="own", env={"NODEJS_ORG_MIRROR": "operator"}), host)
    assert (mirrors.python, mirrors.node, mirrors.forbids_python_downloads) == ("own", "operator", False)


def archive_with(path, *members):
    with tarfile.open(path, "w") as archive:
        for name, kind, target in members:
            member = tarfile.TarInfo(name)
            member.type = kind
            member.linkname = target
            member.mode = 0o4755
            archive.addfile(member, io.BytesIO())
    return path


def test_an_archive_keeps_its_links_and_loses_setuid(tmp_path):
    members = [("top/lib/a", tarfile.REGTYPE, ""), ("top/bin/a", tarfile.SYMTYPE, "../lib/a")]
    unpack(archive_with(tmp_path / "a.tar", *members), tmp_path / "out")
    assert os.readlink(tmp_path / "out/bin/a") == "../lib/a"
    assert (tmp_path / "out/bin/a").stat().st_mode & 0o7777 == 0o755


@pytest.mark.parametrize(
    "members",
    [
        [("top/../../escaped", tarfile.REGTYPE, "")],
        [("top/a", tarfile.SYMTYPE, "..")],
        [("top/a", tarfile.SYMTYPE, "/")],
        [("top/a", tarfile.SYMTYPE, "."), ("top/a/b", tarfile.SYMTYPE, ".."), ("top/b/escaped", tarfile.REGTYPE, "")],
        [("top/a", tarfile.LNKTYPE, "../a.tar")],
        [("top/a", tarfile.FIFOTYPE, "")],
    ],
)
def test_an_archive_that_reaches_outside_is_refused(tmp_path, members):
    with pytest.raises(ImageUnavailableError, match="was refused"):
        unpack(archive_with(tmp_path / "a.tar", *members), tmp_path / "out")
    assert sorted(os.listdir(tmp_path)) == ["a.tar", "out"]


def downloader(plan, host_env=None):
    return Downloader(plan, install_settings(InstallConfig(), host_env or {}), "node_mirror")


async def test_install_network_holds_for_a_download_and_for_its_redirects(plan, mirror, tmp_path):
    other = Mirror()
    mirror.redirects["/a"] = f"{other.url}/b"
    other.files["/b"] = b"content"
    both = [f"localhost:{mirror.port}", f"localhost:{other.port}"]
    try:
        for network in "off", both[1:], both[:1]:
            with pytest.raises(ImageUnavailableError, match="install_network does not allow"):
                await downloader(plan(install_network=network)).save(f"{mirror.url}/a", tmp_path / "a", 1)
        assert (mirror.requests, other.requests) == (["/a"], [])

        await downloader(plan(install_network=both)).save(f"{mirror.url}/a", tmp_path / "a", 1)
        assert (tmp_path / "a").read_bytes() == b"content"
    finally:
        other.close()


async def test_a_download_goes_through_the_proxy_is_bounded_and_hides_its_login(plan, mirror, tmp_path):
    mirror.files["http://mirror.test/a"] = b"0" * (1024 * 1024 + 1)
    through_the_proxy = downloader(plan(), {"HTTP_PROXY": mirror.url})
    with pytest.raises(ImageUnavailableError, match="larger than 1 MB") as error:
        await through_the_proxy.save("http://user:sesame@mirror.test/a", tmp_path / "a", 1)
    assert "sesame" not in error.value.message


async def test_a_mirrors_python_is_held_to_the_checksum_that_uv_has(plan, mirror, tmp_path):
    class Anything(dict):
        def __contains__(self, path):
            return True

        def get(self, path, default):
            return tarball({"python/bin/python3": ""})

    mirror.files = Anything()
    mirrors = read_mirrors(InstallConfig(python_mirror=mirror.url), {"XDG_CONFIG_HOME": str(tmp_path)})
    builds = PythonBuilds(mirrors, downloader(plan()), Platform("aarch64", "musl"), tmp_path)
    with pytest.raises(ImageUnavailableError, match="checksum is not the published one"):
        await builds.unpack(Runtime("python", max(await builds.versions()), "name"))
    (path,) = mirror.requests
    assert "aarch64-unknown-linux-musl" in path
