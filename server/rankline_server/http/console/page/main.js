// What the user has chosen, and the requests that follow from it.

import { answerView } from "./answer.js";
import { call, hasKey, setKey, turns } from "./api.js";
import { button, byId, counted, empty, fill, h, notice } from "./dom.js";
import { basketView, historyView } from "./history.js";
import { startSearch } from "./search.js";

const MOMENT = new Intl.DateTimeFormat("en-GB", { dateStyle: "medium", timeStyle: "short", timeZone: "UTC" });
const nextOverview = turns();
const nextQuestion = turns();
let overview = null;
let releases = new Map();
let customer = null;
let basket = [];
// Until the user picks releases, the first follows the live one and the second a variant.
const picked = new Set();

const inBasketMode = () => document.querySelector("[name=mode]:checked").value === "basket";

/** What is served and what the repository holds, or a problem. */
const look = (signal) =>
  Promise.all([call("console/overview", {}, signal), call("v1/releases", null, signal)]).catch((problem) => problem);

async function refresh() {
  const signal = nextOverview();
  nextQuestion();
  const found = await look(signal);
  if (signal.aborted) return;
  if (found instanceof Error) return showFailure(found);
  adopt(...found);
  if (overview.kind === "recommender") {
    fill(byId("state"));
    byId("workspace").hidden = false;
    if (inBasketMode()) fill(byId("history"), basketView(basket, changeBasket));
    return ask({ justLooked: true });
  }
  showInstead(
    empty(
      `Release ${overview.live} is a click model`,
      h("p", "It scores rows, and has no customers or lists to show. Send it rows with ", h("code", "POST /v1/score"), "."),
    ),
  );
}

function adopt(latest, listing) {
  overview = latest;
  const served = Object.entries(overview.variants);
  const created = new Map(listing.releases.map((each) => [each.release, each.created]));
  const names = [...new Set([...created.keys(), ...served.map(([, name]) => name)])].sort((a, b) => b - a);
  releases = new Map(
    names.map((name) => [
      name,
      {
        name,
        exported: created.has(name) && `${MOMENT.format(new Date(created.get(name)))} UTC`,
        roles: served.filter(([, its]) => its === name).map(([variant]) => variant),
        standing: Number(name) > Number(overview.live) ? "newer, not live" : "older",
      },
    ]),
  );
  byId("live").textContent = `Release ${overview.live} is live`;
  byId("live").hidden = false;
  byId("search").placeholder = overview.has_titles ? "Search by title or id" : "Search by id (no item file)";
  showKeyButton(overview.takes_keys);
  showReleases();
  const example = ({ id, events }) =>
    h("button", { type: "button", value: id, title: counted(events, "event"), click: () => chooseCustomer(id) }, h("bdi", id));
  fill(byId("examples"), overview.customers.map(example));
}

const canOpen = (release) => release.roles.length > 0 || !overview.locked;

function showReleases() {
  const option = (release) => {
    const standing = release.roles.join(", ") || release.standing + (canOpen(release) ? "" : " (locked)");
    return h("option", { value: release.name, disabled: !canOpen(release) }, `${release.name} · ${standing}`);
  };
  const all = [...releases.values()];
  const variant = all.find((release) => release.roles.length && release.name !== overview.live);
  for (const [id, usual] of [["first", overview.live], ["second", variant?.name ?? ""]]) {
    const before = byId(id).value;
    const stays = picked.has(id) && (before === "" || (releases.has(before) && canOpen(releases.get(before))));
    fill(byId(id), id === "second" && h("option", { value: "" }, "none"), all.map(option));
    byId(id).value = stays ? before : usual;
  }
}

/** Opening a release costs the gateway memory, so the page offers it and the user decides. */
function showSuggestion() {
  const newest = [...releases.values()].find((release) => release.name !== byId("first").value && canOpen(release));
  byId("suggestion").hidden = !newest || byId("second").value !== "";
  byId("suggestion").value = newest?.name ?? "";
  byId("suggestion").textContent = `Compare with release ${newest?.name}`;
}

async function ask({ justLooked = false } = {}) {
  const signal = nextQuestion();
  const names = [...new Set([byId("first").value, byId("second").value])].filter(Boolean);
  const who = inBasketMode() ? basket.length && { history: basket.map((item) => item.id) } : customer && { user_id: customer };
  const results = who ? names.map(() => null) : [];
  showSuggestion();
  show(names, results);
  if (!who) return;
  const question = { ...who, k: Number(byId("k").value), exclude_seen: JSON.parse(byId("seen").value || "null") };
  // One after the other, so that neither is timed while the other runs.
  for (const [place, release] of names.entries()) {
    const result = await call("console/answer", { ...question, release }, signal).catch((problem) => problem);
    if (signal.aborted) return;
    if (result.status === 401) return showFailure(result);
    results[place] = result;
    show(names, results);
  }
  byId("announcement").textContent = `Showing ${who.user_id ? `customer ${customer}` : "the basket"}`;
  if (!justLooked) noticeSwitch(signal);
}

