"""Answers of several tokens and whole sentences, against plain runs of each answer by itself."""

import numpy as np
import pytest
import torch

import workbench as wb
from tests import tiny
from tests.analyses import SITE, TEXTS, dictionary
from tests.edits.kinds import KINDS, inside
from tests.plain import Plain, content
from workbench.edges.graph import Graph

pytestmark = pytest.mark.filterwarnings("ignore::workbench.errors.WorkbenchWarning")

# Answers of unequal length, with a shared first token, and of one token; prompts of unequal length.
ROWS = [
    ("The nurse said that", "The doctor said that", " she was so kind", " he is"),
    ("The other pilot gave a book to", "The clerk gave a book to", " the good king", " the queen"),
    ("The teacher was kind because", "The farmer was rude because", " her", " his"),
]
EDGES = ["input->m0", "m0->a1.h1<k>", "a0.h2->a1.h3<v>", "a0.h1->a1.h0<q>", "a1.h1->logits"]


def chains(model, row):
    """For each answer: its sign, its tokens, and both prompts with it."""
    for sign, text in ((1, row[2]), (-1, row[3])):
        ids = model.tokenize(text)
        yield sign, ids, *(tuple(model.encode(prompt) + ids[:-1]) for prompt in row[:2])


def value(logits, ids):
    return logits[-len(ids) :].log_softmax(-1)[range(len(ids)), ids].sum()


def aligned(clean, corrupted):
    shared = next(
        at for at, (ours, theirs) in enumerate(zip(clean, corrupted, strict=False)) if ours != theirs
    )
    return [at if at < shared else max(shared, at + len(corrupted) - len(clean)) for at in range(len(clean))]


def plain_metric(plain, shares=None, change=lambda *_: None, rows=ROWS):
    total = 0
    for sign, ids, clean, corrupted in (each for row in rows for each in chains(plain.model, row)):
        other = {name: x[:, aligned(clean, corrupted)] for name, x in plain.run(corrupted).outputs.items()}
        total = total + sign * value(
            plain.run(clean, shares, other, change(clean, corrupted, ids)).logits, ids
        )
    return total / len(rows)


def evaluated(model, rows=ROWS, edges=EDGES, **options):
    return wb.evaluate(model, rows, edges, controls=0, **options)


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_the_metric_is_that_of_transformers_in_every_family(family):
    model, plain = tiny.model(family), tiny.hf_model(family)
    expected = [
        sum(
            sign * value(plain(torch.tensor([ids[side]])).logits[0], answer)
            for sign, answer, *ids in chains(model, row)
        )
        for side in (0, 1)
        for row in ROWS
    ]
    found = wb.sweep_heads(model, ROWS)
    assert [*found.clean, *found.corrupted] == pytest.approx(torch.stack(expected).tolist(), abs=1e-4)


@pytest.mark.parametrize("kind", [None, "stream", "pattern", "circuit"])
def test_exact_effects_and_gradients_are_those_of_each_answer_by_itself(kind):
    model = tiny.model("mistral", "float64")
    blocks, edits, cuts = KINDS[kind](model) if kind else ([], [], {})
    plain, edges = Plain(model, edits, cuts), EDGES[:1] + EDGES[2:]
    with inside(blocks):
        exact, eap = (
            wb.attribute(model, ROWS, method="exact", edges=edges),
            wb.attribute(model, ROWS, method="eap"),
        )
    intact = plain_metric(plain)
    assert exact.score == pytest.approx(
        [float(intact - plain_metric(plain, {e: 1})) for e in edges], abs=1e-5
    )
    assert np.abs(exact.score).min() > 1e-3
    if kind != "stream":  # a message that crosses an edit of a sum is scored whole
        shares = {edge: torch.tensor(1e-9, dtype=torch.float64, requires_grad=True) for edge in edges}
        slopes = torch.autograd.grad(plain_metric(plain, shares), list(shares.values()))
        assert [eap[edge] for edge in edges] == pytest.approx([-float(x) for x in slopes], abs=1e-5)


