// The fields that may hold a key, such as an API token.
//
// They keep every character that is put in them. The daemon never sends a stored key back, so its field is empty.

import { t } from "../language.js";
import { Field, html } from "../parts.js";

/** The daemon sends this text in the place of a stored key. If it is sent back, the daemon keeps that key. */
export const HIDDEN = "<hidden>";
// Safari reports that an input method is handling a key only by this code.
const INPUT_METHOD_KEY_CODE = 229;

/**
 * Splits an argument or a URL into pieces, each `{ text, isStored }`: its stored keys, and the text around them.
 * The `text` of a stored key is what the user has typed to replace it.
 */
export function splitIntoPieces(value) {
  if (!value.includes(HIDDEN)) return [{ text: value }];

  const parts = value.split(new RegExp(`(${HIDDEN})`)).filter(Boolean);
  return parts.map((part) => (part === HIDDEN ? { text: "", isStored: true } : { text: part }));
}

/** Puts pieces together again. A stored key that has not been replaced is written as HIDDEN. */
export function joinPieces(pieces) {
  return pieces.map((piece) => (piece.isStored && !piece.text ? HIDDEN : piece.text)).join("");
}

function submitForm(event) {
  event.target.form.requestSubmit();
}

/**
 * A field that looks and submits like an `input`. It is a `textarea`, because an `input` would drop the line breaks of
 * a pasted key. Shift+Enter types a line break.
 */
export function ExactInput({ value, setValue, isStored, placeholder, onEnter = submitForm, ...attributes }) {
  function onKeyDown(event) {
    // An input method uses Enter to finish a word.
    const isComposing = event.isComposing || event.keyCode === INPUT_METHOD_KEY_CODE;
    if (event.key !== "Enter" || event.shiftKey || isComposing) return;
    event.preventDefault();
    onEnter(event);
  }

  return html`
    <textarea
      class="code exact"
      rows="1"
      autocomplete="off"
      autocapitalize="off"
      spellcheck=${false}
      placeholder=${isStored ? t("Stored. Type to replace") : placeholder}
      value=${value}
      onInput=${(event) => setValue(event.target.value)}
      onKeyDown=${onKeyDown}
      ...${attributes}
    />
  `;
}

/** An ExactInput with a label. */
export function KeyField({ label, ...properties }) {
  return html`
    <${Field} label=${label}>
      ${(fieldAttributes) => html`<${ExactInput} ...${fieldAttributes} ...${properties} />`}
    <//>
  `;
}

/** An ExactInput for each piece of an argument or a URL. Any other attributes go to the first of them. */
export function PiecesInput({ label, value: pieces, setValue, onEnter, ...firstAttributes }) {
  function pieceLabel(piece, index) {
    if (piece.isStored) return t("Key in {place}", { place: label });
    return index === 0 ? label : t("Rest of {place}", { place: label });
  }

  const inputs = pieces.map(
    (piece, index) => html`
      <${ExactInput}
        ...${index === 0 ? firstAttributes : {}}
        aria-label=${pieceLabel(piece, index)}
        isStored=${piece.isStored}
        onEnter=${onEnter}
        value=${piece.text}
        setValue=${(text) => setValue(pieces.with(index, { ...piece, text }))}
      />
    `,
  );
  return html`<div class="word">${inputs}</div>`;
}
