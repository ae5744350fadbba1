// Real 3 × 3 matrices, one at a time and in double precision, for `rotations.py`. native.cpp
// includes this once.

struct Three {
  double at[3][3];

  template <class T>
  static Three load(const T* from) {
    Three m;
    for (int k = 0; k < 9; ++k) m.at[k / 3][k % 3] = from[k];
    return m;
  }
  template <class T>
  void store(T* to) const {
    for (int k = 0; k < 9; ++k) to[k] = T(at[k / 3][k % 3]);
  }
  template <class F>
  INLINE static Three of(F entry) {
    Three m;
    UNROLL for (int i = 0; i < 3; ++i) UNROLL for (int j = 0; j < 3; ++j) m.at[i][j] = entry(i, j);
    return m;
  }
  INLINE Three transposed() const {
    return of([&](int i, int j) { return at[j][i]; });
  }
  INLINE Three operator*(const Three& b) const {
    return of([&](int i, int j) { return at[i][0] * b.at[0][j] + at[i][1] * b.at[1][j] + at[i][2] * b.at[2][j]; });
  }
  // NaN if any entry is.
  INLINE double largest() const {
    double top = 0, sum = 0;
    UNROLL for (int k = 0; k < 9; ++k) {
      const double size = __builtin_fabs(at[k / 3][k % 3]);
      top = size > top ? size : top, sum += 0 * size;
    }
    return top + sum;
  }
};

constexpr double NOT_FOUND = std::numeric_limits<double>::quiet_NaN();

INLINE double dot(const double* u, const double* v) { return u[0] * v[0] + u[1] * v[1] + u[2] * v[2]; }

INLINE double cross(const double* u, const double* v, int i) {
  return u[(i + 1) % 3] * v[(i + 2) % 3] - u[(i + 2) % 3] * v[(i + 1) % 3];
}

INLINE double determinant(const Three& x) {
  const double normal[] = {cross(x.at[1], x.at[2], 0), cross(x.at[1], x.at[2], 1), cross(x.at[1], x.at[2], 2)};
  return dot(x.at[0], normal);
}

INLINE Three defect(const Three& x) {
  Three e = x.transposed() * x;
  for (int i = 0; i < 3; ++i) e.at[i][i] -= 1;
  return e;
}

// After a Newton–Schulz step.
INLINE Three repaired(const Three& x) {
  const Three change = x * defect(x);
  return Three::of([&](int i, int j) { return x.at[i][j] - change.at[i][j] / 2; });
}

// As `_rotations.log`. It is NaN between determinants of opposite signs.
Three logarithm(const Three& x, const Three& y) {
  const Three d = x.transposed() * Three::of([&](int i, int j) { return y.at[i][j] - x.at[i][j]; });
  const double trace = d.at[0][0] + d.at[1][1] + d.at[2][2];
  double outer[4][4] = {{trace + 4}};
  int best = 0;
  for (int i = 0; i < 3; ++i) {
    outer[0][i + 1] = outer[i + 1][0] = d.at[(i + 2) % 3][(i + 1) % 3] - d.at[(i + 1) % 3][(i + 2) % 3];
    for (int j = 0; j < 3; ++j) outer[i + 1][j + 1] = d.at[i][j] + d.at[j][i] - (i == j ? trace : 0);
    if (outer[i + 1][i + 1] > outer[best][best]) best = i + 1;
  }
  const double *const q = outer[best], sine = __builtin_sqrt(dot(q + 1, q + 1));
  double scale = sine > 1e-100 ? 2 * __builtin_atan2(sine, __builtin_fabs(q[0])) / sine : 2 / q[0];
  scale = determinant(x) * determinant(y) < 0 ? NOT_FOUND : q[0] < 0 ? -scale : scale;
  return Three::of([&](int i, int j) { return scale * cross(x.at[i], q + 1, j); });
}

// Jacobi's rotations V make the columns of ZV orthogonal, and U's column for the shortest of them is
// the cross product of the others. It is NaN below rank 2.
Three nearest(const Three& z, bool proper) {
  const double largest = z.largest();
  Three u = Three::of([&](int i, int j) { return z.at[j][i] / largest; });  // rows stand for columns
  Three v = Three::of([](int i, int j) { return double(i == j); });
  bool turned = true;
  for (int sweep = 0; sweep < 12 && turned; ++sweep) {
    turned = false;
    UNROLL for (int i = 0; i < 3; ++i) {
      const int j = (i + 1) % 3;
      const double a = dot(u.at[i], u.at[i]), b = dot(u.at[j], u.at[j]), overlap = 2 * dot(u.at[i], u.at[j]);
      if (!(overlap * overlap > 1e-30 * a * b) || a * b < 1e-120) continue;
      const double gap = a - b, root = __builtin_sqrt(gap * gap + overlap * overlap);
      const double side = gap < 0 ? gap - root : gap + root, unit = 1 / __builtin_sqrt(2 * root * __builtin_fabs(side));
      const double cos = side * unit, sin = overlap * unit;
      for (Three* m : {&u, &v})
        UNROLL for (int k = 0; k < 3; ++k) {
          const double first = m->at[i][k], second = m->at[j][k];
          m->at[i][k] = cos * first + sin * second, m->at[j][k] = cos * second - sin * first;
        }
      turned = true;
    }
  }
  const double squares[] = {dot(u.at[0], u.at[0]), dot(u.at[1], u.at[1]), dot(u.at[2], u.at[2])};
  int last = squares[1] < squares[0];
  last = squares[2] < squares[last] ? 2 : last;
  const int first = (last + 1) % 3, second = (last + 2) % 3;
  for (const int i : {first, second}) {
    const double unit = turned || squares[i] < 1e-28 ? NOT_FOUND : 1 / __builtin_sqrt(squares[i]);
    for (int k = 0; k < 3; ++k) u.at[i][k] *= unit;
  }
  const double sign = !proper && determinant(u) < 0 ? -1 : 1;
  for (int k = 0; k < 3; ++k) u.at[last][k] = sign * cross(u.at[first], u.at[second], k);
  return repaired(u.transposed() * v);
}

// Returns whether every matrix that it writes holds numbers.
template <class T>
bool on_rotations(const Turns& job) {
  const int threads = job.count < 256 ? 1 : job.threads;
  std::atomic<bool> found(true);
  in_parallel(threads, [&](int part) {
    for (long i = job.count * part / threads; i < job.count * (part + 1) / threads; ++i) {
      Three x = Three::load((const T*)job.x + i * job.x_step);
      if (job.task == Turns::residual) {
        const double residual = defect(x).largest();
        ((T*)job.out)[i] = T(job.proper && residual < 2 && determinant(x) < 0 ? 2 : residual);
        continue;
      }
      if (job.task == Turns::nearest) x = nearest(x, job.proper);
      else if (job.task == Turns::log) x = logarithm(x, Three::load((const T*)job.other + i * job.other_step));
      else x = repaired(x);
      if (x.at[0][0] != x.at[0][0]) found = false;
      x.store((T*)job.out + 9 * i);
    }
  });
  return found;
}
