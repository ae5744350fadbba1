// The Cayley step of `optim/_step/fused.py` and `_maps/cayley.py`, whose stages and letters it
// keeps. native.cpp includes this after matrix.inc, once for each instruction set.
//
// A unit is what one Matrix holds: one matrix, or W of them. Many units are dealt out to the
// threads. A lone large one is shared by rows instead, each thread summing its part of a product.
// Wide matrices are transposed on the way in and out, so n ≥ p.

// A size that is K, or is known only at run time if K is 0.
template <int K>
struct Size {
  int value;
  INLINE operator int() const { return K ? K : value; }
};

// A P other than 0 compiles the step for real matrices of that p, square ones in lanes. The loops
// then unroll, which doubles the speed where they are only a few turns long.
template <class T, bool LANES, int P>
class Step {
  using M = Matrix<T, LANES, LANES ? P : 0>;
  using S = Simd<T>;
  using V = typename M::V;
  using Entry = typename M::Entry;
  using Operation = typename M::Operation;
  static constexpr int W = M::W, HELD = LANES ? W : 1;
  static constexpr int CHUNK = 128;  // rows at a time: for the cache, and to keep sums short
  static constexpr int SHORT = 64;   // the longest sum whose rounding the guarantee can bear

  // The lists of tensors in torch's memory. The gradients come after the last state.
  enum Operand { POINT, MOMENTUM, MOMENTS };
  // A thread's p × p sums over its rows: XᴴT, XᴴG and KᴴK. `move` reuses them to sum YᴴY − I.
  enum Sum { XT, XG, KK, SUMS, RUN = XT, LOST = XG, DEFECT = KK };
  // A thread's measures of its rows of G and K: sums of squares for Adam, largest entries for Muon.
  enum Measure { OF_G, OF_K, MEASURES };

  // One unit and its buffers. The loops over rows capture it by value, which saves them an indirection.
  struct Unit {
    long index;
    int thread;
    M x;      // X, which becomes Y in place
    M t;      // T = keep·m + add·G, which becomes the new momentum
    M k;      // the direction's K, in T's place unless the momentum is aside
    M omega;  // the direction's Ω = A/2, then N, then N(I + hN)⁻¹
  };

  const Job& job;
  const Size<LANES ? P : 0> n;
  const Size<P> p;
  const Size<P ? 1 : 0> planes;
  const bool wide;
  const long units, large, small;  // the last two count the vectors of one n × p or p × p matrix
  const long piece;                // the vectors of a chunk
  const long own;                  // and of one thread: its sums, its measures, and one or two chunks
  const int threads;
  const bool shared;  // whether all threads work on each unit
  V* const results;   // for each unit: Y, T, and two second moments. Then a K for each team, if it is aside
  V* const room;      // for each thread: its own. Then for each team: Ω, and the room for Muon

 public:
  explicit Step(const Job& job)
      : job(job),
        n{job.rows > job.columns ? job.rows : job.columns},
        p{lesser(job.rows, job.columns)},
        planes{job.complex ? 2 : 1},
        wide(job.rows < job.columns),
        units((job.tensors * job.each + HELD - 1) / HELD),
        large(long(planes) * n * width()),
        small(long(planes) * p * width()),
        piece(long(planes) * lesser(n, CHUNK) * width()),
        own(SUMS * small + MEASURES + (n > p ? 2 : 1) * piece),
        threads(units * large * (job.spectral ? 8 * p + 8 : p + 8) * planes < 16000 ? 1 : job.threads),
        shared(!P && 2 * units <= threads),
        results((V*)((job.results + 63) / 64 * 64)),
        room((V*)((job.room + 63) / 64 * 64)) {}

  // The results last from `propose` to `commit`. The room is free again when `propose` returns.
  size_t results_bytes() const {
    return (units * result_size() + (is_aside() && n > p ? teams() * large : 0)) * BYTES + 64;
  }
  size_t room_bytes() const { return (threads * own + teams() * team_size()) * BYTES + 64; }

  bool propose() const {
    std::atomic<bool> trusted(true);
    for_units([&](long index, int thread) {
      if (!trusted.load(std::memory_order_relaxed)) return;
      if (!step(index, thread)) trusted = false;
    });
    return trusted;
  }

