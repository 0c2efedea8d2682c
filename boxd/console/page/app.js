// The frame of the page: signing in, the navigation, and the choice of a view from the address.

import { render } from "preact";
import { useEffect, useErrorBoundary, useRef, useState } from "preact/hooks";
import { api, isSignedIn, path, signIn, signOut } from "./api.js";
import { chooseLanguage, language, LANGUAGES, t } from "./language.js";
import { useAction, useEvent, useLoaded } from "./loading.js";
import { Empty, Failure, html, Icon, Loading, Pending, Tabs } from "./parts.js";
import { AgentsView } from "./views/agents.js";
import { AddView, EditView } from "./views/editor.js";
import { CallsView } from "./views/history.js";
import { ServerView } from "./views/server.js";
import { ServersView } from "./views/servers.js";
import { TryView } from "./views/try.js";

const THEME_KEY = "boxd.theme";

/** Reads the address, whose longest form is `#/section/name/page/tool`, as in `#/servers/time/try/now`. */
function currentRoute() {
  let segments;
  try {
    segments = location.hash.split("/").slice(1).map(decodeURIComponent);
  } catch {
    segments = [];
  }
  const [section = "servers", name, page, tool] = segments;
  return { section, name, page, tool };
}

/** Returns a key that changes when the user goes to another page. The tabs of one server count as one page. */
function pageKey({ section, name, page, tool }) {
  if (section !== "servers") return section;
  const isOwnPage = page === "edit" || page === "try";
  return [name, isOwnPage ? page : "", tool].join("/");
}

