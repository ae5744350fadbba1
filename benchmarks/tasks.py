"""The tasks of training.py. Each has tall or square orthonormal `matrices`, and `free` tensors.

`loss(matrices, free, step)` is the loss on that step's batch, and with no step the measure that
must reach `target` within `limit` steps. The measure is on held-out data, except for `Rotation`,
whose data are the weights to be rounded. A target is what POGO's Adam reaches in 400 steps.
"""

import itertools
from pydoc_data.topics import topics

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits

import stiefel


def orthonormal(*shape):
    return stiefel.Stiefel().random(shape)


class Task:
    limit, every = 800, 10  # the second is the steps between looks at the measure

    def __init__(self, seed, device):
        torch.manual_seed(seed)
        self.free = []
        self.build()
        for name, value in vars(self).items():
            moved = [t.to(device) for t in value] if isinstance(value, list) else value.to(device)
            setattr(self, name, moved)


class Pca(Task):
    """The top 16 of 256 directions, of variances 1/k, from batches of 32 fresh samples."""

    target = 0.006  # the share of the best variance that is still missing

    def build(self):
        variances = 1 / torch.arange(1.0, 257)
        self.root = orthonormal(256, 256) * variances.sqrt()
        self.best = variances[:16].sum()
        self.batches = torch.randn(self.limit, 32, 256) @ self.root.T
        self.matrices = [orthonormal(256, 16)]

    def loss(self, matrices, free, step=None):
        if step is None:
            return 1 - (self.root.T @ matrices[0]).square().sum() / self.best
        return -(self.batches[step] @ matrices[0]).square().sum() / 32


class Classifier(Task):
    """The cross-entropy on 397 of scikit-learn's digits, after batches of 128 of the other 1,400.

    Each image is moved by up to a pixel and gets noise, so that random features fail.
    """

    def build(self):
        digits = load_digits()
        images = torch.tensor(digits.images / 8 - 0.6, dtype=torch.float32)
        moves = itertools.product((-1, 0, 1), repeat=2)
        moved = torch.stack([images.roll(move, (1, 2)).flatten(1) for move in moves])
        order = torch.randperm(len(images), generator=torch.Generator().manual_seed(0))
        batches = order[torch.randint(1400, (self.limit, 128))]
        held_out = order[1400:].repeat(3)[:1152].view(-1, 128)
        rows = torch.cat([batches, held_out])
        self.images = moved[torch.randint_like(rows, 9), rows] + torch.randn(*rows.shape, 64) / 4
        self.labels = torch.tensor(digits.target)[rows]
        self.matrices = [orthonormal(*shape) for shape in self.shapes]
        head = torch.randn(10, self.widths[-1]) / (3 * self.widths[-1]) ** 0.5
        self.free = [*map(torch.zeros, self.widths), head, torch.zeros(10)]

    def loss(self, matrices, free, step=None):
        rows = slice(self.limit, None) if step is None else step
        hidden = self.features(self.images[rows].view(-1, 64), matrices, free)
        return F.cross_entropy(F.linear(hidden, *free[-2:]), self.labels[rows].view(-1))


class Digits(Classifier):
    """64 → 128 → 64 → 10, with two orthogonal ReLU layers."""

    target = 0.32
    shapes, widths = [(128, 64)] * 2, [128, 64]

    def features(self, x, matrices, free):
        return F.linear(F.linear(x, matrices[0], free[0]).relu(), matrices[1].T, free[1]).relu()


class Deep(Classifier):
    """Six orthogonal tanh layers of width 192."""

    target = 0.22
    shapes, widths = [(192, 64)] + [(192, 192)] * 5, [192] * 6

    def features(self, x, matrices, free):
        for weight, bias in zip(matrices, free, strict=False):
            x = (5 / 3 * F.linear(x, weight, bias)).tanh()  # torch's gain for tanh
        return x


class Rnn(Classifier):
    """A tanh RNN of 128 units that reads an image four pixels at a time, with orthogonal maps."""

    target = 0.56
    shapes, widths = [(128, 4), (128, 128)], [128]

    def features(self, x, matrices, free):
        inputs = F.linear(x.view(-1, 16, 4).transpose(0, 1), 4 * matrices[0], free[0])
        hidden = torch.zeros_like(inputs[0])
        for drive in inputs:
            hidden = torch.addmm(drive, hidden, matrices[1].T).tanh()
        return hidden


