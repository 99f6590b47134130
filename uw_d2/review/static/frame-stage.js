// A frame's image, fitted to its container and zoomable, under an SVG overlay in frame pixels.

import { addImageOptions, buildUrl } from "./api.js";
import { clamp, createElement, createSvgElement } from "./dom.js";

const MAX_ZOOM = 16;
const ZOOM_STEP = 1.5;
const WHEEL_ZOOM_PER_PIXEL = 0.004;

const getImageUrl = ({ deployment, position }) =>
  buildUrl("frame-image", addImageOptions({ deployment, position }));

async function fetchErrorMessage(url) {
  const response = await fetch(url).catch(() => null);
  return response && !response.ok ? response.text() : "The browser could not load this frame.";
}

export function prefetchFrame(frame) {
  if (frame) new Image().src = getImageUrl(frame);
}

export class FrameStage {
  overlay = createSvgElement("svg");
  /** Frame pixels per screen pixel, for markers of a constant size. */
  unit = 1;
  /** Whether the image is on screen. Nothing can be confirmed before it is. */
  isReady = false;
  size = [1, 1];
  #image = createElement("img", { alt: "", draggable: false });
  #message = createElement("p", { class: "note" });
  #content = createElement("div", { class: "stage" }, this.#image, this.overlay);
  #zoom = 1;
  #loadCount = 0;

  constructor(viewport, onRedraw) {
    Object.assign(this, { viewport, onRedraw });
    viewport.append(this.#content, this.#message);
    new ResizeObserver(() => this.#layOut()).observe(viewport, { box: "border-box" });
    viewport.addEventListener(
      "wheel",
      (event) => {
        if (!event.ctrlKey && this.#zoom > 1) return;
        event.preventDefault();
        this.zoomBy(Math.exp(-WHEEL_ZOOM_PER_PIXEL * event.deltaY), event);
      },
      { passive: false },
    );
  }

  commands = [
    { keys: ["+", "="], label: "Zoom in", button: "compact", run: () => this.zoomBy(ZOOM_STEP) },
    { keys: ["-"], label: "Zoom out", button: "compact", run: () => this.zoomBy(1 / ZOOM_STEP) },
  ];

  /** Dim the stage until the next `show` completes, and cancel any earlier one. */
  setLoading() {
    this.#loadCount++;
    this.isReady = false;
    this.viewport.ariaBusy = true;
    this.#message.textContent = "";
  }

  /** Display `frame`, which has deployment, position and size. Resolves when it is ready. */
  async show(frame) {
    const [url, loadCount] = [getImageUrl(frame), this.#loadCount];
    const image = createElement("img", { src: url, alt: "", draggable: false });
    const error = await image.decode().catch(() => fetchErrorMessage(url));
    if (loadCount !== this.#loadCount) return;
    if (error) return this.showError(error);
    this.#zoom = 1;
    this.#image.replaceWith(image);
    this.#image = image;
    image.onload = () => this.onRedraw();
    [this.size, this.isReady, this.viewport.ariaBusy] = [frame.size, true, false];
    this.overlay.setAttribute("viewBox", `0 0 ${frame.size[1]} ${frame.size[0]}`);
    this.#layOut();
  }

  showError(message) {
    this.#message.textContent = message;
  }

  get image() {
    return this.#image;
  }

  /** Convert a pointer event to [x, y] in frame pixels, inside the frame. */
  getFramePoint({ clientX, clientY }) {
    const { left, top } = this.#content.getBoundingClientRect();
    return this.clampPoint([(clientX - left) * this.unit, (clientY - top) * this.unit]);
  }

  clampPoint(point) {
    return point.map((value, axis) => Math.round(10 * clamp(value, 0, this.size[1 - axis])) / 10);
  }

  /** Zoom by `factor` around a pointer event, or by default around the viewport's center. */
  zoomBy(factor, pointer) {
    const { left, top, width, height } = this.viewport.getBoundingClientRect();
    const { clientX, clientY } = pointer ?? {
      clientX: left + width / 2,
      clientY: top + height / 2,
    };
    const [x, y] = this.getFramePoint({ clientX, clientY });
    this.#zoom = clamp(this.#zoom * factor, 1, MAX_ZOOM);
    this.#layOut();
    this.viewport.scrollTo(x / this.unit - (clientX - left), y / this.unit - (clientY - top));
  }

  scrollToPoint([x, y]) {
    const { clientWidth, clientHeight } = this.viewport;
    this.viewport.scrollTo(x / this.unit - clientWidth / 2, y / this.unit - clientHeight / 2);
  }

  #layOut() {
    const { offsetWidth, offsetHeight } = this.viewport;
    if (!offsetWidth) return;
    const [height, width] = this.size;
    this.unit = Math.max(width / offsetWidth, height / offsetHeight) / this.#zoom;
    this.#content.style.width = `${Math.floor(width / this.unit)}px`;
    this.#content.style.height = `${Math.floor(height / this.unit)}px`;
    this.onRedraw();
  }
}
