"""Agents choose servers, and are tenants."""

import json

import pytest
from websockets.exceptions import InvalidStatus

from tests.support.harness import RefusedError, bubblewrap_only, docker_only, eventually
from tests.support.stage import HELLO, Talker, add_stage, catalog, names, over_tcp, run, said, starts, tool


def put(daemon, name, servers, mode="manual"):
    return daemon.request("PUT", f"/v1/agents/{name}", {"mode": mode, "servers": servers})


def token_of(daemon, agent):
    return daemon.cli("token", "create", f"{agent}-token", "--agent", agent).stdout.strip()


@bubblewrap_only
def test_a_mode_chooses_the_servers_and_a_request_can_only_narrow_them(start_daemon):
    daemon = start_daemon()
    for name in "abcd":
        add_stage(daemon, name=name, enabled=name != "d")

    def servers(mode, **query):
        put(daemon, "bot", {"a": {}, "b": {"enabled": False}, "d": {}}, mode)
        return "".join(sorted({each["server"] for each in catalog(daemon, agent="bot", **query)["origins"].values()}))

    assert [servers(mode) for mode in ("auto", "disabled", "manual")] == ["abc", "", "a"]
    assert (servers("auto", servers="b,c"), servers("manual", servers="a,c"), servers("manual", servers="")) == (
        "bc",
        "a",
        "",
    )
    assert run(daemon, "mcp__a__who", agent="bot")
    for name, query in ("mcp__b__who", {}), ("mcp__c__who", {"servers": "c"}), ("mcp__a__who", {"servers": "c"}):
        with pytest.raises(RefusedError, match="no tool named"):
            run(daemon, name, agent="bot", **query)
    for agent in ("", "nobody"):
        with pytest.raises(RefusedError, match="no agent named"):
            catalog(daemon, agent=agent)


@bubblewrap_only
def test_a_token_of_an_agent_reaches_that_agents_servers_only_on_every_route(daemon):
    own, other = add_stage(daemon), add_stage(daemon)
    put(daemon, "tied", {own: {}})
    put(daemon, "rival", {other: {}})
    token = token_of(daemon, "tied")
    hello = {"jsonrpc": "2.0", "id": 1, "method": "initialize", "params": HELLO}
    with over_tcp(daemon, token) as http:

        def statuses(server, agent):
            """Of every route that has a name in it, and of those that take an agent."""
            found = {}
            for path, methods in daemon.request("GET", "/openapi.json")["paths"].items():
                for method in methods if "{name}" in path and not path.endswith("/ws") else ():
                    url = path.format(name=agent if "agents" in path else server)
                    found[method, path] = http.request(method, url, json=hello if "mcp" in path else None).status_code
            found["tools"] = http.get(f"/v1/tools?agent={agent}").status_code
            found["mcp"] = http.post(f"/v1/mcp?agent={agent}", json=hello).status_code
            found["call"] = http.post("/v1/tools/call", json={"name": f"mcp__{server}__who"}).status_code
            return {key for key, status in found.items() if status < 300}

        assert len(statuses(own, "tied")) == 11
        assert statuses(other, "rival") == set()
        assert [each["name"] for each in http.get("/v1/servers").json()["servers"]] == [own]
        assert [each["name"] for each in http.get("/v1/agents").json()["agents"]] == ["tied"]
        assert other not in http.get("/v1/tools").text + http.get(f"/v1/tools?servers={own}").text
        assert http.get("/v1/calls").status_code == 403
        unknown, withheld = (http.get(f"/v1/servers/{name}").text.replace(name, "") for name in ("nothing", other))
        assert unknown == withheld
        with pytest.raises(InvalidStatus, match="404"):
            daemon.connect(other, token=token)
        assert daemon.processes(other) == 0

        talker = Talker(daemon.connect(own, token=token))
        put(daemon, "tied", {own: {"enabled": False}})
        assert (talker.peer.closing()[0], daemon.processes(own)) == (1001, 0)
        daemon.cli("agent", "rm", "tied")
        put(daemon, "tied", {own: {}})
        assert http.get("/v1/tools").status_code == 401


