// The Cayley step of `_step/fused.py` and `_cayley.py`, whose letters it keeps. native.cpp
// includes this after matrix.inc, once for each instruction set.
//
// A unit is what one Matrix holds: one matrix, or W of them. Many units are dealt out to the
// threads. A lone large one is split by rows instead, each thread summing its part of a product.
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
  static constexpr int SHORT = 64;     // the longest sum whose rounding the guarantee can bear
  static constexpr int SMALL = 3;    // the p × p sums of one thread

  const Job& job;
  const Size<LANES ? P : 0> n;
  const Size<P> p;
  const Size<P ? 1 : 0> planes;
  const bool wide;
  const long units, large, small;  // the last two count the vectors of one n × p or p × p matrix
  const long piece;                // the vectors of a chunk
  const long own;                  // and of one thread: its sums, two numbers, and one or two chunks
  const int threads;
  const bool split;
  V* const results;  // for each unit: Y, T, and two second moments. Then a K for each team, if it is aside
  V* const spaces;   // for each thread: its own. Then for each team: Ω, and the room for Muon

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
        own(SMALL * small + 2 + (n > p ? 2 : 1) * piece),
        threads(units * large * (job.spectral ? 8 * p + 8 : p + 8) * planes < 16000 ? 1 : job.threads),
        split(!P && 2 * units <= threads),
        results((V*)((job.scratch + 63) / 64 * 64)),
        spaces((V*)((job.room + 63) / 64 * 64)) {}

  // The scratch lasts from `propose` to `commit`. The room is free again when `propose` returns.
  size_t scratch_bytes() const {
    return (units * result_size() + (is_aside() && n > p ? teams() * large : 0)) * BYTES + 64;
  }
  size_t room_bytes() const { return (threads * own + teams() * team_size()) * BYTES + 64; }

  bool propose() const {
    std::atomic<bool> trusted(true);
    for_units([&](long unit, int thread) {
      if (!trusted.load(std::memory_order_relaxed)) return;
      if (!step(unit, thread)) trusted = false;
    });
    return trusted;
  }

  void commit() const {
    for_units([&](long unit, int) {
      const Addresses x = addresses(0, unit), m = job.states ? addresses(1, unit) : x;
      for_rows([&](int from, int to, int) ALWAYS {
        move<false>(x, result(unit, 0).slice(from, to), from, to);
        if (job.states) move<false>(m, result(unit, 1).slice(from, to), from, to);
      });
      for (int s = 2; s <= job.states; ++s) {
        const Addresses v = addresses(s, unit, 1);
        for (int l = 0; l < HELD; ++l) *v.of[l] = result(unit, 2).data[s - 2][l];
      }
    });
  }

 private:
  INLINE int width() const { return (p + M::PER - 1) / M::PER; }
  INLINE long result_size() const { return 2 * large + 2; }
  INLINE M matrix(V* data, int rows) const {
    return {data, rows, p, planes == 2 ? long(rows) * width() : 0};
  }
  INLINE M result(long unit, int k) const {
    return matrix(results + unit * result_size() + k * large, n);
  }
  INLINE M square(int thread, int k) const {
    return matrix(spaces + thread * own + k * small, p);
  }
  // A team is the threads that work on one unit.
  INLINE long teams() const { return split ? 1 : threads; }
  INLINE long team_size() const { return small + (job.spectral ? Spectral<T, LANES>::vectors(p, n > p) : 0); }
  // Whether the direction is other than the momentum, which must then be projected on its own.
  INLINE bool is_aside() const { return job.states && (job.numbers.nesterov || (!P && job.spectral)); }

  template <class F>
  void for_units(F f) const {
    const int parts = split ? 1 : threads;
    in_parallel(parts, [&](int part) {
      const long end = units * (part + 1) / parts;
      for (long unit = units * part / parts; unit < end; ++unit) f(unit, part);
    });
  }

  template <class F>
  INLINE void for_rows(F f) const {
    auto chunks = [&](int begin, int end, int part) ALWAYS {
      for (int from = begin; from < end; from += CHUNK) f(from, lesser(from + CHUNK, end), part);
    };
    if constexpr (P) chunks(0, n, 0);
    else {
      const int parts = split ? threads : 1;
      in_parallel(parts, [&](int part) { chunks(long(n) * part / parts, long(n) * (part + 1) / parts, part); });
    }
  }

  bool step(long unit, int thread) const {
    const Numbers& c = job.numbers;
    const bool adam = job.states >= 2, nesterov = c.nesterov && job.states, tall = n > p;
    const bool spectral = !P && job.spectral, aside = is_aside();
    const int parts = !P && split ? threads : 1;
    const T sign = c.maximize ? -1 : 1, keep = c.keep, add = job.states ? c.add : 1, gain = c.gain;

    const M x = result(unit, 0), t = result(unit, 1);  // X becomes Y in place
    const M k = aside && tall ? matrix(result(units, 0).data + thread * large, n) : t;
    const M b = square(thread, 0), bg = square(thread, 1), kk = square(thread, 2);
    const M omega = matrix(square(threads, 0).data + thread * team_size(), p);

    // Matrix i of the first part collects the sum of a product over all rows.
    constexpr bool one_term = LANES && P;
    auto begin = [&](int i) ALWAYS {
      for (int part = 0; part < parts && !one_term; ++part) square(thread + part, i).clear();
    };
    auto sum = [&](int i, int part, const M& left, const M& right, Operation operation) ALWAYS {
      const M total = square(thread + part, i);
      total.set_product(one_term ? nullptr : &total, 1, left, right, operation);
    };
    auto end = [&](int i) ALWAYS {
      for (int part = 1; part < parts; ++part)
        square(thread, i).update([](V u, V v) { return u + v; }, square(thread + part, i));
    };
    // Each part has two numbers for its share of a norm or a maximum, and room for its chunks.
    auto number = [&](int part, int i) ALWAYS -> Entry& { return *(Entry*)(square(thread + part, SMALL).data + i); };
    auto chunk = [&](int part, int rows, int i = 0) ALWAYS {
      return matrix(square(thread + part, SMALL).data + 2 + i * piece, rows);
    };
    auto greater = [](Entry u, Entry v) ALWAYS { return v > u ? v : u; };
    auto gather = [&](int i) ALWAYS {
      Entry all = number(0, i);
      for (int part = 1; part < parts; ++part) all = spectral ? greater(all, number(part, i)) : all + number(part, i);
      return all;
    };
    auto set_skew = [](const M& skew, const M& whole) ALWAYS {
      skew.set_adjoint(whole);
      skew.update([](V u, V v) { return (v - u) * T(0.5); }, whole);
    };

    // T ← keep·m + add·G, and B = XᴴT. Adam and Nesterov need XᴴG as well.
    const bool both = adam || nesterov;
    const Addresses xs = addresses(0, unit), gs = addresses(job.states + 1, unit);
    const Addresses ms = job.states ? addresses(1, unit) : gs;
    if (P) prefetch(xs), prefetch(gs), prefetch(ms);
    begin(0);
    if (both) begin(1);
    for (int part = 0; part < parts; ++part) number(part, 0) = number(part, 1) = Entry{};
    for_rows([&](int from, int to, int part) ALWAYS {
      const M xr = x.slice(from, to), tr = t.slice(from, to);
      const M gr = aside && tall ? k.slice(from, to) : chunk(part, to - from);  // a K aside starts as G
      move<true>(xs, xr, from, to);
      move<true>(gs, gr, from, to);
      if (job.states) move<true>(ms, tr, from, to);
      else tr.clear();
      tr.update([=](V m, V v) { return keep * m + sign * add * v; }, gr);
      sum(0, part, xr, tr, Operation::adjoint);
      if (both) sum(1, part, xr, gr, Operation::adjoint);
      if (adam && tall) number(part, 0) += gr.squared_norm();
      if (spectral) number(part, 0) = greater(number(part, 0), gr.largest());
    });
    end(0), set_skew(omega, b);
    if (both) end(1);

    Entry size = Entry{} + T(c.size);
    if (adam) {
      set_skew(kk, bg);  // whose room is still free
      const Entry turning = kk.squared_norm() * (gain * gain), whole = gather(0);
      Entry total = tall ? turning + whole - bg.squared_norm() : turning;
      if (tall && !all(total >= T(0.01) * whole)) {  // that difference has too few digits
        for_rows([&](int from, int to, int part) ALWAYS {
          const M gr = chunk(part, to - from);
          move<true>(gs, gr, from, to);
          gr.set_product(&gr, -1, x.slice(from, to), bg);
          number(part, 1) += gr.squared_norm();
        });
        total = turning + gather(1);
      }
      size = adapt(unit, total / (T(n) * p));
    }

    // The direction's Ω and K, and KᴴK. A momentum aside becomes its tangent part T − X·sym(B).
    const T of_g = nesterov ? sign : 0, of_m = nesterov ? keep : 1;
    if (aside) {
      b.update([](V u, V v) { return u - v; }, omega);
      if (nesterov) bg.update([=](V v, V m) { return of_g * v + of_m * m; }, omega), set_skew(omega, bg);
    }
    if (tall) begin(2);
    if (tall || aside)
      for_rows([&](int from, int to, int part) ALWAYS {
        const M xr = x.slice(from, to), tr = t.slice(from, to), kr = k.slice(from, to);
        tr.set_product(&tr, -1, xr, b);
        if (!tall) return;
        if (aside) {
          kr.update([=](V v, V m) { return of_g * v + of_m * m; }, tr);
          kr.set_product(&kr, -1, xr, nesterov ? bg : omega);
        }
        sum(2, part, kr, kr, Operation::upper);
        if (spectral) number(part, 1) = greater(number(part, 1), kr.largest());
      });
    if (tall) end(2), kk.mirror();

    if constexpr (!P) if (spectral) {
      const Entry noise = 64 * std::numeric_limits<T>::epsilon() * gather(0), in_span = omega.largest();
      const auto signal = in_span > noise * T(__builtin_sqrt(n)) || gather(1) > noise;
      const Entry largest = greater(in_span, gather(1));
      if (!all(!signal || (largest > T(1e-14) && largest < T(1e14)))) return false;  // for KᴴK's sake
      Spectral<T, LANES>{omega.data + small, p, tall, parts}.direction(omega, kk, b, signal ? 1 / largest : Entry{});
      if (tall) {
        begin(2);
        for_rows([&](int from, int to, int part) ALWAYS {
          const M kr = k.slice(from, to), old = chunk(part, to - from);
          old.update([](V, V v) { return v; }, kr);
          kr.set_product(nullptr, 1, old, b);
          sum(2, part, kr, kr, Operation::upper);
        });
        end(2), kk.mirror();
      }
    }

    // N = gain·Ω + hKᴴK, W = (X − hK)·N(I + hN)⁻¹ and Y = X − 2h(K + W).
    const Entry h = size * T(0.5);
    const T lowering = 1 / gain;
    if (tall) omega.update([=](V w, V u) { return gain * w + h * u; }, kk);
    else omega.update([=](V w) { return gain * w; });
    // With no pivoting, errors grow as ε(hN)². Near 1 they can pass for a reflection, with no defect.
    if (!all(h * omega.largest() <= T(100))) return false;
    omega.resolve(h, b);

    // Roundings pile up in a long sum of like terms, so E is summed in short runs, and those with
    // Kahan's compensation. Matrix 0 holds a run, and 1 what the total has lost.
    const M e = kk;
    begin(2);
    if (n > SHORT) begin(1);
    for_rows([&](int from, int to, int part) ALWAYS {
      const M xr = x.slice(from, to), tr = t.slice(from, to), velocity = chunk(part, to - from);
      if (tall) {
        const M kr = k.slice(from, to), u = chunk(part, to - from, 1);
        u.update([=](V, V v, V w) { return v - h * w; }, xr, kr);
        velocity.set_product(&kr, 1, u, omega);
        // The velocity K + W, lowered, is the new momentum.
        if (!aside) tr.update([=](V v, V w) { return v + lowering * (w - v); }, velocity);
      } else {
        velocity.set_product(nullptr, 1, xr, omega);
        if (!aside) tr.update([=](V, V w) { return lowering * w; }, velocity);
      }
      xr.update([=](V v, V w) { return v - size * w; }, velocity);
      if (n <= SHORT) return sum(2, part, xr, xr, Operation::upper);
      const M total = square(thread + part, 2), run = square(thread + part, 0), lost = square(thread + part, 1);
      for (int first = from; first < to; first += SHORT) {
        const M rows = x.slice(first, lesser(first + SHORT, to));
        run.set_product(&lost, 1, rows, rows, Operation::upper);
        total.add_upper(run, lost);
      }
    });
    end(2), e.shift(-1);

    if (within(e, c.exact)) return true;
    if (!within(e, c.mendable)) return false;
    e.mirror();
    for_rows([&](int from, int to, int part) ALWAYS {  // Y ← Y − YE/2
      const M yr = x.slice(from, to), old = chunk(part, to - from);
      old.update([](V, V v) { return v; }, yr);
      yr.set_product(&old, -0.5, old, e);
    });
    return true;
  }

  // Adam's step size, from the mean square of this gradient. Keeps the new moments for `commit`.
  INLINE Entry adapt(long unit, Entry mean_square) const {
    const Numbers& c = job.numbers;
    V* moments = result(unit, 2).data;
    V v = V{} + mean_square, root = {};
    for (int s = 2; s <= job.states; ++s) {
      const Addresses stored = addresses(s, unit, 1);
      V old = {};
      for (int l = 0; l < HELD; ++l) old[l] = *stored.of[l];
      moments[s - 2] = v = s == 2 ? old + T(1 - c.beta2) * (v - old) : old > v ? old : v;
    }
    for (int l = 0; l < HELD; ++l) root[l] = __builtin_sqrt(v[l]);
    const V size = T(c.size) / (root / T(c.root_bias) + T(c.eps)) + 0 * v;
    if constexpr (LANES) return size;
    else return size[0];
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

  struct Addresses { T* of[HELD]; };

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
  INLINE void move(const Addresses& outside, const M& m, int from, int to) const {
    if constexpr (LANES && P) turn<IN>(outside.of, W, 0, P * P, m.data, 1, 0);
    else move_rows<IN>(outside, m, from, to);
  }

  template <bool IN>
  __attribute__((noinline)) void move_rows(const Addresses& outside, const M m, int from, int to) const {
    if constexpr (LANES) {
      if (!wide) return turn<IN>(outside.of, W, from * p, (to - from) * p, m.data, 1, m.plane);
      for (int j = 0; j < p; ++j)
        turn<IN>(outside.of, W, j * n + from, to - from, m.data + j, p, m.plane);
    } else if (wide) {
      for (int j = 0; j < p; j += W) {
        T* lines[W];
        for (int l = 0; l < W; ++l) lines[l] = outside.of[0] + long(lesser(j + l, p - 1)) * n * planes;
        turn<IN>(lines, lesser(W, p - j), from, to - from, m.data + j / W, width(), m.plane);
      }
    } else {
      const int whole = p / W, rest = p % W;
      for (int i = from; i < to; ++i) {
        T* line = outside.of[0] + long(i) * p * planes;
        V* row = m.row(i - from);
        if (planes == 1) {
          for (int j = 0; j < whole; ++j) shift<IN>(line + j * W, row[j], W);
          if (rest) shift<IN>(line + whole * W, row[whole], rest);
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
  INLINE static void shift(T* outside, V& inside, int count) {
    if (IN) inside = S::load(outside, count);
    else S::store(outside, inside, count);
  }

  // `move` with a transposition: entry offset + k of line l is lane l of vector k·stride.
  template <bool IN>
  INLINE void turn(T* const* lines, int live, long offset, int length, V* vectors, long stride,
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
  return task == Task::measure_scratch ? step.scratch_bytes() : step.room_bytes();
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
