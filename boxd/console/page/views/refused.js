// The hosts that a server asked for and was refused, each with a button to allow it.

import { t } from "../language.js";
import { change } from "../loading.js";
import { Confirmed, html, Prose } from "../parts.js";
import { moment, visible } from "../text.js";

// The server chose the name, and these lead to this machine or its network.
const NEARBY = /^localhost\b|=|^[\d.]+(:|$)|^\[|^[^.]*$|\.(local|localhost|internal|lan)(:|$)/;

export function Refused({ refused = [], allow }) {
  if (!refused.length) return null;
  function row({ entry, message, time }) {
    if (!entry)
      return html`
        <li><${Prose} text=${message} /></li>
      `;
    const [host, act] = [visible(entry), () => allow(entry)];
    const look = { class: "small", "aria-label": t("Allow {host}", { host }) };
    return html`
      <li key=${entry}>
        <span class="grow code">${host}</span>
        <time class="muted">${moment(time)}</time>
        ${
          NEARBY.test(entry)
            ? html`
                <${Confirmed}
                  ...${look}
                  question=${t("Allow {host}?", { host })}
                  text=${t("That may be this machine, or another in your own network.")}
                  verb=${t("Allow")}
                  act=${act}
                />
              `
            : html`
                <button type="button" ...${look} onClick=${() => change(act)}>${t("Allow")}</button>
              `
        }
      </li>
    `;
  }
  return html`
    <section class="notice warn" aria-label=${t("Refused hosts")}>
      <h2>${t("Refused hosts")}</h2>
      <p>${t("The server tried to reach these. It can send whatever it knows to one that you allow.")}</p>
      <ul class="plain">
        ${refused.map(row)}
      </ul>
    </section>
  `;
}
