import numpy as np


def test_a_recipe_is_allowed_exactly_if_its_shares_keep_to_the_limits(make_world):
    free, limited = make_world(), make_world(max_share=["large=0.4"], min_share=["small=0.1"])
    random, outcomes = np.random.default_rng(0), set()
    for _ in range(40):
        wanted = random.dirichlet([3, 3, 1]), 0.5, random.random()
        assert limited.space.allows(limited.space.recipe(limited.space.plain(*wanted)))
        recipe = free.space.recipe(free.space.plain(*wanted))
        large, _, small = free.shares(free.documents.expected_copies(recipe))
        if min(abs(large - 0.4), abs(small - 0.1)) > 0.01:
            outcomes.add(allowed := limited.space.allows(recipe))
            assert allowed == (large < 0.4 and small > 0.1)
    assert outcomes == {True, False}
