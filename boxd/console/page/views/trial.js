// Tests a spec before it is saved, and shows each phase as it happens.

import { useEffect, useRef, useState } from "preact/hooks";
import { follow, path } from "../api.js";
import { t } from "../language.js";
import { Badge, Empty, Failure, html, Icon, phaseName, Tail, Warnings } from "../parts.js";
import { visible, whollyVisible } from "../text.js";
import { Refused } from "./refused.js";

const LOCAL_PHASES = ["policy", "image", "stage", "install", "session", "start", "run"];
const REMOTE_PHASES = ["policy", "start", "run"];
const KEPT_LINES = 500;
const SHOWN_TOOLS = 50;

/** A hint or a warning without the command that would allow a host, since here a button does that. */
function withoutHostCommands(whole, start, fixes = []) {
  if (!fixes.length) return whole;
  const others = fixes.filter((fix) => fix.kind !== "add_host");
  return [start, ...others.map((fix) => fix.text)].join(" ").trim();
}

function advanced(state, event) {
  if (event.event === "warning") {
    const isKnown = state.warnings.some((each) => each.message === event.message);
    return isKnown ? state : { ...state, warnings: [...state.warnings, event] };
  }
  // Being stopped is no phase's own failure.
  const failedIn = event.error?.code !== "stopped" && event.error?.phase;
  if (event.event !== "progress") return { ...state, phase: failedIn || state.phase, end: event };
  const said = [...(state.said[event.phase] ?? []), event.message].slice(-KEPT_LINES);
  return { ...state, phase: event.phase, said: { ...state.said, [event.phase]: said } };
}

/** `version` differs whenever what would be tested does. */
export function useTrial(version) {
  const [state, setState] = useState(null);
  const running = useRef(null);
  useEffect(() => () => running.current?.abort(), []);
  async function start(makeSpec, like) {
    running.current?.abort();
    const { signal } = (running.current = new AbortController());
    setState({ phase: "policy", said: {}, warnings: [], signal, version });
    const hear = (events) => signal.aborted || setState((had) => events.reduce(advanced, had));
    try {
      await follow("POST", like ? path`drafts/test?like=${like}` : "drafts/test", makeSpec(), signal, hear);
    } catch (error) {
      hear([{ error }]);
    }
  }
  function stop() {
    running.current.abort();
    setState(null);
  }
  const forget = (entry) => setState((had) => ({ ...had, allowed: [...(had.allowed ?? []), entry] }));
  return { state, isOutdated: state?.version !== version, start, stop, forget };
}

export function Trial({ trial: { state, isOutdated, stop }, isRemote, allow }) {
  const box = useRef(null);
  useEffect(() => box.current?.scrollIntoView({ block: "nearest" }), [state?.signal, state?.end]);
  if (!state) {
    return html`
      <${Empty}
        title=${t("Test it before you save")}
        text=${t("A test starts the server, shows each phase, and lists what it offers. Nothing is saved.")}
      />
    `;
  }
  const { phase, said, end, allowed = [] } = state;
  const phases = isRemote ? REMOTE_PHASES : LOCAL_PHASES;
  function step(name, index) {
    const distance = index - phases.indexOf(phase);
    const stand = distance < 0 || (end && !end.error) ? "done" : distance > 0 ? "waiting" : end ? "failed" : "busy";
    const label = { done: t("Done"), waiting: t("Waiting"), failed: t("Failed"), busy: t("Running") }[stand];
    const mark = {
      done: html`
        <${Icon} name="check" />
      `,
      failed: html`
        <${Icon} name="cross" />
      `,
      busy: html`
        <span class="spinner" />
      `,
    }[stand];
    const told = said[name] ?? [];
    return html`
      <li class=${stand} key=${name}>
        <span class="mark" role="img" aria-label=${label}>${mark}</span>
        <b>${phaseName(name)}</b>
        ${
          told.length > 2 && name !== "start"
            ? html`
                <${Tail} label=${phaseName(name)}>
                  ${told.map(
                    (line) => html`
                      <div>${visible(line)}</div>
                    `,
                  )}
                <//>
              `
            : html`
                <span class="muted">${visible(told.at(-1))}</span>
              `
        }
      </li>
    `;
  }
  const warnings = state.warnings.filter(({ message }) => !end?.refused?.some((each) => each.message === message));
  // Where the phase's own log is shown above, the error need not repeat it.
  const error = end?.error && {
    ...end.error,
    phase,
    hint: withoutHostCommands(end.error.hint, end.error.advice, end.error.fixes),
    log: said[phase]?.length > 2 && phase !== "start" ? "" : end.error.log,
  };
  return html`
    <section class="card stack" aria-label=${t("Test")} ref=${box}>
      <header>
        <h2>${t("Test")}</h2>
        ${
          !end &&
          html`
            <button class="small" onClick=${stop}>${t("Cancel")}</button>
          `
        }
      </header>
      <ol class="phases">
        ${phases.map(step)}
      </ol>
      <${Warnings} texts=${warnings.map(({ message, cause, fixes }) => withoutHostCommands(message, cause, fixes))} />
      <${Failure} error=${error} showsPhase />
      <${Refused} refused=${end?.refused?.filter((each) => !allowed.includes(each.entry))} allow=${allow} />
      ${
        end &&
        isOutdated &&
        html`
          <p class="notice" role="status">${t("It has changed since this test. Test it again.")}</p>
        `
      }
      ${
        end &&
        !error &&
        !isOutdated &&
        html`
          <${Found} ...${end} />
        `
      }
    </section>
  `;
}

function Found({ tools, resources, resourceTemplates, prompts }) {
  const counts = {
    tools: tools.length,
    resources: resources.length + resourceTemplates.length,
    prompts: prompts.length,
  };
  return html`
    <div class="notice good" role="status">
      <strong>${t("It works")}</strong>
      <p>${t("Tools: {tools}. Resources: {resources}. Prompts: {prompts}.", counts)}</p>
      <div class="badges">
        ${tools.slice(0, SHOWN_TOOLS).map(
          (tool) => html`
            <${Badge} tone="code">${whollyVisible(tool.name)}<//>
          `,
        )}${tools.length > SHOWN_TOOLS && "…"}
      </div>
    </div>
  `;
}
