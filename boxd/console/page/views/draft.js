// Between a spec and what the form for it holds. Keys that the form has no field for pass through.

import { ApiError } from "../api.js";
import { t } from "../language.js";
import { isObject, lines } from "../text.js";

export function draftOf({ name = "", status, ...spec }) {
  const { box = {} } = spec;
  const pairs = (table = {}) => Object.entries(table).map(([key, value]) => ({ key, value }));
  return {
    spec,
    name,
    url: spec.url ?? "",
    headers: pairs(spec.headers),
    command: spec.command ?? "",
    args: (spec.args ?? []).join("\n"),
    env: pairs(spec.env),
    network: Array.isArray(box.network) ? "hosts" : (box.network ?? ""),
    hosts: Array.isArray(box.network) ? box.network.join("\n") : "",
    project: box.host_path ?? "",
    mounts: box.mounts ?? [],
    image: box.image ?? "",
    profile: box.profile ?? "",
    memory: String(box.memory_mb ?? ""),
    timeout: String(box.startup_timeout_sec ?? ""),
    warm: String(spec.warm || ""),
    isLive: box.host_path_mode === "rw",
    persists: Boolean(box.persist),
    isShared: spec.sharing === "shared",
    isTrusted: Boolean(spec.trusted),
  };
}

function table(pairs) {
  const given = pairs.filter(({ key, value }) => key.trim() || value).map(({ key, value }) => [key.trim(), value]);
  const twice = given.find(([key], index) => given.findIndex(([other]) => other === key) !== index);
  if (twice)
    throw new ApiError({ message: t("{name} is given twice.", { name: twice[0] }), hint: t("Remove one of the two.") });
  return Object.fromEntries(given);
}

export function specOf(draft, isRemote) {
  const was = draftOf(draft.spec);
  const text = (value) => value.trim() || undefined;
  const number = (value) => (value === "" ? undefined : Number(value));
  // What was not touched stays as it was: an argument with a line break in it, or an option that is left to the profile.
  const ifChanged = (key, changes) => (JSON.stringify(draft[key]) === JSON.stringify(was[key]) ? {} : changes);
  const spec = { ...draft.spec, sharing: draft.isShared ? "shared" : "per_client", trusted: draft.isTrusted };
  const box = { ...draft.spec.box, profile: text(draft.profile), startup_timeout_sec: number(draft.timeout) };
  if (isRemote) return { ...spec, url: text(draft.url), headers: table(draft.headers), box };
  return {
    ...spec,
    ...ifChanged("args", { args: lines(draft.args) }),
    command: text(draft.command),
    env: table(draft.env),
    warm: number(draft.warm),
    box: {
      ...box,
      ...ifChanged("isLive", { host_path_mode: draft.isLive ? "rw" : "ro" }),
      ...ifChanged("persists", { persist: draft.persists }),
      ...ifChanged("mounts", {
        mounts: draft.mounts.flatMap((each) => (text(each.source) ? { ...each, source: text(each.source) } : [])),
      }),
      network: draft.network === "hosts" ? draft.hosts.split(/[\s,、，]+/).filter(Boolean) : text(draft.network),
      host_path: text(draft.project),
      image: text(draft.image),
      memory_mb: number(draft.memory),
    },
  };
}

/** A merge patch of only what the user changed, so that saving undoes nothing that others did meanwhile. */
export function patchOf(draft, isRemote) {
  function between(old, now) {
    if (!isObject(old) || !isObject(now)) return now ?? null;
    const keys = Object.keys({ ...old, ...now }).filter((key) => JSON.stringify(old[key]) !== JSON.stringify(now[key]));
    return Object.fromEntries(keys.map((key) => [key, between(old[key], now[key])]));
  }
  return between(specOf(draftOf(draft.spec), isRemote), specOf(draft, isRemote));
}
