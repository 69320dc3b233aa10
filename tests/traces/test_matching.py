import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from workbench.traces.setup import with_controls


@settings(derandomize=True, max_examples=40, deadline=None)
@given(st.lists(st.sampled_from([0.0, 0.1, 1.0, 30.0]), min_size=2, max_size=40), st.integers(0, 99))
def test_a_random_set_is_distinct_and_uses_idle_candidates_last(energies, seed):
    energy, rng = np.array(energies), np.random.default_rng(seed)
    chosen = rng.permutation(len(energy))[: len(energy) // 2]
    live = np.count_nonzero(np.delete(energy, chosen))
    for drawn in with_controls(chosen, energy, 3, rng).random:
        assert len({*drawn, *chosen}) == 2 * len(chosen)
        assert np.count_nonzero(energy[drawn]) == min(live, len(chosen))


def test_stand_ins_are_of_the_same_layer_and_of_like_size():
    energy, layers = np.tile(np.geomspace(1e-4, 1e4, 400), 3), np.arange(1200) // 400
    chosen = np.array([100, 700, 1000])
    found = with_controls(chosen, energy, 8, np.random.default_rng(0), layers)
    assert np.abs(found.random - chosen).max() <= 6
    assert len(np.unique(found.random)) > 9
    assert 0.9 < found.size < 1.1
