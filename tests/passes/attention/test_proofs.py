"""What is proved of a mask. Each claim is also held against the mask's values at several sizes."""

import math
import random

import pytest
import torch
import torch.nn.functional as F
from torch.fx.experimental.proxy_tensor import make_fx

from fusewright.common import private_torch
from fusewright.passes.attention import masks
from fusewright.passes.graph.facts import GraphFacts

INF, MIN = math.inf, torch.finfo(torch.float32).min


def grid(x):
    places = torch.arange(x.shape[1])
    return places[:, None], places


def ones(x, **options):
    return torch.ones(x.shape[1], x.shape[1], **options)


def below(x):
    i, j = grid(x)
    return j <= i


def within_segments(positions):
    """As transformers has it."""
    segments = (torch.diff(positions, prepend=positions[:, :1] - 1) != 1).cumsum(-1)
    samples, (i, j) = torch.arange(positions.shape[0])[:, None, None], grid(positions)
    return (j <= i) & (segments[samples, i] == segments[samples, j])


def written(mask, where, value):
    mask = mask.clone()
    mask[where] = value
    return mask


def attending_somewhere(x):
    bias = ones(x).mul(MIN).triu(1)
    return bias * ~(bias == MIN).all(-1, keepdim=True)


CAUSAL = {
    "compared": below,
    "strictly": lambda x: grid(x)[1] < grid(x)[0] + 1,
    "difference": lambda x: ~(grid(x)[0] - grid(x)[1] < 0),
    "tril": lambda x: ones(x).tril().bool(),
    "triu": lambda x: ~ones(x, dtype=torch.bool).triu(1),
    "transposed": lambda x: ones(x).triu().T != 0,
    "flipped": lambda x: ones(x, dtype=torch.bool).triu().flip(0, 1),
    "bias": lambda x: torch.full_like(ones(x), -INF).triu(1),
    "masked_fill": lambda x: (ones(x) * 0).masked_fill(ones(x).tril() == 0, MIN),
    "inverted": lambda x: (1.0 - below(x).float()) * MIN,
    "multiplied": lambda x: torch.full_like(ones(x), MIN) * (grid(x)[1] > grid(x)[0]),
    "log": lambda x: ones(x).tril().log(),
    "cuDNN's": lambda x: torch.where(below(x), 0.0, -65504.0).bfloat16(),
    "literal": lambda x: torch.where(below(x), torch.tensor(0.0), torch.tensor(-INF)),
    "assigned": lambda x: written(ones(x) * 0, ~below(x), -INF),
    "aligned": lambda x: F.pad(below(x), (0, 8 - x.shape[1] % 8))[:, : x.shape[1]].expand(2, -1, -1),
    "cut": lambda x: torch.ones(x.shape[1] + 5, x.shape[1] + 5).tril()[5:, 5:].bool(),
    "segments": lambda x: within_segments(grid(x)[1].expand(2, -1) + 3),
    "no padding": lambda x: below(x) & torch.ones_like(x).bool()[:, None],
    "counted": lambda x: (places := torch.ones_like(x).cumsum(-1))[:, None] <= places[..., None],
    "unmasking": attending_somewhere,
}
# With how far ahead of a query, and behind it, a visible key may be.
NOT_CAUSAL = {
    "one ahead": (lambda x: ones(x).tril(1).bool(), 1, INF),
    "one behind": (lambda x: ones(x).tril(-1).bool(), -1, INF),
    "anticausal": (lambda x: below(x).T, INF, 0),
    "prefix": (lambda x: below(x) | (grid(x)[1] < 3), 2, INF),
    "one shown": (lambda x: written(below(x), (1, 3), True), 2, INF),
    "one hidden": (lambda x: written(below(x), (3, 1), False), 0, INF),
    "a column hidden": (lambda x: written(below(x), (slice(None), slice(2, 3)), False), 0, INF),
    "window": (lambda x: below(x) & (grid(x)[1] > grid(x)[0] - 4), 0, 3),
    "both ways": (lambda x: (grid(x)[0] - grid(x)[1]).abs() <= 2, 2, 2),
    "chunks": (lambda x: below(x) & (grid(x)[0] // 4 == grid(x)[1] // 4), 0, 3),
    "blocks": (lambda x: grid(x)[0] // 4 >= grid(x)[1] // 4, 3, INF),
    "dilated": (lambda x: below(x) & ((grid(x)[0] - grid(x)[1]) % 2 == 0), 0, INF),
    "padded": (lambda x: below(x) & x.bool()[:, None], 0, INF),
    "packed": (within_segments, 0, INF),
    "every other position": (lambda x: within_segments(grid(x)[1].expand(2, -1) * 2), 0, 0),
    "given positions": (lambda x: x[:, None] <= x[..., None], INF, INF),
    "rounded": (lambda x: grid(x)[1].bfloat16() <= grid(x)[0].bfloat16(), INF, INF),
    "wrapped": (lambda x: grid(x)[1].to(torch.int8) <= grid(x)[0].to(torch.int8), INF, INF),
    "a mild bias": (lambda x: torch.where(below(x), 0.0, -1e4), INF, INF),
    "ones and zeros": (lambda x: below(x).float(), INF, INF),
    "slopes": (lambda x: torch.where(below(x), (grid(x)[1] - grid(x)[0]) * 0.5, -INF), 0, INF),
}


def given(length):
    return torch.randint(3, (2, length))


def proved(build, length=9, mode="symbolic", decomposed=True):
    table = private_torch.inductor_decompositions() if decomposed else None
    graph = make_fx(torch.func.functionalize(lambda x: build(x)), table, tracing_mode=mode)(given(length)).graph
    facts, mask = GraphFacts(graph), graph.output_node().args[0]
    with facts.examples.planning():
        claims = masks.proved(mask, mask.meta["val"].shape, facts)
    for size in (5, length, 300) if mode == "symbolic" else [length]:
        assert_true_of(claims, build(given(size)))
    return claims


def assert_true_of(claims, mask):
    bias = torch.where(mask, 0.0, -INF) if mask.dtype == torch.bool else mask.float()
    (queries, keys), is_zero, hides = bias.shape[-2:], bias == 0, bias <= masks.HIDES
    ahead = torch.arange(keys) - torch.arange(queries)[:, None]
    assert (hides | (ahead <= claims.ahead) & (-ahead <= claims.behind)).all()
    assert not claims.is_plain or (is_zero | hides).all()
    assert not claims.rows_see or is_zero.any(-1).all()
    assert queries > claims.open_up_to or is_zero.all()
    assert queries > claims.causal_up_to or torch.where(ahead <= 0, is_zero, hides).all()


@pytest.mark.parametrize("name", CAUSAL)
def test_a_causal_mask_is_so_at_every_size(name):
    claims = proved(CAUSAL[name])
    assert (claims.causal_up_to, claims.is_plain, claims.rows_see) == (INF, True, True)


@pytest.mark.parametrize("name", CAUSAL)
def test_and_at_one_size_before_it_is_decomposed(name):
    assert proved(CAUSAL[name], mode="fake", decomposed=False).causal_up_to == INF


@pytest.mark.parametrize("name", NOT_CAUSAL)
def test_any_other_has_only_its_band(name):
    build, *band = NOT_CAUSAL[name]
    claims = proved(build)
    assert claims.causal_up_to < 9
    assert [claims.ahead, claims.behind] == band


def test_a_window_is_causal_up_to_its_length():
    assert proved(NOT_CAUSAL["window"][0]).causal_up_to == 4
    assert proved(NOT_CAUSAL["window"][0], 4, "fake").causal_up_to == INF
    assert proved(NOT_CAUSAL["chunks"][0]).causal_up_to == 4


def test_a_mask_that_hides_nothing():
    assert proved(lambda x: (grid(x)[0] >= 0) & (grid(x)[1] < x.shape[1])).open_up_to == INF
    assert proved(lambda x: (grid(x)[0] - grid(x)[1]).abs() <= 64).open_up_to == 65


def test_a_packed_row_sees_itself_and_a_padded_one_may_not():
    assert proved(within_segments).rows_see
    assert not proved(NOT_CAUSAL["padded"][0]).rows_see


def test_more_keys_than_queries_are_causal_only_from_the_top_left():
    def wide(diagonal):
        return lambda x: torch.ones(x.shape[1], x.shape[1] + 3).tril(diagonal).bool()

    assert proved(wide(0)).causal_up_to == INF
    assert proved(wide(3)).causal_up_to < 2


@pytest.mark.slow
def test_a_long_formula_is_given_up():
    def build(x):
        mask = below(x)
        for step in range(2, 40):
            mask = mask ^ ((grid(x)[0] + grid(x)[1]) % step == 0)
        return mask

    assert proved(build, 50, "fake").causal_up_to < 50


def random_mask(rng, x, depth):
    def number(own):
        first, n = rng.choice(own), rng.randint(1, 4)
        forms = [first, first + n, n - first, first * n, first // n, first % n, first - rng.choice(own)]
        return rng.choice([*forms, (first - n).abs(), first.clamp(max=n), first.flip(0), first.cumsum(0)])

    if not depth:
        compare = rng.choice([torch.le, torch.lt, torch.ge, torch.eq, torch.ne])
        return compare(number(grid(x)), number([*grid(x), x[0]])) & ones(x).bool()
    a, b, n = random_mask(rng, x, depth - 1), random_mask(rng, x, rng.randrange(depth)), rng.randint(1, 3)
    moved = [a.T, a.flip(1), a.roll(n, 1), F.pad(a, (n, -n), value=n > 1), torch.cat([a[:n], b[n:]])]
    moved += [a.flatten().flip(0).view_as(a), a[-n].expand_as(a), a[:, grid(x)[1] // 2], a.repeat(1, 2)[:, ::2]]
    moved += [written(a, slice(n, -1), b[0]), a | ~a.any(-1, keepdim=True)]
    return rng.choice([a & b, a | b, a ^ b, ~a, a.tril(n - 2), a.triu(-n), below(x) & a, below(x) | a, *moved])


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(20))
def test_nothing_false_is_proved_of_a_random_mask(seed):
    proved(lambda x: random_mask(random.Random(seed), x, 2), 6, "fake")
