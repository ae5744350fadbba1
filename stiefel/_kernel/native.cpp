// The kernel's Python binding, threads and choice of instruction set. It takes plain pointers and
// links to neither libtorch nor OpenMP, so one build serves every torch and every Python ≥ 3.11.

#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <dlfcn.h>

#include <atomic>
#include <cstdint>
#include <cstring>
#include <initializer_list>
#include <limits>
#include <type_traits>
#include <utility>

#if defined(__x86_64__)
#include <immintrin.h>
#endif

#define ALWAYS __attribute__((always_inline))
#define INLINE inline ALWAYS
#define UNROLL _Pragma("GCC unroll 16")

namespace {

struct Numbers {
  double size, keep, add;
  int nesterov;
  double beta2, root_bias, eps, gain;
  int maximize;
  double exact, mendable;
};

struct Job {
  int level, single, complex, threads, states, rows, columns;
  int spectral;          // 0, or for Muon 1 with the skew matrix's sign and 2 with the Gram matrix's
  long tensors, each;    // the number of parameters, and of matrices in each
  const char* pointers;  // to each parameter's x, then to each one's states, then to each one's g
  unsigned long long results, room;
  Numbers numbers;

  uintptr_t pointer(int operand, long tensor) const {
    uint64_t address;
    std::memcpy(&address, pointers + 8 * (operand * tensors + tensor), 8);
    return address;
  }
};

constexpr size_t PACKING_BYTES = 1200 << 10;  // a thread's room for the operands of a large product

struct Setting {
  int level, single, threads;
  unsigned long long room;  // memory for the length of one call

