// A binary heap of distinct integers, with the greatest at its root.

static inline void sink(global long* heap, size_t count, size_t hole, long value)
{
    for (size_t child = 2 * hole + 1; child < count; hole = child, child = 2 * hole + 1) {
        child += heap[child + (child + 1 < count)] > heap[child];
        if (value > heap[child])
            break;
        heap[hole] = heap[child];
    }
    heap[hole] = value;
}

static inline void make_heap(global long* heap, size_t count)
{
    for (size_t parent = count / 2; parent--;)
        sink(heap, count, parent, heap[parent]);
}

static inline long pop_greatest(global long* heap, size_t count)
{
    const long greatest = *heap;
    sink(heap, count - 1, 0, heap[count - 1]);
    return greatest;
}
