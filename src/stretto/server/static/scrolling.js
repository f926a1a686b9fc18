// Keeps the end of the conversation in view as it grows, until the user scrolls away from it.

import { byId } from "./dom.js";

const AT_END_PX = 4;

const scroller = document.querySelector("main");
let isFollowing = true;
let isHeld = false; // A button or a selection must not move away under the pointer.
let lastTop = 0;

const isAtEnd = () =>
  scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight <= AT_END_PX;

function update() {
  if (isFollowing && !isHeld) {
    scroller.scrollTop = scroller.scrollHeight;
    lastTop = scroller.scrollTop;
  }
  byId("to-end").hidden = isFollowing || isAtEnd();
}

export function follow() {
  isFollowing = true;
  update();
}

/** Leaves the view where it is, as when the user unfolds something in order to read it. */
export function stopFollowing() {
  isFollowing = false;
}

function release() {
  if (!isHeld) return;
  isHeld = false;
  if (!getSelection().isCollapsed && !isAtEnd()) isFollowing = false;
  requestAnimationFrame(update); // after the click
}

scroller.addEventListener("scroll", () => {
  if (isAtEnd()) isFollowing = true;
  else if (scroller.scrollTop < lastTop) isFollowing = false;
  lastTop = scroller.scrollTop;
  byId("to-end").hidden = isFollowing;
});

// A gentle scroll starts with steps that are too small to leave the end.
scroller.addEventListener(
  "wheel",
  ({ deltaX, deltaY }) => {
    if (deltaY < -Math.abs(deltaX) && scroller.scrollTop > 0) isFollowing = false;
  },
  { passive: true },
);

scroller.addEventListener("pointerdown", ({ button }) => (isHeld = button === 0));
for (const name of ["pointerup", "pointercancel", "blur"]) addEventListener(name, release);

const observer = new ResizeObserver(update);
observer.observe(scroller);
observer.observe(byId("conversation"));
byId("to-end").addEventListener("click", follow);
