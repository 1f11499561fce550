// A pool of threads that runs jobs in order. A job is a table of steps, and a step is a kernel over a grid of groups.
//
// A large step is cut into pieces. Each thread has a run of them, so that it reads one stream of memory, and takes
// others from the far end of their runs when it is through. No thread leads: whichever finishes a step's last piece
// starts the next step. So a thread that has lost its core holds the others up only while it has a piece in hand.
//
// This is built with no headers, so it declares what it needs of the C library.

typedef struct { long opaque[16]; } Mutex, Condition;
struct timespec { long seconds, nanoseconds; };
int pthread_mutex_init(Mutex *, void *), pthread_mutex_lock(Mutex *), pthread_mutex_unlock(Mutex *);
int pthread_cond_init(Condition *, void *), pthread_cond_wait(Condition *, Mutex *);
int pthread_cond_broadcast(Condition *), clock_gettime(int, struct timespec *), sched_yield(void);
long write(int, const void *, unsigned long);
void *memmove(void *, const void *, unsigned long);

#define LINE __attribute__((aligned(128)))
#ifdef __x86_64__
#define RELAX() __builtin_ia32_pause()
#else
#define RELAX() __builtin_arm_isb(15)
#endif

// Work is counted in vector operations.
enum {
  WORK_FOR_CALLER = 1 << 17,  // a job of less is over before a thread could be woken for it
  WORK_PER_THREAD = 1 << 10,  // less than this does not pay for a barrier
  PIECES_PER_THREAD = 16,
  SPIN_NANOSECONDS = 40000,
  COPY_PIECE = 256 << 10,  // bytes
};

// A kernel's argument number i is values[places[i]].
typedef void Kernel(const long *values, const long *places, long x, long y, long z);

typedef struct {
  Kernel *kernel;
  long work;  // of one group, at most
  const long *places;
  long grid;  // the place of the first of its three sizes
} Step;

// The caller owns a job, and keeps it until it has ended.
typedef struct Job {
  struct Job *next;
  const Step *steps;
  long count;
  long *times;      // a start and an end for each step, or null
  long descriptor;  // gets a byte at the end, unless it is negative
  long values[];
} Job;

typedef struct {
  _Atomic unsigned long run LINE;  // the first piece that is left, and in the high half, one past the last
} Share;

typedef struct {
  Mutex lock;  // guards the queue, and sleep
  Condition has_work, has_ended;
  Job *first, *last;
  long threads, clock;
  _Atomic long ended, sleepers, is_waiting_to_start;

  // The step in hand. It is valid for a thread that has taken a piece, until that thread has reported the piece.
  _Atomic long epoch LINE;  // grows when there is something new to do
  _Atomic long sharers;
  Job *job;
  long position, groups, pieces;

  _Atomic long unfinished LINE;  // pieces
  Share shares[];
} Pool;

static long now(const Pool *pool) {
  struct timespec time;
  clock_gettime(pool->clock, &time);
  return time.seconds * 1000000000 + time.nanoseconds;
}

static long least(long a, long b) { return a < b ? a : b; }

static long groups_of(const Job *job, const Step *step) {
  const long *grid = job->values + step->grid;
  return grid[0] * grid[1] * grid[2];
}

static double work_of(const Job *job, const Step *step) { return (double)step->work * groups_of(job, step); }

static void run_groups(const Job *job, const Step *step, long from, long to) {
  const long *grid = job->values + step->grid;
  long x = from, y = 0, z = 0;
  if (x >= grid[0]) y = x / grid[0], x %= grid[0], z = y / grid[1], y %= grid[1];
  for (; from < to; from++) {
    step->kernel(job->values, step->places, x, y, z);
    if (++x < grid[0]) continue;
    x = 0;
    if (++y == grid[1]) y = 0, z++;
  }
}

static void stamp(const Pool *pool, const Job *job, long position, int is_end) {
  if (job->times) job->times[2 * position + is_end] = now(pool);
}

static void run_alone(const Pool *pool, const Job *job, long position) {
  long groups = groups_of(job, job->steps + position);
  if (!groups) return;
  stamp(pool, job, position, 0);
  run_groups(job, job->steps + position, 0, groups);
  stamp(pool, job, position, 1);
}

static void announce(Pool *pool) {
  pool->epoch++;
  if (!pool->sleepers) return;
  pthread_mutex_lock(&pool->lock);
  pthread_mutex_unlock(&pool->lock);
  pthread_cond_broadcast(&pool->has_work);
}

static void share_out(Pool *pool, Job *job, long position, long sharers) {
  long groups = groups_of(job, job->steps + position), pieces = least(groups, sharers * PIECES_PER_THREAD);
  stamp(pool, job, position, 0);
  pool->job = job, pool->position = position, pool->groups = groups, pool->pieces = pieces;
  __c11_atomic_store(&pool->sharers, sharers, __ATOMIC_RELAXED);
  __c11_atomic_store(&pool->unfinished, pieces, __ATOMIC_RELAXED);
  for (long n = 0; n < sharers; n++) {
    unsigned long run = n * pieces / sharers | (n + 1) * pieces / sharers << 32;
    __c11_atomic_store(&pool->shares[n].run, run, __ATOMIC_RELEASE);
  }
  announce(pool);
}

// Takes the first job off the queue, and returns the next.
static Job *end_job(Pool *pool) {
  pthread_mutex_lock(&pool->lock);
  long descriptor = pool->first->descriptor;
  Job *next = pool->first = pool->first->next;
  pool->ended++;
  pthread_mutex_unlock(&pool->lock);
  pthread_cond_broadcast(&pool->has_ended);
  if (descriptor >= 0) write(descriptor, "!", 1);
  return next;
}

