"""LangBot's control socket, where no sandbox is needed."""

import json

import httpx2
import pytest
from websockets.exceptions import ConnectionClosed, InvalidStatus
from websockets.sync.client import unix_connect

from boxd.errors import InvalidConfigError
from boxd.model.config import parse_config
from tests.support.langbot import BoxError


def test_the_control_token_opens_langbots_routes_and_no_other(box):
    token = box.daemon.cli("token", "create", "bot", "--langbot").stdout.strip()
    assert len(token) >= 32  # LangBot sends no shorter one.
    box.open("/rpc/ws", Box_Control_Token=token)
    headers = {"Authorization": f"Bearer {token}"}
    with httpx2.Client(base_url=f"http://{box.daemon.tcp}", headers=headers, trust_env=False) as client:
        assert {client.get(path).status_code for path in ("/v1/servers", "/v1/tools", "/v1/sessions", "/metrics")} == {
            403
        }
    with pytest.raises(InvalidStatus, match="403"):
        box.daemon.connect("any", token)


@pytest.mark.parametrize(
    "path", ["/rpc/ws", "/v1/sessions/a/managed-process/b/ws", "/v1/sessions/a/managed-process/ws"]
)
def test_no_other_credential_opens_them(box, path):
    others = [
        box.daemon.request("POST", "/v1/tokens", {"name": f"{box.name}-{scope}", "scope": scope})["token"]
        for scope in ("admin", "use", "metrics")
    ]
    for token in (None, "x" * 40, *others):
        with pytest.raises(InvalidStatus, match="401"):
            box.open(path, Box_Control_Token=token)
    with pytest.raises(InvalidStatus, match="401"):
        unix_connect(str(box.daemon.socket), f"ws://localhost{path}")
    with pytest.raises(InvalidStatus, match=r"40[13]"):
        box.open(f"{path}%0A", Box_Control_Token=others[0])


@pytest.mark.parametrize(
    ("action", "data"),
    [
        ("box_upsert_sandbox_admission_grant", {}),
        ("box_revoke_sandbox_admission_grant", {}),
        ("box_verify_shared_workspace", {"marker_name": "x"}),
        ("box_init", {"admission": {"required": True}}),
    ],
)
def test_what_is_for_the_cloud_is_refused(box, action, data):
    with pytest.raises(BoxError, match=r"^BoxAdmissionError: boxd says: .* is for LangBot Cloud"):
        box(action, **data)


@pytest.mark.parametrize(
    ("changes", "said"),
    [
        ({"session_id": "!!"}, "session_id: must have a letter or a digit"),
        ({"cmd": " "}, "cmd: there is nothing to run"),
        ({"cmd": "a\0b"}, "cmd: must not contain a NUL"),
        ({"workdir": "/workspace/../etc"}, "workdir: must be in /workspace"),
        ({"host_path": "./data/box"}, "host_path: './data/box' must be an absolute path"),
        ({"host_path": "/etc/new"}, "/etc is protected"),
        ({"timeout_sec": 0}, "timeout_sec: Input should be greater than 0"),
        ({"network": "host"}, "network: Input should be 'on' or 'off'"),
        ({"privileged": True}, "unknown key 'privileged'"),
        ({"mount_path": "/usr", "workdir": None}, "would hide part of the sandbox's own system"),
        ({"cpus": 64}, "above the ceiling of 4 in the profile 'langbot'"),
        ({"env": {"A=B": "c"}}, "a variable's name is"),
        ({"extra_mounts": [{"host_path": "/a", "mount_path": "/opt/langbot-artifacts/../langbot-artifacts"}]}, "be ro"),
    ],
)
def test_a_bad_request_is_refused_and_leaves_no_session(box, changes, said):
    with pytest.raises(BoxError, match=r"^BoxValidationError: ") as refused:
        box("box_exec", **box.spec(cmd="true") | changes)
    assert said in str(refused.value)
    assert box("box_status")["active_sessions"] == 0


@pytest.mark.parametrize(
    "action", ["box_get_session", "box_delete_session", "box_get_managed_process", "box_stop_managed_process"]
)
def test_an_unknown_session_has_its_own_error(box, action):
    with pytest.raises(BoxError, match=r"^BoxSessionNotFoundError: "):
        box(action, session_id="none", process_id="none")


def test_an_unknown_action_or_a_foreign_context_fails_alone(box):
    with pytest.raises(BoxError, match="There is no action 'box_fly'"):
        box("box_fly")
    box.context["instance_uuid"] = "another"
    with pytest.raises(BoxError, match="must name this connection's instance"):
        box("box_get_sessions")
    box.socket.send(json.dumps({"seq_id": 0, "action": "__ping", "data": {}}))
    reply = {"seq_id": 0, "code": 0, "message": "success", "data": {}, "chunk_status": "continue"}
    assert json.loads(box.socket.recv(60)) == reply


@pytest.mark.parametrize("frame", ["{", "[]", '{"seq_id": "1"}', "[" * 100_000, " " * 2**24 + '{"seq_id": 1}'], ids=len)
def test_a_frame_that_cannot_be_answered_closes_the_socket(box, frame):
    box.socket.send(frame)
    with pytest.raises(ConnectionClosed, match="A request is a JSON object of at most 16 MiB"):
        box.socket.recv(60)


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("[langbot]\nenabled = true", "set listen too"),
        ("[langbot]\nprofile = 'none'", "langbot.profile: there is no profile 'none'"),
        ("listen = 'localhost:1'\nallowed_profiles = []\n[langbot]\nenabled = true", "it must have 'langbot'"),
    ],
)
def test_a_config_under_which_langbot_could_do_nothing_is_refused(text, said, tmp_path):
    with pytest.raises(InvalidConfigError, match=said):
        parse_config(text, tmp_path)
