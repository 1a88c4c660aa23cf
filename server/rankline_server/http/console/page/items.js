// One item: its attributes, whether it is offered, what is like it and what goes with it.

import { go } from "./address.js";
import { attempt } from "./api.js";
import { button, card, empty, failure, fill, h, itemName, notice, placeholder, table } from "./dom.js";
import { itemSearch } from "./search.js";

export function itemsView() {
  const found = h("div.whole.panels", { id: "item" });
  const element = h("div.panels", h("div.whole.card.panel", itemSearch((item) => go({ id: item.id }))), found);

  async function show({ address, gateway, signal, again }) {
    const id = address.get("id");
    if (id === null) return fill(found, empty("Look up an item", h("p", "Search above, or click an item in any list.")));
    fill(found, placeholder(6));
    const item = await attempt("console/item", { id }, signal);
    if (signal.aborted) return;
    if (item instanceof Error) return fill(found, failure(item, again));
    fill(found, facts(item, gateway, again), near("similar", "Similar items", item.similar), near("together", "Goes with it", item.together));
  }

  return { element, show };
}

function facts(item, gateway, again) {
  const problem = h("div");
  const change = async () => {
    const reply = await attempt("v1/items", { items: [{ item_id: item.id, available: !item.available }] }, null, { method: "PUT" });
    if (reply instanceof Error) fill(problem, notice("error", reply.message));
    else again();
  };
  const toggle = button("", item.available ? "Mark as unavailable" : "Mark as available", change);
  toggle.disabled = Boolean(gateway.locked);
  const state = item.withdrawn ? "Withdrawn: the latest item file lacks it." : item.available ? "Available." : "Unavailable: it is in no list.";
  const attributes = Object.entries(item.attributes).map(([name, value]) => ({ cells: [h("bdi", name), h("bdi", [value].flat().join(", "))] }));
  return card(
    h("bdi", item.title || item.id),
    item.title && h("bdi", item.id),
    notice(item.available ? "success" : "warning", state, item.is_new && " It is new, and the models have not learned it yet."),
    attributes.length ? table("Attributes", ["Attribute", "Value"], attributes) : h("p.hint", "It has no attributes. They come from an item file."),
    !item.withdrawn && h("div.row", toggle, gateway.locked && h("span.hint", "Changes take a write key.")),
    problem,
  );
}

function near(name, title, { source, items }) {
  const rows = items.map((item, at) => ({ "data-item": item.id, cells: [at + 1, itemName(item)] }));
  return h("div", { id: name }, card(title, source === "popular" && "Too little is known, so these are popular", table(title, ["#", "Item"], rows)));
}
