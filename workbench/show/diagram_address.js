// Runs in the page, above each view, and keeps that view's state in the address: #view1.node=m0&view1.edges=40
"use strict";
{
  const figure = document.currentScript.parentElement;
  const prefix = `view${document.querySelectorAll(".diagram").length + 1}.`;
  const frame = () => figure.querySelector("iframe")?.contentWindow;
  const valid = ([key, value]) => /^view\d+\.(node|edges|complete|search)$/.test(key) && value.length <= 200;
  const entries = () => [...new URLSearchParams(location.hash.slice(1))].filter(valid);
  const mine = ([key]) => key.startsWith(prefix);

  // The view that changed last comes last in the address, and the page opens there.
  const restore = () => {
    const own = entries().filter(mine).map(([key, value]) => [key.slice(prefix.length), value]);
    frame()?.postMessage(String(new URLSearchParams(own)), "*");
    if (!entries().slice(-1).some(mine)) return;
    for (const fold of document.querySelectorAll("details")) fold.open ||= fold.contains(figure);
    figure.scrollIntoView();
  };
  const keep = ({ source, data }) => {
    if (source !== frame() || typeof data !== "string") return;
    const own = [...new URLSearchParams(data)].map(([key, value]) => [prefix + key, value]).filter(valid);
    const address = new URL(location);
    address.hash = new URLSearchParams([...entries().filter((entry) => !mine(entry)), ...own]);
    history.replaceState(null, "", address);
  };
  // A report that was pasted into another page, such as a notebook, leaves that page's address alone.
  if (figure.matches("body > .workbench *")) {
    addEventListener("load", restore);
    addEventListener("hashchange", restore);
    addEventListener("message", keep);
  }
}