  void commit() const {
    for_units([&](long index, int) {
      const Addresses x = addresses(POINT, index), m = job.states ? addresses(MOMENTUM, index) : x;
      for_rows([&](int from, int to, int) ALWAYS {
        copy<false>(x, new_point(index).slice(from, to), from, to);
        if (job.states) copy<false>(m, new_momentum(index).slice(from, to), from, to);
      });
      for (int s = MOMENTS; s <= job.states; ++s) {
        const Addresses v = addresses(s, index, 1);
        for (int l = 0; l < HELD; ++l) *v.of[l] = new_moments(index)[s - MOMENTS][l];
      }
    });
  }

 private:
  struct Addresses { T* of[HELD]; };

  // Computes one unit's results, and says whether they can be trusted.
  bool step(long index, int thread) const {
    const M x = new_point(index), t = new_momentum(index);
    const M k = is_aside() && n > p ? matrix(results + units * result_size() + thread * large, n) : t;
    const Unit u = {index, thread, x, t, k, matrix(room + threads * own + thread * team_size(), p)};
    const Addresses gs = addresses(job.states + 1, index);

    accumulate(u, gs);
    const Entry size = is_adam() ? adapt(u, gs) : Entry{} + T(job.numbers.size);
    split(u);
    if constexpr (!P) if (is_spectral() && !orthogonalize(u)) return false;
    if (!resolve(u, size * T(0.5))) return false;
    move(u, size);
    return check(u);
  }

  // Loads X, and finds T = keep·m + add·G, XᴴT and its skew part Ω. Adam and Nesterov need XᴴG too.
  INLINE void accumulate(const Unit& u, const Addresses& gs) const {
    const Numbers& c = job.numbers;
    const bool tall = n > p, aside = is_aside(), adam = is_adam(), both = adam || is_nesterov();
    const T sign = c.maximize ? -1 : 1, keep = c.keep, add = job.states ? c.add : 1;
    const Addresses xs = addresses(POINT, u.index), ms = job.states ? addresses(MOMENTUM, u.index) : gs;
    if (P) prefetch(xs), prefetch(gs), prefetch(ms);
    begin_sum(u, XT);
    if (both) begin_sum(u, XG);
    for (int part = 0; part < parts(); ++part) measure(u, OF_G, part) = measure(u, OF_K, part) = Entry{};
    for_rows([=](int from, int to, int part) ALWAYS {
      const M xr = u.x.slice(from, to), tr = u.t.slice(from, to);
      const M gr = aside && tall ? u.k.slice(from, to) : chunk(u, part, to - from);  // a K aside starts as G
      copy<true>(xs, xr, from, to);
      copy<true>(gs, gr, from, to);
      if (job.states) copy<true>(ms, tr, from, to);
      else tr.clear();
      tr.update([=](V m, V v) { return keep * m + sign * add * v; }, gr);
      add_to_sum(u, XT, part, xr, tr, Operation::adjoint);
      if (both) add_to_sum(u, XG, part, xr, gr, Operation::adjoint);
      if (adam && tall) measure(u, OF_G, part) += gr.squared_norm();
      if (is_spectral()) measure(u, OF_G, part) = greater(measure(u, OF_G, part), gr.largest());
    });
    end_sum(u, XT);
    set_skew(u.omega, sum(u, XT));
    if (both) end_sum(u, XG);
  }

  // Adam's step size, from the mean square of this gradient. Keeps the new moments for `commit`.
  INLINE Entry adapt(const Unit& u, const Addresses& gs) const {
    const Numbers& c = job.numbers;
    V v = V{} + mean_square(u, gs), root = {};
    V* const moments = new_moments(u.index);
    for (int s = MOMENTS; s <= job.states; ++s) {
      const Addresses stored = addresses(s, u.index, 1);
      V old = {};
      for (int l = 0; l < HELD; ++l) old[l] = *stored.of[l];
      moments[s - MOMENTS] = v = s == MOMENTS ? old + T(1 - c.beta2) * (v - old) : old > v ? old : v;
    }
    for (int l = 0; l < HELD; ++l) root[l] = __builtin_sqrt(v[l]);
    const V size = T(c.size) / (root / T(c.root_bias) + T(c.eps)) + 0 * v;
    if constexpr (LANES) return size;
    else return size[0];
  }

