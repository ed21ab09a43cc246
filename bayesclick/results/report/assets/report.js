"use strict";

// A sortable unit is a whole <tbody> where rows open to details, and otherwise one row.
const unitsOf = (table) => [...(table.classList.contains("opens") ? table.tBodies : table.tBodies[0].rows)];
const cellsOf = (unit) => (unit.rows ? unit.rows[0] : unit).cells;

function sortBy(table, heading) {
  const numeric = heading.classList.contains("number");
  const before = heading.getAttribute("aria-sort");
  const descending = before ? before === "ascending" : numeric;
  for (const other of heading.parentNode.cells) other.removeAttribute("aria-sort");
  heading.setAttribute("aria-sort", descending ? "descending" : "ascending");
  const order = new Intl.Collator(undefined, { numeric: true });
  const cell = (unit) => cellsOf(unit)[heading.cellIndex];
  const compare = numeric
    ? (a, b) => cell(a).dataset.value - cell(b).dataset.value
    : (a, b) => order.compare(cell(a).textContent.trim(), cell(b).textContent.trim());
  const units = unitsOf(table).sort((a, b) => (descending ? -1 : 1) * compare(a, b));
  for (const unit of units) unit.parentNode.append(unit);
}

for (const table of document.querySelectorAll("table.sorts")) {
  for (const heading of table.tHead.rows[0].cells) {
    heading.addEventListener("click", () => sortBy(table, heading));
  }
}

for (const button of document.querySelectorAll("button.opener")) {
  const details = button.closest("tbody").rows[1];
  const show = (open) => {
    details.hidden = !open;
    button.setAttribute("aria-expanded", open);
  };
  show(button.getAttribute("aria-expanded") === "true");
  button.closest("tr").addEventListener("click", () => show(details.hidden));
}

for (const input of document.querySelectorAll("input[data-filters]")) {
  const units = unitsOf(document.getElementById(input.dataset.filters));
  const words = units.map((unit) =>
    [...unit.querySelectorAll("bdi")].map((text) => text.textContent.toLowerCase()).join("\n"),
  );
  input.addEventListener("input", () => {
    const wanted = input.value.trim().toLowerCase();
    units.forEach((unit, i) => (unit.hidden = !words[i].includes(wanted)));
    const shown = units.filter((unit) => !unit.hidden).length;
    input.nextElementSibling.textContent = wanted ? `${shown} of ${units.length}` : "";
  });
}
