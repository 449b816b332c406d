// Intrinsics for CPU kernels. Each has a form in plain OpenCL C, for compilers that offer nothing better.

// One instruction, where a driver's vload16 and vstore16 may take several.
#define UNALIGNED(space, type, pointer) (((space struct __attribute__((packed)) { type value; }*)(pointer))->value)

#ifdef __x86_64__
#define PREFETCH(pointer) __builtin_prefetch(pointer, 0, 2)
#else
#define PREFETCH(pointer) prefetch(pointer, 1)
#endif

// Nothing stays in a vector register past this point. Otherwise the constants of a long epilogue would be
// kept there all through the micro-kernel's loop, and make it spill its accumulators.
#define XMM(a, b, c, d) "xmm" #a, "xmm" #b, "xmm" #c, "xmm" #d
#define XMM_0_TO_15 XMM(0, 1, 2, 3), XMM(4, 5, 6, 7), XMM(8, 9, 10, 11), XMM(12, 13, 14, 15)
#define XMM_16_TO_31 XMM(16, 17, 18, 19), XMM(20, 21, 22, 23), XMM(24, 25, 26, 27), XMM(28, 29, 30, 31)
#if defined(__AVX512F__)
#define FREE_REGISTERS() __asm__ volatile("" ::: "memory", XMM_0_TO_15, XMM_16_TO_31)
#elif defined(__x86_64__)
#define FREE_REGISTERS() __asm__ volatile("" ::: "memory", XMM_0_TO_15)
#else
#define FREE_REGISTERS()
#endif

// A driver's own versions may work one component at a time.
#if defined(__x86_64__) && __has_builtin(__builtin_elementwise_roundeven)
#undef rint
#undef floor
#undef ceil
#undef fabs
#define rint __builtin_elementwise_roundeven
#define floor __builtin_elementwise_floor
#define ceil __builtin_elementwise_ceil
#define fabs __builtin_elementwise_abs
#endif

// `a > b ? a : b` and `a < b ? a : b`. Compilers often fail to make one instruction of them.
#if defined(__AVX512F__)
#define GREATER_16(a, b) __builtin_ia32_maxps512(a, b, 4)
#define LESSER_16(a, b) __builtin_ia32_minps512(a, b, 4)
#else
#define GREATER_16(a, b) ((a) > (b) ? (a) : (b))
#define LESSER_16(a, b) ((a) < (b) ? (a) : (b))
#endif
#if defined(__AVX__)
#define GREATER_8 __builtin_ia32_maxps256
#define LESSER_8 __builtin_ia32_minps256
#else
#define GREATER_8(a, b) ((a) > (b) ? (a) : (b))
#define LESSER_8(a, b) ((a) < (b) ? (a) : (b))
#endif

// Packed dot products: add to each lane's sum the dot product of the 32 bits `a` with that lane of `b`.
// They are assembly because drivers compile for older processors than the one that they run on.
#define PLAIN_INT8(sum, a, b)                                                                           \
    sum += (a & 255) * (b << 24 >> 24) + (a >> 8 & 255) * (b << 16 >> 24)                               \
        + (a >> 16 & 255) * (b << 8 >> 24) + (a >> 24 & 255) * (b >> 24)
#if defined(__AVX512F__)
#define DOT_INT8_16(sum, a, b) __asm__("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"((int16)a), "v"(b))
#define DOT_BFLOAT16_16(sum, a, b) __asm__("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"((int16)a), "v"(b))
#else
#define DOT_INT8_16(sum, a, b) PLAIN_INT8(sum, a, b)
#define DOT_BFLOAT16_16(sum, a, b) \
    sum += as_float(a << 16) * as_float16(b << 16) + as_float(a & ~0xffff) * as_float16(b & ~0xffff)
#endif
#if defined(__AVX2__)
#define DOT_INT8_8(sum, a, b) __asm__("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sum) : "x"((int8)a), "x"(b))
#else
#define DOT_INT8_8(sum, a, b) PLAIN_INT8(sum, a, b)
#endif

// The same for processors without VNNI: even and odd bytes apart, as 16-bit numbers.
#if defined(__AVX2__)
#define APPLY(type, instruction, x, y) \
    ({ type result; __asm__(instruction " %2, %1, %0" : "=v"(result) : "v"(x), "vi"(y)); result; })
#define BY_PAIRS(type, sum, a, b)                                                              \
    sum += APPLY(type, "vpmaddwd", APPLY(type, "vpsrlw", APPLY(type, "vpsllw", (type)a, 8), 8), \
                 APPLY(type, "vpsraw", APPLY(type, "vpsllw", b, 8), 8))                        \
        + APPLY(type, "vpmaddwd", APPLY(type, "vpsrlw", (type)a, 8), APPLY(type, "vpsraw", b, 8))
#define DOT_PAIRS_8(sum, a, b) BY_PAIRS(int8, sum, a, b)
#else
#define DOT_PAIRS_8 PLAIN_INT8
#endif
#if defined(__AVX512BW__)
#define DOT_PAIRS_16(sum, a, b) BY_PAIRS(int16, sum, a, b)
#else
#define DOT_PAIRS_16 PLAIN_INT8
#endif

