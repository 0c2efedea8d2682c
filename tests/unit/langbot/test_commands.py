from boxd.langbot.commands import MAX_OUTPUT_BYTES, CapturedOutput


def test_output_within_the_limit_is_kept_as_it_is():
    output = CapturedOutput()
    output.add(b"one ")
    output.add(b"two")
    assert output.finish() == "one two"


def test_output_beyond_the_limit_is_counted():
    output = CapturedOutput()
    output.add(b"a" * (MAX_OUTPUT_BYTES - 1))
    output.add(b"bcd")
    output.add(b"ef")
    assert output.finish().endswith("ab\n[4 more bytes are left out]")
