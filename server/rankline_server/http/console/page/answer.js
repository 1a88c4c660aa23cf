// One release's card: its timings, and its lists marked against the other release's.

import { counted, failure, h, itemName, notice, placeholder } from "./dom.js";
import { badges } from "./releases.js";
import { verdictView } from "./verdict.js";

const STAGES = {
  store: "Store",
  history: "History",
  retrieve: "Retrieval",
  features: "Features",
  rank: "Ranker",
  select: "Selection",
};
const ENGINES = {
  local: "Timed on the local engine, which serves it",
  triton: "Timed through Triton, which serves it",
  console: "Not served: timed on a local engine opened for the console",
};

/** `result` is an answer, a problem, or null while it is awaited. `other` is an answer, if any. */
export function answerView(release, result, other, retry) {
  const head = h(
    "header",
    h("h2", `Release ${release.name}`),
    badges(release),
    release.is_customers && h("span.badge.gets", "this customer gets it"),
    release.exported && h("span.aside", `Exported ${release.exported}`),
  );
  const card = (...parts) =>
    h("article.card.answer", { "aria-busy": String(!result), "data-release": release.name }, head, ...parts);
  if (!result) {
    const doing = release.roles.length ? "Asking…" : "Checking and opening this release…";
    return card(h("div.summary", h("p.hint", doing)), h("section", placeholder(10)));
  }
  if (result instanceof Error) {
    return card(h("div.summary", failure(result, retry)));
  }
  // Each list is compared only with the other release's list from the same stage.
  return card(
    h("div.summary", notices(result), timings(result), result.gate && gate(result.gate)),
    list("ranked", "Recommended", result, other),
    isReranked(result) && list("retrieved", "Before ranking", result, other && isReranked(other) && other),
  );
}

const isReranked = (answer) => answer.has_ranker && answer.source === "model";

const gate = (verdict) => h("details", h("summary", "What the promotion gate found"), verdictView(verdict));

function notices({ fault, source, baseline, has_ranker, store_failed, unknown_items, history }) {
  const unknown = unknown_items.slice(0, 8).join(", ") + (unknown_items.length > 8 ? ", …" : "");
  const cause = history?.count === 0 ? "knows no events of this customer" : "has no usable history here";
  return [
    fault && notice("error", "The models did not answer, so the gateway falls back on popular items. ", fault),
    !fault && source === baseline && notice("info", `This release serves the baseline ${baseline}.`),
    !fault && source !== "model" && source !== baseline && notice("info", `This release ${cause}, so it lists popular items.`),
    source === "model" && !has_ranker && notice("info", "This release has no ranker: it serves what it retrieves."),
    store_failed && notice("warning", "The store cannot be read, so posted events are missing."),
    unknown && notice("warning", `It does not know ${counted(unknown_items.length, "item")}: `, h("bdi", unknown)),
  ];
}

function timings({ milliseconds, engine }) {
  const stages = Object.keys(STAGES).filter((stage) => stage in milliseconds);
  if (!stages.length) return null;
  const total = stages.reduce((sum, stage) => sum + milliseconds[stage], 0);
  const segment = (stage) => {
    const element = h(`span.stage-${stage}`);
    element.style.flexGrow = (100 * milliseconds[stage]) / total;
    return element;
  };
  return h(
    "div.timings",
    h("p", h("strong", `${total.toFixed(2)} ms`), h("span.hint", ENGINES[engine])),
    h("div.bar", { "aria-hidden": "true" }, stages.map(segment)),
    h(
      "dl",
      stages.map((stage) =>
        h(`div.stage-${stage}`, h("dt", STAGES[stage]), h("dd", milliseconds[stage].toFixed(2))),
      ),
    ),
  );
}

function list(name, title, answer, other) {
  const items = answer[name];
  const theirs = other && new Map(other[name].map((item, at) => [item.id, at + 1]));
  const moves = name === "ranked" && answer.retrieval_depth > 0;
  const shared = theirs && items.filter((item) => theirs.has(item.id)).length;
  const column = (label, meaning) => h("th.number", { scope: "col", title: meaning }, label);
  const row = (item, at) =>
    h(
      theirs && !theirs.has(item.id) ? "tr.differs" : "tr",
      { "data-item": item.id },
      h("td.place", at + 1),
      h("td.name", itemName(item, item.seen && h("span.tag", "seen"))),
      moves && h("td.number.move", movement(item.retrieved_at, at + 1, answer.retrieval_depth)),
      theirs && h("td.number.other", theirs.get(item.id) ?? h("span.only", "only here")),
      h("td.number.score", item.score.toFixed(Math.abs(item.score) < 100 ? 2 : 0)),
    );
  const table = h(
    "table",
    { "aria-label": `${title}, release ${answer.release}` },
    h(
      "thead",
      h(
        "tr",
        h("th.place", { scope: "col" }, "#"),
        h("th", { scope: "col" }, "Item"),
        moves && column("Moved", "How many places the ranker moved it"),
        theirs && column(["In ", h("span.wide", "release "), other.release], "Its place in the other list"),
        h("th.number.score", { scope: "col", title: "Scores compare only within one list" }, "Score"),
      ),
    ),
    h("tbody", items.map(row)),
  );
  const overlap = theirs && items.length > 0 && `${shared} of ${items.length} also in release ${other.release}`;
  return h(
    `section.${name}`,
    h("header", h("h3", title), overlap && h("span.aside", overlap)),
    items.length ? table : h("p.hint", "No item is eligible."),
  );
}

function movement(from, to, depth) {
  if (from === to) return h("span", { title: "The ranker left it in place" }, "=");
  if (from === null) {
    const title = `Not among the ${depth} retrieved: it was a candidate for being in the history, trending or paired with it`;
    return h("span.up", { title }, `↑ ${depth + 1 - to}+`);
  }
  const [kind, arrow] = from > to ? ["up", "↑"] : ["down", "↓"];
  return h(`span.${kind}`, { title: `Retrieved in place ${from}` }, `${arrow} ${Math.abs(from - to)}`);
}
