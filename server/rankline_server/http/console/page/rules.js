// A placement's fields as a form. Whatever the form has no control for is edited as JSON.

import { button, field, fill, h, notice, select } from "./dom.js";

const NUMBERS = [
  ["k", "Items", { min: 1, max: 1000, placeholder: 10 }],
  ["max_seen", "Most already seen", { min: 0, placeholder: "any" }],
  ["diversity", "Diversity, 0 to 1", { min: 0, max: 1, step: 0.1, placeholder: 0 }],
];
const adding = (fields, name, entry) => ({ [name]: [...(fields[name] ?? []), entry] });
// For each kind of rule: its label, what it is about, what its amount is, and the fields that it adds.
const KINDS = {
  filter: ["Only items with", "value", null, (f, a, v) => ({ filter: { ...f.filter, [a]: [...(Array.isArray(f.filter?.[a]) ? f.filter[a] : []), v] } })],
  boost: ["Boost or bury", "value", ["Factor", 2], (f, a, v, n) => adding(f, "boost", { filter: { [a]: [v] }, factor: n })],
  max_per: ["Cap by", "attribute", ["At most", 2], (f, a, _, n) => ({ max_per: { ...f.max_per, [a]: n } })],
  pin: ["Pin an item", "item", ["Position", 1], (f, _, v, n) => adding(f, "pin", { id: v, position: n })],
  exclude: ["Leave out an item", "item", null, (f, _, v) => adding(f, "exclude", v)],
};

const values = (condition) => (Array.isArray(condition) ? condition.join(" or ") : JSON.stringify(condition));
const matching = (filter) => Object.entries(filter ?? {}).map(([name, condition]) => `${name} is ${values(condition)}`).join(" and ");
const WORDS = {
  filter: (condition, name) => `Only items whose ${matching({ [name]: condition })}`,
  boost: (boost) => `${boost?.factor < 1 ? "Bury" : "Boost"} by ${boost?.factor} where ${matching(boost?.filter)}`,
  max_per: (most, name) => `At most ${most} for each ${name}`,
  pin: (pin) => `Pin ${pin?.id} at position ${pin?.position}`,
  exclude: (id) => `Leave out ${id}`,
};

/** `change` gets the new fields. */
export function rulesForm(change) {
  const [list, adder, mistake] = [h("ul.rules", { id: "rules" }), h("div"), h("div")];
  let fields = {};
  let attributes = null;
  const set = (changed) => change(Object.fromEntries(Object.entries({ ...fields, ...changed }).filter(([, value]) => value !== null)));
  const numbers = NUMBERS.map(([name, , limits]) =>
    h("input", { id: `rule-${name}`, type: "number", ...limits, change: ({ target }) => set({ [name]: target.value === "" ? null : Number(target.value) }) }),
  );
  const json = h("textarea", { id: "rules-json", spellcheck: "false", "aria-label": "The placement as JSON", change: parse });

  function parse() {
    try {
      const parsed = JSON.parse(json.value);
      if (parsed?.constructor !== Object) throw new SyntaxError("It must be an object.");
      change(parsed);
    } catch (error) {
      fill(mistake, notice("error", `That is not a placement's JSON. ${error.message}`));
    }
  }

  function showAdder(kind) {
    const [, about, amount, added] = KINDS[kind];
    const kinds = Object.entries(KINDS).filter(([, its]) => attributes.length || its[1] === "item");
    const attribute = select("rule-attribute", attributes.map((name) => [name, name]), attributes[0]);
    const value = h("input", { id: "rule-value", required: "", autocomplete: "off" });
    const number = h("input", { id: "rule-amount", type: "number", step: "any", required: "", value: amount?.[1] });
    const submit = (event) => {
      event.preventDefault();
      set(added(fields, attribute.value, value.value.trim(), Number(number.value)));
      value.value = "";
    };
    fill(
      adder,
      h(
        "form.fields",
        { submit },
        field("New rule", select("rule-kind", kinds.map(([name, [label]]) => [name, label]), kind, showAdder)),
        about !== "item" && field("Attribute", attribute),
        about !== "attribute" && field(about === "item" ? "Item id" : "Value", value),
        amount && field(amount[0], number),
        h("button", "Add"),
      ),
    );
  }

  function rule(name, key, entry) {
    const remove = (event) => {
      const rest = Object.entries(fields[name]).filter(([other]) => other !== key);
      const kept = Array.isArray(fields[name]) ? rest.map(([, each]) => each) : Object.fromEntries(rest);
      if (event.detail < 2) set({ [name]: rest.length ? kept : null });
    };
    const cross = button(".remove", "×", remove);
    cross.setAttribute("aria-label", "Remove this rule");
    return h("li", h("bdi", WORDS[name](entry, key)), cross);
  }

  return {
    element: h("div.stack", h("div.fields", NUMBERS.map(([, label], at) => field(label, numbers[at]))), list, adder, h("details", h("summary", "As JSON"), json), mistake),
    show(given, names) {
      fields = given;
      if (String(names) !== String(attributes) || !attributes) {
        attributes = names;
        showAdder(names.length ? "filter" : "pin");
      }
      NUMBERS.forEach(([name], at) => (numbers[at].value = fields[name] ?? ""));
      fill(list, Object.keys(WORDS).map((name) => Object.entries(fields[name] ?? {}).map(([key, entry]) => rule(name, key, entry))));
      json.value = JSON.stringify(fields, null, 1);
      fill(mistake);
    },
  };
}
