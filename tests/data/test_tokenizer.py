import copy
import random
from functools import cache

import numpy as np
import pytest
import tokenizers
from hypothesis import example, given
from hypothesis import strategies as st
from tokenizers import Regex, models, normalizers, pre_tokenizers, processors, trainers

from eftdist.data.sources import builtin_documents
from eftdist.data.text_encoder import TextEncoder
from eftdist.data.tokenizer import GPT2, Tokenizer, load_tokenizer, saved_tokenizer
from eftdist.errors import BadInput
from tests.data.helpers import encode

PROSE = builtin_documents()[:150]
TEXT = " ".join(PROSE)
LLAMA3 = r"[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
BYTE_LEVEL = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
KINDS = {
    "byte-level": (models.BPE, pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(LLAMA3), "isolated"), BYTE_LEVEL])),
    "one word": (models.BPE, pre_tokenizers.Metaspace(split=False)),
    "unigram": (models.Unigram, pre_tokenizers.Metaspace()),
    "wordpiece": (lambda: models.WordPiece(unk_token="<unk>"), pre_tokenizers.Whitespace()),
}
PIECES = ["a", "th", "e\u0301", " ", "\n", "\n   ", "12", "大", "🙂", "</s>", "=", "the object ", TEXT[:50]]


@cache
def trained(kind):
    """Its pipeline adds a start token."""
    if kind == "bytes":
        return load_tokenizer("bytes")
    model, splitter = KINDS[kind]
    pipeline = tokenizers.Tokenizer(model())
    pipeline.normalizer, pipeline.pre_tokenizer = normalizers.NFC(), splitter
    options = {"vocab_size": 400, "special_tokens": ["<s>", "</s>", "<unk>"], "show_progress": False}
    trainer = {"unigram": trainers.UnigramTrainer, "wordpiece": trainers.WordPieceTrainer}.get(
        kind, trainers.BpeTrainer
    )
    options |= {"unk_token": "<unk>"} if kind == "unigram" else {}
    pipeline.train_from_iterator([*PROSE, *(piece * 40 for piece in PIECES)], trainer(**options))
    pipeline.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    return Tokenizer(pipeline, "</s>")


def byte_level():
    """GPT-2's kind, with no merges."""
    vocabulary = {token: index for index, token in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}
    pipeline = tokenizers.Tokenizer(models.BPE(vocabulary, []))
    pipeline.pre_tokenizer, pipeline.decoder = BYTE_LEVEL, tokenizers.decoders.ByteLevel()
    pipeline.add_special_tokens(["</s>"])
    return Tokenizer(pipeline, "</s>")


RUNS = st.lists(st.tuples(st.sampled_from(PIECES), st.sampled_from([1, 2, 7, 99, 101, 1100, 3000])), max_size=5)


