// The memory of L-BFGS with a learned diagonal, as `solvers/_lbfgs.py` has it. native.cpp includes
// this once for each instruction set. It computes in double precision, whatever it stores.

template <class T>
class Pairs {
  static constexpr int W = BYTES / sizeof(double);
  typedef double V __attribute__((vector_size(BYTES)));
  typedef T Stored __attribute__((vector_size(W * sizeof(T))));

  // W numbers of each vector, or the fewer that are left at the end.
  struct Run {
    long at;
    int count;

    INLINE V operator()(const T* from, T padding = 0) const {
      Stored v = Stored{} + padding;
      std::memcpy(&v, from + at, count * sizeof(T));
      return __builtin_convertvector(v, V);
    }
    INLINE V put(T* to, V v) const {
      const Stored narrow = __builtin_convertvector(v, Stored);
      std::memcpy(to + at, &narrow, count * sizeof(T));
      return v;
    }
  };

  const Ring& ring;
  T* const b = (T*)ring.store;  // the diagonal, and after it each pair's s and y

  INLINE T* s(long pair) const { return b + (1 + 2 * (pair % ring.capacity)) * ring.length; }
  INLINE T* y(long pair) const { return s(pair) + ring.length; }

  template <class F>
  INLINE double sum(F f) const {
    V even = {}, odd = {};  // separate sums don't wait for each other
    long at = 0;
    for (; at + 2 * W <= ring.length; at += 2 * W) even += f(Run{at, W}), odd += f(Run{at + W, W});
    for (; at < ring.length; at += W) even += f(Run{at, lesser(W, ring.length - at)});
    double total = 0;
    for (int l = 0; l < W; ++l) total += even[l] + odd[l];
    return total;
  }

 public:
  explicit Pairs(const Ring& ring) : ring(ring) {}

  // Adds the pair between two points with their gradients, if its curvature is positive.
  bool add(const T* x0, const T* g0, const T* x1, const T* g1) const {
    const double curvature = sum([=](Run r) ALWAYS { return (r(x1) - r(x0)) * (r(g1) - r(g0)); });
    if (!(curvature > 0)) return false;
    const double unit = 1 / __builtin_sqrt(curvature);
    T *const s = this->s(ring.count), *const y = this->y(ring.count), *const b = this->b;
    const double scale = sum([=](Run r) ALWAYS {
      const V change = r.put(y, (r(g1) - r(g0)) * unit);
      return change * (change / r(b, 1));
    });
    const double along = scale * sum([=](Run r) ALWAYS {
      const V step = r.put(s, (r(x1) - r(x0)) * unit);
      return step * (r(b) * step);
    });
    const double share = 0.999 / (along ? along : 1);
    sum([=](Run r) ALWAYS {
      const V scaled = scale * r(b), image = scaled * r(s);
      return r.put(b, scaled + r(y) * r(y) - share * image * image);
    });
    return true;
  }

  // −Hg by the two loops, each update of the vector in one pass with the next inner product.
  void descent(const T* g, T* d) const {
    const long newest = ring.count - 1, oldest = ring.count > ring.capacity ? ring.count - ring.capacity : 0;
    double alphas[Ring::MOST];
    const T *const b = this->b, *const last = s(newest);
    double product = sum([=](Run r) ALWAYS { return r.put(d, -r(g)) * r(last); });
    for (long i = newest; i >= oldest; --i) {
      const double alpha = alphas[i - oldest] = product;
      const T *const change = y(i), *const next = i > oldest ? s(i - 1) : nullptr;
      if (next) product = sum([=](Run r) ALWAYS { return r.put(d, r(d) - alpha * r(change)) * r(next); });
      else product = sum([=](Run r) ALWAYS { return r.put(d, (r(d) - alpha * r(change)) / r(b, 1)) * r(change); });
    }
    for (long i = oldest; i <= newest; ++i) {
      const double weight = alphas[i - oldest] - product;
      const T *const step = s(i), *const next = i < newest ? y(i + 1) : step;
      product = sum([=](Run r) ALWAYS { return r.put(d, r(d) + weight * r(step)) * r(next); });
    }
  }
};

template <class T>
bool on_pairs(const Ring& ring) {
  const Pairs<T> pairs(ring);
  auto vector = [&](int k) { return (T*)ring.vectors[k]; };
  if (ring.vectors[2]) return pairs.add(vector(0), vector(1), vector(2), vector(3));
  return pairs.descent(vector(0), vector(1)), true;
}

bool on_pairs(const Ring& ring) { return ring.single ? on_pairs<float>(ring) : on_pairs<double>(ring); }
