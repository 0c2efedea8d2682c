"""A server's files reach a provider's format through the daemon. None of it depends on the backend."""

import pytest

from tests.support.harness import bubblewrap_only
from tests.support.media import block, image, pdf
from tests.support.providers import check_result
from tests.support.stage import add_stage

pytestmark = [bubblewrap_only, pytest.mark.backend_independent]


def test_anthropic_gets_the_files_that_it_takes_and_notes_for_the_others(daemon):
    content = [
        block(image("JPEG"), "image/png"),
        block(pdf(), "application/pdf"),
        block(image("PNG", 2000, 2000, compress_level=0), "image/png"),
    ]
    call = {"type": "tool_use", "id": "1", "name": f"mcp__{add_stage(daemon)}__give", "input": {"content": content}}
    result = daemon.request("POST", "/v1/tools/call?format=anthropic", call)
    check_result("anthropic", result)
    assert [each["type"] for each in result["content"]] == ["image", "document", "text"]
