"""Asks the registry that boxd.toml names for servers, their versions and their server.json."""

import asyncio
import re
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING
from urllib.parse import quote

from boxd import clock
from boxd.errors import DisabledError, InvalidRequestError, NotFoundError, SecretUnavailableError
from boxd.marketplace.mcp_registry.cache import RegistryCache
from boxd.marketplace.mcp_registry.ranking import ranked, search_words
from boxd.marketplace.mcp_registry.records import (
    RegistryAnswer,
    RegistryRecord,
    StaleAnswer,
    is_entry_name,
    is_entry_version,
    read_page,
    read_record,
)
from boxd.model.config import Config, RegistryConfig
from boxd.tasks import in_thread

if TYPE_CHECKING:
    from boxd.marketplace.mcp_registry.http import RegistryHttp

LATEST = "latest"
# The most that the official registry gives.
PAGE_SIZE = 100
MAX_PAGES = 5
# No further page of a list is asked for after this long, so that a slow registry still gives an answer.
PAGING_SEC = 20

_MAX_QUESTIONS_AT_ONCE = 8
_MAX_WORDS_ASKED = 3
# Some registries refuse to search for less.
_MIN_WORD_CHARS = 3
_WITH_DELETED = {"include_deleted": "true"}


@dataclass(frozen=True)
class FoundRecord:
    """One version of a server, and whether the registry itself has just said so."""

    record: RegistryRecord
    stale: StaleAnswer | None


class RegistryClient:
    """The daemon's client of an MCP registry. Its methods raise RegistryUnavailableError if no answer can be had.

    Answers are cached. With `refresh`, a method asks the registry again. Either way, an earlier answer stands in for
    a registry that fails, and then has `stale` set. `secret_value` gives the value of a stored secret.
    """

    def __init__(self, config: Callable[[], Config], secret_value: Callable[[str], str]) -> None:
        self._config = config
        self._secret_value = secret_value
        self._cache = RegistryCache()
        self._free_places = asyncio.Semaphore(_MAX_QUESTIONS_AT_ONCE)

    @property
    def url(self) -> str:
        """The address of the registry that is in force, without the version of its API."""
        return self._config().registry.url

    async def search(self, text: str, *, refresh: bool = False) -> RegistryAnswer:
        """Find the latest version of the servers that have all the words, with the best first.

        A registry looks for one piece of text, and only in names. So it is asked for each word, and the other words
        may then be in a server's title or description.
        """
        words = search_words(text)
        config = self._config().registry

        async def fetch(http: "RegistryHttp") -> RegistryAnswer:
            found = await _find_candidates(http, words)
            return replace(found, records=await in_thread(ranked, found.records, words))

        return await self._ask(config, ("search", *words), fetch, refresh)

    async def versions(self, name: str, *, refresh: bool = False) -> RegistryAnswer:
        """List a server's versions, with the newest first, and with those that are deleted. Raises NotFoundError."""
        path = _versions_path(name)
        config = self._config().registry

        async def fetch(http: "RegistryHttp") -> RegistryAnswer:
            answer = await _read_list(http, path, _WITH_DELETED)
            if answer is None or not (answer.records or answer.unreadable):
                raise await _not_found(http, config, name)
            by_version = {record.version: record for record in answer.records if record.name == name}
            return replace(answer, records=tuple(by_version.values()))

        return await self._ask(config, ("versions", name), fetch, refresh)

    async def get(self, name: str, version: str | None = None, *, refresh: bool = False) -> FoundRecord:
        """Get one version of a server, or else its latest. Check its `status`, since it may be deleted.

        Raises NotFoundError.
        """
        wanted = LATEST if version is None else version
        if not is_entry_version(wanted):
            raise InvalidRequestError(f"{wanted[:80]!r} is not a version.", "Give one like 1.2.0, or none.")
        path = f"{_versions_path(name)}/{quote(wanted, safe='')}"
        config = self._config().registry

        async def fetch(http: "RegistryHttp") -> RegistryAnswer:
            # Deleted versions are asked for last, so that one of them never hides an earlier one that is still good.
            body = await http.get(path, {})
            if body is None:
                body = await http.get(path, _WITH_DELETED)
            if body is None:
                raise await _not_found(http, config, name, wanted)
            record = await in_thread(read_record, body)
            if record is None:
                raise http.failure(f"sent something for {name} that is not a valid entry")
            if record.name != name or wanted not in (LATEST, record.version):
                raise http.failure(f"sent another server or version than was asked for, which was {name} {wanted}")
            return RegistryAnswer(records=(record,))

        answer = await self._ask(config, ("get", name, wanted), fetch, refresh)
        return FoundRecord(answer.records[0], answer.stale)

    async def _ask(
        self,
        config: RegistryConfig,
        question: tuple[str, ...],
        fetch: Callable[["RegistryHttp"], Awaitable[RegistryAnswer]],
        refresh: bool,
    ) -> RegistryAnswer:
        if not config.enabled:
            raise DisabledError("The registry is switched off.", "Remove `enabled` under [registry] in boxd.toml.")
        token = self._token(config)

        async def connect_and_fetch() -> RegistryAnswer:
            async with self._free_places, await in_thread(_make_http, config, token) as http:
                return await fetch(http)

        # Another token may be shown other servers.
        return await self._cache.answer((config.url, token, question), connect_and_fetch, refresh=refresh)

    def _token(self, config: RegistryConfig) -> str | None:
        if config.token_secret is None:
            return None
        token = self._secret_value(config.token_secret).strip().removeprefix("Bearer ")
        if not re.fullmatch(r"[!-~]+", token):
            raise SecretUnavailableError(
                f"The secret {config.token_secret} is empty, or has characters that no token has.",
                f"Store the registry's token alone, with `boxd secret set {config.token_secret}`.",
            )
        return token


