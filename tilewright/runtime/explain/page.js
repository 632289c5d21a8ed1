"use strict";
const what = document.getElementById("what");
let pinned = null;

function show(target) {
  const line = target.closest(".line");
  if (!line) return;
  document.querySelectorAll(".current").forEach((each) => each.classList.remove("current"));
  line.classList.add("current");
  document.querySelectorAll("aside section").forEach((each) => (each.hidden = each.id !== line.dataset.ptx));

  // Between values the last picture stays, so that it survives the pointer's way to the panel.
  const id = target.closest("[data-note]")?.dataset.note;
  if (!id) return;
  const note = document.getElementById(id);
  const shows = note.dataset.shows.split(" ");
  document.querySelectorAll(`[data-note="${id}"]`).forEach((each) => each.classList.add("current"));
  what.replaceChildren(note.lastElementChild.cloneNode(true));
  for (const picture of document.getElementById("pictures").children) {
    picture.hidden = !shows.includes(picture.id);
    picture.style.order = shows.indexOf(picture.id);
  }
}

const main = document.querySelector("main");
main.addEventListener("mouseover", (event) => pinned || show(event.target));
main.addEventListener("focusin", (event) => show(event.target));
main.addEventListener("click", (event) => {
  const target = event.target.closest("[data-note], .line");
  pinned = target === pinned ? null : target;
  show(event.target);
});
document.addEventListener("keydown", (event) => {
  if (event.key === "Escape") pinned = null;
});
