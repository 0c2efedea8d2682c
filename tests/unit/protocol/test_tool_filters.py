from boxd.protocol.tool_filters import SortedTools, sort_tools

PINNED = {"name": "pinned"}
CHANGED = {"name": "changed"}
CHANGED_AND_OFF = {"name": "off"}
NAMELESS = {"description": "It has no name."}
TOOLS = [CHANGED, PINNED, CHANGED_AND_OFF, NAMELESS, 7]


def is_enabled(name):
    return name != "off"


def is_accepted(tool):
    return tool == PINNED


def test_a_disabled_tool_is_never_reported_as_held():
    assert sort_tools(TOOLS, is_enabled, is_accepted) == SortedTools(
        shown=[PINNED, NAMELESS], held=[CHANGED], disabled=[CHANGED_AND_OFF, 7]
    )


def test_a_rule_that_is_not_given_lets_everything_pass():
    assert sort_tools(TOOLS, None, None) == SortedTools(shown=TOOLS)
    assert sort_tools(TOOLS, None, is_accepted).held == [CHANGED, CHANGED_AND_OFF]
    assert sort_tools(TOOLS, is_enabled, None).shown == [CHANGED, PINNED, NAMELESS]