/** A release may have gone live, or been exported, since the page last looked. */
async function noticeSwitch(signal) {
  const found = await look(signal);
  if (found instanceof Error || signal.aborted) return;
  const [latest, listing] = found;
  const same = (part) => JSON.stringify(latest[part]) === JSON.stringify(overview[part]);
  const known = listing.releases.every((each) => releases.has(each.release));
  if (same("variants") && same("customers") && known) return;
  adopt(latest, listing);
  ask({ justLooked: true });
}

function show(names, results) {
  if (!inBasketMode()) {
    const scrolled = document.querySelector(".events")?.scrollTop ?? 0;
    fill(byId("history"), historyView(customer, results, overview.locked));
    document.querySelector(".events")?.scrollTo(0, scrolled);
  }
  for (const chip of byId("examples").children) chip.setAttribute("aria-pressed", chip.value === customer);
  const card = (result, place) => {
    const other = results[1 - place];
    return answerView(releases.get(names[place]), result, other?.ranked && other, refresh);
  };
  const start = inBasketMode()
    ? empty("Build a basket", h("p", "Add a few items to see what is recommended to a visitor who chose them."))
    : empty("Choose a customer", h("p", `Type an id${overview.customers.length ? ", pick an example" : ""} or build a basket.`));
  byId("answers").classList.toggle("pair", results.length === 2);
  fill(byId("answers"), results.length ? results.map(card) : start);
}

function chooseCustomer(id) {
  customer = byId("customer").value = id;
  ask();
}

function changeBasket(items) {
  basket = items;
  // The button that had the focus is about to go.
  if (byId("history").contains(document.activeElement)) byId("search").focus();
  fill(byId("history"), basketView(basket, changeBasket));
  ask();
}

function showInstead(...content) {
  byId("workspace").hidden = true;
  fill(byId("history"));
  fill(byId("answers"));
  fill(byId("examples"));
  fill(byId("state"), content);
}

function showFailure(problem) {
  byId("live").hidden = true;
  if (problem.status !== 401) {
    return showInstead(empty("The console cannot start", notice("error", problem.message), button("", "Try again", refresh)));
  }
  showInstead();
  askForKey(hasKey() ? problem.message : "This gateway needs an API key. A write key also shows customers.");
  setKey("");
  showKeyButton(false);
}

function askForKey(reason) {
  byId("key-reason").textContent = reason;
  byId("key-form").hidden = false;
  byId("key").focus();
}

function showKeyButton(wanted) {
  byId("key-button").hidden = !wanted;
  byId("key-button").textContent = overview?.locked ? "Enter a write key" : "Forget the key";
}

async function useKey(key) {
  setKey(key);
  byId("key").value = "";
  byId("key-form").hidden = true;
  showInstead();
  await refresh();
  byId(inBasketMode() ? "search" : "customer").focus();
}

function highlight(id) {
  for (const row of document.querySelectorAll("[data-item]")) row.classList.toggle("pointed", row.dataset.item === id);
}

const on = (id, type, act) => byId(id).addEventListener(type, act);

on("key-form", "submit", (event) => {
  event.preventDefault();
  const key = byId("key").value.trim();
  if (/^[!-~]+$/.test(key)) useKey(key);
  else askForKey("A key is printable ASCII, with no spaces.");
});
on("key-button", "click", () => {
  if (!overview.locked) useKey("");
  else if (byId("key-form").hidden) askForKey("A write key shows customers, histories and the releases that are not served.");
  else byId("key-form").hidden = true;
});
on("customer-form", "submit", (event) => {
  event.preventDefault();
  chooseCustomer(byId("customer").value);
});
on("workspace", "change", ({ target }) => {
  if (target.name === "mode") {
    byId("customer-form").hidden = inBasketMode();
    byId("basket-form").hidden = !inBasketMode();
    if (inBasketMode()) changeBasket(basket);
    else ask();
  } else if (target.tagName === "SELECT") {
    picked.add(target.id);
    ask();
  }
});
on("suggestion", "click", () => {
  byId("second").value = byId("suggestion").value;
  byId("second").focus();
  picked.add("second");
  ask();
});
on("workspace", "mouseover", ({ target }) => highlight(target.closest("[data-item]")?.dataset.item));
on("workspace", "mouseleave", () => highlight());
startSearch((item) => changeBasket([...basket, item]));

fill(byId("state"), h("p.empty", "Loading…"));
refresh();
