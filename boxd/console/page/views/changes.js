// Tool definitions that are held back, shown as what differs from the approved ones.

import { api, path } from "../api.js";
import { t } from "../language.js";
import { useAction, useLoaded } from "../loading.js";
import { Badge, Failure, html } from "../parts.js";
import { isObject, pretty, whollyVisible } from "../text.js";

/** The path, the old value and the new one, wherever the two differ. */
function* differences(old, now, place = []) {
  if (isObject(old) && isObject(now)) {
    const [before, after] = [new Map(Object.entries(old)), new Map(Object.entries(now))];
    for (const key of new Set([...before.keys(), ...after.keys()]))
      yield* differences(before.get(key), after.get(key), [...place, key]);
  } else if (pretty(old) !== pretty(now)) {
    yield [place.join("."), old, now];
  }
}

/** Nothing is cut here, since all of it is what would be approved. */
function Difference({ place, old, now }) {
  const areTexts = [old, now].every((value) => value === undefined || typeof value === "string");
  const [before, after] = [old, now].map((value) => [...whollyVisible(areTexts ? value : pretty(value))]);
  const most = Math.min(before.length, after.length);
  let [head, tail] = [0, 0];
  while (head < most && before[head] === after[head]) head++;
  while (head + tail < most && before.at(-1 - tail) === after.at(-1 - tail)) tail++;
  const marked = (text, end = text.length - tail) =>
    most
      ? [
          text.slice(0, head).join(""),
          html`
            <mark>${text.slice(head, end).join("")}</mark>
          `,
          text.slice(end).join(""),
        ]
      : text.join("");
  return html`
    <div class="diff">
      <div class="place">${whollyVisible(place)}</div>
      ${
        old !== undefined &&
        html`
          <del>${marked(before)}</del>
        `
      }${
        now !== undefined &&
        html`
          <ins>${marked(after)}</ins>
        `
      }
    </div>
  `;
}

export function Changes({ server: { name, status }, round }) {
  const approval = useAction();
  const { data, error } = useLoaded(
    () => api("GET", path`servers/${name}/trust`),
    [status.held.join(), round, approval.error],
  );
  const approve = () => approval.run(() => api("POST", path`servers/${name}/trust`, { digest: data.digest }));
  const tool = ({ tool, pinned, offered, agent }) => html`
    <div class="stack tight">
      <h3 class="badges">
        <span class="code">${whollyVisible(tool)}</span>
        ${" "}
        <${Badge}>${pinned ? t("Changed") : t("New")}<//>
        ${
          agent &&
          html`
            <${Badge}>${t("For the agent {name}", { name: agent })}<//>
          `
        }
      </h3>
      ${[...differences(pinned ?? { name: tool }, offered)].map(
        ([place, old, now]) => html`
          <${Difference} place=${place} old=${old} now=${now} />
        `,
      )}
    </div>
  `;
  return html`
    <section class="notice warn" aria-label=${t("Changed tools")}>
      <h2>${t("Changed tools")}</h2>
      <p>${t("A model reads these definitions as instructions. They are held back until you approve them.")}</p>
      ${data?.changes.map(tool)}
      <${Failure} error=${approval.error ?? error} />
      <div class="actions">
        <button class="primary" disabled=${!data} aria-busy=${approval.isBusy} onClick=${approve}>
          ${t("Approve these changes")}
        </button>
      </div>
    </section>
  `;
}