  uintptr_t room_of(int thread) const { return (room + 63) / 64 * 64 + thread * PACKING_BYTES; }
};

// A stack of matrices, with strides in entries. `down` or `across` is 1.
struct Strided {
  unsigned long long data;
  long next, down, across;
};

// C = beta·start + alpha·AB. `start` is 0, or has C's strides. A symmetry of ±1 says that Cᵀ = ±C.
struct Multiplication {
  Setting setting;
  long count, rows, columns, depth;
  Strided c, a, b;
  double alpha;
  unsigned long long start;
  double beta;
  int symmetry;
};

// A task on `count` 3 × 3 matrices. `other` is the second matrix of `log`.
struct Turns {
  enum { residual, repair, log, nearest };
  int single, threads, task, proper;
  long count;
  unsigned long long x, other, out;
  long x_step, other_step;
};

// A task on each of `count` matrices X, with a vector V at it. The first three project V.
struct Basis {
  enum { euclidean, canonical, horizontal, move, residual };
  Setting setting;
  int rows, columns, task;
  long count;
  unsigned long long x, v, out;
  unsigned long long each;  // 0, or where each matrix's number goes, as a double
};

// The last pairs of the `count` so far. With four vectors it adds one, and with two it finds a direction.
struct Ring {
  static constexpr int MOST = 32;
  int level, single, capacity;
  long length;
  unsigned long long store;
  long count;
  unsigned long long vectors[4];
};

enum class Task { measure_results, measure_room, propose, commit };

INLINE int lesser(int a, int b) { return a < b ? a : b; }

// torch has loaded an OpenMP runtime, and its idle threads spin. A second pool would fight them for
// the cores, so the kernel borrows that runtime, and runs on one thread if there is none.
struct {
  void (*parallel)(void (*)(void*), void*, unsigned, unsigned);
  int (*member)();
  int (*members)();
} openmp;

// Calls f(0), …, f(parts − 1). `parts` is 1 or torch's thread count: a team of another size would
// make the runtime retire threads and start them again.
template <class F>
void in_parallel(int parts, F f) {
  if (parts == 1) return f(0);
  std::pair<F&, int> work(f, parts);
  auto body = [](void* data) {
    auto& [g, count] = *static_cast<std::pair<F&, int>*>(data);
    for (int part = openmp.member(); part < count; part += openmp.members()) g(part);
  };
  openmp.parallel(body, &work, parts, 0);
}

namespace rotations {
#include "rotations.inc"
}

// SSE2 on x86-64, and NEON on Arm.
namespace baseline {
#define BYTES 16
#if defined(__aarch64__)
#define REGISTERS 32
#else
#define REGISTERS 16
#endif
#include "matrix.inc"
#include "blocked.inc"
#include "spectral.inc"
#include "step.inc"
#include "bases.inc"
#include "pairs.inc"
#undef BYTES
#undef REGISTERS
}  // namespace baseline

#if defined(__x86_64__)
#define PRAGMA(text) _Pragma(#text)
#if defined(__clang__)
#define BEGIN_TARGET(set) PRAGMA(clang attribute push(__attribute__((target(set))), apply_to = function))
#define END_TARGET PRAGMA(clang attribute pop)
#else
#define BEGIN_TARGET(set) PRAGMA(GCC push_options) PRAGMA(GCC target(set))
#define END_TARGET PRAGMA(GCC pop_options)
#endif

BEGIN_TARGET("avx2,fma")
namespace avx2 {
#define BYTES 32
#define REGISTERS 16
#include "matrix.inc"
#include "blocked.inc"
#include "spectral.inc"
#include "step.inc"
#include "bases.inc"
#include "pairs.inc"
#undef BYTES
#undef REGISTERS
}  // namespace avx2
END_TARGET

BEGIN_TARGET("avx512f,avx512dq,avx2,fma")
namespace avx512 {
#define BYTES 64
#define REGISTERS 32
#include "matrix.inc"
#include "blocked.inc"
#include "spectral.inc"
#include "step.inc"
#include "bases.inc"
#include "pairs.inc"
}  // namespace avx512
END_TARGET

#define EACH_LEVEL(name) {baseline::name, avx2::name, avx512::name}

bool amd() { return __builtin_cpu_is("amd"); }

int levels() {
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return 1;
  return __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") ? 3 : 2;
}
#else
#define EACH_LEVEL(name) {baseline::name}
bool amd() { return false; }
int levels() { return 1; }
#endif

size_t (*const RUN[])(const Job&, Task) = EACH_LEVEL(run);
void (*const MULTIPLY[])(const Multiplication&) = EACH_LEVEL(multiply);
void (*const RESOLVE[])(const Setting&, long, int, uintptr_t, uintptr_t) = EACH_LEVEL(resolve);
double (*const ON_BASES[])(const Basis&) = EACH_LEVEL(on_bases);
bool (*const ON_PAIRS[])(const Ring&) = EACH_LEVEL(on_pairs);

template <Task task>
PyObject* call(PyObject*, PyObject* arguments) {
  Job job = {};
  Numbers& c = job.numbers;
  Py_ssize_t bytes = 0;
  constexpr bool measures = task == Task::measure_results || task == Task::measure_room;
  if (!PyArg_ParseTuple(arguments, "(ippiilliiip)|y#KK(dddddddpdd)", &job.level, &job.single, &job.complex,
                        &job.threads, &job.states, &job.tensors, &job.each, &job.rows, &job.columns,
                        &job.spectral, &c.nesterov, &job.pointers, &bytes, &job.results, &job.room,
                        &c.size, &c.keep, &c.add, &c.beta2, &c.root_bias, &c.eps, &c.gain, &c.maximize,
                        &c.exact, &c.mendable))
    return nullptr;
  if (job.level < 0 || job.level >= levels() || job.tensors < 1 || job.each < 1 || job.rows < 1 ||
      job.columns < 1 || (!measures && bytes != 8 * job.tensors * (job.states + 2)))
    return PyErr_Format(PyExc_ValueError, "the kernel was given an inconsistent layout");
  if (!openmp.parallel) job.threads = 1;
  size_t result;
  Py_BEGIN_ALLOW_THREADS
  result = RUN[job.level](job, task);
  Py_END_ALLOW_THREADS
  return measures ? PyLong_FromSize_t(result) : PyBool_FromLong(result);
}

// Whether the setting can be used. Without an OpenMP runtime it gets one thread.
bool validate(Setting& setting) {
  if (!openmp.parallel) setting.threads = 1;
  return setting.level >= 0 && setting.level < levels() && setting.threads >= 1;
}

PyObject* multiply(PyObject*, PyObject* arguments) {
  Multiplication m;
  Setting& s = m.setting;
  if (!PyArg_ParseTuple(arguments, "(ipi)(llll)(Klll)(Klll)(Klll)dKdiK", &s.level, &s.single, &s.threads,
                        &m.count, &m.rows, &m.columns, &m.depth, &m.c.data, &m.c.next, &m.c.down,
                        &m.c.across, &m.a.data, &m.a.next, &m.a.down, &m.a.across, &m.b.data, &m.b.next,
                        &m.b.down, &m.b.across, &m.alpha, &m.start, &m.beta, &m.symmetry, &s.room))
    return nullptr;
  if (!validate(s) || m.c.across != 1 || m.depth < 1 || (m.symmetry && m.rows != m.columns))
    return PyErr_Format(PyExc_ValueError, "the kernel was given an inconsistent product");
  Py_BEGIN_ALLOW_THREADS
  MULTIPLY[s.level](m);
  Py_END_ALLOW_THREADS
  Py_RETURN_NONE;
}

PyObject* resolve(PyObject*, PyObject* arguments) {
  Setting s;
  long count;
  int p;
  unsigned long long stack, sizes;
  if (!PyArg_ParseTuple(arguments, "(ipi)liKKK", &s.level, &s.single, &s.threads, &count, &p, &stack,
                        &sizes, &s.room))
    return nullptr;
  if (!validate(s) || p < 1 || 2 * sizeof(double) * p * (p + 16) > PACKING_BYTES)
    return PyErr_Format(PyExc_ValueError, "the kernel was given an inconsistent system");
  Py_BEGIN_ALLOW_THREADS
  RESOLVE[s.level](s, count, p, stack, sizes);
  Py_END_ALLOW_THREADS
  Py_RETURN_NONE;
}

PyObject* on_bases(PyObject*, PyObject* arguments) {
  Basis job = {};
  Setting& s = job.setting;
  if (!PyArg_ParseTuple(arguments, "ipiKiiilKKK|K", &s.level, &s.single, &s.threads, &s.room, &job.rows,
                        &job.columns, &job.task, &job.count, &job.x, &job.v, &job.out, &job.each))
    return nullptr;
  if (!validate(s) || job.columns < 1 || job.rows < job.columns || job.task < 0 || job.task > Basis::residual)
    return PyErr_Format(PyExc_ValueError, "the kernel was given an inconsistent basis");
  double total;
  Py_BEGIN_ALLOW_THREADS
  total = ON_BASES[s.level](job);
  Py_END_ALLOW_THREADS
  return PyFloat_FromDouble(total);
}

PyObject* on_pairs(PyObject*, PyObject* arguments) {
  Ring r = {};
  if (!PyArg_ParseTuple(arguments, "ipilKlKK|KK", &r.level, &r.single, &r.capacity, &r.length, &r.store,
                        &r.count, r.vectors, r.vectors + 1, r.vectors + 2, r.vectors + 3))
    return nullptr;
  if (r.level < 0 || r.level >= levels() || r.capacity < 1 || r.capacity > Ring::MOST || r.count < !r.vectors[2])
    return PyErr_Format(PyExc_ValueError, "the kernel was given inconsistent pairs");
  return PyBool_FromLong(ON_PAIRS[r.level](r));
}

PyObject* on_rotations(PyObject*, PyObject* arguments) {
  Turns job;
  if (!PyArg_ParseTuple(arguments, "piiplKlKlK", &job.single, &job.threads, &job.task, &job.proper, &job.count,
                        &job.x, &job.x_step, &job.other, &job.other_step, &job.out))
    return nullptr;
  if (!openmp.parallel || job.threads < 1) job.threads = 1;
  bool found;
  Py_BEGIN_ALLOW_THREADS
  found = job.single ? rotations::on_rotations<float>(job) : rotations::on_rotations<double>(job);
  Py_END_ALLOW_THREADS
  return PyBool_FromLong(found);
}

PyObject* packing_bytes(PyObject*, PyObject* threads) {
  const size_t count = PyLong_AsSize_t(threads);
  return PyErr_Occurred() ? nullptr : PyLong_FromSize_t(count * PACKING_BYTES + 64);
}

PyObject* is_amd(PyObject*, PyObject*) { return PyBool_FromLong(amd()); }

PyObject* instruction_sets(PyObject*, PyObject*) {
  const char* const formats[] = {"(s)", "(ss)", "(sss)"};
  return Py_BuildValue(formats[levels() - 1], "baseline", "avx2", "avx512");
}

PyObject* has_threads(PyObject*, PyObject*) { return PyBool_FromLong(openmp.parallel != nullptr); }

PyMethodDef methods[] = {
    {"results_bytes", call<Task::measure_results>, METH_VARARGS, nullptr},
    {"room_bytes", call<Task::measure_room>, METH_VARARGS, nullptr},
    {"propose", call<Task::propose>, METH_VARARGS, nullptr},
    {"commit", call<Task::commit>, METH_VARARGS, nullptr},
    {"multiply", multiply, METH_VARARGS, nullptr},
    {"resolve", resolve, METH_VARARGS, nullptr},
    {"on_bases", on_bases, METH_VARARGS, nullptr},
    {"on_pairs", on_pairs, METH_VARARGS, nullptr},
    {"on_rotations", on_rotations, METH_VARARGS, nullptr},
    {"packing_bytes", packing_bytes, METH_O, nullptr},
    {"is_amd", is_amd, METH_NOARGS, nullptr},
    {"instruction_sets", instruction_sets, METH_NOARGS, nullptr},
    {"has_threads", has_threads, METH_NOARGS, nullptr},
    {nullptr, nullptr, 0, nullptr}};

// The tasks' numbers, which Python reads from the module by these names.
const std::pair<const char*, int> TASKS[] = {
    {"ROTATION_RESIDUAL", Turns::residual}, {"ROTATION_REPAIR", Turns::repair},
    {"ROTATION_LOG", Turns::log},           {"ROTATION_NEAREST", Turns::nearest},
    {"BASIS_EUCLIDEAN", Basis::euclidean},  {"BASIS_CANONICAL", Basis::canonical},
    {"BASIS_HORIZONTAL", Basis::horizontal}, {"BASIS_MOVE", Basis::move},
    {"BASIS_RESIDUAL", Basis::residual}};

PyModuleDef module = {PyModuleDef_HEAD_INIT, "_native", nullptr, 0, methods,
                      nullptr, nullptr, nullptr, nullptr};

}  // namespace

PyMODINIT_FUNC PyInit__native() {
  openmp.member = (int (*)())dlsym(RTLD_DEFAULT, "omp_get_thread_num");
  openmp.members = (int (*)())dlsym(RTLD_DEFAULT, "omp_get_num_threads");
  if (openmp.member && openmp.members)
    openmp.parallel = (decltype(openmp.parallel))dlsym(RTLD_DEFAULT, "GOMP_parallel");
  PyObject* const made = PyModule_Create(&module);
#ifdef Py_GIL_DISABLED
  if (made) PyUnstable_Module_SetGIL(made, Py_MOD_GIL_NOT_USED);  // its calls share no state
#endif
  for (const auto& [name, task] : TASKS)
    if (made && PyModule_AddIntConstant(made, name, task) < 0) return Py_DECREF(made), nullptr;
  return made;
}
