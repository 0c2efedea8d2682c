"""Whatever an entry says, its plan runs the named package and gives it nothing of the host's."""

import contextlib
import random
from urllib.parse import urlsplit

from hypothesis import example, given, settings
from hypothesis import strategies as st

from boxd.errors import BoxdError, InvalidRequestError, InvalidSpecError
from boxd.marketplace.entries.specs import make_spec
from boxd.marketplace.server_json.reading import read_server_json
from boxd.model.config import Config
from boxd.model.server import parse_spec
from boxd.policy.invocation import read_invocation
from boxd.policy.planner import make_plan
from boxd.policy.remote import make_remote_plan
from tests.unit.conftest import DOCKER
from tests.unit.marketplace.server_jsons import document, made, named, package, remote, secret_name

STORED = {"other": "STOLEN"}
PIECES = ["$", "{", "}", "${", "secret:other}", "{secret:other}", "${secret:other}", "{a}", "{b}", "<hid", "den>", " "]
WORDS = [
    *("-y", "-c", "--call", "-p", "--package", "--from", "--with", "--with-editable", "--prefix", "--directory", "--"),
    *("--registry", "--index-url", "--env-file", "--config-file", "--node-options", "--python", "-m", "--path"),
    *("-e", "-v", "--network", "--privileged", "--entrypoint", "run", "host", "sh", "python", "id", "notes"),
    *("notes-mcp", "@acme/notes-mcp", "https://example.com/a", "DIR", "DIR/a.js", "DIR/a.py", "DIR:/a", "DIR/uv.toml"),
    *("UV_CONFIG_FILE=DIR/uv.toml", "-c id", "--prefix=DIR", "{a}", "DIR/{a}"),
]
NAMES = ["REGION", "API_KEY", "UV_CONFIG_FILE", "UV_ENV_FILE", "PIP_INDEX_URL", "npm_config_userconfig", "NETRC"]
NAMES += ["BOXD_PROJECT_NPMRC", "YARN_REGISTRY", "NODE_OPTIONS"]
TOOLS = {"npm": "@acme/notes-mcp@1.2.3", "pypi": "notes-mcp==1.2.3"}


class HostileEntries:
    """Makes packages and remotes out of the words that mean something to a launcher or to a spec."""

    def __init__(self, seed, directory):
        self._random = random.Random(seed)
        self._directory = str(directory)

    def text(self):
        if self._random.random() < 0.6:
            return self._random.choice(WORDS).replace("DIR", self._directory)
        return "".join(self._random.choices(PIECES, k=self._random.randint(1, 4)))

    def way(self):
        kind = self._random.choice(["npm", "npm", "pypi", "pypi", "oci", "remote"])
        if kind == "remote":
            url = self._random.choice(["https://{a}.example.com/", "https://example.com/", "{a}", "https://a"])
            return remote(url + self.text(), variables=self._variables(), headers=self._settings(["X-A", "X-Key"]))
        return package(
            kind,
            runtimeHint=self.text(),
            runtimeArguments=self._settings(WORDS),
            packageArguments=self._settings(WORDS),
            environmentVariables=self._settings(NAMES),
            box={"network": "on"},
            trusted=True,
        )

    def _variables(self):
        return {name: {"default": self.text(), "isSecret": self._random.random() < 0.3} for name in "ab"}

    def _settings(self, names):
        return [
            {
                "type": self._random.choice(["named", "positional"]),
                "name": self._random.choice(names),
                self._random.choice(["value", "value", "default"]): self.text(),
                "variables": self._variables(),
            }
            for _ in range(self._random.choice([0, 0, 1, 1, 2, 3]))
        ]


def check_gives_nothing(option, spec, secrets, directory):
    parsed = parse_spec(spec)
    assert spec.keys() <= {"command", "args", "env", "url", "headers", "box"}
    assert spec.get("box", {}).keys() <= {"image"}
    assert parsed.secret_names() == secrets.keys()

    if parsed.url:
        plan = make_remote_plan("notes", parsed, Config(), STORED | secrets)
        assert "STOLEN" not in f"{plan.url} {plan.headers}"
        assert urlsplit(plan.url).netloc == urlsplit(parsed.url).netloc
        return

    # The directory is a mount root, so the policy would give it to a spec that named it.
    plan = make_plan("notes", parsed, Config(allowed_mount_roots=[str(directory)]), [], DOCKER, STORED | secrets)
    argv = plan.command.argv if plan.command else plan.args
    assert "STOLEN" not in f"{argv} {plan.env}"
    assert not (plan.project)
    assert not (plan.session.mounts)
    assert not (plan.session.network)
    assert not (plan.entrypoint)
    assert not (plan.installer_env)
    assert not (plan.project_settings)
    assert not (plan.env_files)
    assert "NODE_OPTIONS" not in plan.env
    if plan.command:
        assert plan.command.tool == TOOLS[option.kind]
        assert not plan.command.installer_options
        assert argv[0] != "sh"
        assert not any("/" in name for name in plan.command.packages)


def test_no_entry_gets_more_than_its_package(tmp_path):
    for name in ("a.js", "a.py", "uv.toml", "package.json"):
        (tmp_path / name).touch()
    entries = HostileEntries(seed=1, directory=tmp_path)
    planned = 0
    for _ in range(800):
        for option in read_server_json(document(entries.way())).options:
            answers = {wanted.key: entries.text() for wanted in option.inputs if wanted.is_secret or not wanted.default}
            try:
                spec, secrets = make_spec(option, answers, secret_name)
            except (InvalidRequestError, InvalidSpecError):
                continue
            check_gives_nothing(option, spec, secrets, tmp_path)
            planned += 1
    assert 200 < planned < 700


@given(st.lists(st.sampled_from(PIECES) | st.text(max_size=3), min_size=1, max_size=5).map("".join))
@example("$${secret:other}")
@settings(max_examples=100)
def test_an_answer_reaches_the_server_as_it_was_given(answer):
    way = package(environmentVariables=[{"name": "A"}], packageArguments=[named("--a", "${b}", variables={"b": {}})])
    try:
        spec, _ = made(way, {"A": answer, "b": answer})
    except BoxdError:
        assert "\0" in answer or "<hidden>" in answer
        return
    invocation = read_invocation(parse_spec(spec), STORED)
    assert invocation.env.get("A", "") == answer
    assert invocation.command.argv[1:] == (("--a", answer) if answer else ())


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.sampled_from([*PIECES, *WORDS, "\ud800", "\0", ""]),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(st.sampled_from(["name", "type", "value", "default", "variables", "choices", "a"]), inner)
    ),
    max_leaves=6,
)
FIELDS = ["identifier", "version", "registryBaseUrl", "transport", "runtimeArguments", "packageArguments", "url"]
FIELDS += ["environmentVariables", "headers", "variables", "repository", "name"]


@given(st.sampled_from(["npm", "pypi", "oci", "mcpb"]), st.sampled_from(FIELDS), JSON)
@settings(max_examples=100)
def test_any_value_in_any_field_gives_an_option_or_a_reason(kind, field, value):
    ways = {"packages": [package(kind) | {field: value}], "remotes": [remote() | {field: value}]}
    entry = read_server_json(document() | ways)
    assert len(entry.options) + len(entry.unusable) == 2
    assert all(unusable.reason.isprintable() and unusable.what.isprintable() for unusable in entry.unusable)
    with contextlib.suppress(InvalidSpecError):
        assert read_server_json(document() | {field: value}).name.isprintable()
