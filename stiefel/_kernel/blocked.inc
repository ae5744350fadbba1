// Products of large real matrices in torch's own memory, for `products.py`. native.cpp includes this
// after matrix.inc, once for each instruction set.
//
// Each thread takes a rectangle of C. It packs DEPTH terms at a time: a strip of B, of which one
// tile's columns stay in the first cache, and HEIGHT rows of A, which stay in the second.

template <class T>
class Blocked {
  using S = Simd<T>;
  using V = typename S::Vector;
  static constexpr int W = S::W, ROWS = 6, VECTORS = REGISTERS == 32 ? 4 : 2, COLUMNS = VECTORS * W;
  static constexpr int DEPTH = 1024 / sizeof(T), HEIGHT = 24 * ROWS, BREADTH = 1024;
  static constexpr int LINE = DEPTH + 64 / sizeof(T);  // a packed row of A, off the cache's period
  static_assert((HEIGHT * LINE + DEPTH * BREADTH) * sizeof(T) <= PACKING_BYTES);

  const Multiplication& job;
  T* const c;
  const T *const start, *const a, *const b;

  Blocked(const Multiplication& job, long index)
      : job(job),
        c((T*)job.c.data + index * job.c.next),
        start(job.start ? (T*)job.start + index * job.c.next : nullptr),
        a((T*)job.a.data + index * job.a.next),
        b((T*)job.b.data + index * job.b.next) {}

 public:
  static void multiply(const Multiplication& job) {
    const bool small = double(job.count) * job.rows * job.columns * job.depth < 2e5;
    const int threads = small ? 1 : job.setting.threads;
    // Whole matrices are dealt out while there is one for every thread, and the rest are shared.
    const long whole = job.count / threads * threads;
    in_parallel(threads, [&](int part) {
      T* const room = (T*)job.setting.room_of(part);
      for (long index = part; index < whole; index += threads) {
        Blocked(job, index).share(0, 1, room);
        if (job.symmetry) Blocked(job, index).mirror(0, 1);
      }
      for (long index = whole; index < job.count; ++index) Blocked(job, index).share(part, threads, room);
    });
    if (job.symmetry && whole < job.count)
      in_parallel(threads, [&](int part) {
        for (long index = whole; index < job.count; ++index) Blocked(job, index).mirror(part, threads);
      });
  }

  // Each N of a contiguous stack becomes N(I + hN)⁻¹.
  static void resolve(const Setting& setting, long count, int p, T* stack, const T* sizes) {
    const int threads = count > 1 ? setting.threads : 1;
    in_parallel(threads, [&](int part) {
      const Matrix<T, false, 0> n = {(V*)setting.room_of(part), p, p, 0}, spare = {n.row(p), p, p, 0};
      for (long index = part; index < count; index += threads) {
        T* const outside = stack + index * p * p;
        n.clear();
        for (int i = 0; i < p; ++i) std::memcpy(n.row(i), outside + i * p, p * sizeof(T));
        n.resolve(sizes[index], spare);
        for (int i = 0; i < p; ++i) std::memcpy(outside + i * p, n.row(i), p * sizeof(T));
      }
    });
  }

 private:
  // One of `parts` rectangles of equal work: as square as may be, or strips of a triangle.
  void share(int part, int parts, T* room) const {
    int across = 1;
    for (int k = 2; k <= parts && !job.symmetry; ++k)
      if (parts % k == 0 && double(job.rows) * k * across < double(job.columns) * parts) across = k;
    const int down = parts / across, i = part / across, j = part % across;
    auto edge = [](double share, long length, int unit) {
      return share >= 1 ? length : long(share * length / unit + 0.5) * unit;
    };
    auto row = [&](int k) {
      const double share = double(k) / down;
      return least(job.rows, edge(job.symmetry ? 1 - __builtin_sqrt(1 - share) : share, job.rows, ROWS));
    };
    auto column = [&](int k) { return least(job.columns, edge(double(k) / across, job.columns, COLUMNS)); };
    rectangle(row(i), row(i + 1), job.symmetry ? row(i) / COLUMNS * COLUMNS : column(j), column(j + 1), room);
  }

