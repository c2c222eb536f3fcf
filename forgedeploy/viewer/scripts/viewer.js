// Navigation. The state is stored in the URL fragment, so Back, Forward and a reload all restore it.
//
// The state's keys are the fragment's parameters: filter (a key of FILTERS), search, page, and recordId (or null).

function parseUrlFragment() {
  const parameters = new URLSearchParams(location.hash.slice(1));
  const record = /^\d+$/.test(parameters.get("recordId")) ? records[parameters.get("recordId")] : undefined;
  return {
    filter: Object.hasOwn(FILTERS, parameters.get("filter")) ? parameters.get("filter") : "all",
    search: parameters.get("search") ?? "",
    page: Math.max(1, Number.parseInt(parameters.get("page")) || 1),
    recordId: record && isScored(record) ? record.id : null,
  };
}

function formatUrlFragment(state) {
  return `#${new URLSearchParams(Object.entries(state).filter(([, value]) => value !== null && value !== ""))}`;
}

let navigationState;
let listScrollOffset = null; // Non-null while the list view is the previous history entry.
let isGoingBack = false; // `history.back` is asynchronous, and a second call would leave the page.
let renderTimer = null;

function getAdjacentRecord(offset) {
  const scoredRecords = listView.filteredRecords.filter(isScored);
  return scoredRecords[scoredRecords.indexOf(records[navigationState.recordId]) + offset];
}

function renderPage() {
  const [previousRecord, record] = [detailView.record, records[navigationState.recordId] ?? null];
  if (record && !previousRecord && $("records").children.length) listScrollOffset = scrollY;
  listView.applyFilter(navigationState);
  $("overview").hidden = Boolean(record);
  $("detail-view").hidden = !record;
  if (record) {
    const scoredRecords = listView.filteredRecords.filter(isScored);
    $("position").textContent = `${scoredRecords.indexOf(record) + 1} of ${scoredRecords.length}`;
    setEnabled($("previous"), Boolean(getAdjacentRecord(-1)));
    setEnabled($("next"), Boolean(getAdjacentRecord(1)));
    if (record !== previousRecord) detailView.openRecord(record);
    if (!previousRecord) {
      scrollTo(0, 0);
      $("name").focus();
    }
    return;
  }
  detailView.record = null;
  if ($("search").value !== navigationState.search) $("search").value = navigationState.search;
  if (previousRecord) storeState({ page: listView.findPage(previousRecord) ?? navigationState.page });
  listView.render(navigationState);
  uploader?.render();
  if (previousRecord) {
    const focusTarget = previousRecord.element?.isConnected ? previousRecord.element.firstChild : $("search");
    scrollTo(0, listScrollOffset ?? 0);
    focusTarget.focus({ preventScroll: true });
    focusTarget.scrollIntoView({ block: "nearest" });
    listScrollOffset = null;
  }
}

function scheduleRender() {
  renderTimer ??= setTimeout(() => {
    renderTimer = null;
    renderPage();
  }, 150);
}

function storeState(changes) {
  history.replaceState(null, "", formatUrlFragment((navigationState = { ...navigationState, ...changes })));
}

function updateState(changes) {
  storeState(changes);
  renderPage();
}

// The fragment is rewritten too. If it kept the id of a missing record, a later link to that id would fire no event.
function restoreState() {
  isGoingBack = false;
  updateState(parseUrlFragment());
}

function openAdjacentRecord(offset) {
  if (getAdjacentRecord(offset)) updateState({ recordId: getAdjacentRecord(offset).id });
}

function changePage(offset) {
  updateState({ page: Math.min(navigationState.page, listView.countPages()) + offset });
  $("counts").scrollIntoView();
}

function closeDetailView() {
  if (listScrollOffset === null) updateState({ recordId: null });
  else if (!isGoingBack) history.back();
  isGoingBack = listScrollOffset !== null;
}

function setPrintMode(isPrinting) {
  listView.isPrinting = isPrinting;
  if (!detailView.record) listView.render(navigationState);
  else if (isPrinting) detailView.renderPrintLayout();
}

history.scrollRestoration = "manual";
onhashchange = restoreState;
onbeforeprint = () => setPrintMode(true);
onafterprint = () => setPrintMode(false);
matchMedia("print").onchange = event => setPrintMode(event.matches);
$("search").oninput = $("filter").onchange = () => updateState({ search: $("search").value, filter: $("filter").value, page: 1 });
document.onkeydown = event => {
  if (!detailView.record || event.ctrlKey || event.metaKey || event.altKey) return;
  ({ escape: closeDetailView, n: () => openAdjacentRecord(1), p: () => openAdjacentRecord(-1) })[event.key.toLowerCase()]?.();
};
addClickHandler($("back"), closeDetailView);
addClickHandler($("previous"), () => openAdjacentRecord(-1));
addClickHandler($("next"), () => openAdjacentRecord(1));
addClickHandler($("previous-page"), () => changePage(-1));
addClickHandler($("next-page"), () => changePage(1));
addClickHandler($("csv"), () => downloadFile(encodeCsv(listView.filteredRecords), "photos.csv"));
addClickHandler($("print-list"), () => print());
addClickHandler($("print-sheet"), () => print());
restoreState();
