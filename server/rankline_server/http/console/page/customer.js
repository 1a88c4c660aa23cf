// Chooses a customer: by id, or from a few examples.

import { go } from "./address.js";
import { counted, fill, h } from "./dom.js";

export function customerForm() {
  const attributes = { id: "customer", autocomplete: "off", spellcheck: "false", placeholder: "Customer id", "aria-label": "Customer id" };
  const input = h("input", { ...attributes, "data-first": "" });
  const examples = h("div.chips", { id: "examples", role: "group", "aria-label": "Example customers" });
  const submit = (event) => {
    event.preventDefault();
    go({ customer: input.value.trim() || null });
  };
  let shown;
  return {
    element: h("form", { submit }, h("div.row", input, h("button.primary", "Show")), examples),
    show(customer, gateway) {
      if (customer !== shown) input.value = (shown = customer) ?? "";
      const example = ({ id, events }) =>
        h("button", { type: "button", value: id, title: counted(events, "event"), "aria-pressed": String(id === customer), click: () => go({ customer: id }) }, h("bdi", id));
      fill(examples, gateway.customers.map(example));
    },
  };
}