// The same where `a` has at most 4 bits in each byte, so that eight of these fit in pairs of 16-bit sums.
#define BY_SHORTS(type, sum, a, b) sum = APPLY(type, "vpaddw", sum, APPLY(type, "vpmaddubsw", a, b))
#if defined(__AVX2__)
#define DOT_SHORTS_8(sum, a, b) BY_SHORTS(int8, sum, a, b)
#define ADD_SHORTS_8(sum) APPLY(int8, "vpmaddwd", sum, (int8)0x10001)
#else
#define DOT_SHORTS_8 PLAIN_INT8
#define ADD_SHORTS_8(sum) sum
#endif
#if defined(__AVX512BW__)
#define DOT_SHORTS_16(sum, a, b) BY_SHORTS(int16, sum, a, b)
#define ADD_SHORTS_16(sum) APPLY(int16, "vpmaddwd", sum, (int16)0x10001)
#else
#define DOT_SHORTS_16 PLAIN_INT8
#define ADD_SHORTS_16(sum) sum
#endif

// Keeps a rare branch's needs out of the way of the common one.
#if __has_builtin(__builtin_expect)
#define UNLIKELY(condition) __builtin_expect(condition, 0)
#else
#define UNLIKELY(condition) (condition)
#endif

// Whether any component of a comparison holds.
#if __has_builtin(__builtin_reduce_or)
#define ANY(mask) (__builtin_reduce_or(mask) != 0)
#else
#define ANY any
#endif

// The components of a float16 for which a comparison holds, and zeros. The others are not read.
#if defined(__AVX512DQ__)
#define READ_WHERE(mask, pointer) \
    __builtin_ia32_loadups512_mask((const float*)(size_t)(pointer), (float16)0, __builtin_ia32_cvtd2mask512(mask))
#else
#define READ_2(mask, pointer) (mask).s0 ? (pointer)[0] : 0, (mask).s1 ? (pointer)[1] : 0
#define READ_4(mask, pointer) READ_2((mask).lo, pointer), READ_2((mask).hi, pointer + 2)
#define READ_8(mask, pointer) READ_4((mask).lo, pointer), READ_4((mask).hi, pointer + 4)
#define READ_WHERE(mask, pointer) (float16)(READ_8((mask).lo, pointer), READ_8((mask).hi, pointer + 8))
#endif

// Components of two vectors, picked by number. Compilers take a list of single components one by one.
#if __has_builtin(__builtin_shufflevector)
#define PICK(mask, a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define PICK(mask, a, b, ...) shuffle2(a, b, (mask)(__VA_ARGS__))
#endif

// Transposes an array of `side` vectors of that width. Each round moves one bit from column to row.
#define TRANSPOSE(type, side, rows)                                             \
    _Pragma("unroll") for (uint round = 1; round < side; round *= 2) {          \
        type mixed[side];                                                       \
        _Pragma("unroll") for (uint i = 0; i < side / 2; ++i) {                 \
            mixed[i] = (type)(rows[2 * i].even, rows[2 * i + 1].even);          \
            mixed[i + side / 2] = (type)(rows[2 * i].odd, rows[2 * i + 1].odd); \
        }                                                                       \
        _Pragma("unroll") for (uint i = 0; i < side; ++i) rows[i] = mixed[i];   \
    }

// Top-k's heap, with its worst entry at the root. Of equal keys, the later one is the worse.
#ifndef IS_WORSE
#define IS_WORSE(a, b) (((a).key < (b).key) | (((a).key == (b).key) & ((a).position > (b).position)))
typedef struct { long key, position; } Entry;

static inline void rise(global Entry* heap, size_t hole, Entry entry)
{
    for (; hole && IS_WORSE(entry, heap[(hole - 1) / 2]); hole = (hole - 1) / 2)
        heap[hole] = heap[(hole - 1) / 2];
    heap[hole] = entry;
}

// The hole sinks to a leaf before the entry rises, since that needs no branch that is hard to predict.
static inline void replace_worst(global Entry* heap, size_t count, Entry entry)
{
    size_t hole = 0;
    for (size_t child = 1; child < count; hole = child, child = 2 * hole + 1) {
        const size_t sibling = child + (child + 1 < count);
        child += IS_WORSE(heap[sibling], heap[child]);
        heap[hole] = heap[child];
    }
    rise(heap, hole, entry);
}

// A row's entries are offered in the order of their positions.
static inline void offer(global Entry* heap, size_t count, Entry entry)
{
    if (entry.position < count)
        rise(heap, entry.position, entry);
    else if (entry.key > heap->key)
        replace_worst(heap, count, entry);
}

static inline void sort_heap(global Entry* heap, size_t count)
{
    while (--count) {
        const Entry worst = *heap;
        replace_worst(heap, count, heap[count]);
        heap[count] = worst;
    }
}
#endif
