// Converts between a server's spec and a draft, which holds the values of the form that edits it.
// Keys of the spec that the form has no field for pass through unchanged.

import { ApiError } from "../api.js";
import { t } from "../language.js";
import { isObject } from "../text.js";
import { HIDDEN, joinPieces, splitIntoPieces } from "./keys.js";

const HOST_SEPARATORS = /[\s,、，]+/;

/** Makes a draft from a server as the API gives it. An empty object makes the draft of a new server. */
export function serverToDraft({ name = "", status, ...spec }) {
  const { box = {} } = spec;
  const hasHostList = Array.isArray(box.network);
  return {
    originalSpec: spec,
    name,
    url: splitIntoPieces(spec.url ?? ""),
    headers: objectToRows(spec.headers),
    command: spec.command ?? "",
    args: (spec.args ?? []).map((argument) => ({ pieces: splitIntoPieces(argument) })),
    env: objectToRows(spec.env),
    network: hasHostList ? "hosts" : (box.network ?? ""),
    hosts: hasHostList ? box.network.join("\n") : "",
    project: box.host_path ?? "",
    mounts: box.mounts ?? [],
    image: box.image ?? "",
    profile: box.profile ?? "",
    memory: String(box.memory_mb ?? ""),
    timeout: String(box.startup_timeout_sec ?? ""),
    warm: String(spec.warm || ""),
    isProjectWritable: box.host_path_mode === "rw",
    // If this is undefined, the profile decides.
    keepsHome: box.persist,
    isShared: spec.sharing === "shared",
    isTrusted: Boolean(spec.trusted),
  };
}

/** Makes the whole spec that a draft describes. It throws an ApiError if the rows of `env` or `headers` are invalid. */
export function draftToSpec(draft, isRemote) {
  const spec = { ...draft.originalSpec, sharing: draft.isShared ? "shared" : "per_client", trusted: draft.isTrusted };
  const box = {
    ...draft.originalSpec.box,
    profile: optionalText(draft.profile),
    startup_timeout_sec: optionalNumber(draft.timeout),
  };

  if (isRemote) {
    return { ...spec, url: optionalText(joinPieces(draft.url)), headers: rowsToObject(draft.headers), box };
  }
  return {
    ...spec,
    command: optionalText(draft.command),
    args: rowsToArguments(draft.args),
    env: rowsToObject(draft.env),
    warm: optionalNumber(draft.warm),
    box: { ...box, ...localBoxOptions(draft) },
  };
}

/** Makes a merge patch of only what the user has changed, so that saving undoes nothing that others did meanwhile. */
export function draftToPatch(draft, isRemote) {
  const untouchedDraft = serverToDraft(draft.originalSpec);
  return mergePatch(draftToSpec(untouchedDraft, isRemote), draftToSpec(draft, isRemote));
}

function mergePatch(before, after) {
  // In a merge patch, null removes a key.
  if (!isObject(before) || !isObject(after)) return after ?? null;

  const changedKeys = Object.keys({ ...before, ...after }).filter((key) => !isSameJson(before[key], after[key]));
  return Object.fromEntries(changedKeys.map((key) => [key, mergePatch(before[key], after[key])]));
}

/** Returns the options in `box` that only a local server has. */
function localBoxOptions(draft) {
  const options = {};

  // These two are written only if the user has changed them, so that an option which is left to the profile stays so.
  const untouched = serverToDraft(draft.originalSpec);
  if (draft.isProjectWritable !== untouched.isProjectWritable) {
    options.host_path_mode = draft.isProjectWritable ? "rw" : "ro";
  }
  if (!isSameJson(draft.mounts, untouched.mounts)) {
    const trimmed = draft.mounts.map((mount) => ({ ...mount, source: mount.source.trim() }));
    options.mounts = trimmed.filter((mount) => mount.source);
  }

  const hosts = draft.hosts.split(HOST_SEPARATORS).filter(Boolean);
  options.network = draft.network === "hosts" ? hosts : optionalText(draft.network);
  options.persist = draft.keepsHome;
  options.host_path = optionalText(draft.project);
  options.image = optionalText(draft.image);
  options.memory_mb = optionalNumber(draft.memory);
  return options;
}

/** Turns `env` or `headers` into rows. The row of a stored value is empty, and `storedAs` remembers its key. */
function objectToRows(object = {}) {
  return Object.entries(object).map(([key, value]) => {
    if (value === HIDDEN) return { key, value: "", storedAs: key };
    return { key, value };
  });
}

function rowsToObject(rows) {
  const filledRows = rows.filter((row) => row.key.trim() || row.value);
  const entries = filledRows.map((row) => [row.key.trim(), rowValue(row)]);

  const seenKeys = new Set();
  for (const [key] of entries) {
    if (seenKeys.has(key)) {
      throw new ApiError({ message: t("{name} is given twice.", { name: key }), hint: t("Remove one of the two.") });
    }
    seenKeys.add(key);
  }
  return Object.fromEntries(entries);
}

/** Returns the value to send for a row. For a stored value that the user has not replaced, that is HIDDEN. */
function rowValue({ key, value, storedAs }) {
  if (value || storedAs === undefined) return value;
  if (key.trim() === storedAs) return HIDDEN;
  throw new ApiError({
    message: t("The stored value of {name} cannot move to another name.", { name: storedAs }),
    hint: t("Give the value again, or put the name back."),
  });
}

function rowsToArguments(rows) {
  // A saved argument may be empty on purpose, but a row that was added and left empty is not an argument.
  const keptRows = rows.filter((row) => !row.isNew || joinPieces(row.pieces));
  return keptRows.map((row) => joinPieces(row.pieces));
}

function optionalText(text) {
  return text.trim() || undefined;
}

function optionalNumber(text) {
  return text === "" ? undefined : Number(text);
}

function isSameJson(first, second) {
  return JSON.stringify(first) === JSON.stringify(second);
}
