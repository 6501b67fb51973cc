import numpy as np
import pytest
import torch

from cosyvoice.models.base import SamplingConfig
from cosyvoice.models.sampling import NOTHING, SamplingParams, failure_id, sample, sample_rows

CONFIG = SamplingConfig(top_p=0.8, top_k=5, window=10, repeat_share=0.1)
END, DRAWS = 12, 20000
PEAKED = np.array([3, 2.5, 2, 1, 0.5, 0, 0, -1, -1, -2, -2, -3, 2.2, -9, 0.3])
FLAT = np.linspace(0.5, 0, 15)


def two_draws(logits, window, barred, config, random):
    """The rule as it is stated, one token at a time."""
    p = np.exp(logits)
    p[END:] *= not barred
    p /= p.sum()
    nucleus = []
    for token in np.argsort(-p):
        if p[nucleus].sum() < config.top_p and len(nucleus) < config.top_k:
            nucleus.append(token)
    tokens = random.choice(nucleus, DRAWS, p=p[nucleus] / p[nucleus].sum())
    for token, chosen in [(token, tokens == token) for token in nucleus]:
        if window.count(token) >= config.window * config.repeat_share:
            others = p * (np.arange(len(p)) != token)
            tokens[chosen] = random.choice(len(p), chosen.sum(), p=others / others.sum())
    return np.minimum(tokens, END)


@pytest.mark.parametrize("logits", [PEAKED, FLAT], ids=["cut by top_p", "cut by top_k"])
@pytest.mark.parametrize("barred", [False, True])
@pytest.mark.parametrize(("window", "share"), [([], 0.1), ([0], 0.1), ([0, 1, 9], 0.1), ([0, 0, 1], 0.2)])
def test_against_a_two_draw_simulation(logits, barred, window, share):
    config = SamplingConfig(CONFIG.top_p, CONFIG.top_k, CONFIG.window, share)
    draws = SamplingParams(seed=1, count=DRAWS, min_tokens=DRAWS * barred)
    windows = torch.tensor(draws.window(window, 10)).expand(DRAWS, -1)
    ours = sample(torch.tensor(logits).expand(DRAWS, -1), windows, torch.from_numpy(draws.plan), config, END).numpy()
    theirs = two_draws(logits, window, barred, config, np.random.default_rng(2))
    ours, theirs = (np.bincount(tokens, minlength=END + 1) for tokens in (ours, theirs))
    assert np.all(np.abs(ours - theirs) <= 4 * np.sqrt(ours + theirs))
    assert ours[END] == 0 or not barred


def test_a_repeated_token_that_holds_all_the_mass_is_still_replaced():
    logits = torch.full((1, 15), -300.0)
    logits[0, 3], logits[0, 7] = 100, -200
    assert sample_rows(logits, [(SamplingParams(0, 5, 0), [3])], CONFIG, END).item() == 7


@pytest.mark.parametrize("uniform", [0.0, 1.0])
def test_extreme_uniforms_never_pick_a_barred_or_excluded_token(uniform):
    plans, windows = torch.tensor([[uniform, uniform, 1]]), torch.arange(10)[None]
    token = sample(torch.tensor(PEAKED)[None], windows, plans, CONFIG, END).item()
    assert 0 < token < END


def test_logits_that_are_not_finite_are_reported_for_their_row_alone():
    logits = torch.tensor(PEAKED).repeat(2, 1)
    logits[0, 4] = torch.nan
    bad, good = sample_rows(logits, [(SamplingParams(0, 5, 5), [])] * 2, CONFIG, END).tolist()
    assert bad == failure_id(END)
    assert good < END


def test_a_continued_request_goes_on_with_the_same_numbers_and_window():
    later = SamplingParams(seed=5, count=10, min_tokens=0, offset=15, earlier=[7, 8])
    assert np.array_equal(later.plan, SamplingParams(seed=5, count=25, min_tokens=0).plan[15:])
    assert later.window([9], 4) == [NOTHING, 7, 8, 9]
    assert later.window([1, 2, 3, 4, 5], 4) == [2, 3, 4, 5]
