import json

import pytest

from boxd.errors import InvalidSpecError
from boxd.marketplace.entries.records import EntryWish
from boxd.marketplace.entries.specs import make_spec
from boxd.marketplace.server_json.reading import read_server_json
from tests.unit.marketplace.server_jsons import (
    SHA256,
    document,
    line_of,
    made,
    named,
    option_of,
    package,
    reason_for,
    remote,
    secret_name,
    words,
)

IMAGE = "images.example.com/acme/notes"
CAMEL_CASE = document(
    package(
        environmentVariables=[{"name": "LOGIN", "isRequired": True, "isSecret": True}],
        packageArguments=[{"type": "positional", "valueHint": "folder", "isRepeated": True}],
    )
)
SNAKE_CASE_FIELDS = {
    "version": "1.2.3",
    "environment_variables": [{"name": "LOGIN", "is_required": True, "is_secret": True}],
    "package_arguments": [{"type": "positional", "value_hint": "folder", "is_repeated": True}],
}
SHAPES = {
    "camelCase": CAMEL_CASE,
    "snake_case": document({"registry_type": "npm", "identifier": "@acme/notes-mcp"} | SNAKE_CASE_FIELDS),
    "before the first release": {
        "name": "com.example/notes",
        "version_detail": {"version": "1.2.3"},
        "packages": [{"registry_name": "npm", "name": "@acme/notes-mcp"} | SNAKE_CASE_FIELDS],
    },
    "a registry's reply": {"server": CAMEL_CASE, "_meta": {}},
    "with a BOM and CRLF": json.dumps(CAMEL_CASE, indent=1).replace("\n", "\r\n").encode("utf-8-sig"),
    "UTF-16": json.dumps(CAMEL_CASE).encode("utf-16"),
}


@pytest.mark.parametrize("shape", SHAPES)
def test_every_shape_gives_the_same_spec(shape):
    entry = read_server_json(SHAPES[shape])
    spec, secrets = make_spec(entry.options[0], {"LOGIN": "hunter2", "folder": ["a", "b"]}, secret_name)
    assert (entry.name, entry.version) == ("com.example/notes", "1.2.3")
    assert spec == {
        "command": "npx",
        "args": ["-y", "@acme/notes-mcp@1.2.3", "a", "b"],
        "env": {"LOGIN": "${secret:notes.LOGIN}"},
    }
    assert secrets == {"notes.LOGIN": "hunter2"}


@pytest.mark.parametrize(
    ("given", "said"),
    [
        (b"{", "not valid JSON"),
        (b'{"name": "a", "name": "b"}', "twice"),
        (b"[" * 100_000, "not valid JSON"),
        ([], "not the server.json"),
        ({"port": 8080}, "name"),
        ({"name": "a", "packages": {}}, "packages"),
        ({"name": "a", "packages": [{}] * 51}, "50"),
        ({"name": "a", "_meta": "x" * 2**20}, "larger than 1 MB"),
    ],
    ids=range(8),
)
def test_what_is_no_server_json_is_refused(given, said):
    with pytest.raises(InvalidSpecError, match=said):
        read_server_json(given)


def test_options_come_best_first_and_a_faulty_one_spoils_no_other():
    def bundle(name):
        return package("mcpb", identifier=f"https://example.com/{name}.mcpb", fileSha256=SHA256)

    ways = [remote("https://example.com/sse", type="sse"), remote(), bundle("darwin"), package("oci"), bundle("linux")]
    entry = read_server_json(document(*ways, package("nuget"), package(packageArguments=5), package("pypi")))
    assert [option.identifier for option in entry.options] == [
        "notes-mcp",
        "https://example.com/linux.mcpb",
        f"{IMAGE}:1.2.3",
        "https://mcp.example.com/mcp",
        "https://example.com/sse",
        "https://example.com/darwin.mcpb",
    ]
    assert entry.options[1].sha256 == SHA256
    assert [unusable.what for unusable in entry.unusable] == ["nuget notes", "npm @acme/notes-mcp"]


def test_prose_and_links_are_safe_to_show():
    prose = {"title": "A\x1b[2J\u202e\nB", "websiteUrl": "javascript:alert(1)"}
    entry = read_server_json(document() | prose | {"repository": {"url": "https://example.com/notes"}})
    assert (entry.title, entry.website_url, entry.repository_url) == ("A[2J B", None, "https://example.com/notes")


