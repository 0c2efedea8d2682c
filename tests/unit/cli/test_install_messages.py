"""What `boxd install` and `boxd ls --outdated` say when something is amiss. The daemon's replies are made up."""

import asyncio
import contextlib
from pathlib import Path

import pytest
from typer import Exit

from boxd.api.mcp_registry import input_json
from boxd.cli import output
from boxd.cli.commands import tools
from boxd.cli.editor_files.grants import Grants
from boxd.cli.installs import indexes
from boxd.cli.installs.asking import answers_in, describe_input
from boxd.cli.installs.installing import InstallDialog
from boxd.cli.installs.outdated import list_outdated
from boxd.cli.installs.references import read_reference
from boxd.client import Box, BoxError
from boxd.errors import BoxdError
from boxd.marketplace.entries.records import EntryInput
from boxd.registry.proposals import Proposal


def dialog(reference="./my notes.mcpb"):
    request = {"source": {"bundle": "ab"}, "data_directory": "/data", "accept": None}
    return InstallDialog(reference=reference, request=request, yes=True, dry_run=False, looks_up=False, tests=True)


def test_yes_creates_no_folder_that_only_an_answer_names():
    def consent(*directories):
        proposal = Proposal(directories=list(directories), deferred_mounts=["/mounted"])
        dialog()._get_consent({"must_accept": None, "remote": None}, Grants({}, proposal))

    consent("/data/notes", "/mounted")
    with pytest.raises(BoxdError, match="/typo does not exist"):
        consent("/data/notes", "/typo")


@pytest.mark.parametrize(
    ("has_a_terminal", "yes", "answer", "agrees"),
    [(True, False, True, True), (True, False, False, False), (True, True, True, False), (False, False, True, False)],
)
def test_only_an_answer_on_a_terminal_agrees_to_another_index(monkeypatch, has_a_terminal, yes, answer, agrees):
    monkeypatch.setattr(indexes, "can_ask", lambda: has_a_terminal)
    monkeypatch.setattr(output, "confirm", lambda question: answer)
    request = {"accept": None}
    preview = {"must_accept": "npm:notes", "unused_index": {"url": "https://example.com", "advice": "Set it up."}}
    with contextlib.nullcontext() if agrees else pytest.raises(BoxdError, match="was not taken"):
        indexes.agree_to_the_machines_index(request, preview, yes=yes)
    assert request["accept"] == ("npm:notes" if agrees else None)


def test_the_range_of_a_number_is_shown():
    wanted = EntryInput(key="size", format="number", minimum=0, maximum=2_000_000)
    assert "at least 0, at most 2000000" in describe_input(input_json(wanted))


def test_an_interrupted_test_says_that_the_server_stays(monkeypatch, capsys):
    def interrupt(name):
        raise KeyboardInterrupt

    monkeypatch.setattr(tools, "test", interrupt)
    with pytest.raises(KeyboardInterrupt):
        dialog()._test("notes")
    assert "notes stays installed" in capsys.readouterr().err


def test_a_taken_name_gets_commands_that_suit_the_source():
    hint = dialog()._name_taken_error("notes").hint
    for command in ("test notes", "rm notes", "update notes --from './my notes.mcpb'"):
        assert f"`boxd {command}`" in hint


def test_one_outage_is_one_warning(monkeypatch, capsys):
    async def check_versions(box):
        return [{"name": name, "latest": None, "status": None, "error": "It is down."} for name in "ab"]

    monkeypatch.setattr(Box, "check_versions", check_versions)
    with pytest.raises(Exit):
        list_outdated(as_json=False)
    assert capsys.readouterr().err == "warning: a, b could not be checked. It is down.\n"


def test_a_file_that_is_not_json_is_named(tmp_path):
    (tmp_path / "comma.json").write_text('{"name": "a",}')
    with pytest.raises(BoxdError, match=r"comma\.json is not valid JSON"):
        read_reference(str(tmp_path / "comma.json"), None)


@pytest.mark.parametrize(("word", "named"), [("UNSET_NAME", "UNSET_NAME"), ("sk-a-pasted-key", "number 2")])
def test_an_unset_variable_is_named_unless_it_may_be_a_key(word, named):
    with pytest.raises(BoxdError, match=f"^--env {named}: "):
        answers_in(["A=1", word])


@pytest.mark.parametrize(("source", "choices"), [(Path("server.json"), {}), ("com.example/a@1", {"version": "2"})])
def test_a_wrong_source_is_an_error_of_the_client(source, choices):
    with pytest.raises(BoxError) as refusal:
        asyncio.run(Box().preview_install(source, **choices))
    assert refusal.value.code == "invalid_request"
