// File selection, the upload queue and HTTP requests. Active only on the server's page.

const MAX_CONCURRENT_UPLOADS = 4;
const SLOW_RESPONSE_SECONDS = 10;
const REQUEST_TIMEOUT_SECONDS = 150; // Above the server's UPLOAD_TIMEOUT_SECONDS, which is 120.
const THUMBNAIL_SIZE = 192;

class RejectedFileError extends Error {} // Status 400 or 413, which a retry cannot fix.
class AuthenticationError extends Error {}

const uploader = data.uploadSettings && {
  queue: [],
  inFlightCount: 0,

  // Posts `file` to `path` and returns the JSON response. Retries on status 429; any other failure throws an error whose
  // message is for the end user. `onStatus` receives progress messages.
  async postFile(file, path, query, signal, onStatus = () => {}) {
    for (;;) {
      const apiKey = $("api-key")?.value.trim() ?? "";
      if (data.uploadSettings.requiresApiKey && !apiKey) throw new AuthenticationError("Enter the API key to continue.");
      const body = new FormData();
      body.append("image", file, "photo");
      const headers = apiKey ? { Authorization: `Bearer ${String.fromCharCode(...new TextEncoder().encode(apiKey))}` } : {};
      const timeoutController = new AbortController();
      const timers = [
        setTimeout(() => onStatus("The server has not answered yet…"), 1000 * SLOW_RESPONSE_SECONDS),
        setTimeout(() => timeoutController.abort(), 1000 * REQUEST_TIMEOUT_SECONDS),
      ];
      let response, payload;
      try {
        response = await fetch(`${path}?${new URLSearchParams(query)}`, { method: "POST", body, headers, signal: AbortSignal.any([signal, timeoutController.signal]) });
        payload = await response.json().catch(() => null);
      } catch {
        if (signal.aborted) throw new Error("Cancelled.");
        if (timeoutController.signal.aborted) throw new Error("The server did not answer in time.");
        const isReadable = await file.slice(0, 1).arrayBuffer().then(() => true, () => false);
        throw new Error(isReadable ? "The server cannot be reached. Check that it is running." : "The file has been moved or changed. Add it again.");
      } finally {
        timers.forEach(clearTimeout);
      }
      if (response.ok && payload) return payload;
      if (response.status === 401) {
        if (apiKey !== ($("api-key")?.value.trim() ?? "")) continue;
        throw new AuthenticationError($("api-key") ? "The API key is wrong. Correct it to continue." : "The server now needs a key. Reload the page.");
      }
      if (response.status !== 429) {
        const detail = typeof payload?.detail === "string" ? payload.detail : null;
        throw new (detail && [400, 413].includes(response.status) ? RejectedFileError : Error)(detail ?? `The server, or a proxy before it, gave no result (status ${response.status}).`);
      }
      onStatus("The server is busy. Trying again…");
      await new Promise(resolve => {
        setTimeout(resolve, 1000 * Math.min(30, Number(response.headers.get("Retry-After")) || 1));
        signal.addEventListener("abort", resolve, { once: true });
      });
    }
  },

  updateRecord(record, fields) {
    Object.assign(record, { pendingStatus: undefined, error: undefined, retryable: false, needsApiKey: false, element: null }, fields);
    scheduleRender();
  },

  addFile(file, path, isInDirectory) {
    const parts = path.split("/").filter(Boolean);
    const record = { id: records.length, file, name: parts.pop(), directory: parts.join("/") || undefined };
    const hasImageSuffix = data.uploadSettings.imageSuffixes.some(suffix => record.name.toLowerCase().endsWith(suffix));
    records.push(record);
    if (isInDirectory && (!hasImageSuffix || /(^|\/)[.@]/.test(getPath(record)))) this.updateRecord(record, { skipped: true, error: "It is hidden, or is not named as a photo, so it was not examined." });
    else if (file.size > data.uploadSettings.maxUploadMegabytes * 2 ** 20) this.updateRecord(record, { error: `It is over the server's limit of ${data.uploadSettings.maxUploadMegabytes} MB.` });
    else this.enqueueUpload(record);
  },

  async addFileSystemEntry(entry) {
    try {
      if (entry.isFile) return this.addFile(await new Promise((...callbacks) => entry.file(...callbacks)), entry.fullPath, entry.fullPath.lastIndexOf("/") > 0);
      const reader = entry.createReader();
      for (let batch; (batch = await new Promise((...callbacks) => reader.readEntries(...callbacks))).length; ) { // Each call returns at most 100 entries.
        for (const childEntry of batch) await this.addFileSystemEntry(childEntry);
      }
    } catch {
      records.push({ id: records.length, name: entry.fullPath.slice(1), error: "The browser cannot read it. Check its permissions." });
      scheduleRender();
    }
  },

  enqueueUpload(record) {
    this.updateRecord(record, { pendingStatus: "Waiting…", abortController: new AbortController() });
    this.queue.push([record, record.abortController.signal]);
    this.processQueue();
  },

  cancelUpload(record) {
    record.abortController.abort();
    this.updateRecord(record, { error: "Cancelled.", retryable: true });
  },

  processQueue() {
    while (this.inFlightCount < MAX_CONCURRENT_UPLOADS && this.queue.length) {
      const [record, signal] = this.queue.shift();
      if (signal.aborted) continue;
      this.inFlightCount++;
      this.uploadRecord(record, signal).finally(() => {
        this.inFlightCount--;
        this.processQueue();
      });
    }
  },

  async uploadRecord(record, signal) {
    const setStatus = pendingStatus => signal.aborted || pendingStatus === record.pendingStatus || this.updateRecord(record, { pendingStatus });
    setStatus("Examining…");
    try {
      const { results } = await this.postFile(record.file, "v1/locate-many", { preview: true, preview_side: THUMBNAIL_SIZE }, signal, setStatus);
      if (signal.aborted) return;
      if (results.some(({ result }) => result && result.model !== data.modelIdentity)) throw new Error("The server now runs another model. Reload the page.");
      results.forEach(({ page, result, error }, index) => {
        const pageRecord = index ? { id: records.length, file: record.file, name: record.name, directory: record.directory } : record;
        if (index) records.push(pageRecord);
        if (!result) return this.updateRecord(pageRecord, { page, error });
        const { score, forged, width, height, sha256 } = result;
        const regions = result.regions.map(region => [region.x, region.y, region.width, region.height]);
        this.updateRecord(pageRecord, { page, score, forged, width, height, sha256, regions, imageUrls: { preview: `data:image/jpeg;base64,${result.preview}` } });
        loadThumbnail(pageRecord);
      });
    } catch (error) {
      if (!signal.aborted) this.updateRecord(record, { error: error.message, retryable: !(error instanceof RejectedFileError), needsApiKey: error instanceof AuthenticationError });
    }
  },

  // Full-resolution images are requested only when `record` is opened, so that a long list uses little memory.
  // The original is the server's decoding too: a browser ignores some orientation metadata, which would misalign the overlays.
  async fetchImageUrls(record) {
    this.detailController?.abort();
    const { signal } = (this.detailController = new AbortController());
    const query = { mask: true, heatmap: true, preview: true, preview_side: Math.max(16, record.width, record.height), ...(record.page && { page: record.page }) };
    const payload = await this.postFile(record.file, "v1/locate", query, signal, message => $("notice").replaceChildren(message));
    const toPngUrl = content => `data:image/png;base64,${content}`;
    return { original: `data:image/jpeg;base64,${payload.preview}`, probabilityMap: toPngUrl(payload.heatmap), mask: toPngUrl(payload.mask) };
  },

  listActions(record) {
    return record.pendingStatus ? [["Cancel", () => this.cancelUpload(record)]] : record.retryable ? [["Retry", () => this.enqueueUpload(record)]] : [];
  },

  render() {
    const [scoredCount, flaggedCount] = [isScored, record => record.forged].map(predicate => records.filter(predicate).length);
    $("warning").hidden = !(flaggedCount >= data.uploadSettings.warningThresholds.find(([size]) => size >= scoredCount)?.[1]);
    $("warning").textContent = "Far more of these photos are flagged than false alarms should come to. Unless that many are forged, they differ from the photos that set the threshold. Set it on authentic photos of your own with `forgedeploy calibrate`.";
    $("bulk-actions").hidden = !records.length;
    setEnabled($("retry-all"), records.some(record => record.retryable));
    setEnabled($("cancel-all"), records.some(record => record.pendingStatus));
    // Failed records are sorted last, so their errors are repeated above the list.
    const recordsByError = Map.groupBy(records.filter(record => record.retryable), record => record.error);
    const summary = Array.from(recordsByError, ([error, { length }]) => `${formatCount(length, "photo")} not examined: ${error}`).join("\n");
    if ($("upload-errors").textContent !== summary) $("upload-errors").textContent = summary;
  },
};

