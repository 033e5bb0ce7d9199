"""The networks that are timed. All but `shipped` are written as users write theirs: attributes and a `forward`."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class LeNet5(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(3, 6, kernel_size=5)
        self.conv2 = nn.Conv2d(6, 16, kernel_size=5)
        self.dense1 = nn.Linear(16 * 5 * 5, 120)
        self.dense2 = nn.Linear(120, 84)
        self.classes = nn.Linear(84, 10)

    def forward(self, images: Tensor) -> Tensor:
        features = F.max_pool2d(F.relu(self.conv1(images)), 2)
        features = F.max_pool2d(F.relu(self.conv2(features)), 2)
        hidden = F.relu(self.dense1(torch.flatten(features, 1)))
        return self.classes(F.relu(self.dense2(hidden)))


class SmallResNet(nn.Module):
    """Two strided 3x3 convolutions, one residual block with group normalization, and global pooling."""

    def __init__(self) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(3, 16, kernel_size=3, stride=2, padding=1)
        self.conv2 = nn.Conv2d(16, 32, kernel_size=3, stride=2, padding=1)
        self.block = nn.Conv2d(32, 32, kernel_size=3, padding=1)
        self.block_norm = nn.GroupNorm(4, 32)
        self.classes = nn.Linear(32, 10)

    def forward(self, images: Tensor) -> Tensor:
        features = F.relu(self.conv1(images))
        features = F.relu(self.conv2(features))
        features = F.relu(features + self.block_norm(self.block(features)))
        return self.classes(features.mean(dim=(2, 3)))


class Block(nn.Module):
    """Its attention is made of linear layers, because Opacus cannot take `nn.MultiheadAttention`."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads, self.norm1, self.norm2 = heads, nn.LayerNorm(width), nn.LayerNorm(width)
        self.projections, self.merge = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.expand, self.contract = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        query, key, value = self.projections(self.norm1(x)).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.merge(F.scaled_dot_product_attention(query, key, value).transpose(1, 2).flatten(2))
        return x + self.contract(F.gelu(self.expand(self.norm2(x))))


class SmallTransformer(nn.Module):
    """Classifies 32 tokens of a vocabulary of 2,000, with two blocks of width 64."""

    WORDS, LENGTH, WIDTH = 2000, 32, 64

    def __init__(self) -> None:
        super().__init__()
        self.words, self.places = nn.Embedding(self.WORDS, self.WIDTH), nn.Embedding(self.LENGTH, self.WIDTH)
        self.blocks = nn.Sequential(Block(self.WIDTH, 4), Block(self.WIDTH, 4))
        self.classes = nn.Linear(self.WIDTH, 10)

    def forward(self, tokens: Tensor) -> Tensor:
        places = torch.arange(tokens.shape[1]).repeat(len(tokens), 1)
        return self.classes(self.blocks(self.words(tokens) + self.places(places)).mean(1))


def shipped_lenet5() -> nn.Sequential:
    """Our `lenet5`, which pools before the ReLU."""
    features = [nn.Conv2d(3, 6, 5), nn.MaxPool2d(2), nn.ReLU(), nn.Conv2d(6, 16, 5), nn.MaxPool2d(2), nn.ReLU()]
    head = [nn.Linear(400, 120), nn.ReLU(), nn.Linear(120, 84), nn.ReLU(), nn.Linear(84, 10)]
    return nn.Sequential(*features, nn.Flatten(), *head)


NETWORKS = {"lenet5": LeNet5, "residual": SmallResNet, "shipped": shipped_lenet5}
"""For CIFAR-10."""
