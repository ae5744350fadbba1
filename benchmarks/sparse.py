"""Forward plus backward of a sparse-dense product, beside torch and torchsparsegradutils.

    python benchmarks/sparse.py                  # times, in float32
    python benchmarks/sparse.py --memory coo     # peak memory of Adam on a 10⁶ × 10⁶ matrix

Each call computes AX and the gradients for both A and X. Between calls A's values are written
to, as an optimizer would. A peer that takes CSR gets int32 and int64 indices, and its better time.
"""

import argparse
import resource
import statistics
import sys
import time
import warnings

import torch

import stiefel
from stiefel.nn import SparseLinear

CASES = [  # n, nnz, width
    (10**4, 10**5, 1),
    (10**4, 10**5, 64),
    (10**4, 10**6, 64),
    (4096, 8 * 10**5, 256),
    (2 * 10**5, 2 * 10**6, 32),
]
OURS = ("mm, CSR", "mm, COO", "SparseLinear")
LARGEST_DENSE = 20_000  # torch's plain backward passes build an n × n matrix, as a mask does


def contenders(layer, x, g):
    """(name, matrix, call) for every way to compute the product and its two gradients."""
    from torchsparsegradutils import sparse_mm

    def differentiated(name, product, a, x=x, g=g):
        a, x = a.requires_grad_(), x.detach().requires_grad_()

        def call():
            y = product(a, x)
            return y, *torch.autograd.grad(y, (a, x), g)

        return name, a, call

    def csr(dtype):
        a = layer.matrix()
        indices = a.crow_indices().to(dtype), a.col_indices().to(dtype)
        return torch.sparse_csr_tensor(*indices, a.values(), a.shape)

    def coo():
        return csr(torch.int64).to_sparse_coo().coalesce()

    yield differentiated("mm, CSR", stiefel.sparse.mm, csr(torch.int64))
    yield differentiated("mm, COO", stiefel.sparse.mm, coo())
    rows = x.T.contiguous(), g.T.contiguous()  # a layer takes one sample a row
    yield differentiated("SparseLinear", lambda _, x: layer(x), layer.values, *rows)
    for dtype in (torch.int32, torch.int64):
        if x.is_cpu:  # torch has it nowhere else
            summed = lambda a, x: torch.sparse.mm(a, x, reduce="sum")  # noqa: E731
            yield differentiated('torch CSR, reduce="sum"', summed, csr(dtype))
        yield differentiated("torchsparsegradutils", sparse_mm, csr(dtype))
    yield differentiated("torchsparsegradutils", sparse_mm, coo())
    if len(x) <= LARGEST_DENSE:
        for dtype in (torch.int32, torch.int64):
            yield differentiated("torch CSR", torch.sparse.mm, csr(dtype))
        yield differentiated("torch COO", torch.sparse.mm, coo())
        mask = (coo().to_dense() != 0).float()
        yield differentiated("masked dense", lambda a, x: (a * mask) @ x, coo().to_dense())


def values_of(a):
    a = a.detach().coalesce() if a.is_sparse else a.detach()
    return a if a.layout == torch.strided else a.values()


def timed(a, call):
    values_of(a).mul_(1)
    sync = torch.cuda.synchronize if a.is_cuda else lambda: None
    sync()
    start = time.perf_counter()
    result = call()
    sync()
    return time.perf_counter() - start, result


def error(layer, x, g, name, result):
    """The largest relative error of AX and the two gradients, against sums in float64."""
    a = layer.matrix().to_sparse_coo().coalesce()
    (i, j), v = a.indices().long(), a.values().double()
    y, d_a, d_x = (t.detach() for t in result)
    if name == "SparseLinear":
        y, d_x = y.T, d_x.T
    d_a = d_a[i, j] if d_a.shape == a.shape and d_a.layout == torch.strided else values_of(d_a)
    some = slice(0, None, 97)
    pairs = [
        (y[:, 0], v.new_zeros(len(x)).index_add_(0, i, v * x[j, 0])),
        (d_x[:, 0], v.new_zeros(len(x)).index_add_(0, j, v * g[i, 0])),
        (d_a[some], (g[i[some]].double() * x[j[some]]).sum(1)),
    ]
    return max(((found - exact).norm() / exact.norm()).item() for found, exact in pairs)


