import contextlib
import re
import tempfile
from pathlib import Path

from hypothesis import given, settings
from hypothesis import strategies as st

from boxd.catalog.names import CatalogNames, could_name
from boxd.store import Store

SERVERS = st.sampled_from(["a", "a-b", "a_b", "a__b", "検索", "天気", "s" * 64, "s" * 63 + "t"])
TOOLS = st.lists(st.sampled_from(["c", "b__c", "b.c", "_b__c", "é", "t" * 60, "t" * 128]), unique=True)


def test_a_name_is_the_servers_and_the_tools_with_underscores(tmp_path):
    with contextlib.closing(Store(tmp_path / "db")) as store:
        names = CatalogNames(store.catalog, "tools")
        assert names.give("brave-search", ["brave_web_search"]) == {
            "brave_web_search": "mcp__brave_search__brave_web_search"
        }
        assert (
            names.give("brave_search", ["brave_web_search"])["brave_web_search"]
            == "mcp__brave_search__brave_web_search_55a210f7"
        )


@settings(max_examples=40)
@given(st.lists(st.tuples(SERVERS, TOOLS), max_size=8))
def test_a_name_is_valid_has_one_owner_and_never_changes(listings):
    given_names = {}
    with tempfile.TemporaryDirectory() as folder, contextlib.closing(Store(Path(folder, "db"))) as store:
        for server, tools in listings * 2:
            names = CatalogNames(store.catalog, "tools")
            for own, name in names.give(server, tools).items():
                assert re.fullmatch("mcp__[A-Za-z0-9_]{1,59}", name)
                assert (given_names.setdefault((server, own), name), names.owner(name)) == (name, (server, own))
                assert could_name(name, server)
    assert len(set(given_names.values())) == len(given_names)
