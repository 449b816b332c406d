// A persistent kernel with work stealing. It runs steps `first` to `last`, with one work-item for each core.
//
// A step's tasks are divided into chunks. A thread takes its own share first, so that from layer to
// layer it keeps the same part of the tensors in its cache, and then steals what the others have left.
// It only ever waits for chunks that a running thread has taken, so no number of idle cores can hang it.

#define LINE 32  // counters lie this many words apart, so that each has a cache line
#define FINISHED (counters)
#define EXITED (counters + LINE)
#define QUEUE(thread) (counters + (2 + (thread)) * LINE)
#define STEAL_DELAY 40  // pauses before a thread steals another's chunks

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
kernel void persistent(global const uint* table, volatile global uint* counters, uint first, uint last, BUFFER_PARAMETERS)
{
    global char* buffers[] = {BUFFERS};
    const uint thread = get_group_id(0), threads = get_num_groups(0);
    uint due = 0;
    for (uint step = 0; step < last - first; ++step) {
        global const uint* row = table + 4 * (first + step);
        const uint tasks = row[1], chunks = row[2];
        due += chunks;
        for (uint visit = 0; visit < threads && *FINISHED < due; ++visit) {
            const uint owner = (thread + visit) % threads;
            const uint start = (owner * chunks + threads - 1) / threads;
            const uint count = ((owner + 1) * chunks + threads - 1) / threads - start;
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
            for (uint wait = 0; visit == 0 && wait < STEAL_DELAY && *FINISHED < due; ++wait)
                PAUSE();
        }
        while (*FINISHED < due)
            PAUSE();
        __atomic_thread_fence(__ATOMIC_ACQUIRE);
    }
    __atomic_thread_fence(__ATOMIC_RELEASE);
    if (atomic_inc(EXITED) == threads - 1) {
        __atomic_thread_fence(__ATOMIC_ACQUIRE);
        for (uint counter = 0; counter < 2 + threads; ++counter)
            counters[counter * LINE] = 0;
    }
}
