// A persistent kernel. It runs steps `first` to `last`, with one work-group on each compute unit.
//
// A step's groups are divided into chunks, which are numbered across the steps. An atomic counter hands them out
// in order, so a work-group only waits for others that are running, and cannot hang if some are not resident.

#define FINISHED (counters)
#define NEXT_CHUNK (counters + 32)
#define EXITED (counters + 64)
#define CHUNKS(row) min((row).y, (uint)get_num_groups(0))

// A row of `table` is a step's kernel, its groups, where its arguments start, and the bytes of the next step's
// weights, which its chunks prefetch; those weights are the first argument. An argument is a buffer and an
// offset, or NO_BUFFER and a size. It is read here, once, since a load from global memory at each step is slow.
__attribute__((reqd_work_group_size(ITEMS, 1, 1)))
kernel void persistent(global const uint* table, global uint* counters, uint first, uint last, BUFFER_PARAMETERS)
{
    DECLARE_SHARED
    local ulong buffers[BUFFER_COUNT], arguments[ARGUMENTS];
    local uint4 rows[STEPS];
    local uint taken;
    const uint item = get_local_id(0), steps = last - first;
    const uint first_argument = table[4 * first + 2], argument_count = table[4 * last + 2] - first_argument;
    if (item == 0) {
        STORE_BUFFERS
        taken = atomic_inc(NEXT_CHUNK);
    }
    for (uint step = item; step < steps; step += ITEMS)
        rows[step] = vload4(first + step, table) - (uint4)(0, 0, first_argument, 0);
    barrier(CLK_LOCAL_MEM_FENCE);
    for (uint argument = item; argument < argument_count; argument += ITEMS) {
        const uint2 place = vload2(first_argument + argument, table);
        arguments[argument] = place.x == NO_BUFFER ? place.y : buffers[place.x] + (ulong)place.y * UNIT;
    }
    barrier(CLK_LOCAL_MEM_FENCE);

    for (uint step = 0, due = 0;;) {
        for (; step < steps && taken >= due + CHUNKS(rows[step]); ++step)
            due += CHUNKS(rows[step]);
        if (step == steps)
            break;
        const uint4 row = rows[step];
        const uint chunk = taken - due;
        if (item == 64) {
            const uint share = row.w / CHUNKS(row) / UNIT * UNIT;
            if (share)
                __asm__ volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" :: "l"(arguments[row.z] + chunk * share), "r"(share));
        }
        for (uint finished = 0; item == 0 && finished < due;)
            __asm__ volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(finished) : "l"(FINISHED) : "memory");
        barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE);
        run_chunk(row, chunk, CHUNKS(row), item, arguments + row.z + 1, shared);
        barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE);
        if (item == 32)
            __asm__ volatile("red.release.gpu.global.add.u32 [%0], 1;" :: "l"(FINISHED) : "memory");
        if (item == 0)
            taken = atomic_inc(NEXT_CHUNK);
        barrier(CLK_LOCAL_MEM_FENCE);
    }
    if (item == 32) {
        __asm__ volatile("fence.acq_rel.gpu;" ::: "memory");
        if (atomic_inc(EXITED) == get_num_groups(0) - 1)
            *FINISHED = *NEXT_CHUNK = *EXITED = 0;
    }
}
