// Muon's direction for real matrices, as `_maps/spectral.py` has it. native.cpp includes this
// after matrix.inc, once for each instruction set.

template <class T, bool LANES>
struct Spectral {
  using M = Matrix<T, LANES, 0>;
  using V = typename M::V;
  using Entry = typename M::Entry;
  static constexpr int MATRICES = 4;

  V* room;  // for MATRICES of the skew matrix's size
  int p;
  bool tall, by_gram;
  int threads;

  static long vectors(int p, bool tall) {
    const long q = tall ? 2 * p : p;
    return MATRICES * q * ((q + M::PER - 1) / M::PER);
  }

  // From Ω and KᴴK, which is overwritten, to the direction's Ω, and the Z that makes its K from K·Z.
  // `scale` brings the largest entry of Ω and K to 1.
  __attribute__((noinline)) void direction(const M omega, const M gram, const M z, Entry scale) const {
    const int q = tall && !by_gram ? 2 * p : p;
    auto matrix = [&](int k) { return M{room + k * vectors(p, tall) / MATRICES, q, q, 0}; };
    if (tall && by_gram) return gram_sign(omega, gram, z, scale, matrix(0), matrix(1), matrix(2));
    const M s = matrix(0);
    s.clear();
    for (int i = 0; i < p; ++i)
      for (int j = 0; j < omega.width(); ++j) s.row(i)[j] = omega.row(i)[j] * (2 * scale);
    if (tall) {
      factor(gram, scale);
      for (int i = 0; i < p; ++i)
        for (int j = i; j < p; ++j) s.at(p + i, j) = gram.at(i, j), s.at(j, p + i) = -gram.at(i, j);
    }

    const M sign = skew_sign(s, matrix(1), matrix(2), matrix(3));
    const M top = omega;
    z.clear();
    for (int i = 0; i < p; ++i) std::memcpy(z.row(i), sign.row(i), p * sizeof(Entry));
    top.set_adjoint(z);
    top.update([](V u, V v) { return (v - u) * T(0.5); }, z);
    for (int i = p - 1; i >= 0 && tall; --i) {  // RZ = the sign's lower left block
      std::memcpy(z.row(i), sign.row(p + i), p * sizeof(Entry));
      const M row = z.slice(i, i + 1);
      for (int k = i + 1; k < p; ++k) {
        const Entry r = gram.at(i, k);
        row.update([=](V u, V v) { return u - r * v; }, z.slice(k, k + 1));
      }
      const Entry inverse = 1 / gram.at(i, i);
      row.update([=](V u) { return u * inverse; });
    }
    z.update([=](V u) { return u * scale; });
  }

 private:
  static constexpr T QUINTICS[5][3] = {{8.29987, -23.74991, 17.19702}, {4.09498, -2.96623, 0.5437},
                                       {3.81077, -2.79088, 0.52752}, {3.00868, -2.21394, 0.46454},
                                       {2.09445, -1.45975, 0.38583}};
  static constexpr T FEW_QUINTICS[3][3] = {
      {7.64178, -21.49102, 15.48163}, {3.19977, -2.35587, 0.47992}, {2.2179, -1.57299, 0.39705}};

  // start + alpha·AᵀB, which is symmetric or skew.
  __attribute__((noinline)) void half(const M& out, const M* start, T alpha, const M& a, const M& b,
                                      T symmetry = 1) const {
    const int shares = out.rows < 64 ? 1 : threads;
    in_parallel(shares, [&](int part) { out.set_product(start, alpha, a, b, M::Operation::upper, part, shares); });
    out.mirror(symmetry);
  }

  INLINE void gram_sign(const M omega, const M h, const M z, Entry scale, const M q, const M spare,
                        const M a) const {
    a.update([=](V, V w) { return w * (2 * scale); }, omega);
    h.update([=](V u) { return u * scale * scale; });
    half(h, &h, 1, a, a);
    const Entry square = 1 / greater(root(h.squared_norm()), Entry{} + 1), unit = root(square);
    h.update([=](V u) { return u * square; });
    for (int step = 0; step < 3; ++step) {
      const T linear = FEW_QUINTICS[step][0], cubic = FEW_QUINTICS[step][1], quintic = FEW_QUINTICS[step][2];
      half(q, &h, quintic / cubic, h, h);
      q.update([=](V u) { return u * cubic; }), q.shift(linear);
      if (step) half(spare, nullptr, 1, z, q);
      if (step) z.update([](V, V v) { return v; }, spare);
      else z.update([=](V, V v) { return v * unit; }, q);
      if (step < 2) half(spare, nullptr, 1, h, q), half(h, nullptr, 1, q, spare);
    }
    spare.set_product(nullptr, 1, a, z);
    omega.set_adjoint(spare);
    omega.update([](V u, V v) { return (v - u) * T(0.5); }, spare);
    z.update([=](V u) { return u * scale; });
  }

  // Cholesky's R of scale²·C plus a shift, on and above the diagonal. A failure leaves NaN.
  INLINE void factor(const M c, Entry scale) const {
    c.update([=](V u) { return u * scale * scale; });
    const Entry shift = greater(T(5e-7) * root(c.squared_norm()), Entry{} + T(1e-12));
    for (int k = 0; k < p; ++k) {
      const Entry pivot = root(c.at(k, k) + shift), inverse = 1 / pivot;
      for (int j = k / M::PER; j < c.width(); ++j) c.row(k)[j] *= inverse;
      c.at(k, k) = pivot;
      for (int i = k + 1; i < p; ++i) {
        const Entry r = c.at(k, i);
        for (int j = i / M::PER; j < c.width(); ++j) c.row(i)[j] -= r * c.row(k)[j];
      }
    }
  }

  INLINE M skew_sign(M s, const M h, const M polynomial, M next) const {
    // The factors a and b of aS + S(bH + cH²) are owed to S and H until the end.
    T owed = 1;
    for (int step = 0; step < (by_gram ? 3 : 5); ++step) {
      const auto [a, b, c] = by_gram ? FEW_QUINTICS[step] : QUINTICS[step];
      half(h, nullptr, owed * owed, s, s, 1);
      if (step == 0) {
        const Entry square = 1 / greater(root(h.squared_norm()), Entry{} + 1), unit = root(square);
        s.update([=](V u) { return u * unit; }), h.update([=](V u) { return u * square; });
      }
      half(polynomial, &h, c / b, h, h, 1);
      half(next, &s, -b / a, s, polynomial, -1);
      std::swap(s, next), owed *= a;
    }
    s.update([=](V u) { return u * owed; });
    return s;
  }

  INLINE static Entry greater(Entry u, Entry v) { return v > u ? v : u; }

  INLINE static Entry root(Entry e) {
    if constexpr (!LANES) return __builtin_sqrt(e);
    else {
      for (int l = 0; l < M::W; ++l) e[l] = __builtin_sqrt(e[l]);
      return e;
    }
  }
};
