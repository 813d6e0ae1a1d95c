import base64
from html.parser import HTMLParser

import numpy as np

from metacog.storage.results import CellResults


class Page(HTMLParser):
    """The tags, image sources and text of a directory's report.html."""

    def __init__(self, directory):
        super().__init__()
        self.tags, self.sources, self.text = set(), [], ""
        self.feed((directory / "report.html").read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.sources += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data

    def decode_images(self):
        return {base64.b64decode(source.removeprefix("data:image/svg+xml;base64,")) for source in self.sources}


def make_cell(labels, seeds=None, trials=None, **metrics):
    metrics = {name: np.asarray(values, float) for name, values in metrics.items()}
    seeds = np.array(seeds or range(len(next(iter(metrics.values())))))
    settings = {"model": {"class_path": "lab.Task"}}
    return CellResults(
        labels, settings, str(labels), "update", list(metrics), {}, seeds, metrics, trials or {}, {}, {}, {}
    )
