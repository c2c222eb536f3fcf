// The paginated list of records. Only the current page is in the DOM, except during printing.

const PAGE_SIZE = 50;
// Each filter is [label, predicate, optional singular label]. The keys are the values of `filter` in the URL fragment.
const FILTERS = {
  all: ["All", () => true],
  flagged: ["Flagged", record => record.forged === true],
  notFlagged: ["Not flagged", record => record.forged === false],
  noVerdict: ["No verdict", record => isScored(record) && typeof record.forged !== "boolean"],
  falsePositives: ["False alarms", record => record.errorType === "False alarm", "false alarm"],
  falseNegatives: ["Misses", record => record.errorType === "Missed", "miss"],
  unreadable: ["Unreadable", record => record.error && !record.skipped && !record.retryable],
  retryable: ["Not examined", record => record.retryable],
  pending: ["Still waiting", record => record.pendingStatus],
  skipped: ["Other files", record => record.skipped, "other file"],
};

// Thumbnails are loaded before their rows exist, because printing does not wait for images to load.
function loadThumbnail(record) {
  const src = record.imageUrls?.preview;
  if (src) record.thumbnail = Object.assign(new Image(), { className: "thumbnail", alt: "", src });
}
records.forEach(loadThumbnail);

const listView = {
  filteredRecords: [],
  isPrinting: false,

  applyFilter({ filter, search }) {
    const searchTerms = search.normalize().toLowerCase().split(/\s+/).filter(Boolean);
    const getSearchText = record => [getPath(record), record.sha256, ...Object.values(record.columns ?? {})].join(" ").normalize().toLowerCase();
    const matchesSearch = text => searchTerms.every(term => text.includes(term));
    const getSortKey = record => record.score ?? (record.skipped ? -3 : record.pendingStatus ? -2 : -1);
    this.filteredRecords = records
      .filter(record => FILTERS[filter][1](record) && (!searchTerms.length || matchesSearch(getSearchText(record))))
      .sort((a, b) => getSortKey(b) - getSortKey(a) || a.id - b.id);
  },

  countPages() {
    return Math.max(1, Math.ceil(this.filteredRecords.length / PAGE_SIZE));
  },

  // Returns the 1-based page that lists `record`, or null if the filter excludes it.
  findPage(record) {
    return Math.floor(this.filteredRecords.indexOf(record) / PAGE_SIZE) + 1 || null;
  },

  renderCounts(activeFilter) {
    const requiredFilters = ["all", activeFilter, "unreadable", ...(data.threshold === null ? [] : ["flagged", "notFlagged"]), ...(data.uploadSettings ? ["pending"] : [])];
    const counts = Object.entries(FILTERS).map(([key, [label, predicate]]) => [key, label, records.filter(predicate).length]);
    const visibleCounts = counts.filter(([key, , count]) => count || requiredFilters.includes(key));
    const parts = visibleCounts.slice(1).map(([key, label, count]) => `${count.toLocaleString("en")} ${(count === 1 && FILTERS[key][2]) || label.toLowerCase()}`);
    const summary = `${formatCount(records.filter(record => !record.skipped).length, "photo")}: ${parts.join(", ")}`;
    if ($("counts").textContent !== summary) $("counts").textContent = summary;
    if (String(visibleCounts.map(([key]) => key)) !== String([...$("filter").options].map(option => option.value))) {
      $("filter").replaceChildren(...visibleCounts.map(([key, label]) => new Option(label, key)));
    }
    $("filter").value = activeFilter;
  },

  render(state) {
    const page = Math.min(state.page, this.countPages());
    const filterDescription = [state.filter !== "all" && FILTERS[state.filter][0].toLowerCase(), state.search.trim() && `matching “${state.search.trim()}”`].filter(Boolean).join(", ");
    this.renderCounts(state.filter);
    $("list-status").textContent =
      !records.length ? "There are no photos yet."
      : !this.filteredRecords.length ? `No photos found (${filterDescription}). Change the search or the filter.`
      : `Showing ${this.filteredRecords.length.toLocaleString("en")} of ${records.length.toLocaleString("en")}${filterDescription && ` (${filterDescription})`}, most suspicious first.`;
    $("pagination").hidden = this.countPages() === 1;
    $("page-number").textContent = `Page ${page} of ${this.countPages()}`;
    setEnabled($("previous-page"), page > 1);
    setEnabled($("next-page"), page < this.countPages());
    setEnabled($("csv"), this.filteredRecords.length > 0);
    const visibleRecords = this.isPrinting ? this.filteredRecords : this.filteredRecords.slice((page - 1) * PAGE_SIZE, page * PAGE_SIZE);
    const addedRecords = visibleRecords.filter(record => !record.element?.isConnected);
    const rows = visibleRecords.map(record => this.getRow(record, state));
    if (!this.isPrinting) this.loadLinkedThumbnails(addedRecords.filter(record => !record.thumbnail && record.linkedFiles?.original));
    // Unchanged rows stay in the DOM, so that neither the focus nor a click is lost while results arrive.
    const [retainedRows, parent] = [new Set(rows), $("records")];
    for (const row of [...parent.children]) if (!retainedRows.has(row)) row.remove();
    let nextRow = parent.firstElementChild;
    for (const row of rows) {
      if (row === nextRow) nextRow = nextRow.nextElementSibling;
      else parent.insertBefore(row, nextRow);
    }
  },

  // Replaces the placeholder in the row of each of `linkedRecords` with its linked image.
  async loadLinkedThumbnails(linkedRecords) {
    const placeholders = linkedRecords.map(record => record.element.querySelector(".thumbnail"));
    const urls = await getVerifiedUrls(linkedRecords.map(record => record.linkedFiles.original));
    placeholders.forEach((placeholder, index) => {
      if (!urls[index] || !placeholder.isConnected) return;
      const image = Object.assign(new Image(), { className: "thumbnail", alt: "", decoding: "async", loading: "lazy", src: urls[index] });
      image.onerror = () => image.replaceWith(placeholder);
      placeholder.replaceWith(image);
    });
  },

  getRow(record, state) {
    const item = record.element?.isConnected ? record.element : (record.element = this.createRow(record));
    if (isScored(record)) item.firstChild.href = formatUrlFragment({ ...state, recordId: record.id });
    return item;
  },

  createRow(record) {
    const item = document.createElement("li");
    const row = appendElement(item, isScored(record) ? "a" : "div", { className: "row" });
    if (record.thumbnail) row.append(record.thumbnail);
    else appendElement(row, "span", { className: "thumbnail" });
    const label = appendElement(row, "span");
    appendElement(appendElement(label, "span"), "strong", { textContent: getTitle(record) });
    appendElement(label, "span", { textContent: record.directory ?? "", className: "muted" });
    appendVerdict(appendElement(row, "span"), record);
    for (const [textContent, handler] of uploader?.listActions(record) ?? []) {
      addClickHandler(appendElement(item, "button", { textContent, className: "controls", ariaLabel: `${textContent} ${getTitle(record)}` }), handler);
    }
    return item;
  },
};
