// Keyboard shortcuts: a key clicks or focuses the element with that `data-key`. J and K move between worklist rows.

document.addEventListener("keydown", (event) => {
  if (event.ctrlKey || event.metaKey || event.altKey) return;
  if (event.target.matches("textarea, select, input:not([type=range], [type=checkbox])")) {
    if (event.key === "Escape") event.target.blur();
    return;
  }
  const key = event.key.toLowerCase();
  const rows = [...document.querySelectorAll("[data-row]")];
  const step = { j: 1, k: -1 }[key];
  const target = step
    ? rows[rows.indexOf(document.activeElement) + step]
    : document.querySelector(`[data-key="${CSS.escape(key)}"]`);
  if (!target || (event.repeat && !step)) return;
  event.preventDefault();
  if (step || target.matches("input")) target.focus();
  else target.click();
});
