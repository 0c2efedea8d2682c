import re
import shlex
import subprocess

import pytest
from uv import find_uv_bin

from boxd.commandline.forms import plain_line
from boxd.commandline.parsing import parse_command
from boxd.errors import BoxdError, InvalidSpecError
from boxd.provision.install.recipe import make_recipe, request_digest
from tests.support.harness import write


def parse(line):
    return parse_command(plain_line(shlex.split(line)).argv)


@pytest.mark.parametrize("launcher", ["run", "tool run"])
def test_each_option_in_uvs_help_is_read_or_refused_with_a_reason(launcher):
    text = subprocess.check_output([find_uv_bin(), *launcher.split(), "--help"], text=True)
    options = re.findall(r"^ {2,6}(?:(-\w), )?(--[\w-]+)( <)?", text, re.MULTILINE)
    assert len(options) > 50

    refused = set()
    for short, long, takes_a_value in options:
        for name in {short or long, long} - {"-h"}:
            try:
                assert parse(f"uv {launcher} {name} {'value' if takes_a_value else ''} server -x").argv[-1] == "-x"
                assert "value" not in parse(f"uv {launcher} {name} {'value' if takes_a_value else ''} server").argv
            except InvalidSpecError as error:
                assert "cannot apply `uv" in error.message  # noqa: PT017
                refused.add(long)
    assert refused - {"--lfs"} == {"--python-platform", "--keyring-provider", "--help"}


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("uvx -qqp3.12 -wsix t -vv -p1", {"argv": ("t", "-vv", "-p1"), "python": "3.12", "packages": ("six",)}),
        ("uvx -qw six -P six t", {"argv": ("t",), "packages": ("six",), "installer_options": ()}),
        ("uvx -C --a=b --no-build t", {"installer_options": ("--config-setting=--a=b", "--no-build")}),
        ("uvx -c c.txt --env-file e t", {"paths_in_options": ("c.txt", "e"), "tool": "t"}),
        ("uvx --with-editable /p t", {"editables": ("/p",), "project": "/p"}),
        ("uvx -w a python@3.12 -m a", {"argv": ("python3", "-m", "a"), "tool": None, "python": "3.12"}),
        ("uv run --dev --no-group docs -P a s", {"uv_run": ("--dev", "--no-group=docs", "--upgrade-package=a")}),
        ("uv --color never run --env-file a --no-env-file s", {"argv": ("s",), "env_files": ()}),
        ("pipx run --no-cache --backend pip --spec a==1 b", {"argv": ("b",), "tool": "a==1"}),
        (
            "pipx run --pip-args '--pre -i https://h/s' --cooldown 7 t",
            {"installer_options": ("--pre", "--index-url=https://h/s", "--exclude-newer=7 days")},
        ),
        ("pipx run --python-args=-u /p/s.py a", {"argv": ("python3", "-u", "/p/s.py", "a"), "script": "/p/s.py"}),
        ("poetry -C /p -nvv run python s.py -C x", {"directory": "/p", "argv": ("python3", "s.py", "-C", "x")}),
        ("poetry run --project=/p -- s", {"directory": None, "project": "/p", "argv": ("s",), "manager": "poetry"}),
        ("pdm run -p /p s.py", {"project": "/p", "script": "s.py"}),
        ("pipenv run python s.py", {"project": ".", "manager": "pipenv"}),
    ],
)
def test_options_are_read_as_the_launcher_reads_them(line, expected):
    command = parse(line)
    assert {key: getattr(command, key) for key in expected} == expected


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("uv run https://h/s.py", "from an address"),
        ("uvx -c https://h/c.txt t", "a file on this machine"),
        ("pipx run --pip-args six t", "only options"),
        ("pipx run --pip-args --user t", "--user"),
        ("poetry install", "does not start a server"),
    ],
)
def test_what_cannot_be_applied_is_refused(line, said):
    with pytest.raises(InvalidSpecError, match=said):
        parse(line)


def test_an_env_file_reaches_the_server_below_its_env_and_not_the_installer(plan, tmp_path, monkeypatch):
    monkeypatch.setenv("DAEMONS", "key")
    text = '\ufeff# a comment\r\nexport A="1 2"\r\nB=file\r\nC=${A}-${B}-${DAEMONS}\r\nUV_INDEX=https://h/s\r\n'
    write(tmp_path, {"vars": text.encode()})
    made = plan("uvx --env-file {}/vars t", env={"B": "spec"})
    assert made.env == {"A": "1 2", "B": "spec", "C": "1 2-spec-${DAEMONS}", "UV_INDEX": "https://h/s"}
    assert not made.installer_env
    assert request_digest(made) == request_digest(plan("uvx t"))


def test_an_env_file_must_be_under_a_root_and_no_link_that_the_server_could_have_made(plan, tmp_path, tmp_path_factory):
    outside = write(tmp_path_factory.mktemp("outside"), {"vars": "A=1"})
    with pytest.raises(BoxdError, match="outside allowed_mount_roots"):
        plan(f"uvx --env-file {outside}/vars t")

    write(tmp_path, {"other/vars": "A=1", "data/own": "A=2"})
    (tmp_path / "data/link").symlink_to(tmp_path / "other/vars")
    assert plan("uvx --env-file {}/data/link t").env == {"A": "1"}
    assert plan("uvx --env-file {}/data/own t", mounts=[f"{tmp_path}/data:rw"]).env == {"A": "2"}
    with pytest.raises(BoxdError, match="through a link"):
        plan("uvx --env-file {}/data/link t", mounts=[f"{tmp_path}/data:rw"])


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("A=" + "x" * 50_000 + "".join(f"\nB{number}=${{A}}y" for number in range(100)), "longer than 128 KB"),
        ("A=1\n" * 40_000, "larger than 128 KB"),
        ("A=x" + " " * 1000 + "y", "spaces in a row"),
    ],
    ids=["references", "size", "spaces"],
)
def test_an_env_file_that_would_cost_much_memory_or_time_is_refused(plan, tmp_path, text, said):
    write(tmp_path, {"vars": text})
    with pytest.raises(InvalidSpecError, match=said):
        plan("uvx --env-file {}/vars t")


def test_an_edit_to_a_file_of_constraints_changes_the_recipe(plan, tmp_path):
    digests = set()
    for text in ("six<2", "six<1"):
        write(tmp_path, {"c.txt": text})
        digests.add(make_recipe(plan("uvx -c {}/c.txt t")).digest)
    assert len(digests) == 2
