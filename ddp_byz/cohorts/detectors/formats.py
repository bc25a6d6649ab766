"""The versions of a stored calibration. A change to what one holds or means needs a migration."""

import math
from typing import Any

FORMAT_VERSION = 2

VAE_TENSORS = ["centre", "whitening"] + [
    f"{network}.{layer}.{kind}"
    for network in ("encoder", "decoder")
    for layer in (0, 2)
    for kind in ("weight", "bias")
]
# As measured on MNIST's shards: the longest clean length over a cohort's usual norm, and over the
# short lengths of its round.
LONGEST_OVER_USUAL, SPREAD = 6.0, 3.0


def upgraded(state: dict[str, Any]) -> dict[str, Any]:
    """A calibration of an earlier format in the present one. Anything else comes back as it is."""
    if state.get("format_version") != 1:
        return state
    # Format 1 has no length limit. It holds the longest lengths while alignment is clear, if it
    # ever is, and the VAE's holds each tensor's usual energy.
    scorer, lengths = state["scorer"], [row[3] for row in state["alignment"]["table"]]
    if state["spec"].partition(":")[0] == "vae":
        sizes = map(math.prod, state["layers"].values())
        energies = zip(scorer["spectrum"]["levels"].tolist(), sizes, strict=True)
        lengths.append(LONGEST_OVER_USUAL * math.sqrt(sum(map(math.prod, energies))))
        tensors = dict(zip(VAE_TENSORS, scorer["weights"], strict=True))
        scorer = tensors | {"_extra_state": scorer["spectrum"]}
    limit = {"positions": [0.0], "longest": [max(lengths, default=math.inf)], "spread": SPREAD}
    return state | {"format_version": 2, "scorer": scorer, "length_limit": limit, "settings": {}}