// Runs small steps from this one on, up to one that is worth sharing or the end of the queue.
static void advance(Pool *pool, Job *job, long position) {
  for (; job; job = end_job(pool), position = 0) {
    for (; position < job->count; position++) {
      const Step *step = job->steps + position;
      double worth = work_of(job, step) / WORK_PER_THREAD;
      long sharers = least(groups_of(job, step), worth < pool->threads ? worth : pool->threads);
      if (sharers > 1) return share_out(pool, job, position, sharers);
      run_alone(pool, job, position);
    }
  }
}

// A piece from the front or the back of a share, or -1.
static long take(Share *share, int is_own) {
  unsigned long run = __c11_atomic_load(&share->run, __ATOMIC_RELAXED);
  while ((unsigned)run < run >> 32) {
    unsigned long rest = is_own ? run + 1 : run - (1ul << 32);
    if (__c11_atomic_compare_exchange_weak(&share->run, &run, rest, __ATOMIC_ACQUIRE, __ATOMIC_RELAXED))
      return is_own ? (unsigned)run : rest >> 32;
  }
  return -1;
}

static void help(Pool *pool, long thread) {
  long done = 0, sharers = __c11_atomic_load(&pool->sharers, __ATOMIC_RELAXED);
  for (long n = 0, other = thread; n < sharers; n++, other++) {
    if (other >= sharers) other %= sharers;
    for (long piece; (piece = take(&pool->shares[other], other == thread)) >= 0; done++) {
      long size = pool->groups / pool->pieces, longer = pool->groups % pool->pieces;
      long from = piece * size + least(piece, longer);
      run_groups(pool->job, pool->job->steps + pool->position, from, from + size + (piece < longer));
    }
  }
  if (done && (pool->unfinished -= done) == 0) {
    stamp(pool, pool->job, pool->position, 1);
    advance(pool, pool->job, pool->position + 1);
  }
}

// Spins for about as long as a wake-up would take, and then sleeps. Other processes may need the core.
static void await_news(Pool *pool, long epoch) {
  for (long deadline = 0;; sched_yield()) {
    for (int turn = 0; turn < 64; turn++, RELAX())
      if (pool->epoch != epoch) return;
    long time = now(pool);
    if (!deadline) deadline = time + SPIN_NANOSECONDS;
    if (time > deadline) break;
  }
  pthread_mutex_lock(&pool->lock);
  pool->sleepers++;
  while (pool->epoch == epoch) pthread_cond_wait(&pool->has_work, &pool->lock);
  pool->sleepers--;
  pthread_mutex_unlock(&pool->lock);
}

long pool_size(long threads) { return sizeof(Pool) + threads * sizeof(Share); }

// On memory that is zero.
void pool_open(Pool *pool, long threads, long clock) {
  pool->threads = threads, pool->clock = clock;
  pthread_mutex_init(&pool->lock, 0);
  pthread_cond_init(&pool->has_work, 0);
  pthread_cond_init(&pool->has_ended, 0);
}

// The life of one thread.
void pool_work(Pool *pool, long thread) {
  for (;;) {
    long epoch = pool->epoch;
    if (pool->is_waiting_to_start && __c11_atomic_exchange(&pool->is_waiting_to_start, 0, __ATOMIC_SEQ_CST))
      advance(pool, pool->first, 0);
    else
      help(pool, thread);
    await_news(pool, epoch);
  }
}

// Returns whether the job has ended already: a small one runs here, if the pool is idle. Only one thread submits.
long pool_submit(Pool *pool, Job *job) {
  double work = 0;
  for (long at = 0; at < job->count && work <= WORK_FOR_CALLER; at++) work += work_of(job, job->steps + at);
  pthread_mutex_lock(&pool->lock);
  int is_idle = !pool->first, is_small = is_idle && work <= WORK_FOR_CALLER;
  if (!is_small) pool->last = *(is_idle ? &pool->first : &pool->last->next) = job;
  pthread_mutex_unlock(&pool->lock);
  if (is_small) {
    for (long at = 0; at < job->count; at++) run_alone(pool, job, at);
    pool->ended++;
  } else if (is_idle) {
    pool->is_waiting_to_start = 1;
    announce(pool);
  }
  return is_small;
}

long pool_ended(Pool *pool) { return pool->ended; }

// Until so many jobs have ended.
void pool_wait(Pool *pool, long count) {
  pthread_mutex_lock(&pool->lock);
  while (pool->ended < count) pthread_cond_wait(&pool->has_ended, &pool->lock);
  pthread_mutex_unlock(&pool->lock);
}

// Has a byte written at the end of this job, which was the `number`th.
void pool_signal(Pool *pool, Job *job, long number, long descriptor) {
  pthread_mutex_lock(&pool->lock);
  int has_ended = pool->ended >= number;
  if (!has_ended) job->descriptor = descriptor;
  pthread_mutex_unlock(&pool->lock);
  if (has_ended) write(descriptor, "!", 1);
}

// A kernel of a target, a source and a size, with a group for each COPY_PIECE.
void copy_piece(const long *values, const long *places, long x, long y, long z) {
  long start = x * COPY_PIECE, size = least(values[places[2]] - start, COPY_PIECE);
  memmove((char *)values[places[0]] + start, (char *)values[places[1]] + start, size);
}
