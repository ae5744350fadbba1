// Small dense linear algebra on SIMD vectors. native.cpp includes this once for each instruction
// set, with BYTES and REGISTERS defined.
//
// A Matrix has one of two layouts, and all code serves both:
//   rows:  one matrix; a vector holds W neighbours in a row, and rows are padded with zeros.
//   lanes: W matrices; a vector holds the same entry of each.
// A complex matrix is a real plane and an imaginary plane.

template <class T>
struct Simd {
  typedef T Vector __attribute__((vector_size(BYTES)));
  static constexpr int W = BYTES / sizeof(T);

  INLINE static Vector load(const T* from) {
    Vector v;
    std::memcpy(&v, from, BYTES);
    return v;
  }

  // The first `count` numbers at `from`, and zeros. Memory past them is not touched.
  INLINE static Vector load(const T* from, int count) {
    if (count == W) return load(from);
    Vector v = {};
#if BYTES == 64
    v = (Vector)_mm512_maskz_loadu_ps(mask(count), from);
#elif BYTES == 32
    v = (Vector)_mm256_maskload_ps((const float*)from, mask(count));
#else
    for (int i = 0; i < count; ++i) v[i] = from[i];
#endif
    return v;
  }

  INLINE static void store(T* to, Vector v, int count) {
    if (count == W) return (void)std::memcpy(to, &v, BYTES);
#if BYTES == 64
    _mm512_mask_storeu_ps(to, mask(count), (__m512)v);
#else
    // AVX2's masked store is very slow on AMD's processors. These are whole halves and quarters.
    const char* from = (const char*)&v;
    char* place = (char*)to;
    UNROLL for (int size = BYTES / 2; size >= int(sizeof(T)); size /= 2)
      if (count * sizeof(T) & size) std::memcpy(place, from, size), place += size, from += size;
#endif
  }

#if BYTES == 64
  INLINE static __mmask16 mask(int count) { return (1u << (count * sizeof(T) / 4)) - 1; }
#elif BYTES == 32
  INLINE static __m256i mask(int count) {
    return _mm256_cmpgt_epi32(_mm256_set1_epi32(count * sizeof(T) / 4),
                              _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7));
  }
#endif

  template <int FROM, size_t... I>
  INLINE static Vector zip(Vector a, Vector b, std::index_sequence<I...>) {
#if defined(__clang__)
    return __builtin_shufflevector(a, b, (FROM + I / 2 + I % 2 * W)...);
#else
    return __builtin_shuffle(a, b, decltype(a < b){(FROM + I / 2 + I % 2 * W)...});
#endif
  }

  // Number k of v in every lane.
  INLINE static Vector splat(Vector v, int k) {
#if defined(__clang__)
    return v[k] - Vector{};
#else
    return __builtin_shuffle(v, decltype(v < v){} + k);
#endif
  }

  // Transposes W × W numbers: log₂W perfect shuffles.
  INLINE static void transpose(Vector (&v)[W]) {
#if BYTES == 32  // where a shuffle across the halves is dear, so only the last round has any
    Vector u[W];
    if constexpr (W == 8) {
      Vector t[W];
      UNROLL for (int i = 0; i < W; i += 2)
        t[i] = _mm256_unpacklo_ps(v[i], v[i + 1]), t[i + 1] = _mm256_unpackhi_ps(v[i], v[i + 1]);
      UNROLL for (int i = 0; i < W; i += 2) {
        const int first = i / 4 * 4 + i / 2 % 2;
        u[i] = _mm256_shuffle_ps(t[first], t[first + 2], 0x44);
        u[i + 1] = _mm256_shuffle_ps(t[first], t[first + 2], 0xEE);
      }
    } else {
      UNROLL for (int i = 0; i < W; i += 2)
        u[i] = _mm256_unpacklo_pd(v[i], v[i + 1]), u[i + 1] = _mm256_unpackhi_pd(v[i], v[i + 1]);
    }
    UNROLL for (int i = 0; i < W / 2; ++i) {
      v[i] = (Vector)_mm256_permute2f128_ps((__m256)u[i], (__m256)u[i + W / 2], 0x20);
      v[i + W / 2] = (Vector)_mm256_permute2f128_ps((__m256)u[i], (__m256)u[i + W / 2], 0x31);
    }
#else
    UNROLL for (int round = 1; round < W; round *= 2) {
      Vector next[W];
      UNROLL for (int i = 0; i < W / 2; ++i) {
        next[2 * i] = zip<0>(v[i], v[i + W / 2], std::make_index_sequence<W>());
        next[2 * i + 1] = zip<W / 2>(v[i], v[i + W / 2], std::make_index_sequence<W>());
      }
      UNROLL for (int i = 0; i < W; ++i) v[i] = next[i];
    }
#endif
  }

  template <size_t... I>
  INLINE static Vector iota(std::index_sequence<I...>) { return Vector{T(I)...}; }
};

