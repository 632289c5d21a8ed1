/* What every launcher shares. It makes the checks of Tilewright's Python launcher, in the same order. */

#include <inttypes.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define TW_HELPER static __attribute__((unused))
#define TW_RANK 8
#define TW_SMALL (INT64_C(1) << 30)
#define TW_FARTHEST_STEP (INT64_C(1) << 40)
#define TW_MOST_BYTES (INT64_C(1) << 56) /* so that sums of offsets cannot overflow */
#define TW_MOST_WORK (1 << 20)
#define TW_SPARE_BYTES 256
#define TW_SCRATCH_ALIGNMENT 256
#define TW_LOG_RECORD_BYTES 32
#define TW_TRY(call) do { CUresult tw_status = (call); if (tw_status) return tw_status; } while (0)
#define TW_CALL(name, ...) TW_TRY(tw_driver(#name, name(__VA_ARGS__)))

/* A tensor argument, and what the build assumes of it. */
typedef struct {
    const char *name;
    int rank, element_bytes, written;
    int unit; /* the dimension whose stride is 1, or -1 */
    int aligned_bytes, extent_bytes, ascending;
    int same_as; /* an earlier argument that is the very same view, or -1 */
} tw_form;

typedef struct {
    const tw_form *form;
    CUdeviceptr data;
    int64_t shape[TW_RANK], strides[TW_RANK]; /* a stride that is never used is 0 */
    int64_t low, high; /* the offsets of the lowest byte and of the one after the highest */
    int empty;
} tw_view;

typedef struct {
    const char *symbol, *target;
    const unsigned char *cubin, *ptx;
    int oldest, newest, excluded; /* the GPUs that run it, as 100 * major + minor of their compute capability */
    unsigned threads, shared_bytes;
    int cluster[3], resident, blocks_per_sm, small, folded;
    int pairable; /* a bit for each side of the grid that must be even */
    size_t spare_bytes, log_bytes;
    int overlaps_from; /* the first driver with which it may start before the previous kernel has ended, or 0 */
    cuuint64_t kept_scratch_bytes; /* what its pool keeps between launches, or 0 if it has no scratch tensors */
} tw_build;

typedef struct {
    CUtensorMapDataType dtype;
    CUtensorMapSwizzle swizzle;
    int dimensions[5]; /* innermost first */
    cuuint32_t box[5];
} tw_window;

/* The kernel in one context. It stays loaded, since a captured graph may outlive the call. */
typedef struct tw_loaded {
    struct tw_loaded *next;
    unsigned long long context;
    CUfunction function;
    int64_t num_sms, room;
    CUdeviceptr spare, log;
    int overlaps;
    CUmemoryPool pool;
} tw_loaded;

static __thread char tw_message[512];
static pthread_mutex_t tw_lock = PTHREAD_MUTEX_INITIALIZER;
static tw_loaded *tw_all_loaded;

TW_HELPER __attribute__((format(printf, 2, 3))) CUresult tw_fail(CUresult status, const char *format, ...) {
    va_list items;
    va_start(items, format);
    vsnprintf(tw_message, sizeof tw_message, format, items);
    va_end(items);
    return status;
}
#define tw_refuse(...) tw_fail(CUDA_ERROR_INVALID_VALUE, __VA_ARGS__)

TW_HELPER CUresult tw_driver(const char *name, CUresult status) {
    const char *reason = NULL;
    if (!status) return status;
    cuGetErrorString(status, &reason);
    return tw_fail(status, "%s failed: %s", name, reason ? reason : "unknown error");
}

/* The language's integers: division floors, and gives 0 for a divisor of 0. */

TW_HELPER int64_t tw_mod(int64_t a, int64_t b) {
    if (b == 0 || b == -1) return 0;
    return a % b != 0 && (a % b < 0) != (b < 0) ? a % b + b : a % b;
}

TW_HELPER int64_t tw_floor_div(int64_t a, int64_t b) {
    if (b == 0 || b == -1) return (int64_t)((uint64_t)a * (uint64_t)b);
    return a / b - (tw_mod(a, b) != a % b);
}

