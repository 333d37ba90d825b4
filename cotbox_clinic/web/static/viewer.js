// The image viewer: full image, crop, epoch slider and box drawing. A box is [x1, y1, x2, y2] in stored pixels.

const getElement = (id) => document.getElementById(id);
const steps = JSON.parse(document.querySelector(".viewer").dataset.steps);
const fullImage = getElement("full-image"), crop = getElement("crop"), slider = getElement("step");
const boxInput = document.querySelector("input[name=box]");
const { width: columns, height: rows } = fullImage.viewBox.baseVal;

// The rendered image has the true aspect ratio, which differs from columns / rows for non-square pixels.
const image = new Image();
image.src = getElement("rendered-image").getAttribute("href");
await image.decode();

function setRectangle(rectangle, box) {
  const [x1, y1, x2, y2] = box ?? [0, 0, 0, 0];
  for (const [name, value] of Object.entries({ x: x1, y: y1, width: x2 - x1, height: y2 - y1 })) {
    rectangle.setAttribute(name, value);
  }
}

function setViewBox(svg, [x1, y1, x2, y2]) {
  svg.setAttribute("viewBox", `${x1} ${y1} ${x2 - x1} ${y2 - y1}`);
  const aspectRatio = (((x2 - x1) / columns) * image.width) / (((y2 - y1) / rows) * image.height);
  svg.style.setProperty("--aspect-ratio", aspectRatio);
}

function showStep() {
  const step = steps[slider.value];
  setRectangle(getElement("box"), step.box);
  setRectangle(getElement("crop-box"), step.crop_box);
  // The report's regions: a bilateral finding has one for each side.
  getElement("side-boxes").style.display = step === steps.at(-1) ? "" : "none";
  crop.style.display = step.box ? "" : "none";
  getElement("no-box").hidden = Boolean(step.box);
  getElement("crop-box-legend").hidden = !step.crop_box;
  if (step.box) setViewBox(crop, step.box);
  getElement("step-title").textContent = step.title;
  getElement("step-answers").textContent = step.answers;
}

function showDrawnBox() {
  const box = (boxInput.value.match(/\d+/g) ?? []).map(Number);
  setRectangle(getElement("drawn"), box.length === 4 && box[0] < box[2] && box[1] < box[3] ? box : null);
}

function getPixelPosition(event) {
  const { left, top, width, height } = fullImage.getBoundingClientRect();
  const toPixel = (fraction, size) => Math.round(Math.min(Math.max(fraction, 0), 1) * size);
  return [toPixel((event.clientX - left) / width, columns), toPixel((event.clientY - top) / height, rows)];
}

fullImage.addEventListener("pointerdown", (downEvent) => {
  if (downEvent.button !== 0) return;
  const [x, y] = getPixelPosition(downEvent);
  fullImage.setPointerCapture(downEvent.pointerId);
  fullImage.onpointermove = (moveEvent) => {
    const [toX, toY] = getPixelPosition(moveEvent);
    // Ignore drags shorter than 5 CSS pixels, and empty boxes.
    if (Math.hypot(moveEvent.clientX - downEvent.clientX, moveEvent.clientY - downEvent.clientY) < 5 || toX === x || toY === y) return;
    boxInput.value = [Math.min(x, toX), Math.min(y, toY), Math.max(x, toX), Math.max(y, toY)].join(" ");
    boxInput.dispatchEvent(new Event("input", { bubbles: true }));
  };
});
fullImage.addEventListener("lostpointercapture", () => (fullImage.onpointermove = null));

document.addEventListener("keydown", (event) => {
  const step = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
  if (!step || event.altKey || event.metaKey || event.target.matches("input, textarea")) return;
  slider.stepUp(step);
  showStep();
});
slider.addEventListener("input", showStep);
boxInput.addEventListener("input", showDrawnBox);

setViewBox(fullImage, [0, 0, columns, rows]);
showStep();
showDrawnBox();
