"""Small networks as users write them, with attributes and a `forward`. Each comes with inputs for it."""

import torch
import torch.nn.functional as F
from lightning.pytorch import LightningModule
from torch import nn

CLASSES, WORDS = 4, 12


class Net(LightningModule):
    shape = (6,)

    def __init__(self):
        super().__init__()
        torch.manual_seed(1)
        self.build()

    def build(self):
        self.hidden, self.head = nn.Linear(6, 6), nn.Linear(6, CLASSES)

    def forward(self, x):
        return self.head(self.hidden(x).tanh())

    def training_step(self, batch, batch_idx):
        inputs, labels = batch
        return F.cross_entropy(self(inputs), labels)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.5)

    @classmethod
    def examples(cls, count):
        generator = torch.Generator().manual_seed(count)
        labels = torch.randint(CLASSES, (count,), generator=generator)
        if cls.shape == "tokens":
            tokens = torch.randint(1, WORDS, (count, 5), generator=generator)
            tokens[::2, 3:] = 0
            return tokens, labels
        return torch.randn(count, *cls.shape, generator=generator), labels


class LeNet(Net):
    shape = (2, 20, 20)

    def build(self):
        self.c1, self.c2, self.head = nn.Conv2d(2, 3, 5), nn.Conv2d(3, 4, 5), nn.Linear(16, CLASSES)

    def forward(self, x):
        x = F.max_pool2d(self.c2(F.max_pool2d(F.relu(self.c1(x)), 2)), (2, 2)).relu()
        return self.head(x.view(x.size(0), -1))


class Residual(Net):
    shape = (3, 8, 8)

    def build(self):
        self.stem, self.body = nn.Conv2d(3, 8, 3, 2, 1), nn.Conv2d(8, 8, 3, padding=1, bias=False)
        self.norm, self.act, self.head = nn.GroupNorm(2, 8), nn.ReLU(inplace=True), nn.Linear(8, CLASSES)

    def forward(self, x):
        x = self.act(self.stem(x))
        out = self.norm(self.body(x))
        out += x
        return self.head(self.act(out).mean((2, 3)))


class Frozen(Residual):
    def build(self):
        super().build()
        self.stem.requires_grad_(False)
        self.norm = nn.BatchNorm2d(8).eval()
        self.norm.running_mean.normal_()
        self.head.bias.requires_grad_(False)


class WithBatchNorm(Residual):
    def build(self):
        super().build()
        self.norm = nn.BatchNorm2d(8)


class Branches(Net):
    shape = (4, 6, 6)

    def build(self):
        self.depthwise, self.wide = nn.Conv2d(4, 4, 3, padding="same", groups=4), nn.Conv2d(4, 2, 2, dilation=2)
        self.up, self.line = nn.ConvTranspose2d(2, 2, 3), nn.Conv1d(6, 3, 3, stride=2, padding=1)
        self.head, self.temperature = nn.Linear(15, CLASSES), nn.Parameter(torch.tensor(1.5))
        self.register_buffer("centre", torch.rand(4, 1, 1), persistent=False)

    def forward(self, x):
        x = x - self.centre
        x = torch.cat([F.gelu(self.depthwise(x)), self.up(self.wide(x))], 1)
        return self.head(self.line(F.avg_pool2d(x, 2).flatten(2)).flatten(1)) / self.temperature


class Transformer(Net):
    shape, dropout = "tokens", 0.0

    def build(self):
        self.words, self.places = nn.Embedding(WORDS, 8, padding_idx=0), nn.Embedding(5, 8)
        self.layer = nn.TransformerEncoderLayer(8, 2, 16, self.dropout, batch_first=True)
        self.head = nn.Linear(8, CLASSES)

    def forward(self, tokens):
        x = self.words(tokens) + self.places(torch.arange(tokens.shape[1], device=tokens.device))
        return self.head(self.layer(x, src_key_padding_mask=tokens == 0)[:, 0])


class TransformerWithDropout(Transformer):
    dropout = 0.2


class TiedDecoder(Net):
    shape = "tokens"

    def build(self):
        self.words, self.places = nn.Embedding(WORDS, 8, padding_idx=0), nn.Parameter(torch.randn(1, 5, 8))
        self.attention, self.head = nn.MultiheadAttention(8, 2), nn.Linear(8, WORDS, bias=False)
        self.head.weight = self.words.weight

    def training_step(self, batch, batch_idx):
        tokens = batch[0]
        x = (self.words(tokens) + self.places).transpose(0, 1)
        later = torch.ones(5, 5, dtype=torch.bool, device=x.device).triu(1)
        logits = self.head(self.attention(x, x, x, attn_mask=later)[0]).permute(1, 2, 0)
        return F.cross_entropy(logits[..., :-1], tokens[:, 1:], label_smoothing=0.1)


class Dropouts(Residual):
    def forward(self, x):
        x = F.dropout2d(self.stem(x), 0.3, self.training)
        x = F.dropout(self.body(x), 0.2, self.training, inplace=True)
        return self.head(F.dropout(x.amax((2, 3)), 0.1, self.training))


class Penalized(Net):
    """A layer that is used twice, one that is not used, a teacher's pass without gradient, and a hook."""

    def build(self):
        super().build()
        self.spare = nn.Linear(2, 2)
        self.hidden.register_forward_hook(lambda layer, inputs, output: output * 2)

    def training_step(self, batch, batch_idx):
        logits = self.head(self.hidden(self.hidden(batch[0]).sigmoid()))
        with torch.no_grad():
            target = self(batch[0] + 1)
        penalty = F.mse_loss(logits, target) + self.head.weight.square().sum() / 10
        return {"loss": F.nll_loss(logits.log_softmax(-1), batch[1]) + penalty}


class CentresTheBatch(Net):
    def forward(self, x):
        return super().forward(x - 0.9 * x.mean(0))


APART = [LeNet, Residual, Frozen, Branches, Transformer, TiedDecoder, Penalized]
"""Those that draw nothing, and treat each record alone."""
