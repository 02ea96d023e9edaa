// Says in words why a hit was found, and why reranking put it where it is.

const PLACEMENTS = { above: "on", below: "under", touching: "touching", near: "near", left: "left of", right: "right of" };
export const MATCHED = { photos: "the photo", words: "the words", both: "the photo and the words" };
const IRREGULAR_PLURALS = { person: "people", knife: "knives", mouse: "mice", sheep: "sheep", skis: "skis", scissors: "scissors" };

function plural(name) {
  if (Object.hasOwn(IRREGULAR_PLURALS, name)) return IRREGULAR_PLURALS[name];
  if (/[^aeiou]y$/.test(name)) return `${name.slice(0, -1)}ies`;
  return /(s|x|ch|sh)$/.test(name) ? `${name}es` : `${name}s`;
}

const several = (count, name) => (count > 1 ? `${count} ${plural(name)}` : name);
const spokenRelation = ({ subject, placement, target }, verb = "") => `${subject} ${verb}${PLACEMENTS[placement]} ${target}`;

// For each class of the query, how many were found, and how many it asks for: undefined where a text gives no number.
function tally(graph) {
  const isText = graph.global === undefined;
  return [...Map.groupBy(graph.query_objects, (object) => object.class)].map(([name, objects]) => ({
    name,
    asked: isText ? objects[0].count : objects.length,
    found: graph.matches.filter((match) => match.class === name).length,
  }));
}

export const foundObjects = (graph) => tally(graph).filter(({ found }) => found).map(({ name, found }) => several(found, name));

// Where the hit differs from the query, such as "missing car", "1 of 3 dogs" and "dog not right of cat".
export function differences(graph) {
  const classes = tally(graph);
  const missing = classes.filter(({ found }) => !found);
  const phrases = missing.length ? [`missing ${missing.map(({ name, asked }) => several(asked, name)).join(", ")}`] : [];
  for (const { name, asked, found } of classes) {
    if (found && found < asked) phrases.push(`${found} of ${several(asked, name)}`);
    if (found > asked) phrases.push(`${several(found, name)}, not ${asked}`);
  }
  for (const relation of graph.relations ?? []) {
    const lacksObject = missing.some(({ name }) => name === relation.subject || name === relation.target);
    if (relation.holds === null) phrases.push(`unclear if ${spokenRelation(relation, "is ")}`);
    if (relation.holds === false && !lacksObject) phrases.push(spokenRelation(relation, "not "));
  }
  return phrases;
}

export function movement({ rank_before: before }, place) {
  if (before === place + 1) return "not moved";
  return `${before > place + 1 ? "up" : "down"} from ${before}`;
}

function aim(graph, info) {
  const phrases = (graph.phrases ?? []).map(({ phrase }) => `“${phrase}”`).join(" and ");
  const matching = phrases && `Matching ${phrases} with parts of each photo. `;
  const objects = tally(graph).map(({ name, asked }) => several(asked, name));
  const wanted = [...objects, ...(graph.relations ?? []).map((relation) => spokenRelation(relation))];
  if (wanted.length) return `${matching}Looking for: ${wanted.join(", ")}. Under each photo is its rank before, and what it lacks.`;
  if (matching) return `${matching}Under each photo is its rank before.`;
  if (graph.global !== undefined) return "No object was detected in the photo, so reranking went by its scene alone.";
  if (info.has_regions) return "The text has no English noun phrase, so all of it was matched with parts of each photo.";
  return "Reranking had nothing to go on: the text names no object that the detector knows. The order is unchanged.";
}

export function rerankingNote(graph, { q, like, photo }, info) {
  if (!q || !(like || photo)) return aim(graph, info);
  const alternative = info.has_graphs ? "Remove them to rerank by the photo's objects. " : "";
  return `Reranking goes by the words alone. ${alternative}${aim(graph, info)}`;
}
