import io
import json
import math
import tempfile
import zipfile
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

from eftdist.data.corpus import open_corpus
from eftdist.data.documents import Stretch
from eftdist.data.encoding import Encoder, Findings
from eftdist.data.mixture import lowest_terms
from eftdist.data.opening import make_encoder, scored_rows
from eftdist.data.prepare import prepare
from eftdist.data.reading.pieces import Cursor, Reader, Unreadable
from eftdist.data.request import DataRequest
from eftdist.data.sources import find_source, local_choices
from eftdist.data.start import Draw
from eftdist.data.stream import windows
from eftdist.data.stream.position import DataPosition
from eftdist.errors import BadInput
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


def jsonl(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def zipped(files):
    stream = io.BytesIO()
    with zipfile.ZipFile(stream, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return stream.getvalue()


def request_for(data, cache, val_data=(), **changes):
    """`data` and `val_data` are each a path or a list of paths."""
    data, val_data = ([*map(str, each if isinstance(each, list | tuple) else [each])] for each in (data, val_data))
    fields = {"tokenizer": "bytes", "seq_len": 16, "pack": False, "eval_rows": 5, "cache_dir": Path(cache)}
    return DataRequest(data, val_data=val_data, **fields | changes)


def read(pattern, column="text", reporter=None, end_marker=None, **changes):
    """A source's training documents in the files' own order, with each long text's stretches joined."""
    name, request = str(pattern), request_for(pattern, tempfile.gettempdir(), text_column=column, **changes)
    source = find_source(name, local_choices(name, None), request, end_marker, reporter or Reporter())
    documents = []
    for found in sorted(Reader(source.train, Cursor()).read(math.inf), key=lambda found: (found.piece, found.record)):
        content = found.content
        if isinstance(content, Unreadable):
            raise BadInput(content.message())
        if isinstance(content, Stretch):
            documents.append(content.text if content.is_first else documents.pop() + content.text)
        elif content is not None:
            documents.append(content)
    return documents


def encode(tokenizer, texts, keep=None):
    encoded = Encoder(tokenizer, keep or 2, pack=not keep).encode(texts, Findings())
    return [each.ids.tolist() if each else None for each in encoded]


def corpus_of(request, steps=1, batch_size=1, seed=0, mix=None, reporter=None, own=None, parent=None):
    """Positions go through JSON, as they do in checkpoints."""
    own, parent = (x and DataPosition.from_json(json.loads(json.dumps(x.as_json()))) for x in (own, parent))
    draw = Draw(steps, batch_size, seed, tuple(lowest_terms(mix, len(request.data))))
    return open_corpus(request, draw, reporter or Reporter(), own, parent)


def prepared(request, out=None, rows=10**6, reporter=None):
    (result,) = prepare(request, [rows], reporter or Reporter(), out)
    return result


def first_window(request, reporter=None):
    """The rows of a small source, unshuffled."""
    source = corpus_of(request, reporter=reporter).sources[0]
    return source.tokens.load(windows.WindowStart()).rows


def validation_rows(request):
    return corpus_of(request).validation[0][0].rows


def all_rows(request):
    """The rows of every document, as `eftdist eval` takes them."""
    return scored_rows(request.data[0], request, make_encoder(request, Reporter()), Reporter()).rows


def listed(rows):
    batch = rows.take_all() if hasattr(rows, "take_all") else rows
    return [row[:length].tolist() for row, length in zip(batch.ids, batch.lengths, strict=True)]


def texts(rows):
    """Under the tokenizer `bytes`, without the end tokens."""
    return [bytes(token for token in row if token < 256).decode() for row in listed(rows)]


def texts_of_steps(stream, steps):
    return [text for step in steps for text in texts(stream.rows_at_once(step))]


@contextmanager
def windows_of(documents):
    """Windows begin at about so many short documents, and grow to twice that. It holds in this process alone."""
    with mock.patch.multiple(windows, FIRST_WINDOW=264 * documents, _LARGEST_WINDOW=2 * 264 * documents):
        yield
