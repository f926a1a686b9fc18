import { getJson, KeyError } from "./api.js";
import { byId, showError } from "./dom.js";
import { saveSetting } from "./settings.js";

const POLL_MS = 1000;
const HISTORY = 60;

const rates = { generated: [], prompt: [] };
let previous = null;

const count = (number) => Math.round(number).toLocaleString("en");
const speed = (rate) => (rate < 100 ? rate.toFixed(1) : count(rate));

function size(bytes) {
  const units = ["B", "KiB", "MiB", "GiB", "TiB"];
  const power = Math.min(Math.floor(Math.log2(Math.max(bytes, 1)) / 10), units.length - 1);
  return `${(bytes / 1024 ** power).toFixed(power ? 1 : 0)} ${units[power]}`;
}

function duration(seconds) {
  const [days, hours, minutes] = [86400, 3600, 60].map((unit) => Math.floor(seconds / unit));
  if (days) return `${days} d ${hours % 24} h`;
  if (hours) return `${hours} h ${minutes % 60} min`;
  return `${minutes ? `${minutes} min ` : ""}${Math.floor(seconds % 60)} s`;
}

function fill(texts) {
  for (const [id, text] of Object.entries(texts)) {
    if (byId(id).textContent !== text) byId(id).textContent = text;
  }
}

function setBar(id, share) {
  byId(id).style.width = `${100 * (share || 0)}%`;
}

function showHistory(kind, history) {
  const peak = Math.max(...history);
  fill({ [`${kind}-rate`]: speed(history.at(-1)), [`${kind}-peak`]: `peak ${speed(peak)}` });
  const left = HISTORY - history.length;
  const points = history.map((rate, step) => `${left + step},${1 - rate / (peak || 1)}`).join(" ");
  const chart = byId(`${kind}-chart`);
  chart.setAttribute("viewBox", `0 0 ${HISTORY - 1} 1`);
  chart.querySelector("polyline").setAttribute("points", points);
  chart.querySelector("polygon").setAttribute("points", `${left},1 ${points} ${HISTORY - 1},1`);
}

// A chunk of a prompt can take seconds, and its tokens are counted only when it ends. So the speed
// of prefill is measured over the time of those chunks, and stands until the next one has ended.
function prefillRate({ tokens, requests }) {
  const seconds = tokens.prompt_seconds - previous.tokens.prompt_seconds;
  if (seconds > 0) return (tokens.prompt - previous.tokens.prompt) / seconds;
  if (!requests.prefilling) return 0;
  return rates.prompt.at(-1) || (tokens.prompt_seconds ? tokens.prompt / tokens.prompt_seconds : 0);
}

function showRates(status) {
  const { tokens, requests, uptime_seconds: uptime } = status;
  const now = performance.now() / 1000;
  if (previous && uptime >= previous.uptime) {
    const generated = (tokens.generated - previous.tokens.generated) / (now - previous.now);
    const newest = { generated, prompt: prefillRate(status) };
    for (const [kind, history] of Object.entries(rates)) {
      history.push(Math.max(0, newest[kind]));
      if (history.length > HISTORY) history.shift();
      showHistory(kind, history);
    }
    if (requests.prefilling && !newest.prompt) fill({ "prompt-rate": "…" });
  }
  previous = { tokens, uptime, now };
}

function showTotals(status) {
  const { requests, tokens, memory } = status;
  fill({
    model: status.model,
    running: count(requests.running),
    waiting: count(requests.waiting),
    finished: count(requests.finished),
    preempted: count(requests.preempted),
    prompt: count(tokens.prompt),
    cached: count(tokens.cached),
    generated: count(tokens.generated),
    "hit-rate": `${Math.round(100 * status.cache_hit_rate)}%`,
    drafted: count(tokens.drafted),
    accepted: count(tokens.accepted),
    "draft-rate": `${Math.round(100 * status.draft_acceptance)}%`,
    resident: size(memory.resident),
    weights: size(memory.weights),
    "cache-held": size(memory.cache_held),
    "cache-idle": size(memory.cache_idle),
    "cache-total": size(memory.cache_total),
    uptime: duration(status.uptime_seconds),
    context: `${count(status.context)} tokens`,
    threads: count(status.threads),
    "cpu-target": status.cpu_target,
  });
  setBar("hit-bar", status.cache_hit_rate);
  setBar("draft-bar", status.draft_acceptance);
  setBar("held-bar", memory.cache_held / memory.cache_total);
  setBar("idle-bar", memory.cache_idle / memory.cache_total);
}

function showExperts(experts) {
  byId("experts").hidden = !experts;
  if (!experts) return;
  fill({
    "expert-rate": `${Math.round(100 * experts.hit_rate)}%`,
    "expert-slots": `${count(experts.slots)} of ${count(experts.count)}`,
    "expert-misses": count(experts.misses),
    "expert-bytes": size(experts.bytes_read),
  });
  setBar("expert-bar", experts.hit_rate);
}

function showModels(models) {
  byId("models").hidden = !models;
  const rows = (models ?? []).flatMap(({ model, state, memory, requests }) => {
    const [name, figures] = ["dt", "dd"].map((tag) => document.createElement(tag));
    name.textContent = model;
    figures.textContent = memory ? `${size(memory.weights)}, ${requests.running} running` : state;
    return [name, figures];
  });
  byId("model-list").replaceChildren(...rows);
}

async function poll() {
  try {
    const status = await getJson("/status/json");
    showTotals(status);
    showExperts(status.experts);
    showModels(status.models);
    showRates(status);
    showError("");
  } catch (error) {
    previous = null;
    showError(error.message);
    if (error instanceof KeyError) return askForKey();
  }
  setTimeout(poll, POLL_MS);
}

function askForKey() {
  byId("unlock").hidden = false;
  byId("unlock").elements.key.focus();
}

byId("unlock").addEventListener("submit", (event) => {
  event.preventDefault();
  saveSetting("key", event.target.elements.key.value);
  event.target.hidden = true;
  poll();
});

poll();
