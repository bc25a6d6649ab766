"""Fang, Cao, Jia and Gong 2020, "Local Model Poisoning Attacks to Byzantine-Robust Federated
Learning"."""

import torch

from ddp_byz.attacks.base import Attack
from ddp_byz.attacks.lines import AgainstKrum
from ddp_byz.updates import Updates


class FangKrum(AgainstKrum):
    """The honest mean's signs, reversed and as large as Krum allows."""

    def forge(self, honest: Updates, f: int) -> Updates:
        against = -honest.mean().map_columns(torch.sign)
        return self.farthest(honest, f, honest.zeros(), against) * against


class FangTrim(Attack):
    """Per coordinate, up to a factor 2 past the honest extreme that opposes the mean."""

    def forge(self, honest: Updates, f: int) -> Updates:
        def beyond(rows: torch.Tensor) -> torch.Tensor:
            values, draws = rows[:-f], rows[-f:]
            rises = values.sum(dim=0) > 0
            extreme = torch.where(rises, values.amin(dim=0), values.amax(dim=0))
            limit = torch.where((extreme > 0) == rises, extreme / 2, extreme * 2)
            return torch.lerp(extreme, limit, draws)

        return honest.stack(honest.noise(self.seeds(), "uniform")).map_columns(beyond)
