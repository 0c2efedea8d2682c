// Shows the tool definitions that are held back, as their differences from the approved ones.

import { api, path } from "../api.js";
import { t } from "../language.js";
import { useAction, useLoaded } from "../loading.js";
import { Badge, Failure, html } from "../parts.js";
import { isObject, prettyJson, strictlyVisibleText } from "../text.js";

/** The held changes of a server, with a button that approves them. They are loaded again when `lists` changes. */
export function HeldChanges({ server, lists }) {
  const route = path`servers/${server.name}/trust`;
  const approval = useAction();
  // An approval fails if there have been more changes since these were loaded, so a failure loads them again.
  const { data, error } = useLoaded(() => api("GET", route), [server.status.held.join(), lists, approval.error]);

  function approve() {
    approval.run(() => api("POST", route, { digest: data.digest }));
  }

  return html`
    <section class="notice warn" aria-label=${t("Changed tools")}>
      <h2>${t("Changed tools")}</h2>
      <p>${t("A model reads these definitions as instructions. They are held back until you approve them.")}</p>
      ${data?.changes.map((change) => html`<${ToolChange} change=${change} />`)}
      <${Failure} error=${approval.error ?? error} />
      <div class="actions">
        <button class="primary" disabled=${!data} aria-busy=${approval.isBusy} onClick=${approve}>
          ${t("Approve these changes")}
        </button>
      </div>
    </section>
  `;
}

function ToolChange({ change }) {
  const { tool, pinned, offered, agent } = change;
  // A new tool has no approved definition, so everything but its name counts as a difference.
  const differences = [...findDifferences(pinned ?? { name: tool }, offered)];
  return html`
    <div class="stack tight">
      <h3 class="badges">
        <span class="code">${strictlyVisibleText(tool)}</span>
        ${" "}
        <${Badge}>${pinned ? t("Changed") : t("New")}<//>
        ${agent && html`<${Badge}>${t("For the agent {name}", { name: agent })}<//>`}
      </h3>
      ${differences.map((difference) => html`<${Difference} ...${difference} />`)}
    </div>
  `;
}

/** Yields `{ keyPath, before, after }` for each place at which two JSON values differ. */
function* findDifferences(before, after, keys = []) {
  if (isObject(before) && isObject(after)) {
    // A server chooses the keys. Unlike an object, a Map has no inherited ones, such as "constructor".
    const oldValues = new Map(Object.entries(before));
    const newValues = new Map(Object.entries(after));
    for (const key of new Set([...oldValues.keys(), ...newValues.keys()])) {
      yield* findDifferences(oldValues.get(key), newValues.get(key), [...keys, key]);
    }
  } else if (prettyJson(before) !== prettyJson(after)) {
    yield { keyPath: keys.join("."), before, after };
  }
}

/** An old and a new value, with the part that differs marked. Nothing is cut short, as the user approves all of it. */
function Difference({ keyPath, before, after }) {
  const areTexts = [before, after].every((value) => value === undefined || typeof value === "string");
  const toCharacters = (value) => [...strictlyVisibleText(areTexts ? value : prettyJson(value))];
  const oldCharacters = toCharacters(before);
  const newCharacters = toCharacters(after);
  const { prefixLength, suffixLength } = measureCommonEnds(oldCharacters, newCharacters);

  function markDifference(characters) {
    if (!oldCharacters.length || !newCharacters.length) return characters.join("");

    const suffixStart = characters.length - suffixLength;
    const prefix = characters.slice(0, prefixLength).join("");
    const middle = characters.slice(prefixLength, suffixStart).join("");
    const suffix = characters.slice(suffixStart).join("");
    return html`${prefix}<mark>${middle}</mark>${suffix}`;
  }

  return html`
    <div class="diff">
      <div class="place">${strictlyVisibleText(keyPath)}</div>
      ${before !== undefined && html`<del>${markDifference(oldCharacters)}</del>`}
      ${after !== undefined && html`<ins>${markDifference(newCharacters)}</ins>`}
    </div>
  `;
}

/** Counts the items that two lists have in common at their start and at their end. No item counts twice. */
function measureCommonEnds(first, second) {
  const shorterLength = Math.min(first.length, second.length);

  let prefixLength = 0;
  while (prefixLength < shorterLength && first[prefixLength] === second[prefixLength]) {
    prefixLength++;
  }

  let suffixLength = 0;
  while (prefixLength + suffixLength < shorterLength && first.at(-1 - suffixLength) === second.at(-1 - suffixLength)) {
    suffixLength++;
  }
  return { prefixLength, suffixLength };
}
