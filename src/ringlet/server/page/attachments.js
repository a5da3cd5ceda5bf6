// A message's files: a picture is `{ name, url }` with a data URL, and a text file is `{ name, text }`.

import { element, icon, iconButton } from "./dom.js";

const MAX_PICTURE_BYTES = 50 << 20, MAX_TEXT_BYTES = 8 << 20;
const MAX_SIDE = 2048; // A larger picture is scaled down, since every later request carries it again.

export const isPicture = (file) => file.type.startsWith("image/") && file.type !== "image/svg+xml";

export async function readAttachment(file) {
  const limit = isPicture(file) ? MAX_PICTURE_BYTES : MAX_TEXT_BYTES;
  if (file.size > limit) throw new Error(`${file.name} is over ${limit >> 20} MiB. Attach a smaller file.`);
  return { name: file.name, ...(isPicture(file) ? { url: await readPicture(file) } : { text: await readText(file) }) };
}

async function readText(file) {
  try {
    const text = new TextDecoder("utf-8", { fatal: true }).decode(await file.arrayBuffer());
    if (!text.includes("\0")) return text.replace(/\r\n?/g, "\n");
  } catch {
    // The message below covers this too.
  }
  throw new Error(`${file.name} is neither a picture nor UTF-8 text. Save it as one of them.`);
}

// Drawing the picture also applies its EXIF rotation, and gives any format that the browser reads as PNG or JPEG.
async function readPicture(file) {
  const bitmap = await createImageBitmap(file).catch(() => {
    throw new Error(`${file.name} is damaged, or of a kind that this browser cannot read. Save it as PNG or JPEG.`);
  });
  const scale = Math.min(1, MAX_SIDE / Math.max(bitmap.width, bitmap.height));
  const [width, height] = [bitmap.width, bitmap.height].map((side) => Math.max(1, Math.round(side * scale)));
  const canvas = element("canvas", { width, height });
  Object.assign(canvas.getContext("2d"), { imageSmoothingQuality: "high" }).drawImage(bitmap, 0, 0, width, height);
  return canvas.toDataURL(file.type === "image/jpeg" ? file.type : "image/png", 0.92);
}

// With `onRemove`, each item has a button, which calls it with the other attachments.
export function attachmentViews(attachments, onRemove) {
  return attachments.map(({ name, url }, index) => {
    const parts = url ? [element("img", { src: url, alt: name })] : [icon("file"), element("span", {}, name)];
    const remove = onRemove && iconButton("close", `Remove ${name}`, () => onRemove(attachments.toSpliced(index, 1)));
    return element("li", { title: name, className: url ? "picture" : "file" }, ...parts, remove);
  });
}
