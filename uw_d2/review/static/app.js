// The entry point: tabs, keyboard dispatch, and synchronization with the server.

import { connection, fetchJson, serverEvents, setSaveStatus, toggleEnhancement } from "./api.js";
import { auditView } from "./audit-view.js";
import { reloadClip } from "./clip-player.js";
import { createHelpRows, getKeyName } from "./commands.js";
import { getElement } from "./dom.js";
import { restoreHistory, undoDecision } from "./history.js";
import { maxnView } from "./maxn-view.js";
import { survey } from "./survey.js";
import { tracksView } from "./tracks-view.js";

const POLL_MILLISECONDS = 1500;
const REFRESH_DELAY_MILLISECONDS = 120;
const REPEATING_KEYS = /Arrow|Page|^[+=-]$/;
const SURVEY_CHANGED_STATUS = 410;

/** Each has initialize, getCommands, show, refresh and restoreLocation. */
const views = { tracks: tracksView, maxn: maxnView, audit: auditView };
let activeName;
let refreshTimer;

function activateTab(name) {
  activeName = name;
  for (const other of Object.keys(views)) {
    getElement(other).hidden = other !== name;
    getElement(`${other}-tab`).ariaSelected = other === name;
  }
  history.replaceState(null, "", `#${name}`);
}

function showTab(name) {
  getElement("clip").close();
  activateTab(name);
  return views[name].show();
}

/** Resolves to whether all the views are now up to date. */
async function refreshViews(names = Object.keys(views)) {
  const results = await Promise.all(
    names.map((name) => views[name].refresh({ isVisible: name === activeName })),
  );
  return results.every(Boolean);
}

async function undo() {
  const action = undoDecision();
  if (!action) return;
  const { location, isReverted, response } = action;
  if (location.tab !== "tracks") getElement("clip").close();
  if (location.tab === "tracks" && !isReverted && (await response)) await tracksView.refresh();
  activateTab(location.tab);
  views[location.tab].restoreLocation(location);
}

function showHelp() {
  const commands = [...views[activeName].getCommands(), ...globalCommands];
  getElement("help")
    .querySelector("dl")
    .replaceChildren(...createHelpRows(commands));
  getElement("help").showModal();
}

function switchEnhancement() {
  toggleEnhancement();
  reloadClip();
}

const globalCommands = [
  { keys: ["Z", "Ctrl+Z"], label: "Undo", run: undo },
  {
    keys: ["1", "2", "3"],
    label: "Tracks, MaxN or Audit",
    run: (key) => showTab(Object.keys(views)[key - 1]),
  },
  {
    keys: ["E"],
    label: "Correct the images' color and contrast, for viewing only",
    run: switchEnhancement,
  },
  { keys: ["?"], label: "Show these keys", run: showHelp },
];

function handleKey(event) {
  const { target } = event;
  const key = getKeyName(event);
  if (event.defaultPrevented || document.querySelector("#picker[open], #help[open]")) return;
  if (key === "Escape" && target.matches("main :is(input, select)")) return target.blur();
  if (target.matches("select") || (target.matches("input[type=number]") && key !== "Enter")) return;
  // A control that was reached with Tab keeps its own Enter and Space.
  if (target.matches("button, a") && ["Enter", "Space"].includes(key)) return;
  const command = [...views[activeName].getCommands(), ...globalCommands].find(({ keys }) =>
    keys.includes(key),
  );
  if (!command) return;
  event.preventDefault();
  // A held key must not decide about something that nobody has seen.
  if (!event.repeat || REPEATING_KEYS.test(key)) command.run(key);
}

function showBanner(message) {
  Object.assign(getElement("banner"), { textContent: message ?? "", hidden: !message });
}

/** Take over the decisions of other browser tabs, and of edits of the audit's CSV files. */
async function synchronize() {
  try {
    const { revision, resultsError } = await fetchJson("status");
    showBanner(
      resultsError && `Decisions are saved, but the tables are not up to date: ${resultsError}`,
    );
    if (connection.pendingCount) return;
    setSaveStatus("saved", "Saved");
    if (revision !== connection.revision && (await refreshViews())) connection.revision = revision;
  } catch (error) {
    if (error.status === SURVEY_CHANGED_STATUS && !connection.pendingCount) location.reload();
    else if (error.status) showBanner(error.message);
    else {
      setSaveStatus("offline", "No connection");
      showBanner(
        "The server has stopped. Start uw-d2 review again on the same port, and this page will continue.",
      );
    }
  }
}

function addListeners() {
  addEventListener("keydown", handleKey);
  // After a pointer action, keys go to the view again instead of to the control.
  addEventListener("click", ({ target, detail }) => detail && target.closest("button")?.blur());
  addEventListener("change", ({ target }) => target.matches("select") && target.blur());
  for (const dialog of document.querySelectorAll("dialog")) {
    dialog.onclick = ({ target }) => target === dialog && dialog.close();
  }
  for (const name of Object.keys(views)) getElement(`${name}-tab`).onclick = () => showTab(name);
  getElement("undo").onclick = undo;
  getElement("enhance").onclick = switchEnhancement;
  getElement("show-help").onclick = showHelp;
  serverEvents.addEventListener("change", () => {
    clearTimeout(refreshTimer);
    refreshTimer = setTimeout(
      () => refreshViews(["maxn", "audit"]).catch(synchronize),
      REFRESH_DELAY_MILLISECONDS,
    );
  });
  serverEvents.addEventListener("stale", () => {
    connection.revision = "";
    synchronize();
  });
}

const { id, name, revision, ...description } = await fetchJson("survey");
Object.assign(survey, description);
Object.assign(connection, { surveyId: id, revision });
document.title = `Review: ${name}`;
getElement("survey-name").textContent = name;
setSaveStatus("saved", "Saved");
restoreHistory();
for (const view of Object.values(views)) view.initialize();
const requestedName = location.hash.slice(1);
activateTab(
  Object.hasOwn(views, requestedName) ? requestedName : survey.classes.length ? "tracks" : "audit",
);
await tracksView.refresh();
addListeners();
await showTab(activeName);
await refreshViews(["maxn", "audit"].filter((other) => other !== activeName));
for (;;) {
  await new Promise((resolve) => setTimeout(resolve, POLL_MILLISECONDS));
  await synchronize();
}
