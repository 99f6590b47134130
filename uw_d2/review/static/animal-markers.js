// The SVG markers of a frame's animals. `unit` is frame pixels per screen pixel.

import { createSvgElement } from "./dom.js";
import { getClassColor } from "./survey.js";

const POINT_RADIUS = 11;
const BADGE_RADIUS = 9;

export const isPoint = ({ box }) => box[0] === box[2] && box[1] === box[3];
export const getCenter = ({ box }) => [(box[0] + box[2]) / 2, (box[1] + box[3]) / 2];
export const getArea = ({ box }) => (box[2] - box[0]) * (box[3] - box[1]);

export function createBox([left, top, right, bottom], attributes = {}) {
  return createSvgElement("rect", {
    x: left,
    y: top,
    width: right - left,
    height: bottom - top,
    ...attributes,
  });
}

export function createCrosshair([x, y], unit) {
  const [inner, outer] = [5 * unit, 18 * unit];
  const arms = [
    [1, 0],
    [-1, 0],
    [0, 1],
    [0, -1],
  ].map(([dx, dy]) => `M${x + dx * inner} ${y + dy * inner}L${x + dx * outer} ${y + dy * outer}`);
  return createSvgElement("path", { class: "crosshair", d: arms.join("") });
}

function createShape(animal, unit) {
  const [cx, cy] = getCenter(animal);
  if (isPoint(animal))
    return createSvgElement("circle", { class: "shape", cx, cy, r: POINT_RADIUS * unit });
  if (!animal.outline.length) return createBox(animal.box, { class: "shape" });
  const d = animal.outline.map((polygon) => `M${polygon.join(" ")}Z`).join("");
  return createSvgElement("path", { class: "shape", d });
}

/** `number` is the animal's ordinal in its class. `states` are CSS classes. */
export function createAnimalMarker(animal, index, number, states, unit) {
  const radius = BADGE_RADIUS * unit;
  const x = Math.max(getCenter(animal)[0], radius);
  const y = Math.max(animal.box[1] - radius - (isPoint(animal) ? POINT_RADIUS * unit : 0), radius);
  const source = animal.score == null ? "added" : `${Math.round(100 * animal.score)}%`;
  return createSvgElement(
    "g",
    {
      class: ["animal", ...states].join(" "),
      "data-index": index,
      style: { "--color": getClassColor(animal.label) },
    },
    createSvgElement("title", {}, `${animal.label}, ${source}`),
    createShape(animal, unit),
    createSvgElement("circle", { class: "number", cx: x, cy: y, r: radius }),
    createSvgElement(
      "text",
      { x, y, "font-size": 11 * unit },
      animal.isRemoved ? "×" : `${number}`,
    ),
  );
}
