"""The network that sessions with `network = "on"` join. Every daemon on an engine uses the same one."""

from typing import Any

import docker

from boxd.errors import BackendUnavailableError

_NAME = "boxd-isolated"
_NEIGHBOUR_TRAFFIC = "com.docker.network.bridge.enable_icc"
_MTU = "com.docker.network.driver.mtu"
_USUAL_MTU = "1500"


def ensure_isolated_network(api: docker.APIClient) -> str:
    """Return the id of a network on which no container can reach another, and make it if it is missing. This blocks."""
    found = _existing(api)
    if not found:
        _create(api)
        found = _existing(api)

    network = min(found, key=lambda network: str(network["Created"]))
    if network["Driver"] != "bridge" or network["Options"].get(_NEIGHBOUR_TRAFFIC) != "false":
        raise BackendUnavailableError(
            f"The Docker network {_NAME} lets its containers reach each other.",
            f"Run `docker network rm {_NAME}`, and boxd will make it anew.",
        )
    return str(network["Id"])


def _existing(api: docker.APIClient) -> list[dict[str, Any]]:
    return [network for network in api.networks(names=[_NAME]) if network["Name"] == _NAME]


def _create(api: docker.APIClient) -> None:
    # A new network does not inherit the engine's --mtu, and without it large packets would be lost.
    mtu = _USUAL_MTU
    for bridge in api.networks(names=["bridge"]):
        mtu = bridge["Options"].get(_MTU, mtu)

    try:
        options = {_NEIGHBOUR_TRAFFIC: "false", _MTU: mtu}
        api.create_network(_NAME, driver="bridge", options=options, check_duplicate=True)
    except docker.errors.APIError:
        # It is no failure if another daemon was quicker.
        if not _existing(api):
            raise
