// A scrolling grid that has elements only for the rows in and near the viewport.

import { clamp, createElement } from "./dom.js";

const MIN_CELL_WIDTH = 124;
const CAPTION_HEIGHT = 26;
const GAP = 10;
const PADDING = 16;
const OVERSCAN_ROWS = 1;

export class VirtualGrid {
  columnCount = 1;
  #items = [];
  #cells = new Map();
  #rowHeight = 1;
  #columnWidth = 1;
  #content = createElement("div");

  /** `createCell(item, index)` returns an element, which `updateCell(element, item, index)` fills. */
  constructor(viewport, createCell, updateCell) {
    Object.assign(this, { viewport, createCell, updateCell });
    viewport.append(this.#content);
    viewport.addEventListener("scroll", () => this.render(), { passive: true });
    new ResizeObserver(() => this.render()).observe(viewport);
  }

  setItems(items) {
    this.#items = items;
    this.#cells.clear();
    this.#content.replaceChildren();
    this.viewport.scrollTop = 0;
  }

  /** Return the half-open range of the indices in the rows that are entirely visible. */
  getVisibleRange() {
    const { scrollTop, clientHeight } = this.viewport;
    const firstRow = Math.max(0, Math.ceil((scrollTop - PADDING) / this.#rowHeight));
    const endRow = Math.floor((scrollTop + clientHeight - PADDING + GAP) / this.#rowHeight);
    return this.#convertRowsToIndices(firstRow, Math.max(endRow, firstRow + 1));
  }

  /** Scroll the least distance that shows the item at `index`, or put its row at the top. */
  scrollToIndex(index, { alignTop = false } = {}) {
    this.#layOut();
    const top = Math.floor(index / this.columnCount) * this.#rowHeight;
    const min = top + this.#rowHeight + 2 * PADDING - GAP - this.viewport.clientHeight;
    this.viewport.scrollTop = alignTop ? top : clamp(this.viewport.scrollTop, min, top);
  }

  #layOut() {
    const { clientWidth } = this.viewport;
    if (!clientWidth) return;
    const width = clientWidth - 2 * PADDING + GAP;
    this.columnCount = Math.max(1, Math.floor(width / (MIN_CELL_WIDTH + GAP)));
    this.#columnWidth = Math.floor(width / this.columnCount);
    this.#rowHeight = Math.round(this.#columnWidth + CAPTION_HEIGHT);
    const rowCount = Math.ceil(this.#items.length / this.columnCount);
    this.#content.style.height = `${rowCount * this.#rowHeight + 2 * PADDING - GAP}px`;
    this.#content.style.setProperty("--cell-width", `${this.#columnWidth - GAP}px`);
  }

  render() {
    const { clientHeight, scrollTop } = this.viewport;
    if (!clientHeight) return;
    this.#layOut();
    const [start, end] = this.#convertRowsToIndices(
      Math.floor(scrollTop / this.#rowHeight) - OVERSCAN_ROWS,
      Math.ceil((scrollTop + clientHeight) / this.#rowHeight) + OVERSCAN_ROWS,
    );
    for (const [index, cell] of this.#cells) {
      if (index < start || index >= end) {
        cell.remove();
        this.#cells.delete(index);
      }
    }
    for (let index = start; index < end; index++) {
      if (!this.#cells.has(index)) {
        this.#cells.set(
          index,
          this.#content.appendChild(this.createCell(this.#items[index], index)),
        );
      }
      const cell = this.#cells.get(index);
      cell.style.left = `${PADDING + (index % this.columnCount) * this.#columnWidth}px`;
      cell.style.top = `${PADDING + Math.floor(index / this.columnCount) * this.#rowHeight}px`;
      this.updateCell(cell, this.#items[index], index);
    }
  }

  #convertRowsToIndices(...rows) {
    return rows.map((row) => clamp(row * this.columnCount, 0, this.#items.length));
  }
}
