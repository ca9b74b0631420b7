// Filters and sorts the feature cards. It reads their text, and writes only textContent.
(() => {
  const section = document.getElementById("features");
  const [search, order, count, list] = ["input", "select", "output", ".list"].map((name) =>
    section.querySelector(name),
  );
  const cards = [...list.children];

  // A bare number is a feature's own, and not a digit of some other figure on a card.
  const fits = (card, word) =>
    /^\d+$/.test(word)
      ? card.dataset.feature === word
      : card.querySelector("p").textContent.toLowerCase().includes(word);

  function update() {
    const words = search.value.toLowerCase().split(/\s+/).filter(Boolean);
    for (const card of cards) card.hidden = !words.every((word) => fits(card, word));
    list.append(...cards.sort((a, b) => b.dataset[order.value] - a.dataset[order.value]));
    list.scrollTop = 0;
    count.textContent = `${cards.filter((card) => !card.hidden).length} of ${cards.length}`;
  }

  search.addEventListener("input", update);
  order.addEventListener("change", update);
  update();
})();
