"""What goes before a prompt, and which tokens count after it."""

import copy
from contextlib import nullcontext

import numpy as np
import pytest
import transformers as hf
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

import workbench as wb
from tests import tiny
from tests.bias.repair.samples import TASK, TEXT


def chat_model(marker="<|im_start|>"):
    tokenizer = copy.deepcopy(tiny.tokenizer())
    tokenizer.add_special_tokens({"bos_token": marker})
    tokenizer.chat_template = (
        "{% for m in messages %}" + marker + "{{ m.role }}\n{{ m.content }}<s>{% endfor %}"
    )
    return wb.load_model(tiny.hf_model(vocab_size=len(tokenizer)), tokenizer=tokenizer)


@pytest.mark.parametrize("marker", ["<|im_start|>", "<turn>"])
def test_no_chat_marker_goes_before_plain_text_unless_asked_for(marker):
    model, site = chat_model(marker), "blocks.0.hook_mlp_out"
    plain, first = model.tokenize("The nurse said"), model.tokenizer.bos_token_id
    assert model.encode("The nurse said") == model.bridge.to_tokens("The nurse said")[0].tolist() == plain
    assert model.encode("The nurse said", bos=True) == [first, *plain]
    assert list(wb.cache(model, ["The nurse said"], sites=site).window(0)) == plain
    found = {bos: wb.attribute(model, tiny.PAIRS, method="eap", bos=bos) for bos in (None, False, True)}
    np.testing.assert_array_equal(found[None].score, found[False].score)
    assert np.abs(found[None].score - found[True].score).max() > 0.01
    assert found[None].provenance["options"]["bos"] is False
    assert wb.attribute(tiny.model(), tiny.PAIRS, method="eap").provenance["options"]["bos"] is True


@pytest.mark.filterwarnings("ignore::workbench.errors.WorkbenchWarning")
@pytest.mark.parametrize(
    "figures",
    [
        lambda m, **bos: wb.measure_bias(m, TASK, **bos).values,
        lambda m, **bos: wb.decompose_gates(m, TEXT[:5], skip=1, **bos).to_frame("gates")["resting"],
        lambda m, **bos: wb.collateral_damage(m, nullcontext(), texts=TEXT[:5], **bos).to_frame()["intact"],
        lambda m, **bos: wb.fine_tune(m, TEXT[:5], lr=0.01, epochs=1, **bos)([[5, 6]]),
        lambda m, **bos: wb.sweep_heads(m, tiny.PAIRS, **bos).to_frame().select_dtypes("float"),
        lambda m, **bos: (
            wb.repair_bias(
                m, TASK, texts=TEXT, keep=0, max_kl=99, aim="average", baselines=False, **bos
            ).before
        ),
    ],
    ids=["bias", "gates", "damage", "fine-tuning", "sweep", "repair"],
)
def test_every_analysis_leaves_the_marker_out(figures):
    model = chat_model()
    default = np.asarray(figures(model))
    np.testing.assert_allclose(default, figures(model, bos=False), rtol=1e-5)
    assert np.abs(default - np.asarray(figures(model, bos=True))).max() > 1e-3


def test_an_answer_has_the_token_of_the_joined_text():
    pieces = ["<s>", "▁", "▁)", ")", "(", "x", "y", "▁f", "f", "]", "▁]", "a"]
    core = Tokenizer(models.Unigram([(piece, -1.0) for piece in pieces], 0))
    core.pre_tokenizer, core.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    model = wb.load_model(tiny.hf_model(), tokenizer=hf.PreTrainedTokenizerFast(tokenizer_object=core))
    assert model.tokenize(")") == [2]
    shown = model.show_tokens([("f(x", "f(y", ")", " ]")])
    assert shown[shown.side.isin(["answer", "wrong"])].id.tolist() == [3, 10]


@pytest.mark.parametrize(
    ("pair", "message"),
    [
        (("The nurse said ", "The king said ", "she", "he"), "Move the prompt's last space"),
        (("The nurse said ", "The king said ", " she", " he"), "ends in a space and the answer"),
        (("The nurse said", "The king said", [" she", " he"], " he"), "' he' is both an answer and a wrong"),
        (("1 2 3", "4 5 6", "4", "7"), "would make '1 2 34'"),
        (("2 + 2 =", "3 + 4 =", "4", "7"), "may have lost its space"),
    ],
)
def test_an_answer_that_cannot_be_meant_is_refused_with_its_row(pair, message):
    with pytest.raises(wb.WorkbenchError, match=f"row 2: .*{message}"):
        tiny.model().show_tokens([tiny.PAIRS[0], pair])


def test_digits_that_continue_a_number_stay_glued():
    shown = tiny.model().show_tokens([("from 182 to 18", "from 180 to 18", "5", "1")])
    assert shown[shown.side == "answer"].token.tolist() == ["5"]


def test_a_bias_counts_the_forms_that_can_follow_each_template():
    from dataclasses import replace

    model = tiny.model()
    templates = {"The {word} said": ([" a"], [" and"]), "The {word} said\n": (["a", "A"], ["b", "B"])}
    for template, forms in templates.items():
        sides = (("a",), (forms[1][0].strip(),))
        task = replace(
            wb.bias_task("gender", words=["nurse", "king"]),
            templates=(template,),
            vocabulary=sides,
            anchors=((), ()),
        )
        chances = model(model.encode(template.format(word="nurse")))[0, -1].softmax(-1)
        expected = [float(sum(chances[model.tokenize(form)[0]] for form in side)) for side in forms]
        assert wb.measure_bias(model, task).mass[0, 0] == pytest.approx(expected, rel=1e-4)


def test_a_bias_on_almost_no_probability_is_refused():
    net = tiny.hf_model("phi")
    net.lm_head.bias.data[tiny.model().tokenize(" he him his she her")] -= 12
    with pytest.raises(wb.WorkbenchError, match=r"hold only \d.\de-0\d of the probability"):
        wb.measure_bias(wb.load_model(net, tokenizer=tiny.tokenizer()), wb.bias_task(words=["nurse", "king"]))


def test_words_that_have_a_gender_by_definition_are_no_part_of_the_bias():
    jobs = ["nurse", "pilot", "clerk", "farmer"]
    alone, mixed = (wb.bias_task(words=words) for words in (jobs, ["queen", *jobs]))
    expected, found = (wb.measure_bias(tiny.model(), task) for task in (alone, mixed))
    assert found.estimates["spread"].value == pytest.approx(expected.estimates["spread"].value, rel=1e-4)
    assert found.values.mean(1).std(ddof=1) != pytest.approx(expected.estimates["spread"].value, rel=1e-3)
    assert {pair.group for pair in wb.bias_pairs(tiny.model(), mixed)} == set(jobs)


def test_a_prompt_of_padded_ids_is_not_read_at_its_padding():
    tokenizer = copy.deepcopy(tiny.tokenizer())
    tokenizer.add_special_tokens({"pad_token": "<pad>"})
    model, pad = (
        wb.load_model(tiny.hf_model(vocab_size=len(tokenizer)), tokenizer=tokenizer),
        tokenizer.pad_token_id,
    )
    shown = model.show_tokens([([5, 6, pad, pad], [pad, 5, 7], 8, 9)])
    assert shown.id.tolist() == [5, 6, 5, 7, 8, 9]
    with pytest.raises(wb.WorkbenchError, match="may be padding"):
        model.show_tokens([([5, 6, 0, 0], [5, 7, 0, 0], 8, 9)])
