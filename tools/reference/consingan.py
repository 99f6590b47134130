"""Reference implementation of ConSinGAN's published iteration, for benchmarks and tests."""

import copy
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from uw_d2.generate.consingan.trainer import ConSinGAN


class ReferenceConSinGAN:
    """Trains a copy of ``model``, on which ``begin_stage`` must have been called."""

    def __init__(self, model: ConSinGAN) -> None:
        self.generator = generator = copy.deepcopy(model.generator)
        self.critic = copy.deepcopy(model.critic).requires_grad_()
        stage = model.stage
        self.real = model.real_images[stage].contiguous()
        self.fixed_noise = [noise.float().contiguous() for noise in model.fixed_noise[: stage + 1]]
        groups = [
            {"params": generator.blocks[index].parameters(), "lr": 5e-4 * 0.1 ** (stage - index)}
            for index in range(max(stage - 2, 0), stage + 1)
        ]
        groups += [{"params": generator.head.parameters(), "lr": 5e-4 * 0.1**stage}] * (stage < 3)
        groups += [{"params": generator.tail.parameters()}]
        self.generator_optimizer = torch.optim.Adam(groups, 5e-4, (0.5, 0.999))
        self.critic_optimizer = torch.optim.Adam(self.critic.parameters(), 5e-4, (0.5, 0.999))

    def generate_image(self, noise_maps: Sequence[Tensor]) -> Tensor:
        """Return the ``(1, C, H, W)`` image for ``noise_maps``, as ``Generator.forward`` does."""
        generator = self.generator

        def upsample_maps(x: Tensor, stage: int, padding: int) -> Tensor:
            size = [length + padding for length in generator.sizes[stage]]
            return F.interpolate(x, size, mode="bicubic", align_corners=True)

        x = generator.blocks[0](F.pad(upsample_maps(generator.head(noise_maps[0]), 0, 2), [2] * 4))
        for stage in range(1, len(noise_maps)):
            noisy = upsample_maps(x, stage, 6) + generator.amplitudes[stage] * noise_maps[stage]
            x = generator.blocks[stage](noisy) + upsample_maps(x, stage, 0)
        return generator.tail(x).tanh()

    def update_weights(self, blend_weights: Tensor, *noise_maps: Tensor) -> None:
        """Train on ``blend_weights`` and ``noise_maps``, as ``ConSinGAN.update_weights`` does."""
        for step, blend_weight in enumerate(blend_weights, 1):
            self.critic_optimizer.zero_grad()
            (-self.critic(self.real)).backward()
            with torch.set_grad_enabled(step == len(blend_weights)):
                fake = self.generate_image([noise.float().contiguous() for noise in noise_maps])
            self.critic(fake.detach()).backward()
            interpolated = self.real.lerp(fake.detach(), blend_weight).requires_grad_()
            scores = self.critic.tail(self.critic.units(interpolated))
            (gradient,) = torch.autograd.grad(scores.sum(), interpolated, create_graph=True)
            (0.1 * ((gradient.norm(dim=1) - 1) ** 2).mean()).backward()
            self.critic_optimizer.step()
        self.generator_optimizer.zero_grad()
        reconstruction_loss = F.mse_loss(self.generate_image(self.fixed_noise), self.real)
        (10 * reconstruction_loss - self.critic(fake)).backward()
        for _ in range(3):
            self.generator_optimizer.step()