@pytest.mark.parametrize("kind", [*KINDS, "bytes"])
@given(RUNS, st.integers(2, 70))
@example([("a", 3000)], 2)
@example([("\n", 1), (" ", 3000), ("\n", 1)], 3)
@example([("th", 3000), ("e\u0301", 1)], 40)
def test_the_ids_kept_are_those_that_the_whole_document_gives(kind, runs, keep):
    tokenizer, opening = trained(kind), "".join(piece * min(times, 6000 // len(piece)) for piece, times in runs)
    texts = [opening, "short", opening + TEXT[:5000]]
    assert encode(tokenizer, texts, keep) == [ids and ids[:keep] for ids in encode(tokenizer, texts)]


class Counting:
    def __init__(self, pipeline):
        self.pipeline, self.characters = pipeline, 0

    def __getattr__(self, name):
        def counting(texts, **options):
            self.characters += sum(map(len, texts))
            return getattr(self.pipeline, name)(texts, **options)

        return counting if name.startswith("encode") else getattr(self.pipeline, name)


@pytest.mark.parametrize("kind", [*KINDS, "bytes"])
def test_only_the_opening_of_a_long_document_is_tokenized(kind):
    pipeline = Counting(trained(kind).pipeline)
    (ids,) = encode(Tokenizer(pipeline, "</s>"), [TEXT * 20], 32)
    assert len(ids) == 32 and pipeline.characters < 10_000
    assert kind == "bytes" or ids[0] == 0


@pytest.mark.parametrize("name", ["t5", "HuggingFaceTB/SmolLM2-135M"])
def test_a_tokenizer_from_the_hub_keeps_the_ids_of_the_whole_document(name):
    try:
        tokenizer = load_tokenizer(name)
    except BadInput as error:
        pytest.skip(f"needs the hub: {error}")
    chance = random.Random(0)
    texts = ["".join(chance.choices(PIECES + PROSE[:3], k=200)) for _ in range(10)]
    assert encode(tokenizer, texts, 100) == [ids[:100] for ids in encode(tokenizer, texts)]


@cache
def gpt2():
    try:
        return TextEncoder(load_tokenizer(GPT2)), load_tokenizer(GPT2).pipeline
    except BadInput as error:
        pytest.skip(f"needs the hub: {error}")


@given(
    st.lists(st.sampled_from([*PIECES, "<|endoftext|>", "'s", "'S", "\x85", "\u00a0", "\x1c"]) | st.text(max_size=9))
)
@example([TEXT])
def test_tiktoken_gives_the_ids_of_gpt2s_own_pipeline(pieces):
    (fast, pipeline), text = gpt2(), "".join(pieces)
    assert fast._tiktoken and fast.encode([text])[0].tolist() == pipeline.encode(text).ids


def test_a_unigram_tokenizer_keeps_its_identity_when_saved_and_loses_it_with_other_scores(tmp_path):
    def unigram(seed):
        scores = np.random.default_rng(seed).uniform(-14, -2, 500).tolist()
        pieces = [("</s>", 0.0), *((f"piece{index}", score) for index, score in enumerate(scores))]
        return Tokenizer(tokenizers.Tokenizer(tokenizers.models.Unigram(pieces, unk_id=0)), "</s>")

    unigram(0).save(tmp_path)
    assert saved_tokenizer(tmp_path).identity() == unigram(0).identity() != unigram(1).identity()


@pytest.mark.parametrize(
    ("closing", "start"),
    [
        (processors.TemplateProcessing(single="$A </s>", special_tokens=[("</s>", 1)]), []),
        (processors.RobertaProcessing(("</s>", 1), ("<s>", 0)), [0]),
    ],
)
def test_a_saved_tokenizer_leaves_prompts_open_and_is_still_the_same_one(tmp_path, closing, start):
    from transformers import AutoTokenizer

    pipeline = copy.deepcopy(trained("byte-level").pipeline)
    pipeline.post_processor = closing
    ours, words = Tokenizer(pipeline, "</s>"), pipeline.encode("the object", add_special_tokens=False).ids
    ours.save(tmp_path)
    for theirs in (AutoTokenizer.from_pretrained(tmp_path), ours.for_transformers()):
        assert theirs("the object").input_ids == start + words
    for again in (saved_tokenizer(tmp_path), load_tokenizer(str(tmp_path))):
        assert again.identity() == ours.identity() and encode(again, ["the object"]) == [[*start, *words, 1]]


def test_t5_tokenizes_as_transformers_does_before_and_after_export(tmp_path):
    from transformers import AutoTokenizer

    try:
        ours = load_tokenizer("t5")
    except BadInput as error:
        pytest.skip(f"needs the hub: {error}")
    texts = ["Two  spaces,\ta tab\nand a line. ", "<pad> <extra_id_0> ½ 大小"]
    ours.save(tmp_path)
    assert ours.size == 32_100 and saved_tokenizer(tmp_path).identity() == ours.identity()
    assert encode(ours, texts) == AutoTokenizer.from_pretrained("google-t5/t5-base")(texts).input_ids
    assert [ids[:-1] for ids in encode(ours, texts)] == AutoTokenizer.from_pretrained(tmp_path)(texts).input_ids
    assert load_tokenizer(str(tmp_path)).identity() == ours.identity()