  INLINE static long least(long u, long v) { return u < v ? u : v; }

  void rectangle(long top, long bottom, long left, long right, T* room) const {
    T* const rows = room;
    V* const strip = (V*)(room + HEIGHT * LINE);
    for (long j = left; j < right && top < bottom; j += BREADTH)
      for (long k = 0; k < job.depth; k += DEPTH) {
        const int breadth = least(BREADTH, right - j), depth = least(DEPTH, job.depth - k);
        pack_strip(strip, k, depth, j, breadth);
        for (long i = top; i < bottom && !(job.symmetry && i >= j + breadth); i += HEIGHT) {
          const int height = least(HEIGHT, bottom - i);
          pack_rows(rows, i, height, k, depth);
          for (int dj = 0; dj < breadth; dj += COLUMNS)
            for (int di = 0; di < height && !(job.symmetry && i + di >= j + dj + COLUMNS); di += ROWS) {
              const Tile tile = {(i + di) * job.c.down + j + dj, lesser(ROWS, height - di),
                                 lesser(COLUMNS, breadth - dj), depth, k == 0};
              if (job.a.across == 1) add<LINE, 1>(tile, rows + di * LINE, strip + dj / W * depth);
              else add<1, ROWS>(tile, rows + di * LINE, strip + dj / W * depth);
            }
        }
      }
  }

  // Each ROWS rows of A lie together, in the order that A itself has, padded with zeros.
  void pack_rows(T* to, long i, int height, long k, int depth) const {
    const T* from = a + i * job.a.down + k * job.a.across;
    const int whole = height / ROWS * ROWS;
    if (whole < height) std::memset(to + whole * LINE, 0, ROWS * LINE * sizeof(T));
    if (job.a.across == 1) {
      for (int r = 0; r < height; ++r) std::memcpy(to + r * LINE, from + r * job.a.down, depth * sizeof(T));
      return;
    }
    const long across = job.a.across;
    for (int d = 0; d < depth; ++d, from += across, to += ROWS) {
      for (int r = 0; r < height; r += 64 / sizeof(T)) __builtin_prefetch(from + 4 * across + r);
      for (int r = 0; r < whole; r += ROWS) std::memcpy(to + r * LINE, from + r, ROWS * sizeof(T));
      for (int r = whole; r < height; ++r) to[whole * LINE + r - whole] = from[r];
    }
  }

  // Each COLUMNS columns of B lie together, a row of them after another, padded with zeros.
  void pack_strip(V* to, long k, int depth, long j, int breadth) const {
    const long down = job.b.down, across = job.b.across;
    const T* from = b + k * down + j * across;
    const int vectors = (breadth + COLUMNS - 1) / COLUMNS * VECTORS;
    auto place = [&](int v, int d) ALWAYS -> V& { return to[(v / VECTORS * depth + d) * VECTORS + v % VECTORS]; };
    auto load = [](const T* at, int count) ALWAYS {
      return count > 0 ? S::load(at, lesser(count, W)) : V{};
    };
    if (across == 1) {
      constexpr int TOGETHER = 8;  // rows, so that the writes are runs and not single lines
      for (int first = 0; first < depth; first += TOGETHER)
        for (int v = 0; v < vectors; v += VECTORS)
          for (int d = first; d < lesser(first + TOGETHER, depth); ++d)
            UNROLL for (int w = v; w < v + VECTORS; ++w) place(w, d) = load(from + d * down + w * W, breadth - w * W);
      return;
    }
    for (int v = 0; v < vectors; ++v)
      for (int d = 0; d < depth; d += W) {
        V block[W];
        UNROLL for (int l = 0; l < W; ++l)
          block[l] = v * W + l < breadth ? load(from + (v * W + l) * across + d, depth - d) : V{};
        S::transpose(block);
        UNROLL for (int l = 0; l < W; ++l) if (d + l < depth) place(v, d + l) = block[l];
      }
  }

