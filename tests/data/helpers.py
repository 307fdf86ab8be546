import io
import zipfile

import numpy as np

from eftdist.data.cache import Request
from eftdist.data.sources import find_source
from eftdist.reporter import Reporter


class Heard(Reporter):
    def __init__(self):
        self.notes, self.warnings = [], []

    def note(self, text):
        self.notes.append(text)

    def warn(self, text):
        self.warnings.append(text)


def write(folder, files):
    """Each file's text or bytes, or ("link", target)."""
    for name, content in files.items():
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, tuple):
            path.symlink_to(content[1])
        else:
            path.write_bytes(content.encode() if isinstance(content, str) else content)
    return folder


def zipped(files):
    stream = io.BytesIO()
    with zipfile.ZipFile(stream, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return stream.getvalue()


def read(pattern, column="text", reporter=None, **rules):
    source = find_source(str(pattern), None, column, reporter or Reporter(), **rules)
    return [document for part in source.train for document in part.documents()]


def request_for(data, cache, **changes):
    fields = {"val_data": None, "text_column": "text", "tokenizer": "bytes", "seq_len": 16, "pack": False}
    return Request(str(data), **fields | {"cache_dir": str(cache), "train_rows": 10_000, "val_rows": 5} | changes)


def listed(rows, indices=None):
    ids, lengths = rows.take(np.arange(rows.count) if indices is None else indices)
    return [row[:length].tolist() for row, length in zip(ids, lengths, strict=True)]
