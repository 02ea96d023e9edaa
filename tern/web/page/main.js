// Controls change the URL, and `render` shows what it holds.

import { advance, amend, asksSomething, currentSearch, currentView } from "./address.js";
import * as api from "./api.js";
import { $, afterClick, counted, report } from "./dom.js";
import { exampleOf, onPhoto, showExample } from "./example.js";
import { retrySoon, whenPhotosNeedKey } from "./failed_photos.js";
import { showFilters } from "./filters.js";
import { askForKey, forgetKey, keyInLink, useKeyInLink } from "./key.js";
import { Listing, PAGE_OF_RESULTS, canMatch, imageOf, matchOf, rerankerFor } from "./listing.js";
import { clearResults, resultLink, showResults } from "./results.js";
import { view } from "./viewer.js";

let info; // the latest that the server gave
let listing; // what the page shows; null while a search runs
let viewed = -1; // the place of the result in the viewer
let pending = new AbortController();
let beforeUpload; // the key of the latest upload, and the example that it replaced

// Only when the URL's search changes. `render` may run much later, and would erase what was typed meanwhile.
function showText() {
  $("text").value = currentSearch().q ?? "";
}

// A new search takes along whatever is not changed, and the text as it stands in the box.
function go(changes) {
  advance({ q: $("text").value.trim(), k: 0, open: null, ...changes }, { scroll: 0 });
  showText();
  const before = pending;
  afterClick(() => pending === before && render()); // unless that click has started a search of its own
}

// Text that was searched for gives way to one of its results. Text typed since then goes with it.
function searchLike(like) {
  const q = $("text").value.trim();
  go({ like, photo: null, captions: false, q: q === currentSearch().q ? "" : q });
}

function searchByUpload(key) {
  const { like, photo, captions } = currentSearch();
  beforeUpload = { key, example: { like, photo, captions } };
  go({ like: null, photo: key, captions: false });
}

// Returns to the search that the upload replaced, and says why.
async function withdrawUpload(search, failure) {
  const { name } = exampleOf(search, info);
  amend(beforeUpload.key === search.photo ? beforeUpload.example : { photo: null, captions: false });
  const rendering = render();
  const started = pending;
  await rendering;
  if (pending === started) report($("problem"), new api.Failure(`${name} was not used. ${failure.message}`, failure.status));
}

function showControls(search) {
  const name = [exampleOf(search, info)?.name, search.q].filter(Boolean).join(" + ");
  document.title = name ? `${name} · tern` : "tern";
  $("text").placeholder = search.like || search.photo ? "Add words to the photo" : "Describe a photo";
  $("welcome").hidden = asksSomething(search);
  $("count").textContent = counted(info.images, info.has_photos ? "photo" : "image");
  $("pick").hidden = $("drop-hint").hidden = !info.reads_photos;
  const reranker = rerankerFor(search, info);
  $("reranking").hidden = !reranker;
  $("rerank-by").textContent = reranker === "phrases" ? "phrases" : "objects and layout";
  $("match").hidden = !canMatch(search, info);
  for (const button of $("match").querySelectorAll("button")) {
    button.ariaPressed = String(button.value === matchOf(search));
    button.hidden = button.value !== matchOf({ ...search, match: button.value });
    button.onclick = () => go({ match: button.value !== "both" && button.value });
  }
  $("enter-key").hidden = info.has_full_key;
  $("forget-key").hidden = !info.has_full_key;
  $("rerank").checked = Boolean(search.rerank);
  $("rerank").onchange = ({ target }) => go({ rerank: target.checked && reranker });
  showExample(search, info);
  showFilters(info.fields, search, (where) => go({ where }));
}

function setBusy(busy) {
  document.body.classList.toggle("busy", busy);
  $("results").inert = $("matching").inert = busy; // they are the last search's
}

function fail(place, failure, retry) {
  if (failure.status === 401) askForKey(render);
  else report(place, failure, retry);
}

async function render() {
  pending.abort();
  const { signal } = (pending = new AbortController());
  const search = currentSearch();
  listing = null;
  $("viewer").close();
  $("status").textContent = asksSomething(search) ? "Searching…" : "";
  $("more").hidden = true;
  for (const id of ["problem", "more-problem"]) report($(id));
  setBusy(true);
  if (info) showControls(search);
  let found, failure;
  try {
    const latest = await api.info(signal); // each time, since the index may have been updated
    const changed = JSON.stringify(latest) !== JSON.stringify(info);
    info = latest;
    if (changed) showControls(search);
    found = new Listing(search, info, signal);
    await found.load(currentView().k || PAGE_OF_RESULTS);
  } catch (error) {
    failure = error;
  }
  if (signal.aborted) return; // a newer search has taken over
  if (search.photo && [413, 415].includes(failure?.status)) return withdrawUpload(search, failure);
  clearResults();
  setBusy(false);
  if (failure) fail($("problem"), failure, render);
  else if (asksSomething(search)) showResults(found, actions);
  if (!found || failure?.status === 401) return;
  listing = found;
  if (failure) Object.assign(listing, { hits: [], ended: true, failed: true });
  scrollTo(0, history.state?.scroll ?? 0);
  showOpenPhoto();
}