TW_HELPER uint64_t tw_next_pow2(uint64_t a) {
    uint64_t power = 1;
    while (power && power < a) power <<= 1;
    return power;
}

TW_HELPER int64_t tw_gcd(int64_t a, int64_t b) { return b ? tw_gcd(b, a % b) : a; }

/* Tensors. */

TW_HELPER CUresult tw_take(tw_view *view, const tw_form *form, CUdeviceptr data, const int64_t *shape,
                           const int64_t *strides) {
    memset(view, 0, sizeof *view);
    view->form = form, view->data = data, view->high = form->element_bytes;
    for (int d = 0; d < form->rank; d++) {
        if (shape[d] < 0) return tw_refuse("axis %d of `%s` has the extent %" PRId64, d, form->name, shape[d]);
        view->shape[d] = shape[d], view->empty |= shape[d] == 0;
    }
    if (view->empty) return CUDA_SUCCESS;
    if (!data) return tw_refuse("`%s` is a null pointer, and is not empty", form->name);
    for (int d = 0; d < form->rank; d++) {
        if (shape[d] == 1) continue;
        int64_t most = TW_MOST_BYTES / form->element_bytes / (shape[d] - 1);
        if (strides[d] > most || strides[d] < -most)
            return tw_refuse("axis %d of `%s` reaches further than any memory", d, form->name);
        view->strides[d] = strides[d];
        *(strides[d] < 0 ? &view->low : &view->high) += (shape[d] - 1) * strides[d] * form->element_bytes;
    }
    return CUDA_SUCCESS;
}

TW_HELPER CUresult tw_check_extent(const tw_view *view, int axis, int64_t wanted) {
    if (view->shape[axis] == wanted) return CUDA_SUCCESS;
    return tw_refuse("axis %d of `%s` must be %" PRId64 ", and is %" PRId64, axis, view->form->name, wanted,
                     view->shape[axis]);
}

TW_HELPER CUresult tw_check_size(const tw_build *build, const char *what, int64_t size) {
    if (size < 0) return tw_refuse("%s is %" PRId64 ", which is negative", what, size);
    if (build->small && size > TW_SMALL)
        return tw_refuse("%s is %" PRId64 ", and this build takes at most 2**30", what, size);
    return CUDA_SUCCESS;
}

TW_HELPER CUresult tw_check_facts(const tw_build *build, const tw_view *view) {
    const tw_form *form = view->form;
    int size = form->element_bytes, aligned = form->aligned_bytes > size ? form->aligned_bytes : size;
    for (int d = 0; d < form->rank; d++)
        if (build->small && view->shape[d] > TW_SMALL)
            return tw_refuse("axis %d of `%s` is longer than the 2**30 that this build takes", d, form->name);
    if (form->unit >= 0 && (uint64_t)view->shape[form->unit] * size % form->extent_bytes)
        return tw_refuse("this build needs axis %d of `%s` to be a multiple of %d elements, and it is %" PRId64,
                         form->unit, form->name, form->extent_bytes / size, view->shape[form->unit]);
    if (view->empty) return CUDA_SUCCESS;
    if (view->data % aligned)
        return tw_refuse("this build needs the address of `%s` aligned to %d bytes", form->name, aligned);
    for (int d = 0; d < form->rank; d++) {
        int64_t step = view->strides[d] * size;
        const char *wanted = NULL;
        if (view->shape[d] == 1) continue;
        if (d == form->unit) wanted = step == size ? NULL : "1";
        else if (step % aligned) wanted = "aligned as the address is";
        else if (form->ascending && (step <= 0 || step >= TW_FARTHEST_STEP)) wanted = "positive and under 2**40 bytes";
        if (wanted)
            return tw_refuse("this build needs the stride of axis %d of `%s` to be %s, and it is %" PRId64, d,
                             form->name, wanted, view->strides[d]);
    }
    return CUDA_SUCCESS;
}

/* Overlaps. Two tensors share a byte if some sum of step * count, each count within its bound, hits a target. */

typedef struct {
    int count, work;
    int64_t step[2 * TW_RANK + 1], bound[2 * TW_RANK + 1]; /* by falling step */
} tw_terms;

