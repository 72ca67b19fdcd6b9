"""Writes made-up run folders, and reads a page back as a browser would."""

import base64
import json
from html.parser import HTMLParser

import numpy as np

from launcher.report.page import write_report
from launcher.run_folder import RunFolder


def step_row(step, **changes):
    return {"step": step, "attempt": 1, "loss": 5 / step, "loss_scale": 1024.0, "skipped": False, "lr": 0.1} | changes


def guard_event(step, action="promote", message="Moved."):
    return {"kind": "guard", "step": step, "cause": "overflow", "action": action, "message": message}


def made_up_run(path, metrics=(), numerics=(), events=()):
    folder = RunFolder(path)
    folder.create()
    events = [{"kind": "start", "step": 0}, *events]
    for file, rows in ((folder.metrics_path, metrics), (folder.numerics_path, numerics), (folder.events_path, events)):
        file.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return folder


def page_of(*folders):
    out = folders[0].path.parent / "page.html"
    write_report([folder.path for folder in folders], out)
    return Page(out.read_text())


class Page(HTMLParser):
    """`elements` as (tag, attributes), the `rows` of all tables, the `text` in sight, and the `charts`."""

    def __init__(self, html):
        super().__init__()
        self.elements, self.rows, self.text, self.charts = [], [], "", []
        self._cell = self._hidden = None
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.elements.append((tag, dict(attributes)))
        if tag == "tr":
            self.rows.append([])
        elif tag in ("td", "th"):
            self._cell = ""
        elif tag in ("script", "style"):
            self._hidden = dict(attributes).get("type", tag)

    def handle_endtag(self, tag):
        self._hidden = None
        if tag in ("td", "th"):
            self.rows[-1].append(self._cell)
            self._cell = None

    def handle_data(self, data):
        if self._hidden == "application/json":
            self.charts.append(json.loads(data, object_hook=_unpack))
        elif not self._hidden:
            self.text += data
            if self._cell is not None:
                self._cell += data

    def traces(self, panel, kind):
        """Those of one kind under a panel's title, a run each."""
        chart = self.charts[0]
        number = [note["text"] for note in chart["layout"]["annotations"]].index(f"<b>{panel}</b>") + 1
        axis = f"x{number}" if number > 1 else "x"
        return [trace for trace in chart["data"] if (trace.get("xaxis", "x"), trace.get("meta")) == (axis, kind)]

    def row(self, first_cell):
        return next(row[1:] for row in self.rows if row[0] == first_cell)


def _unpack(value):
    if "bdata" not in value:
        return value
    shape = [int(size) for size in value.get("shape", "-1").split(",")]
    return np.frombuffer(base64.b64decode(value["bdata"]), value["dtype"]).reshape(shape).tolist()
