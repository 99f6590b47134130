// The MaxN tab: for each video and class, the top frames in descending order.

import { connection, fetchAfterWrites } from "./api.js";
import { createButtons } from "./commands.js";
import { createElement, formatCount, getElement, setTabProgress, showToast } from "./dom.js";
import { FrameEditor } from "./frame-editor.js";
import { prefetchFrame } from "./frame-stage.js";
import { createSwatch, formatPosition, survey } from "./survey.js";

const editor = new FrameEditor(getElement("maxn-editor"), renderFrameDetails, () => ({
  tab: "maxn",
  ...current,
}));
editor.dimsOtherClasses = true;
/** One {deployment, label, modelCount, count, pendingCount, position} for each video and class. */
let allSeries = [];
/** The top {position, count, isChecked} of the current series. */
let topFrames = [];
/** The {deployment, label, position} that the editor shows. */
let current = null;

const isCurrent = ({ deployment, label }) =>
  deployment === current?.deployment && label === current.label;

function openFrame({ deployment, label, position }) {
  const isSameSeries = isCurrent({ deployment, label });
  current = { deployment, label, position };
  editor.label = label;
  if (!isSameSeries) topFrames = [];
  editor.open(current);
  renderSeriesList();
  if (!isSameSeries) loadSeries();
  getElement("maxn-list")
    .querySelector("[aria-current=true]")
    ?.scrollIntoView({ block: "nearest" });
}

async function loadSeries() {
  const [requested, { writeCount }] = [current, connection];
  const response = await fetchAfterWrites("maxn", requested ?? {});
  if (writeCount !== connection.writeCount || (requested && !isCurrent(requested))) return false;
  [allSeries, topFrames] = [response.series, response.frames];
  renderSeriesList();
  renderFrameDetails();
  const next = topFrames.find(
    ({ position, isChecked }) => !isChecked && position !== current.position,
  );
  const following = next ? { ...current, ...next } : current && findUnfinishedSeries();
  prefetchFrame(following);
  return true;
}

function findUnfinishedSeries() {
  const index = allSeries.findIndex(isCurrent);
  const rotated = [...allSeries.slice(index + 1), ...allSeries.slice(0, Math.max(index, 0))];
  return rotated.find(({ pendingCount }) => pendingCount);
}

function renderSeriesList() {
  const groups = Map.groupBy(allSeries, ({ deployment }) => deployment);
  getElement("maxn-list").replaceChildren(
    ...[...groups].flatMap(([deployment, group]) => [
      createElement(
        "h3",
        { title: survey.deployments[deployment].name },
        survey.deployments[deployment].name,
      ),
      ...group.map((series) => {
        const verified =
          series.count == null ? "?" : `${series.pendingCount ? "≥ " : ""}${series.count}`;
        return createElement(
          "button",
          { "aria-current": isCurrent(series), onclick: () => openFrame(series) },
          createSwatch(series.label),
          createElement("span", { class: "name" }, series.label),
          createElement(
            "small",
            { class: series.pendingCount ? null : "done" },
            `${series.modelCount} → ${verified}`,
          ),
        );
      }),
    ]),
  );
  const finalCount = allSeries.filter(({ pendingCount }) => !pendingCount).length;
  setTabProgress("maxn", finalCount, allSeries.length, `${finalCount} of ${allSeries.length}`);
  getElement("maxn").classList.toggle("empty", !allSeries.length);
  getElement("maxn-empty").hidden = allSeries.length > 0;
}

function createFigure(caption, value, className) {
  return createElement(
    "div",
    { class: className },
    createElement("b", {}, `${value ?? "–"}`),
    createElement("small", {}, caption),
  );
}

function renderFrameDetails() {
  if (!current) return;
  const series = allSeries.find(isCurrent) ?? {};
  const count = editor.frame && (editor.countAnimals().get(current.label) ?? 0);
  const frameName = editor.frame?.name ?? formatPosition(current.deployment, current.position);
  const subtitle = `${survey.deployments[current.deployment].name} · ${frameName}`;
  getElement("maxn-title").replaceChildren(current.label, createElement("small", {}, subtitle));
  getElement("maxn-figures").replaceChildren(
    createFigure("model's MaxN", series.modelCount),
    createFigure(
      series.pendingCount ? "verified so far" : "verified MaxN",
      series.count,
      series.pendingCount ? null : "done",
    ),
    createFigure("in this frame", count, "current"),
  );
  getElement("maxn-hint").textContent = series.pendingCount
    ? `${formatCount(series.pendingCount, "unchecked frame")} could exceed the verified count. Click a false detection to remove it; click or drag on a missed animal to add it.`
    : "Final: no unchecked frame has more detections than the verified count.";
  const frames = topFrames.map((frame) =>
    frame.position === current.position && count != null ? { ...frame, count } : frame,
  );
  getElement("maxn-frames").replaceChildren(
    ...frames.map(({ position, count, isChecked }) =>
      createElement(
        "button",
        {
          class: isChecked ? "checked" : null,
          "aria-current": position === current.position,
          onclick: () => openFrame({ ...current, position }),
        },
        createElement("b", {}, `${count}`),
        createElement("small", {}, formatPosition(current.deployment, position)),
      ),
    ),
  );
}

async function confirmFrame(key) {
  if (editor.isAdding) return editor.addAtCrosshair();
  if (!editor.isReady) return;
  const [confirmed, counts] = [current, editor.countAnimals()];
  const label = key === "Enter" ? current.label : null;
  const count = counts.get(current.label) ?? 0;
  const response = editor.saveEdit(
    { action: "check", label, counts: [...counts] },
    `confirmed ${count} ${current.label}`,
  );
  editor.stage.setLoading();
  const isSaved = await response;
  if (current !== confirmed) return;
  if (!isSaved || !(await loadSeries())) return openFrame(current);
  const series = allSeries.find(isCurrent);
  if (series?.pendingCount) return openFrame(series);
  const next = findUnfinishedSeries();
  const verifiedCount = series?.count ?? 0;
  showToast(
    `MaxN of ${confirmed.label} is ${verifiedCount}.${next ? "" : " Every MaxN is now final."}`,
  );
  openFrame(next ?? current);
}

function stepSeries(key) {
  const index = allSeries.findIndex(isCurrent) + (key === "]" ? 1 : -1);
  if (allSeries.length) openFrame(allSeries.at(index % allSeries.length));
}

function stepFrame(key) {
  const index =
    topFrames.findIndex(({ position }) => position === current.position) + (key === "." ? 1 : -1);
  if (topFrames[index]) openFrame({ ...current, position: topFrames[index].position });
}

const commands = [
  ...editor.commands,
  { keys: ["Shift+Enter"], label: "Confirm all", button: "plain end", run: confirmFrame },
  { keys: ["Enter"], label: "Confirm", button: "primary", run: confirmFrame },
  { keys: [",", "."], label: "Previous or next frame", run: stepFrame },
  { keys: ["[", "]"], label: "Previous or next class", run: stepSeries },
];

export const maxnView = {
  initialize: () => getElement("maxn-commands").append(...createButtons(commands)),
  getCommands: () => commands,

  async show() {
    await loadSeries();
    const series = allSeries.find(isCurrent) ?? findUnfinishedSeries() ?? allSeries[0];
    if (series) openFrame(series);
  },

  async refresh({ isVisible }) {
    const [isLoaded] = await Promise.all([
      loadSeries(),
      isVisible && editor.isReady && editor.reload(),
    ]);
    return isLoaded;
  },

  restoreLocation: openFrame,
};
