"""The variational autoencoder that scores cohorts (the thesis's Algorithm 1 and Eq. 8)."""

import itertools
from typing import Any

import torch
from torch import Tensor, nn

from ddp_byz.cohorts.detectors.spectrum import Spectrum
from ddp_byz.cohorts.rounds import CleanRun, Round
from ddp_byz.common import seeds
from ddp_byz.common.ranges import Count

SURVEY_ROUNDS = 50
BATCH = 128
MIN_SPREAD = 0.1  # of a log energy, so that a feature that was constant cannot decide alone
RESCALING = 1.5  # the standard deviation of the log of a random factor on a cohort's energies


class VAE(nn.Module):
    """The loss of a VAE that was trained on the spectra of clean cohorts' updates.

    With x a cohort's whitened features and q(z | x) the encoder's normal law, the loss is
    |x - decoder(z)|^2 + KL(q || N(0, I)). `hidden` and `latent` are the layers' widths, and `steps`
    is the number of Adam's steps. It is small, and stays on the CPU.
    """

    centre: Tensor
    whitening: Tensor

    def __init__(
        self, model: nn.Module, *, hidden: Count = 64, latent: Count = 8, steps: Count = 800
    ) -> None:
        super().__init__()
        self.latent, self.steps = latent, steps
        self.spectrum = Spectrum([p.shape for p in model.parameters() if p.requires_grad])
        features = self.spectrum.features
        self.register_buffer("centre", torch.zeros(features))
        self.register_buffer("whitening", torch.eye(features))
        self.encoder = _network(features, hidden, 2 * latent)
        self.decoder = _network(latent, hidden, features)

    def forward(self, energies: Tensor, noise: Tensor | float = 0.0) -> Tensor:
        x = (energies.log1p() - self.centre) @ self.whitening
        mean, log_variance = self.encoder(x).chunk(2, 1)
        log_variance = -nn.functional.softplus(log_variance)  # never wider than the prior
        rebuilt = self.decoder(mean + noise * (log_variance / 2).exp())
        divergence = (mean.square() + log_variance.exp() - 1 - log_variance).sum(1) / 2
        return (x - rebuilt).square().sum(1) + divergence

    def fit(self, clean_run: CleanRun) -> None:
        generator = torch.Generator().manual_seed(seeds.derive(0, "vae"))
        # Two runs, since the updates that chose the bands fit them better than any other will.
        self.spectrum.fit(itertools.islice(clean_run(0), SURVEY_ROUNDS), generator)
        energies = torch.cat([self.spectrum.energies(round.means) for round in clean_run(1)])
        # All energies rise and fall together. Whitening keeps that from drowning their ratios.
        features = _rescaled(energies, generator).log1p()
        values, vectors = torch.linalg.eigh(features.T.cov(correction=0))
        self.centre = features.mean(0)
        self.whitening = vectors / (values + MIN_SPREAD**2).sqrt() @ vectors.T
        self._learn(energies, generator)

    def score(self, round: Round) -> Tensor:
        return self(self.spectrum.energies(round.means))

    @torch.enable_grad()
    def _learn(self, energies: Tensor, generator: torch.Generator) -> None:
        for layer in self.modules():
            if isinstance(layer, nn.Linear):
                nn.init.normal_(layer.weight, 0, (3 * layer.in_features) ** -0.5, generator)
                nn.init.zeros_(layer.bias)
        optimizer = torch.optim.Adam(self.parameters(), lr=2e-3, fused=True)
        for _ in range(self.steps):
            batch = energies[torch.randint(len(energies), (BATCH,), generator=generator)]
            noise = torch.randn(BATCH, self.latent, generator=generator)
            optimizer.zero_grad()
            self(_rescaled(batch, generator), noise).mean().backward()
            optimizer.step()

    def get_extra_state(self) -> dict[str, Any]:
        return self.spectrum.state_dict()

    def set_extra_state(self, state: dict[str, Any]) -> None:
        self.spectrum.load_state_dict(state)


def _rescaled(energies: Tensor, generator: torch.Generator) -> Tensor:
    """Honest updates shrink in a long run, and grow where a model has been damaged."""
    return energies * torch.exp(RESCALING * torch.randn(len(energies), 1, generator=generator))


def _network(inputs: int, hidden: int, outputs: int) -> nn.Module:
    with torch.random.fork_rng(devices=[]):  # `_learn` draws the weights again, from its own seed
        return nn.Sequential(nn.Linear(inputs, hidden), nn.ReLU(), nn.Linear(hidden, outputs))
