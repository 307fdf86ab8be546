"""Shows what a model will see of a corpus, and says where that is much less than its user thinks."""

from itertools import groupby

import numpy as np

from eftdist.data.encoding import Findings
from eftdist.data.names import BUILTIN, is_c4
from eftdist.data.opening import OpenSource
from eftdist.data.request import DataRequest
from eftdist.data.rows import Rows
from eftdist.data.stream.windows import Window
from eftdist.data.tokenizer import GPT2, Tokenizer
from eftdist.data.validation import ValidationSet
from eftdist.errors import BadInput
from eftdist.reporter import Reporter
from eftdist.units import counted

_SAMPLED_ROWS, _SAMPLED_TOKENS = 100_000, 10_000_000
_MANY_CUT, _MANY_UNKNOWN = 1 / 3, 0.005
_LOSSLESS = f"--tokenizer {GPT2} loses nothing."
_SHOWN_ROWS, _SHOWN_PIECES, _SHOWN_CHARACTERS = 3, 6, 160


def _shortened(text: str) -> str:
    half = _SHOWN_CHARACTERS // 2
    return text if len(text) <= _SHOWN_CHARACTERS else f"{text[:half]} … {text[-half:]}"


def sample_rows(rows: Rows, tokenizer: Tokenizer) -> list[str]:
    """Gives the text of the first rows, with ⟦ and ⟧ around the tokens that count in the loss."""
    batch, shown = rows.take(np.arange(min(rows.count, _SHOWN_ROWS))), []
    for ids, length, predicted in zip(batch.ids, batch.lengths, batch.predicted, strict=True):
        pieces = []
        for is_learnt, places in groupby(range(length), predicted.__getitem__):
            text = _shortened(tokenizer.pipeline.decode(ids[list(places)].tolist(), skip_special_tokens=False))
            pieces.append(f"⟦{text}⟧" if is_learnt else text)
        shown.append("".join(pieces[:_SHOWN_PIECES]).replace("\n", "\\n") + " …" * (len(pieces) > _SHOWN_PIECES))
    return shown


def cut_chats(name: str, findings: Findings, seq_len: int) -> str | None:
    """Describes the chats that are too long for a row, if there are any."""
    if not findings.chats_cut:
        return None
    advice = f" --seq-len {findings.longest_chat} keeps them whole." if findings.longest_chat > seq_len else ""
    return f"--seq-len {seq_len} cuts answers off {counted(findings.chats_cut, 'chat')} of {name}.{advice}"


def _refuse_cut_chats(name: str, findings: Findings, request: DataRequest) -> None:
    loss = cut_chats(name, findings, request.seq_len)
    if loss and not request.may_cut_chats:
        raise BadInput(f"the default {loss} To allow the cut, give --seq-len yourself.")


def _why_no_chats(name: str, findings: Findings, seq_len: int) -> str:
    if not findings.chats:
        return ""
    return f". {cut_chats(name, findings, seq_len) or 'Chats count only if the assistant answers.'}"


def check_validation(validation: ValidationSet, request: DataRequest, reporter: Reporter) -> None:
    name, info, rows = validation.name, validation.info, validation.rows
    if not info.one_in:  # held-out documents are judged with the source's others, so that one --seq-len suits all
        _refuse_cut_chats(name, info.findings, request)
    # Packed rows of an earlier release may all end before the first answer.
    if not rows.count or (rows.ignored is not None and rows.ignored[1:].all()):
        raise BadInput(f"{name} has no text to validate on{_why_no_chats(name, info.findings, rows.seq_len)}")
    if info.is_trained_on:
        reporter.warn(f"{name} repeats one document, so none is held out, and the validation loss is a training loss")
    elif info.one_in and name != BUILTIN:
        held_out = counted(len(validation.hashes), "document")
        reporter.note(
            f"Validating on {counted(rows.count, 'row')} from {held_out} of {name}, which training leaves out."
        )


def _warn_of_cuts(name: str, rows: Rows, tokenizer: Tokenizer, reporter: Reporter) -> None:
    ends = np.asarray(rows.ends[:_SAMPLED_ROWS])
    is_full = np.diff(ends, prepend=0) == rows.seq_len
    cut = int((is_full & (rows.tokens[ends - 1] != tokenizer.end)).sum())
    if cut > _MANY_CUT * len(ends):
        reporter.warn(
            f"{cut:,} of {counted(len(ends), 'document')} in {name} are cut at --seq-len {rows.seq_len}, and the rest "
            "of each is never used. Raise --seq-len, or keep all the text with --pack."
        )


def warn_of_lost_text(name: str, rows: Rows, findings: Findings, tokenizer: Tokenizer, reporter: Reporter) -> None:
    if findings.chats_unanswered:
        reporter.warn(f"leaving out {counted(findings.chats_unanswered, 'chat')} of {name} with no answer to learn")
    loss = cut_chats(name, findings, rows.seq_len)
    if loss:
        reporter.warn(loss)
    if not rows.pack and rows.ignored is None:
        _warn_of_cuts(name, rows, tokenizer, reporter)
    if tokenizer.unknown is not None:
        share = (rows.tokens[:_SAMPLED_TOKENS] == tokenizer.unknown).mean()
        if share > _MANY_UNKNOWN:
            reporter.warn(f"{share:.1%} of the tokens of {name} are unknown to the tokenizer. {_LOSSLESS}")
    if findings.line_breaks and tokenizer.drops_line_breaks:
        reporter.warn(f"the tokenizer drops the line breaks of {name}. {_LOSSLESS}")


def check_first_rows(source: OpenSource, window: Window, request: DataRequest, reporter: Reporter) -> None:
    """Judges a source by the first window that a run takes from it."""
    name, findings, validation = source.name, window.info.findings, source.validation
    if validation and validation.info.one_in:  # those documents are the source's too
        findings += validation.info.findings
    _refuse_cut_chats(name, findings, request)
    if not window.rows.count and window.info.start.number == 0:
        beside = ", once a document is held out for validation" if validation and validation.info.one_in else ""
        beside = beside or " that is not validated on"
        raise BadInput(f"{name} has no text to train on{beside}{_why_no_chats(name, findings, request.seq_len)}")
    is_as_meant = source.original_name == BUILTIN or is_c4(source.original_name)  # the paper cuts C4 on purpose
    if window.rows.count and not is_as_meant:
        warn_of_lost_text(name, window.rows, findings, source.tokenizer, reporter)
