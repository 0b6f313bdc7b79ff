"""A user's network in two halves, on an encoder that stands for a pretrained one."""

import torch
from torch import nn

from torchcaps.models import Familiarity


class Split(nn.Module):
    def __init__(self, input_shape, num_classes, *, frozen=True, dropout=0.2, floor=-50.0):
        super().__init__()
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            self.encoder = nn.Sequential(nn.Conv2d(input_shape[0], 4, 3), nn.AdaptiveMaxPool2d(3))
        self.encoder.requires_grad_(not frozen)
        # None of these three changes the features of ordinary images.
        self.spare = nn.Parameter(torch.zeros(1), requires_grad=False)
        self.ceiling, self.floor = nn.Buffer(torch.tensor(50.0), persistent=False), floor
        self.hidden = nn.Sequential(nn.Flatten(), nn.Dropout(dropout), nn.Linear(36, 8), nn.Tanh())
        self.head = nn.Linear(8, num_classes)
        self.familiarity = Familiarity(4, num_classes)

    def forward(self, images):
        return self.forward_head(self.forward_features(images))

    def forward_features(self, images):
        return self.encoder(images).clamp(min=self.floor).minimum(self.ceiling + self.spare)

    def forward_head(self, features):
        return self.head(self.hidden(features))

    def layer_rates(self):
        return {"encoder": 0.1}

    def head_layers(self):
        return ("hidden", "head")
