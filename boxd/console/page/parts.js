// The small components that every view uses.
//
// A control is given its `value`, and a function `setValue` that it calls with a new one.

import htm from "htm";
import { h } from "preact";
import { useEffect, useId, useLayoutEffect, useRef, useState } from "preact/hooks";
import { t } from "./language.js";
import { queueChange } from "./loading.js";
import { visibleText } from "./text.js";

/** The template tag that makes elements. It drops whitespace at a line break, so `${" "}` writes a space there. */
export const html = htm.bind(h);

const TEXT_BLOCK_CHARS = 20_000;
// This long after a switch was saved, the daemon's own state has been loaded.
const SWITCH_SETTLE_MS = 3000;
const COPIED_LABEL_MS = 2000;
const NEAR_END_PIXELS = 30;

const ICON_PATHS = {
  plus: "M8 3v10M3 8h10",
  check: "M3 8.5l3.5 3.5L13 4.5",
  cross: "M4 4l8 8M12 4l-8 8",
  globe: "M8 1.5a6.5 6.5 0 100 13 6.5 6.5 0 000-13zM1.5 8h13M8 1.5c-3.5 4-3.5 9 0 13 3.5-4 3.5-9 0-13",
  lock: "M3.5 7h9v7h-9zM5.5 7V4.5a2.5 2.5 0 015 0V7",
  folder: "M1.5 3.5h5l1.5 2h6.5v7.5h-13z",
  pen: "M2.5 13.5l.8-3.3L11 2.5 13.5 5l-7.7 7.7z",
  chip: "M4 4h8v8H4zM6.5 1.5V4M9.5 1.5V4M6.5 12v2.5M9.5 12v2.5M1.5 6.5H4M1.5 9.5H4M12 6.5h2.5M12 9.5h2.5",
  alert: "M8 2l6.5 11.5h-13zM8 6.5v3M8 11.5v.1",
};

// Text and layout

export function Icon({ name }) {
  return html`<svg class="icon" viewBox="0 0 16 16" aria-hidden="true"><path d=${ICON_PATHS[name]} /></svg>`;
}

export function Badge({ tone = "", title, children }) {
  return html`<span class="badge ${tone}" title=${title}>${children}</span>`;
}

