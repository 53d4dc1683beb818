"""Attention that copies only to move its heads before or after its tokens."""

import torch
import torch.nn.functional as F

from tests.passes.common import cat, layer_norm, rope, tensors
from tests.support import DEVICE

HEADS, WIDTH, TEXT, IMAGE = 3, 16, 5, 12
CHANNELS = HEADS * WIDTH
DTYPE = torch.float32 if DEVICE == "cpu" else torch.bfloat16  # the back end for float32 has one layout for its result


def inputs(batch=2, image=IMAGE):
    text, image, weights = tensors(
        (batch, TEXT, CHANNELS), (batch, image, CHANNELS), (3, CHANNELS, CHANNELS), dtype=DTYPE
    )
    return text, image, weights / 8


def split(x, weight):
    return F.linear(x, weight).unflatten(-1, (HEADS, WIDTH))


def heads(x, weight):
    return split(x, weight).transpose(1, 2)


def attended(query, key, value):
    return F.scaled_dot_product_attention(query, key, value).transpose(1, 2).flatten(2) * 2


def joined_with_heads_first(text, image, weights):
    return attended(*(cat(heads(text, own), heads(image, own), dim=2) for own in weights))


def normed_and_rotated(text, image, weights):
    query, key, value = (heads(image, own) for own in weights)
    query, key, table = layer_norm(query), layer_norm(key), image[0, TEXT:, :WIDTH].cos()
    for x in (query, key):
        x[:, :, TEXT:] = rope(x[:, :, TEXT:], table, table)
    return attended(query, key, value)


def made_contiguous(text, image, weights):
    return attended(*(heads(image, own).contiguous() for own in weights))


def repeated_by_one(text, image, weights):
    query, key, value = (heads(image, own) for own in weights)
    return attended(query, key, value.repeat_interleave(1, dim=3))


def joined_with_tokens_first(text, image, weights):
    return attended(*(cat(split(text, own), split(image, own), dim=1).transpose(1, 2) for own in weights))


def spared(report):
    return [site.op for site in report.sites if site.family == "attention"].count("no copy")


COPIED = {
    "joined": joined_with_heads_first,
    "normed and rotated": normed_and_rotated,
    "made contiguous": made_contiguous,
    "repeated by one": repeated_by_one,
}
