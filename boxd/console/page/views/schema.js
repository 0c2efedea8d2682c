// Builds a form for a tool's arguments from its JSON Schema. A value that no simple control fits is typed as JSON.
//
// A field of the form is `{ name, key, schema, isRequired, kind }`. Its `kind` is one of these:
//   "string", "number", "integer"  A text box.
//   "choice"                       A drop-down list of the field's `options`. What it holds is an index.
//   "lines"                        A list of strings, one on each line. Its `options` are shown as a hint.
//   "group"                        An object, whose own fields are in `children`.
//   "json"                         Anything else.
// What the user has entered is kept in an object `texts`, under the `key` of each field.

import { ApiError, parseExactly } from "../api.js";
import { t } from "../language.js";
import { html, Input, Select } from "../parts.js";
import { asList, asText, isObject, strictlyVisibleText, visibleText } from "../text.js";

const MAX_DEPTH = 3;
const MAX_FIELDS = 200;
const MAX_REFERENCE_HOPS = 10;
const SCALAR_TYPES = ["string", "number", "integer"];
// For these kinds, a blank field is a valid value: an empty string, list or object.
const KINDS_THAT_CAN_BE_EMPTY = ["string", "lines", "group"];
const INTEGER = /^-?[1-9]\d*$/;

/** Returns the fields of the form for a tool's input schema. */
export function schemaToFields(root) {
  let fieldsLeft = MAX_FIELDS;

  function makeFields(objectSchema, parentNames) {
    const properties = isObject(objectSchema.properties) ? Object.entries(objectSchema.properties) : [];
    const shownProperties = properties.slice(0, fieldsLeft);
    fieldsLeft -= shownProperties.length;

    return shownProperties.map(([name, propertySchema]) => {
      const names = [...parentNames, name];
      const schema = simplify(propertySchema, root);
      const isRequired = asList(objectSchema.required).includes(name);
      const children = schema.type === "object" && names.length < MAX_DEPTH ? makeFields(schema, names) : [];
      return { name, key: JSON.stringify(names), schema, isRequired, ...chooseKind(schema, children, root) };
    });
  }

  return makeFields(simplify(root, root), []);
}

/** Returns the `kind` of a field, with the `options` or the `children` that this kind needs. */
function chooseKind(schema, children, root) {
  const options = schema.type === "boolean" ? [true, false] : asList(schema.enum);
  if (options.length) return { kind: "choice", options };
  if (children.length) return { kind: "group", children };

  if (schema.type === "array") {
    const itemSchema = simplify(schema.items, root);
    if (itemSchema.type === "string") return { kind: "lines", options: asList(itemSchema.enum) };
  }
  return { kind: SCALAR_TYPES.includes(schema.type) ? schema.type : "json" };
}

/** Merges a schema with the one that it wraps. In the result, `type` is one type other than null, or undefined. */
function simplify(schema, root, hops = 0) {
  if (!isObject(schema) || hops > MAX_REFERENCE_HOPS) return {};

  const { $ref, anyOf, oneOf, allOf, ...ownKeywords } = schema;
  const merged = { ...simplify(wrappedSchema(schema, root), root, hops + 1), ...ownKeywords };
  const types = [merged.type].flat().filter((type) => type !== "null");
  return { ...merged, type: types.length === 1 ? types[0] : undefined };
}

/** Returns the target of a schema's `$ref`, or its only branch that is not null, as an optional value has. */
function wrappedSchema({ $ref, anyOf, oneOf, allOf }, root) {
  if (typeof $ref === "string" && $ref.startsWith("#/")) {
    const keys = $ref.split("/").slice(1);
    return keys.reduce((parent, key) => parent?.[key], root);
  }

  const branches = asList(anyOf ?? oneOf ?? allOf).filter((branch) => branch?.type !== "null");
  return branches.length === 1 ? branches[0] : null;
}

/** Parses JSON that the user has typed, or throws an ApiError that names the field. */
export function parseJsonField(text, name) {
  try {
    return parseExactly(text);
  } catch (error) {
    throw new ApiError({ message: t("{name} is not valid JSON.", { name }), hint: error.message });
  }
}

