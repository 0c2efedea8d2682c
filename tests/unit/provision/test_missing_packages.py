"""What an installer's output says that the index lacks."""

import pytest

from boxd.provision.install.missing_packages import what_the_index_lacks


@pytest.mark.parametrize(
    ("output", "lacking"),
    [
        ("npm ERR! notarget No matching version found for @a/notes@0.8.0.\nnpm ERR!", "version as @a/notes@0.8.0"),
        ("npm error 404  '@a/notes@0.8.0' is not in this registry.", "package as @a/notes@0.8.0"),
        ("cause: Because there is no version of\n    notes==2.1 and you require notes==2.1", "version as notes==2.1"),
        ("Because notes was not found in the package registry and you require", "package as notes"),
        ("npm error 404  'notes@https://me:key@example.com/n.tgz' is not in this registry.", None),
        ("npm error code ECONNREFUSED", None),
    ],
)
def test_what_the_index_lacks(output, lacking):
    assert what_the_index_lacks(output) == (lacking and f"no such {lacking}")
