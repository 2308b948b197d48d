// Reads images from files, and shows those that go with a message.

import { element, iconButton, warn } from "./dom.js";

const SENT_AS_THEY_ARE = ["image/png", "image/jpeg", "image/webp", "image/gif"];
const MOST_CHARACTERS = 2 << 20; // Every image is sent again with each later message.
const LONGEST_SIDE = 2048; // of one that is made smaller

export const thumbnail = (src) => element("img", { src, alt: "An attached image" });

/** Holds the images of a message that is being written, each with a button to remove it. */
export class Attachments {
  #reading = Promise.resolve();

  constructor(root, urls = []) {
    this.root = root;
    for (const url of urls) this.#show(url);
  }

  add(files) {
    for (const file of files) {
      this.#reading = this.#reading
        .then(async () => this.#show(await dataUrlOf(file)))
        .catch(() => warn(`${file.name} is not an image that this browser can read.`));
    }
  }

  /** Resolves to the images' data URLs, once all are read. */
  async urls() {
    await this.#reading;
    return [...this.root.querySelectorAll("img")].map((image) => image.src);
  }

  clear() {
    this.root.replaceChildren();
  }

  #show(url) {
    const remove = iconButton("close", "Remove image", () => {
      this.root.closest("form").querySelector("textarea").focus();
      remove.parentElement.remove();
    });
    this.root.append(element("span", {}, thumbnail(url), remove));
  }
}

async function dataUrlOf(file) {
  if (!file.type.startsWith("image/")) throw new TypeError("not an image");
  const url = await new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(reader.error);
    reader.readAsDataURL(file);
  });
  const image = await new Promise((resolve, reject) => {
    const made = element("img", { onload: () => resolve(made), onerror: reject, src: url });
  });
  return SENT_AS_THEY_ARE.includes(file.type) && url.length <= MOST_CHARACTERS
    ? url
    : asJpeg(image);
}

function asJpeg(image) {
  const scale = Math.min(1, LONGEST_SIDE / Math.max(image.width, image.height));
  const [width, height] = [image.width, image.height].map((side) => Math.ceil(side * scale));
  const canvas = element("canvas", { width, height });
  const context = canvas.getContext("2d");
  context.fillStyle = "white"; // The server puts transparency on white too.
  context.fillRect(0, 0, width, height);
  context.imageSmoothingQuality = "high";
  context.drawImage(image, 0, 0, width, height);
  return canvas.toDataURL("image/jpeg", 0.92);
}
