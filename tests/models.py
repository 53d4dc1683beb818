"""A small model with repeated layers, for the tests of the report."""

import torch

from tests.passes.common import cat, rope, swiglu, tensors
from tests.support import DEVICE

HOSTILE = "</style><script>alert('&amp;')</script>\x1b[2J\u202eé"


def lopsided_rope(x, cos, sin):
    return x * cos + cat(-x[..., 2:], x[..., :2]) * sin


class Mlp(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.up = torch.nn.Linear(8, 8, device=DEVICE)

    def forward(self, x):
        return swiglu(x, x @ self.up.weight.sin()).atan()  # a computed weight makes no site


class Layer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.mlp = Mlp()

    def forward(self, x, cos, sin):
        return lopsided_rope(self.mlp(rope(x, cos, sin)), cos, sin).atan()  # no stage has it, so the sites stay apart


class Stack(torch.nn.Module):
    def __init__(self, depth):
        super().__init__()
        self.layers = torch.nn.ModuleList(Layer() for _ in range(depth))

    def forward(self, x, cos, sin):
        for layer in self.layers:
            x = layer(x, cos, sin)
        return x

    @staticmethod
    def inputs():
        return tensors((2, 5, 8), (5, 8), (5, 8))
