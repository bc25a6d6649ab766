"""The names of a sweep's folders."""

import hashlib
import json
import re
from typing import Any

from ddp_byz.config import format_1
from ddp_byz.config.identity import identity
from ddp_byz.config.schema import Config


def run_name(config: Config, digests: dict[str, str]) -> str:
    """The digest covers all that decides the result, so a stale run is never reused."""
    return _name(config, [identity(config), digests])


def format_1_name(config: Config) -> str:
    """The name in a sweep of format 1, which covered the settings of that format and no more."""
    config = format_1.as_meant(config, format_1.HIERARCHICAL)
    settings = {key: value for key, value in config.decisive().items() if key in format_1.SETTINGS}
    return _name(config, settings | identity(config))


def slug(text: str) -> str:
    return re.sub(r"[^a-z0-9]+", "_", text.lower())[:48].strip("_")


def _name(config: Config, causes: Any) -> str:
    digest = hashlib.blake2b(json.dumps(causes, sort_keys=True).encode(), digest_size=6).hexdigest()
    rule = config.defense if config.mode == "hierarchical" else config.gar
    return f"{slug(rule)}-{slug(config.attack)}-seed{config.seed}-{digest}"
