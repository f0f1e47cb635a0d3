"""The model of `job.toml`."""

import torch

import piper


class Mlp(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.ModuleList(torch.nn.Linear(8192, 8192) for _ in range(4))

    def forward(self, x):
        for layer in self.layers:
            with piper.annotate("PP"):
                x = layer(x).relu()
        return x.square().mean()


def build():
    with torch.device("meta"):
        return Mlp(), (torch.zeros(4, 4096, 8192),)
