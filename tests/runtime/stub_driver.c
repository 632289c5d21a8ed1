/* A CUDA driver that records the last launch. Device memory is host memory, as in fake_cuda.py. */
#include <cuda.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

int stub_minor;
int stub_num_sms, stub_major = 9, stub_has_context = 1, stub_rejects_cubins, stub_loads, stub_launches, stub_cooperative;
int stub_slot_bytes[64]; /* set by the test, and ended by 0 */
unsigned stub_sizes[7], stub_failed_site;
uint64_t stub_stream;
unsigned char stub_slots[64][128];
int stub_version = 13000, stub_overlaps;
static int most_shared;

CUresult cuGetErrorString(CUresult status, const char **text) { return *text = "something went wrong", 0; }
CUresult cuCtxGetCurrent(CUcontext *context) { return *context = stub_has_context ? (CUcontext)8 : NULL, 0; }
CUresult cuCtxGetId(CUcontext context, unsigned long long *id) { return *id = stub_has_context, 0; }
CUresult cuDriverGetVersion(int *version) { return *version = stub_version, 0; }
CUresult cuCtxGetDevice(CUdevice *device) { return *device = 0, 0; }
CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode *mode) { return 0; }
CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus *status) { return *status = 0, 0; }
CUresult cuStreamSynchronize(CUstream stream) { return 0; }
CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name) { return 0; }
CUresult cuFuncSetAttribute(CUfunction f, CUfunction_attribute name, int value) { return most_shared = value, 0; }
CUresult cuMemAlloc(CUdeviceptr *address, size_t size) { return *address = (CUdeviceptr)aligned_alloc(256, size + 256), 0; }
CUresult cuMemcpyDtoH(void *to, CUdeviceptr from, size_t size) { return memcpy(to, (void *)from, size), 0; }
CUresult cuOccupancyMaxActiveBlocksPerMultiprocessor(int *n, CUfunction f, int t, size_t s) { return *n = 2, 0; }

CUresult cuOccupancyMaxActiveClusters(int *count, CUfunction function, const CUlaunchConfig *config) {
    return *count = 2 * stub_num_sms / config->gridDimX, 0;
}

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute name, CUdevice device) {
    *value = name == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR ? stub_major : 0;
    if (name == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR) *value = stub_minor;
    if (name == CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT) *value = stub_num_sms;
    return 0;
}

CUresult cuModuleLoadData(CUmodule *module, const void *image) {
    stub_loads++;
    if (!memcmp(image, "\177ELF", 4)) return stub_rejects_cubins ? CUDA_ERROR_INVALID_IMAGE : 0;
    return strstr(image, ".entry") ? 0 : CUDA_ERROR_INVALID_PTX;
}

/* Scratch memory starts dirty, and stays readable after it is freed. */
int stub_reserved, stub_memsets;
CUresult cuMemPoolCreate(CUmemoryPool *pool, const CUmemPoolProps *properties) { return *pool = (CUmemoryPool)8, 0; }
CUresult cuMemPoolSetAttribute(CUmemoryPool pool, CUmemPool_attribute name, void *value) { return 0; }
CUresult cuMemFreeAsync(CUdeviceptr address, CUstream stream) { return stub_reserved--, 0; }

CUresult cuMemAllocFromPoolAsync(CUdeviceptr *address, size_t size, CUmemoryPool pool, CUstream stream) {
    if (!pool || size > 1 << 30) return CUDA_ERROR_OUT_OF_MEMORY;
    return *address = (CUdeviceptr)memset(aligned_alloc(256, size), 0xCD, size), stub_reserved++, 0;
}

static CUresult fill(CUdeviceptr start, const void *value, size_t size, size_t step, size_t count) {
    stub_memsets++;
    for (size_t i = 0; i < count; i++) memcpy((char *)start + i * step, value, size);
    return 0;
}
CUresult cuMemsetD8Async(CUdeviceptr at, unsigned char x, size_t n, CUstream s) { return fill(at, &x, 1, 1, n); }
CUresult cuMemsetD16Async(CUdeviceptr at, unsigned short x, size_t n, CUstream s) { return fill(at, &x, 2, 2, n); }
CUresult cuMemsetD32Async(CUdeviceptr at, unsigned x, size_t n, CUstream s) { return fill(at, &x, 4, 4, n); }
CUresult cuMemsetD2D32Async(CUdeviceptr at, size_t pitch, unsigned x, size_t width, size_t height, CUstream s) {
    return width == 1 ? fill(at, &x, 4, pitch, height) : CUDA_ERROR_INVALID_VALUE;
}

/* The bytes are those of fake_cuda.MAP. */
CUresult cuTensorMapEncodeTiled(CUtensorMap *map, CUtensorMapDataType dtype, cuuint32_t rank, void *address,
                                const cuuint64_t *extents, const cuuint64_t *strides, const cuuint32_t *box,
                                const cuuint32_t *steps, CUtensorMapInterleave interleave, CUtensorMapSwizzle swizzle,
                                CUtensorMapL2promotion promotion, CUtensorMapFloatOOBfill outside) {
    unsigned char *bytes = memset(map, 0, 128);
    if ((uintptr_t)map % 64 || (uintptr_t)address % 16 || !address || steps[rank - 1] != 1 || interleave || outside)
        return CUDA_ERROR_INVALID_VALUE;
    memcpy(bytes, &address, 8), bytes[8] = dtype, bytes[9] = rank, bytes[10] = swizzle;
    memcpy(bytes + 16, extents, 8 * rank), memcpy(bytes + 56, strides, 8 * (rank - 1)), memcpy(bytes + 88, box, 4 * rank);
    return 0;
}

CUresult cuLaunchKernel(CUfunction function, unsigned x, unsigned y, unsigned z, unsigned tx, unsigned ty, unsigned tz,
                        unsigned shared, CUstream stream, void **parameters, void **extra) {
    unsigned sizes[7] = {x, y, z, tx, ty, tz, shared}, count = 0;
    if ((int)shared > most_shared) return CUDA_ERROR_INVALID_VALUE;
    memcpy(stub_sizes, sizes, sizeof sizes), stub_stream = (uint64_t)stream, stub_cooperative = 0, stub_launches++;
    for (; stub_slot_bytes[count]; count++) memcpy(stub_slots[count], parameters[count], stub_slot_bytes[count]);
    if (stub_failed_site) (*(unsigned **)parameters[count - 1])[1] = stub_failed_site;
    return 0;
}

CUresult cuLaunchKernelEx(const CUlaunchConfig *c, CUfunction function, void **parameters, void **extra) {
    stub_overlaps += c->numAttrs == 1 && c->attrs->id == CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION &&
                     c->attrs->value.programmaticStreamSerializationAllowed == 1;
    return cuLaunchKernel(function, c->gridDimX, c->gridDimY, c->gridDimZ, c->blockDimX, c->blockDimY, c->blockDimZ,
                          c->sharedMemBytes, c->hStream, parameters, extra);
}

CUresult cuLaunchCooperativeKernel(CUfunction function, unsigned x, unsigned y, unsigned z, unsigned tx, unsigned ty,
                                   unsigned tz, unsigned shared, CUstream stream, void **parameters) {
    CUresult status = cuLaunchKernel(function, x, y, z, tx, ty, tz, shared, stream, parameters, NULL);
    return stub_cooperative = 1, status;
}
