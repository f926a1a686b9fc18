// From a user's file to an attachment: { id, name, kind } and its contents.

import { postJson, ServerError } from "./api.js";
import { newId } from "./database.js";
import { fromTemplate } from "./dom.js";

export const PICTURE_URL = /^data:image\/(png|jpeg|webp|gif);base64,/;

const MAX_TEXT_BYTES = 4 << 20;
const MAX_PICTURE_BYTES = 64 << 20;
// A picture beyond either of these is shrunk. No vision tower gains from more.
const MAX_SIDE = 2048;
const MAX_UNCHANGED_BYTES = 1 << 20;
const JPEG_QUALITY = 0.9;

function dataUrlOf(file) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(reader.error);
    reader.readAsDataURL(file);
  });
}

/** The picture as a JPEG on white. The browser has already applied its EXIF rotation. */
function shrunk(bitmap) {
  const scale = Math.min(1, MAX_SIDE / Math.max(bitmap.width, bitmap.height));
  const canvas = document.createElement("canvas");
  canvas.width = Math.max(1, Math.round(bitmap.width * scale));
  canvas.height = Math.max(1, Math.round(bitmap.height * scale));
  const context = canvas.getContext("2d");
  context.fillStyle = "white";
  context.fillRect(0, 0, canvas.width, canvas.height);
  context.imageSmoothingQuality = "high";
  context.drawImage(bitmap, 0, 0, canvas.width, canvas.height);
  return canvas.toDataURL("image/jpeg", JPEG_QUALITY);
}

async function readPicture(file) {
  if (file.size > MAX_PICTURE_BYTES) throw new Error(`${file.name} is larger than 64 MiB.`);
  const bitmap = await createImageBitmap(file).catch(() => {
    throw new Error(`${file.name} cannot be read as a picture. Use PNG, JPEG, WebP or GIF.`);
  });
  try {
    const isSmall =
      file.size <= MAX_UNCHANGED_BYTES && Math.max(bitmap.width, bitmap.height) <= MAX_SIDE;
    const unchanged = isSmall ? await dataUrlOf(file) : "";
    return PICTURE_URL.test(unchanged) ? unchanged : shrunk(bitmap);
  } finally {
    bitmap.close();
  }
}

/** The server decodes it, so that a file reads the same here as on the command line. */
async function readText(file) {
  if (file.size > MAX_TEXT_BYTES) throw new Error(`${file.name} is larger than 4 MiB.`);
  if (!file.size) throw new Error(`${file.name} is empty.`);
  try {
    return (await postJson("/ui/text", file)).text;
  } catch (error) {
    if (!(error instanceof ServerError)) throw error;
    throw new Error(`${file.name} cannot be attached. ${error.message}`);
  }
}

/** Returns the attachment and its contents, or throws an error that names the file. */
export async function readAttachment(file) {
  const isPicture = file.type.startsWith("image/") && file.type !== "image/svg+xml";
  const data = await (isPicture ? readPicture(file) : readText(file));
  return [{ id: newId(), name: file.name, kind: isPicture ? "picture" : "text" }, data];
}

/** A question with its attachments, as the content of one of OpenAI's messages. */
export function contentOf({ question, attachments }, files) {
  const pictures = [];
  const texts = [];
  for (const { id, name, kind } of attachments) {
    const data = files.get(id);
    if (kind === "picture") pictures.push({ type: "image_url", image_url: { url: data } });
    else texts.push(`<file name=${JSON.stringify(name)}>\n${data.replace(/\n$/, "")}\n</file>`);
  }
  const text = [...texts, question].filter(Boolean).join("\n\n");
  if (!pictures.length) return text;
  return text ? [...pictures, { type: "text", text }] : pictures;
}

/** A thumbnail for a picture, or a file's name. With `onRemove`, it has a button for that. */
export function attachmentChip({ name, kind }, data, onRemove) {
  const chip = fromTemplate("attachment-template");
  chip.classList.add(kind);
  chip.title = name;
  chip.querySelector("span").textContent = name;
  const image = chip.querySelector("img");
  if (kind === "picture") Object.assign(image, { src: data, alt: name });
  else image.remove();
  const button = chip.querySelector("button");
  button.ariaLabel = `Remove ${name}`;
  if (onRemove) button.addEventListener("click", onRemove);
  else button.remove();
  return chip;
}