// Tells whether the next results were added.
async function showMore(problem, retry) {
  const listingAtStart = listing;
  report(problem);
  document.body.classList.add("loading");
  const failure = await listingAtStart.load(listingAtStart.offset + PAGE_OF_RESULTS).catch((error) => error);
  document.body.classList.remove("loading");
  if (listingAtStart !== listing) return false;
  if (failure) fail(problem, failure, retry);
  else {
    report($("more-problem"));
    showResults(listing, actions);
    amend({ k: listing.offset });
  }
  return !failure;
}

// Opens or closes the viewer, as the URL says.
async function showOpenPhoto() {
  const { open } = currentView();
  if (!open) return closeViewer();
  const listingAtStart = listing;
  const isOpen = (hit) => hit && imageOf(hit) === open;
  const hinted = history.state?.place; // several captions may have one photo
  const place = isOpen(listingAtStart.hits[hinted]) ? hinted : listingAtStart.hits.findIndex(isOpen);
  let hit = listingAtStart.hits[place];
  try {
    hit ??= await api.image(open, listingAtStart.signal);
  } catch (failure) {
    return listingAtStart === listing && fail($("problem"), failure, render);
  }
  if (listingAtStart !== listing || open !== currentView().open) return;
  // The grid follows the viewer, but stays where it was when the photo was opened from it.
  if ($("viewer").open || history.state?.scroll === undefined) resultLink(place)?.scrollIntoView({ block: "nearest" });
  viewed = place;
  view(hit, place, listing, actions);
}

function closeViewer() {
  if (!$("viewer").open) return;
  $("viewer").close();
  resultLink(viewed)?.focus({ preventScroll: true });
  retrySoon();
}

const actions = {
  fail,
  findSimilar: searchLike,
  open(place) {
    advance({ open: imageOf(listing.hits[place]) }, { place, scroll: scrollY, overGrid: true });
    showOpenPhoto();
  },
  async step(place) {
    if (place === listing.hits.length) {
      const added = await showMore($("viewer-problem"), () => actions.step(place));
      if (!added || !$("viewer").open || viewed !== place - 1) return;
    }
    place = Math.min(place, listing.hits.length - 1);
    amend({ open: imageOf(listing.hits[place]) }, { place });
    showOpenPhoto();
  },
  close() {
    closeViewer();
    if (history.state?.overGrid) history.back();
    else amend({ open: null });
  },
};

addEventListener("popstate", () => {
  const isShown = listing && !listing.failed && JSON.stringify(listing.search) === JSON.stringify(currentSearch());
  if (!isShown) showText();
  if (keyInLink()) return useKeyInLink(render); // pasted into an open page, which does not reload for a fragment
  if (!isShown) return render();
  // Only the viewer opens or closes. The grid may have grown and moved behind it.
  amend({ k: listing.offset > PAGE_OF_RESULTS && listing.offset }, { scroll: scrollY });
  showOpenPhoto();
});
addEventListener("keydown", (event) => {
  if (event.key !== "/" || event.target.matches("input, select")) return;
  event.preventDefault();
  if ($("viewer").open) actions.close();
  $("text").focus();
  $("text").select();
});
$("search").onsubmit = (event) => {
  event.preventDefault();
  go($("text").value.trim() ? { captions: false } : {}); // words find only images
};
$("more").onclick = async () => {
  const place = listing.hits.length;
  if (await showMore($("more-problem"), $("more").onclick)) resultLink(place)?.focus({ preventScroll: true });
};
$("find-images").onclick = () => go({ captions: false });
$("find-captions").onclick = () => go({ captions: true });
$("forget").onclick = () => go({ like: null, photo: null, captions: false });
$("enter-key").onclick = () => askForKey(render, true);
onPhoto(searchByUpload);
$("forget-key").onclick = () => forgetKey().catch(render);
whenPhotosNeedKey(() => askForKey(render));
showText();
if (keyInLink()) useKeyInLink(render);
else render();