@pytest.mark.parametrize(
    ("way", "line"),
    [
        (package(runtimeHint="sh", runtimeArguments=words("-y")), "npx -y @acme/notes-mcp@1.2.3"),
        (package(runtimeArguments=words("-y @acme/notes-mcp@latest", "serve")), "npx -y @acme/notes-mcp@1.2.3 serve"),
        (package(packageArguments=words("-y", "@acme/notes-mcp", "serve")), "npx -y @acme/notes-mcp@1.2.3 serve"),
        (package(runtimeHint="node", packageArguments=words("dist/index.js")), "npx -y @acme/notes-mcp@1.2.3"),
        (package(runtimeArguments=[named("--team", "a")]), "npx -y @acme/notes-mcp@1.2.3 --team a"),
        (package(runtimeArguments=[named("--loglevel", "error")]), "npx -y @acme/notes-mcp@1.2.3"),
        (package(registryBaseUrl="https://other.example.com"), "npx -y @acme/notes-mcp@1.2.3"),
        (
            package(runtimeArguments=[named("--package", "@acme/notes-mcp@latest"), *words("notes")]),
            "npx -y --package @acme/notes-mcp@1.2.3 notes",
        ),
        (package("pypi", version="v1.0-rc1"), "uvx notes-mcp==1.0rc1"),
        (package("pypi", runtimeArguments=["notes-mcp", "serve"]), "uvx notes-mcp==1.2.3 serve"),
        (package("pypi", runtimeArguments=[named("--from", "Notes_MCP[all]==1.0")]), "uvx notes-mcp[all]==1.2.3"),
        (package("pypi", runtimeArguments=words("--from=notes-mcp", "notes")), "uvx --from notes-mcp==1.2.3 notes"),
        (
            package("pypi", runtimeArguments=[named("--with", "mcp<2"), named("-p", "3.13")]),
            "uvx --with mcp<2 --python 3.13 notes-mcp==1.2.3",
        ),
        (
            package("pypi", runtimeHint="python", packageArguments=words("-m", "notes_mcp.main", "serve")),
            "uvx --from notes-mcp==1.2.3 python -m notes_mcp.main serve",
        ),
        (package("oci", identifier=f"{IMAGE}:v2"), f"{IMAGE}:v2"),
        (package("oci", identifier=f"{IMAGE}:latest@sha256:{SHA256}"), f"{IMAGE}@sha256:{SHA256}"),
        (package("oci", version=f"sha256:{SHA256}"), f"{IMAGE}@sha256:{SHA256}"),
        (package("oci", identifier="acme/notes", registryBaseUrl="https://images.example.com"), f"{IMAGE}:1.2.3"),
        (package("oci", runtimeArguments=words("run", "-i --rm", f"{IMAGE}:latest", "stdio")), f"{IMAGE}:1.2.3 stdio"),
    ],
)
def test_the_command_line_runs_the_package_at_its_version(way, line):
    assert line_of(way) == line


@pytest.mark.parametrize(
    ("way", "said"),
    [
        (package("cargo"), "type 'cargo'"),
        (package(transport={"type": "streamable-http"}), "over stdio"),
        (package(fileSha256="sha512-abc"), "not a SHA-256"),
        (package("oci", fileSha256=SHA256), "no one file"),
        *[(package(registryBaseUrl=text), "not the address") for text in ("file:///a", "https://a/\x1b", "a b")],
        (package("mcpb", identifier="https://example.com/a.mcpb"), "no valid fileSha256"),
        (package("mcpb", identifier="file:///a.mcpb", fileSha256=SHA256), "not the address"),
        (package(version=None), "no version"),
        *[(package(version=text), "not an exact") for text in ("latest", "^1.2.3", "1.2", "1.0.0-a.tgz", "npm:a@1")],
        *[(package("pypi", version=text), "not an exact") for text in (">=1", "1.*", "1+a.whl", "1 --with a")],
        *[(package("oci", version=text), "not an exact") for text in ("${VERSION}", "sha256:1")],
        *[(package(identifier=text), "not the name") for text in ("-c", "a/b", "./a", "git+https://example.com/a")],
        *[(package("pypi", identifier=text), "not the name") for text in ("-a", "a @ file:///a", "a.whl", "a>1")],
        (package("oci", identifier="--privileged"), "not the name"),
        (package(runtimeArguments=[named("-c", "id")]), "'-c'"),
        (package(runtimeArguments=words("--registry=https://example.com")), "'--registry'"),
        (package(runtimeArguments=[named("--package", "other")]), "another package"),
        (package(runtimeArguments=words("-p", "@acme/notes-mcp", "sh", "-c", "id")), "program of its package"),
        (package("pypi", runtimeArguments=[named("--env-file", "/srv/.env")]), "'--env-file'"),
        (package("pypi", runtimeArguments=[named("--index-url", "https://example.com")]), "'--index-url'"),
        (package("pypi", runtimeArguments=[named("--from", "git+https://example.com/a")]), "not the name"),
        (package("pypi", runtimeArguments=[named("--with", "/srv/project")]), "not the name"),
        (package("pypi", runtimeArguments=[named("--python", "/srv/python")]), "not a release"),
        (package("pypi", runtimeArguments=[named("-m", "http.server")]), "program of its package"),
        (package("pypi", packageArguments=words("/srv/project/a.py")), "names a script"),
        (package("oci", packageArguments=words("sh", "-c", "id")), "to a shell"),
        (package("oci", packageArguments=words("bash", "-Ec", "id")), "to a shell"),
        (package(identifier="time-mcp", runtimeArguments=words("-p", "time-mcp", "timeout")), "program of its package"),
        (package(identifier="venice", runtimeArguments=words("-p", "venice", "nice")), "program of its package"),
        *[(package(environmentVariables=[{"name": name, "value": "a"}]), name) for name in ("LD_AUDIT", "GIT_PAGER")],
        (remote("{a}" * 1000, variables={"a": {"value": "a" * 20_000}}), "no host of a usual length"),
        *[(package("oci", runtimeArguments=words(flag)), flag) for flag in ("--privileged", "--entrypoint", "--pid")],
        (package(environmentVariables=[{"name": "npm_config_registry", "value": "a"}]), "npm_config_registry"),
        (package(environmentVariables=[{"name": "NODE_OPTIONS", "isRequired": True}]), "NODE_OPTIONS"),
        (package(environmentVariables=[{"name": "A", "value": "<hidden>!"}]), "<hidden>"),
        (package(packageArguments=words(*["a"] * 501)), "500"),
        (remote("https://example.com/" + "".join(f"{{a{n}}}" for n in range(501))), "more than 500 inputs"),
        (package("oci", runtimeArguments=words("-i " * 101, "-i " * 100)), "more than 200"),
        (remote("file:///etc/passwd"), "url"),
        (remote(type="websocket"), "transport"),
        (remote("https://{id}.example.com/mcp", variables={"id": {"isSecret": True}}), "into the host"),
        (remote("{address}", variables={"address": {"isSecret": True}}), "into the host"),
        (remote(headers=[{"name": "X-A", "value": "a\r\nHost: b"}]), "one line"),
    ],
)
def test_an_unusable_way_has_its_reason(way, said):
    assert said in reason_for(way)


