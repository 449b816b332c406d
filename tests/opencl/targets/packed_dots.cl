// The GPUs' packed dot products in plain OpenCL C, as their extensions and instruction sets define them.

#define OVERLOADED static __attribute__((overloadable))

static int4 unpacked(bool is_signed, uint x)
{
    return is_signed ? convert_int4(as_char4(x)) : convert_int4(as_uchar4(x));
}

// Inlining it at each use would make the tests slow to compile.
static __attribute__((noinline)) int sudot4(bool is_a_signed, uint a, bool is_b_signed, uint b, int sum, bool saturates)
{
    const int4 terms = unpacked(is_a_signed, a) * unpacked(is_b_signed, b);
    const int product = terms.x + terms.y + terms.z + terms.w;
    return saturates ? add_sat(sum, product) : sum + product;
}

OVERLOADED int plain_arm_dot(char4 a, char4 b) { return sudot4(true, as_uint(a), true, as_uint(b), 0, false); }
OVERLOADED uint plain_arm_dot(uchar4 a, uchar4 b) { return sudot4(false, as_uint(a), false, as_uint(b), 0, false); }
OVERLOADED int plain_arm_dot_acc(char4 a, char4 b, int sum) { return sum + plain_arm_dot(a, b); }
OVERLOADED uint plain_arm_dot_acc(uchar4 a, uchar4 b, uint sum) { return sum + plain_arm_dot(a, b); }

#define arm_dot plain_arm_dot
#define arm_dot_acc plain_arm_dot_acc
#define qcom_dot8_acc(a, b, sum) sudot4(true, a, false, b, sum, true)
#define qcom_udot8_acc(a, b, sum) sudot4(false, a, false, b, sum, true)
#define __builtin_amdgcn_sudot4 sudot4
#define __builtin_amdgcn_sdot4(a, b, sum, saturates) sudot4(true, a, true, b, sum, saturates)
#define __builtin_amdgcn_udot4(a, b, sum, saturates) (uint)sudot4(false, a, false, b, sum, saturates)
#define __opencl_c_integer_dot_product_input_4x8bit_packed 1
#define dot_acc_sat_4x8packed_ss_int(a, b, sum) sudot4(true, a, true, b, sum, true)
#define dot_acc_sat_4x8packed_us_int(a, b, sum) sudot4(false, a, true, b, sum, true)
#define dot_acc_sat_4x8packed_uu_uint(a, b, sum) add_sat((uint)sum, plain_arm_dot(as_uchar4(a), as_uchar4(b)))
