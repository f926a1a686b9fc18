const NUMBERS = ["temperature", "top_p", "max_tokens", "seed"];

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

/** A chat request's body, without the settings that are empty. */
export function chatRequest(conversation) {
  const system = setting("system").trim() ? [{ role: "system", content: setting("system") }] : [];
  const body = { messages: [...system, ...conversation], stream: true };
  for (const name of NUMBERS) if (setting(name)) body[name] = Number(setting(name));
  if (setting("reasoning_effort")) body.reasoning_effort = setting("reasoning_effort");
  return body;
}
