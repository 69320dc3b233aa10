import itertools
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import workbench as wb
from tests import tiny
from workbench.activations import capture
from workbench.activations import store as shuffle


def store_of(x, **options):
    with mock.patch.object(capture, "SHARD_TOKENS", 37):
        return wb.cache(torch.nn.Sequential(torch.nn.Identity()), x, sites="0", **options)


def noise(*shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(0))


NUMBERS = torch.arange(1000.0, 1203)[:, None]


@pytest.fixture(scope="module")
def numbered(tmp_path_factory):
    return store_of(NUMBERS, path=tmp_path_factory.mktemp("numbered"))


@settings(derandomize=True, deadline=None, max_examples=25, database=None)
@given(
    size=st.integers(5, 300), start=st.integers(0, 40), buffer=st.integers(100, 1000), seed=st.integers(0, 9)
)
def test_batches_cover_each_row_once_an_epoch_and_resume_anywhere(numbered, size, start, buffer, seed):
    with mock.patch.object(shuffle, "BUFFER_BYTES", buffer):
        whole = list(numbered.batches(batch_size=size, seed=seed, epochs=2))
        resumed = list(numbered.batches(batch_size=size, seed=seed, epochs=2, start=start))
    first, second = torch.cat(whole).chunk(2)
    assert torch.equal(first.sort(0).values, NUMBERS)
    assert torch.equal(second.sort(0).values, NUMBERS)
    assert not torch.equal(first, second)
    assert all(len(batch) == size for batch in whole[:-1])
    assert [batch.tolist() for batch in resumed] == [batch.tolist() for batch in whole[start:]]


def test_endless_batches_are_full_mixed_and_keep_to_the_chosen_rows(numbered):
    batches = list(itertools.islice(numbered.batches(batch_size=64, epochs=None, rows=slice(0, None, 2)), 9))
    assert {len(batch) for batch in batches} == {64}
    assert set(torch.cat(batches).flatten().tolist()) == set(range(1000, 1203, 2))
    assert abs(np.corrcoef(batches[0].flatten(), np.arange(64))[0, 1]) < 0.4


def test_rows_come_in_the_order_asked_and_changing_them_leaves_the_store():
    store = store_of(NUMBERS)
    assert store.take([150, 3, -1, 3]).flatten().tolist() == [1150, 1003, 1202, 1003]
    for part in (store["0"], *store.chunks()):
        part.zero_()
    assert torch.equal(store["0"], NUMBERS)
    for rows in ([203], [0.5], np.ones(5, bool)):
        with pytest.raises(wb.WorkbenchError, match="Choose rows"):
            store.take(rows)
    with pytest.raises(wb.WorkbenchError, match="It holds 0"):
        store["1"]


def test_one_pass_gives_the_plain_statistics_even_far_from_zero():
    x = noise(200, 3, 4).double() + 1e6
    found, best = store_of(x).statistics(top=50), x.topk(50, 0)
    torch.testing.assert_close(found.mean, x.mean(0), atol=1e-8, rtol=0)
    torch.testing.assert_close(found.variance, x.var(0, correction=0))
    assert torch.equal(found.top_values, best.values)
    assert torch.equal(found.top_rows, best.indices)


def test_a_planted_outlier_is_reported_and_leaving_it_out_restores_the_moments():
    x = noise(120, 16) + 1
    clean = torch.cat([x[:70], x[71:]]).double()
    x[70] *= 100
    with pytest.warns(wb.WorkbenchWarning, match="1 rows of 0 have over 10 times"):
        store = store_of(x)
    assert store.report.outliers["row"].tolist() == [70]
    assert store.statistics().variance.sum() > 10 * clean.var(0).sum()
    kept = store.statistics(rows=~store.outliers())
    torch.testing.assert_close(kept.mean, clean.mean(0))
    torch.testing.assert_close(kept.variance, clean.var(0, correction=0))


def test_top_examples_find_a_planted_token_with_its_text():
    model, site = tiny.model("llama"), "blocks.0.hook_resid_pre"
    store = wb.cache(model, ["The nurse said that", "The king gave the queen a book"], sites=site)
    queen = model.anatomy.embedding.weight[model.tokenize(" queen")[0]]
    best = store.top_examples(queen, n=2, model=model).iloc[0]
    assert (best["document"], best["text"], best["before"]) == (1, " queen", "<s>The king gave the")
    assert store.top_examples(5, n=1).index[0] == store[site][:, 5].argmax()
    assert "Cached activations" in store._repr_html_()
