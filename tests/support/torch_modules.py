"""What the tests of torch's modules share."""

import torch
from torch.utils._pytree import tree_map

import twinmoe.torch as tm
from tests.support.small_checkpoints import Checkpoint


def load_module(folder, dialect, device="cpu", **options):
    return tm.MoeBlock(
        tm.load_block(Checkpoint(dialect=dialect, **options).save(folder), 1, device)
    )


def blank(module):
    return tm.MoeBlock(tree_map(torch.zeros_like, module.block))


def addresses(module):
    return [tensor.data_ptr() for tensor in module.buffers()]
