import pytest

from boxd.errors import InvalidSpecError
from boxd.model.server import parse_spec
from boxd.model.software import command_words


def box_of(**options):
    return parse_spec({"command": "node", "box": options}).box


@pytest.mark.parametrize(
    ("key", "written", "read"),
    [
        ("python", "3.12", "3.12"),
        ("python", "3.12.4", "3.12.4"),
        ("python", "", None),
        ("node", "22", "22"),
        ("node", 22, "22"),
        ("node", "v22.11.0", "22.11.0"),
        ("packages", ["pandoc", "g++", "libsqlite3-0", "python3.11"], ["pandoc", "g++", "libsqlite3-0", "python3.11"]),
        ("build", "npm run build", "npm run build"),
        ("setup", ["python3", "-c", ""], ["python3", "-c", ""]),
    ],
)
def test_an_option_is_read_as_people_write_it(key, written, read):
    assert getattr(box_of(**{key: written}), key) == read


@pytest.mark.parametrize(
    ("key", "written", "cause"),
    [
        ("python", 3.1, "in quotes"),
        ("python", "2.7", "not a version of Python"),
        ("python", "3.12; id", "not a version of Python"),
        ("python", "3.12\n", "not a version of Python"),
        ("python", "3.\u0661\u0662", "not a version of Python"),
        ("node", 22.1, "in quotes"),
        ("node", True, "not a version of Node"),
        ("node", "../22", "not a version of Node"),
        ("packages", ["pandoc-"], "not the name of a Debian package"),
        ("packages", ["-oDebug"], "not the name of a Debian package"),
        ("packages", ["a b"], "not the name of a Debian package"),
        ("packages", ["$(id)"], "not the name of a Debian package"),
        ("packages", ["./local.deb"], "not the name of a Debian package"),
        ("build", " ", "must be a shell line"),
        ("build", [], "must be a shell line"),
        ("setup", ["make", 1], "must be a shell line"),
    ],
)
def test_a_bad_value_is_refused_with_its_key_and_the_cause(key, written, cause):
    with pytest.raises(InvalidSpecError, match=f"box.{key}.*{cause}"):
        box_of(**{key: written})


def test_only_a_line_goes_through_a_shell():
    assert command_words("make && make check") == ("sh", "-c", "make && make check")
    assert command_words(["make", "a && b"]) == ("make", "a && b")
