/* The calling convention of docs/native.md, written out from that page alone. */
#include <stdint.h>
#include <string.h>

typedef struct {
    uint64_t address, buffer_bytes, creator, origin;
    int32_t version;
    uint32_t rank;
    uint8_t dtype, manual_dependency, contiguous, address_space;
    uint32_t shape[5];
    uint64_t extent;
    uint32_t strides[5];
} Tensor;

#ifdef __cplusplus
#define KERNEL extern "C" void kernel_entry(int64_t *args)
#else
#define KERNEL void kernel_entry(int64_t *args)
#endif

#define TENSOR(n) ((Tensor *)args[n])
#define DATA(type, n) ((type *)TENSOR(n)->address + TENSOR(n)->origin)
#define BLOCK_INDEX (((int32_t *)args[48])[0])
#define BLOCK_COUNT (((int32_t *)args[48])[1])
#define AIV_LANE (((int32_t *)args[49])[0])

static inline float float_from(int64_t slot) {
    float value;
    memcpy(&value, &slot, sizeof value);
    return value;
}
