// Synchronized zoom and pan of one or more panes. At a scale of 1, one image pixel is one CSS pixel.

const viewport = {
  element: $("viewport"),
  imageSize: [1, 1],
  center: [0, 0],
  scale: null, // null fits the whole image to the pane, at any window size.
  region: null,

  getPaneSize() {
    const pane = this.element.firstElementChild ?? this.element;
    return [pane.clientWidth, pane.clientHeight];
  },
  getFitScale() {
    return Math.min(...this.getPaneSize().map((size, axis) => size / this.imageSize[axis]));
  },
  getScale() {
    return this.scale ?? this.getFitScale();
  },
  reset(imageSize) {
    Object.assign(this, { imageSize, scale: null, region: null });
  },
  // `anchor` is the fixed point of the zoom, as an offset in CSS pixels from the pane's center.
  zoomTo(requestedScale, anchor = [0, 0]) {
    const previousScale = this.getScale();
    this.scale = Math.max(Math.min(requestedScale, Math.max(32, this.getFitScale())), Math.min(1, this.getFitScale()));
    this.center = this.center.map((value, axis) => value + anchor[axis] / previousScale - anchor[axis] / this.scale);
    this.render();
  },
  panBy(delta) {
    this.center = this.center.map((value, axis) => value - delta[axis] / this.getScale());
    this.render();
  },
  zoomToRegion(region) {
    const [width, height] = this.getPaneSize();
    this.region = region;
    this.center = [region.x + region.width / 2, region.y + region.height / 2];
    this.zoomTo(Math.min(Math.max(8, this.getFitScale()), (0.6 * width) / region.width, (0.6 * height) / region.height));
  },
  render() {
    const [paneSize, scale, region] = [this.getPaneSize(), this.getScale(), this.region];
    if (!scale) return;
    this.center = this.center.map((value, axis) => {
      const halfExtent = Math.min(paneSize[axis] / scale, this.imageSize[axis]) / 2;
      return Math.max(halfExtent, Math.min(this.imageSize[axis] - halfExtent, value));
    });
    const [left, top] = this.center.map((value, axis) => Math.round(paneSize[axis] / 2 - value * scale));
    for (const { children: [layerStack, , marker] } of this.element.children) {
      layerStack.style.cssText = `width: ${this.imageSize[0]}px; height: ${this.imageSize[1]}px; transform: translate(${left}px, ${top}px) scale(${scale})`;
      marker.hidden = !region;
      if (region) {
        marker.style.cssText = `left: ${left + region.x * scale}px; top: ${top + region.y * scale}px; width: ${region.width * scale}px; height: ${region.height * scale}px`;
      }
    }
    this.element.classList.toggle("magnified", scale >= 3 && this.scale !== null);
    $("zoom").value = `${Math.round(100 * scale)}%`;
  },
};

{
  const ZOOM_FACTOR = 1.5;
  const activePointers = new Map();
  const getOffsetFromCenter = (event, [x, y]) => {
    const bounds = (event.target.closest(".pane") ?? viewport.element).getBoundingClientRect();
    return [x - bounds.x - bounds.width / 2, y - bounds.y - bounds.height / 2];
  };
  const measureGesture = () => {
    const [first, second = first] = activePointers.values();
    return { midpoint: first.map((value, axis) => (value + second[axis]) / 2), distance: Math.hypot(first[0] - second[0], first[1] - second[1]) };
  };
  const zoomToFit = () => {
    viewport.scale = null;
    viewport.render();
  };
  const createZoomHandler = factor => () => viewport.zoomTo(viewport.getScale() * factor);
  const keyHandlers = {
    ArrowLeft: () => viewport.panBy([80, 0]), ArrowRight: () => viewport.panBy([-80, 0]),
    ArrowUp: () => viewport.panBy([0, 80]), ArrowDown: () => viewport.panBy([0, -80]),
    "+": createZoomHandler(ZOOM_FACTOR), "=": createZoomHandler(ZOOM_FACTOR), "-": createZoomHandler(1 / ZOOM_FACTOR), 0: zoomToFit, 1: () => viewport.zoomTo(1),
  };

  viewport.element.onpointerdown = event => {
    event.target.setPointerCapture(event.pointerId);
    activePointers.set(event.pointerId, [event.clientX, event.clientY]);
  };
  viewport.element.onpointermove = event => {
    if (!activePointers.has(event.pointerId)) return;
    const previous = measureGesture();
    activePointers.set(event.pointerId, [event.clientX, event.clientY]);
    const current = measureGesture();
    viewport.panBy(current.midpoint.map((value, axis) => value - previous.midpoint[axis]));
    if (previous.distance) viewport.zoomTo((viewport.getScale() * current.distance) / previous.distance, getOffsetFromCenter(event, current.midpoint));
  };
  onpointerup = onpointercancel = event => void activePointers.delete(event.pointerId);
  viewport.element.addEventListener("wheel", event => {
    event.preventDefault();
    viewport.zoomTo(viewport.getScale() * ZOOM_FACTOR ** (-event.deltaY / 200), getOffsetFromCenter(event, [event.clientX, event.clientY]));
  }, { passive: false });
  document.addEventListener("keydown", event => {
    if ($("detail-view").hidden || event.ctrlKey || event.metaKey || event.altKey || !Object.hasOwn(keyHandlers, event.key)) return;
    if (event.target.type === "range" && event.key.startsWith("Arrow")) return; // A focused slider keeps its arrow keys.
    event.preventDefault();
    keyHandlers[event.key]();
  });
  for (const [id, key] of [["zoom-in", "+"], ["zoom-out", "-"], ["zoom-fit", 0], ["zoom-actual-size", 1]]) addClickHandler($(id), keyHandlers[key]);
  new ResizeObserver(() => viewport.render()).observe(viewport.element);
}
