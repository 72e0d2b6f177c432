// The slider through the previews, and the enlarging of an image.

const slider = document.getElementById("round");
if (slider) {
  const earlier = [...document.querySelectorAll("template")].map((template) => template.content.firstElementChild);
  const previews = [...earlier, document.querySelector(".preview")];
  slider.oninput = () => {
    const shown = document.querySelector(".preview");
    if (shown !== previews[slider.valueAsNumber]) shown.replaceWith(previews[slider.valueAsNumber]);
    prepareImages();
  };
}

function prepareImages() {
  const buttons = [...document.querySelectorAll(".enlarge")];
  buttons.forEach((button, index) => {
    // Small images keep their hard pixels, so that each stage's resolution shows.
    const image = button.firstElementChild;
    image.classList.toggle("hard", image.getAttribute("width") <= 128);
    // Tab stops only at the first image, and the arrow keys lead to the others.
    button.tabIndex = index ? -1 : 0;
    button.onkeydown = ({ key }) => buttons[index + { ArrowLeft: -1, ArrowRight: 1 }[key]]?.focus();
  });
}
prepareImages();

const dialog = document.getElementById("enlarged");
document.addEventListener("click", (event) => {
  const small = event.target.closest(".enlarge")?.firstElementChild;
  if (!small) return dialog.open && dialog.close();
  const [width, height] = [small.getAttribute("width"), small.getAttribute("height")];
  const fitting = Math.min(innerWidth - 40, ((innerHeight - 120) * width) / height);
  const large = dialog.querySelector("img");
  Object.assign(large, { src: small.src, alt: small.alt, className: small.className, width: Math.max(fitting, width) });
  const prompt = small.closest("figure").querySelector("figcaption")?.textContent;
  dialog.querySelector("p").textContent = prompt ? `${prompt} (${small.alt})` : small.alt;
  dialog.showModal();
});