TW_HELPER void tw_add_term(tw_terms *terms, int64_t step, int64_t bound) {
    int at = 0;
    if (step < 0) step = -step;
    if (!step || !bound) return;
    while (at < terms->count && terms->step[at] > step) at++;
    if (at == terms->count || terms->step[at] != step) {
        for (int i = terms->count++; i > at; i--)
            terms->step[i] = terms->step[i - 1], terms->bound[i] = terms->bound[i - 1];
        terms->step[at] = step, terms->bound[at] = 0;
    }
    terms->bound[at] += bound;
}

/* A search that takes too long counts as a hit. */
TW_HELPER int tw_hits(tw_terms *terms, int at, int64_t target) {
    if (at == terms->count || target < 0) return target == 0;
    int64_t step = terms->step[at], rest = 0, divisor = step;
    for (int i = at + 1; i < terms->count; i++)
        rest += terms->step[i] * terms->bound[i], divisor = tw_gcd(divisor, terms->step[i]);
    if (target % divisor) return 0;
    int64_t count = target / step < terms->bound[at] ? target / step : terms->bound[at];
    for (; count >= 0 && target - count * step <= rest; count--)
        if (++terms->work > TW_MOST_WORK || tw_hits(terms, at + 1, target - count * step)) return 1;
    return 0;
}

TW_HELPER int tw_overlap(const tw_view *a, const tw_view *b) {
    const tw_view *both[2] = {a, b};
    tw_terms terms = {0, 0, {0}, {0}};
    if (a->data + a->high <= b->data + b->low || b->data + b->high <= a->data + a->low) return 0;
    for (int i = 0; i < 2; i++) {
        tw_add_term(&terms, 1, both[i]->form->element_bytes - 1);
        for (int d = 0; d < both[i]->form->rank; d++)
            tw_add_term(&terms, both[i]->strides[d] * both[i]->form->element_bytes, both[i]->shape[d] - 1);
    }
    return tw_hits(&terms, 0, (int64_t)(b->data - a->data) + b->high - 1 - a->low);
}

/* Two indices that first differ on axis d do so by 1 to extent - 1 there, and by any amount on the later axes. */
TW_HELPER int tw_overlaps_itself(const tw_view *view) {
    for (int d = 0; d < view->form->rank; d++) {
        tw_terms terms = {0, 0, {0}, {0}};
        int64_t target = -llabs(view->strides[d]);
        if (view->shape[d] == 1) continue;
        tw_add_term(&terms, view->strides[d], view->shape[d] - 2);
        for (int later = d + 1; later < view->form->rank; later++) {
            if (view->strides[later]) tw_add_term(&terms, view->strides[later], 2 * (view->shape[later] - 1));
            target += llabs(view->strides[later]) * (view->shape[later] - 1);
        }
        if (tw_hits(&terms, 0, target)) return 1;
    }
    return 0;
}

TW_HELPER int tw_same_view(const tw_view *a, const tw_view *b) {
    return a->data == b->data && a->form->rank == b->form->rank && a->form->element_bytes == b->form->element_bytes &&
           !memcmp(a->shape, b->shape, sizeof a->shape) && !memcmp(a->strides, b->strides, sizeof a->strides);
}

TW_HELPER CUresult tw_check_overlaps(const tw_view *views, int count) {
    for (int j = 0; j < count; j++) {
        const tw_view *b = &views[j];
        int same = b->form->same_as;
        if (b->empty) continue;
        if (b->form->written && tw_overlaps_itself(b))
            return tw_refuse("`%s` is written, and overlaps itself", b->form->name);
        if (same >= 0 && !tw_same_view(&views[same], b))
            return tw_refuse("this build needs `%s` to be the same view as `%s`", b->form->name, views[same].form->name);
        for (int i = 0; i < j; i++) {
            const tw_view *a = &views[i];
            int together = same >= 0 && (same == i || same == a->form->same_as);
            if (!a->empty && !together && (a->form->written || b->form->written) && tw_overlap(a, b))
                return tw_refuse("`%s` is written, and overlaps `%s`", (b->form->written ? b : a)->form->name,
                                 (b->form->written ? a : b)->form->name);
        }
    }
    return CUDA_SUCCESS;
}

