"""A tanh network u(x, t) whose derivatives come from one forward pass."""

import math
from itertools import pairwise

import torch
from jaxtyping import Float
from torch import Tensor, nn

from workbench.kernels import linear
from workbench.pinn.families import Family

_FUNDAMENTAL = 4.0  # its period is longer than [0, 1], so harmonics do not make the field periodic in time
_HARMONIC_SPREAD = 0.01


class Network(nn.Module):
    """Maps points (x, t) to the field. Hidden layers are the modules `hidden.0`, `hidden.1`, ...

    A periodic family sees x as a cosine and a sine, which makes its boundary condition exact. Other
    conditions are left to the loss, so that the field stays a plain linear read-out of the last hidden layer.
    """

    def __init__(self, family: Family, *, width: int, depth: int, seed: int) -> None:
        super().__init__()
        self.family = family
        generator = torch.Generator().manual_seed(seed)
        in_x, in_t = family.sharpness
        spread = [in_x] * (2 if family.periodic else 1) + [in_t] + [_HARMONIC_SPREAD] * (2 * family.harmonics)
        sizes = [len(spread)] + [width] * depth + [family.components]
        maps = [_glorot(inner, outer, generator) for inner, outer in pairwise(sizes)]
        with torch.no_grad():
            first = maps[0]
            first.weight.normal_(generator=generator).mul_(torch.tensor(spread))
            centres = torch.rand(first.weight.shape, generator=generator) * 2 - 1
            first.bias.copy_(-(first.weight * centres).sum(1))  # each unit switches inside the domain
        self.hidden = nn.ModuleList(nn.Sequential(affine, nn.Tanh()) for affine in maps[:-1])
        self.readout = maps[-1]

    def forward(self, points: Float[Tensor, "point 2"]) -> Float[Tensor, "point component"]:
        state = self._features(points)[0]
        for layer in self.hidden:
            state = layer(state)
        return self.readout(state)

    def derivatives(self, points: Float[Tensor, "point 2"]) -> Float[Tensor, "4 point component"]:
        """u, u_t, u_x and u_xx, carried forward together: training then needs only one backward pass."""
        *inner, last = (module for module in self.modules() if isinstance(module, nn.Linear))
        jet = self._features(points)
        for affine in inner:
            a, a_t, a_x, a_xx = linear(jet, affine.weight.T)
            h = torch.tanh(a + affine.bias)
            slope = 1 - h * h
            h_x = slope * a_x
            jet = torch.stack([h, slope * a_t, h_x, torch.addcmul(slope * a_xx, h * h_x, a_x, value=-2)])
        u, *rest = linear(jet, last.weight.T)
        return torch.stack([u + last.bias, *rest])

    def _features(self, points: Float[Tensor, "point 2"]) -> Float[Tensor, "4 point feature"]:
        """The first layer's input, and its derivatives in the order of `derivatives`."""
        x, t = points.unbind(-1)
        zero, one = torch.zeros_like(x), torch.ones_like(x)
        columns = [[2 * t - 1, 2 * one, zero, zero]]
        if self.family.periodic:
            k = math.pi / self.family.half_width
            cos, sin = torch.cos(k * x), torch.sin(k * x)
            columns[:0] = [[cos, zero, -k * sin, -k * k * cos], [sin, zero, k * cos, -k * k * sin]]
        else:
            columns[:0] = [[x / self.family.half_width, zero, one / self.family.half_width, zero]]
        features = torch.stack([torch.stack(column) for column in columns], -1)
        if not self.family.harmonics:
            return features
        rates = _FUNDAMENTAL * torch.arange(1, self.family.harmonics + 1).to(points)
        cos, sin = torch.cos(t[:, None] * rates), torch.sin(t[:, None] * rates)
        waves, slopes = torch.cat([cos, sin], 1), torch.cat([-rates * sin, rates * cos], 1)
        return torch.cat([features, torch.stack([waves, slopes, 0 * waves, 0 * waves])], -1)


def _glorot(inner: int, outer: int, generator: torch.Generator) -> nn.Linear:
    affine = nn.utils.skip_init(nn.Linear, inner, outer)  # leaves the global random state alone
    nn.init.xavier_normal_(affine.weight, generator=generator)
    nn.init.zeros_(affine.bias)
    return affine
