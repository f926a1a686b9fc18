import { getJson, KeyError, streamChat } from "./api.js";
import { byId, showError } from "./dom.js";
import { chatRequest, saveSetting, setting } from "./settings.js";
import { Turn } from "./turn.js";

const input = byId("message");
const dialog = byId("settings");
const fields = dialog.querySelector("form").elements;
const scroller = document.querySelector("main");

let conversation = [];
let answering = null;

function fitInput() {
  input.style.height = "auto";
  input.style.height = `${input.scrollHeight}px`;
}

function setInput(text) {
  input.value = text;
  fitInput();
}

function setAnswering(controller) {
  if (document.activeElement.matches("#send, #stop")) input.focus();
  answering = controller;
  byId("send").hidden = Boolean(controller);
  byId("stop").hidden = !controller;
}

function openSettings({ needsKey }) {
  for (const field of fields) if (field.name) field.value = setting(field.name);
  byId("key-needed").hidden = !needsKey;
  if (!dialog.open) dialog.showModal();
  if (needsKey) fields.key.focus();
}

function report(error) {
  showError(error.message);
  if (error instanceof KeyError) openSettings({ needsKey: true });
}

/** Shows the model's name, or a choice among the models if the server has several. */
async function showModel() {
  const names = (await getJson("/v1/models")).data.map((model) => model.id);
  const choice = byId("model-choice");
  choice.hidden = names.length < 2;
  choice.replaceChildren(...(choice.hidden ? [] : names.map((name) => new Option(name))));
  if (names.includes(setting("model"))) choice.value = setting("model");
  byId("model").textContent = choice.hidden ? (names[0] ?? "no models yet") : "";
  document.title = `${choice.value || byId("model").textContent} · Stretto`;
}

byId("model-choice").addEventListener("change", (event) => {
  saveSetting("model", event.target.value);
  document.title = `${event.target.value} · Stretto`;
});

async function ask(question) {
  const before = conversation;
  const asked = { role: "user", content: question };
  const turn = new Turn(question, scroller);
  const controller = new AbortController();
  let isComplete = false;
  setAnswering(controller);
  showError("");
  setInput("");
  byId("conversation").append(turn.node);
  scroller.scrollTop = scroller.scrollHeight;
  try {
    const request = chatRequest([...before, asked]);
    if (byId("model-choice").value) request.model = byId("model-choice").value;
    for await (const chunk of streamChat(request, controller.signal)) turn.add(chunk);
    isComplete = true;
  } catch (error) {
    turn.note(controller.signal.aborted ? "stopped" : "interrupted");
    if (!controller.signal.aborted) report(error);
    controller.abort();
  }
  setAnswering(null);
  turn.finish();
  const wasCleared = conversation !== before;
  if (wasCleared) return;
  if (isComplete || turn.content || turn.reasoning) {
    conversation.push(asked, { role: "assistant", content: turn.content });
  } else {
    turn.node.remove();
    setInput([question, input.value].filter(Boolean).join("\n\n"));
  }
}

byId("composer").addEventListener("submit", (event) => {
  event.preventDefault();
  if (!answering && input.value.trim()) ask(input.value);
});

input.addEventListener("input", fitInput);
input.addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  byId("composer").requestSubmit();
});

byId("stop").addEventListener("click", () => answering?.abort());
addEventListener("keydown", (event) => {
  if (event.key === "Escape" && !event.isComposing && !dialog.open) answering?.abort();
});

byId("new-chat").addEventListener("click", () => {
  answering?.abort();
  conversation = [];
  byId("conversation").replaceChildren();
  showError("");
  input.focus();
});

byId("open-settings").addEventListener("click", () => openSettings({ needsKey: false }));
dialog.addEventListener("input", ({ target }) => saveSetting(target.name, target.value));
dialog.addEventListener("close", () => {
  if (byId("key-needed").hidden) return;
  showError("");
  showModel().catch((error) => showError(error.message));
});

showModel().catch(report);
