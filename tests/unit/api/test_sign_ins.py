import json
import re
import time
from types import SimpleNamespace

import pytest

from boxd.api.sign_ins import LINK_SEC, SIGN_IN_SEC, SignIns
from boxd.errors import UnauthorizedError
from tests.support.harness import REPOSITORY

PAGE = REPOSITORY / "boxd/console/page"


@pytest.fixture
def sign_ins():
    """As in the daemon, a sign-in ends when the end of its token is published."""
    sign_ins = SignIns(SimpleNamespace(publish=lambda change: sign_ins.end(change.name)))
    return sign_ins


@pytest.mark.parametrize("language", ["ja", "zh"])
def test_each_of_the_pages_texts_is_translated_with_its_values_and_commands(language):
    scripts = [*PAGE.glob("*.js"), *PAGE.glob("views/*.js")]
    used = {text for file in scripts for text in re.findall(r'\bt\(\s*"([^"]*)"', file.read_text("utf-8"))}
    words = json.loads((PAGE / f"words/{language}.json").read_text("utf-8"))
    assert words.keys() == used
    for english, translated in words.items():
        assert sorted(re.findall(r"`.*?`|\{\w+\}", english)) == sorted(re.findall(r"`.*?`|\{\w+\}", translated))


@pytest.mark.anyio
async def test_links_and_sign_ins_expire_by_the_wall_clock(sign_ins, monkeypatch):
    began = time.time()
    early, late = sign_ins.make_link(None, None), sign_ins.make_link(None, None)
    monkeypatch.setattr(time, "time", lambda: began + LINK_SEC - 1)
    token, secret = sign_ins.redeem(early, lambda: None)
    monkeypatch.setattr(time, "time", lambda: began + SIGN_IN_SEC)
    with pytest.raises(UnauthorizedError, match="expired"):
        sign_ins.redeem(late, lambda: None)
    assert sign_ins.find_token(secret) == token
    monkeypatch.setattr(time, "time", lambda: began + SIGN_IN_SEC + LINK_SEC)
    assert sign_ins.find_token(secret) is None


@pytest.mark.anyio
async def test_the_oldest_sign_in_gives_way(sign_ins):
    secrets = [sign_ins.redeem(sign_ins.make_link(None, None), lambda: None)[1] for _ in range(101)]
    assert [bool(sign_ins.find_token(secret)) for secret in secrets] == [False] + [True] * 100
