// The Tracks tab: a grid of thumbnails by class.

import { pickClass } from "./class-picker.js";
import { clipDialog, getThumbnailUrl, showClip, togglePlayback } from "./clip-player.js";
import { createButtons } from "./commands.js";
import {
  clamp,
  createElement,
  formatCount,
  getElement,
  setTabProgress,
  showToast,
  updateProperties,
} from "./dom.js";
import { createSwatch, formatPosition, survey } from "./survey.js";
import { decideTracks, getAnimalKey, getTrackKey, loadTracks, tracks } from "./track-store.js";
import { VirtualGrid } from "./virtual-grid.js";

const THUMBNAIL_DELAY_MILLISECONDS = 15;

const [statusFilter, deploymentFilter, orderSelect] = [
  "status-filter",
  "deployment-filter",
  "track-order",
].map(getElement);
const grid = new VirtualGrid(getElement("grid"), createCard, updateCard);
const selection = new Set();
/** The class that the grid shows, or null for all. Undefined until the first load. */
let activeLabel;
/** Only a change of filter rebuilds this list, so that a decision never moves a card. */
let listedTracks = [];
let listedLabels = [];
let mergedAnimalKeys = new Set();
let cursor = 0;
let selectionStart = 0;

function listTracks(label = activeLabel) {
  activeLabel = label;
  listedTracks = tracks.filter(
    (track) =>
      (label === null || track.label === label) &&
      (!statusFilter.value || track.status === statusFilter.value) &&
      (!deploymentFilter.value || track.deployment === Number(deploymentFilter.value)),
  );
  if (orderSelect.value === "score") listedTracks.sort((a, b) => a.score - b.score);
  selection.clear();
  getElement("grid").hidden = !listedTracks.length;
  getElement("tracks-empty").hidden = listedTracks.length > 0;
  grid.setItems(listedTracks);
  renderClassList();
  moveCursor(listedTracks.findIndex(({ status }) => status === "unchecked"));
}

function loadThumbnail(image, track) {
  if (image.isConnected) image.src = getThumbnailUrl(track);
}

function createCard(track, index) {
  const image = createElement("img", { alt: "", draggable: false, decoding: "async" });
  // Starting a screen of requests takes tens of milliseconds, so it follows the next paint.
  requestAnimationFrame(() =>
    setTimeout(loadThumbnail, THUMBNAIL_DELAY_MILLISECONDS, image, track),
  );
  const details = [
    survey.deployments[track.deployment].name,
    track.id < 0 ? "accepted in an earlier run, and not tracked now" : `individual ${track.id}`,
  ];
  return createElement(
    "figure",
    {
      role: "option",
      id: `track-${index}`,
      title: details.join(", "),
      onclick: (event) => handleCardClick(event, index),
    },
    image,
    createElement("span", { class: "checkbox" }),
    createElement("span", { class: "verdict" }),
    createElement("span", { class: "tag" }),
    createElement(
      "figcaption",
      {},
      createElement("span", { class: "name" }, formatPosition(track.deployment, track.position)),
      createElement("span", {}, track.id < 0 ? "earlier" : `${Math.round(100 * track.score)}%`),
    ),
  );
}

function updateCard(card, track, index) {
  const isMerged = mergedAnimalKeys.has(getAnimalKey(track));
  const tags = [
    track.label !== activeLabel && track.label,
    isMerged && `merged #${Math.abs(track.animalId)}`,
  ];
  updateProperties(card, {
    className: `card ${track.status}${index === cursor ? " cursor" : ""}`,
    ariaSelected: `${selection.has(track)}`,
    ariaLabel: `${track.label}, ${track.status}`,
  });
  updateProperties(card.querySelector(".tag"), { textContent: tags.filter(Boolean).join(" · ") });
}

function handleCardClick(event, index) {
  if (event.shiftKey) return moveCursor(index, { extendSelection: true });
  moveCursor(index);
  const isSelecting =
    event.ctrlKey || event.metaKey || selection.size || event.target.matches(".checkbox");
  if (isSelecting) toggleSelection();
  else showClip(listedTracks[index]);
}