template <class T, class Entry>
struct Products {
  using V = typename Simd<T>::Vector;
  static constexpr int W = Simd<T>::W;

  // One real product c = start + alpha·a·b, with a(i, k) = a[i·down + k·across].
  struct Product {
    V* c;
    const V* start;
    const Entry* a;
    const V* b;
    long down, across;
    int width, depth;
    T alpha;
  };
  static constexpr int WIDEST = REGISTERS == 32 ? 4 : 2;

  // Threads can share a product: each takes every `parts`-th row of tiles.
  __attribute__((noinline)) static void multiply(const Product& p, int rows, bool upper, int part, int parts) {
    const int height = p.width <= WIDEST / 2 ? 8 : 6;
    for (int i = part * height; i < rows; i += parts * height)
      for (int j = upper ? i / W : 0; j < p.width; j += WIDEST)
        dispatch<8, WIDEST>(p, i, j, lesser(height, rows - i), lesser(WIDEST, p.width - j));
  }

  template <int R, int C>
  INLINE static void dispatch(const Product& p, int i, int j, int height, int breadth) {
    if constexpr (C > 1) if (breadth < C) return dispatch<R, C - 1>(p, i, j, height, breadth);
    if constexpr (R > 6 && C > WIDEST / 2) return dispatch<6, C>(p, i, j, height, breadth);
    else {
      if constexpr (R > 1) if (height < R) return dispatch<R - 1, C>(p, i, j, height, C);
      tile<R, C>(p, i, j);
    }
  }

  // R rows by C vectors of a product, summed in registers.
  template <int R, int C>
  INLINE static void tile(const Product& p, int i, int j) {
    const long width = p.width, down = p.down, across = p.across;
    const Entry* a = p.a + i * down;
    const V* b = p.b + j;
    V sum[R][C];
    UNROLL for (int r = 0; r < R; ++r) UNROLL for (int c = 0; c < C; ++c) sum[r][c] = V{};
    for (int k = p.depth; k > 0; --k, a += across, b += width)
      UNROLL for (int r = 0; r < R; ++r) {
        const Entry factor = a[r * down];
        UNROLL for (int c = 0; c < C; ++c) sum[r][c] += factor * b[c];
      }
    V* out = p.c + i * width + j;
    const V* start = p.start ? p.start + i * width + j : nullptr;
    const T alpha = p.alpha;
    UNROLL for (int r = 0; r < R; ++r) UNROLL for (int c = 0; c < C; ++c)
      out[r * width + c] = (start ? start[r * width + c] : V{}) + alpha * sum[r][c];
  }
};

// With TINY above 0, every matrix is TINY × TINY, and a product is one tile.
template <class T, bool LANES, int TINY>
struct Matrix {
  using S = Simd<T>;
  using V = typename S::Vector;
  using Entry = std::conditional_t<LANES, V, T>;
  static constexpr int W = S::W;
  static constexpr int PER = LANES ? 1 : W;  // entries in a vector

  V* data;
  int rows, columns;
  long plane;  // from the real plane to the imaginary one; 0 for a real matrix

  INLINE int width() const { return (columns + PER - 1) / PER; }
  INLINE int planes() const { return plane ? 2 : 1; }
  INLINE V* row(int i, int part = 0) const { return data + part * plane + long(i) * width(); }
  INLINE Entry& at(int i, int j, int part = 0) const { return ((Entry*)row(i, part))[j]; }
  INLINE Matrix slice(int from, int to) const { return {row(from), to - from, columns, plane}; }

