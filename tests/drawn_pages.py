"""Read what a report or a dashboard page shows, from its HTML."""

from html.parser import HTMLParser


class Page(HTMLParser):
    """The text, tables, decisions and bars of some HTML."""

    def __init__(self, html):
        super().__init__()
        self.tags, self.attributes, self.links, self.text = set(), set(), [], ""
        self.tables, self.decisions = [], []  # each table's rows as dicts, and each decision as [tone, text]
        self._open = []
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        attributes = dict(attributes)
        self.tags.add(tag)
        self.attributes |= attributes.keys()
        self._open.append((tag, attributes))
        if "href" in attributes:
            self.links.append(attributes["href"])
        if "data-tone" in attributes:
            self.decisions.append([attributes["data-tone"], ""])
        if tag == "tbody":
            self.tables.append([])
        if tag == "tr" and any(name == "tbody" for name, _ in self._open):
            self.tables[-1].append({})
        if "data-name" in attributes:
            self.tables[-1][-1][attributes["data-name"]] = ""

    def handle_endtag(self, tag):
        while self._open and self._open.pop()[0] != tag:
            pass
        if tag == "p":
            self.handle_data(" ")

    def handle_data(self, data):
        if self._open and self._open[-1][0] in ("style", "script"):
            return
        self.text += data
        for _, attributes in self._open:
            if "data-tone" in attributes:
                self.decisions[-1][1] += data.strip("\n")
            if "data-name" in attributes:
                self.tables[-1][-1][attributes["data-name"]] += data

    def table_with(self, *columns):
        """Return the rows of the first table that has these columns."""
        return next(rows for rows in self.tables if rows and set(columns) <= rows[0].keys())

    def column(self, name, *beside):
        return [row[name] for row in self.table_with(name, *beside)]
