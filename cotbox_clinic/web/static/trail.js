// The trail page's form: keyboard shortcuts, confirmations, and the guard for unsaved input.

const getElement = (id) => document.getElementById(id);
const form = getElement("review"), keyPrompt = getElement("key-prompt"), note = form.elements.comment;
let isLeaving = false;
let pendingShortcut = null; // A shortcut that waits for Enter: { key, element }.

function hasUnsavedInput() {
  const isModified = (field) =>
    field.type === "radio" ? field.checked !== field.defaultChecked : field.value !== field.defaultValue;
  return "unsaved" in form.dataset || [...form.querySelectorAll("input, textarea")].some(isModified);
}

function updateUnsavedIndicator() {
  if (getElement("unsaved")) getElement("unsaved").hidden = !hasUnsavedInput();
}

function setPendingShortcut(shortcut) {
  pendingShortcut?.element.classList.remove("pending-shortcut");
  pendingShortcut = shortcut;
  pendingShortcut?.element.classList.add("pending-shortcut");
  keyPrompt.hidden = !pendingShortcut;
  keyPrompt.textContent = pendingShortcut ? `Press Enter to confirm ${pendingShortcut.key.toUpperCase()}, or Esc to cancel.` : "";
}

function handleKeyInField(event) {
  if (event.key === "Escape") event.target.blur();
  if (event.key === "Enter" && event.target.dataset.enter && !event.isComposing) {
    event.preventDefault();
    getElement(event.target.dataset.enter).click();
  }
}

// A letter alone does nothing, as it may be the start of a sentence: it takes Enter to make it a shortcut.
// Any other text goes to the internal note.
function handleKeyOutsideField(event) {
  const previous = pendingShortcut, element = document.querySelector(`[data-key="${CSS.escape(event.key.toLowerCase())}"]`);
  const isText = event.key.length === 1 || ["Dead", "Process"].includes(event.key);
  setPendingShortcut(null);
  if (previous && event.key === "Enter") {
    event.preventDefault();
    if (previous.element.matches("input:not([type=radio])")) previous.element.focus();
    else previous.element.click();
  } else if (!previous && element) {
    event.preventDefault();
    setPendingShortcut({ key: event.key, element });
  } else if (note && isText && (previous || event.key !== " ")) {
    note.value += previous?.key ?? "";
    note.focus();
    note.setSelectionRange(note.value.length, note.value.length);
  }
}

document.addEventListener("keydown", (event) => {
  if (event.ctrlKey || event.metaKey || event.altKey || event.key === "Shift") return;
  if (event.target.matches("textarea, input:not([type=range], [type=radio])")) handleKeyInField(event);
  else handleKeyOutsideField(event);
});
document.addEventListener("pointerdown", () => setPendingShortcut(null));

form.addEventListener("submit", (event) => {
  const question = event.submitter?.dataset.confirm;
  if (question && !confirm(question)) event.preventDefault();
  else isLeaving = true;
});
form.addEventListener("input", () => {
  isLeaving = false;
  updateUnsavedIndicator();
});
getElement("discard")?.addEventListener("click", () => (isLeaving = true));

addEventListener("beforeunload", (event) => {
  if (!isLeaving && hasUnsavedInput()) event.preventDefault();
});
addEventListener("signed-out", (event) => {
  if (!hasUnsavedInput()) return;
  event.preventDefault();
  form.requestSubmit();
});

updateUnsavedIndicator();
