"""What a bundle's manifest becomes."""

import json

import pytest

from boxd.errors import InvalidRequestError
from boxd.marketplace.bundles.manifest import read_bundle
from boxd.marketplace.entries.specs import make_spec
from boxd.model.server import parse_spec
from tests.support.bundles import manifest

DIGEST = "ab" * 32
MAIN = "/boxd/bundle/server/main.py"


@pytest.fixture
def option(tmp_path):
    def read(document, files=None, encoding="utf-8"):
        (tmp_path / "manifest.json").write_text(json.dumps(document), encoding)
        for name, content in (files or {}).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_bytes(content)
        return read_bundle(tmp_path, DIGEST).options[0]

    return read


def spec_of(option, **answers):
    return make_spec(option, answers, lambda key: f"notes.{key}").spec


def line(option, **answers):
    spec = spec_of(option, **answers)
    return [spec["command"], *spec.get("args", ())]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_settings_become_inputs(option, encoding):
    settings = {
        "key": {"type": "string", "sensitive": True, "required": True},
        "folders": {"type": "directory", "multiple": True},
        "limit": {"type": "number", "default": 10},
        "quiet": {"type": "boolean", "default": False},
        "file": {"type": "file"},
        "unused": {"type": "string", "required": True},
    }
    args = ["${__dirname}${/}main.py", "--config", "${user_config.file}", "--in", "${user_config.folders}"]
    env = {"KEY": "${user_config.key}", "OPTIONS": "${user_config.limit},${user_config.quiet}", "DATA": "${HOME}/.a"}
    found = option(manifest(args=args, env=env, user_config=settings), encoding=encoding)

    assert [each.key for each in found.inputs] == ["key", "folders", "limit", "quiet", "file"]
    assert spec_of(found, key="private", folders=["/a", "/b"]) == {
        "command": "python3",
        "args": ["/boxd/bundle/main.py", "--in", "/a", "/b"],
        "env": {"KEY": "${secret:notes.key}", "OPTIONS": "10,false", "DATA": "/boxd/home/.a"},
        "box": {"bundle": DIGEST},
    }


@pytest.mark.parametrize(
    ("default", "placeholder", "kept"),
    [
        ("${HOME}/Documents", "~/Documents", None),
        ("${DESKTOP}", "~/Desktop", None),
        ("/srv/data", "/srv/data", None),
        ("${HOME}/.notes", "", "/boxd/home/.notes"),
        ("${__dirname}/data", "", "/boxd/bundle/data"),
    ],
)
def test_only_the_user_chooses_a_path_of_the_host(option, default, placeholder, kept):
    settings = {"folder": {"type": "directory", "default": default}}
    (folder,) = option(manifest(args=["${user_config.folder}"], user_config=settings)).inputs
    assert (folder.placeholder, folder.default, folder.is_required) == (placeholder, kept, kept is None)


def test_the_users_documents_are_asked_for(option):
    found = option(manifest(args=["${DOCUMENTS}/notes"]))
    assert [(each.format, each.is_required) for each in found.inputs] == [("directory", True)]
    assert line(found, DOCUMENTS="/docs") == ["python3", "/docs/notes"]


def test_a_manifest_names_no_secret_and_no_option(option):
    settings = {"a": {"type": "string", "default": "{secret:token}"}}
    document = manifest(args=["${secret:token}", "$${user_config.a}"], env={"A": "${secret:token}"})
    document["server"]["mcp_config"] |= {"box": {"network": "on"}, "cwd": "/srv"}
    spec = spec_of(option(document | {"user_config": settings}))
    assert parse_spec(spec).secret_names() == set()
    assert (spec["box"], "cwd" in spec) == ({"bundle": DIGEST}, False)


def test_linux_has_its_override(option):
    document = manifest("node.exe", ["a.js"], {"A": "1", "B": "1"}, type="node", dxt_version="0.1")
    overrides = {"linux": {"command": "node", "env": {"B": "2"}}, "darwin": {"args": ["mac.js"]}}
    document["server"]["mcp_config"]["platform_overrides"] = overrides
    found = option(document)
    assert (line(found), spec_of(found)["env"]) == (["node", "a.js"], {"A": "1", "B": "2"})