class Transformer(Task):
    """Two pre-norm blocks of width 64 with every matrix orthogonal, on Python's help pages.

    The embeddings, the norms' gains and the head are free. A batch is 16 runs of 16 bytes, and the
    last tenth of the text is held out.
    """

    target = 2.11

    def build(self):
        text = " ".join(" ".join(dict.fromkeys(topics.values())).split())
        self.text = torch.tensor(list(text.encode("ascii", "ignore")))
        seen = len(self.text) * 9 // 10
        held_out = torch.linspace(seen, len(self.text) - 17, 256).long().view(-1, 16, 1)
        starts = torch.cat([torch.randint(seen - 17, (self.limit, 16, 1)), held_out])
        self.batches = starts + torch.arange(17)
        block = [(64, 64)] * 4 + [(128, 64)] * 2
        self.matrices = [orthonormal(*shape) for shape in block * 2]
        tables = [torch.randn(128, 64), torch.randn(16, 64), torch.randn(128, 64) / 14]
        self.free = tables + [torch.ones(64) for _ in range(5)]

    def loss(self, matrices, free, step=None):
        places = self.batches[self.limit :].flatten(0, 1) if step is None else self.batches[step]
        tokens, (embedding, positions, head, *gains) = self.text[places], free
        x = F.embedding(tokens[:, :-1], embedding) + positions
        for layer in range(2):
            *projections, out, up, down = matrices[6 * layer : 6 * layer + 6]
            normed = F.layer_norm(x, (64,), gains[2 * layer])
            heads = [(normed @ w.T).unflatten(-1, (4, 16)).transpose(1, 2) for w in projections]
            mixed = F.scaled_dot_product_attention(*heads, is_causal=True)
            x = x + mixed.transpose(1, 2).flatten(2) @ out.T
            x = x + (F.layer_norm(x, (64,), gains[2 * layer + 1]) @ up.T).relu() @ down
        logits = F.layer_norm(x, (64,), gains[4]) @ head.T
        return F.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())


class Rotation(Task):
    """A rotation of 256 that makes 1,024 heavy-tailed rows of weights easy to round to 4 bits.

    It trains on the fourth moment of 64 rows at a time. The measure is the squared rounding error
    with one scale a row, over that at the random start.
    """

    target = 0.45

    def build(self):
        rows = torch.distributions.StudentT(4.0).sample((1024, 256))
        self.rows = F.normalize(rows * torch.randn(256).mul(0.5).exp()) * 16
        self.batches = torch.randint(1024, (self.limit, 64))
        self.matrices = [orthonormal(256, 256)]
        self.start = self.error(self.matrices[0])

    def error(self, rotation):
        turned = self.rows @ rotation
        unit = turned.abs().amax(1, keepdim=True) / 7
        return ((turned / unit).round() * unit - turned).square().mean()

    def loss(self, matrices, free, step=None):
        if step is None:
            return self.error(matrices[0]) / self.start
        return (self.rows[self.batches[step]] @ matrices[0]).square().square().sum(1).mean() / 64


class Tuning(Task):
    """Fine-tuning: three orthogonal tanh layers of 128 learn a network that is near by.

    Each batch is 32 fresh samples. The measure is the squared error over that at the start.
    """

    target = 0.001

    def build(self):
        self.matrices = [orthonormal(128, 128) for _ in range(3)]
        self.free = [torch.zeros(128) for _ in range(3)]
        turns = [torch.randn(128, 128) * 0.3 / 16 for _ in range(3)]
        teacher = [x @ (a - a.T).matrix_exp() for x, a in zip(self.matrices, turns, strict=True)]
        self.inputs = torch.randn(self.limit + 16, 32, 128)
        self.outputs = self.run(self.inputs, teacher, torch.randn(3, 128) / 20)
        self.start = torch.ones(())
        self.start = self.loss(self.matrices, self.free)

    def run(self, x, matrices, biases):
        for weight, bias in zip(matrices, biases, strict=True):
            x = F.linear(x, weight, bias).tanh()
        return x

    def loss(self, matrices, free, step=None):
        rows = slice(self.limit, None) if step is None else step
        return (
            F.mse_loss(self.run(self.inputs[rows], matrices, free), self.outputs[rows]) / self.start
        )


TASKS = {
    kind.__name__.lower(): kind for kind in (Pca, Digits, Deep, Rnn, Transformer, Rotation, Tuning)
}
