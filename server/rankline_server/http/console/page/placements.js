// Tries a placement's rules on a real customer, and saves them.

import { go } from "./address.js";
import { attempt } from "./api.js";
import { customerForm } from "./customer.js";
import { card, empty, failure, field, fill, h, itemName, notice, select, table } from "./dom.js";
import { rulesForm } from "./rules.js";

const REASONS = {
  pinned: "Pinned",
  boosted: "Boosted",
  trending: "Trending",
  predicted: "Predicted from the whole history",
  bought_before: "Bought before",
  seen_before: "Seen before",
  follows: "Often follows ",
  goes_with: "Goes with ",
  similar: "Similar to ",
};

export function placementsView() {
  const customers = customerForm();
  const rules = rulesForm((fields) => go({ rules: JSON.stringify(fields) }));
  const name = h("input", { id: "placement-name", required: "", pattern: "[A-Za-z0-9_\\-]{1,64}", title: "Letters, digits, - and _", autocomplete: "off" });
  const saveButton = h("button.primary", "Save");
  const [choice, outcome, result] = [h("div"), h("div", { id: "saved", role: "status" }), h("div", { id: "trial" })];
  let fields = {};
  let shownName;
  let stored = {};
  let justSaved = null;

  async function save(event) {
    event.preventDefault();
    const isAnother = name.value !== shownName && Object.hasOwn(stored, name.value);
    if (isAnother) return fill(outcome, notice("error", `There is a placement ${name.value} already. Open it to change it, or choose another name.`));
    const reply = await attempt(`v1/placements/${encodeURIComponent(name.value)}`, fields, null, { method: "PUT" });
    if (reply instanceof Error) return fill(outcome, notice("error", reply.message));
    go({ name: (justSaved = name.value), rules: null });
  }

  const editor = card("Placement", null, choice, rules.element, h("form.fields", { submit: save }, field("Name", name), saveButton), outcome);
  const element = h("div.panels.two", h("div.stack", card("Try it on", null, customers.element), editor), result);

  async function show({ address, gateway, signal, again }) {
    const customer = address.get("customer");
    customers.show(customer, gateway);
    const listing = await attempt("v1/placements", null, signal);
    if (signal.aborted) return;
    if (listing instanceof Error) return fill(result, failure(listing, again));
    stored = listing.placements;
    const chosen = Object.hasOwn(stored, address.get("name")) ? address.get("name") : "";
    const draft = parsed(address.get("rules"));
    fields = draft ?? stored[chosen] ?? {};
    if (chosen !== shownName) name.value = shownName = chosen;
    const names = [["", "A new placement"], ...Object.keys(stored).map((each) => [each, each])];
    fill(choice, field("Open", select("placement", names, chosen, (value) => go({ name: value || null, rules: null }))));
    rules.show(fields, gateway.attributes);
    saveButton.disabled = Boolean(gateway.locked);
    const state = gateway.locked ? "Saving takes a write key." : draft && "These rules are not saved.";
    fill(outcome, justSaved ? notice("success", `Saved. Requests that name the placement ${justSaved} follow these rules now.`) : state && h("p.hint", state));
    justSaved = null;
    if (!customer) return fill(result, empty("Choose a customer", h("p", "Their list appears here, with the rules and the reasons.")));
    result.ariaBusy = "true";
    const trial = await attempt("console/trial", { user_id: customer, fields }, signal);
    if (signal.aborted) return;
    result.ariaBusy = "false";
    fill(result, trial instanceof Error ? failure(trial, again) : trialView(customer, trial, fields));
  }

  return { element, show, wait: () => (result.ariaBusy = "true") };
}

function parsed(text) {
  try {
    return JSON.parse(text)?.constructor === Object ? JSON.parse(text) : null;
  } catch {
    return null;
  }
}

function trialView(customer, { plain, ruled, release, variant, source }, { k: wanted = 10, pin = [] }) {
  const before = new Map(plain.map((item, at) => [item.id, at + 1]));
  const reason = ({ kind, item }) => h("span.reason", REASONS[kind] ?? kind, item && h("bdi", item.title || item.id));
  const row = (item, at) => ({
    "data-item": item.id,
    class: !before.has(item.id) && "differs",
    cells: [at + 1, [itemName(item), reason(item.reason)], before.get(item.id) ?? h("span.only", "new")],
  });
  const gone = plain.filter((item) => !ruled.some((other) => other.id === item.id));
  return card(
    ["The list of ", h("bdi", customer)],
    h("bdi", `Release ${release} · ${variant}`),
    source === "popular" && notice("info", "The release knows no events of this customer, so it starts from popular items."),
    ruled.length < wanted && notice("warning", `The rules leave only ${ruled.length} of ${wanted} items.`),
    pin.map(({ id }) => !ruled.some((item) => item.id === String(id)) && notice("warning", "The pinned item ", h("bdi", id), " is not in the list. It is unknown, unavailable or already seen, or a rule leaves it out.")),
    table("With the rules", ["#", "Item, and why", "#Without rules"], ruled.map(row)),
    gone.length > 0 && h("div", { id: "gone" }, table("Pushed out", ["Pushed out by the rules", "#Was"], gone.map((item) => ({ cells: [itemName(item), before.get(item.id)] })))),
  );
}
