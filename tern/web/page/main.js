// The URL holds the query: ?q=TEXT, ?like=ID or ?photo=KEY, with k, captions and rerank.
// Controls change it; `render` shows it.

import * as api from "./api.js";
import { $, counted } from "./dom.js";
import { THUMBNAIL_SIDE, clearResults, showCaptions, showImages } from "./results.js";
import { PHOTO_SIDE, closeViewer } from "./viewer.js";

const PAGE_OF_RESULTS = 40;
const uploads = new Map(); // a URL cannot hold a photo, so it holds a key to these, for back and forward
let pending = new AbortController();

const currentQuery = () => Object.fromEntries(new URLSearchParams(location.search));

// The switch for reranking stays as it is from one query to the next.
function go(query, rerank = currentQuery().rerank) {
  if (rerank) query = { ...query, rerank };
  const url = new URL(`?${new URLSearchParams(query)}`.replace(/^\?$/, "./"), location);
  if (url.href !== location.href) history.pushState(null, "", url);
  scrollTo(0, 0);
  return render();
}

function searchByFile(file) {
  if (!file) return;
  const key = Date.now().toString(36);
  uploads.set(key, { file, url: URL.createObjectURL(file) });
  go({ photo: key });
}

async function findHits({ q, like, photo, k = PAGE_OF_RESULTS, captions = false, rerank }, info, signal) {
  const common = rerank && info.has_graphs && !captions ? { k, rerank } : { k };
  if (q) return api.searchByText({ q, ...common, words: info.matches_words }, signal);
  if (like) return api.similar({ id: like, ...common, captions }, signal);
  const file = uploads.get(photo)?.file;
  if (!file) throw new Error("The photo of this search was not kept. Drop it here again.");
  // A browser that is refused while it still sends may report a broken connection instead of the reason.
  const most = info.limits.upload_bytes;
  if (file.size > most) throw new Error(`The photo is over ${most / 1e6} MB. Choose a smaller one.`);
  return api.searchByPhoto(file, { ...common, captions }, signal);
}

// The photo that is searched by, if any.
function exampleOf({ q, like, photo }, info, size) {
  if (q) return undefined;
  if (like) return { name: like, source: info.has_photos && api.photoUrl(like, size) };
  const upload = uploads.get(photo);
  return upload && { name: upload.file.name, source: upload.url };
}

function showQuery(query, info) {
  const { q, like, photo, captions, rerank } = query;
  const { name, source } = exampleOf(query, info, THUMBNAIL_SIDE) ?? {};
  $("reranking").hidden = !info.has_graphs || Boolean(captions) || !(q || like || photo);
  $("rerank").checked = Boolean(rerank);
  document.title = q || name ? `${q || name} · tern` : "tern";
  $("welcome").hidden = Boolean(q || like || photo);
  $("count").textContent = counted(info.images, info.has_photos ? "photo" : "image");
  $("pick").hidden = $("drop-hint").hidden = !info.reads_photos;
  $("example").hidden = !name;
  $("example-name").textContent = name ?? "";
  $("sides").hidden = !info.captions;
  $("find-images").ariaPressed = String(!captions);
  $("find-captions").ariaPressed = String(Boolean(captions));
  $("example-photo").hidden = !source;
  $("example-photo").onerror = () => ($("example-photo").hidden = true); // most browsers cannot show HEIC
  if (source) $("example-photo").src = source;
}

function showHits(hits, query, info) {
  const asked = Number(query.k ?? PAGE_OF_RESULTS);
  const captions = hits.some((hit) => "caption" in hit);
  const example = exampleOf(query, info, PHOTO_SIDE);
  if (captions) showCaptions(hits);
  else showImages(hits, { example, hasPhotos: info.has_photos, findSimilar: (id) => go({ like: id }) });
  const searched = captions ? counted(info.captions, "caption") : counted(info.images, "image");
  $("status").textContent = hits.length ? `The best ${hits.length} of ${searched}` : "Nothing was found.";
  $("more").hidden = hits.length < asked || asked >= info.limits.k;
  $("more").onclick = async () => {
    const k = Math.min(asked + PAGE_OF_RESULTS, info.limits.k);
    history.replaceState(null, "", `?${new URLSearchParams({ ...query, k })}`);
    await render();
    $("results").children[asked]?.querySelector("button")?.focus({ preventScroll: true });
  };
}

async function render() {
  pending.abort();
  const { signal } = (pending = new AbortController());
  const query = currentQuery();
  const isSearch = Boolean(query.q || query.like || query.photo);
  closeViewer();
  $("text").value = query.q ?? "";
  $("problem").textContent = "";
  $("status").textContent = isSearch ? "Searching…" : "";
  $("more").hidden = true;
  document.body.classList.add("busy");
  try {
    const info = await api.info(signal); // each time, since the index may have been updated
    showQuery(query, info);
    if (isSearch) showHits((await findHits(query, info, signal)).hits, query, info);
    else clearResults();
  } catch (error) {
    if (signal.aborted) return; // a newer query has taken over
    clearResults();
    $("status").textContent = "";
    $("problem").textContent = error.message;
  }
  document.body.classList.remove("busy");
}

function chooseSide(side) {
  const { captions, k, ...example } = currentQuery();
  go({ ...example, ...side });
}

$("search").onsubmit = (event) => {
  event.preventDefault();
  const q = $("text").value.trim();
  go(q ? { q } : {});
};
$("rerank").onchange = ({ target }) => {
  const { rerank, ...query } = currentQuery();
  go(query, target.checked ? "graph" : "");
};
$("find-images").onclick = () => chooseSide({});
$("find-captions").onclick = () => chooseSide({ captions: true });
$("example-photo").onerror = ({ target }) => (target.hidden = true);
$("pick").onclick = () => $("file").click();
$("file").onchange = ({ target }) => {
  searchByFile(target.files[0]);
  target.value = ""; // so that choosing the same file again is a change
};

const holdsFiles = (event) => event.dataTransfer.types.includes("Files");
addEventListener("dragenter", (event) => ($("drop").hidden = !holdsFiles(event)));
addEventListener("dragover", (event) => holdsFiles(event) && event.preventDefault());
$("drop").ondragleave = () => ($("drop").hidden = true);
addEventListener("drop", (event) => {
  $("drop").hidden = true;
  if (holdsFiles(event)) event.preventDefault();
  searchByFile(event.dataTransfer.files[0]);
});
addEventListener("paste", (event) => searchByFile(event.clipboardData.files[0]));
addEventListener("keydown", (event) => {
  if (event.key !== "/" || event.target === $("text")) return;
  event.preventDefault();
  closeViewer();
  $("text").focus();
  $("text").select();
});
addEventListener("popstate", render);
render();
