// Hooks that keep what the daemon says, and that run what the user asks for.

import { useEffect, useRef, useState } from "preact/hooks";

const POLL_MS = 2500;
const HIDDEN_POLL_MS = 60_000; // That still keeps a personal daemon from exiting.

/**
 * `data` and `error` of `load(signal)`, which runs again when `keys` change. With `poll` it also does from time to time,
 * and after each action.
 */
export function useLoaded(load, keys, { poll = false } = {}) {
  const [state, setState] = useState({ isLoading: true });
  useEffect(() => {
    let timer, running;
    async function run() {
      clearTimeout(timer);
      running?.abort();
      const { signal } = (running = new AbortController());
      const began = performance.now();
      const found = await load(signal).then(
        (data) => ({ data }),
        (error) => ({ error }),
      );
      if (signal.aborted) return;
      setState((was) => ({ data: was.data, ...found }));
      // A daemon with hundreds of processes takes long to measure them, and is asked less often.
      const pause = Math.max(POLL_MS, 5 * (performance.now() - began));
      if (poll) timer = setTimeout(run, document.hidden ? HIDDEN_POLL_MS : Math.min(pause, HIDDEN_POLL_MS));
    }
    const events = poll ? ["changed", "visibilitychange"] : [];
    for (const name of events) document.addEventListener(name, run);
    setState((was) => ({ data: was.data, isLoading: true }));
    run();
    return () => {
      for (const name of events) document.removeEventListener(name, run);
      clearTimeout(timer);
      running.abort();
    };
  }, keys);
  return state;
}

export const announceChange = () => document.dispatchEvent(new Event("changed"));

/** `run(work)` keeps the `error` for showing. A second click while it runs does nothing. */
export function useAction() {
  const [state, setState] = useState({});
  const isBusy = useRef(false);
  async function run(work) {
    if (isBusy.current) return;
    isBusy.current = true;
    setState({ isBusy: true });
    try {
      await work();
      setState({});
    } catch (error) {
      setState({ error });
    } finally {
      isBusy.current = false;
      announceChange();
    }
  }
  return { ...state, run };
}

let queue = Promise.resolve();

/** Runs changes one at a time, so that two quick clicks on one list do not undo each other. Failures go to a notice. */
export function change(work) {
  const tell = (error) => void document.dispatchEvent(new CustomEvent("failed", { detail: error }));
  return (queue = queue
    .then(work)
    .then(() => true, tell)
    .finally(announceChange));
}

export const afterChanges = () => queue;

export function useEvent(target, name, listener) {
  useEffect(() => {
    target.addEventListener(name, listener);
    return () => target.removeEventListener(name, listener);
  });
}