  // Each vector becomes f of the same vector of this matrix and of the others.
  template <class F, class... Others>
  INLINE void update(F f, const Others... others) const {
    const Matrix m = *this;  // a copy, which the compiler knows that the stores don't change
    for (int part = 0; part < m.planes(); ++part)
      for (long e = 0, end = long(m.rows) * m.width(); e < end; ++e)
        m.row(0, part)[e] = f(m.row(0, part)[e], others.row(0, part)[e]...);
  }

  INLINE void clear() const { update([](V) { return V{}; }); }

  // Adds the part of `term` that Operation::upper fills, and leaves the rounding error in `lost`.
  INLINE void add_upper(const Matrix term, const Matrix lost) const {
    const Matrix m = *this;
    for (int part = 0; part < m.planes(); ++part)
      for (int i = 0; i < m.rows; ++i)
        for (int j = LANES ? 0 : i / W; j < m.width(); ++j) {
          const V old = m.row(i, part)[j], added = term.row(i, part)[j], sum = old + added;
          m.row(i, part)[j] = sum;
          lost.row(i, part)[j] = added - (sum - old);
        }
  }

  // Vector j of row i of the identity.
  INLINE static V unit(int i, int j) {
    const V index = (LANES ? V{} : S::iota(std::make_index_sequence<W>())) + T(j * PER);
    return index == T(i) ? V{} + 1 : V{};
  }

  INLINE void shift(T value) const {
    for (int i = 0; i < rows; ++i) row(i)[i / PER] += value * unit(i, i / PER);
  }

  INLINE Entry squared_norm() const {
    V sum = {};
    const long end = long(rows) * width();
    for (int part = 0; part < planes(); ++part) {
      const V* v = row(0, part);
      V others[3] = {};  // separate sums don't wait for each other
      long e = 0;
      for (; e + 4 <= end; e += 4) {
        sum += v[e] * v[e];
        UNROLL for (int k = 0; k < 3; ++k) others[k] += v[e + k + 1] * v[e + k + 1];
      }
      for (; e < end; ++e) sum += v[e] * v[e];
      sum += others[0] + others[1] + others[2];
    }
    if constexpr (LANES) return sum;
    else {
      T total = 0;
      for (int l = 0; l < W; ++l) total += sum[l];
      return total;
    }
  }

  // The largest modulus of a real or an imaginary part.
  INLINE Entry largest() const {
    V top = {};
    for (int part = 0; part < planes(); ++part)
      for (const V *e = row(0, part), *end = e + long(rows) * width(); e < end; ++e) {
        const V v = *e < 0 ? -*e : *e;
        top = v > top ? v : top;
      }
    if constexpr (LANES) return top;
    else {
      T most = 0;
      for (int l = 0; l < W; ++l) most = top[l] > most ? top[l] : most;
      return most;
    }
  }

  // Becomes the conjugate transpose of the square matrix a.
  INLINE void set_adjoint(const Matrix a) const {
    for (int part = 0; part < planes(); ++part)
      for (int i = 0; i < rows; i += PER)
        for (int j = 0; j < rows; j += PER) {
          const T sign = part ? -1 : 1;
          if constexpr (LANES) at(j, i, part) = sign * a.at(i, j, part);
          else {
            V v[W];
            UNROLL for (int l = 0; l < W; ++l) v[l] = i + l < rows ? a.row(i + l, part)[j / W] : V{};
            S::transpose(v);
            UNROLL for (int l = 0; l < W; ++l) if (j + l < rows) row(j + l, part)[i / W] = sign * v[l];
          }
        }
  }

  // Fills in what a product with Operation::upper left out. A skew matrix has a symmetry of −1.
  INLINE void mirror(T symmetry = 1) const {
    if constexpr (!LANES)
      for (int part = 0; part < planes(); ++part)
        for (int i = W; i < rows; i += W)
          for (int j = 0; j < i; j += W) {
            const T sign = part ? -symmetry : symmetry;
            V v[W];
            UNROLL for (int l = 0; l < W; ++l) v[l] = row(j + l, part)[i / W];
            S::transpose(v);
            UNROLL for (int l = 0; l < W; ++l) if (i + l < rows) row(i + l, part)[j / W] = sign * v[l];
          }
  }

  enum class Operation { plain, adjoint, upper };  // A·B; Aᴴ·B; Aᴴ·B where that is Hermitian or skew

