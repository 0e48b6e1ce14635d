const { stops, initial } = JSON.parse(document.getElementById("stops").textContent);
const slider = document.getElementById("conf");
const reset = document.getElementById("reset");

function showStop() {
  const stop = stops[slider.value];
  const setting = stop.conf === null ? "The recipe's thresholds" : `conf=${stop.conf.toFixed(2)}`;
  document.getElementById("setting").textContent = setting;
  slider.setAttribute("aria-valuetext", setting);
  reset.disabled = stop.conf === null;
  for (const side of ["baseline", "tuned"]) {
    ["precision", "recall", "f1", "false-positives"].forEach((name, column) => {
      const value = stop[side][column];
      const text = name === "false-positives" ? value.toFixed(2) : (value * 100).toFixed(1);
      document.getElementById(`${side}-${name}`).textContent = text;
    });
  }
}

slider.addEventListener("input", showStop);
reset.addEventListener("click", () => {
  slider.value = initial;
  showStop();
});
showStop();