@pytest.mark.parametrize(
    ("kind", "words"), [("node", ["node"]), ("python", ["python3"]), ("uv", ["uv", "run"]), ("binary", [])]
)
def test_an_entry_point_is_enough(option, kind, words):
    document = manifest(server={"type": kind, "entry_point": "server\\main.py"})
    assert line(option(document, {"server/main.py": b"#!"})) == [*words, MAIN]


def test_a_virtual_environment_gives_its_packages_and_its_release(option):
    packages = "server/venv/lib/python3.12/site-packages"
    files = {f"{packages}/core/_core.cpython-312-x86_64-linux-gnu.so": b""}
    spec = spec_of(option(manifest("${__dirname}/server/venv/bin/python"), files))
    assert (spec["command"], spec["env"]) == ("python3.12", {"PYTHONPATH": f"/boxd/bundle/{packages}"})


def test_no_link_is_followed_in_the_search_for_packages(option, tmp_path):
    (tmp_path / "venv").symlink_to("other")
    assert "env" not in spec_of(option(manifest(), {"other/lib/site-packages/a.py": b""}))


def test_a_number_is_held_to_its_range(option):
    settings = {"n": {"type": "number", "default": 10.0, "min": 0, "max": 2_000_000}}
    found = option(manifest(args=["${user_config.n}"], user_config=settings))
    assert line(found) == ["python3", "10"]
    for answer in ("0", "2000000"):
        assert line(found, n=answer) == ["python3", answer]
    for answer, advice in (("-0.5", "Give at least 0."), ("1e999", "Give at most 2000000.")):
        with pytest.raises(InvalidRequestError) as refusal:
            line(found, n=answer)
        assert refusal.value.advice == advice


def test_a_key_is_secret_without_the_flag(option):
    found = option(manifest(env={"A": "${user_config.api_key}"}, user_config={"api_key": {"title": None}}))
    assert spec_of(found, api_key="private")["env"] == {"A": "${secret:notes.api_key}"}


def test_prose_and_links_are_safe_to_show(option, tmp_path):
    text = "a\x1b\u202e\nb"
    prose = dict.fromkeys(["name", "display_name", "version", "description"], text)
    links = {"homepage": "javascript:alert(1)", "repository": {"url": "https://example.com/notes"}}
    found = option(manifest(args=["${user_config.a}"], user_config={"a": {"title": text}}, **prose, **links))
    entry = read_bundle(tmp_path, DIGEST)
    shown = [entry.name, entry.title, entry.version, entry.description, found.identifier, found.inputs[0].description]
    assert set(shown) == {"a b"}
    assert (entry.website_url, entry.repository_url) == (None, "https://example.com/notes")


def test_a_manifest_that_is_not_json_is_refused_with_the_line(tmp_path):
    (tmp_path / "manifest.json").write_text('{\n"name": notes}')
    with pytest.raises(InvalidRequestError, match="line 2"):
        read_bundle(tmp_path, DIGEST)


@pytest.mark.parametrize(
    ("document", "problem"),
    [
        (manifest(compatibility={"platforms": ["darwin", "win32"]}), "made for 'darwin, win32'"),
        (manifest("server/mac", type="binary"), "for macOS or Windows"),
        (manifest("server/absent", type="binary"), "does not have its program"),
        (manifest("${user_config.a}", user_config={"a": {"default": "docker"}}), "command is a setting"),
        (manifest(args=["${user_config.a}"]), "does not declare"),
        (manifest(env={"A B": ""}), "variable's name"),
        (manifest(type="java"), "server.type"),
        (manifest(server={"type": "node"}), "neither an entry point nor a command"),
        ([], "manifest.json is faulty"),
    ],
)
def test_a_refusal_has_its_reason(option, document, problem):
    with pytest.raises(InvalidRequestError, match=problem):
        option(document, {"server/mac": b"\xcf\xfa\xed\xfe"})
