"""Reads the list of servers. The head of servers.toml explains its keys."""

import json
import tomllib
from collections.abc import Mapping
from pathlib import Path
from string import Template
from typing import Any

from pydantic import BaseModel, Field


class Call(BaseModel, extra="forbid"):
    """A call of a tool, and the text that its result must contain."""

    tool: str
    arguments: dict[str, Any] = Field(default_factory=dict)
    expect: str | None = None
    expect_image: bool = False


class Server(BaseModel, extra="forbid"):
    """A published server, with all that is needed to try it."""

    name: str
    package: str
    version: str
    command: str
    env: dict[str, str] = Field(default_factory=dict)
    files: dict[str, str] = Field(default_factory=dict)
    replies: dict[str, Any] = Field(default_factory=dict)
    calls: list[Call] = Field(default_factory=list)
    result: str = ""
    why_no_call: str = ""
    known_failure: dict[str, str] = Field(default_factory=dict)

    @property
    def index(self) -> str:
        return "npm" if self.command.startswith("npx ") else "PyPI"

    def filled_in(self, values: Mapping[str, object]) -> "Server":
        """Return a copy in which each `$name` has its value."""
        values = {**values, "package": f"{self.package}@{self.version}"}
        escaped = {name: json.dumps(str(value))[1:-1] for name, value in values.items()}
        return Server.model_validate_json(Template(self.model_dump_json()).substitute(escaped))


def read_servers() -> dict[str, Server]:
    tables = tomllib.loads(Path(__file__).with_name("servers.toml").read_text())
    return {name: Server(name=name, **table) for name, table in tables.items()}