  // Becomes start + alpha·A·B, with no start counting as zero. It may be its own start.
  INLINE void set_product(const Matrix* start, T alpha, const Matrix& a, const Matrix& b,
                          Operation operation = Operation::plain, int share = 0, int shares = 1) const {
    const bool plain = operation == Operation::plain;
    const long stride = a.width() * PER;
    const T conjugate = plain ? 1 : -1;
    for (int part = 0; part < planes(); ++part)
      for (int term = 0; term < planes(); ++term) {
        const V* from = term ? row(0, part) : start ? start->row(0, part) : nullptr;
        const T sign = !term ? 1 : part ? conjugate : -conjugate;
        const typename Kernel::Product product = {
            row(0, part), from, (const Entry*)a.row(0, term), b.row(0, part ^ term),
            plain ? stride : 1, plain ? 1 : stride, width(), b.rows, sign * alpha};
        if constexpr (TINY) Kernel::template tile<TINY, TINY>(product, 0, 0);
        else Kernel::multiply(product, rows, !LANES && operation == Operation::upper, share, shares);
      }
  }

  // N becomes N(I + hN)⁻¹ = (N⁻¹ + hI)⁻¹, by Sherman and Morrison's formula for one diagonal entry
  // after another, PANEL at a time. That is elimination with no pivoting, which suits an I + hN
  // whose Hermitian part is positive definite; a failure shows in the step's defect.
  INLINE void resolve(Entry h, Matrix spare) const {
    if constexpr (!LANES) if (!plane && 2 * rows > W && rows <= W) return resolve_in_registers(h);
    for (int from = 0; from < rows; from += PANEL) {
      const int to = lesser(from + PANEL, rows);
      for (int k = from; k < to; ++k) plane ? eliminate<true>(h, k, from, to) : eliminate<false>(h, k, from, to);
      if (rows <= PANEL) return;
      const Matrix factors = {spare.data, rows, to - from, spare.plane};
      for (int part = 0; part < planes(); ++part)
        for (int i = 0; i < rows; ++i)
          for (int j = 0; j < factors.width(); ++j)
            if constexpr (PER <= PANEL) factors.row(i, part)[j] = h * row(i, part)[from / PER + j];
            else factors.row(i, part)[j] = h * S::load(&at(i, from, part), to - from);
      for (int side = 0; side < 2; ++side) {
        const int begin = side ? to : 0, end = side ? rows : from;
        const Matrix rest = slice(begin, end);
        rest.set_product(&rest, -1, factors.slice(begin, end), slice(from, to));
      }
    }
  }

 private:
  using Kernel = Products<T, Entry>;
  static constexpr int PANEL = 8;

  INLINE void resolve_in_registers(T h) const {
    V r[W];
    UNROLL for (int i = 0; i < W; ++i) r[i] = i < rows ? data[i] : V{};
    UNROLL for (int k = 0; k < W; ++k) {
      if (k >= rows) break;
      const V u = r[k] * (h / (1 + h * r[k][k]));
      UNROLL for (int i = 0; i < W; ++i) r[i] -= S::splat(r[i], k) * u;
    }
    UNROLL for (int i = 0; i < W; ++i) if (i < rows) data[i] = r[i];
  }

  // Entry k of the diagonal, applied to the rows from … to − 1.
  template <bool COMPLEX>
  INLINE void eliminate(Entry h, int k, int from, int to) const {
    const Matrix m = slice(from, to);
    const Entry re = 1 + h * at(k, k), im = COMPLEX ? h * at(k, k, 1) : Entry{};
    const Entry scale = COMPLEX ? h / (re * re + im * im) : h / re;
    Entry f[PANEL] = {}, g[PANEL] = {};
    UNROLL for (int i = 0; i < PANEL; ++i)
      if (i < m.rows) f[i] = m.at(i, k), g[i] = COMPLEX ? m.at(i, k, 1) : Entry{};
    for (int j = 0; j < m.width(); ++j) {
      const V a = m.row(k - from)[j], b = COMPLEX ? m.row(k - from, 1)[j] : V{};
      const V u = (COMPLEX ? a * re + b * im : a) * scale, v = (b * re - a * im) * scale;
      UNROLL for (int i = 0; i < PANEL; ++i) {
        if (i >= m.rows) break;
        m.row(i)[j] -= COMPLEX ? f[i] * u - g[i] * v : f[i] * u;
        if (COMPLEX) m.row(i, 1)[j] -= f[i] * v + g[i] * u;
      }
    }
  }
};
