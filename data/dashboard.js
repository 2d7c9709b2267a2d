// The script of every dashboard page. It is a Jinja template, whose values are escaped as JSON.
{
  // The address names what the page shows. Streamlit would add a step to the browser's history, and trap Back.
  const address = new URL(location.href), drawnFor = {{ query | tojson }};
  if (Object.entries(drawnFor).every(([key, value]) => address.searchParams.getAll(key).includes(value))) {
    for (const [key, value] of Object.entries({{ pinned | tojson }})) address.searchParams.set(key, value);
    history.replaceState(history.state, "", address);
  }

  // A click on a column's header sorts its table. A figure sorts by its first number, and anything else comes last.
  const firstNumber = (text) => parseFloat(text.replaceAll(",", "").match(/[-+]?\d+(\.\d+)?(e[-+]?\d+)?/)?.[0]);
  document.body.onclick = ({ target }) => {
    const header = target.closest(".veribench thead th");
    if (!header) return;
    const sign = header.ariaSort === "ascending" ? -1 : 1, body = header.closest("table").tBodies[0];
    const compare = (...rows) => {
      const [a, b] = rows.map((row) => row.cells[header.cellIndex].textContent), [x, y] = [a, b].map(firstNumber);
      return header.matches(".n") ? isNaN(x) - isNaN(y) || sign * (x - y) : sign * a.localeCompare(b);
    };
    for (const other of header.parentElement.cells) other.ariaSort = null;
    header.ariaSort = sign === 1 ? "ascending" : "descending";
    body.append(...[...body.rows].sort(compare));
  };
}
