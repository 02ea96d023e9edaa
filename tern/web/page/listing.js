// The hits of one search, as far as they have been loaded.

import * as api from "./api.js";
import { asksSomething } from "./address.js";
import { uploadedFile } from "./example.js";

export const PAGE_OF_RESULTS = 40;

export const imageOf = (hit) => hit.image ?? hit.id;

export class Listing {
  hits = [];
  offset = 0;
  #loading = null;

  constructor(search, info, signal) {
    Object.assign(this, { search, info, signal });
    this.total = search.captions ? info.captions : info.images - (search.like ? 1 : 0);
    this.ended = !asksSomething(search);
    this.isReranked = Boolean(rerankerFor(search, info) && search.rerank);
  }

  get capped() {
    return !this.ended && this.offset >= this.info.limits.depth;
  }

  get hasMore() {
    return !this.ended && !this.capped;
  }

  // Loads until there are `count` hits, or all. A call during another waits for that one instead.
  load(count) {
    this.#loading ??= this.#load(count).finally(() => (this.#loading = null));
    return this.#loading;
  }

  async #load(count) {
    const { limits } = this.info;
    // A larger `k` makes the server rerank more, and a reload would then show another order.
    const most = Math.min(limits.k, this.isReranked ? PAGE_OF_RESULTS : Infinity);
    while (this.hasMore && this.offset < count) {
      const k = Math.min(count - this.offset, most, limits.depth - this.offset);
      const { hits } = await this.#ask({ k, offset: this.offset });
      const known = new Set(this.hits.map(({ id }) => id)); // an update of the index may have moved some down
      // The reranker's name decides whether its reasons come as `graph`.
      this.hits.push(...hits.filter(({ id }) => !known.has(id)).map(({ graph, ...hit }) => ({ reasons: graph, ...hit })));
      this.offset += hits.length;
      this.ended = hits.length < k || this.offset >= this.total;
    }
  }

  #ask(part) {
    const { search, info, signal } = this;
    const { q, like, photo, captions, where } = search;
    const most = info.limits.query_characters;
    if ([...(q ?? "")].length > most) throw new api.Failure(`The text is over ${most} characters. Shorten it.`, 422);
    // Captions are found by the photo alone. The text stays in its box, for the way back to images.
    const common = { q: !captions && q, match: canMatch(search, info) && matchOf(search), where, rerank: this.isReranked && rerankerFor(search, info), ...part };
    if (like) return api.similar({ id: like, captions, ...common }, signal);
    if (photo) return api.searchByPhoto(uploadedFile(photo, info), { captions, ...common }, signal);
    return api.searchByText({ words: info.words_point, ...common }, signal);
  }
}

export const canMatch = (search, info) => info.text_fields.length > 0 && Boolean(search.q) && !search.captions;

// Words alone cannot take a photo into account, so beside one they count as both.
export const matchOf = ({ match = "both", like, photo }) => (match === "words" && (like || photo) ? "both" : match);

// The value of the first text field, such as a product's name.
export const titleOf = (hit, info) => [hit.fields?.[info.text_fields[0]] ?? []].flat().join(", ");

// The reranker that suits a search, if the index has one. A photo with words beside it counts as a text.
export function rerankerFor(search, info) {
  if (search.captions || !asksSomething(search)) return null;
  if (search.q && info.has_regions) return "phrases";
  return info.has_graphs ? "graph" : null;
}
