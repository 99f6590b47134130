// Corrects the animals of one frame, by pointer or keyboard. Every edit is saved at once.

import {
  createAnimalMarker,
  createBox,
  createCrosshair,
  getArea,
  getCenter,
} from "./animal-markers.js";
import { connection, fetchAfterWrites } from "./api.js";
import { pickClass } from "./class-picker.js";
import { showToast } from "./dom.js";
import { FrameStage } from "./frame-stage.js";
import { saveDecision } from "./history.js";
import { decideTracks, findTrack } from "./track-store.js";

const MIN_DRAG_PIXELS = 6;
const CROSSHAIR_STEP_PIXELS = 24;
const DIRECTIONS = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] };

export class FrameEditor {
  /** The server's frame: {deployment, position, name, size, animals}. Null while it loads. */
  frame = null;
  /** The class of added animals. */
  label;
  /** Whether the animals of other classes than `label` are dimmed. */
  dimsOtherClasses = false;
  #target = null;
  #selectedIndex = null;
  #crosshair = null;
  #drag = null;

  /** `onChange()` follows every change of `frame`. `getLocation()` is passed to `saveDecision`. */
  constructor(viewport, onChange, getLocation) {
    Object.assign(this, { onChange, getLocation });
    this.stage = new FrameStage(viewport, () => this.#renderOverlay());
    const { overlay } = this.stage;
    overlay.onpointerdown = (event) => this.#startDrag(event);
    overlay.onpointermove = (event) => this.#continueDrag(event);
    overlay.onpointerup = (event) => this.#endDrag(event);
    overlay.onpointercancel = () => (this.#drag = null);
    const arrowKeys = Object.keys(DIRECTIONS);
    this.commands = [
      {
        keys: [...arrowKeys, ...arrowKeys.map((key) => `Shift+${key}`)],
        label: "Select an animal, or move the crosshair",
        run: (key) => this.#handleArrowKey(key),
      },
      {
        keys: ["X", "Delete"],
        label: "Remove",
        button: "reject",
        run: () => this.#toggleAnimal(this.#getSelectedIndex()),
      },
      {
        keys: ["Shift+X"],
        label: "Reject track",
        button: "plain",
        run: () => this.#rejectTrack(this.#getSelectedIndex()),
      },
      {
        keys: ["R"],
        label: "Rename",
        button: "plain",
        run: () => this.#renameAnimal(this.#getSelectedIndex()),
      },
      { keys: ["N"], label: "Add", button: "plain", run: () => this.#useCrosshair() },
      {
        keys: ["H"],
        label: "Hide",
        button: "plain",
        run: () => overlay.classList.toggle("unmarked"),
      },
      {
        keys: ["Escape"],
        label: "Clear the selection and the crosshair",
        run: () => this.#selectAnimal(null),
      },
      ...this.stage.commands,
    ];
  }

  get isReady() {
    return Boolean(this.frame) && this.stage.isReady;
  }

  /** Whether Enter should place the crosshair's animal, instead of confirming the frame. */
  get isAdding() {
    return Boolean(this.#crosshair);
  }

  /** Load the frame at `target`, which is {deployment, position}. */
  open({ deployment, position }) {
    this.#target = { deployment, position };
    this.frame = this.#selectedIndex = this.#crosshair = null;
    this.stage.setLoading();
    this.stage.overlay.classList.remove("unmarked");
    this.onChange();
    return this.reload();
  }

  async reload() {
    const [target, { writeCount }] = [this.#target, connection];
    if (!target) return;
    try {
      const frame = await fetchAfterWrites("frame", target);
      if (target !== this.#target) return;
      if (writeCount !== connection.writeCount) return await this.reload();
      this.frame = frame;
      if (!this.stage.isReady) await this.stage.show(frame);
      this.#render();
    } catch (error) {
      this.stage.showError(error.message);
    }
  }

  /** Return a Map from class to the number of its animals that are not removed. */
  countAnimals() {
    const animals = this.frame?.animals.filter(({ isRemoved }) => !isRemoved) ?? [];
    return new Map(
      [...Map.groupBy(animals, ({ label }) => label)].map(([label, group]) => [
        label,
        group.length,
      ]),
    );
  }

  saveEdit(edit, description) {
    return saveDecision("frame", { ...this.#target, ...edit }, description, this.getLocation());
  }

  addAtCrosshair() {
    const point = this.#crosshair;
    this.#crosshair = null;
    this.#addAnimal([...point, ...point]);
  }

  #useCrosshair() {
    if (!this.isReady) return;
    if (this.#crosshair) return this.addAtCrosshair();
    const selected = this.frame.animals[this.#selectedIndex];
    const [height, width] = this.frame.size;
    this.#crosshair = this.stage.clampPoint(
      selected ? getCenter(selected) : [width / 2, height / 2],
    );
    showToast("Move the crosshair with the arrow keys (Shift for small steps), then press Enter.");
    this.#renderOverlay();
  }

  #addAnimal(box) {
    this.#selectedIndex =
      this.frame.animals.push({ label: this.label, box, outline: [], isRemoved: false }) - 1;
    this.saveEdit({ action: "add", label: this.label, box }, `added 1 ${this.label}`);
    this.#render();
  }

  #getSelectedIndex() {
    if (this.#selectedIndex == null) showToast("Select an animal first, with the arrow keys.");
    return this.#selectedIndex;
  }

  #toggleAnimal(index) {
    const animal = this.isReady && this.frame.animals[index];
    if (!animal) return;
    animal.isRemoved = !animal.isRemoved;
    const [action, verb] = animal.isRemoved ? ["remove", "removed"] : ["restore", "restored"];
    this.saveEdit({ action, index, box: animal.box }, `${verb} 1 ${animal.label}`);
    this.#render();
  }

  #renameAnimal(index) {
    const { box } = (this.isReady && this.frame.animals[index]) || {};
    if (!box) return;
    pickClass("Rename this animal", (label) => {
      Object.assign(this.frame.animals[index] ?? {}, { label, isRemoved: false });
      this.saveEdit({ action: "rename", index, box, label }, `renamed 1 animal to ${label}`);
      this.#render();
    });
  }

  #rejectTrack(index) {
    const animal = this.isReady && this.frame.animals[index];
    if (!animal) return;
    const track = findTrack({ deployment: this.frame.deployment, id: animal.track });
    if (track && track.status !== "rejected") {
      animal.isRemoved = true;
      decideTracks("reject", [track], undefined, this.getLocation());
      this.#render();
    } else if (!animal.isRemoved) this.#toggleAnimal(index);
  }

  #selectAnimal(index) {
    [this.#selectedIndex, this.#crosshair] = [index, null];
    if (index != null) this.stage.scrollToPoint(getCenter(this.frame.animals[index]));
    this.#renderOverlay();
  }

  #handleArrowKey(key) {
    if (!this.isReady) return;
    const direction = DIRECTIONS[key.replace("Shift+", "")];
    if (this.#crosshair) {
      const step = (this.stage.unit * CROSSHAIR_STEP_PIXELS) / (key.startsWith("Shift+") ? 6 : 1);
      this.#crosshair = this.stage.clampPoint(
        this.#crosshair.map((value, axis) => value + step * direction[axis]),
      );
      this.stage.scrollToPoint(this.#crosshair);
      return this.#renderOverlay();
    }
    // Left and right go through the animals by x, and up and down by y.
    const { animals } = this.frame;
    const axis = direction[0] ? 0 : 1;
    const order = [...animals.keys()]
      .filter((index) => !this.#isDimmed(animals[index]) || index === this.#selectedIndex)
      .sort(
        (a, b) => direction[axis] * (getCenter(animals[a])[axis] - getCenter(animals[b])[axis]),
      );
    if (order.length)
      this.#selectAnimal(order[(order.indexOf(this.#selectedIndex) + 1) % order.length]);
  }

  #startDrag(event) {
    if (!this.isReady || event.button) return;
    const index = event.target.closest(".animal")?.dataset.index;
    this.#drag = {
      start: this.stage.getFramePoint(event),
      index: index && Number(index),
      box: null,
    };
    this.stage.overlay.setPointerCapture(event.pointerId);
  }

  #continueDrag(event) {
    if (!this.#drag) return;
    const [[x0, y0], [x1, y1]] = [this.#drag.start, this.stage.getFramePoint(event)];
    const isBox =
      Math.min(Math.abs(x1 - x0), Math.abs(y1 - y0)) > MIN_DRAG_PIXELS * this.stage.unit;
    this.#drag.box = isBox
      ? [Math.min(x0, x1), Math.min(y0, y1), Math.max(x0, x1), Math.max(y0, y1)]
      : null;
    this.#renderOverlay();
  }

  #endDrag(event) {
    const drag = this.#drag;
    this.#drag = this.#crosshair = null;
    if (!drag || !this.isReady) return;
    if (drag.box || drag.index == null)
      return this.#addAnimal(drag.box ?? [...drag.start, ...drag.start]);
    this.#selectedIndex = drag.index;
    if (event.shiftKey) this.#rejectTrack(drag.index);
    else this.#toggleAnimal(drag.index);
  }

  #isDimmed(animal) {
    return this.dimsOtherClasses && animal.label !== this.label;
  }

  #render() {
    this.#renderOverlay();
    this.onChange();
  }

  #renderOverlay() {
    if (!this.isReady) return;
    const [{ animals }, { unit, overlay }] = [this.frame, this.stage];
    const counts = new Map();
    const markers = animals.map((animal, index) => {
      if (!animal.isRemoved) counts.set(animal.label, (counts.get(animal.label) ?? 0) + 1);
      const states = {
        removed: animal.isRemoved,
        dimmed: this.#isDimmed(animal),
        selected: index === this.#selectedIndex,
      };
      const stateNames = Object.keys(states).filter((name) => states[name]);
      return createAnimalMarker(animal, index, counts.get(animal.label), stateNames, unit);
    });
    // Small animals come last, so that a large one cannot take their clicks.
    const order = [...animals.keys()].sort((a, b) => getArea(animals[b]) - getArea(animals[a]));
    overlay.replaceChildren(...order.map((index) => markers[index]));
    if (this.#drag?.box) overlay.append(createBox(this.#drag.box, { class: "crosshair" }));
    if (this.#crosshair) overlay.append(createCrosshair(this.#crosshair, unit));
  }
}
