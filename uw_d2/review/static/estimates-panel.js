// The audit's estimates: each interval, how it has narrowed, and the frames that it still needs.

import { createElement, createSvgElement, formatCount, getElement } from "./dom.js";
import { createSwatch, getClassColor, survey } from "./survey.js";

const CHART_WIDTH = 100;
const CHART_HEIGHT = 40;
/** A count's precision is relative to its estimate, and that of cover is in percentage points. */
const PRECISIONS = {
  counts: { values: [5, 10, 20, 30, 50], selected: 20, unit: "% of the mean" },
  cover: { values: [1, 2, 3, 5, 10], selected: 5, unit: " points of cover" },
};

const formatNumber = (value) => value.toLocaleString("en", { maximumSignificantDigits: 3 });

export function initializePanel(sites, onChange) {
  const siteFilter = getElement("site-filter");
  siteFilter.append(new Option("Whole survey", ""), ...sites.map((site) => new Option(site, site)));
  siteFilter.hidden = !sites.length;
  siteFilter.onchange = onChange;
}

export function setPanelMode(mode, onChange) {
  const [precision, select] = [PRECISIONS[mode], getElement("precision")];
  select.replaceChildren(
    ...precision.values.map((value) => new Option(`±${value}${precision.unit}`, value)),
  );
  select.value = precision.selected;
  select.onchange = () => {
    precision.selected = Number(select.value);
    onChange();
  };
}

export function getPanelOptions(mode) {
  return { mode, site: getElement("site-filter").value, precision: PRECISIONS[mode].selected };
}

/** Plot the interval against the number of checked frames, with the model's value dashed. */
function createChart({ history, predicted }, color) {
  const max = 1.05 * Math.max(predicted, ...history.map(([, , , high]) => high)) || 1;
  const [firstCount, lastCount] = [history[0][0], history.at(-1)[0]];
  const getY = (value) => CHART_HEIGHT * (1 - value / max);
  const getPoints = (column) =>
    history.flatMap((row) => {
      const xs =
        lastCount > firstCount
          ? [(CHART_WIDTH * (row[0] - firstCount)) / (lastCount - firstCount)]
          : [0, CHART_WIDTH];
      return xs.map((x) => `${x},${getY(row[column])}`);
    });
  return createSvgElement(
    "svg",
    {
      viewBox: `0 0 ${CHART_WIDTH} ${CHART_HEIGHT}`,
      preserveAspectRatio: "none",
      role: "img",
      style: { "--color": color },
    },
    createSvgElement(
      "title",
      {},
      `The interval from ${firstCount} to ${lastCount} checked frames. The dashed line is the model's value.`,
    ),
    createSvgElement("polygon", { points: [...getPoints(2), ...getPoints(3).reverse()].join(" ") }),
    createSvgElement("polyline", { points: getPoints(1).join(" ") }),
    createSvgElement("line", { x2: CHART_WIDTH, y1: getY(predicted), y2: getY(predicted) }),
  );
}

function describeRemainingFrames({ low, remainingCount, needsAllFrames }) {
  if (low == null) return "No interval yet";
  if (remainingCount == null) return "None found yet";
  if (needsAllFrames) return "Needs every frame";
  return remainingCount
    ? `About ${formatCount(remainingCount, "more frame")}`
    : "Precision reached";
}

export function renderEstimates(estimates, mode) {
  const [classes, unit] = mode === "cover" ? [survey.coverClasses, "%"] : [survey.classes, ""];
  const format = (value) =>
    value == null ? "–" : formatNumber(Number(value.toFixed(mode === "cover" ? 1 : 3))) + unit;
  getElement("estimates").replaceChildren(
    ...estimates.map((row) =>
      createElement(
        "article",
        {},
        createElement(
          "div",
          {},
          createSwatch(row.label, classes),
          createElement("span", { class: "name" }, row.label),
          createElement("b", {}, format(row.estimate)),
          row.low != null &&
            createElement(
              "span",
              { class: "interval" },
              `${format(row.low)} to ${format(row.high)}`,
            ),
        ),
        row.history.length > 0 && createChart(row, getClassColor(row.label, classes)),
        createElement(
          "div",
          {},
          createElement("small", { class: "name" }, `Model ${format(row.predicted)}`),
          createElement(
            "small",
            { class: row.remainingCount === 0 ? "done" : null },
            describeRemainingFrames(row),
          ),
        ),
      ),
    ),
  );
}
