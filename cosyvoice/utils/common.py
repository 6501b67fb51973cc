"""Seeding."""

import random

import numpy as np
import torch

from cosyvoice.utils._lacking import lacking_names

__all__ = ["set_all_random_seed"]
__getattr__ = lacking_names(
    __name__,
    "IGNORE_ID TrtContextWrapper fade_in_out get_padding init_weights instruct_list mask_to_bias nucleus_sampling "
    "pad_list random_sampling ras_sampling th_accuracy",
)


def set_all_random_seed(seed: int) -> None:
    """Make the requests that follow repeatable, on every back end: each draws its own seed from torch's generator."""
    for seed_with in (random.seed, np.random.seed, torch.manual_seed):
        seed_with(seed)
