"""Wrapping an entry and unwrapping it, in any layout."""

import json
import tomllib
from pathlib import Path

from hypothesis import given
from hypothesis import strategies as st

from boxd.editors.document import parse_document
from boxd.editors.rewrite import apply_edits, unwrap_entry, wrap_entry

WORDS = ["/opt/my tools/boxd", "run", "--mount", '/srv/a "b" 検索', "--"]
TEXTS = st.text("ab-/\\\"'#,]}検 ", max_size=6) | st.just("--")
JSON_GAPS = st.sampled_from(["", " ", "\n", "\r\n\t", "\n    ", " /* , ] */ ", ' // "a",\n'])
TOML_GAPS = st.sampled_from(["", " ", "\n  ", ' # "a",\n'])
PROGRAMS = st.sampled_from(["npx", "/opt/a b/検", 'C:\\"x"'])


def draw_list(draw, gaps, pieces, brackets):
    """Put the pieces between brackets, with random gaps and perhaps a trailing comma."""
    inside = ",".join(draw(gaps) + piece + draw(gaps) for piece in pieces)
    last_comma = draw(st.sampled_from(["", ","])) if pieces else ""
    return brackets[0] + inside + last_comma + draw(gaps) + brackets[1]


@st.composite
def json_files(draw):
    """Draw the name and the text of a JSON file that has two entries, in a random layout."""

    def string(value):
        return json.dumps(value, ensure_ascii=draw(st.booleans()))

    def table(**members):
        pieces = [f'"{key}"{draw(JSON_GAPS)}:{draw(JSON_GAPS)}{value}' for key, value in members.items()]
        return draw_list(draw, JSON_GAPS, draw(st.permutations(pieces)), "{}")

    def entry():
        words = [string(word) for word in draw(st.lists(TEXTS, max_size=3))]
        with_args = {"args": draw_list(draw, JSON_GAPS, words, "[]")}
        args = draw(st.sampled_from([with_args, {}]))
        program = string(draw(PROGRAMS))
        if draw(st.booleans()):
            return table(command=table(path=program, **args), settings="{}")
        return table(command=program, env='{"A": "--"}', **args)

    return "mcp.json", draw(st.sampled_from(["", "\ufeff"])) + table(mcpServers=table(a=entry(), b=entry()))


@st.composite
def toml_files(draw):
    """Draw the name and the text of a TOML file that has two entries, in a random layout."""

    def entry(name):
        args = draw_list(draw, TOML_GAPS, [json.dumps(word) for word in draw(st.lists(TEXTS, max_size=3))], "[]")
        program = draw(st.sampled_from(["'npx'", '"a\\u0062"', '"""uvx"""']))
        prefix = draw(st.sampled_from(["", f"{name}."])) if name == "b" else ""
        lines = [f"{prefix}command{draw(st.sampled_from(['=', ' = ']))}{program}", f"{prefix}env = {{ A = 'x' }}"]
        lines += draw(st.sampled_from([[], [f"{prefix}args = {args}"]]))
        ends = st.sampled_from(["\n", " # note\n", "\n\n  "])
        head = "[mcp_servers]\n" if prefix else f"[mcp_servers.{name}]\n"
        return head + "".join(line + draw(ends) for line in draw(st.permutations(lines)))

    text = entry("b") + entry("a")
    text = text.rstrip() if draw(st.booleans()) else text
    return "config.toml", text.replace("\n", draw(st.sampled_from(["\n", "\r\n"])))


def commands(text, name):
    """Return the whole command line of each entry in a file."""
    found = []
    for entry in parse_document(text, Path(name)).entries:
        fields = entry.node.value()
        fields = fields["command"] if isinstance(fields["command"], dict) else fields
        found.append([fields.get("command") or fields["path"], *fields.get("args", ())])
    return found


@given(json_files() | toml_files())
def test_wrapping_puts_the_words_in_front_and_unwrapping_restores_every_byte(file):
    name, text = file
    entries = parse_document(text, Path(name)).entries
    assert not [edit for entry in entries for edit in unwrap_entry(text, entry)]
    wrapped = apply_edits(text, [edit for entry in entries for edit in wrap_entry(text, entry, WORDS)])
    assert commands(wrapped, name) == [WORDS + command for command in commands(text, name)]
    if name.endswith(".toml"):
        assert {entry["command"] for entry in tomllib.loads(wrapped)["mcp_servers"].values()} == {WORDS[0]}

    entries = parse_document(wrapped, Path(name)).entries
    assert apply_edits(wrapped, [edit for entry in entries for edit in unwrap_entry(wrapped, entry)]) == text


def test_a_file_that_its_client_has_formatted_again_still_unwraps():
    entries = {"a": {"command": WORDS[0], "args": [*WORDS[1:], "npx", "pkg"]}}
    entries["b"] = {"args": [*WORDS[1:], "server"], "command": WORDS[0]}
    text = json.dumps({"mcpServers": entries}, indent=4)
    edits = [edit for entry in parse_document(text, Path("mcp.json")).entries for edit in unwrap_entry(text, entry)]
    assert json.loads(apply_edits(text, edits))["mcpServers"] == {
        "a": {"command": "npx", "args": ["pkg"]},
        "b": {"args": [], "command": "server"},
    }
