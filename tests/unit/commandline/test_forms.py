"""Commands as people write them."""

import shlex

import pytest

from boxd.commandline.command import parse_command
from boxd.commandline.docker_run import read_docker_run
from boxd.commandline.forms import plain_line
from boxd.errors import InvalidSpecError


@pytest.mark.parametrize(
    ("words", "plain"),
    [
        (["cmd", "/c", "npx", "-y", "pkg"], "npx -y pkg"),
        ([r"C:\Windows\System32\cmd.exe", "/d", "/s", "/C", "npx.cmd -y pkg"], "npx -y pkg"),
        ([r"C:\Program Files\nodejs\node.exe", r"C:\Program Files\nodejs\npx-cli.js", "-y", "pkg"], "npx -y pkg"),
        ([r"C:\Users\ada\.local\bin\uvx.exe", "pkg"], "uvx pkg"),
        (["wsl", "-e", "uvx", "pkg"], "uvx pkg"),
        (["npx -y pkg", "more"], "npx -y pkg more"),
        (["uvx --with 'mcp<2' pkg"], "uvx --with 'mcp<2' pkg"),
        (["/home/ada/.local/bin/uvx pkg"], "/home/ada/.local/bin/uvx pkg"),
        (["/opt/My Server/run", "a b"], "'/opt/My Server/run' 'a b'"),
        (['"/opt/My Server/run"'], "'/opt/My Server/run'"),
        (["/usr/bin/env", "-S", "npx -y pkg"], "npx -y pkg"),
        (["pnpm", "dlx", "pkg"], "npx pkg"),
        (["bunx", "pkg"], "npx pkg"),
        (["pipx", "run", "pkg"], "uvx pkg"),
        ([r".venv\Scripts\python.exe", "server.py"], ".venv/bin/python server.py"),
        (["java", "-jar", "/srv/a.jar"], "java -jar /srv/a.jar"),
        (["npx", "mcp-remote", "https://example.test/mcp"], "npx mcp-remote https://example.test/mcp"),
    ],
    ids=lambda value: "" if isinstance(value, str) else " ".join(value),
)
def test_what_stands_around_a_command_is_taken_off(words, plain):
    assert plain_line(words).argv == shlex.split(plain)


def test_variables_before_a_command_become_its_env():
    line = plain_line(["env", "A=1", "B=x=y", "node", "C=3"])
    assert (line.argv, line.env) == (["node", "C=3"], {"A": "1", "B": "x=y"})


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (["node", r"C:\servers\index.js"], "is a Windows path"),
        (["uv", "--directory=D:/code", "run", "x"], "is a Windows path"),
        (["cd /srv && npm start"], "it is a shell line"),
        (["npx 'pkg"], "no closing quotation"),
        (["env", "-C", "/srv", "node"], "cannot apply `env -C`"),
        (["cmd", "/c"], "names no program"),
        ([" "], "names no program"),
        (["env"] * 50, "wrapped too many times"),
    ],
)
def test_a_command_that_cannot_be_run_is_refused_with_the_reason(words, said):
    with pytest.raises(InvalidSpecError) as error:
        plain_line(words)
    assert said in error.value.message
    assert error.value.hint


@pytest.mark.parametrize(
    ("line", "ecosystem", "tool"),
    [
        ("npx @scope/p@latest a", "node", "@scope/p@latest"),
        ("/home/ada/.nvm/versions/node/v20.1.0/bin/npx -y github:owner/repo", "node", "github:owner/repo"),
        ("npx --registry https://example.test -p pkg bin", "node", "pkg"),
        ("/home/ada/.local/bin/uvx --quiet --python=3.10 --with 'mcp<2' pkg", "python", "pkg"),
        ("uvx --from=git+https://example.test/r@v1 bin", "python", "git+https://example.test/r@v1"),
        ("uvx --from pkg==1.2 bin", "python", "pkg==1.2"),
        ("/srv/app/.venv/bin/python -m app", "python", None),
        ("deno run main.ts", None, None),
    ],
)
def test_a_launcher_goes_by_its_base_name_and_its_options_end_at_the_package(line, ecosystem, tool):
    command = parse_command(shlex.split(line))
    assert (command.ecosystem, command.tool) == (ecosystem, tool)


def docker_run(options):
    return read_docker_run(["docker", "run", *shlex.split(options)])


def test_docker_run_is_read_as_a_spec():
    run = docker_run(
        "-it --rm -e KEY -eA=1=2 --env=B= -v /a:/b:ro --mount type=bind,src=/c,dst=/d -m 1g --cpus=0.5 "
        "--network none -w /b --name x -u 1000 --platform linux/amd64 --tmpfs /tmp:size=1m image:1 --privileged -v"
    )
    assert run.box == {
        "image": "image:1",
        "mounts": [{"source": "/a", "target": "/b", "mode": "ro"}, {"source": "/c", "target": "/d", "mode": "rw"}],
        "memory_mb": 1024,
        "cpus": "0.5",
        "network": "off",
    }
    assert (run.env, run.passed, run.cwd, run.args) == ({"A": "1=2", "B": ""}, ["KEY"], "/b", ["--privileged", "-v"])
    assert "--user 1000 is left out" in run.warnings[0]


@pytest.mark.parametrize(
    "option",
    [
        *("--privileged", "--privileged=true", "--cap-add SYS_ADMIN", "--cap-add=ALL", "--device /dev/kvm"),
        *("--pid=host", "--network host", "--net=container:x", "--userns host", "--volumes-from x", "-ip 80:80"),
        *("--security-opt seccomp=unconfined", "--security-opt no-new-privileges=false", "-u root", "-u0:0", "-P"),
    ],
)
def test_a_flag_that_would_weaken_the_sandbox_is_refused(option):
    with pytest.raises(InvalidSpecError, match="would weaken the sandbox"):
        docker_run(f"-i {option} image")


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ("--new-flag image", "cannot apply --new-flag"),
        ("--env-file .env image", "cannot apply --env-file"),
        ("-v data:/data image", "the engine's own volumes"),
        ("--mount source=data,target=/data image", "the engine's own volumes"),
        ("-v /a:/b:rshared image", "cannot apply 'rshared'"),
        ("--mount type=bind,src=/a,dst=/b,bind-propagation=shared image", "cannot apply 'bind-propagation'"),
        ("--tmpfs /run image", "cannot apply --tmpfs"),
        ("-m lots image", "is not a size"),
        ("-i --rm", "no image"),
    ],
)
def test_what_cannot_be_applied_is_refused_and_never_dropped(options, said):
    with pytest.raises(InvalidSpecError, match=said):
        docker_run(options)


@pytest.mark.parametrize("verb", ["exec", "compose", "mcp"])
def test_no_other_docker_command_runs(verb):
    with pytest.raises(InvalidSpecError, match="would need the engine itself"):
        read_docker_run(["docker", verb, "run"])
