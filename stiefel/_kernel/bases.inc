// What a solver asks of Stiefel at each iterate, as `manifolds/_orthonormal.py` has it, for a
// contiguous stack of tall real matrices. native.cpp includes this after matrix.inc, once for each
// instruction set.

template <class T>
class Bases {
  using M = Matrix<T, false, 0>;
  using S = Simd<T>;
  using V = typename S::Vector;
  static constexpr int W = S::W;
  static constexpr int SHORT = 64;  // the longest sum whose rounding the guarantee can bear

  const int n, p;
  V* const room;

  Bases(const Basis& job, int thread)
      : n(job.rows), p(job.columns), room((V*)((job.setting.room + 63) / 64 * 64) + thread * vectors(job)) {}

 public:
  static long vectors(const Basis& job) { return (2L * job.rows + 3 * job.columns) * ((job.columns + W - 1) / W); }

  // Adds each matrix's number to the total that it returns.
  static double perform(const Basis& job) {
    const int threads = job.count < 32 ? 1 : job.setting.threads;
    std::atomic<double> total(0);
    in_parallel(threads, [&](int part) {
      const Bases bases(job, part);
      double sum = 0;
      for (long i = job.count * part / threads; i < job.count * (part + 1) / threads; ++i) {
        const long at = i * job.rows * job.columns;
        const T* const x = (const T*)job.x + at;
        double number = 0;
        if (job.task == Basis::residual) ((T*)job.out)[i] = bases.residual(x);
        else if (job.task == Basis::move) number = !bases.move(x, (const T*)job.v + at, (T*)job.out + at);
        else number = bases.cotangent(x, (const T*)job.v + at, (T*)job.out + at, job.task);
        if (job.each) ((double*)job.each)[i] = number;
        sum += number;
      }
      for (double seen = total; !total.compare_exchange_weak(seen, seen + sum);) {}
    });
    return total;
  }

 private:
  INLINE int width() const { return (p + W - 1) / W; }
  INLINE M tall(int k) const { return {room + long(k) * n * width(), n, p, 0}; }
  INLINE M square(int k) const { return {tall(2).data + k * p * width(), p, p, 0}; }

  INLINE M load(int k, const T* from) const {
    const M m = tall(k);
    for (int i = 0; i < n; ++i)
      for (int j = 0; j < p; j += W) m.row(i)[j / W] = S::load(from + i * p + j, lesser(W, p - j));
    return m;
  }

  INLINE void store(const M m, T* to) const {
    for (int i = 0; i < n; ++i)
      for (int j = 0; j < p; j += W) S::store(to + i * p + j, m.row(i)[j / W], lesser(W, p - j));
  }

  // G − X·sym(XᵀG), or G − XXᵀG for spans. Returns the square of its norm in the task's metric.
  T cotangent(const T* point, const T* gradient, T* out, int task) const {
    const M x = load(0, point), g = load(1, gradient), a = square(0), skew = square(1);
    a.set_product(nullptr, 1, x, g, M::Operation::adjoint);
    if (task != Basis::horizontal) {
      skew.set_adjoint(a);
      skew.update([](V u, V v) { return (v - u) * T(0.5); }, a);
      a.update([](V u, V v) { return u - v; }, skew);
    }
    g.set_product(&g, -1, x, a);
    store(g, out);
    return g.squared_norm() + (task == Basis::canonical ? skew.squared_norm() : 0);
  }

  // ZᵀZ − I, summed in short runs and those with Kahan's compensation.
  INLINE M defect(const M z) const {
    const M e = square(0), run = square(1), lost = square(2);
    e.clear(), lost.clear();
    for (int first = 0; first < n; first += SHORT) {
      const M rows = z.slice(first, lesser(first + SHORT, n));
      run.set_product(&lost, 1, rows, rows, M::Operation::upper);
      e.add_upper(run, lost);
    }
    e.mirror(), e.shift(-1);
    return e;
  }

  T residual(const T* point) const {
    const M e = defect(load(0, point));
    return e.largest() + 0 * e.squared_norm();  // which keeps a NaN
  }

  // Z(I + E)^(−1/2) at Z = X + V as a series, unless the step is too long for that.
  bool move(const T* point, const T* step, T* out) const {
    const M z = load(0, point), y = load(1, step);
    z.update([](V u, V v) { return u + v; }, y);
    const M e = defect(z);
    const T size = __builtin_sqrt(e.squared_norm());
    if (!(size <= T(0.25))) return false;
    int order = 1;
    for (T term = size * size; term > std::numeric_limits<T>::epsilon(); term *= size) ++order;
    M f = square(1), next = square(2);
    f.update([](V, V v) { return v; }, e);
    for (int k = order - 1; k > 0; --k) {
      next.set_product(&e, -T(2 * k + 1) / T(2 * k + 2), e, f);
      std::swap(f, next);
    }
    y.set_product(&z, -0.5, z, f);
    store(y, out);
    return true;
  }
};

double on_bases(const Basis& job) {
  return job.setting.single ? Bases<float>::perform(job) : Bases<double>::perform(job);
}