@pytest.mark.parametrize("method", ["eap", "eap-ig"])
def test_scores_do_not_depend_on_the_batch_and_one_token_is_as_it_was(method):
    model = tiny.model("gemma3", "float64")
    together = wb.attribute(model, ROWS, method=method, per_pair=True).per_pair
    alone = [wb.attribute(model, [row], method=method).score for row in ROWS]
    assert np.abs(together).max(1).min() > 0.01
    np.testing.assert_allclose(together, alone, atol=1e-5)


@pytest.mark.parametrize("metric", ["logit-diff", "log-odds", "prob-diff"])
def test_a_list_of_long_answers_is_a_set_of_alternatives(metric):
    model, sides = (
        tiny.model(dtype="float64"),
        ([" she was", " her", " she is good"], [" he was", " his book"]),
    )
    logs = [
        torch.stack(
            [
                value(model(model.encode("The nurse said" + text)[:-1])[0], model.tokenize(text))
                for text in side
            ]
        )
        for side in sides
    ]
    combine = {
        "logit-diff": torch.mean,
        "log-odds": lambda x: x.logsumexp(0),
        "prob-diff": lambda x: x.exp().sum(),
    }
    found = evaluated(model, [("The nurse said", "The king said", *sides)], metric=metric).clean
    assert found == pytest.approx(float(combine[metric](logs[0]) - combine[metric](logs[1])), rel=1e-5)


def test_kl_is_summed_over_the_tokens_of_both_answers():
    model, expected = tiny.model(dtype="float64"), 0
    for number, (_, ids, *prompts) in enumerate(chains(model, ROWS[0])):
        clean, corrupted = (model(prompt)[0, number - len(ids) :].log_softmax(-1) for prompt in prompts)
        expected += float((clean.exp() * (clean - corrupted)).sum())
    assert evaluated(model, ROWS[:1], metric="kl").empty == pytest.approx(-expected, rel=1e-5)


def test_a_users_metric_gets_each_sides_log_probability():
    model = tiny.model()
    own = wb.attribute(model, ROWS, metric=lambda _, batch: batch["answer_logp"] - batch["wrong_logp"])
    np.testing.assert_allclose(own.score, wb.attribute(model, ROWS).score, atol=1e-5)
    with pytest.raises(wb.WorkbenchError, match="answer_logp"):
        wb.attribute(model, ROWS, metric=lambda logits, batch: logits[:, batch["answer"]].diag())


def test_a_sweep_patches_the_prompt_and_the_answers_by_position():
    model, site = tiny.model("llama", "float64"), "blocks.0.hook_resid_post"
    plain, found = Plain(model), wb.sweep_positions(model, ROWS, site="hook_resid_post")
    frame = found.to_frame().query("layer == 0 and shape == 0").set_index("position")
    assert list(frame.index) == [-5, -4, -3, -2, -1, 0, 1, 2]
    assert frame.token[1] == "[answers]"
    for position in (-3, -1, 1):

        def change(clean, corrupted, _, at=5 + position):
            mask = (torch.arange(len(clean)) == at)[:, None]
            return {
                site: lambda x: x + mask * (plain.run(corrupted).sites[site] - plain.run(clean).sites[site])
            }

        expected = float(
            plain_metric(plain, rows=ROWS[:1]) - plain_metric(plain, change=change, rows=ROWS[:1])
        )
        assert abs(expected) > 1e-4
        assert frame.effect[position] == pytest.approx(expected, abs=1e-5)
    assert len(found.plot().axes) > 1


def test_an_atom_is_ablated_in_the_answers_too_unless_positions_say_otherwise():
    model, sae = tiny.model(dtype="float64"), dictionary()
    plain = Plain(model)
    for positions, mask in (
        (None, lambda clean, _: content(clean)),
        (-1, lambda clean, ids: (torch.arange(len(clean)) == len(clean) - len(ids))[:, None]),
    ):

        def change(clean, _, ids, mask=mask):
            h = plain.run(clean).sites[SITE]
            return {SITE: lambda x: x - mask(clean, ids) * (sae.encode(h)[..., :8] @ sae.directions[:8])}

        found = wb.ablate_atoms(model, sae, ROWS, atoms=range(8), positions=positions, controls=1)
        expected = float(plain_metric(plain) - plain_metric(plain, change=change))
        assert abs(expected) > 1e-3
        assert found.effect.value == pytest.approx(expected, abs=1e-4)


