"""What a rule's spec meant in format 1, which did not store the keys that were left unset."""

from ddp_byz.common import specs

FORMAT_1_DEFAULTS: dict[str, dict[str, float]] = {
    "centered_clipping": {"tau": 10.0},
    "clip": {"radius": 1.0},
    "dnc": {"coordinates": 10_000},
}


def as_in_format_1(chain: str) -> str:
    """The chain, with the defaults of that format written out where today's differ.

    >>> as_in_format_1("nnm+dnc")
    'nnm+dnc:coordinates=10000'
    """
    stages = []
    for name, options in map(specs.parse, specs.split_chain(chain)):
        earlier = {key: str(value) for key, value in FORMAT_1_DEFAULTS.get(name, {}).items()}
        stages.append(str(specs.Spec(name, earlier | options)))
    return specs.canonical("+".join(stages))