/** If the address is a sign-in link, signs in with its code. Returns the error if that fails. */
async function redeemLink() {
  const match = location.hash.match(/^#code=(.*)/);
  if (!match) return undefined;

  history.replaceState(null, "", "#/servers");
  try {
    await signIn(match[1]);
    return undefined;
  } catch (error) {
    return error;
  }
}

function focusTitle() {
  document.querySelector("main h1")?.focus({ preventScroll: true });
}

/** Focuses the page's title whenever the focused control is removed, so that the keyboard carries on from there. */
function watchForLostFocus() {
  let lastFocused;
  document.addEventListener("focusin", (event) => {
    lastFocused = event.target;
  });

  const observer = new MutationObserver(() => {
    const isLost = lastFocused && !lastFocused.isConnected && document.activeElement === document.body;
    if (isLost) focusTitle();
  });
  observer.observe(document.body, { childList: true, subtree: true });
}

function App({ initialLinkError }) {
  // The address and the tokens are not in this state. Setting it to a new object makes the page read them again.
  const [state, setState] = useState({ linkError: initialLinkError });
  useEvent(window, "hashchange", async () => setState({ linkError: await redeemLink() }));
  useEvent(window, "storage", () => setState({ ...state }));

  const route = currentRoute();
  return html`
    <button class="skip" onClick=${focusTitle}>${t("Skip to the content")}</button>
    <header class="bar">
      <a class="brand" href="#/servers">
        <img src="icon.svg" alt="" />
        <span>boxd</span>
      </a>
      ${isSignedIn() && html`<${Navigation} section=${route.section} />`}
      <${Preferences} />
    </header>
    <main>
      ${isSignedIn() ? html`<${SignedIn} route=${route} />` : html`<${SignedOut} error=${state.linkError} />`}
    </main>
    <${FailedChangeNotice} />
  `;
}

function Navigation({ section }) {
  const tabs = [
    { href: "#/servers", label: t("Servers") },
    { href: "#/agents", label: t("Agents") },
    { href: "#/calls", label: t("Calls") },
  ];
  const current = section === "add" ? "#/servers" : `#/${section}`;
  return html`<${Tabs} label=${t("Sections")} tabs=${tabs} current=${current} />`;
}

/** Loads what every view needs, and then shows the view for the route. */
function SignedIn({ route }) {
  const servers = useLoaded((signal) => api("GET", "servers?details=true", undefined, { signal }), [], { poll: true });
  const daemon = useLoaded(() => api("GET", "daemon"), [route.section, Boolean(servers.error)]);

  const key = pageKey(route);
  const isFirstPage = useRef(true);
  useEffect(() => {
    if (!isFirstPage.current) {
      scrollTo(0, 0);
      focusTitle();
    }
    isFirstPage.current = false;
  }, [key]);

  const error = servers.error ?? daemon.error;
  if (!servers.data || !daemon.data) return html`<${Pending} error=${error} />`;
  return html`
    <${Failure} error=${error ?? daemon.data.backend.error} />
    <${View} key=${key} route=${route} servers=${servers.data.servers} daemon=${daemon.data} />
  `;
}

/** Shows the view for a route, or a failure if that view throws. */
function View({ route, servers, daemon }) {
  const [crash] = useErrorBoundary();
  if (crash) return html`<${Failure} error=${{ message: t("This page could not be shown."), log: String(crash) }} />`;

  const { section, name, page, tool } = route;
  if (section === "agents") return html`<${AgentsView} name=${name} servers=${servers} daemon=${daemon} />`;
  if (section === "calls") return html`<${CallsView} />`;
  if (section === "add") return html`<${AddView} kind=${name} daemon=${daemon} />`;
  if (!name) return html`<${ServersView} servers=${servers} />`;

  const server = servers.find((candidate) => candidate.name === name);
  if (!server) return html`<${MissingServer} name=${name} />`;
  if (page === "edit") return html`<${EditView} server=${server} daemon=${daemon} />`;
  if (page === "try") return html`<${TryView} server=${server} toolName=${tool} />`;
  return html`<${ServerView} server=${server} tab=${page} />`;
}

/** Says that a server does not exist. It asks the daemon first, as a server that was just saved is not yet listed. */
function MissingServer({ name }) {
  const { error } = useLoaded(() => api("GET", path`servers/${name}`), [name], { poll: true });
  if (!error) return html`<${Loading} />`;
  return html`
    <${Empty} title=${t("There is no server named {name}", { name })}>
      <a class="button" href="#/servers">${t("All servers")}</a>
    <//>
  `;
}

function SignedOut({ error }) {
  return html`
    <div class="signed-out">
      <${Failure} error=${error} />
      <${Empty}
        title=${t("You are not signed in")}
        text=${t("Run `boxd console` in a terminal. It opens a link that works once.")}
      />
    </div>
  `;
}

function Preferences() {
  const [theme, setTheme] = useState(localStorage.getItem(THEME_KEY) ?? "auto");
  document.documentElement.dataset.theme = theme;

  function chooseTheme(chosen) {
    localStorage.setItem(THEME_KEY, chosen);
    setTheme(chosen);
  }

  const themes = { auto: t("System"), light: t("Light"), dark: t("Dark") };
  return html`
    <div class="preferences">
      <${PreferenceSelect} label=${t("Theme")} names=${themes} value=${theme} setValue=${chooseTheme} />
      <${PreferenceSelect} label=${t("Language")} names=${LANGUAGES} value=${language} setValue=${chooseLanguage} />
      ${isSignedIn() && html`<${SignOutButton} />`}
    </div>
  `;
}

/** A drop-down list with no visible label. `names` maps each value to the name that is shown for it. */
function PreferenceSelect({ label, names, value, setValue }) {
  return html`
    <select aria-label=${label} value=${value} onChange=${(event) => setValue(event.target.value)}>
      ${Object.entries(names).map(([option, name]) => html`<option value=${option}>${name}</option>`)}
    </select>
  `;
}

/** Signs out. A failure stays in view until the user tries again, since they may be about to leave the machine. */
function SignOutButton() {
  const { run, isBusy, error } = useAction();
  const failure = error && {
    message: `${t("Signing out failed, and this browser is still signed in.")} ${error.message}`,
    hint: t("Press Sign out again. A daemon that stops ends every sign-in itself."),
  };
  return html`
    <button class="quiet" aria-busy=${isBusy} onClick=${() => run(signOut)}>${t("Sign out")}</button>
    ${failure && html`<div class="toast"><${Failure} error=${failure} /></div>`}
  `;
}

/** Shows the failure of a queued change. The switch or the button that made the change has no room for one. */
function FailedChangeNotice() {
  const [error, setError] = useState(null);
  const dismiss = () => setError(null);
  useEvent(document, "failed", (event) => setError(event.detail));
  useEvent(window, "hashchange", dismiss);
  useEvent(document, "keydown", (event) => {
    if (event.key === "Escape") dismiss();
  });

  if (!error) return null;
  return html`
    <div class="toast">
      <${Failure} error=${error} />
      <button class="quiet" aria-label=${t("Close")} onClick=${dismiss}><${Icon} name="cross" /></button>
    </div>
  `;
}

// index.html counts how often the page's files have failed to load. They have all loaded by now.
sessionStorage.removeItem("boxd.failures");
watchForLostFocus();
const initialLinkError = await redeemLink();
render(html`<${App} initialLinkError=${initialLinkError} />`, document.getElementById("app"));
