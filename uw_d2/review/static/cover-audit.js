// The audit of cover: name the class under each random point. The model's class is never shown.

import { createCrosshair } from "./animal-markers.js";
import { fetchJson } from "./api.js";
import { pickClass } from "./class-picker.js";
import { createElement, createSvgElement, getElement } from "./dom.js";
import { FrameStage } from "./frame-stage.js";
import { saveDecision } from "./history.js";
import { createSwatch, getClassColor, survey } from "./survey.js";

const RESERVED_KEYS = "CEVZ";
const MAGNIFIER_SIZE = 180;
const MAGNIFICATION = 2.5;

const keysByLabel = new Map();

/** Give each class its initial if that is free, or else another letter. A key never changes. */
function assignKeys(labels) {
  for (const candidateCount of [1, Infinity]) {
    for (const label of labels.filter((name) => !keysByLabel.get(name))) {
      const letters = `${label.toUpperCase()}ABCDEFGHIJKLMNOPQRSTUVWXYZ`.match(/[A-Z]/g);
      const usedKeys = [...RESERVED_KEYS, ...keysByLabel.values()];
      const isFree = (letter) => !usedKeys.includes(letter);
      keysByLabel.set(label, letters.slice(0, candidateCount).find(isFree));
    }
  }
  return labels.map((label) => ({ label, key: keysByLabel.get(label) }));
}

export class CoverAudit {
  #frame;
  #pointIndex = 0;
  #magnifier = createElement("canvas", {
    class: "magnifier",
    width: 2 * MAGNIFIER_SIZE,
    height: 2 * MAGNIFIER_SIZE,
  });

  /** The parameters are those of `CountAudit`. */
  constructor(viewport, onAnswer, getLocation) {
    Object.assign(this, { viewport, onAnswer, getLocation });
    this.stage = new FrameStage(viewport, () => this.#renderPoints());
    viewport.append(this.#magnifier);
  }

  static isChecked = (frame) => frame.points.every(({ label }) => label != null);

  hint =
    "Name the class exactly under the crosshair. The model's answer is hidden, so that it cannot influence yours.";

  get commands() {
    const classCommands = assignKeys(survey.coverClasses)
      .filter(({ key }) => key)
      .map(({ label, key }) => ({ keys: [key], label, run: () => this.#namePoint(label) }));
    return [
      ...classCommands,
      {
        keys: ["ArrowLeft"],
        label: "Previous point",
        button: "plain",
        run: () => this.#selectPoint(this.#pointIndex - 1),
      },
      {
        keys: ["ArrowRight"],
        label: "Next point",
        button: "plain",
        run: () => this.#selectPoint(this.#pointIndex + 1),
      },
      {
        keys: ["C"],
        label: "Other class",
        button: "plain",
        run: () =>
          pickClass(
            "Class under the point",
            (label) => this.#namePoint(label),
            survey.coverClasses,
          ),
      },
      ...this.stage.commands,
    ];
  }

  async open(frame) {
    this.#frame = frame;
    this.#pointIndex = Math.max(
      0,
      frame.points.findIndex(({ label }) => label == null),
    );
    this.stage.setLoading();
    this.#renderClasses();
    try {
      const details = await fetchJson("frame", {
        deployment: frame.deployment,
        position: frame.position,
      });
      if (frame === this.#frame) await this.stage.show(details);
    } catch (error) {
      this.stage.showError(error.message);
    }
  }

  refresh() {
    this.#selectPoint(this.#pointIndex);
  }

  #selectPoint(index) {
    const { points } = this.#frame;
    if (!points.length) return;
    this.#pointIndex = (index + points.length) % points.length;
    this.#renderPoints();
    this.#renderClasses();
    this.stage.scrollToPoint([points[this.#pointIndex].x, points[this.#pointIndex].y]);
  }

  #namePoint(label) {
    const { id, points } = this.#frame;
    const point = points[this.#pointIndex];
    if (!this.stage.isReady || !point) return;
    const body = { frame: id, point: point.index, label, expected: point.label };
    saveDecision("audit-point", body, `named a point ${label}`, this.getLocation());
    point.label = label;
    const nextIndex = points.findIndex((other) => other.label == null);
    this.#selectPoint(nextIndex < 0 ? this.#pointIndex : nextIndex);
    if (nextIndex < 0) this.onAnswer();
  }

  #renderClasses() {
    if (this.viewport.hidden) return;
    const currentLabel = this.#frame.points[this.#pointIndex]?.label;
    getElement("audit-answers").replaceChildren(
      ...assignKeys(survey.coverClasses).map(({ label, key }) =>
        createElement(
          "button",
          { "aria-current": label === currentLabel, onclick: () => this.#namePoint(label) },
          createSwatch(label, survey.coverClasses),
          createElement("span", { class: "name" }, label),
          key && createElement("kbd", {}, key),
        ),
      ),
    );
  }

  #renderPoints() {
    const point = this.#frame?.points[this.#pointIndex];
    if (!this.stage.isReady || !point) return;
    const { unit, overlay } = this.stage;
    const markers = this.#frame.points.map(({ x, y, label }, index) =>
      createSvgElement("circle", {
        class: `point${index === this.#pointIndex ? " current" : label == null ? "" : " named"}`,
        cx: x,
        cy: y,
        r: (index === this.#pointIndex ? 26 : 6) * unit,
        style: label == null ? {} : { "--color": getClassColor(label, survey.coverClasses) },
        onclick: () => this.#selectPoint(index),
      }),
    );
    overlay.replaceChildren(...markers, createCrosshair([point.x, point.y], unit));
    this.#renderMagnifier(point);
  }

  #renderMagnifier({ x, y }) {
    const { image, size, unit } = this.stage;
    const scale = image.naturalWidth / size[1];
    const cropSize = (MAGNIFIER_SIZE * unit * scale) / MAGNIFICATION;
    const { width } = this.#magnifier;
    const context = this.#magnifier.getContext("2d");
    context.reset();
    context.drawImage(
      image,
      x * scale - cropSize / 2,
      y * scale - cropSize / 2,
      cropSize,
      cropSize,
      0,
      0,
      width,
      width,
    );
    context.arc(width / 2, width / 2, 10, 0, 2 * Math.PI);
    for (const [strokeStyle, lineWidth] of [
      ["#000", 7],
      ["#fff", 3],
    ])
      Object.assign(context, { strokeStyle, lineWidth }).stroke();
    this.#magnifier.classList.toggle("left", x > size[1] / 2);
  }
}
