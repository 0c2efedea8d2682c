"""How files get into a sandbox as trees and workspaces, and out of it by `export`."""

import pytest

from boxd.backends import TREES, ArtifactId, Exit, ExitReason, Layer, Tree, Workspace
from boxd.backends.inline_files import InlineFiles
from tests.contract.driver import INSTALL, SHARED, real_backends_only

pytestmark = real_backends_only

TREE = f"{TREES}/tree"
WORK = f"{TREES}/work"


async def run_step(driver, session, script):
    lines = []
    ending = await session.run(driver.launch("sh", "-c", script, cwd=WORK, home=WORK), lines.append)
    return ending, lines


@pytest.mark.parametrize("target", [TREE, "/elsewhere"])
async def test_a_tree_shows_its_merged_layers_read_only_even_after_they_are_deleted(driver, target):
    upper = await driver.put({"both": b"upper ", "folder/a": b"a "})
    lower = await driver.put({"part/both": b"lower ", "part/folder/b": b"b ", "outside": b""})
    trees = (Tree(target, (Layer(upper), Layer(lower, "part"))),)
    session = await driver.open(trees=trees)
    await driver.artifacts.delete(upper)
    await driver.artifacts.delete(lower)
    await driver.backend.storage.collect()

    script = f"cd {target}; cat both folder/*; echo *; touch new || echo x >> both || echo refused"
    assert await driver.output_of(session, script, trees=trees) == "upper a b both folder\nrefused"


async def test_placing_a_tree_again_shows_what_was_put_since(driver):
    artifact = await driver.put({"file": b"old"})
    trees = (Tree(TREE, (Layer(artifact),)),)
    session = await driver.open(trees=trees)

    await driver.artifacts.put(artifact, InlineFiles({"file": b"new"}))
    await session.place(trees)
    assert await driver.output_of(session, f"cat {TREE}/file", trees=trees) == "new"


async def test_a_process_of_a_shared_session_reads_its_own_trees_and_no_others(driver):
    if not driver.backend.capabilities.shared_sessions:
        pytest.skip("this backend has no shared sessions")
    first = Tree(f"{TREES}/first", (Layer(await driver.put({"file": b"first\n"})),))
    later = Tree(f"{TREES}/later", (Layer(await driver.put({"file": b"later\n"})),))
    session = await driver.open(SHARED, trees=(first,))
    neighbour = await driver.exec(session, "cat", trees=(first,))

    await session.place([later])
    script = f"cat {later.target}/file; cat {first.target}/file || echo refused"
    assert await driver.output_of(session, script, trees=(later,)) == "later\nrefused"
    await neighbour.stop(0)


async def test_a_step_reports_both_of_its_streams_and_its_status(driver):
    session = await driver.open(INSTALL, workspaces=(Workspace(WORK, await driver.put()),))
    ending, lines = await run_step(driver, session, "echo out; echo error >&2; cat; exit 3")
    assert ending == Exit(ExitReason.EXITED, 3)
    assert sorted(lines) == ["error", "out"]


async def test_an_export_has_what_the_steps_wrote_but_no_pipe_and_no_setuid_bit(driver):
    content = await driver.put({"given": b"given"})
    session = await driver.open(INSTALL, workspaces=(Workspace(WORK, content),))
    await run_step(driver, session, "mkdir locked; cp given locked/copy; chmod 4700 locked/copy")
    await run_step(driver, session, "mkfifo pipe; ln -s given link; chmod 0 locked")

    exported = ArtifactId.new_temporary()
    await session.export(WORK, exported)
    await driver.artifacts.delete(content)
    assert await driver.names(exported) == ["given", "link", "locked"]

    trees = (Tree(TREE, (Layer(exported),)),)
    script = f"cd {TREE}/locked; cat copy; [ -x copy ] && [ ! -u copy ] && echo ' plain'"
    assert await driver.output_of(await driver.open(trees=trees), script, trees=trees) == "given plain"


async def test_an_export_can_be_the_workspace_of_the_next_session(driver):
    content = await driver.put()
    for word in ("first", "second"):
        session = await driver.open(INSTALL, workspaces=(Workspace(WORK, content),))
        await run_step(driver, session, f"echo {word} >> file")
        content = ArtifactId.new_temporary()
        await session.export(WORK, content)
    assert await driver.read(content, "file") == b"first\nsecond\n"