  // (‖gain·Ω‖² + ‖K‖²)/np for G's own Ω and K. Where it is safe, ‖K‖² = ‖G‖² − ‖XᴴG‖² saves a product.
  INLINE Entry mean_square(const Unit& u, const Addresses& gs) const {
    const T gain = job.numbers.gain;
    const M xg = sum(u, XG), skew = sum(u, KK);  // which is still free
    set_skew(skew, xg);
    const Entry turning = skew.squared_norm() * (gain * gain), whole = measured(u, OF_G);
    Entry total = n > p ? turning + whole - xg.squared_norm() : turning;
    if (n > p && !all(total >= T(0.01) * whole)) {  // that difference has too few digits
      for_rows([=](int from, int to, int part) ALWAYS {
        const M gr = chunk(u, part, to - from);
        copy<true>(gs, gr, from, to);
        gr.set_product(&gr, -1, u.x.slice(from, to), xg);
        measure(u, OF_K, part) += gr.squared_norm();
      });
      total = turning + measured(u, OF_K);
    }
    return total / (T(n) * p);
  }

  // Finds the direction's Ω and K, and KᴴK. A momentum aside becomes its tangent part T − X·sym(XᴴT).
  INLINE void split(const Unit& u) const {
    const Numbers& c = job.numbers;
    const bool tall = n > p, aside = is_aside(), nesterov = is_nesterov();
    const T of_g = !nesterov ? 0 : c.maximize ? -1 : 1, of_m = nesterov ? T(c.keep) : 1;
    const M xt = sum(u, XT), xg = sum(u, XG);
    if (aside) xt.update([](V whole, V skew) { return whole - skew; }, u.omega);
    if (nesterov) {
      xg.update([=](V v, V m) { return of_g * v + of_m * m; }, u.omega);
      set_skew(u.omega, xg);
    }
    if (!tall && !aside) return;
    if (tall) begin_sum(u, KK);
    for_rows([=](int from, int to, int part) ALWAYS {
      const M xr = u.x.slice(from, to), tr = u.t.slice(from, to), kr = u.k.slice(from, to);
      tr.set_product(&tr, -1, xr, xt);
      if (!tall) return;
      if (aside) {
        kr.update([=](V v, V m) { return of_g * v + of_m * m; }, tr);
        kr.set_product(&kr, -1, xr, nesterov ? xg : u.omega);
      }
      add_to_sum(u, KK, part, kr, kr, Operation::upper);
      if (is_spectral()) measure(u, OF_K, part) = greater(measure(u, OF_K, part), kr.largest());
    });
    if (tall) end_sum(u, KK), sum(u, KK).mirror();
  }

  // Replaces Ω, K and KᴴK by those of Muon's direction. False if KᴴK was out of range.
  INLINE bool orthogonalize(const Unit& u) const {
    const Entry noise = 64 * std::numeric_limits<T>::epsilon() * measured(u, OF_G);
    const Entry in_span = u.omega.largest(), off_span = measured(u, OF_K), largest = greater(in_span, off_span);
    const auto signal = in_span > noise * T(__builtin_sqrt(n)) || off_span > noise;
    if (!all(!signal || (largest > T(1e-14) && largest < T(1e14)))) return false;
    const M z = sum(u, XT);  // which is free now
    const Spectral<T, LANES> muon = {u.omega.data + small, p, n > p, job.spectral == 2, parts()};
    muon.direction(u.omega, sum(u, KK), z, signal ? 1 / largest : Entry{});
    if (n == p) return true;
    begin_sum(u, KK);
    for_rows([=](int from, int to, int part) ALWAYS {
      const M kr = u.k.slice(from, to), old = chunk(u, part, to - from);
      old.update([](V, V v) { return v; }, kr);
      kr.set_product(nullptr, 1, old, z);
      add_to_sum(u, KK, part, kr, kr, Operation::upper);
    });
    end_sum(u, KK), sum(u, KK).mirror();
    return true;
  }

  // Replaces Ω by N(I + hN)⁻¹, for N = gain·Ω + hKᴴK. False if the step is too long for that.
  INLINE bool resolve(const Unit& u, Entry h) const {
    const T gain = job.numbers.gain;
    if (n > p) u.omega.update([=](V w, V kk) { return gain * w + h * kk; }, sum(u, KK));
    else u.omega.update([=](V w) { return gain * w; });
    // With no pivoting, errors grow as ε(hN)². Near 1 they can pass for a reflection, with no defect.
    if (!all(h * u.omega.largest() <= T(100))) return false;
    u.omega.resolve(h, sum(u, XT));
    return true;
  }

