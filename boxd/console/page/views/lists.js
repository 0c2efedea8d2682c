// The lists of what a server offers: its tools, its resources and its prompts.

import { useState } from "preact/hooks";
import { api, path } from "../api.js";
import { t } from "../language.js";
import { Badge, Empty, html, NoMatch, Search, Switch } from "../parts.js";
import { asList, matchesQuery, strictlyVisibleText, visibleText } from "../text.js";
import { patchServer } from "./status.js";

const PAGE_SIZE = 100;
const MIN_ITEMS_FOR_SEARCH = 8;
const SHORT_DESCRIPTION_CHARS = 280;
const MAX_BADGES = 20;
const MAX_BADGE_CHARS = 200;

export function ToolList({ server, lists }) {
  const tools = [...lists.tools, ...lists.disabled].sort((first, second) => first.name.localeCompare(second.name));
  const renderActions = (tool) => html`
    <${ToolActions} server=${server} toolName=${tool.name} isHeld=${lists.held.includes(tool.name)} />
  `;
  return html`
    <${SearchableList}
      items=${tools}
      label=${t("Tools")}
      emptyTitle=${t("This server has no tools")}
      getTitle=${(tool) => tool.name}
      renderActions=${renderActions}
    />
  `;
}

export function ResourceList({ lists }) {
  return html`
    <${SearchableList}
      items=${[...lists.resources, ...lists.resourceTemplates]}
      label=${t("Resources")}
      emptyTitle=${t("This server has no resources")}
      getTitle=${(resource) => resource.uriTemplate ?? resource.uri}
      renderActions=${(resource) => renderBadges([resource.name, resource.mimeType])}
    />
  `;
}

export function PromptList({ lists }) {
  const argumentNames = (prompt) => asList(prompt.arguments).map((argument) => argument?.name);
  return html`
    <${SearchableList}
      items=${lists.prompts}
      label=${t("Prompts")}
      emptyTitle=${t("This server has no prompts")}
      getTitle=${(prompt) => prompt.name}
      renderActions=${(prompt) => renderBadges(argumentNames(prompt))}
    />
  `;
}

/** A description that a server wrote. A long one is cut short until the user asks for all of it. */
export function Description({ value }) {
  const [isExpanded, setExpanded] = useState(false);
  const text = visibleText(value).trim();
  if (!text) return null;
  if (isExpanded || text.length <= SHORT_DESCRIPTION_CHARS) return html`<p class="description">${text}</p>`;

  return html`
    <p class="description">
      ${`${text.slice(0, SHORT_DESCRIPTION_CHARS)}… `}
      <button type="button" class="link" onClick=${() => setExpanded(true)}>${t("Show more")}</button>
    </p>
  `;
}

/** A list that is shown a page at a time. `renderActions(item)` returns what is shown beside an item. */
function SearchableList({ items, label, emptyTitle, getTitle, renderActions }) {
  const [query, setQuery] = useState("");
  const [limit, setLimit] = useState(PAGE_SIZE);
  if (!items.length) return html`<${Empty} title=${emptyTitle} />`;

  const matching = items.filter((item) => matchesQuery(query, getTitle(item), item.description));
  const rows = matching.slice(0, limit).map(
    (item) => html`
      <li key=${getTitle(item)}>
        <div class="grow">
          <h3 class="code">${strictlyVisibleText(getTitle(item))}</h3>
          <${Description} value=${item.description} />
        </div>
        <div class="actions">${renderActions(item)}</div>
      </li>
    `,
  );

  const hasSearch = items.length >= MIN_ITEMS_FOR_SEARCH;
  return html`
    ${hasSearch && html`<${Search} label=${t("Search")} value=${query} setValue=${setQuery} />`}
    ${!matching.length && html`<${NoMatch} query=${query} />`}
    <ul class="rows" aria-label=${label}>${rows}</ul>
    ${matching.length > limit && html`<button onClick=${() => setLimit(limit + PAGE_SIZE)}>${t("Show more")}</button>`}
  `;
}

function ToolActions({ server, toolName, isHeld }) {
  const isOn = isToolEnabled(server, toolName);
  const name = strictlyVisibleText(toolName);
  const href = path`#/servers/${server.name}/try/${toolName}`;
  const tryLink = html`<a class="button small" href=${href} aria-label=${t("Try {name}", { name })}>${t("Try")}</a>`;

  return html`
    ${isHeld && html`<${Badge} tone="warn">${t("Held back")}<//>`}
    ${isOn && !isHeld && tryLink}
    <${Switch}
      key="switch"
      isOn=${isOn}
      label=${t("Use {name}", { name })}
      save=${(isEnabled) => setToolEnabled(server.name, toolName, isEnabled)}
    />
  `;
}

function isToolEnabled(spec, toolName) {
  if (spec.disabled_tools?.includes(toolName)) return false;
  // A server without `enabled_tools` has all its other tools.
  return spec.enabled_tools?.includes(toolName) ?? true;
}

async function setToolEnabled(serverName, toolName, isEnabled) {
  // A patch replaces a whole list, so it starts from the latest spec and not from the one that is shown.
  const spec = await api("GET", path`servers/${serverName}`);
  const withoutTool = (names = []) => names.filter((name) => name !== toolName);

  const changes = { disabled_tools: withoutTool(spec.disabled_tools) };
  if (!isEnabled) {
    changes.disabled_tools.push(toolName);
  } else if (spec.enabled_tools) {
    changes.enabled_tools = [...withoutTool(spec.enabled_tools), toolName];
  }
  await patchServer(serverName, changes);
}

function renderBadges(values) {
  const shown = values.filter(Boolean).slice(0, MAX_BADGES);
  return shown.map((value) => html`<${Badge}>${visibleText(value).slice(0, MAX_BADGE_CHARS)}<//>`);
}
