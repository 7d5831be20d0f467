// Shows the images that have an error of the chosen class and kind, and fades their other boxes.
const filters = document.getElementById("filters");

function applyFilters() {
  const [model, label, kind] = ["model", "label", "kind"].map(name => filters.elements[name].value);
  const isChosen = box =>
    (!kind || box.dataset.kind === kind) && (!label || box.dataset.labels.split(" ").includes(label));
  let shown = 0;
  for (const section of document.querySelectorAll("[data-model]")) {
    section.hidden = section.dataset.model !== model;
    for (const picture of section.querySelectorAll(".worst")) {
      const boxes = [...picture.querySelectorAll(".box")];
      boxes.forEach(box => box.classList.toggle("faded", !isChosen(box)));
      picture.hidden = !boxes.some(box => box.classList.contains("error") && isChosen(box));
      shown += !section.hidden && !picture.hidden;
    }
  }
  filters.elements.shown.value = shown === 1 ? "1 image" : `${shown} images`;
}

filters.addEventListener("change", applyFilters);
applyFilters();