  // Y = X − 2h(K + W), for W = (X − hK)·N(I + hN)⁻¹. Sums YᴴY while those rows are in the cache.
  INLINE void move(const Unit& u, Entry size) const {
    const bool aside = is_aside();
    const Entry h = size * T(0.5);
    const T lowering = 1 / T(job.numbers.gain);
    begin_sum(u, DEFECT);
    if (n > SHORT) begin_sum(u, LOST);
    for_rows([=](int from, int to, int part) ALWAYS {
      const M xr = u.x.slice(from, to), tr = u.t.slice(from, to), velocity = chunk(u, part, to - from);
      if (n > p) {
        const M kr = u.k.slice(from, to), shifted = matrix(velocity.data + piece, to - from);
        shifted.update([=](V, V v, V w) { return v - h * w; }, xr, kr);
        velocity.set_product(&kr, 1, shifted, u.omega);
        // The velocity K + W, lowered, is the new momentum.
        if (!aside) tr.update([=](V v, V w) { return v + lowering * (w - v); }, velocity);
      } else {
        velocity.set_product(nullptr, 1, xr, u.omega);
        if (!aside) tr.update([=](V, V w) { return lowering * w; }, velocity);
      }
      xr.update([=](V v, V w) { return v - size * w; }, velocity);
      add_to_defect(u, part, xr);
    });
    end_sum(u, DEFECT);
  }

  // Roundings pile up in a long sum of like terms, so YᴴY is summed in short runs, and those with
  // Kahan's compensation.
  INLINE void add_to_defect(const Unit& u, int part, const M& y) const {
    if (n <= SHORT) return add_to_sum(u, DEFECT, part, y, y, Operation::upper);
    const M total = sum(u, DEFECT, part), run = sum(u, RUN, part), lost = sum(u, LOST, part);
    for (int first = 0; first < y.rows; first += SHORT) {
      const M rows = y.slice(first, lesser(first + SHORT, y.rows));
      run.set_product(&lost, 1, rows, rows, Operation::upper);
      total.add_upper(run, lost);
    }
  }

  // Whether Y is orthonormal, if need be after the repair Y ← Y − YE/2 of its defect E.
  INLINE bool check(const Unit& u) const {
    const M e = sum(u, DEFECT);
    e.shift(-1);
    if (within(e, job.numbers.exact)) return true;
    if (!within(e, job.numbers.mendable)) return false;
    e.mirror();
    for_rows([=](int from, int to, int part) ALWAYS {
      const M yr = u.x.slice(from, to), old = chunk(u, part, to - from);
      old.update([](V, V v) { return v; }, yr);
      yr.set_product(&old, -0.5, old, e);
    });
    return true;
  }

  INLINE bool is_adam() const { return job.states >= MOMENTS; }
  INLINE bool is_nesterov() const { return job.states && job.numbers.nesterov; }
  INLINE bool is_spectral() const { return !P && job.spectral; }
  // Whether the direction is other than the momentum, which must then be projected on its own.
  INLINE bool is_aside() const { return job.states && (job.numbers.nesterov || is_spectral()); }

  // A team is the threads that work on one unit, and each of them is a part of it.
  INLINE long teams() const { return shared ? 1 : threads; }
  INLINE int parts() const { return !P && shared ? threads : 1; }

  template <class F>
  void for_units(F f) const {
    const int count = teams();
    in_parallel(count, [&](int team) {
      const long end = units * (team + 1) / count;
      for (long index = units * team / count; index < end; ++index) f(index, team);
    });
  }

  template <class F>
  INLINE void for_rows(F f) const {
    auto chunks = [&](int begin, int end, int part) ALWAYS {
      for (int from = begin; from < end; from += CHUNK) f(from, lesser(from + CHUNK, end), part);
    };
    if constexpr (P) chunks(0, n, 0);
    else {
      const int count = parts();
      in_parallel(count, [&](int part) { chunks(long(n) * part / count, long(n) * (part + 1) / count, part); });
    }
  }