def _make_http(config: RegistryConfig, token: str | None) -> "RegistryHttp":
    # Most daemons never ask a registry, and so need not load the HTTP library.
    from boxd.marketplace.mcp_registry.http import RegistryHttp

    return RegistryHttp(config, token)


def _versions_path(name: str) -> str:
    if not is_entry_name(name):
        raise InvalidRequestError(
            f"{name[:80]!r} is not the name of a server in a registry.",
            "A name is like com.example/weather. `boxd search WORDS` finds them.",
        )
    return f"/servers/{quote(name, safe='')}/versions"


async def _not_found(http: "RegistryHttp", config: RegistryConfig, name: str, version: str = LATEST) -> NotFoundError:
    """Return the error for a 404. An address that is no registry gives one too, and for that this raises."""
    body = await http.get("/servers", {"limit": "1"})
    if body is None or await in_thread(read_page, body) is None:
        raise http.not_a_registry()
    if version != LATEST:
        return NotFoundError(
            f"{config.url} has no version {version} of {name}.", f"`boxd info {name} --versions` lists them."
        )
    short_name = name.rpartition("/")[2].lstrip("-")
    return NotFoundError(f"{config.url} has no server named {name}.", f"`boxd search {short_name}` looks for it.")


async def _find_candidates(http: "RegistryHttp", words: Sequence[str]) -> RegistryAnswer:
    """Return the servers that have any of the longest words in their names."""
    longest_first = sorted(words, key=len, reverse=True)
    asked = [word for word in longest_first[:_MAX_WORDS_ASKED] if len(word) >= _MIN_WORD_CHARS] or longest_first[:1]
    answers = await _search_names(http, asked)

    # A word like `github` is in most names, as a part of the publisher's. These forms find it in the server's own.
    too_common = [word for word, answer in zip(asked, answers, strict=True) if not answer.is_complete]
    narrower = await _search_names(http, [mark + word for word in too_common if "/" not in word for mark in "/-"])
    return RegistryAnswer(
        records=tuple(record for answer in answers + narrower for record in answer.records),
        is_complete=not too_common,
        # One entry may be among the answers for several words.
        unreadable=max(answer.unreadable for answer in answers),
    )


async def _search_names(http: "RegistryHttp", pieces: Iterable[str]) -> list[RegistryAnswer]:
    """Ask for the names that have each piece of text, all at once."""

    async def search(piece: str) -> RegistryAnswer:
        query = {"search": piece, "version": LATEST, "limit": str(PAGE_SIZE)}
        # Whoever gives a full name should learn that it was deleted.
        is_full_name = "/" in piece and is_entry_name(piece)
        answer = await _read_list(http, "/servers", (query | _WITH_DELETED) if is_full_name else query)
        if answer is None:
            raise http.not_a_registry()
        return answer

    try:
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(search(piece)) for piece in pieces]
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None
    return [task.result() for task in tasks]


async def _read_list(http: "RegistryHttp", path: str, query: Mapping[str, str]) -> RegistryAnswer | None:
    """Read a list page by page, up to the bounds. Return None if there is none at this path."""
    records: list[RegistryRecord] = []
    unreadable = 0
    cursors: list[str] = []
    deadline = clock.now() + PAGING_SEC
    while True:
        body = await http.get(path, {**query, "cursor": cursors[-1]} if cursors else query)
        if body is None and not cursors:
            return None
        page = await in_thread(read_page, body or b"")
        if page is None:
            raise http.not_a_registry()

        records += page.records
        unreadable += page.unreadable
        is_at_bound = len(cursors) + 1 == MAX_PAGES or clock.now() >= deadline
        if not page.next_cursor or page.next_cursor in cursors or is_at_bound:
            return RegistryAnswer(records=tuple(records), is_complete=not page.next_cursor, unreadable=unreadable)
        cursors.append(page.next_cursor)
