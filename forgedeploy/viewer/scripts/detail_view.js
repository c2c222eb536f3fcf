// The detail view of one record: its image layers, regions and metadata.

const DISPLAY_MODE_LABELS = { original: "Original", heatmap: "Heat map", mask: "Mask", groundTruth: "True mask", all: "Side by side" };
const MAX_CANVAS_SIZE = 1400;

const detailView = {
  record: null,
  images: {},
  selectedMode: null, // While null, a record that is not flagged opens without an overlay.
  customThreshold: null, // The slider's value, or null while it is at the model's threshold.

  getDisplayMode() {
    const requestedMode = this.selectedMode ?? (this.record.forged === false ? "original" : "heatmap");
    return requestedMode === "all" || this.listLayers().includes(requestedMode) ? requestedMode : (this.listLayers()[0] ?? "original");
  },
  listLayers() {
    const { original, probabilityMap, heatmap, mask, groundTruth } = this.images;
    return Object.entries({ original, heatmap: probabilityMap ?? heatmap, mask: probabilityMap ?? mask, groundTruth }).filter(([, image]) => image).map(([name]) => name);
  },
  getMaskThreshold() {
    return this.customThreshold ?? data.maskThreshold;
  },
  // Only the mask at the model's threshold is exact. Other masks are computed from probabilities quantized to 256 levels.
  getExactMask() {
    return this.customThreshold === null ? this.images.mask : null;
  },

  async openRecord(record) {
    Object.assign(this, { record, images: {}, customThreshold: null });
    $("threshold").value = data.maskThreshold;
    viewport.reset([record.width, record.height]);
    this.renderMetadata();
    this.render();
    $("notice").replaceChildren("Loading…");
    try {
      const urls = await (uploader ? uploader.fetchImageUrls(record) : resolveImageUrls(record));
      const [original, probabilityMap, heatmap, mask, groundTruth] = await Promise.all(
        [[urls.original, urls.preview], [urls.probabilityMap], [!urls.probabilityMap && urls.heatmap], [urls.mask], [urls.groundTruth]].map(candidateUrls => loadFirstImage(...candidateUrls)),
      );
      if (this.record !== record) return;
      this.images = { original, probabilityMap, heatmap, mask, groundTruth };
      const reason = record.linkedFiles?.original ? " The full-size file is not beside this page, or has been replaced." : "";
      $("notice").replaceChildren(
        !original ? `This page holds no copy of the photo.${reason}`
        : original.naturalWidth < record.width ? `This is a reduced copy.${reason}`
        : "",
      );
      this.render();
    } catch (error) {
      if (this.record !== record) return;
      $("notice").replaceChildren(`${error.message} `);
      addClickHandler(appendElement($("notice"), "button", { textContent: "Retry" }), () => this.openRecord(record));
    }
  },

  renderMetadata() {
    const { record } = this;
    const regions = record.regions ?? [];
    $("name").textContent = getTitle(record);
    $("directory").textContent = record.directory ?? "";
    for (const id of ["verdict", "regions", "details"]) $(id).replaceChildren();
    appendVerdict($("verdict"), record);
    $("regions-note").textContent =
      !record.regions ? "They were not recorded."
      : !regions.length ? "No pixel is marked."
      : record.forged === false ? "Many authentic photos have a few marked pixels."
      : "";
    for (const [x, y, width, height] of regions) {
      addClickHandler(appendElement(appendElement($("regions"), "li"), "button", { textContent: `${width} × ${height} at ${x}, ${y}` }), () => {
        viewport.zoomToRegion({ x, y, width, height });
        viewport.element.scrollIntoView({ block: "nearest" });
      });
    }
    const fields = [["Size", `${record.width} × ${record.height}`], ["SHA-256", record.sha256], ...Object.entries(record.columns ?? {})];
    for (const [term, value] of fields.filter(([, value]) => value)) {
      appendElement($("details"), "dt", { textContent: term });
      appendElement($("details"), "dd", { textContent: value });
    }
  },

  // Returns a canvas of the probability map, where `getColor` maps each level (0 to 255) to [red, green, blue].
  colorizeLevels(getColor) {
    const scale = Math.min(1, MAX_CANVAS_SIZE / Math.max(this.record.width, this.record.height));
    const [width, height] = [this.record.width, this.record.height].map(size => Math.ceil(size * scale));
    const levels = (this.images.decodedLevels ??= readGrayLevels(this.images.probabilityMap, width, height));
    const colorTable = new Uint32Array(Uint8Array.from(Array.from({ length: 256 }, (_, level) => [...getColor(level), 255]).flat()).buffer);
    const image = new ImageData(width, height);
    const pixels = new Uint32Array(image.data.buffer);
    for (let i = 0; i < pixels.length; i++) pixels[i] = colorTable[levels[i]];
    const canvas = Object.assign(document.createElement("canvas"), { width, height });
    canvas.getContext("2d").putImageData(image, 0, 0);
    return canvas;
  },

  createPane(layer) {
    const { original, probabilityMap, heatmap, groundTruth } = this.images;
    const threshold = this.getMaskThreshold();
    const overlay = {
      heatmap: () => (probabilityMap ? this.colorizeLevels(level => data.palette[level]) : heatmap.cloneNode()),
      mask: () => (this.getExactMask() ? this.getExactMask().cloneNode() : this.colorizeLevels(level => Array(3).fill(255 * exceedsThreshold(level, threshold)))),
      groundTruth: () => groundTruth.cloneNode(),
    }[layer]?.();
    const pane = Object.assign(document.createElement("div"), { className: "pane" });
    const layerStack = appendElement(pane, "div", { className: "layer-stack", role: "img", ariaLabel: DISPLAY_MODE_LABELS[layer] });
    if (original) layerStack.append(original.cloneNode());
    if (overlay) layerStack.append(Object.assign(overlay, { className: original ? "overlay" : "" }));
    appendElement(pane, "span", { textContent: DISPLAY_MODE_LABELS[layer] });
    appendElement(pane, "div", { className: "marker", hidden: true });
    return pane;
  },

  render() {
    const [mode, layers] = [this.getDisplayMode(), this.listLayers()];
    for (const button of $("display-modes").children) {
      button.ariaPressed = button.value === mode;
      button.hidden = button.value === "groundTruth" && !this.record.label;
      setEnabled(button, button.value === "all" ? layers.length > 1 : layers.includes(button.value));
    }
    viewport.element.replaceChildren(...(mode === "all" ? layers : [mode]).map(layer => this.createPane(layer)));
    viewport.render();
    $("threshold-value").textContent = this.getMaskThreshold().toFixed(2);
    $("threshold").disabled = !this.images.probabilityMap;
    setEnabled($("download-mask"), layers.includes("mask"));
  },

  renderPrintLayout() {
    $("print-layout").replaceChildren(...this.listLayers().map(layer => this.createPane(layer)));
    for (const pane of $("print-layout").children) pane.style.cssText = `--aspect-ratio: ${this.record.width / this.record.height}`;
  },

  async downloadMask() {
    const { record, images } = this;
    // Only a mask that is identical to the file of `locate` has that file's name.
    const variant = this.getExactMask() ? "" : `.threshold-${this.getMaskThreshold().toFixed(2)}`;
    const filename = `${record.name}${record.page ? `.page${record.page}` : ""}${variant}.mask.png`;
    downloadFile(this.getExactMask()?.src ?? (await encodeMaskPng(images.probabilityMap, record.width, record.height, this.getMaskThreshold())), filename);
  },
};

for (const [value, textContent] of Object.entries(DISPLAY_MODE_LABELS)) {
  addClickHandler(appendElement($("display-modes"), "button", { value, textContent }), () => {
    detailView.selectedMode = value;
    detailView.render();
  });
}
$("threshold").oninput = () => {
  const threshold = $("threshold").valueAsNumber;
  detailView.customThreshold = threshold === data.maskThreshold ? null : threshold;
  if (detailView.getDisplayMode() !== "all") detailView.selectedMode = "mask";
  detailView.render();
};
$("opacity").oninput = () => $("detail-layout").style.setProperty("--opacity", $("opacity").value);
$("colorbar").style.background = `linear-gradient(to right, ${data.palette.filter((_, level) => level % 15 === 0).map(color => `rgb(${color})`)})`;
addClickHandler($("download-mask"), () => detailView.downloadMask());