if (uploader) {
  const createBulkHandler = (predicate, methodName) => () => records.filter(predicate).forEach(record => uploader[methodName](record));
  for (const [input, button] of [[$("files"), $("choose-files")], [$("directories"), $("choose-directory")]]) {
    addClickHandler(button, () => input.click());
    input.onchange = () => {
      for (const file of input.files) uploader.addFile(file, file.webkitRelativePath || file.name, Boolean(file.webkitRelativePath));
      input.value = "";
    };
  }
  // The records exist only in this page's memory, so the browser must ask before it discards them.
  onbeforeunload = event => {
    if (records.length) event.preventDefault();
  };
  document.ondragover = event => event.preventDefault();
  document.ondrop = event => {
    event.preventDefault();
    for (const item of event.dataTransfer.items) {
      const [entry, file] = [item.webkitGetAsEntry(), item.getAsFile()];
      if (entry?.isDirectory) uploader.addFileSystemEntry(entry);
      else if (file) uploader.addFile(file, file.name, false);
    }
  };
  addClickHandler($("retry-all"), createBulkHandler(record => record.retryable, "enqueueUpload"));
  addClickHandler($("cancel-all"), createBulkHandler(record => record.pendingStatus, "cancelUpload"));
  let debounceTimer;
  $("api-key")?.addEventListener("input", () => {
    clearTimeout(debounceTimer);
    debounceTimer = setTimeout(createBulkHandler(record => record.needsApiKey, "enqueueUpload"), 500);
  });
}
