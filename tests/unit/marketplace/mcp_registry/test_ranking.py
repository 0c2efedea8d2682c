import json

import pytest

from boxd.errors import InvalidRequestError
from boxd.marketplace.mcp_registry.ranking import ranked, search_words
from boxd.marketplace.mcp_registry.records import read_record
from tests.support.mcp_registry import OFFICIAL, server_json


def record(name, standing=None, **fields):
    return read_record(json.dumps({"server": server_json(name, **fields), "_meta": {OFFICIAL: standing}}).encode())


def found(text, records):
    return [each.name for each in ranked(records, search_words(text))]


def test_a_whole_name_comes_before_a_word_of_a_name_and_that_before_a_part_of_a_word():
    best_first = [
        record("org.example/mcp-server-time"),
        record("com.example/time-tracker"),
        record("com.example/timezones"),
        record("com.example/uptime", description="Tells how much time a site was up."),
        record("com.example/runtime"),
        record("com.example/time", {"status": "deprecated"}),
    ]
    assert found("time", reversed(best_first)) == [each.name for each in best_first]


@pytest.mark.parametrize("own", ["com.acme/acme-mcp-server", "com.acme.mcp/mcp", "io.github.acme/mcp-server"])
def test_the_makers_own_server_comes_before_others_of_its_name(own):
    assert found("acme", [record("org.al/acme"), record(own)])[0] == own


def test_a_full_name_comes_first_whatever_its_status():
    records = [record("com.example/time2"), record("com.example/Time", {"status": "deleted"})]
    assert found("com.example/time", records) == ["com.example/Time", "com.example/time2"]


def test_a_github_account_matches_only_when_it_is_written_out():
    records = [record("io.github.alice/notes")]
    assert found("github", records) == []
    assert found("io.github.alice", records) == found("alice", records) == ["io.github.alice/notes"]


def test_what_a_registry_sends_though_it_was_not_asked_for_is_left_out():
    records = [
        record("com.example/time", {"isLatest": True}, version="2"),
        record("com.example/time", {"isLatest": False}, version="1"),
        record("com.example/weather"),
        record("org.example/time", {"status": "deleted"}),
    ]
    assert [(each.name, each.version) for each in ranked(records, ["time"])] == [("com.example/time", "2")]


def test_words_that_every_server_has_count_only_when_they_are_all_there_is():
    assert search_words("Time MCP server time") == ["time"]
    assert search_words("mcp") == ["mcp"]


@pytest.mark.parametrize("text", ["", " \t", "a b c d e f g h i", "x" * 201, "a\0b", "\ud800"], ids=ascii)
def test_a_search_that_cannot_be_made_is_refused(text):
    with pytest.raises(InvalidRequestError):
        search_words(text)
