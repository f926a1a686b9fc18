import { element } from "./dom.js";

const FEEDBACK_MS = 1500;

/** Plain HTTP from another machine has no clipboard interface. */
function copyBySelecting(text) {
  const focused = document.activeElement;
  const field = element("textarea", [], { value: text, readOnly: true, className: "unseen" });
  document.body.append(field);
  field.select();
  const isCopied = document.execCommand("copy");
  field.remove();
  focused?.focus({ preventScroll: true });
  return isCopied;
}

/** Copies a text, and says so for a moment beside the button that asked for it. */
export async function copy(text, button) {
  let isCopied = true;
  try {
    await navigator.clipboard.writeText(text);
  } catch {
    isCopied = copyBySelecting(text);
  }
  button.dataset.feedback = isCopied ? "Copied" : "Not allowed";
  setTimeout(() => delete button.dataset.feedback, FEEDBACK_MS);
}
