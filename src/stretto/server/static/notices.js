// Errors, and the short-lived notes that can undo a deletion.

import { KeyError } from "./api.js";
import { byId, fromTemplate, onActions, showError } from "./dom.js";
import { openSettings } from "./settings-dialog.js";

const TOAST_MS = 15_000;
const MAX_TOASTS = 3;

export function report(error) {
  showError(error.message);
  if (error instanceof KeyError) openSettings(error.message);
}

/** Shows a note for a while. With `undo`, it has a button that calls that. */
export function toast(text, undo) {
  const toasts = byId("toasts");
  const node = fromTemplate("toast-template");
  node.querySelector("span").textContent = text;
  node.querySelector("[data-action=undo]").hidden = !undo;
  onActions(node, {
    undo: () => undo().then(() => node.remove(), report),
    dismiss: () => node.remove(),
  });
  toasts.append(node);
  if (toasts.children.length > MAX_TOASTS) toasts.firstElementChild.remove();
  const expire = () => (node.matches(":hover, :focus-within") ? wait() : node.remove());
  const wait = () => setTimeout(expire, TOAST_MS);
  wait();
}