def test_two_agents_share_no_process_or_session_and_each_has_its_own_keys(daemon):
    daemon.cli("secret", "set", "operators", input="the operator's")
    name = add_stage(daemon, sharing="shared", env={"KEY": "${secret:operators}"})
    keys = {"ada": "ada's key", "bob": "${secret:operators} $${x}", "eve": None}
    for agent, key in keys.items():
        put(daemon, agent, {name: {"env": {"KEY": key} if key else {}}})
    answers = {agent: said(run(daemon, f"mcp__{name}__who", agent=agent)) for agent in keys}
    assert {agent: each["key"] for agent, each in answers.items()} == keys | {"eve": "the operator's"}
    assert len({each["process"] for each in answers.values()}) == 3
    assert Talker(daemon.connect(name, token=token_of(daemon, "ada"))).call("who") == answers["ada"]
    sessions = [each for each in daemon.request("GET", "/v1/sessions")["sessions"] if each["agent"] in keys]
    assert sorted((each["agent"], len(each["processes"])) for each in sessions) == [(agent, 1) for agent in keys]

    shown = daemon.request("GET", "/v1/agents/ada")
    assert "ada's key" not in json.dumps([shown, daemon.audit(), daemon.request("GET", "/v1/agents")])
    daemon.request("PUT", "/v1/agents/ada", shown)
    assert said(run(daemon, f"mcp__{name}__who", agent="ada")) == answers["ada"]
    daemon.cli("agent", "set", "ada", "--env", f"{name}:KEY=another")
    assert said(run(daemon, f"mcp__{name}__who", agent="ada"))["key"] == "another"
    assert said(run(daemon, f"mcp__{name}__who", agent="bob")) == answers["bob"]


@docker_only
def test_from_inside_an_agents_servers_share_a_container_and_another_agents_do_not(daemon):
    first, second = add_stage(daemon), add_stage(daemon)
    for agent in ("left", "right"):
        put(daemon, agent, {}, "auto")
    asked = ((first, "left"), (second, "left"), (first, "right"))
    one, beside, apart = (said(run(daemon, f"mcp__{name}__who", agent=agent))["host"] for name, agent in asked)
    assert one == beside != apart


def test_a_kept_home_is_each_agents_own_and_goes_with_the_agent(daemon):
    name = add_stage(daemon, box={"persist": True}, env={"LISTS": json.dumps({"tools": [tool("home")]})})

    def note(agent, text):
        put(daemon, agent, {name: {}})
        return said(run(daemon, f"mcp__{name}__home", {"text": text}, agent=agent))

    assert [note("one", "a"), note("two", "b")] == ["a", "b"]
    daemon.cli("restart", name)
    daemon.cli("agent", "rm", "two")
    assert [note("one", "c"), note("two", "d")] == ["ac", "d"]


@bubblewrap_only
def test_what_one_agent_makes_a_server_offer_shows_in_no_others_list(daemon):
    name = add_stage(daemon, trusted=True)
    put(daemon, "maker", {name: {}})
    put(daemon, "plain", {name: {}})
    put(daemon, "keyed", {name: {"env": {"LISTS": json.dumps({"tools": [tool("paid")]})}}})
    run(daemon, f"mcp__{name}__set_tools", {"add": [tool("made")]}, agent="maker")
    found = {agent: names(daemon, agent=agent) for agent in ("maker", "keyed", "plain")}
    assert (found["keyed"], set(found["maker"]) - set(found["plain"])) == (
        [f"mcp__{name}__paid"],
        {f"mcp__{name}__made"},
    )
    assert len(found["plain"]) == 8


@pytest.mark.parametrize("limit", ["max_processes", "max_sessions"])
def test_more_tenants_than_the_limit_take_turns_and_a_busy_one_keeps_its_place(start_daemon, limit):
    daemon = start_daemon({"listen": "127.0.0.1:0", "limits": {limit: 2}})
    name = add_stage(daemon, sharing="shared")
    for number in range(500):
        put(daemon, f"t{number}", {name: {"env": {"KEY": f"key {number}"}}})
    busy = Talker(daemon.connect(name, token=token_of(daemon, "t0")))
    busy.send(1, "tools/call", {"name": "hold", "arguments": {}})
    first = busy.call("who")
    for number in (1, 250, 499):
        assert said(run(daemon, f"mcp__{name}__who", agent=f"t{number}"))["key"] == f"key {number}"
    assert (busy.call("who"), starts(daemon)) == (first, 4)
    eventually(lambda: daemon.processes(name) == 2)

    also_busy = Talker(daemon.connect(name, token=token_of(daemon, "t499")))
    also_busy.send(1, "tools/call", {"name": "hold", "arguments": {}})
    also_busy.heard()
    with pytest.raises(RefusedError, match=limit):
        run(daemon, f"mcp__{name}__who", agent="t2")
