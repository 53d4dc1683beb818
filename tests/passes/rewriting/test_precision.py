"""Roundings that the user asked for are kept."""

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

import fusewright
from tests.passes.common import B, C, S, adaln, chain, each, each_family, rms_norm, swiglu, tensors
from tests.support import ALWAYS, DEVICE, ops_in

EMULATING = {"emulate_precision_casts": True}


@each_family
def test_a_site_is_declined_if_inductor_is_to_give_eagers_bits(family):
    fn, inputs = chain(family, dtype=torch.bfloat16)
    with torch._inductor.config.patch(EMULATING):
        report, stock = (fusewright.explain(fn, **ALWAYS, **own)(*inputs) for own in ({}, {"only": []}))
    assert [(site.family, site.reason.split()[0]) for site in report.sites] == [(family, "emulate_precision_casts")]
    assert torch.equal(report.output, stock.output)


@pytest.mark.slow
def test_the_option_gives_stocks_bits():
    def fn(gate, up):
        return gate.tanh() * up

    inputs = tensors((32, 64), (32, 64), dtype=torch.bfloat16)
    compiled = torch.compile(fn, backend=fusewright.backend(policy="always"), options=EMULATING)
    assert torch.equal(compiled(*inputs), torch.compile(fn, options=EMULATING)(*inputs))


def round_trip(x):
    return x.bfloat16().float()


def quantised(x, before_rounding=lambda x: x, largest_of=lambda x: x):
    scale = largest_of(x).abs().amax(-1, keepdim=True) / 127
    return before_rounding(x / scale).round().clamp(-128, 127).char(), scale


ROUND_TRIPS = {
    "of the input": (lambda x, y: quantised(round_trip(x)), ["chain"]),
    "of a glu": (lambda x, y: quantised(round_trip(swiglu(x, y))), ["chain"]),
    "of an adaln": (lambda x, y: quantised(round_trip(adaln(x, y, y.cos()))), ["chain"]),
    # On a GPU, make_fx leaves the norm whole, and the op reads its rounded result.
    "of a sum's norm": (
        lambda x, y: quantised(round_trip(rms_norm(x + y))),
        ["chain" if DEVICE == "cpu" else "quantize"],
    ),
    "of the quotient": (lambda x, y: quantised(x, before_rounding=round_trip), []),
    "for the scale alone": (lambda x, y: quantised(x, largest_of=round_trip), []),
}


@each(("fn", "expected"), ROUND_TRIPS)
def test_a_round_trip_before_a_quantisation_is_kept(fn, expected):
    inputs = tensors((B, S, C), (B, S, C))
    module = make_fx(fn)(*inputs)

    fusewright.FusionPass(policy="always", provider="reference")(module.graph)

    assert ops_in(module.graph) == expected
    (steps, scale), (wanted_steps, wanted_scale) = module(*inputs), fn(*inputs)
    torch.testing.assert_close(scale, wanted_scale, rtol=1e-6, atol=0)
    assert (steps != wanted_steps).sum() <= 2  # at a tie; without the round trip, dozens differ
