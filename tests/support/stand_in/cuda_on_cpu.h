// CUDA C on a CPU. Blocks run one after another, last first, and so do their threads, each up to its next barrier.

typedef unsigned long size_t;
struct dim3 { unsigned x, y, z; };
static dim3 threadIdx, blockIdx, blockDim, gridDim;
#define __global__
#define __device__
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
int getcontext(Fibre *), swapcontext(Fibre *, Fibre *), __sigsetjmp(long *, int) __attribute__((returns_twice));
int sigaction(int, const Action *, Action *);
void makecontext(Fibre *, void (*)(), int, ...), siglongjmp(long *, int);
}

enum { MOST_THREADS = 1024, STACK = 256 << 10, DIVERGED = -1 };
enum State { RUNNING, WAITING, ENDED };
static Fibre scheduler, fibres[MOST_THREADS];
static char stacks[MOST_THREADS][STACK];
static State states[MOST_THREADS];
static int current;
static long on_fault[128];
static void (*body)();
static void **arguments;

static void become(int thread) {
  current = thread;
  threadIdx = {thread % blockDim.x, thread / blockDim.x % blockDim.y, thread / blockDim.x / blockDim.y};
}

// Returns whether all threads reached the same barriers.
static bool run_block(int threads, bool has_barriers) {
  for (int thread = threads; thread--;) {
    if (!has_barriers) { become(thread), body(); continue; }
    Fibre *fibre = fibres + thread;
    getcontext(fibre);
    fibre->link = &scheduler, fibre->stack = stacks[thread], fibre->size = STACK;
    makecontext(fibre, [] { body(), states[current] = ENDED; }, 0);
  }
  while (has_barriers) {
    int ended = 0;
    for (int thread = threads; thread--; ended += states[current] == ENDED)
      become(thread), swapcontext(&scheduler, fibres + thread);
    if (ended) return ended == threads;
  }
  return true;
}

// Returns 0, DIVERGED, or the signal of a fault.
static int run(void (*kernel)(), void **given, const dim3 *sizes, bool has_barriers) {
  const int signals[] = {4, 5, 7, 11};
  Action ours = {[](int signal) { siglongjmp(on_fault, signal); }}, theirs[4];
  for (int n = 0; n < 4; n++) sigaction(signals[n], &ours, theirs + n);
  body = kernel, arguments = given, gridDim = sizes[0], blockDim = sizes[1];
  int outcome = __sigsetjmp(on_fault, 1);
  for (size_t block = (size_t)gridDim.x * gridDim.y * gridDim.z; !outcome && block--;) {
    blockIdx = {unsigned(block % gridDim.x), unsigned(block / gridDim.x % gridDim.y), unsigned(block / gridDim.x / gridDim.y)};
    if (!run_block(blockDim.x * blockDim.y * blockDim.z, has_barriers)) outcome = DIVERGED;
  }
  for (int n = 0; n < 4; n++) sigaction(signals[n], theirs + n, 0);
  return outcome;
}

template <class T, T... N> struct Numbers {};
template <class... A, int... N> void apply(void (*kernel)(A...), Numbers<int, N...>) { kernel(*(A *)arguments[N]...); }
template <class... A> void apply(void (*kernel)(A...)) { apply(kernel, __make_integer_seq<Numbers, int, sizeof...(A)>()); }
template <class... A> void measure(void (*)(A...), long *sizes) { ((*sizes++ = sizeof(A)), ...), *sizes = 0; }

}  // namespace stand_in

static void __syncthreads() {
  stand_in::states[stand_in::current] = stand_in::WAITING;
  stand_in::swapcontext(stand_in::fibres + stand_in::current, &stand_in::scheduler);
}

#define EXPORT(name, has_barriers) \
  extern "C" void measure_##name(long *sizes) { stand_in::measure(name, sizes); } \
  extern "C" int run_##name(void **arguments, const dim3 *sizes) { \
    return stand_in::run([] { stand_in::apply(name); }, arguments, sizes, has_barriers); \
  }