/** A sentence in which backticks mark commands, as they do in the daemon's messages. */
export function Prose({ text }) {
  // Splitting on a pattern with a group puts what the group matched at the odd indexes.
  const pieces = visibleText(text).split(/`([^`\n]+)`/);
  return pieces.map((piece, index) => (index % 2 === 1 ? html`<code>${piece}</code>` : piece));
}

/** The title of a page, with its actions as children. `back` is the `{ href, label }` of a link to the page above. */
export function Heading({ title, text, back, children }) {
  useEffect(() => {
    document.title = `${title} · boxd`;
  }, [title]);

  return html`
    <header class="heading">
      <div>
        ${back && html`<a class="back" href=${back.href}>${`‹ ${back.label}`}</a>`}
        <h1 tabindex="-1">${title}</h1>
        ${text && html`<p class="muted">${text}</p>`}
      </div>
      <div class="actions">${children}</div>
    </header>
  `;
}

/** A row of links. Each tab is `{ href, label, count }`, where `count` is optional. */
export function Tabs({ label, tabs, current }) {
  const links = tabs.map((tab) => {
    const count = tab.count !== undefined && html`${" "}<span class="count">${tab.count}</span>`;
    return html`<a href=${tab.href} aria-current=${tab.href === current ? "page" : undefined}>${tab.label}${count}</a>`;
  });
  return html`<nav class="tabs" aria-label=${label}>${links}</nav>`;
}

/** A block of text from a server. A long one is cut short until the user asks for all of it. */
export function TextBlock({ value, label }) {
  const [isExpanded, setExpanded] = useState(false);
  const text = visibleText(value);
  const isCut = !isExpanded && text.length > TEXT_BLOCK_CHARS;

  const expandButton = html`
    <button type="button" class="small" onClick=${() => setExpanded(true)}>
      ${t("Show all {count} characters", { count: text.length })}
    </button>
  `;
  return html`
    <pre tabindex="0" role="group" aria-label=${label}>${isCut ? text.slice(0, TEXT_BLOCK_CHARS) : text}</pre>
    ${isCut && expandButton}
  `;
}

/** A box of lines that keeps its end in view, unless the user has scrolled up. */
export function ScrollingLog({ label, children }) {
  const box = useRef(null);
  const isAtEnd = useRef(true);

  useLayoutEffect(() => {
    if (isAtEnd.current) box.current.scrollTop = box.current.scrollHeight;
  });

  function onScroll({ target }) {
    const pixelsBelow = target.scrollHeight - target.scrollTop - target.clientHeight;
    isAtEnd.current = pixelsBelow < NEAR_END_PIXELS;
  }

  return html`
    <div class="tail" role="log" aria-live="off" tabindex="0" aria-label=${label} ref=${box} onScroll=${onScroll}>
      ${children}
    </div>
  `;
}

// Placeholders and notices

export function Loading({ children }) {
  return html`
    <p class="loading" role="status">
      <span class="spinner" />
      ${children ?? t("Loading…")}
    </p>
  `;
}

/** Takes the place of data that has not arrived. It shows the error if there is one, and otherwise a spinner. */
export function Pending({ error }) {
  return error ? html`<${Failure} error=${error} />` : html`<${Loading} />`;
}

/** Takes the place of content when there is none. Its children are actions. */
export function Empty({ title, text, children }) {
  return html`
    <div class="empty">
      <h3>${title}</h3>
      ${text && html`<p><${Prose} text=${text} /></p>`}
      ${children && html`<div class="actions">${children}</div>`}
    </div>
  `;
}

export function NoMatch({ query }) {
  return html`<${Empty} title=${t("Nothing matches “{query}”", { query })} />`;
}

/** Returns the translated name of a phase of a server's start. */
export function phaseName(phase) {
  const names = {
    policy: t("Policy"),
    image: t("Image"),
    stage: t("Project"),
    install: t("Install"),
    session: t("Session"),
    start: t("Start"),
    run: t("Run"),
  };
  return names[phase];
}

/** An error, with its hint and its log. It shows nothing if there is no error. */
export function Failure({ error, showsPhase = false }) {
  if (!error) return null;

  const phaseText = t("Failed in this phase: {phase}", { phase: phaseName(error.phase) });
  return html`
    <div class="notice bad" role="alert">
      ${showsPhase && error.phase && html`<strong>${phaseText}</strong>`}
      <p><${Prose} text=${error.message} /></p>
      ${error.hint && html`<p><b>${t("Fix:")}</b> <${Prose} text=${error.hint} /></p>`}
      ${error.log && html`<${TextBlock} value=${error.log} label=${t("Log")} />`}
    </div>
  `;
}

export function Warnings({ texts }) {
  if (!texts?.length) return null;
  return html`<div class="notice warn">${texts.map((text) => html`<p><${Prose} text=${text} /></p>`)}</div>`;
}

// Controls

/** Returns a handler for a form's submit event, which calls `work` and keeps the browser from leaving the page. */
export function handleSubmit(work) {
  return (event) => {
    event.preventDefault();
    work();
  };
}

/** A label and a hint around a control. Its child is a function that is given the control's attributes. */
export function Field({ label, hint, children: renderControl }) {
  const id = useId();
  const hintId = `${id}-hint`;
  const attributes = {
    id,
    "aria-describedby": hint ? hintId : undefined,
    spellcheck: false,
    autocomplete: "off",
    autocapitalize: "off",
  };

  return html`
    <div class="field">
      <label for=${id}>${label}</label>
      ${renderControl(attributes)}
      ${hint && html`<p class="hint" id=${hintId}><${Prose} text=${hint} /></p>`}
    </div>
  `;
}

/** A text field with a label. With the attribute `rows`, it has several lines. */
export function Input({ label, hint, setValue, ...attributes }) {
  const tag = attributes.rows ? "textarea" : "input";
  const onInput = (event) => setValue(event.target.value);
  return html`
    <${Field} label=${label} hint=${hint}>
      ${(fieldAttributes) => html`<${tag} ...${fieldAttributes} ...${attributes} onInput=${onInput} />`}
    <//>
  `;
}

/** A drop-down list with a label. Each option is `{ value, label }`. */
export function Select({ label, hint, setValue, options, ...attributes }) {
  const items = options.map((option) => html`<option value=${option.value}>${option.label}</option>`);
  const onChange = (event) => setValue(event.target.value);
  return html`
    <${Field} label=${label} hint=${hint}>
      ${(fieldAttributes) => html`
        <select ...${fieldAttributes} ...${attributes} onChange=${onChange}>${items}</select>
      `}
    <//>
  `;
}

export function Checkbox({ label, hint, value, setValue, ...attributes }) {
  return html`
    <label class="check">
      <input type="checkbox" checked=${value} onChange=${(event) => setValue(event.target.checked)} ...${attributes} />
      <span>${label}${hint && html`<small>${hint}</small>`}</span>
    </label>
  `;
}

/** A group of radio buttons. Each option is `{ value, label, hint }`. */
export function RadioGroup({ label, value, setValue, options }) {
  const group = useId();
  const buttons = options.map(
    (option) => html`
      <label>
        <input type="radio" name=${group} checked=${option.value === value} onChange=${() => setValue(option.value)} />
        <span>${option.label}<small>${option.hint}</small></span>
      </label>
    `,
  );

  return html`
    <fieldset class="choice">
      <legend>${label}</legend>
      ${buttons}
    </fieldset>
  `;
}

export function Search({ label, value, setValue }) {
  return html`
    <input
      class="search"
      type="search"
      aria-label=${label}
      placeholder=${label}
      value=${value}
      onInput=${(event) => setValue(event.target.value)}
    />
  `;
}

/** A switch that calls `save` with its new position. It moves at once, and moves back if `save` fails. */
export function Switch({ isOn, label, save }) {
  // This is the position that the user asked for, or null once `isOn` can be believed again.
  const [requested, setRequested] = useState(null);
  const savesInProgress = useRef(0);
  const isShownOn = requested ?? isOn;

  function showSavedPosition() {
    if (savesInProgress.current === 0) setRequested(null);
  }
  useEffect(showSavedPosition, [isOn]);

  async function toggle() {
    setRequested(!isShownOn);
    savesInProgress.current++;
    const isSaved = await queueChange(() => save(!isShownOn));
    savesInProgress.current--;
    // If someone else has switched it back meanwhile, `isOn` never changes, so the effect above is not enough.
    setTimeout(showSavedPosition, isSaved ? SWITCH_SETTLE_MS : 0);
  }

  return html`
    <button
      type="button"
      class="switch"
      role="switch"
      aria-checked=${isShownOn}
      aria-label=${label}
      title=${label}
      onClick=${toggle}
    />
  `;
}

/** A read-only text with a button that copies it. */
export function CopyField({ text, label }) {
  const [isCopied, setCopied] = useState(false);
  const input = useRef(null);

  async function copy() {
    input.current.select();
    // A page on plain HTTP has no clipboard, except on loopback. The user can then copy the selected text.
    if (!navigator.clipboard) return;

    await navigator.clipboard.writeText(text);
    setCopied(true);
    setTimeout(() => setCopied(false), COPIED_LABEL_MS);
  }

  return html`
    <div class="copyable">
      <input ref=${input} class="code" readonly value=${text} aria-label=${label} />
      <button type="button" onClick=${copy} aria-live="polite">${isCopied ? t("Copied") : t("Copy")}</button>
    </div>
  `;
}

/** A button that asks a question in a dialog, and queues `onConfirm` as a change if the user agrees. */
export function ConfirmButton({ label, question, text, onConfirm, ...attributes }) {
  const [isAsking, setAsking] = useState(false);
  const dialog = useRef(null);

  useLayoutEffect(() => {
    if (isAsking) dialog.current.showModal();
  }, [isAsking]);

  function agree() {
    dialog.current.close();
    queueChange(onConfirm);
  }

  const confirmation = html`
    <dialog ref=${dialog} aria-label=${question} onClose=${() => setAsking(false)}>
      <h2>${question}</h2>
      <p><${Prose} text=${text} /></p>
      <div class="actions">
        <button type="button" onClick=${() => dialog.current.close()}>${t("Cancel")}</button>
        <button type="button" class="danger solid" onClick=${agree}>${label}</button>
      </div>
    </dialog>
  `;
  return html`
    <button type="button" ...${attributes} onClick=${() => setAsking(true)}>${label}</button>
    ${isAsking && confirmation}
  `;
}
