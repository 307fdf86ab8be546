"""Warns where a model would see much less of a corpus than its user thinks."""

from collections.abc import Callable

import numpy as np

from eftdist.data.store import Store
from eftdist.data.tokenizer import Tokenizer
from eftdist.reporter import Reporter
from eftdist.units import counted

_SAMPLED_ROWS, _SAMPLED_TOKENS = 100_000, 10_000_000
_MANY_CUT, _MANY_UNKNOWN = 1 / 3, 0.005
_LOSSLESS = "--config modern has a tokenizer that loses nothing."


def _warn_of_cuts(name: str, store: Store, split: str, tokenizer: Tokenizer, reporter: Reporter) -> None:
    ends, tokens, *_ = store.arrays(split)
    ends = np.asarray(ends[:_SAMPLED_ROWS])
    full = np.diff(ends, prepend=0) == store.seq_len
    cut = int((full & (tokens[ends - 1] != tokenizer.end)).sum())
    if cut > _MANY_CUT * len(ends):
        reporter.warn(
            f"{cut:,} of {counted(len(ends), 'document')} in {name} are cut at --seq-len {store.seq_len}, and the rest "
            "of each is never used. Raise --seq-len, or keep all the text with --pack or --config modern."
        )


def _warn_of_skipped_chats(name: str, store: Store, reporter: Reporter) -> None:
    unanswered = sum(split.chats_unanswered for split in store.splits.values())
    cut = sum(split.chats_cut for split in store.splits.values())
    if unanswered:
        reporter.warn(f"leaving out {counted(unanswered, 'chat')} of {name} with no assistant turn")
    if cut:
        reporter.warn(
            f"leaving out {counted(cut, 'chat')} of {name} that --seq-len {store.seq_len} cuts before the assistant's "
            "first turn. Raise it, or use --pack."
        )


def warn_of_lost_text(
    name: str, store: Store, tokenizer: Tokenizer, has_line_breaks: Callable[[], bool], reporter: Reporter
) -> None:
    """It reads the stored tokens, so a run with a warm cache is warned too."""
    if store.source in ("c4", "builtin"):  # the paper cuts C4 on purpose, and the built-in corpus is for trials
        return
    _warn_of_skipped_chats(name, store, reporter)
    split = "train" if store.rows("train") else "validation"
    if not store.pack:
        _warn_of_cuts(name, store, split, tokenizer, reporter)
    if tokenizer.unknown is not None:
        share = (store.arrays(split)[1][:_SAMPLED_TOKENS] == tokenizer.unknown).mean()
        if share > _MANY_UNKNOWN:
            reporter.warn(f"{share:.1%} of the tokens of {name} are unknown to the tokenizer. {_LOSSLESS}")
    if tokenizer.pipeline.encode("a\nb").ids == tokenizer.pipeline.encode("a b").ids and has_line_breaks():
        reporter.warn(f"the tokenizer drops the line breaks of {name}. {_LOSSLESS}")
