// The model's name in the header, and the dialog that chooses, unloads and downloads models.

import { postStream } from "./api.js";
import { byId, fromTemplate, onActions, sentence, setChildren, setText, showError } from "./dom.js";
import {
  canSee,
  changing,
  chatModels,
  chooseModel,
  chosenModel,
  loadModel,
  modelEvents,
  refreshModels,
  server,
  stateOf,
  unloadModel,
} from "./models.js";

const dialog = byId("models");
const pullForm = byId("pull");
const rows = new Map();
let pulling = null; // the AbortController of the download

const showProblem = (message) => showError(message, dialog.open ? byId("models-error") : undefined);
const currentState = (model) => changing.get(model.id) ?? stateOf(model);

function size(bytes) {
  if (bytes >= 1e9) return `${(bytes / 1e9).toFixed(1)} GB`;
  return bytes >= 1e6 ? `${Math.round(bytes / 1e6)} MB` : `${Math.round(bytes / 1e3)} kB`;
}

async function attempt(action, name) {
  showProblem("");
  await action(name).catch((error) => showProblem(error.message));
}

function newRow(name) {
  const row = fromTemplate("model-template");
  row.querySelector(".name").textContent = name;
  onActions(row, {
    choose() {
      chooseModel(name);
      if (currentState(chosenModel()) === "loaded") dialog.close();
      else attempt(loadModel, name);
    },
    unload: () => attempt(unloadModel, name),
  });
  rows.set(name, row);
  return row;
}

function rowOf(model) {
  const row = rows.get(model.id) ?? newRow(model.id);
  const state = currentState(model);
  const facts = [
    size(model.size),
    canSee(model) && "sees pictures",
    !model.chats && "does not chat",
    state === "unloaded" ? "not loaded" : state,
  ];
  setText(row.querySelector("small"), facts.filter(Boolean).join(" · "));
  const choose = row.querySelector("[data-action=choose]");
  choose.disabled = !model.chats;
  choose.ariaPressed = String(model === chosenModel());
  row.querySelector("[data-action=unload]").hidden = state !== "loaded";
  row.querySelector("progress").hidden = !state.endsWith("ing");
  return row;
}

function draw() {
  const model = chosenModel();
  const name = model?.id ?? (server.models ? "No model yet" : "");
  setText(byId("model"), name);
  byId("open-models").hidden = !name;
  byId("open-models").dataset.state = server.error ? "away" : model ? currentState(model) : "";
  setChildren(byId("model-list"), (server.models ?? []).map(rowOf));
  byId("no-models").hidden = server.models?.length !== 0;
  pullForm.hidden = Boolean(server.pullRefusal);
  setText(byId("pull-refusal"), server.pullRefusal ? sentence(server.pullRefusal) : "");
}

function showProgress({ status, completed, total }) {
  const bar = byId("pull-progress").querySelector("progress");
  if (total) bar.value = completed / total;
  else bar.removeAttribute("value");
  const amount = total ? `: ${size(completed)} of ${size(total)}` : "";
  setText(byId("pull-status"), status + amount);
}

function setPulling(controller) {
  pulling = controller;
  byId("pull-progress").hidden = !controller;
  for (const field of pullForm.querySelectorAll(".row > *")) field.disabled = Boolean(controller);
}

/** Downloads a model and chooses it. The server keeps the parts of a cancelled download. */
async function pull(name) {
  const known = new Set(server.models.map((model) => model.id));
  const controller = new AbortController();
  let isComplete = false;
  setPulling(controller);
  showProgress({ status: "Starting" });
  try {
    for await (const report of postStream("/api/pull", { model: name }, controller.signal)) {
      isComplete = report.status === "success";
      showProgress(report);
    }
  } catch (error) {
    if (!controller.signal.aborted) throw error;
  } finally {
    setPulling(null);
  }
  if (controller.signal.aborted) return;
  if (!isComplete) throw new Error("The connection was lost before the download ended.");
  pullForm.reset();
  await refreshModels();
  const isNamed = ({ id }) => `${id}:`.toLowerCase().startsWith(`${name}:`.toLowerCase());
  const added = chatModels().find(({ id }) => !known.has(id)) ?? chatModels().find(isNamed);
  if (!added) return;
  chooseModel(added.id);
  await loadModel(added.id);
}

export function openModels() {
  showError("", byId("models-error"));
  dialog.showModal();
  refreshModels();
}

pullForm.addEventListener("submit", (event) => {
  event.preventDefault();
  if (!pulling) attempt(pull, pullForm.elements.name.value.trim());
});
onActions(dialog, { close: () => dialog.close(), "cancel-pull": () => pulling?.abort() });
byId("open-models").addEventListener("click", openModels);
modelEvents.addEventListener("change", draw);
