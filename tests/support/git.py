"""Real git repositories."""

import subprocess

from tests.support.harness import write


def git(directory, *args):
    settings = ("-c", "user.name=a", "-c", "user.email=a@example.test", "-c", "protocol.file.allow=always")
    subprocess.run(["git", *settings, "-C", directory, *args], check=True, capture_output=True)


def repository(path, files=None):
    """Makes a repository with one empty commit. The files are in no commit."""
    path.mkdir()
    write(path, files or {})
    git(path, "init")
    git(path, "commit", "--allow-empty", "-m", "First")
    return path
