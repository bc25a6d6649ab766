"""What a rule's spec meant in format 1, which did not store the keys that were left unset."""

from ddp_byz.common import specs

FORMAT_1_DEFAULTS = {"centered_clipping": {"tau": "10.0"}, "dnc": {"coordinates": "10000"}}


def as_in_format_1(chain: str) -> str:
    """The chain, with the defaults of that format written out where today's differ.

    >>> as_in_format_1("nnm+dnc")
    'nnm+dnc:coordinates=10000'
    """
    stages = (
        specs.Spec(name, FORMAT_1_DEFAULTS.get(name, {}) | options)
        for name, options in map(specs.parse, specs.split_chain(chain))
    )
    return specs.canonical("+".join(map(str, stages)))
