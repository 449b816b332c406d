// Runs steps `first` to `last` of a network in one launch, with one work-group on each compute unit.
//
// A step's groups are dealt out in chunks, and a ticket is the right to run one chunk. Tickets are taken in
// order, so a work-group only ever waits for others that are running: whatever else holds the GPU, it cannot hang.

#define FINISHED (counters)
#define TICKETS (counters + 32)
#define LEFT (counters + 64)
#define CHUNKS(row) min((row).y, (uint)get_num_groups(0))

// A row of `table` is a step's kernel, its groups, where its arguments start, and how many bytes of the next
// step's weights each chunk fetches ahead; those weights are the first argument. An argument is a buffer and
// an offset. It becomes an address here, since global memory is too far away to ask at each step.
__attribute__((reqd_work_group_size(ITEMS, 1, 1)))
kernel void relay(global const uint* table, global uint* counters, uint first, uint last, BUFFER_PARAMETERS)
{
    DECLARE_SHARED
    local ulong buffers[BUFFER_COUNT], addresses[ARGUMENTS];
    local uint4 rows[STEPS];
    local uint ticket;
    const uint item = get_local_id(0);
    if (item == 0) {
        STORE_BUFFERS
        ticket = atomic_inc(TICKETS);
    }
    for (uint step = first + item; step < last; step += ITEMS)
        rows[step] = vload4(step, table);
    barrier(CLK_LOCAL_MEM_FENCE);
    for (uint argument = item; argument < ARGUMENTS; argument += ITEMS) {
        const uint2 place = vload2(2 * STEPS + argument, table);
        addresses[argument] = buffers[place.x] + (ulong)place.y * UNIT;
    }
    barrier(CLK_LOCAL_MEM_FENCE);

    for (uint step = first, due = 0;;) {
        for (; step < last && ticket >= due + CHUNKS(rows[step]); ++step)
            due += CHUNKS(rows[step]);
        if (step == last)
            break;
        const uint4 row = rows[step];
        const uint chunk = ticket - due;
        if (item == 64 && row.w)
            __asm__ volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" :: "l"(addresses[row.z] + chunk * row.w), "r"(row.w));
        for (uint finished = 0; item == 0 && finished < due;)
            __asm__ volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(finished) : "l"(FINISHED) : "memory");
        barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE);
        run_chunk(row, chunk, CHUNKS(row), item, addresses + row.z + 1, shared);
        barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE);
        if (item == 32)
            __asm__ volatile("red.release.gpu.global.add.u32 [%0], 1;" :: "l"(FINISHED) : "memory");
        if (item == 0)
            ticket = atomic_inc(TICKETS);
        barrier(CLK_LOCAL_MEM_FENCE);
    }
    if (item == 32) {
        __asm__ volatile("fence.acq_rel.gpu;" ::: "memory");
        if (atomic_inc(LEFT) == get_num_groups(0) - 1)
            *FINISHED = *TICKETS = *LEFT = 0;
    }
}
