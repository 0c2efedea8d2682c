// Runs a trial, which tests a spec before it is saved, and shows each phase as it happens.

import { useEffect, useRef, useState } from "preact/hooks";
import { follow, path } from "../api.js";
import { t } from "../language.js";
import { Badge, Empty, Failure, html, Icon, phaseName, ScrollingLog, Warnings } from "../parts.js";
import { strictlyVisibleText, visibleText } from "../text.js";
import { RefusedHosts } from "./refused.js";

const LOCAL_PHASES = ["policy", "image", "stage", "install", "session", "start", "run"];
const REMOTE_PHASES = ["policy", "start", "run"];
const MAX_MESSAGES_PER_PHASE = 500;
const MIN_MESSAGES_FOR_LOG = 3;
const MAX_LISTED_TOOLS = 50;
const STATUS_LABELS = { done: t("Done"), waiting: t("Waiting"), failed: t("Failed"), busy: t("Running") };

/**
 * Keeps the state of a trial. `version` is a text that changes whenever the spec that would be tested does.
 *
 * `state` is null until a trial starts. It then has the current `phase`, the `messages` of each phase, the `warnings`,
 * the `allowedHosts` that the user has allowed since, and at last the `outcome`, which is the daemon's final event.
 */
export function useTrial(version) {
  const [state, setState] = useState(null);
  const controller = useRef(null);
  useEffect(() => () => controller.current?.abort(), []);

  /** Tests the spec that `makeSpec` returns. Its hidden keys are taken from the server `savedName`, if there is one. */
  async function start(makeSpec, savedName) {
    controller.current?.abort();
    controller.current = new AbortController();
    const { signal } = controller.current;
    setState({ phase: "policy", messages: {}, warnings: [], allowedHosts: [], signal, version });

    function onEvents(events) {
      if (!signal.aborted) setState((previous) => events.reduce(applyEvent, previous));
    }

    const route = savedName ? path`drafts/test?like=${savedName}` : "drafts/test";
    try {
      await follow("POST", route, makeSpec(), signal, onEvents);
    } catch (error) {
      onEvents([{ error }]);
    }
  }

  function cancel() {
    controller.current.abort();
    setState(null);
  }

  /** Takes a host off the list of those that were refused. */
  function markAllowed(host) {
    setState((previous) => ({ ...previous, allowedHosts: [...previous.allowedHosts, host] }));
  }

  return { state, isOutdated: state?.version !== version, start, cancel, markAllowed };
}

/** Returns the state of a trial after one more event from the daemon. */
function applyEvent(state, event) {
  if (event.event === "warning") {
    const isRepeat = state.warnings.some((warning) => warning.message === event.message);
    return isRepeat ? state : { ...state, warnings: [...state.warnings, event] };
  }

  if (event.event === "progress") {
    const earlier = state.messages[event.phase] ?? [];
    const phaseMessages = [...earlier, event.message].slice(-MAX_MESSAGES_PER_PHASE);
    return { ...state, phase: event.phase, messages: { ...state.messages, [event.phase]: phaseMessages } };
  }

  // Any other event ends the trial. Being stopped is not the failure of any phase, so the current one stays marked.
  const { error } = event;
  const namesFailedPhase = error?.phase && error.code !== "stopped";
  return { ...state, phase: namesFailedPhase ? error.phase : state.phase, outcome: event };
}

/** Shows the progress and the outcome of the trial that `useTrial` returned. */
export function Trial({ trial, isRemote, allowHost }) {
  const { state, isOutdated } = trial;
  const section = useRef(null);
  // This scrolls when a trial starts and when it ends.
  useEffect(() => {
    section.current?.scrollIntoView({ block: "nearest" });
  }, [state?.signal, state?.outcome]);

  if (!state) {
    const text = t("A test starts the server, shows each phase, and lists what it offers. Nothing is saved.");
    return html`<${Empty} title=${t("Test it before you save")} text=${text} />`;
  }

  const { outcome } = state;
  const refusals = outcome?.refused?.filter((refusal) => !state.allowedHosts.includes(refusal.entry));
  const outdatedNotice = html`
    <p class="notice" role="status">${t("It has changed since this test. Test it again.")}</p>
  `;
  return html`
    <section class="card stack" aria-label=${t("Test")} ref=${section}>
      <header>
        <h2>${t("Test")}</h2>
        ${!outcome && html`<button class="small" onClick=${trial.cancel}>${t("Cancel")}</button>`}
      </header>
      <${PhaseList} phases=${isRemote ? REMOTE_PHASES : LOCAL_PHASES} state=${state} />
      <${Warnings} texts=${warningTexts(state)} />
      <${Failure} error=${errorToShow(state)} showsPhase />
      <${RefusedHosts} refusals=${refusals} allowHost=${allowHost} />
      ${outcome && isOutdated && outdatedNotice}
      ${outcome && !outcome.error && !isOutdated && html`<${Success} lists=${outcome} />`}
    </section>
  `;
}

