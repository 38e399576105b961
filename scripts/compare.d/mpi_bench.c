// MPI's collectives, timed as `verbcast bench` times verbcast's (crates/cli/src/bench/method.rs).
// Rank 0 prints a line of JSON for each size.
#define _GNU_SOURCE
#include <limits.h>
#include <math.h>
#include <mpi.h>
#include <sched.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

enum { BATCHES = 7, FEW_BATCHES = 5, SHORT_BATCH = 3, LONG_BATCH = 1000 };
enum { LINE_BYTES = 64, PAGE_BYTES = 4096 };

typedef enum { BROADCAST, REDUCE, ALLREDUCE, REDUCE_SCATTER, ALLGATHER, BARRIER, OPS } Op;
static const char *const NAMES[OPS] = {"broadcast",      "reduce",    "allreduce",
                                       "reduce-scatter", "allgather", "barrier"};

static Op op;
static bool touch, one_at_a_time;
static int rank, members;

// What this rank gives and gets. Where it does neither, the length is 0.
typedef struct {
    unsigned char *input, *output;
    size_t input_bytes, output_bytes;
    // Each rank's share of the vector, in elements.
    int *counts, *starts;
    int elements;
    bool even;
} Work;

static _Noreturn void fail(const char *reason) {
    fprintf(stderr, "mpi_bench: %s\n", reason);
    MPI_Abort(MPI_COMM_WORLD, 1);
    exit(1);
}

static void *allocate(size_t bytes) {
    void *memory = aligned_alloc(PAGE_BYTES, (bytes / PAGE_BYTES + 1) * PAGE_BYTES);
    if (!memory) fail("out of memory");
    return memory;
}

static bool sums(void) { return op == REDUCE || op == ALLREDUCE || op == REDUCE_SCATTER; }

static Work make_work(size_t bytes) {
    size_t unit = sums() ? sizeof(float) : 1;
    if (bytes % unit || bytes / unit > INT_MAX) fail("a size must be under 2^31 whole elements");
    Work work = {.counts = allocate(members * sizeof(int)),
                 .starts = allocate(members * sizeof(int)),
                 .elements = bytes / unit,
                 .even = bytes / unit % members == 0};
    for (int64_t member = 0; member < members; member++) {
        work.starts[member] = work.elements * member / members;
        work.counts[member] = work.elements * (member + 1) / members - work.starts[member];
    }
    size_t share = work.counts[rank] * unit, at_root = rank == 0 ? bytes : 0;
    size_t inputs[OPS] = {at_root, bytes, bytes, bytes, share, 0};
    size_t outputs[OPS] = {bytes - at_root, at_root, bytes, share, bytes, 0};
    work.input = allocate(work.input_bytes = inputs[op]);
    work.output = allocate(work.output_bytes = outputs[op]);
    return work;
}

static unsigned char pattern(size_t index, uint64_t batch) {
    return (index * 0x9e3779b97f4a7c15u >> 56) + batch;
}

// Rank r contributes this plus r. All sums are whole numbers that a float holds exactly.
static size_t base(size_t index, uint64_t batch) { return (index + batch) % 8191; }

static void prepare(const Work *work, uint64_t batch) {
    if (sums()) {
        for (size_t i = 0; i < work->input_bytes / sizeof(float); i++)
            ((float *)work->input)[i] = base(i, batch) + rank;
    } else {
        size_t start = op == ALLGATHER ? work->starts[rank] : 0;
        for (size_t i = 0; i < work->input_bytes; i++) work->input[i] = pattern(start + i, batch);
    }
    memset(work->output, 0xff, work->output_bytes);
}

static bool verify(const Work *work, uint64_t batch) {
    bool right = true;
    if (sums()) {
        size_t start = op == REDUCE_SCATTER ? work->starts[rank] : 0;
        for (size_t i = 0; i < work->output_bytes / sizeof(float); i++)
            right &= ((float *)work->output)[i] ==
                     (float)(members * base(start + i, batch) + members * (members - 1) / 2);
    } else {
        for (size_t i = 0; i < work->output_bytes; i++) right &= work->output[i] == pattern(i, batch);
    }
    return right;
}

static void call(const Work *work) {
    MPI_Comm all = MPI_COMM_WORLD;
    void *input = work->input, *output = work->output;
    int share = work->counts[rank];
    switch (op) {
    case BROADCAST: MPI_Bcast(rank == 0 ? input : output, work->elements, MPI_BYTE, 0, all); break;
    case REDUCE: MPI_Reduce(input, output, work->elements, MPI_FLOAT, MPI_SUM, 0, all); break;
    case ALLREDUCE: MPI_Allreduce(input, output, work->elements, MPI_FLOAT, MPI_SUM, all); break;
    case REDUCE_SCATTER:
        if (work->even) MPI_Reduce_scatter_block(input, output, share, MPI_FLOAT, MPI_SUM, all);
        else MPI_Reduce_scatter(input, output, work->counts, MPI_FLOAT, MPI_SUM, all);
        break;
    case ALLGATHER:
        if (work->even) MPI_Allgather(input, share, MPI_BYTE, output, share, MPI_BYTE, all);
        else MPI_Allgatherv(input, share, MPI_BYTE, output, work->counts, work->starts, MPI_BYTE, all);
        break;
    default: MPI_Barrier(all);
    }
}