  struct Tile {
    long offset;
    int height, breadth, depth;
    bool first;  // whether these are the first terms, which begin from `start` and not from C
  };

  template <int DOWN, int ACROSS>
  __attribute__((noinline)) void add(const Tile& tile, const T* rows, const V* strip) const {
    const long down = job.c.down;
    T* const out = c + tile.offset;
    const T* const old = !tile.first ? out : start ? start + tile.offset : nullptr;
    V sum[ROWS][VECTORS];
    UNROLL for (int r = 0; r < ROWS; ++r) {
      __builtin_prefetch(out + r * down), __builtin_prefetch(out + r * down + COLUMNS - 1);
      UNROLL for (int v = 0; v < VECTORS; ++v) sum[r][v] = V{};
    }
    _Pragma("GCC unroll 4") for (int d = tile.depth; d > 0; --d, rows += ACROSS, strip += VECTORS)
      UNROLL for (int r = 0; r < ROWS; ++r) {
        const T factor = rows[r * DOWN];
        UNROLL for (int v = 0; v < VECTORS; ++v) sum[r][v] += factor * strip[v];
      }
    const T alpha = job.alpha, beta = tile.first ? job.beta : 1;
    if (tile.height == ROWS && tile.breadth == COLUMNS) {
      UNROLL for (int r = 0; r < ROWS; ++r) UNROLL for (int v = 0; v < VECTORS; ++v) {
        const long at = r * down + v * W;
        S::store(out + at, alpha * sum[r][v] + (old ? beta * S::load(old + at) : V{}), W);
      }
      return;
    }
    V edge[ROWS][VECTORS];
    UNROLL for (int r = 0; r < ROWS; ++r) UNROLL for (int v = 0; v < VECTORS; ++v) edge[r][v] = sum[r][v];
    for (int r = 0; r < tile.height; ++r)
      for (int j = 0; j < tile.breadth; j += W) {
        const int count = lesser(W, tile.breadth - j);
        const long at = r * down + j;
        S::store(out + at, alpha * edge[r][j / W] + (old ? beta * S::load(old + at, count) : V{}), count);
      }
  }

  // Fills in C below its diagonal.
  void mirror(int part, int parts) const {
    constexpr int SIDE = 64;  // of the squares that go together, for the cache
    const long p = job.rows, down = job.c.down;
    const T sign = job.symmetry;
    for (long top = part * SIDE; top < p; top += parts * SIDE)
      for (long left = 0; left <= top; left += SIDE)
        for (long i = top; i < least(top + SIDE, p); i += W)
          for (long j = left; j < left + SIDE && j <= i; j += W) {
            if (j < i && i + W <= p) {
              V block[W];
              UNROLL for (int l = 0; l < W; ++l) block[l] = S::load(c + (j + l) * down + i);
              S::transpose(block);
              UNROLL for (int l = 0; l < W; ++l) S::store(c + (i + l) * down + j, sign * block[l], W);
              continue;
            }
            for (long r = i; r < least(i + W, p); ++r)
              for (long s = j; s < least(j + W, r); ++s) c[r * down + s] = sign * c[s * down + r];
          }
  }
};

void multiply(const Multiplication& job) {
  job.setting.single ? Blocked<float>::multiply(job) : Blocked<double>::multiply(job);
}

void resolve(const Setting& setting, long count, int p, uintptr_t stack, uintptr_t sizes) {
  if (setting.single) Blocked<float>::resolve(setting, count, p, (float*)stack, (float*)sizes);
  else Blocked<double>::resolve(setting, count, p, (double*)stack, (double*)sizes);
}