  // Where the buffers lie.
  INLINE int width() const { return (p + M::PER - 1) / M::PER; }
  INLINE long result_size() const { return 2 * large + 2; }
  INLINE long team_size() const { return small + (job.spectral ? Spectral<T, LANES>::vectors(p, n > p) : 0); }
  INLINE M matrix(V* data, int rows) const {
    return {data, rows, p, planes == 2 ? long(rows) * width() : 0};
  }
  INLINE M new_point(long index) const { return matrix(results + index * result_size(), n); }
  INLINE M new_momentum(long index) const { return matrix(new_point(index).data + large, n); }
  INLINE V* new_moments(long index) const { return new_momentum(index).data + large; }
  INLINE V* own_room(const Unit& u, int part) const { return room + (u.thread + part) * own; }
  INLINE M sum(const Unit& u, Sum which, int part = 0) const { return matrix(own_room(u, part) + which * small, p); }
  INLINE Entry& measure(const Unit& u, Measure which, int part) const {
    return *(Entry*)(own_room(u, part) + SUMS * small + which);
  }
  INLINE M chunk(const Unit& u, int part, int rows) const {
    return matrix(own_room(u, part) + SUMS * small + MEASURES, rows);
  }

  // A product over all rows: each part adds up its own rows, and the first part collects the total.
  static constexpr bool ONE_TERM = LANES && P;
  INLINE void begin_sum(const Unit& u, Sum which) const {
    for (int part = 0; part < parts() && !ONE_TERM; ++part) sum(u, which, part).clear();
  }
  INLINE void add_to_sum(const Unit& u, Sum which, int part, const M& left, const M& right, Operation operation) const {
    const M total = sum(u, which, part);
    total.set_product(ONE_TERM ? nullptr : &total, 1, left, right, operation);
  }
  INLINE void end_sum(const Unit& u, Sum which) const {
    for (int part = 1; part < parts(); ++part)
      sum(u, which).update([](V total, V term) { return total + term; }, sum(u, which, part));
  }

  // A measure of all rows, from those of the parts.
  INLINE Entry measured(const Unit& u, Measure which) const {
    Entry whole = measure(u, which, 0);
    for (int part = 1; part < parts(); ++part)
      whole = is_spectral() ? greater(whole, measure(u, which, part)) : whole + measure(u, which, part);
    return whole;
  }

  INLINE static Entry greater(Entry a, Entry b) { return b > a ? b : a; }

  INLINE static void set_skew(const M& skew, const M& whole) {
    skew.set_adjoint(whole);
    skew.update([](V adjoint, V v) { return (v - adjoint) * T(0.5); }, whole);
  }

  // Whether no entry's modulus is NaN or above the limit.
  INLINE bool within(const M& e, T limit) const {
    auto good = V{} == V{};
    for (int i = 0; i < p * width(); ++i) {
      const V re = e.data[i], im = e.plane ? e.data[i + e.plane] : V{};
      good &= re * re + im * im <= limit * limit;
    }
    return all(good);
  }

  template <class Flags>
  INLINE static bool all(Flags flags) {
    if constexpr (std::is_same_v<Flags, bool>) return flags;
    else {
      bool every = true;
      for (int l = 0; l < W; ++l) every &= flags[l] != 0;
      return every;
    }
  }

  // Asks for the next unit's numbers, which usually follow this one's, ahead of their use.
  INLINE void prefetch(const Addresses& current) const {
    const int bytes = lesser(HELD * n * p * sizeof(T), 1024);
    const uintptr_t next = uintptr_t(current.of[HELD - 1] + n * p);
    for (int at = 0; at < bytes; at += 64) __builtin_prefetch((const void*)(next + at));
  }

  // Where a unit's matrices are, in the operand x, a state or g. Spare lanes repeat the last one.
  INLINE Addresses addresses(int operand, long unit, long size = 0) const {
    if (!size) size = long(planes) * n * p;
    Addresses found;
    long tensor = job.tensors == 1 ? 0 : unit * HELD / job.each, index = unit * HELD - tensor * job.each;
    if (index + HELD <= job.each) {
      T* const first = (T*)job.pointer(operand, tensor) + index * size;
      for (int l = 0; l < HELD; ++l) found.of[l] = first + l * size;
      return found;
    }
    for (int l = 0; l < HELD; ++l) {
      found.of[l] = (T*)job.pointer(operand, tensor) + index * size;
      if (index + 1 < job.each) ++index;
      else if (tensor + 1 < job.tensors) ++tensor, index = 0;
    }
    return found;
  }

  // Copies rows between torch's memory and a Matrix of just those: IN to the Matrix, or else out of it.
  template <bool IN>
  INLINE void copy(const Addresses& outside, const M& m, int from, int to) const {
    if constexpr (LANES && P) transpose<IN>(outside.of, W, 0, P * P, m.data, 1, 0);
    else copy_rows<IN>(outside, m, from, to);
  }

