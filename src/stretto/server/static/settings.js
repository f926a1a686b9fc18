// The settings, each a string under its own key in localStorage. An empty one is not sent.

// Stands in for localStorage where the browser blocks it.
const unsaved = new Map();

export function setting(name) {
  try {
    return unsaved.get(name) ?? localStorage.getItem(`stretto.${name}`) ?? "";
  } catch {
    return "";
  }
}

export function saveSetting(name, value) {
  try {
    localStorage.setItem(`stretto.${name}`, value);
    unsaved.delete(name);
  } catch {
    unsaved.set(name, value);
  }
}

// The ranges are the server's, except that an answer of no tokens is of no use here.
export const NUMBERS = {
  temperature: { least: 0, most: 100 },
  top_p: { least: 0, most: 1 },
  top_k: { least: 0, most: 1_000_000, isWhole: true },
  min_p: { least: 0, most: 1 },
  repeat_penalty: { least: 0.01, most: 100 },
  max_tokens: { least: 1, most: 1_000_000_000, isWhole: true },
  seed: { least: 0, most: Number.MAX_SAFE_INTEGER, isWhole: true },
};

/** The number that a field holds, or NaN. A decimal comma counts as a point. */
function numberIn(name, text) {
  const { least, most, isWhole } = NUMBERS[name];
  const form = isWhole ? /^\d+$/ : /^(\d+[.,]?\d*|[.,]\d+)$/;
  const number = form.test(text) ? Number(text.replace(",", ".")) : NaN;
  return number >= least && number <= most ? number : NaN;
}

/** What is wrong with the text of a number's field, or "" if nothing is. */
export function problemWith(name, text) {
  if (!text || !Number.isNaN(numberIn(name, text))) return "";
  const { least, most, isWhole } = NUMBERS[name];
  if (!isWhole) return `Enter a number from ${least} to ${most}.`;
  return Number(text) > most ? `Enter at most ${most}.` : `Enter a whole number, ${least} or more.`;
}

/** An earlier version of the page saved whatever was typed. */
export function areSettingsValid() {
  return Object.keys(NUMBERS).every((name) => !problemWith(name, setting(name)));
}

/** The fields of a chat request that the settings give, apart from the system prompt. */
export function samplingFields() {
  const fields = {};
  for (const name in NUMBERS) if (setting(name)) fields[name] = numberIn(name, setting(name));
  if (setting("reasoning_effort")) fields.reasoning_effort = setting("reasoning_effort");
  return fields;
}