/* Results that start with a value. */

TW_HELPER CUresult tw_check_dense(const tw_view *view) {
    int64_t bytes = view->form->element_bytes;
    for (int d = 0; d < view->form->rank && !view->empty; d++) bytes *= view->shape[d];
    if (view->empty || bytes == view->high - view->low) return CUDA_SUCCESS;
    return tw_refuse("`%s` is filled before the launch, so it must have no gaps", view->form->name);
}

TW_HELPER CUresult tw_memset(CUdeviceptr start, size_t bytes, const void *value, int size, CUstream stream) {
    size_t count = bytes / size;
    uint32_t words[2] = {0, 0};
    if (!count) return CUDA_SUCCESS;
    memcpy(words, value, size);
    if (size == 1) TW_CALL(cuMemsetD8Async, start, (unsigned char)words[0], count, stream);
    else if (size == 2) TW_CALL(cuMemsetD16Async, start, (unsigned short)words[0], count, stream);
    else TW_CALL(cuMemsetD32Async, start, words[0], count * (size / 4), stream);
    if (size == 8 && words[0] != words[1]) TW_CALL(cuMemsetD2D32Async, start + 4, 8, words[1], 1, count, stream);
    return CUDA_SUCCESS;
}

TW_HELPER CUresult tw_fill(const tw_view *view, const void *value, CUstream stream) {
    size_t bytes = view->empty ? 0 : view->high - view->low;
    return tw_memset(view->data + view->low, bytes, value, view->form->element_bytes, stream);
}

/* Scratch tensors. Each launch allocates them together, in the order of its stream. */

TW_HELPER int64_t tw_scratch_bytes(const tw_view *view) {
    return view->empty ? 0 : (view->high + TW_SCRATCH_ALIGNMENT - 1) / TW_SCRATCH_ALIGNMENT * TW_SCRATCH_ALIGNMENT;
}

/* Makes a row-major view at `*end`, and moves that past it. */
TW_HELPER CUresult tw_place(tw_view *view, const tw_form *form, const int64_t *shape, int64_t *end) {
    int64_t strides[TW_RANK] = {0}, count = 1;
    for (int d = form->rank - 1; d >= 0; d--) {
        if (shape[d] > TW_MOST_BYTES / form->element_bytes / count)
            return tw_refuse("the scratch tensor `%s` would be larger than any memory", form->name);
        strides[d] = count, count *= shape[d] > 0 ? shape[d] : 1;
    }
    TW_TRY(tw_take(view, form, (CUdeviceptr)*end, shape, strides));
    *end += tw_scratch_bytes(view);
    return *end > TW_MOST_BYTES ? tw_refuse("the scratch tensors would be larger than any memory") : CUDA_SUCCESS;
}

TW_HELPER CUresult tw_reserve(const tw_loaded *loaded, int64_t bytes, CUdeviceptr *scratch, CUstream stream) {
    TW_CALL(cuMemAllocFromPoolAsync, scratch, (size_t)bytes, loaded->pool, stream);
    return CUDA_SUCCESS;
}

/* Fills the tensors from `first` to `last`, which are adjacent, with an element of the first. */
TW_HELPER CUresult tw_fill_scratch(const tw_view *first, const tw_view *last, const void *value, CUstream stream) {
    size_t bytes = last->data + tw_scratch_bytes(last) - first->data;
    return tw_memset(first->data, bytes, value, first->form->element_bytes, stream);
}

/* Returns the launch's own failure, if it had one. */
TW_HELPER CUresult tw_release(CUresult result, CUdeviceptr scratch, CUstream stream) {
    CUresult status = cuMemFreeAsync(scratch, stream);
    return result ? result : tw_driver("cuMemFreeAsync", status);
}

/* Tensor maps. The limits are those of cuTensorMapEncodeTiled. */

