// What the viewer says about a photo: its file, its fields, and why it ranks where it does.

import { element } from "./dom.js";
import { foundObjects, missingObjects, movement } from "./graphs.js";
import { imageOf } from "./listing.js";

const text = (value) => (typeof value === "object" ? JSON.stringify(value) : String(value));

function section(title, rows) {
  const given = rows.filter(([, value]) => value !== undefined && value !== null);
  const cells = given.flatMap(([name, value]) => [element("dt", {}, name), element("dd", {}, text(value))]);
  return given.length ? [element("h3", {}, title), element("dl", {}, ...cells)] : [];
}

export const nameOf = (hit) => hit.file?.split("/").at(-1) ?? imageOf(hit);

function fileRows(hit) {
  return [
    ["Name", hit.file && nameOf(hit)],
    ["Folder", hit.file && (hit.file.split("/").slice(0, -1).join("/") || "the top one")],
    ["Id", imageOf(hit) === hit.file ? null : imageOf(hit)],
    ["Caption", hit.caption],
  ];
}

function rerankingRows({ graph }, place) {
  const list = (names) => (graph.query_objects.length ? names.join(", ") || "none" : null);
  const terms = Object.entries({ objects: graph.local, scene: graph.global, layout: graph.edge });
  const parts = terms.filter(([, value]) => value !== undefined).map(([name, value]) => `${name}\u00a0${value.toFixed(2)}`);
  return [
    ["Rank", `${place + 1}, ${movement(graph, place)}`],
    ["Found", list(foundObjects(graph))],
    ["Missing", list(missingObjects(graph))],
    ["Model's score", graph.model_score.toFixed(3)],
    ["Graph's score", `${graph.score.toFixed(2)} (${parts.join(", ")})`],
  ];
}

function legend(graph) {
  const entry = (kind, words) => element("li", {}, element("i", { className: kind }), words);
  const matched = graph.global === undefined ? "An object that the text names" : "A matched pair has one colour and name";
  const entries = [entry("matched", matched), entry("unmatched", "An object without a match"), entry("edge", "Lines show the layout")];
  return element("ul", { className: "legend", ariaLabel: "Legend" }, ...entries);
}

export const details = (hit, place) => [
  ...(hit.graph ? [...section("Reranking", rerankingRows(hit, place)), legend(hit.graph)] : []),
  ...section("File", fileRows(hit)),
  ...section("Fields", Object.entries(hit.fields ?? {})),
];