function PhaseList({ phases, state }) {
  const currentIndex = phases.indexOf(state.phase);
  const hasSucceeded = state.outcome && !state.outcome.error;

  function statusAt(index) {
    if (hasSucceeded || index < currentIndex) return "done";
    if (index > currentIndex) return "waiting";
    return state.outcome ? "failed" : "busy";
  }

  const items = phases.map(
    (phase, index) => html`
      <${Phase} key=${phase} phase=${phase} status=${statusAt(index)} messages=${state.messages[phase]} />
    `,
  );
  return html`<ol class="phases">${items}</ol>`;
}

function Phase({ phase, status, messages = [] }) {
  function renderMessages() {
    if (!showsLog(phase, messages)) return html`<span class="muted">${visibleText(messages.at(-1))}</span>`;
    const lines = messages.map((message) => html`<div>${visibleText(message)}</div>`);
    return html`<${ScrollingLog} label=${phaseName(phase)}>${lines}<//>`;
  }

  return html`
    <li class=${status}>
      <span class="mark" role="img" aria-label=${STATUS_LABELS[status]}>
        ${status === "done" && html`<${Icon} name="check" />`}
        ${status === "failed" && html`<${Icon} name="cross" />`}
        ${status === "busy" && html`<span class="spinner" />`}
      </span>
      <b>${phaseName(phase)}</b>
      ${renderMessages()}
    </li>
  `;
}

/** Returns whether all the messages of a phase are shown, and not only the last. */
function showsLog(phase, messages = []) {
  return messages.length >= MIN_MESSAGES_FOR_LOG && phase !== "start";
}

/** Returns the texts of the warnings, without those that the list of refused hosts shows already. */
function warningTexts({ warnings, outcome }) {
  const refusalMessages = new Set(outcome?.refused?.map((refusal) => refusal.message));
  return warnings
    .filter((warning) => !refusalMessages.has(warning.message))
    .map((warning) => withoutHostFixes(warning.message, warning.cause, warning.fixes));
}

function errorToShow({ outcome, phase, messages }) {
  const error = outcome?.error;
  if (!error) return undefined;

  return {
    ...error,
    phase,
    hint: withoutHostFixes(error.hint, error.advice, error.fixes),
    // If the phase's own log is shown above the error, the error need not repeat it.
    log: showsLog(phase, messages[phase]) ? "" : error.log,
  };
}

/** Words a hint or a warning without the commands that would allow a host, since here a button does that. */
function withoutHostFixes(fullText, textBeforeFixes, fixes = []) {
  if (!fixes.length) return fullText;
  const otherFixes = fixes.filter((fix) => fix.kind !== "add_host");
  return [textBeforeFixes, ...otherFixes.map((fix) => fix.text)].join(" ").trim();
}

function Success({ lists }) {
  const counts = {
    tools: lists.tools.length,
    resources: lists.resources.length + lists.resourceTemplates.length,
    prompts: lists.prompts.length,
  };
  const listedTools = lists.tools.slice(0, MAX_LISTED_TOOLS);
  return html`
    <div class="notice good" role="status">
      <strong>${t("It works")}</strong>
      <p>${t("Tools: {tools}. Resources: {resources}. Prompts: {prompts}.", counts)}</p>
      <div class="badges">
        ${listedTools.map((tool) => html`<${Badge} tone="code">${strictlyVisibleText(tool.name)}<//>`)}
        ${counts.tools > MAX_LISTED_TOOLS && "…"}
      </div>
    </div>
  `;
}