// Keeps the compiler from dropping the loads and stores of --touch.
static volatile unsigned char zero, sink;

static void run(const Work *work, uint64_t count) {
    while (count--) {
        if (touch) {
            unsigned char nothing = zero, *input = work->input;
            for (size_t i = 0, end = work->input_bytes; i < end; i += LINE_BYTES) input[i] ^= nothing;
        }
        call(work);
        if (touch) {
            unsigned char all = 0;
            for (size_t i = 0; i < work->output_bytes; i += LINE_BYTES) all ^= work->output[i];
            sink = all;
        }
    }
}

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec * 1e-9;
}

typedef struct {
    uint64_t count;
    // The slowest rank's seconds for all of the batch, and the seconds of one operation.
    double wall, each;
} Batch;

static Batch batch(const Work *work, uint64_t count, bool *wrong) {
    static uint64_t number;
    // The ranks share a kernel, and so a clock: rank 0's starts compare with everybody's ends.
    static double starts[LONG_BATCH], ends[LONG_BATCH];
    prepare(work, ++number);
    MPI_Barrier(MPI_COMM_WORLD);
    double start = now();
    if (one_at_a_time) {
        for (uint64_t i = 0; i < count; i++) {
            starts[i] = now();
            run(work, 1);
            ends[i] = now();
            MPI_Barrier(MPI_COMM_WORLD);
        }
    } else {
        run(work, count);
        MPI_Barrier(MPI_COMM_WORLD);
    }
    double wall = now() - start;
    // Nobody checks data while another rank's time still runs, perhaps on the same core.
    MPI_Barrier(MPI_COMM_WORLD);
    double found[] = {wall, !verify(work, number)}, alone = 0;
    MPI_Allreduce(MPI_IN_PLACE, found, 2, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
    *wrong |= found[1] != 0;
    if (one_at_a_time) {
        MPI_Allreduce(MPI_IN_PLACE, ends, count, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
        for (uint64_t i = 0; i < count; i++) alone += ends[i] - starts[i];
    }
    return (Batch){count, found[0], (one_at_a_time ? alone : found[0]) / count};
}

static int ascending(const void *a, const void *b) {
    return (*(double *)a > *(double *)b) - (*(double *)a < *(double *)b);
}

static void measure(size_t bytes, double seconds) {
    Work work = make_work(bytes);
    bool wrong = false;
    // The first batch pays for connecting, registering and page faults. The next find a count.
    batch(&work, 1, &wrong);
    double most = one_at_a_time ? LONG_BATCH : INFINITY;
    Batch trial = batch(&work, 1, &wrong);
    double short_wall = seconds / (4 * (BATCHES + 1)), times[BATCHES];
    int batches, too_short;
    do {
        while (trial.wall < short_wall && trial.count < most)
            trial = batch(&work, fmin(most, 4 * trial.count), &wrong);
        double fit = seconds * trial.count / trial.wall;
        batches = fit / (BATCHES + 1) >= SHORT_BATCH ? BATCHES : FEW_BATCHES;
        double least = one_at_a_time ? 1 : fmax(1, fmin(fit, SHORT_BATCH));
        uint64_t count = fmin(most, fmax(least, fit / (batches + 1)));
        too_short = 0;
        for (int timed = 0; timed < batches; timed++) {
            if (timed || trial.count != count) trial = batch(&work, count, &wrong);
            times[timed] = trial.each;
            too_short += trial.wall < short_wall && count < most;
        }
        // After a trial that stalled, the batches are so short that their barriers would be timed.
    } while (too_short > batches / 2);
    qsort(times, batches, sizeof *times, ascending);
    if (rank == 0) {
        printf("{\"bytes\": %zu, \"time_us\": %.6f, \"verified\": %s}\n", bytes,
               times[batches / 2] * 1e6, wrong ? "false" : "true");
        fflush(stdout);
    }
    free(work.input), free(work.output), free(work.counts), free(work.starts);
}

// Takes a core of its own, if there is one for every rank.
static void pin(void) {
    cpu_set_t allowed, own;
    if (sched_getaffinity(0, sizeof allowed, &allowed)) fail("cannot read the allowed cores");
    if (members > CPU_COUNT(&allowed)) return;
    CPU_ZERO(&own);
    for (int core = 0, seen = 0; core < CPU_SETSIZE; core++)
        if (CPU_ISSET(core, &allowed) && seen++ == rank) CPU_SET(core, &own);
    if (sched_setaffinity(0, sizeof own, &own)) fail("cannot pin");
}

int main(int argc, char **argv) {
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &members);
    const char *usage = "usage: mpi_bench OP MEMBERS SECONDS BYTES,... [--touch] [--one-at-a-time]";
    if (argc < 5) fail(usage);
    while (op < OPS && strcmp(argv[1], NAMES[op])) op++;
    if (op == OPS) fail(usage);
    // Under another MPI's launcher each process would be alone, and very fast.
    if (atoi(argv[2]) != members) fail("the launcher did not join the processes into one job");
    for (int i = 5; i < argc; i++) {
        if (!strcmp(argv[i], "--touch")) touch = true;
        else if (!strcmp(argv[i], "--one-at-a-time")) one_at_a_time = true;
        else fail(usage);
    }
    pin();
    for (char *size; (size = strsep(&argv[4], ","));) measure(strtoull(size, NULL, 10), atof(argv[3]));
    return MPI_Finalize();
}
