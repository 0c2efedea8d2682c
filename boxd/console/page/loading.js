// Hooks that load data from the daemon, and that run the actions which the user asks for.
//
// They use two events on `document`. "changed" follows every action, and makes polled data load again at once.
// "failed" carries the error of a queued change to the notice that app.js shows.

import { useEffect, useRef, useState } from "preact/hooks";

const POLL_MS = 2500;
// A hidden tab polls this seldom, which is still often enough to keep a personal daemon from exiting.
const SLOWEST_POLL_MS = 60_000;
// A daemon with hundreds of processes takes long to measure them. The pause is at least this multiple of that time.
const PAUSE_PER_LOAD_TIME = 5;

/**
 * Runs `load(signal)`, and again whenever `keys` change. Returns `{ data, error, isLoading }`.
 * With `poll`, it also runs from time to time and after each action. `data` keeps its last value when a load fails.
 */
export function useLoaded(load, keys, { poll = false } = {}) {
  const [state, setState] = useState({ isLoading: true });

  useEffect(() => {
    let timer;
    let controller;

    async function reload() {
      clearTimeout(timer);
      controller?.abort();
      controller = new AbortController();
      const { signal } = controller;

      const began = performance.now();
      const outcome = await load(signal).then(
        (data) => ({ data }),
        (error) => ({ error }),
      );
      if (signal.aborted) return;

      setState((previous) => ({ data: previous.data, ...outcome }));
      if (poll) timer = setTimeout(reload, pollDelay(performance.now() - began));
    }

    const eventNames = poll ? ["changed", "visibilitychange"] : [];
    for (const name of eventNames) document.addEventListener(name, reload);
    setState((previous) => ({ data: previous.data, isLoading: true }));
    reload();

    return () => {
      for (const name of eventNames) document.removeEventListener(name, reload);
      clearTimeout(timer);
      controller.abort();
    };
  }, keys);

  return state;
}

function pollDelay(loadTimeMs) {
  if (document.hidden) return SLOWEST_POLL_MS;
  const delay = Math.max(POLL_MS, PAUSE_PER_LOAD_TIME * loadTimeMs);
  return Math.min(delay, SLOWEST_POLL_MS);
}

/** Makes all polled data load again. */
export function announceChange() {
  document.dispatchEvent(new Event("changed"));
}

/**
 * Tracks an action that shows its own failure, such as saving a form. Returns `{ run, isBusy, error }`.
 * `run(work)` does nothing while earlier work is running, so a double click is harmless.
 */
export function useAction() {
  const [state, setState] = useState({});
  // State changes only at the next render, which may come after the second click.
  const isRunning = useRef(false);

  async function run(work) {
    if (isRunning.current) return;
    isRunning.current = true;
    setState({ isBusy: true });
    try {
      await work();
      setState({});
    } catch (error) {
      setState({ error });
    } finally {
      isRunning.current = false;
      announceChange();
    }
  }

  return { ...state, run };
}

let lastChange = Promise.resolve();

/**
 * Runs `work` after all earlier changes, so that two quick clicks on one list do not undo each other.
 * Resolves to whether it succeeded. A failure is shown in a notice.
 */
export function queueChange(work) {
  lastChange = lastChange.then(() => runChange(work));
  return lastChange;
}

async function runChange(work) {
  try {
    await work();
    return true;
  } catch (error) {
    document.dispatchEvent(new CustomEvent("failed", { detail: error }));
    return false;
  } finally {
    announceChange();
  }
}

export async function waitForQueuedChanges() {
  await lastChange;
}

/** Listens to an event for as long as the component is shown. */
export function useEvent(target, name, listener) {
  useEffect(() => {
    target.addEventListener(name, listener);
    return () => target.removeEventListener(name, listener);
  });
}
