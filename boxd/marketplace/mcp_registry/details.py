"""Works out what there is to show of a server in a registry."""

from boxd.errors import InvalidSpecError
from boxd.marketplace.entries.records import ServerEntry, UnusableOption
from boxd.marketplace.mcp_registry.records import RegistryRecord
from boxd.marketplace.server_json.reading import read_server_json


def entry_to_show(record: RegistryRecord) -> ServerEntry:
    """Read a record's server.json. One that boxd refuses has no options, so that its status can still be shown."""
    try:
        return read_server_json({"server": record.document})
    except InvalidSpecError as error:
        return ServerEntry(name=record.name, unusable=(UnusableOption("its server.json", error.message),))
