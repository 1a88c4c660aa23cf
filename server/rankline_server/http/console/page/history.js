// The panel under the choice: a customer's history, or the basket.

import { button, counted, h, itemName, placeholder } from "./dom.js";

const DAY = new Intl.DateTimeFormat("en-GB", { dateStyle: "medium", timeZone: "UTC" });

const heading = (title, aside) => h("header", h("h2", title), aside);
const hint = (...text) => h("p.hint", ...text);

/** `results` has an answer, a problem or nothing yet for each release. */
export function historyView(customer, results, locked) {
  if (locked) return [heading("History"), hint("Customers, histories and releases that are not served are hidden. ", locked)];
  if (customer === null) return [heading("History"), hint("A customer's events appear here.")];
  const answers = results.filter((result) => result?.history);
  if (!answers.length) {
    const waiting = results.includes(null);
    return [heading("History"), waiting ? placeholder(8) : hint("The history could not be read.")];
  }
  // Each release has its own snapshot, and a newer one usually knows more.
  const fullest = answers.reduce((a, b) => (b.history.count > a.history.count ? b : a));
  const { events, count, posted, read } = fullest.history;
  if (!count) {
    return [heading("History"), hint("No events are known for “", h("bdi", customer), "”.")];
  }
  const other = answers.find((answer) => answer.history.count !== count);
  const facts = [
    other && `These are release ${fullest.release}'s; release ${other.release} knows ${other.history.count}.`,
    posted > 0 && `${counted(posted, "event")} came through the gateway.`,
    read > 0 && read < count && `Retrieval reads the latest ${read}.`,
  ].filter(Boolean);
  return [
    heading(["History of ", h("bdi", customer)], h("span.aside", counted(count, "event"))),
    facts.length > 0 && hint(facts.join(" ")),
    h(
      "ol.events",
      { tabindex: 0, "aria-label": "Events, newest first" },
      eventRows(events),
      events.length < count && h("li.day", `and ${counted(count - events.length, "earlier event")}`),
    ),
  ];
}

function eventRows(events) {
  const days = events.map((event) => (event.time === null ? null : DAY.format(event.time * 1000)));
  return events.flatMap((event, place) => [
    days[place] && days[place] !== days[place - 1] && h("li.day", days[place]),
    h(
      "li",
      { "data-item": event.id },
      itemName(event, event.type && h("bdi.tag", event.type), event.posted && h("span.tag.posted", "posted")),
    ),
  ]);
}

export function basketView(basket, change) {
  if (!basket.length) return [heading("Basket"), hint("Search above to add items.")];
  const row = (item, place) => {
    const remove = button(".remove", "×", (event) => {
      // The second click of a double one would land on the next item's button.
      if (event.detail < 2) change(basket.filter((_, at) => at !== place));
    });
    remove.setAttribute("aria-label", `Remove ${item.title ?? item.id}`);
    return h("li", { "data-item": item.id }, itemName(item), remove);
  };
  return [
    heading("Basket", button(".link", "Empty it", () => change([]))),
    hint("The model reads it as a history, oldest first."),
    h("ol.events", basket.map(row)),
  ];
}
