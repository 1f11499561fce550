// CUDA C on a CPU. Blocks run one after another, last first, and so do their threads, each up to its next barrier.
// The threads of a warp also take turns at each shuffle.

typedef unsigned long size_t;
struct dim3 { unsigned x, y, z; };
static dim3 threadIdx, blockIdx, blockDim, gridDim;
#define __global__
#define __device__
#define __launch_bounds__(threads)
#define __shared__ static
#define memcpy __builtin_memcpy

#define FUNCTION(name) \
  static float name(float x) { return __builtin_##name##f(x); } static double name(double x) { return __builtin_##name(x); }
#define FUNCTION_OF_TWO(name) \
  static float name(float x, float y) { return __builtin_##name##f(x, y); } \
  static double name(double x, double y) { return __builtin_##name(x, y); }
#define EXTREMES(type) static type max(type a, type b) { return a > b ? a : b; } static type min(type a, type b) { return a < b ? a : b; }
FUNCTION(exp) FUNCTION(exp2) FUNCTION(expm1) FUNCTION(log) FUNCTION(log2) FUNCTION(log10) FUNCTION(log1p) FUNCTION(sqrt)
FUNCTION(sin) FUNCTION(cos) FUNCTION(tan) FUNCTION(asin) FUNCTION(acos) FUNCTION(atan) FUNCTION(erf) FUNCTION(fabs)
FUNCTION(sinh) FUNCTION(cosh) FUNCTION(tanh) FUNCTION(asinh) FUNCTION(acosh) FUNCTION(atanh)
FUNCTION(floor) FUNCTION(ceil) FUNCTION(trunc) FUNCTION(rint)
FUNCTION_OF_TWO(pow) FUNCTION_OF_TWO(atan2) FUNCTION_OF_TWO(fmod) FUNCTION_OF_TWO(copysign)
EXTREMES(int) EXTREMES(unsigned) EXTREMES(long) EXTREMES(unsigned long)

namespace stand_in {

struct Fibre { long opaque[1]; void *link, *stack; int flags; size_t size; long rest[1024]; };  // a ucontext_t
struct Action { void (*handler)(int); long mask[16]; int flags; void *restorer; };
extern "C" {
int getcontext(Fibre *), setcontext(Fibre *), __sigsetjmp(long *, int) __attribute__((returns_twice));
int sigaction(int, const Action *, Action *);
void makecontext(Fibre *, void (*)(), int, ...), siglongjmp(long *, int);
}

enum { MOST_THREADS = 1024, WARP = 32, STACK = 256 << 10, DIVERGED = -1 };
enum State { UNBORN, ENDED, AT_BARRIER, AT_SHUFFLE };
static Fibre newborn;
static char stacks[MOST_THREADS][STACK];
static State states[MOST_THREADS];
static int current, block_size;
static long on_fault[32], scheduler[32], places[MOST_THREADS][32];
static long offered[2][MOST_THREADS], shuffles;  // by turns, so that none is overwritten before it is taken
static void (*body)();
static void **arguments;

static void become(int thread) {
  current = thread;
  threadIdx = {thread % blockDim.x, thread / blockDim.x % blockDim.y, thread / blockDim.x / blockDim.y};
}

// These jumps leave the signal mask alone, and so need no system call.
static void pause(State state) {
  states[current] = state;
  if (!__sigsetjmp(places[current], 0)) siglongjmp(scheduler, 1);
}

static void resume(int thread) {
  become(thread);
  if (__sigsetjmp(scheduler, 0)) return;
  if (states[thread] != UNBORN) siglongjmp(places[thread], 1);
  getcontext(&newborn);
  newborn.stack = stacks[thread], newborn.size = STACK;
  makecontext(&newborn, [] { while (true) body(), pause(ENDED); }, 0);
  setcontext(&newborn);
}

static bool agree(int first, int end) {
  for (int thread = first; thread < end; thread++)
    if (states[thread] != states[first]) return false;
  return true;
}

// Returns whether all threads reached the same barriers, and all of a warp the same shuffles.
static bool run_block(bool waits) {
  for (int thread = block_size; !waits && thread--;) become(thread), body();
  while (waits) {
    for (int first = (block_size - 1) / WARP * WARP; first >= 0; first -= WARP) do {
      int end = min(first + WARP, block_size);
      for (int thread = end; thread-- > first;) resume(thread);
      shuffles++;
      if (!agree(first, end)) return false;
    } while (states[first] == AT_SHUFFLE);
    if (!agree(0, block_size)) return false;
    waits = states[0] != ENDED;
  }
  return true;
}

// Returns 0, DIVERGED, or the signal of a fault.
static int run(void (*kernel)(), void **given, const dim3 *sizes, bool waits) {
  const int signals[] = {4, 5, 7, 11};
  Action ours = {[](int signal) { siglongjmp(on_fault, signal); }}, theirs[4];
  for (int n = 0; n < 4; n++) sigaction(signals[n], &ours, theirs + n);
  body = kernel, arguments = given, gridDim = sizes[0], blockDim = sizes[1];
  block_size = blockDim.x * blockDim.y * blockDim.z;
  for (State &state : states) state = UNBORN;
  int outcome = __sigsetjmp(on_fault, 1);
  for (size_t block = (size_t)gridDim.x * gridDim.y * gridDim.z; !outcome && block--;) {
    blockIdx = {unsigned(block % gridDim.x), unsigned(block / gridDim.x % gridDim.y), unsigned(block / gridDim.x / gridDim.y)};
    if (!run_block(waits)) outcome = DIVERGED;
  }
  for (int n = 0; n < 4; n++) sigaction(signals[n], theirs + n, 0);
  return outcome;
}

template <class T, T... N> struct Numbers {};
template <class... A, int... N> void apply(void (*kernel)(A...), Numbers<int, N...>) { kernel(*(A *)arguments[N]...); }
template <class... A> void apply(void (*kernel)(A...)) { apply(kernel, __make_integer_seq<Numbers, int, sizeof...(A)>()); }
template <class... A> void measure(void (*)(A...), long *sizes) { ((*sizes++ = sizeof(A)), ...), *sizes = 0; }

}  // namespace stand_in

static void __syncthreads() { stand_in::pause(stand_in::AT_BARRIER); }

// Only with all lanes named. What a lane that is not there would give is undefined.
template <class T> T __shfl_xor_sync(unsigned lanes, T value, int mask) {
  using namespace stand_in;
  long *values = offered[shuffles % 2];
  if (~lanes || mask >= WARP || (current ^ mask) >= block_size) siglongjmp(on_fault, DIVERGED);
  memcpy(values + current, &value, sizeof value);
  pause(AT_SHUFFLE);
  memcpy(&value, values + (current ^ mask), sizeof value);
  return value;
}

static int __dp4a(int a, int b, int total) {
  for (int shift = 0; shift < 32; shift += 8) total += (signed char)(a >> shift) * (signed char)(b >> shift);
  return total;
}

static unsigned __byte_perm(unsigned low, unsigned high, unsigned picks) {
  unsigned long bytes = (unsigned long)high << 32 | low;
  unsigned result = 0;
  for (int n = 0; n < 4; n++) result |= (bytes >> 8 * (picks >> 4 * n & 7) & 255) << 8 * n;
  return result;
}

#define EXPORT(name, waits) \
  extern "C" void measure_##name(long *sizes) { stand_in::measure(name, sizes); } \
  extern "C" int run_##name(void **arguments, const dim3 *sizes) { \
    return stand_in::run([] { stand_in::apply(name); }, arguments, sizes, waits); \
  }