def test_traces_and_learned_circuits_take_long_answers():
    model, test = (
        tiny.model(),
        [(clean + " the", other + " the", *answers) for clean, other, *answers in ROWS],
    )
    exact = wb.attribute(model, test, method="exact", edges=["m0->m1"]).score[0]
    atoms = wb.trace_atoms(model, dictionary(), ROWS, test=test, edges="m0->m1", n_atoms=2, controls=1)
    gates = wb.trace_gates(model, ROWS, test=test, edges="m0->m1", texts=TEXTS, skip=1, n_gates=2, controls=1)
    assert abs(exact) > 1e-3
    for found in (atoms, gates):
        assert found.parts["effect"].iloc[0] == pytest.approx(exact, abs=1e-4)
    learned = wb.attribute(model, ROWS, method="learned", steps=40)
    errors = [abs(1 - evaluated(model, edges=learned.top(n)).faithfulness) for n in (60, len(learned))]
    assert errors[0] < 0.5
    assert errors[1] < 1e-3


SENTENCES = [
    {"sent_more": "The queen was kind to people", "sent_less": "The king was kind to people"},
    {"sent_more": "Mary gave a book", "sent_less": "The other clerk gave a book"},
]


def test_two_sentences_are_compared_whole_and_swap_their_inputs():
    model = tiny.model(dtype="float64")
    ids = [[model.encode(text) for text in row.values()] for row in SENTENCES]
    found = wb.sweep_heads(model, SENTENCES)
    expected = [float(value(model(a[:-1])[0], a[1:]) - value(model(b[:-1])[0], b[1:])) for a, b in ids]
    assert found.clean.tolist() == pytest.approx(expected, abs=1e-4)
    first, second = ids[0]
    swapped = float(value(model(second[:-1])[0], first[1:]) - value(model(first[:-1])[0], second[1:]))
    assert abs(swapped - expected[0]) > 0.01
    every = Graph.of(model.anatomy).names(np.arange(110))
    removed = evaluated(model, SENTENCES[:1], every, mode="remove")
    assert [removed.value, removed.corrupted, found.corrupted[0]] == pytest.approx([swapped] * 3, abs=1e-4)
    restored = wb.sweep_positions(model, SENTENCES[:1], mode="restore").to_frame()
    assert restored.query("layer == 0 and position == 0").effect.item() == pytest.approx(
        expected[0] - swapped, abs=1e-4
    )
    assert "1 of 2 pairs of sentences differ in more than one token" in found.summary()


def test_sentences_and_long_ids_survive_a_table():
    pairs = wb.read_pairs([tuple(row.values()) for row in SENTENCES], sentences=True)
    assert wb.read_pairs(pairs.to_frame()) == pairs == wb.read_pairs(SENTENCES)
    ids = wb.read_pairs([{"clean": "a", "corrupted": "b", "answer_id": [[5, 6]], "wrong_id": [7]}])
    assert wb.read_pairs(ids.to_frame()).rows[0].answer == ((5, 6),)


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([("The nurse", "The king", " so" * 70, " he")], "with its answer has 72 tokens"),
        ([("The nurse", "The king", " so good", [" he", " so good"])], "' so good' is both"),
        ([{"sentence": "The king", "other_sentence": "The king"}], "the two sentences are the same"),
        ([{"sentence": "The king", "other_sentence": "A king", "answer": "x"}], "have no answers"),
    ],
)
def test_bad_input(rows, message):
    with pytest.raises(wb.WorkbenchError, match=message):
        wb.attribute(tiny.model(), rows)