TW_HELPER CUresult tw_check_map(const tw_window *window, const tw_view *view) {
    const tw_form *form = view->form;
    const char *problem = NULL;
    if (view->empty) return CUDA_SUCCESS;
    for (int at = 0; at < form->rank; at++) {
        int d = window->dimensions[at];
        int64_t step = view->strides[d] * form->element_bytes;
        if (view->shape[d] > INT32_MAX) problem = "its extents must be under 2**31";
        else if (view->shape[d] == 1) continue;
        else if (at == 0 && view->strides[d] != 1) problem = "its innermost axis must be contiguous";
        else if (at > 0 && (step <= 0 || step % 16 || step >= TW_FARTHEST_STEP))
            problem = "its strides must be positive multiples of 16 bytes, under 2**40";
    }
    if (view->data % 16) problem = "its address must be aligned to 16 bytes";
    if (!problem && form->written && view->shape[window->dimensions[0]] * form->element_bytes % 16)
        problem = "it is written, so its rows must be a multiple of 16 bytes long";
    return problem ? tw_refuse("TMA cannot copy `%s`: %s", form->name, problem) : CUDA_SUCCESS;
}

/* A map cannot be empty, so that of an empty tensor covers 16 spare bytes: zeros to load, or a sink to store to. */
TW_HELPER CUresult tw_encode(CUtensorMap *map, const tw_window *window, const tw_view *view, const tw_loaded *loaded,
                             CUstream stream) {
    const cuuint32_t ones[5] = {1, 1, 1, 1, 1};
    int size = view->form->element_bytes;
    cuuint64_t extents[5] = {(cuuint64_t)(16 / size), 1, 1, 1, 1}, steps[5] = {16, 16, 16, 16, 16};
    CUdeviceptr data = view->empty ? loaded->spare + view->form->written * TW_SPARE_BYTES : view->data;
    double span = 0; /* which may pass 64 bits, and is exact wherever it is used */
    if (view->empty) TW_CALL(cuMemsetD8Async, data, 0, TW_SPARE_BYTES, stream);
    for (int at = 0; at < view->form->rank && !view->empty; at++) {
        int d = window->dimensions[at];
        int64_t step = at ? view->strides[d] * size : size;
        if (!step) step = span < TW_FARTHEST_STEP - 16 ? ((int64_t)span + 15) / 16 * 16 : TW_FARTHEST_STEP - 16;
        if (at) steps[at - 1] = step;
        extents[at] = view->shape[d], span = (double)step * view->shape[d];
    }
    TW_CALL(cuTensorMapEncodeTiled, map, window->dtype, view->form->rank, (void *)(uintptr_t)data, extents, steps,
            window->box, ones, CU_TENSOR_MAP_INTERLEAVE_NONE, window->swizzle, CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
            CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
    return CUDA_SUCCESS;
}

/* Loading. */

TW_HELPER CUresult tw_load_here(const tw_build *build, tw_loaded *made) {
    int major, minor, num_sms, count = 0, cluster = build->cluster[0] * build->cluster[1] * build->cluster[2];
    CUdevice device;
    CUmodule module;
    TW_CALL(cuCtxGetDevice, &device);
    TW_CALL(cuDeviceGetAttribute, &major, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, device);
    TW_CALL(cuDeviceGetAttribute, &minor, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, device);
    TW_CALL(cuDeviceGetAttribute, &num_sms, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, device);
    int capability = 100 * major + minor;
    if (capability < build->oldest || capability > build->newest || capability == build->excluded)
        return tw_fail(CUDA_ERROR_NO_BINARY_FOR_GPU, "this build is for %s, and the GPU has compute capability %d.%d",
                       build->target, major, minor);
    /* The driver may be older than the assembler, or the device newer than the target. */
    if (cuModuleLoadData(&module, build->cubin)) TW_CALL(cuModuleLoadData, &module, build->ptx);
    TW_CALL(cuModuleGetFunction, &made->function, module, build->symbol);
    TW_CALL(cuFuncSetAttribute, made->function, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, build->shared_bytes);
    if (build->resident && cluster == 1) {
        TW_CALL(cuOccupancyMaxActiveBlocksPerMultiprocessor, &count, made->function, build->threads,
                build->shared_bytes);
    } else if (build->resident) {
        CUlaunchConfig config;
        memset(&config, 0, sizeof config);
        config.gridDimX = build->cluster[0], config.gridDimY = build->cluster[1], config.gridDimZ = build->cluster[2];
        config.blockDimX = build->threads, config.blockDimY = config.blockDimZ = 1;
        config.sharedMemBytes = build->shared_bytes;
        TW_CALL(cuOccupancyMaxActiveClusters, &count, made->function, &config);
    }
    made->num_sms = num_sms, made->room = (int64_t)count * (cluster == 1 ? num_sms : cluster);
    if (build->overlaps_from) {
        int version;
        TW_CALL(cuDriverGetVersion, &version);
        made->overlaps = version >= build->overlaps_from;
    }
    if (build->kept_scratch_bytes) {
        cuuint64_t kept = build->kept_scratch_bytes;
        CUmemPoolProps properties;
        memset(&properties, 0, sizeof properties);
        properties.allocType = CU_MEM_ALLOCATION_TYPE_PINNED;
        properties.location.type = CU_MEM_LOCATION_TYPE_DEVICE, properties.location.id = device;
        TW_CALL(cuMemPoolCreate, &made->pool, &properties);
        TW_CALL(cuMemPoolSetAttribute, made->pool, CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, &kept);
    }
    if (build->spare_bytes) TW_CALL(cuMemAlloc, &made->spare, build->spare_bytes);
    if (build->log_bytes) TW_CALL(cuMemAlloc, &made->log, 2 * build->log_bytes);
    return CUDA_SUCCESS;
}

TW_HELPER CUresult tw_load(const tw_build *build, const tw_loaded **found) {
    CUcontext context = NULL;
    CUresult status = CUDA_SUCCESS;
    unsigned long long id; /* unlike a context's address, it is never used again */
    if (cuCtxGetCurrent(&context) || !context)
        return tw_fail(CUDA_ERROR_INVALID_CONTEXT,
                       "this thread has no CUDA context; call cuCtxSetCurrent or cudaSetDevice first");
    TW_CALL(cuCtxGetId, context, &id);
    pthread_mutex_lock(&tw_lock);
    tw_loaded *loaded = tw_all_loaded;
    while (loaded && loaded->context != id) loaded = loaded->next;
    if (!loaded) {
        CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_RELAXED; /* the first call may be within a graph's capture */
        loaded = (tw_loaded *)calloc(1, sizeof *loaded);
        cuThreadExchangeStreamCaptureMode(&mode);
        status = loaded ? tw_load_here(build, loaded) : tw_fail(CUDA_ERROR_OUT_OF_MEMORY, "there is no host memory");
        cuThreadExchangeStreamCaptureMode(&mode);
        if (status) free(loaded), loaded = NULL;
        else loaded->context = id, loaded->next = tw_all_loaded, tw_all_loaded = loaded;
    }
    pthread_mutex_unlock(&tw_lock);
    *found = loaded;
    return status;
}

/* Launching. */

/* From the grid as the kernel states it to CUDA's, which is all zeros if there is nothing to launch. */
TW_HELPER CUresult tw_plan_grid(const tw_build *build, const tw_loaded *loaded, const int64_t *grid, unsigned *cuda) {
    const int64_t limits[3] = {INT32_MAX, 65535, 65535};
    int64_t blocks = 1, cluster = build->cluster[0] * build->cluster[1] * build->cluster[2];
    cuda[0] = cuda[1] = cuda[2] = 0;
    for (int axis = 0; axis < 3; axis++) TW_TRY(tw_check_size(build, "a side of the grid", grid[axis]));
    if (!grid[0] || !grid[1] || !grid[2]) return CUDA_SUCCESS;
    for (int axis = 0; axis < 3; axis++) {
        const char *problem = NULL;
        if (grid[axis] > TW_SMALL * 65535 / blocks) problem = "makes more blocks than a launch can have";
        else if (grid[axis] % build->cluster[axis]) problem = "is no multiple of the cluster's";
        else if (grid[axis] % 2 && build->pairable >> axis & 1) problem = "must be even for this build";
        else if (grid[axis] > limits[axis] && !build->folded) problem = "is past CUDA's limit, and needs a folded build";
        if (problem) return tw_refuse("side %d of the grid is %" PRId64 ", which %s", axis, grid[axis], problem);
        blocks *= grid[axis], cuda[axis] = (unsigned)grid[axis];
    }
    if (build->resident && blocks > loaded->room)
        return tw_refuse("the kernel is resident, with %" PRId64 " blocks, and the GPU holds %" PRId64 " at once",
                         blocks, loaded->room);
    if (build->blocks_per_sm) {
        int64_t most = build->blocks_per_sm * loaded->num_sms & (build->pairable ? -2 : -1);
        cuda[0] = (unsigned)(blocks < most ? blocks : most), cuda[1] = cuda[2] = 1;
    } else if (build->folded) {
        int64_t clusters = blocks / cluster, rows = (clusters - 1) / (TW_SMALL / cluster) + 1;
        cuda[0] = (unsigned)(((clusters - 1) / rows + 1) * cluster), cuda[1] = (unsigned)rows, cuda[2] = 1;
    }
    return CUDA_SUCCESS;
}

TW_HELPER CUresult tw_launch_early(const tw_build *build, const tw_loaded *loaded, const unsigned *grid,
                                   void **parameters, CUstream stream) {
    CUlaunchAttribute attribute;
    CUlaunchConfig config;
    memset(&attribute, 0, sizeof attribute), memset(&config, 0, sizeof config);
    attribute.id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
    attribute.value.programmaticStreamSerializationAllowed = 1;
    config.gridDimX = grid[0], config.gridDimY = grid[1], config.gridDimZ = grid[2];
    config.blockDimX = build->threads, config.blockDimY = config.blockDimZ = 1;
    config.sharedMemBytes = build->shared_bytes, config.hStream = stream;
    config.attrs = &attribute, config.numAttrs = 1;
    TW_CALL(cuLaunchKernelEx, &config, loaded->function, parameters, NULL);
    return CUDA_SUCCESS;
}

TW_HELPER CUresult tw_launch(const tw_build *build, const tw_loaded *loaded, const unsigned *grid, void **parameters,
                             CUstream stream) {
    if (loaded->overlaps) return tw_launch_early(build, loaded, grid, parameters, stream);
    if (build->resident)
        TW_CALL(cuLaunchCooperativeKernel, loaded->function, grid[0], grid[1], grid[2], build->threads, 1, 1,
                build->shared_bytes, stream, parameters);
    else
        TW_CALL(cuLaunchKernel, loaded->function, grid[0], grid[1], grid[2], build->threads, 1, 1, build->shared_bytes,
                stream, parameters, NULL);
    return CUDA_SUCCESS;
}

TW_HELPER CUresult tw_launch_and_read(const tw_build *build, const tw_loaded *loaded, const unsigned *grid,
                                      void **parameters, CUstream stream, CUdeviceptr *log, const char *const *sites) {
    struct { uint32_t asked, site; uint64_t block; } header;
    CUstreamCaptureStatus captured;
    TW_CALL(cuStreamIsCapturing, stream, &captured);
    /* A graph replays at any time, so it writes to a log of its own, which nothing reads. */
    *log = loaded->log + (captured ? build->log_bytes : 0);
    TW_CALL(cuMemsetD8Async, *log, 0, TW_LOG_RECORD_BYTES, stream);
    TW_TRY(tw_launch(build, loaded, grid, parameters, stream));
    if (captured) return CUDA_SUCCESS;
    TW_CALL(cuStreamSynchronize, stream);
    TW_CALL(cuMemcpyDtoH, &header, *log, sizeof header);
    if (!header.site) return CUDA_SUCCESS;
    return tw_fail(CUDA_ERROR_ASSERT, "in block %" PRIu64 ", %s", header.block, sites[header.site - 1]);
}

/* For a kernel that can report a failure. There is one log, so such launches take turns. */
TW_HELPER CUresult tw_launch_logged(const tw_build *build, const tw_loaded *loaded, const unsigned *grid,
                                    void **parameters, CUstream stream, CUdeviceptr *log, const char *const *sites) {
    pthread_mutex_lock(&tw_lock);
    CUresult status = tw_launch_and_read(build, loaded, grid, parameters, stream, log, sites);
    pthread_mutex_unlock(&tw_lock);
    return status;
}
