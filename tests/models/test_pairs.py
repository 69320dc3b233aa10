import pytest
import torch
import transformers as hf
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, normalizers

import workbench as wb
from tests import tiny
from workbench.inputs.pairs import Pair
from workbench.inputs.prompts import EncodedPrompt
from workbench.models.forward import trace
from workbench.models.metrics import Metric
from workbench.models.pairs import EncodedPair, encode_pairs
from workbench.models.token_batch import TokenBatch


def counterparts(clean, corrupted):
    prompts = (EncodedPrompt.of(ids, None) for ids in (clean, corrupted))
    return EncodedPair(Pair("", ""), *prompts, (), (), 0).counterparts()


def test_unequal_spans_align_on_the_right_and_share_their_first_position():
    assert counterparts("abXYZcd", "abPQcd") == [0, 1, 2, 2, 3, 4, 5]
    assert counterparts("abXcd", "abPQRcd") == [0, 1, 4, 5, 6]


@settings(derandomize=True)
@given(*[st.lists(st.integers(0, 2), min_size=1, max_size=8)] * 2)
def test_alignment_is_ordered_and_ends_on_the_last_token(clean, corrupted):
    places = counterparts(clean, corrupted)
    assert len(places) == len(clean)
    assert places == sorted(places)
    assert (places[0] >= 0, places[-1]) == (True, len(corrupted) - 1)


def test_unequal_pairs_are_counted_dropped_or_refused():
    model = tiny.model()
    assert "2 of 5 pairs differ in token length" in encode_pairs(model, tiny.PAIRS).notes[0]
    assert len(encode_pairs(model, tiny.PAIRS, unequal="drop")) == 3
    with pytest.raises(wb.WorkbenchError, match="row 4: the clean prompt has 6 tokens"):
        encode_pairs(model, tiny.PAIRS, unequal="error")


def test_bos_is_added_once_and_recorded():
    model = tiny.model()
    assert (
        model.encode("The nurse")
        == model.encode("<s>The nurse")
        == [0, *model.encode("The nurse", bos=False)]
    )
    assert model.show_tokens("The nurse").token.tolist() == ["<s>", "The", " nurse"]
    assert wb.attribute(model, tiny.PAIRS, bos=False, method="eap").provenance["options"]["bos"] is False


def test_a_word_answer_gets_its_space_back_only_where_it_belongs():
    model = tiny.model()
    rows = [
        ("The nurse said", "The pilot said", "she", " he"),
        ('Mary said "', 'John said "', "a", "b"),
        ("The 1", "The 2", "3", "4"),
    ]
    encoded = encode_pairs(model, rows)
    assert [model.token_text(row.answer) for row in encoded.rows] == [[" she"], ["a"], ["3"]]
    assert "1 word answers had no leading space" in encoded.notes[0]
    kept = encode_pairs(model, wb.read_pairs([("The nurse", "The pilot", "s", "t")], restore_spaces=False))
    assert model.token_text(kept.rows[0].answer) == ["s"]


def test_answers_work_with_a_tokenizer_that_prepends_a_space_as_llama_2s_does():
    pieces = ["<s>", "_", "a", "h", "e", "s", "_a", "he", "_he", "_s", "_she"]
    core = Tokenizer(
        models.BPE(
            {p: i for i, p in enumerate(pieces)},
            [("_", "a"), ("h", "e"), ("_", "he"), ("_", "s"), ("_s", "he")],
        )
    )
    core.normalizer = normalizers.Sequence([normalizers.Prepend("_"), normalizers.Replace(" ", "_")])
    core.decoder = decoders.Sequence([decoders.Replace("_", " "), decoders.Fuse(), decoders.Strip(" ", 1, 0)])
    model = wb.load_model(
        tiny.hf_model("llama"), tokenizer=hf.PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<s>")
    )
    row = encode_pairs(model, [("a he", "a she", " she", " he")]).rows[0]
    assert (row.answer, row.wrong) == ((10,), (8,))
    assert model.token_text(row.clean[1:]) == [" a", " he"]


def test_a_trailing_space_is_kept_and_flagged():
    with pytest.warns(wb.WorkbenchWarning, match="ends in a space"):
        encoded = encode_pairs(tiny.model(), [("The nurse ", "The pilot ", "(", "[")])
    assert tiny.model().token_text(encoded.rows[0].clean)[-1] == " "
    with pytest.warns(wb.WorkbenchWarning, match="no-break space"):
        encode_pairs(tiny.model(), [("The\xa0nurse", "The\xa0pilot", " she", " he")])


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (
            ("The nurse", "The pilot", "673", " he"),
            "row 2: the answer '673' is \\d+ tokens, and may be a token id",
        ),
        (("The nurse", "The pilot", 50256, 3), "row 2: an answer has the token id 50256, outside"),
        (("The nurse", "The pilot", -1, 3), "row 2: an answer has the token id -1"),
        (
            ("The" + " nurse" * 70, "The pilot", " she", " he"),
            "row 2: the clean prompt has 72 tokens.*Shorten",
        ),
        (("The nurse", "The pilot", "14235", "16753"), "answer_id"),
    ],
)
def test_a_bad_row_is_named(row, message):
    with pytest.raises(wb.WorkbenchError, match=message):
        encode_pairs(tiny.model(), [tiny.PAIRS[0], row])


@pytest.mark.parametrize("family", ["phi", "gemma2"])
def test_metrics_match_their_definitions(family):
    model = tiny.model(family)
    encoded = encode_pairs(
        model, [("The nurse", "The pilot", [5, 6, 7], [8]), ("The king", "The queen", [9], [10, 11])]
    )
    streams = trace(TokenBatch.of(model.anatomy, [row.clean for row in encoded.rows])).end
    logits = torch.stack([model(row.clean)[0, -1] for row in encoded.rows])
    sets = [
        (logit, logit.softmax(0), list(row.answer), list(row.wrong))
        for logit, row in zip(logits, encoded.rows, strict=True)
    ]
    expected = {
        "logit-diff": [x[a].mean() - x[b].mean() for x, _, a, b in sets],
        "log-odds": [(p[a].sum() / p[b].sum()).log() for _, p, a, b in sets],
        "prob-diff": [p[a].sum() - p[b].sum() for _, p, a, b in sets],
        "kl": [
            -torch.distributions.kl_divergence(
                *(torch.distributions.Categorical(logits=x) for x in (logits[1 - i], logits[i]))
            )
            for i in (0, 1)
        ],
    }
    for name, values in expected.items():
        metric = Metric(encoded, name)
        torch.testing.assert_close(
            metric(streams, [0, 1], streams.flip(0)), torch.stack(values), rtol=1e-3, atol=1e-6
        )
        torch.testing.assert_close(metric.from_logits(logits, [0, 1], logits.flip(0)), torch.stack(values))