function renderClassList() {
  const counts = new Map(
    [null, ...survey.classes].map((label) => [label, { checked: 0, total: 0 }]),
  );
  mergedAnimalKeys = new Set();
  for (const track of tracks) {
    for (const count of [counts.get(null), counts.get(track.label)]) {
      count.total++;
      count.checked += track.status !== "unchecked";
    }
    if (track.animalId !== track.id) mergedAnimalKeys.add(getAnimalKey(track));
  }
  listedLabels = [...counts.keys()].filter(
    (label) => label === activeLabel || counts.get(label).total,
  );
  getElement("class-list").replaceChildren(
    ...listedLabels.map((label) => {
      const { checked, total } = counts.get(label);
      return createElement(
        "button",
        { "aria-current": label === activeLabel, onclick: () => listTracks(label) },
        label !== null && createSwatch(label),
        createElement("span", { class: "name" }, label ?? "All classes"),
        createElement(
          "small",
          { class: checked === total ? "done" : null },
          `${checked} / ${total}`,
        ),
        createElement("progress", { value: checked, max: total || 1 }),
      );
    }),
  );
  const { checked, total } = counts.get(null);
  setTabProgress(
    "tracks",
    checked,
    total,
    `${checked.toLocaleString("en")} of ${total.toLocaleString("en")}`,
  );
}

function render() {
  grid.render();
  const detail = selection.size
    ? `${selection.size} selected`
    : formatCount(listedTracks.length, "track");
  getElement("tracks-title").replaceChildren(
    activeLabel ?? "All classes",
    createElement("small", {}, detail),
  );
  getElement("grid").setAttribute("aria-activedescendant", `track-${cursor}`);
  if (clipDialog.open) listedTracks.length ? showClip(listedTracks[cursor]) : clipDialog.close();
}

function moveCursor(index, { extendSelection = false, alignTop = false } = {}) {
  cursor = clamp(index, 0, listedTracks.length - 1);
  if (extendSelection) {
    selection.clear();
    const range = listedTracks.slice(
      Math.min(cursor, selectionStart),
      Math.max(cursor, selectionStart) + 1,
    );
    for (const track of range) selection.add(track);
  } else selectionStart = cursor;
  grid.scrollToIndex(cursor, { alignTop });
  render();
}

function handleNavigationKey(key) {
  const [start, end] = grid.getVisibleRange();
  const steps = {
    ArrowLeft: -1,
    ArrowRight: 1,
    ArrowUp: -grid.columnCount,
    ArrowDown: grid.columnCount,
    PageUp: start - end,
    PageDown: end - start,
    Home: -Infinity,
    End: Infinity,
  };
  moveCursor(cursor + steps[key.replace("Shift+", "")], {
    extendSelection: key.startsWith("Shift+"),
  });
}

function toggleSelection() {
  if (listedTracks.length && !selection.delete(listedTracks[cursor]))
    selection.add(listedTracks[cursor]);
  render();
}

function setSelection(selectedTracks) {
  selection.clear();
  for (const track of selectedTracks) selection.add(track);
  render();
}

function getTargets() {
  return selection.size && !clipDialog.open
    ? [...selection]
    : listedTracks.slice(cursor, cursor + 1);
}

function applyAction(action, label, targets = getTargets()) {
  if (!targets.length) return;
  decideTracks(action, targets, label, {
    tab: "tracks",
    label: activeLabel,
    key: getTrackKey(targets[0]),
  });
  selection.clear();
  renderClassList();
  moveCursor(action === "reset" ? cursor : cursor + 1);
}

function renameTargets() {
  const count = getTargets().length;
  if (count)
    pickClass(`Rename ${formatCount(count, "track")}`, (label) => applyAction("rename", label));
}

function mergeSelection() {
  const targets = [...selection];
  if (targets.length < 2)
    return showToast("Select two or more tracks of one animal with Space, then merge.");
  if (targets.some(({ deployment }) => deployment !== targets[0].deployment)) {
    return showToast("Only tracks of one video can be merged.", { isError: true });
  }
  if (targets.every(({ label }) => label === targets[0].label))
    applyAction("merge", targets[0].label);
  else pickClass("Class of the merged animal", (label) => applyAction("merge", label));
}

