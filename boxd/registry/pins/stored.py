"""Writes and reads the form in which a server's pins are stored. Thousands of tools must not be parsed for that."""

import contextlib
import json
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from typing import Any

import msgspec

from boxd.registry.pins.definitions import Definition
from boxd.store.catalog import CatalogTables


@dataclass(frozen=True)
class StoredPins:
    """All that is stored of one server's pins."""

    pins: list[Definition]
    held: list[Definition]
    # What the pins were taken from. It is empty for those from before schema 4.
    state: dict[str, Any]

    def save(self, tables: CatalogTables, server: str) -> None:
        # An earlier release wrote each tool as the server gave it, and has no `is_canonical`.
        state = json.dumps(self.state | {"is_canonical": True}).removesuffix("}")
        tables.put_pins(server, _write(self.pins), f'{state}, "held": {_write(self.held)}}}')

    @classmethod
    def load(cls, tables: CatalogTables, server: str) -> "StoredPins":
        pins_text, state_text = tables.pin_texts(server)
        # msgspec refuses a tool that has NaN or half of a surrogate pair.
        with contextlib.suppress(ValueError):
            members = msgspec.json.decode(state_text, type=dict[str, msgspec.Raw])
            if members.pop("is_canonical", None):
                held = _read(members.pop("held"))
                return cls(_read(pins_text), held, {key: json.loads(bytes(raw)) for key, raw in members.items()})

        state = tables.pin_state(server) or {}
        held = [Definition(**row) for row in state.pop("held", ())]
        return cls([Definition(**row) for row in tables.pins(server)], held, state)


class _Row(msgspec.Struct, gc=False):
    """A stored definition, whose tool is left as text."""

    tool: msgspec.Raw
    agent: str | None
    client: str | None
    after_use: bool


class _Named(msgspec.Struct, gc=False):
    """The name of a tool."""

    name: str


_read_named = msgspec.json.Decoder(_Named).decode


def _read(text: str | msgspec.Raw) -> list[Definition]:
    return [
        Definition.from_text(_read_named(row.tool).name, str(row.tool, "utf-8"), row.agent, row.client, row.after_use)
        for row in msgspec.json.decode(text, type=list[_Row])
    ]


def _write(definitions: Iterable[Definition]) -> str:
    @cache
    def rest_of_a_row(agent: str | None, client: str | None, after_use: bool) -> str:
        return json.dumps({"agent": agent, "client": client, "after_use": after_use}).removeprefix("{")

    rows = [f'{{"tool": {each.text}, {rest_of_a_row(each.agent, each.client, each.after_use)}' for each in definitions]
    return f"[{', '.join(rows)}]"
