// Lists the hosts that a server tried to reach and was refused, each with a button that allows it.

import { t } from "../language.js";
import { queueChange } from "../loading.js";
import { ConfirmButton, html, Prose } from "../parts.js";
import { formatTime, visibleText } from "../text.js";

// The server chose the host, so allowing one that may lead to this machine or its network needs a confirmation.
const MAYBE_LOCAL_PATTERNS = [
  /^localhost\b/,
  /=/, // A name with the address that it stands for.
  /^[\d.]+(:|$)/, // An IPv4 address.
  /^\[/, // An IPv6 address.
  /^[^.]*$/, // A name without a domain.
  /\.(local|localhost|internal|lan)(:|$)/,
];

/** `allowHost` is called with the `entry` of a refusal, which is what a list of hosts needs in order to allow it. */
export function RefusedHosts({ refusals = [], allowHost }) {
  if (!refusals.length) return null;

  function renderRefusal({ entry, message, time }) {
    // Some refusals cannot be lifted by any entry.
    if (!entry) return html`<li><${Prose} text=${message} /></li>`;
    return html`
      <li key=${entry}>
        <span class="grow code">${visibleText(entry)}</span>
        <time class="muted">${formatTime(time)}</time>
        <${AllowButton} entry=${entry} allow=${() => allowHost(entry)} />
      </li>
    `;
  }

  return html`
    <section class="notice warn" aria-label=${t("Refused hosts")}>
      <h2>${t("Refused hosts")}</h2>
      <p>${t("The server tried to reach these. It can send whatever it knows to one that you allow.")}</p>
      <ul class="plain">${refusals.map(renderRefusal)}</ul>
    </section>
  `;
}

function AllowButton({ entry, allow }) {
  const host = visibleText(entry);
  const attributes = { class: "small", "aria-label": t("Allow {host}", { host }) };

  const mayBeLocal = MAYBE_LOCAL_PATTERNS.some((pattern) => pattern.test(entry));
  if (!mayBeLocal) {
    return html`<button type="button" ...${attributes} onClick=${() => queueChange(allow)}>${t("Allow")}</button>`;
  }
  return html`
    <${ConfirmButton}
      ...${attributes}
      label=${t("Allow")}
      question=${t("Allow {host}?", { host })}
      text=${t("That may be this machine, or another in your own network.")}
      onConfirm=${allow}
    />
  `;
}