  template <bool IN>
  __attribute__((noinline)) void copy_rows(const Addresses& outside, const M m, int from, int to) const {
    if constexpr (LANES) {
      if (!wide) return transpose<IN>(outside.of, W, from * p, (to - from) * p, m.data, 1, m.plane);
      for (int j = 0; j < p; ++j)
        transpose<IN>(outside.of, W, j * n + from, to - from, m.data + j, p, m.plane);
    } else if (wide) {
      for (int j = 0; j < p; j += W) {
        T* lines[W];
        for (int l = 0; l < W; ++l) lines[l] = outside.of[0] + long(lesser(j + l, p - 1)) * n * planes;
        transpose<IN>(lines, lesser(W, p - j), from, to - from, m.data + j / W, width(), m.plane);
      }
    } else {
      const int whole = p / W, rest = p % W;
      for (int i = from; i < to; ++i) {
        T* line = outside.of[0] + long(i) * p * planes;
        V* row = m.row(i - from);
        if (planes == 1) {
          for (int j = 0; j < whole; ++j) copy_vector<IN>(line + j * W, row[j], W);
          if (rest) copy_vector<IN>(line + whole * W, row[whole], rest);
          continue;
        }
        if (IN) row[width() - 1] = m.row(i - from, 1)[width() - 1] = V{};
        for (int j = 0; j < p; ++j)
          for (int part = 0; part < 2; ++part)
            IN ? m.at(i - from, j, part) = line[2 * j + part] : line[2 * j + part] = m.at(i - from, j, part);
      }
    }
  }

  template <bool IN>
  INLINE static void copy_vector(T* outside, V& inside, int count) {
    if (IN) inside = S::load(outside, count);
    else S::store(outside, inside, count);
  }

  // `copy` with a transposition: entry offset + k of line l is lane l of vector k·stride.
  template <bool IN>
  INLINE void transpose(T* const* lines, int live, long offset, int length, V* vectors, long stride,
                   long plane) const {
    for (int done = 0; done < length * planes; done += W) {
      const int count = lesser(W, length * planes - done);
      const long at = offset * planes + done;
      V* const first = vectors + done / planes * stride;
      auto place = [&](int k) -> V& { return first[plane ? k / 2 * stride + k % 2 * plane : k * stride]; };
      if (count == 1 && live == W) {  // as the ninth entry of a 3 × 3 matrix is
        V v = IN ? V{} : place(0);
        UNROLL for (int l = 0; l < W; ++l) IN ? v[l] = lines[l][at] : lines[l][at] = v[l];
        if (IN) place(0) = v;
        continue;
      }
      V v[W];
      UNROLL for (int k = 0; k < W; ++k)
        v[k] = IN ? (k < live ? S::load(lines[k] + at, count) : V{}) : k < count ? place(k) : V{};
      S::transpose(v);
      UNROLL for (int k = 0; k < W; ++k) {
        if (IN && k < count) place(k) = v[k];
        if (!IN && k < live) S::store(lines[k] + at, v[k], count);
      }
    }
  }
};

template <class T, bool LANES, int P = 0>
size_t perform(const Job& job, Task task) {
  const Step<T, LANES, P> step(job);
  if (task == Task::commit) return step.commit(), 0;
  if (task == Task::propose) return step.propose();
  return task == Task::measure_results ? step.results_bytes() : step.room_bytes();
}

template <class T>
size_t perform(const Job& job, Task task) {
  constexpr int W = Simd<T>::W;
  const int p = lesser(job.rows, job.columns);
  const long count = job.tensors * job.each;
  const bool lanes = p <= (W == 16 ? 12 : 8) && count >= lesser(W, p + 1);
  if (lanes && !job.complex && !job.spectral && job.rows == job.columns) {
    if (p == 2) return perform<T, true, 2>(job, task);
    if (p == 3) return perform<T, true, 3>(job, task);
    if (p == 4) return perform<T, true, 4>(job, task);
  }
  if constexpr (W == 16)  // rows of one vector
    if (p == W && !job.complex && !job.spectral && count >= job.threads) return perform<T, false, W>(job, task);
  return lanes ? perform<T, true>(job, task) : perform<T, false>(job, task);
}

size_t run(const Job& job, Task task) {
  return job.single ? perform<float>(job, task) : perform<double>(job, task);
}