def compare(n, nnz, width, args):
    """Each contender's median seconds and its error."""
    layer = SparseLinear.random(n, n, nnz / n**2, bias=False, device=args.device)
    x, g = torch.randn(2, n, width, device=args.device)
    entries = []
    for name, a, call in contenders(layer, x, g):
        first, result = timed(a, call)
        entries.append((name, a, call, first, error(layer, x, g, name, result), []))
    leader = min(first for name, _, _, first, _, _ in entries if name not in OURS)
    for turn in range(args.rounds):
        for name, a, call, first, _, times in entries:
            if turn and name not in OURS and first > 5 * leader:
                continue  # too far behind for more rounds to matter
            spent = len(times)
            while sum(times[spent:]) < 0.05:
                times.append(timed(a, call)[0])
    results = {}
    for name, _, _, _, err, times in entries:
        results[name] = min(results.get(name, (float("inf"), 0)), (statistics.median(times), err))
    return results


def speed(args):
    print(f"torch {torch.__version__}, {args.device}, {torch.get_num_threads()} threads")
    ratios = {name: [] for name in OURS}
    for case in (CASES[k] for k in args.cases):
        results = compare(*case, args)
        fastest = min(seconds for name, (seconds, _) in results.items() if name not in OURS)
        print("\nn = {:,}, nnz = {:,}, width = {}".format(*case))
        for name, (seconds, err) in results.items():
            print(f"  {name:<26}{seconds * 1e3:10.2f} ms{fastest / seconds:8.2f}×  error {err:.0e}")
            if name in OURS:
                ratios[name].append(fastest / seconds)
    sizes = ["{:,}, {:,}, {}".format(*CASES[k]) for k in args.cases]
    print(f"\n| n, nnz, width | {' | '.join(sizes)} | Mean |\n" + "|---" * (len(sizes) + 2) + "|")
    for name, values in ratios.items():
        cells = [f"{value:.1f}×" for value in (*values, statistics.geometric_mean(values))]
        print(f"| {name} | {' | '.join(cells)} |")


def memory(kind, n=10**6, nnz=10**7, width=16, steps=10):
    """Train on the CPU, from shuffled indices with duplicates, as users have them."""
    a = torch.sparse_coo_tensor(torch.randint(n, (2, nnz)), torch.randn(nnz), (n, n))
    x = torch.randn(width, n)
    if kind == "layer":
        layer = SparseLinear(a)
        del a
        optimizer, forward = torch.optim.Adam(layer.parameters(), lr=0.05), lambda: layer(x)
    else:
        a = (a if kind == "coo" else a.to_sparse_csr()).requires_grad_()
        optimizer = stiefel.RiemannianAdam([a], lr=0.05, manifold=stiefel.SparseSupport())
        x = x.T.contiguous()
        forward = lambda: stiefel.sparse.mm(a, x)  # noqa: E731
    losses = []
    for _ in range(steps):
        optimizer.zero_grad()
        loss = forward().square().mean()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    unit = 1 if sys.platform == "darwin" else 1024
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
    print(f"{kind}: loss {losses[0]:.2f} -> {losses[-1]:.2f}, peak memory {peak / 1e9:.2f} GB")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--cases", type=int, nargs="+", default=range(len(CASES)))
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--memory", choices=["coo", "csr", "layer"])
    args = parser.parse_args()
    warnings.filterwarnings("ignore", "Sparse")
    torch.manual_seed(0)
    if args.memory:
        memory(args.memory)
    else:
        speed(args)


if __name__ == "__main__":
    main()