function acceptVisibleTracks() {
  const [start, end] = grid.getVisibleRange();
  const targets = listedTracks.slice(start, end).filter(({ status }) => status === "unchecked");
  cursor = start;
  applyAction("accept", undefined, targets);
  moveCursor(end, { alignTop: true });
}

function stepClass(key) {
  const index = listedLabels.indexOf(activeLabel) + (key === "]" ? 1 : -1);
  listTracks(listedLabels.at(index % listedLabels.length));
  getElement("class-list")
    .querySelector("[aria-current=true]")
    ?.scrollIntoView({ block: "nearest" });
}

const ARROW_KEYS = ["ArrowLeft", "ArrowRight", "ArrowUp", "ArrowDown"];
const decisionCommands = [
  { keys: ["A"], label: "Accept", button: "accept", run: () => applyAction("accept") },
  { keys: ["X", "Delete"], label: "Reject", button: "reject", run: () => applyAction("reject") },
  { keys: ["R"], label: "Rename", button: "plain", run: renameTargets },
];
const gridCommands = [
  ...decisionCommands,
  { keys: ["M"], label: "Merge", button: "plain", run: mergeSelection },
  { keys: ["U"], label: "Uncheck", button: "plain", run: () => applyAction("reset") },
  {
    keys: ["Enter"],
    label: "View",
    button: "plain",
    run: () => listedTracks.length && showClip(listedTracks[cursor]),
  },
  {
    keys: ["Shift+A"],
    label: "Accept rest of screen",
    button: "primary",
    run: acceptVisibleTracks,
  },
  {
    keys: [...ARROW_KEYS, "PageUp", "PageDown", "Home", "End"],
    label: "Move",
    run: handleNavigationKey,
  },
  { keys: ["Space"], label: "Select or deselect", run: toggleSelection },
  {
    keys: ARROW_KEYS.map((key) => `Shift+${key}`),
    label: "Select a range",
    run: handleNavigationKey,
  },
  { keys: ["Ctrl+A"], label: "Select all listed tracks", run: () => setSelection(listedTracks) },
  { keys: ["Escape"], label: "Clear the selection", run: () => setSelection([]) },
  { keys: ["[", "]"], label: "Previous or next class", run: stepClass },
];
const clipCommands = [
  ...decisionCommands,
  { keys: ["ArrowLeft"], label: "Previous", button: "plain", run: handleNavigationKey },
  { keys: ["ArrowRight"], label: "Next", button: "plain", run: handleNavigationKey },
  { keys: ["Space"], label: "Pause or play", run: togglePlayback },
  { keys: ["Escape", "Enter"], label: "Close", button: "primary", run: () => clipDialog.close() },
];

export const tracksView = {
  initialize() {
    deploymentFilter.append(
      ...survey.deployments.map(({ name }, index) => new Option(name, index)),
    );
    deploymentFilter.hidden = survey.deployments.length < 2;
    for (const select of [statusFilter, deploymentFilter, orderSelect])
      select.onchange = () => listTracks();
    getElement("track-commands").append(...createButtons(gridCommands));
    getElement("clip-commands").append(...createButtons(clipCommands));
  },

  getCommands: () => (clipDialog.open ? clipCommands : gridCommands),

  show() {
    if (activeLabel === undefined) return;
    renderClassList();
    moveCursor(cursor);
  },

  async refresh() {
    if (!(await loadTracks())) return false;
    renderClassList();
    if (activeLabel !== undefined) render();
    else
      listTracks(survey.classes.find((name) => tracks.some(({ label }) => label === name)) ?? null);
    return true;
  },

  restoreLocation({ label, key }) {
    const findIndex = () => listedTracks.findIndex((track) => getTrackKey(track) === key);
    if (findIndex() < 0) listTracks(label);
    renderClassList();
    moveCursor(findIndex());
  },
};
