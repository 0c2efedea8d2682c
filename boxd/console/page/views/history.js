// Shows the recent calls of tools, from every client.

import { api, path } from "../api.js";
import { t } from "../language.js";
import { useLoaded } from "../loading.js";
import { Badge, Empty, Heading, html, Pending, TextBlock } from "../parts.js";
import { formatDuration, formatTime, strictlyVisibleText } from "../text.js";

const OUTCOME_LABELS = { ok: t("Done"), error: t("Error") };

/** The page that lists the calls of all servers. */
export function CallsView() {
  return html`
    <${Heading} title=${t("Calls")} text=${t("The last calls of tools, from every client.")} />
    <${CallHistory} limit=${200} />
  `;
}

/** A table of the last calls, newest first. With `serverName`, it has only that server's. */
export function CallHistory({ serverName, limit = 50 }) {
  let route = path`calls?tail=${limit}`;
  if (serverName) route += path`&server=${serverName}`;
  const { data, error } = useLoaded((signal) => api("GET", route, undefined, { signal }), [route], { poll: true });

  if (!data) return html`<${Pending} error=${error} />`;
  if (!data.calls.length) {
    const text = t("They are listed here once a client, or you, has used a tool.");
    return html`<${Empty} title=${t("No calls yet")} text=${text} />`;
  }

  const showsServer = !serverName;
  const rows = data.calls.toReversed().map((call) => {
    const key = `${call.time} ${call.duration_ms} ${call.tool}`;
    return html`<${CallRow} key=${key} call=${call} showsServer=${showsServer} />`;
  });
  return html`
    <div class="table" tabindex="0">
      <table aria-label=${t("Recent calls")}>
        <thead>
          <tr>
            <th>${t("Time")}</th>
            ${showsServer && html`<th>${t("Server")}</th>`}
            <th>${t("Tool")}</th>
            <th>${t("Outcome")}</th>
            <th>${t("Agent")}</th>
            <th class="number">${t("Duration")}</th>
          </tr>
        </thead>
        <tbody>${rows}</tbody>
      </table>
    </div>
  `;
}

function CallRow({ call, showsServer }) {
  const tone = call.outcome === "ok" ? "good" : "bad";
  return html`
    <tr>
      <td class="muted"><time>${formatTime(call.time)}</time></td>
      ${showsServer && html`<td>${call.server ?? "–"}</td>`}
      <td><${CalledTool} call=${call} /></td>
      <td><${Badge} tone=${tone}>${OUTCOME_LABELS[call.outcome] ?? call.outcome}<//></td>
      <td class=${call.agent ? "" : "none"}>${call.agent ?? "–"}</td>
      <td class="number">${formatDuration(call.duration_ms)}</td>
    </tr>
  `;
}

/** The name of a call's tool. If the daemon has recorded the arguments and the result, it opens to show them. */
function CalledTool({ call }) {
  const name = strictlyVisibleText(call.tool);
  if (!("arguments" in call)) return html`<span class="code">${name}</span>`;
  return html`
    <details>
      <summary class="code">${name}</summary>
      <${TextBlock} value=${call.arguments} label=${t("Arguments")} />
      <${TextBlock} value=${call.result} label=${t("Result")} />
    </details>
  `;
}
