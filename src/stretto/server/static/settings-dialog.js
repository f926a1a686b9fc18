// The settings' dialog. Nothing is saved until Save is pressed and every field is valid.

import { getJson, KeyError } from "./api.js";
import { byId, element, onActions, showError } from "./dom.js";
import { chosenModel, modelEvents, refreshModels } from "./models.js";
import { NUMBERS, problemWith, saveSetting, setting } from "./settings.js";

const NO_VALUE = { max_tokens: "No limit", seed: "Random" }; // what the server's -1 means

const dialog = byId("settings");
const form = dialog.querySelector("form");
const fields = [...form.elements].filter((field) => field.name);
const keyField = form.elements.key;

function mark(field, problem) {
  field.ariaInvalid = String(Boolean(problem));
  byId(`${field.name}-problem`).textContent = problem;
}

/** Marks the fields that are wrong, and returns the first of them. */
function checkNumbers() {
  const numeric = fields.filter((field) => field.name in NUMBERS);
  for (const field of numeric) mark(field, problemWith(field.name, field.value.trim()));
  return numeric.find((field) => field.ariaInvalid === "true");
}

/** A key that cannot be tried, because the server is away, is given the benefit of the doubt. */
async function problemWithKey(key) {
  try {
    await getJson("/ui/models", key);
  } catch (error) {
    if (error instanceof KeyError) return error.message;
  }
  return "";
}

function showDefaults() {
  const defaults = chosenModel()?.defaults;
  for (const name in NUMBERS) {
    const value = defaults?.[name];
    const shown = (value < 0 && NO_VALUE[name]) || String(Number(value?.toFixed(4)));
    form.elements[name].placeholder = defaults ? shown : "";
  }
  form.elements.system.placeholder = defaults?.system ?? "";
  byId("defaults-note").textContent = defaults
    ? "An empty field uses the server's default, which is shown in grey."
    : "An empty field uses the server's default, which is shown once the model is loaded.";
}

/** With a `keyProblem`, it asks for the API key. */
export function openSettings(keyProblem = "") {
  if (!dialog.open) {
    for (const field of fields) field.value = setting(field.name);
    dialog.showModal();
  }
  showDefaults();
  mark(keyField, keyProblem);
  const wrong = checkNumbers();
  (keyProblem ? keyField : wrong)?.select();
}

async function save() {
  const wrong = checkNumbers();
  if (wrong) return wrong.focus();
  const key = keyField.value.trim();
  if (key !== setting("key") || keyField.ariaInvalid === "true") {
    mark(keyField, await problemWithKey(key));
    if (!dialog.open) return; // It was cancelled in the meantime.
    if (keyField.ariaInvalid === "true") return keyField.select();
  }
  for (const { name, value } of fields) {
    const text = value.trim();
    if (name in NUMBERS) saveSetting(name, text.replace(",", "."));
    else saveSetting(name, name === "system" ? value : text);
  }
  dialog.close();
  showError("");
  refreshModels();
}

for (const field of fields.filter(({ name }) => name in NUMBERS || name === "key")) {
  const note = element("small", [], { id: `${field.name}-problem`, className: "problem" });
  field.setAttribute("aria-describedby", note.id);
  field.closest("div").append(note);
}

form.addEventListener("submit", (event) => {
  event.preventDefault();
  save();
});

// Marks go as soon as a field is mended, but none appears while a number is half typed.
form.addEventListener("input", ({ target }) => {
  if (target.name in NUMBERS && !problemWith(target.name, target.value.trim())) mark(target, "");
});

onActions(dialog, {
  cancel: () => dialog.close(),
  reset() {
    for (const field of fields) if (field !== keyField) field.value = "";
    checkNumbers();
  },
});

byId("open-settings").addEventListener("click", () => openSettings());
modelEvents.addEventListener("change", showDefaults);
