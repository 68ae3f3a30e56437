"""Makes the inputs of a decoder's steps, for the names that exporters give them."""

from collections.abc import Mapping

import numpy as np

TOKENS = "input_ids"
FOLLOWERS = "attention_mask", "position_ids"
"""In a first run, these have the shape of the tokens."""


def after(held: int, inputs: Mapping[str, np.ndarray], count: int) -> dict[str, np.ndarray]:
    """Returns the inputs for the first `count` of the tokens in `inputs`, once the state holds `held` others."""
    tokens = inputs[TOKENS][:, :count]
    own = {
        TOKENS: tokens,
        "attention_mask": np.ones((len(tokens), held + count)),
        "position_ids": np.broadcast_to(np.arange(held, held + count), tokens.shape),
        "use_cache_branch": np.array([held > 0]),
    }
    return {name: own[name].astype(array.dtype) if name in own else array for name, array in inputs.items()}