/** Returns the arguments that the form holds. A blank field is left out, unless it is required and can be empty. */
export function readArguments(fields, texts) {
  const givenFields = fields.filter((field) => {
    const isSentEmpty = field.isRequired && KINDS_THAT_CAN_BE_EMPTY.includes(field.kind);
    return isSentEmpty || !isBlank(field, texts);
  });
  return Object.fromEntries(givenFields.map((field) => [field.name, readValue(field, texts)]));
}

function readValue(field, texts) {
  const text = texts[field.key] ?? "";
  switch (field.kind) {
    case "group":
      return readArguments(field.children, texts);
    case "choice":
      return field.options[text];
    case "lines":
      return text.split("\n").filter(Boolean);
    case "string":
      return text;
    case "json":
      return parseJsonField(text, field.name);
    default:
      // An integer may be too large for a double, and `Number` would change its last digits.
      return INTEGER.test(text) ? parseExactly(text) : Number(text);
  }
}

function isBlank(field, texts) {
  if (field.kind === "group") return field.children.every((child) => isBlank(child, texts));
  return !texts[field.key];
}

/** The controls for some fields. `isInUse` is false in a blank optional group, where no field is then required. */
export function ArgumentFields({ fields, texts, setText, isInUse = true }) {
  return fields.map((field) => {
    const Component = field.kind === "group" ? GroupField : ValueField;
    const isRequired = field.isRequired && isInUse;
    return html`
      <${Component} key=${field.key} field=${field} texts=${texts} setText=${setText} isRequired=${isRequired} />
    `;
  });
}

function GroupField({ field, texts, setText, isRequired }) {
  const hint = fieldHint(field);
  const isInUse = isRequired || !isBlank(field, texts);
  return html`
    <fieldset class="group">
      <legend>${fieldLabel(field)}</legend>
      ${hint && html`<p class="hint">${visibleText(hint)}</p>`}
      <${ArgumentFields} fields=${field.children} texts=${texts} setText=${setText} isInUse=${isInUse} />
    </fieldset>
  `;
}

function ValueField({ field, texts, setText, isRequired }) {
  const defaultText = formatDefault(field.schema.default);
  const common = {
    label: fieldLabel(field),
    hint: fieldHint(field),
    value: texts[field.key] ?? "",
    setValue: (text) => setText(field.key, text),
    required: isRequired && !KINDS_THAT_CAN_BE_EMPTY.includes(field.kind),
  };

  switch (field.kind) {
    case "choice": {
      const blankOption = { value: "", label: defaultText ? t("Default ({value})", { value: defaultText }) : "–" };
      const options = field.options.map((value, index) => ({
        value: String(index),
        label: visibleText(value ?? "null"),
      }));
      return html`<${Select} ...${common} options=${[blankOption, ...options]} />`;
    }
    case "integer":
      return html`<${Input} ...${common} type="number" step="1" placeholder=${defaultText} />`;
    case "number":
      return html`<${Input} ...${common} type="number" step="any" placeholder=${defaultText} />`;
    case "string":
      return html`<${Input} ...${common} rows="1" placeholder=${defaultText} />`;
    default:
      return html`<${Input} ...${common} rows="3" class="code" placeholder=${defaultText} />`;
  }
}

function fieldLabel(field) {
  const kindNames = { lines: t("one on each line"), json: "JSON" };
  const kindName = kindNames[field.kind] ?? visibleText(field.schema.type);
  const notes = [kindName, field.isRequired && t("required")].filter(Boolean);
  return html`<span class="code">${strictlyVisibleText(field.name)}</span> <small>${notes.join(", ")}</small>`;
}

function fieldHint(field) {
  const lines = [asText(field.schema.description)];
  if (field.kind === "lines") {
    const quotedOptions = field.options.map((value) => "`" + asText(value) + "`");
    lines.push(quotedOptions.join(", "));
  }
  return lines.filter(Boolean).join("\n");
}

function formatDefault(value) {
  if (value == null) return "";
  return visibleText(typeof value === "string" ? value : JSON.stringify(value));
}
