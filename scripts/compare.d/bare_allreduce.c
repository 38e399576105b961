// The least that an f32 allreduce between two processes can do on shared memory: no checks, no
// queues, no failures. It is timed as `verbcast bench` is, and prints "bytes microseconds".
//
// With -DCLAIM_AHEAD it also takes the next slot's cache line early, as verbcast's rings do.
#define _GNU_SOURCE
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>
#ifdef __x86_64__
#include <immintrin.h>
#endif

enum { BATCHES = 7, SLOTS = 64, STREAMING_BYTES = 16 << 20 };

#ifdef CLAIM_AHEAD
// Far enough apart that the reader's hardware prefetch does not take the line back.
#define GAP_BYTES 8700
#else
#define GAP_BYTES 64
#endif

// Two floats and the number of their round share a cache line.
typedef struct {
    _Alignas(64) _Atomic uint64_t round;
    float values[2];
    char gap[GAP_BYTES];
} Slot;

static Slot (*slots)[SLOTS];
static float *inputs[2], *outputs[2];
static int rank;
static uint64_t round_number;

static void *share(size_t bytes) {
    void *memory = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS | MAP_POPULATE, -1, 0);
    if (memory == MAP_FAILED) {
        perror("mmap");
        exit(1);
    }
    return memory;
}

// Gives two floats to the other process and returns its, which is also a barrier.
static inline const float *swap(const float *values) {
    uint64_t round = ++round_number;
    Slot *mine = &slots[rank][round % SLOTS], *theirs = &slots[!rank][round % SLOTS];
    memcpy(mine->values, values, sizeof mine->values);
    atomic_store_explicit(&mine->round, round, memory_order_release);
#ifdef CLAIM_AHEAD
    atomic_thread_fence(memory_order_seq_cst);
    __builtin_prefetch(&slots[rank][(round + 1) % SLOTS], 1);
#endif
    while (atomic_load_explicit(&theirs->round, memory_order_acquire) != round) {
#if defined(CLAIM_AHEAD) && defined(__x86_64__)
        _mm_pause();
#endif
    }
    return theirs->values;
}

static float largest(float value) {
    float theirs = swap((float[2]){value})[0];
    return theirs > value ? theirs : value;
}

// Each process folds half: it loads both inputs and stores both outputs in one pass.
static void fold_half(size_t bytes) {
    size_t half = bytes / sizeof(float) / 2, first = rank * half;
    const float *restrict a = inputs[0] + first, *restrict b = inputs[1] + first;
    float *restrict x = outputs[0] + first, *restrict y = outputs[1] + first;
#ifdef __AVX__
    if (bytes >= STREAMING_BYTES) {
        for (size_t at = 0; at < half; at += 16) {
            __m256 low = _mm256_add_ps(_mm256_load_ps(a + at), _mm256_load_ps(b + at));
            __m256 high = _mm256_add_ps(_mm256_load_ps(a + at + 8), _mm256_load_ps(b + at + 8));
            _mm256_stream_ps(x + at, low);
            _mm256_stream_ps(x + at + 8, high);
            _mm256_stream_ps(y + at, low);
            _mm256_stream_ps(y + at + 8, high);
        }
        _mm_sfence();
        return;
    }
#endif
    for (size_t at = 0; at < half; at++) x[at] = y[at] = a[at] + b[at];
}

static inline void allreduce(size_t bytes) {
    const float *theirs = swap(inputs[rank]);
    if (bytes == 8) {
        outputs[rank][0] = inputs[rank][0] + theirs[0];
        outputs[rank][1] = inputs[rank][1] + theirs[1];
    } else {
        fold_half(bytes);
        swap(inputs[rank]);
    }
}

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec * 1e-9;
}

// The slower process's seconds for `count` operations, on data that changes with each batch.
static double batch(size_t bytes, long count) {
    static size_t number;
    number++;
    for (size_t at = 0; at < bytes / sizeof(float); at++) inputs[rank][at] = (at + number) % 8191 + rank;
    largest(0);
    double start = now();
    for (long done = 0; done < count; done++) allreduce(bytes);
    largest(0);
    double seconds = now() - start;
    int wrong = 0;
    for (size_t at = 0; at < bytes / sizeof(float); at++) wrong |= outputs[rank][at] != 2 * ((at + number) % 8191) + 1;
    if (largest(wrong) != 0) {
        fprintf(stderr, "wrong sum\n");
        exit(1);
    }
    return largest(seconds);
}

static int ascending(const void *a, const void *b) {
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

static void pin(const cpu_set_t *allowed) {
    int core = -1;
    for (int seen = 0; seen <= rank;) seen += CPU_ISSET(++core, allowed) != 0;
    cpu_set_t own;
    CPU_ZERO(&own);
    CPU_SET(core, &own);
    sched_setaffinity(0, sizeof own, &own);
}

int main(int argc, char **argv) {
    size_t bytes = argc == 3 ? strtoull(argv[1], NULL, 10) : 0;
    cpu_set_t allowed;
    if ((bytes != 8 && (bytes == 0 || bytes % 128 != 0)) || sched_getaffinity(0, sizeof allowed, &allowed) != 0 ||
        CPU_COUNT(&allowed) < 2) {
        fprintf(stderr, "usage: bare_allreduce BYTES SECONDS, on 2 cores or more; BYTES is 8 or a multiple of 128\n");
        return 2;
    }
    slots = share(2 * sizeof *slots);
    for (int member = 0; member < 2; member++) {
        inputs[member] = share(bytes);
        outputs[member] = share(bytes);
    }
    pid_t child = fork();
    if (child < 0) {
        perror("fork");
        return 1;
    }
    rank = child == 0;
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    pin(&allowed);

    double target = atof(argv[2]) / (BATCHES + 1), seconds, times[BATCHES];
    long count = 1;
    batch(bytes, 1);
    // After a trial that stalled, the batches are too short.
    do {
        while ((seconds = batch(bytes, count)) < target / 4) count *= 4;
        count = count * target / seconds + 1;
        for (int index = 0; index < BATCHES; index++) times[index] = batch(bytes, count) / count;
        qsort(times, BATCHES, sizeof *times, ascending);
    } while (times[BATCHES / 2] * count < target / 4);
    if (rank == 0) {
        printf("%zu %.4f\n", bytes, times[BATCHES / 2] * 1e6);
        waitpid(child, NULL, 0);
    }
    return 0;
}
