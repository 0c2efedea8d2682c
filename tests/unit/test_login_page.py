"""The page at the end of a login."""

from boxd.login_page import failure_page, success_page


def test_every_text_stays_text():
    for page in (success_page("<b>", "<b>"), failure_page("</title><b>", "<b>\ud800")):
        assert b"&lt;b&gt;" in page
        assert b"<b>" not in page
