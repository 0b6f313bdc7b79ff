"use strict";

const explorer = document.getElementById("explorer");

for (const choice of document.querySelectorAll(".chooser input")) {
  choice.addEventListener("change", () => {
    document.querySelectorAll(`[data-group="${choice.name}"]`).forEach((panel, index) => {
      panel.hidden = index !== Number(choice.value);
    });
    if (choice.name === "perturbation") explorer.dataset.sheet = choice.value;
  });
}

if (explorer) {
  const offsets = JSON.parse(explorer.dataset.offsets);
  const sliders = [...explorer.querySelectorAll("input")];
  const decoded = document.getElementById("decoded");
  const signed = (offset) => (offset < 0 ? "−" : "+") + Math.abs(offset).toFixed(2);

  const show = (element) => {
    for (const [index, slider] of sliders.entries()) {
      if (index !== element) slider.value = slider.defaultValue;
      slider.setAttribute("aria-valuetext", signed(offsets[slider.value]));
      slider.parentElement.style.setProperty("--column", slider.value);
      slider.parentElement.classList.toggle("active", index === element);
    }
    const column = sliders[element].value;
    decoded.style.setProperty("--row", element);
    decoded.style.setProperty("--column", column);
    document.getElementById("moved").value = `element ${element}: ${signed(offsets[column])}`;
  };

  sliders.forEach((slider, element) => {
    slider.addEventListener("input", () => show(element));
    slider.parentElement.querySelector(".strip").addEventListener("click", (event) => {
      slider.value = Math.floor((event.offsetX / event.target.clientWidth) * offsets.length);
      slider.focus({ preventScroll: true });
      show(element);
    });
  });
}
