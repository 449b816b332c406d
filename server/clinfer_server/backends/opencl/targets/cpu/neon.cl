// Intrinsics for 64-bit Arm processors. They follow intrinsics.cl, and replace some of its plain forms.

#undef PREFETCH
#define PREFETCH(pointer) __builtin_prefetch(pointer, 0, 2)

#undef FREE_REGISTERS
#define NEON(a, b, c, d) "v" #a, "v" #b, "v" #c, "v" #d
#define NEON_0_TO_15 NEON(0, 1, 2, 3), NEON(4, 5, 6, 7), NEON(8, 9, 10, 11), NEON(12, 13, 14, 15)
#define NEON_16_TO_31 NEON(16, 17, 18, 19), NEON(20, 21, 22, 23), NEON(24, 25, 26, 27), NEON(28, 29, 30, 31)
#define FREE_REGISTERS() __asm__ volatile("" ::: "memory", NEON_0_TO_15, NEON_16_TO_31)

// PoCL calls its own versions, and a call makes a loop spill its vectors.
#if __has_builtin(__builtin_elementwise_roundeven)
#undef rint
#undef floor
#undef ceil
#undef fabs
#define rint __builtin_elementwise_roundeven
#define floor __builtin_elementwise_floor
#define ceil __builtin_elementwise_ceil
#define fabs __builtin_elementwise_abs
#endif

// Packed dot products, in their forms "by element", which take `a` from a register's first lane. They are
// given as machine code, since LLVM 15 assembles them only if it compiles for a processor that has them.
#define REGISTER_NUMBERS                                                                            \
    ".ifndef .Lnumber_v0\n"                                                                         \
    ".irp n,0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15,16,17,18,19,20,21,22,23,24,25,26,27,28,29,30,31\n" \
    ".set .Lnumber_v\\n, \\n\n"                                                                     \
    ".endr\n"                                                                                       \
    ".endif\n"
#define BY_ELEMENT(opcode, sum, a, b)                                                                   \
    __asm__(REGISTER_NUMBERS ".inst " #opcode " | (.Lnumber_%1 << 16) | (.Lnumber_%2 << 5) | .Lnumber_%0" \
            : "+w"(sum) : "w"(as_float(a)), "w"(b))
#define DOT_SDOT_4(sum, a, b) BY_ELEMENT(0x4f80e000, sum, a, b)
#define DOT_UDOT_4(sum, a, b) BY_ELEMENT(0x6f80e000, sum, a, b)
#define DOT_SUDOT_4(sum, a, b) BY_ELEMENT(0x4f00f000, sum, a, b)
#define DOT_BFDOT_4(sum, a, b) BY_ELEMENT(0x4f40f000, sum, a, b)
