// What a server offers: its tools, each with a switch, its resources and its prompts.

import { useState } from "preact/hooks";
import { api, path } from "../api.js";
import { t } from "../language.js";
import { Badge, Empty, html, NoMatch, Search, Switch } from "../parts.js";
import { asList, matches, visible, whollyVisible } from "../text.js";
import { patchServer } from "./status.js";

const PAGE = 100;
const SEARCH_FROM = 8;
const BRIEF_CHARS = 280;

export const isAllowed = (spec, tool) =>
  !spec.disabled_tools?.includes(tool) && (spec.enabled_tools?.includes(tool) ?? true);

async function switchTool(server, tool, isOn) {
  const spec = await api("GET", path`servers/${server}`);
  const without = (names = []) => names.filter((each) => each !== tool);
  await patchServer(server, {
    disabled_tools: [...without(spec.disabled_tools), ...(isOn ? [] : [tool])],
    ...(isOn && spec.enabled_tools && { enabled_tools: [...without(spec.enabled_tools), tool] }),
  });
}

export function Description({ value }) {
  const [isWhole, setWhole] = useState(false);
  const text = visible(value).trim();
  const isCut = !isWhole && text.length > BRIEF_CHARS;
  if (!text) return null;
  return html`
    <p class="description">
      ${isCut ? `${text.slice(0, BRIEF_CHARS)}… ` : text}
      ${
        isCut &&
        html`
          <button type="button" class="link" onClick=${() => setWhole(true)}>${t("Show more")}</button>
        `
      }
    </p>
  `;
}

/** `title` and `extra` give an item's name and what stands beside it. */
function List({ items, label, empty, title, extra }) {
  const [query, setQuery] = useState("");
  const [most, setMost] = useState(PAGE);
  if (!items.length)
    return html`
      <${Empty} title=${empty} />
    `;
  const shown = items.filter((item) => matches(query, title(item), item.description));
  return html`
    ${
      items.length >= SEARCH_FROM &&
      html`
        <${Search} label=${t("Search")} value=${query} set=${setQuery} />
      `
    }
    ${
      !shown.length &&
      html`
        <${NoMatch} query=${query} />
      `
    }
    <ul class="rows" aria-label=${label}>
      ${shown.slice(0, most).map(
        (item) => html`
          <li key=${title(item)}>
            <div class="grow">
              <h3 class="code">${whollyVisible(title(item))}</h3>
              <${Description} value=${item.description} />
            </div>
            <div class="actions">${extra(item)}</div>
          </li>
        `,
      )}
    </ul>
    ${
      shown.length > most &&
      html`
        <button onClick=${() => setMost(most + PAGE)}>${t("Show more")}</button>
      `
    }
  `;
}

export function Tools({ server, found }) {
  const tools = [...found.tools, ...found.disabled].sort((one, other) => one.name.localeCompare(other.name));
  function controls(tool) {
    const [isOn, isHeld, name] = [
      isAllowed(server, tool.name),
      found.held.includes(tool.name),
      whollyVisible(tool.name),
    ];
    const href = path`#/servers/${server.name}/try/${tool.name}`;
    return html`
      ${
        isHeld &&
        html`
          <${Badge} tone="warn">${t("Held back")}<//>
        `
      }
      ${
        isOn &&
        !isHeld &&
        html`
          <a class="button small" href=${href} aria-label=${t("Try {name}", { name })}>${t("Try")}</a>
        `
      }
      <${Switch}
        key="switch"
        isOn=${isOn}
        label=${t("Use {name}", { name })}
        save=${(on) => switchTool(server.name, tool.name, on)}
      />
    `;
  }
  return html`
    <${List}
      items=${tools}
      label=${t("Tools")}
      empty=${t("This server has no tools")}
      title=${(tool) => tool.name}
      extra=${controls}
    />
  `;
}

const badges = (values) =>
  values
    .filter(Boolean)
    .slice(0, 20)
    .map(
      (value) => html`
        <${Badge}>${visible(value).slice(0, 200)}<//>
      `,
    );

export const Resources = ({ found }) => html`
  <${List}
    items=${[...found.resources, ...found.resourceTemplates]}
    label=${t("Resources")}
    empty=${t("This server has no resources")}
    title=${(item) => item.uriTemplate ?? item.uri}
    extra=${(item) => badges([item.name, item.mimeType])}
  />
`;

export const Prompts = ({ found }) => html`
  <${List}
    items=${found.prompts}
    label=${t("Prompts")}
    empty=${t("This server has no prompts")}
    title=${(item) => item.name}
    extra=${(item) => badges(asList(item.arguments).map((each) => each?.name))}
  />
`;
