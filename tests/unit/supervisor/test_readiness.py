"""/readyz fails when saves or starts would, tells no path, and recovers."""

import asyncio
import errno

import pytest

from boxd.errors import BackendUnavailableError, NotReadyError

pytestmark = pytest.mark.anyio


async def test_it_follows_the_disk(rig):
    storage = rig.backend.storage
    storage.total_bytes = 1 << 30
    storage.written["filler"] = storage.total_bytes
    with pytest.raises(NotReadyError, match="is full"):
        await rig.services.readiness.require()
    storage.written.clear()
    await rig.services.readiness.require()


async def test_a_state_that_cannot_be_written_is_named_only_in_the_log(rig, monkeypatch, caplog):
    def refuse():
        raise OSError(errno.EROFS, "Read-only file system", "/secret/state")

    monkeypatch.setattr(rig.backend.storage, "mend", refuse)
    with pytest.raises(NotReadyError) as refused:
        await rig.services.readiness.require()
    assert "/secret" not in str(refused.value.as_json())
    assert "/secret/state" in caplog.text


async def test_many_callers_ask_the_backend_once_a_second(rig, monkeypatch):
    questions = []

    async def fail():
        questions.append(None)
        await asyncio.sleep(0.1)
        raise BackendUnavailableError("There is no engine at /secret/docker.sock.")

    with monkeypatch.context() as patch:
        patch.setattr(rig.backend, "health", fail)
        errors = await asyncio.gather(*(rig.services.readiness.require() for _ in range(50)), return_exceptions=True)
    assert len(questions) == 1
    assert all(error.code == "backend_unavailable" and "/secret" not in error.message for error in errors)
    await asyncio.sleep(1)
    await rig.services.readiness.require()
