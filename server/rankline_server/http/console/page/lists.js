// A customer's or a basket's lists, from one release or from two side by side.

import { current, go } from "./address.js";
import { answerView } from "./answer.js";
import { attempt } from "./api.js";
import { customerForm } from "./customer.js";
import { button, byId, empty, fill, h, notice, placeholder, select } from "./dom.js";
import { basketView, historyView } from "./history.js";
import { itemSearch } from "./search.js";

const SEEN = [["", "As the release does"], ["false", "Allowed"], ["true", "Left out"]];
const COUNTS = ["10", "25", "100"];

export function listsView() {
  const titled = new Map();
  const customers = customerForm();
  const finder = itemSearch((item) => {
    titled.set(item.id, item);
    go({ item: [...current().getAll("item"), item.id] });
  });
  const mode = (value, label) => h("label", h("input", { type: "radio", name: "mode", value, change: () => go({ mode: value }) }), label);
  const modes = h("fieldset.switch", { "aria-label": "Recommend for" }, mode("customer", "Customer"), mode("basket", "Basket"));
  const history = h("section.card.history", { id: "history", "aria-label": "History or basket" });
  const [options, remark, answers] = [h("div.options"), h("div", { id: "remark" }), h("div.answers", { id: "answers" })];
  const highlight = ({ target }) => {
    const id = target.closest("[data-item]")?.dataset.item;
    for (const row of element.querySelectorAll("[data-item]")) row.classList.toggle("pointed", row.dataset.item === id);
  };
  const element = h(
    "div",
    { id: "workspace", mouseover: highlight, mouseleave: highlight },
    h("aside", h("section.card.who", { "aria-label": "Whom to recommend for" }, modes, customers.element, finder), history),
    h("div.results", options, remark, answers),
  );

  function changeBasket(items) {
    // The button that had the focus is about to go.
    if (history.contains(document.activeElement)) byId("search").focus();
    go({ item: items.map((item) => item.id) });
  }

  const showBasket = (ids) => fill(history, basketView(ids.map((id) => titled.get(id) ?? { id }), changeBasket));

  /** No list stays on show under another customer's id. */
  function wait(address) {
    const inBasket = address.get("mode") === "basket";
    modes.querySelector(`[value=${inBasket ? "basket" : "customer"}]`).checked = true;
    [customers.element.hidden, finder.hidden] = [inBasket, !inBasket];
    fill(answers, placeholder(10));
    if (inBasket) showBasket(address.getAll("item"));
    else fill(history);
    return inBasket;
  }

  async function show({ address, gateway, signal, again }) {
    const [inBasket, customer, basket] = [wait(address), address.get("customer"), address.getAll("item")];
    const gets = !inBasket && customer && gateway.variants[gateway.customers_variant];
    const [first, second] = chosen(address, gateway, gets || gateway.live);
    const names = [...new Set([first, second])].filter(Boolean);
    const k = COUNTS.includes(address.get("k")) ? address.get("k") : COUNTS[0];
    const seen = ["true", "false"].includes(address.get("seen")) ? address.get("seen") : "";
    const focused = options.contains(document.activeElement) && document.activeElement.id;
    customers.show(customer, gateway);
    fill(options, releaseChoices(gateway, first, second), h("span.gap"), [
      h("label", "Items", select("k", COUNTS.map((count) => [count, count]), k, (value) => go({ k: value }))),
      h("label", "Seen items", select("seen", SEEN, seen, (value) => go({ seen: value || null }))),
    ]);
    if (focused) (byId(focused) ?? byId("second")).focus();
    fill(remark, first === second && notice("info", `Both choices are release ${first}. `, button(".link", "Choose again", () => go({ second: null }))));

    const who = inBasket ? basket.length && { history: basket } : customer && { user_id: customer };
    const results = who ? names.map(() => null) : [];
    const draw = () => {
      const scrolled = history.querySelector(".events")?.scrollTop ?? 0;
      if (!inBasket) fill(history, historyView(customer, results, gateway.locked));
      history.querySelector(".events")?.scrollTo(0, scrolled);
      const card = (result, place) => {
        const release = { ...gateway.releases.get(names[place]), is_customers: names[place] === gets && names.length > 1 };
        return answerView(release, result, results[1 - place]?.ranked && results[1 - place], again);
      };
      answers.classList.toggle("pair", results.length === 2);
      fill(answers, who ? results.map(card) : invitation(inBasket, gateway));
    };
    draw();
    // One after the other, so that neither is timed while the other runs.
    for (const [place, release] of who ? names.entries() : []) {
      const question = { ...who, release, k: Number(k), exclude_seen: JSON.parse(seen || "null") };
      // A release that is not served has first to be checked and opened.
      const seconds = gateway.releases.get(release).roles.length ? 15 : 120;
      results[place] = await attempt("console/answer", question, signal, { seconds });
      if (signal.aborted) return;
      const untitled = results[place].basket?.filter((item) => !titled.has(item.id)) ?? [];
      for (const item of untitled) titled.set(item.id, item);
      if (untitled.length) showBasket(basket);
      draw();
    }
    if (who) byId("announcement").textContent = `Showing ${inBasket ? "the basket" : `customer ${customer}`}`;
  }

  return { element, wait, show };
}

const canOpen = (gateway, release) => release && (release.roles.length > 0 || !gateway.locked);

/** Until the user picks, the first is what the customer gets, and the second another that is served. */
function chosen(address, gateway, usual) {
  const picked = (name) => (canOpen(gateway, gateway.releases.get(address.get(name))) ? address.get(name) : null);
  const first = picked("first") ?? usual;
  const other = Object.values(gateway.variants).find((name) => name !== first);
  return [first, address.get("second") === "" ? "" : (picked("second") ?? other ?? "")];
}

function releaseChoices(gateway, first, second) {
  const all = [...gateway.releases.values()];
  const label = (release) => `${release.name} · ${release.roles.join(", ") || release.standing}${canOpen(gateway, release) ? "" : " (locked)"}`;
  const choice = (id, value, ...more) => {
    const element = select(id, [...more, ...all.map((release) => [release.name, label(release)])], value, (name) => go({ [id]: name }));
    for (const option of element.options) option.disabled = option.value !== "" && !canOpen(gateway, gateway.releases.get(option.value));
    return element;
  };
  // Opening a release costs the gateway memory, so the page offers it and the user decides.
  const newest = second === "" && all.find((release) => release.name !== first && canOpen(gateway, release));
  const offer = newest && `Compare with release ${newest.name}${newest.is_refused ? ", which the gate refused" : ""}`;
  return [
    h("label", "Release", choice("first", first)),
    h("label", "Beside", choice("second", second, ["", "none"])),
    offer && h("button.link", { id: "suggestion", type: "button", click: () => go({ second: newest.name }) }, offer),
  ];
}

function invitation(inBasket, gateway) {
  if (inBasket) return empty("Build a basket", h("p", "Add a few items to see what is recommended to a visitor who chose them."));
  return empty("Choose a customer", h("p", `Type an id${gateway.customers.length ? ", pick an example" : ""} or build a basket.`));
}
