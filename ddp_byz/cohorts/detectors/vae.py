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


class VAE:
    """The loss of a VAE that was trained on the spectra of clean cohorts' updates."""

    def __init__(
        self, model: nn.Module, *, hidden: Count = 64, latent: Count = 8, steps: Count = 800
    ) -> None:
        self.hidden, self.latent, self.steps = hidden, latent, steps
        self.spectrum = Spectrum([p.shape for p in model.parameters() if p.requires_grad])
        self.centre = self.whitening = torch.empty(0)
        self.weights: list[Tensor] = []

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
        self._train(energies, generator)

    def score(self, round: Round) -> Tensor:
        return self._loss(self.spectrum.energies(round.means), noise=0.0)

    @torch.enable_grad()
    def _train(self, energies: Tensor, generator: torch.Generator) -> None:
        width, hidden, latent = energies.shape[1], self.hidden, self.latent
        self.weights = []
        for inputs, outputs in (
            (width, hidden), (hidden, 2 * latent), (latent, hidden), (hidden, width)
        ):  # fmt: skip
            weight = torch.randn(outputs, inputs, generator=generator) / (3 * inputs) ** 0.5
            self.weights += [weight.requires_grad_(), torch.zeros(outputs, requires_grad=True)]
        optimizer = torch.optim.Adam(self.weights, lr=2e-3, fused=True)
        for _ in range(self.steps):
            batch = energies[torch.randint(len(energies), (BATCH,), generator=generator)]
            noise = torch.randn(BATCH, latent, generator=generator)
            optimizer.zero_grad()
            self._loss(_rescaled(batch, generator), noise).mean().backward()
            optimizer.step()
        self.weights = [weight.detach() for weight in self.weights]

    def _loss(self, energies: Tensor, noise: Tensor | float) -> Tensor:
        x = (energies.log1p() - self.centre) @ self.whitening
        mean, log_variance = _network(x, *self.weights[:4]).chunk(2, 1)
        log_variance = -nn.functional.softplus(log_variance)  # never wider than the prior
        rebuilt = _network(mean + noise * (log_variance / 2).exp(), *self.weights[4:])
        divergence = (mean.square() + log_variance.exp() - 1 - log_variance).sum(1) / 2
        return (x - rebuilt).square().sum(1) + divergence

    def state_dict(self) -> dict[str, Any]:
        weights = [self.centre, self.whitening, *self.weights]
        return {"spectrum": self.spectrum.state_dict(), "weights": weights}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.spectrum.load_state_dict(state["spectrum"])
        self.centre, self.whitening, *self.weights = (weight.cpu() for weight in state["weights"])


def _rescaled(energies: Tensor, generator: torch.Generator) -> Tensor:
    """Honest updates shrink in a long run, and grow where a model has been damaged."""
    return energies * torch.exp(RESCALING * torch.randn(len(energies), 1, generator=generator))


def _network(x: Tensor, first: Tensor, bias: Tensor, second: Tensor, offset: Tensor) -> Tensor:
    return nn.functional.linear(nn.functional.linear(x, first, bias).relu(), second, offset)
