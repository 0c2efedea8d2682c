"""From a program's bytes to the lines of its log."""

import asyncio

import pytest

from boxd.telemetry.lines import GAP, KEPT_BYTES, OutputLines, last_words
from boxd.telemetry.redactor import MAX_LINE_CHARS, Redactor

# No other text in these tests has a capital letter or an accent.
SECRET = "QWÉRTYZXCVBNMÉ"


def lines_of(data, chunk_bytes=16384):
    lines = OutputLines()
    chunks = (data[start : start + chunk_bytes] for start in range(0, len(data), chunk_bytes))
    return [line for chunk in chunks for line in lines.feed(chunk)] + lines.finish()


def shows_any_of_the_secret(line):
    return not set(SECRET).isdisjoint(line)


def test_an_endless_line_keeps_both_its_ends_and_the_next_is_whole():
    long, *others = lines_of(b"first " + b"x" * 5_000_000 + b" cause\nnext\nlast")
    assert long == "first ".ljust(KEPT_BYTES, "x") + GAP + " cause".rjust(KEPT_BYTES, "x")
    assert others == ["next", "last"]


@pytest.mark.parametrize("length", [MAX_LINE_CHARS, KEPT_BYTES, 5_000_000])
def test_the_log_has_both_ends_of_a_long_line(length):
    redactor = Redactor(secrets=[SECRET])
    (line,) = map(redactor.redact, lines_of(b"first " + b"x" * length + b" cause"))
    assert line.replace("x", "") == "first  [cut]  cause"
    assert len(line) == MAX_LINE_CHARS
    assert redactor.redact(line) == line


@pytest.mark.parametrize("chunk_bytes", [1, 2, 3, 100])
def test_each_kind_of_line_break_ends_one_line_wherever_the_chunks_end(chunk_bytes):
    assert lines_of("é\r\nb\rc\n\nd\r\n\r\ne\r".encode(), chunk_bytes) == ["é", "b", "c", "", "d", "", "e"]


def test_a_line_that_a_carriage_return_ends_is_given_at_once():
    assert OutputLines().feed(b"10%\r20%\r") == ["10%", "20%"]


@pytest.mark.parametrize(
    "printed", [SECRET, f"{SECRET[:5]}\x1b[31m{SECRET[5:]}"], ids=["plain", "with a colour inside"]
)
@pytest.mark.parametrize("secrets", [[SECRET], [SECRET, SECRET[6:8]]], ids=["alone", "holding another"])
def test_no_piece_shows_of_a_secret_that_straddles_the_gap(printed, secrets):
    secret = printed.encode()
    redactor = Redactor(secrets=secrets)
    # These vanish from the log, which brings the gap's surroundings into view.
    colour = b"\x1b[" + b"0" * (KEPT_BYTES - 100) + b"m"
    for inside in range(1, len(secret)):
        start = colour.ljust(KEPT_BYTES - inside, b".") + secret
        end = secret + colour.rjust(KEPT_BYTES - inside, b".")
        (line,) = lines_of(start + b"x" * 1000 + end)
        assert shows_any_of_the_secret(Redactor().redact(line))
        assert not shows_any_of_the_secret(redactor.redact(line))
        assert not shows_any_of_the_secret(redactor.redact(Redactor(["another value"]).redact_without_cutting(line)))


def test_no_piece_shows_of_a_secret_wherever_it_lies_in_a_line_that_the_log_cuts():
    redactor = Redactor(secrets=[SECRET])
    for before in range(3000):
        assert not shows_any_of_the_secret(redactor.redact("x" * before + SECRET + "x" * (3000 - before)))


def test_no_piece_shows_of_a_secret_at_the_start_of_a_programs_last_words():
    async def output():
        yield SECRET.encode()
        yield b"." * 1990 + b"cause"

    words = asyncio.run(last_words(output()))
    assert shows_any_of_the_secret(words)
    assert Redactor(secrets=[SECRET]).redact(words).replace(".", "") == " [cut] cause"