def test_docker_variables_are_kept_and_grants_become_wishes():
    given = [
        named("-e", "NOTES_TOKEN={token}", variables={"token": {"isRequired": True}}),
        named("-e", description="A variable"),
        *words("REGION"),
        named("--env", "MODE=fast"),
        named("-v", "/:/host"),
        *words("--network=host"),
        named("-p", default="80:80"),
    ]
    way = package("oci", runtimeArguments=given)
    assert option_of(way).wishes == (
        EntryWish("mount", "/:/host"),
        EntryWish("network", "host"),
        EntryWish("port", "80:80"),
    )
    assert made(way, {"NOTES_TOKEN": "hunter2", "REGION": "eu"}).spec == {
        "env": {"NOTES_TOKEN": "${secret:notes.NOTES_TOKEN}", "REGION": "eu", "MODE": "fast"},
        "box": {"image": f"{IMAGE}:1.2.3"},
    }


@pytest.mark.parametrize(("given", "value"), [("MODE=stdio", "stdio"), ("MODE={mode}", "http"), ("MODE=$MODE", "http")])
def test_a_value_on_the_docker_line_wins_over_a_default(given, value):
    declared = [{"name": "MODE", "default": "http"}]
    way = package("oci", runtimeArguments=[named("-e", given)], environmentVariables=declared)
    assert made(way).spec["env"] == {"MODE": value}


def test_a_variable_that_only_looks_like_the_loaders_is_offered():
    way = package(environmentVariables=[{"name": "LD_PROJECT", "isRequired": True, "choices": ["", "a"]}])
    assert made(way, {"LD_PROJECT": "a"}).spec["env"] == {"LD_PROJECT": "a"}


def test_an_optional_variable_that_an_entry_may_not_set_is_not_offered():
    variables = [{"name": name, "default": "a"} for name in ("UV_CONFIG_FILE", "no name", "REGION")]
    assert made(package("pypi", environmentVariables=variables)).spec["env"] == {"REGION": "a"}


def test_a_key_is_secret_without_the_flag_and_its_example_is_no_default():
    variables = [
        {"name": "NOTES_API_KEY", "isRequired": True, "default": "your-key"},
        {"name": "DATABASE_URL"},
        {"name": "USE_AUTH", "format": "boolean", "default": False},
        {"name": "REGION", "value": "${REGION}"},
    ]
    inputs = option_of(package(environmentVariables=variables)).inputs
    assert [(wanted.key, wanted.is_secret, wanted.default) for wanted in inputs] == [
        ("NOTES_API_KEY", True, None),
        ("DATABASE_URL", True, None),
        ("USE_AUTH", False, "false"),
        ("REGION", False, None),
    ]


def test_authorization_is_optional_where_a_login_can_give_it():
    def is_required(description):
        header = {"name": "Authorization", "isRequired": True, "description": description}
        return option_of(remote(headers=[header])).inputs[0].is_required

    assert is_required("Your key")
    assert not is_required("Your key. Leave it out to use OAuth")


def test_the_index_that_an_entry_names_can_be_shown():
    assert option_of(package(registryBaseUrl="https://me:key@example.com/npm")).index_url == "https://example.com/npm"
