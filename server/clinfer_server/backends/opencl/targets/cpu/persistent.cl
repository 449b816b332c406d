// Runs steps `first` to `last` of a network in one launch, with one work-item for each core.
//
// A step's tasks are dealt out in chunks. A worker takes its own share first, so that from layer to
// layer it keeps the same part of the tensors in its cache, and then takes what the others have left.
// It only ever waits for chunks that a running worker has taken, so no number of idle cores can hang it.

#define LINE 32  // counters lie this many words apart, so that each has a cache line
#define FINISHED (counters)
#define LEFT (counters + LINE)
#define QUEUE(worker) (counters + (2 + (worker)) * LINE)
#define PATIENCE 40  // pauses before a worker takes another's chunks

// OpenCL 1.2's atomics order no other access, so there are fences around them. On x86 they emit nothing.

#if defined(__x86_64__)
#define PAUSE() __builtin_ia32_pause()
#else
#define PAUSE()
#endif

// The next chunk of a share of `count`, or `count` if none is left. A queue holds its step and a position.
static uint take(volatile global uint* queue, uint step, uint count)
{
    for (uint seen = *queue;;) {
        const uint taken = seen >> 16 == step ? seen & 0xffff : seen >> 16 < step ? 0 : count;
        if (taken >= count)
            return count;
        const uint before = atomic_cmpxchg(queue, seen, step << 16 | (taken + 1));
        if (before == seen)
            return taken;
        seen = before;
    }
}

// A row of `table` is a step's kernel, tasks and chunks, and where its arguments start.
__attribute__((reqd_work_group_size(1, 1, 1)))
kernel void chain(global const uint* table, volatile global uint* counters, uint first, uint last, BUFFER_PARAMETERS)
{
    global char* buffers[] = {BUFFERS};
    const uint worker = get_group_id(0), workers = get_num_groups(0);
    uint due = 0;
    for (uint step = 0; step < last - first; ++step) {
        global const uint* row = table + 4 * (first + step);
        const uint tasks = row[1], chunks = row[2];
        due += chunks;
        for (uint turn = 0; turn < workers && *FINISHED < due; ++turn) {
            const uint owner = (worker + turn) % workers;
            const uint start = (owner * chunks + workers - 1) / workers;
            const uint count = ((owner + 1) * chunks + workers - 1) / workers - start;
            uint done = 0;
            for (uint chunk; (chunk = take(QUEUE(owner), step, count)) < count; ++done) {
                const uint stop = (ulong)(start + chunk + 1) * tasks / chunks;
                for (uint task = (ulong)(start + chunk) * tasks / chunks; task < stop; ++task)
                    run_task(row[0], task, table + row[3], buffers);
            }
            if (done) {
                __atomic_thread_fence(__ATOMIC_RELEASE);
                atomic_add(FINISHED, done);
            }
            for (uint wait = 0; turn == 0 && wait < PATIENCE && *FINISHED < due; ++wait)
                PAUSE();
        }
        while (*FINISHED < due)
            PAUSE();
        __atomic_thread_fence(__ATOMIC_ACQUIRE);
    }
    __atomic_thread_fence(__ATOMIC_RELEASE);
    if (atomic_inc(LEFT) == workers - 1) {
        __atomic_thread_fence(__ATOMIC_ACQUIRE);
        for (uint counter = 0; counter < 2 + workers; ++counter)
            counters[counter * LINE] = 0;
    }
}
