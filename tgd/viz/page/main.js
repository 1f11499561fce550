// Loads the file, and hands it to the view for its kind. The server has checked its form.

import { element } from "./dom.js";
import { showRecording } from "./recording/view.js";
import { showTrace } from "./trace/view.js";

const [header, main] = [document.querySelector("header"), document.querySelector("main")];

try {
  const response = await fetch("file");
  if (!response.ok) throw new Error(await response.text());
  const name = decodeURIComponent(response.headers.get("File-Name"));
  header.querySelector("h1").textContent = name;
  document.title = `${name} · tgd viz`;
  const file = await response.json();
  (file.tgd ? showTrace : showRecording)(file, header, main);
} catch (error) {
  main.className = "";
  main.replaceChildren(element("p.empty.error", { role: "alert" }, error.message));
}
