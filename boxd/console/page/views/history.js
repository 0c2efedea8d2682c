// The recent calls of tools, by any client.

import { api, path } from "../api.js";
import { t } from "../language.js";
import { useLoaded } from "../loading.js";
import { Badge, Block, Empty, Heading, html, Pending } from "../parts.js";
import { duration, moment, whollyVisible } from "../text.js";

export const CallsView = () => html`
  <${Heading} title=${t("Calls")} text=${t("The last calls of tools, from every client.")} />
  <${History} most=${200} />
`;

export function History({ server, most = 50 }) {
  const route = path`calls?tail=${most}` + (server ? path`&server=${server}` : "");
  const { data, error } = useLoaded((signal) => api("GET", route, undefined, { signal }), [route], { poll: true });
  if (!data)
    return html`
      <${Pending} error=${error} />
    `;
  if (!data.calls.length)
    return html`
      <${Empty} title=${t("No calls yet")} text=${t("They are listed here once a client, or you, has used a tool.")} />
    `;
  const row = (call) => html`
    <tr key=${`${call.time} ${call.duration_ms} ${call.tool}`}>
      <td class="muted"><time>${moment(call.time)}</time></td>
      ${
        !server &&
        html`
          <td>${call.server ?? "–"}</td>
        `
      }
      <td>
        ${
          "arguments" in call
            ? html`
                <details>
                  <summary class="code">${whollyVisible(call.tool)}</summary>
                  <${Block} value=${call.arguments} label=${t("Arguments")} />
                  <${Block} value=${call.result} label=${t("Result")} />
                </details>
              `
            : html`
                <span class="code">${whollyVisible(call.tool)}</span>
              `
        }
      </td>
      <td>
        <${Badge} tone=${call.outcome === "ok" ? "good" : "bad"}>
          ${{ ok: t("Done"), error: t("Error") }[call.outcome] ?? call.outcome}
        <//>
      </td>
      <td class=${call.agent ? "" : "none"}>${call.agent ?? "–"}</td>
      <td class="number">${duration(call.duration_ms)}</td>
    </tr>
  `;
  const headings = [t("Time"), !server && t("Server"), t("Tool"), t("Outcome"), t("Agent")].filter(Boolean);
  return html`
    <div class="table" tabindex="0">
      <table aria-label=${t("Recent calls")}>
        <thead>
          <tr>
            ${headings.map(
              (name) => html`
                <th>${name}</th>
              `,
            )}
            <th class="number">${t("Duration")}</th>
          </tr>
        </thead>
        <tbody>${data.calls.toReversed().map(row)}</tbody>
      </table>
    </div>
  `;
}
