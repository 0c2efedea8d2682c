// A form for a tool's arguments, from its JSON Schema. What no plain control fits is typed as JSON.

import { ApiError, parseExactly } from "../api.js";
import { t } from "../language.js";
import { html, Input, Select } from "../parts.js";
import { asList, asText, isObject, visible, whollyVisible } from "../text.js";

const MAX_DEPTH = 3;
const MAX_FIELDS = 200;

/** With its reference followed, and without the `null` of an optional value. */
function plain(schema, root, hops = 0) {
  if (!isObject(schema) || hops > 10) return {};
  const { $ref, anyOf, oneOf, allOf, ...own } = schema;
  const branches = asList(anyOf ?? oneOf ?? allOf).filter((each) => each?.type !== "null");
  const steps = typeof $ref === "string" && $ref.startsWith("#/") ? $ref.split("/").slice(1) : null;
  const inner = steps ? steps.reduce((node, key) => node?.[key], root) : branches.length === 1 ? branches[0] : null;
  const whole = { ...plain(inner, root, hops + 1), ...own };
  const types = [whole.type].flat().filter((type) => type !== "null");
  return { ...whole, type: types.length === 1 ? types[0] : undefined };
}

export function fieldsOf(root) {
  let room = MAX_FIELDS;
  function members(schema, place) {
    const entries = Object.entries(isObject(schema.properties) ? schema.properties : {}).slice(0, Math.max(room, 0));
    room -= entries.length;
    return entries.map(([name, written]) => {
      const [own, here] = [plain(written, root), [...place, name]];
      const field = {
        name,
        key: JSON.stringify(here),
        schema: own,
        isRequired: asList(schema.required).includes(name),
      };
      const options = own.type === "boolean" ? [true, false] : asList(own.enum);
      const inside = own.type === "object" && here.length < MAX_DEPTH ? members(own, here) : [];
      if (options.length) return { ...field, kind: "choice", options };
      if (inside.length) return { ...field, kind: "group", inside };
      if (own.type === "array" && plain(own.items, root).type === "string")
        return { ...field, kind: "lines", options: asList(plain(own.items, root).enum) };
      return { ...field, kind: ["string", "number", "integer"].includes(own.type) ? own.type : "json" };
    });
  }
  return members(plain(root, root), []);
}

export function readJson(text, name) {
  try {
    return parseExactly(text);
  } catch (error) {
    throw new ApiError({ message: t("{name} is not valid JSON.", { name }), hint: error.message });
  }
}

const isBlank = (field, typed) =>
  field.inside ? field.inside.every((each) => isBlank(each, typed)) : !typed[field.key];

/** A field that is left blank is left out, unless it is required and can be empty. */
export function argumentsOf(fields, typed) {
  function valueOf({ kind, name, options, inside, key }) {
    const text = typed[key] ?? "";
    if (kind === "group") return argumentsOf(inside, typed);
    if (kind === "choice") return options[text];
    if (kind === "lines") return text.split("\n").filter(Boolean);
    if (kind === "string") return text;
    if (kind === "json") return readJson(text, name);
    return /^-?[1-9]\d*$/.test(text) ? parseExactly(text) : Number(text);
  }
  const isGiven = (field) =>
    !isBlank(field, typed) || (field.isRequired && ["string", "lines", "group"].includes(field.kind));
  return Object.fromEntries(fields.filter(isGiven).map((field) => [field.name, valueOf(field)]));
}

export function Fields({ fields, typed, set, isWanted = true }) {
  return fields.map((field) => {
    const { kind, schema, isRequired, key } = field;
    const kindName = { lines: t("one on each line"), json: "JSON" }[kind] ?? visible(schema.type);
    const notes = [kindName, isRequired && t("required")].filter(Boolean).join(", ");
    const label = html`
      <span class="code">${whollyVisible(field.name)}</span>
      ${" "}
      <small>${notes}</small>
    `;
    const preset =
      schema.default == null
        ? ""
        : visible(typeof schema.default === "string" ? schema.default : JSON.stringify(schema.default));
    const listed = kind === "lines" && field.options.map((value) => `\`${asText(value)}\``).join(", ");
    const hint = [asText(schema.description), listed].filter(Boolean).join("\n");
    const common = {
      key,
      label,
      hint,
      value: typed[key] ?? "",
      set: (text) => set(key, text),
      required: isRequired && isWanted,
    };
    if (kind === "group") {
      return html`
        <fieldset class="group" key=${key}>
          <legend>${label}</legend>
          ${
            hint &&
            html`
              <p class="hint">${visible(hint)}</p>
            `
          }
          <${Fields}
            fields=${field.inside}
            typed=${typed}
            set=${set}
            isWanted=${common.required || !isBlank(field, typed)}
          />
        </fieldset>
      `;
    }
    if (kind === "choice") {
      const options = field.options.map((value, index) => [String(index), visible(value ?? "null")]);
      return html`
        <${Select}
          ...${common}
          options=${[["", preset ? t("Default ({value})", { value: preset }) : "–"], ...options]}
        />
      `;
    }
    if (kind === "number" || kind === "integer") {
      return html`
        <${Input} ...${common} type="number" step=${kind === "integer" ? 1 : "any"} placeholder=${preset} />
      `;
    }
    const look = kind === "string" ? { rows: 1 } : { rows: 3, class: "code" };
    return html`
      <${Input} ...${common} ...${look} required=${common.required && kind === "json"} placeholder=${preset} />
    `;
  });
}
